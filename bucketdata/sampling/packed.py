"""The layout of packed batches, each of short and long sentences end to end."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array, narrow, narrowest, offsets_of, ranked, spread
from bucketdata.sampling.budget import Budget
from bucketdata.sampling.layout import Layout
from bucketdata.sampling.plan import PlanSettings

# A size with fewer sentences shares its places with sizes down to this share of it, or they would never move.
_FEWEST_ALIKE = 4
_ALIKE = 0.95
# The number of steps is searched for to within this share, since each try deals all the sentences.
_PRECISION = 0.001


class _Round(NamedTuple):
    """The next sentences in order of size go to these `batches`, `counts` to each, and each has one of `sizes`."""

    batches: Array
    counts: Array
    sizes: Array


class PackedLayout(Layout):
    """Sizes are dealt longest first, each to the emptiest batch. An epoch draws which sentence takes each place."""

    _stored = (*Layout._stored, '_by_size', '_bounds', '_places')

    def __init__(self, indices: Array, sizes: Array, settings: PlanSettings, min_steps: int = 0) -> None:
        super().__init__(settings)
        values, ranks = ranked(sizes)
        self._by_size = narrow(indices).take(np.argsort(ranks, kind='stable')[::-1])
        counts = np.bincount(ranks, minlength=len(values))
        values = values[counts > 0][::-1].astype(np.int64)
        counts = counts[counts > 0][::-1]
        if settings.shuffle:
            values, counts = _with_rare_sizes_joined(values, counts)
        self._bounds = offsets_of(counts)
        n_steps, rounds = self._fewest_steps(values, counts, min_steps)
        n_batches = min(n_steps * settings.world_size, len(indices))
        rows, linear, quadratic = np.zeros((3, n_batches), np.int64)
        for batches, taken, their_sizes in rounds:
            rows[batches] += taken
            linear[batches] += taken * their_sizes
            quadratic[batches] += taken * their_sizes**2
        cuts = offsets_of(rows)
        self._places = _places_of(rounds, cuts)
        self._deal(cuts, linear, quadratic, n_steps)

    def _in_order(self) -> Array:
        return self._placed(self._by_size)

    def _shuffled(self, random: np.random.RandomState) -> Array:
        pool = self._by_size.copy()
        for start, stop in pairwise(self._bounds.tolist()):
            random.shuffle(pool[start:stop])
        return self._placed(pool)

    def _placed(self, pool: Array) -> Array:
        indices = np.empty_like(pool)
        indices[self._places] = pool
        return indices

    def _fewest_steps(self, sizes: Array, counts: Array, min_steps: int) -> tuple[int, list[_Round]]:
        """Steps are added in ever longer strides until all fits, and the last stride is then halved."""
        budget = self._settings.budget
        world = self._settings.world_size
        total = int(counts.sum())
        least = self._steps_for(_fewest_batches(sizes, counts, budget), min_steps)
        unit = self._settings.accumulate * max(int(least * _PRECISION) // self._settings.accumulate, 1)

        def attempt(extra: int) -> list[_Round] | None:
            return _deal_sizes(sizes, counts, min((least + extra * unit) * world, total), budget)

        too_few = -1
        enough = 0
        while (rounds := attempt(enough)) is None:
            too_few = enough
            enough = 2 * enough + 1
        while too_few + 1 < enough:
            middle = (too_few + enough) // 2
            if (tighter := attempt(middle)) is None:
                too_few = middle
            else:
                enough = middle
                rounds = tighter
        return min(least + enough * unit, self._steps_for(total, min_steps)), rounds


def _with_rare_sizes_joined(sizes: Array, counts: Array) -> tuple[Array, Array]:
    """Descending sizes and their counts, where a rare size also stands for the next few."""
    joined: list[list[int]] = []
    for size, count in zip(sizes.tolist(), counts.tolist(), strict=True):
        if joined and max(joined[-1][1], count) < _FEWEST_ALIKE and size >= _ALIKE * joined[-1][0]:
            joined[-1][1] += count
        else:
            joined.append([size, count])
    sizes, counts = np.array(joined, np.int64).reshape(-1, 2).T
    return sizes, counts


def _fewest_batches(sizes: Array, counts: Array, budget: Budget) -> int:
    """A lower bound. A sentence over the budget has a batch to itself."""
    costs = budget.cost_alone(sizes)
    total = int(counts.sum())
    by_cost = int(np.ceil((np.minimum(costs, budget.capacity) * counts).sum() / budget.capacity))
    by_rows = -(-total // (budget.max_sentences or total or 1))
    return min(max(by_cost, by_rows, int(counts[2 * costs > budget.capacity].sum())), total)


def _deal_sizes(sizes: Array, counts: Array, n_batches: int, budget: Budget) -> list[_Round] | None:
    """`None` if they do not fit. A round deals as many sentences at once as would go the same way one by one."""
    costs = budget.cost_alone(sizes)
    stops = np.cumsum(counts)
    most_rows = budget.max_sentences or int(counts.sum())
    loads = np.zeros(n_batches, costs.dtype)
    rows = np.zeros(n_batches, np.int64)
    rounds = list[_Round]()
    dealt = 0
    while dealt < counts.sum():
        batches = np.flatnonzero(rows < most_rows)
        batches = batches[np.argsort(loads[batches], kind='stable')]
        kinds = stops.searchsorted([dealt], 'right')
        if (left := stops[kinds[0]] - dealt) >= len(batches):
            taken = np.minimum(_level(loads[batches], costs[kinds[0]], left), most_rows - rows[batches])
            batches = batches[taken > 0]
            taken = taken[taken > 0]
        else:
            kinds = stops.searchsorted(np.arange(dealt, min(dealt + len(batches), stops[-1])), 'right')
            before = loads[batches[: len(kinds)]]
            # One each, up to the first batch that is fuller than one which has had its sentence.
            is_emptiest = before <= np.minimum.accumulate(before + costs[kinds])
            batches = batches[: len(kinds)][is_emptiest]
            kinds = kinds[is_emptiest]
            taken = np.ones(len(batches), np.int64)
        loads[batches] += taken * costs[kinds]
        rows[batches] += taken
        if ((loads[batches] > budget.capacity) & (rows[batches] > 1)).any():
            return None
        rounds.append(_Round(narrow(batches), narrow(taken), sizes[kinds]))
        dealt += int(taken.sum())
    return rounds


def _level(loads: Array, cost: float, count: int) -> Array:
    """How many sentences of one cost bring each of the ascending loads up to one level, with at most `count` in all."""
    head_starts = ((loads - loads[0]) // cost).astype(np.int64)
    level = ((count + np.cumsum(head_starts)) // np.arange(1, len(loads) + 1)).min()
    taken: Array = np.maximum(level - head_starts, 0)
    return taken


def _places_of(rounds: list[_Round], cuts: Array) -> Array:
    """For the sentences in order of size, their places among the batches end to end."""
    places = np.empty(cuts[-1], narrowest(0, int(cuts[-1])))
    free = cuts[:-1].copy()
    dealt = 0
    for batches, counts, _ in rounds:
        own = spread(free[batches], counts)
        places[dealt : dealt + len(own)] = own
        free[batches] += counts
        dealt += len(own)
    return places
