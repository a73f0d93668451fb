"""Checks that a chunk's cells are what its fields need, for formats in which a cell may be any value."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bucketdata.arrays.interned import WHOLE_CELLS, TextColumn
from bucketdata.arrays.ragged import Array
from bucketdata.sources.chunk import Chunk
from bucketdata.support.checks import read_numbers, shorten

NO_TOKENS = (
    'a sentence has no tokens, and would be a row of length 0. '
    "Remove such sentences, or leave them out by a field's name, as in dataset.filter(lambda s: s.words)."
)


def misaligned(chunk: Chunk, name: str, other: str) -> Iterator[tuple[int, str]]:
    """Each row whose lists in two columns differ in length, and a message."""
    lengths = _list_lengths(chunk, name)
    expected = _list_lengths(chunk, other)
    for row in np.flatnonzero((lengths != expected) & (lengths >= 0) & (expected >= 0)).tolist():
        message = f'{name!r} has {lengths[row]} items and {other!r} has {expected[row]}.'
        yield row, f'{message} If that is intended, pass aligned=False to the transform.'


def faulty(chunk: Chunk, name: str, kind: str, cell_of: Callable[[int], Any]) -> Iterator[tuple[int, str]]:
    """Each row whose cell in a column fails a check of that kind, and why."""
    column = chunk.columns.get(name)
    for row in range(len(chunk)) if column is None else _suspects(column, kind):
        if fault := fault_in(cell_of(row), kind, name):
            yield row, fault


def first_empty_lists(chunk: Chunk) -> Iterator[tuple[int, str]]:
    """For each column, the first sentence without tokens that has an empty list there: its row, and that column."""
    rows = np.flatnonzero(chunk.lengths == 0)
    for name in chunk.columns if len(rows) else ():
        for row in rows[_list_lengths(chunk, name)[rows] == 0][:1].tolist():
            yield row, name


def fault_in(cell: Any, kind: str, name: str) -> str | None:
    """Why a cell fails a check of that kind."""
    if cell is None:
        return f'{name!r} is missing or null. Correct the name or, to predict it, call transform.eval().'
    if kind == 'numbers':
        try:
            cell = read_numbers(cell)
        except ValueError as error:
            return f"in {name!r}, {error}, or leave such sentences out with on_error='skip'."
        if isinstance(cell, float) and not math.isfinite(cell):
            return f"{name!r} is {cell}. Leave such sentences out with on_error='skip', or serve it with fn=float."
    is_list = isinstance(cell, list | tuple) and None not in cell
    if kind not in ('list', 'numbers') or is_list or (kind == 'numbers' and isinstance(cell, int | float)):
        return None
    message = f'{name!r} must be a list without nulls, found {shorten(json.dumps(cell, default=str))}.'
    if isinstance(cell, str | int | float):
        return f'{message} Make one of it with fn=. For a class use a LabelField, and for a score use_vocab=False.'
    return f'{message} Make one of it with fn=.'


def _suspects(column: TextColumn, kind: str) -> list[int]:
    """The rows that may fail a check, found once for each type."""
    if column.kind not in WHOLE_CELLS:
        return []
    if kind in ('list', 'numbers'):
        cells = column.types.tolist() if column.kind == 'string' else map(json.loads, column.types.tolist())
        is_odd = np.array([fault_in(cell, kind, '') is not None for cell in cells], bool)
    else:
        is_odd = (column.types.first_bytes() == ord('n')) & (column.kind == 'value')
    return np.flatnonzero(is_odd[column.ids]).tolist()


def _list_lengths(chunk: Chunk, name: str) -> Array:
    """Each sentence's number of items in a column, or -1 where that is not a list without nulls."""
    column = chunk.columns.get(name)
    if column is None or column.kind == 'string':
        return np.full(len(chunk), -1)
    if column.kind != 'value':
        return np.diff(column.offsets)
    lists = np.flatnonzero(column.types.first_bytes() == ord('['))
    lengths = np.full(len(column.types), -1)
    lengths[lists] = [-1 if None in items else len(items) for items in map(json.loads, column.types.take(lists))]
    return lengths[column.ids]
