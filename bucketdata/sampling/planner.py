"""From buckets to the plan of any epoch, under any settings. Nothing here remembers where a run is."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np

from bucketdata.arrays.ragged import BLOCK, Array, looked_up, narrow, narrowest, offsets_of, ranked
from bucketdata.errors import StateError
from bucketdata.sampling.budget import Budget
from bucketdata.sampling.cursor import Cursor, Leg
from bucketdata.sampling.layout import Layout
from bucketdata.sampling.packed import PackedLayout
from bucketdata.sampling.padded import PaddedLayout
from bucketdata.sampling.plan import Plan, PlanSettings

logger = logging.getLogger(__name__)

_LAYOUTS_KEPT = 2
_SORTED_AT_ONCE = 1 << 20


class Totals(NamedTuple):
    """What all ranks have in a batch's step of the optimizer, and whether that batch is its rank's last of it."""

    tokens: int | None = None
    sentences: int | None = None
    ends: bool = True


class PlannedBatch(list[int]):
    """The indices of one batch, with what else the plan knows of it. This travels to loader workers."""

    totals = Totals()
    # Seed, epoch, step and rank.
    key: tuple[int, ...] = ()
    world_size: int | None = None
    # The fields to compose, where the loader has settled them.
    names: tuple[str, ...] | None = None


class Sentences(Protocol):
    """`tokens` is what a step's tokens sum, and `checksum` tells these sentences from others of the same sizes."""

    @property
    def tokens(self) -> Array: ...

    def checksum(self) -> str: ...


class Buckets(NamedTuple):
    """Bucket `b` has the mean size `means[b]`, and the sentences `indices[bounds[b]:bounds[b + 1]]`. None is empty."""

    means: Array
    bounds: Array
    indices: Array

    @staticmethod
    def of(buckets: Mapping[float, Sequence[int] | Array]) -> 'Buckets':
        filled = {mean: narrow(np.asarray(members, np.int64)) for mean, members in buckets.items() if len(members)}
        indices = narrow(np.concatenate([np.zeros(0, np.uint8), *filled.values()]))
        return Buckets(np.array(list(filled), np.float64), offsets_of(list(map(len, filled.values()))), indices)


class Keeper:
    """Gives arrays that all ranks, and all runs, make alike of some buckets. This one makes them every time."""

    def get(self, name: str, settings: dict[str, Any], make: Callable[[], dict[str, Array]]) -> Mapping[str, Array]:
        return make()


class Planner:
    """Plans epochs of the sentences in `buckets`, and keeps the layouts that those share."""

    def __init__(
        self,
        buckets: Mapping[float, Sequence[int] | Array] | Buckets,
        sizes: Sequence[int] | Array | None,
        sentences: Sentences | None = None,
        keeper: Keeper | None = None,
    ) -> None:
        buckets = buckets if isinstance(buckets, Buckets) else Buckets.of(buckets)
        self.means: list[float] = buckets.means.tolist()
        self._bounds: list[int] = buckets.bounds.tolist()
        self._indices = buckets.indices
        self._keeper = keeper or Keeper()
        self._sizes = self._checked_sizes(sizes)
        self.knows_sizes = sizes is not None
        self._tokens = self._sizes if self.knows_sizes else None
        if sentences is not None:
            self._tokens = sentences.tokens
        self._sentences = sentences
        self._layouts: dict[PlanSettings, Layout] = {}
        # Loading a state needs the plan of its last leg, and so does the pass that follows.
        self._resumed: tuple[Cursor, Plan] | None = None

    @cached_property
    def data(self) -> dict[str, Any]:
        """What a state must match."""
        summary = self._keeper.get('summary', {}, self._summary)
        return {
            'sentences': len(self._indices),
            'tokens': summary['tokens'].item(),
            'buckets': len(self.means),
            'sizes': summary['digest'].tobytes().hex(),
            'content': None if self._sentences is None else self._sentences.checksum(),
        }

    def plan(self, settings: PlanSettings, epoch: int) -> Plan:
        laps = [self.lap(settings, epoch, 0)]
        if settings.steps is None or not len(laps[0]):
            return laps[0]
        while sum(map(len, laps)) < settings.steps:
            laps.append(self.lap(settings, epoch, len(laps)))
        return Plan.join(laps).select(slice(settings.steps)).without_gaps()

    def outline(self, settings: PlanSettings, epoch: int) -> Plan | Layout:
        """Enough of a plan to count its batches."""
        return self._layout(settings) if settings.steps is None else self.plan(settings, epoch)

    def resume(self, cursor: Cursor, settings: PlanSettings) -> tuple[Plan, Cursor]:
        """The same position with a last leg that has these settings, and that leg's plan from its start."""
        legs = list(cursor.legs)
        if not legs or legs[-1].settings != settings:
            legs.append(Leg(settings))
        cursor = Cursor(cursor.epoch, tuple(legs))
        if self._resumed is None or self._resumed[0] != cursor:
            self._resumed = None
            plan = self._last_plan(cursor)
            if len(legs) == 1 and not legs[0].steps:
                return plan, cursor
            self._resumed = cursor, plan
        return self._resumed[1], cursor

    def totals(self, plan: Plan, accumulate: int) -> tuple[list[int | None], list[int]]:
        """The tokens and the sentences of each step of the optimizer."""
        firsts = np.arange(0, len(plan), accumulate)
        sentences = np.add.reduceat((plan.stops - plan.starts).sum(axis=1), firsts).tolist()
        if self._tokens is None:
            return [None] * len(sentences), sentences
        return np.add.reduceat(plan.reduce(np.add, self._tokens).sum(axis=1), firsts).tolist(), sentences

    def costliest(self, settings: PlanSettings, epoch: int, quadratic: bool) -> PlannedBatch:
        plan = self.plan(settings, epoch)
        if not len(plan):
            raise StateError('There is no costliest batch, since there are no sentences.')
        budget = settings.budget
        widths = budget.padded(plan.reduce(np.maximum, self._sizes))
        if budget.packed:
            linear, squares = (plan.reduce(np.add, self._sizes.astype(np.int64) ** power) for power in (1, 2))
            costs = squares if quadratic else linear + squares / (budget.quadratic_length or np.inf)
        else:
            costs = (plan.stops - plan.starts) * (widths**2 if quadratic else budget.row_cost(widths))
        number, rank = divmod(int(np.lexsort((widths.ravel(), costs.ravel()))[-1]), settings.world_size)
        planned = PlannedBatch(plan.indices[plan.starts[number, rank] : plan.stops[number, rank]].tolist())
        planned.key = settings.seed, epoch, number, rank
        tokens, sentences = self.totals(plan, settings.accumulate)
        planned.totals = Totals(tokens[number // settings.accumulate], sentences[number // settings.accumulate])
        return planned

    def warn_of_oversize(self, budget: Budget) -> None:
        longest = self._sizes.max(initial=0, keepdims=True)
        if not budget.strict or budget.cost_alone(longest) <= budget.capacity:
            return
        values, sizes = ranked(looked_up(self._sizes, self._indices))
        costs = budget.cost_alone(values)
        if count := np.count_nonzero((costs > budget.capacity)[sizes]):
            logger.warning(
                '%d sentence(s) exceed batch_size=%d (the longest costs %g) and get a batch each. '
                'Raise batch_size, or leave them out with max_len.',
                count,
                budget.batch_size,
                costs[-1],
            )

    def lay_out(self, indices: Array, settings: PlanSettings, min_steps: int = 0) -> Layout:
        """A layout for any of the sentences, each any number of times."""
        indices, counts = self._by_bucket(indices)
        means = np.array(self.means)[counts > 0].tolist()
        layout = self._new_layout(indices, offsets_of(counts[counts > 0]).tolist(), means, settings, min_steps)
        _warn_of_repeats(layout, settings)
        return layout

    def lap(self, settings: PlanSettings, epoch: int, lap: int) -> Plan:
        """One trip through the data. An epoch is one trip, unless `settings.steps` asks for more."""
        return self._layout(settings).draw(epoch, 0, lap)

    def replan(self, indices: Array, settings: PlanSettings, epoch: int, leg: int) -> Plan:
        """The plan of the sentences that earlier legs left."""
        return self.lay_out(indices, settings).draw(epoch, leg, 0)

    def _last_plan(self, cursor: Cursor) -> Plan:
        plan = _reaching(self.plan(cursor.legs[0].settings, cursor.epoch), cursor.legs[0])
        for number, (before, leg) in enumerate(pairwise(cursor.legs), 1):
            left = plan.select(slice(before.steps, None)).members()
            # What only the earlier leg needed is freed first, since it is as large as what comes next.
            del plan
            self._layouts.pop(replace(before.settings, steps=None), None)
            plan = _reaching(self.replan(left, leg.settings, cursor.epoch, number), leg)
        return plan

    def _checked_sizes(self, given: Sequence[int] | Array | None) -> Array:
        end = int(self._indices.max()) + 1 if len(self._indices) else 0
        sizes = np.zeros(end, np.int64) if given is None else np.asarray(given)
        if len(sizes) < end or self._indices.min(initial=0) < 0:
            raise ValueError(f'The buckets hold indices outside the {len(sizes)} sizes. Give a size for each sentence.')
        if given is None:
            sizes[self._indices] = np.repeat(np.ceil(self.means), np.diff(self._bounds))
        if len(sizes) and (sizes.min() < 0 or (sizes.dtype.kind == 'f' and (sizes % 1).any())):
            raise ValueError('sizes must be whole numbers of at least 0.')
        return narrow(sizes if sizes.dtype.kind in 'iu' else sizes.astype(np.int64))

    @cached_property
    def _labels(self) -> Array:
        labels = np.zeros(len(self._sizes), narrowest(0, len(self.means)))
        for label, (start, stop) in enumerate(pairwise(self._bounds)):
            labels[self._indices[start:stop]] = label
        return labels

    def _by_bucket(self, indices: Array) -> tuple[Array, Array]:
        """The sentences sorted stably by bucket, and how many each bucket has."""
        runs: list[list[Array]] = [[indices[:0]] for _ in self.means]
        for start in range(0, len(indices), _SORTED_AT_ONCE):
            block = indices[start : start + _SORTED_AT_ONCE]
            labels = self._labels.take(block)
            stops = np.cumsum(np.bincount(labels))
            for bucket, run in zip(runs, np.split(block[labels.argsort(kind='stable')], stops[:-1]), strict=False):
                bucket.append(run)
        counts = np.array([sum(map(len, bucket)) for bucket in runs], np.int64)
        return np.concatenate([indices[:0], *chain.from_iterable(runs)]), counts

    def _summary(self) -> dict[str, Array]:
        digest = hashlib.sha256()
        sizes = looked_up(self._sizes, self._indices)
        for array in (np.array(self._bounds), self._indices, sizes):
            for start in range(0, len(array), BLOCK):
                digest.update(array[start : start + BLOCK].astype('<i8').data)
        return {'tokens': np.array([int(sizes.sum())]), 'digest': np.frombuffer(digest.digest()[:8], np.uint8)}

    def _layout(self, settings: PlanSettings) -> Layout:
        settings = replace(settings, steps=None)

        def make() -> dict[str, Array]:
            return self._new_layout(self._indices, self._bounds, self.means, settings, 0).to_arrays()

        if settings not in self._layouts:
            if len(self._layouts) >= _LAYOUTS_KEPT:
                self._layouts.popitem()
            kind = PackedLayout if settings.budget.packed else PaddedLayout
            self._layouts[settings] = kind.of_arrays(self._keeper.get('layout', settings.to_state(), make), settings)
            _warn_of_repeats(self._layouts[settings], settings)
        return self._layouts[settings]

    def _new_layout(
        self, indices: Array, bounds: list[int], means: list[float], settings: PlanSettings, min_steps: int
    ) -> Layout:
        sizes = looked_up(self._sizes, indices)
        if settings.budget.packed:
            return PackedLayout(indices, sizes, settings, min_steps)
        return PaddedLayout(indices, sizes, bounds, means, settings, min_steps)


def _warn_of_repeats(layout: Layout, settings: PlanSettings) -> None:
    if layout.repeats.any():
        logger.warning(
            'There are too few sentences to give each of %d ranks %s at every step, so %d are repeated. '
            'Pass even=False to never repeat one.',
            settings.world_size,
            'a batch' if settings.accumulate == 1 else f'accumulate={settings.accumulate} batches',
            layout.repeats.sum(),
        )


def _reaching(plan: Plan, leg: Leg) -> Plan:
    if not 0 <= leg.steps <= len(plan):
        raise StateError(f'The loader state counts {leg.steps} steps in a plan of {len(plan)}: it is damaged.')
    return plan
