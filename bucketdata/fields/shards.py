"""Sentences' ids as shards of a column, and those joined into a layer. See docs/stored-formats.md."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from bucketdata.arrays.ids import COLUMN_KINDS, NamedArrays
from bucketdata.arrays.ragged import Array, Shard, narrow, offsets_of, promote
from bucketdata.cache.spool import Result, Spool
from bucketdata.fields.kind import has_length
from bucketdata.support.tagged_json import TaggedJSON


class ObjectColumn:
    """What a field's own `transform` made, where that is not a tensor."""

    has_tokens = True

    def __init__(self, layer: NamedArrays, codec: TaggedJSON) -> None:
        self._layer = layer
        self._codec = codec
        self._offsets = offsets_of(layer.arrays.get('sizes', ()))
        self.lengths = self.sizes = layer.arrays['shapes'][:, 0]

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectColumn, (self._layer, self._codec)

    def value(self, row: int) -> Any:
        if 'objects' in self._layer.meta:
            return self._layer.meta['objects'][row]
        return self._codec.loads(self._layer.arrays['data'][self._offsets[row] : self._offsets[row + 1]].tobytes())


def open_column(layer: NamedArrays, codec: TaggedJSON) -> Any:
    kind = layer.meta['kind']
    return ObjectColumn(layer, codec) if kind == 'objects' else COLUMN_KINDS[kind](layer)


def objects_shard(values: list[Any], codec: TaggedJSON | None) -> Shard:
    shapes = np.array([len(value) if has_length(value) else 1 for value in values])[:, None]
    if codec is None:
        return {'shapes': shapes}, {'kind': 'objects', 'objects': values}
    blobs = [codec.dumps(value) for value in values]
    data = np.frombuffer(b''.join(blobs), np.uint8)
    return {'shapes': shapes, 'data': data, 'sizes': np.array(list(map(len, blobs)))}, {'kind': 'objects'}


def arrays_shard(arrays: list[Array], rank: int, pad: float, is_chart: bool = False) -> Shard:
    """Each array has `rank` axes."""
    filled = [array for array in arrays if array.size]
    shapes = np.array([array.shape or (1,) for array in arrays], np.int64).reshape(len(arrays), max(rank, 1))
    if is_chart and rank == 2:
        kind = 'charts'
        shard = _sparse(arrays)
    else:
        kind = ('scalars', 'sequences', 'blocks')[min(rank, 2)]
        shard = {'values': _flat(array.ravel() for array in filled)}
    dtypes = sorted({array.dtype.name for array in filled})
    return {'shapes': narrow(shapes), **shard}, {'kind': kind, 'rank': rank, 'dtypes': dtypes, 'pad': pad}


def join_shards(name: str, shards: Iterable[Result], rows: Array, spool: Spool) -> dict[str, Any]:
    """Append the arrays of a field's shards to `spool`, and return the layer's meta."""
    by_part: dict[str, list[dict[str, Any]]] = {}
    for arrays, meta in shards:
        for part, own in meta.get('parts', {'': meta}).items():
            first = by_part.setdefault(part, [own])[0]
            if (own['kind'], own.get('rank')) != (first['kind'], first.get('rank')):
                raise TypeError(f'Field {name!r} must give all sentences tensors with equally many axes, or none.')
            if own is not first:
                by_part[part].append(own)
            elif own['kind'] in ('scalars', 'sequences', 'blocks'):
                spool.append({f'{part}/values'.removeprefix('/'): narrow(np.array([own['pad']]))})
        spool.append(arrays)
    joined = {part: _joined_meta(metas, rows) for part, metas in by_part.items()}
    return joined.get('') or {'kind': 'parts', 'parts': joined}


def _joined_meta(metas: list[dict[str, Any]], rows: Array) -> dict[str, Any]:
    pad = metas[0].get('pad', 0)
    dtype = promote([np.dtype(name) for meta in metas for name in meta.get('dtypes', ())])
    if dtype.kind != 'f' and not float(pad).is_integer():
        dtype = np.dtype(np.float32)
    joined = {'kind': metas[0]['kind'], 'dtype': dtype.name, 'pad': pad}
    if 'objects' in metas[0]:
        joined['objects'] = dict(zip(rows.tolist(), (each for meta in metas for each in meta['objects']), strict=True))
    return joined


def _flat(arrays: Iterable[Array]) -> Array:
    return narrow(np.concatenate([array for array in arrays if array.size] or [np.zeros(0, np.uint8)]))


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
