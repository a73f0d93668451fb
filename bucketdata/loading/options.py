"""The arguments of `build()`, checked once, and the sampler and the loader that they ask for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.shaping import Shaping
from bucketdata.batches.device import check_device
from bucketdata.building.build import Build
from bucketdata.building.build_checks import warn_of_huge_batches
from bucketdata.fields.keys import vocab_digest
from bucketdata.loading.loader import BuildSampler, DataLoader
from bucketdata.sampling.budget import Budget
from bucketdata.support.checks import whole_number
from bucketdata.support.ranks import group_size, require_agreement, resolve_rank
from bucketdata.transforms.transform import Transform

_BUDGET = ('batch_size', 'strict', 'max_sentences', 'quadratic_length', 'pad_to_multiple_of', 'packed')
_PLANNING = (*_BUDGET, 'shuffle', 'even', 'seed', 'accumulate', 'distributed', 'rank', 'world_size')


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
    tokens_by: Any = None
    pad_to_multiple_of: int | None = None
    packed: bool = False
    accumulate: int = 1
    rank: int | None = None
    world_size: int | None = None
    device: torch.device | str | int | None = None
    prefetch: int = 2
    prefetch_factor: int | None = None
    persistent_workers: bool = False

    def __post_init__(self) -> None:
        _ = self.budget
        for name, minimum in (('n_buckets', 1), ('n_workers', 0), ('chunk_size', 1), ('prefetch', 0), ('seed', 0)):
            vars(self)[name] = whole_number(name, getattr(self, name), minimum)
        vars(self)['accumulate'] = whole_number('accumulate', self.accumulate)
        if self.packed and self.n_buckets > 1:
            raise ValueError('A packed batch mixes all lengths, so packed=True has no buckets. Leave n_buckets out.')
        if self.prefetch_factor is not None:
            whole_number('prefetch_factor', self.prefetch_factor)
        if not self.n_workers and (self.prefetch_factor is not None or self.persistent_workers):
            raise ValueError(
                'prefetch_factor and persistent_workers are for worker processes, and n_workers is 0. '
                "Set n_workers, or use prefetch= for the depth of the thread's queue."
            )
        if self.device is not None:
            check_device(self.device)
        resolve_rank(self.distributed, self.rank, self.world_size)
        size_by = self.size_by if isinstance(self.size_by, list | tuple) else [self.size_by]
        vars(self)['size_by'] = tuple(getattr(field, 'name', field) for field in size_by if field is not None)
        vars(self)['tokens_by'] = getattr(self.tokens_by, 'name', self.tokens_by)

    @property
    def budget(self) -> Budget:
        return Budget(*(getattr(self, name) for name in _BUDGET))

    @property
    def shaping(self) -> Shaping:
        budget = self.budget
        multiple = budget.pad_to_multiple_of or 1
        is_fixed = budget.packed and budget.capacity == multiple > 1
        return Shaping(multiple, budget.packed, is_fixed, self.size_by)

    def resolved(self) -> BuildOptions:
        """With the rank and the world size of this moment."""
        rank, world_size = resolve_rank(self.distributed, self.rank, self.world_size)
        return replace(self, rank=rank, world_size=world_size)

    def make_sampler(self, build: Build, chosen: Array | None = None, n_steps: int | None = None) -> BuildSampler:
        warn_of_huge_batches(build.rows, build.lens, self.batch_size, self.packed)
        planner = build.planner(self.n_buckets, chosen)
        return BuildSampler(build, planner, n_steps, **{name: getattr(self, name) for name in _PLANNING})

    def make_loader(self, transform: Transform, dataset: Any, sampler: BuildSampler, collate: Any = None) -> DataLoader:
        return DataLoader(
            transform,
            dataset=dataset,
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=self.n_workers,
            pin_memory=self.pin_memory,
            generator=torch.Generator().manual_seed(self.seed),
            prefetch_factor=self.prefetch_factor,
            persistent_workers=self.persistent_workers,
            device=self.device,
            prefetch=self.prefetch,
        )

    def compare_ranks(self, transform: Transform, sampler: Any) -> None:
        """Raise unless all ranks agree.

        Different plans would hang a later collective, and different vocabularies would silently spoil the model.
        """
        if self.distributed and group_size() > 1:
            vocabs = {f'vocabulary of {field.name}': vocab_digest(field) for field in transform.flattened_fields}
            require_agreement({**sampler._planner.data, **sampler._settings.to_state(), **vocabs})
