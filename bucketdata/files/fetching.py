"""Finds the files at a URL through fsspec, with the versions by which a cache knows them."""

from __future__ import annotations

import glob
import hashlib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlencode, urlsplit

from bucketdata.files.reading import file_signature
from bucketdata.files.remote import DISK_FULL, Remote
from bucketdata.files.url_errors import explained, http_failure, unless_secret
from bucketdata.files.urls import is_url, scrubbed, unsigned, without_secrets

# What file systems call the fact that changes with a file's content, the most telling first.
_VERSIONS = ('ETag', 'etag', 'blob_id', 'CRC', 'mtime', 'LastModified', 'last_modified', 'Last-Modified', 'created')
# Storage options that do not choose the file, and that may differ from run to run.
_ABOUT_ACCESS = re.compile('key|secret|token|password|auth|cookie|credential|agent|timeout|proxy|trust', re.IGNORECASE)
_WEB = ('http', 'https')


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
            raise ValueError(message) from unless_secret(error)
        except Exception:
            with self.explaining('opened'):  # An archive is opened here already.
                raise

    def find(self) -> tuple[bool, dict[str, Remote]]:
        """Whether this is a folder, and the files that it holds, matches or is, by name."""
        with self.explaining('read'):
            try:
                info = self._info
            except FileNotFoundError as error:
                if not glob.has_magic(self.name) or http_failure(error):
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
            raise explained(error, name or self.name, verb) from unless_secret(error)

    def _next_in_chain(self) -> Url | None:
        """The next URL of a chain: for `zip://a::s3://b`, that of `s3://b`. Its remembered listings are dropped."""
        rest = _links(self.url)[1:]
        if not is_url(url := '::'.join(rest)):
            return None
        options = {protocol: self._given[protocol] for protocol in map(_protocol_of, rest) if protocol in self._given}
        under = Url(url, options)
        under.fs.invalidate_cache()
        # Ask the server first. fsspec takes a query for a pattern, and would report any failure as "no match".
        if _protocol_of(url) in _WEB and _protocol_of(self.url) in ('tar', 'zip'):
            with under.explaining('read', self.name):
                _ = under._info
        return under

    @cached_property
    def _info(self) -> Mapping[str, Any]:
        # fsspec remembers listings, in which a changed file would keep its old version.
        self.fs.invalidate_cache()
        info: Mapping[str, Any] = self.fs.info(self.path)
        return info

    @cached_property
    def _archive_version(self) -> object:
        if self._next is None:
            return file_signature(Path(self.fs.of.path))
        return self._next._version(self._next.name, self._next._info)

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
        """What else decided which web page came: headers, and a redirect. Two pages may share a size and a time."""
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
        if name == 'params':
            choices.append(unsigned(f'?{urlencode(value) if isinstance(value, Mapping) else value}'))
        elif isinstance(value, Mapping):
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
