"""The charts of `get_sibs`, `get_edges` and `get_labels` for a whole column, reading each distinct cell once."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bucketdata.arrays.interned import MergedColumn
from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.fields.sparse import ColumnForm, SparseCharts
from bucketdata.formats.conll.dependencies import get_arcs, get_edges, get_labels, get_sibs, labels_by_head


def _sibs(column: MergedColumn) -> Iterator[SparseCharts]:
    for chunk, heads in column.translate(np.array(get_arcs(column.types.tolist()), np.int64)):
        lengths = np.diff(chunk.offsets)
        sentences, words = np.repeat(np.arange(len(lengths)), lengths), spread(1, lengths)
        _require_within(heads, lengths.take(sentences))
        # The dependents on one side of one head become neighbours, in the order of the sentence.
        sides = 2 * (chunk.offsets.take(sentences) + sentences + heads) + (words > heads)
        tokens = np.flatnonzero((heads >= 0) & (heads != words))
        tokens = tokens[np.argsort(sides[tokens], kind='stable')]
        are_sibs = np.diff(sides[tokens]) == 0
        left, right = tokens[:-1][are_sibs], tokens[1:][are_sibs]
        outer, inner = np.where(words[right] > heads[right], [right, left], [left, right])
        corners, shapes = np.stack([words[outer] - 1, heads[outer]], 1), np.stack([lengths, lengths + 1], 1)
        yield SparseCharts(shapes, 0, sentences[outer], corners, words[inner])


def _graphs(column: MergedColumn, with_labels: bool) -> Iterator[SparseCharts]:
    by_type, labels = list(map(labels_by_head, column.types.tolist())), dict[str, int]()
    heads = np.array([head for edges in by_type for head in edges], np.int64)
    values = np.array([labels.setdefault(each, len(labels)) for edges in by_type for each in edges.values()], np.int64)
    n_edges = np.array(list(map(len, by_type)), np.int64)
    for chunk, types in column.translate(np.arange(len(by_type))):
        lengths, counts = np.diff(chunk.offsets), n_edges.take(types)
        edges, sentences = spread(offsets_of(n_edges).take(types), counts), np.arange(len(lengths)).repeat(lengths)
        corners = np.stack([spread(1, lengths).repeat(counts), heads.take(edges)], 1)
        places = np.stack([lengths + 1] * 2, 1), -1 if with_labels else 0, sentences.repeat(counts), corners
        _require_within(corners[:, 1], lengths.take(places[2]))
        if with_labels:
            yield SparseCharts(*places, values.take(edges), list(labels))
        else:
            yield SparseCharts(*places, np.ones(len(edges), np.int64))


def _require_within(heads: Array, lengths: Array) -> None:
    if (heads > lengths).any():
        raise ValueError('a head lies beyond its sentence')


COLUMN_FORMS: dict[Callable[..., Any], ColumnForm] = {
    get_sibs: _sibs,
    get_edges: partial(_graphs, with_labels=False),
    get_labels: partial(_graphs, with_labels=True),
}
