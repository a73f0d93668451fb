"""`Mixture`: several datasets, sampled in given proportions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from bucketdata.checks import whole_number
from bucketdata.columns.arrays import Array
from bucketdata.dataset import Dataset
from bucketdata.loading.loader import DataLoader
from bucketdata.loading.options import BuildOptions
from bucketdata.pipeline.mixed_planner import MixedPlanner
from bucketdata.pipeline.mixed_table import MixedTable
from bucketdata.sampling.sampler import Sampler


class Mixture:
    """Datasets by name, whose transforms share their fields. `batch.corpora` tells each row's.

    Args:
        weights: Each corpus's share of an epoch's sentences, by name or in order.
        temperature: Makes shares proportional to size ** (1 / temperature). With neither, they follow the sizes.
        epoch_size: The sentences in an epoch. The default is those of all corpora together.
        pattern: Names. Each step then comes from one corpus, in this order, over and over. With neither weights nor
            temperature, shares are chosen so that all batches are about full.

    Each corpus cycles through all its sentences before any repeats.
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
        if (
            not isinstance(datasets, Mapping)
            or not datasets
            or not all(isinstance(d, Dataset) for d in datasets.values())
        ):
            raise TypeError("A Mixture takes datasets by name, as in Mixture({'ewt': a, 'gum': b}).")
        self.datasets, names = dict(datasets), list(datasets)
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
        self._weights, self._temperature = weights, temperature
        self._epoch_size = None if epoch_size is None else whole_number('epoch_size', epoch_size)
        self._pattern = None if pattern is None else [names.index(name) for name in pattern]
        self.transform = self.datasets[names[0]].transform
        self._built: tuple[MixedTable, BuildOptions] | None = None

    def __repr__(self) -> str:
        return f'Mixture({", ".join(f"{name}={len(dataset)}" for name, dataset in self.datasets.items())})'

    def __len__(self) -> int:
        """The sentences in an epoch."""
        return self._epoch_size or (len(self._built[0]) if self._built else sum(map(len, self.datasets.values())))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != 'loader'}

    @cached_property
    def loader(self) -> DataLoader:
        """The loader of the latest `build`. Its `len` is exact for the coming pass, and may differ between epochs."""
        if self._built is None:
            raise AttributeError('A mixture has no loader before build() is called.')
        table, options = self._built
        return options.make_loader(table, self._make_sampler(table, options))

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
        """Takes the arguments of `Dataset.build`. The datasets need not be built, and their loaders are left alone."""
        chosen = BuildOptions(batch_size, n_buckets, shuffle, distributed, n_workers, pin_memory, chunk_size, **options)
        self._built = table, chosen = self._make_table(chosen), chosen.resolved()
        vars(self).pop('loader', None)
        chosen.compare_ranks(table, self.loader._own_sampler('build'))
        return self

    def _make_table(self, options: BuildOptions) -> MixedTable:
        return MixedTable({name: dataset._make_table(options) for name, dataset in self.datasets.items()})

    def _make_sampler(self, table: MixedTable, options: BuildOptions, kept: Array | None = None) -> Sampler:
        kept = np.arange(len(table)) if kept is None else kept
        members = [kept[start:stop] for start, stop in pairwise(kept.searchsorted(table.bounds))]
        quotas = self._quotas(members, table.sizes)
        return options.make_sampler(MixedPlanner(options.buckets(table, kept), table, members, quotas, self._pattern))

    def _quotas(self, members: list[Array], sizes: Array) -> list[int]:
        counts = np.array([len(each) for each in members], np.float64)
        if self._weights is not None:
            shares = np.array(self._weights, np.float64)
        elif self._pattern and self._temperature is None:
            shares = np.bincount(self._pattern) / [max(sizes[each].mean(), 1) if len(each) else 1 for each in members]
        else:
            shares = (counts / max(counts.max(), 1)) ** (1 / (self._temperature or 1)) * (counts > 0)
        total = self._epoch_size or int(counts.sum())
        exact = shares / (shares.sum() or 1) * total
        quotas = np.floor(exact + 1e-9).astype(np.int64)
        quotas[np.argsort(quotas - exact, kind='stable')[: total - quotas.sum()]] += 1
        for name, count, share, quota in zip(self.datasets, counts, shares, quotas, strict=True):
            if (quota or self._pattern) and not count:
                raise ValueError(f'Corpus {name!r} has a share but no sentences. Leave it out of the Mixture.')
            if share and count and not quota:
                raise ValueError(f"The share of {name!r} is less than one of an epoch's {total} sentences. Raise it.")
        result: list[int] = quotas.tolist()
        return result
