"""The batch sampler: one rank's part of each epoch's plan, and how far it has come."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from bucketdata.checks import whole_number
from bucketdata.columns.arrays import Array
from bucketdata.errors import StateError
from bucketdata.ranks import resolve_rank
from bucketdata.sampling.passes import Pass, Step
from bucketdata.sampling.planner import Planner
from bucketdata.sampling.position import Position
from bucketdata.sampling.settings import PlanSettings


class Sampler(torch.utils.data.Sampler[list[int]]):
    """Yields lists of indices under a token budget. Each pass is the next epoch.

    `buckets` maps a centroid to indices. `sizes[i]` is the size of sentence `i`; without it the budget can only be
    an average, as with `strict=False`. The other arguments are those of `Dataset.build`.

    >>> list(Sampler({2.5: [0, 1, 2], 9.0: [3]}, batch_size=9, sizes=[2, 3, 2, 9]))
    [[0, 1, 2], [3]]
    """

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
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.rank, self.world_size = resolve_rank(distributed, rank, world_size)
        self._planner = buckets if isinstance(buckets, Planner) else Planner(buckets, sizes)
        self._settings = PlanSettings(
            batch_size,
            shuffle=shuffle,
            seed=seed,
            world_size=self.world_size,
            even=even,
            strict=strict and self._planner.knows_sizes,
            max_sentences=max_sentences,
            quadratic_length=quadratic_length,
            pad_to_multiple_of=pad_to_multiple_of,
        )
        self._ranks = [self.rank]
        # Tells a stock loader's workers the transform's mode, which their own copies may have missed.
        self._active_fields: Callable[[], list[Any]] | None = None
        # The only epoch that a state may be from, in the loader of one epoch.
        self._only_epoch: int | None = None
        self._upcoming = Position(1)
        self._epoch_was_chosen = False
        self._upcoming_is_spent = False
        self._current: Pass | None = None
        self._planner.warn_of_oversize(self._settings)

    @property
    def max_tokens(self) -> int:
        """The budget, given as `batch_size`."""
        return self._settings.batch_size

    @property
    def epoch(self) -> int:
        """The epoch of the next pass."""
        return self._next_position().epoch

    @property
    def sampler(self) -> Sampler:
        """This sampler. Lightning and Accelerate look for `batch_sampler.sampler.set_epoch`."""
        return self

    def __repr__(self) -> str:
        return f'{type(self).__name__}(max_tokens={self.max_tokens}, rank={self.rank}/{self.world_size})'

    def __len__(self) -> int:
        """This rank's batches in the whole epoch of the pass in progress, or else of the next."""
        epoch = self._current.position.epoch if self._current and self._current.open else self.epoch
        steps = self._planner.steps(self._settings, epoch)
        return int(np.count_nonzero((steps.stops > steps.starts)[:, self._ranks]))

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, since torch calls iter() twice for one epoch and reads only the second.
        names = tuple(field.name for field in self._active_fields()) if self._active_fields else None
        run = self._begin()
        try:
            for step in run.steps():
                self._advance(run)
                step.names = names
                yield step
            run.finish()
        finally:
            run.open = False

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. Choosing that of a state just loaded keeps its position."""
        epoch = whole_number('epoch', epoch, 0)
        if epoch != self._upcoming.epoch:
            self._upcoming, self._upcoming_is_spent = Position(epoch), False
        self._epoch_was_chosen, self._current = True, None

    def state_dict(self) -> dict[str, Any]:
        """The position reached, as small, plain data that is the same on every rank."""
        position = self._upcoming if self._current is None or self._current.finished else self._current.position
        return position.to_state(self._planner.data)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, under this sampler's own budget and world size."""
        position = Position.from_state(state, self._planner.data)
        spent = bool(position.legs) and not len(self._planner.resume(position, self._settings)[0])
        if self._only_epoch not in (None, position.epoch, position.epoch + spent):
            raise StateError(
                f'The state goes on in epoch {position.epoch + spent}, and this loader is for epoch '
                f"{self._only_epoch}. Open the pipeline with epoch=state['epoch']."
            )
        self._epoch_was_chosen &= position.epoch == self._upcoming.epoch
        self._upcoming, self._upcoming_is_spent, self._current = position, spent, None

    def all_ranks(self) -> Sampler:
        """A copy that yields every rank's batch of each step in turn, for a trainer that deals batches itself."""
        sampler = copy.copy(self)
        sampler._ranks, sampler._current = list(range(self.world_size)), None
        return sampler

    def _next_position(self) -> Position:
        # A state saved after an epoch's last batch leads into the next epoch, unless the caller asks for the same.
        move_on = self._upcoming_is_spent and not self._epoch_was_chosen
        return Position(self._upcoming.epoch + 1) if move_on else self._upcoming

    def _begin(self) -> Pass:
        plan, position = self._planner.resume(self._next_position(), self._settings)
        run = self._current = Pass(plan, position, self._ranks, self._planner.lens)
        self._upcoming = Position(run.position.epoch + 1)
        self._epoch_was_chosen = self._upcoming_is_spent = False
        return run

    def _advance(self, run: Pass) -> int | None:
        """The state follows whichever pass handed over a batch last, so a peek in mid-epoch does not spoil it."""
        self._current = run
        return run.advance()

    @contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """Passes begun in this block do not count."""
        before = self._upcoming, self._epoch_was_chosen, self._upcoming_is_spent, self._current
        try:
            yield
        finally:
            self._upcoming, self._epoch_was_chosen, self._upcoming_is_spent, self._current = before

    def _costliest(self, quadratic: bool) -> Step:
        return self._planner.costliest(self._settings, self.epoch, quadratic)
