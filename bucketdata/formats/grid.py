"""Finds the lines, cells and sentences of token-a-line text with array operations, and edits its cells."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.files.reading import not_utf8
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.format import (
    MAX_FAULTS_PER_CHUNK,
    MAX_LINE_BYTES,
    MAX_SENTENCE_BYTES,
    MAX_SENTENCE_TOKENS,
    TOO_LONG,
    shorten,
)

BLANK_LINE = re.compile(rb'\n[ \t\r]*\n')
TRAILING = ' \t\r'
_TAB, _LF, _CR, _SPACE = b'\t\n\r '


class Grid:
    """Line `i` is `text[starts[i]:stops[i]]`, without trailing whitespace, and has `n_cells[i]` tab-separated cells."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.bytes = np.frombuffer(text or b'\n', np.uint8)
        marks = np.flatnonzero(self.bytes <= _LF)
        kinds = self.bytes.take(marks)
        if len(kinds) and kinds.min() < _TAB:
            marks, kinds = marks[kinds >= _TAB], kinds[kinds >= _TAB]
        line_ends = np.flatnonzero(kinds == _LF)
        if self.bytes[-1] != _LF:
            marks, line_ends = np.append(marks, len(text)), np.append(line_ends, len(marks))
        self._marks = marks
        self._first_marks = np.concatenate(([0], line_ends[:-1] + 1))
        self.ends = marks.take(line_ends)
        self.starts, self.stops = np.concatenate(([0], self.ends[:-1] + 1)), self.ends.copy()
        self.n_cells = line_ends - self._first_marks + 1
        self._trim()
        self.first_bytes = self.bytes.take(self.starts, mode='clip')
        self.is_blank = self.starts == self.stops
        self._faulty = np.zeros(len(self.starts), bool)
        self._faults: list[tuple[int, str]] = []
        self._check_bytes()

    def line(self, number: int) -> bytes:
        return self.text[self.starts[number] : self.stops[number]]

    def cell_bounds(self, lines: Array, column: int, width: int) -> tuple[Array, Array]:
        """Where a column lies in `lines`, which all have `width` cells."""
        first = self._first_marks.take(lines) + column
        starts = self._marks.take(first - 1) + 1 if column else self.starts.take(lines)
        return starts, self.stops.take(lines) if column == width - 1 else self._marks.take(first)

    def reject(self, lines: Array, explain: Callable[[int], str]) -> None:
        """Note a fault in each of these lines, unless it has one already."""
        lines = lines[~self._faulty[lines]]
        self._faulty[lines] = True
        self._faults += [(line, explain(line)) for line in lines[:MAX_FAULTS_PER_CHUNK].tolist()]

    def has_fault(self, line: int) -> bool:
        return bool(self._faulty[line])

    def faulty_among(self, paragraphs: Array, n_paragraphs: int) -> Array:
        """Which paragraphs have a fault, given each line's paragraph."""
        return np.bincount(paragraphs[self._faulty], minlength=n_paragraphs) > 0

    def follows_fault(self, lines: Array, paragraphs: Paragraphs) -> Array:
        """Whether each of these lines has a fault above it in its paragraph."""
        faults_above = offsets_of(self._faulty)
        following: Array = faults_above[lines] > faults_above[paragraphs.firsts[paragraphs.of_line[lines]]]
        return following

    def to_chunk(self, paragraphs: Paragraphs, tokens: Array, columns: Mapping[str, int], width: int) -> Chunk:
        """The sound sentences, given the lines that are tokens and the position of each column to intern."""
        lengths = np.bincount(paragraphs.of_line[tokens], minlength=len(paragraphs))
        starts, stops = self.starts[paragraphs.firsts], self.stops[paragraphs.lasts]
        too_long = (lengths > MAX_SENTENCE_TOKENS) | (stops - starts > MAX_SENTENCE_BYTES)
        self.reject(paragraphs.firsts[too_long], lambda line: TOO_LONG)
        faulty = self.faulty_among(paragraphs.of_line, len(paragraphs))
        found, sound = faulty | (lengths > 0), ~faulty & (lengths > 0)
        if faulty.any():
            tokens = tokens[sound[paragraphs.of_line[tokens]]]
        interned = {
            name: TextColumn.of_slices(self.text, *self.cell_bounds(tokens, position, width), lengths[sound])
            for name, position in columns.items()
        }
        places = starts[sound], stops[sound], np.flatnonzero(sound[found]), lengths[sound]
        chunk = Chunk(self.text, *places, interned, int(found.sum()), int(faulty.sum()), self._faults)
        chunk.n_lines = len(self.starts) - (not self.text.endswith(b'\n'))
        comments = [self.text[starts[paragraph] : stops[paragraph]] for paragraph in np.flatnonzero(~found).tolist()]
        if count := sum(not text.startswith(b'# global.columns') or b'\n' in text for text in comments):
            chunk.left_out['block(s) of comments with no tokens'] = count
        return chunk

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
            message = 'found a carriage return inside the line. Convert the line ends to LF or CRLF.'
            self.reject(np.unique(lines[returns < self.stops[lines]]), lambda line: message)
        message = f'the line exceeds {MAX_LINE_BYTES >> 20} MiB. Is this the right format?'
        self.reject(np.flatnonzero(self.stops - self.starts > MAX_LINE_BYTES), lambda line: message)
        if not _is_utf8(self.text):
            suspects = np.unique(np.searchsorted(self.ends, np.flatnonzero(self.bytes > 127)))
            self.reject(suspects[[not _is_utf8(self.line(line)) for line in suspects.tolist()]], self._undecodable)

    def _undecodable(self, line: int) -> str:
        try:
            self.line(line).decode()
        except UnicodeDecodeError as error:
            return not_utf8(error)
        raise AssertionError('Arrow and Python disagree about UTF-8')


class SpacedGrid(Grid):
    """A grid whose cells are separated by runs of spaces or tabs."""

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        solid = (self.bytes != _SPACE) & (self.bytes != _TAB) & (self.bytes != _LF) & (self.bytes != _CR)
        edges = np.flatnonzero(np.diff(solid, prepend=False, append=False))
        self._cell_starts, self._cell_stops = edges[0::2], edges[1::2]
        self._first_cells = np.searchsorted(self._cell_starts, self.starts)
        self.n_cells = np.diff(self._first_cells, append=len(self._cell_starts))

    def cell_bounds(self, lines: Array, column: int, width: int) -> tuple[Array, Array]:
        cells = self._first_cells.take(lines) + column
        return self._cell_starts.take(cells), self._cell_stops.take(cells)


class Paragraphs:
    """The runs of lines between breaks. A break counts with the paragraph before it."""

    def __init__(self, is_break: Array) -> None:
        edges = np.flatnonzero(np.diff(is_break, prepend=True, append=True))
        self.firsts, self.lasts = edges[0::2], edges[1::2] - 1
        sizes = np.diff(self.firsts, prepend=0, append=len(is_break))
        self.of_line = np.repeat(np.arange(-1, len(self.firsts)).clip(0), sizes)

    def __len__(self) -> int:
        return len(self.firsts)


def _is_utf8(text: bytes) -> bool:
    if len(text) < 4096:
        return text.decode(errors='ignore').encode() == text
    offsets = pa.py_buffer(np.array([0, len(text)], np.int64))
    try:
        pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(text)]).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def wrong_width(line: bytes, found: int, width: int, separator: str = 'tab') -> str:
    if separator == 'tab' and found == 1 and width > 1 and b' ' in line:
        remedy = 'Have spaces replaced the tabs?'
    else:
        remedy = f'Is a {separator} missing?' if found < width else f'Is there a {separator} too many?'
    return f'expected {width} {separator}-separated columns, found {found}: {shorten(line)}. {remedy}'


def cell_text(value: Any, column: str, forbidden: str = '\t\n\r') -> str:
    """A value as a cell, or `ValueError` if it would not read back."""
    text = '_' if value is None else str(value)
    if isinstance(value, list | tuple | dict | bytes):
        raise ValueError(
            f'column {column} needs one value for each token, as a string or a number, found {shorten(text)}.'
        )
    if not text.strip(' ') or any(character in text for character in forbidden):
        raise ValueError(f'{shorten(text)} in column {column} is empty, or holds a separator or a line break.')
    return text


def checked_line(line: str) -> str:
    """An edited line, or `ValueError` if the reader would trim or refuse it."""
    if line != line.rstrip(TRAILING):
        raise ValueError(f'{shorten(line)} ends in a space, which would not read back.')
    if len(line.encode()) > MAX_LINE_BYTES:
        raise ValueError(f'{shorten(line)} exceeds {MAX_LINE_BYTES >> 20} MiB, and would not read back.')
    return line


def column_texts(values: Any, length: int, column: str, forbidden: str = '\t\n\r') -> list[str]:
    """An assigned value as a column of cells."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f'column {column} needs a sequence of {length} values, found {values!r}.')
    texts = [cell_text(value, column, forbidden) for value in values]
    if len(texts) != length:
        raise ValueError(
            f'column {column} got {len(texts)} values for {length} tokens. Leave out bos, eos and the padding.'
        )
    return texts
