"""The documents that a user names: in a column that is bound as `document`, or in that attribute."""

from collections.abc import Iterable
from typing import Any

from bucketdata.arrays.tensors import as_lists
from bucketdata.sources.documents import Document

_NO_ID = ('_', '')


def named_documents(values: Iterable[Any]) -> list[Document]:
    """Those of some neighbouring sentences. One without an id goes on with the document before it."""
    documents = []
    latest = named_document('_')
    for value in values:
        document = named_document(value)
        if _has_id(document):
            latest = document
        documents.append(latest)
    return documents


def named_document(value: Any) -> Document:
    """A column of tokens repeats the id, or has it once. In a tuple, the id cannot equal a key of our own."""
    value = as_lists(value)
    if isinstance(value, list):
        ids = [item for item in value if item not in _NO_ID] or ['_']
        value = ids[0] if all(item == ids[0] for item in ids) else ids
    return Document((repr(value) if isinstance(value, list | dict) else value,))


def lacks_id(value: Any) -> bool:
    return not _has_id(named_document(value))


def _has_id(document: Document) -> bool:
    return document.key[0] not in _NO_ID


def is_counted(key: Any) -> bool:
    """Whether a document's id is a whole number, as it would be in any file that counts its documents."""
    return type(key) is tuple and type(key[0]) is int
