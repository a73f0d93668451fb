"""Keeps the buckets and layouts of a large cached build in its cache, so that ranks and later runs only map them."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

from bucketdata.arrays.ragged import Array
from bucketdata.building.rows import Rows
from bucketdata.cache.stage import Stage
from bucketdata.corpus.caching import Cache
from bucketdata.errors import CacheError
from bucketdata.sampling.planner import Keeper

# For fewer sentences, planning takes no longer than another rank takes to notice a new layer.
_FEWEST_SENTENCES = 1 << 20
# Part of the key. Raise it when the arrays of `Buckets` or of a `Layout` come to mean something else.
_PLAN_FORMAT = 1


class CacheKeeper(Keeper):
    """A plan depends on nothing of the sentences but their sizes, so a digest of those names its layers."""

    def __init__(self, cache: Cache, sizes: Array, n_buckets: int) -> None:
        self._cache = cache
        digest = hashlib.sha256(sizes.tobytes()).hexdigest()
        self._description = {'plan format': _PLAN_FORMAT, 'sizes': f'{sizes.dtype.str} {digest}', 'buckets': n_buckets}

    def get(self, name: str, settings: dict[str, Any], make: Callable[[], dict[str, Array]]) -> Mapping[str, Array]:
        def build(stage: Stage) -> dict[str, Any]:
            stage.add(name, make())
            return {}

        key = self._cache.derived_key('plan', name, {**self._description, **settings, 'arrays': name}, None)
        try:
            return self._cache.store.get(key, build).arrays
        except CacheError:  # A cache that is full or read-only costs only the time that this would have saved.
            return make()


def keeper_for(rows: Rows, sizes: Array, n_buckets: int) -> Keeper:
    caches = (member.numericalizer.cache for member in rows.members if member.corpus.overlay.is_cached)
    cache = next(filter(None, caches), None)
    return Keeper() if cache is None or len(sizes) < _FEWEST_SENTENCES else CacheKeeper(cache, sizes, n_buckets)
