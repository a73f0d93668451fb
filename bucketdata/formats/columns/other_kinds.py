"""Signs that a file which `Columns` can read does not have a token to a line."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from bucketdata.formats.columns.first_tokens import STRAY_QUOTES
from bucketdata.formats.csv.cells import LIST
from bucketdata.formats.csv.rows import Dialect
from bucketdata.formats.diagnosis import likely_separator
from bucketdata.formats.lines.delimited import QUOTED_SEPARATORS
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Doubt
from bucketdata.support.checks import shorten

_ROWS_LOOKED_AT = 100
_BLANK_ROW = re.compile(rb'\n[ \t\r,;"]*\n')
# Several words, or many letters of a script that is written without spaces.
_WHOLE_TEXT = re.compile(r'\S +\S+ +\S+ +\S|[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{10}')
_NUMBERED = re.compile(rb'^1[\t-].*\n[12][\t.-]', re.MULTILINE)
_NO_WORDS = {
    re.compile(rb'\n(\d+)-\d+\t[^\n]*\n\1\t'): 'a multiword range, and is read as a word. Read CoNLL-U with CoNLL',
    re.compile(rb'\n\d+\.\d+(\t[^\t\n]*){9}'): 'an empty node, and is read as a word. Read CoNLL-U with CoNLL',
    re.compile(rb'\n\d+-\d+\.\d+\t\d+-\d+\t'): 'a sub-token of WebAnno, and is read as a word. Export it as CoNLL',
}
# A cell in quotes with a doubled one inside, as the csv module and pandas write every cell that holds a quote.
_DOUBLED_QUOTE = re.compile(rb'"(?<![^\t\n]")(?:[^"\t\n]*"")+[^"\t\n]*"(?![^\t\r\n])')


def guess_records(head: bytes, sep: str | None) -> str | None:
    """Completes "the file ...", if it has a whole example to a row."""
    sep = sep or likely_separator(head, '\t,;')
    if sep is None or sep == ' ':
        return None
    rows = list(islice(Dialect(sep, sep != '\t' or b'\t"' in head).rows(head), _ROWS_LOOKED_AT))
    gaps = (head[before.stop : row.start] for before, row in pairwise(rows))
    if len(rows) < 2 or any(map(_BLANK_ROW.search, gaps)):
        return None
    rows = [row for row in rows if len(row.cells) > 1]
    if 2 * sum(any(map(LIST.fullmatch, row.cells)) for row in rows) > len(rows):
        return (
            'seems to have a list in a cell for each sentence. Read it with CSV, and give fields fn=ast.literal_eval.'
        )
    if 2 * sum(any(map(_WHOLE_TEXT.search, row.cells)) for row in rows) > len(rows):
        return 'seems to have a whole example to a row, and Columns takes each row for one token. Read it with CSV.'
    return None


def line_doubts(chunk: Chunk, sep: str | None) -> Iterator[Doubt]:
    """What may first show anywhere in a file of tabs."""
    if sep in (*QUOTED_SEPARATORS, ' ') or not len(chunk):
        return
    text = b'\n' + chunk.text[:]
    for pattern, what in _NO_WORDS.items() if _NUMBERED.search(text, 0, 4096) else ():
        if found := pattern.search(text):
            yield from _doubt_at(chunk, text, found.start() + 1, f'this line looks like {what}.')
    if b'""' in text and (found := _DOUBLED_QUOTE.search(text)):
        yield from _doubt_at(
            chunk, text, found.start(), f'the quotes in {shorten(found[0])} are read as they stand. {STRAY_QUOTES}'
        )


def _doubt_at(chunk: Chunk, text: bytes, place: int, message: str) -> Iterator[Doubt]:
    """`text` is the chunk's after one more line feed."""
    row = int(chunk.starts.searchsorted(place - 1, 'right')) - 1
    if row >= 0 and place <= chunk.stops[row]:
        yield row, text.count(b'\n', int(chunk.starts[row]) + 1, place), None, message
