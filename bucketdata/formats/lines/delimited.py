"""Cells that one character separates, with a spreadsheet's quoting where that is a comma or a semicolon."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.formats.lines.grid import Grid, Paragraphs
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.limits import TOO_LONG

QUOTED_SEPARATORS = (',', ';')
# Unicode keeps these two characters free for such uses.
HIDDEN_FEED = '\ufdd0'
_HIDING = str.maketrans('\n\r', HIDDEN_FEED + '\ufdd1')
_SHOWING = {hidden: shown for shown, hidden in _HIDING.items()}
_AS_SPACES = bytes.maketrans(b'\n\r', b'  ')
_QUOTE = ord('"')


def unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def cells_with_breaks(text: bytes, sep: str | None) -> list[tuple[int, int, bool]]:
    """Where the quoted cells that hold line breaks start and stop, and whether each one is in doubt.

    It is where all its lines could be rows of their own, since a file that quotes nothing may have `"` as a token.
    """
    if sep not in QUOTED_SEPARATORS or b'"' not in text:
        return []
    data = np.frombuffer(text, np.uint8)
    if not (np.flatnonzero(data == _QUOTE).searchsorted(np.flatnonzero(data == ord('\n'))) % 2).any():
        return []
    mark = sep.encode()
    found = []
    for cell in re.finditer(rb'(?<![^\n%b])"[^"]*(?:""[^"]*)*"(?=%b|\r?\n|\Z)' % (mark, mark), text):
        if b'\n' in cell[0]:
            stop = text.find(b'\n', cell.end())
            lines = text[text.rfind(b'\n', 0, cell.start()) + 1 : len(text) if stop < 0 else stop].split(b'\n')
            is_doubtful = len({line.count(mark) for line in lines if line.strip()}) == 1
            spans_sentences = is_doubtful and not all(line.strip(mark + b' \r') for line in lines)
            if not lines[0].startswith(b'# ') and not spans_sentences:
                found.append((*cell.span(), is_doubtful))
    return found


def whole_rows(text: bytes, sep: str | None) -> bytes:
    """The text with spaces for the line breaks inside cells."""
    return _unbroken(text, cells_with_breaks(text, sep))


def _unbroken(text: bytes, cells: list[tuple[int, int, bool]]) -> bytes:
    changed = bytearray(text if cells else b'')
    for start, stop, _ in cells:
        changed[start:stop] = text[start:stop].translate(_AS_SPACES)
    return bytes(changed) or text


def with_breaks_hidden(text: str, sep: str | None) -> str:
    """The text with stand-ins for the line breaks inside cells, so that each line is a whole row."""
    if sep not in QUOTED_SEPARATORS or '"' not in text:
        return text
    data = text.encode()
    for start, stop, _ in reversed(cells_with_breaks(data, sep)):
        data = data[:start] + data[start:stop].decode().translate(_HIDING).encode() + data[stop:]
    return data.decode()


def with_breaks_shown(text: str) -> str:
    return text.translate(_SHOWING) if HIDDEN_FEED in text else text


class DelimitedGrid(Grid):
    """`n_written` counts a line's cells with all the empty ones at its end. A quoted line break ends no line."""

    def __init__(self, text: bytes, sep: str, width: int = 0) -> None:
        broken = cells_with_breaks(text, sep)
        self._has_breaks = bool(broken)
        super().__init__(_unbroken(text, broken))
        self.text = text
        mark = sep.encode()
        marks = np.flatnonzero(self.bytes == mark[0])
        for offset, byte in enumerate(mark[1:], 1):
            marks = marks[self.bytes.take(marks + offset, mode='clip') == byte]
        lines = np.searchsorted(self.ends, marks)
        self._has_quotes = sep in QUOTED_SEPARATORS and b'"' in text
        self.is_unbalanced = np.zeros(len(self.starts), bool)
        if self._has_quotes:
            quotes = np.flatnonzero(self.bytes == _QUOTE)
            before = np.searchsorted(quotes, self.starts)
            self.is_unbalanced = np.diff(before, append=len(quotes)) % 2 == 1
            doubtful = [start for start, _, is_doubtful in broken if is_doubtful]
            self.is_unbalanced[self.ends.searchsorted(doubtful)] = True
            is_outside = (np.searchsorted(quotes, marks) - before[lines]) % 2 == 0
            marks = marks[is_outside]
            lines = lines[is_outside]
        self.n_written = np.bincount(lines, minlength=len(self.starts)) + 1
        marks_before = offsets_of(self.n_written - 1)
        self._starts = np.insert(marks + len(mark), marks_before[:-1], self.starts)
        self._stops = np.insert(marks, marks_before[1:], self.stops)
        self._first_cells = offsets_of(self.n_written)[:-1]
        filled_until = np.where(self._stops > self._starts, np.arange(len(self._starts)) + 1, 0)
        n_filled = (np.maximum.reduceat(filled_until, self._first_cells) - self._first_cells).clip(0)
        self.is_blank = n_filled == 0
        if self._has_quotes and b'""' in text:
            sizes = self._stops - self._starts
            is_empty = (sizes == 0) | ((sizes == 2) & (self.bytes.take(self._starts, mode='clip') == _QUOTE))
            self.is_blank = np.logical_and.reduceat(is_empty, self._first_cells) & ~self.is_unbalanced
        self.n_cells = np.where((n_filled <= width) & (width <= self.n_written), width, n_filled)

    def cell_bounds(self, lines: Array, column: Array | int) -> tuple[Array, Array]:
        cells: Array = self._first_cells.take(lines) + column
        return self._starts.take(cells), self._stops.take(cells)

    def to_chunk(
        self, paragraphs: Paragraphs, tokens: Array, columns: Mapping[str, int | slice], too_long: str = TOO_LONG
    ) -> Chunk:
        chunk = super().to_chunk(paragraphs, tokens, columns, too_long)
        if self._has_breaks:
            feeds = np.flatnonzero(np.frombuffer(self.text, np.uint8) == ord('\n'))
            chunk.faults = [(int(feeds.searchsorted(self.starts[line])), why) for line, why in chunk.faults]
            chunk.n_lines = len(feeds)
        return chunk

    def column(self, lines: Array, position: Array | int, lengths: Array) -> TextColumn:
        column = super().column(lines, position, lengths)
        if not self._has_quotes or _QUOTE not in column.types.data:
            return column
        types = TextColumn.of_tokens(list(map(unquoted, column.types.tolist())), [])
        return replace(column, ids=types.ids.take(column.ids), types=types.types)
