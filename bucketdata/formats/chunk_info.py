"""What reading a piece tells about its chunk, and where in its file that chunk lies."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from bucketdata.errors import FormatError
from bucketdata.formats.chunk import Chunk, Fault, Findings
from bucketdata.formats.reader import Reader
from bucketdata.formats.sources import Piece

FAULTS_SHOWN = 5


@dataclass
class ChunkInfo:
    """What is known of a chunk without opening it. A manifest stores this."""

    reader: Reader
    file: int
    encoding: str
    has_mark: bool
    n_sentences: int
    findings: Findings
    # The text's Adler-32 and length, where they were computed.
    adler: tuple[int, int] | None = None

    def to_meta(self) -> dict[str, Any]:
        meta = asdict(self)
        meta['findings']['faults'] = self.findings.faults[:FAULTS_SHOWN]
        return meta

    @classmethod
    def from_meta(cls, meta: Mapping[str, Any], kind: type[Reader]) -> ChunkInfo:
        findings = Findings(**meta['findings'] | {'faults': [Fault(*fault) for fault in meta['findings']['faults']]})
        return cls(**{**meta, 'reader': kind(**meta['reader']), 'findings': findings})


def read_piece(piece: Piece, wanted: Collection[str] | None = None) -> tuple[Chunk, ChunkInfo]:
    chunk, findings = piece.reader.read(piece.text(), wanted)
    return chunk, ChunkInfo(piece.reader, piece.file, piece.encoding, piece.has_mark, len(chunk), findings)


class LineCounter:
    """Turns the line numbers of successive chunks into those of their files."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._next: Counter[int] = Counter()

    def advance(self, info: ChunkInfo) -> int:
        """The number of the chunk's first line."""
        first = self._next[info.file] + 1
        self._next[info.file] += info.findings.n_lines
        return first

    def faults(self, info: ChunkInfo) -> list[str]:
        first = self.advance(info)
        return [f'{self._names[info.file]}:{first + line}: {message}' for line, message in info.findings.faults]

    def raise_first_fault(self, info: ChunkInfo) -> None:
        faults = self.faults(info)
        if faults and not info.reader.skip:
            raise FormatError(faults[0])


def adler_of(chunk: Chunk) -> tuple[int, int]:
    return zlib.adler32(chunk.text[:]), len(chunk.text)
