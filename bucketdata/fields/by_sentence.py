"""The general path: a field's own hooks run on each sentence, and the results are joined into an id column."""

from collections.abc import Callable, Iterable, Sized
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.ids import NamedArrays
from bucketdata.arrays.ragged import Array, Shard, narrow, offsets_of
from bucketdata.errors import FormatError
from bucketdata.fields.chart import ChartField
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.label import LabelField
from bucketdata.fields.subword import SubwordField
from bucketdata.support.checks import overrides
from bucketdata.support.tagged_json import TaggedJSON

_NUMPY_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NUMPY_TYPES |= {torch.float16, torch.float32, torch.float64}


class ObjectColumn:
    """What a field's own `transform` made, where that is not a tensor."""

    def __init__(self, layer: NamedArrays, codec: TaggedJSON) -> None:
        self._layer, self._codec = layer, codec
        self.lengths = self.sizes = layer.arrays['shapes'][:, 0]
        self._offsets = offsets_of(layer.arrays.get('sizes', ()))

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectColumn, (self._layer, self._codec)

    def value(self, row: int) -> Any:
        if 'objects' in self._layer.meta:
            return self._layer.meta['objects'][row]
        return self._codec.loads(self._layer.arrays['data'][self._offsets[row] : self._offsets[row + 1]].tobytes())


class RawColumn:
    """A raw field's values are never stored: they are made when asked for and, in memory, remembered.

    `can_wait` marks values that are costly to make again in every epoch, and that need none of the user's code.
    """

    def __init__(self, field: RawField, read: Callable[[int], Any], remember: bool, is_costly: bool) -> None:
        self._field, self._read, self._remember = field, read, remember
        runs_hooks = field.fn is not None or overrides(field, 'preprocess', 'transform', 'compose')
        self.can_wait = is_costly and not remember and not runs_hooks
        self._known: dict[int, Any] = {}

    def value(self, row: int) -> Any:
        if row in self._known:
            return self._known[row]
        value = numericalize(self._field, self._read(row))
        return self._known.setdefault(row, value) if self._remember else value


def numericalize(field: RawField, value: Any) -> Any:
    """One sentence's numericalised value."""
    results = list(field.transform([value]))
    if len(results) != 1:
        raise TypeError(f'transform() must give one value for each sentence, and gave {len(results)} for one')
    return results[0]


def values_to_shard(field: Field, values: list[Any], codec: TaggedJSON | None) -> Shard:
    """Numericalised values as a shard of a column. Other values than tensors stay objects, or go through `codec`."""
    if isinstance(field, LabelField) and any(getattr(value, 'ndim', 1) == 0 for value in values):
        if any(value.ndim for value in values):
            raise FormatError(f'Field {field.name!r} has a label for some sentences, and a list for others.')
        shard = {'shapes': np.ones((len(values), 1), np.uint8), 'values': narrow(torch.stack(values).numpy())}
        return shard, {'kind': 'scalars', 'rank': 0, 'dtypes': ['int64']}
    is_tensor = all(type(value) is torch.Tensor and value.dtype in _NUMPY_TYPES and value.dim() for value in values)
    ranks = {value.dim() for value in values if value.numel() or value.dim() > 1} if is_tensor else set()
    if not is_tensor or len(ranks) > 1:
        shapes = np.array([len(value) if _has_length(value) else 1 for value in values])[:, None]
        if codec is None:
            return {'shapes': shapes}, {'kind': 'objects', 'objects': values}
        blobs = [codec.dumps(value) for value in values]
        data = np.frombuffer(b''.join(blobs), np.uint8)
        return {'shapes': shapes, 'data': data, 'sizes': np.array(list(map(len, blobs)))}, {'kind': 'objects'}
    rank = max(ranks, default=2 if isinstance(field, ChartField | SubwordField) else 1)
    arrays = [value.numpy(force=True) if value.dim() == rank else np.zeros((0,) * rank) for value in values]
    filled = [array for array in arrays if array.size]
    shard = {'shapes': narrow(np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), rank))}
    kind = 'sequences' if rank == 1 else 'charts' if rank == 2 and isinstance(field, ChartField) else 'blocks'
    if kind == 'charts':
        shard |= _sparse(arrays)
    else:
        shard['values'] = _flat(array.ravel() for array in filled)
    if kind == 'blocks':
        shard['sizes'] = narrow(np.array([size_of(field, array) for array in arrays], np.int64))
    return shard, {'kind': kind, 'rank': rank, 'dtypes': sorted({array.dtype.name for array in filled})}


def _has_length(value: Any) -> bool:
    return isinstance(value, Sized) and getattr(value, 'ndim', 1) > 0


def _flat(arrays: Iterable[Array]) -> Array:
    return narrow(np.concatenate([array for array in arrays if array.size] or [np.zeros(0, np.uint8)]))


def size_of(field: RawField, ids: Any) -> int:
    """What one sentence's ids count as under `size_by`."""
    if not isinstance(field, SubwordField) or getattr(ids, 'ndim', 0) != 2 or 0 in ids.shape:
        return len(ids)
    array = np.asarray(ids)
    return int(((array != field.pad_index) * np.arange(1, array.shape[1] + 1)).max(axis=1).clip(1).sum())


def _sparse(charts: list[Array]) -> dict[str, Array]:
    """Charts of labels are mostly -1, and charts of edges mostly 0."""
    fills = [-1 if np.count_nonzero(chart == -1) > np.count_nonzero(chart == 0) else 0 for chart in charts]
    masks = [chart != fill for chart, fill in zip(charts, fills, strict=True)]
    corners = [np.argwhere(mask) for mask in masks]
    return {
        'values': _flat(chart[mask] for chart, mask in zip(charts, masks, strict=True)),
        'corners': narrow(np.concatenate([np.zeros((0, 2), np.int64), *corners])),
        'counts': narrow(np.array(list(map(len, corners)), np.int64)),
        'fills': np.array(fills, np.int8),
    }
