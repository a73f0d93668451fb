"""Who builds a layer. A claim only saves duplicate work: publishing is safe without it.

Attempt `n` at the layer `name` is the folder `name.build-n`. It is made by renaming a folder that already holds
`owner.json`, which succeeds for one process only, also on NFS and Lustre and without `flock`. Nobody removes a
claim to take it over: they make the next attempt, so two who notice a death at once cannot both win.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bucketdata.cache.digests import read_json, write_json
from bucketdata.errors import CacheError, FormatError
from bucketdata.files.nfs import refresh
from bucketdata.files.remote import DISK_FULL
from bucketdata.support.pool import MAIN_GUARD, is_rerunning_script
from bucketdata.support.progress import progress_bar

logger = logging.getLogger(__name__)

CLAIM_SUFFIX = re.compile(r'\.(?:build-(?P<attempt>\d+)|new-[0-9a-f]{32})')
# The start time of a process that lives but is hidden, as another user's may be.
_UNKNOWN = 'unknown'


class CannotRenameError(CacheError):
    """As on most mounts of a bucket."""


def rename_folder(folder: Path, target: Path) -> bool:
    """False if `target` is there without that: another process won, or NFS reported a rename as failed in error."""
    try:
        folder.rename(target)
    except OSError as error:
        refresh(target)
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST) or target.is_dir():
            return False
        if error.errno in (*DISK_FULL, errno.EIO, errno.ESTALE) or not folder.is_dir():
            raise
        raise CannotRenameError(f'{target.parent} cannot rename a folder ({error.strerror})') from error
    return True


def lease_seconds() -> float:
    """How long a builder may be silent before it is replaced. NFS may cache a file's attributes for a minute."""
    return float(os.environ.get('BUCKETDATA_LEASE', 90))


class Claim:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.attempt = int(path.name.rpartition('-')[2])
        self._progress: tuple[int, int | None] = (0, None)

    @staticmethod
    def attempts(target: Path) -> list[Claim]:
        """Every attempt at `target`, oldest first."""
        paths = [path for path in _leftovers(target) if '.build-' in path.name]
        return sorted(map(Claim, paths), key=lambda claim: claim.attempt)

    @staticmethod
    def take(target: Path, attempt: int) -> Claim | None:
        """Make that attempt ours, unless another process has."""
        token = uuid.uuid4().hex
        draft = Path(f'{target}.new-{token}')
        claim = Claim(Path(f'{target}.build-{attempt}'))
        draft.mkdir()
        try:
            owner = {'host': socket.gethostname(), 'space': _pid_space(), 'pid': os.getpid(), 'token': token}
            (draft / 'owner.json').write_text(json.dumps({**owner, 'started': _start_time(os.getpid())}))
            is_ours = rename_folder(draft, claim.path) or claim.owner().get('token') == token
        except (OSError, CannotRenameError):
            refresh(target)
            if not target.is_dir():
                raise
            return None  # The layer was published meanwhile, and the draft cleared away.
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return claim if is_ours else None

    @staticmethod
    def clear(target: Path) -> None:
        for path in _leftovers(target):
            shutil.rmtree(path, ignore_errors=True)

    def owner(self) -> dict[str, Any]:
        return read_json(self.path / 'owner.json') or {}

    def pulse(self) -> dict[str, Any]:
        """Changes with every heartbeat, so that nobody compares the clocks of two machines."""
        return read_json(self.path / 'pulse.json') or {}

    def is_over(self) -> bool:
        """Whether the owner has given up, or is known to be dead because it ran on this host."""
        if os.path.exists(self.path / 'end.json'):
            return True
        owner = self.owner()
        if not owner:
            return self.path.exists() and not os.path.exists(self.path / 'owner.json')
        here = owner.get('space') == _pid_space()
        return here and _start_time(owner['pid']) not in (owner['started'], _UNKNOWN)

    def failure(self) -> Exception | None:
        end = read_json(self.path / 'end.json') or {}
        if not end.get('error'):
            return None
        for kind in (FormatError, CannotRenameError):
            if end['type'] == kind.__name__:
                return kind(end['error'])
        owner = self.owner()
        return CacheError(
            f'Process {owner.get("pid")} on {owner.get("host")} failed to build the cache that this one waits for: '
            f'{end["type"]}: {end["error"]}'
        )

    def wait_for_owner(self, target: Path) -> bool:
        """Wait while `target` is built. True if the owner must be replaced, false if it published or was replaced."""
        refresh(self.path / 'end.json')
        if self.is_over():
            return True  # An error from before this process came may have been put right since.
        owner = self.owner()
        if is_rerunning_script() and owner.get('space') == _pid_space() and owner['pid'] in _ancestors():
            raise RuntimeError(f'This worker runs the main script again, and would wait for its parent: {MAIN_GUARD}.')
        logger.info('Waiting for process %s on %s to build %s.', owner.get('pid'), owner.get('host'), target)
        pulse = self.pulse()
        heard = time.monotonic()
        pause = 0.005
        with progress_bar(f'Waiting for {target.name.rsplit("-", 2)[0]}') as show:
            while self._is_pending(target):
                if self.is_over():
                    if failure := self.failure():
                        raise failure
                    return True
                if (latest := self.pulse()) != pulse:
                    pulse = latest
                    heard = time.monotonic()
                    show(*pulse.get('progress', (0, None)))
                if time.monotonic() - heard > lease_seconds():
                    logger.warning('The builder of %s was silent for %g s. Replacing it.', target, lease_seconds())
                    return True
                time.sleep(pause)
                pause = min(1.3 * pause, 0.25)
        return False

    def end(self, error: BaseException) -> None:
        """Tell those who wait. After an interrupt one of them goes on; after an error they all raise it."""
        message = str(error) or repr(error) if isinstance(error, Exception) else None
        try:
            write_json(self.path / 'end.json', {'type': type(error).__name__, 'error': message})
        except OSError:
            # The disk is full. With the claim gone, those who wait try for themselves.
            shutil.rmtree(self.path, ignore_errors=True)

    def report(self, done: int, total: int | None) -> None:
        self._progress = done, total

    @contextmanager
    def heartbeat(self) -> Iterator[None]:
        stop = threading.Event()

        def beat() -> None:
            while not stop.wait(min(1.0, lease_seconds() / 5)):
                with suppress(OSError):
                    write_json(self.path / 'pulse.json', {'beat': uuid.uuid4().hex, 'progress': self._progress})

        thread = threading.Thread(target=beat, name='bucketdata-heartbeat', daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def _is_pending(self, target: Path) -> bool:
        refresh(target)
        refresh(self.path / 'end.json')
        return not target.is_dir() and self.path.is_dir()


def _leftovers(target: Path) -> list[Path]:
    names = [name for name in os.listdir(target.parent) if name.startswith(target.name)]
    return [target.parent / name for name in names if CLAIM_SUFFIX.fullmatch(name, len(target.name))]


def _pid_space() -> str:
    """Where a pid names one process. Containers can share a host name without sharing pids."""
    try:
        return f'{Path("/proc/sys/kernel/random/boot_id").read_text().strip()} {os.readlink("/proc/self/ns/pid")}'
    except OSError:
        return socket.gethostname()


def _ancestors() -> list[int]:
    """This process's parent and, where it can be told, that one's, since a fork server may stand between."""
    with suppress(OSError):
        return [os.getppid(), int(_status_of(os.getppid())[1])]
    return [os.getppid()]


def _status_of(pid: int) -> list[str]:
    """What /proc has on a process after its name."""
    return Path(f'/proc/{pid}/stat').read_text(errors='replace').rpartition(')')[2].split()


def _start_time(pid: int) -> str | None:
    """What tells a live process from a later one with its pid. `None` for a dead one, reaped or not."""
    with suppress(OSError):
        state, *rest = _status_of(pid)
        return None if state in 'ZX' else rest[18]
    if os.name != 'posix':
        return _UNKNOWN
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return None
    except PermissionError:
        pass
    return _UNKNOWN
