"""The general path: a field's own hooks run on each sentence, and the results are packed into an id column."""

from __future__ import annotations

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np
import torch

from bucketdata.cache.shards import Part
from bucketdata.cache.spool import Spool
from bucketdata.columns.arrays import Array, narrow
from bucketdata.fields.by_type import promote
from bucketdata.fields.chart import ChartField
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.subword import SubwordField
from bucketdata.plain import PlainCodec

_NUMPY_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NUMPY_TYPES |= {torch.float16, torch.float32, torch.float64}


def numericalize(field: RawField, value: Any) -> Any:
    """One sentence's finished value."""
    results = list(field.transform([value]))
    if len(results) != 1:
        raise TypeError(f'transform() must give one value for each sentence, and gave {len(results)} for one')
    return results[0]


def pack(field: Field, values: list[Any], codec: PlainCodec | None) -> Part:
    """Finished values as part of a column. Those that are not tensors stay objects, stored if a codec is given."""
    plain = all(type(value) is torch.Tensor and value.dtype in _NUMPY_TYPES and value.dim() for value in values)
    ranks = {value.dim() for value in values if value.numel() or value.dim() > 1} if plain else set()
    if not plain or len(ranks) > 1:
        shapes = np.array([len(value) if _has_length(value) else 1 for value in values])[:, None]
        if codec is None:
            return {'shapes': shapes}, {'kind': 'objects', 'objects': values}
        blobs = [codec.dumps(value) for value in values]
        data = np.frombuffer(b''.join(blobs), np.uint8)
        return {'shapes': shapes, 'data': data, 'sizes': np.array(list(map(len, blobs)))}, {'kind': 'objects'}
    rank = max(ranks, default=2 if isinstance(field, ChartField | SubwordField) else 1)
    arrays = [value.numpy(force=True) if value.dim() == rank else np.zeros((0,) * rank) for value in values]
    filled = [array for array in arrays if array.size]
    packed = {'shapes': narrow(np.array([array.shape for array in arrays], np.int64).reshape(len(arrays), rank))}
    kind = 'sequences' if rank == 1 else 'charts' if rank == 2 and isinstance(field, ChartField) else 'blocks'
    if kind == 'charts':
        packed |= _sparse(arrays)
    else:
        packed['values'] = _flat(array.ravel() for array in filled)
    if kind == 'blocks':
        packed['sizes'] = narrow(np.array([_size(field, array) for array in arrays], np.int64))
    return packed, {'kind': kind, 'rank': rank, 'dtypes': sorted({array.dtype.name for array in filled})}


def join(field: Field, parts: Iterable[Part], spool: Spool) -> dict[str, Any]:
    """Append the parts to `spool`, and return the column's meta."""
    meta: dict[str, Any] = {}
    dtypes: set[str] = set()
    layout = None
    for arrays, facts in parts:
        if layout is None:
            layout, meta = (facts['kind'], facts.get('rank')), {'kind': facts['kind']}
            if facts['kind'] in ('sequences', 'blocks'):
                spool.append({'values': narrow(np.array([field.pad_index]))})
        elif layout != (facts['kind'], facts.get('rank')):
            raise TypeError(
                f'Field {field.name!r} must give all sentences tensors with equally many axes, or none a tensor.'
            )
        spool.append(arrays)
        dtypes.update(facts.get('dtypes', ()))
        if 'objects' in facts:
            meta.setdefault('objects', []).extend(facts['objects'])
    if layout is None:
        return join(field, [pack(field, [], None)], spool)
    return {**meta, 'dtype': promote(list(map(np.dtype, dtypes))).name, 'pad': field.pad_index}


def _has_length(value: Any) -> bool:
    return isinstance(value, Sized) and getattr(value, 'ndim', 1) > 0


def _flat(arrays: Iterable[Array]) -> Array:
    return narrow(np.concatenate([array for array in arrays if array.size] or [np.zeros(0, np.uint8)]))


def _size(field: Field, array: Array) -> int:
    if not isinstance(field, SubwordField) or array.ndim != 2 or not array.size:
        return len(array)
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
