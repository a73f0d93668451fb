"""The lines that show where documents start, for sentences that are taken out of their source."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from bucketdata.building.rows import Rows
from bucketdata.corpus.own_documents import lacks_id
from bucketdata.sources.documents import DOCUMENT_MARK, Document
from bucketdata.sources.format import Format
from bucketdata.transforms.transform import slots_of
from bucketdata.writing.request import Request

logger = logging.getLogger(__name__)


def documents_to_mark(request: Request, format: Format) -> list[Document]:
    """Each row's document, with the mark that is to open it. That is nothing if the file is to have no marks."""
    rows = request.rows
    is_in_column = 'document' in slots_of(rows.members[0].corpus.transform)
    if not format._document_mark and (is_in_column or not request.by_document):
        return []
    documents = rows.documents()
    marks = {document.key: document.mark for document in documents}
    if is_in_column and not all(marks.values()):
        _report_lost_ids(request, documents)
        return []
    if not format._document_mark:
        if len(marks) > 1:
            logger.warning(
                f'{request.output.name}: this format cannot show where documents start, so the {len(marks)} read back '
                'as one. Save each alone, or keep their ids in a column that is bound to a field called document.'
            )
        return []
    # One document needs no mark, unless a later sentence has it among its comments.
    is_moved = len(marks) == 1 and 'newdoc' in documents[0].mark and _has_later_mark(rows)
    if not (request.by_document or is_moved or (len(marks) > 1 and any(marks.values()))):
        return []
    # The start of a file opens a document by itself.
    spare = next((mark for mark in marks.values() if 'DOCSTART' in mark), format._document_mark)
    return [each if each.mark or not number else each._replace(mark=spare) for number, each in enumerate(documents)]


def _has_later_mark(rows: Rows) -> bool:
    excerpts = (corpus.excerpt(row) for corpus, row in map(rows.corpus_of, rows.numbers[1:].tolist()))
    return any(each and DOCUMENT_MARK.search(f'\n{each.text}'.encode()) for each in excerpts)


def _report_lost_ids(request: Request, documents: Sequence[Document]) -> None:
    changes = [position for position, (before, own) in enumerate(pairwise(documents), 1) if before.key != own.key]
    if count := sum(map(lacks_id, request.rows.select(np.array(changes, np.int64)).raw_values('document'))):
        logger.warning(
            f'{request.output.name}: {count} document(s) start with a sentence that has no id, and read back as part '
            'of the one before. Assign each sentence its id first.'
        )


def with_marks(texts: Iterable[bytes], documents: Sequence[Document], newline: bytes) -> Iterator[bytes]:
    """Each of the `texts` is a sentence with the gap after it."""
    closing = b''
    previous = None
    for text, document in zip(texts, documents, strict=True):
        if document.key != previous:
            mark = b'' if b'newdoc' in text and DOCUMENT_MARK.search(b'\n' + text) else document.mark.encode()
            yield closing + (mark and mark + newline * (2 if b'DOCSTART' in mark else 1))
            closing = b'#end document' + newline if mark.startswith(b'#begin') else b''
            previous = document.key
        elif document.mark.startswith('#') and document.mark.encode() in text:
            text = re.sub(b'(?m)^%s\r?\n' % re.escape(document.mark.encode()), b'', text)
        yield text
    yield closing
