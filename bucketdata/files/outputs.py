"""Files that appear whole or not at all."""

import codecs
import copy
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from xopen import xopen

from bucketdata.files.paths import Url, is_open_file, is_url, local_name, name_of
from bucketdata.files.reading import COMPRESSIONS


@contextmanager
def atomic_file(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, or in the folder `scratch`, and rename on success."""
    # Not `mkstemp`, whose mode 0600 would ignore the umask.
    temporary = (scratch or path.parent) / f'.{path.name[:100]}.{uuid.uuid4().hex[:12]}.tmp'
    try:
        with open(temporary, 'xb') as file:
            yield file
            file.flush()
            # NFS may report a full disk only here.
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


class Output:
    """Where a file is written: a local `path`, a `path` under a `url`, or a `file` that the user has opened."""

    def __init__(self, target: Any, storage_options: Mapping[str, Any] | None = None) -> None:
        self.url = Url(target, storage_options) if is_url(target) else None
        self.file: Any = target if is_open_file(target) else None
        if self.url is not None:
            self.name, self.path = self.url.name, self.url.path
        elif storage_options:
            raise ValueError(f'storage_options is for URLs, and {target} is not one. Leave it out.')
        elif self.file is not None:
            self.name = self.path = name_of(target)
        else:
            # Through any link, so that the rename replaces the file and not the link.
            self.name = self.path = os.path.realpath(local_name(target))
            if os.path.exists(self.path) and not os.path.isfile(self.path):
                raise ValueError(f'{target} is not a regular file. Name the file to write, or open it and pass that.')
            os.makedirs(os.path.dirname(self.path), exist_ok=True)
        self.takes_text = self.file is not None and _takes_text(self.file, self.name)

    @contextmanager
    def create(self) -> Iterator[IO[bytes]]:
        """A file whose content reaches this output once the block ends without an error."""
        if self.url is None and self.file is None:
            with atomic_file(Path(self.path)) as file:
                if os.path.exists(self.path):
                    shutil.copymode(self.path, file.name)
                yield file
            return
        with tempfile.NamedTemporaryFile(prefix='bucketdata-') as draft:
            yield draft
            draft.seek(0)
            if self.url is not None:
                with self.url.explaining('written'):
                    self.url.fs.put_file(draft.name, self.path)
            else:
                content: Any = codecs.getreader('utf-8')(draft) if self.takes_text else draft
                shutil.copyfileobj(content, self.file)
                self.file.flush()

    @contextmanager
    def create_compressed(self) -> Iterator[IO[bytes]]:
        """Like `create`, and compressed if the name's suffix says so."""
        suffix = os.path.splitext(self.name)[1].lower()
        level = 6 if suffix == '.gz' else None  # xopen's own level for gzip favours speed over size.
        with self.create() as file, ExitStack() as stack:
            if suffix in COMPRESSIONS:
                file = stack.enter_context(xopen(file, 'wb', level, threads=0, format=suffix[1:]))
            yield file


def _takes_text(file: Any, name: str) -> bool:
    """Writing nothing also shows, before any work is done, whether the file can be written to."""
    try:
        try:
            file.write(b'')
        except TypeError:
            file.write('')
            return True
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} cannot be written to ({error}). Open it with mode 'wb'.") from error
    return False


class Parts:
    """A file for each rank that writes an output, in a hidden folder beside it. Their join may be kept in `scratch`."""

    def __init__(self, output: Output, run: str, world_size: int) -> None:
        if output.file is not None and world_size > 1:
            raise ValueError(f'{world_size} ranks cannot write to one open file. Pass a path or a URL.')
        if output.file is not None or (output.url is not None and world_size == 1):
            output = Output(Path(tempfile.gettempdir(), 'bucketdata'))
        parent, name = posixpath.split(output.path)
        self._output, self._url, self._world_size = output, output.url or Url('file:///', None), world_size
        self._folder, self.scratch = f'{parent}/.{name}.{run}.parts', None if output.url else parent

    def create(self, rank: int) -> AbstractContextManager[IO[bytes]]:
        """A rank's part, which appears once it is complete."""
        part = copy.copy(self._output)
        part.path = f'{self._folder}/{rank}'
        if part.url is None:
            os.makedirs(self._folder, exist_ok=True)
        with suppress(FileNotFoundError), self._url.explaining('written'):
            self._url.fs.rm_file(part.path)
        return part.create()

    def claim(self) -> bool:
        """Whether all parts are complete, and this process is to merge them."""
        self._url.fs.invalidate_cache()
        if not all(self._url.fs.exists(f'{self._folder}/{rank}') for rank in range(self._world_size)):
            return False
        # An object store has no rename, so there two ranks that finish at once both write the same file.
        if self._output.url is None:
            try:
                self._folder = str(Path(self._folder).rename(f'{self._folder}.{uuid.uuid4().hex[:8]}'))
            except FileNotFoundError:
                return False
        return True

    def append_to(self, file: IO[bytes], rank: int) -> bool:
        """Copy a rank's part to the end of `file`. False if there is no such part."""
        with suppress(FileNotFoundError), self._url.explaining('read'):
            with self._url.fs.open(f'{self._folder}/{rank}') as part:
                shutil.copyfileobj(part, file)
            return True
        return False

    def remove(self) -> None:
        with suppress(OSError), self._url.explaining('removed'):
            self._url.fs.rm(self._folder, recursive=True)
