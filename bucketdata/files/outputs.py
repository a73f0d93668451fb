"""Files that appear whole or not at all."""

from __future__ import annotations

import io
import os
import shutil
import stat
import tempfile
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from xopen import xopen

from bucketdata.files.reading import COMPRESSIONS
from bucketdata.files.remote import Url, is_open_file, is_url, local_name, name_of


@contextmanager
def atomic_file(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, or in the folder `scratch`, and rename on success."""
    # Not `mkstemp`, whose mode 0600 would ignore the umask.
    temporary = (scratch or path.parent) / f'.{path.name[:100]}.{uuid.uuid4().hex[:12]}.tmp'
    try:
        with open(temporary, 'xb') as file:
            yield file
            file.flush()
            # NFS may report a full disk only here.
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


class Output(ABC):
    """Where a file is written. `takes_text` says that it is an open text file, which has its own encoding."""

    name: str
    takes_text = False

    @abstractmethod
    def create(self) -> AbstractContextManager[IO[bytes]]:
        """A file whose content reaches this output once the block ends without an error."""

    @contextmanager
    def create_compressed(self) -> Iterator[IO[bytes]]:
        """Like `create`, and compressed if the name's suffix says so."""
        suffix = os.path.splitext(self.name)[1].lower()
        with self.create() as file:
            if suffix in COMPRESSIONS:
                level = 6 if suffix == '.gz' else None  # xopen's default for gzip gives files half as large again.
                with xopen(file, 'wb', level, threads=0, format=suffix[1:]) as compressed:
                    yield compressed
            else:
                yield file


class LocalOutput(Output):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Through any link, so that the rename replaces the file and not the link.
        self.path = Path(local_name(path)).resolve()
        self.name = str(self.path)
        if self.path.exists() and not self.path.is_file():
            raise ValueError(f'{path} is not a regular file. Name the file to write, or open it and pass that.')
        self.path.parent.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with atomic_file(self.path) as file:
            if self.path.exists():
                os.chmod(file.name, stat.S_IMODE(self.path.stat().st_mode))
            yield file


class UrlOutput(Output):
    def __init__(self, url: Url, path: str) -> None:
        self.url, self.path, self.name = url, path, url.name

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(prefix='bucketdata-') as file:
            yield file
            file.flush()
            with self.url.explaining('written'):
                self.url.fs.put_file(file.name, self.path)


class OpenOutput(Output):
    """A file that the user has opened, and will close."""

    def __init__(self, file: Any) -> None:
        self._file, self.name = file, name_of(file)
        try:
            file.write(b'')
        except TypeError:
            self.takes_text = True

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            shutil.copyfileobj(io.TextIOWrapper(file, 'utf-8', newline='') if self.takes_text else file, self._file)
        self._file.flush()


def output_for(target: Any, storage_options: Mapping[str, Any] | None = None) -> Output:
    """The output for a path, a URL or an open file."""
    if is_url(target):
        url = Url(target, storage_options)
        return UrlOutput(url, url.path)
    if storage_options:
        raise ValueError(f'storage_options is for URLs, and {target} is not one. Leave it out.')
    return OpenOutput(target) if is_open_file(target) else LocalOutput(target)
