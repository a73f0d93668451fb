"""Puts new columns into the text of many sentences, with array operations."""

import math
from collections.abc import Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from bucketdata.arrays.ragged import Array, spread
from bucketdata.arrays.strings import Strings
from bucketdata.errors import StateError
from bucketdata.formats.lines.grid import Grid
from bucketdata.sources.new_columns import NewColumn, Spans


def as_word(value: str) -> float:
    """The `least_length` of a column that takes any one word."""
    return 0 if value and value.isprintable() and ' ' not in value else math.inf


def spliced(spans: Spans, grid: Grid, tokens: Array, columns: Sequence[NewColumn]) -> Spans:
    """The sentences with their new cells. The grid is that of their text, and has these lines as `tokens`."""
    token_starts = grid.starts[tokens]
    first_tokens = token_starts.searchsorted(spans.starts)
    lengths = token_starts.searchsorted(spans.stops) - first_tokens
    lines = (tokens[spread(first_tokens[each.where], lengths[each.where])] for each in columns)
    replaced = [grid.cell_bounds(own, column.position) for own, column in zip(lines, columns, strict=True)]
    starts, stops = map(np.concatenate, zip(*replaced, strict=True))

    values = b'\t'.join([*chain.from_iterable(column.cells for column in columns), b''])
    tabs = np.flatnonzero(np.frombuffer(values, np.uint8) == ord('\t'))
    if len(tabs) != len(starts):
        raise StateError(
            f'{len(tabs)} values were predicted for sentences that now have {len(starts)} places for them. '
            'Read the file with the options that it had then.'
        )

    order = np.argsort(starts, kind='stable')
    starts = starts[order]
    text, growth = _replaced(spans.text, starts, stops[order], values, tabs, order)
    # A line's last cell may be empty, and so start where its sentence stops.
    new_stops = spans.stops + growth[starts.searchsorted(spans.stops, 'right')]
    return Spans(text, spans.starts + growth[starts.searchsorted(spans.starts)], new_stops)


def _replaced(
    text: bytes, starts: Array, stops: Array, values: bytes, tabs: Array, order: Array
) -> tuple[bytes, Array]:
    """The text with value `order[i]` in place of span `i`, and how much it has grown before each span."""
    n_spans = len(starts)
    # One table of pieces. The text gives those that stay and the old cells in turn, and then come values and tabs.
    of_text = np.stack([starts, stops], 1).ravel()
    of_values = np.stack([tabs, tabs + 1], 1).ravel() + len(text)
    offsets = np.concatenate([[0], of_text, [len(text)], of_values])
    pieces = Strings(np.frombuffer(text + values, np.uint8), offsets).to_arrow()
    chosen = np.arange(2 * n_spans + 1, dtype=np.int64)
    chosen[1::2] = 2 * n_spans + 1 + 2 * order
    result = Strings.from_arrow(
        pieces.take(pa.Array.from_buffers(pa.int64(), len(chosen), [None, pa.py_buffer(chosen)]))
    )
    return result.data.tobytes(), result.offsets[0::2] - offsets[: 2 * n_spans + 1 : 2]
