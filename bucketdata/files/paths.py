"""Which files `data` names."""

from __future__ import annotations

import errno
import glob
import io
import logging
import os
import re
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from bucketdata.files.fetching import Url, is_elsewhere, request_digest
from bucketdata.files.nfs import refresh
from bucketdata.files.reading import File, content_suffix, unchanged
from bucketdata.files.remote import Remote
from bucketdata.files.urls import is_url, scrubbed, without_secrets

logger = logging.getLogger(__name__)

_NOT_DATA = re.compile(r'(readme|licen[cs]e|copying|notice|changelog|contributing)\b', re.IGNORECASE)
_PATH_LIKE = re.compile(r'[\w*\]][./][\w*]')
_WEB_ADDRESS = re.compile(r'(https?|ftp)://', re.IGNORECASE)


def is_open_file(value: Any) -> bool:
    return isinstance(value, io.IOBase) or all(hasattr(value, name) for name in ('read', 'write', 'closed'))


def local_name(path: str | os.PathLike[str]) -> str:
    name = os.fspath(path)
    if re.match(r'[a-z][a-z0-9]+:/', name) and not name.startswith('file://'):
        name = without_secrets(name.replace(':/', '://', 1)).replace('://', ':/', 1)
        raise ValueError(f'{name} is a URL that a Path has taken a slash from. Pass the URL as a string.')
    return os.path.expanduser(unquote(name.removeprefix('file://')) if name.startswith('file://') else name)


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """The path of something that is mapped or read in place, and so cannot be a URL."""
    if is_url(path):
        name = without_secrets(str(path))
        raise ValueError(f'{what} must be on a local or mounted file system, and {name} is a URL. Give a path.')
    return Path(local_name(path))


def find_files(
    data: Any, suffixes: Collection[str] = (), storage_options: Mapping[str, Any] | None = None
) -> list[File | Remote] | None:
    """The files of a path, URL, folder, glob or open file, or of a list of those. `None` if `data` is sentences.

    A server's failure is raised only when its file is copied, since a cache may have a copy already.
    """
    items: Sequence[Any] = ()
    if isinstance(data, list | tuple) and _look_like_paths(data, suffixes):
        items = data
    elif isinstance(data, str | os.PathLike) or is_open_file(data):
        items = [data]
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


def _look_like_paths(items: Sequence[Any], suffixes: Collection[str]) -> bool:
    """A list of strings is one sentence, unless all look like names of files and one plainly is."""
    if not items or not all(map(_may_be_file, items)):
        return False
    if any(not isinstance(item, str) or _names_a_file(item, suffixes) for item in items):
        return True
    logger.warning(
        '%s is read as one sentence, since no such files exist. Correct the paths or, if it is a sentence, '
        'wrap it in a list.',
        list(map(without_secrets, items)),
    )
    return False


def _may_be_file(item: Any) -> bool:
    if isinstance(item, str):
        names_a_folder = '/' in item and bool(item.strip('./')) and os.path.isdir(os.path.expanduser(item))
        return names_a_folder or _PATH_LIKE.search(item) is not None
    return isinstance(item, os.PathLike) or is_open_file(item)


def _names_a_file(name: str, suffixes: Collection[str]) -> bool:
    # A web address may well be a token of a sentence.
    is_stored = is_url(name) and not _WEB_ADDRESS.match(name)
    has_suffix = content_suffix(without_secrets(name)) in (*suffixes, '.txt')
    return is_stored or has_suffix or bool(glob.glob(_as_pattern(os.path.expanduser(name))))


def _expand(item: Any, suffixes: Collection[str], options: Mapping[str, Any] | None) -> Sequence[File | Remote]:
    if not isinstance(item, str | os.PathLike):
        return [Remote.of_open_file(item)]
    if is_url(item):
        return _at_url(str(item), suffixes, options)
    name = local_name(item)
    refresh(name)
    if is_folder := os.path.isdir(name):
        names = list(_walk(name))
    elif os.path.exists(name):
        names = [name]
    else:
        # Not fsspec's glob, which skips linked folders without a word.
        names = list(filter(os.path.isfile, glob.glob(_as_pattern(name), recursive=True)))
    return [File(str(Path(each)), Path(each)) for each in _chosen(name, is_folder, names, suffixes)]


def _as_pattern(name: str) -> str:
    """A glob's pattern, in which the leading folders that exist are escaped, since their names may hold brackets."""
    folder = os.path.dirname(name)
    while folder != os.path.dirname(folder) and not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return glob.escape(folder) + name[len(folder) :]


def _at_url(url: str, suffixes: Collection[str], options: Mapping[str, Any] | None) -> list[Remote]:
    request = request_digest(url, options, suffixes)
    try:
        is_folder, matches = Url(url, options).find()
    except (ConnectionError, PermissionError) as failure:
        if not is_elsewhere(url):
            raise
        return [Remote.unreachable(url, request, failure)]
    names = _chosen(without_secrets(url), is_folder, matches, suffixes)
    return [replace(matches[name], request=request) for name in names]


def _walk(folder: str) -> Iterator[str]:
    """The files below a folder, but for hidden ones. Links are followed, to each folder once."""
    seen = set()
    waiting = [folder]
    for parent in waiting:
        if (real := os.path.realpath(parent)) not in seen:
            seen.add(real)
            for path in (os.path.join(parent, name) for name in sorted(os.listdir(parent)) if name[0] != '.'):
                if os.path.isdir(path):
                    waiting.append(path)
                else:
                    yield path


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
        shown = scrubbed(given) if '://' in given else given
        raise FileNotFoundError(errno.ENOENT, f'{problem} (to give sentences, pass a list of token lists)', shown)
    return chosen
