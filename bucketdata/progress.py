"""Progress bars: for long work only, on a terminal or in a notebook, on rank 0."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from bucketdata.ranks import resolve_rank

_QUIET_SECONDS = 1.0


@contextmanager
def progress_bar(label: str, total: int | None = None) -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function that takes the work done so far and, if known, the total."""
    watched = 'ipykernel' in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not watched or resolve_rank(distributed=True)[0] != 0:
        # Even a disabled tqdm starts a monitor thread.
        yield lambda done, total: None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=label, total=total, unit='chunk', delay=_QUIET_SECONDS, leave=False) as bar:

        def show(done: int, total: int | None) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield show
