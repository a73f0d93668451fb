"""Cells that one character separates, with a spreadsheet's quoting where that is a comma or a semicolon."""

from dataclasses import replace

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.formats.lines.grid import Grid

QUOTED_SEPARATORS = (',', ';')
_QUOTE = ord('"')


def unquoted(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if len(cell) > 1 and cell[0] == cell[-1] == '"' else cell


def quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


class DelimitedGrid(Grid):
    """`n_written` counts a line's cells with all the empty ones at its end."""

    def __init__(self, text: bytes, sep: str, width: int = 0) -> None:
        super().__init__(text)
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
            is_outside = (np.searchsorted(quotes, marks) - before[lines]) % 2 == 0
            marks, lines = marks[is_outside], lines[is_outside]
        self.n_written = np.bincount(lines, minlength=len(self.starts)) + 1
        marks_before = offsets_of(self.n_written - 1)
        self._starts = np.insert(marks + len(mark), marks_before[:-1], self.starts)
        self._stops = np.insert(marks, marks_before[1:], self.stops)
        self._first_cells = offsets_of(self.n_written)[:-1]
        filled_until = np.where(self._stops > self._starts, np.arange(len(self._starts)) + 1, 0)
        n_filled = (np.maximum.reduceat(filled_until, self._first_cells) - self._first_cells).clip(0)
        self.is_blank = n_filled == 0
        self.n_cells = np.where((n_filled <= width) & (width <= self.n_written), width, n_filled)

    def cell_bounds(self, lines: Array, column: Array | int) -> tuple[Array, Array]:
        cells: Array = self._first_cells.take(lines) + column
        return self._starts.take(cells), self._stops.take(cells)

    def column(self, lines: Array, position: Array | int, lengths: Array) -> TextColumn:
        column = super().column(lines, position, lengths)
        if not self._has_quotes or _QUOTE not in column.types.data:
            return column
        types = TextColumn.of_tokens(list(map(unquoted, column.types.tolist())), [])
        return replace(column, ids=types.ids.take(column.ids), types=types.types)
