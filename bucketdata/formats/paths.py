"""Which files `data` names."""

import errno
import glob
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bucketdata.streams import content_suffix

logger = logging.getLogger(__name__)

_NOT_DATA = re.compile(r'readme|licen[cs]e|copying|notice|changelog|contributing', re.IGNORECASE)


def find_files(data: Any, suffixes: Collection[str] = ()) -> list[Path] | None:
    """The files of a path, folder or glob, or of a list of those; `None` if `data` is the sentences themselves."""
    if isinstance(data, str | os.PathLike):
        return _expand(data, suffixes)
    if isinstance(data, list | tuple) and data and all(_looks_like_path(item, suffixes) for item in data):
        return [path for item in data for path in _expand(item, suffixes)]
    return None


def _looks_like_path(item: Any, suffixes: Collection[str]) -> bool:
    """A list of strings is one sentence, unless every one of them is plainly a file's name."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    if not re.search(r'\w[./]\w', item):
        return False
    return content_suffix(Path(item)) in (*suffixes, '.txt') or os.path.exists(item) or bool(glob.glob(item))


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
    files = sorted(path for path in files if not _NOT_DATA.match(path.name))
    chosen = [path for path in files if any(suffix.lower() in suffixes for suffix in path.suffixes)] or files
    if others := sorted(set(files) - set(chosen)):
        logger.warning('%s: left out %d file(s) with other suffixes, such as %s.', folder, len(others), others[0].name)
    return chosen
