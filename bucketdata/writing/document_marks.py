"""The lines that show where documents start, for sentences that are taken out of their source."""

import logging
from collections.abc import Iterable, Iterator, Sequence

from bucketdata.sources.documents import DOCUMENT_MARK, Document
from bucketdata.sources.format import Format
from bucketdata.transforms.transform import slots_of
from bucketdata.writing.request import Request

logger = logging.getLogger(__name__)


def documents_to_mark(request: Request, format: Format) -> list[Document]:
    """Each row's document, with the mark that is to open it. That is nothing if the file is to have no marks."""
    rows = request.rows
    is_in_column = 'document' in slots_of(rows.members[0].corpus.transform)
    if is_in_column or not (request.by_document or format._document_mark):
        return []
    documents = rows.documents()
    marks = {document.key: document.mark for document in documents}
    if not format._document_mark and len(marks) > 1:
        logger.warning(
            '%s: this format cannot show where documents start, so the %d read back as one. Save each alone, or keep '
            'their ids in a column that is bound to a field called document.',
            request.output.name,
            len(marks),
        )
    if not format._document_mark or not (request.by_document or any(marks.values())):
        return []
    # The start of a file opens a document by itself.
    spare = next((mark for mark in marks.values() if 'DOCSTART' in mark), format._document_mark)
    return [each if each.mark or not number else each._replace(mark=spare) for number, each in enumerate(documents)]


def with_marks(texts: Iterable[bytes], documents: Sequence[Document], newline: bytes) -> Iterator[bytes]:
    """Each of the `texts` is a sentence with the gap after it."""
    closing = b''
    previous = None
    for text, document in zip(texts, documents, strict=True):
        if document.key != previous:
            mark = b'' if DOCUMENT_MARK.search(b'\n' + text) else document.mark.encode()
            yield closing + (mark and mark + newline * (2 if b'DOCSTART' in mark else 1))
            closing = b'#end document' + newline if mark.startswith(b'#begin') else b''
            previous = document.key
        yield text
    yield closing
