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
        self._plan, self._first, self._taken = plan, sum(leg.steps for leg in position.legs), 0
        self._tokens = [None] * len(plan) if lens is None else plan.reduce(np.add, lens).sum(axis=1).tolist()
        # The step and the rank of each batch that this pass serves.
        numbers, columns = np.nonzero((plan.stops > plan.starts)[:, ranks])
        self._numbers, self._ranks = numbers.tolist(), np.array(ranks)[columns].tolist()

    def steps(self) -> Iterator[Step]:
        plan, seed = self._plan, self.position.legs[-1].settings.seed
        for number, rank in zip(self._numbers, self._ranks, strict=True):
            step = Step(plan.indices[plan.starts[number, rank] : plan.stops[number, rank]].tolist())
            step.tokens, step.key = self._tokens[number], (seed, self.position.epoch, self._first + number, rank)
            yield step

    def advance(self) -> int | None:
        """Count a batch as handed over. Returns its step's tokens."""
        number, self._taken = self._numbers[self._taken], self._taken + 1
        self.position.legs[-1].steps += self._numbers[self._taken : self._taken + 1] != [number]
        tokens: int | None = self._tokens[number]
        return tokens

    def finish(self) -> None:
        self.finished = True
