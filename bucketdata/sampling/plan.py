"""An epoch as a pure function of sizes, settings and a key.

The shapes of the batches, and which of them share a step, are fixed once, in a `Layout`. An epoch only draws which
sentence sits in which row, and the order of the steps. That is why the budget, the balance between ranks and
`len()` hold in every epoch.

Stored loader states name positions in these plans. A change to what any function here or in `budget` returns
needs a new state format.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, narrow, offsets_of, ranked, spread
from bucketdata.checks import whole_number
from bucketdata.sampling.budget import Budget, cut_by_average, cut_further, cut_under_cap

# Most of a model's work is linear in the length, so imbalance in rows × length weighs more than in rows × length².
_LINEAR_WEIGHT = 4


def seeded(*key: int) -> np.random.RandomState:
    """A private generator. NumPy freezes the streams of `RandomState`, but not those of `Generator`."""
    return np.random.RandomState(np.random.PCG64(np.random.SeedSequence([len(key), *key])))


def apportion(shares: Array, total: int) -> list[int]:
    """Whole counts in proportion to `shares` that sum to `total`. The largest remainders are rounded up."""
    exact = shares / (shares.sum() or 1) * total
    counts = np.floor(exact + 1e-9).astype(np.int64)
    counts[np.argsort(counts - exact, kind='stable')[: total - counts.sum()]] += 1
    return [int(count) for count in counts]


@dataclass(frozen=True)
class PlanSettings:
    """Everything besides the data and the epoch that decides a plan. `steps` cuts or extends an epoch."""

    budget: Budget
    shuffle: bool = False
    seed: int = 1
    world_size: int = 1
    even: bool = True
    steps: int | None = None

    def __post_init__(self) -> None:
        vars(self).update(shuffle=bool(self.shuffle), even=bool(self.even), seed=whole_number('seed', self.seed, 0))

    def to_state(self) -> dict[str, Any]:
        state = asdict(self)
        return {**state.pop('budget'), **state}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> PlanSettings:
        others = dict(state)
        return cls(Budget(**{field.name: others.pop(field.name) for field in fields(Budget)}), **others)


@dataclass(frozen=True, eq=False)
class Plan:
    """Rank `r` takes `indices[starts[s, r]:stops[s, r]]` at step `s`. `repeats` marks the batches that are filler."""

    indices: Array
    starts: Array
    stops: Array
    repeats: Array

    def __len__(self) -> int:
        return len(self.starts)

    def select(self, steps: slice | Array) -> Plan:
        return Plan(self.indices, self.starts[steps], self.stops[steps], self.repeats[steps])

    def compacted(self) -> Plan:
        """The same batches in the same order, with only the last step incomplete."""
        filled, world = self.stops > self.starts, self.starts.shape[1]
        arrays = (np.pad(a[filled], (0, -int(filled.sum()) % world)) for a in (self.starts, self.stops, self.repeats))
        return Plan(self.indices, *(array.reshape(-1, world) for array in arrays))

    def without_gaps(self) -> Plan:
        """Each rank's batches in the same order, with its empty steps last, so that all ranks count steps alike."""
        order = np.argsort(self.stops == self.starts, axis=0, kind='stable')
        return Plan(self.indices, *(np.take_along_axis(a, order, 0) for a in (self.starts, self.stops, self.repeats)))

    def members(self) -> Array:
        """The sentences of all steps, without filler."""
        own = ~self.repeats
        members: Array = self.indices[spread(self.starts[own], (self.stops - self.starts)[own])]
        return members

    def reduce(self, operation: np.ufunc, by_sentence: Array) -> Array:
        """[steps, ranks]: a value of each sentence, reduced over each batch. An empty batch gives 0."""
        # `reduceat` also reduces the gaps between batches, which are short only if the batches are in order.
        order = np.argsort(self.starts, axis=None)
        bounds = np.stack((self.starts.ravel()[order], self.stops.ravel()[order]), axis=1).ravel()
        reduced = np.empty(len(order), np.int64)
        values = np.append(by_sentence.take(self.indices), np.uint8(0))
        reduced[order] = operation.reduceat(values, bounds, dtype=np.int64)[::2]
        return np.where(self.stops > self.starts, reduced.reshape(self.starts.shape), 0)

    @staticmethod
    def join(plans: Sequence[Plan]) -> Plan:
        shifts = offsets_of([len(plan.indices) for plan in plans])
        return Plan(
            np.concatenate([plan.indices for plan in plans]),
            np.concatenate([plan.starts + shift for plan, shift in zip(plans, shifts, strict=False)]),
            np.concatenate([plan.stops + shift for plan, shift in zip(plans, shifts, strict=False)]),
            np.concatenate([plan.repeats for plan in plans]),
        )


class Layout:
    """The batch shapes and steps for some sentences, given in the order of their buckets."""

    def __init__(
        self,
        indices: Array,
        sizes: Array,
        bounds: Sequence[int],
        means: Sequence[float],
        settings: PlanSettings,
        min_steps: int = 0,
    ) -> None:
        self._indices, self._bounds, self._settings = indices, bounds, settings
        slots = sizes.copy()
        if settings.shuffle:
            random = seeded(settings.seed)
            for start, stop in pairwise(bounds):
                random.shuffle(slots[start:stop])
        budget = settings.budget
        cuts = cut_under_cap(slots, bounds, budget) if budget.strict else cut_by_average(means, bounds, budget)
        world = settings.world_size
        n_steps = max(-(-(len(cuts) - 1) // world), min_steps if len(indices) else 0)
        if n_steps * world >= len(cuts) and (settings.even or min_steps):
            cuts = cut_further(cuts, self._costs(slots, cuts)[0], n_steps * world, world)
        self._deal(cuts, *self._costs(slots, cuts), n_steps)
        if settings.shuffle:
            # The slots hold the same sizes in another order, so both get the same ranks.
            self._group_slots(ranked(sizes)[1], ranked(slots)[1], cuts)

    def draw(self, *key: int) -> Plan:
        """The plan of one epoch."""
        plan = Plan(self._indices, self.starts, self.stops, self.repeats)
        if not self._settings.shuffle:
            return plan
        random = seeded(self._settings.seed, *key)
        pool = self._by_size.copy()
        for start, stop, eligible in self._draws:
            _draw_to_front(pool[start:eligible], stop - start, random)
        indices = np.empty_like(pool)
        indices[self._slot_order] = pool
        # An incomplete step stays last, so that every rank counts steps alike.
        complete = int(np.count_nonzero((self.stops > self.starts).all(axis=1)))
        steps = np.concatenate((random.permutation(complete), np.arange(complete, len(plan))))
        return Plan(indices, self.starts, self.stops, self.repeats).select(steps)

    def _costs(self, slots: Array, cuts: Array) -> tuple[Array, Array]:
        """Each batch's padded tokens and padded length."""
        widths = self._settings.budget.padded(np.maximum.reduceat(slots, cuts[:-1]))
        return np.diff(cuts) * np.maximum(widths, 1), widths

    def _deal(self, cuts: Array, costs: Array, widths: Array, n_steps: int) -> None:
        """Put batches of like cost and like length in the same step."""
        world, n_batches = self._settings.world_size, len(costs)
        order = _match_costs(costs, costs * widths, world) if world > 1 and n_batches else np.arange(n_batches)
        if not self._settings.even:
            n_steps = -(-n_batches // world)
        places = np.arange(n_steps * world).reshape(n_steps, world)
        complete = n_batches // world
        # Rotate, or rank 0 would take the costliest batch of every step.
        places[:complete] = places[:complete, :1] + (places[:complete] + np.arange(complete)[:, None]) % world
        batches = order[places % max(n_batches, 1)]
        by_bucket = np.argsort(batches[:complete].min(axis=1), kind='stable')
        batches[:complete] = batches[by_bucket]
        self.starts, self.stops, self.repeats = cuts[batches], cuts[batches + 1], places >= n_batches
        if not self._settings.even:
            self.stops[self.repeats] = self.starts[self.repeats]
            self.repeats[:] = False

    def _group_slots(self, sizes: Array, slots: Array, cuts: Array) -> None:
        """Prepare `draw`: a row may hold any sentence of its bucket that is no longer than its batch is wide."""
        widths = np.maximum.reduceat(slots, cuts[:-1])
        strict = self._settings.budget.strict
        limits = np.repeat(widths if strict else widths.clip(min=widths.max(initial=0)), np.diff(cuts))
        self._by_size = narrow(self._indices).copy()
        self._slot_order = np.empty(len(sizes), narrow(np.array([len(sizes)])).dtype)
        self._draws: list[tuple[int, int, int]] = []
        for start, stop in pairwise(self._bounds):
            own_sizes = sizes[start:stop]
            own_limits = limits[start:stop].clip(max=own_sizes.max())
            self._by_size[start:stop] = self._by_size[start:stop][np.argsort(own_sizes, kind='stable')]
            self._slot_order[start:stop] = start + np.argsort(own_limits, kind='stable')
            n_slots = np.bincount(own_limits)
            stops, eligible = start + np.cumsum(n_slots), start + np.cumsum(np.bincount(own_sizes))
            used = n_slots > 0
            self._draws += zip(*(array[used].tolist() for array in (stops - n_slots, stops, eligible)), strict=True)


def _match_costs(linear: Array, quadratic: Array, world: int) -> Array:
    """An order of the batches in which each run of `world` costs about the same by both measures.

    Full batches differ in quadratic cost only, so they are sorted by it. The emptiest batches get steps of their
    own; how many steps is found by trying.
    """
    by_linear, firsts = np.argsort(-linear, kind='stable'), np.arange(0, len(linear), world)

    def order_with(full_steps: int) -> Array:
        full, light = np.split(by_linear, [full_steps * world])
        return np.concatenate((full[np.argsort(-quadratic[full], kind='stable')], light))

    def duration(order: Array) -> float:
        times = [np.maximum.reduceat(cost[order], firsts).sum() / max(cost.sum(), 1) for cost in (linear, quadratic)]
        return float(_LINEAR_WEIGHT * times[0] + times[1])

    candidates = {max(len(linear) // world - light_steps, 0) for light_steps in (0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64)}
    return min(map(order_with, sorted(candidates)), key=duration)


def _draw_to_front(pool: Array, count: int, random: np.random.RandomState) -> None:
    """Move a random `count` of the pool to its front, in random order, without shuffling all of a large pool."""
    if 4 * count < len(pool):
        drawn = np.zeros(len(pool), bool)
        while missing := count - np.count_nonzero(drawn):
            drawn[random.randint(len(pool), size=missing, dtype=np.int64)] = True
        incoming, outgoing = count + np.flatnonzero(drawn[count:]), np.flatnonzero(~drawn[:count])
        pool[incoming], pool[outgoing] = pool[outgoing], pool[incoming]
        pool = pool[:count]
    random.shuffle(pool)
