"""Files that have no path on this machine: fsspec's URLs, and open files. Each is read through a local copy."""

from __future__ import annotations

import errno
import glob
import hashlib
import io
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bucketdata.files.reading import COMPRESSIONS, File

_URL = re.compile(r'(\w+::)*[A-Za-z][\w+.-]+://')
# Passwords and signed queries must stay out of messages and manifests.
_SECRETS = re.compile(r'(?<=://)[^/@]*:[^/@]*@|\?[^/]*=.*')
# What file systems call the fact that changes with a file's content, the most telling first.
_VERSIONS = ('ETag', 'etag', 'blob_id', 'CRC', 'mtime', 'LastModified', 'last_modified', 'Last-Modified', 'created')
_LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_SIZE = 1 << 20


def is_url(name: Any) -> bool:
    return isinstance(name, str) and _URL.match(name) is not None and not name.startswith('file://')


def is_open_file(value: Any) -> bool:
    return isinstance(value, io.IOBase) or all(hasattr(value, name) for name in ('read', 'write', 'closed'))


def local_name(path: str | os.PathLike[str]) -> str:
    name = os.fspath(path)
    if re.match(r'[a-z][a-z0-9]+:/', name) and not name.startswith('file://'):
        raise ValueError(f'{name} is a URL that a Path has taken a slash from. Pass the URL as a string.')
    return os.path.expanduser(name.removeprefix('file://'))


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """The path of something that is mapped or read in place, and so cannot be a URL."""
    if is_url(path):
        raise ValueError(f'{what} must be on a local or mounted file system, and {path} is a URL. Give a path.')
    return Path(local_name(path))


class Remote(ABC):
    """`version` changes whenever the content does. It is `None` where nothing says so but the content itself."""

    name: str
    version: str | None = None
    was_open = is_decoded = False

    @abstractmethod
    def copy_to(self, path: Path) -> File: ...


class OpenFile(Remote):
    """The rest of a file that the user has opened, and will close."""

    was_open = True

    def __init__(self, file: Any) -> None:
        self._file, self.name, self.is_decoded = file, name_of(file), isinstance(file.read(0), str)

    def copy_to(self, path: Path) -> File:
        with open(path, 'wb') as copy:
            while data := self._file.read(_READ_SIZE):
                copy.write(data.encode(errors='surrogateescape') if self.is_decoded else data)
        return File(self.name, path, self.was_open, self.is_decoded)


def name_of(file: Any) -> str:
    """An open file's name. It lacks any suffix of compression, which `gzip.open` and its like have undone."""
    name = getattr(file, 'name', None) or getattr(file, 'path', None)
    stem, suffix = os.path.splitext(name if isinstance(name, str | os.PathLike) else '<file>')
    return stem if suffix.lower() in COMPRESSIONS else stem + suffix


class Url:
    """A URL, as its file system and its path there."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        import fsspec

        self.url, self.name = url, _SECRETS.sub('', url)
        try:
            self.fs, self.path = fsspec.core.url_to_fs(url, **(storage_options or {}))
        except ImportError as error:
            raise ImportError(f'{self.name} needs a package that is not installed. {error}.') from error
        except ValueError as error:
            raise ValueError(f'{self.name} is not a URL that fsspec can open. {error}.') from error

    def find(self) -> tuple[bool, dict[str, RemoteFile]]:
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
                return False, {self.name: RemoteFile(self, self.name, self.path, info)}
            is_folder = info['type'] == 'directory'
            listing = (self.fs.find if is_folder else self.fs.glob)(self.path, detail=True)
        root, files = re.split(r'[*?\[]', self.path)[0], {}
        for path, info in listing.items():
            if info['type'] == 'file' and '/.' not in f'/{path.removeprefix(root)}':
                name = _SECRETS.sub('', self.fs.unstrip_protocol(path))
                files[name] = RemoteFile(self, name, path, info)
        return is_folder, files

    @contextmanager
    def explaining(self, verb: str, name: str | None = None) -> Iterator[None]:
        """Turn whatever a file system raises into an error that names the URL."""
        name = name or self.name
        try:
            yield
        except FileNotFoundError as error:
            raise FileNotFoundError(f'{name} cannot be {verb}: no such file or bucket. Check the URL.') from error
        except PermissionError as error:
            raise PermissionError(f'{name} cannot be {verb}: {error}. Check the credentials.') from error
        except Exception as error:
            if getattr(error, 'errno', None) in _LOCAL_FAULTS:
                raise
            raise ConnectionError(
                f'{name} could not be {verb} ({type(error).__name__}: {error}). '
                'Check the connection and storage_options, and try again.'
            ) from error


class RemoteFile(Remote):
    def __init__(self, url: Url, name: str, path: str, info: Mapping[str, Any]) -> None:
        self._url, self.name, self._path, self._size = url, name, path, info.get('size')
        if facts := [str(info[key]) for key in _VERSIONS if info.get(key)]:
            place = url.url if name == url.name else [name, url.url.partition('::')[2]]
            self.version = hashlib.sha256(repr([place, self._size, facts[0]]).encode()).hexdigest()

    def copy_to(self, path: Path) -> File:
        with self._url.explaining('read', self.name):
            self._url.fs.get_file(self._path, str(path))
            if self._size and path.stat().st_size != self._size:
                raise OSError(f'{path.stat().st_size:,} of its {self._size:,} bytes arrived')
        return File(self.name, path)
