"""JSON Lines: one object to a line, with a list for each token-level key."""

import json
import re
from collections.abc import Mapping
from typing import Any

from bucketdata.formats.chunk_transform import KeyedTransform
from bucketdata.formats.format import Format, shorten

_MAX_NESTING = 100
_SEPARATORS = re.compile(r'[\s,:]*')


class JSONLinesFormat(Format):
    name = 'jsonl'
    suffixes = ('.jsonl', '.ndjson', '.json')

    def parse(self, text: str) -> Mapping[str, Any]:
        try:
            record = json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, 'msg', 'it is nested too deeply or a number is too long')
            raise ValueError(
                f'invalid JSON ({reason}): {shorten(text)}. Is there one whole object to a line?'
            ) from None
        if not isinstance(record, dict):
            raise ValueError(f'expected a JSON object, found {shorten(text)}. Is there one object to a line?')
        if text.count('[') + text.count('{') > _MAX_NESTING and _depth(record) > _MAX_NESTING:
            raise ValueError(f'the object is nested over {_MAX_NESTING} levels deep. Is this the right file?')
        return record

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        """Replace the text of the edited values only."""
        decoder, spans, position = json.JSONDecoder(), {}, text.index('{') + 1
        while text[start := _skip(text, position)] != '}':
            key, position = decoder.raw_decode(text, start)
            start = _skip(text, position)
            position = decoder.raw_decode(text, start)[1]
            spans[key] = start, position
        values = {key: json.dumps(value, ensure_ascii=False, allow_nan=False) for key, value in edits.items()}
        for key, value in edits.items():
            if _depth(value) >= _MAX_NESTING or json.loads(values[key]) != value:
                raise ValueError(f'{key!r} would not read back from {shorten(values[key])}. Are all its keys strings?')
        added = ''.join(f', {json.dumps(key, ensure_ascii=False)}: {values[key]}' for key in values if key not in spans)
        text = text[:position] + (added if spans else added[2:]) + text[position:]
        for (start, stop), key in sorted(((spans[key], key) for key in values if key in spans), reverse=True):
            text = text[:start] + values[key] + text[stop:]
        return text


def _skip(text: str, position: int) -> int:
    return _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [v for v in level if type(v) in (list, dict)]:
        depth, level = depth + 1, [item for v in level for item in (v.values() if type(v) is dict else v)]
    return depth


class JSONLines(KeyedTransform):
    """One JSON object to a line: `JSONLines({'tokens': WORD, 'tags': TAG})`.

    `targets` lists the keys that a model predicts, by default the last. Lists that are read token by token must be
    equally long unless `aligned=False`. Reader options, given to `Dataset`: `encoding` and `on_error='skip'`.
    """

    _format = JSONLinesFormat()

    def _spell(self, instance: Any) -> str:
        return json.dumps(self._cells(instance), ensure_ascii=False) + '\n'
