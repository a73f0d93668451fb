"""The field of span and edge charts. Those that our own functions make are never dense before they are batched."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from bucketdata.arrays.ids import Sequences
from bucketdata.arrays.interned import MergedColumn, TextColumn
from bucketdata.arrays.ragged import Array, Shard, narrow
from bucketdata.arrays.taken import Taken
from bucketdata.fields.counting import TokenCounts, sorted_counts, summed
from bucketdata.fields.field import Field, between_ends, ids_of, numbers_of, numeric_specials
from bucketdata.fields.id_kind import TypeIds
from bucketdata.fields.kind import GetCells, kind_for
from bucketdata.fields.placing import Placed, Placing
from bucketdata.fields.tokens import TokensKind
from bucketdata.fields.vocab import Vocab
from bucketdata.support.tagged_json import TaggedJSON


class ChartField(Field):
    """Turns a column into a matrix of labels. `None` becomes -1, and `bos` and `eos` add a row each."""

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        for sequence in sequences:
            chart: Sequence[Any] = self.preprocess(sequence)
            if isinstance(chart, torch.Tensor) or (isinstance(chart, np.ndarray) and not self.use_vocab):
                yield torch.from_numpy(between_ends(self, numbers_of(chart)))
                continue
            shape = len(chart), len(chart[0]) if len(chart) else 0
            if any(len(row) != shape[1] for row in chart):
                raise ValueError('the rows of a chart must all have the same length')
            cells = [cell for row in chart for cell in row]
            labelled = [position for position, cell in enumerate(cells) if cell is not None]
            labels = ids_of(self, [cells[position] for position in labelled])
            if labels.dtype == bool and len(labelled) < len(cells):
                labels = labels.astype(np.int64)
            ids = np.full(len(cells), -1).astype(labels.dtype)
            ids[labelled] = labels
            yield torch.from_numpy(between_ends(self, ids.reshape(shape)))

    def _lowered(self, tokens: Iterable[Any]) -> list[Any]:
        return [[None if cell is None else cell.lower() for cell in row] for row in tokens]

    def _pretrained_tokens(self, tokens: list[str]) -> list[Any]:
        return [token.lower() for token in tokens] if self.lower else tokens


class ChartColumn(tuple[Any, ...]):
    """One column of a chart, such as a predicate's roles. Its ids have one axis."""

    __slots__ = ()

    def as_chart(self) -> list[list[Any]]:
        return [[label] for label in self]


class SparseChart(NamedTuple):
    """`cells` by row and column, and `fill` elsewhere."""

    shape: tuple[int, int]
    fill: int | None
    cells: dict[tuple[int, int], Any]

    def dense(self) -> list[list[Any]]:
        chart = [[self.fill] * self.shape[1] for _ in range(self.shape[0])]
        for (row, column), cell in self.cells.items():
            chart[row][column] = cell
        return chart


class SparseCharts(NamedTuple):
    """Those of a chunk. Each of `values` lies at one of `corners` in the chart of one of the ascending `sentences`.

    With `labels`, the values number those.
    """

    shapes: Array
    fill: int
    sentences: Array
    corners: Array
    values: Array
    labels: list[str] = []


class SparseForm(NamedTuple):
    """Gives the chart of a field's `fn` sparsely. `of_column` raises `ValueError` for a bad cell."""

    of_cell: Callable[[Sequence[Any]], SparseChart]
    of_column: Callable[[MergedColumn], Iterator[SparseCharts]]
    has_labels: bool


SPARSE_FORMS: dict[Callable[..., Any], SparseForm] = {}


@kind_for(ChartField)
class ChartKind(TokensKind):
    rank = 2
    is_chart = True
    is_packable = False

    def __init__(self, field: ChartField, hooks: frozenset[str]) -> None:
        is_plain = not (hooks - {'compose'} or field.tokenize or field.lower or numeric_specials(field))
        forms = (form for fn, form in SPARSE_FORMS.items() if fn is field.fn and form.has_labels == field.use_vocab)
        self._form = next(forms, None) if is_plain else None
        super().__init__(field, hooks)

    def is_tokenwise(self) -> bool:
        return False

    def text_kinds(self) -> tuple[str, ...]:
        field = self.field
        if self._form is not None:
            return ('text',) if type(getattr(field, 'vocab', {})) in (Vocab, dict) else ()
        is_altered = any((field.fn, field.tokenize, field.lower, field.bos is not None, field.eos is not None))
        return ('spans', 'rows') if field.use_vocab and not is_altered else ()

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        if self._form is not None and self._form.has_labels:
            return self._form.of_cell(cell).cells.values()
        chart = self.field.preprocess(cell.as_chart() if type(cell) is ChartColumn else cell)
        return (label for row in chart for label in row if label is not None)

    def ids(self, cell: Any, *others: Any) -> Any:
        return super().ids(cell.as_chart())[:, 0] if type(cell) is ChartColumn else super().ids(cell)

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        cell = super().to_cell(value, get_cells)
        is_flat = type(cell) in (list, tuple) and all(isinstance(label, str | None) for label in cell)
        return ChartColumn(cell) if is_flat and type(get_cells()[0]) is ChartColumn else cell

    def n_tokens(self, cell: Any) -> int | None:
        return self._form.of_cell(cell).shape[0] if self._form else super().n_tokens(cell)

    def count_types(self, column: MergedColumn) -> TokenCounts | None:
        if self._form is None:
            return super().count_types(column)
        with suppress(ValueError, OverflowError):
            if self._form.has_labels:
                charts = self._form.of_column(column)
                counts = ((each.labels, np.bincount(each.values, minlength=len(each.labels))) for each in charts)
                return sorted_counts(self.field, +summed(counts))
        return None

    def encode(self, cell: Any, *others: Any) -> Any:
        if self._form is None:
            return super().encode(cell)
        field = self.field
        (height, width), fill, labels = self._form.of_cell(cell)
        fill = -1 if fill is None else fill
        top = int(field.bos is not None)
        corners = ((row + top, column) for row, column in labels)
        cells = dict(zip(corners, ids_of(field, list(labels.values())).tolist(), strict=True))
        for row, token, index in ((0, field.bos, field.bos_index), (height + top, field.eos, field.eos_index)):
            if token is not None and index != fill:
                cells.update({(row, column): index for column in range(width)})
        return SparseChart((height + top + (field.eos is not None), width), fill, cells)

    def encode_types(self, column: MergedColumn) -> TypeIds | None:
        """With a sparse form, `None` unless every label is known and no row need be filled."""
        if self._form is None:
            return super().encode_types(column)
        field = self.field
        ends = [field._special_index(token) for token in (field.bos, field.eos) if token is not None]
        shards = []
        with suppress(ValueError, OverflowError):
            for shapes, fill, sentences, corners, values, labels in self._form.of_column(column):
                if set(ends) - {fill} or not all(label in field.vocab for label in labels):
                    return None
                arrays = {
                    'shapes': shapes + np.array([len(ends), 0]),
                    'values': ids_of(field, labels).take(values) if labels else values,
                    'corners': corners + np.array([field.bos is not None, 0]),
                    'counts': np.bincount(sentences, minlength=len(shapes)),
                    'fills': np.full(len(shapes), fill),
                }
                shards.append({name: narrow(array) for name, array in arrays.items()})
            return TypeIds({'kind': 'charts', 'dtype': 'int64', 'pad': field.pad_index}, shards)
        return None

    def type_ids(self, meta: dict[str, Any], ids: Array, lengths: list[Any]) -> TypeIds:
        return TypeIds({'kind': 'charts', **meta}, [], ids, _charts)

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        if not values or not all(isinstance(value, SparseChart) for value in values):
            dense = [torch.tensor(each.dense()) if isinstance(each, SparseChart) else each for each in values]
            return super().to_shard(dense, codec)
        arrays = {
            'shapes': np.array([chart.shape for chart in values], np.int64),
            'values': np.array([cell for chart in values for cell in chart.cells.values()], np.int64),
            'corners': np.array([corner for chart in values for corner in chart.cells], np.int64).reshape(-1, 2),
            'counts': np.array([len(chart.cells) for chart in values], np.int64),
            'fills': np.array([chart.fill for chart in values], np.int64),
        }
        meta = {'kind': 'charts', 'rank': 2, 'dtypes': ['int64'], 'pad': self.field.pad_index}
        return {name: narrow(array) for name, array in arrays.items()}, meta

    def place_arrays(self, ids: Taken, placing: Placing) -> Placed:
        are_columns = all(isinstance(column, Sequences) for column in ids.columns.values())
        return super().place_arrays(ids, placing) if are_columns else Placed(ids.gather(placing.extras))


def _charts(chunk: TextColumn, ids: Array) -> dict[str, Array]:
    assert chunk.sides is not None and chunk.corners is not None
    counts = np.diff(chunk.offsets)
    widths = chunk.sides if chunk.kind == 'spans' else narrow(counts // chunk.sides)
    return {
        'values': ids.take(chunk.ids),
        'corners': chunk.corners,
        'shapes': np.stack([chunk.sides, widths], 1),
        'counts': narrow(counts),
        'fills': np.full(len(chunk.sides), -1, np.int8),
    }
