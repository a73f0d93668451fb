"""The field that composes to an `Encoding`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch

from bucketdata.arrays.gather import Stack
from bucketdata.arrays.ids import Column, IdColumn, NamedArrays
from bucketdata.arrays.packing import packing_of
from bucketdata.arrays.ragged import INT64, Array, narrow, offsets_of, spread
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.tensors import Widen
from bucketdata.arrays.windows import ModelRows, Passages, Windows
from bucketdata.fields.encoder.column import EncodedColumn, StandIns
from bucketdata.fields.encoder.encoding import Encoding
from bucketdata.fields.encoder.packed_encoding import PackedEncoding
from bucketdata.fields.field import GivesKnownPieces
from bucketdata.fields.kind import Beside, Counts, kind_for
from bucketdata.fields.placing import Placed, Placing
from bucketdata.fields.shards import open_column
from bucketdata.fields.subword import SubwordField, SubwordKind
from bucketdata.support.tagged_json import TaggedJSON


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
        kind = EncoderKind(self, frozenset())
        values = [torch.as_tensor(ids) for ids in batch]
        column = kind.column_of(values, [None] * len(values))
        return kind.encoding(
            self.windows.lay_out(column.passages(np.arange(len(values))), 0, Shaping()), False, Widen()
        )

    def _words(self, sequence: Any) -> list[list[Any]]:
        assert isinstance(self.tokenize, GivesKnownPieces)
        if not isinstance(sequence, str):
            return self.tokenize.split_words(list(sequence))
        # In a script without spaces, a "word" of running text may be a paragraph. Its pieces then count as words.
        words = self.tokenize.split_text(sequence)
        room = self.windows.room
        return [part for word in words for part in ([word] if len(word) < room else ([piece] for piece in word))]


@kind_for(EncoderField)
class EncoderKind(SubwordKind):
    field: EncoderField
    windows: Windows
    has_pieces = False
    # Windows are cut when a batch is made.
    unkeyed = ('distinct', 'windows')

    def __init__(self, field: EncoderField, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        self.windows = field.windows
        self.needs_list = False

    def n_tokens(self, cell: Any) -> int:
        return len(self.field._words(cell) if isinstance(cell, str) else cell)

    def open(self, layer: NamedArrays, codec: TaggedJSON, neighbourhoods: Callable[[], list[Any]]) -> Any:
        stored = open_column(layer, codec)
        if not isinstance(stored, IdColumn):
            return stored
        if not self.windows.context:
            return EncodedColumn(stored, self.windows, None)
        keys = neighbourhoods()
        changes = (row for row, (before, own) in enumerate(pairwise(keys), 1) if before != own)
        return EncodedColumn(stored, self.windows, np.array([0, *changes, len(keys)]))

    def column_of(self, values: list[Any], origins: Sequence[Any]) -> EncodedColumn:
        stored = super().column_of([torch.as_tensor(ids) for ids in values], origins)
        if not self.windows.context:
            return EncodedColumn(stored, self.windows, None)
        if not all(origin and isinstance(origin[0], EncodedColumn) for origin in origins):
            raise ValueError(
                f'Field {self.field.name!r} takes context from a corpus, so it needs the sentences of a built Dataset, '
                'and not copies of them or their ids.'
            )
        return StandIns(stored, self.windows, origins)

    def measure(self, column: Any, rows: Array) -> Counts:
        """A step's tokens are each sentence's pieces and specials, without any context or overlap."""
        counts = super().measure(column, rows)
        if not isinstance(column, EncodedColumn):
            return counts
        return counts._replace(tokens=column.n_pieces.take(rows) + (self.windows.max_pieces - self.windows.room))

    def check(self, column: Any, beside: Beside) -> None:
        if isinstance(column, EncodedColumn):
            problem = f'a word that fills a whole row of {self.windows.max_pieces} pieces. Any more of it is left out'
            self.report(column.arrays['shapes'][beside.rows, 1] >= self.windows.room, problem, beside)

    def padded_columns(self, column: Any) -> list[IdColumn]:
        return []

    def is_cheap(self, column: Column) -> bool:
        return isinstance(column, EncodedColumn)

    def place_arrays(self, ids: Taken, placing: Placing) -> Placed:
        pairs = zip(ids.batches(), placing.extras, strict=True)
        rows = [self.windows.lay_out(_passages(batch), extra, placing.shaping) for batch, extra in pairs]
        return Placed(rows, ids.lengths() if placing.shaping.packed else None)

    def along_pieces(self, placed: Placed, ids: Taken) -> list[Stack]:
        """Another field's values for each piece, each where its word is scored in the model's rows."""
        stacks = []
        for number, (rows, batch) in enumerate(zip(placed.items, ids.batches(), strict=True)):
            (stack,) = batch.gather(None)
            (values,) = stack.arrays()
            counts = rows.counts.astype(np.int64)
            if self.windows.root and placed.lengths is None:
                counts[:, 0] = 0
            elif self.windows.root:
                counts[offsets_of(ids.by_batch(cast(Array, placed.lengths))[number])[:-1]] = 0
            pad = narrow(np.array(batch.shares()[0][0].meta['pad']))
            array = np.full((*rows.inputs['input_ids'].shape, *values.shape[1:]), pad, np.result_type(pad, values))
            array.reshape(-1, *values.shape[1:])[spread(rows.firsts.ravel(), counts.ravel())] = values
            stacks.append(Stack.of_one(array, stack.dtype, number))
        return stacks

    def assemble(self, placed: Placed, placing: Placing) -> list[Any]:
        return [self.encoding(rows, placing.shaping.packed, placing.widen) for rows in placed.items]

    def encoding(self, rows: ModelRows, is_packed: bool, widen: Widen) -> Encoding:
        places = tuple(widen(array, INT64) for array in (rows.sentences, rows.firsts, rows.counts))
        # A mask of the padding alone would let packed sentences attend to each other.
        names = [name for name in rows.inputs if not (is_packed and name == 'attention_mask')]
        inputs = {name: widen(rows.inputs[name], INT64) for name in names}
        if not is_packed:
            return Encoding(inputs, places, self.windows.root)
        encoding = PackedEncoding(inputs, places, self.windows.root)
        encoding.packing = packing_of(rows.lengths, rows.inputs['input_ids'].size, widen)
        return encoding

    def n_cells(self, composed: Any, is_packed: bool, is_counted: bool) -> int:
        return composed['input_ids'].numel() if isinstance(composed, Encoding) else 0


def _passages(ids: Taken) -> Passages:
    shares = ids.shares()
    found = [column.passages(rows) for column, _, rows in shares]
    if len(found) == 1:
        return cast(Passages, found[0])
    passages = Passages.join(found)
    return passages._replace(bounds=passages.bounds[np.argsort(np.concatenate([where for _, where, _ in shares]))])
