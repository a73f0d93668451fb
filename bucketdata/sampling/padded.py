"""The layout of padded batches, each of sentences of like length."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from operator import itemgetter

import numpy as np

from bucketdata.arrays.ragged import Array, narrow, narrowest, ranked
from bucketdata.sampling.budget import cut_by_average, cut_further, cut_under_cap
from bucketdata.sampling.layout import Layout
from bucketdata.sampling.plan import PlanSettings, seeded


class PaddedLayout(Layout):
    """The batch shapes and steps for some sentences, given in the order of their buckets."""

    _stored = (*Layout._stored, '_indices', '_bounds', '_place_order', '_draws')

    def __init__(
        self,
        indices: Array,
        sizes: Array,
        bounds: Sequence[int],
        means: Sequence[float],
        settings: PlanSettings,
        min_steps: int = 0,
    ) -> None:
        super().__init__(settings)
        self._indices = indices
        self._bounds = np.array(bounds)
        self._place_order: Array = np.zeros(0, np.uint8)
        # Each row is a bucket, a start and a stop among its places, and how many of its sentences fit those.
        self._draws: Array = np.zeros((0, 4), np.int64)
        places = sizes.copy()
        if settings.shuffle:
            random = seeded(settings.seed)
            for start, stop in pairwise(bounds):
                # NumPy shuffles numbers of this width fastest.
                random.shuffle(own := places[start:stop].astype(np.intp))
                places[start:stop] = own
        budget = settings.budget
        cuts = cut_under_cap(places, bounds, budget) if budget.strict else cut_by_average(means, bounds, budget)
        world = settings.world_size
        n_steps = self._steps_for(len(cuts) - 1, min_steps)
        if n_steps * world >= len(cuts) and (settings.even or min_steps or settings.accumulate > 1):
            cuts = cut_further(cuts, self._costs(places, cuts)[0], n_steps * world, world)
        self._deal(cuts, *self._costs(places, cuts), n_steps)
        if settings.shuffle:
            # The places hold the same sizes in another order, so both get the same ranks.
            self._group_places(ranked(sizes)[1], ranked(places)[1], cuts)

    def _in_order(self) -> Array:
        return self._indices

    def _shuffled(self, random: np.random.RandomState) -> Array:
        indices = np.empty_like(self._indices)
        for bucket, draws in groupby(self._draws.tolist(), itemgetter(0)):
            first, last = self._bounds[bucket : bucket + 2].tolist()
            pool = self._indices[first:last].astype(np.intp)
            for _, start, stop, eligible in draws:
                _draw_to_front(pool[start:eligible], stop - start, random)
            indices[first:last][self._place_order[first:last]] = pool
        return indices

    def _costs(self, places: Array, cuts: Array) -> tuple[Array, Array]:
        """Each batch's rows × padded length, and rows × its square."""
        widths = self._settings.budget.padded(np.maximum.reduceat(places, cuts[:-1]))
        costs = np.diff(cuts) * np.maximum(widths, 1)
        return costs, costs * widths

    def _group_places(self, sizes: Array, places: Array, cuts: Array) -> None:
        """Prepare `draw`: a row may hold any sentence of its bucket that is no longer than its batch is wide.

        The sentences of each bucket are put in order of size.
        """
        widths = np.maximum.reduceat(places, cuts[:-1])
        strict = self._settings.budget.strict
        limits = np.repeat(widths if strict else widths.clip(min=widths.max(initial=0)), np.diff(cuts))
        self._indices = narrow(self._indices).copy()
        self._place_order = np.empty(len(sizes), narrowest(0, int(np.diff(self._bounds).max(initial=0))))
        draws = [self._draws]
        for bucket, (start, stop) in enumerate(pairwise(self._bounds.tolist())):
            own_sizes = sizes[start:stop]
            own_limits = limits[start:stop].clip(max=own_sizes.max())
            self._indices[start:stop] = self._indices[start:stop][np.argsort(own_sizes, kind='stable')]
            self._place_order[start:stop] = np.argsort(own_limits, kind='stable')
            n_places = np.bincount(own_limits)
            stops = np.cumsum(n_places)
            eligible = np.cumsum(np.bincount(own_sizes))
            draws.append(np.stack((np.full_like(stops, bucket), stops - n_places, stops, eligible), 1)[n_places > 0])
        self._draws = np.concatenate(draws)


def _draw_to_front(pool: Array, count: int, random: np.random.RandomState) -> None:
    """Move a random `count` of the pool to its front, in random order, without shuffling all of a large pool."""
    if 4 * count < len(pool):
        drawn = np.zeros(len(pool), bool)
        while missing := count - np.count_nonzero(drawn):
            drawn[random.randint(len(pool), size=missing, dtype=np.int64)] = True
        incoming = count + np.flatnonzero(drawn[count:])
        outgoing = np.flatnonzero(~drawn[:count])
        pool[incoming], pool[outgoing] = pool[outgoing], pool[incoming]
        pool = pool[:count]
    random.shuffle(pool)
