"""A chunk: a stretch of a source, cut at sentence boundaries and parsed into columns."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from bucketdata.cache.shards import Part
from bucketdata.columns.arrays import Array, narrow, offsets_of
from bucketdata.columns.packed import PackedBytes
from bucketdata.columns.strings import Strings
from bucketdata.columns.text import TextColumn


class Fault(NamedTuple):
    """`line` counts from 0 at the start of the chunk."""

    line: int
    message: str


@dataclass(eq=False)
class Chunk:
    """Sentence `i` is `text[starts[i]:stops[i]]`, has `lengths[i]` tokens, and is the chunk's `numbers[i]`-th.

    Whatever lies between sentences, those left out included, stays in `text`, so that writing back loses nothing.
    `complete` says that `columns` has every column, and not only those that were wanted.
    """

    text: bytes | PackedBytes
    starts: Array
    stops: Array
    numbers: Array
    lengths: Array
    columns: dict[str, TextColumn] = field(default_factory=dict)
    complete: bool = True

    def __len__(self) -> int:
        return len(self.starts)

    def excerpt(self, row: int) -> str:
        return self.text[int(self.starts[row]) : int(self.stops[row])].decode()

    def without(self, rows: list[int]) -> Chunk:
        if not rows:
            return self
        kept = np.delete(np.arange(len(self)), rows)
        arrays = {name: getattr(self, name)[kept] for name in _PER_SENTENCE}
        return replace(self, **arrays, columns={name: column.select(kept) for name, column in self.columns.items()})

    def to_part(self) -> Part:
        packed = PackedBytes.pack(self.text[:])
        arrays = {'text': packed.data, 'frames': packed.offsets}
        arrays |= {name: narrow(getattr(self, name)) for name in _PER_SENTENCE}
        token_offsets = offsets_of(self.lengths)
        for number, column in enumerate(self.columns.values()):
            own = {'ids': column.ids, 'types': column.types.data, 'type_offsets': narrow(column.types.offsets)}
            if not np.array_equal(column.offsets, token_offsets):
                own['offsets'] = narrow(column.offsets)
            if column.corners is not None and column.sides is not None:
                own |= {'corners': column.corners, 'sides': column.sides}
            arrays |= {f'{number}.{name}': array for name, array in own.items()}
        kinds = [[name, column.kind] for name, column in self.columns.items()]
        return arrays, {'n_bytes': len(packed), 'columns': kinds}

    @classmethod
    def from_part(cls, arrays: dict[str, Array], meta: dict[str, Any]) -> Chunk:
        token_offsets = offsets_of(arrays['lengths'])
        columns = {
            name: TextColumn(
                arrays[f'{number}.ids'],
                arrays[f'{number}.offsets'].astype(np.int64) if f'{number}.offsets' in arrays else token_offsets,
                Strings(arrays[f'{number}.types'], arrays[f'{number}.type_offsets']),
                kind,
                arrays.get(f'{number}.corners'),
                arrays.get(f'{number}.sides'),
            )
            for number, (name, kind) in enumerate(meta['columns'])
        }
        text = PackedBytes(arrays['text'], arrays['frames'], meta['n_bytes'])
        return cls(text, arrays['starts'], arrays['stops'], arrays['numbers'], arrays['lengths'], columns)


_PER_SENTENCE = ('starts', 'stops', 'numbers', 'lengths')


@dataclass
class Findings:
    """What a reader learns about a chunk besides its sentences.

    `n_found` counts sentences, those left out included. `n_faulty` of them are left out for `faults`, which may list
    only the first few, and `left_out` counts the others by the phrase that reports them.
    """

    n_lines: int = 0
    n_found: int = 0
    n_faulty: int = 0
    faults: list[Fault] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)
    root: str | None = None
