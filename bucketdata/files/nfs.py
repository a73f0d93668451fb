"""Makes this machine see what another has just done in a shared folder.

An NFS client remembers for up to a minute which file a name stands for, and also that a name was missing. It asks
the server again once it has seen the folder change, and it looks for that whenever the folder is opened.
"""

import errno
import os
import time
from pathlib import Path

# Longer than NFS remembers anything by default, for a mount that does not look when a folder is opened.
_PATIENCE_SECONDS = 90


def refresh(path: str | os.PathLike[str]) -> None:
    """Forget what is remembered of this name, and of the names beside it."""
    for folder in Path(path).absolute().parents:
        try:
            os.scandir(folder).close()
        except FileNotFoundError:
            continue  # That the folder is missing may be a stale memory too, so try its parent.
        except (OSError, ValueError):
            pass  # Whoever uses the path will hear of it.
        return


def names_in(folder: str) -> list[str]:
    """A folder's entries. There are none if it is missing, or if another machine has just removed it."""
    refresh(folder)
    try:
        return os.listdir(folder)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return []
        raise


def wait_for(path: str) -> bool:
    """Whether a file that another machine has written shows here in time."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    refresh(path)
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.1)
        refresh(path)
    return os.path.exists(path)
