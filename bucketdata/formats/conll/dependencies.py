"""Dependency trees and graphs, as sequences of heads and of relations. Words count from 1, and 0 is the root."""

from collections.abc import Iterator, Sequence
from typing import Any

from bucketdata.fields.tokenwise import TOKEN_FUNCTIONS


def _head(cell: Any, placeholder: str = '_') -> int:
    if isinstance(cell, str) and cell != placeholder and not (cell.isascii() and cell.isdigit()):
        raise ValueError(f'a head must be a number or {placeholder!r}, found {cell!r}')
    return -1 if cell == placeholder else int(cell)


def get_arcs(sequence: Sequence[Any], placeholder: str = '_') -> list[int]:
    """Turn `HEAD` cells into numbers, with -1 for `placeholder`."""
    return [_head(cell, placeholder) for cell in sequence]


TOKEN_FUNCTIONS.append((get_arcs, _head))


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
            left = min(word, head)
            right = max(word, head)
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
