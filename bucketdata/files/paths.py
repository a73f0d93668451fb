"""Which files `data` names. Those at a URL, and open ones, are read through a local copy."""

from __future__ import annotations

import errno
import glob
import hashlib
import io
import logging
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from bucketdata.files.archives import COMPRESSIONS
from bucketdata.files.reading import File, content_suffix, unchanged

logger = logging.getLogger(__name__)

_URL = re.compile(r'(\w+::)*[A-Za-z][\w+.-]+://')
# Passwords and signed queries must stay out of messages and manifests.
_SECRETS = re.compile(r'(?<=://)[^/@]*:[^/@]*@|\?[^/]*=.*')
# What file systems call the fact that changes with a file's content, the most telling first.
_VERSIONS = ('ETag', 'etag', 'blob_id', 'CRC', 'mtime', 'LastModified', 'last_modified', 'Last-Modified', 'created')
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_READ_SIZE = 1 << 20
_NOT_DATA = re.compile(r'(readme|licen[cs]e|copying|notice|changelog|contributing)\b', re.IGNORECASE)
_PATH_LIKE = re.compile(r'[\w*\]][./][\w*]')
_WEB_ADDRESS = re.compile(r'(https?|ftp)://', re.IGNORECASE)


def is_url(name: Any) -> bool:
    return isinstance(name, str) and _URL.match(name) is not None and not name.startswith('file://')


def is_open_file(value: Any) -> bool:
    return isinstance(value, io.IOBase) or all(hasattr(value, name) for name in ('read', 'write', 'closed'))


def local_name(path: str | os.PathLike[str]) -> str:
    name = os.fspath(path)
    if re.match(r'[a-z][a-z0-9]+:/', name) and not name.startswith('file://'):
        raise ValueError(f'{name} is a URL that a Path has taken a slash from. Pass the URL as a string.')
    return os.path.expanduser(unquote(name.removeprefix('file://')) if name.startswith('file://') else name)


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """The path of something that is mapped or read in place, and so cannot be a URL."""
    if is_url(path):
        raise ValueError(f'{what} must be on a local or mounted file system, and {path} is a URL. Give a path.')
    return Path(local_name(path))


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
        while data := file.read(_READ_SIZE):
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

        self.url, self.name = url, _SECRETS.sub('', url)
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
        root, files = re.split(r'[*?\[]', self.path)[0], {}
        for path, info in listing.items():
            if info['type'] == 'file' and '/.' not in f'/{path.removeprefix(root)}':
                name = _SECRETS.sub('', self.fs.unstrip_protocol(path))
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
    """fsspec reports every failure of an HTTP request as a missing file."""
    try:
        yield
    except FileNotFoundError as error:
        cause, status = error.__cause__, getattr(error.__cause__, 'status', None)
        if not type(cause).__module__.startswith('aiohttp') or status == 404:
            raise
        kind = PermissionError if status in (401, 403) else OSError
        raise kind(f'HTTP status {status}' if status else str(cause)) from error


def find_files(
    data: Any, suffixes: Collection[str] = (), storage_options: Mapping[str, Any] | None = None
) -> list[File | Remote] | None:
    """The files of a path, URL, folder, glob or open file, or of a list of those. `None` if `data` is sentences."""
    is_list = isinstance(data, list | tuple) and _are_files(data, suffixes)
    items = data if is_list else [data] if isinstance(data, str | os.PathLike) or is_open_file(data) else []
    if storage_options and not any(map(is_url, items)):
        raise ValueError('storage_options is for URLs, and data names none. Leave it out.')
    return [file for item in items for file in _expand(item, suffixes, storage_options)] or None


@contextmanager
def local_copies(files: Sequence[File | Remote]) -> Iterator[list[File]]:
    """The files on this machine. Copies of remote ones last as long as the block, and none may change in it."""
    local = [file for file in files if isinstance(file, File)]
    with unchanged(file.path for file in local), ExitStack() as stack:
        if len(local) == len(files):
            yield local
            return
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix='bucketdata-'))
        yield [file if isinstance(file, File) else file.copy_to(Path(folder, str(n))) for n, file in enumerate(files)]


def _are_files(items: Sequence[Any], suffixes: Collection[str]) -> bool:
    """A list of strings is one sentence, unless all look like names of files and one plainly is."""
    if not items or not all(map(_may_be_file, items)):
        return False
    if any(not isinstance(item, str) or _names_a_file(item, suffixes) for item in items):
        return True
    logger.warning(
        '%s is read as one sentence, since no such files exist. Correct the paths or, if it is a sentence, '
        'wrap it in a list.',
        list(items),
    )
    return False


def _may_be_file(item: Any) -> bool:
    if isinstance(item, str):
        return _PATH_LIKE.search(item) is not None
    return isinstance(item, os.PathLike) or is_open_file(item)


def _names_a_file(name: str, suffixes: Collection[str]) -> bool:
    # A web address is an ordinary token.
    is_stored = is_url(name) and not _WEB_ADDRESS.match(name)
    return is_stored or content_suffix(name) in (*suffixes, '.txt') or bool(glob.glob(os.path.expanduser(name)))


def _expand(item: Any, suffixes: Collection[str], options: Mapping[str, Any] | None) -> Sequence[File | Remote]:
    if not isinstance(item, str | os.PathLike):
        return [Remote.of_open_file(item)]
    if is_url(item):
        url = Url(str(item), options)
        is_folder, matches = url.find()
        return [matches[name] for name in _chosen(url.name, is_folder, matches, suffixes)]
    name = local_name(item)
    if is_folder := os.path.isdir(name):
        names = list(_walk(name))
    elif os.path.exists(name):
        names = [name]
    else:
        # Not fsspec's glob, which skips linked folders without a word.
        names = list(filter(os.path.isfile, glob.glob(name, recursive=True)))
    return [File(str(Path(each)), Path(each)) for each in _chosen(name, is_folder, names, suffixes)]


def _walk(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith('.')]
        yield from (os.path.join(parent, name) for name in names if not name.startswith('.'))


def _chosen(given: str, is_folder: bool, names: Iterable[str], suffixes: Collection[str]) -> list[str]:
    """The names, sorted. A folder gives those with a usual suffix or, if none has one, all but a README or the like."""
    chosen = names = sorted(names, key=PurePosixPath)
    if is_folder:
        # `.txt` may follow the true suffix, as in wikigold.conll.txt.
        usual = {name: content_suffix(name.lower().removesuffix('.txt')) in suffixes for name in names}
        chosen = [name for name in names if usual[name]]
        others = [name for name in names if not usual[name] and not _NOT_DATA.match(os.path.basename(name))]
        if chosen and others:
            example = os.path.basename(others[0])
            logger.warning('%s: left out %d file(s) with other suffixes, such as %s.', given, len(others), example)
        chosen = chosen or others
    if not chosen:
        problem = 'The folder holds no corpus files' if is_folder else 'No such file'
        raise FileNotFoundError(errno.ENOENT, f'{problem} (to give sentences, pass a list of token lists)', given)
    return chosen
