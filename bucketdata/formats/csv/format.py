"""The format of CSV with an example to a row. A cell is a string, and may hold line breaks."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import dropwhile, islice
from typing import Any

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array
from bucketdata.formats.csv.cells import new_cell
from bucketdata.formats.csv.faults import MOST_CLASSES, NO_QUOTING, cell_doubts, fault_in, quote_doubts, undecodable
from bucketdata.formats.csv.head import best_reading, column_names
from bucketdata.formats.csv.rows import Dialect, Row
from bucketdata.formats.lines.grid import is_utf8
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Check, Doubt, Failure, Format
from bucketdata.sources.limits import MAX_FAULTS_PER_CHUNK, MAX_SENTENCE_BYTES, UNSKIPPABLE
from bucketdata.support.checks import shorten

# This many bytes after the header are kept, to tell a file's first chunk from one that starts with a repeated header.
_OPENING_BEYOND_HEADER = 200


@dataclass(frozen=True)
class CSVFormat(Format):
    """Options with `compare=False` may differ between files that are written as one."""

    name = 'csv'
    suffixes = ('.csv', '.tsv')
    boundary = None
    _splices_files = True
    _takes_returns = True

    sep: str | None = None
    quoting: bool = True
    has_header: bool = True
    # The transform's keys, and those that the file must have.
    keys: Sequence[int | str] = field(default=(), compare=False)
    required: Sequence[int | str] = field(default=(), compare=False)
    # The separator for a file of one column, in which none can be found.
    usual_sep: str = field(default=',', compare=False)

    # The rest is settled by a file's first rows.
    names: Sequence[str] = ()
    is_spaced: bool = False
    line_end: str = field(default='\n', compare=False)
    # The file's first bytes as Latin-1, by which its first chunk is known. The header ends after `header_size`.
    opening: str = field(default='', compare=False)
    header_size: int = field(default=0, compare=False)

    @property
    def header(self) -> re.Pattern[bytes] | None:  # type: ignore[override]
        return re.compile(re.escape(self._above)) if self.header_size else None

    def for_file(self, head: bytes) -> Format:
        least_width = max((key + 1 for key in self.required if isinstance(key, int)), default=1)
        reading = best_reading(head, self.sep, self.quoting, self.keys, least_width)
        sep = self.sep or (self.usual_sep if reading.width == 1 else reading.sep)
        format = replace(self, sep=sep, line_end='\r' if b'\n' not in head and b'\r' in head else '\n')
        if not head.strip():
            return replace(format, names=list(map(str, self.required)))
        if not self.has_header:
            return replace(format, names=list(map(str, range(reading.width))))
        if reading.header is None:
            raise ValueError(f'the header cannot be read: {shorten(head)}. {NO_QUOTING}')
        return format._with_header(head, reading.header)

    def column_names(self) -> Sequence[str]:
        return self.names

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        width = len(self.names)
        is_decodable = is_utf8(text)
        positions = [n for n, name in enumerate(self.names) if wanted is None or name in wanted]
        # Flat lists, since an object for each row would keep the garbage collector busy.
        cells: list[str] = []
        places: list[int] = []
        faults: list[tuple[int, str]] = []
        for row in self._data_rows(text):
            is_usual = len(row.cells) == width and is_decodable and row.stop - row.start <= MAX_SENTENCE_BYTES
            if not is_usual and (fault := fault_in(row, text[row.start : row.stop], width, self._dialect)):
                faults.append((row.start, fault))
                if len(faults) == MAX_FAULTS_PER_CHUNK and not places:
                    start, first_fault = faults[0]
                    faults[-1] = start, f'{first_fault} Thousands of faulty rows follow. {UNSKIPPABLE}'
                if faults[-1][1].endswith(UNSKIPPABLE):
                    break
                continue
            places += row.start, row.stop, len(places) // 3 + len(faults)
            cells += row.cells[:width]
        columns = {self.names[position]: TextColumn._of_strings(cells[position::width]) for position in positions}
        starts, stops, numbers = np.array(places, np.int64).reshape(-1, 3).T
        lengths = np.ones(len(starts), np.int64)
        chunk = Chunk(text, starts, stops, numbers, lengths, columns, len(starts) + len(faults), len(faults))
        chunk.n_lines = text.count(self.line_end.encode())
        shown = faults[-1:] if faults and faults[-1][1].endswith(UNSKIPPABLE) else faults[:MAX_FAULTS_PER_CHUNK]
        lines = self._lines_at(text, [start for start, _ in shown]).tolist() if shown else []
        chunk.faults = [(line, fault) for line, (_, fault) in zip(lines, shown, strict=True)]
        return chunk

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        return chunk.columns[column].cell(row) if column in chunk.columns else None

    def doubts(self, chunk: Chunk, opens_file: bool) -> Iterator[Doubt]:
        if self.quoting and self.sep == '\t':
            yield from islice(quote_doubts(chunk, len(self.names)), 1)
        for name, column in chunk.columns.items():
            yield from islice(cell_doubts(name, column), 1)

    def check(self, chunk: Chunk, check: Check) -> Iterator[Failure]:
        keys: Sequence[Any] = check
        named = [self.names[key] if type(key) is int and key < len(self.names) else str(key) for key in keys]
        return super().check(chunk, named)

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        return self._rendered(text, edits, {})

    def _sentence_patch(self, chunk: Chunk, row: int, cells: Mapping[str, Any]) -> str:
        return self._rendered(chunk.sentence_text(row), cells, chunk.columns)

    def render_header(self, text: str, added: Sequence[str]) -> str:
        *above, last = text.encode().splitlines(keepends=True)
        header = last.rstrip(b'\r\n').decode()
        written = self._dialect.written_cells(header)[: len(self.names)]
        # A row that gains one of the absent columns gains those before it too.
        n_added = max(map(self._position, added), default=0) + 1 - len(self.names)
        written += [self._dialect.written(name, self._empty_cell) for name in self._absent[: max(n_added, 0)]]
        return b''.join(above).decode() + self._dialect.sep.join(written) + last.decode()[len(header) :]

    def _of_copies(self, sentences: Iterator[bytes]) -> Iterator[bytes]:
        """Copied rows, under the header. If some have gained a column, all get it."""
        rows = [self._dialect.written_cells(sentence.decode().removesuffix('\n')) for sentence in sentences]
        width = max(map(len, rows))
        if self.header_size:
            added = self._absent[: max(width - len(self.names), 0)]
            yield self.render_header(self._above.decode(), added).encode().splitlines()[-1] + b'\n'
        for row in rows:
            yield self._dialect.sep.join(row + [''] * (width - len(row))).encode() + b'\n'

    def _quick_cut(self, text: bytes, size: int) -> int | None:
        return self._dialect.row_after(text, max(size, self.header_size))

    def _first_line_numbers(self, chunk: Chunk) -> Array:
        return self._lines_at(chunk.text[:], chunk.starts)

    def _sentence_meta(self, text: str) -> tuple[dict[str, str], Mapping[str, Any]]:
        return {}, dict(zip(self.names, self._dialect.cells(text), strict=False))

    @property
    def _dialect(self) -> Dialect:
        return Dialect(self.sep or ',', self.quoting, self.is_spaced)

    @property
    def _above(self) -> bytes:
        """The header, and any title above it."""
        return self.opening[: self.header_size].encode('latin-1')

    @property
    def _header_line(self) -> str:
        return self._above.splitlines()[-1].decode() if self.header_size else ''

    @property
    def _absent(self) -> list[str]:
        """The columns that the file lacks, in the order in which predictions add them."""
        present = {*self.names, *range(len(self.names))}
        return [str(key) for key in self.keys if key not in present]

    @property
    def _misleading_suffixes(self) -> Collection[str]:
        return '.json', '.jsonl', '.xls', '.xlsx', *(['.tsv'] if self.sep != '\t' else [])

    @property
    def _empty_cell(self) -> str:
        """The empty cell of a new column. It is in quotes if all the header's cells are."""
        header = self._dialect.written_cells(self._header_line)
        return ' ' * self.is_spaced + '""' * all(map(self._dialect.is_quoted, header))

    def _position(self, name: str) -> int:
        """A column's position. One that the file lacks comes after the file's own."""
        if name in self.names:
            return self.names.index(name)
        if name.isdigit() and int(name) in self.keys and int(name) != len(self.names):
            raise ValueError(f'column {name} cannot be added to a file of {len(self.names)} column(s).')
        return len(self.names) + self._absent.index(name)

    def _lines_at(self, text: bytes, places: Any) -> Array:
        return np.asarray(np.flatnonzero(np.frombuffer(text, np.uint8) == ord(self.line_end)).searchsorted(places))

    def _with_header(self, head: bytes, header: Row) -> CSVFormat:
        if fault := undecodable(head[: header.stop]):
            raise ValueError(fault)
        is_spaced = len(header.cells) > 1 and all(cell.startswith(' ') for cell in header.cells[1:])
        cells = self._dialect._replace(is_spaced=is_spaced).cells(head[header.start : header.stop].decode())
        size = min(header.stop + (2 if head.startswith(b'\r\n', header.stop) else 1), len(head))
        opening = head[: size + _OPENING_BEYOND_HEADER].decode('latin-1')
        names = column_names(cells, self.keys, self.required)
        return replace(self, names=names, is_spaced=is_spaced, header_size=size, opening=opening)

    def _data_rows(self, text: bytes) -> Iterator[Row]:
        """The rows without the header, and without its repeats in files that were joined end to end."""
        rows = self._dialect.rows(text)
        if len(self.names) > 1:
            passed_over = {self._header_line.encode(), b'""'}
            sizes = set(map(len, passed_over))
            rows = (
                row
                for row in rows
                if row.stop - row.start not in sizes or text[row.start : row.stop] not in passed_over
            )
        opens_file = self.opening.encode('latin-1').startswith(text[: len(self.opening)])
        return dropwhile(lambda row: row.start < self.header_size, rows) if opens_file else rows

    def _rendered(self, text: str, edits: Mapping[str, Any], columns: Mapping[str, TextColumn]) -> str:
        dialect = self._dialect
        cells = dialect.cells(text)
        written = dialect.written_cells(text)
        # A row of one empty cell may become a blank line. We would pass over that, but other readers still count it.
        may_vanish = cells == ['']
        for position, name in sorted((self._position(name), name) for name in edits):
            while len(cells) <= position:
                cells.append('')
                written.append(self._empty_cell)
            cell = new_cell(edits[name], cells[position], partial(_has_cell, columns.get(name)))
            if cell != cells[position]:
                cells[position] = cell
                written[position] = dialect.written(cell, written[position])
        row = dialect.sep.join(written)
        if (dialect.cells(row) != cells and not may_vanish) or row == self._header_line:
            raise ValueError(f'{shorten(row)} would not read back as a row of its own.')
        return row


def _has_cell(column: TextColumn | None, cell: str) -> bool:
    return column is not None and len(column.types) <= MOST_CLASSES and cell in column.types.tolist()
