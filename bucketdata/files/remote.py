"""Files at a URL, and open ones. Both are read through a local copy."""

from __future__ import annotations

import errno
import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from bucketdata.files.archives import COMPRESSIONS
from bucketdata.files.reading import READ_SIZE, File

_URL = re.compile(r'(\w+::)*[A-Za-z][\w+.-]+://')
# Passwords and signed queries must stay out of messages and manifests.
_SECRETS = re.compile(r'(?<=://)[^/@]*:[^/@]*@|\?[^/]*=.*')
# What file systems call the fact that changes with a file's content, the most telling first.
_VERSIONS = ('ETag', 'etag', 'blob_id', 'CRC', 'mtime', 'LastModified', 'last_modified', 'Last-Modified', 'created')
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def is_url(name: Any) -> bool:
    return isinstance(name, str) and _URL.match(name) is not None and not name.startswith('file://')


def without_secrets(url: str) -> str:
    return _SECRETS.sub('', url)


@dataclass(frozen=True)
class Remote:
    """A file to copy before it is read. `version` changes with its content, and is `None` where nothing else does."""

    name: str
    version: str | None
    write_to: Callable[[Path], None]
    opened_as: type | None = None
    size: int | None = None

    @staticmethod
    def of_open_file(file: Any) -> Remote:
        """The rest of a file that the user has opened, and will close."""
        return Remote(name_of(file), None, partial(_copy_open_file, file), type(file.read(0)))

    def copy_to(self, path: Path) -> File:
        self.write_to(path)
        return File(self.name, path, self.opened_as)


def _copy_open_file(file: Any, path: Path) -> None:
    with open(path, 'wb') as copy:
        while data := file.read(READ_SIZE):
            copy.write(data.encode(errors='surrogateescape') if isinstance(data, str) else data)
    # Read in pieces, a response that is cut short just ends.
    if isinstance(file, HTTPResponse) and file.length:
        raise ConnectionError(f'The response ended {file.length:,} bytes early. Open it again, or pass its URL.')


def name_of(file: Any) -> str:
    """An open file's name. It lacks any suffix of compression, which `gzip.open` and its like have undone."""
    name = getattr(file, 'name', None) or getattr(file, 'path', None)
    stem, suffix = os.path.splitext(name if isinstance(name, str | os.PathLike) else '<file>')
    return stem if suffix.lower() in COMPRESSIONS else stem + suffix


class Url:
    """A URL, as its file system and its path there."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        import fsspec

        self.url, self.name = url, without_secrets(url)
        try:
            self.fs, self.path = fsspec.core.url_to_fs(url, **(storage_options or {}))
        except ImportError as error:
            raise ImportError(f'{self.name} needs a package that is not installed. {error}.') from error
        except ValueError as error:
            raise ValueError(f'{self.name} is not a URL that fsspec can open. {error}.') from error
        except Exception:
            with self.explaining('opened'):  # An archive is opened here already.
                raise

    def find(self) -> tuple[bool, dict[str, Remote]]:
        """Whether this is a folder, and the files that it holds, matches or is, by name."""
        with self.explaining('read'):
            # fsspec remembers listings, in which a changed file would keep its old version.
            self.fs.invalidate_cache()
            try:
                info = self.fs.info(self.path)
            except FileNotFoundError:
                if not glob.has_magic(self.name):
                    raise
                info = {'type': 'glob'}
            if info['type'] == 'file':
                return False, {self.name: self._file(self.name, self.path, info)}
            is_folder = info['type'] == 'directory'
            listing = (self.fs.find if is_folder else self.fs.glob)(self.path, detail=True)
        root, files = self.path if is_folder else re.split(r'[*?\[]', self.path)[0].rpartition('/')[0], {}
        for path, info in listing.items():
            if info['type'] == 'file' and '/.' not in f'/{path.removeprefix(root)}':
                name = without_secrets(self.fs.unstrip_protocol(path))
                files[name] = self._file(name, path, info)
        return is_folder, files

    @contextmanager
    def explaining(self, verb: str, name: str | None = None) -> Iterator[None]:
        """Turn whatever a file system raises into an error that names the URL."""
        name = name or self.name
        try:
            with _with_http_status():
                yield
        except FileNotFoundError as error:
            raise FileNotFoundError(f'{name} cannot be {verb}: no such file or bucket. Check the URL.') from error
        except PermissionError as error:
            raise PermissionError(f'{name} cannot be {verb}: {error}. Check the credentials.') from error
        except Exception as error:
            if getattr(error, 'errno', None) in DISK_FULL:
                raise
            raise ConnectionError(
                f'{name} could not be {verb} ({type(error).__name__}: {error}). '
                'Check the URL, storage_options and the connection, and try again.'
            ) from error

    def _file(self, name: str, path: str, info: Mapping[str, Any]) -> Remote:
        facts = [str(info[key]) for key in _VERSIONS if info.get(key)]
        place = self.url if name == self.name else [name, self.url.partition('::')[2]]
        version = hashlib.sha256(repr([place, info.get('size'), facts[0]]).encode()).hexdigest() if facts else None
        return Remote(name, version, partial(self._download, name, path, info.get('size')), size=info.get('size'))

    def _download(self, name: str, path: str, size: int | None, target: Path) -> None:
        with self.explaining('read', name):
            self.fs.get_file(path, str(target))
            if size and target.stat().st_size != size:
                raise OSError(f'{target.stat().st_size:,} of its {size:,} bytes arrived')


@contextmanager
def _with_http_status() -> Iterator[None]:
    """Raise an HTTP failure other than 404 with its status, since fsspec reports each as a missing file."""
    try:
        yield
    except FileNotFoundError as error:
        cause, status = error.__cause__, getattr(error.__cause__, 'status', None)
        if not type(cause).__module__.startswith('aiohttp') or status == 404:
            raise
        kind = PermissionError if status in (401, 403) else OSError
        raise kind(f'HTTP status {status}' if status else str(cause)) from error
