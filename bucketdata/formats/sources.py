"""Cuts a source into pieces that end at sentence boundaries, so that each can be parsed alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from bucketdata.errors import FormatError
from bucketdata.formats.reader import MAX_SENTENCE_BYTES, TOO_LONG, Reader
from bucketdata.streams import open_text

CHUNK_BYTES = 1 << 23
_HEAD_BYTES = 1 << 16


@dataclass(frozen=True)
class Piece:
    """Some of file number `file`: either `data`, or a byte range that whoever parses it reads."""

    reader: Reader
    file: int = 0
    encoding: str = 'utf-8'
    has_mark: bool = False
    data: bytes = b''
    extent: tuple[Path, int, int] | None = None

    def text(self) -> bytes:
        if self.extent is None:
            return self.data
        path, start, stop = self.extent
        with open(path, 'rb') as file:
            file.seek(start)
            return file.read(stop - start)


@dataclass(frozen=True)
class Source:
    """`names` are what errors call the files. `options` is what decides the pieces besides the reader and the bytes."""

    reader: Reader
    names: list[str]
    pieces: Callable[[], Iterator[Piece]]
    paths: list[Path] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)

    def estimated_pieces(self) -> int | None:
        """Close enough for a progress bar and for choosing a pool; `None` where the size says too little."""
        total = 0
        for path in self.paths:
            if not self.reader.textual or self.options.get('sentence_per_line'):
                return None
            with open_text(path, self.options['encoding']) as stream:
                if not stream.is_plain:
                    return None
            total += path.stat().st_size // CHUNK_BYTES + 1
        return total


def file_pieces(path: Path, number: int, reader: Reader, encoding: str) -> Iterator[Piece]:
    with open_text(path, encoding) as stream:
        head = b''
        while len(head) < _HEAD_BYTES and (block := stream.read(_HEAD_BYTES)):
            head += block
        piece = Piece(reader.for_file(_whole_lines(head), str(path)), number, stream.encoding, stream.mark_size > 0)
        if stream.is_plain:
            for start, stop in _ranges(stream.file, stream.mark_size, reader, str(path)):
                yield replace(piece, extent=(path.absolute(), start, stop))
        else:
            for data in _cut_stream(head, stream.read, reader, str(path)):
                yield replace(piece, data=data)


def text_pieces(entries: Iterable[bytes], number: int, reader: Reader, name: str) -> Iterator[Piece]:
    """Pieces of sentences that were spelled out in the format, each with the gap that follows it."""
    batch: list[bytes] = []
    size, own = 0, None
    for entry in entries:
        batch.append(entry)
        size += len(entry)
        if size >= CHUNK_BYTES:
            data, batch, size = b''.join(batch), [], 0
            own = own or reader.for_file(_whole_lines(data), name)
            yield Piece(own, number, data=data)
    data = b''.join(batch)
    yield Piece(own or reader.for_file(_whole_lines(data), name), number, data=data)


def _whole_lines(text: bytes) -> bytes:
    return text if len(text) < _HEAD_BYTES else text[: text.rfind(b'\n', 0, _HEAD_BYTES) + 1 or _HEAD_BYTES]


def _ranges(file: IO[bytes], start: int, reader: Reader, name: str) -> Iterator[tuple[int, int]]:
    size = file.seek(0, 2)
    while True:
        file.seek(start + CHUNK_BYTES)
        window, match = b'', None
        while match is None and (block := file.read(len(window) + 4096)):
            window += block
            match = reader.boundary.search(window)
            if match is None and len(window) > MAX_SENTENCE_BYTES:
                file.seek(0)
                line = 1 + sum(file.read(min(1 << 20, start - at)).count(b'\n') for at in range(0, start, 1 << 20))
                raise _endless(file.read(CHUNK_BYTES), line, reader, name)
        stop = size if match is None else start + CHUNK_BYTES + match.end()
        yield start, stop
        if stop >= size:
            return
        start = stop


def _cut_stream(head: bytes, read: Callable[[int], bytes], reader: Reader, name: str) -> Iterator[bytes]:
    buffer, line = bytearray(head), 1
    while True:
        if match := reader.boundary.search(buffer, CHUNK_BYTES):
            data = bytes(buffer[: match.end()])
            del match, buffer[: len(data)]
            line += data.count(b'\n')
            yield data
        elif len(buffer) > CHUNK_BYTES + MAX_SENTENCE_BYTES:
            raise _endless(bytes(buffer[:CHUNK_BYTES]), line, reader, name)
        elif block := read(1 << 20):
            buffer += block
        else:
            if buffer or line == 1:
                yield bytes(buffer)
            return


def _endless(text: bytes, line: int, reader: Reader, name: str) -> FormatError:
    """The error for a sentence that starts in `text`, whose first line is `line`, and does not end."""
    start = max((match.end() for match in reader.boundary.finditer(text)), default=0)
    line += text.count(b'\n', 0, start)
    return FormatError(f'{name}:{line}: {TOO_LONG}')
