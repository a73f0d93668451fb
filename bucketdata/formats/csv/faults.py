"""What is wrong with a row of CSV, or may not be read as it was meant."""

import re
from collections.abc import Iterator

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.files.reading import not_utf8
from bucketdata.formats.csv.rows import Dialect, Row
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Doubt
from bucketdata.sources.limits import MAX_SENTENCE_BYTES, TOO_LONG, UNSKIPPABLE
from bucketdata.support.checks import shorten

NO_QUOTING = 'If quotes are part of the text, pass quoting=False.'
# A column is taken for one of classes if its cells repeat, or are few.
MOST_CLASSES = 1000
_FEWEST_CLASSES = 4
# A quote in the midst of a cell, which a writer that quotes would have doubled.
_BARE_QUOTE = re.compile(rb'[^\t\n"]"[^\t\r\n"]')


def fault_in(row: Row, text: bytes, width: int, dialect: Dialect) -> str | None:
    """What is wrong with a row, if anything. `text` is that row alone."""
    if row.error:
        return _misquoted(text, is_open='end of data' in row.error)
    if len(text) > MAX_SENTENCE_BYTES:
        return TOO_LONG
    if len(row.cells) >= width and not any(map(str.strip, row.cells[width:])):
        return undecodable(text)
    remedies = ['Is one missing?' if len(row.cells) < width else f'Put a cell that holds {dialect.sep!r} in quotes.']
    if width == 1:
        remedies.append('If another character separates the columns, pass it as sep=.')
    if dialect.quoting and b'"' in text:
        remedies.append(NO_QUOTING)
    return f'expected {width} cell(s), found {len(row.cells)}: {shorten(text)}. {" ".join(remedies)}'


def undecodable(text: bytes) -> str | None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return not_utf8(error)
    return None


def quote_doubts(chunk: Chunk, width: int) -> Iterator[Doubt]:
    """The rows whose quotes may be part of the text, since many files of tabs use no quoting."""
    text = chunk.text[:]
    if b'"' not in text:
        return
    has_bare_quotes = _BARE_QUOTE.search(text) is not None
    for row, (start, stop) in enumerate(zip(chunk.starts.tolist(), chunk.stops.tolist(), strict=True)):
        own = text[start:stop]
        if own.startswith(b'"') or b'\t"' in own:
            tabs = [line.count(b'\t') for line in own.splitlines()]
            # Each line of the quoted cell would be a whole row by itself.
            looks_like_rows = len(tabs) > 1 and width > 1 and set(tabs) == {width - 1}
            if has_bare_quotes or looks_like_rows:
                yield row, 0, None, f'the quotes in {shorten(own)} are taken to enclose a cell. {NO_QUOTING}'


def cell_doubts(name: str, column: TextColumn) -> Iterator[Doubt]:
    """Any empty cell and, in a column of few classes, any that differs from another only by spaces or letter case."""

    def doubt(type_id: int, problem: str) -> Doubt:
        return int((column.ids == type_id).argmax()), 0, name, f'column {name} has {problem}'

    for empty in np.flatnonzero(np.diff(column.types.offsets) == 0).tolist():
        remedy = "Fill it in, or leave such rows out with filter(). If it means no label, pass ignore=''."
        yield doubt(empty, f'an empty cell, and is read as it stands. {remedy}')
    is_few = len(column.types) <= min(MOST_CLASSES, max(len(column.ids) // 2, _FEWEST_CLASSES))
    firsts: dict[str, str] = {}
    for number, cell in enumerate(column.types.tolist() if is_few else ()):
        if (first := firsts.setdefault(cell.strip().casefold(), cell)) != cell:
            remedy = 'If they are one, give its field fn=lambda cell: cell.strip().lower(), and otherwise fn=str.'
            yield doubt(number, f'both {shorten(first)} and {shorten(cell)}. {remedy}')


def _misquoted(text: bytes, is_open: bool) -> str:
    problem = 'a quote is never closed' if is_open else 'text follows a closing quote'
    if len(text) > MAX_SENTENCE_BYTES:
        problem = f'{TOO_LONG} It may be that a quote is never closed'
    message = f'{problem} in {shorten(text)}. Double each quote inside a quoted cell. {NO_QUOTING}'
    # The lines that follow may be the rest of a cell, and would pass for rows.
    is_alone = not is_open and text.count(b'"') % 2 == 0 and len(text.splitlines()) == 1
    return message if is_alone else f'{message} {UNSKIPPABLE}'
