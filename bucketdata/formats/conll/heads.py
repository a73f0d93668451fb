"""Checks on the cells of HEAD and DEPS."""

import math
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array
from bucketdata.formats.conll import dependencies
from bucketdata.formats.conll.empty_nodes import EMPTY_HEAD
from bucketdata.formats.lines.line import column_texts
from bucketdata.formats.lines.splice import as_word

INVALID = -2


def checked_heads(values: Any, length: int) -> list[Any]:
    are_numbers = type(values) is list and len(values) == length and set(map(type, values)) == {int}
    if are_numbers and 0 <= min(values) <= max(values) <= length:
        return list(values)
    texts = ['_' if text == '-1' else text for text in column_texts(values, length, 'HEAD')]
    if not all(-1 <= head_number(head) <= length for head in texts):
        raise ValueError(f'heads must be numbers from 0 to {length}, found {values}.')
    return texts


def as_head(value: str) -> float:
    """The `least_length` of HEAD."""
    number = head_number(value)
    return math.inf if number == INVALID else number


def as_edges(value: str) -> float:
    """The `least_length` of DEPS. Only its sentence can tell whether an empty node is there."""
    return math.inf if EMPTY_HEAD.search(value) else as_word(value)


def head_number(text: str) -> int:
    return -1 if text == '_' else int(text) if text.isascii() and text.isdigit() and len(text) < 10 else INVALID


def n_lost(cell: str) -> int:
    if ('|' not in cell and '.' not in cell) or highest_head(cell) == INVALID:
        return 0
    heads = [head for head, _ in dependencies.relations_in(cell)]
    return len(heads) - len({head for head in heads if '.' not in head})


@lru_cache(1 << 14)
def highest_head(cell: str) -> int:
    try:
        heads = [head_number(head.partition('.')[0]) for head, _ in dependencies.relations_in(cell)]
    except ValueError:
        return INVALID
    return INVALID if min(heads, default=0) < 0 else max(heads, default=0)


def by_token(function: Callable[[str], int], column: TextColumn) -> Array:
    return np.array(list(map(function, column.types.tolist())), np.int64).take(column.ids)


def non_projective(column: TextColumn) -> list[int]:
    """A sentence with an invalid head is not listed, so that whichever field reads it raises the error."""
    heads = by_token(head_number, column).tolist()
    trees = enumerate(heads[start:stop] for start, stop in pairwise(column.offsets.tolist()))
    sound = ((row, tree) for row, tree in trees if INVALID not in tree and max(tree) <= len(tree))
    return [row for row, tree in sound if not dependencies.isprojective(tree)]
