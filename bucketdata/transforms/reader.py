"""`ChunkReader`: a chunk as a transform sees it, by slot."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array
from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import MAX_SENTENCE_BYTES, MAX_SENTENCE_TOKENS, TOO_LONG, Check, miscounted
from bucketdata.sources.source import ChunkInfo
from bucketdata.support.checks import shorten
from bucketdata.transforms.transform import Transform, fields_in


@dataclass(eq=False)
class ChunkReader:
    """`parsed` lists the columns that were wanted, unless all were."""

    transform: Transform
    info: ChunkInfo
    chunk: Chunk
    # For each slot, its column and what its fields need of that.
    names: Sequence[str]
    checks: Sequence[Sequence[Check]]
    parsed: Collection[str] | None

    def __post_init__(self) -> None:
        self.format = self.info.origin.format

    def column(self, slot: int) -> TextColumn | None:
        name = self.names[slot]
        if name not in self.chunk.columns and self.parsed is not None and name not in self.parsed:
            # In memory, a column without a field is parsed only now that somebody asks for it.
            whole = self.format.parse_chunk(self.chunk.text[:], self.names)
            left_out = set(whole.numbers.tolist()).difference(self.chunk.numbers.tolist())
            self.chunk.columns = whole.without(whole.numbers.searchsorted(list(left_out)).tolist()).columns
            self.parsed = None
        return self.chunk.columns.get(name)

    def cell(self, row: int, slot: int) -> Any:
        """A value as it is in the source."""
        self.column(slot)
        return self.format.cell(self.chunk, row, self.names[slot])

    def hides(self, slot: int) -> bool:
        return not self.transform.training and self.names[slot] in self.format._made_columns

    def locate(self, row: int, line: int = 0) -> str:
        return f'{self.info.name}:{self.line(row, line)}'

    def line(self, row: int, line: int = 0) -> int:
        """The line in the file of a line of this sentence."""
        return self.info.line(int(self.chunk.numbers[row]), int(self._first_lines[row]) + line)

    def text(self, row: int) -> str:
        return self.format._sentence_text(self.chunk, row)

    def writable(self, row: int, values: Mapping[int, Any]) -> tuple[dict[str, Any], str]:
        """Values by slot as cells by column, and the sentence's patch. A `FormatError` names the row and the field."""
        try:
            cells = {self.names[slot]: self._checked(row, slot, as_lists(value)) for slot, value in values.items()}
            patch = self.format._sentence_patch(self.chunk, row, cells)
            if len(patch.encode()) > MAX_SENTENCE_BYTES:
                raise ValueError(TOO_LONG)
            return cells, patch
        except (ValueError, TypeError) as error:
            # Values are written together, so the one at fault is found by leaving out the last.
            *others, slot = values
            if others:
                self.writable(row, {other: values[other] for other in others})
            name = next((field.name for field in fields_in(self.transform[slot])), self.names[slot])
            raise FormatError(
                f'{self.locate(row)}: the assigned value cannot be written to {name!r}: {error}'
            ) from error

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        return self.format._column_classes(self.chunk)

    @cached_property
    def _first_lines(self) -> Array:
        return self.format._first_line_numbers(self.chunk)

    def _checked(self, row: int, slot: int, value: Any) -> Any:
        """Refuse a value that the format could write, but that the fields could not read back."""
        if isinstance(value, list) and len(value) > MAX_SENTENCE_TOKENS:
            raise ValueError(TOO_LONG)
        for kind, name, *other in self.checks[slot]:
            if kind == 'present' and value is None and name == self.names[slot]:
                raise ValueError(f'{name!r} needs a value, found None.')
            if kind == 'list' and (not isinstance(value, list) or None in value):
                raise ValueError(f'{name!r} needs a list without None, found {shorten(repr(value))}.')
            tokens = self.format.cell(self.chunk, row, other[0]) if kind == 'aligned' else None
            if isinstance(value, list) and isinstance(tokens, list | tuple) and len(value) != len(tokens):
                raise ValueError(f'{name!r} {miscounted(len(value), len(tokens))}')
        return value
