"""Measures where a loader's time goes, and chooses its worker settings by that."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from bucketdata.batches.batch import Batch
from bucketdata.batches.device import default_device, move
from bucketdata.loading.buildable import Buildable
from bucketdata.loading.prefetch import release
from bucketdata.loading.wrappers import PrefetchDataLoader
from bucketdata.sampling.sampler import Sampler
from bucketdata.support.checks import whole_number
from bucketdata.support.cpus import usable_cpus

# Data holds training back once it takes this share of a step.
_BOTTLENECK = 0.1
# More workers must be this much faster to be worth their memory.
_TIE = 1.1
_CARRIED_OVER = ('collate_fn', 'worker_init_fn', 'generator')


@dataclass(frozen=True)
class LoaderProfile:
    """What `profile_dataloader` measured, in seconds. The first batch counts only towards `startup_time`."""

    num_batches: int
    startup_time: float
    total_time: float
    avg_batch_time: float
    avg_data_time: float
    avg_transfer_time: float
    batches_per_sec: float
    data_loading_ratio: float
    transfer_ratio: float
    tokens_per_sec: float | None = None
    padding: float | None = None
    avg_step_time: float | None = None
    data_is_bottleneck: bool | None = None

    def __str__(self) -> str:
        rows = {
            'start-up': f'{1e3 * self.startup_time:.2f} ms',
            'batches': f'{self.num_batches} in {self.total_time:.3f} s, {self.batches_per_sec:,.1f} a second',
            'waiting for data': f'{1e3 * self.avg_data_time:.3f} ms a batch, {self.data_loading_ratio:.1%}',
            'transfer': f'{1e3 * self.avg_transfer_time:.3f} ms a batch, {self.transfer_ratio:.1%}',
        }
        if self.tokens_per_sec is not None:
            rows['tokens'] = f'{self.tokens_per_sec:,.0f} a second, {self.padding:.1%} padding'
        if self.avg_step_time is not None:
            verdict = 'data is the bottleneck' if self.data_is_bottleneck else 'data is not the bottleneck'
            rows['step'] = f'{1e3 * self.avg_step_time:.3f} ms a batch: {verdict}'
        return '\n'.join(f'{name:<18}{value}' for name, value in rows.items())


class _Sample(NamedTuple):
    """One batch's seconds, and its tokens without and with padding."""

    data: float
    transfer: float
    step: float
    tokens: int
    padded: int


def profile_dataloader(
    loader: Iterable[Any],
    num_batches: int = 10,
    device: torch.device | str | int | None = None,
    *,
    step: Callable[[Any], object] | None = None,
) -> LoaderProfile:
    """Time `num_batches` batches of any loader, and their transfer to `device`, leaving its position as it was.

    Given the training `step`, which is called with each batch, the result says whether data is the bottleneck.
    """
    num_batches = whole_number('num_batches', num_batches)
    target = default_device(device)
    samples: list[_Sample] = []
    with _keeping_next_pass(loader):
        asked = time.perf_counter()
        source = iter(loader)
        try:
            for batch in islice(source, num_batches + 1):
                received = time.perf_counter()
                batch = move(batch, target)
                moved = _synchronized(target)
                if step is not None:
                    step(batch)
                stepped = _synchronized(target)
                samples.append(_Sample(received - asked, moved - received, stepped - moved, *_size(batch)))
                asked = time.perf_counter()
        finally:
            if source is not loader:
                release(source)
    if not samples:
        raise ValueError('The loader gave no batches to profile.')
    steady = samples[1:] or samples
    data, transfer, stepping, tokens, padded = map(sum, zip(*steady, strict=True))
    total = data + transfer + stepping
    count = len(steady)
    return LoaderProfile(
        num_batches=count,
        startup_time=samples[0].data,
        total_time=total,
        avg_batch_time=total / count,
        avg_data_time=data / count,
        avg_transfer_time=transfer / count,
        batches_per_sec=count / total,
        data_loading_ratio=data / total,
        transfer_ratio=transfer / total,
        tokens_per_sec=tokens / total if padded else None,
        padding=1 - tokens / padded if padded else None,
        avg_step_time=None if step is None else stepping / count,
        data_is_bottleneck=None if step is None else (data + transfer) / total > _BOTTLENECK,
    )


@contextmanager
def _keeping_next_pass(loader: Any) -> Iterator[None]:
    """Put back whatever decides a loader's next pass."""
    while isinstance(loader, PrefetchDataLoader):
        loader = loader.loader
    sampler = loader if isinstance(loader, Sampler) else getattr(loader, 'batch_sampler', None)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        for owner in (loader, getattr(loader, 'sampler', None)):
            if isinstance(generator := getattr(owner, 'generator', None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
        if isinstance(sampler, Sampler):
            stack.callback(setattr, sampler, '_progress', sampler._progress)
        yield


def _size(batch: Any) -> tuple[int, int]:
    """The tokens, without and with padding, where they are known."""
    if not isinstance(batch, Batch):
        return 0, 0
    selection = batch._selection
    return int(selection.lens.sum()), selection.n_places() * (1 if selection.build.shaping.packed else len(batch))


def _synchronized(device: torch.device) -> float:
    """The time, once the device has done its work."""
    if device.type == 'cuda':
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def find_optimal_num_workers(
    dataset: Any, batch_size: int | None = None, *, max_workers: int | None = None, num_batches: int = 50, **kwargs: Any
) -> int:
    """Find the fewest workers whose steady throughput is within a tenth of the best that the usable CPUs allow.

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
    """Make a torch `DataLoader` whose settings are valid together. Those that cannot apply are left off.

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
