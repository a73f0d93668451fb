"""An epoch's plan, and the settings that decide it.

Stored loader states name positions in plans. A change to what any function in this package returns needs a new state
format.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, looked_up, offsets_of
from bucketdata.sampling.budget import Budget
from bucketdata.support.checks import whole_number

# The settings that loader state format 1 lacks, and the values that it stands for.
NEWER_SETTINGS = {'packed': False, 'accumulate': 1}
_BATCHES_AT_ONCE = 512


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
    """Everything besides the data and the epoch that decides a plan. `steps` cuts or extends an epoch.

    A step here is one batch for each rank. `accumulate` of them in a row make one step of the optimizer.
    """

    budget: Budget
    shuffle: bool = False
    seed: int = 1
    world_size: int = 1
    even: bool = True
    steps: int | None = None
    accumulate: int = 1

    def __post_init__(self) -> None:
        vars(self).update(shuffle=bool(self.shuffle), even=bool(self.even), seed=whole_number('seed', self.seed, 0))
        vars(self)['accumulate'] = whole_number('accumulate', self.accumulate)

    def to_state(self) -> dict[str, Any]:
        state = asdict(self)
        state = {**state.pop('budget'), **state}
        return {name: value for name, value in state.items() if (name, value) not in NEWER_SETTINGS.items()}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> PlanSettings:
        others = {**NEWER_SETTINGS, **state}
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
        filled = self.stops > self.starts
        world = self.starts.shape[1]
        arrays = (np.pad(a[filled], (0, -int(filled.sum()) % world)) for a in (self.starts, self.stops, self.repeats))
        return Plan(self.indices, *(array.reshape(-1, world) for array in arrays))

    def without_gaps(self) -> Plan:
        """Each rank's batches in the same order, with its empty steps last, so that all ranks count steps alike."""
        order = np.argsort(self.stops == self.starts, axis=0, kind='stable')
        return Plan(self.indices, *(np.take_along_axis(a, order, 0) for a in (self.starts, self.stops, self.repeats)))

    def members(self) -> Array:
        """The sentences of all steps, without filler."""
        bounds = zip(self.starts[~self.repeats].tolist(), self.stops[~self.repeats].tolist(), strict=True)
        return np.concatenate([self.indices[:0], *(self.indices[start:stop] for start, stop in bounds)])

    def reduce(self, operation: np.ufunc, by_sentence: Array) -> Array:
        """[steps, ranks]: a value of each sentence, reduced over each batch. An empty batch gives 0."""
        # `reduceat` also reduces the gaps between batches, which are short only if the batches are in order.
        order = np.argsort(self.starts, axis=None)
        bounds = np.stack((self.starts.ravel()[order], self.stops.ravel()[order]), axis=1).ravel()
        reduced = np.empty(len(order), np.int64)
        values = np.append(looked_up(by_sentence, self.indices), np.uint8(0))
        # Some batches at a time, since it widens all the values that it is given.
        for first in range(0, len(order), _BATCHES_AT_ONCE):
            own = bounds[2 * first : 2 * (first + _BATCHES_AT_ONCE)]
            results = operation.reduceat(values[own[0] : own.max() + 1], own - own[0], dtype=np.int64)
            reduced[order[first : first + _BATCHES_AT_ONCE]] = results[::2]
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
