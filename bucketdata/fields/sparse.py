"""Charts that are never made dense, so that a long sentence costs its length and not its square."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.interned import MergedColumn
from bucketdata.arrays.ragged import Array, Shard, narrow
from bucketdata.fields.chart import ChartField
from bucketdata.fields.field import Field, ids_of, numeric_specials
from bucketdata.support.checks import overrides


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
    labels: list[str] | None = None


# Gives a column's charts, chunk by chunk. It raises `ValueError` for a bad cell, and leaves it to others to say where.
ColumnForm = Callable[[MergedColumn], Iterator[SparseCharts]]
# For a field's `fn`, the function that gives the same chart sparsely, and whether its cells are labels or numbers.
SPARSE_FORMS: dict[Callable[..., Any], tuple[Callable[[Sequence[Any]], SparseChart], bool]] = {}


def has_sparse_form(field: Field) -> bool:
    if not isinstance(field, ChartField) or overrides(field, 'preprocess', 'transform') or numeric_specials(field):
        return False
    is_known = any(field.fn is fn and field.use_vocab == has_labels for fn, (_, has_labels) in SPARSE_FORMS.items())
    return is_known and field.tokenize is None and not field.lower


def sparse_counts(field: Field, value: Any) -> Counter[Any]:
    chart = _chart(field, value)
    fills = {} if chart.fill is None else {chart.fill: chart.shape[0] * chart.shape[1] - len(chart.cells)}
    return Counter(chart.cells.values()) + Counter(fills)


def sparse_ids(field: Field, value: Any) -> SparseChart:
    """What `ChartField.transform` gives."""
    (height, width), fill, cells = _chart(field, value)
    fill, top = -1 if fill is None else fill, int(field.bos is not None)
    ids = dict(
        zip(((row + top, column) for row, column in cells), ids_of(field, list(cells.values())).tolist(), strict=True)
    )
    for row, token, index in ((0, field.bos, field.bos_index), (height + top, field.eos, field.eos_index)):
        if token is not None and index != fill:
            ids.update({(row, column): index for column in range(width)})
    return SparseChart((height + top + (field.eos is not None), width), fill, ids)


def sparse_shard(charts: list[SparseChart]) -> Shard:
    arrays = {
        'shapes': np.array([chart.shape for chart in charts], np.int64).reshape(-1, 2),
        'values': np.array([cell for chart in charts for cell in chart.cells.values()], np.int64),
        'corners': np.array([corner for chart in charts for corner in chart.cells], np.int64).reshape(-1, 2),
        'counts': np.array([len(chart.cells) for chart in charts], np.int64),
        'fills': np.array([chart.fill for chart in charts], np.int64),
    }
    return {name: narrow(array) for name, array in arrays.items()}, {'kind': 'charts', 'rank': 2, 'dtypes': ['int64']}


def column_counts(form: ColumnForm, column: MergedColumn) -> Counter[Any] | None:
    """The labels of the charts, or `None` if they must be counted sentence by sentence."""
    totals: Counter[Any] = Counter()
    try:
        for charts in form(column):
            if charts.labels is None:
                return None
            totals.update(dict(zip(charts.labels, np.bincount(charts.values).tolist(), strict=False)))
    except (ValueError, OverflowError):
        return None
    return +totals


def column_ids(field: Field, form: ColumnForm, column: MergedColumn) -> list[dict[str, Array]] | None:
    """The arrays that `sparse_shard` would give, or `None` unless every label is known and no row need be filled."""
    ends = [index for token, index in ((field.bos, field.bos_index), (field.eos, field.eos_index)) if token is not None]
    shards = []
    try:
        for shapes, fill, sentences, corners, values, labels in form(column):
            if set(ends) - {fill} or not all(label in field.vocab for label in labels or ()):
                return None
            arrays = {
                'shapes': shapes + np.array([len(ends), 0]),
                'values': values if labels is None else ids_of(field, labels).take(values),
                'corners': corners + np.array([field.bos is not None, 0]),
                'counts': np.bincount(sentences, minlength=len(shapes)),
                'fills': np.full(len(shapes), fill),
            }
            shards.append({name: narrow(array) for name, array in arrays.items()})
    except (ValueError, OverflowError):
        return None
    return shards


def _chart(field: Field, value: Any) -> SparseChart:
    assert field.fn is not None
    return SPARSE_FORMS[field.fn][0](value)
