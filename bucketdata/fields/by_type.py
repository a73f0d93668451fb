"""The fast path: a field's work is done once for each distinct token, and looked up for each occurrence."""

from collections import Counter
from collections.abc import Callable, Container, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.interned import MergedColumn, Strings, TextColumn, merge_tables
from bucketdata.arrays.ragged import Array, max_rows, narrow, offsets_of, promote, spread, sum_rows
from bucketdata.errors import FormatError
from bucketdata.fields.chart import ChartField
from bucketdata.fields.encoder.tokenizer import TransformerTokenizer
from bucketdata.fields.field import Field, RawField, TokenCounts, dtype_with_specials, ids_of
from bucketdata.fields.subword import SubwordField
from bucketdata.fields.tokenwise import TOKEN_FUNCTIONS, per_token
from bucketdata.support.checks import map_located, overrides

# Pieces beyond this many are stored apart, so that one long URL does not widen the table for every type.
_HEAD_WIDTH = 24
Arrays = dict[str, Array]


def reads_tokens(field: RawField, *hooks: str) -> bool:
    """Whether the field treats each token of a list alone, and none of these `hooks` is overridden."""
    if not isinstance(field, Field) or isinstance(field, ChartField) or overrides(field, *hooks):
        return False
    is_tokenwise = field.tokenize is None and (field.fn is None or _token_function(field.fn) is not None)
    return is_tokenwise or isinstance(field, SubwordField)


def column_kinds(field: Field, *hooks: str) -> tuple[str, ...]:
    """The kinds of text column on which this path gives what the field's own `hooks` would."""
    if isinstance(field, ChartField) and field.use_vocab and not overrides(field, *hooks):
        is_altered = any((field.fn, field.tokenize, field.lower, field.bos is not None, field.eos is not None))
        return () if is_altered else ('spans', 'rows')
    return ('text', 'json') if reads_tokens(field, *hooks) else ()


def count(field: Field, column: MergedColumn) -> TokenCounts:
    """The distinct tokens, sorted, and their counts."""
    tables, counts = [], []
    for group in _groups(field, column):
        counts.append(group.counts)
        try:
            tables.append(Strings.of(group.tokens))
        except (TypeError, UnicodeEncodeError):
            return _count_objects(field, column)
    # Arrow, since a dict of millions of strings would not fit a building process. UTF-8 sorts by code point.
    tokens, remaps = merge_tables(tables)
    totals = np.bincount(_joined(remaps), _joined(counts), len(tokens)).astype(np.int64)
    order, tokens = tokens.sorted()
    return tokens.tolist(), totals[order]


class TypeIds(NamedTuple):
    """An id column's `meta` and `first` arrays. Then comes what `of_chunk` makes of each chunk and its types' `ids`."""

    meta: dict[str, Any]
    first: Arrays
    ids: Array
    of_chunk: Callable[[TextColumn, Array], Arrays]


def numericalize(field: Field, column: MergedColumn) -> TypeIds | None:
    """`None` if the tokens turn out to be anything but single numbers, which the per-sentence path deals with."""
    try:
        groups = [_look_up(field, group) for group in _groups(field, column)]
    except ValueError:
        return None
    dtype = promote([dtype for ids, dtype, _ in groups if len(ids)])
    if dtype == np.bool_ and (field.bos is not None or field.eos is not None or isinstance(field, SubwordField)):
        dtype = np.dtype(np.int64)
    ids, meta = (
        _joined([ids for ids, _, _ in groups]),
        {'dtype': dtype_with_specials(field, dtype).name, 'pad': field.pad_index},
    )
    if isinstance(field, SubwordField):
        table, lengths = _piece_table(field, ids, _joined([lengths for *_, lengths in groups]))
        # Each type's row of the table, and its length.
        rows = np.stack((narrow(np.arange(3, len(lengths))), narrow(lengths[3:])), axis=1)
        ends = _Ends(None if field.bos is None else 1, None if field.eos is None else 2)
        return TypeIds({'kind': 'pieces', **meta}, table, rows, partial(_pieces, ends))
    if isinstance(field, ChartField):
        return TypeIds({'kind': 'charts', **meta}, {}, ids, _charts)
    ends = _Ends(None if field.bos is None else field.bos_index, None if field.eos is None else field.eos_index)
    padding = {'values': narrow(np.array([field.pad_index]))}
    return TypeIds({'kind': 'sequences', **meta}, padding, ids, partial(_sequences, ends))


def types_giving(field: Field, column: MergedColumn, tokens: Container[Any]) -> list[int]:
    """The types of which the field makes any of these tokens."""
    found = []
    for group in _groups(field, column):
        is_given = np.array([token in tokens for token in group.tokens], bool)
        if group.pieces is not None and group.lengths is not None:
            is_given = sum_rows(is_given.take(group.pieces), offsets_of(group.lengths)) > 0
        found.append(is_given)
    return np.flatnonzero(_joined(found)).tolist()


def _token_function(fn: Any) -> Any:
    if isinstance(fn, per_token) and not overrides(fn, '__call__'):
        return fn.token_function
    return next((of_token for of_sentence, of_token in TOKEN_FUNCTIONS if of_sentence is fn), None)


class _Group(NamedTuple):
    """What some types become. With subwords, type `t` is the next `lengths[t]` of `tokens[pieces]`."""

    tokens: list[Any]
    counts: Array
    pieces: Array | None = None
    lengths: Array | None = None


def _groups(field: Field, column: MergedColumn) -> Iterator[_Group]:
    for first, types in column.decoded_types():
        counts = column.counts[first : first + len(types)]
        if isinstance(field, SubwordField):
            tokens, pieces, lengths = _split(field, types, first, column.kind)
            totals = np.bincount(pieces, np.repeat(counts, lengths), len(tokens)).astype(np.int64)
            yield _Group(tokens, totals, pieces, lengths)
        else:
            if field.fn is not None:
                types = map_located(_token_function(field.fn), types, first)
            yield _Group(map_located(str.lower, types, first) if field.lower else types, counts)


def _look_up(field: Field, group: _Group) -> tuple[Array, np.dtype[Any], Array | None]:
    """A group's narrow ids, the type that they stand for, and its lengths."""
    ids = ids_of(field, group.tokens, group.counts)
    if ids.ndim != 1:
        raise ValueError('a token gave a vector')
    return narrow(ids) if group.pieces is None else narrow(ids).take(group.pieces), ids.dtype, group.lengths


def _count_objects(field: Field, column: MergedColumn) -> TokenCounts:
    counts: Counter[Any] = Counter()
    for group in _groups(field, column):
        for token, occurrences in zip(group.tokens, group.counts.tolist(), strict=True):
            counts[token] += occurrences
    return sorted_counts(field, counts)


def sorted_counts(field: Field, counts: Counter[Any]) -> TokenCounts:
    try:
        tokens = sorted(counts)
    except TypeError:
        examples = list({type(token): token for token in counts}.values())
        raise FormatError(
            f'Field {field.name!r} has tokens of several types, such as {examples}. Convert them, as with '
            'fn=per_token(str).'
        ) from None
    return tokens, np.array([counts[token] for token in tokens], np.int64)


def _split(field: SubwordField, types: list[Any], first: int, kind: str) -> tuple[list[Any], Array, Array]:
    """The distinct pieces of some types, each piece's number among those, and each type's length."""
    if field.fn is None and field.tokenize is None and kind == 'text':
        code_points = np.frombuffer(''.join(types).encode('utf-32-le'), '<u4')
        seen = np.bincount(code_points) > 0
        characters = list(map(chr, np.flatnonzero(seen).tolist()))
        pieces = narrow(np.cumsum(seen) - seen).take(code_points)
        lengths = np.fromiter(map(len, types), np.int64, len(types))
        return list(map(str.lower, characters)) if field.lower else characters, pieces, lengths
    if type(field.tokenize) is TransformerTokenizer and not field.lower:
        words = field.tokenize.split_words(types if field.fn is None else map_located(field.fn, types, first))
    else:
        words = map_located(lambda token: list(field.preprocess(token)), types, first)
    flat = list(chain.from_iterable(words))
    numbers = {piece: number for number, piece in enumerate(dict.fromkeys(flat))}
    pieces = np.fromiter(map(numbers.__getitem__, flat), np.int64, len(flat))
    return list(numbers), pieces, np.fromiter(map(len, words), np.int64, len(words))


def _joined(arrays: list[Any]) -> Array:
    return np.concatenate(arrays) if arrays else np.zeros(0, np.uint8)


class _Ends(NamedTuple):
    """What goes before and after each sentence, if anything does."""

    bos: int | None
    eos: int | None

    def around(self, values: Array, offsets: Array) -> tuple[Array, Array]:
        given = [end for end in self if end is not None]
        if not given:
            return values, offsets
        offsets = offsets + np.arange(len(offsets)) * len(given)
        result = np.empty(offsets[-1], np.result_type(values, narrow(np.array(given))))
        is_token = np.ones(len(result), bool)
        if self.bos is not None:
            result[offsets[:-1]], is_token[offsets[:-1]] = self.bos, False
        if self.eos is not None:
            result[offsets[1:] - 1], is_token[offsets[1:] - 1] = self.eos, False
        result[is_token] = values
        return result, offsets


def _sequences(ends: _Ends, chunk: TextColumn, ids: Array) -> Arrays:
    values, offsets = ends.around(ids.take(chunk.ids), chunk.offsets)
    return {'values': values, 'shapes': narrow(np.diff(offsets))[:, None]}


def _charts(chunk: TextColumn, ids: Array) -> Arrays:
    assert chunk.sides is not None and chunk.corners is not None
    counts = np.diff(chunk.offsets)
    widths = chunk.sides if chunk.kind == 'spans' else narrow(counts // chunk.sides)
    return {
        'values': ids.take(chunk.ids),
        'corners': chunk.corners,
        'shapes': np.stack([chunk.sides, widths], 1),
        'counts': narrow(counts),
        'fills': np.full(len(chunk.sides), -1, np.int8),
    }


def _pieces(ends: _Ends, chunk: TextColumn, rows: Array) -> Arrays:
    types, offsets = ends.around(rows[:, 0].take(chunk.ids), chunk.offsets)
    n_pieces, n_tokens, n_ends = narrow(rows[:, 1]).take(chunk.ids), np.diff(offsets), 2 - ends.count(None)
    widths = max_rows(n_pieces, chunk.offsets).clip(min=min(n_ends, 1))
    sizes = sum_rows(n_pieces, chunk.offsets) + n_ends
    return {'values': types, 'shapes': narrow(np.stack((n_tokens, widths), axis=1)), 'sizes': narrow(sizes)}


def _piece_table(field: SubwordField, ids: Array, lengths: Array) -> tuple[Arrays, Array]:
    """The arrays of a table whose rows are padding, `bos`, `eos`, then the types; and each row's length."""
    specials = narrow(np.array([field.pad_index, field.bos_index, field.eos_index, field.unk_index]))
    ids = np.concatenate((specials, ids))
    starts = np.concatenate(([0, 1, 2], np.where(lengths > 0, offsets_of(lengths)[:-1] + len(specials), 3)))
    lengths = np.concatenate(([0, 1, 1], lengths.astype(np.int64).clip(1, field.fix_len or None)))
    width = min(int(lengths.max()), _HEAD_WIDTH)
    head = np.full((len(lengths), width), ids[0])
    reaching = np.arange(len(lengths))
    for position in range(width):
        reaching = reaching[lengths[reaching] > position]
        head[reaching, position] = ids[starts[reaching] + position]
    long_types = np.flatnonzero(lengths > width)
    tail_lengths = lengths[long_types] - width
    tail = ids[spread(starts[long_types] + width, tail_lengths)]
    table = {'head': head, 'long_types': long_types, 'tail': tail, 'tail_lengths': tail_lengths}
    return {**table, 'values': np.zeros(1, np.uint8)}, lengths
