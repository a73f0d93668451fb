"""The field that composes to an `Encoding`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, chain, islice, pairwise
from typing import Any, cast

import numpy as np
import torch

from bucketdata.arrays.characters import PlacedTexts
from bucketdata.arrays.gather import Stack
from bucketdata.arrays.ids import Column, IdColumn, NamedArrays
from bucketdata.arrays.packing import packing_of
from bucketdata.arrays.ragged import INT64, Array, Shard, narrow, offsets_of, spread
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.tensors import Widen
from bucketdata.arrays.windows import Frame, ModelRows, Passages, Windows
from bucketdata.fields.encoder import stored
from bucketdata.fields.encoder.cells import Given, given, given_lead, is_text_or_words
from bucketdata.fields.encoder.column import EncodedColumn, StandIns
from bucketdata.fields.encoder.doubts import doubts_about
from bucketdata.fields.encoder.encoded import Encoded, Form, fitted
from bucketdata.fields.encoder.encoding import Encoding
from bucketdata.fields.encoder.packed_encoding import PackedEncoding
from bucketdata.fields.field import GivesKnownPieces, ids_of
from bucketdata.fields.kind import Beside, Counts, kind_for, kind_with, refuse_hooks
from bucketdata.fields.placing import Draw, Placed, Placing
from bucketdata.fields.shards import objects_shard, open_column
from bucketdata.fields.subword import SubwordField, SubwordKind
from bucketdata.support.checks import map_located
from bucketdata.support.fingerprint import Fingerprinter
from bucketdata.support.tagged_json import TaggedJSON


class EncoderField(SubwordField):
    """What `TransformerTokenizer.encoder` makes. A sentence's own ids are `[words, pieces]`, padded with -1.

    `truncate` is the side on which a long sentence is cut, if it is. `fn` takes a whole cell, and not a word.
    """

    tokenize: Any
    # The value of `encoder(predict=)` that chooses this class.
    predict: str | None = None
    # These are set on a field only where they are given, since its attributes are part of a cache's key.
    truncate: str | None = None
    after: Any = None

    def __init__(self, name: str, tokenizer: GivesKnownPieces, windows: Windows, unk: Any, root: Any) -> None:
        # A word keeps as many pieces as fit one window.
        super().__init__(name, unk=unk, bos=root, tokenize=tokenizer, fix_len=windows.room)
        self.windows = windows

    def __repr__(self) -> str:
        shown = ('max_pieces', 'root') if self.truncate else ('max_pieces', 'stride', 'context', 'root')
        options = [f'{name}={getattr(self.windows, name)}' for name in shown]
        options += ['truncate=True'] if self.truncate else []
        options += [] if self.after is None else [f'after={self.after!r}']
        options += [] if self.predict is None else [f'predict={self.predict!r}']
        options += [] if self.fn is None else [f'fn={getattr(self.fn, "__name__", self.fn)}']
        return f'{self.tokenize!r}.encoder({self.name!r}, {", ".join(options)})'

    @property
    def pad_index(self) -> int:
        """-1, and not the model's own id of padding, since a word may be spelled like the pad token."""
        return -1

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        kind = kind_with(self, frozenset())
        if kind.reads:
            raise TypeError(f'Field {self.name!r} reads two columns. Use Batch.of(transform, sentences).')
        return (kind.ids(sequence) for sequence in sequences)

    def compose(self, batch: Iterable[Any]) -> Encoding:
        kind: EncoderKind = kind_with(self, frozenset())
        values = list(batch)
        indices = np.arange(len(values))
        passages = kind.column_of(values, [None] * len(values)).passages(indices)
        return kind.encoding(kind.laid_out(passages, 0, Shaping(), Draw((), indices)), False, Widen())

    @staticmethod
    def _frame(tokenizer: Any, has_lead: bool) -> Frame:
        """The specials around a row's pieces. A subclass raises here if it cannot use the tokenizer."""
        return cast(Frame, tokenizer._frame(is_pair=has_lead))

    def _markers(self) -> set[str]:
        """The specials that a text should not hold."""
        return cast(set[str], self.tokenize._markers())

    def _words(self, sequence: Any) -> list[list[Any]]:
        return cast(list[list[Any]], self.tokenize.split_words(list(sequence)))


@kind_for(EncoderField)
class EncoderKind(SubwordKind):
    field: EncoderField
    windows: Windows
    has_pieces = False
    # The classes of what a batch holds.
    padded_encoding: type[Encoding] = Encoding
    packed_encoding: type[PackedEncoding] = PackedEncoding
    # Windows are cut when a batch is made.
    unkeyed: tuple[str, ...] = ('distinct', 'windows')

    def __init__(self, field: EncoderField, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        self.windows = field.windows
        self.needs_list = False
        self.counted_by_type = ()
        if field.after is not None:
            refuse_hooks(field, hooks, 'Do that work in fn')
            self.reads = (*self.reads, field.after)

    @property
    def is_threaded(self) -> bool:  # type: ignore[override]
        return not self.needs_probe and self.field.tokenize._is_parallel()

    def is_tokenwise(self) -> bool:
        return self.field.fn is None

    def text_kinds(self) -> tuple[str, ...]:
        field = self.field
        return ('text',) if field.fn is None and field.truncate is None and field.after is None else ()

    def key(self, printer: Fingerprinter) -> dict[str, Any]:
        # The stride decides whether the first text of a pair leaves room enough.
        return super().key(printer) | ({'stride': self.windows.stride} if self.windows.is_pair else {})

    def is_outdated(self, layer: NamedArrays, cells: Iterable[Any]) -> bool:
        """Earlier releases took objects and nested lists for words, and gave `unk` to a text without pieces."""
        if layer.meta['kind'] != 'blocks' or self.runs_own_code:
            return False
        pairs = zip(cells, (layer.arrays['sizes'] - self.windows.root).tolist(), strict=True)
        return any(
            not is_text_or_words(cell) or (n_pieces == 1 and not len(self.encode(cell).pieces))
            for cell, n_pieces in pairs
            if cell is not None
        )

    def text(self, cell: Any, *others: Any) -> Any:
        """The cell after `fn`: what is tokenized of a sentence, apart from any lead."""
        return cell if self.field.fn is None else self.field.fn(cell)

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        return super().tokens(cell) if self.runs_own_code else self.encode(cell, *others).pieces.tolist()

    def ids(self, cell: Any, *others: Any) -> Any:
        if 'transform' in self.hooks:
            return super().ids(cell)
        return self.encode(cell, *others).tensor(self._root)

    def length_of_cells(self, cell: Any, *others: Any) -> int | None:
        if self.reads_tokens and not isinstance(cell, str):
            return len(cell) + self.windows.root
        return len(self.ids(cell, *others))

    def encode(self, cell: Any, *others: Any) -> Any:
        if 'transform' in self.hooks:
            return super().ids(cell)
        return self._fitted(*self._split(self._given(cell, *others)))

    def encode_all(self, cells: list[tuple[Any, ...]], first: int) -> list[Any]:
        if 'transform' in self.hooks:
            return super().encode_all(cells, first)
        sentences = map_located(lambda each: self._given(*each), cells, first)
        split = iter(self._split(list(chain.from_iterable(sentences))))
        return map_located(lambda texts: self._fitted(*islice(split, len(texts))), sentences, first)

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        if not all(isinstance(value, Encoded | torch.Tensor) for value in values):
            return objects_shard(values, codec)
        return stored.encoded_shard(self._as_encoded(values), self.windows)

    def open(self, layer: NamedArrays, codec: TaggedJSON, neighbourhoods: Callable[[], list[Any]]) -> Any:
        is_flat = layer.meta['kind'] == stored.KIND
        column = stored.Flat(layer, self.windows.is_pair, self._root) if is_flat else open_column(layer, codec)
        if not isinstance(column, IdColumn):
            return column
        if not self.windows.context:
            return EncodedColumn(column, self.windows, None)
        keys = neighbourhoods()
        changes = (row for row, (before, own) in enumerate(pairwise(keys), 1) if before != own)
        return EncodedColumn(column, self.windows, np.array([0, *changes, len(keys)]))

    def column_of(self, values: list[Any], origins: Sequence[Any]) -> EncodedColumn:
        column = stored.Unstored(self._as_encoded(values), self.windows, self._root)
        if not self.windows.context:
            return EncodedColumn(column, self.windows, None)
        if not all(origin and isinstance(origin[0], EncodedColumn) for origin in origins):
            raise ValueError(
                f'Field {self.field.name!r} takes context from a corpus, so it needs the sentences of a built Dataset, '
                'and not copies of them or their ids.'
            )
        return StandIns(column, self.windows, origins)

    def measure(self, column: Any, rows: Array) -> Counts:
        """A step's tokens are each sentence's pieces, lead and specials, without any context or overlap."""
        counts = super().measure(column, rows)
        if not isinstance(column, EncodedColumn):
            return counts
        tokens = column.n_pieces.take(rows) - column.rooms.take(rows) + self.windows.max_pieces
        return Counts(counts.lens, counts.sizes, tokens)

    def check(self, column: Any, beside: Beside) -> None:
        if isinstance(column, EncodedColumn):
            for are_concerned, problem in doubts_about(self.field, column, beside):
                beside.warn(self.field.name, are_concerned, problem)

    def padded_columns(self, column: Any) -> list[IdColumn]:
        return []

    def is_cheap(self, column: Column) -> bool:
        return isinstance(column, EncodedColumn)

    def place_arrays(self, ids: Taken, placing: Placing) -> Placed:
        batches = zip(ids.batches(), placing.extras, placing.draws(), strict=True)
        rows = [self.laid_out(_passages(batch), extra, placing.shaping, draw) for batch, extra, draw in batches]
        return Placed(rows, ids.lengths() if placing.shaping.packed else None)

    def laid_out(self, passages: Passages, extra_words: int, shaping: Shaping, draw: Draw) -> ModelRows:
        """One batch. A kind that makes labels of the pieces adds them to the inputs."""
        return self.windows.lay_out(passages, extra_words, shaping)

    def along_pieces(self, placed: Placed, ids: Taken) -> list[Stack]:
        """Lay another field's values, one for each piece, out like the model's rows.

        A piece that is in several windows gets its value only in the one where its word is scored.
        """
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
        texts = None if rows.passages.characters is None else PlacedTexts(rows, self.windows)
        if not is_packed:
            return self.padded_encoding(inputs, places, self.windows.root, texts)
        encoding = self.packed_encoding(inputs, places, self.windows.root, texts)
        encoding._pad = self.windows.frame.pad
        encoding.packing = packing_of(rows.lengths, rows.inputs['input_ids'].size, widen)
        return encoding

    def n_cells(self, composed: Any, is_packed: bool, is_counted: bool) -> int:
        return composed['input_ids'].numel() if isinstance(composed, Encoding) else 0

    @property
    def _root(self) -> int | None:
        return self.field.bos_index if self.windows.root else None

    def _given(self, cell: Any, *others: Any) -> tuple[Given, ...]:
        """A sentence's own text, words or ids, and then any lead."""
        field = self.field
        windows = self.windows
        own = given(self.text(cell), field.tokenize, field.fn is not None)
        if isinstance(own, np.ndarray) and (windows.is_pair or windows.root or windows.context):
            raise ValueError('it is a list of ready ids, which cannot be used with after=, root= or context=')
        return (own, given_lead(others[-1], field.after)) if windows.is_pair else (own,)

    def _split(self, texts: Sequence[Given]) -> list[Encoded]:
        """All the running text goes to the tokenizer together, and so do all the words."""
        running = self._split_running([text for text in texts if isinstance(text, str)])
        words = self._split_words([text for text in texts if isinstance(text, list)])
        return [
            Encoded(text, np.ones(len(text), np.int64), Form.IDS)
            if isinstance(text, np.ndarray)
            else next(running if isinstance(text, str) else words)
            for text in texts
        ]

    def _split_running(self, texts: list[str]) -> Iterator[Encoded]:
        field = self.field
        split: list[Encoded] = list(field.tokenize._encode_texts(texts))
        if field.vocab is vars(field.tokenize).get('vocab'):
            return iter(split)
        # The field has another vocabulary, perhaps from a saved state, which may number the pieces in its own way.
        field.tokenize._catch_up()
        seen = sorted({piece for each in split for piece in each.pieces.tolist()})
        ids = ids_of(field, field.tokenize.convert_ids_to_tokens(seen))
        if ids.tolist() == seen:
            return iter(split)
        return (each._replace(pieces=ids[np.searchsorted(seen, each.pieces)]) for each in split)

    def _split_words(self, sentences: list[list[str]]) -> Iterator[Encoded]:
        words = self.field._words(list(chain.from_iterable(sentences)))
        ids = ids_of(self.field, list(chain.from_iterable(words)))
        sizes = np.array(list(map(len, words)), np.int64)
        offsets = offsets_of(sizes)
        for start, stop in pairwise(accumulate(map(len, sentences), initial=0)):
            yield Encoded(ids[offsets[start] : offsets[stop]], sizes[start:stop])

    def _fitted(self, own: Encoded, lead: Encoded | None = None) -> Encoded:
        return fitted(own, lead, self.windows, self.field.truncate)

    def _as_encoded(self, values: list[Any]) -> list[Encoded]:
        root = self.windows.root
        return [ids if isinstance(ids, Encoded) else Encoded.of_tensor(torch.as_tensor(ids), root) for ids in values]


def _passages(ids: Taken) -> Passages:
    shares = ids.shares()
    found = [column.passages(rows) for column, _, rows in shares]
    if len(found) == 1:
        return cast(Passages, found[0])
    return Passages.join(found).in_order(np.argsort(np.concatenate([where for _, where, _ in shares])))
