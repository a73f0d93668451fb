"""Which files `data` names."""

import errno
import glob
import logging
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from bucketdata.streams import content_suffix

logger = logging.getLogger(__name__)

_NOT_DATA = re.compile(r'(readme|licen[cs]e|copying|notice|changelog|contributing)\b', re.IGNORECASE)
_PATH_LIKE = re.compile(r'[\w*\]][./][\w*]')


def find_files(data: Any, suffixes: Collection[str] = ()) -> list[Path] | None:
    """The files of a path, folder or glob, or of a list of those; `None` if `data` is the sentences themselves."""
    if isinstance(data, str | os.PathLike):
        return _expand(data, suffixes)
    if isinstance(data, list | tuple) and _are_paths(data, suffixes):
        return [path for item in data for path in _expand(item, suffixes)]
    return None


def _are_paths(items: Sequence[Any], suffixes: Collection[str]) -> bool:
    """A list of strings is one sentence, unless all look like names of files and one plainly is."""
    if not all(isinstance(item, os.PathLike) or (isinstance(item, str) and _PATH_LIKE.search(item)) for item in items):
        return False
    return any(
        isinstance(item, os.PathLike) or content_suffix(Path(item)) in (*suffixes, '.txt') or glob.glob(item)
        for item in items
    )


def _expand(data: str | os.PathLike[str], suffixes: Collection[str]) -> list[Path]:
    name = os.path.expanduser(data)
    if os.path.isdir(name):
        found = _files_in(Path(name), suffixes)
    elif os.path.exists(name):
        found = [Path(name)]
    else:
        found = sorted(Path(match) for match in glob.glob(name, recursive=True) if os.path.isfile(match))
    if not found:
        problem = 'The folder holds no corpus files' if os.path.isdir(name) else 'No such file'
        raise FileNotFoundError(errno.ENOENT, f'{problem} (to give sentences, pass a list of token lists)', name)
    return found


def _files_in(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """Files with one of the format's suffixes or, if there are none, all that are not a README or the like."""
    files = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith('.')]
        files += [Path(parent, name) for name in names if not name.startswith('.')]
    # `.txt` may follow the true suffix, as in wikigold.conll.txt.
    kinds = {path: content_suffix(path.with_suffix('') if path.suffix.lower() == '.txt' else path) for path in files}
    chosen = sorted(path for path in files if kinds[path] in suffixes)
    others = sorted(path for path in files if kinds[path] not in suffixes and not _NOT_DATA.match(path.name))
    if chosen and others:
        logger.warning('%s: left out %d file(s) with other suffixes, such as %s.', folder, len(others), others[0].name)
    return chosen or others
