"""The progress bar of long work."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bucketdata.support.ranks import current_rank

_QUIET_SECONDS = 1.0


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function that takes the work done so far and, if known, the total.

    A bar appears for long work only, on a terminal or in a notebook, on rank 0.
    """
    watched = 'ipykernel' in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not watched or (current_rank() or (0, 1))[0] != 0:
        # Even a disabled tqdm starts a monitor thread.
        yield lambda done, total: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=label, total=total, unit='chunk', delay=_QUIET_SECONDS, leave=False) as bar:

        def show(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
