"""A pathos pool that neither hangs when a worker is killed nor outlives its parent."""

import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch

from bucketdata.errors import CacheError
from bucketdata.support.pickling import ByFile, by_dill
from bucketdata.support.sigterm import end_with, held_for_children, surviving_method

# Takes a task, and returns the function that waits for its result.
Submit = Callable[[Any], Callable[[], Any]]

MAIN_GUARD = "put the script's work under `if __name__ == '__main__':`, or pass n_jobs=1"
_POLL_SECONDS = 0.1
# Set in each worker, never in the parent. Under fork the function arrives without being pickled.
_worker = threading.local()


def is_rerunning_script() -> bool:
    """Whether this is a worker that was not forked, and that is still running the main script."""
    modules = filter(None, map(sys.modules.get, ('multiprocess', 'multiprocessing')))
    return any(getattr(module.current_process(), '_inheriting', False) for module in modules)


@contextmanager
def process_pool(function: Callable[[bytes], bytes], size: int) -> Iterator[Submit]:
    from multiprocess import pool as pools
    from multiprocess import resource_tracker
    from pathos.helpers import mp

    class Pool(pools.Pool):  # type: ignore[misc]
        def _get_sentinels(self) -> list[Any]:
            # Without the pipe of results, on which the thread that watches the workers spins while one is read.
            return [self._change_notifier._reader]

    if mp.current_process().daemon:
        yield lambda task: partial(function, task)  # A pool's worker may not have children.
        return
    # Unless the program has chosen, since any other method runs a script without a main guard again.
    method = surviving_method(mp.get_start_method(allow_none=True) or ('fork' if hasattr(os, 'fork') else 'spawn'))
    with ExitStack() as stack:
        sent = function if method == 'fork' else ByFile(function, by_dill)
        with warnings.catch_warnings(), held_for_children(method, resource_tracker):
            # The workers take no lock that another of our threads may hold.
            warnings.filterwarnings('ignore', message='.*fork', category=DeprecationWarning)
            # `ProcessPool` itself is cached by size, and would reuse workers that hold stale state.
            try:
                pool = Pool(size, _start_worker, (sent,), context=mp.get_context(method))
            except (ConnectionError, EOFError) as error:  # The fork server has failed in the main script.
                raise _death(1, method) from error
            stack.callback(_stop, pool)
        workers = list(pool._pool)

        def wait(result: Any) -> bytes:
            # The pool replaces a killed worker, but never completes or fails its task.
            while not result.ready():
                for worker in workers:
                    if worker.exitcode is not None:
                        raise _death(worker.exitcode, method)
                result.wait(_POLL_SECONDS)
            return bytes(result.get())

        yield lambda task: partial(wait, pool.apply_async(_run, (task,)))


def _death(exit_code: int, method: str) -> CacheError:
    # Tasks raise nothing, so an exception can only be from a worker's start.
    if exit_code == 1 and method != 'fork':
        return CacheError(
            f'A pool worker failed as it started, with the error shown above. Under {method} each worker runs the '
            f'main script again, so {MAIN_GUARD}.'
        )
    return CacheError(
        f'A pool worker died (exit code {exit_code}), perhaps killed for lack of memory. '
        'Lower n_jobs, or ask for more memory.'
    )


def _start_worker(function: Callable[[bytes], bytes]) -> None:
    from pathos.helpers import mp

    # Ctrl-C is the parent's to handle, and a trainer's SIGTERM handler must not run here.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with(mp.parent_process())
    torch.set_num_threads(1)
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
        # Windows has no lock for writing.
        for lock in filter(None, (pool._inqueue._rlock, pool._outqueue._wlock)):
            with suppress(ValueError):
                lock.release()
        stopping.join(1.0)
