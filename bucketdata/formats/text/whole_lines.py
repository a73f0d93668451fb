"""The format of `tokenizer=False`, in which a line is one string, just as it stands."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, not_utf8
from bucketdata.formats.text.format import TextFormat, out_of_step
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Doubt
from bucketdata.sources.limits import MAX_FAULTS_PER_CHUNK, MAX_LINE_BYTES
from bucketdata.support.checks import shorten


@dataclass(frozen=True)
class WholeLinesFormat(TextFormat):
    name = 'whole lines'
    vectorised = False
    # A line may hold tabs, but no carriage return.
    between_sides = b'\r\t'

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        places: list[tuple[int, int, int]] = []
        rows = []
        faults: list[tuple[int, str]] = []
        start = 0
        for number, line in enumerate(text.split(b'\n')):
            own = line.rstrip(b'\r')
            try:
                if own.strip():
                    rows.append(self._sides_of(own))
                    places.append((start, start + len(own), len(places) + len(faults)))
            except ValueError as error:
                faults.append((number, not_utf8(error) if isinstance(error, UnicodeDecodeError) else str(error)))
            start += len(line) + 1
        columns = {
            side: TextColumn._of_strings([row[position] for row in rows])
            for position, side in enumerate(self.sides)
            if wanted is None or side in wanted
        }
        starts, stops, numbers = np.array(places, np.int64).reshape(-1, 3).T
        lengths = np.ones(len(rows), np.int64)
        n_found = len(rows) + len(faults)
        return Chunk(
            text, starts, stops, numbers, lengths, columns, n_found, len(faults), faults[:MAX_FAULTS_PER_CHUNK]
        )

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        return chunk.columns[column].cell(row) if column in chunk.columns else ''

    def doubts(self, chunk: Chunk, opens_file: bool) -> Iterator[Doubt]:
        return iter(())

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        between = self.between_sides.decode()
        lines = dict(zip(self.sides, text.split(between), strict=False))
        lines |= {key: whole_line(value, key) for key, value in edits.items()}
        if not any(map(str.strip, lines.values())):
            raise ValueError('an empty line would not read back.')
        return between.join(lines.get(key, '') for key in self.keys)

    def _sides_of(self, line: bytes) -> list[str]:
        sides = line.split(self.between_sides) if len(self.sides) > 1 else [line]
        if len(sides) != len(self.sides) or any(b'\r' in side for side in sides):
            raise ValueError(LONE_CARRIAGE_RETURN)
        for name, side in zip(self.sides, sides, strict=True):
            if len(side) > MAX_LINE_BYTES:
                raise ValueError(f'the line exceeds {MAX_LINE_BYTES >> 20} MiB. Is this the right format?')
            if not side.strip():
                raise ValueError(out_of_step(name))
        return [side.decode() for side in sides]


def whole_line(value: Any, key: str) -> str:
    if not isinstance(value, str) or '\n' in value or '\r' in value or len(value.encode()) > MAX_LINE_BYTES:
        raise ValueError(
            f'with tokenizer=False, {key} needs a string of at most {MAX_LINE_BYTES >> 20} MiB without line breaks, '
            f'found {shorten(repr(value))}.'
        )
    return value
