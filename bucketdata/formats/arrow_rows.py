"""Reads some rows of an Arrow chunk, at a cost that does not depend on its other rows.

A chunk's `text` is its rows in Arrow's stream format, in small batches. A row's `starts` and `stops` are its batch's.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa

from bucketdata.arrays.interned import is_arrow_list
from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.sources.chunk import Chunk


class _Layout(NamedTuple):
    # The schema and the dictionaries, which come before the batches.
    head: bytes
    # For each batch, by where it starts, the numbers of its rows.
    numbers: dict[int, range]
    # The columns that are not all null.
    filled: frozenset[str]


# That of each chunk in use.
_LAYOUTS: WeakKeyDictionary[Chunk, _Layout] = WeakKeyDictionary()


def table_of(text: bytes) -> Any:
    table = pa.ipc.open_stream(text).read_all()
    plain = pa.schema(map(_without_views, table.schema), table.schema.metadata)
    return table if plain == table.schema else table.cast(plain)


def row_of(chunk: Chunk, row: int) -> Any:
    """A table of one row, for which only that row's batch is read."""
    start = int(chunk.starts[row])
    stop = int(chunk.stops[row])
    number = int(chunk.numbers[row])
    if not stop:  # The first release stored no ranges.
        return table_of(chunk.text[:]).slice(number, 1)
    layout = _layout_of(chunk)
    return table_of(layout.head + chunk.text[start:stop]).slice(number - layout.numbers[start].start, 1)


def rows_of(chunk: Chunk, rows: Array) -> Any:
    """A table of these rows, for which only their batches are read."""
    numbers = chunk.numbers[rows].astype(np.int64)
    if not chunk.stops[:1].any():  # The first release stored no ranges.
        return table_of(chunk.text[:]).take(numbers)
    layout = _layout_of(chunk)
    starts, examples, batch_of = np.unique(chunk.starts[rows], return_index=True, return_inverse=True)
    texts = map(chunk.text.__getitem__, map(slice, starts.tolist(), chunk.stops[rows[examples]].tolist()))
    batches = [layout.numbers[start] for start in starts.tolist()]
    # For each batch that is read, how many rows before it are not.
    n_unread = np.array([batch.start for batch in batches], np.int64) - offsets_of(list(map(len, batches)))[:-1]
    return table_of(b''.join([layout.head, *texts])).take(numbers - n_unread[batch_of])


def filled_columns(chunk: Chunk) -> frozenset[str]:
    """Those that have a value in any row."""
    return _layout_of(chunk).filled


def batch_ranges(text: bytes) -> Array:
    """[2, rows]: where each row's batch starts and stops."""
    file = pa.BufferReader(text)
    ranges = []
    start = 0
    for message in pa.ipc.MessageReader.open_stream(file):
        if message.type == 'record batch':
            ranges.append((start, file.tell()))
        start = file.tell()
    sizes = list(map(len, pa.ipc.open_stream(text)))
    return np.repeat(np.array(ranges, np.int64).reshape(-1, 2), sizes, axis=0).T


def _layout_of(chunk: Chunk) -> _Layout:
    if chunk not in _LAYOUTS:
        text = chunk.text[:]
        table = pa.ipc.open_stream(text).read_all()
        starts, firsts, sizes = np.unique(batch_ranges(text)[0], return_index=True, return_counts=True)
        _LAYOUTS[chunk] = _Layout(
            head=text[: starts.min(initial=len(text))],
            numbers=dict(zip(starts.tolist(), map(range, firsts, firsts + sizes), strict=True)),
            filled=frozenset(name for name in table.column_names if table[name].null_count < len(table)),
        )
    return _LAYOUTS[chunk]


def _without_views(field: Any) -> Any:
    """Arrow cannot take rows from a column of views, such as Polars makes of strings."""
    kind = field.type
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        kind = pa.large_string() if pa.types.is_string_view(kind) else pa.large_binary()
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_without_views, kind))
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_without_views(kind.value_field))
    elif is_arrow_list(field):
        kind = pa.list_(_without_views(kind.value_field), getattr(kind, 'list_size', -1))
    return field.with_type(kind)
