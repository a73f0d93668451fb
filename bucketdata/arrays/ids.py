"""Id columns: what a field makes of a corpus, in narrow arrays, and how a batch is gathered from them.

Every array is a concatenation over sentences (lengths are stored, not offsets), so shards join by appending.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
import torch

from bucketdata.arrays.ragged import Array, narrow, offsets_of, spread

# The arrays that have an entry for each sentence.
PER_SENTENCE = ('shapes', 'sizes', 'counts', 'fills')
_COMMON_WIDTH = 64


class Column(Protocol):
    """A field's numericalised values."""

    def value(self, row: int) -> Any: ...


class NamedArrays(Protocol):
    @property
    def arrays(self) -> dict[str, Array]: ...

    @property
    def meta(self) -> dict[str, Any]: ...


class Gather:
    """The rows of one batch, and the `extra` padding to add beyond the longest."""

    def __init__(self, rows: Array, extra: int = 0) -> None:
        self.rows, self.extra = rows, extra
        self._positions: dict[bytes, Array] = {}
        self._flat_positions: dict[bytes, Array] = {}

    def positions(self, column: Sequences) -> Array:
        """[rows, length] positions in a column's values. Beyond a row's end they are negative, to be clipped to 0.

        Columns whose sentences are equally long share the result.
        """
        positions = self._positions.get(column.lengths_digest)
        if positions is None:
            lengths = column.lengths.take(self.rows)
            width = int(lengths.max(initial=0)) + self.extra
            steps = _common_steps(width).take(lengths, axis=0) if width <= _COMMON_WIDTH else _steps(lengths, width)
            steps += column.starts.take(self.rows)[:, None]
            positions = self._positions[column.lengths_digest] = steps
        return positions

    def flat_positions(self, column: Sequences) -> Array:
        """The same with the rows end to end, and no padding."""
        if (digest := column.lengths_digest) not in self._flat_positions:
            self._flat_positions[digest] = spread(column.starts.take(self.rows), column.lengths.take(self.rows))
        return self._flat_positions[digest]


def _steps(lengths: Array, width: int) -> Array:
    return np.where(np.arange(width) < lengths[:, None], np.arange(width), -(2**62))


@cache
def _common_steps(width: int) -> Array:
    """A row for every length, since copying rows is several times faster than comparing."""
    return _steps(np.arange(width + 1), width)


class IdColumn(ABC):
    """One field's ids. `meta` gives the `kind`, the `pad` value, and the `dtype` that the narrow values stand for."""

    def __init__(self, layer: NamedArrays) -> None:
        self._layer, self.arrays, self.meta = layer, layer.arrays, layer.meta
        self.dtype = np.dtype(self.meta['dtype'])
        self.lengths = np.ascontiguousarray(self.arrays['shapes'][:, 0])
        # How many ids each sentence has.
        self.sizes = self.arrays.get('sizes', self.lengths)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._layer,)

    def value(self, row: int) -> torch.Tensor:
        return torch.from_numpy(self.row(row).astype(self.dtype))

    @abstractmethod
    def row(self, row: int) -> Array:
        """One sentence, unpadded and narrow."""

    @abstractmethod
    def pad(self, gather: Gather) -> Array:
        """A batch, padded and narrow."""

    def pack(self, gather: Gather) -> Array:
        """A batch's tokens end to end, narrow. Only their further axes are padded."""
        rows = [self.row(row) for row in gather.rows.tolist()]
        rest = self.arrays['shapes'][gather.rows, 1:].max(axis=0, initial=0).tolist()
        bounds, pad = offsets_of(list(map(len, rows))).tolist(), narrow(np.array(self.meta['pad']))
        tokens = np.full((bounds[-1], *rest), pad, np.result_type(pad, *rows[:1]))
        for start, row in zip(bounds, rows, strict=False):
            tokens[start:][tuple(map(slice, row.shape))] = row
        return tokens


class Sequences(IdColumn):
    """One id for each token. Element 0 of `values` is the padding."""

    @cached_property
    def starts(self) -> Array:
        return offsets_of(self.lengths)[:-1] + 1

    @cached_property
    def lengths_digest(self) -> bytes:
        return hashlib.sha256(self.lengths.data).digest()

    def row(self, row: int) -> Array:
        return self.arrays['values'][self.starts[row] : self.starts[row] + int(self.lengths[row])]

    def pad(self, gather: Gather) -> Array:
        return self.arrays['values'].take(gather.positions(self), mode='clip')

    def pack(self, gather: Gather) -> Array:
        return self.arrays['values'].take(gather.flat_positions(self))

    def flat(self, rows: Array) -> Array:
        """The values of some sentences, end to end."""
        return self.arrays['values'].take(spread(self.starts[rows], self.lengths[rows]))


class Scalars(Sequences):
    """One id for each sentence."""

    def row(self, row: int) -> Array:
        return super().row(row).reshape(())

    def pad(self, gather: Gather) -> Array:
        return self.flat(gather.rows)


class Pieces(Sequences):
    """Several ids for each token. `values` holds type ids, and each type's pieces are stored once.

    `head` is a padded matrix of every type's first pieces, so that a batch is one `take` of rows. The few types
    too long for it are listed in `long_types`, and the rest of their pieces in `tail`.
    """

    def row(self, row: int) -> Array:
        return self._pieces(super().row(row), int(self.arrays['shapes'][row, 1]))

    def pad(self, gather: Gather) -> Array:
        return self._pieces(super().pad(gather), self._width(gather))

    def pack(self, gather: Gather) -> Array:
        return self._pieces(super().pack(gather), self._width(gather))

    def unpadded(self, rows: Array) -> tuple[Array, Array]:
        """The pieces of some sentences end to end, and each token's number of them. No piece may equal the padding."""
        types, (pieces, starts, sizes) = self.flat(rows).astype(np.intp), self._table
        sizes = sizes.take(types)
        return pieces.take(spread(starts.take(types), sizes)), sizes

    @cached_property
    def _table(self) -> tuple[Array, Array, Array]:
        """Every type's pieces end to end, where each starts, and how many it has."""
        head, tail, long_types = (self.arrays[name] for name in ('head', 'tail', 'long_types'))
        is_piece = head != self.meta['pad']
        sizes = is_piece.sum(1)
        places = np.repeat(np.cumsum(sizes)[long_types], self.arrays['tail_lengths'])
        pieces = np.insert(head[is_piece].astype(np.result_type(head, tail)), places, tail)
        sizes[long_types] += self.arrays['tail_lengths']
        return pieces, offsets_of(sizes), sizes

    @cached_property
    def _tail_offsets(self) -> Array:
        return offsets_of(self.arrays['tail_lengths'])

    def _width(self, gather: Gather) -> int:
        return int(self.arrays['shapes'].take(gather.rows, axis=0)[:, 1].max(initial=0))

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


class Dense(IdColumn):
    """A dense tensor of two or more axes for each sentence."""

    @cached_property
    def _offsets(self) -> Array:
        return offsets_of(self.arrays['shapes'].prod(axis=1, dtype=np.int64)) + 1

    def row(self, row: int) -> Array:
        return self.arrays['values'][self._offsets[row] : self._offsets[row + 1]].reshape(self.arrays['shapes'][row])

    def pad(self, gather: Gather) -> Array:
        length, *rest = self.arrays['shapes'][gather.rows].max(axis=0, initial=0).tolist()
        values = self.arrays['values']
        padded = np.full((len(gather.rows), length + gather.extra, *rest), values[0])
        for target, row in zip(padded, gather.rows.tolist(), strict=True):
            tensor = self.row(row)
            target[tuple(map(slice, tensor.shape))] = tensor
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
        dtype = np.result_type(values, fills, narrow(np.array([pad])))
        # A chart has two kinds of row: one of fills that ends in padding, and one of padding alone.
        lines = np.full((len(rows) + 1, width), pad, dtype)
        np.copyto(lines[1:], fills[:, None], where=np.arange(width) < shapes[:, 1:])
        charts = lines.take(np.arange(1, len(rows) + 1)[:, None] * (np.arange(height) < shapes[:, :1]), axis=0)
        entries = spread(self._offsets[rows], counts)
        corners = self.arrays['corners'].take(entries, axis=0)
        charts[np.repeat(np.arange(len(rows)), counts), corners[:, 0], corners[:, 1]] = values.take(entries)
        return charts


COLUMN_KINDS: dict[str, type[IdColumn]] = {
    'scalars': Scalars,
    'sequences': Sequences,
    'pieces': Pieces,
    'blocks': Dense,
    'charts': Charts,
}
