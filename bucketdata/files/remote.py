"""Files at a URL, and open ones. Both are read through a local copy."""

from __future__ import annotations

import asyncio
import errno
import glob
import hashlib
import os
import re
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from http.client import HTTPResponse
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote, urlsplit

from bucketdata.files.archives import COMPRESSIONS
from bucketdata.files.reading import READ_SIZE, File, file_signature
from bucketdata.files.urls import is_url, scrubbed, unsigned, without_secrets

# What file systems call the fact that changes with a file's content, the most telling first.
_VERSIONS = ('ETag', 'etag', 'blob_id', 'CRC', 'mtime', 'LastModified', 'last_modified', 'Last-Modified', 'created')
# Storage options that do not choose the file, and that may differ from run to run.
_ABOUT_ACCESS = re.compile('key|secret|token|password|auth|cookie|credential|agent|timeout|proxy|trust', re.IGNORECASE)
_WEB = ('http', 'https')
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Remote:
    """A file to copy before it is read. `version` changes with its content, and is `None` where nothing else does.

    `request` stands for the URL that named it. A URL that could not be asked is one `Remote` that has a `failure`.
    """

    name: str
    version: str | None
    write_to: Callable[[Path], None]
    opened_as: type | None = None
    size: int | None = None
    # Whether the same file may come under another version, as with a new token or from another mirror.
    may_be_alias: bool = False
    request: str | None = None
    failure: OSError | None = None

    @staticmethod
    def unreachable(url: str, request: str, failure: OSError) -> Remote:
        def fail(path: Path) -> None:
            raise failure

        return Remote(without_secrets(url), None, fail, request=request, failure=failure)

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
    stem, suffix = os.path.splitext(
        without_secrets(os.fspath(name)) if isinstance(name, str | os.PathLike) else '<file>'
    )
    return stem if suffix.lower() in COMPRESSIONS else stem + suffix


class Url:
    """A URL, as its file system and its path there."""

    def __init__(self, url: str, storage_options: Mapping[str, Any] | None) -> None:
        import fsspec

        self.url = url
        self.name = without_secrets(url)
        self._given = storage_options or {}
        self._next = self._next_in_chain()
        try:
            self.fs, self.path = fsspec.core.url_to_fs(url, **_options_for(url, self._given))
        except ImportError as error:
            raise ImportError(f'{self.name} needs a package that is not installed. {error}.') from error
        except ValueError as error:
            message = f'{self.name} is not a URL that fsspec can open. {scrubbed(str(error))}.'
            if 'range requests' in str(error):
                message = f'{self.name} cannot be read in part from its server. Download the archive, and name that.'
            raise ValueError(message) from _unless_secret(error)
        except Exception:
            with self.explaining('opened'):  # An archive is opened here already.
                raise

    def find(self) -> tuple[bool, dict[str, Remote]]:
        """Whether this is a folder, and the files that it holds, matches or is, by name."""
        with self.explaining('read'):
            try:
                info = self._info()
            except FileNotFoundError as error:
                if not glob.has_magic(self.name) or _http_failure(error):
                    raise
                info = {'type': 'glob'}
            if info['type'] == 'file':
                return False, {self.name: self._file(self.name, self.path, info)}
            is_folder = info['type'] == 'directory'
            listing = (self.fs.find if is_folder else self.fs.glob)(self.path, detail=True)
            root = self.path if is_folder else re.split(r'[*?\[]', self.path)[0].rpartition('/')[0]
            files = {}
            for path, info in listing.items():
                # Some stores mark a folder with an empty file.
                is_file = info['type'] == 'file' and not path.endswith('/')
                if is_file and '/.' not in f'/{path.removeprefix(root)}':
                    name = without_secrets(self.fs.unstrip_protocol(path))
                    files[name] = self._file(name, path, info)
        return is_folder, files

    @contextmanager
    def explaining(self, verb: str, name: str | None = None) -> Iterator[None]:
        """Turn whatever a file system raises into an error that names the URL, and none of its secrets."""
        try:
            yield
        except Exception as error:
            if getattr(error, 'errno', None) in DISK_FULL:
                raise
            raise _explained(error, name or self.name, verb) from _unless_secret(error)

    def _next_in_chain(self) -> Url | None:
        """For a chained URL, the next in the chain, such as an archive's own. Its listings are forgotten."""
        rest = _links(self.url)[1:]
        if not is_url(url := '::'.join(rest)):
            return None
        options = {protocol: self._given[protocol] for protocol in map(_protocol_of, rest) if protocol in self._given}
        under = Url(url, options)
        under.fs.invalidate_cache()
        # Asked here, since fsspec takes a query for a pattern, and any failure for one that matches nothing.
        if _protocol_of(url) in _WEB and _protocol_of(self.url) in ('tar', 'zip'):
            with under.explaining('read', self.name):
                under._info()
        return under

    def _info(self) -> Mapping[str, Any]:
        # fsspec remembers listings, in which a changed file would keep its old version.
        self.fs.invalidate_cache()
        info: Mapping[str, Any] = self.fs.info(self.path)
        return info

    @cached_property
    def _archive_version(self) -> object:
        if self._next is None:
            return file_signature(Path(self.fs.of.path))
        return self._next._version(self._next.name, self._next._info())

    def _version(self, name: str, info: Mapping[str, Any]) -> str | None:
        url = unsigned(self.url)
        place = url if name == self.name else [name, url.partition('::')[2]]
        fact: object = next((str(info[key]) for key in _VERSIONS if info.get(key)), None)
        # A tar has no checksum of a member, and a reproducible one gives every member the same time.
        if _protocol_of(self.url) == 'tar' and '::' in self.url:
            fact = self._archive_version
        described = [place, info.get('size'), fact, *self._web_choices(info)]
        return hashlib.sha256(repr(described).encode()).hexdigest() if fact else None

    def _web_choices(self, info: Mapping[str, Any]) -> list[str]:
        """What chose a web page beside its URL: headers, and a redirect. Two pages may have one size and one time."""
        if _protocol_of(self.url) not in _WEB:
            return []
        asked, reached = (unquote(urlsplit(url).path) for url in (self.url, info.get('url', self.url)))
        return _choices_in(self._given) + ([] if reached == asked else [reached])

    def _file(self, name: str, path: str, info: Mapping[str, Any]) -> Remote:
        size = info.get('size')
        may_be_alias = self.url != self.name or bool(self._web_choices(info))
        download = partial(self._download, name, path, size)
        return Remote(name, self._version(name, info), download, size=size, may_be_alias=may_be_alias)

    def _download(self, name: str, path: str, size: int | None, target: Path) -> None:
        with self.explaining('read', name):
            self.fs.get_file(path, str(target))
            if size and target.stat().st_size != size:
                raise OSError(f'{target.stat().st_size:,} of its {size:,} bytes arrived')


def request_digest(url: str, storage_options: Mapping[str, Any] | None, suffixes: Collection[str]) -> str:
    """Tells one request for files from another, without a server's help."""
    described = [unsigned(url), _choices_in(storage_options or {}), sorted(suffixes)]
    return hashlib.sha256(repr(described).encode()).hexdigest()[:32]


def is_elsewhere(url: str) -> bool:
    """False for a member of a local archive."""
    return is_url(_links(url)[-1])


def _choices_in(options: Mapping[str, Any]) -> list[str]:
    """The options that may decide what a URL stands for, such as an endpoint."""
    choices = []
    for name, value in options.items():
        if _ABOUT_ACCESS.search(str(name)):
            continue
        if isinstance(value, Mapping):
            choices += _choices_in(value)
        elif isinstance(value, str | int):
            choices.append(f'{name}={value}')
    return sorted(choices)


def _links(url: str) -> list[str]:
    return url.split('::')


def _protocol_of(link: str) -> str:
    return link.partition('::')[0].partition('://')[0]


def _options_for(url: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """fsspec gives each link of a chain the options under its protocol's name, and the first link the rest too."""
    options = {name: dict(value) if isinstance(value, Mapping) else value for name, value in given.items()}
    protocol = _protocol_of(_links(url)[-1])
    if protocol not in _WEB:
        return options
    from fsspec.utils import infer_compression

    from bucketdata.files.http import http_options

    if _protocol_of(url) == 'tar' and 'compression' not in options.setdefault('tar', {}):
        # fsspec tells it by the end of the URL, where a query would be.
        options['tar']['compression'] = infer_compression(without_secrets(url))
    own = options.pop(protocol, {})
    return {**options, protocol: http_options(own)} if '::' in url else http_options({**own, **options})


def _explained(error: Exception, name: str, verb: str) -> OSError:
    error = _http_failure(error) or error
    status = getattr(error, 'status', None) if type(error).__module__.startswith('aiohttp') else None
    found = f'HTTP status {status}' if status else scrubbed(str(error))
    if _is_from_proxy(error):
        return ConnectionError(
            f'{name} could not be {verb} through the proxy ({found}). Check http_proxy and https_proxy.'
        )
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f'{name} cannot be {verb}: no such file or bucket. Check the URL.')
    if isinstance(error, PermissionError) or status in (401, 403):
        return PermissionError(
            f'{name} cannot be {verb}: {found}. Check the credentials, and that they have not expired.'
        )
    return ConnectionError(
        f'{name} could not be {verb} ({found if status else f"{type(error).__name__}: {found}"}). '
        'Check the URL, storage_options and the connection, and try again.'
    )


def _http_failure(error: Exception) -> Exception | None:
    """fsspec reports every failure to reach a web page as a missing file. This is the true one, unless that is 404."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) else None
    is_failure = type(cause).__module__.startswith('aiohttp') or isinstance(cause, asyncio.TimeoutError)
    is_missing = getattr(cause, 'status', None) == 404 and not _is_from_proxy(cause)
    return cast(Exception, cause) if is_failure and not is_missing else None


def _is_from_proxy(error: BaseException | None) -> bool:
    return 'Proxy' in type(error).__name__ or getattr(error, 'status', None) == 407


def _unless_secret(error: Exception) -> Exception | None:
    """The error, to be shown as a cause, unless its traceback holds a URL's secret."""
    text = ''.join(traceback.format_exception(error))
    return error if scrubbed(text) == text else None
