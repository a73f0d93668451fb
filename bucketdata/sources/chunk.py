"""A chunk: a block of a source, parsed into columns."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from bucketdata.arrays.interned import TextColumn, select_rows
from bucketdata.arrays.ragged import Array, Shard, narrow, offsets_of
from bucketdata.arrays.strings import Strings

_FRAME = 1 << 16
# A frame holds dozens of sentences, and takes as long to decompress as several take to write. So some are kept.
_FRAMES_KEPT = 512
_decompressed: dict[tuple[object, int], bytes] = {}
_PER_SENTENCE = ('starts', 'stops', 'numbers', 'lengths')


class CompressedText:
    """`size` bytes as Zstandard frames of 64 KiB each, laid end to end in `data`."""

    def __init__(self, data: Array, offsets: Array, size: int) -> None:
        self.data = data
        self.offsets = offsets
        self.size = size
        self._name = object()

    def __del__(self) -> None:
        for key in [key for key in list(_decompressed) if key[0] is self._name]:
            _decompressed.pop(key, None)

    @classmethod
    def compress(cls, text: bytes) -> CompressedText:
        codec = pa.Codec('zstd', compression_level=1)
        view = memoryview(text)
        frames = [codec.compress(view[start : start + _FRAME], asbytes=True) for start in range(0, len(text), _FRAME)]
        return cls(np.frombuffer(b''.join(frames), np.uint8), offsets_of(list(map(len, frames))), len(text))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self.size)
        first = start // _FRAME
        last = -(-stop // _FRAME)
        frames = map(self._recent if last - first <= 2 else self._frame, range(first, last))
        return b''.join(frames)[start - first * _FRAME : stop - first * _FRAME]

    def _recent(self, number: int) -> bytes:
        if (frame := _decompressed.get(key := (self._name, number))) is None:
            if len(_decompressed) >= _FRAMES_KEPT:
                _decompressed.clear()
            frame = _decompressed[key] = self._frame(number)
        return frame

    def _frame(self, number: int) -> bytes:
        data = self.data[self.offsets[number] : self.offsets[number + 1]]
        size = min(_FRAME, self.size - number * _FRAME)
        return bytes(pa.Codec('zstd').decompress(data, size, asbytes=True))


@dataclass(eq=False)
class Chunk:
    """A block of a file, parsed into columns, as `Format.parse_chunk` returns it.

    Sentence `i` is `text[starts[i]:stops[i]]`, and has `lengths[i]` tokens.

    `n_found` also counts the sentences that are left out, and `numbers[i]` is a sentence's place among all those.
    Whatever lies between sentences stays in `text`, so that writing back loses nothing.

    Args:
        faults: A line, counted from 0 in `text`, and a message, for the first few of the `n_faulty` sentences.
        left_out: Counts of whatever else is left out, by the phrase that reports it.
        attributes: Strings and numbers to set on the transform, such as the label of a tree's root.
        n_lines: The line feeds in `text`, if parsing has counted them anyway.
    """

    text: bytes | CompressedText
    starts: Array
    stops: Array
    numbers: Array
    lengths: Array
    columns: dict[str, TextColumn]
    n_found: int
    n_faulty: int = 0
    faults: list[tuple[int, str]] = field(default_factory=list)
    left_out: dict[str, int] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    n_lines: int | None = None

    def __len__(self) -> int:
        return len(self.starts)

    def sentence_text(self, row: int) -> str:
        """Return one sentence as it is in the source."""
        return self._sentence_bytes(row).decode()

    def without(self, rows: Collection[int]) -> Chunk:
        """Return this chunk with those sentences left out."""
        if not rows:
            return self
        kept = np.delete(np.arange(len(self)), list(rows))
        columns = {name: select_rows(column, kept) for name, column in self.columns.items()}
        return replace(self, **{name: getattr(self, name)[kept] for name in _PER_SENTENCE}, columns=columns)

    def _sentence_bytes(self, row: int) -> bytes:
        return self.text[int(self.starts[row]) : int(self.stops[row])]


def to_shard(chunk: Chunk) -> Shard:
    frames = CompressedText.compress(chunk.text[:])
    arrays = {'text': frames.data, 'frames': frames.offsets}
    arrays |= {name: narrow(getattr(chunk, name)) for name in _PER_SENTENCE}
    token_offsets = offsets_of(chunk.lengths)
    for number, column in enumerate(chunk.columns.values()):
        own = {'ids': column.ids, 'types': column.types.data, 'type_offsets': narrow(column.types.offsets)}
        if not np.array_equal(column.offsets, token_offsets):
            own['offsets'] = narrow(column.offsets)
        if column.corners is not None and column.sides is not None:
            own |= {'corners': column.corners, 'sides': column.sides}
        arrays |= {f'{number}.{name}': array for name, array in own.items()}
    kinds = [[name, column.kind] for name, column in chunk.columns.items()]
    return arrays, {'n_bytes': len(frames), 'columns': kinds}


def from_shard(arrays: dict[str, Array], meta: dict[str, Any]) -> Chunk:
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
    text = CompressedText(arrays['text'], arrays['frames'], meta['n_bytes'])
    n_found = meta['info']['findings']['n_found'] if 'info' in meta else len(arrays['starts'])
    return Chunk(text, arrays['starts'], arrays['stops'], arrays['numbers'], arrays['lengths'], columns, n_found)
