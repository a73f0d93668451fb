"""Runs tasks in this process, in a pathos pool or on an executor, and gives their results in order."""

from __future__ import annotations

import os
import pickle
import signal
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Protocol, TypeVar

import torch

from bucketdata.errors import CacheError
from bucketdata.support.cpus import usable_cpus
from bucketdata.support.fingerprint import is_self_contained
from bucketdata.support.progress import progress_bar

Task = TypeVar('Task')
Result = TypeVar('Result')
# Takes a task, and returns the function that waits for its result.
Submit = Callable[[Any], Callable[[], Any]]

_WORTH_A_POOL_SECONDS = 0.5
_MOST_THREADS = 8
_EXECUTOR_WINDOW = 256
_WINDOW_BYTES = 1 << 28
_POLL_SECONDS = 0.1
# Set in each worker, never in the parent. Under fork the function arrives without being pickled.
_worker = threading.local()


class Executor(Protocol):
    def submit(self, function: Callable[..., Any], /, *args: Any) -> Future[Any]: ...


@dataclass(frozen=True)
class Workers:
    """With neither setting, work starts here and moves to a pool once it proves long enough."""

    n_jobs: int | None = None
    executor: Executor | None = None
    # What the tasks use. If it holds a pipe or the like, work never moves to a pool that the user did not ask for.
    uses: object = None

    def __reduce__(self) -> tuple[type[Workers], tuple[int | None]]:
        return Workers, (self.n_jobs,)

    @property
    def size(self) -> int:
        return self.n_jobs or usable_cpus()

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], label: str, total: int | None
    ) -> Generator[Result, None, None]:
        """Few tasks are in flight at once, so `tasks` may be a stream. Closing the result stops the workers."""
        with progress_bar(label, total) as show, closing(self._results(function, iter(tasks), total)) as results:
            for done, result in enumerate(results, 1):
                show(done, total)
                yield result

    def _results(
        self, function: Callable[[Task], Result], tasks: Iterator[Task], total: int | None
    ) -> Generator[Result, None, None]:
        size = self.size if total is None else min(self.size, total)
        if self.executor is None and (self.n_jobs is None or size < 2):
            spent = 0.0
            for done, task in enumerate(tasks, 1):
                started = time.perf_counter()
                result = function(task)
                spent += time.perf_counter() - started
                yield result
                left = done if total is None else total - done
                # One last task gains nothing from a pool.
                expected = spent / done * left if total is None or left > 1 else 0
                if size > 1 and expected > _WORTH_A_POOL_SECONDS:
                    # A forked process cannot use CUDA once its parent has.
                    if not torch.cuda.is_initialized() and is_self_contained(self.uses):
                        break
                    size = 1
            else:
                return
        with ExitStack() as stack:
            if self.executor is None:
                submit, window = stack.enter_context(_process_pool(Guarded(function), size)), 2 * size + 1
            else:
                submit, window = stack.enter_context(_on_executor(self.executor, Guarded(function))), _EXECUTOR_WINDOW
            pending: deque[tuple[Callable[[], Any], int]] = deque()
            for task in tasks:
                message = _pickled(task)
                pending.append((submit(message), len(message)))
                while len(pending) >= window or sum(weight for _, weight in pending) > _WINDOW_BYTES:
                    yield _result_of(pending.popleft()[0]())
            while pending:
                yield _result_of(pending.popleft()[0]())


def on_threads(function: Callable[[Task], Result], tasks: Iterable[Task], size: int) -> Generator[Result, None, None]:
    """Like `map`, with this thread as one of `size`, so that a single task starts none."""
    tasks, size = iter(tasks), min(size, _MOST_THREADS)
    with ThreadPoolExecutor(max(size - 1, 1), 'bucketdata-read') as pool:
        while group := list(islice(tasks, size)):
            others = [pool.submit(function, task) for task in group[1:]]
            yield function(group[0])
            yield from (future.result() for future in others)


def _pickled(value: Any) -> bytes:
    """The standard pickler is many times faster than dill, but refuses lambdas and local classes."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except (pickle.PicklingError, AttributeError, TypeError):
        import dill

        return bytes(dill.dumps(value, recurse=True))


@dataclass(frozen=True)
class Guarded:
    """Takes and returns bytes, and never raises: an error that fails to unpickle would hang a pool."""

    function: Callable[[Any], Any]

    def __call__(self, task: bytes) -> bytes:
        try:
            return _pickled((self.function(pickle.loads(task)), None))
        except Exception as error:
            trace = traceback.format_exc()
            try:
                outcome = _pickled((error, trace))
                pickle.loads(outcome)
            except Exception:
                return _pickled((RuntimeError(f'{type(error).__name__}: {error}'), trace))
            return outcome


class _WorkerTraceback(Exception):
    pass


def _result_of(outcome: bytes) -> Any:
    result, trace = pickle.loads(outcome)
    if trace is not None:
        raise result from _WorkerTraceback(f'\n{trace}')
    return result


@contextmanager
def _on_executor(executor: Executor, function: Guarded) -> Iterator[Submit]:
    import dill

    # dill, since the workers may lack `__main__` and the executor may not ship lambdas.
    payload = dill.dumps(function, recurse=True)
    futures: set[Future[bytes]] = set()

    def submit(task: bytes) -> Callable[[], bytes]:
        future = executor.submit(_run_payload, payload, task)
        futures.add(future)

        def wait() -> bytes:
            try:
                return bytes(future.result())
            except Exception as error:
                raise CacheError(f'The executor lost a task: {error!r}. Check its workers and their memory.') from error
            finally:
                futures.discard(future)

        return wait

    try:
        yield submit
    finally:
        for future in futures:
            future.cancel()


def _run_payload(payload: bytes, task: bytes) -> bytes:
    function: Guarded = pickle.loads(payload)
    return function(task)


@contextmanager
def _process_pool(function: Callable[[bytes], bytes], size: int) -> Iterator[Submit]:
    """A pathos pool that neither hangs when a worker is killed nor outlives its parent."""
    from pathos.helpers import mp

    if mp.current_process().daemon:
        yield lambda task: partial(function, task)  # A pool's worker may not have children.
        return
    # Unless the program has chosen, since any other method runs a script without a main guard again.
    method = mp.get_start_method(allow_none=True) or ('fork' if hasattr(os, 'fork') else 'spawn')
    with warnings.catch_warnings():
        # The workers take no lock that another of our threads may hold.
        warnings.filterwarnings('ignore', message='.*fork', category=DeprecationWarning)
        # `ProcessPool` itself is cached by size, and would reuse workers that hold stale state.
        pool = mp.get_context(method).Pool(size, initializer=_start_worker, initargs=(function,))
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


def _start_worker(function: Callable[[bytes], bytes]) -> None:
    from pathos.helpers import mp

    # Under forkserver the parent is the server. Under fork, siblings keep the owner's end of the sentinel open.
    parent, owner = os.getppid(), mp.parent_process()

    def exit_with_parent() -> None:
        while os.getppid() == parent and owner.is_alive():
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
