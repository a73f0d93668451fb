"""The format of CSV with an example to a row. A cell is a string, and may hold line breaks."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array
from bucketdata.files.reading import not_utf8
from bucketdata.formats.csv.cells import new_cell
from bucketdata.formats.csv.rows import Dialect, Row
from bucketdata.formats.lines.grid import is_utf8
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Check, Doubt, Failure, Format
from bucketdata.sources.limits import MAX_FAULTS_PER_CHUNK, MAX_SENTENCE_BYTES, TOO_LONG, UNSKIPPABLE
from bucketdata.support.checks import shorten

# In the order in which they win a tie, since prose is full of commas and has no tabs.
_SEPARATORS = '\t,;|'
_MOST_TITLE_ROWS = 10
_ROWS_LOOKED_AT = 200
# A column is taken for one of classes if its cells repeat, or are few.
_MOST_CLASSES = 1000
_FEWEST_CLASSES = 4
_NO_QUOTING = 'If quotes are part of the text, pass quoting=False.'
# A quote in the midst of a cell, which a writer that quotes would have doubled.
_BARE_QUOTE = re.compile(rb'[^\t\n"]"[^\t\r\n"]')


class _Reading(NamedTuple):
    """What a file's first rows are under one separator. `agreement` is the share of them that has its `width`."""

    sep: str
    header: Row | None
    n_keys: int
    width: int
    agreement: float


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
    # That of a file of one column, which has none to go by.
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
        readings = [self._reading(head, sep) for sep in self.sep or _SEPARATORS]
        least_width = max((key + 1 for key in self.required if isinstance(key, int)), default=1)
        fits = [(each.n_keys, each.width >= least_width, each.agreement > 0.5 and each.width > 1) for each in readings]
        best, *others = sorted(
            (each for each, fit in zip(readings, fits, strict=True) if fit == max(fits)),
            key=lambda each: -each.agreement,
        )
        if best.sep != '\t' and others and others[0].agreement == best.agreement and best.width > 1 and not best.n_keys:
            raise ValueError(f'both {best.sep!r} and {others[0].sep!r} could separate the columns. Pass sep=.')
        sep = self.sep or (self.usual_sep if best.width == 1 else best.sep)
        format = replace(self, sep=sep, line_end='\r' if b'\n' not in head and b'\r' in head else '\n')
        if not head.strip():
            return replace(format, names=list(map(str, self.required)))
        if not self.has_header:
            return replace(format, names=list(map(str, range(best.width))))
        return format._with_header(head, best)

    def column_names(self) -> Sequence[str]:
        return self.names

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        width = len(self.names)
        is_decodable = is_utf8(text)
        # Files that were joined end to end repeat their header.
        header = self._above.splitlines()[-1] if self.header_size and width > 1 else b''
        first = self.header_size if self.opening.encode('latin-1').startswith(text[: len(self.opening)]) else 0
        positions = [n for n, name in enumerate(self.names) if wanted is None or name in wanted]
        # Flat lists, since an object for each row would keep the garbage collector busy.
        cells: list[str] = []
        places: list[int] = []
        faults: list[tuple[int, str]] = []
        for row in self._dialect.rows(text):
            size = row.stop - row.start
            if (
                row.start < first
                or (width > 1 and row.cells == [''])
                or (size == len(header) and text.startswith(header, row.start))
            ):
                continue
            if len(row.cells) != width or not is_decodable or size > MAX_SENTENCE_BYTES:
                fault = self._fault_in(row, text[row.start : row.stop], len(faults) < MAX_FAULTS_PER_CHUNK)
                if fault is not None:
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
            yield from islice(self._quote_doubts(chunk), 1)
        for name, column in chunk.columns.items():
            yield from islice(_odd_cells(name, column), 1)

    def check(self, chunk: Chunk, check: Check) -> Iterator[Failure]:
        keys: Sequence[Any] = check
        return super().check(
            chunk, [self.names[key] if type(key) is int and key < len(self.names) else str(key) for key in keys]
        )

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        return self._rendered(text, edits, {})

    def _sentence_patch(self, chunk: Chunk, row: int, cells: Mapping[str, Any]) -> str:
        return self._rendered(chunk.sentence_text(row), cells, chunk.columns)

    def _rendered(self, text: str, edits: Mapping[str, Any], columns: Mapping[str, TextColumn]) -> str:
        dialect = self._dialect
        cells = dialect.cells(text)
        written = dialect.written_cells(text)
        for position, name in sorted((self._position(name), name) for name in edits):
            while len(cells) <= position:
                cells.append('')
                written.append(self._empty_cell)
            if (cell := new_cell(edits[name], cells[position], partial(_has_cell, columns.get(name)))) != cells[
                position
            ]:
                cells[position] = cell
                written[position] = dialect.written(cell, written[position])
        row = dialect.sep.join(written)
        is_lost = dialect.cells(row) != cells and dialect.cells(text) != ['']
        if is_lost or (self.header_size and row.encode() == self._above.splitlines()[-1]):
            raise ValueError(f'{shorten(row)} would not read back as a row of its own.')
        return row

    def render_header(self, text: str, added: Sequence[str]) -> str:
        *above, last = text.encode().splitlines(keepends=True)
        header = last.rstrip(b'\r\n').decode()
        written = self._dialect.written_cells(header)[: len(self.names)]
        # A row that gains one of the absent columns gains those before it too.
        n_added = max(map(self._position, added), default=0) + 1 - len(self.names)
        written += [self._dialect.written(name, self._empty_cell) for name in self._absent[: max(n_added, 0)]]
        return b''.join(above).decode() + self._dialect.sep.join(written) + last.decode()[len(header) :]

    def _of_copies(self, sentences: Iterator[bytes]) -> Iterator[bytes]:
        """They need the header. Where some have gained a column, all do."""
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
    def _absent(self) -> list[str]:
        """The columns that the file lacks, in the order in which predictions add them."""
        return [
            str(key) for key in self.keys if (key >= len(self.names) if isinstance(key, int) else key not in self.names)
        ]

    @property
    def _misleading_suffixes(self) -> Collection[str]:
        return '.json', '.jsonl', '.xls', '.xlsx', *(['.tsv'] if self.sep != '\t' else [])

    @property
    def _empty_cell(self) -> str:
        """That of a new column, which has quotes if all of the header has."""
        header = self._dialect.written_cells(self._above.splitlines()[-1].decode()) if self.header_size else ['']
        return ' ' * self.is_spaced + '""' * all(map(self._dialect.is_quoted, header))

    def _position(self, name: str) -> int:
        """A column that the file lacks comes after its own."""
        if name in self.names:
            return self.names.index(name)
        if name.isdigit() and int(name) in self.keys and int(name) != len(self.names):
            raise ValueError(f'column {name} cannot be added to a file of {len(self.names)} column(s).')
        return len(self.names) + self._absent.index(name)

    def _lines_at(self, text: bytes, places: Any) -> Array:
        return np.asarray(np.flatnonzero(np.frombuffer(text, np.uint8) == ord(self.line_end)).searchsorted(places))

    def _reading(self, head: bytes, sep: str) -> _Reading:
        rows = list(islice(Dialect(sep, self.quoting).rows(head), _ROWS_LOOKED_AT))
        keys = {_folded(key) for key in self.keys if isinstance(key, str)}
        found = [len(keys.intersection(map(_folded, row.cells))) for row in rows[:_MOST_TITLE_ROWS]]
        if self.has_header and max(found, default=0):
            rows = rows[found.index(max(found)) :]
            width = len(rows[0].cells)
        else:
            width = (
                Counter(len(row.cells) for row in rows if row.cells).most_common(1)[0][0]
                if any(row.cells for row in rows)
                else 1
            )
        agreement = sum(len(row.cells) == width for row in rows) / max(len(rows), 1)
        header = next((row for row in rows if len(row.cells) == width), None)
        return _Reading(sep, header, max(found, default=0) if self.has_header else 0, width, agreement)

    def _with_header(self, head: bytes, reading: _Reading) -> CSVFormat:
        if reading.header is None:
            raise ValueError(f'the header cannot be read: {shorten(head)}. {_NO_QUOTING}')
        start, stop, cells, _ = reading.header
        if not is_utf8(head[:stop]):
            raise ValueError(_undecodable(head[:stop]))
        is_spaced = len(cells) > 1 and all(cell.startswith(' ') for cell in cells[1:])
        cells = Dialect(reading.sep, self.quoting, is_spaced).cells(head[start:stop].decode())
        keys = {_folded(key): key for key in self.keys if isinstance(key, str) and key not in cells}
        names = [cell if cell in self.keys else keys.get(_folded(cell), cell) for cell in cells]
        for key in (key for key in self.keys if isinstance(key, str)):
            if names.count(key) > 1 or (key not in names and key in self.required):
                remedy = (
                    'Rename the others.'
                    if key in names
                    else 'Correct the key.'
                    if cells[1:]
                    else 'Correct the key, or pass sep=.'
                )
                raise ValueError(
                    f'the header must name the column {key!r} once, and has {shorten(", ".join(cells), 300)}. {remedy} '
                    'For a file without a header, make the keys positions, and pass header=False.'
                )
        # A column without a name of its own is called by its position, unless another column has that name.
        by_position = [f'<{n}>' if str(n) in names else str(n) for n in range(len(names))]
        names = [name if name and names.count(name) == 1 else by_position[n] for n, name in enumerate(names)]
        size = stop + len(re.match(rb'\r?\n?', head[stop : stop + 2])[0])  # type: ignore[index]
        return replace(
            self, names=names, is_spaced=is_spaced, header_size=size, opening=head[: size + 200].decode('latin-1')
        )

    def _fault_in(self, row: Row, text: bytes, is_shown: bool) -> str | None:
        width = len(self.names)
        if len(text) > MAX_SENTENCE_BYTES and not row.error:
            return TOO_LONG
        if row.error:
            is_open = 'end of data' in row.error
            problem = 'a quote is never closed' if is_open else 'text follows a closing quote'
            if len(text) > MAX_SENTENCE_BYTES:
                problem = f'{TOO_LONG} It may be that a quote is never closed'
            # The lines that follow may be the rest of a cell, and would pass for rows.
            is_alone = not is_open and text.count(b'"') % 2 == 0 and len(text.splitlines()) == 1
            message = f'{problem} in {shorten(text)}. Double each quote inside a quoted cell. {_NO_QUOTING}'
            return message if is_alone else f'{message} {UNSKIPPABLE}'
        if len(row.cells) < width or any(map(str.strip, row.cells[width:])):
            remedy = 'Is one missing?' if len(row.cells) < width else f'Put a cell that holds {self.sep!r} in quotes.'
            remedy += ' If another character separates the columns, pass it as sep=.' if width == 1 else ''
            remedy += f' {_NO_QUOTING}' if self.quoting and b'"' in text else ''
            return f'expected {width} cell(s), found {len(row.cells)}: {shorten(text)}. {remedy}' if is_shown else ''
        return None if is_utf8(text) else _undecodable(text)

    def _quote_doubts(self, chunk: Chunk) -> Iterator[Doubt]:
        """Many files of tabs quote nothing, and a text in one may start with a quote all the same."""
        text = chunk.text[:]
        if b'"' not in text:
            return
        has_bare_quotes = _BARE_QUOTE.search(text) is not None
        for row, (start, stop) in enumerate(zip(chunk.starts.tolist(), chunk.stops.tolist(), strict=True)):
            own = text[start:stop]
            if own.startswith(b'"') or b'\t"' in own:
                tabs = [line.count(b'\t') for line in own.splitlines()]
                if has_bare_quotes or (len(tabs) > 1 and set(tabs) == {len(self.names) - 1} != {0}):
                    yield row, 0, None, f'the quotes in {shorten(own)} are taken to enclose a cell. {_NO_QUOTING}'


def _has_cell(column: TextColumn | None, cell: str) -> bool:
    return column is not None and len(column.types) <= _MOST_CLASSES and cell in column.types.tolist()


def _folded(name: str) -> str:
    return name.strip(' "').casefold()


def _undecodable(text: bytes) -> str:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return not_utf8(error)
    return ''


def _odd_cells(name: str, column: TextColumn) -> Iterator[Doubt]:
    """An empty cell, and among few classes one that differs from another by spaces or letter case alone."""
    for empty in np.flatnonzero(np.diff(column.types.offsets) == 0).tolist():
        remedy = "Fill it in, or leave such rows out with filter(). If it means no label, pass ignore=''."
        yield (
            int((column.ids == empty).argmax()),
            0,
            name,
            f'column {name} has an empty cell, and is read as it stands. {remedy}',
        )
    is_few = len(column.types) <= min(_MOST_CLASSES, max(len(column.ids) // 2, _FEWEST_CLASSES))
    firsts: dict[str, str] = {}
    for number, cell in enumerate(column.types.tolist() if is_few else ()):
        if (first := firsts.setdefault(cell.strip().casefold(), cell)) != cell:
            remedy = 'If they are one, give its field fn=lambda cell: cell.strip().lower(), and otherwise fn=str.'
            message = f'column {name} has both {shorten(first)} and {shorten(cell)}. {remedy}'
            yield int((column.ids == number).argmax()), 0, name, message
