"""What every epoch of a plan shares.

The shapes of the batches, and which of them share a step, are fixed once, in a `Layout`. An epoch only draws which
sentence sits in which row, and the order of the steps. That is why the budget, the balance between ranks and
`len()` hold in every epoch.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.sampling.plan import Plan, PlanSettings, seeded

# Most of a model's work is linear in the length, so imbalance in tokens weighs more than in squared lengths.
_LINEAR_WEIGHT = 4


class Layout(ABC):
    """`starts`, `stops` and `repeats` are those of a `Plan`, before its steps are shuffled."""

    # The attributes that `draw` needs, all arrays. A cache stores them under these names.
    _stored: tuple[str, ...] = ('starts', 'stops', 'repeats')

    def __init__(self, settings: PlanSettings) -> None:
        self._settings = settings

    def to_arrays(self) -> dict[str, Array]:
        return {name.lstrip('_'): getattr(self, name) for name in self._stored}

    @classmethod
    def of_arrays(cls, arrays: Mapping[str, Array], settings: PlanSettings) -> 'Layout':
        layout = cls.__new__(cls)
        vars(layout).update({name: arrays[name.lstrip('_')] for name in cls._stored}, _settings=settings)
        return layout

    def draw(self, *key: int) -> Plan:
        """The plan of one epoch."""
        if not self._settings.shuffle:
            return Plan(self._in_order(), self.starts, self.stops, self.repeats)
        random = seeded(self._settings.seed, *key)
        plan = Plan(self._shuffled(random), self.starts, self.stops, self.repeats)
        # An incomplete step stays last, so that every rank counts steps alike.
        complete = int(np.count_nonzero((self.stops > self.starts).all(axis=1)))
        return plan.select(np.concatenate((random.permutation(complete), np.arange(complete, len(plan)))))

    @abstractmethod
    def _in_order(self) -> Array:
        """The sentence in each row of each batch, without shuffling."""

    @abstractmethod
    def _shuffled(self, random: np.random.RandomState) -> Array:
        """The same for one epoch."""

    def _steps_for(self, n_batches: int, min_steps: int) -> int:
        """The fewest steps that hold these batches, and that make whole steps of the optimizer."""
        n_steps = max(-(-n_batches // self._settings.world_size), min_steps if n_batches else 0)
        return n_steps + -n_steps % self._settings.accumulate

    def _deal(self, cuts: Array, costs: Array, quadratic: Array, n_steps: int) -> None:
        """Put batches of like cost and like length in the same step."""
        world = self._settings.world_size
        n_batches = len(costs)
        order = _match_costs(costs, quadratic, world) if world > 1 and n_batches else np.arange(n_batches)
        if not self._settings.even:
            n_steps = -(-n_batches // world)
        places = np.arange(n_steps * world).reshape(n_steps, world)
        complete = n_batches // world
        # Rotate, or rank 0 would take the costliest batch of every step.
        places[:complete] = places[:complete, :1] + (places[:complete] + np.arange(complete)[:, None]) % world
        batches = order[places % max(n_batches, 1)]
        by_bucket = np.argsort(batches[:complete].min(axis=1), kind='stable')
        batches[:complete] = batches[by_bucket]
        self.starts = cuts[batches]
        self.stops = cuts[batches + 1]
        self.repeats = places >= n_batches
        if not self._settings.even:
            self.stops[self.repeats] = self.starts[self.repeats]
            self.repeats[:] = False


def _match_costs(linear: Array, quadratic: Array, world: int) -> Array:
    """An order of the batches in which each run of `world` costs about the same by both measures.

    Full batches differ in quadratic cost only, so they are sorted by it. The emptiest batches get steps of their
    own; how many steps is found by trying.
    """
    by_linear = np.argsort(-linear, kind='stable')
    firsts = np.arange(0, len(linear), world)

    def order_with(full_steps: int) -> Array:
        full, light = np.split(by_linear, [full_steps * world])
        return np.concatenate((full[np.argsort(-quadratic[full], kind='stable')], light))

    def duration(order: Array) -> float:
        times = [np.maximum.reduceat(cost[order], firsts).sum() / max(cost.sum(), 1) for cost in (linear, quadratic)]
        return float(_LINEAR_WEIGHT * times[0] + times[1])

    candidates = {max(len(linear) // world - light_steps, 0) for light_steps in (0, 1, 2, 3, 4, 6, 8, 12, 16, 32, 64)}
    return min(map(order_with, sorted(candidates)), key=duration)
