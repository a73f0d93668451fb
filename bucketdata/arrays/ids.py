"""Id columns: what a field makes of a corpus, in narrow arrays, and how a batch is gathered from them.

Every array is a concatenation over sentences (lengths are stored, not offsets), so shards join by appending.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch

from bucketdata.arrays.gather import Gather, Stack, runs_of
from bucketdata.arrays.ragged import Array, max_rows, narrow, narrowest, offsets_of, spread


class Column(Protocol):
    """A field's numericalised values."""

    def value(self, row: int) -> Any: ...


class NamedArrays(Protocol):
    @property
    def arrays(self) -> dict[str, Array]: ...

    @property
    def meta(self) -> dict[str, Any]: ...


class IdColumn(ABC):
    """One field's ids. `meta` gives the `kind`, the `pad` value, and the `dtype` that the narrow values stand for."""

    has_tokens = True

    def __init__(self, layer: NamedArrays) -> None:
        self._layer = layer
        self.arrays = layer.arrays
        self.meta = layer.meta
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
    def gather(self, gather: Gather) -> list[Stack]:
        """The batches, narrow."""


class Sequences(IdColumn):
    """One id for each token. Element 0 of `values` is the padding."""

    @cached_property
    def starts(self) -> Array:
        # Every rank holds these, so they are no wider than they need be.
        starts = np.ones(len(self.lengths), np.promote_types(np.int32, narrowest(0, len(self.arrays['values']))))
        starts[1:] = self.lengths[:-1]
        return np.add.accumulate(starts, dtype=starts.dtype, out=starts)

    @cached_property
    def _lengths_digest(self) -> bytes:
        return hashlib.sha256(self.lengths.data).digest()

    def row(self, row: int) -> Array:
        return self.arrays['values'][self.starts[row] : self.starts[row] + int(self.lengths[row])]

    def gather(self, gather: Gather) -> list[Stack]:
        positions, runs = gather.places(lambda: self.starts, self.lengths, self._lengths_digest)
        return [Stack(self.arrays['values'].take(positions), self.dtype, range(len(runs)), runs)]

    def flat(self, rows: Array) -> Array:
        """The values of some sentences, end to end."""
        return self.arrays['values'].take(spread(self.starts[rows], self.lengths[rows]))


class Scalars(Sequences):
    """One id for each sentence."""

    has_tokens = False

    def row(self, row: int) -> Array:
        return super().row(row).reshape(())

    def gather(self, gather: Gather) -> list[Stack]:
        runs = gather.by_sentence()
        return [Stack(self.flat(gather.rows), self.dtype, range(len(runs)), runs)]


class Pieces(Sequences):
    """Several ids for each token. `values` holds type ids, and each type's pieces are stored once.

    `head` is a padded matrix of every type's first pieces, so that a batch is one `take` of rows. The few types
    too long for it are listed in `long_types`, and the rest of their pieces in `tail`.
    """

    def row(self, row: int) -> Array:
        return self._pieces(super().row(row), int(self.arrays['shapes'][row, 1]))

    def gather(self, gather: Gather) -> list[Stack]:
        ((types, _, _, runs),) = super().gather(gather)
        by_width = defaultdict(list)
        widths = max_rows(self.arrays['shapes'].take(gather.rows, axis=0)[:, 1], gather.bounds)
        for number, width in enumerate(widths.tolist()):
            by_width[width].append(number)
        stacks = []
        for width, numbers in by_width.items():
            own = [types[runs[n][0]] for n in numbers]
            shapes = [(*runs[n][1], width) for n in numbers]
            pieces = self._pieces(np.concatenate(own), width)
            stacks.append(Stack(pieces, self.dtype, numbers, runs_of(map(len, own), shapes)))
        return stacks

    def unpadded(self, rows: Array) -> tuple[Array, Array]:
        """The pieces of some sentences end to end, and each token's number of them. No piece may equal the padding."""
        types = self.flat(rows).astype(np.intp)
        (pieces, starts, sizes) = self._table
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

    def _pieces(self, types: Array, width: int) -> Array:
        head = self.arrays['head'].take(types, axis=0)
        head_width = head.shape[-1]
        if width <= head_width:
            return head[..., :width]
        tail = self.arrays['tail']
        long_types = self.arrays['long_types']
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

    def gather(self, gather: Gather) -> list[Stack]:
        return [Stack.of_one(self._batch(batch), self.dtype, n) for n, batch in enumerate(gather.batches())]

    def _batch(self, gather: Gather) -> Array:
        shapes = self.arrays['shapes'][gather.rows]
        pad = self.arrays['values'][0]
        length, *rest = shapes.max(axis=0, initial=0).tolist()
        if gather.extras is None:
            starts = offsets_of(shapes[:, 0]).tolist()
            batch = np.full((starts[-1], *rest), pad)
            targets: Iterable[Array] = (batch[start:] for start in starts[:-1])
        else:
            targets = batch = np.full((len(shapes), length + gather.extras[0], *rest), pad)
        for target, row in zip(targets, gather.rows.tolist(), strict=True):
            tensor = self.row(row)
            target[tuple(map(slice, tensor.shape))] = tensor
        return batch


class Charts(IdColumn):
    """A sparse matrix for each sentence: `counts[row]` `values` at `corners`, and `fills[row]` elsewhere."""

    @cached_property
    def _offsets(self) -> Array:
        return offsets_of(self.arrays['counts'])

    def row(self, row: int) -> Array:
        chart: Array = self._padded(np.array([row]), 0)[0]
        return chart

    def gather(self, gather: Gather) -> list[Stack]:
        charts = (self._padded(batch.rows, sum(batch.extras or ())) for batch in gather.batches())
        return [Stack.of_one(array, self.dtype, number) for number, array in enumerate(charts)]

    def _padded(self, rows: Array, extra: int) -> Array:
        values = self.arrays['values']
        pad = self.meta['pad']
        shapes = self.arrays['shapes'][rows]
        fills = self.arrays['fills'][rows]
        counts = self.arrays['counts'][rows]
        height, width = (side + extra for side in shapes.max(axis=0, initial=0).tolist())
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


def is_by_row(name: str) -> bool:
    """Whether a column's array of that name has an entry for each sentence. A part's names start with its own."""
    return name.rpartition('/')[2] in ('shapes', 'sizes', 'counts', 'fills')
