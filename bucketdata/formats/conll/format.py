"""The format of CoNLL-X, CoNLL-U and CoNLL-U Plus files."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, spread, sum_rows
from bucketdata.fields.kind import SPACES
from bucketdata.formats import diagnosis
from bucketdata.formats.conll import blanking, dependencies, empty_nodes, surface
from bucketdata.formats.conll.attributes import attribute_in, set_attribute
from bucketdata.formats.conll.comments import comment_in, set_comment
from bucketdata.formats.conll.heads import (
    INVALID,
    as_edges,
    as_head,
    by_token,
    checked_heads,
    head_number,
    highest_head,
    n_lost,
    non_projective,
)
from bucketdata.formats.conll.lines import COLUMNS, DEPS, MISC, STANDARD_NAMES, UD_NAMES, Lines
from bucketdata.formats.conll.made_columns import made_from, with_made_columns
from bucketdata.formats.lines.grid import BLANK_LINE, REST, TRAILING, Grid, Paragraphs
from bucketdata.formats.lines.line import Line, chart_rows, column_texts, token_values, with_plain_cells
from bucketdata.formats.lines.splice import as_word, spliced
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Annotation, Blanks, Check, Doubt, Failure, Format
from bucketdata.sources.new_columns import CellRule, NewColumn, Spans
from bucketdata.support.checks import shorten
from bucketdata.transforms.sentence import Sentence, scratch_copy

_HEADER = re.compile(rb'\s*#[ \t]*global\.columns[ \t]*=([^\r\n]*)\r*\n?')
# Its ninth and tenth columns are heads.
_CONLL_2009 = re.compile(rb'^1\t([^\t\n]*\t){7}(\d+\t(\d+|_)|_\t\d+)\t[^\t\n]*\t', re.MULTILINE)
_WORD_ID = re.compile(rb'[1-9][0-9]{0,8}')
_OTHER_ID = re.compile(rb'[1-9][0-9]*-[1-9][0-9]*|(0|[1-9][0-9]*)\.[1-9][0-9]*')
# What an id that is no word's counts as.
_RANGE = 0
_EMPTY_NODE = -1
_RANGES = '<ranges>'
_MAY_BE_COLUMNS = 'If the file is not CoNLL-X or CoNLL-U, read it with Columns.'


@dataclass(frozen=True)
class CoNLLFormat(Format):
    name = 'conll'
    suffixes = ('.conllu', '.conllx', '.conll', '.conllup', '.cupt')
    boundary = BLANK_LINE
    gap = 2
    header = _HEADER
    vectorised = True
    _keyed_options = ('proj', 'columns')
    _annotations = {'ranges': Annotation(lambda own, text: surface.ranges_of(own._lines(text)), surface.are_ranges)}
    _document_mark = '# newdoc'
    _can_blank = True
    _strict_suffix = '.conllu'

    proj: bool = field(default=False, compare=False)
    columns: Sequence[str] = COLUMNS
    ragged: bool = False
    # The `extra` columns of a ragged format that this file lacks, and that predictions add.
    absent: Sequence[str] = ()
    # The comments, the attributes and the spaces that are read as columns.
    made: Sequence[str] = ()
    empty_nodes: bool = False

    def for_file(self, head: bytes) -> Format:
        columns = list(self.columns)
        if header := _HEADER.match(head):
            columns = [UD_NAMES.get(column, column) for column in header[1].decode(errors='replace').split()]
            if not columns or len(set(columns)) < len(columns):
                raise ValueError(f'global.columns must name each column once, found {shorten(header[1])}.')
        elif self.ragged and Grid(head).n_cells.max() <= len(COLUMNS) < len(columns):
            return replace(self, columns=list(COLUMNS), absent=columns[len(COLUMNS) :])
        made = [
            key for key in self.made if key not in columns and (key == SPACES or made_from(key) in (None, *columns))
        ]
        return replace(self, columns=columns, made=made or ())

    def column_names(self) -> Sequence[str]:
        return [*self.columns, *([REST] if self._varies else []), *self.made]

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        grid = self._grid(text)
        paragraphs = Paragraphs.between(grid.is_blank)
        is_comment = grid.first_bytes == ord('#')
        if self.columns[0] != 'ID':
            # A token may start with '#' here, so a comment is told by its shape.
            for line in np.flatnonzero(is_comment).tolist():
                is_comment[line] = self._is_comment(grid.line(line))
        # Ranges and empty nodes need no more than the usual columns.
        least = min(len(self.columns), len(COLUMNS)) if self._varies and self.columns[0] == 'ID' else len(self.columns)
        rows = self._wide_enough(np.flatnonzero(~grid.is_blank & ~is_comment), least, grid, paragraphs)
        words, others = self._tokens_among(rows, grid, paragraphs) if 'ID' in self.columns else (rows, rows[:0])
        if self._varies:
            words = self._wide_enough(words, len(self.columns), grid, paragraphs)
            grid.reject(grid.odd_widths(words, paragraphs), partial(diagnosis.uneven_sentence, grid))
        chunk = grid.to_chunk(paragraphs, words, self._positions(wanted))
        if self.made or self.empty_nodes:
            irregular = _rows_at(chunk, grid.starts[others])
            chunk = with_made_columns(chunk, self.made, self.empty_nodes, irregular, self._lines)
        if self.proj and 'HEAD' in chunk.columns and (crossing := non_projective(chunk.columns['HEAD'])):
            chunk.left_out['non-projective sentence(s), as proj=True asks'] = len(crossing)
            return chunk.without(crossing)
        return chunk

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        if column == REST and not self._varies:
            return [[] for _ in range(chunk.lengths[row])]
        return super().cell(chunk, row, column)

    def token_lines(self, text: str) -> Sequence[int]:
        if self.empty_nodes:
            return [i for i, entry in enumerate(self._lines(text).entries) if entry.is_word or entry.is_empty_node]
        if self.columns[0] == 'ID':
            first = 0 if text.startswith('1\t') else text.count('\n', 0, text.find('\n1\t') + 1)
            n_lines = text.count('\n') + 1
            # Ids count from 1, so the last one tells whether only words follow the first.
            if text.startswith(f'{n_lines - first}\t', text.rfind('\n') + 1):
                return range(first, n_lines)
            return [i for i, line in enumerate(text.split('\n')) if line.partition('\t')[0].rstrip(TRAILING).isdigit()]
        rows = [(i, line.rstrip(TRAILING).encode()) for i, line in enumerate(text.split('\n'))]
        rows = [(i, line) for i, line in rows if not self._is_comment(line)]
        if 'ID' not in self.columns:
            return [i for i, _ in rows]
        position = self.columns.index('ID')
        return [i for i, line in rows if line.split(b'\t')[position].isdigit()]

    def doubts(self, chunk: Chunk, opens_file: bool) -> Iterator[Doubt]:
        return diagnosis.odd_cells(self, chunk)

    def check(self, chunk: Chunk, check: Check) -> Iterator[Failure]:
        kind, name = check
        if name not in chunk.columns:
            return
        column = chunk.columns[name]
        heads = by_token(head_number if kind == 'heads' else highest_head, column)
        expected = "'_' or a head" if kind == 'heads' else "'_' or head:relation pairs with heads"
        tokens = np.flatnonzero((heads == INVALID) | (heads > np.repeat(chunk.lengths, chunk.lengths)))
        rows, firsts = np.unique(np.searchsorted(column.offsets, tokens, 'right') - 1, return_index=True)
        for row, token in zip(rows.tolist(), tokens[firsts].tolist(), strict=True):
            word = token - int(column.offsets[row])
            yield (
                row,
                self.token_lines(chunk.sentence_text(row))[word],
                f'expected {expected} from 0 to {chunk.lengths[row]} in {name}, '
                f'found {shorten(column.cell(row)[word])}. Are the columns shifted, or is a line missing?',
            )

    def losses(self, chunk: Chunk, check: Check) -> Mapping[str, Array]:
        if check[0] != 'relations':
            return {}
        column = chunk.columns[check[1]]
        counts = sum_rows(by_token(n_lost, column), column.offsets)
        return {'edge(s) that come from an empty node or repeat a head': counts}

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        made = {key: edits[key] for key in (*self.made, _RANGES) if key in edits}
        cells = {name: cell for name, cell in edits.items() if name not in made} if made else edits
        if self.empty_nodes and 'ID' in self.columns:
            cells = {**cells, **empty_nodes.with_ids(self._lines(text), cells)}
        edited = self._with_cells(text, cells) if cells else text
        if DEPS in cells and empty_nodes.EMPTY_HEAD.search(edited.replace('\t', '|')):
            lines = self._lines(edited)
            pairs = zip(lines.entries, self._lines(text).entries, strict=True)
            changed = [new for new, old in pairs if new[DEPS] != old[DEPS]]
            empty_nodes.require_heads(lines, 'Empty nodes cannot be added.', changed, lines.nodes())
        return self._with_made(edited, made) if made else edited

    def _with_made(self, text: str, edits: Mapping[str, Any]) -> str:
        lines = self._lines(text)
        tokens = lines.read_by_fields(self.empty_nodes)
        with surface.text_following(lines) if edits.keys() & {_RANGES, 'MISC.SpaceAfter'} else nullcontext():
            for key, cell in edits.items():
                if attribute := attribute_in(key):
                    for token, value in zip(tokens, token_values(cell, len(tokens)), strict=True):
                        set_attribute(token, *attribute, value)
                elif name := comment_in(key):
                    set_comment(lines, name, cell)
                elif key == _RANGES:
                    surface.set_ranges(lines, cell)
        return str(lines)

    def _with_cells(self, text: str, edits: Mapping[str, Any]) -> str:
        words = self.token_lines(text)
        # A line that starts with its id cannot become a comment.
        if self.columns[0] == 'ID' and all(name in self.columns[1:] for name in edits):
            new = {
                self.columns.index(name): self._checked(text, cell, len(words), name) for name, cell in edits.items()
            }
            if (edited := with_plain_cells(text, words, '\t', new)) is not None:
                return edited
        texts = text.split('\n')
        columns = [*self.columns, *self.absent]
        lines = [Line(texts[number], '\t', len(self.columns)) for number in words]
        for line in lines if self.absent and not edits.keys() <= set(self.columns) else ():
            line.splice(len(line), len(line), [None] * len(self.absent), 'extra')
        for name, values in edits.items():
            if name == REST:
                for line, cells in zip(lines, chart_rows(values, len(words)), strict=True):
                    line.splice(len(columns), len(line), cells, 'rest')
            elif name in columns:
                for line, value in zip(lines, self._checked(text, values, len(words), name), strict=True):
                    line.set(columns.index(name), value, STANDARD_NAMES.get(name, name))
            else:
                raise ValueError(f'{name} is not among {" ".join(columns)}. Add the column to the file first.')
        for number, line in zip(words, lines, strict=True):
            texts[number] = str(line)
            if self._is_comment(texts[number].rstrip(TRAILING).encode()):
                raise ValueError(f'{shorten(texts[number])} would read back as a comment.')
        return '\n'.join(texts)

    def _cell_rule(self, column: str) -> CellRule | None:
        may_become_comment = self.columns[0] != 'ID'
        depends_on_empty_nodes = self.empty_nodes and column in ('HEAD', 'DEPREL', DEPS)
        if may_become_comment or depends_on_empty_nodes or column not in self.columns[1:]:
            return None
        return CellRule(self.columns.index(column), {'HEAD': as_head, DEPS: as_edges}.get(column, as_word))

    def _spliced(self, spans: Spans, columns: Sequence[NewColumn]) -> Spans:
        grid = self._grid(spans.text)
        rows = np.flatnonzero(~grid.is_blank & (grid.first_bytes != ord('#')))
        starts, stops = grid.cell_bounds(rows, 0)
        # The id of a range or of an empty node has at least three bytes, and few others do.
        long = np.flatnonzero(stops - starts > 2)
        ids = (spans.text[start:stop] for start, stop in zip(starts[long].tolist(), stops[long].tolist(), strict=True))
        are_others = [b'-' in each or (b'.' in each and not self.empty_nodes) for each in ids]
        return spliced(spans, grid, np.delete(rows, long[are_others]), columns)

    def _guess_foreign(self, head: bytes) -> str | None:
        if self.ragged and not _HEADER.match(head) and _CONLL_2009.search(head[:4096]):
            return 'looks like CoNLL-2009, whose columns are others. Read it with Columns.'
        return diagnosis.guess_foreign(head)

    def _sentence_attribute(self, sentence: Any, name: str) -> Any:
        if name == 'projective':
            return dependencies.isprojective(dependencies.get_arcs(sentence.values[COLUMNS.index('HEAD')]))
        return partial(_with_tree, sentence) if name == 'conll_format' else None

    def _overlapping(self, column: str) -> Collection[str]:
        if column == SPACES:
            return MISC, 'MISC.SpaceAfter', _RANGES
        if column in self.made:
            return [whole] if (whole := made_from(column)) else []
        return [key for key in self.made if key != SPACES and made_from(key) == column]

    def _blanked(self, text: str, blanks: Blanks) -> str:
        lines = self._lines(text)
        blanking.blank(lines, blanks, self.empty_nodes)
        return str(lines)

    def _may_keep_beside(self, columns: Collection[str]) -> bool:
        return DEPS in columns and not self.empty_nodes

    def _kept_beside(self, patch: bytes) -> Sequence[str]:
        if any(entry.is_empty_node for entry in self._lines(patch.decode()).entries):
            return ['empty nodes and their edges, which a model can predict only with empty_nodes=True']
        return ()

    def _completed(self, text: str, number: int, spaces: Sequence[str]) -> str:
        lines = self._lines(text)
        surface.complete(lines, number, spaces)
        return str(lines)

    def _grid(self, text: bytes) -> Grid:
        return Grid(text, len(self.columns) if self._varies else 0)

    def _lines(self, text: str) -> Lines:
        return Lines(text, [*self.columns, *self.absent], self._is_comment)

    def _positions(self, wanted: Collection[str] | None) -> dict[str, int | slice]:
        """Where the columns to parse lie: the wanted ones, and those that decide which sentences are read."""
        positions: dict[str, int | slice] = {name: position for position, name in enumerate(self.columns)}
        if self._varies:
            positions[REST] = slice(len(self.columns), 0)
        if wanted is None:
            return positions
        needed = {*wanted, *map(made_from, self.made)}
        if self.proj:
            needed.add('HEAD')
        if self.empty_nodes:
            needed.update(['HEAD', DEPS])
        return {name: position for name, position in positions.items() if name in needed}

    def _checked(self, text: str, values: Any, length: int, name: str) -> list[Any]:
        if name == 'HEAD':
            return checked_heads(values, length)
        if name != 'ID':
            return token_values(values, length)
        lines = self._lines(text)
        ids = [entry['ID'] for entry in lines.read_by_fields(self.empty_nodes)]
        if column_texts(values, length, name) != ids:
            raise ValueError('the ids must count from 1.')
        return ids

    @property
    def _varies(self) -> bool:
        return self.ragged and not self.absent

    def _is_comment(self, line: bytes) -> bool:
        if self.columns[0] == 'ID' or not line.startswith(b'#'):
            return line.startswith(b'#')
        return line.startswith(b'# ') or (b'\t' not in line and (len(self.columns) > 1 or b'=' in line))

    def _wide_enough(self, lines: Array, width: int, grid: Grid, paragraphs: Paragraphs) -> Array:
        """The lines that have `width` cells or, in a ragged file, at least those. The others are faults."""
        fits = grid.n_cells[lines] >= width if self._varies else grid.n_cells[lines] == width
        if fits.all():
            return lines
        uneven = set(paragraphs.of_line[grid.odd_widths(lines, paragraphs)].tolist())

        def explain(line: int) -> str:
            found = int(grid.n_cells[line])
            message = diagnosis.wrong_width(grid.line(line), found, width)
            if paragraphs.of_line[line] in uneven and found < width:
                return message
            if self._varies and found >= len(COLUMNS):
                return f'{message} The columns of extra= must be in every sentence.'
            return f'{message} {diagnosis.MAY_BE_RAGGED if found > width else _MAY_BE_COLUMNS}'

        grid.reject(lines[~fits], explain)
        sound: Array = lines[fits]
        return sound

    def _tokens_among(self, rows: Array, grid: Grid, paragraphs: Paragraphs) -> tuple[Array, Array]:
        """The rows that are tokens, and those that are ranges or empty nodes. Checks that words count from 1."""
        column = grid.column(rows, self.columns.index('ID'), np.array([len(rows)]))
        spellings = [column.types.data[a:b].tobytes() for a, b in pairwise(column.types.offsets.tolist())]
        numbers = np.array(list(map(_word_number, spellings)), np.int64).take(column.ids)
        grid.reject(
            rows[numbers == INVALID],
            lambda line: f'expected an id such as 3, 3-4 or 3.1: {shorten(grid.line(line))}. Is a # or a cell missing?',
        )
        words = rows[numbers > 0]
        others = rows[(numbers == _RANGE) | (numbers == _EMPTY_NODE)]
        tokens = rows[(numbers > 0) | (numbers == _EMPTY_NODE)] if self.empty_nodes else words
        numbers = numbers[numbers > 0]
        lengths = np.bincount(paragraphs.of_line[words], minlength=len(paragraphs))
        expected = spread(1, lengths)
        wrong = np.flatnonzero(numbers != expected)
        if len(wrong):
            # One slip shifts every later id, so only the first in a sentence is reported, and none after a bad line.
            wrong = wrong[np.unique(paragraphs.of_line[words[wrong]], return_index=True)[1]]
            wrong = wrong[~grid.follows_fault(words[wrong], paragraphs)]

            def explain(line: int) -> str:
                word = np.searchsorted(words, line)
                remedy = (
                    'Is a blank line missing?' if numbers[word] == 1 else 'Is a line missing, repeated or misplaced?'
                )
                return f'expected id {expected[word]}, found {numbers[word]}: {shorten(grid.line(line))}. {remedy}'

            grid.reject(words[wrong], explain)
        orphans = others[lengths[paragraphs.of_line[others]] == 0]
        grid.reject(
            orphans[~grid.faulty_among(paragraphs.of_line, len(paragraphs))[paragraphs.of_line[orphans]]],
            lambda line: (
                f'a range or empty node has no words with it: {shorten(grid.line(line))}. Is a blank line extra?'
            ),
        )
        return tokens, others


def _with_tree(sentence: Sentence, arcs: Sequence[Any] | None = None, rels: Sequence[str] | None = None) -> str:
    twin = scratch_copy(sentence)
    for column, values in (('HEAD', arcs), ('DEPREL', rels)):
        if values is not None:
            twin.values[COLUMNS.index(column)] = values
    return str(twin)


def _rows_at(chunk: Chunk, offsets: Array) -> Array:
    """The rows that hold any of these places in the chunk's text."""
    return np.flatnonzero(offsets.searchsorted(chunk.stops) > offsets.searchsorted(chunk.starts))


def _word_number(text: bytes) -> int:
    if _WORD_ID.fullmatch(text):
        return int(text)
    if not _OTHER_ID.fullmatch(text):
        return INVALID
    return _RANGE if b'-' in text else _EMPTY_NODE
