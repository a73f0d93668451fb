"""The positions that views are made of, and the lazy sequences that a dataset gives out."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.building.rows import Rows
from bucketdata.sampling.plan import apportion, seeded
from bucketdata.support.checks import whole_number

logger = logging.getLogger(__name__)

_ROWS_PER_READ = 4096
# Keeps a split's draw apart from those of the plans with the same seed.
_SPLIT = 0x5B117


def checked_positions(indices: Any, length: int) -> Array:
    """`indices` as a new array of positions. Negative ones count from the end."""
    if isinstance(indices, slice):
        return np.arange(length)[indices]
    if isinstance(indices, torch.Tensor):
        indices = indices.numpy(force=True)
    positions = np.array(
        list(indices) if isinstance(indices, Iterable) and not isinstance(indices, np.ndarray) else indices
    )
    if positions.ndim != 1 or (len(positions) and positions.dtype.kind not in 'iu'):
        raise TypeError(
            f'select takes a flat list of whole positions, got {positions.dtype} of shape {positions.shape}. '
            'For a mask, pass numpy.flatnonzero(mask).'
        )
    if len(outside := positions[(positions < -length) | (positions >= length)]):
        raise IndexError(f'Index {outside[0]} is out of range for {length} sentences.')
    return positions.astype(np.int64) % max(length, 1)


def split_positions(length: int, fractions: Sequence[float], seed: int, documents: Array | None = None) -> list[Array]:
    """Each part's positions. The draw must never change, since users rely on their seeds."""
    if not isinstance(fractions, Iterable):
        raise TypeError(f'split takes a list of fractions, such as [0.8, 0.2]; got {fractions!r}.')
    shares = list(fractions)
    are_counts = all(isinstance(share, Integral) for share in shares) and sum(shares) == length
    if not shares or min(shares) < 0 or not (are_counts or math.isclose(sum(shares), 1, abs_tol=1e-6)):
        raise ValueError(f'split takes fractions that sum to 1, or counts that sum to {length}; got {shares}.')
    counts = apportion(np.array(shares, np.float64), length)
    if documents is not None:
        return _split_documents(documents, np.array(counts), np.array(shares) > 0, seed)
    if any(share and not count for share, count in zip(shares, counts, strict=True)):
        logger.warning('Splitting %d sentence(s) by %s leaves a part empty.', length, shares)
    order = seeded(whole_number('seed', seed, 0), _SPLIT).permutation(length)
    return [np.sort(part) for part in np.split(order, np.cumsum(counts)[:-1])]


def _split_documents(documents: Array, counts: Array, is_wanted: Array, seed: int) -> list[Array]:
    """Each part ends with the document whose end is nearest to where it should. No wanted part is left empty."""
    sizes = np.bincount(documents)
    if len(sizes) < is_wanted.sum():
        raise ValueError(
            f'The data has {len(sizes)} document(s), too few for {is_wanted.sum()} parts. A document starts at '
            '# newdoc, -DOCSTART-, #begin document or a new file. Mark them, or set sentence.document.'
        )
    order = seeded(whole_number('seed', seed, 0), _SPLIT).permutation(len(sizes))
    ends = offsets_of(sizes[order])
    part_of = np.zeros(len(sizes), np.int64)
    start = 0
    for part in np.flatnonzero(is_wanted):
        nearest = int(np.abs(ends - counts[: part + 1].sum()).argmin())
        stop = min(max(nearest, start + 1), len(sizes) - int(is_wanted[part + 1 :].sum()))
        part_of[order[start:stop]] = part
        start = stop
    return [np.flatnonzero(part_of[documents] == part) for part in range(len(counts))]


class Lazy(Sequence[Any]):
    """A sequence whose items are made when they are asked for."""

    def __init__(self, length: int, read: Callable[[int], Any]) -> None:
        self._positions = range(length)
        self._read = read

    def __repr__(self) -> str:
        return f'<sequence of {len(self)}>'

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(map(self._read, self._positions[index]))
        if not -len(self) <= index < len(self):
            raise IndexError(f'Index {index} is out of range for {len(self)} sentences.')
        return self._read(self._positions[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self._read, self._positions)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lazy | list) and list(self) == list(other)


class RawValues(Lazy):
    """A field's raw values. Reading them makes no `Sentence` objects."""

    def __init__(self, rows: Rows, name: str) -> None:
        super().__init__(len(rows), self._value)
        self._rows = rows
        self._name = name

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _ROWS_PER_READ):
            yield from self._between(start, min(start + _ROWS_PER_READ, len(self)))

    def _between(self, start: int, stop: int) -> list[Any]:
        return self._rows.select(np.arange(start, stop)).raw_values(self._name)

    def _value(self, position: int) -> Any:
        return self._between(position, position + 1)[0]
