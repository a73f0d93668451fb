"""Dependency trees and graphs, as sequences of heads and as charts. Words count from 1, and 0 is the root."""

from collections.abc import Iterator, Sequence
from typing import Any

from bucketdata.fields.sparse import SPARSE_FORMS, SparseChart
from bucketdata.fields.tokenwise import TOKEN_FUNCTIONS


def _head(cell: Any, placeholder: str = '_') -> int:
    if isinstance(cell, str) and cell != placeholder and not (cell.isascii() and cell.isdigit()):
        raise ValueError(f'a head must be a number or {placeholder!r}, found {cell!r}')
    return -1 if cell == placeholder else int(cell)


def get_arcs(sequence: Sequence[Any], placeholder: str = '_') -> list[int]:
    """Turn `HEAD` cells into numbers, with -1 for `placeholder`."""
    return [_head(cell, placeholder) for cell in sequence]


TOKEN_FUNCTIONS.append((get_arcs, _head))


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
    side, labels = len(sequence) + 1, {}
    for word, cell in enumerate(sequence, 1):
        for head, label in labels_by_head(cell).items():
            if head >= side:
                raise ValueError(f'the head in {cell!r} is not a number from 0 to {len(sequence)}')
            labels[word, head] = label
    return SparseChart((side, side), None, labels)


def labels_by_head(cell: str) -> dict[int, str]:
    """The edges of a DEPS cell, without those from empty nodes."""
    labels = {_head(head): label for head, label in relations_in(cell) if '.' not in head}
    if -1 in labels:
        raise ValueError(f'the head in {cell!r} is not a number')
    return labels


SPARSE_FORMS.update({get_sibs: (_sibs, False), get_edges: (_edges, False), get_labels: (_labels, True)})


def relations_in(cell: str) -> Iterator[tuple[str, str]]:
    for item in cell.split('|') if cell != '_' else ():
        # A relation may hold colons itself, as `obl:in` does.
        head, colon, label = item.partition(':')
        if not colon:
            raise ValueError(f'expected head:relation, found {item!r}')
        yield head, label


def build_relations(chart: Sequence[Sequence[str | None]]) -> list[str]:
    """Turn each row of a chart into a `DEPS` cell. `build_relations(get_labels(cells)[1:])` gives the cells back."""
    return ['|'.join(f'{head}:{label}' for head, label in enumerate(row) if label is not None) or '_' for row in chart]


def isprojective(sequence: Sequence[int]) -> bool:
    """Whether no two arcs cross and no arc passes over its head's own head. A head of -1 is unknown."""
    heads = [-1, *map(int, sequence)]
    spans = []
    for word, head in enumerate(heads):
        if head >= 0:
            left, right = min(word, head), max(word, head)
            if head < len(heads) and head != word and left <= heads[head] <= right:
                return False
            spans.append((left, -right))
    open_rights: list[int] = []
    for left, negated_right in sorted(spans):
        while open_rights and open_rights[-1] <= left:
            open_rights.pop()
        if open_rights and open_rights[-1] < -negated_right:
            return False
        open_rights.append(-negated_right)
    return True


def istree(sequence: Sequence[int], proj: bool = False, multiroot: bool = False) -> bool:
    """Whether every word reaches the root, through one root word unless `multiroot`, and projectively if `proj`."""
    heads = [int(head) for head in sequence]
    dependents: list[list[int]] = [[] for _ in range(len(heads) + 1)]
    for word, head in enumerate(heads, 1):
        if not 0 <= head <= len(heads):
            return False
        dependents[head].append(word)
    reached = list(dependents[0])
    for word in reached:
        reached += dependents[word]
    rooted = len(dependents[0]) == 1 or (multiroot and len(dependents[0]) > 1)
    return rooted and len(reached) == len(heads) and (not proj or isprojective(heads))
