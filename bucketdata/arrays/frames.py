"""Bytes compressed in small frames, so that any slice of them is cheap to read."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from bucketdata.arrays.ragged import Array, offsets_of

_FRAME = 1 << 16


class Frames:
    """`size` bytes as Zstandard frames of 64 KiB each, laid end to end in `data`."""

    def __init__(self, data: Array, offsets: Array, size: int) -> None:
        self.data, self.offsets, self.size = data, offsets, size

    @classmethod
    def compress(cls, text: bytes) -> Frames:
        codec, view = pa.Codec('zstd', compression_level=1), memoryview(text)
        frames = [codec.compress(view[start : start + _FRAME], asbytes=True) for start in range(0, len(text), _FRAME)]
        return cls(np.frombuffer(b''.join(frames), np.uint8), offsets_of(list(map(len, frames))), len(text))

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> bytes:
        start, stop, _ = span.indices(self.size)
        first, codec = start // _FRAME, pa.Codec('zstd')
        frames = [
            codec.decompress(
                self.data[self.offsets[frame] : self.offsets[frame + 1]],
                min(_FRAME, self.size - frame * _FRAME),
                asbytes=True,
            )
            for frame in range(first, -(-stop // _FRAME))
        ]
        return b''.join(frames)[start - first * _FRAME : stop - first * _FRAME]
