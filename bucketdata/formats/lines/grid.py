"""Finds the lines, cells and sentences of token-a-line text with array operations."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array, narrow, offsets_of, spread
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, not_utf8
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.limits import (
    MAX_FAULTS_PER_CHUNK,
    MAX_LINE_BYTES,
    MAX_SENTENCE_BYTES,
    MAX_SENTENCE_TOKENS,
    TOO_LONG,
)

BLANK_LINE = re.compile(rb'\n[ \t\r]*\n')
TRAILING = ' \t\r'
# The name of the chart of a ragged file's varying columns.
REST = '<rest>'
_TAB, _LF, _CR, _SPACE = b'\t\n\r '


class Grid:
    """Line `i` is `text[starts[i]:stops[i]]`, without trailing whitespace, and has `n_cells[i]` tab-separated cells.

    Empty cells at a line's end count only where they make up `width`.
    """

    def __init__(self, text: bytes, width: int = 0) -> None:
        self.text = text
        self.bytes = np.frombuffer(text or b'\n', np.uint8)
        marks = np.flatnonzero(self.bytes <= _LF)
        kinds = self.bytes.take(marks)
        if len(kinds) and kinds.min() < _TAB:
            marks = marks[kinds >= _TAB]
            kinds = kinds[kinds >= _TAB]
        line_ends = np.flatnonzero(kinds == _LF)
        if self.bytes[-1] != _LF:
            line_ends = np.append(line_ends, len(marks))
            marks = np.append(marks, len(text))
        self._marks = marks
        self._first_marks = np.concatenate(([0], line_ends[:-1] + 1))
        self.ends = marks.take(line_ends)
        self.starts = np.concatenate(([0], self.ends[:-1] + 1))
        self.stops = self.ends.copy()
        self.n_cells = line_ends - self._first_marks + 1
        self._trim()
        self._is_trimmed = not np.array_equal(self.stops, self.ends)
        self.first_bytes = self.bytes.take(self.starts, mode='clip')
        self.is_blank = self.starts == self.stops
        if width:
            short = np.flatnonzero(
                (self.n_cells < width) & (line_ends - self._first_marks >= width - 1) & ~self.is_blank
            )
            stops = self.stops[short] + width - self.n_cells[short]
            are_tabs = marks[self._first_marks[short] + width - 2] == stops - 1
            self.stops[short[are_tabs]] = stops[are_tabs]
            self.n_cells[short[are_tabs]] = width
        self.is_faulty = np.zeros(len(self.starts), bool)
        self.faults: list[tuple[int, str]] = []
        self._check_bytes()

    def line(self, number: int) -> bytes:
        return self.text[self.starts[number] : self.stops[number]]

    def cell_bounds(self, lines: Array, column: Array | int) -> tuple[Array, Array]:
        """Where a column lies in these lines, which all have it."""
        first: Array = self._first_marks.take(lines) + column
        starts = self._marks.take(first - 1) + 1
        if len(first) and first[0] == 0:
            starts[0] = 0
        stops = self._marks.take(first)
        return starts, np.minimum(stops, self.stops.take(lines)) if self._is_trimmed else stops

    def column(self, lines: Array, position: Array | int, lengths: Array) -> TextColumn:
        """The cells at a position of these lines. A negative one counts from each line's end."""
        if isinstance(position, int) and position < 0:
            position = self.n_cells.take(lines) + position
        return TextColumn.of_slices(self.text, *self.cell_bounds(lines, position), lengths)

    def reject(self, lines: Array, explain: Callable[[int], str]) -> None:
        """Note a fault in each of these lines, unless it has one already."""
        lines = lines[~self.is_faulty[lines]]
        self.is_faulty[lines] = True
        self.faults += [(line, explain(line)) for line in lines[:MAX_FAULTS_PER_CHUNK].tolist()]

    def odd_widths(self, lines: Array, paragraphs: Paragraphs) -> Array:
        """Those of these lines that have another number of cells than the first of them in their paragraph."""
        _, firsts, sizes = np.unique(paragraphs.of_line[lines], return_index=True, return_counts=True)
        odd: Array = lines[self.n_cells[lines] != np.repeat(self.n_cells[lines[firsts]], sizes)]
        return odd

    def faulty_among(self, paragraphs: Array, n_paragraphs: int) -> Array:
        """Which paragraphs have a fault, given each line's paragraph."""
        return np.bincount(paragraphs[self.is_faulty], minlength=n_paragraphs) > 0

    def follows_fault(self, lines: Array, paragraphs: Paragraphs) -> Array:
        """Whether each of these lines has a fault above it in its paragraph."""
        faults_above = offsets_of(self.is_faulty)
        following: Array = faults_above[lines] > faults_above[paragraphs.firsts[paragraphs.of_line[lines]]]
        return following

    def to_chunk(
        self, paragraphs: Paragraphs, tokens: Array, columns: Mapping[str, int | slice], too_long: str = TOO_LONG
    ) -> Chunk:
        """The sound sentences, given the lines that are tokens and the position of each column to intern.

        A slice gives a chart, from its `start` to a `stop` that counts from each line's end.
        """
        lengths = np.bincount(paragraphs.of_line[tokens], minlength=len(paragraphs))
        starts = self.starts[paragraphs.firsts]
        stops = self.stops[paragraphs.lasts]
        is_long = (lengths > MAX_SENTENCE_TOKENS) | (stops - starts > MAX_SENTENCE_BYTES)
        self.reject(paragraphs.firsts[is_long], lambda line: too_long)
        faulty = self.faulty_among(paragraphs.of_line, len(paragraphs))
        found = faulty | (lengths > 0)
        sound = ~faulty & (lengths > 0)
        if faulty.any():
            tokens = tokens[sound[paragraphs.of_line[tokens]]]
        interned = {
            name: self._chart(tokens, at, lengths[sound])
            if isinstance(at, slice)
            else self.column(tokens, at, lengths[sound])
            for name, at in columns.items()
        }
        places = starts[sound], stops[sound], np.flatnonzero(sound[found]), lengths[sound]
        chunk = Chunk(self.text, *places, interned, int(found.sum()), int(faulty.sum()), self.faults)
        chunk.n_lines = len(self.starts) - (not self.text.endswith(b'\n'))
        comments = [self.text[starts[paragraph] : stops[paragraph]] for paragraph in np.flatnonzero(~found).tolist()]
        if count := sum(not text.startswith(b'# global.columns') or b'\n' in text for text in comments):
            chunk.left_out['block(s) of comments with no tokens'] = count
        return chunk

    def _chart(self, lines: Array, columns: slice, lengths: Array) -> TextColumn:
        widths = self.n_cells.take(lines) + columns.stop - columns.start
        rows = np.repeat(spread(0, lengths), widths)
        across = spread(0, widths)
        sizes = lengths * widths.take(offsets_of(lengths)[:-1])
        cells = self.column(np.repeat(lines, widths), across + columns.start, sizes)
        return replace(cells, kind='rows', corners=narrow(np.stack([rows, across], 1)), sides=narrow(lengths))

    def _trim(self) -> None:
        if b'\r' in self.text:
            self.stops -= (self.bytes.take(self.stops - 1) == _CR) & (self.stops > self.starts)
        last = self.bytes.take(self.stops - 1)
        lines = np.flatnonzero(((last == _SPACE) | (last == _TAB) | (last == _CR)) & (self.stops > self.starts))
        if len(lines):
            bounds = zip(self.starts[lines].tolist(), self.stops[lines].tolist(), strict=True)
            self.stops[lines] = [start + len(self.text[start:stop].rstrip(b' \t\r')) for start, stop in bounds]
            self.n_cells[lines] = np.searchsorted(self._marks, self.stops[lines]) - self._first_marks[lines] + 1

    def _check_bytes(self) -> None:
        if b'\r' in self.text:
            returns = np.flatnonzero(self.bytes == _CR)
            lines = np.searchsorted(self.ends, returns)
            self.reject(np.unique(lines[returns < self.stops[lines]]), lambda line: LONE_CARRIAGE_RETURN)
        message = f'the line exceeds {MAX_LINE_BYTES >> 20} MiB. Is this the right format?'
        self.reject(np.flatnonzero(self.stops - self.starts > MAX_LINE_BYTES), lambda line: message)
        if not is_utf8(self.text):
            suspects = np.unique(np.searchsorted(self.ends, np.flatnonzero(self.bytes > 127)))
            self.reject(suspects[[not is_utf8(self.line(line)) for line in suspects.tolist()]], self._undecodable)

    def _undecodable(self, line: int) -> str:
        try:
            self.line(line).decode()
        except UnicodeDecodeError as error:
            return not_utf8(error)
        raise AssertionError('Arrow and Python disagree about UTF-8')


class SpacedGrid(Grid):
    """A grid whose cells are separated by runs of spaces or tabs. Line `i` has those from `first_cells[i]`.

    A line that lacks one of `width` cells, and starts with two spaces, has a space as its first cell.
    """

    def __init__(self, text: bytes, width: int = 0) -> None:
        super().__init__(text)
        solid = (self.bytes != _SPACE) & (self.bytes != _TAB) & (self.bytes != _LF) & (self.bytes != _CR)
        edges = np.flatnonzero(np.diff(solid, prepend=False, append=False))
        self._set_cells(edges[0::2], edges[1::2])
        indented = (self.first_bytes == _SPACE) & ~self.is_blank
        short = np.flatnonzero(indented & (self.n_cells == width - 1))
        short = short[self.cell_starts[self.first_cells[short]] == self.starts[short] + 2]
        # Where whole lines are indented too, the short ones have lost a cell.
        if len(short) and not (indented & (self.n_cells == width)).any():
            cells = self.first_cells[short]
            starts = self.starts[short]
            self._set_cells(np.insert(self.cell_starts, cells, starts), np.insert(self.cell_stops, cells, starts + 1))

    def cell_bounds(self, lines: Array, column: Array | int) -> tuple[Array, Array]:
        cells = self.first_cells.take(lines) + column
        return self.cell_starts.take(cells), self.cell_stops.take(cells)

    def _set_cells(self, starts: Array, stops: Array) -> None:
        self.cell_starts = starts
        self.cell_stops = stops
        self.first_cells = np.searchsorted(starts, self.starts)
        self.n_cells = np.diff(self.first_cells, append=len(starts))


class Paragraphs:
    """Runs of lines, each from one of `firsts` to one of `lasts`. A line between two counts with the one before it."""

    def __init__(self, firsts: Array, lasts: Array, n_lines: int) -> None:
        self.firsts = firsts
        self.lasts = lasts
        sizes = np.diff(firsts, prepend=0, append=n_lines)
        self.of_line = np.repeat(np.arange(-1, len(firsts)).clip(0), sizes)

    @classmethod
    def between(cls, is_break: Array) -> Paragraphs:
        edges = np.flatnonzero(np.diff(is_break, prepend=True, append=True))
        return cls(edges[0::2], edges[1::2] - 1, len(is_break))

    def __len__(self) -> int:
        return len(self.firsts)

    def cut_after(self, lines: Array, is_blank: Array) -> Paragraphs:
        """These paragraphs, ended at those lines too, and without blank lines at either end."""
        n_lines = len(is_blank)
        inside = spread(self.firsts, self.lasts + 1 - self.firsts)
        inside = inside[~is_blank[inside]]
        labels = self.of_line[inside] + np.searchsorted(lines, inside)
        firsts = np.diff(labels, prepend=-1) > 0
        lasts = np.diff(labels, append=2 * n_lines) > 0
        return Paragraphs(inside[firsts], inside[lasts], n_lines)


def is_utf8(text: bytes) -> bool:
    if len(text) < 4096:
        return text.decode(errors='ignore').encode() == text
    offsets = pa.py_buffer(np.array([0, len(text)], np.int64))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(text)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
