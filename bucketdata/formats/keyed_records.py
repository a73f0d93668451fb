"""What JSON Lines and Arrow share: a sentence is a record, with a list for each token-level key."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from bucketdata.columns.text import TextColumn
from bucketdata.fields.chart import ChartField
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.hooks import overrides
from bucketdata.fields.subword import SubwordField
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.columnar import KeyedTransform, token_rows
from bucketdata.formats.reader import (
    Demand,
    Objection,
    Reader,
    plain_values,
    shorten,
)
from bucketdata.formats.transform import Slot, fields_in

_SEPARATORS = re.compile(r'[\s,:]*')


def column_of(values: Sequence[Any]) -> TextColumn:
    """The values of one key. Lists of strings or of numbers are interned by token, anything else by value."""
    if all(type(value) is list for value in values):
        tokens, lengths = list(chain.from_iterable(values)), list(map(len, values))
        kinds = set(map(type, tokens))
        if kinds <= {str} and not re.search('[\ud800-\udfff]', ''.join(tokens)):
            return TextColumn.of(tokens, lengths)
        if kinds <= {str, int, float, bool}:
            return TextColumn.of(list(map(str if kinds == {int} else json.dumps, tokens)), lengths, 'json')
    return TextColumn.of([json.dumps(value) for value in values], [1] * len(values), 'value')


@dataclass(frozen=True)
class RecordReader(Reader):
    """What formats of keyed records share."""

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        return chunk.columns[column].cell(row) if column in chunk.columns else None

    def audit(self, chunk: Chunk, demand: Demand) -> Iterator[Objection]:
        kind, key, *other = demand
        lengths = _list_lengths(chunk, key)
        if kind == 'aligned':
            expected = _list_lengths(chunk, other[0])
            for row in np.flatnonzero((lengths != expected) & (lengths >= 0) & (expected >= 0)).tolist():
                message = f'{key!r} has {lengths[row]} items and {other[0]!r} has {expected[row]}.'
                yield Objection(row, 0, f'{message} If that is intended, pass aligned=False to the transform.')
            return
        for row in np.flatnonzero(lengths < 0).tolist():
            value = self.cell(chunk, row, key)
            if value is None:
                yield Objection(row, 0, f'{key!r} is missing or null. To predict it, call transform.eval() first.')
            elif kind == 'list':
                found = shorten(json.dumps(value, default=str))
                yield Objection(
                    row, 0, f'{key!r} must be a list without nulls, found {found}. Make one of it with fn=.'
                )

    def render(self, excerpt: str, edits: Mapping[str, Any]) -> str:
        """Replace the text of the edited values only."""
        decoder, spans, position = json.JSONDecoder(), {}, excerpt.index('{') + 1
        while excerpt[start := _skip(excerpt, position)] != '}':
            key, position = decoder.raw_decode(excerpt, start)
            start = _skip(excerpt, position)
            position = decoder.raw_decode(excerpt, start)[1]
            spans[key] = start, position
        texts = {
            key: json.dumps(plain_values(value), ensure_ascii=False, allow_nan=False) for key, value in edits.items()
        }
        added = ''.join(f', {json.dumps(key, ensure_ascii=False)}: {texts[key]}' for key in texts if key not in spans)
        excerpt = excerpt[:position] + (added if spans else added[2:]) + excerpt[position:]
        for (start, stop), key in sorted(((spans[key], key) for key in texts if key in spans), reverse=True):
            excerpt = excerpt[:start] + texts[key] + excerpt[stop:]
        return excerpt


def _skip(text: str, position: int) -> int:
    return _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]


def _list_lengths(chunk: Chunk, key: str) -> Any:
    """Each record's number of items under `key`, or -1 where that is not a list without nulls."""
    column = chunk.columns.get(key)
    if column is None:
        return np.full(len(chunk), -1)
    if column.kind != 'value':
        return np.diff(column.offsets)
    values = map(json.loads, column.types.tolist())
    return np.array([len(v) if type(v) is list and None not in v else -1 for v in values], np.int64)[column.ids]


class RecordTransform(KeyedTransform):
    """With `aligned`, lists that fields read token by token must be as long as the first key's."""

    def __init__(
        self, columns: Mapping[str, Slot], *, targets: Iterable[str] | None = None, aligned: bool = True
    ) -> None:
        if not all(isinstance(key, str) for key in columns):
            raise TypeError(f'The keys of {type(self).__name__} are names, such as "tokens"; got {list(columns)}.')
        super().__init__(columns, targets=targets)
        self._aligned = aligned

    def _demands(self, field: RawField) -> list[Demand]:
        key = self._keys[self._slots()[field.name]]
        if not _reads_tokens(field):
            return [('present', key)]
        aligned = self._aligned and any(map(_reads_tokens, fields_in(self[0])))
        return [('list', key), *[('aligned', key, self._keys[0])] * aligned]

    def _check_edit(self, slot: int, value: Any, cell: Callable[[int], Any]) -> None:
        demands = {demand[0] for field in fields_in(self[slot]) for demand in self._demands(field)}
        key, value = self._keys[slot], plain_values(value)
        if 'list' in demands and not isinstance(value, list):
            raise ValueError(f'{key!r} needs a list, found {shorten(repr(value))}.')
        if 'aligned' in demands and len(value) != len(cell(0)):
            raise ValueError(
                f'{key!r} got {len(value)} values for {len(cell(0))} tokens. Leave out bos, eos and padding.'
            )

    def _record(self, instance: Any) -> dict[str, Any]:
        """A mapping as it is. The cells of a list of tokens go to the keys in order."""
        if isinstance(instance, Mapping):
            return {key: plain_values(value) for key, value in instance.items()}
        return dict(zip(self._keys, map(list, zip(*token_rows(instance), strict=True)), strict=False))


def _reads_tokens(field: RawField) -> bool:
    if not isinstance(field, Field) or isinstance(field, ChartField) or overrides(field, 'preprocess', 'transform'):
        return False
    by_token = field.fn is None or hasattr(field.fn, 'token_function')
    return isinstance(field, SubwordField) or (by_token and field.tokenize is None)
