"""The field of characters and word pieces."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.gather import by_batch
from bucketdata.arrays.ids import NamedArrays
from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import INT64, Array, Shard, distinct_rows, max_rows, narrow, offsets_of, spread, sum_rows
from bucketdata.arrays.strings import Strings
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.tensors import Widen
from bucketdata.fields.field import Field, GivesKnownPieces, ids_of, numbers_of
from bucketdata.fields.id_kind import TypeIds
from bucketdata.fields.kind import Beside, kind_for
from bucketdata.fields.placing import Placed, Placing, place_tokens
from bucketdata.fields.tokens import Ends, TokensKind, TypeGroup, joined
from bucketdata.support.checks import map_located, whole_number
from bucketdata.support.tagged_json import TaggedJSON

_MOST_PIECES = 1 << 27
# Pieces beyond this many are stored apart, so that one long URL does not widen the table for every type.
_HEAD_WIDTH = 24


class SubwordField(Field):
    """Turns each token into several ids: those of its characters, or of the pieces that `tokenize` makes of it.

    It takes the arguments of `Field`, but `fn` and `tokenize` each take one token.
    `fix_len` caps a token's pieces, and 0 means no cap.

    With `distinct`, a batch is `(spellings, index)`, where `spellings[index]` is what it would be without. A model can
    then read each spelling once.
    """

    distinct = False

    def __init__(self, *args: Any, fix_len: int = 0, distinct: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fix_len = whole_number('fix_len', max(fix_len or 0, 0), 0)
        # Only where it is set, since a field's attributes may be part of a cache's key.
        if distinct:
            self.distinct = True

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        for sequence in sequences:
            words = self._words(sequence)
            ids = ids_of(self, [piece for word in words for piece in word]).tolist()
            start = 0
            rows = [] if self.bos is None else [[self.bos_index]]
            for word in words:
                rows.append(ids[start : start + len(word)][: self.fix_len or None] or [self.unk_index])
                start += len(word)
            if self.eos is not None:
                rows.append([self.eos_index])
            width = max(map(len, rows), default=0)
            pad = self.pad_index
            if width * len(rows) > _MOST_PIECES:
                raise ValueError(f'its words are padded to {width:,} pieces, which takes gigabytes. Pass fix_len=')
            padded = numbers_of([row + [pad] * (width - len(row)) for row in rows])
            tensor = torch.from_numpy(padded.reshape(len(rows), width))
            # The ids do not tell this, since a piece may have the padding's id.
            vars(tensor)['n_pieces'] = sum(map(len, rows))
            yield tensor

    def compose(self, batch: Iterable[Any]) -> Any:
        pieces = super().compose(batch)
        return _distinct_of(pieces) if self.distinct else pieces

    def _words(self, sequence: Any) -> list[list[Any]]:
        return [list(self.preprocess(token)) for token in sequence]

    def _pretrained_tokens(self, tokens: list[str]) -> list[Any]:
        return self._lowered(tokens) if self.lower else tokens


@kind_for(SubwordField)
class SubwordKind(TokensKind):
    field: SubwordField
    rank = 2
    has_pieces = True
    unkeyed: tuple[str, ...] = ('distinct',)

    def is_tokenwise(self) -> bool:
        return True

    def is_outdated(self, layer: NamedArrays, cells: Iterable[Any]) -> bool:
        """Sentence by sentence, last pieces with the padding's id were not counted."""
        pad_is_piece = self.field.pad in (None, self.field.unk) or not self.uses_vocab
        is_miscounted = layer.meta['kind'] == 'blocks' and pad_is_piece and self.field.pad_index >= 0
        return is_miscounted or super().is_outdated(layer, cells)

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        return (piece for token in cell for piece in self.field.preprocess(token))

    def n_tokens(self, cell: Any) -> int:
        return len(cell)

    def group(self, types: Strings | list[Any], counts: Array, first: int, text_kind: str) -> TypeGroup:
        field = self.field
        if field.fn is None and field.tokenize is None and isinstance(types, Strings):
            code_points, lengths = types.code_points()
            seen = np.bincount(code_points) > 0
            tokens = [chr(point).lower() if field.lower else chr(point) for point in np.flatnonzero(seen).tolist()]
            pieces = narrow(np.cumsum(seen) - seen).take(code_points)
        else:
            words = self.split_types(list(types), first)
            flat = list(chain.from_iterable(words))
            tokens = list(dict.fromkeys(flat))
            numbers = {piece: number for number, piece in enumerate(tokens)}
            pieces = np.fromiter(map(numbers.__getitem__, flat), np.int64, len(flat))
            lengths = np.fromiter(map(len, words), np.int64, len(words))
        totals = np.bincount(pieces, np.repeat(counts, lengths), len(tokens)).astype(np.int64)
        return TypeGroup(tokens, totals, pieces, lengths)

    def split_types(self, types: list[Any], first: int) -> list[list[Any]]:
        field = self.field
        if isinstance(field.tokenize, GivesKnownPieces) and field.tokenize._splits_in_bulk() and not field.lower:
            return field.tokenize.split_words(types if field.fn is None else map_located(field.fn, types, first))
        return map_located(lambda token: list(field.preprocess(token)), types, first)

    def type_ids(self, meta: dict[str, Any], ids: Array, lengths: list[Any]) -> TypeIds:
        table, widths = _piece_table(self.field, ids, joined(lengths))
        # Each type's row of the table, and its length.
        rows = np.stack((narrow(np.arange(3, len(widths))), narrow(widths[3:])), axis=1)
        ends = Ends(None if self.field.bos is None else 1, None if self.field.eos is None else 2)
        return TypeIds({'kind': 'pieces', **meta}, [table], rows, partial(_pieces, ends))

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        arrays, meta = super().to_shard(values, codec)
        if meta.get('rank') == 2:
            arrays['sizes'] = narrow(np.array(list(map(self._n_pieces, values)), np.int64))
        return arrays, meta

    def check(self, column: Any, beside: Beside) -> None:
        if isinstance(self.field.tokenize, GivesKnownPieces):
            limit = self.field.tokenize._piece_limit()
            problem = f"more pieces than the model's limit of {limit}. tokenizer.encoder() would cut windows"
            beside.warn(self.field.name, column.sizes[beside.rows].astype(int) > limit, problem)

    def place_arrays(self, ids: Taken, placing: Placing) -> Placed:
        return place_tokens(ids, placing, width=self.field.fix_len)

    def assemble(self, placed: Placed, placing: Placing) -> list[Any]:
        if not self.field.distinct:
            return super().assemble(placed, placing)
        stacks = placed.items
        return by_batch(stacks, ([_distinct(a, each.dtype, placing.widen) for a in each.arrays()] for each in stacks))

    def spelled_out(self, composed: Any) -> Any:
        return composed[0][composed[1]] if self.field.distinct and isinstance(composed, tuple) else composed

    def spelled_like(self, composed: Any, tensor: torch.Tensor) -> Any:
        return _distinct_of(tensor) if isinstance(composed, tuple) else tensor

    def n_cells(self, composed: Any, is_packed: bool, is_counted: bool) -> int:
        pieces = self.spelled_out(composed)
        n_words = super().n_cells(pieces, is_packed, is_counted)
        if not is_counted or not n_words or pieces.dim() != (2 if is_packed else 3):
            return n_words
        # An op may have made these ids, so nothing else tells their number.
        by_row = (pieces != self.field.pad_index).flatten(0 if is_packed else 1).sum(-1)
        return max(n_words, by_row.numel() * int(by_row.max()))

    def _n_pieces(self, ids: torch.Tensor) -> int:
        """Ids that only a user's own code has made are counted up to each word's last that is no padding."""
        if 'n_pieces' in vars(ids) or not ids.numel():
            return int(vars(ids).get('n_pieces', len(ids)))
        array = ids.numpy(force=True)
        return int(((array != self.field.pad_index) * np.arange(1, array.shape[1] + 1)).max(axis=1).clip(1).sum())


def _distinct(pieces: Array, dtype: np.dtype[Any], widen: Widen) -> tuple[torch.Tensor, torch.Tensor]:
    spellings, index = distinct_rows(pieces)
    return widen(spellings, dtype), widen(index, INT64)


def _distinct_of(pieces: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    array = pieces.numpy(force=True)
    return _distinct(array, array.dtype, Widen())


def _pieces(ends: Ends, chunk: TextColumn, rows: Array) -> dict[str, Array]:
    types, offsets = ends.around(rows[:, 0].take(chunk.ids), chunk.offsets)
    n_pieces = narrow(rows[:, 1]).take(chunk.ids)
    n_tokens = np.diff(offsets)
    n_ends = 2 - ends.count(None)
    widths = max_rows(n_pieces, chunk.offsets).clip(min=min(n_ends, 1))
    sizes = sum_rows(n_pieces, chunk.offsets) + n_ends
    return {'values': types, 'shapes': narrow(np.stack((n_tokens, widths), axis=1)), 'sizes': narrow(sizes)}


def _piece_table(field: SubwordField, ids: Array, lengths: Array) -> tuple[dict[str, Array], Array]:
    """The arrays of a table whose rows are padding, `bos`, `eos`, then the types; and each row's length."""
    specials = narrow(np.array([field.pad_index, field.bos_index, field.eos_index, field.unk_index]))
    ids = np.concatenate((specials, ids))
    starts = np.concatenate(([0, 1, 2], np.where(lengths > 0, offsets_of(lengths)[:-1] + len(specials), 3)))
    lengths = np.concatenate(([0, 1, 1], lengths.astype(np.int64).clip(1, field.fix_len or None)))
    width = min(int(lengths.max()), _HEAD_WIDTH)
    head = np.full((len(lengths), width), ids[0])
    reaching = np.arange(len(lengths))
    for position in range(width):
        reaching = reaching[lengths[reaching] > position]
        head[reaching, position] = ids[starts[reaching] + position]
    long_types = np.flatnonzero(lengths > width)
    tail_lengths = lengths[long_types] - width
    tail = ids[spread(starts[long_types] + width, tail_lengths)]
    table = {'head': head, 'long_types': long_types, 'tail': tail, 'tail_lengths': tail_lengths}
    return {**table, 'values': np.zeros(1, np.uint8)}, lengths
