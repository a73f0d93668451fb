"""String tables, and interning with Arrow.

Arrays cross to and from Arrow as bare buffers, since `pa.array` and `to_numpy` import pandas where it is installed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bucketdata.columns.arrays import Array, narrowest, offsets_of

_LOW_BYTES = (1 << 8 * np.arange(8)) - 1


@dataclass(frozen=True, eq=False)
class Strings:
    """UTF-8 strings laid end to end."""

    data: Array
    offsets: Array

    @classmethod
    def of(cls, strings: Iterable[str]) -> Strings:
        encoded = [string.encode() for string in strings]
        return cls(np.frombuffer(b''.join(encoded), np.uint8), offsets_of(list(map(len, encoded))))

    @classmethod
    def from_arrow(cls, array: Any) -> Strings:
        _, offsets, data = array.cast(pa.large_binary()).buffers()
        offsets = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
        return cls(np.frombuffer(data or b'', np.uint8)[: offsets[-1]], offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def to_arrow(self) -> Any:
        buffers = [None, pa.py_buffer(self.offsets.astype(np.int64, copy=False)), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_string(), len(self), buffers)

    def tolist(self, start: int = 0, stop: int | None = None) -> list[str]:
        strings: list[str] = self.to_arrow()[start:stop].to_pylist()
        return strings

    def sorted(self) -> tuple[Array, Strings]:
        """The order that sorts the table, and the sorted table."""
        order = pc.sort_indices(self.to_arrow())
        return np.frombuffer(order.buffers()[1] or b'', np.int64)[: len(self)], Strings.from_arrow(
            self.to_arrow().take(order)
        )

    def take(self, ids: Array) -> list[str]:
        """A few strings, without decoding the table."""
        data = self.data.data
        bounds = zip(self.offsets[ids].tolist(), self.offsets[1:][ids].tolist(), strict=True)
        return [str(data[start:stop], 'utf-8') for start, stop in bounds]


def dictionary_ids(encoded: Any) -> Array:
    """The indices of an Arrow dictionary array, without a copy."""
    if not len(encoded):
        return np.zeros(0, np.int32)
    return np.frombuffer(encoded.indices.buffers()[1], np.int32)[encoded.offset : encoded.offset + len(encoded)]


def intern_slices(text: bytes, starts: Array, stops: Array) -> tuple[Array, Strings]:
    """Type ids and types of `text[start:stop]`, for ascending slices that do not overlap."""
    if not len(starts):
        return np.zeros(0, np.uint8), Strings.of([])
    lengths = stops - starts
    ids, types = (
        _intern_short(text, starts, lengths) if lengths.max() < 8 <= len(text) else _intern(text, starts, stops)
    )
    return ids.astype(narrowest(0, len(types))), types


def _intern(text: bytes, starts: Array, stops: Array) -> tuple[Array, Strings]:
    # An Arrow array over the text's own bytes: the cells are its even elements, and the gaps its odd ones.
    bounds = np.empty(2 * len(starts), np.int32)
    bounds[0::2], bounds[1::2] = starts, stops
    slices = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(text)])
    even = _numbers_to_arrow(np.arange(0, len(bounds), 2, dtype=np.int32))
    encoded = pc.dictionary_encode(pc.take(slices, even, boundscheck=False))
    return dictionary_ids(encoded), Strings.from_arrow(encoded.dictionary)


def _intern_short(text: bytes, starts: Array, lengths: Array) -> tuple[Array, Strings]:
    """Ids, heads and tags fit a 64-bit number with their length, and numbers intern three times faster."""
    at_every_byte: Array = np.ndarray(len(text) - 7, '<i8', text, strides=(1,))
    keys = at_every_byte[np.minimum(starts, len(text) - 8)]
    last = starts.searchsorted(len(text) - 7)
    keys[last:] >>= 8 * (starts[last:] - len(text) + 8)
    keys &= _LOW_BYTES.take(lengths)
    keys |= lengths << 56
    encoded = pc.dictionary_encode(_numbers_to_arrow(keys))
    types = np.frombuffer(encoded.dictionary.buffers()[1], np.uint8, 8 * len(encoded.dictionary)).reshape(-1, 8)
    return dictionary_ids(encoded), Strings(types[np.arange(8) < types[:, 7:]], offsets_of(types[:, 7]))


def _numbers_to_arrow(numbers: Array) -> Any:
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, pa.py_buffer(numbers)])


def merge_tables(tables: Sequence[Strings]) -> tuple[Strings, list[Array]]:
    """One table of the distinct strings of all `tables`, and for each table the new id of every old one."""
    filled = [table.to_arrow() for table in tables if len(table)]
    if not filled:
        return Strings.of([]), [np.zeros(0, np.int32) for _ in tables]
    encoded = pc.dictionary_encode(pa.chunked_array(filled)).chunks
    remaps = map(dictionary_ids, encoded)
    types = Strings.from_arrow(encoded[-1].dictionary)
    return types, [next(remaps) if len(table) else np.zeros(0, np.int32) for table in tables]
