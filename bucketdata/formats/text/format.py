"""The format of lines that are split at spaces."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.files.outputs import Output
from bucketdata.formats.lines.grid import SpacedGrid
from bucketdata.formats.lines.line import cell_text, checked_line
from bucketdata.formats.plain import split_line
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Format
from bucketdata.sources.limits import MAX_SENTENCE_TOKENS, TOO_LONG


@dataclass(frozen=True)
class TextFormat(Format):
    """Aligned files are read as one text, in which a line is the files' lines with tabs between.

    `sides` are the keys that have a file, and `absent` those that only predictions can add.
    """

    name = 'text'
    vectorised = True
    between_sides: ClassVar[bytes] = b'\t'

    sides: Sequence[str] = ()
    absent: Sequence[str] = field(default=(), compare=False)

    @property
    def keys(self) -> list[str]:
        return [*self.sides, *self.absent]

    def column_names(self) -> Sequence[str]:
        return self.sides

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        grid = SpacedGrid(text)
        n_sides = len(self.sides)
        # Each token's line, and its side.
        lines = np.repeat(np.arange(len(grid.starts)), grid.n_cells)
        side_of = np.zeros(len(lines), np.int64)
        if n_sides > 1:
            tabs = np.flatnonzero(grid.bytes == ord('\t'))
            side_of = tabs.searchsorted(grid.cell_starts) - tabs.searchsorted(grid.starts).take(lines)
        lengths = np.bincount(lines * n_sides + side_of, minlength=len(grid.starts) * n_sides).reshape(-1, n_sides)
        grid.reject(np.flatnonzero(lengths.max(1) > MAX_SENTENCE_TOKENS), lambda line: TOO_LONG)
        grid.reject(
            np.flatnonzero(~grid.is_blank & (lengths.min(1) == 0)),
            lambda line: out_of_step(self.sides[lengths[line].argmin()]),
        )
        is_sound = ~grid.is_blank & ~grid.is_faulty
        columns = {}
        for number, side in enumerate(self.sides):
            if wanted is None or side in wanted:
                cells = np.flatnonzero(is_sound.take(lines) & (side_of == number))
                bounds = grid.cell_starts.take(cells), grid.cell_stops.take(cells)
                columns[side] = TextColumn.of_slices(text, *bounds, lengths[is_sound, number])
        is_found = is_sound | grid.is_faulty
        return Chunk(
            text,
            starts=grid.starts[is_sound],
            stops=grid.stops[is_sound],
            numbers=np.flatnonzero(is_sound[is_found]),
            lengths=lengths[is_sound, 0],
            columns=columns,
            n_found=int(is_found.sum()),
            n_faulty=int(grid.is_faulty.sum()),
            faults=grid.faults,
        )

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        return chunk.columns[column].cell(row) if column in chunk.columns else ()

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        lines = dict(zip(self.sides, text.split('\t') if len(self.keys) > 1 else [text], strict=False))
        for key, value in edits.items():
            if key not in lines or split_line(lines[key], None) != value:
                lines[key] = line_of(value, key)
        if not any(lines.values()):
            raise ValueError('a sentence without tokens would not read back.')
        return '\t'.join(lines.get(key, '') for key in self.keys)

    def _file_keys(self) -> Sequence[str]:
        return self.keys

    def _outputs_by_key(self, output: Output, assigned: Collection[str]) -> dict[str, Output]:
        """A single path is for the key that was assigned to or, if none was, for the only key that was read."""
        meant = sorted(assigned or self.sides)
        outputs = output.by_key or {meant[0]: output}
        if not outputs.keys() >= set(assigned if output.by_key else meant):
            raise ValueError(f'Give a path for each of these keys, as in {dict.fromkeys(meant, "path")}.')
        if missing := outputs.keys() - {*self.sides, *assigned}:
            raise ValueError(f'Nothing was read or assigned for {sorted(missing)}. Leave that path out.')
        return outputs

    def _text_for_key(self, key: str, text: bytes) -> bytes:
        if len(self.keys) == 1:
            return text
        number = self.keys.index(key)
        return b'\n'.join(b''.join(line.split(self.between_sides)[number : number + 1]) for line in text.split(b'\n'))


def line_of(value: Any, key: str) -> str:
    """Tokens, or a whole line, as a line."""
    if not isinstance(value, str | list):
        raise ValueError(f'column {key} needs a list of tokens or a line, found {value!r}.')
    tokens = split_line(value, None) if isinstance(value, str) else value
    if any(isinstance(token, str) and ' ' in token for token in tokens):
        raise ValueError('a token holds a space. If these are lines and not tokens, pass tokenizer=str.split.')
    return checked_line(' '.join(cell_text(token, key) for token in tokens))


def out_of_step(side: str) -> str:
    return (
        f'this line is empty in the file of {side!r} alone. '
        "Are the files out of step? To leave such pairs out, pass on_error='skip'."
    )
