"""What `SpanField` and `AnswerField` share: their cells are ranges of characters in an encoder's text.

Only the ranges are stored. They are matched with the encoder's pieces when a batch is made, so no text is tokenized
twice.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from bucketdata.arrays.characters import PlacedTexts, Texts
from bucketdata.arrays.gather import Stack
from bucketdata.arrays.ids import Dense, IdColumn, NamedArrays
from bucketdata.arrays.ragged import INT64, Array, Shard, offsets_of, spread
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.windows import Passages
from bucketdata.errors import FormatError
from bucketdata.fields.encoder.encoding import NO_CHARACTERS, Encoding
from bucketdata.fields.id_kind import IdKind
from bucketdata.fields.keys import is_vouched_for, table_digest
from bucketdata.fields.kind import Beside, is_field, kind_of, refuse_hooks
from bucketdata.fields.placing import Placed, Placing, widened
from bucketdata.fields.shards import arrays_shard
from bucketdata.support.checks import check_fn
from bucketdata.support.fingerprint import Fingerprinter
from bucketdata.support.tagged_json import TaggedJSON

logger = logging.getLogger(__name__)

_PIECES_AT_ONCE = 1 << 20
MOVED = 'do not start and end where pieces do, and are moved to the edges of the pieces that they touch'


class Ranges(NamedTuple):
    """The ranges of some sentences, in the order of the sentences."""

    sentences: Array
    starts: Array
    ends: Array
    labels: Array


class RangeColumn(Dense):
    """A start, an end and a label for each range of a sentence."""

    has_tokens = False

    @cached_property
    def _firsts(self) -> Array:
        return offsets_of(self.lengths)

    def ranges(self, rows: Array) -> tuple[Array, Array]:
        """For each range of these rows: which of the rows it is in, and its three numbers."""
        counts = self.lengths.take(rows)
        table = self.arrays['values'][1:].reshape(-1, 3).take(spread(self._firsts.take(rows), counts), axis=0)
        return np.arange(len(rows)).repeat(counts), table.astype(np.int64)


class OverTextKind(IdKind):
    """The kind of a field whose ranges count in the text of its `encoder`."""

    is_packable = False

    def __init__(self, field: Any, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        if hooks:
            refuse_hooks(field, hooks, 'Do that work in fn')
            raise TypeError(f'{type(field).__name__}.compose would not be given the pieces. Use a BatchOp.')
        self._encoder: Any = kind_of(field.encoder)
        self.reads = (field.encoder, *self._encoder.reads)

    @property
    def needs_probe(self) -> bool:  # type: ignore[override]
        return not is_vouched_for(self.field.fn) or self._encoder.needs_probe

    def key(self, printer: Fingerprinter) -> dict[str, Any]:
        field = self.field
        described = {'class': type(field), 'fn': field.fn, 'cache_key': self.cache_key, 'text': field.encoder.fn}
        description = {name: printer.digest(value) for name, value in described.items()}
        return {**description, 'vocabulary': table_digest(getattr(field, 'vocab', None), printer)}

    def text_of(self, *others: Any) -> str:
        """The string that the offsets count in."""
        text = self._encoder.text(*others)
        name = self.field.encoder.name
        if not isinstance(text, str):
            raise ValueError(
                f'its offsets count characters, so {name!r} needs a string. For labels of words, use a LabelField'
            )
        if self.field.fn is None and isinstance(others[0], str) and len(text) != len(others[0]):
            raise ValueError(
                f'the fn of {name!r} changes the length of the text, so the offsets may no longer fit it. '
                'Leave that fn out, or give this field one that moves them'
            )
        return text

    def ranges_in(self, cell: Any, text: str) -> list[tuple[int, int, int]]:
        """A cell's ranges, each with its label's id."""
        raise NotImplementedError

    def faults(self, ranges: Ranges, passages: Passages) -> dict[str, Array]:
        """Which ranges will not decode back, for each problem. A key completes "N of M spans ..."."""
        raise NotImplementedError

    def laid_out(self, ranges: Ranges, placed: PlacedTexts) -> Array:
        """What one batch holds."""
        raise NotImplementedError

    def encode(self, cell: Any, *others: Any) -> Array:
        return np.array(self.ranges_in(self.field.preprocess(cell), self.text_of(*others)), np.int64).reshape(-1, 3)

    def ids(self, cell: Any, *others: Any) -> Any:
        return torch.from_numpy(self.encode(cell, *others))

    def length(self, ids: Any) -> None:
        return None

    def length_of_cells(self, cell: Any, *others: Any) -> None:
        return None

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        return arrays_shard(list(map(np.asarray, values)), 2, 0)

    def open(self, layer: NamedArrays, codec: TaggedJSON, neighbourhoods: Callable[[], list[Any]]) -> RangeColumn:
        return RangeColumn(layer)

    def column_of(self, values: list[Any], origins: Sequence[Any]) -> RangeColumn:
        return RangeColumn(self.small_layer(values))

    def padded_columns(self, column: Any) -> list[IdColumn]:
        return []

    def is_cheap(self, column: Any) -> bool:
        return True

    def check(self, column: Any, beside: Beside) -> None:
        name = self.field.encoder.name
        if name not in beside.encoders:
            raise ValueError(f'Field {self.field.name!r} needs the pieces of {name!r}. Make that encoder an input.')
        encoded = beside.encoders[name][1]
        concerned: dict[str, list[Array]] = {}
        for rows in _in_blocks(beside.rows, encoded.n_pieces[beside.rows]):
            passages = encoded.passages(rows)
            if passages.characters is None:
                raise FormatError(
                    f'{beside.locate(int(rows[0]))}: field {self.field.name!r} needs the characters of the pieces of '
                    f'{name!r}. {NO_CHARACTERS}'
                )
            sentences, table = column.ranges(rows)
            for problem, is_faulty in self.faults(Ranges(sentences, *table.T), passages).items():
                concerned.setdefault(problem, []).append(rows[sentences[is_faulty]])
        total = column.lengths[beside.rows].sum()
        for problem, found in concerned.items():
            if len(rows := np.concatenate(found)):
                place = beside.locate(int(rows[0]))
                logger.warning(
                    f'{place}: in field {self.field.name!r}, {len(rows)} of {total} {self.ranges} {problem}.'
                )

    def place(self, ids: Taken, placing: Placing) -> Placed:
        name = self.field.encoder.name
        found = placing.encoder(name)
        if found is None:
            raise ValueError(f'Field {self.field.name!r} needs the pieces of {name!r}. Bind that encoder.')
        encoder, placed = found
        stacks = []
        for number, (rows, batch) in enumerate(zip(placed.items, ids.batches(), strict=True)):
            if rows.passages.characters is None:
                raise ValueError(f'Field {self.field.name!r} needs the characters of its pieces. {NO_CHARACTERS}')
            array = self.laid_out(_ranges_of(batch), PlacedTexts(rows, encoder.windows))
            stacks.append(Stack.of_one(array, INT64, number))
        return Placed(stacks)

    def assemble(self, placed: Placed, placing: Placing) -> list[Any]:
        return widened(placed.items, placing.widen)

    def n_cells(self, composed: Any, is_packed: bool, is_counted: bool) -> int:
        return 0


def require_encoder(encoder: Any, fn: Any) -> None:
    if not is_field(encoder) or not kind_of(encoder).windows:
        raise TypeError(f'The second argument is the field that tokenizer.encoder() made; got {encoder!r}.')
    check_fn(fn)


def on_host(values: Any, pieces: Encoding, what: str) -> tuple[Array, PlacedTexts]:
    """Check that a tensor has an entry for each piece. Returns it as a flat array, and the text of those pieces."""
    if not isinstance(pieces, Encoding):
        raise TypeError(f"decode also takes the batch's Encoding, as its last argument; got a {type(pieces).__name__}.")
    placed = pieces._placed_texts()
    tensor = torch.as_tensor(values)
    if tensor.shape != placed.shape:
        raise ValueError(f'decode takes {what} as [rows, pieces], here {list(placed.shape)}; got {list(tensor.shape)}.')
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True).ravel(), placed


def are_moved(ranges: Ranges, texts: Texts, firsts: Array, stops: Array, is_kept: Array) -> Array:
    """Which of the ranges that are kept start or end elsewhere than their pieces do."""
    is_moved = is_kept.copy()
    starts_differ = texts.starts[firsts[is_kept]] != ranges.starts[is_kept]
    is_moved[is_kept] = starts_differ | (texts.ends[stops[is_kept] - 1] != ranges.ends[is_kept])
    return is_moved


def require_within(start: int, end: int, text: str) -> None:
    if not 0 <= start < end <= len(text):
        raise ValueError(
            f'({start}, {end}) is no range of a text of {len(text)} characters. Offsets count code points, and an end '
            'is exclusive. Convert others with fn='
        )


def _ranges_of(batch: Taken) -> Ranges:
    positions = np.arange(len(batch.picks.numbers))
    found = [(positions[where], *column.ranges(rows)) for column, where, rows in batch.shares()]
    sentences = np.concatenate([own[numbers] for own, numbers, _ in found])
    order = sentences.argsort(kind='stable')
    return Ranges(sentences[order], *np.concatenate([table for _, _, table in found])[order].T)


def _in_blocks(rows: Array, sizes: Array) -> Iterator[Array]:
    cuts = np.flatnonzero(np.diff(offsets_of(sizes)[:-1] // _PIECES_AT_ONCE)) + 1
    return (block for block in np.split(rows, cuts) if len(block))
