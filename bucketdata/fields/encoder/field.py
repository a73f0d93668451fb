"""The field that composes to an `Encoding`, and its column."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bucketdata.arrays.gather import Gather, Stack
from bucketdata.arrays.ids import IdColumn, NamedArrays, Pieces
from bucketdata.arrays.packing import packing_of
from bucketdata.arrays.ragged import INT64, Array, offsets_of, spread
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.tensors import Widen, widen
from bucketdata.arrays.windows import Passages, Windows
from bucketdata.fields.encoder.encoding import Encoding
from bucketdata.fields.encoder.packed_encoding import PackedEncoding
from bucketdata.fields.field import GivesKnownPieces
from bucketdata.fields.subword import SubwordField


class EncoderField(SubwordField):
    """What `TransformerTokenizer.encoder` makes. A sentence's own ids are `[words, pieces]`, padded with -1."""

    def __init__(self, name: str, tokenizer: GivesKnownPieces, windows: Windows, unk: Any, root: Any) -> None:
        # A word keeps as many pieces as fit one window.
        super().__init__(name, unk=unk, bos=root, tokenize=tokenizer, fix_len=windows.room)
        self.windows = windows

    def __repr__(self) -> str:
        options = ', '.join(
            f'{name}={getattr(self.windows, name)}' for name in ('max_pieces', 'stride', 'context', 'root')
        )
        return f'{self.tokenize!r}.encoder({self.name!r}, {options})'

    @property
    def pad_index(self) -> int:
        """No id of the model, since a word may be spelled like its pad token."""
        return -1

    def compose(self, batch: Iterable[Any]) -> Encoding:
        passages = Passages.join([passages_of(self, ids, None) for ids in batch])
        return encoding_of(self, passages, 0, Shaping(), widen)

    def _words(self, sequence: Any) -> list[list[Any]]:
        assert isinstance(self.tokenize, GivesKnownPieces)
        if not isinstance(sequence, str):
            return self.tokenize.split_words(list(sequence))
        # In a script without spaces, a "word" of running text may be a paragraph. Its pieces then count as words.
        words, room = self.tokenize.split_text(sequence), self.windows.room
        return [part for word in words for part in ([word] if len(word) < room else ([piece] for piece in word))]


class EncodedColumn(IdColumn):
    """An encoder's ids. For context, `documents` has the row at which each starts, and one past the last."""

    def __init__(self, layer: NamedArrays, stored: IdColumn, windows: Windows, documents: Array | None) -> None:
        super().__init__(layer)
        self._stored, self._windows, self._documents = stored, windows, documents
        self._n_pieces = stored.sizes.astype(np.int64) - windows.root
        self._offsets = offsets_of(self._n_pieces if windows.context else [])
        n_context: Array | int = 0
        if documents is not None:
            first, stop = (self._offsets[bound] for bound in self._document_of(np.arange(len(self._n_pieces))))
            n_context = np.minimum([self._offsets[:-1] - first, stop - self._offsets[1:]], windows.context).sum(0)
        self.sizes = windows.size(self._n_pieces, n_context)
        for row in np.flatnonzero(self._n_pieces > windows.room).tolist():
            self.sizes[row] = windows.size_of_long(self._unpadded(np.array([row]))[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return EncodedColumn, (self._layer, self._stored, self._windows, self._documents)

    @property
    def own_sizes(self) -> Array:
        """Each sentence's pieces and specials, without any context or overlap."""
        return self._n_pieces + (self._windows.max_pieces - self._windows.room)

    def row(self, row: int) -> Array:
        return self._stored.row(row)

    def gather(self, gather: Gather) -> list[Stack]:
        return self._stored.gather(gather)

    def passages(self, rows: Array) -> Passages:
        if self._documents is None:
            ends = offsets_of(self.lengths.take(rows))
            return Passages(*self._unpadded(rows), np.stack([ends[:-1], ends[:-1], ends[1:], ends[1:]], 1))
        rows, offsets, reach = rows.astype(np.int64), self._offsets, self._windows.context
        first, stop = self._document_of(rows)
        first = np.maximum(first, offsets.searchsorted(offsets[rows] - reach, 'right') - 1)
        stop = np.minimum(stop, offsets.searchsorted(offsets[rows + 1] + reach))
        around, places = spread(first, stop - first), offsets_of(stop - first)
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


def encoding_of(field: EncoderField, passages: Passages, extra_words: int, shaping: Shaping, widen: Widen) -> Encoding:
    laid = field.windows.lay_out(passages, extra_words, shaping)
    places = tuple(widen(array, INT64) for array in (laid.sentences, laid.firsts, laid.counts))
    # A mask of the padding alone would let packed sentences attend to each other.
    names = [name for name in laid.inputs if not (shaping.packed and name == 'attention_mask')]
    inputs = {name: widen(laid.inputs[name], INT64) for name in names}
    if not shaping.packed:
        return Encoding(inputs, places, field.windows.root)
    encoding = PackedEncoding(inputs, places, field.windows.root)
    encoding.packing = packing_of(laid.lengths, laid.inputs['input_ids'].size, widen)
    return encoding


def passages_of(field: EncoderField, ids: Any, home: tuple[Any, int] | None) -> Passages:
    """A sentence that has these ids, in the context of a row of a column."""
    alone = _alone(np.asarray(ids), field.windows.root)
    if not field.windows.context:
        return alone
    if home is None or not isinstance(home[0], EncodedColumn):
        raise ValueError(
            f'Field {field.name!r} takes context from a corpus, so it needs the sentences of a built Dataset, '
            'and not copies of them or their ids.'
        )
    return home[0].passages(np.array([home[1]])).with_sentence(alone)


def encoded_size(field: EncoderField, ids: Any) -> int:
    """The most that a sentence with these ids takes from the budget."""
    windows, (pieces, sizes, _) = field.windows, _alone(np.asarray(ids), field.windows.root)
    if len(pieces) > windows.room:
        return windows.size_of_long(sizes)
    return int(windows.size(np.array(len(pieces)), 2 * windows.context))


def encoders_in(fields: Sequence[Any]) -> list[EncoderField]:
    return [field for field in fields if isinstance(field, EncoderField)]


def _alone(ids: Array, has_root: bool) -> Passages:
    is_piece = ids >= 0
    is_piece[: int(has_root)] = False
    return Passages(ids[is_piece], is_piece.sum(1), np.array([[0, 0, len(ids), len(ids)]]))
