"""One pass over a plan, and the steps that it yields."""

from collections.abc import Iterator

import numpy as np

from bucketdata.columns.arrays import Array
from bucketdata.sampling.plan import Plan
from bucketdata.sampling.position import Position


class Step(list[int]):
    """The indices of one batch, with what else the plan knows of it. This travels to loader workers."""

    tokens: int | None = None
    # Seed, epoch, step and rank.
    key: tuple[int, ...] = ()
    # The fields to compose, where the loader has settled them.
    names: tuple[str, ...] | None = None


class Pass:
    """The rest of one epoch. `steps` may run ahead: only `advance` moves the position."""

    def __init__(self, plan: Plan, position: Position, ranks: list[int], lens: Array | None) -> None:
        self.position = position
        self.open, self.finished = True, False
        self._plan, self._ranks, self._lens = plan, ranks, lens
        self._first, self._batches = sum(leg.steps for leg in position.legs), 0

    def steps(self) -> Iterator[Step]:
        plan, settings = self._plan, self.position.legs[-1].settings
        tokens = [None] * len(plan) if self._lens is None else plan.reduce(np.add, self._lens).sum(axis=1).tolist()
        starts, stops = plan.starts[:, self._ranks].tolist(), plan.stops[:, self._ranks].tolist()
        for number in range(len(plan)):
            for rank, start, stop in zip(self._ranks, starts[number], stops[number], strict=True):
                if start < stop:
                    step = Step(plan.indices[start:stop].tolist())
                    step.tokens = tokens[number]
                    step.key = (settings.seed, self.position.epoch, self._first + number, rank)
                    yield step

    def advance(self) -> None:
        self._batches += 1
        self.position.legs[-1].steps += self._batches % len(self._ranks) == 0

    def finish(self) -> None:
        self.finished = True
