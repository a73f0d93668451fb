"""Text columns: the raw cells of a corpus, as type ids and a table of the types."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from bucketdata.columns.arrays import Array, narrow, offsets_of, spread
from bucketdata.columns.strings import Strings, merge_tables

Kind = Literal['text', 'json', 'value', 'spans']
_TYPES_PER_BLOCK = 1 << 16


@dataclass(frozen=True, eq=False)
class TextColumn:
    """One column of one chunk. Its `kind` says what the entries of a sentence are.

    text: a string for each token. json: a JSON scalar for each token. value: one JSON value for the whole sentence.
    spans: the labels of a square chart of side `sides[row]`, each at its row and column in `corners`.
    """

    ids: Array
    offsets: Array
    types: Strings
    kind: Kind = 'text'
    corners: Array | None = None
    sides: Array | None = None

    @classmethod
    def of(cls, tokens: Sequence[str], lengths: Sequence[int] | Array, kind: Kind = 'text') -> TextColumn:
        """Intern the tokens of sentences that were split in Python."""
        numbers = {token: number for number, token in enumerate(dict.fromkeys(tokens))}
        ids = np.fromiter(map(numbers.__getitem__, tokens), np.int64, len(tokens))
        return cls(narrow(ids), offsets_of(lengths), Strings.of(numbers), kind)

    def cell(self, row: int) -> Any:
        start, stop = self.offsets[row : row + 2].tolist()
        return self._decode(self.types.take(self.ids[start:stop]), row)

    def cells(self, start: int, stop: int) -> Iterator[Any]:
        """The cells of a run of sentences, decoding each type once."""
        offsets = self.offsets[start : stop + 1]
        used, ids = np.unique(self.ids[offsets[0] : offsets[-1]], return_inverse=True)
        tokens = np.array(self.types.take(used), object)[ids].tolist()
        for row, (first, last) in enumerate(pairwise((offsets - offsets[0]).tolist()), start):
            yield self._decode(tokens[first:last], row)

    def select(self, rows: Array) -> TextColumn:
        """Those sentences only, without the types that no longer occur."""
        lengths = np.diff(self.offsets)[rows]
        entries = spread(self.offsets[rows], lengths)
        used, ids = np.unique(self.ids[entries], return_inverse=True)
        column = TextColumn(narrow(ids), offsets_of(lengths), Strings.of(self.types.take(used)), self.kind)
        if self.corners is None or self.sides is None:
            return column
        return replace(column, corners=self.corners[entries], sides=self.sides[rows])

    def _decode(self, entries: list[str], row: int) -> Any:
        if self.kind == 'text':
            return tuple(entries)
        if self.kind == 'json':
            return tuple(json.loads(f'[{",".join(entries)}]'))
        if self.kind == 'value':
            value = json.loads(entries[0])
            return tuple(value) if isinstance(value, list) else value
        assert self.corners is not None and self.sides is not None
        side = int(self.sides[row])
        chart: list[list[str | None]] = [[None] * side for _ in range(side)]
        for (i, j), label in zip(self.corners[self.offsets[row] :][: len(entries)].tolist(), entries, strict=True):
            chart[i][j] = label
        return chart


class Interned:
    """One column of a whole corpus: its chunks, under one table of types."""

    def __init__(self, chunks: Sequence[TextColumn]) -> None:
        self.chunks = chunks
        self.kind = chunks[0].kind if chunks else 'text'
        self.types, self._remaps = merge_tables([chunk.types for chunk in chunks])
        self.counts = np.zeros(len(self.types), np.int64)
        for chunk, remap in zip(chunks, self._remaps, strict=True):
            self.counts[remap] += np.bincount(chunk.ids, minlength=len(remap))

    def blocks(self) -> Iterator[tuple[int, list[Any]]]:
        """The types as Python values, a block at a time to bound memory, each block with its first type id."""
        for start in range(0, len(self.types), _TYPES_PER_BLOCK):
            types = self.types.tolist(start, start + _TYPES_PER_BLOCK)
            yield start, json.loads(f'[{",".join(types)}]') if self.kind == 'json' else types

    def translate(self, by_type: Array) -> Iterator[tuple[TextColumn, Array]]:
        """Each chunk, with `by_type` looked up for each of its tokens."""
        for chunk, remap in zip(self.chunks, self._remaps, strict=True):
            yield chunk, by_type.take(remap).take(chunk.ids)

    def first_row(self, type_id: int) -> int:
        """The first sentence that holds a type."""
        first = 0
        for chunk, found in self.translate(np.arange(len(self.types)) == type_id):
            if found.any():
                return first + int(np.searchsorted(chunk.offsets, found.argmax(), 'right')) - 1
            first += len(chunk.offsets) - 1
        return 0
