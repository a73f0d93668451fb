"""The arguments of `build()`, checked once, and the loader that they describe."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from bucketdata.checks import whole_number
from bucketdata.columns.arrays import Array
from bucketdata.corpora.field_keys import vocab_digest
from bucketdata.loading.loader import DataLoader, active_fields
from bucketdata.loading.table import Table
from bucketdata.loading.tensors import default_device
from bucketdata.ranks import group_size, require_agreement, resolve_rank
from bucketdata.sampling.kmeans import bucket_by_size
from bucketdata.sampling.planner import Planner
from bucketdata.sampling.sampler import Sampler
from bucketdata.sampling.settings import PlanSettings

_PLANNING = ('shuffle', 'even', 'seed', 'strict', 'max_sentences', 'quadratic_length', 'pad_to_multiple_of')


@dataclass(frozen=True)
class BuildOptions:
    """`Dataset.build` documents these."""

    batch_size: int
    n_buckets: int = 1
    shuffle: bool = False
    distributed: bool = False
    n_workers: int = 0
    pin_memory: bool = True
    chunk_size: int = 1000
    even: bool = True
    seed: int = 1
    strict: bool = True
    max_sentences: int | None = None
    quadratic_length: float | None = None
    size_by: Any = None
    pad_to_multiple_of: int | None = None
    rank: int | None = None
    world_size: int | None = None
    device: torch.device | str | int | None = None
    prefetch: int = 2
    prefetch_factor: int | None = None
    persistent_workers: bool = False

    def __post_init__(self) -> None:
        PlanSettings(self.batch_size, **{name: getattr(self, name) for name in _PLANNING})
        for name, minimum in (('n_buckets', 1), ('n_workers', 0), ('chunk_size', 1), ('prefetch', 0)):
            vars(self)[name] = whole_number(name, getattr(self, name), minimum)
        if self.prefetch_factor is not None:
            whole_number('prefetch_factor', self.prefetch_factor)
        if not self.n_workers and (self.prefetch_factor is not None or self.persistent_workers):
            raise ValueError(
                'prefetch_factor and persistent_workers are for worker processes, and n_workers is 0. '
                "Set n_workers, or use prefetch= for the depth of the thread's queue."
            )
        if self.device is not None:
            default_device(self.device)
        resolve_rank(self.distributed, self.rank, self.world_size)
        vars(self)['size_by'] = getattr(self.size_by, 'name', self.size_by)

    def resolved(self) -> BuildOptions:
        """With the rank and the world size of this moment."""
        rank, world_size = resolve_rank(self.distributed, self.rank, self.world_size)
        return replace(self, rank=rank, world_size=world_size)

    def buckets(self, table: Table, kept: Array | None = None) -> dict[float, Array]:
        """The buckets of a table's sentences, or of the `kept` ones."""
        if kept is None:
            return bucket_by_size(table.sizes, self.n_buckets)
        return {mean: kept[members] for mean, members in bucket_by_size(table.sizes[kept], self.n_buckets).items()}

    def make_sampler(self, planner: Planner) -> Sampler:
        names = ('batch_size', 'distributed', 'rank', 'world_size', *_PLANNING)
        return Sampler(planner, **{name: getattr(self, name) for name in names})

    def make_loader(
        self, table: Table, sampler: Sampler, only: Collection[str] | None = None, **kwargs: Any
    ) -> DataLoader:
        sampler._active_fields = partial(active_fields, table.transform, table, only)
        loader = DataLoader(
            table.transform,
            batch_sampler=sampler,
            num_workers=self.n_workers,
            pin_memory=self.pin_memory,
            generator=torch.Generator().manual_seed(sampler._settings.seed),
            prefetch_factor=self.prefetch_factor,
            persistent_workers=self.persistent_workers,
            device=self.device,
            prefetch=self.prefetch,
            **{'dataset': table, **kwargs},
        )
        loader._only = only
        return loader

    def compare_ranks(self, table: Table, sampler: Sampler) -> None:
        """Ranks whose plans differ would hang in some later collective, and ones whose ids differ would learn noise."""
        if self.distributed and group_size() > 1:
            vocabs = {f'vocabulary of {f.name}': vocab_digest(f) for f in table.transform.flattened_fields}
            require_agreement({**sampler._planner.data, **asdict(sampler._settings), **vocabs})
