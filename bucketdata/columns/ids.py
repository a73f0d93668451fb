"""Id columns: what a field makes of a corpus, in narrow arrays, and how a batch is gathered from them.

Every array is a plain concatenation over sentences (lengths are stored, not offsets), so parts join by appending.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

from bucketdata.columns.arrays import Array, narrowest, offsets_of, spread

_COMMON_WIDTH = 64


class Extents:
    """Where each sentence lies in a flat array whose element 0 is the padding."""

    def __init__(self, lengths: Array) -> None:
        self.lengths = lengths

    @cached_property
    def starts(self) -> Array:
        return offsets_of(self.lengths)[:-1] + 1


class Gather:
    """The rows of one batch. Columns with the same extents share one matrix of positions.

    `extra` is the padding to add beyond the longest row.
    """

    def __init__(self, rows: Array, extra: int = 0) -> None:
        self.rows, self.extra = rows, extra
        self._positions: dict[Extents, Array] = {}

    def positions(self, extents: Extents) -> Array:
        """[rows, length] positions in the flat array. Beyond a row's end they are negative, to be clipped to 0."""
        positions = self._positions.get(extents)
        if positions is None:
            lengths = extents.lengths.take(self.rows)
            width = int(lengths.max(initial=0)) + self.extra
            steps = _common_steps(width).take(lengths, axis=0) if width <= _COMMON_WIDTH else _steps(lengths, width)
            steps += extents.starts.take(self.rows)[:, None]
            positions = self._positions[extents] = steps
        return positions


def _steps(lengths: Array, width: int) -> Array:
    return np.where(np.arange(width) < lengths[:, None], np.arange(width), -(2**62))


@cache
def _common_steps(width: int) -> Array:
    """A row for every length, since copying rows is several times faster than comparing."""
    return _steps(np.arange(width + 1), width)


class IdColumn(ABC):
    """`meta` gives the `kind`, the `pad` value, and the `dtype` that the narrow values stand for."""

    def __init__(self, arrays: Mapping[str, Array], meta: Mapping[str, Any]) -> None:
        self.arrays, self.meta = arrays, meta
        self.dtype = np.dtype(meta['dtype'])
        self.extents = Extents(np.ascontiguousarray(arrays['shapes'][:, 0]))

    def sizes(self) -> Array:
        """How many ids each sentence has."""
        return self.extents.lengths

    @abstractmethod
    def row(self, row: int) -> Array:
        """One sentence, unpadded and narrow."""

    @abstractmethod
    def pad(self, gather: Gather) -> Array:
        """A batch, padded and narrow."""


class Sequences(IdColumn):
    """One id for each token."""

    def row(self, row: int) -> Array:
        start = self.extents.starts[row]
        return self.arrays['values'][start : start + int(self.extents.lengths[row])]

    def pad(self, gather: Gather) -> Array:
        return self.arrays['values'].take(gather.positions(self.extents), mode='clip')


class Pieces(Sequences):
    """Several ids for each token. `values` holds type ids, and each type's pieces are stored once.

    `head` is a padded matrix of every type's first pieces, so that a batch is one `take` of rows. The few types
    too long for it are listed in `long_types`, and the rest of their pieces in `tail`.
    """

    def sizes(self) -> Array:
        return self.arrays['sizes']

    def row(self, row: int) -> Array:
        return self._pieces(super().row(row), int(self.arrays['shapes'][row, 1]))

    def pad(self, gather: Gather) -> Array:
        return self._pieces(
            super().pad(gather), int(self.arrays['shapes'].take(gather.rows, axis=0)[:, 1].max(initial=0))
        )

    @cached_property
    def _tail_offsets(self) -> Array:
        return offsets_of(self.arrays['tail_lengths'])

    def _pieces(self, types: Array, width: int) -> Array:
        head = self.arrays['head'].take(types, axis=0)
        head_width = head.shape[-1]
        if width <= head_width:
            return head[..., :width]
        tail, long_types = self.arrays['tail'], self.arrays['long_types']
        pieces = np.full((types.size, width), self.meta['pad'], np.result_type(head, tail))
        pieces[:, :head_width] = head.reshape(types.size, head_width)
        found = np.searchsorted(long_types, types.ravel()).clip(max=len(long_types) - 1)
        tokens = np.flatnonzero(long_types[found] == types.ravel())
        lengths = self.arrays['tail_lengths'][found[tokens]]
        rest = tail[spread(self._tail_offsets[found[tokens]], lengths)]
        pieces[np.repeat(tokens, lengths), spread(head_width, lengths)] = rest
        return pieces.reshape(*types.shape, width)


class Blocks(IdColumn):
    """A dense tensor of two or more axes for each sentence."""

    @cached_property
    def _offsets(self) -> Array:
        return offsets_of(self.arrays['shapes'].prod(axis=1, dtype=np.int64)) + 1

    def sizes(self) -> Array:
        return self.arrays['sizes']

    def row(self, row: int) -> Array:
        return self.arrays['values'][self._offsets[row] : self._offsets[row + 1]].reshape(self.arrays['shapes'][row])

    def pad(self, gather: Gather) -> Array:
        length, *rest = self.arrays['shapes'][gather.rows].max(axis=0, initial=0).tolist()
        values = self.arrays['values']
        padded = np.full((len(gather.rows), length + gather.extra, *rest), values[0])
        for target, row in zip(padded, gather.rows.tolist(), strict=True):
            block = self.row(row)
            target[tuple(map(slice, block.shape))] = block
        return padded


class Charts(IdColumn):
    """A sparse matrix for each sentence: `counts[row]` `values` at `corners`, and `fills[row]` elsewhere."""

    @cached_property
    def _offsets(self) -> Array:
        return offsets_of(self.arrays['counts'])

    def row(self, row: int) -> Array:
        chart: Array = self.pad(Gather(np.array([row])))[0]
        return chart

    def pad(self, gather: Gather) -> Array:
        rows, values, pad = gather.rows, self.arrays['values'], self.meta['pad']
        shapes, fills, counts = self.arrays['shapes'][rows], self.arrays['fills'][rows], self.arrays['counts'][rows]
        height, width = (side + gather.extra for side in shapes.max(axis=0, initial=0).tolist())
        dtype = np.result_type(values, fills, narrowest(pad, pad))
        # A chart has two kinds of row: one of fills that ends in padding, and one of padding alone.
        lines = np.full((len(rows) + 1, width), pad, dtype)
        np.copyto(lines[1:], fills[:, None], where=np.arange(width) < shapes[:, 1:])
        charts = lines.take(np.arange(1, len(rows) + 1)[:, None] * (np.arange(height) < shapes[:, :1]), axis=0)
        entries = spread(self._offsets[rows], counts)
        corners = self.arrays['corners'].take(entries, axis=0)
        charts[np.repeat(np.arange(len(rows)), counts), corners[:, 0], corners[:, 1]] = values.take(entries)
        return charts


COLUMN_KINDS: dict[str, type[IdColumn]] = {'sequences': Sequences, 'pieces': Pieces, 'blocks': Blocks, 'charts': Charts}
