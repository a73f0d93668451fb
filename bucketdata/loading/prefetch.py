"""The prefetch thread, and the two public ways to put it in front of a loader."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from queue import SimpleQueue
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


class _Producer:
    """Makes one item for each credit, on a daemon thread.

    The thread puts either an item, `_END` or an exception for every credit that it takes, so a consumer never waits in
    vain. It holds no reference to the consumer, so dropping the consumer stops it.
    """

    def __init__(self, produce: Callable[[], Any], depth: int) -> None:
        self.results: SimpleQueue[Any] = SimpleQueue()
        self.credits: SimpleQueue[None] = SimpleQueue()
        self._stopping = False
        for _ in range(depth):
            self.credits.put(None)
        self._thread = threading.Thread(target=self._run, args=(produce,), name='bucketdata-prefetch', daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping = True
        self.credits.put(None)
        # The garbage collector may call this on any thread, and a foreign loader may be stuck for good.
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_SECONDS)
        while not self.results.empty():
            self.results.get()

    def _run(self, produce: Callable[[], Any]) -> None:
        try:
            while self.credits.get() is None and not self._stopping:
                self.results.put(produce())
        except _Exhausted:
            self.results.put(_END)
        except BaseException as error:
            self.results.put(error)


class _Exhausted(Exception):
    """Not `StopIteration`, which a user's hook might raise by mistake and so end the epoch silently."""


def prefetched(
    source: Iterator[Any], prepare: Callable[[Any], Any], depth: int, transfer: Transfer
) -> Generator[Any, None, None]:
    """Yield `prepare(item)` on the device, up to `depth` items ahead. With depth 0 there is no thread."""

    def make() -> Any:
        item = next(source, _END)
        if item is _END:
            raise _Exhausted
        return prepare(item)

    produce = partial(transfer.send, make)
    if not depth:
        try:
            while True:
                yield transfer.receive(*produce())
        except _Exhausted:
            return
    producer = _Producer(produce, depth)
    # A finalizer also runs at exit, while a daemon thread can still be joined.
    stop = weakref.finalize(make, producer.stop)
    try:
        while (result := producer.results.get()) is not _END:
            if isinstance(result, BaseException):
                raise result
            producer.credits.put(None)
            yield transfer.receive(*result)
    finally:
        result = None
        stop()


def release(source: Iterator[Any]) -> None:
    """Stop a torch loader's workers now. A traceback could otherwise keep them for as long as it is held."""
    if hasattr(source, '_shutdown_workers') and not getattr(source, '_persistent_workers', False):
        source._shutdown_workers()
    elif isinstance(source, Generator) and not getattr(source, 'gi_running', False):
        source.close()


def ensure_composed(fields: Sequence[RawField], transfer: Transfer, item: Any) -> Any:
    if isinstance(item, Batch) and (item._lens is None or list(item._composed) != [field.name for field in fields]):
        return item._compose(fields, transfer.widen)
    return item


def _one_pass(
    loader: Iterable[Any], prepare: Callable[[Any], Any], depth: int, transfer: Transfer
) -> Generator[Any, None, None]:
    # Workers start in iter(), which must happen on the consumer's thread and before ours exists.
    source = iter(loader)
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
