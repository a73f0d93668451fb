"""`Taken`: some rows of one field, which may lie in the columns of several corpora."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise, repeat
from typing import Any, cast

import numpy as np

from bucketdata.arrays.gather import Gather, Stack
from bucketdata.arrays.ids import Column, IdColumn
from bucketdata.arrays.joined import joined, likeness
from bucketdata.arrays.ragged import Array, by_segment, narrow, offsets_of, promote, spread


class Picks:
    """Rows by their `numbers`, which count through all members. Member `m` starts at `starts[m]`.

    Batch `b` has those from `bounds[b]` to `bounds[b + 1]`. By default they are one batch.
    """

    def __init__(self, numbers: Array, starts: Sequence[int] | Array, bounds: Sequence[int] | None = None) -> None:
        self.numbers = numbers
        self.bounds = bounds or (0, len(numbers))
        # Each member that has any of the rows, their positions here, and their rows there.
        self.shares: list[tuple[int, Array | slice, Array]] = [(0, slice(None), numbers)]
        if len(starts) > 2 and len(numbers):
            self.shares = list(by_segment(cast(Sequence[int], starts), numbers))
        self._starts = starts
        self._gathers: dict[tuple[int, ...] | None, Gather] = {}

    @property
    def members(self) -> list[int]:
        """Those that have any of the rows. Without rows, that is the first."""
        return [member for member, _, _ in self.shares]

    def gather(self, extras: tuple[int, ...] | None) -> Gather:
        """For rows of one member. It is kept, since fields of like lengths share its work."""
        if extras not in self._gathers:
            self._gathers[extras] = Gather(self.shares[0][2], self.bounds, extras)
        return self._gathers[extras]

    @cached_property
    def batches(self) -> list[Picks]:
        return [Picks(self.numbers[start:stop], self._starts) for start, stop in pairwise(self.bounds)]

    def in_order(self, by_share: Iterable[Iterable[Any]]) -> list[Any]:
        """The values that were made for each share's rows, in the order of the rows."""
        values = np.empty(len(self.numbers), object)
        for (_, where, _), own in zip(self.shares, by_share, strict=True):
            values[where] = np.fromiter(own, object)
        return values.tolist()


class EveryRow(Picks):
    """All the rows of one member. Their numbers are made only if they are used, since there may be many millions."""

    def __init__(self, n_rows: int, bounds: Sequence[int] | None = None) -> None:
        self.bounds = bounds or (0, n_rows)
        self._starts = (0, n_rows)
        self._gathers = {}

    @property
    def members(self) -> list[int]:
        return [0]

    @property
    def numbers(self) -> Array:  # type: ignore[override]
        return np.arange(self._starts[-1])

    @property
    def shares(self) -> list[tuple[int, Array | slice, Array]]:  # type: ignore[override]
        return [(0, slice(None), self.numbers)]


class Taken:
    """`columns` has one for each member that any of the `picks` are in."""

    def __init__(self, columns: Mapping[int, Any], picks: Picks) -> None:
        self.columns = columns
        self.picks = picks
        self._parts: dict[str, Taken] = {}

    @staticmethod
    def of(column: Column, n_rows: int) -> Taken:
        return Taken({0: column}, Picks(np.arange(n_rows), (0, n_rows)))

    def shares(self) -> list[tuple[Any, Array | slice, Array]]:
        return [(self.columns[member], where, rows) for member, where, rows in self.picks.shares]

    def batches(self) -> list[Taken]:
        return [self] if len(self.picks.bounds) == 2 else [Taken(self.columns, picks) for picks in self.picks.batches]

    def by_batch(self, by_row: Array) -> list[Array]:
        return [by_row[start:stop] for start, stop in pairwise(self.picks.bounds)]

    def part(self, name: str) -> Taken:
        if name not in self._parts:
            self._parts[name] = Taken({member: each.parts[name] for member, each in self.columns.items()}, self.picks)
        return self._parts[name]

    def values(self) -> list[Any]:
        """Each row's ids, unpadded."""
        return self.picks.in_order(map(column.value, rows.tolist()) for column, _, rows in self.shares())

    def origins(self) -> list[tuple[Column, int]]:
        """Each row's column, and its row there."""
        return self.picks.in_order(zip(repeat(column), rows.tolist()) for column, _, rows in self.shares())

    def lengths(self) -> Array:
        lengths = np.zeros(len(self.picks.numbers), np.int64)
        for column, where, rows in self.shares():
            lengths[where] = column.lengths.take(rows)
        return lengths

    @cached_property
    def dtype(self) -> np.dtype[Any] | None:
        """The type that holds the numbers of all the columns, if there are several of arrays."""
        dtypes = [column.dtype for column in self.columns.values() if isinstance(column, IdColumn)]
        return promote(dtypes) if len(dtypes) > 1 else None

    @cached_property
    def common_length(self) -> int | None:
        """The length of every row, if they all have one."""
        lengths = self.lengths()
        return int(lengths[0]) if len(lengths) and (lengths == lengths[0]).all() else None

    @cached_property
    def widest(self) -> list[int]:
        """The largest size on each axis after that of the tokens."""
        shapes = np.concatenate([column.arrays['shapes'][rows, 1:] for column, _, rows in self.shares()])
        return cast(list[int], shapes.max(axis=0, initial=0).tolist())

    @cached_property
    def shortest_and_longest(self) -> list[Any]:
        lengths = self.lengths()
        numbers = self.picks.numbers[[lengths.argmin(), lengths.argmax()]]
        return Taken(self.columns, Picks(numbers, self.picks._starts)).values()

    def gather(self, extras: tuple[int, ...] | None) -> list[Stack]:
        """The batches, as a `Gather` with these `extras` describes them."""
        taken = self if len(self.picks.shares) == 1 else self._joined()
        if len(taken.picks.shares) == 1:
            return cast(IdColumn, taken.shares()[0][0]).gather(taken.picks.gather(extras))
        return [batch._merged(extras and extras[n : n + 1], n) for n, batch in enumerate(taken.batches())]

    def _joined(self) -> Taken:
        """The same ids in as few columns as can hold them, which is mostly one."""
        alike = defaultdict(list)
        for share in self.shares():
            alike[likeness(share[0])].append(share)
        columns = []
        starts = [0]
        numbers = np.empty(len(self.picks.numbers), np.int64)
        for shares in alike.values():
            own, places, rows = zip(*shares, strict=True)
            where = np.concatenate(places)
            column, local = (own[0], rows[0]) if len(own) == 1 else (joined(own, rows), np.arange(len(where)))
            numbers[where] = local.astype(np.int64) + starts[-1]
            columns.append(column)
            starts.append(starts[-1] + len(column.lengths))
        return Taken(dict(enumerate(columns)), Picks(numbers, starts, self.picks.bounds))

    def _merged(self, extras: tuple[int, ...] | None, number: int) -> Stack:
        """One batch, whose rows are in columns that cannot be joined."""
        columns, places, rows = zip(*self.shares(), strict=True)
        if extras is None:
            lengths = self.lengths()
            starts = offsets_of(lengths)
            places = tuple(spread(starts[where], lengths[where]) for where in places)
        pairs = zip(columns, rows, strict=True)
        arrays = [column.gather(Gather(own, (0, len(own)), extras))[0].arrays()[0] for column, own in pairs]
        pad = columns[0].meta['pad']
        shape = sum(map(len, arrays)), *np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
        merged = np.full(shape, pad, np.result_type(narrow(np.array([pad])), *arrays))
        for where, array in zip(places, arrays, strict=True):
            merged[(slice(None), *map(slice, array.shape[1:]))][where] = array
        return Stack.of_one(merged, promote([column.dtype for column in columns]), number)
