"""Starts a torch loader's worker processes so that they work under every start method, and outlive a job's SIGTERM."""

import multiprocessing
import operator
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

import torch

from bucketdata.batches.device import on_cpu
from bucketdata.support.pickling import ByFile, for_worker
from bucketdata.support.sigterm import end_with, held_for_children, surviving_method

_SENT = ('dataset', 'collate_fn', 'worker_init_fn')


def begin_pass(loader: torch.utils.data.DataLoader[Any]) -> Iterator[Any]:
    """Torch's own pass over a loader, whatever its class. It pins nothing, since our transfer does."""
    stock = object.__new__(torch.utils.data.DataLoader)
    vars(stock).update(vars(loader), pin_memory=False)
    starts_workers = loader.num_workers > 0 and loader._iterator is None
    with on_cpu():
        source: Iterator[Any] = _with_workers(stock) if starts_workers else iter(stock)
    loader._iterator = stock._iterator
    return source


def _with_workers(loader: torch.utils.data.DataLoader[Any]) -> Iterator[Any]:
    chosen = (loader.multiprocessing_context or multiprocessing).get_start_method()
    method = surviving_method(chosen)
    if method != chosen:
        loader.multiprocessing_context = method
    loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)
    # Torch inspects these datasets itself, so a stand-in cannot take their place.
    is_map = not isinstance(loader.dataset, torch.utils.data.IterableDataset | torch.utils.data.MapDataPipe)
    if method != 'fork' and is_map:
        # They are pickled together, so that an object which they share here is shared in the worker too.
        sent = ByFile({name: getattr(loader, name) for name in _SENT}, for_worker)
        vars(loader).update({name: _Entry(sent, name) for name in _SENT})
    with held_for_children(method, resource_tracker):
        try:
            return iter(loader)
        except (ConnectionError, EOFError) as error:
            if method == 'forkserver':
                raise RuntimeError(
                    'The fork server failed, with the error shown above. It runs the main script again, so put the '
                    "script's work under `if __name__ == '__main__':`, or pass n_workers=0."
                ) from error
            raise


class _Entry:
    """Stands for one entry of the dict in `sent`, and is unpickled as that entry."""

    def __init__(self, sent: ByFile, name: str) -> None:
        self._arguments = sent, name

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, self._arguments


def _start_worker(own: Callable[[int], None] | None, number: int) -> None:
    end_with(multiprocessing.parent_process())
    if own is not None:
        own(number)
