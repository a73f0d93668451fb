"""Runs tasks in this process, in a pathos pool or on an executor, and gives their results in order."""

from __future__ import annotations

import pickle
import time
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, Protocol, TypeVar

import torch

from bucketdata.errors import CacheError
from bucketdata.support.cpus import usable_cpus
from bucketdata.support.fingerprint import is_self_contained
from bucketdata.support.pickling import by_dill, pickled
from bucketdata.support.pool import Submit, process_pool
from bucketdata.support.progress import progress_bar

Task = TypeVar('Task')
Result = TypeVar('Result')

_WORTH_A_POOL_SECONDS = 0.5
_MOST_THREADS = 8
_OVERLAPPING = 3
_EXECUTOR_WINDOW = 256
_WINDOW_BYTES = 1 << 28


class Executor(Protocol):
    def submit(self, function: Callable[..., Any], /, *args: Any) -> Future[Any]: ...


@dataclass(frozen=True)
class Workers:
    """With neither setting, work starts here and moves to a pool once it proves long enough."""

    n_jobs: int | None = None
    executor: Executor | None = None
    # What the tasks use. If it holds a pipe or the like, work never moves to a pool that the user did not ask for.
    uses: object = None
    # For tasks that spend most of their time on a library's own threads: a few run at a time here, so that those
    # threads have work while Python does its part.
    on_threads: bool = False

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
        if self.on_threads and size > 1:
            yield from _overlapping(function, tasks)
            return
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
                submit = stack.enter_context(process_pool(Guarded(function), size))
                window = 2 * size + 1
            else:
                submit = stack.enter_context(_on_executor(self.executor, Guarded(function)))
                window = _EXECUTOR_WINDOW
            pending: deque[tuple[Callable[[], Any], int]] = deque()
            for task in tasks:
                message = pickled(task)
                pending.append((submit(message), len(message)))
                while len(pending) >= window or sum(weight for _, weight in pending) > _WINDOW_BYTES:
                    yield _result_of(pending.popleft()[0]())
            while pending:
                yield _result_of(pending.popleft()[0]())


def _overlapping(function: Callable[[Task], Result], tasks: Iterator[Task]) -> Generator[Result, None, None]:
    with ThreadPoolExecutor(_OVERLAPPING, 'bucketdata-encode') as pool:
        pending: deque[Future[Result]] = deque()
        for task in tasks:
            pending.append(pool.submit(function, task))
            if len(pending) > _OVERLAPPING:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def on_threads(function: Callable[[Task], Result], tasks: Iterable[Task], size: int) -> Generator[Result, None, None]:
    """Like `map`, with this thread as one of `size`, so that a single task starts none."""
    tasks = iter(tasks)
    size = min(size, _MOST_THREADS)
    with ThreadPoolExecutor(max(size - 1, 1), 'bucketdata-read') as pool:
        while group := list(islice(tasks, size)):
            others = [pool.submit(function, task) for task in group[1:]]
            yield function(group[0])
            yield from (future.result() for future in others)


@dataclass(frozen=True)
class Guarded:
    """Takes and returns bytes, and never raises: an error that fails to unpickle would hang a pool."""

    function: Callable[[Any], Any]

    def __call__(self, task: bytes) -> bytes:
        try:
            return pickled((self.function(pickle.loads(task)), None))
        except Exception as error:
            trace = traceback.format_exc()
            try:
                outcome = pickled((error, trace))
                pickle.loads(outcome)
            except Exception:
                return pickled((RuntimeError(f'{type(error).__name__}: {error}'), trace))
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
    # dill, since the workers may lack `__main__` and the executor may not ship lambdas.
    payload = by_dill(function)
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
