"""Joins some rows of many id columns into one small column, so that batches are gathered as from one corpus.

This runs for each column in each group of batches, so whatever can be done for all columns at once is.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.ids import Charts, Dense, IdColumn, Pieces, Scalars, Sequences
from bucketdata.arrays.ragged import Array, max_rows, offsets_of, spread


class _Arrays(NamedTuple):
    arrays: dict[str, Array]
    meta: dict[str, Any]


class _Shares:
    """Some `rows` of each of the `columns`. Laid end to end, those of column `c` start at `bounds[c]`."""

    def __init__(self, columns: Sequence[Any], rows: Sequence[Array]) -> None:
        self.columns = columns
        self.rows = rows
        self.bounds = [0, *accumulate(map(len, rows))]
        self.shapes = self.stored('shapes')
        self.padding = columns[0].arrays['values'][:1]

    def by_row(self, arrays: Iterable[Array]) -> Array:
        """The rows' entries, given an array for each column."""
        return np.concatenate([array.take(rows, axis=0) for array, rows in zip(arrays, self.rows, strict=True)])

    def stored(self, name: str) -> Array:
        return self.by_row(column.arrays[name] for column in self.columns)

    def runs(self, name: str, starts: Array, sizes: Array) -> list[Array]:
        """For each column, its rows' runs of the array of that name, end to end."""
        entries = spread(starts, sizes)
        spans = pairwise(offsets_of(sizes).take(self.bounds).tolist())
        return [
            column.arrays[name].take(entries[start:stop], axis=0)
            for column, (start, stop) in zip(self.columns, spans, strict=True)
        ]

    def tokens(self) -> list[Array]:
        """Those of `Sequences`."""
        return self.runs('values', self.by_row(column.starts for column in self.columns), self.shapes[:, 0])


def likeness(column: IdColumn) -> object:
    """Equal for the columns that can be joined."""
    if type(column) not in _JOINERS:
        return column
    return type(column), column.dtype, repr(column.meta['pad']), column.arrays['shapes'].shape[1]


def joined(columns: Sequence[IdColumn], rows: Sequence[Array]) -> IdColumn:
    """One column of some rows of each of these, which are of one `likeness`."""
    kind = type(columns[0])
    shares = _Shares(columns, rows)
    return kind(_Arrays({'shapes': shares.shapes, **_JOINERS[kind](shares)}, columns[0].meta))


def _sequences(shares: _Shares) -> dict[str, Array]:
    return {'values': np.concatenate([shares.padding, *shares.tokens()])}


def _pieces(shares: _Shares) -> dict[str, Array]:
    """Each column has types of its own, so every token becomes a type. Type 0 is the padding."""
    widths = max_rows(shares.shapes[:, 1], shares.bounds).tolist()
    parts = list(map(Pieces._pieces, shares.columns, shares.tokens(), widths))
    starts = list(accumulate(map(len, parts), initial=1))
    dtype = np.result_type(*{part.dtype for part in parts})
    head = np.full((starts[-1], max(widths)), shares.columns[0].meta['pad'], dtype)
    for start, part in zip(starts, parts, strict=False):
        head[start : start + len(part), : part.shape[1]] = part
    return {'values': np.arange(len(head)), 'head': head}


def _dense(shares: _Shares) -> dict[str, Array]:
    starts = shares.by_row(column._offsets for column in shares.columns)
    sizes = shares.shapes.prod(axis=1, dtype=np.int64)
    return {'values': np.concatenate([shares.padding, *shares.runs('values', starts, sizes)])}


def _charts(shares: _Shares) -> dict[str, Array]:
    starts = shares.by_row(column._offsets for column in shares.columns)
    counts = shares.stored('counts')
    return {
        'values': np.concatenate(shares.runs('values', starts, counts)),
        'corners': np.concatenate(shares.runs('corners', starts, counts)),
        'counts': counts,
        'fills': shares.stored('fills'),
    }


_JOINERS: dict[type[IdColumn], Callable[[_Shares], dict[str, Array]]] = {
    Sequences: _sequences,
    Scalars: _sequences,
    Pieces: _pieces,
    Dense: _dense,
    Charts: _charts,
}
