"""Files at a URL, and open ones. Both are read through a local copy."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from bucketdata.files.archives import COMPRESSIONS
from bucketdata.files.reading import READ_SIZE, File
from bucketdata.files.urls import without_secrets

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class Remote:
    """A file to copy before it is read.

    `version` changes whenever the content does, and is `None` if nothing tells that. `request` is a digest of the URL
    that named the file. A URL whose server could not be reached gives one `Remote`, which has a `failure`.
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
    # A response that is read in pieces raises no error if it is cut short.
    if isinstance(file, HTTPResponse) and file.length:
        raise ConnectionError(f'The response ended {file.length:,} bytes early. Open it again, or pass its URL.')


def name_of(file: Any) -> str:
    """An open file's name. It lacks any suffix of compression, which `gzip.open` and its like have undone."""
    name = getattr(file, 'name', None) or getattr(file, 'path', None)
    name = without_secrets(os.fspath(name)) if isinstance(name, str | os.PathLike) else '<file>'
    stem, suffix = os.path.splitext(name)
    return stem if suffix.lower() in COMPRESSIONS else stem + suffix
