"""The batch sampler: one rank's part of each epoch's plan, and how far it has come."""

from __future__ import annotations

import copy
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from bucketdata.checks import whole_number
from bucketdata.columns.arrays import Array, narrow, offsets_of
from bucketdata.errors import StateError
from bucketdata.ranks import resolve_rank
from bucketdata.sampling.passes import Pass, Step
from bucketdata.sampling.plan import Layout, Plan
from bucketdata.sampling.position import Leg, Position
from bucketdata.sampling.settings import PlanSettings

logger = logging.getLogger(__name__)


class Sampler(torch.utils.data.Sampler[list[int]]):
    """Yields lists of indices under a token budget. Each pass is the next epoch.

    `buckets` maps a centroid to indices. `sizes[i]` is the size of sentence `i`; without it the budget can only be
    an average, as with `strict=False`. `lens` is what `step_tokens` sums, if not the sizes. The other arguments are
    those of `Dataset.build`.

    >>> list(Sampler({2.5: [0, 1, 2], 9.0: [3]}, batch_size=9, sizes=[2, 3, 2, 9]))
    [[0, 1, 2], [3]]
    """

    # No attribute may be called `batch_size` or `generator`: Lightning and Accelerate take the first for a count
    # of sentences, and replace the second.

    def __init__(
        self,
        buckets: Mapping[float, Sequence[int] | Array],
        batch_size: int,
        shuffle: bool = False,
        distributed: bool = False,
        *,
        sizes: Sequence[int] | Array | None = None,
        lens: Sequence[int] | Array | None = None,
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
        self._settings = PlanSettings(
            batch_size,
            shuffle=shuffle,
            seed=seed,
            world_size=self.world_size,
            even=even,
            strict=strict and sizes is not None,
            max_sentences=max_sentences,
            quadratic_length=quadratic_length,
            pad_to_multiple_of=pad_to_multiple_of,
        )
        self._read_buckets(buckets, sizes)
        self._lens = np.asarray(lens) if lens is not None else None if sizes is None else self._sizes
        self._ranks = [self.rank]
        self._checksum: Callable[[], str] | None = None
        # Tells a stock loader's workers the transform's mode, which their own copies may have missed.
        self._active_fields: Callable[[], list[Any]] | None = None
        # The only epoch that a state may be from, in the loader of one epoch.
        self._only_epoch: int | None = None
        self._upcoming = Position(1)
        self._epoch_was_chosen = False
        self._upcoming_is_spent = False
        self._current: Pass | None = None
        self._warn_of_oversize()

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
        """The batches of a whole epoch on this rank, also where the next pass resumes one."""
        steps = self._layout if self._settings.steps is None else self._plan(self._settings, self.epoch)
        return self._count(steps)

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
        return position.to_state(self._data)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from `state`, under this sampler's own budget and world size."""
        position = Position.from_state(state, self._data)
        spent = bool(position.legs) and not len(self._resume(position)[0])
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

    def _over(self, checksum: Callable[[], str]) -> Sampler:
        """Make states depend on the data's content too, and not on its sizes alone."""
        self._checksum = checksum
        return self

    def _read_buckets(self, buckets: Mapping[float, Sequence[int] | Array], sizes: Any) -> None:
        filled = {mean: np.asarray(members, np.int64) for mean, members in buckets.items() if len(members)}
        self._means = [float(mean) for mean in filled]
        self._bounds = offsets_of(list(map(len, filled.values()))).tolist()
        self._indices = narrow(np.concatenate([np.zeros(0, np.int64), *filled.values()]))
        end = int(self._indices.max()) + 1 if filled else 0
        if sizes is None:
            sizes = np.zeros(end, np.int64)
            sizes[self._indices] = np.repeat(np.ceil(self._means), np.diff(self._bounds))
        sizes = np.asarray(sizes)
        if len(sizes) < end or self._indices.min(initial=0) < 0:
            raise ValueError(f'The buckets hold indices outside the {len(sizes)} sizes. Give a size for each sentence.')
        if len(sizes) and (sizes.min() < 0 or (sizes.dtype.kind == 'f' and (sizes % 1).any())):
            raise ValueError('sizes must be whole numbers of at least 0.')
        self._sizes = narrow(sizes if sizes.dtype.kind in 'iu' else sizes.astype(np.int64))

    def _warn_of_oversize(self) -> None:
        settings = self._settings
        costs = settings.row_cost(settings.padded(np.arange(int(self._sizes.max(initial=0)) + 1)))
        if settings.strict and costs[-1] > settings.batch_size:
            over = (costs > settings.batch_size)[self._sizes[self._indices]]
            if over.any():
                logger.warning(
                    '%d sentence(s) exceed batch_size=%d (the longest costs %g) and get a batch each. '
                    'Raise batch_size, or leave them out with max_len.',
                    over.sum(),
                    settings.batch_size,
                    costs[self._sizes[self._indices].max()],
                )

    @cached_property
    def _data(self) -> dict[str, Any]:
        return self._describe_data()

    def _describe_data(self) -> dict[str, Any]:
        """What a state must match."""
        digest = hashlib.sha256()
        for array in (self._bounds, self._indices, self._sizes[self._indices]):
            digest.update(np.asarray(array, '<i8').data)
        return {
            'sentences': len(self._indices),
            'tokens': int(self._sizes[self._indices].sum()),
            'buckets': len(self._means),
            'sizes': digest.hexdigest()[:16],
            'content': self._checksum() if self._checksum else None,
        }

    @cached_property
    def _labels(self) -> Array:
        labels = np.zeros(len(self._sizes), np.int32)
        labels[self._indices] = np.repeat(np.arange(len(self._means)), np.diff(self._bounds))
        return narrow(labels)

    @cached_property
    def _layout(self) -> Layout:
        layout = Layout(self._indices, self._sizes[self._indices], self._bounds, self._means, self._settings)
        _warn_of_repeats(layout)
        return layout

    def _lay_out(self, indices: Array, settings: PlanSettings, min_steps: int = 0) -> Layout:
        """A layout for any of the sentences, each any number of times."""
        indices = indices[np.argsort(self._labels[indices], kind='stable')]
        counts = np.bincount(self._labels[indices], minlength=len(self._means))
        means = np.array(self._means)[counts > 0].tolist()
        bounds = offsets_of(counts[counts > 0]).tolist()
        layout = Layout(indices, self._sizes[indices], bounds, means, settings, min_steps)
        _warn_of_repeats(layout)
        return layout

    def _lap(self, settings: PlanSettings, epoch: int, lap: int) -> Plan:
        """One trip through the data. An epoch is one trip, unless `settings.steps` asks for more."""
        own = replace(settings, steps=None) == replace(self._settings, steps=None)
        return (self._layout if own else self._lay_out(self._indices, settings)).draw(epoch, 0, lap)

    def _replan(self, indices: Array, settings: PlanSettings, epoch: int, leg: int) -> Plan:
        return self._lay_out(indices, settings).draw(epoch, leg, 0)

    def _plan(self, settings: PlanSettings, epoch: int) -> Plan:
        laps = [self._lap(settings, epoch, 0)]
        if settings.steps is None or not len(laps[0]):
            return laps[0]
        while sum(map(len, laps)) < settings.steps:
            laps.append(self._lap(settings, epoch, len(laps)))
        return Plan.join(laps).select(slice(settings.steps))

    def _resume(self, position: Position) -> tuple[Plan, Position]:
        """The steps that remain after `position`, and a copy of it whose last leg has this sampler's settings."""
        legs = [replace(leg) for leg in position.legs]
        if not legs or legs[-1].settings != self._settings:
            legs.append(Leg(self._settings))
        plan = self._plan(legs[0].settings, position.epoch)
        for number, leg in enumerate(legs):
            if number:
                plan = self._replan(plan.members(), leg.settings, position.epoch, number)
            if not 0 <= leg.steps <= len(plan):
                raise StateError(f'The loader state counts {leg.steps} steps in a plan of {len(plan)}: it is damaged.')
            plan = plan.select(slice(leg.steps, None))
        return plan, Position(position.epoch, legs)

    def _count(self, plan: Plan | Layout) -> int:
        return int(np.count_nonzero((plan.stops > plan.starts)[:, self._ranks]))

    def _next_position(self) -> Position:
        # A state saved after an epoch's last batch leads into the next epoch, unless the caller asks for the same.
        move_on = self._upcoming_is_spent and not self._epoch_was_chosen
        return Position(self._upcoming.epoch + 1) if move_on else self._upcoming

    def _peek(self) -> Pass:
        """The next pass, without counting it as begun."""
        return Pass(*self._resume(self._next_position()), self._ranks, self._lens)

    def _begin(self) -> Pass:
        run = self._current = self._peek()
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
        plan = self._plan(self._settings, self.epoch)
        if not len(plan):
            raise StateError('There is no costliest batch, since there are no sentences.')
        starts, stops = plan.starts.ravel(), plan.stops.ravel()
        widths = self._settings.padded(plan.reduce(np.maximum, self._sizes).ravel())
        costs = (stops - starts) * (widths**2 if quadratic else self._settings.row_cost(widths))
        batch = np.lexsort((widths, costs))[-1]
        step = Step(plan.indices[starts[batch] : stops[batch]].tolist())
        step.key = (self._settings.seed, self.epoch, int(batch) // self.world_size, int(batch) % self.world_size)
        if self._lens is not None:
            step.tokens = int(plan.reduce(np.add, self._lens)[step.key[2]].sum())
        return step


def _warn_of_repeats(layout: Layout) -> None:
    if layout.repeats.any():
        logger.warning(
            'There are too few sentences to give each of %d ranks a batch at every step, so %d are repeated. '
            'Pass even=False to never repeat one.',
            layout.repeats.shape[1],
            layout.repeats.sum(),
        )
