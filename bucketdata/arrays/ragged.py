"""Narrow and ragged arrays."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
# Named arrays, and JSON-able facts about them.
Shard = tuple[dict[str, Array], dict[str, Any]]

INT64 = np.dtype(np.int64)
# Long arrays are worked through in blocks of so many numbers, where a step would widen them.
BLOCK = 1 << 16
# torch has few kernels for wider unsigned types.
_INTEGER_TYPES = [(np.dtype(kind), np.iinfo(kind)) for kind in (np.uint8, np.int8, np.int16, np.int32, np.int64)]


def narrowest(low: int, high: int) -> np.dtype[Any]:
    """The smallest integer type that holds both bounds."""
    return next(dtype for dtype, limits in _INTEGER_TYPES if limits.min <= low and high <= limits.max)


def narrow(values: Array) -> Array:
    """Integers in the smallest type that holds them; other arrays as they are."""
    if values.dtype.kind not in 'iu':
        return values
    return values.astype(narrowest(int(values.min(initial=0)), int(values.max(initial=0))), copy=False)


def looked_up(table: Array, indices: Array) -> Array:
    """`table[indices]`, without the int64 copy of all the indices that NumPy would make."""
    values = np.empty(len(indices), table.dtype)
    for start in range(0, len(indices), BLOCK):
        values[start : start + BLOCK] = table.take(indices[start : start + BLOCK])
    return values


def offsets_of(lengths: npt.ArrayLike) -> Array:
    """[n] lengths -> [n + 1] offsets."""
    lengths = np.asarray(lengths)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return np.add.accumulate(offsets, out=offsets)


def spread(starts: Array | int, lengths: Array) -> Array:
    """The concatenation of `arange(start, start + length)` for every pair."""
    if len(lengths) == 1:
        start = int(starts if isinstance(starts, int) else starts.item())
        return np.arange(start, start + int(lengths[0]))
    offsets = offsets_of(lengths)
    positions: Array = (starts - offsets[:-1]).repeat(lengths)
    positions += np.arange(len(positions))
    return positions


def ranked(sizes: Array) -> tuple[Array, Array]:
    """Ascending values, and each size's position among them. A table by those positions is never huge."""
    if sizes.max(initial=0) < 1 << 20:
        return np.arange(int(sizes.max(initial=0)) + 1), sizes
    return np.unique(sizes, return_inverse=True)


def sum_rows(values: Array, offsets: Array) -> Array:
    """The sum of each row of a ragged array. Unlike `np.add.reduceat`, an empty row gives 0."""
    return np.diff(offsets_of(values)[offsets])


def max_rows(values: Array, offsets: Sequence[int] | Array) -> Array:
    """The largest of each row's whole numbers, or 0 for an empty row."""
    largest: Array = np.maximum.reduceat(np.append(values, np.uint8(0)), offsets[:-1]) * (np.diff(offsets) > 0)
    return largest


def by_segment(offsets: Sequence[int], positions: Array) -> Iterator[tuple[int, Array, Array]]:
    """Group `positions` by the segment that they lie in, where segment `s` is `offsets[s]:offsets[s + 1]`.

    Yields a segment's number, where its positions are among those given, and those positions from its own start.
    """
    segments = np.searchsorted(offsets, positions, 'right') - 1
    order = np.argsort(segments, kind='stable')
    for where in np.split(order, np.flatnonzero(np.diff(segments[order])) + 1) if len(order) else ():
        segment = int(segments[where[0]])
        yield segment, where, positions[where] - offsets[segment]


def promote(dtypes: list[np.dtype[Any]]) -> np.dtype[Any]:
    """The type for a column of all these. As in torch, integers do not widen a float."""
    floats = [dtype for dtype in dtypes if dtype.kind == 'f']
    return np.result_type(*(floats or dtypes or [np.dtype(np.int64)]))


def distinct_rows(array: Array) -> tuple[Array, Array]:
    """The distinct vectors along the last axis, in ascending order, and where among them each of the array's is."""
    rows = array.reshape(math.prod(array.shape[:-1]), array.shape[-1])
    # `np.unique` with an axis compares rows as records, which is many times slower than a radix sort by columns.
    order = np.lexsort(np.ascontiguousarray(rows.T[::-1])) if rows.size else np.arange(len(rows))
    rows = rows.take(order, axis=0)
    is_new = np.ones(len(rows), bool)
    index = np.empty(len(rows), np.int32)
    is_new[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    index[order] = np.cumsum(is_new) - 1
    return rows[is_new], index.reshape(array.shape[:-1])
