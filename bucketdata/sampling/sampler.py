"""The batch sampler: one rank's part of each epoch's plan, and how far it has come."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from bucketdata.arrays.ragged import Array
from bucketdata.errors import StateError
from bucketdata.sampling.budget import Budget
from bucketdata.sampling.cursor import Cursor
from bucketdata.sampling.plan import PlanSettings
from bucketdata.sampling.planner import PlannedBatch, Planner, Totals
from bucketdata.support.checks import Remarks, whole_number
from bucketdata.support.ranks import group_size, resolve_rank

logger = logging.getLogger(__name__)


class _Progress(NamedTuple):
    """How far a sampler has come."""

    # Where the next pass begins.
    upcoming: Cursor
    # Whether `upcoming` is from a state that was saved after its epoch's last batch.
    is_spent: bool = False
    # Whether `set_epoch` asked for the epoch of `upcoming`.
    is_chosen: bool = False
    # The position of the unfinished pass that handed over a batch last, and whether that pass goes on.
    reached: Cursor | None = None
    is_running: bool = False
    # The steps that it has taken beyond `reached`. A number is cheaper to keep up than a cursor.
    steps: int = 0

    def next_start(self) -> Cursor:
        return Cursor(self.upcoming.epoch + 1) if self.is_spent and not self.is_chosen else self.upcoming


class Sampler(torch.utils.data.Sampler[list[int]]):
    """Yields lists of indices under a token budget. Each pass is the next epoch.

    `buckets` maps a centroid to indices. `sizes[i]` is the size of sentence `i`; without it the budget can only be
    an average, as with `strict=False`. The other arguments are those of `Dataset.build`.

    >>> list(Sampler({2.5: [0, 1, 2], 9.0: [3]}, batch_size=9, sizes=[2, 3, 2, 9]))
    [[0, 1, 2], [3]]
    """

    _found_no_ranks = False
    # Whether its user copes with a rank that gets no batch.
    _may_idle = False

    # No attribute may be called `batch_size` or `generator`: Lightning and Accelerate take the first for a count
    # of sentences, and replace the second.

    def __init__(
        self,
        buckets: Mapping[float, Sequence[int] | Array] | Planner,
        batch_size: int,
        shuffle: bool = False,
        distributed: bool = False,
        *,
        sizes: Sequence[int] | Array | None = None,
        even: bool = True,
        seed: int = 1,
        strict: bool = True,
        max_sentences: int | None = None,
        quadratic_length: float | None = None,
        pad_to_multiple_of: int | None = None,
        packed: bool = False,
        accumulate: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.rank, self.world_size = resolve_rank(distributed, rank, world_size)
        self._planner = buckets if isinstance(buckets, Planner) else Planner(buckets, sizes)
        if packed and (len(self._planner.means) > 1 or not self._planner.knows_sizes):
            raise ValueError('packed=True needs sizes, and mixes all lengths. Give it one bucket: {0: range(n)}.')
        strict = strict and self._planner.knows_sizes
        budget = Budget(batch_size, strict, max_sentences, quadratic_length, pad_to_multiple_of, packed)
        self._settings = PlanSettings(budget, shuffle, seed, self.world_size, even, accumulate=accumulate)
        self._ranks = [self.rank]
        self._found_no_ranks = distributed and self.world_size == 1 and not group_size()
        self._progress = _Progress(Cursor(1))
        self._remarks = Remarks(logger)
        self._planner.warn_of_oversize(budget)

    @property
    def max_tokens(self) -> int:
        """The budget, given as `batch_size`."""
        return self._settings.budget.batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._progress.next_start().epoch

    @property
    def sampler(self) -> Sampler:
        """This sampler. Lightning and Accelerate look for `batch_sampler.sampler.set_epoch`."""
        return self

    def __repr__(self) -> str:
        return f'{type(self).__name__}(max_tokens={self.max_tokens}, rank={self.rank}/{self.world_size})'

    def __len__(self) -> int:
        """This rank's batches in the whole epoch of the pass in progress, or else of the next."""
        reached = self._progress.reached
        epoch = reached.epoch if reached and self._progress.is_running else self.epoch
        steps = self._planner.outline(self._settings, epoch)
        return int(np.count_nonzero((steps.stops > steps.starts)[:, self._ranks]))

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since torch calls iter() twice for one epoch and reads only the second.
        with Pass(self) as run:
            for planned in run.batches():
                run.advance()
                yield planned

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Choosing that of a state just loaded keeps its position."""
        epoch = whole_number('epoch', epoch, 0)
        before = self._progress
        if epoch == before.upcoming.epoch:
            self._progress = _Progress(before.upcoming, before.is_spent, is_chosen=True)
        else:
            self._progress = _Progress(Cursor(epoch), is_chosen=True)

    def state_dict(self) -> dict[str, Any]:
        """Return the position reached, as small, plain data that is the same on every rank."""
        upcoming, _, _, reached, _, steps = self._progress
        return (reached.after(steps) if reached else upcoming).to_state(self._planner.data)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, under this sampler's own budget and world size."""
        cursor, is_spent = self._read_state(state)
        for settings, steps in cursor.legs[-1:]:
            if steps % settings.accumulate and settings != self._settings and not is_spent:
                logger.warning(
                    'The state is from the middle of a step, and the plan has changed, so the next batch begins a new '
                    'step. Apply or drop the gradients of the %d batch(es) before it.',
                    steps % settings.accumulate,
                )
        is_chosen = self._progress.is_chosen and cursor.epoch == self._progress.upcoming.epoch
        self._progress = _Progress(cursor, is_spent, is_chosen)

    def all_ranks(self) -> Sampler:
        """Return a copy that yields every rank's batch of each step in turn, for a trainer that deals them itself."""
        sampler = copy.copy(self)
        sampler._ranks = list(range(self.world_size))
        sampler._progress = self._progress._replace(reached=None)
        return sampler

    def _read_state(self, state: Mapping[str, Any]) -> tuple[Cursor, bool]:
        """A state's position, and whether nothing of its epoch is left."""
        cursor = Cursor.from_state(state, self._planner.data)
        return cursor, bool(cursor.legs) and not self._steps_left(cursor)

    def _steps_left(self, cursor: Cursor | None = None) -> int:
        """Those of its epoch after a position, by default that at which the next pass begins."""
        plan, cursor = self._planner.resume(cursor or self._progress.next_start(), self._settings)
        return len(plan) - cursor.legs[-1].steps


class Pass:
    """The rest of a sampler's next epoch, as a context manager. `steps` may run ahead: only `advance` counts."""

    def __init__(self, sampler: Sampler) -> None:
        if sampler._found_no_ranks and group_size() > 1:
            raise StateError(
                f'This was built with distributed=True before the group of {group_size()} ranks began, so every rank '
                'would take all the data. Build it after init_process_group, or pass rank and world_size.'
            )
        plan, cursor = sampler._planner.resume(sampler._progress.next_start(), sampler._settings)
        *earlier, (settings, done) = cursor.legs
        self._sampler = sampler
        self._plan = plan
        self._cursor = cursor
        # The steps of the earlier legs, those of this leg before this pass, and the batches that this has handed over.
        self._first = sum(leg.steps for leg in earlier)
        self._done = done
        self._taken = 0
        has_batch = plan.stops > plan.starts
        if len(plan) and not earlier and not sampler._may_idle and len(idle := np.flatnonzero(~has_batch.any(axis=0))):
            sampler._remarks.say(
                f'With even=False, rank(s) {idle.tolist()} of {sampler.world_size} get no batch, since there are only '
                f'{has_batch.sum()}. If every rank needs one, as for a metric, lower batch_size or pass even=True.'
            )
        # The step and the rank of each batch that this pass serves.
        numbers, columns = np.nonzero(has_batch[done:, sampler._ranks])
        self._numbers = (numbers + done).tolist()
        self._ranks = np.array(sampler._ranks)[columns].tolist()
        self._accumulate = settings.accumulate
        self._tokens, self._sentences = sampler._planner.totals(plan, settings.accumulate)
        self._lengths_by_rank = has_batch.sum(axis=0).tolist()
        self._end = None if has_batch[done:].all() else replace(cursor.after(len(plan) - done), is_over=True)

    def __enter__(self) -> Pass:
        self._sampler._progress = _Progress(Cursor(self._cursor.epoch + 1), reached=self._cursor, is_running=True)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        progress = self._sampler._progress
        if progress.reached is self._cursor:
            progress = progress if error else progress._replace(reached=self._end, steps=0)
            self._sampler._progress = progress._replace(is_running=False)

    def batches(self) -> Iterator[PlannedBatch]:
        for planned, indices in self.batches_with_arrays():
            planned += indices.tolist()
            yield planned

    def batches_with_arrays(self) -> Iterator[tuple[PlannedBatch, Array]]:
        """Each batch without its indices, and those as an array."""
        plan = self._plan
        seed = self._sampler._settings.seed
        epoch = self._cursor.epoch
        bounds = (each[self._numbers, self._ranks].tolist() for each in (plan.starts, plan.stops))
        for number, rank, start, stop in zip(self._numbers, self._ranks, *bounds, strict=True):
            planned = PlannedBatch()
            planned.totals = self._totals(number, rank)
            planned.world_size = self._sampler.world_size
            planned.key = seed, epoch, self._first + number, rank
            yield planned, plan.indices[start:stop].astype(np.int64)

    def advance(self) -> Totals:
        """Count a batch as handed over.

        The sampler's state follows whichever pass did this last, so a peek in mid-epoch does not spoil it.
        """
        number = self._numbers[self._taken]
        rank = self._ranks[self._taken]
        self._taken += 1
        is_done = self._taken == len(self._numbers) or self._numbers[self._taken] > number
        steps = number + is_done - self._done
        if is_done and self._end is not None and number == len(self._plan) - 1:
            self._cursor = self._end
            steps = 0
        self._sampler._progress = _Progress(*self._sampler._progress[:3], self._cursor, True, steps)
        return self._totals(number, rank)

    def _totals(self, number: int, rank: int) -> Totals:
        step, place = divmod(number, self._accumulate)
        ends = place + 1 == self._accumulate or number + 1 == self._lengths_by_rank[rank]
        return Totals(self._tokens[step], self._sentences[step], ends)
