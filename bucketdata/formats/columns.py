"""Token-a-line files in the manner of CoNLL-2003."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bucketdata.fields.field import RawField
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.chunk_transform import KeyedTransform, are_files, token_rows
from bucketdata.formats.format import Check, Format
from bucketdata.formats.grid import (
    BLANK_LINE,
    TRAILING,
    Grid,
    Paragraphs,
    SpacedGrid,
    cell_text,
    checked_line,
    column_texts,
    wrong_width,
)
from bucketdata.formats.source import Source
from bucketdata.formats.transform import Slot

_DOCUMENT_START = re.compile(rb'-DOCSTART-($|[ \t])')
_KEY_AND_VALUE = re.compile(rb'# [^\s=][^\t=]* =( |$)')
_SPACED_CELL = re.compile(r'[^ \t]+')


@dataclass(frozen=True)
class ColumnsFormat(Format):
    name = 'columns'
    suffixes = ('.conll', '.iob', '.iob2', '.bio', '.bioes', '.tsv')
    boundary = BLANK_LINE
    gap = 2
    vectorised = True

    sep: str | None = None
    comments: bool | None = field(default=None, compare=False)
    width: int = 0

    def for_file(self, head: bytes) -> Format:
        """The separator and the width are those of most lines, so that an error names the line that is wrong."""
        lines = [line.rstrip(b' \t\r') for line in head.split(b'\n')]
        lines = [line for line in lines if line and not _DOCUMENT_START.match(line)]
        lines = [line for line in lines if not line.startswith(b'#')] or lines
        sep = self.sep or ('\t' if 2 * sum(b'\t' in line for line in lines) >= max(len(lines), 1) else ' ')
        widths = Counter(line.count(b'\t') + 1 if sep == '\t' else _n_spaced_cells(line) for line in lines)
        return replace(self, sep=sep, width=widths.most_common(1)[0][0] if widths else 1)

    def column_names(self) -> Sequence[str]:
        return list(map(str, range(self.width)))

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        grid = Grid(text) if self.sep == '\t' else SpacedGrid(text)
        is_break, is_token = grid.is_blank.copy(), ~grid.is_blank
        dashed = np.flatnonzero((grid.first_bytes == ord('-')) & (grid.stops - grid.starts >= len('-DOCSTART-')))
        for line in dashed.tolist():
            if _DOCUMENT_START.match(grid.line(line)) and not grid.has_fault(line):
                is_break[line], is_token[line] = True, False
        for line in np.flatnonzero(grid.first_bytes == ord('#')).tolist():
            is_token[line] = not self._is_comment(grid.line(line))
        grid.reject(np.flatnonzero(is_token & (grid.n_cells != self.width)), lambda line: self._misfit(grid, line))
        tokens = np.flatnonzero(is_token & (grid.n_cells == self.width))
        positions = {str(i): i for i in range(self.width) if wanted is None or str(i) in wanted}
        return grid.to_chunk(Paragraphs(is_break), tokens, positions, self.width)

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        lines, sep = text.split('\n'), self.sep or '\t'
        tokens = [i for i, line in enumerate(lines) if not self._is_comment(line.rstrip(TRAILING).encode())]
        for position, values in sorted((int(column), values) for column, values in edits.items()):
            texts = column_texts(values, len(tokens), str(position), f'{sep}\t\n\r')
            for number, cell in zip(tokens, texts, strict=True):
                line = lines[number].rstrip(TRAILING)
                cells = list(_cell_spans(line, sep))
                if not 0 <= position <= len(cells):
                    raise ValueError(f'column {position} cannot be added to a file of {len(cells)} column(s).')
                start, stop = cells[position] if position < len(cells) else (len(line), len(line))
                edited = line[:start] + cell + line[stop:] if position < len(cells) else line + sep + cell
                if _DOCUMENT_START.match(edited.encode()) or self._is_comment(edited.encode()):
                    raise ValueError(f'{edited!r} would not read back as a token.')
                lines[number] = checked_line(edited) + lines[number][len(line) :]
        return '\n'.join(lines)

    def _is_comment(self, line: bytes) -> bool:
        if self.comments is not None or not line.startswith(b'#'):
            return bool(self.comments) and line.startswith(b'#')
        if self.sep == '\t' and self.width > 1:
            return line.startswith(b'# ') and (b'\t' not in line or _KEY_AND_VALUE.match(line) is not None)
        n_cells = _n_spaced_cells(line) if self.sep == ' ' else line.count(b' ') + 1
        return line.startswith(b'# ') and (n_cells > self.width or _KEY_AND_VALUE.match(line) is not None)

    def _misfit(self, grid: Grid, line: int) -> str:
        separator = 'tab' if self.sep == '\t' else 'space'
        message = wrong_width(grid.line(line), int(grid.n_cells[line]), self.width, separator)
        return f'{message} If it is a comment, pass comments=True.' if grid.line(line).startswith(b'#') else message


def _n_spaced_cells(line: bytes) -> int:
    """Not `split`, which would also split at a form feed."""
    return len(re.findall(rb'[^ \t]+', line))


def _cell_spans(line: str, sep: str) -> Iterator[tuple[int, int]]:
    if sep == ' ':
        yield from (match.span() for match in _SPACED_CELL.finditer(line))
        return
    start = 0
    for cell in line.split(sep):
        yield start, start + len(cell)
        start += len(cell) + 1


class Columns(KeyedTransform):
    """One token to a line and a blank line after each sentence: `Columns({0: WORD, -1: TAG})`.

    The keys are column positions. `targets` lists those that a model predicts, by default the last key. A file to
    be tagged may lack the target's column, which is then added when it is written. Negative keys count from the end
    of the file at hand, so name such a column by its position if the file has unbound columns.

    Reader options, given to `Dataset`: `encoding`; `on_error='skip'`; `sep`, a tab or a space, if the file's first
    lines would mislead; and `comments`, true if every line that starts with `#` is a comment and false if none is.
    """

    _format = ColumnsFormat()

    def __init__(self, columns: Mapping[int, Slot], *, targets: Iterable[int] | None = None) -> None:
        super().__init__(columns, targets=targets)  # type: ignore[arg-type]

    def checks_for(self, field: RawField) -> list[Check]:
        return []

    def _check_keys(self) -> None:
        if not all(type(key) is int for key in self._keys):
            raise TypeError(f'The keys of Columns are column positions, such as 0 and -1; got {self._keys}.')

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        sep: str | None = None,
        comments: bool | None = None,
        **unrelated: Any,
    ) -> Source:
        if sep not in (None, '\t', ' '):
            raise ValueError(f"sep must be '\\t', ' ' or None, got {sep!r}.")
        if not are_files(data):
            sep, comments = '\t', False
        return self._open(data, ColumnsFormat(sep, None if comments is None else bool(comments)), encoding, on_error)

    def _spell(self, instance: Any) -> str:
        width, lines = max(0, max(self._keys) + 1) - min(0, min(self._keys)), []
        for row in token_rows(instance):
            # A token's cells go to the keys in order. A longer tuple is a whole line.
            cells = list(row) if len(row) > len(self._keys) else [None] * width
            for key, cell in zip(self._keys, row if len(row) <= len(self._keys) else (), strict=False):
                cells[key] = cell
            lines.append('\t'.join(cell_text(cell, str(position)) for position, cell in enumerate(cells)))
        if any(_DOCUMENT_START.match(line.encode()) for line in lines):
            raise ValueError('-DOCSTART- is a boundary, and cannot be a token.')
        return '\n'.join(lines) + '\n\n'
