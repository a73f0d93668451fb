"""`Mixture`: several datasets, sampled in given proportions."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.building.build import Build
from bucketdata.building.rows import Rows
from bucketdata.dataset import Dataset
from bucketdata.fields.keys import vocab_digest
from bucketdata.fields.kind import Counts, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.loading.buildable import Buildable
from bucketdata.loading.options import BuildOptions
from bucketdata.pipeline.unbound import with_further_labels, with_ignored_labels
from bucketdata.sampling.plan import Plan, PlanSettings, apportion, seeded
from bucketdata.sampling.planner import Planner
from bucketdata.support.checks import whole_number
from bucketdata.support.pickling import DillFallback
from bucketdata.transforms.transform import Transform, all_fields

_CYCLE = 0xC7C1E


class MixedPlanner(Planner):
    """Corpus `c` is `members[c]`, whose indices lie below those of the next. `pattern` lists corpus numbers."""

    def __init__(
        self,
        buckets: Mapping[float, Array],
        build: Build,
        members: Sequence[Array],
        quotas: Sequence[int],
        pattern: Sequence[int] | None,
    ) -> None:
        super().__init__(buckets, build.sizes, build)
        self._members = members
        self._quotas = list(quotas)
        self._pattern = pattern and list(pattern)
        self._latest: tuple[Any, Plan] | None = None
        self._laps: dict[PlanSettings, int] = {}

    def outline(self, settings: PlanSettings, epoch: int) -> Plan:
        return self.plan(settings, epoch)

    @cached_property
    def data(self) -> dict[str, Any]:
        return {**super().data, 'quotas': self._quotas, 'pattern': self._pattern}

    def lap(self, settings: PlanSettings, epoch: int, lap: int) -> Plan:
        if self._latest is None or self._latest[0] != (settings, epoch, lap):
            laps = self._laps_per_epoch(settings)
            drawn = [self._draw(number, settings, (epoch - 1) * laps + lap) for number in range(len(self._members))]
            self._latest = (settings, epoch, lap), self._arrange(drawn, settings, (epoch, 0, lap), fill=True)
        return self._latest[1]

    def _laps_per_epoch(self, settings: PlanSettings) -> int:
        """An extended epoch takes several stretches of the cycles, and the next goes on after them."""
        if settings.steps is None:
            return 1
        if settings not in self._laps:
            first_lap = self.lap(replace(settings, steps=None), 1, 0)
            self._laps[settings] = -(-settings.steps // max(len(first_lap), 1))
        return self._laps[settings]

    def replan(self, indices: Array, settings: PlanSettings, epoch: int, leg: int) -> Plan:
        places = np.concatenate(self._members).searchsorted(indices)
        corpora = offsets_of(list(map(len, self._members))).searchsorted(places, 'right') - 1
        drawn = [indices[where] for where in _places_of_each(corpora, len(self._members))]
        return self._arrange(drawn, settings, (epoch, leg, 0), fill=False)

    def _draw(self, number: int, settings: PlanSettings, stretch: int) -> Array:
        """The next stretch of one fixed cycle, so that nothing repeats before all has come, from any first epoch."""
        members = self._members[number]
        quota = self._quotas[number]
        cycle = seeded(settings.seed, _CYCLE, number).permutation(members) if settings.shuffle else members
        drawn: Array = cycle[(stretch * quota + np.arange(quota)) % max(len(cycle), 1)]
        return drawn

    def _arrange(self, drawn: list[Array], settings: PlanSettings, key: tuple[int, ...], fill: bool) -> Plan:
        if not self._pattern:
            return self.lay_out(np.concatenate(drawn), settings).draw(*key)
        # All the batches of one step of the optimizer come from one corpus.
        pattern = np.repeat(self._pattern, settings.accumulate).tolist()
        turns = Counter(pattern)
        layouts = [self.lay_out(indices, settings) for indices in drawn]
        rounds = max(-(-len(layouts[number].starts) // count) for number, count in turns.items())
        if fill:
            # To keep both the pattern and the proportions, a corpus that would run out gets smaller batches.
            layouts = [self.lay_out(indices, settings, rounds * turns[n]) for n, indices in enumerate(drawn)]
        plans = [layout.draw(*key, number) for number, layout in enumerate(layouts)]
        offered = _places_of_each(np.tile(pattern, rounds), len(plans))
        places = np.concatenate([own[: len(plan)] for own, plan in zip(offered, plans, strict=True)])
        plan = Plan.join(plans).select(np.argsort(places))
        return plan if settings.even else plan.compacted()


def _places_of_each(corpora: Array, n_corpora: int) -> list[Array]:
    """For each corpus, where its number is among these, in ascending order."""
    order = np.argsort(corpora, kind='stable')
    bounds = corpora[order].searchsorted(np.arange(n_corpora + 1))
    return [order[start:stop] for start, stop in pairwise(bounds.tolist())]


@dataclass(frozen=True)
class _Proportions:
    """A mixture's arguments, with corpora by number."""

    names: list[str]
    weights: Sequence[float] | None
    temperature: float | None
    epoch_size: int | None
    pattern: list[int] | None

    def quotas(self, members: list[Array], sizes: Array) -> list[int]:
        """How many sentences an epoch draws from each corpus's `members`."""
        counts = np.array([len(each) for each in members], np.float64)
        if self.weights is not None:
            shares = np.array(self.weights, np.float64)
        elif self.pattern and self.temperature is None:
            shares = np.bincount(self.pattern) / [max(sizes[each].mean(), 1) if len(each) else 1 for each in members]
        else:
            shares = (counts / max(counts.max(), 1)) ** (1 / (self.temperature or 1)) * (counts > 0)
        total = self.epoch_size or int(counts.sum())
        quotas = apportion(shares, total)
        for name, count, share, quota in zip(self.names, counts, shares, quotas, strict=True):
            if (quota or self.pattern) and not count:
                raise ValueError(f'Corpus {name!r} has a share but no sentences. Leave it out of the Mixture.')
            if share and count and not quota:
                raise ValueError(f"The share of {name!r} is less than one of an epoch's {total} sentences. Raise it.")
        return quotas


class _MixedBuild(Build):
    """The builds of several datasets, end to end. `transform` says which fields a batch has."""

    def __init__(self, transform: Transform, builds: list[Build], proportions: _Proportions) -> None:
        is_kept = np.concatenate([build.is_kept for build in builds])
        counts = Counts(*map(np.concatenate, zip(*((b.lens, b.sizes, b.tokens) for b in builds), strict=True)))
        all_rows = Rows.concat([build.all_rows for build in builds])
        first = builds[0]
        super().__init__(all_rows, is_kept, counts, first.shaping, first.chunk_size)
        self.transform = transform
        self._builds = builds
        self._proportions = proportions
        self._bounds = offsets_of(list(map(len, builds)))
        self._compared: set[str] = set()

    def prepare(self, fields: Sequence[RawField]) -> None:
        for field in (each for each in fields if each.name not in self._compared):
            if sum(self._binds(number, field) for number in range(len(self._builds))) < len(self._builds):
                members = with_ignored_labels(self.rows, self.lens, field, self.chunk_size).members
                self.all_rows = Rows(members, self.all_rows.index)
                self.rows = Rows(members, self.rows.index)
            super().prepare([field])
            self._compared.add(field.name)

    def _binds(self, number: int, field: RawField) -> bool:
        """Whether a corpus has that field. Only labels may be missing."""
        own = next((each for each in all_fields(self._builds[number].transform) if each.name == field.name), None)
        if own is field or (kind_of(field).is_label if own is None else _identity(own) == _identity(field)):
            return own is not None
        raise ValueError(
            f'Corpus {self._proportions.names[number]!r} lacks the field {field.name!r}, or gives it other ids. '
            'Bind the same field objects in every transform of a Mixture. Only a LabelField may be left out of some, '
            'and none with multiple=True.'
        )

    def planner(self, n_buckets: int, chosen: Array | None) -> MixedPlanner:
        chosen = np.arange(len(self)) if chosen is None else chosen
        members = [chosen[start:stop] for start, stop in pairwise(chosen.searchsorted(self._bounds))]
        quotas = self._proportions.quotas(members, self.sizes)
        pattern = self._proportions.pattern
        return MixedPlanner(self.buckets(n_buckets, chosen), self, members, quotas, pattern)

    def checksum(self) -> str:
        return ' '.join(build.checksum() for build in self._builds)

    def corpora(self, positions: Array) -> list[str]:
        return [self._proportions.names[n] for n in (self._bounds.searchsorted(positions, 'right') - 1).tolist()]


class Mixture(Buildable, DillFallback):
    """Serves several named datasets in proportion. Their transforms must share their fields.

    Only a `LabelField` may be missing from some. It is -100 there.

    Args:
        weights: Each corpus's share of an epoch's sentences, by name or in order.
        temperature: Makes shares proportional to size ** (1 / temperature). With neither, they follow the sizes.
        epoch_size: The sentences in an epoch. The default is those of all corpora together.
        pattern: Names. Each step then comes from one corpus, in this order, over and over. With neither weights nor
            temperature, shares are chosen so that all batches are about full.

    Each corpus cycles through all its sentences before any repeats, so `len(loader)` may differ between epochs.
    """

    def __init__(
        self,
        datasets: Mapping[str, Dataset],
        weights: Mapping[str, float] | Sequence[float] | None = None,
        temperature: float | None = None,
        *,
        epoch_size: int | None = None,
        pattern: Sequence[str] | None = None,
    ) -> None:
        given = list(datasets.values()) if isinstance(datasets, Mapping) else []
        if not given or not all(isinstance(dataset, Dataset) for dataset in given):
            raise TypeError("A Mixture takes datasets by name, as in Mixture({'ewt': a, 'gum': b}).")
        self.datasets = dict(datasets)
        names = list(datasets)
        if weights is not None and temperature is not None:
            raise ValueError('Give weights or temperature, not both.')
        if temperature is not None and not temperature > 0:
            raise ValueError(f'temperature must be above 0, got {temperature!r}.')
        if weights is not None:
            if len(weights) != len(names) or (isinstance(weights, Mapping) and set(weights) != set(names)):
                raise ValueError(f'weights must have one entry for each of {names}, got {weights!r}.')
            weights = [float(weights[name]) for name in names] if isinstance(weights, Mapping) else list(weights)
            if not all(0 <= weight < math.inf for weight in weights) or not sum(weights):
                raise ValueError(f'weights must be finite, at least 0 and not all 0, got {weights!r}.')
        if pattern is not None and (set(pattern) != set(names) or (weights and not all(weights))):
            raise ValueError(
                f'pattern must name each of {names}, with a weight above 0, and no other; got {pattern!r}.'
            )
        epoch_size = None if epoch_size is None else whole_number('epoch_size', epoch_size)
        numbers = None if pattern is None else [names.index(name) for name in pattern]
        self._proportions = _Proportions(names, weights, temperature, epoch_size, numbers)
        self.transform = self.datasets[names[0]].transform
        self._with_labels = with_further_labels({name: dataset.transform for name, dataset in self.datasets.items()})

    def __repr__(self) -> str:
        return f'Mixture({", ".join(f"{name}={len(dataset)}" for name, dataset in self.datasets.items())})'

    def __len__(self) -> int:
        """The sentences in an epoch."""
        total = len(self._built[0]) if self._built else sum(map(len, self.datasets.values()))
        return self._proportions.epoch_size or total

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != 'loader'}

    def build(
        self,
        batch_size: int,
        n_buckets: int = 1,
        shuffle: bool = False,
        distributed: bool = False,
        n_workers: int = 0,
        pin_memory: bool = True,
        chunk_size: int = 1000,
        **options: Any,
    ) -> Mixture:
        """Make a fresh `loader`, with the arguments of `Dataset.build`. The datasets' own loaders are left alone."""
        chosen = BuildOptions(batch_size, n_buckets, shuffle, distributed, n_workers, pin_memory, chunk_size, **options)
        self._rebuild(chosen.resolved())
        return self

    @property
    def _batch_transform(self) -> Transform:
        return self._with_labels or self.transform

    def _datasets(self) -> Iterable[Dataset]:
        return self.datasets.values()

    def _make_build(self, options: BuildOptions) -> Build:
        for dataset in self._datasets():
            dataset._warn_if_bypassed()
        builds = [dataset._make_build(options) for dataset in self._datasets()]
        build = _MixedBuild(self._batch_transform, builds, self._proportions)
        build.prepare(self._batch_transform.flattened_fields)
        return build


def _identity(field: RawField) -> list[Any]:
    settings = [getattr(field, name, None) for name in ('pad_index', 'bos', 'eos', 'mask_rate')]
    return [type(field), vocab_digest(field), *settings]
