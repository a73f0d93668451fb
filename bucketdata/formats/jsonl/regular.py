"""Reads regular JSON Lines with Arrow, which makes no Python object for a token.

Anything irregular is left to the reader of single lines, which defines the result and words the errors.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

from bucketdata.arrays.interned import TextColumn
from bucketdata.formats.lines.grid import Grid
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.limits import MAX_SENTENCE_TOKENS

MAX_NESTING = 100
# Invalid JSON that Arrow lets pass: some spellings of numbers and, under an unbound key, words that start like null.
_ODD_VALUES = [re.compile(name + rb'[ \t\r]*[],}]') for name in (b'Inf', b'-NaN', b'nan')]
_ODD_VALUES.append(re.compile(rb':(?<=":) ?n(?!ull\b)'))
_TYPES = {str: pa.string(), int: pa.int64()}


def regular_chunk(text: bytes, wanted: Collection[str]) -> Chunk | None:
    """`None` unless each line is one object, with a string, an integer or a list of either under each wanted key."""
    grid = Grid(text)
    starts = grid.starts[~grid.is_blank]
    stops = grid.stops[~grid.is_blank]
    # If every line is in braces, and Arrow finds as many objects as lines, then each line is one object.
    are_objects = (grid.bytes.take(starts) == ord('{')).all() and (grid.bytes.take(stops - 1) == ord('}')).all()
    if grid.faults or not len(starts) or not are_objects:
        return None
    brackets = np.flatnonzero((grid.bytes | 0x20) == ord('{'))  # Square ones differ in that bit alone.
    may_be_too_deep = np.diff(brackets.searchsorted(stops), prepend=0).max() > MAX_NESTING
    if may_be_too_deep or any(odd.search(text) for odd in _ODD_VALUES):
        return None
    try:
        table = _read(text, json.loads(text[starts[0] : stops[0]]), wanted)
    except (ValueError, KeyError):
        return None
    if table.num_rows != len(starts) or any(column.null_count for column in table.columns):
        return None
    columns = {name: TextColumn.of_cells(table[name].chunk(0)) for name in wanted}
    lists = [columns[name] for name in wanted if pa.types.is_list(table[name].type)]
    lengths = np.max([np.diff(column.offsets) for column in lists], axis=0) if lists else np.ones(len(starts), np.int64)
    if lengths.max() > MAX_SENTENCE_TOKENS or any(column.kind == 'value' for column in lists):
        return None
    return Chunk(text, starts, stops, np.arange(len(starts)), lengths, columns, len(starts))


def _read(text: bytes, first: dict[str, Any], wanted: Collection[str]) -> Any:
    """The first object settles the types. Raises `ValueError` or `KeyError` where anything departs from them."""
    from pyarrow import json as arrow_json

    def type_of(value: Any) -> Any:
        return pa.list_(_TYPES[type(next(iter(value), None))]) if type(value) is list else _TYPES[type(value)]

    schema = pa.schema([(name, type_of(first[name])) for name in wanted])
    table = arrow_json.read_json(
        pa.BufferReader(text),
        arrow_json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior='ignore'),
    ).combine_chunks()
    table.validate(full=True)  # An escape may stand for half a surrogate pair.
    return table
