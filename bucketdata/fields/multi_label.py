"""The kind of `LabelField(multiple=True)`. It stores the ids of each sentence's classes, and serves vectors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.gather import Gather, Stack
from bucketdata.arrays.ids import IdColumn, NamedArrays, Sequences
from bucketdata.arrays.ragged import Array, Shard
from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError
from bucketdata.fields.kind import Beside, GetCells, kind_for
from bucketdata.fields.label import USE_ALL_LABELS, LabelField, LabelKind
from bucketdata.fields.shards import arrays_shard
from bucketdata.support.checks import shorten
from bucketdata.support.tagged_json import TaggedJSON


class LabelSets(Sequences):
    """The ids of each sentence's classes. It serves them as a vector of zeros and ones."""

    has_tokens = False

    def __init__(self, layer: NamedArrays, n_classes: int) -> None:
        super().__init__(layer)
        self.dtype = np.dtype(np.float32)
        self._n_classes = n_classes

    def __reduce__(self) -> tuple[Any, ...]:
        return LabelSets, (self._layer, self._n_classes)

    def row(self, row: int) -> Array:
        vector: Array = self._vectors(np.array([row]))[0]
        return vector

    def gather(self, gather: Gather) -> list[Stack]:
        return [Stack.of_one(self._vectors(batch.rows), self.dtype, n) for n, batch in enumerate(gather.batches())]

    def _vectors(self, rows: Array) -> Array:
        vectors = np.zeros((len(rows), self._n_classes), np.uint8)
        vectors[np.arange(len(rows)).repeat(self.lengths.take(rows)), self.flat(rows)] = 1
        return vectors


@kind_for(LabelField, option='_is_multiple')
class MultiLabelKind(LabelKind):
    # A batch holds vectors, and not ids of classes, so -100 cannot stand for a missing label.
    is_label = False
    is_packable = False

    def __init__(self, field: LabelField, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        self.reads_tokens = False
        self.counted_by_type = self.encoded_by_type = ()

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        return filter(self._is_class, self.field._label_set(cell))

    def n_tokens(self, cell: Any) -> None:
        return None

    def length(self, ids: Any) -> None:
        return None

    def encode(self, cell: Any, *others: Any) -> Any:
        return self.ids(cell) if 'transform' in self.hooks else self.field._ids_of_set(cell)

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        labels = as_lists(value)
        is_set = (
            isinstance(labels, list) and {str, int}.issuperset(map(type, labels)) and len(set(labels)) == len(labels)
        )
        is_vector = isinstance(labels, list) and not {bool, float}.isdisjoint(map(type, labels))
        # With a fn, the cell may be spelled in any way.
        if is_vector or (not is_set and self.field.fn is None):
            raise FormatError(
                f'Field {self.field.name!r} takes a list of distinct labels, and was assigned {shorten(repr(labels))}. '
                'Make those with field.decode(logits > 0).'
            )
        return super().to_cell(value, get_cells)

    def remark_on_unseen(self, total: int, examples: list[str]) -> str:
        return (
            f'leaves out {total} label(s) that are not among its classes, such as {", ".join(examples)}. '
            f'{USE_ALL_LABELS}'
        )

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        return arrays_shard([np.flatnonzero(each.numpy()) if torch.is_tensor(each) else each for each in values], 1, 0)

    def open(self, layer: NamedArrays, codec: TaggedJSON, neighbourhoods: Callable[[], list[Any]]) -> LabelSets:
        return LabelSets(layer, len(self.field.vocab))

    def column_of(self, values: list[Any], origins: Sequence[Any]) -> LabelSets:
        return LabelSets(self.small_layer(values), len(self.field.vocab))

    def check(self, column: Any, beside: Beside) -> None:
        """A sentence may have any number of labels."""

    def padded_columns(self, column: Any) -> list[IdColumn]:
        return []

    def n_cells(self, composed: Any, is_packed: bool, is_counted: bool) -> int:
        return 0
