"""Text files as UTF-8 bytes, whatever their compression and encoding."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import IO, Any

from bucketdata.errors import FormatError

COMPRESSIONS: dict[str, Callable[..., Any]] = {'.gz': gzip.open, '.bz2': bz2.open, '.xz': lzma.open}
# Longest first: the UTF-32 mark begins with the UTF-16 one.
_MARKS = {
    codecs.BOM_UTF32_LE: 'utf-32-le',
    codecs.BOM_UTF32_BE: 'utf-32-be',
    codecs.BOM_UTF8: 'utf-8',
    codecs.BOM_UTF16_LE: 'utf-16-le',
    codecs.BOM_UTF16_BE: 'utf-16-be',
}
_READ_SIZE = 1 << 20


def content_suffix(path: Path) -> str:
    """The lower-cased suffix, under that of any compression."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _compression_of(start: bytes) -> str | None:
    if start.startswith(b'BZh') and start[4:10] in (b'1AY&SY', b'\x17rE8P\x90'):
        return '.bz2'
    return '.gz' if start.startswith(b'\x1f\x8b') else '.xz' if start.startswith(b'\xfd7zXZ') else None


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Compression is told from the first bytes, not from the name."""
    with open(path, 'rb') as file:
        start = file.peek(10)
        if compression := _compression_of(start):
            with COMPRESSIONS[compression](file) as decompressed:
                yield decompressed
        elif path.suffix.lower() in COMPRESSIONS and len(start) < 10:
            raise FormatError(f'{path}:1: the archive ends after {len(start)} bytes. Download or copy it again.')
        else:
            yield file


class TextStream:
    """Reads a file as UTF-8. A byte-order mark decides the encoding, and is left out."""

    def __init__(self, path: Path, file: IO[bytes], encoding: str) -> None:
        self.path, self.file, self.line = path, file, 1
        self._pending = self._read_raw(4)
        self._mark = next((mark for mark in _MARKS if self._pending.startswith(mark)), b'')
        self._pending = self._pending[len(self._mark) :]
        self.encoding = _MARKS[self._mark] if self._mark else _canonical(encoding)
        self._decoder = None if self.encoding == 'utf-8' else codecs.getincrementaldecoder(self.encoding)()
        if self._decoder is None and b'\0' in self._pending:
            raise FormatError(f"{path}:1: found NUL bytes. If this is UTF-16 text, pass encoding='utf-16-le'.")

    @property
    def mark_size(self) -> int:
        return len(self._mark)

    @property
    def is_plain(self) -> bool:
        """Whether the file's own bytes are the text, so that it can be read by ranges."""
        return self._decoder is None and type(self.file) is BufferedReader and self.file.seekable()

    def read(self, size: int = _READ_SIZE) -> bytes:
        """About `size` bytes, and none only at the end."""
        raw, self._pending = self._pending + self._read_raw(size), b''
        text = raw
        if self._decoder is not None:
            try:
                text = self._decoder.decode(raw, final=not raw).encode()
            except UnicodeDecodeError as error:
                line = self.line + error.object[: error.start].decode(self.encoding, 'replace').count('\n')
                raise FormatError(
                    f'{self.path}:{line}: the bytes {error.object[error.start : error.end]!r} are not '
                    f"{self.encoding}. Pass the file's encoding as encoding=."
                ) from error
        self.line += text.count(b'\n')
        return text if text or not raw else self.read(size)

    def lines(self, limit: int) -> Iterator[tuple[int, str]]:
        """Numbered lines, split at line feeds only, without their ends."""
        rest, number = b'', 0
        while True:
            block = self.read()
            *lines, rest = (rest + block).split(b'\n') if block else (rest, b'')
            for line in (*lines, rest):
                if len(line) > limit:
                    number += 1 + (*lines, rest).index(line)
                    raise FormatError(
                        f'{self.path}:{number}: the line exceeds {limit:,} bytes. Is this the right file?'
                    )
            for line in lines:
                number += 1
                try:
                    yield number, line.rstrip(b'\r').decode()
                except UnicodeDecodeError as error:
                    raise FormatError(f'{self.path}:{number}: {not_utf8(error)}') from error
            if not block:
                return

    def _read_raw(self, size: int) -> bytes:
        try:
            return self.file.read(size)
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if getattr(error, 'errno', None):
                raise
            raise FormatError(
                f'{self.path}:{self.line}: the archive is truncated or damaged after this line ({error}). '
                'Download or copy it again.'
            ) from error


@contextmanager
def open_text(path: Path, encoding: str = 'utf-8') -> Iterator[TextStream]:
    with open_decompressed(path) as file:
        yield TextStream(path, file, encoding)


def not_utf8(error: UnicodeDecodeError) -> str:
    found = error.object[max(error.start - 12, 0) : error.end + 12]
    return f"found bytes that are not UTF-8 in {found!r}. Pass the file's encoding, such as encoding='latin-1'."


def _canonical(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name
    except LookupError:
        raise ValueError(f"Unknown encoding {encoding!r}. Use a Python codec's name, such as 'latin-1'.") from None
    # These codecs add a mark when they write, and this file has none.
    return {'utf-8-sig': 'utf-8', 'utf-16': 'utf-16-le', 'utf-32': 'utf-32-le'}.get(name, name)
