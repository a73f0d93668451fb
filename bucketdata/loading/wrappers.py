"""The two public ways to put the prefetch thread in front of another loader."""

import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

import torch

from bucketdata.batches.batch import Batch
from bucketdata.batches.device import Transfer, default_device, transfer_to
from bucketdata.loading.loader import DataLoader, ensure_composed, forward_epoch
from bucketdata.loading.prefetch import prefetched, release
from bucketdata.support.checks import overrides, whole_number
from bucketdata.transforms.transform import Transform


class PrefetchGenerator(Iterator[Batch]):
    """One pass over a loader of `Batch` objects, composed on a thread and brought to `device`.

    The pass begins at the first `next()`. It stops at `close()`, or when this object is dropped.
    """

    def __init__(
        self,
        transform: Transform,
        loader: Iterable[Batch],
        prefetch: int = 1,
        *,
        device: torch.device | str | int | None = None,
    ) -> None:
        self.transform = transform
        self.loader = loader
        self._batches = self._run(transform, loader, whole_number('prefetch', prefetch, 0), device)

    def __next__(self) -> Batch:
        return next(self._batches)

    def close(self) -> None:
        """Stop the thread, and drop the batches that it holds."""
        self._batches.close()

    @staticmethod
    def _run(transform: Transform, loader: Iterable[Batch], depth: int, device: Any) -> Generator[Batch, None, None]:
        chosen = default_device(device)
        transfer = transfer_to(chosen, pin=chosen.type == 'cuda')
        yield from _one_pass(loader, partial(ensure_composed, transform.flattened_fields, transfer), depth, transfer)


class PrefetchDataLoader:
    """Runs any loader `prefetch_factor` items ahead on a thread, and brings its items to `device` on a side stream.

    Items may be tensors, mappings, sequences, dataclasses or objects with a `to` method. `device` defaults to the
    current CUDA device, or else the CPU. A loader that Accelerate has prepared is not read ahead.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        prefetch_factor: int = 4,
        pin_memory: bool = True,
        non_blocking: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        self.loader = loader
        self.prefetch_factor = whole_number('prefetch_factor', prefetch_factor)
        self.pin_memory = pin_memory
        self.non_blocking = non_blocking
        self.device = device

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        transfer = transfer_to(default_device(self.device), self.pin_memory, self.non_blocking)
        yield from _one_pass(self.loader, lambda item: item, self.prefetch_factor, transfer)

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the loader or its sampler, if either takes one."""
        set_epoch_of(self.loader, epoch)


def set_epoch_of(loader: Any, epoch: int) -> None:
    forward_epoch(epoch, loader, getattr(loader, 'batch_sampler', None), getattr(loader, 'sampler', None))


def _one_pass(
    loader: Iterable[Any], prepare: Callable[[Any], Any], depth: int, transfer: Transfer
) -> Generator[Any, None, None]:
    if isinstance(loader, DataLoader):
        # Our loader reads ahead itself. Its saved position would count the batches in a second thread's queue as used.
        source = _own_pass(loader, depth, transfer)
        depth = 0
    else:
        # Workers start in iter(), which must happen on the consumer's thread and before ours exists.
        source = iter(loader)
    owner = os.getpid()
    first: list[Any] = []
    try:
        if depth and (accelerate := sys.modules.get('accelerate.state')):
            # A prepared loader tells Accelerate of its end when it is read, so reading ahead would move the last
            # optimizer step. It may be hidden in any wrapper, but shows itself with its first item.
            state = accelerate.GradientState()
            outer = state.active_dataloader
            first = list(islice(source, 1))
            depth = depth if state.active_dataloader is outer else 0
        with closing(prefetched(chain(first, source), prepare, depth, transfer)) as items:
            yield from items
    finally:
        if source is not loader:
            release(source, owner)


def _own_pass(loader: DataLoader, depth: int, transfer: Transfer) -> Iterator[Any]:
    if not overrides(loader, '__iter__'):
        return loader._pass_ahead(max(depth, loader.prefetch), transfer)
    if depth and not loader.prefetch:
        message = f'{type(loader).__name__} has its own __iter__, so it is not read ahead. Give it prefetch={depth}.'
        warnings.warn(message, stacklevel=2)
    return iter(loader)
