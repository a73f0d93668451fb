"""Small array idioms that the whole library uses."""

from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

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


def offsets_of(lengths: npt.ArrayLike) -> Array:
    """[n] lengths -> [n + 1] offsets."""
    lengths = np.asarray(lengths)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return np.cumsum(offsets, out=offsets)


def spread(starts: Array | int, lengths: Array) -> Array:
    """The concatenation of `arange(start, start + length)` for every pair."""
    offsets = offsets_of(lengths)
    positions: Array = np.repeat(starts - offsets[:-1], lengths)
    positions += np.arange(len(positions))
    return positions


def sum_rows(values: Array, offsets: Array) -> Array:
    """The sum of each row of a ragged array. Unlike `np.add.reduceat`, an empty row gives 0."""
    return np.diff(offsets_of(values)[offsets])
