"""Bytes compressed in small blocks, so that any slice of them is cheap to read."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from bucketdata.columns.arrays import Array, offsets_of

_BLOCK = 1 << 16


class PackedBytes:
    """`size` bytes as Zstandard frames of 64 KiB each, laid end to end in `data`."""

    def __init__(self, data: Array, offsets: Array, size: int) -> None:
        self.data, self.offsets, self.size = data, offsets, size

    @classmethod
    def pack(cls, text: bytes) -> PackedBytes:
        codec, view = pa.Codec('zstd', compression_level=1), memoryview(text)
        frames = [codec.compress(view[start : start + _BLOCK], asbytes=True) for start in range(0, len(text), _BLOCK)]
        return cls(np.frombuffer(b''.join(frames), np.uint8), offsets_of(list(map(len, frames))), len(text))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self.size)
        first, codec = start // _BLOCK, pa.Codec('zstd')
        blocks = [
            codec.decompress(
                self.data[self.offsets[block] : self.offsets[block + 1]],
                min(_BLOCK, self.size - block * _BLOCK),
                asbytes=True,
            )
            for block in range(first, -(-stop // _BLOCK))
        ]
        return b''.join(blocks)[start - first * _BLOCK : stop - first * _BLOCK]
