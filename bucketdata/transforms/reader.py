"""`ChunkReader`: a chunk as a transform sees it, by slot."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from bucketdata.arrays.interned import TextColumn, select_rows
from bucketdata.arrays.ragged import Array
from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError, LineError
from bucketdata.fields.kind import SPACE, SPACES
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Check, Format, miscounted
from bucketdata.sources.limits import MAX_SENTENCE_BYTES, MAX_SENTENCE_TOKENS, TOO_LONG
from bucketdata.sources.source import ChunkInfo
from bucketdata.support.checks import shorten
from bucketdata.transforms.overlay import Address
from bucketdata.transforms.transform import Transform, fields_in

# As text, and as JSON.
_NO_LABELS = {'_', '', '"_"', 'null'}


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
        self._examples: dict[int, Any] = {}

    def column(self, slot: int) -> TextColumn | None:
        name = self.names[slot]
        if name not in self.chunk.columns and self.parsed is not None and name not in self.parsed:
            # In memory, a column without a field is parsed only now that somebody asks for it.
            whole = self.format.parse_chunk(self.chunk.text[:], self.names)
            left_out = set(whole.numbers.tolist()).difference(self.chunk.numbers.tolist())
            self.chunk.columns = (
                whole.without(whole.numbers.searchsorted(list(left_out)).tolist()).columns | self.chunk.columns
            )
            self.parsed = None
        return self.chunk.columns.get(name)

    def cell(self, row: int, slot: int) -> Any:
        """A value as it is in the source."""
        self.column(slot)
        return self.format.cell(self.chunk, row, self.names[slot])

    def example(self, slot: int) -> Any:
        """A filled cell in a slot. Without any, a table gives a list of mappings, since its lists cannot mix types."""
        if slot not in self._examples:
            cells = map(column.cell, range(len(self.chunk))) if (column := self.column(slot)) else ()
            default: Any = None if self.format._is_text else [{}]
            self._examples[slot] = next((cell for cell in cells if cell not in (None, (), '', {})), default)
        return self._examples[slot]

    def hides(self, slot: int) -> bool:
        return not self.transform.training and self.names[slot] in self.format._made_columns

    def locate(self, row: int, line: int = 0) -> str:
        return f'{self.info.name}:{self.line(row, line)}'

    def line(self, row: int, line: int = 0) -> int:
        """The line in the file of a line of this sentence."""
        return self.info.line(int(self.chunk.numbers[row]), int(self._first_lines[row]) + line)

    def text(self, row: int) -> str:
        return self.format._sentence_text(self.chunk, row)

    def spaces(self, row: int) -> Sequence[str]:
        """For a sentence of plain text, whether a space came before each word."""
        column = self.chunk.columns.get(SPACES)
        return column.cell(row) if column else (SPACE,) * int(self.chunk.lengths[row])

    def writable(self, row: int, values: Mapping[Address, Any]) -> tuple[dict[str, Any], str]:
        """Values by slot as cells by column, and the sentence's patch. A `FormatError` names the row and the field."""
        try:
            cells = {self.name_of(at): self._checked(row, at, as_lists(value)) for at, value in values.items()}
            patch = self.format._sentence_patch(self.chunk, row, cells)
            if len(patch.encode()) > MAX_SENTENCE_BYTES:
                raise ValueError(TOO_LONG)
            return cells, patch
        except (ValueError, TypeError) as error:
            # Values are written together, so the one at fault is found by leaving out the last.
            *others, slot = values
            if others:
                self.writable(row, {other: values[other] for other in others})
            fields = fields_in(self.transform[slot]) if isinstance(slot, int) else ()
            name = next((field.name for field in fields), self.name_of(slot).strip('<>'))
            where = self.locate(row, error.line if isinstance(error, LineError) else 0)
            raise FormatError(f'{where}: the assigned value cannot be written to {name!r}: {error}') from error

    def name_of(self, address: Address) -> str:
        return self.names[address] if isinstance(address, int) else address

    def remade(self, row: int, slot: int, values: Mapping[Address, Any]) -> Any:
        """A cell as it would be read back after these values were written."""
        patch = self.writable(row, values)[1].encode()
        return self.format.cell(self.format.parse_chunk(patch, [self.names[slot]]), 0, self.names[slot])

    def has_labels(self, slot: int, rows: Array | None = None) -> bool:
        column = None if self.names[slot] in self.format._made_columns else self.column(slot)
        if column is None:
            return False
        return not _NO_LABELS.issuperset((column if rows is None else select_rows(column, rows)).types.tolist())

    @cached_property
    def overlapping(self) -> list[list[Address]]:
        return overlapping_slots(self.format, self.names)

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        return self.format._column_classes(self.chunk)

    @cached_property
    def _first_lines(self) -> Array:
        return self.format._first_line_numbers(self.chunk)

    def _checked(self, row: int, slot: Address, value: Any) -> Any:
        """Refuse a value that the format could write, but that the fields could not read back."""
        if isinstance(value, list) and len(value) > MAX_SENTENCE_TOKENS:
            raise ValueError(TOO_LONG)
        for kind, name, *other in self.checks[slot] if isinstance(slot, int) else ():
            if kind in ('present', 'numbers') and value is None and name == self.name_of(slot):
                raise ValueError(f'{name!r} needs a value, found None.')
            is_listed = kind == 'list' or (kind == 'numbers' and not isinstance(value, int | float))
            if is_listed and (not isinstance(value, list) or None in value):
                raise ValueError(f'{name!r} needs a list without None, found {shorten(repr(value))}.')
            tokens = self.format.cell(self.chunk, row, other[0]) if kind == 'aligned' else None
            if isinstance(value, list) and isinstance(tokens, list | tuple) and len(value) != len(tokens):
                raise ValueError(f'{name!r} {miscounted(len(value), len(tokens))}')
        return value


def overlapping_slots(format: Format, names: Sequence[str]) -> list[list[Address]]:
    """For each slot, the other addresses whose new values change its cells, as FEATS does those of FEATS.Case."""
    return [[names.index(each) if each in names else each for each in format._overlapping(name)] for name in names]
