"""Tables of strings that are not Python objects.

Arrays cross to and from Arrow as bare buffers, since `pa.array` and `to_numpy` import pandas where it is installed.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bucketdata.arrays.ragged import Array, offsets_of


@dataclass(frozen=True, eq=False)
class Strings:
    """UTF-8 strings laid end to end. The `offsets` start at 0, which some of Arrow's kernels take for granted."""

    data: Array
    offsets: Array

    @classmethod
    def of(cls, strings: Iterable[str]) -> Strings:
        encoded = list(map(str.encode, strings))
        return cls(np.frombuffer(b''.join(encoded), np.uint8), offsets_of(list(map(len, encoded))))

    @classmethod
    def from_arrow(cls, array: Any) -> Strings:
        _, offsets, data = array.cast(pa.large_binary()).buffers()
        offsets = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
        return cls(np.frombuffer(data or b'', np.uint8), offsets).between(0, len(array))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[str]:
        return iter(self.tolist())

    def between(self, start: int, stop: int) -> Strings:
        offsets = self.offsets[start : stop + 1]
        return Strings(self.data[offsets[0] : offsets[-1]], offsets - offsets[0])

    @staticmethod
    def concat(tables: Sequence[Strings]) -> Strings:
        return Strings.from_arrow(pa.concat_arrays([table.to_arrow() for table in [Strings.of([]), *tables]]))

    def select(self, ids: Array) -> Strings:
        return Strings.from_arrow(self.to_arrow().take(numbers_to_arrow(ids)))

    def without(self, unwanted: Iterable[Any]) -> Strings:
        """For a sorted table. Of the `unwanted`, only strings can be in it."""
        is_kept = np.ones(len(self), bool)
        for string in (each for each in unwanted if isinstance(each, str)):
            place = bisect_left(range(len(self)), string, key=lambda number: self.tolist(number, number + 1)[0])
            if self.tolist(place, place + 1) == [string]:
                is_kept[place] = False
        return self if is_kept.all() else self.select(np.flatnonzero(is_kept))

    def to_arrow(self) -> Any:
        buffers = [None, pa.py_buffer(self.offsets.astype(np.int64, copy=False)), pa.py_buffer(self.data)]
        return pa.Array.from_buffers(pa.large_string(), len(self), buffers)

    def tolist(self, start: int = 0, stop: int | None = None) -> list[str]:
        strings: list[str] = self.to_arrow()[start:stop].to_pylist()
        return strings

    def first_bytes(self) -> Array:
        """Each string's, or 0 for an empty one."""
        starts = self.offsets[:-1]
        firsts: Array = self.data.take(starts, mode='clip') if len(self.data) else np.zeros(len(self), np.uint8)
        return np.where(starts < self.offsets[1:], firsts, 0)

    def distinct(self) -> tuple[Strings, Array]:
        """The distinct strings, sorted, and the place among them of each of these. UTF-8 sorts by code point."""
        # Numbers sort many times faster than strings, and strings sort quickly once they are nearly in order.
        order = self._first_eight_bytes().argsort()
        nearly_sorted = self.select(order).to_arrow()
        rest = pc.sort_indices(nearly_sorted)
        runs = pc.run_end_encode(nearly_sorted.take(rest), run_end_type=pa.int64())
        lengths = np.diff(numbers_of_arrow(runs.run_ends, np.int64), prepend=0)
        places = np.empty(len(self), np.int64)
        places[order.take(numbers_of_arrow(rest, np.int64))] = np.arange(len(lengths)).repeat(lengths)
        return Strings.from_arrow(runs.values), places

    def places_of(self, wanted: Strings) -> Array:
        """Where each of the wanted strings is in this table, or -1."""
        places = pc.index_in(wanted.to_arrow(), self.to_arrow())
        is_missing = numbers_of_arrow(places.is_null().cast(pa.uint8()), np.bool_)
        return np.where(is_missing, -1, numbers_of_arrow(places, np.int32))

    def lower(self) -> Strings:
        """What `str.lower` gives. Arrow's rules differ beyond ASCII, so those strings go through Python."""
        strings = self.to_arrow()
        lowered = pc.ascii_lower(strings)
        is_other = pc.invert(pc.string_is_ascii(strings))
        others = Strings.of(map(str.lower, strings.filter(is_other).to_pylist()))
        return Strings.from_arrow(pc.replace_with_mask(lowered, is_other, others.to_arrow()) if others else lowered)

    def code_points(self) -> tuple[Array, Array]:
        """Those of all the strings, end to end, and how many each string has."""
        text = str(self.data.data, 'utf-8')
        lengths = numbers_of_arrow(pc.utf8_length(self.to_arrow()), np.int64)
        return np.frombuffer(text.encode('utf-32-le'), '<u4'), lengths

    def _first_eight_bytes(self) -> Array:
        """Each string's, as a number that sorts as they do."""
        padded = np.concatenate((self.data, np.zeros(8, np.uint8)))
        at_every_byte: Array = np.ndarray(len(padded) - 7, '>u8', padded, strides=(1,))
        beyond = 8 * (8 - np.diff(self.offsets).astype(np.int64)).clip(0).astype(np.uint64)
        numbers: Array = at_every_byte[self.offsets[:-1]].astype(np.uint64) >> beyond << beyond
        return numbers

    def take(self, ids: Array) -> list[str]:
        """A few strings, without decoding the table."""
        data = self.data.data
        bounds = zip(self.offsets[ids].tolist(), self.offsets[1:][ids].tolist(), strict=True)
        return [str(data[start:stop], 'utf-8') for start, stop in bounds]


def dictionary_ids(encoded: Any) -> Array:
    return numbers_of_arrow(encoded.indices, np.int32)


def numbers_to_arrow(numbers: Array) -> Any:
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


def numbers_of_arrow(array: Any, dtype: type[np.generic]) -> Array:
    """An Arrow array of that type and without nulls, without a copy."""
    return np.frombuffer(array.buffers()[1] or b'', dtype)[array.offset : array.offset + len(array)]
