"""Turns the sentences of batches into tensors, padded or packed."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch

from bucketdata.arrays.gather import Gather, Stack, by_batch
from bucketdata.arrays.ids import Sequences
from bucketdata.arrays.packing import Packing, packing_of
from bucketdata.arrays.ragged import INT64, Array, distinct_rows, max_rows, narrow, offsets_of, spread
from bucketdata.arrays.tensors import Widen, widen
from bucketdata.arrays.windows import Passages
from bucketdata.batches.deferred import Deferred
from bucketdata.building.build import Build, Selection
from bucketdata.building.rows import Rows
from bucketdata.building.sizes import gains_roots, has_scalars, is_packable
from bucketdata.fields.by_sentence import RawColumn
from bucketdata.fields.chart import ChartField
from bucketdata.fields.encoder.field import EncodedColumn, EncoderField, encoding_of, passages_of
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.subword import SubwordField, as_distinct, spelled_out
from bucketdata.support.checks import overrides
from bucketdata.transforms.edits import RowFields


class Composer:
    """Composes `fields` for some batches of one build. It goes field by field, so what it decides is decided once."""

    def __init__(self, selections: Sequence[Selection], fields: Sequence[RawField], widen: Widen = widen) -> None:
        self._selections, self._fields, self._widen = selections, fields, widen
        self._build, self._shaping = selections[0].build, selections[0].build.shaping
        self._positions = np.concatenate([selection.positions for selection in selections])
        self._bounds = [0, *accumulate(len(selection.positions) for selection in selections)]
        self._lens = self._build.lens.take(self._positions)
        # For each batch, each packed field's tokens in each sentence.
        self._lengths: list[dict[str, Array]] = [{} for _ in selections]
        # By subword field, its narrow values.
        self.on_host: dict[str, list[Stack]] = {}

    def compose(self) -> list[dict[str, Any]]:
        self._build.prepare(self._fields)
        rows, by_field = self._build.rows.select(self._positions), []
        # The fields to gather from their columns, by their extra padding or, if they are packed, under `None`.
        groups: dict[tuple[int, ...] | None, list[str]] = {}
        for field in self._fields:
            if not isinstance(field, EncoderField) and not overrides(field, 'compose'):
                is_packed = self._shaping.packed and is_packable(field) and not has_scalars(rows, field)
                groups.setdefault(None if is_packed else self._extras(field), []).append(field.name)
        gathered: dict[str, list[Stack]] = {}
        for extras, names in groups.items():
            gathered |= rows.gather(names, self._bounds, extras)
        for field in self._fields:
            if field.name not in gathered:
                by_field.append([self._from_rows(field, number) for number in range(len(self._selections))])
            elif field.name in groups.get(None, ()):
                by_field.append(self._widened(field, self._packed(field, gathered[field.name], rows)))
            else:
                by_field.append(self._widened(field, gathered[field.name]))
        names = [field.name for field in self._fields]
        by_selection = zip(*by_field, strict=True) if by_field else [()] * len(self._selections)
        return [dict(zip(names, values, strict=False)) for values in by_selection]

    def from_values(self, field: RawField, values: list[Any], number: int = 0) -> Any:
        """`field.compose(values)`, shaped as the rest of that batch is."""
        if isinstance(field, EncoderField) and not overrides(field, 'compose'):
            homes = (each.fields for each in self._selections[number].sentences)
            places = [(at.columns.get(field.name), at.row) if isinstance(at, RowFields) else None for at in homes]
            parts = [passages_of(field, ids, place) for ids, place in zip(values, places, strict=True)]
            return self._encoded(field, Passages.join(parts), number)
        if self._shaping.packed and is_packable(field):
            return self._packed_values(field, values, number)
        composed, extra = field.compose(values), self._extras(field)[number]
        if not extra or (shape := _shape_of(field, composed)) is None or len(shape) < 2:
            return composed
        # Only `compose` knows what it pads with and on which side, so it is given one more row that is longer.
        # One that takes rows of a fixed width may refuse that row, and has no padding to extend.
        with suppress(Exception):
            longer = field.compose([*values, _lengthened(max(values, key=len), extra, isinstance(field, ChartField))])
            if (_shape_of(field, longer) or ())[:2] == (len(values) + 1, shape[1] + extra):
                return as_distinct(spelled_out(field, longer)[:-1]) if _is_distinct(field) else longer[:-1]
        return composed

    def lens(self) -> list[torch.Tensor]:
        return self._widen.parts(self._lens, INT64, Gather(self._positions, self._bounds, None).by_sentence())

    def packings(self) -> list[Packing | None]:
        """Each batch's, with the fields that were composed so far."""
        if not self._shaping.packed:
            return [None] * len(self._selections)
        return [
            self._packing(lens, {n: None if (own == lens).all() else self._packing(own, {}) for n, own in by.items()})
            for lens, by in zip(self._by_batch(self._lens), self._lengths, strict=True)
        ]

    def _by_batch(self, by_sentence: Array) -> list[Array]:
        return [by_sentence[start:stop] for start, stop in pairwise(self._bounds)]

    def _extras(self, field: RawField) -> tuple[int, ...]:
        """Each batch's padding beyond its longest row. Fields that line up get the same, so that they still do."""
        if self._shaping.multiple == 1 or self._shaping.packed:
            return (0,) * len(self._selections)
        home, lengths = self._selections[0].home, self._lens
        if self._shaping.sides and home is not None and isinstance(field, Field):
            home.prepare([field])
            lengths = home.side_lengths(field.name).take(np.concatenate([each.indices for each in self._selections]))
        return tuple(-longest % self._shaping.multiple for longest in max_rows(lengths, self._bounds).tolist())

    def _packing(self, lengths: Array, fields: dict[str, Packing | None]) -> Packing:
        return packing_of(lengths, self._shaping.rounded(int(lengths.sum())), self._widen, fields)

    def _from_rows(self, field: RawField, number: int) -> Any:
        rows = self._selections[number].rows([])
        is_encoder = isinstance(field, EncoderField) and not overrides(field, 'compose')
        if is_encoder and (passages := rows.passages(field.name)):
            return self._encoded(cast(EncoderField, field), passages, number)
        columns = (member.columns[field.name] for member in rows.members)
        if all(isinstance(column, RawColumn) and column.can_wait for column in columns):
            return Deferred(partial(rows.values, field.name))
        return self.from_values(field, rows.values(field.name), number)

    def _encoded(self, field: EncoderField, passages: Passages, number: int) -> Any:
        self._lengths[number][field.name] = passages.bounds[:, 2] - passages.bounds[:, 1]
        return encoding_of(field, passages, self._extras(field)[number], self._shaping, self._widen)

    def _widened(self, field: RawField, stacks: list[Stack]) -> list[Any]:
        if _is_distinct(field):
            return by_batch(stacks, ([self._distinct(array, each.dtype) for array in each.arrays()] for each in stacks))
        if isinstance(field, SubwordField):
            self.on_host[field.name] = stacks
        return by_batch(stacks, (self._widen.parts(each.values, each.dtype, each.parts) for each in stacks))

    def _distinct(self, pieces: Array, dtype: np.dtype[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        spellings, index = distinct_rows(pieces)
        return self._widen(spellings, dtype), self._widen(index, INT64)

    def _packed(self, field: RawField, stacks: list[Stack], rows: Rows) -> list[Stack]:
        """The tokens, with any padding after them and any places for roots."""
        assert isinstance(field, Field)
        lengths, pad, packed = self._by_batch(rows.lengths(field.name)), narrow(np.array(field.pad_index)), []
        for stack in stacks:
            for number, tokens in zip(stack.numbers, stack.arrays(), strict=True):
                shape, places = self._places(field, lengths[number], tokens.shape, number)
                if self._shaping.multiple > 1 or gains_roots(field, self._fields):
                    array = np.full(shape, pad, np.result_type(pad, tokens))
                    array[places] = tokens
                    packed.append(Stack.of_one(array, stack.dtype, number))
        return packed or stacks

    def _packed_values(self, field: Field, values: list[Any], number: int) -> Any:
        padded = Field.compose(field, values)
        if padded.dim() < 2:
            return padded
        lengths = np.array(list(map(len, values)), np.int64)
        tokens = padded[np.arange(padded.shape[1]) < lengths[:, None]]
        shape, places = self._places(field, lengths, tuple(tokens.shape), number)
        packed = tokens.new_full(shape, field.pad_index)
        packed[places] = tokens
        return as_distinct(packed) if _is_distinct(field) else packed

    def _places(
        self, field: Field, lengths: Array, shape: tuple[int, ...], number: int
    ) -> tuple[tuple[int, ...], tuple[Any, ...]]:
        """The shape of a packed field, and where in it go its tokens, which end to end have that `shape`."""
        places: Array | slice = slice(shape[0])
        n_tokens, *rest = shape
        if gains_roots(field, self._fields):
            places, lengths = spread(offsets_of(lengths + 1)[:-1] + 1, lengths), lengths + 1
            n_tokens += len(lengths)
        self._lengths[number][field.name] = lengths
        if self._shaping.is_fixed and rest:
            cap = [field.fix_len] if isinstance(field, SubwordField) and field.fix_len and len(rest) == 1 else []
            widest = cap or (self._selections[number].home or self._build).widest(field.name)
            rest = list(map(max, rest, widest or rest))
        return (self._shaping.rounded(n_tokens), *rest), (places, *map(slice, shape[1:]))


def runs_no_hooks(build: Build, fields: Sequence[RawField]) -> bool:
    """Whether batches of these fields are small, and made by our code alone, so that nobody can tell when."""
    columns = (member.columns[field.name] for member in build.rows.members for field in fields)
    are_small = all(isinstance(column, Sequences | EncodedColumn) for column in columns)
    return are_small and not any(overrides(field, 'compose') for field in fields)


def _is_distinct(field: RawField) -> bool:
    return isinstance(field, SubwordField) and field.distinct and not overrides(field, 'compose')


def _shape_of(field: RawField, composed: Any) -> tuple[int, ...] | None:
    tensor = composed[1] if _is_distinct(field) else composed
    return tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else None


def _lengthened(value: Any, extra: int, on_both_axes: bool) -> Any:
    """A value whose last entry is repeated `extra` times."""
    if not isinstance(value, torch.Tensor):
        return [*value, *[value[-1]] * extra]
    for axis in (0, 1) if on_both_axes else (0,):
        places = torch.arange(value.shape[axis] + extra, device=value.device)
        value = value.index_select(axis, places.clamp(max=value.shape[axis] - 1))
    return value
