"""The prefetch thread, and the two public ways to put it in front of a loader."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import torch

from bucketdata.checks import whole_number
from bucketdata.fields.field import RawField
from bucketdata.formats.transform import Transform
from bucketdata.loading.batch import Batch
from bucketdata.loading.tensors import default_device
from bucketdata.loading.transfer import Transfer, Transfers

_END = object()
_JOIN_SECONDS = 10.0
# About what it costs to wake the thread and to be woken by it.
HAND_OVER_SECONDS = 2e-4


class _Producer:
    """Makes the items that were ordered, on a daemon thread that starts with the first order.

    The thread answers every order with an item or an exception, so a consumer never waits in vain, and it is idle
    whenever nothing is `ordered`. It holds no reference to the consumer, so dropping the consumer stops it.
    """

    def __init__(self, produce: Callable[[], Any]) -> None:
        self.ordered = 0
        self._orders: SimpleQueue[None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._run, args=(produce,), name='bucketdata-prefetch', daemon=True)

    def order(self, total: int) -> None:
        """Have that many items made or in the making."""
        while self.ordered < total:
            self._orders.put(None)
            self.ordered += 1
        if total and self._thread.ident is None:
            self._thread.start()

    def take(self) -> Any:
        self.ordered -= 1
        result = self._results.get()
        if not isinstance(result, BaseException):
            return result
        try:
            raise result
        finally:
            del result  # Or the error and this frame would keep each other, and the batches, alive.

    def stop(self) -> None:
        self._stopping = True
        self._orders.put(None)
        # The garbage collector may call this on any thread, and a foreign loader may be stuck for good.
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
        while not self._results.empty():
            self._results.get()

    def _run(self, produce: Callable[[], Any]) -> None:
        try:
            while self._orders.get() is None and not self._stopping:
                self._results.put(produce())
        except BaseException as error:
            self._results.put(error)


class _Exhausted(Exception):
    """Not `StopIteration`, which a user's hook might raise by mistake and so end the epoch silently."""


def prefetched(
    source: Iterator[Any], prepare: Callable[[Any], Any], depth: int, transfer: Transfer, any_thread: bool = False
) -> Generator[Any, None, None]:
    """Yield `prepare(item)` on the device, up to `depth` items ahead. With depth 0 there is no thread.

    A consumer that comes straight back has no work for the thread to hide behind, and would only pay for the
    hand-over. If `any_thread` may prepare items, such a consumer makes its own until it is seen to take time.
    """

    def make() -> Any:
        item = next(source, _END)
        if item is _END:
            raise _Exhausted
        return prepare(item)

    produce = partial(transfer.send, make)
    producer = _Producer(produce)
    # A finalizer also runs at exit, while a daemon thread can still be joined.
    stop = weakref.finalize(producer, producer.stop)
    try:
        wanted = depth
        producer.order(wanted)
        while True:
            result = producer.take() if producer.ordered else produce()
            producer.order(wanted)
            result, left = transfer.receive(*result), perf_counter()
            yield result
            wanted = 0 if any_thread and perf_counter() - left < HAND_OVER_SECONDS else depth
    except _Exhausted:
        return
    finally:
        result = None
        stop()


def release(source: Iterator[Any]) -> None:
    """Stop a torch loader's workers now. A traceback could otherwise keep them for as long as it is held."""
    if hasattr(source, '_shutdown_workers') and not getattr(source, '_persistent_workers', False):
        source._shutdown_workers()
    elif isinstance(source, Generator) and not getattr(source, 'gi_running', False):
        source.close()


def pass_epoch_on(epoch: int, *owners: Any) -> None:
    """Call the first `set_epoch` that there is."""
    for owner in owners:
        if hasattr(owner, 'set_epoch'):
            owner.set_epoch(epoch)
            return


def set_epoch_of(loader: Any, epoch: int) -> None:
    pass_epoch_on(epoch, loader, getattr(loader, 'batch_sampler', None), getattr(loader, 'sampler', None))


def ensure_composed(fields: Sequence[RawField], transfer: Transfer, item: Any) -> Any:
    if isinstance(item, Batch) and (item._lens is None or list(item._composed) != [field.name for field in fields]):
        return item._compose(fields, transfer.widen)
    return item


def _one_pass(
    loader: Iterable[Any], prepare: Callable[[Any], Any], depth: int, transfer: Transfer
) -> Generator[Any, None, None]:
    # Workers start in iter(), which must happen on the consumer's thread and before ours exists.
    source = iter(loader)
    # Our own loader has its thread already, and would count what a second one took as handed over.
    depth = 0 if hasattr(loader, 'costliest_batch') else depth
    try:
        with closing(prefetched(source, prepare, depth, transfer)) as items:
            yield from items
    finally:
        if source is not loader:
            release(source)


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
        self.transform, self.loader = transform, loader
        self._batches = self._run(transform, loader, whole_number('prefetch', prefetch, 0), device)

    def __next__(self) -> Batch:
        return next(self._batches)

    def close(self) -> None:
        """Stop the thread, and drop the batches that it holds."""
        self._batches.close()

    @staticmethod
    def _run(transform: Transform, loader: Iterable[Batch], depth: int, device: Any) -> Generator[Batch, None, None]:
        transfer = Transfers().to(chosen := default_device(device), pin=chosen.type == 'cuda')
        yield from _one_pass(loader, partial(ensure_composed, transform.flattened_fields, transfer), depth, transfer)


class PrefetchDataLoader:
    """Runs any loader `prefetch_factor` items ahead on a thread, and brings its items to `device` on a side stream.

    Items may be tensors, mappings, sequences, dataclasses or objects with a `to` method. `device` defaults to the
    current CUDA device, or else the CPU.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        prefetch_factor: int = 4,
        pin_memory: bool = True,
        non_blocking: bool = True,
        device: torch.device | str | int | None = None,
    ) -> None:
        self.loader, self.prefetch_factor = loader, whole_number('prefetch_factor', prefetch_factor)
        self.pin_memory, self.non_blocking, self.device = pin_memory, non_blocking, device
        self._transfers = Transfers()

    def __len__(self) -> int:
        return len(self.loader)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        transfer = self._transfers.to(default_device(self.device), self.pin_memory, self.non_blocking)
        yield from _one_pass(self.loader, lambda item: item, self.prefetch_factor, transfer)

    def set_epoch(self, epoch: int) -> None:
        """Passed on to the loader or its sampler, if either takes it."""
        set_epoch_of(self.loader, epoch)
