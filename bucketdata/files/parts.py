"""The hidden folder in which ranks leave their parts of an output. See docs/stored-formats.md."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from bucketdata.files.fetching import Url
from bucketdata.files.nfs import names_in, refresh
from bucketdata.files.outputs import Output
from bucketdata.files.paths import local_name
from bucketdata.files.urls import is_url

_FOLDER = re.compile(r'\.(.+)\.[0-9a-f-]+\.parts(\.[0-9a-f]+)?')
_MARK = re.compile(r'(\d+)-(\d+)\.(begun|done|failed)')


class Parts:
    """Each rank's part is named by its rank. Empty files mark the attempts that it has begun, done or failed.

    A rank that finds its own mark in the latest attempt has been launched again, and begins the next attempt. So the
    parts of a killed launch do not count, also where nothing else tells two launches apart.
    """

    def __init__(self, folder: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None) -> None:
        self._url = Url(str(folder), storage_options) if is_url(folder) else None
        self._folder = self._url.path if self._url else os.path.abspath(local_name(folder))
        self._storage_options = storage_options
        self._paths = posixpath if self._url else os.path

    @staticmethod
    def beside(output: Output, run: str, world_size: int) -> Parts:
        if output.file is not None and world_size > 1:
            raise ValueError(f'{world_size} ranks cannot write to one open file. Pass a path or a URL.')
        if output.file is not None or (output.url is not None and world_size == 1):
            return Parts(Path(tempfile.gettempdir(), f'.bucketdata.{run}.parts'))
        parent, name = os.path.split(output.path) if output.url is None else posixpath.split(output.url.url)
        return Parts(f'{parent}/.{name}.{run}.parts', output.storage_options)

    @property
    def name(self) -> str:
        return self._url.name if self._url else self._folder

    @property
    def scratch(self) -> str | None:
        """A local folder with room for all the parts."""
        return None if self._url else self._folder

    def begin(self, rank: int) -> AbstractContextManager[IO[bytes]]:
        """A rank's part, which appears once it is complete."""
        marks = self._marks()
        attempt = _latest(marks)
        self._mark(attempt + any(mark[:2] == (attempt, rank) for mark in marks), rank, 'begun')
        with suppress(FileNotFoundError):
            self._remove_file(f'{self._folder}/{rank}')
        return self._output(str(rank)).create()

    def finish(self, rank: int) -> tuple[set[int], set[int]]:
        """Mark a rank's part as done. Returns the ranks that are done in this attempt, and those that have a part."""
        self._mark(_latest(self._marks()), rank, 'done')
        return self.ranks('done'), {int(name) for name in self._names() if name.isdecimal()}

    def fail(self, rank: int) -> None:
        with suppress(OSError):
            self._mark(_latest(self._marks()), rank, 'failed')

    def ranks(self, state: str) -> set[int]:
        """Those that are 'done', or have 'failed', in the latest attempt."""
        latest = _latest(marks := self._marks())
        return {rank for attempt, rank, marked in marks if (attempt, marked) == (latest, state)}

    def claim(self) -> bool:
        """Whether this process is to merge the parts."""
        # An object store has no rename, so there two ranks that finish at once both write the same file.
        if self._url:
            return True
        # Under another name, the parts are out of the way of the next launch.
        claimed = f'{self._folder}.{uuid.uuid4().hex[:8]}'
        # NFS may report a failed rename that in fact succeeded, so judge by what is there.
        with suppress(OSError):
            os.rename(self._folder, claimed)
        refresh(claimed)
        if os.path.isdir(claimed):
            self._folder = claimed
            return True
        # Another rank has taken the folder, or this file system cannot rename one.
        try:
            Path(self._folder, f'{_latest(self._marks())}.merging').touch(exist_ok=False)
        except (FileExistsError, FileNotFoundError):
            return False
        return True

    def exists(self) -> bool:
        return bool(self._names())

    def siblings(self) -> list[str]:
        """The folders of all passes that have parts of the same output, whether their jobs run or were killed."""
        parent, own = self._paths.split(self._folder)
        output = _FOLDER.fullmatch(own)
        # Beside a temporary folder are those of any other outputs.
        with suppress(OSError):
            if output and output[1] != 'bucketdata':
                names = (
                    name for name in self._names(parent) if (other := _FOLDER.fullmatch(name)) and other[1] == output[1]
                )
                return [self._paths.join(self._paths.dirname(self.name), name) for name in sorted(names)]
        return []

    def append_to(self, file: IO[bytes], rank: int) -> None:
        """Copy a rank's part to the end of `file`."""
        try:
            with self._reading(f'{self._folder}/{rank}') as part:
                shutil.copyfileobj(part, file)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f'{self.name} lacks the part of rank {rank}. If that rank wrote to another disk, copy its part here.'
            ) from error

    def remove(self) -> None:
        if self._url is None:
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        with suppress(OSError), self._url.explaining('removed'):
            self._url.fs.rm(self._folder, recursive=True)

    @contextmanager
    def _reading(self, path: str) -> Iterator[IO[bytes]]:
        if self._url is None:
            with open(path, 'rb') as file:
                yield file
            return
        with self._url.explaining('read', self.name), self._url.fs.open(path) as file:
            yield file

    def _remove_file(self, path: str) -> None:
        if self._url is None:
            os.remove(path)
            return
        with self._url.explaining('written'):
            self._url.fs.rm_file(path)

    def _output(self, name: str) -> Output:
        return Output(f'{self._url.url if self._url else self._folder}/{name}', self._storage_options)

    def _names(self, folder: str | None = None) -> list[str]:
        folder = folder or self._folder
        if self._url is None:
            return names_in(folder)
        self._url.fs.invalidate_cache()
        with suppress(FileNotFoundError), self._url.explaining('read', self.name):
            return list(map(posixpath.basename, self._url.fs.ls(folder, detail=False)))
        return []

    def _marks(self) -> list[tuple[int, int, str]]:
        return [(int(match[1]), int(match[2]), match[3]) for match in map(_MARK.fullmatch, self._names()) if match]

    def _mark(self, attempt: int, rank: int, state: str) -> None:
        with self._output(f'{attempt}-{rank}.{state}').create():
            pass


def _latest(marks: list[tuple[int, int, str]]) -> int:
    return max(marks)[0] if marks else 1
