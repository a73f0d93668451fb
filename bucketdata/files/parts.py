"""The parts of an output that several ranks write."""

from __future__ import annotations

import os
import posixpath
import shutil
import tempfile
import uuid
from contextlib import AbstractContextManager, suppress
from typing import IO

from bucketdata.files.outputs import LocalOutput, Output, UrlOutput
from bucketdata.files.remote import Url


class Parts:
    """A file for each rank, in a hidden folder beside the output. `scratch` is where their join may be kept."""

    def __init__(self, output: Output, run: str, world_size: int) -> None:
        self._world_size, self.scratch = world_size, None
        if isinstance(output, LocalOutput):
            self._url, path, self.scratch = Url('file:///', None), str(output.path), output.path.parent
        elif world_size == 1:
            self._url, path = Url('file:///', None), f'{tempfile.gettempdir()}/bucketdata'
        elif isinstance(output, UrlOutput):
            self._url, path = output.url, output.path
        else:
            raise ValueError(f'{world_size} ranks cannot write to one open file. Pass a path or a URL.')
        self._fs, self._is_local = self._url.fs, self._url.url.startswith('file://')
        parent, name = posixpath.split(path)
        self._folder = f'{parent}/.{name}.{run}.parts'

    def create(self, rank: int) -> AbstractContextManager[IO[bytes]]:
        """A rank's part, which appears once it is complete."""
        path = f'{self._folder}/{rank}'
        with self._url.explaining('written'):
            self._fs.invalidate_cache()
            if self._fs.exists(path):
                self._fs.rm_file(path)
        return (LocalOutput(path) if self._is_local else UrlOutput(self._url, path)).create()

    def claim(self) -> bool:
        """Whether all parts are complete, and this process is to merge them."""
        self._fs.invalidate_cache()
        if not all(self._fs.exists(f'{self._folder}/{rank}') for rank in range(self._world_size)):
            return False
        # An object store has no rename, so there two ranks that finish at once both write the same file.
        if self._is_local:
            mine = f'{self._folder}.{uuid.uuid4().hex[:8]}'
            try:
                os.rename(self._folder, mine)
            except FileNotFoundError:
                return False
            self._folder = mine
        return True

    def append_to(self, file: IO[bytes], rank: int) -> bool:
        """Copy a rank's part to the end of `file`. False if there is no such part."""
        with suppress(FileNotFoundError), self._url.explaining('read'), self._fs.open(f'{self._folder}/{rank}') as part:
            shutil.copyfileobj(part, file)
            return True
        return False

    def remove(self) -> None:
        if self._is_local:
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        # Not `rm`, which would take a `*` or `[` in the name for a pattern.
        with suppress(OSError), self._url.explaining('removed'):
            for path in self._fs.find(self._folder):
                self._fs.rm_file(path)
