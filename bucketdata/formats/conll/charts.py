"""The charts of siblings, edges and labels: for one sentence, and for a whole column, reading each type once."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from bucketdata.arrays.interned import MergedColumn
from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.fields.chart import SPARSE_FORMS, SparseChart, SparseCharts, SparseForm
from bucketdata.formats.conll.dependencies import _head, get_arcs, relations_in


def get_sibs(sequence: Sequence[Any], placeholder: str = '_') -> list[list[int]]:
    """Turn `HEAD` cells into a chart of siblings, `[n, n + 1]`.

    `sibs[d - 1][h]` is the next dependent of `h` on the way from `d` to `h`, or 0.
    """
    return _sibs(sequence, placeholder).dense()


def get_edges(sequence: Sequence[str]) -> list[list[int]]:
    """Turn `DEPS` cells into a chart, `[n + 1, n + 1]`, in which `edges[d][h]` is 1 where `h` is a head of `d`."""
    return _edges(sequence).dense()


def get_labels(sequence: Sequence[str]) -> list[list[str | None]]:
    """Turn `DEPS` cells into a chart, `[n + 1, n + 1]`, in which `labels[d][h]` is the relation, or `None`.

    Empty nodes are not tokens, so edges to and from them are left out. Of two relations to one head, the last stays.
    """
    return _labels(sequence).dense()


def _sibs(sequence: Sequence[Any], placeholder: str = '_') -> SparseChart:
    sibs: dict[tuple[int, int], int] = {}
    previous: dict[tuple[int, bool], int] = {}
    for word, head in enumerate(get_arcs(sequence, placeholder), 1):
        if head < 0 or head == word:
            continue
        if neighbour := previous.get((head, word > head)):
            if head > len(sequence):
                raise ValueError(f'the head {head} is not a number from 0 to {len(sequence)}')
            outer, inner = (word, neighbour) if word > head else (neighbour, word)
            sibs[outer - 1, head] = inner
        previous[head, word > head] = word
    return SparseChart((len(sequence), len(sequence) + 1), 0, sibs)


def _edges(sequence: Sequence[str]) -> SparseChart:
    shape, _, labels = _labels(sequence)
    return SparseChart(shape, 0, dict.fromkeys(labels, 1))


def _labels(sequence: Sequence[str]) -> SparseChart:
    side = len(sequence) + 1
    labels = {}
    for word, cell in enumerate(sequence, 1):
        for head, label in _labels_by_head(cell).items():
            if head >= side:
                raise ValueError(f'the head in {cell!r} is not a number from 0 to {len(sequence)}')
            labels[word, head] = label
    return SparseChart((side, side), None, labels)


def _labels_by_head(cell: str) -> dict[int, str]:
    """The edges of a DEPS cell, without those from empty nodes."""
    labels = {_head(head): label for head, label in relations_in(cell) if '.' not in head}
    if -1 in labels:
        raise ValueError(f'the head in {cell!r} is not a number')
    return labels


def _sibs_of_column(column: MergedColumn) -> Iterator[SparseCharts]:
    for chunk, heads in column.translate(np.array(get_arcs(column.types.tolist()), np.int64)):
        lengths = np.diff(chunk.offsets)
        sentences = np.repeat(np.arange(len(lengths)), lengths)
        words = spread(1, lengths)
        _require_within(heads, lengths.take(sentences))
        # The dependents on one side of one head become neighbours, in the order of the sentence.
        sides = 2 * (chunk.offsets.take(sentences) + sentences + heads) + (words > heads)
        tokens = np.flatnonzero((heads >= 0) & (heads != words))
        tokens = tokens[np.argsort(sides[tokens], kind='stable')]
        are_sibs = np.diff(sides[tokens]) == 0
        left = tokens[:-1][are_sibs]
        right = tokens[1:][are_sibs]
        outer, inner = np.where(words[right] > heads[right], [right, left], [left, right])
        corners = np.stack([words[outer] - 1, heads[outer]], 1)
        shapes = np.stack([lengths, lengths + 1], 1)
        yield SparseCharts(shapes, 0, sentences[outer], corners, words[inner])


def _graphs(column: MergedColumn, with_labels: bool) -> Iterator[SparseCharts]:
    by_type = list(map(_labels_by_head, column.types.tolist()))
    labels = dict[str, int]()
    heads = np.array([head for edges in by_type for head in edges], np.int64)
    values = np.array([labels.setdefault(each, len(labels)) for edges in by_type for each in edges.values()], np.int64)
    n_edges = np.array(list(map(len, by_type)), np.int64)
    for chunk, types in column.translate(np.arange(len(by_type))):
        lengths = np.diff(chunk.offsets)
        counts = n_edges.take(types)
        edges = spread(offsets_of(n_edges).take(types), counts)
        sentences = np.arange(len(lengths)).repeat(lengths)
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


SPARSE_FORMS[get_sibs] = SparseForm(_sibs, _sibs_of_column, has_labels=False)
SPARSE_FORMS[get_edges] = SparseForm(_edges, partial(_graphs, with_labels=False), has_labels=False)
SPARSE_FORMS[get_labels] = SparseForm(_labels, partial(_graphs, with_labels=True), has_labels=True)
