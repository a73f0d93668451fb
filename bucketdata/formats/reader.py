"""What a built-in format implements: a reader that parses chunks and renders edited sentences."""

from __future__ import annotations

import codecs
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar, NamedTuple

from bucketdata.errors import FormatError
from bucketdata.formats.chunk import Chunk, Fault, Findings

MAX_LINE_BYTES = 1 << 20
MAX_SENTENCE_BYTES = 1 << 24
MAX_SENTENCE_TOKENS = 100_000
MAX_FAULTS_PER_CHUNK = 10_000
TOO_LONG = (
    f'the sentence exceeds {MAX_SENTENCE_TOKENS:,} tokens or {MAX_SENTENCE_BYTES >> 20} MiB. '
    'Are the breaks between sentences missing, or is this another format?'
)

# What a field needs of a column, such as ('heads', 'HEAD').
Demand = Sequence[str]
READERS: dict[str, type[Reader]] = {}


class Objection(NamedTuple):
    """A sentence that does not meet a demand. `line` counts from the sentence's first."""

    row: int
    line: int
    message: str


class Stretch(NamedTuple):
    """A chunk to write, with the output of its changed rows, and what its file was like."""

    reader: Reader
    chunk: Chunk
    patches: Mapping[int, bytes]
    file: int
    encoding: str
    has_mark: bool


@dataclass(frozen=True)
class Reader(ABC):
    """Plain options, and what the head of one file showed. A reader knows no fields, so one parse serves any.

    With `skip`, faulty sentences are left out, and so are those that do not meet `demands`.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]]
    # A chunk may end where a match ends.
    boundary: ClassVar[re.Pattern[bytes]]
    # The line feeds between two sentences.
    gap: ClassVar[int]
    # Whether a chunk's `text` is the source's own.
    textual: ClassVar[bool] = True
    # Whether `parse` spends its time outside the interpreter.
    vectorised: ClassVar[bool] = False

    skip: bool = False
    demands: Sequence[Demand] = ()

    def __init_subclass__(cls) -> None:
        if 'name' in vars(cls):
            READERS[cls.name] = cls

    def for_file(self, head: bytes, name: str) -> Reader:
        """This reader with what `head` shows of its file. A later chunk does not describe itself."""
        return self

    def read(self, text: bytes, wanted: Collection[str] | None = None) -> tuple[Chunk, Findings]:
        chunk, findings = self.parse(text, wanted)
        chunk.complete = wanted is None
        objections = {objection.row: objection for demand in self.demands for objection in self.audit(chunk, demand)}
        for row, line, message in sorted(objections.values())[:MAX_FAULTS_PER_CHUNK]:
            findings.faults.append(Fault(self.first_line(chunk, row) + line, message))
        findings.n_faulty += len(objections)
        findings.faults.sort(key=lambda fault: fault.line)
        return chunk.without(list(objections)), findings

    @abstractmethod
    def parse(self, text: bytes, wanted: Collection[str] | None) -> tuple[Chunk, Findings]:
        """The sound sentences of `text`, with at least the `wanted` columns, or all."""

    @abstractmethod
    def render(self, excerpt: str, edits: Mapping[str, Any]) -> str:
        """A sentence's text with new values in some columns. Raises `ValueError` for one that breaks the format."""

    def audit(self, chunk: Chunk, demand: Demand) -> Iterator[Objection]:
        return iter(())

    def lacks(self, column: str) -> str | None:
        """Why this file cannot have that column, if so."""
        return None

    def stores(self, column: str) -> bool:
        """Whether a complete chunk may have that column."""
        return self.lacks(column) is None

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        if column in chunk.columns:
            return chunk.columns[column].cell(row)
        return ('_',) * int(chunk.lengths[row])

    def excerpt(self, chunk: Chunk, row: int) -> str:
        return chunk.excerpt(row)

    def first_line(self, chunk: Chunk, row: int) -> int:
        return chunk.text[: int(chunk.starts[row])].count(b'\n')

    def display(self, text: str) -> str:
        """`str(sentence)`, which a line feed should turn into a complete entry of a file."""
        return text.replace('\r\n', '\n') + '\n' * (self.gap - 1)

    def patch(self, chunk: Chunk, row: int, edits: Mapping[str, Any]) -> bytes:
        return self.render(self.excerpt(chunk, row), edits).encode()

    def write(self, file: IO[bytes], suffix: str, stretches: Iterable[Stretch]) -> None:
        """Copy the source, but for patched sentences. Several files become one, in the encoding of the first."""
        encoder, previous_file, tail = None, 0, b''
        for _, chunk, patches, number, encoding, has_mark in stretches:
            text, position, parts = chunk.text[:], 0, []
            if encoder is None:
                encoder, output_encoding = codecs.getincrementalencoder(encoding)(), encoding
                parts.append(codecs.BOM_UTF8 * has_mark)
            elif number != previous_file and tail.strip():
                parts.append(b'\n' * (self.gap - tail[len(tail.rstrip()) :].count(b'\n')))
            for row in sorted(patches):
                parts += text[position : int(chunk.starts[row])], patches[row]
                position = int(chunk.stops[row])
            data = b''.join([*parts, text[position:]])
            previous_file, tail = number, (tail + data[-256:])[-256:]
            try:
                file.write(data if output_encoding == 'utf-8' else encoder.encode(data.decode()))
            except UnicodeEncodeError as error:
                raise FormatError(
                    f"{error.object[error.start : error.end]!r} cannot be written in the source's encoding, "
                    f'{output_encoding}. Convert the source to UTF-8.'
                ) from error


def plain_values(value: Any) -> Any:
    """Tensors and arrays as lists and numbers, also inside a list."""
    if hasattr(value, 'tolist'):
        return value.tolist()
    return [plain_values(item) for item in value] if isinstance(value, list | tuple) else value


def shorten(text: bytes | str, limit: int = 60) -> str:
    """Some text, quoted for a message."""
    text = text[: 4 * limit].decode(errors='replace') if isinstance(text, bytes) else text
    return repr(text if len(text) <= limit else text[:limit] + '…')
