"""A source, cut into blocks that end at sentence boundaries, so that each can be parsed alone."""

import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from bucketdata.arrays.interned import TextColumn
from bucketdata.errors import FormatError
from bucketdata.files.nfs import refresh
from bucketdata.files.reading import (
    HEAD_BYTES,
    LONE_CARRIAGE_RETURN,
    File,
    TextStream,
    has_returns_alone,
    open_bytes,
    open_text,
)
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.cutting import cut_by_parsing, cut_stream, ranges
from bucketdata.sources.format import Check, Format, TableFormat
from bucketdata.sources.limits import MAX_FAULTS_PER_CHUNK, UNSKIPPABLE
from bucketdata.support.checksums import Sum, crcs_by_name

CHUNK_BYTES = 1 << 23
FAULTS_SHOWN = 5
IN_MEMORY = '<sentences>'
# A sentence's place among all that its chunk found, its line there, the column concerned, and a message.
PlacedDoubt = tuple[int, int, str | None, str]
# A block of any size takes about as long to parse as this many bytes of a large one.
_LEAST_WEIGHT = 1 << 15


class Spelled(bytes):
    """A sentence's text, with the `cells` of further columns that the text does not hold."""

    cells: Mapping[str, Sequence[str]]

    def __new__(cls, text: bytes, cells: Mapping[str, Sequence[str]]) -> 'Spelled':
        spelled = super().__new__(cls, text)
        spelled.cells = cells
        return spelled


@dataclass(frozen=True)
class Origin:
    """The file that a block is from: its number in the source, its encoding, and the format as its head settled it."""

    format: Format
    file: int
    encoding: str = 'utf-8'
    has_mark: bool = False


@dataclass
class ChunkInfo:
    """What is known of a chunk without opening it.

    Where they were computed, `adler` is its text's Adler-32 and length, and `sums` are the CRCs of a table's content.
    """

    origin: Origin
    n_sentences: int
    n_lines: int
    n_found: int
    n_faulty: int
    faults: Sequence[tuple[int, str]]
    left_out: dict[str, int]
    attributes: dict[str, Any]
    adler: Sum | None = None
    sums: Mapping[str, Sum] | None = None
    doubts: Sequence[PlacedDoubt] | None = None
    # `Source.place` sets the rest: its number in the source, its file's name, its first line there, and how many
    # sentences the source and that file have before it.
    number: int = 0
    name: str = ''
    first_line: int = 1
    first_index: int = 0
    first_in_file: int = 0
    # Each sentence's line in the file, where the chunk's text is not the file's own.
    sentence_lines: Sequence[int] | None = None
    is_plain: bool = False

    def line(self, number: int, line: int) -> int:
        """The line in the file, for a sentence's place among those found, and a line counted from 0 in the chunk."""
        return (
            self.first_line + line if self.sentence_lines is None else self.sentence_lines[self.first_in_file + number]
        )

    def messages(self) -> list[str]:
        return [f'{self.name}:{self.first_line + line}: {message}' for line, message in self.faults]


@dataclass(frozen=True)
class Block:
    """Some of a file: its bytes, or their range for whoever parses it to read. Sentences that fail `checks` are out."""

    origin: Origin
    checks: Sequence[Check]
    data: bytes | tuple[Path, int, int]
    opens_file: bool = False
    # What other kind of file the head of this one looks like.
    guess: str | None = None
    # By column, the cells that came with the sentences, each under the place in `data` where its sentence ends.
    cells: Mapping[str, Mapping[int, Sequence[str]]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.data) if isinstance(self.data, bytes) else self.data[2] - self.data[1]

    def parse(self, wanted: Collection[str] | None = None) -> tuple[Chunk, ChunkInfo]:
        format = self.origin.format
        text = self._read()
        chunk = format.parse_chunk(text, wanted)
        for name, by_stop in self.cells.items():
            places = zip(chunk.stops.tolist(), chunk.lengths.tolist(), strict=True)
            chunk.columns[name] = TextColumn.of_cells([by_stop.get(stop, ['_'] * length) for stop, length in places])
        failed = {row: (line, message) for check in self.checks for row, line, message in format.check(chunk, check)}
        faults = list(chunk.faults)
        if failed:
            firsts = format._first_line_numbers(chunk).tolist()
            faults += [(firsts[row] + line, why) for row, (line, why) in sorted(failed.items())[:MAX_FAULTS_PER_CHUNK]]
        faults.sort(key=lambda fault: (UNSKIPPABLE not in fault[1], fault[0]))
        n_lines = chunk.n_lines or text.count(b'\n') if format._is_text else chunk.n_found
        counts = len(chunk) - len(failed), n_lines, chunk.n_found, chunk.n_faulty + len(failed)
        chunk = chunk.without(failed)
        doubts = doubts_of(format, chunk, self.opens_file)
        if self.guess and faults:
            faults[0] = faults[0][0], f'{faults[0][1]} The file {self.guess}'
        elif self.guess and len(chunk):
            doubts.insert(0, (0, 0, None, f'the file {self.guess}'))
        return chunk, ChunkInfo(self.origin, *counts, faults, chunk.left_out, chunk.attributes, doubts=doubts)

    def _read(self) -> bytes:
        if isinstance(self.data, bytes):
            return self.data
        refresh(self.data[0])  # A worker may be on another machine.
        with open(self.data[0], 'rb') as file:
            file.seek(self.data[1])
            return file.read(len(self))


@dataclass(frozen=True)
class Source:
    """Files, or sentences given in Python, and how to read them.

    With `skip`, faulty sentences are left out, and so are those that fail `checks`. Where the format's text is not a
    file's own, `spelled` gives it by the file's number, and `sentence_lines` may say where each sentence came from.
    `options` is whatever else decides the blocks. `warnings` are for the user, and a `remedy` follows any fault.
    `plain` numbers the files that are plain text.
    """

    format: Format
    files: Sequence[File]
    encoding: str = 'utf-8'
    skip: bool = False
    checks: Sequence[Check] = ()
    spelled: Mapping[int, Callable[[], Iterable[bytes]]] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    sentence_lines: Mapping[int, Sequence[int]] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    remedy: str = ''
    plain: Collection[int] = ()

    @property
    def names(self) -> list[str]:
        return [file.name for file in self.files] or [IN_MEMORY]

    @property
    def name(self) -> str:
        return f'{self.names[0]} and others' if len(self.files) > 1 else self.names[0]

    def blocks(self) -> Iterator[Block]:
        for number, name in enumerate(self.names):
            if not self.format._is_text:
                tables = self.spelled[number]() if self.spelled else self._cut_table(self.files[number])
                yield from (Block(Origin(self.format, number), self.checks, data) for data in tables)
            elif number in self.spelled:
                origin = None
                for data, cells in _in_blocks(self.spelled[number]()):
                    origin = origin or Origin(self._settled(data, name), number)
                    yield Block(origin, self.checks, data, cells=cells)
            else:
                with open_text(self.files[number], self.encoding) as stream:
                    yield from self._cut_text(stream, number)

    def estimated_shards(self) -> int | None:
        """Close enough for a progress bar and for choosing a pool; `None` where the size says too little."""
        if self.spelled or not self.format._is_text:
            return None
        with open_text(self.files[0], self.encoding) as stream:
            if not stream.is_verbatim:
                return None
        return sum(max(file.path.stat().st_size, _LEAST_WEIGHT) for file in self.files) // CHUNK_BYTES + 1

    def place(self, info: ChunkInfo, previous: ChunkInfo | None) -> ChunkInfo:
        """Tell a chunk where it lies, given the one before it. Raises its first fault, unless faults are skipped."""
        info.name = self.files[info.origin.file].name if self.files else IN_MEMORY
        info.sentence_lines = self.sentence_lines.get(info.origin.file) if self.files else range(1, sys.maxsize)
        info.is_plain = info.origin.file in self.plain
        if previous is not None:
            info.number = previous.number + 1
            info.first_index = previous.first_index + previous.n_found
            if previous.origin.file == info.origin.file:
                info.first_line = previous.first_line + previous.n_lines
                info.first_in_file = previous.first_in_file + previous.n_found
        if info.faults and (not self.skip or UNSKIPPABLE in info.faults[0][1]):
            raise FormatError(f'{info.messages()[0]} {self.remedy}'.rstrip())
        return info

    def _cut_text(self, stream: TextStream, number: int) -> Iterator[Block]:
        head = b''
        while len(head) < HEAD_BYTES and (more := stream.read(HEAD_BYTES)):
            head += more
        origin = Origin(self._settled(head, stream.name), number, stream.encoding, stream.mark_size > 0)
        blocks = _block_data(head, stream, origin.format, self.files[number].path.absolute(), self.skip)
        yield Block(origin, self.checks, next(blocks), opens_file=True, guess=self.format._guess_foreign(head))
        yield from (Block(origin, self.checks, data) for data in blocks)

    def _cut_table(self, file: File) -> Iterator[bytes]:
        with open_bytes(file) as opened:
            try:
                yield from cast(TableFormat, self.format).cut(opened)
            except ValueError as error:
                raise FormatError(f'{file.name}:1: {error}') from error

    def _settled(self, text: bytes, name: str) -> Format:
        head = text if len(text) < HEAD_BYTES else text[: text.rfind(b'\n', 0, HEAD_BYTES) + 1 or HEAD_BYTES]
        try:
            return self.format.for_file(head)
        except ValueError as error:
            if has_returns_alone(head) and not self.format._takes_returns:
                raise FormatError(f'{name}:1: {LONE_CARRIAGE_RETURN}') from error
            guess = self.format._guess_foreign(head)
            raise FormatError(f'{name}:1: {error}' + (f' The file {guess}' if guess else '')) from error


def in_shards(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """The blocks in runs, so that small ones share a shard."""
    run = []
    weight = 0
    for block in blocks:
        run.append(block)
        weight += max(len(block), _LEAST_WEIGHT)
        if weight >= CHUNK_BYTES:
            yield run
            run = []
            weight = 0
    if run:
        yield run


def doubts_of(format: Format, chunk: Chunk, opens_file: bool) -> list[PlacedDoubt]:
    doubts = list(format.doubts(chunk, opens_file))
    firsts = format._first_line_numbers(chunk) if doubts else ()
    return [(int(chunk.numbers[row]), int(firsts[row]) + line, column, why) for row, line, column, why in doubts]


def adler_of(chunk: Chunk) -> Sum:
    return zlib.adler32(chunk.text[:]), len(chunk.text)


def table_sums(format: Format, chunk: Chunk) -> dict[str, Sum]:
    return crcs_by_name(cast(TableFormat, format)._content(chunk))


def _block_data(
    head: bytes, stream: TextStream, format: Format, path: Path, skip: bool
) -> Iterator[bytes | tuple[Path, int, int]]:
    if format.boundary is None:
        return cut_by_parsing(head, stream, format, CHUNK_BYTES, skip)
    if stream.is_verbatim:
        return ((path, start, stop) for start, stop in ranges(stream, format, CHUNK_BYTES))
    return cut_stream(head, stream, format, CHUNK_BYTES)


def _in_blocks(sentences: Iterable[bytes]) -> Iterator[tuple[bytes, dict[str, dict[int, Sequence[str]]]]]:
    block = bytearray()
    cells: dict[str, dict[int, Sequence[str]]] = {}
    for sentence in sentences:
        for name, cell in sentence.cells.items() if isinstance(sentence, Spelled) else ():
            cells.setdefault(name, {})[len(block) + len(sentence.rstrip())] = cell
        block += sentence
        if len(block) >= CHUNK_BYTES:
            yield bytes(block), cells
            block.clear()
            cells = {}
    yield bytes(block), cells
