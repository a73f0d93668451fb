"""An encoder's ids, as passages with their context."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch

from bucketdata.arrays.gather import Gather, Stack
from bucketdata.arrays.ids import IdColumn, Pieces
from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.arrays.windows import Passages, Windows
from bucketdata.fields.encoder.encoded import Form
from bucketdata.fields.encoder.stored import FORM, N_LEAD, Flat


class EncodedColumn(IdColumn):
    """An encoder's ids.

    If there is context, `documents` has the row at which each document starts, and then the number of rows. For each
    sentence, `n_pieces` counts its own pieces, and `rooms` says how many of those fit one row of the model.
    """

    def __init__(self, stored: IdColumn, windows: Windows, documents: Array | None) -> None:
        super().__init__(stored._layer)
        self.stored = stored
        self._windows = windows
        self._documents = documents
        self.n_pieces = stored.sizes.astype(np.int64) - windows.root
        self.are_ready = self.counts(FORM) == int(Form.IDS)
        self.rooms = windows.rooms(self.counts(N_LEAD), self.are_ready if np.count_nonzero(self.are_ready) else None)
        n_filled = self.n_pieces
        if windows.context:
            self._offsets = offsets_of(self.n_pieces)
            n_filled = n_filled + self.n_context(np.arange(len(self.n_pieces)))
        self.sizes = np.minimum(n_filled - self.rooms, 0) + windows.max_pieces
        for row in (self.n_pieces > self.rooms).nonzero()[0].tolist():
            own = self._without_context(np.array([row])).sizes[windows.is_pair :]
            # Every window counts as full, since a batch may pad it to that.
            self.sizes[row] *= len(windows.cut(own, int(self.rooms[row]))[0])

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedColumn, (self.stored, self._windows, self._documents)

    def counts(self, which: int) -> Array:
        """One column of the stored `counts`. Ids that were made by type, or by an earlier release, give zeros."""
        return self.stored.counts[:, which] if isinstance(self.stored, Flat) else np.zeros(len(self.lengths), np.uint8)

    def n_context(self, rows: Array) -> Array | int:
        """The most pieces of context that each row may get."""
        if self._documents is None:
            return 0
        first, stop = (self._offsets[bound] for bound in self._document_of(rows))
        reach = np.minimum([self._offsets[rows] - first, stop - self._offsets[rows + 1]], self._windows.context)
        return cast(Array, reach.sum(0))

    def value(self, row: int) -> torch.Tensor:
        return self.stored.value(row)

    def row(self, row: int) -> Array:
        return self.stored.row(row)

    def gather(self, gather: Gather) -> list[Stack]:
        return self.stored.gather(gather)

    def passages(self, rows: Array) -> Passages:
        if self._documents is None:
            return self._without_context(rows)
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
        return self._without_context(around)._replace(bounds=bounds)

    def _document_of(self, rows: Array) -> tuple[Array, Array]:
        assert self._documents is not None
        numbers = self._documents.searchsorted(rows, 'right')
        return self._documents[numbers - 1], self._documents[numbers]

    def _without_context(self, rows: Array) -> Passages:
        if isinstance(self.stored, Flat):
            return self.stored.passages(rows)
        if not isinstance(self.stored, Pieces):
            return Passages.join([_of_padded(self.stored.row(row), self._windows.root) for row in rows.tolist()])
        pieces, sizes = self.stored.unpadded(rows)
        ends = offsets_of(self.lengths.take(rows))
        if self._windows.root:
            pieces = np.delete(pieces, offsets_of(sizes)[ends[:-1]])
            sizes[ends[:-1]] = 0
        return Passages(pieces, sizes, np.stack([ends[:-1], ends[:-1], ends[1:], ends[1:]], 1))


class StandIns(EncodedColumn):
    """New ids for some rows of other columns, as after an edit. Each keeps the context of the row that it replaces."""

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
            found.append(column.passages(np.array([row])).with_sentence(self._without_context(np.array([number]))))
        return Passages.join(found)


def _of_padded(ids: Array, has_root: bool) -> Passages:
    """One sentence from a `[words, pieces]` array that is padded with -1, as earlier releases stored it."""
    is_piece = ids >= 0
    is_piece[: int(has_root)] = False
    return Passages(ids[is_piece], is_piece.sum(1), np.array([[0, 0, len(ids), len(ids)]]))
