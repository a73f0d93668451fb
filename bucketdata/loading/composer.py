"""Turns the sentences of one batch into tensors, padded or packed."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.ragged import Array, distinct_rows, narrow, offsets_of, spread
from bucketdata.arrays.windows import Passages
from bucketdata.checks import overrides
from bucketdata.fields.chart import ChartField
from bucketdata.fields.encoder import EncoderField, encoding_of, passages_of
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.subword import SubwordField, as_distinct, spelled_out
from bucketdata.formats.sentence import RowFields
from bucketdata.loading.build import Selection
from bucketdata.loading.sizes import gains_roots, has_scalars, is_packable
from bucketdata.packing import Packing, packing_of
from bucketdata.tensors import Widen, widen

_INT64 = np.dtype(np.int64)


class Composer:
    """Composes `fields`. `on_host` then has the narrow arrays of those that came straight from their columns."""

    def __init__(self, selection: Selection, fields: Sequence[RawField], widen: Widen = widen) -> None:
        self._selection, self._fields, self._widen = selection, fields, widen
        self._shaping, self._lens = selection.build.shaping, selection.lens
        # Each packed field's tokens in each sentence.
        self._lengths: dict[str, Array] = {}
        self.on_host: dict[str, Array] = {}

    def compose(self) -> dict[str, Any]:
        rows = self._selection.rows(self._fields)
        own = [field for field in self._fields if not overrides(field, 'compose')]
        plain = [field for field in own if not isinstance(field, EncoderField)]
        packed = [f.name for f in plain if self._shaping.packed and is_packable(f) and not has_scalars(rows, f)]
        gathered = rows.gather({field.name: self._extra(field) for field in plain if field.name not in packed}, packed)
        composed: dict[str, Any] = {}
        for field in self._fields:
            if field.name in gathered:
                lengths = rows.lengths(field.name) if field.name in packed else None
                composed[field.name] = self._from_array(field, *gathered[field.name], lengths)
            elif isinstance(field, EncoderField) and field in own and (passages := rows.passages(field.name)):
                composed[field.name] = self._encoded(field, passages)
            else:
                composed[field.name] = self.from_values(field, rows.values(field.name))
        return composed

    def from_values(self, field: RawField, values: list[Any]) -> Any:
        """`field.compose(values)`, shaped as the rest of the batch is."""
        if isinstance(field, EncoderField) and not overrides(field, 'compose'):
            homes = (each.fields for each in self._selection.sentences)
            places = [(at.columns.get(field.name), at.row) if isinstance(at, RowFields) else None for at in homes]
            parts = [passages_of(field, ids, place) for ids, place in zip(values, places, strict=True)]
            return self._encoded(field, Passages.join(parts))
        if self._shaping.packed and is_packable(field):
            return self._packed_values(field, values)
        composed, extra = field.compose(values), self._extra(field)
        if not extra or (shape := _shape_of(field, composed)) is None or len(shape) < 2:
            return composed
        # Only `compose` knows what it pads with and on which side, so it is given one more row that is longer.
        # One that takes rows of a fixed width may refuse that row, and has no padding to extend.
        with suppress(Exception):
            longest = _lengthened(max(values, key=len), extra, isinstance(field, ChartField))
            longer = field.compose([*values, longest])
            if (_shape_of(field, longer) or ())[:2] == (len(values) + 1, shape[1] + extra):
                return as_distinct(spelled_out(field, longer)[:-1]) if _is_distinct(field) else longer[:-1]
        return composed

    def packing(self) -> Packing | None:
        """Of the fields that were composed so far."""
        if not self._shaping.packed:
            return None
        fields = {
            name: None if np.array_equal(lengths, self._lens) else self._packing_of(lengths, {})
            for name, lengths in self._lengths.items()
        }
        return self._packing_of(self._lens, fields)

    def _extra(self, field: RawField) -> int:
        """The padding beyond the longest row. Fields that line up get the same, so that they still do."""
        if self._shaping.multiple == 1 or self._shaping.packed:
            return 0
        home, lengths = self._selection.home, self._lens
        if self._shaping.sides and home is not None and isinstance(field, Field):
            home.prepare([field])
            lengths = home.side_lengths(field.name).take(self._selection.indices)
        return -int(lengths.max(initial=0)) % self._shaping.multiple

    def _packing_of(self, lengths: Array, fields: dict[str, Packing | None]) -> Packing:
        return packing_of(lengths, self._shaping.rounded(int(lengths.sum())), self._widen, fields)

    def _encoded(self, field: EncoderField, passages: Passages) -> Any:
        self._lengths[field.name] = passages.bounds[:, 2] - passages.bounds[:, 1]
        return encoding_of(field, passages, self._extra(field), self._shaping, self._widen)

    def _from_array(self, field: RawField, array: Array, dtype: np.dtype[Any], lengths: Array | None) -> Any:
        if lengths is not None:
            assert isinstance(field, Field)
            shape, places = self._places(field, lengths, array.shape)
            if shape != array.shape:
                pad = narrow(np.array(field.pad_index))
                array, tokens = np.full(shape, pad, np.result_type(pad, array)), array
                array[places] = tokens
        if _is_distinct(field):
            spellings, index = distinct_rows(array)
            return self._widen(spellings, dtype), self._widen(index, _INT64)
        self.on_host[field.name] = array
        return self._widen(array, dtype)

    def _packed_values(self, field: Field, values: list[Any]) -> Any:
        padded = Field.compose(field, values)
        if padded.dim() < 2:
            return padded
        lengths = np.array(list(map(len, values)), np.int64)
        tokens = padded[np.arange(padded.shape[1]) < lengths[:, None]]
        shape, places = self._places(field, lengths, tuple(tokens.shape))
        packed = tokens.new_full(shape, field.pad_index)
        packed[places] = tokens
        return as_distinct(packed) if _is_distinct(field) else packed

    def _places(self, field: Field, lengths: Array, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[Any, ...]]:
        """The shape of a packed field, and where in it go its tokens, which end to end have that `shape`."""
        places: Array | slice = slice(shape[0])
        if gains_roots(field, self._fields):
            places, lengths = spread(offsets_of(lengths + 1)[:-1] + 1, lengths), lengths + 1
        self._lengths[field.name], rest = lengths, shape[1:]
        if self._shaping.is_fixed and rest:
            cap = [field.fix_len] if isinstance(field, SubwordField) and field.fix_len and len(rest) == 1 else []
            widest = cap or (self._selection.home or self._selection.build).widest(field.name)
            rest = tuple(map(max, rest, widest or rest))
        return (self._shaping.rounded(int(lengths.sum())), *rest), (places, *map(slice, shape[1:]))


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
