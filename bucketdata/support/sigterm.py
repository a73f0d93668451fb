"""Keeps worker processes alive when a scheduler sends SIGTERM to all of a job's processes.

What to do then is for the main process to decide, and it may need its workers to finish a step. So a worker blocks
the signal, and a thread takes it and ends the worker only if its owner sent it.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Only Linux and its like say who sent a signal.
_KNOWS_SENDER = hasattr(signal, 'sigtimedwait')
_POLL_SECONDS = 0.1


def surviving_method(method: str) -> str:
    """The start method to use in place of `method`. A fork server dies of the signal, and takes its workers along."""
    is_handled = signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, None)
    return 'spawn' if method == 'forkserver' and is_handled and _KNOWS_SENDER else method


@contextmanager
def held_for_children(method: str, resource_tracker: Any) -> Iterator[None]:
    """Workers that start in this block are safe from their first moment, in all their threads."""
    # A fork server that started here would pass the blocked signal on to processes that are not ours.
    if not _KNOWS_SENDER or method == 'forkserver':
        yield
        return
    if method == 'spawn':
        resource_tracker.ensure_running()  # Starting it unblocks the signal.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def end_with(owner: Any) -> None:
    """Have this worker end when its owner, a `Process`, sends SIGTERM or is gone. Others' signals are ignored."""
    # Both the parent and the owner are watched. Under forkserver the parent is only the server. Under fork, a dead
    # owner may still look alive, since the other workers keep its end of the sentinel open.
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent and owner.is_alive() and _next_sender() != owner.pid:
            pass
        os._exit(0)

    if _KNOWS_SENDER:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=watch, name='bucketdata-watch', daemon=True).start()


def _next_sender() -> int | None:
    """Who sends SIGTERM in the next moment, if anybody does."""
    if not _KNOWS_SENDER:
        time.sleep(_POLL_SECONDS)
        return None
    received = signal.sigtimedwait({signal.SIGTERM}, _POLL_SECONDS)
    return None if received is None else received.si_pid
