"""Text columns: the raw cells of a corpus, as type ids and a table of the types."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, count, pairwise
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bucketdata.arrays.ragged import Array, narrow, narrowest, offsets_of, spread
from bucketdata.arrays.strings import Strings, dictionary_ids, merge_tables, numbers_of_arrow, numbers_to_arrow

TextKind = Literal['text', 'json', 'value', 'string', 'spans', 'rows']
# The kinds that have one entry for each sentence.
WHOLE_CELLS = ('value', 'string')
_TYPES_AT_ONCE = 1 << 19
_LOW_BYTES = (1 << 8 * np.arange(8)) - 1


@dataclass(frozen=True, eq=False)
class TextColumn:
    """One column of a `Chunk`. Sentence `i` has the entries `ids[offsets[i]:offsets[i + 1]]`, which number `types`.

    `types.tolist()` gives the distinct strings, and `kind` says what a sentence's entries are:

    - text: a string for each token.
    - json: a JSON scalar for each token.
    - value: one JSON value for the whole sentence.
    - string: one string for the whole sentence.
    - spans: the labels of a square chart of side `sides[i]`, each at its row and column in `corners`.
    - rows: likewise, every cell of a chart of `sides[i]` rows, row by row.
    """

    ids: Array
    offsets: Array
    types: Strings
    kind: TextKind = 'text'
    corners: Array | None = None
    sides: Array | None = None

    @classmethod
    def of_cells(cls, cells: Any) -> TextColumn:
        """Make the column of a cell for each sentence, from a list or an Arrow array of what JSON can hold."""
        if isinstance(cells, pa.Array):
            return _of_arrow_lists(cells) or cls.of_cells(cells.to_pylist())
        if all(type(cell) in (list, tuple) for cell in cells):
            tokens = list(chain.from_iterable(cells))
            lengths = list(map(len, cells))
            kinds = set(map(type, tokens))
            if kinds <= {str}:
                with suppress(UnicodeEncodeError):  # UTF-8 has no lone surrogates, and JSON has.
                    return cls.of_tokens(tokens, lengths)
            if kinds <= {str, int, float, bool}:
                scalars = list(map(str if kinds == {int} else json.dumps, tokens))
                return replace(cls.of_tokens(scalars, lengths), kind='json')
        return replace(cls.of_tokens(list(map(json.dumps, cells)), [1] * len(cells)), kind='value')

    @classmethod
    def of_tokens(cls, tokens: Sequence[str], lengths: Sequence[int] | Array) -> TextColumn:
        """Make the column of these strings, of which each sentence takes the next `lengths[i]`."""
        numbers: dict[str, int] = defaultdict(count().__next__)
        ids = np.fromiter(map(numbers.__getitem__, tokens), np.int64, len(tokens))
        return cls(narrow(ids), offsets_of(lengths), Strings.of(numbers))

    @classmethod
    def _of_strings(cls, cells: Sequence[str]) -> TextColumn:
        return replace(cls.of_tokens(cells, np.ones(len(cells), np.int64)), kind='string')

    @classmethod
    def of_slices(cls, text: bytes, starts: Array, stops: Array, lengths: Sequence[int] | Array) -> TextColumn:
        """Make the column of the tokens `text[start:stop]`, which are in order and apart, without making strings."""
        if not len(starts):
            return cls.of_tokens([], lengths)
        sizes = stops - starts
        are_short = sizes.max() < 8 <= len(text)
        ids, types = _intern_short(text, starts, sizes) if are_short else _intern(text, starts, stops)
        return cls(ids.astype(narrowest(0, len(types))), offsets_of(lengths), types)

    def cell(self, row: int) -> Any:
        """Return one sentence's cell."""
        start, stop = self.offsets[row : row + 2].tolist()
        return _decode(self, self.types.take(self.ids[start:stop]), row)


def cells_of(column: TextColumn, rows: Array) -> list[Any]:
    """The cells of many sentences, decoding each type once."""
    column = select_rows(column, rows)
    entries = np.array(column.types.tolist(), object).take(column.ids).tolist()
    return [_decode(column, entries[a:b], row) for row, (a, b) in enumerate(pairwise(column.offsets.tolist()))]


def select_rows(column: TextColumn, rows: Array) -> TextColumn:
    """Those sentences only, without the types that no longer occur."""
    starts = column.offsets[rows]
    lengths = column.offsets[1:][rows] - starts
    entries = spread(starts, lengths)
    ids = column.ids.take(entries)
    occurs = np.bincount(ids, minlength=len(column.types)) > 0
    types = column.types.select(np.flatnonzero(occurs))
    selected = TextColumn(narrow(np.cumsum(occurs) - occurs).take(ids), offsets_of(lengths), types, column.kind)
    if column.corners is None or column.sides is None:
        return selected
    return replace(selected, corners=column.corners[entries], sides=column.sides[rows])


def with_cells(column: TextColumn, cells: Mapping[int, Sequence[str]]) -> TextColumn:
    """A column of tokens in which some rows have other cells, each as long as before."""
    new = TextColumn.of_tokens(list(chain.from_iterable(cells.values())), [])
    types, (of_old, of_new) = merge_tables([column.types, new.types])
    rows = np.fromiter(cells, np.int64, len(cells))
    ids = of_old.take(column.ids)
    ids[spread(column.offsets[rows], np.diff(column.offsets)[rows])] = of_new.take(new.ids)
    return select_rows(TextColumn(ids, column.offsets, types), np.arange(len(column.offsets) - 1))


def zipped(columns: Sequence[TextColumn | None]) -> TextColumn | None:
    """One column whose tokens are those of all, with tabs between. `None` unless they are strings that line up."""
    first, *others = columns
    for other in others:
        if first is None or other is None or {first.kind, other.kind} != {'text'}:
            return None
        if not np.array_equal(first.offsets, other.offsets):
            return None
        pairs, ids = np.unique(first.ids.astype(np.int64) * len(other.types) + other.ids, return_inverse=True)
        left, right = np.divmod(pairs, max(len(other.types), 1))
        types = map('\t'.join, zip(first.types.take(left), other.types.take(right), strict=True))
        first = TextColumn(narrow(ids), first.offsets, Strings.of(types))
    return first


class Census(NamedTuple):
    """The types of some groups of chunks, and their counts. `remaps[g]` has the place there of group `g`'s types."""

    kind: TextKind
    types: Strings
    counts: Array
    remaps: list[Array]

    @staticmethod
    def of(columns: Sequence[TextColumn | None]) -> Census | None:
        """Each chunk is a group. `None` unless every one has the column, and all are of one kind."""
        found = list(filter(None, columns))
        if len(found) < len(columns) or len({column.kind for column in found}) != 1:
            return None
        counts = (np.bincount(column.ids, minlength=len(column.types)) for column in found)
        return Census(found[0].kind, *_summed([column.types for column in found], counts))

    @staticmethod
    def joined(parts: Sequence[Census | None]) -> Census | None:
        """Each part is the census of a group."""
        found = list(filter(None, parts))
        if len(found) < len(parts) or len({part.kind for part in found}) != 1:
            return None
        return Census(found[0].kind, *_summed([part.types for part in found], (part.counts for part in found)))


def _summed(tables: Sequence[Strings], counts: Iterable[Array]) -> tuple[Strings, Array, list[Array]]:
    types, remaps = merge_tables(tables)
    totals = np.zeros(len(types), np.int64)
    for remap, own in zip(remaps, counts, strict=True):
        totals[remap] += own
    return types, totals, remaps


class MergedColumn:
    """One column of several chunks, under one table of types. `groups()` gives them as the census has them."""

    def __init__(self, census: Census, groups: Callable[[], Iterable[Sequence[TextColumn]]]) -> None:
        self.kind, self.types, self.counts, self._remaps = census
        self._groups = groups

    def decoded_types(self) -> Iterator[tuple[int, Strings | list[Any]]]:
        """The types, some at a time to bound memory, each lot with its first type id. JSON becomes Python's values."""
        for start in range(0, len(self.types), _TYPES_AT_ONCE):
            types = self.types.between(start, start + _TYPES_AT_ONCE)
            yield start, json.loads(f'[{",".join(types)}]') if self.kind in ('json', 'value') else types

    def tables(self, by_type: Array) -> Iterator[Array]:
        """For each group, `by_type` looked up for each of its types."""
        return (by_type.take(remap, axis=0) for remap in self._remaps)

    def chunks(self, by_type: Array) -> Iterator[tuple[TextColumn, Array]]:
        """Each chunk, with `by_type` looked up for each of its types."""
        return chain.from_iterable(map(with_own_tables, self._groups(), self.tables(by_type)))

    def translate(self, by_type: Array) -> Iterator[tuple[TextColumn, Array]]:
        """Each chunk, with `by_type` looked up for each of its tokens."""
        for chunk, table in self.chunks(by_type):
            yield chunk, table.take(chunk.ids)

    def first_place(self, type_ids: Sequence[int]) -> tuple[int, int]:
        """The first sentence that holds any of these types, and the token there."""
        first = 0
        for chunk, found in self.translate(np.isin(np.arange(len(self.types)), type_ids)):
            if found.any():
                row, token = place_of(chunk, int(found.argmax()))
                return first + row, token
            first += len(chunk.offsets) - 1
        return 0, 0


def with_own_tables(group: Sequence[TextColumn], table: Array) -> Iterator[tuple[TextColumn, Array]]:
    """Each chunk of a group, with the rows for its own types, given a `table` with one for each of the group's."""
    if len(group) == 1:
        yield group[0], table
        return
    _, remaps = merge_tables([chunk.types for chunk in group])
    for chunk, remap in zip(group, remaps, strict=True):
        yield chunk, table.take(remap, axis=0)


def place_of(column: TextColumn, entry: int) -> tuple[int, int]:
    """An entry's sentence, and its token or its chart's row there."""
    row = int(np.searchsorted(column.offsets, entry, 'right')) - 1
    return row, entry - int(column.offsets[row]) if column.corners is None else int(column.corners[entry, 0])


def _decode(column: TextColumn, entries: list[str], row: int) -> Any:
    if column.kind == 'text':
        return tuple(entries)
    if column.kind == 'json':
        return tuple(json.loads(f'[{",".join(entries)}]'))
    if column.kind == 'string':
        return entries[0]
    if column.kind == 'value':
        value = json.loads(entries[0])
        return tuple(value) if isinstance(value, list) else value
    assert column.corners is not None and column.sides is not None
    side = int(column.sides[row])
    if column.kind == 'rows':
        width = len(entries) // side
        return [entries[number * width : (number + 1) * width] for number in range(side)]
    chart: list[list[str | None]] = [[None] * side for _ in range(side)]
    for (i, j), label in zip(column.corners[column.offsets[row] :][: len(entries)].tolist(), entries, strict=True):
        chart[i][j] = label
    return chart


def is_arrow_list(array: Any) -> bool:
    return any(test(array.type) for test in (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list))


def _of_arrow_lists(array: Any) -> TextColumn | None:
    """`None` unless the array holds lists of strings or of integers, without nulls."""
    if not is_arrow_list(array) or array.null_count:
        return None
    tokens = array.flatten()
    is_text = pa.types.is_string(tokens.type) or pa.types.is_large_string(tokens.type)
    if tokens.null_count or not (is_text or pa.types.is_integer(tokens.type)):
        return None
    encoded = pc.dictionary_encode(tokens)
    types = Strings.from_arrow(encoded.dictionary.cast(pa.large_string()))
    lengths = pc.list_value_length(array).cast(pa.int64())
    offsets = offsets_of(numbers_of_arrow(lengths, np.int64))
    return TextColumn(narrow(dictionary_ids(encoded)), offsets, types, 'text' if is_text else 'json')


def _intern(text: bytes, starts: Array, stops: Array) -> tuple[Array, Strings]:
    # An Arrow array over the text's own bytes: the cells are its even elements, and the gaps its odd ones.
    bounds = np.empty(2 * len(starts), np.int32)
    bounds[0::2] = starts
    bounds[1::2] = stops
    slices = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(text)])
    even = numbers_to_arrow(np.arange(0, len(bounds), 2, dtype=np.int32))
    encoded = pc.dictionary_encode(pc.take(slices, even, boundscheck=False))
    return dictionary_ids(encoded), Strings.from_arrow(encoded.dictionary)


def _intern_short(text: bytes, starts: Array, lengths: Array) -> tuple[Array, Strings]:
    """Ids, heads and tags fit a 64-bit number with their length, and numbers intern three times faster."""
    at_every_byte: Array = np.ndarray(len(text) - 7, '<i8', text, strides=(1,))
    keys = at_every_byte[np.minimum(starts, len(text) - 8)]
    last = starts.searchsorted(len(text) - 7)
    keys[last:] >>= 8 * (starts[last:] - len(text) + 8)
    keys &= _LOW_BYTES.take(lengths)
    keys |= lengths << 56
    encoded = pc.dictionary_encode(numbers_to_arrow(keys))
    types = np.frombuffer(encoded.dictionary.buffers()[1], np.uint8, 8 * len(encoded.dictionary)).reshape(-1, 8)
    return dictionary_ids(encoded), Strings(types[np.arange(8) < types[:, 7:]], offsets_of(types[:, 7]))
