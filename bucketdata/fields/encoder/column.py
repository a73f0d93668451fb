"""An encoder's ids, as passages with their context."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from bucketdata.arrays.gather import Gather, Stack
from bucketdata.arrays.ids import IdColumn, Pieces
from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.arrays.windows import Passages, Windows


class EncodedColumn(IdColumn):
    """An encoder's ids. For context, `documents` has the row at which each starts, and one past the last."""

    def __init__(self, stored: IdColumn, windows: Windows, documents: Array | None) -> None:
        super().__init__(stored._layer)
        self._stored = stored
        self._windows = windows
        self._documents = documents
        self.n_pieces = stored.sizes.astype(np.int64) - windows.root
        self._offsets = offsets_of(self.n_pieces if windows.context else [])
        self.sizes = windows.size(self.n_pieces, self.n_context(np.arange(len(self.n_pieces))))
        for row in np.flatnonzero(self.n_pieces > windows.room).tolist():
            self.sizes[row] = windows.size_of_long(self._unpadded(np.array([row]))[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedColumn, (self._stored, self._windows, self._documents)

    def n_context(self, rows: Array) -> Array | int:
        """The most pieces of context that each row may get."""
        if self._documents is None:
            return 0
        first, stop = (self._offsets[bound] for bound in self._document_of(rows))
        reach = np.minimum([self._offsets[rows] - first, stop - self._offsets[rows + 1]], self._windows.context)
        return cast(Array, reach.sum(0))

    def row(self, row: int) -> Array:
        return self._stored.row(row)

    def gather(self, gather: Gather) -> list[Stack]:
        return self._stored.gather(gather)

    def passages(self, rows: Array) -> Passages:
        if self._documents is None:
            ends = offsets_of(self.lengths.take(rows))
            return Passages(*self._unpadded(rows), np.stack([ends[:-1], ends[:-1], ends[1:], ends[1:]], 1))
        rows = rows.astype(np.int64)
        offsets = self._offsets
        reach = self._windows.context
        first, stop = self._document_of(rows)
        first = np.maximum(first, offsets.searchsorted(offsets[rows] - reach, 'right') - 1)
        stop = np.minimum(stop, offsets.searchsorted(offsets[rows + 1] + reach))
        around = spread(first, stop - first)
        places = offsets_of(stop - first)
        own = places[:-1] + rows - first
        bounds = offsets_of(self.lengths.take(around))[np.stack([places[:-1], own, own + 1, places[1:]], 1)]
        return Passages(*self._unpadded(around), bounds)

    def _document_of(self, rows: Array) -> tuple[Array, Array]:
        assert self._documents is not None
        numbers = self._documents.searchsorted(rows, 'right')
        return self._documents[numbers - 1], self._documents[numbers]

    def _unpadded(self, rows: Array) -> tuple[Array, Array]:
        if not isinstance(self._stored, Pieces):
            return Passages.join([_alone(self._stored.row(row), self._windows.root) for row in rows.tolist()])[:2]
        pieces, sizes = self._stored.unpadded(rows)
        if self._windows.root:
            roots = offsets_of(self.lengths.take(rows))[:-1]
            pieces = np.delete(pieces, offsets_of(sizes)[roots])
            sizes[roots] = 0
        return pieces, sizes


class StandIns(EncodedColumn):
    """New ids for some rows of other columns, whose context they get."""

    def __init__(self, stored: IdColumn, windows: Windows, origins: Sequence[tuple[EncodedColumn, int]]) -> None:
        self._origins = origins
        super().__init__(stored, windows, None)

    def n_context(self, rows: Array) -> Array:
        origins = map(self._origins.__getitem__, rows.tolist())
        return np.array([np.sum(column.n_context(np.array([row]))) for column, row in origins], np.int64)

    def passages(self, rows: Array) -> Passages:
        found = []
        for number in rows.tolist():
            column, row = self._origins[number]
            found.append(column.passages(np.array([row])).with_sentence(_alone(self.row(number), self._windows.root)))
        return Passages.join(found)


def _alone(ids: Array, has_root: bool) -> Passages:
    is_piece = ids >= 0
    is_piece[: int(has_root)] = False
    return Passages(ids[is_piece], is_piece.sum(1), np.array([[0, 0, len(ids), len(ids)]]))
