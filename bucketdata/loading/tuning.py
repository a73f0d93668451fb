"""Chooses a torch loader's worker settings by measuring."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils.data import DataLoader

from bucketdata.checks import whole_number
from bucketdata.loading.options import Buildable
from bucketdata.loading.profiling import profile_dataloader
from bucketdata.parallel import usable_cpus
from bucketdata.sampling.sampler import Sampler

# More workers must be this much faster to be worth their memory.
_TIE = 1.1
_CARRIED_OVER = ('collate_fn', 'worker_init_fn', 'generator')


def find_optimal_num_workers(
    dataset: Any, batch_size: int | None = None, *, max_workers: int | None = None, num_batches: int = 50, **kwargs: Any
) -> int:
    """The fewest workers whose steady throughput is within a tenth of the best, among the CPUs that may be used.

    `dataset` is a built `Dataset` or `Mixture`, any torch dataset, or a torch `DataLoader`. `kwargs` go to torch's
    `DataLoader`.
    """
    limit = usable_cpus() if max_workers is None else min(whole_number('max_workers', max_workers, 0), usable_cpus())
    options = _batching(dataset, batch_size, kwargs)
    rates = {}
    for workers in sorted({0, limit, *(2**power for power in range(limit.bit_length()))}):
        # Workers fill their queues while they start, which a short measurement would take for speed.
        profile = profile_dataloader(DataLoader(num_workers=workers, **options), max(num_batches, 8 * workers), 'cpu')
        rates[workers] = profile.batches_per_sec
    return min(workers for workers, rate in rates.items() if rate * _TIE >= max(rates.values()))


def optimize_dataloader(
    dataset: Any,
    batch_size: int | None = None,
    *,
    num_workers: int | None = None,
    pin_memory: bool = True,
    persistent_workers: bool = True,
    prefetch_factor: int = 2,
    **kwargs: Any,
) -> DataLoader[Any]:
    """A torch `DataLoader` whose settings are valid together. Those that cannot apply are left off.

    Unless given, `num_workers` is found by `find_optimal_num_workers`, which takes the same kinds of `dataset`.
    """
    if num_workers is None:
        num_workers = find_optimal_num_workers(dataset, batch_size, **kwargs)
    options = _batching(dataset, batch_size, kwargs)
    if whole_number('num_workers', num_workers, 0):
        options |= {'persistent_workers': persistent_workers, 'prefetch_factor': prefetch_factor}
    return DataLoader(num_workers=num_workers, pin_memory=pin_memory and torch.cuda.is_available(), **options)


def _batching(dataset: Any, batch_size: int | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords that say what the batches are."""
    is_ours = isinstance(dataset, Buildable)
    if batch_size is not None and (is_ours or isinstance(dataset, DataLoader)):
        raise ValueError('This data has its batches already, from build() or its loader. Leave batch_size out here.')
    loader = dataset.loader if is_ours else dataset
    if not isinstance(loader, DataLoader):
        is_batched = 'batch_sampler' in kwargs or (batch_size is None and hasattr(dataset, 'batch_size'))
        sizing = {} if 'batch_sampler' in kwargs else {'batch_size': None if is_batched else batch_size or 1}
        return {'dataset': dataset, **sizing, **kwargs}
    options = {'dataset': loader.dataset, **{name: getattr(loader, name) for name in _CARRIED_OVER}}
    if isinstance(loader.dataset, torch.utils.data.IterableDataset):
        options |= {'batch_size': loader.batch_size, 'drop_last': loader.drop_last}
    elif loader.batch_sampler is None:
        options |= {'batch_size': None, 'sampler': loader.sampler}
    else:
        # A copy, so that the new loader's epochs are its own.
        sampler = loader.batch_sampler
        options['batch_sampler'] = copy.copy(sampler) if isinstance(sampler, Sampler) else sampler
    return options | kwargs
