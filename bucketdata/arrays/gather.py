"""Gathering several batches at once. Each array operation lets go of the interpreter's lock, so few are best."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array, max_rows, offsets_of, spread

# A stretch of an array's first axis, and the shape to give it.
Run = tuple[slice, tuple[int, ...]]


class Stack(NamedTuple):
    """Narrow `values` that stand for `dtype`. They hold one of `runs` for each of the batches with these `numbers`."""

    values: Array
    dtype: np.dtype[Any]
    numbers: Sequence[int]
    runs: Sequence[Run]

    @staticmethod
    def of_one(values: Array, dtype: np.dtype[Any], number: int) -> Stack:
        return Stack(values, dtype, [number], [(slice(None), values.shape)])

    def arrays(self) -> list[Array]:
        return [self.values[run].reshape(shape) for run, shape in self.runs]


def by_batch(stacks: Sequence[Stack], items: Iterable[Iterable[Any]]) -> list[Any]:
    """The items that were made of each stack's runs, in the order of the batches."""
    ordered: dict[int, Any] = {}
    for stack, own in zip(stacks, items, strict=True):
        ordered.update(zip(stack.numbers, own, strict=True))
    return list(map(ordered.__getitem__, range(len(ordered))))


def runs_of(sizes: Iterable[int], shapes: Iterable[tuple[int, ...]]) -> list[Run]:
    """Runs of these sizes, end to end."""
    return list(zip(starmap(slice, pairwise(accumulate(sizes, initial=0))), shapes, strict=True))


class Gather:
    """Batch `b` has `rows[bounds[b]:bounds[b + 1]]`, and `extras[b]` padding beyond its longest row.

    Without `extras`, each batch's rows lie end to end.
    """

    def __init__(self, rows: Array, bounds: Sequence[int], extras: Sequence[int] | None) -> None:
        self.rows = rows
        self.bounds = bounds
        self.extras = extras
        self._places: dict[bytes, tuple[Array, list[Run]]] = {}

    def batches(self) -> Iterator[Gather]:
        for number, (start, stop) in enumerate(pairwise(self.bounds)):
            yield Gather(self.rows[start:stop], (0, stop - start), self.extras and self.extras[number : number + 1])

    def by_sentence(self) -> list[Run]:
        """The runs of an array that has an entry for each row."""
        return [(slice(start, stop), (stop - start,)) for start, stop in pairwise(self.bounds)]

    def places(self, starts: Callable[[], Array], lengths: Array, digest: bytes) -> tuple[Array, list[Run]]:
        """Positions in the values of a ragged column, 0 for padding, and each batch's run of those.

        Columns with the same `digest` of their lengths share the result, so only one of them need hold its `starts`.
        """
        if digest not in self._places:
            self._places[digest] = self._find_places(starts().take(self.rows), lengths.take(self.rows).astype(np.int64))
        return self._places[digest]

    def _find_places(self, starts: Array, lengths: Array) -> tuple[Array, list[Run]]:
        if self.extras is None:
            totals = np.diff(offsets_of(lengths).take(self.bounds)).tolist()
            return spread(starts, lengths), runs_of(totals, zip(totals, strict=True))
        n_rows = np.diff(self.bounds)
        widths = max_rows(lengths, self.bounds) + self.extras
        # Each row is a run of its own values, and then one of padding.
        firsts = np.full(2 * len(starts), -(2**62))
        sizes = np.empty(2 * len(starts), np.int64)
        firsts[::2] = starts
        sizes[::2] = lengths
        sizes[1::2] = widths.repeat(n_rows) - lengths
        shapes = zip(n_rows.tolist(), widths.tolist(), strict=True)
        positions = spread(firsts, sizes)
        return np.maximum(positions, 0, out=positions), runs_of((n_rows * widths).tolist(), shapes)
