"""CoNLL-X, CoNLL-U and CoNLL-U Plus, and plain text that is to be parsed."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array, spread, sum_rows
from bucketdata.errors import FormatError
from bucketdata.fields.field import RawField
from bucketdata.files.reading import File, content_suffix, open_text
from bucketdata.formats import dependencies
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.chunk_transform import ChunkTransform, are_files, token_rows
from bucketdata.formats.format import MAX_LINE_BYTES, Check, Failure, Format, shorten
from bucketdata.formats.grid import (
    BLANK_LINE,
    TRAILING,
    Grid,
    Paragraphs,
    cell_text,
    checked_line,
    column_texts,
    wrong_width,
)
from bucketdata.formats.source import Source
from bucketdata.formats.transform import Slot, slots_of

COLUMNS = ('ID', 'FORM', 'LEMMA', 'CPOS', 'POS', 'FEATS', 'HEAD', 'DEPREL', 'PHEAD', 'PDEPREL')
UD_NAMES = {'UPOS': 'CPOS', 'XPOS': 'POS', 'DEPS': 'PHEAD', 'MISC': 'PDEPREL'}

_HEADER = re.compile(rb'\s*#[ \t]*global\.columns[ \t]*=([^\r\n]*)\r*\n?')
_WORD_ID = re.compile(rb'[1-9][0-9]{0,8}')
_OTHER_ID = re.compile(rb'[1-9][0-9]*-[1-9][0-9]*|(0|[1-9][0-9]*)\.[1-9][0-9]*')
_NOT_A_WORD, _INVALID = 0, -2
Tokenizer = Callable[[str], Iterable[str]]
_STARTS_AS_CONLL = re.compile(rb'\s*#\s*global\.columns|(\s*#[^\n]*\n)*\s*[01][-.0-9]*(\t[^\t\n]*){5}')


@dataclass(frozen=True)
class CoNLLFormat(Format):
    name = 'conll'
    suffixes = ('.conllu', '.conllx', '.conll', '.conllup', '.cupt')
    boundary = BLANK_LINE
    gap = 2
    header = _HEADER
    vectorised = True

    proj: bool = field(default=False, compare=False)
    columns: Sequence[str] = COLUMNS

    def for_file(self, head: bytes) -> Format:
        header = _HEADER.match(head)
        if header is None:
            return replace(self, columns=list(COLUMNS))
        columns = [UD_NAMES.get(column, column) for column in header[1].decode(errors='replace').split()]
        if not columns or len(set(columns)) < len(columns):
            raise ValueError(f'global.columns must name each column once, found {shorten(header[1])}.')
        return replace(self, columns=columns)

    def column_names(self) -> Sequence[str]:
        return self.columns

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        grid, width = Grid(text), len(self.columns)
        paragraphs, is_comment = Paragraphs(grid.is_blank), grid.first_bytes == ord('#')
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
        words = self._words_among(rows, grid, paragraphs) if 'ID' in self.columns else rows
        if wanted is not None and self.proj:
            wanted = {*wanted, 'HEAD'}
        positions = {name: i for i, name in enumerate(self.columns) if wanted is None or name in wanted}
        chunk = grid.to_chunk(paragraphs, words, positions, width)
        if self.proj and 'HEAD' in chunk.columns and (crossing := _non_projective(chunk.columns['HEAD'])):
            chunk.left_out['non-projective sentence(s), as proj=True asks'] = len(crossing)
            return chunk.without(crossing)
        return chunk

    def check(self, chunk: Chunk, check: Check) -> Iterator[Failure]:
        kind, name = check
        if name not in chunk.columns:
            return
        column = chunk.columns[name]
        heads = _by_token(_head_number if kind == 'heads' else _highest_head, column)
        expected = "'_' or a head" if kind == 'heads' else "'_' or head:relation pairs with heads"
        tokens = np.flatnonzero((heads == _INVALID) | (heads > np.repeat(chunk.lengths, chunk.lengths)))
        rows, firsts = np.unique(np.searchsorted(column.offsets, tokens, 'right') - 1, return_index=True)
        for row, token in zip(rows.tolist(), tokens[firsts].tolist(), strict=True):
            word = token - int(column.offsets[row])
            yield (
                row,
                self._word_lines(chunk.sentence_text(row).split('\n'))[word],
                f'expected {expected} from 0 to {chunk.lengths[row]} in {name}, '
                f'found {shorten(column.cell(row)[word])}. Are the columns shifted, or is a line missing?',
            )

    def losses(self, chunk: Chunk, check: Check) -> Mapping[str, Array]:
        if check[0] != 'relations':
            return {}
        column, by_type = chunk.columns[check[1]], []
        for cell in column.types.tolist():
            heads = [head for head, _ in dependencies.relations_in(cell)] if _highest_head(cell) != _INVALID else []
            by_type.append(len(heads) - len({head for head in heads if '.' not in head}))
        counts = sum_rows(np.array(by_type, np.int64).take(column.ids), column.offsets)
        return {'edge(s) that come from an empty node or repeat a head': counts}

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        lines = text.split('\n')
        words = self._word_lines(lines)
        rows = [lines[number].rstrip(TRAILING).split('\t') for number in words]
        for name, values in edits.items():
            if name not in self.columns:
                raise ValueError(f'{name} is not among {" ".join(self.columns)}. Add the column to the file first.')
            texts = column_texts(values, len(words), name)
            if name == 'HEAD':
                texts = ['_' if head == '-1' else head for head in texts]
                if not all(-1 <= _head_number(head) <= len(words) for head in texts):
                    raise ValueError(f'heads must be numbers from 0 to {len(words)}, found {values}.')
            if name == 'ID' and texts != [str(number) for number in range(1, len(words) + 1)]:
                raise ValueError('the ids must count from 1.')
            for cells, cell in zip(rows, texts, strict=True):
                cells[self.columns.index(name)] = cell
        for number, cells in zip(words, rows, strict=True):
            line = checked_line('\t'.join(cells))
            if self._is_comment(line.encode()):
                raise ValueError(f'{shorten(line)} would read back as a comment.')
            lines[number] = line + lines[number][len(lines[number].rstrip(TRAILING)) :]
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

    def _words_among(self, rows: Array, grid: Grid, paragraphs: Paragraphs) -> Array:
        """The rows that are words and not ranges or empty nodes. Checks that their ids count from 1."""
        starts, stops = grid.cell_bounds(rows, self.columns.index('ID'), len(self.columns))
        column = TextColumn.of_slices(grid.text, starts, stops, [len(rows)])
        spellings = [column.types.data[a:b].tobytes() for a, b in pairwise(column.types.offsets.tolist())]
        numbers = np.array(list(map(_word_number, spellings)), np.int64).take(column.ids)
        grid.reject(
            rows[numbers == _INVALID],
            lambda line: f'expected an id such as 3, 3-4 or 3.1: {shorten(grid.line(line))}. Is a # or a cell missing?',
        )
        words, others, numbers = rows[numbers > 0], rows[numbers == _NOT_A_WORD], numbers[numbers > 0]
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
        return words


def _word_number(text: bytes) -> int:
    if _WORD_ID.fullmatch(text):
        return int(text)
    return _NOT_A_WORD if _OTHER_ID.fullmatch(text) else _INVALID


def _head_number(text: str) -> int:
    return -1 if text == '_' else int(text) if text.isascii() and text.isdigit() and len(text) < 10 else _INVALID


def _highest_head(cell: str) -> int:
    try:
        heads = [_head_number(head.partition('.')[0]) for head, _ in dependencies.relations_in(cell)]
    except ValueError:
        return _INVALID
    return _INVALID if min(heads, default=0) < 0 else max(heads, default=0)


def _by_token(function: Callable[[str], int], column: TextColumn) -> Array:
    return np.array(list(map(function, column.types.tolist())), np.int64).take(column.ids)


def _non_projective(column: TextColumn) -> list[int]:
    """A sentence with an invalid head is not listed, so that whichever field reads it raises the error."""
    heads = _by_token(_head_number, column).tolist()
    trees = enumerate(heads[start:stop] for start, stop in pairwise(column.offsets.tolist()))
    sound = ((row, tree) for row, tree in trees if _INVALID not in tree and max(tree) <= len(tree))
    return [row for row, tree in sound if not dependencies.isprojective(tree)]


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, slot: setattr(self, name, slot), doc=f'`{name}`.')


class CoNLL(ChunkTransform):
    """Dependency treebanks. Comments, multiword ranges and empty nodes are kept, but are not tokens.

    Each slot takes a field or a tuple of them, under its CoNLL-X name or its UD name. `extra` binds further columns
    of a CoNLL-U Plus file by name, as targets.

    Reader options, given to `Dataset`: `encoding`; `on_error='skip'`; `proj=True`, which leaves out non-projective
    sentences in training mode; and `tokenizer`, which splits each line of a `.txt` file or each string of a list.
    """

    _format = CoNLLFormat()
    fields = list(COLUMNS)
    UPOS, XPOS, DEPS, MISC = map(_alias, UD_NAMES.values())

    get_arcs = staticmethod(dependencies.get_arcs)
    get_sibs = staticmethod(dependencies.get_sibs)
    get_edges = staticmethod(dependencies.get_edges)
    get_labels = staticmethod(dependencies.get_labels)
    build_relations = staticmethod(dependencies.build_relations)
    isprojective = staticmethod(dependencies.isprojective)
    istree = staticmethod(dependencies.istree)

    def __init__(
        self,
        ID: Slot = None,
        FORM: Slot = None,
        LEMMA: Slot = None,
        CPOS: Slot = None,
        POS: Slot = None,
        FEATS: Slot = None,
        HEAD: Slot = None,
        DEPREL: Slot = None,
        PHEAD: Slot = None,
        PDEPREL: Slot = None,
        *,
        UPOS: Slot = None,
        XPOS: Slot = None,
        DEPS: Slot = None,
        MISC: Slot = None,
        extra: Mapping[str, Slot] | None = None,
    ) -> None:
        super().__init__()
        self.ID, self.FORM, self.LEMMA, self.CPOS, self.POS = ID, FORM, LEMMA, CPOS, POS
        self.FEATS, self.HEAD, self.DEPREL, self.PHEAD, self.PDEPREL = FEATS, HEAD, DEPREL, PHEAD, PDEPREL
        for (ud_name, name), slot in zip(UD_NAMES.items(), (UPOS, XPOS, DEPS, MISC), strict=True):
            if slot is not None:
                if getattr(self, name) is not None:
                    raise ValueError(f'{ud_name} and {name} are one column. Bind both fields to one, as a tuple.')
                setattr(self, name, slot)
        self._extra = list(extra or ())
        if standard := {*COLUMNS, *UD_NAMES}.intersection(self._extra):
            raise ValueError(f'Bind {", ".join(sorted(standard))} by keyword, not in extra.')
        if extra:
            self.fields = [*COLUMNS, *extra]
            vars(self).update(extra)

    @property
    def src(self) -> tuple[Any, ...]:
        return self.FORM, self.LEMMA, self.CPOS, self.POS, self.FEATS

    @property
    def tgt(self) -> tuple[Any, ...]:
        return self.HEAD, self.DEPREL, self.PHEAD, self.PDEPREL, *(getattr(self, name) for name in self._extra)

    @property
    def _keys(self) -> Sequence[str]:  # type: ignore[override]
        return self.fields[: len(COLUMNS) + len(self._extra)]

    def checks_for(self, field: RawField) -> list[Check]:
        column = self.fields[slots_of(self)[field.name]]
        if field.fn in (dependencies.get_arcs, dependencies.get_sibs):
            return [('heads', column)]
        return [('relations', column)] if field.fn in (dependencies.get_edges, dependencies.get_labels) else []

    @staticmethod
    def toconll(tokens: Sequence[str | Sequence[str]]) -> str:
        r"""A sentence of words, (word, tag) pairs or (word, lemma, tag) triples as CoNLL lines.

        >>> CoNLL.toconll([('Hi', 'INTJ')])
        '1\tHi\t_\tINTJ\t_\t_\t_\t_\t_\t_\n'
        """
        lines = []
        for number, row in enumerate(token_rows(tokens), 1):
            if not 1 <= len(row) <= 3 or not isinstance(row[0], str):
                raise ValueError(f'a token must be a word, (word, tag) or (word, lemma, tag), found {row!r}.')
            lemma, tag = (None, None, *row[1:])[-2:]
            word = row[0] if not row[0].strip(' ') else cell_text(row[0], 'FORM')
            lines.append(f'{number}\t{word}\t{cell_text(lemma, "LEMMA")}\t{cell_text(tag, "CPOS")}' + '\t_' * 6 + '\n')
        return ''.join(lines)

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        proj: bool = False,
        tokenizer: Tokenizer | None = None,
        **unrelated: Any,
    ) -> Source:
        if not are_files(data) and callable(tokenizer):
            data = (list(tokenizer(item)) if isinstance(item, str) else item for item in data)
        source = self._open(data, CoNLLFormat(bool(proj and self.training and are_files(data))), encoding, on_error)
        is_text = [_is_plain_text(file, encoding, tokenizer) for file in source.files]
        if (not source.files or any(is_text)) and unrelated.get('lang') is not None and tokenizer is None:
            raise ValueError('lang= does not load a tokenizer. Pass tokenizer=, a function from a line to its words.')
        if not any(is_text):
            return source
        texts = {number: file for number, file in enumerate(source.files) if is_text[number]}
        spelled = {number: partial(self._spell_lines, file, encoding, tokenizer) for number, file in texts.items()}
        options = {'sentence_per_line': is_text, 'extra': self._extra, 'tokenizer': tokenizer}
        return replace(source, spelled=spelled, options=options)

    def _spell(self, instance: Any) -> str:
        return self.toconll(instance).replace('\n', '\t_' * len(self._extra) + '\n') + '\n'

    def _spell_lines(self, file: File, encoding: str, tokenizer: Tokenizer | None) -> Iterator[bytes]:
        return self._spell_numbered(_tokenized_lines(file, encoding, tokenizer), file.name)

    def _spell_numbered(self, instances: Iterable[tuple[int, Any]], name: str) -> Iterator[bytes]:
        if self._extra:
            standard = {name: ud_name for ud_name, name in UD_NAMES.items()}
            yield f'# global.columns = {" ".join(standard.get(c, c) for c in (*COLUMNS, *self._extra))}\n'.encode()
        yield from super()._spell_numbered(instances, name)


def _is_plain_text(file: File, encoding: str, tokenizer: Tokenizer | None) -> bool:
    if content_suffix(file.name) != '.txt' and not (file.opened_as and tokenizer is not None):
        return False
    with open_text(file, encoding) as stream:
        return not _STARTS_AS_CONLL.match(stream.read(1 << 16))


def _tokenized_lines(file: File, encoding: str, tokenizer: Tokenizer | None) -> Iterator[tuple[int, list[str]]]:
    with open_text(file, encoding) as stream:
        for number, line in stream.lines(MAX_LINE_BYTES):
            if '\r' in line:
                raise FormatError(f'{file.name}:{number}: found a carriage return inside the line. Use LF or CRLF.')
            if line := line.strip(' \t'):
                # Not `str.split`, which would also split at a no-break space.
                yield number, re.split('[ \t]+', line) if tokenizer is None else list(tokenizer(line))
