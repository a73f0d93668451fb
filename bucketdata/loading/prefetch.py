"""The prefetch thread."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from bucketdata.batches.device import Transfer
from bucketdata.errors import StateError

_END = object()
_JOIN_SECONDS = 10.0


class _Producer:
    """Makes `depth` items on a daemon thread, and then one more for each that is taken.

    The thread answers every order with an item or an exception, so a consumer never waits in vain. It holds no
    reference to the consumer, so dropping the consumer stops it.
    """

    def __init__(self, produce: Callable[[], Any], depth: int) -> None:
        self._orders: SimpleQueue[None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self._stopping = False
        for _ in range(depth):
            self._orders.put(None)
        self._thread = threading.Thread(target=self._run, args=(produce,), name='bucketdata-prefetch', daemon=True)
        self._thread.start()

    def take(self) -> Any:
        result = self._results.get()
        self._orders.put(None)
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
    source: Iterator[Any], prepare: Callable[[Any], Any], depth: int, transfer: Transfer
) -> Generator[Any, None, None]:
    """Yield `prepare(item)` on the device, `depth` items ahead. With depth 0 there is no thread."""

    def make() -> Any:
        item = next(source, _END)
        if item is _END:
            raise _Exhausted
        return prepare(item)

    produce = partial(transfer.send, make)
    with suppress(_Exhausted):
        while not depth:
            yield transfer.receive(*produce())
        producer = _Producer(produce, depth)
        owner = os.getpid()
        # A finalizer also runs at exit, while a daemon thread can still be joined.
        stop = weakref.finalize(producer, producer.stop)
        try:
            while True:
                yield transfer.receive(*producer.take())
                require_same_process(owner)
        finally:
            stop()


def require_same_process(owner: int) -> None:
    if os.getpid() != owner:
        raise StateError(
            f'This pass began in process {owner}, and a forked process has neither its thread nor its workers. '
            'Begin a new pass here, after load_state_dict(loader.state_dict()) to go on where that one stands.'
        )


def release(source: Iterator[Any], owner: int | None = None) -> None:
    """Stop a torch loader's workers now. A traceback could otherwise keep them for as long as it is held."""
    if owner not in (None, os.getpid()):
        if hasattr(source, '_shutdown'):
            source._shutdown = True  # Or dropping it here would stop the workers of the process that owns them.
        if getattr(source, '_worker_pids_set', False):
            # torch lists workers by their iterator's address, which the next iterator may get.
            torch._C._remove_worker_pids(id(source))
            vars(source)['_worker_pids_set'] = False
    elif hasattr(source, '_shutdown_workers') and not getattr(source, '_persistent_workers', False):
        source._shutdown_workers()
    elif isinstance(source, Generator) and not getattr(source, 'gi_running', False):
        source.close()
