"""Local files as UTF-8 bytes, whatever their compression and encoding."""

import codecs
import io
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from bucketdata.errors import FormatError
from bucketdata.files.archives import ARCHIVES, COMPRESSIONS, damaged, open_content

READ_SIZE = 1 << 20
# What a file holds is judged by so much of it.
HEAD_BYTES = 1 << 16
LONE_CARRIAGE_RETURN = 'found a carriage return inside the line. Convert the line ends to LF or CRLF.'
# How some files start that users take for a corpus. Their errors would blame the encoding.
_NOT_TEXT = {
    (b'\xd0\xcf\x11\xe0',): 'an old Excel spreadsheet or a document. Save it as CSV or as text',
    (b'x\x01', b'x\x9c', b'x\xda'): "compressed with zlib, as spaCy's DocBin is. Convert it to JSON Lines",
    (b'\x80\x02', b'\x80\x03', b'\x80\x04', b'\x80\x05'): 'a pickle. Load it, and pass its sentences',
    (b'\x93NUM',): 'a NumPy array. Load it, and pass its sentences',
}


@dataclass(frozen=True)
class File:
    """`name` is what messages call the file. `path` is where its bytes are, which for a URL is a copy."""

    name: str
    path: Path
    # For the copy of an open file, what that gave: `bytes`, or `str`, so that the copy is UTF-8.
    opened_as: type | None = None


def content_suffix(name: str) -> str:
    """The lower-cased suffix, under that of any compression."""
    stem, suffix = os.path.splitext(name.partition('::')[0].lower())
    return os.path.splitext(stem)[1] if suffix in COMPRESSIONS else suffix


def member_suffix(file: File) -> str:
    """The `content_suffix` of a file or, if its name is an archive's, of the one file in it."""
    if content_suffix(file.name) not in ARCHIVES:
        return content_suffix(file.name)
    with open_content(file.path, file.name) as (_, name):
        return content_suffix(name)


def file_signature(path: Path) -> list[int]:
    """What any write to the file changes. A user can set the mtime back, but not the ctime."""
    # NFS asks the server for a file's attributes when it is opened, and may answer `stat` from memory.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextmanager
def unchanged(paths: Iterable[Path], error: type[Exception] = FormatError) -> Iterator[Callable[[], None]]:
    """Raise `error` if a file is written to during the block, also in place of the fault that this may have caused.

    Yields the check, for a block that must make it before its end.
    """
    before = {path: file_signature(path) for path in paths if path.is_file()}

    def check() -> None:
        for path, signature in before.items():
            if not path.is_file() or file_signature(path) != signature:
                raise error(f'{path} changed while it was being read. Try again once it is complete.')

    try:
        yield check
    except Exception:
        check()
        raise
    check()


@contextmanager
def open_bytes(file: File) -> Iterator[IO[bytes]]:
    with open_content(file.path, file.name) as (opened, _):
        yield opened


class TextStream:
    """Reads a file as UTF-8. A byte-order mark decides the encoding, and is left out."""

    def __init__(self, name: str, file: IO[bytes], encoding: str) -> None:
        self.name = name
        self.file = file
        self._line = 1
        start = self._read_raw(4)
        for starts, kind in _NOT_TEXT.items() if encoding == 'utf-8' else ():
            if start.startswith(starts):
                raise FormatError(f'{name}:1: this is not text, but {kind}.')
        detected = json.detect_encoding(start)
        has_mark = detected in ('utf-8-sig', 'utf-16', 'utf-32')
        self.encoding = _codec_without_bom(
            detected if has_mark else encoding, has_mark and not start.startswith(b'\xff')
        )
        self.mark_size = len('\ufeff'.encode(self.encoding)) if has_mark else 0
        self._pending = start[self.mark_size :]
        self._decoder = None if self.encoding == 'utf-8' else codecs.getincrementaldecoder(self.encoding)()
        if self._decoder is None and not has_mark and b'\0' in self._pending:
            raise FormatError(f"{name}:1: found NUL bytes. If this is UTF-16 text, pass encoding='utf-16-le'.")

    @property
    def is_verbatim(self) -> bool:
        """Whether the file's own bytes are the text, so that it can be read by ranges."""
        return self._decoder is None and isinstance(getattr(self.file, 'raw', None), io.FileIO) and self.file.seekable()

    def read(self, size: int = READ_SIZE) -> bytes:
        """About `size` bytes, and none only at the end."""
        raw = self._pending + self._read_raw(size)
        self._pending = b''
        try:
            text = raw if self._decoder is None else self._decoder.decode(raw, final=not raw).encode()
        except UnicodeDecodeError as error:
            line = self._line + error.object[: error.start].decode(self.encoding, 'replace').count('\n')
            raise FormatError(
                f'{self.name}:{line}: the bytes {error.object[error.start : error.end]!r} are not '
                f"{self.encoding}. Pass the file's encoding as encoding=."
            ) from error
        self._line += text.count(b'\n')
        return text if text or not raw else self.read(size)

    def byte_lines(self, limit: int) -> Iterator[tuple[int, bytes]]:
        """Numbered lines, split at line feeds only, without their ends."""
        rest = b''
        number = 0
        text = None
        while text != b'':
            text = self.read()
            *lines, rest = (rest + text).split(b'\n') if text or not rest else (rest, b'')
            for line in [*lines, rest] if len(rest) > limit else lines:
                number += 1
                if len(line) > limit and b'\r' in line.rstrip(b'\r'):
                    raise FormatError(f'{self.name}:{number}: {LONE_CARRIAGE_RETURN}')
                if len(line) > limit:
                    raise FormatError(f'{self.name}:{number}: the line exceeds {limit:,} bytes. Is it the right file?')
                yield number, line.rstrip(b'\r')

    def lines(self, limit: int) -> Iterator[tuple[int, str]]:
        for number, line in self.byte_lines(limit):
            try:
                yield number, line.decode()
            except UnicodeDecodeError as error:
                raise FormatError(f'{self.name}:{number}: {not_utf8(error)}') from error

    def _read_raw(self, size: int) -> bytes:
        try:
            return self.file.read(size)
        except Exception as error:
            raise damaged(f'{self.name}:{self._line}', error) from error.__cause__


@contextmanager
def open_text(file: File, encoding: str = 'utf-8') -> Iterator[TextStream]:
    if file.opened_as is str and _codec_without_bom(encoding) != 'utf-8':
        raise ValueError(f"{file.name} is open as text, so encoding= cannot apply. Open it with mode 'rb'.")
    with open_bytes(file) as opened:
        yield TextStream(file.name, opened, encoding)


def has_returns_alone(text: bytes) -> bool:
    """Whether carriage returns end the lines, as on old Macs, so that to a reader all of it is one line."""
    return b'\n' not in text.rstrip() and b'\r' in text.rstrip()


def not_utf8(error: UnicodeDecodeError) -> str:
    found = error.object[max(error.start - 12, 0) : error.end + 12]
    remedy = "Pass the file's encoding, such as encoding='cp1252', which Excel uses, or 'latin-1'."
    return f'found bytes that are not UTF-8 in {found!r}. {remedy}'


def _codec_without_bom(encoding: str, is_big_endian: bool = False) -> str:
    """The codec that writes this encoding without adding a byte-order mark."""
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}. Use a Python codec's name, such as 'latin-1'.") from None
    if name in ('utf-16', 'utf-32'):
        return f'{name}-be' if is_big_endian else f'{name}-le'
    return name.removesuffix('-sig')


def head_of(file: File, encoding: str) -> bytes:
    """The start of a text file, as UTF-8."""
    with open_text(file, encoding) as stream:
        return stream.read(HEAD_BYTES)
