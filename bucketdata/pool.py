"""A pathos process pool that neither hangs when a worker is killed nor outlives its parent."""

import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from pathos.helpers import mp
from pathos.pools import _ProcessPool

from bucketdata.errors import CacheError

_POLL_SECONDS = 0.1
# Set in each worker, never in the parent. Under fork the function arrives without being pickled.
_worker = threading.local()


@contextmanager
def process_pool(function: Callable[[bytes], bytes], size: int) -> Iterator[Callable[[bytes], Callable[[], bytes]]]:
    """Yield a function that submits a task, and returns the function that waits for its result."""
    if mp.current_process().daemon:
        yield lambda task: partial(function, task)  # A pool's worker may not have children.
        return
    with warnings.catch_warnings():
        # The workers take no lock that another of our threads may hold.
        warnings.filterwarnings('ignore', message='.*fork', category=DeprecationWarning)
        # `ProcessPool` itself is cached by size, and would reuse workers that hold stale state.
        pool = _ProcessPool(size, initializer=_start_worker, initargs=(function, os.getpid()))
    workers = list(pool._pool)

    def wait(result: Any) -> bytes:
        # The pool replaces a killed worker, but never completes or fails its task.
        while not result.ready():
            for worker in workers:
                if worker.exitcode is not None:
                    raise CacheError(
                        f'A pool worker died (exit code {worker.exitcode}), perhaps killed for lack of memory. '
                        'Lower n_jobs, or ask for more memory.'
                    )
            result.wait(_POLL_SECONDS)
        return bytes(result.get())

    try:
        yield lambda task: partial(wait, pool.apply_async(_run, (task,)))
    finally:
        _stop(pool)


def _start_worker(function: Callable[[bytes], bytes], parent: int) -> None:
    def exit_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        os._exit(1)

    # Ctrl-C is the parent's to handle, and a trainer's SIGTERM handler must not run here.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    _worker.function = function


def _run(task: bytes) -> bytes:
    return bytes(_worker.function(task))


def _stop(pool: Any) -> None:
    stopping = threading.Thread(target=pool.terminate, name='bucketdata-pool-stop', daemon=True)
    stopping.start()
    stopping.join(1.0)
    if stopping.is_alive():
        # A worker was killed while it held a queue's lock, which `terminate` now waits for.
        for worker in list(pool._pool):
            worker.kill()
            worker.join()
        for lock in (pool._inqueue._rlock, pool._outqueue._wlock):
            with suppress(ValueError):
                lock.release()
        stopping.join(1.0)
