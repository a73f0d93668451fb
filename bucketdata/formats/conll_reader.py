"""Parses and renders CoNLL-X, CoNLL-U and CoNLL-U Plus."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from bucketdata.columns.arrays import Array, spread
from bucketdata.columns.strings import intern_slices
from bucketdata.columns.text import TextColumn
from bucketdata.errors import FormatError
from bucketdata.formats.chunk import Chunk, Findings
from bucketdata.formats.dependencies import isprojective, relations_in
from bucketdata.formats.grid import BLANK_LINE, TRAILING, Blocks, Grid, column_texts, wrong_width
from bucketdata.formats.reader import Demand, Objection, Reader, plain_values, shorten

COLUMNS = ('ID', 'FORM', 'LEMMA', 'CPOS', 'POS', 'FEATS', 'HEAD', 'DEPREL', 'PHEAD', 'PDEPREL')
UD_NAMES = {'UPOS': 'CPOS', 'XPOS': 'POS', 'DEPS': 'PHEAD', 'MISC': 'PDEPREL'}

_HEADER = re.compile(rb'\s*#[ \t]*global\.columns[ \t]*=([^\r\n]*)')
_WORD_ID = re.compile(rb'[1-9][0-9]{0,8}')
_OTHER_ID = re.compile(rb'[1-9][0-9]*-[1-9][0-9]*|(0|[1-9][0-9]*)\.[1-9][0-9]*')
_NOT_A_WORD, _INVALID = 0, -2


@dataclass(frozen=True)
class CoNLLReader(Reader):
    name = 'conll'
    suffixes = ('.conllu', '.conllx', '.conll', '.conllup', '.cupt')
    boundary = BLANK_LINE
    gap = 2
    vectorised = True

    proj: bool = False
    columns: Sequence[str] = COLUMNS

    def for_file(self, head: bytes, name: str) -> Reader:
        header = _HEADER.match(head)
        if header is None:
            return self
        columns = [UD_NAMES.get(column, column) for column in header[1].decode(errors='replace').split()]
        if not columns or len(set(columns)) < len(columns):
            raise FormatError(f'{name}:1: global.columns must name each column once, found {shorten(header[1])}.')
        return replace(self, columns=columns)

    def lacks(self, column: str) -> str | None:
        return None if column in self.columns else f'{column} is not among {" ".join(self.columns)}'

    def parse(self, text: bytes, wanted: Collection[str] | None) -> tuple[Chunk, Findings]:
        grid, width = Grid(text), len(self.columns)
        blocks, is_comment = Blocks(grid.is_blank), grid.first_bytes == ord('#')
        if self.columns[0] != 'ID':
            # A token may start with '#' here, so a comment is told by its shape.
            for line in np.flatnonzero(is_comment).tolist():
                is_comment[line] = self._is_comment(grid.line(line))
        is_row = ~grid.is_blank & ~is_comment
        grid.reject(
            np.flatnonzero(is_row & (grid.n_cells != width)),
            lambda line: wrong_width(grid.line(line), int(grid.n_cells[line]), width),
        )
        rows = np.flatnonzero(is_row & (grid.n_cells == width))
        words = self._words_among(rows, grid, blocks) if 'ID' in self.columns else rows
        needed = None if wanted is None else {*wanted, *['HEAD'] * self.proj}
        positions = {name: i for i, name in enumerate(self.columns) if needed is None or name in needed}
        return grid.to_chunk(blocks, words, positions, width)

    def read(self, text: bytes, wanted: Collection[str] | None = None) -> tuple[Chunk, Findings]:
        chunk, findings = super().read(text, wanted)
        if self.proj and 'HEAD' in chunk.columns:
            column = chunk.columns['HEAD']
            heads = _heads_of(column).tolist()
            bounds = enumerate(pairwise(column.offsets.tolist()))
            # A sentence with an invalid head stays, for whichever field reads it to raise the error.
            sound = (
                (row, heads[a:b]) for row, (a, b) in bounds if _INVALID not in heads[a:b] and max(heads[a:b]) <= b - a
            )
            if crossing := [row for row, sentence in sound if not isprojective(sentence)]:
                findings.left_out['non-projective sentence(s), as proj=True asks'] = len(crossing)
                chunk = chunk.without(crossing)
        return chunk, findings

    def audit(self, chunk: Chunk, demand: Demand) -> Iterator[Objection]:
        kind, name = demand
        if name not in chunk.columns:
            return
        column = chunk.columns[name]
        heads = _heads_of(column) if kind == 'heads' else _highest_heads_of(column)
        expected = "'_' or a head" if kind == 'heads' else "'_' or head:relation pairs with heads"
        for token in np.flatnonzero((heads == _INVALID) | (heads > np.repeat(chunk.lengths, chunk.lengths))).tolist():
            row = int(np.searchsorted(column.offsets, token, 'right')) - 1
            word = token - int(column.offsets[row])
            yield Objection(
                row,
                self._word_lines(chunk.excerpt(row).split('\n'))[word],
                f'expected {expected} from 0 to {chunk.lengths[row]} in {name}, '
                f'found {shorten(column.cell(row)[word])}. Are the columns shifted, or is a line missing?',
            )

    def render(self, excerpt: str, edits: Mapping[str, Any]) -> str:
        lines = excerpt.split('\n')
        words = self._word_lines(lines)
        rows = [lines[number].rstrip(TRAILING).split('\t') for number in words]
        for name, values in edits.items():
            if lack := self.lacks(name):
                raise ValueError(f'{lack}. Add the column to the file first.')
            texts = column_texts(values, len(words), name)
            if name == 'HEAD':
                texts = ['_' if text == '-1' else text for text in texts]
                if not all(
                    text == '_' or (text.isascii() and text.isdigit() and int(text) <= len(words)) for text in texts
                ):
                    raise ValueError(f'heads must be numbers from 0 to {len(words)}, found {plain_values(values)}.')
            if name == 'ID' and texts != [str(number) for number in range(1, len(words) + 1)]:
                raise ValueError('the ids must count from 1.')
            for cells, text in zip(rows, texts, strict=True):
                cells[self.columns.index(name)] = text
        for number, cells in zip(words, rows, strict=True):
            lines[number] = '\t'.join(cells) + lines[number][len(lines[number].rstrip(TRAILING)) :]
        return '\n'.join(lines)

    def _is_comment(self, line: bytes) -> bool:
        if self.columns[0] == 'ID' or not line.startswith(b'#'):
            return line.startswith(b'#')
        return line.startswith(b'# ') or (b'\t' not in line and (len(self.columns) > 1 or b'=' in line))

    def _word_lines(self, lines: list[str]) -> list[int]:
        rows = [(i, line.rstrip(TRAILING).encode()) for i, line in enumerate(lines)]
        rows = [(i, line) for i, line in rows if not self._is_comment(line)]
        if 'ID' not in self.columns:
            return [i for i, _ in rows]
        position = self.columns.index('ID')
        return [i for i, line in rows if line.split(b'\t')[position].isdigit()]

    def _words_among(self, rows: Array, grid: Grid, blocks: Blocks) -> Array:
        """The rows that are words and not ranges or empty nodes. Checks that their ids count from 1."""
        starts, stops = grid.cell_bounds(rows, self.columns.index('ID'), len(self.columns))
        ids, types = intern_slices(grid.text, starts, stops)
        spellings = [types.data[a:b].tobytes() for a, b in pairwise(types.offsets.tolist())]
        numbers = np.array(
            [
                int(s) if _WORD_ID.fullmatch(s) else _NOT_A_WORD if _OTHER_ID.fullmatch(s) else _INVALID
                for s in spellings
            ],
            np.int64,
        ).take(ids)
        grid.reject(
            rows[numbers == _INVALID],
            lambda line: f'expected an id such as 3, 3-4 or 3.1: {shorten(grid.line(line))}. Is a # or a cell missing?',
        )
        words, others, numbers = rows[numbers > 0], rows[numbers == _NOT_A_WORD], numbers[numbers > 0]
        lengths = np.bincount(blocks.of_line[words], minlength=len(blocks))
        expected = spread(1, lengths)
        wrong = np.flatnonzero(numbers != expected)
        if len(wrong):
            # One slip shifts every later id, so only the first in a sentence is reported, and none after a bad line.
            wrong = wrong[np.unique(blocks.of_line[words[wrong]], return_index=True)[1]]
            wrong = wrong[~grid.follows_fault(words[wrong], blocks)]

            def explain(line: int) -> str:
                word = np.searchsorted(words, line)
                remedy = (
                    'Is a blank line missing?' if numbers[word] == 1 else 'Is a line missing, repeated or misplaced?'
                )
                return f'expected id {expected[word]}, found {numbers[word]}: {shorten(grid.line(line))}. {remedy}'

            grid.reject(words[wrong], explain)
        orphans = others[lengths[blocks.of_line[others]] == 0]
        grid.reject(
            orphans[~grid.faulty_among(blocks.of_line, len(blocks))[blocks.of_line[orphans]]],
            lambda line: (
                f'a range or empty node has no words with it: {shorten(grid.line(line))}. Is a blank line extra?'
            ),
        )
        return words


def _head_number(text: str) -> int:
    return -1 if text == '_' else int(text) if text.isascii() and text.isdigit() and len(text) < 10 else _INVALID


def _heads_of(column: TextColumn) -> Array:
    return np.array([_head_number(text) for text in column.types.tolist()], np.int64).take(column.ids)


def _highest_heads_of(column: TextColumn) -> Array:
    def highest(cell: str) -> int:
        try:
            heads = [_head_number(head.partition('.')[0]) for head, _ in relations_in(cell)]
        except ValueError:
            return _INVALID
        return _INVALID if min(heads, default=0) < 0 else max(heads, default=0)

    return np.array([highest(cell) for cell in column.types.tolist()], np.int64).take(column.ids)
