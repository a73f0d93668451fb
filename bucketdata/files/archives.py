"""A file's content, from under any compression, and out of a zip or tar archive that holds nothing else."""

import os
import posixpath
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from bucketdata.errors import FormatError

COMPRESSIONS = ('.gz', '.bz2', '.xz', '.zst')
ARCHIVES = ('.zip', '.tar', '.tgz')
_TAR_BUFFER = 1 << 16


@contextmanager
def open_content(path: Path, name: str) -> Iterator[tuple[IO[bytes], str]]:
    """The content and its name, which is that of an archive's member, or else `name`.

    A file's first bytes tell how it is packed. Its name is not trusted.
    """
    with ExitStack() as stack:
        with _explaining(name):
            file = _decompressed(_open_raw(path, name, stack), stack)
            start = file.peek(512)
            if start.startswith((b'PK\3\4', b'PK\5\6')):
                archive = stack.enter_context(zipfile.ZipFile(file))
                member = _only_member((each.filename for each in archive.infolist() if not each.is_dir()), 'zip', name)
                file = _decompressed(stack.enter_context(archive.open(member)), stack)
                name = member
            elif start[257:265] in (b'ustar\x0000', b'ustar  \0'):
                # The tar is opened a second time to read its member, since not every decompressor can seek.
                member = _only_member((each.name for each in _tar(file, stack) if each.isfile()), 'tar', name)
                tar = _tar(_decompressed(_open_raw(path, name, stack), stack), stack)
                entry = next(each for each in tar if each.name == member)
                file = _decompressed(tar.extractfile(entry), stack)
                name = member
        yield file, name


def damaged(place: str, error: Exception) -> Exception:
    """What to raise in place of an error in unpacking.

    Each decompressor has its own class of error, so any that is not the system's or ours is taken for damage.
    """
    if getattr(error, 'errno', None) or isinstance(error, MemoryError | FormatError):
        return error
    return FormatError(
        f'{place}: the archive is truncated or damaged after this line ({error}). Download or copy it again.'
    )


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (explained := damaged(f'{name}:1', error)) is error:
            raise
        raise explained from error


def _open_raw(path: Path, name: str, stack: ExitStack) -> Any:
    # By descriptor, since xopen would trust a name's suffix.
    raw = stack.enter_context(open(os.open(path, os.O_RDONLY | getattr(os, 'O_BINARY', 0)), 'rb'))  # noqa: SIM115
    if name.partition('::')[0].lower().endswith(COMPRESSIONS) and (size := len(raw.peek(10))) < 9:
        raise FormatError(f'{name}:1: the archive ends after {size} bytes. Download or copy it again.')
    return raw


def _decompressed(file: Any, stack: ExitStack) -> Any:
    start = file.peek(10)
    # xopen takes any text that starts with BZh for bzip2.
    is_bzip2 = start.startswith(b'BZh') and start[4:10] in (b'1AY&SY', b'\x17rE8P\x90')
    if is_bzip2 or start.startswith((b'\x1f\x8b', b'\xfd7zXZ', b'\x28\xb5\x2f\xfd')):
        return stack.enter_context(xopen(file, 'rb', threads=0))
    # Zstandard may start with a frame that is to be skipped, as all that pzstd writes does.
    if start[1:4] == b'\x2a\x4d\x18' and start[0] >> 4 == 5:
        return stack.enter_context(xopen(file, 'rb', threads=0, format='zst'))
    return file


def _tar(file: IO[bytes], stack: ExitStack) -> tarfile.TarFile:
    return stack.enter_context(tarfile.open(fileobj=file, mode='r|', bufsize=_TAR_BUFFER))


def _only_member(members: Iterable[str], kind: str, name: str) -> str:
    """Hidden files, which macOS adds to an archive, do not count."""
    found = list(islice((member for member in members if not posixpath.basename(member).startswith('.')), 5))
    if len(found) == 1:
        return found[0]
    if '[Content_Types].xml' in found or 'mimetype' in found or any(each.startswith('xl/') for each in found):
        raise FormatError(f'{name}:1: this is a spreadsheet or a document. Save it as CSV or as text.')
    if not found:
        raise FormatError(f'{name}:1: the archive holds no file. Download or copy it again.')
    # fsspec tells a tar's compression by the last suffix, and does not know this one.
    options = " with storage_options={'tar': {'compression': 'gzip'}}" if name.lower().endswith('.tgz') else ''
    raise FormatError(
        f'{name}:1: the archive holds several files, such as {", ".join(found)}. '
        f"Name one as '{kind}://{found[0]}::{name}'{options}, or several by a pattern in its place."
    )
