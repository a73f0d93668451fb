"""Several chunks in one shard, so that many small files do not become as many shards."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, Shard

# The key in a shard's meta under which its chunks' own metas are.
JOINED = 'chunks'


def join_chunks(chunks: Sequence[Shard]) -> Shard:
    """Join the like-named arrays. `spans[c, n]` is chunk `c`'s start and stop in array `n`, or -1 if it has none."""
    if len(chunks) == 1:
        return chunks[0]
    names = list(dict.fromkeys(name for arrays, _ in chunks for name in arrays))
    lengths = np.array([[len(arrays[name]) if name in arrays else -1 for name in names] for arrays, _ in chunks])
    stops = lengths.clip(0).cumsum(axis=0)
    spans = np.where(lengths[..., None] < 0, -1, np.stack((stops - lengths, stops), axis=-1))
    joined = {name: np.concatenate([arrays[name] for arrays, _ in chunks if name in arrays]) for name in names}
    return {**joined, 'spans': spans}, {JOINED: [meta for _, meta in chunks], 'names': names}


def metas_in(meta: dict[str, Any]) -> list[dict[str, Any]]:
    """The meta of each chunk of a shard."""
    metas: list[dict[str, Any]] = meta.get(JOINED, [meta])
    return metas


def chunk_in(arrays: Mapping[str, Array], meta: dict[str, Any], number: int) -> Shard:
    if JOINED not in meta:
        return dict(arrays), meta
    spans = zip(meta['names'], arrays['spans'][number].tolist(), strict=True)
    return {name: arrays[name][start:stop] for name, (start, stop) in spans if start >= 0}, meta[JOINED][number]
