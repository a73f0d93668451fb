"""A field's numericalised values for a whole corpus, in the three forms that they take."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from bucketdata.cache.layer import Layer
from bucketdata.cache.shards import Part
from bucketdata.columns.arrays import Array, offsets_of
from bucketdata.columns.ids import COLUMN_KINDS
from bucketdata.fields.by_sentence import numericalize
from bucketdata.fields.field import RawField
from bucketdata.plain import PlainCodec


class Stored:
    """Values that are held in arrays. Those from a layer pickle as its path."""

    def __init__(self, part: Part, codec: PlainCodec, layer: Layer | None = None) -> None:
        self.arrays, self.meta = part
        self._codec, self._layer = codec, layer

    def __reduce__(self) -> tuple[Any, ...]:
        if self._layer is None:
            return from_part, ((self.arrays, self.meta), self._codec)
        return from_layer, (self._layer, self._codec)

    @property
    def lengths(self) -> Array:
        return self.arrays['shapes'][:, 0]

    @property
    def sizes(self) -> Array:
        return self.lengths

    def value(self, row: int) -> Any:
        raise NotImplementedError


class Tensors(Stored):
    def __init__(self, part: Part, codec: PlainCodec, layer: Layer | None = None) -> None:
        super().__init__(part, codec, layer)
        self.column = COLUMN_KINDS[self.meta['kind']](*part)

    @property
    def sizes(self) -> Array:
        return self.column.sizes()

    def value(self, row: int) -> torch.Tensor:
        return torch.from_numpy(self.column.row(row).astype(self.column.dtype))


class Objects(Stored):
    """What a field's own `transform` made, where that is not a tensor."""

    @cached_property
    def _offsets(self) -> Array:
        return offsets_of(self.arrays['sizes'])

    def value(self, row: int) -> Any:
        if 'objects' in self.meta:
            return self.meta['objects'][row]
        return self._codec.loads(self.arrays['data'][self._offsets[row] : self._offsets[row + 1]].tobytes())


class RawValues:
    """A raw field's values are never stored: they are made when asked for and, in memory, remembered."""

    def __init__(self, field: RawField, read: Callable[[int], Any], remember: bool) -> None:
        self._field, self._read, self._remember = field, read, remember
        self._known: dict[int, Any] = {}

    def value(self, row: int) -> Any:
        if row in self._known:
            return self._known[row]
        value = numericalize(self._field, self._read(row))
        return self._known.setdefault(row, value) if self._remember else value


def from_part(part: Part, codec: PlainCodec, layer: Layer | None = None) -> Stored:
    return (Objects if part[1]['kind'] == 'objects' else Tensors)(part, codec, layer)


def from_layer(layer: Layer, codec: PlainCodec) -> Stored:
    return from_part((layer.read(0), layer.meta), codec, layer)
