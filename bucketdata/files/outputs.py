"""Files that appear whole or not at all."""

import codecs
import errno
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, BinaryIO

from xopen import xopen

from bucketdata.files.archives import COMPRESSIONS
from bucketdata.files.fetching import Url
from bucketdata.files.paths import is_open_file, local_name
from bucketdata.files.remote import name_of
from bucketdata.files.urls import is_url

_CANNOT_RENAME = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EXDEV)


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
        _replace(temporary, path)
    finally:
        # A mount that refuses this must not hide the first error.
        with suppress(OSError):
            temporary.unlink()


def _replace(temporary: Path, path: Path) -> None:
    try:
        os.replace(temporary, path)
    except OSError as error:
        if error.errno not in _CANNOT_RENAME:
            raise
        message = (
            f'{error.strerror}: this file system cannot rename a file, so nothing can appear on it whole. '
            "Write to another disk or, for a mounted bucket, to the bucket's own URL, such as s3://bucket/name"
        )
        raise OSError(error.errno, message, str(path)) from error


class Output:
    """Where a file is written: a local `path`, a `path` under a `url`, or a `file` that the user has opened."""

    def __init__(self, target: Any, storage_options: Mapping[str, Any] | None = None) -> None:
        self.url = Url(target, storage_options) if is_url(target) else None
        self.storage_options = storage_options
        # For aligned files, the output of each key. This one is then the last of them.
        self.by_key: dict[str, Output] = {}
        self.file: Any = target if is_open_file(target) else None
        if self.url is not None:
            self.name = self.url.name
            self.path = self.url.path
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
        # Not a NamedTemporaryFile, which Windows lets nobody else open.
        with tempfile.TemporaryDirectory(prefix='bucketdata-') as folder, open(Path(folder, 'draft'), 'w+b') as draft:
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
def create_together(outputs: Sequence[Output]) -> Iterator[list[IO[bytes]]]:
    """A file for each output, compressed if its suffix says so. None appears until all are on disk."""
    with ExitStack() as created:
        drafts = [created.enter_context(output.create()) for output in outputs]
        with ExitStack() as compressing:
            files = []
            for output, file in zip(outputs, drafts, strict=True):
                suffix = os.path.splitext(output.name)[1].lower()
                if suffix in COMPRESSIONS:
                    level = 6 if suffix == '.gz' else None  # xopen's own level for gzip favours speed over size.
                    file = compressing.enter_context(xopen(file, 'wb', level, threads=0, format=suffix[1:]))
                files.append(file)
            yield files
        # The last is the first to be closed, which syncs it before any appears.
        for draft in drafts[:-1]:
            draft.flush()
            os.fsync(draft.fileno())


def _takes_text(file: Any, name: str) -> bool:
    """Whether the file takes `str` and not bytes. Raises, before any work is done, if it cannot be written to."""
    try:
        try:
            file.write(b'')
        except TypeError:
            file.write('')
            return True
    except (OSError, ValueError) as error:
        raise ValueError(f"{name} cannot be written to ({error}). Open it with mode 'wb'.") from error
    return False
