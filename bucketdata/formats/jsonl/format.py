"""JSON Lines, or one JSON array: an object for each sentence, with a list for each token-level key."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from bucketdata.formats.jsonl.regular import MAX_NESTING, regular_chunk
from bucketdata.sources.by_sentence import chunk_of_records
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Format, with_options
from bucketdata.support.checks import shorten
from bucketdata.transforms.chunk_transform import KeyedTransform

_SEPARATORS = re.compile(r'[\s,:]*')
_ARRAY_START = re.compile(rb'\s*\[\s*(?=[{\]])')
_AFTER_OBJECT = re.compile(r'[ \t\r\n]*(,[ \t\r\n]*|(?=\]))')


class JSONLinesFormat(Format):
    name = 'jsonl'
    suffixes = ('.jsonl', '.ndjson', '.json')
    is_array = False

    @property
    def boundary(self) -> re.Pattern[bytes] | None:  # type: ignore[override]
        return None if self.is_array else Format.boundary

    def for_file(self, head: bytes) -> Format:
        return with_options(type(self), {'is_array': True}) if _ARRAY_START.match(head) else self

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        if not self.is_array:
            chunk = regular_chunk(text, wanted) if wanted else None
            return super().parse_chunk(text, wanted) if chunk is None else chunk
        spans: list[tuple[int, int]] = []
        try:
            spans.extend(_objects_in(text))
        except json.JSONDecodeError as error:
            chunk, found = chunk_of_records(self, text, wanted, spans), shorten(text[error.pos :])
            chunk.faults.append(
                (error.lineno - 1, f'invalid JSON ({error.msg}) at {found}. All after this is lost. Is the file whole?')
            )
            chunk.n_found, chunk.n_faulty = chunk.n_found + 1, chunk.n_faulty + 1
            return chunk
        return chunk_of_records(self, text, wanted, spans)

    def join(self, sentences: Iterable[bytes], newline: bytes) -> Iterator[bytes]:
        if not self.is_array:
            yield from super().join(sentences, newline)
            return
        yield b'['
        yield from ((b',' if number else b'') + newline + sentence for number, sentence in enumerate(sentences))
        yield newline + b']' + newline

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
        if text.count('[') + text.count('{') > MAX_NESTING and _depth(record) > MAX_NESTING:
            raise ValueError(f'the object is nested over {MAX_NESTING} levels deep. Is this the right file?')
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
            if _depth(value) >= MAX_NESTING or json.loads(values[key]) != value:
                raise ValueError(f'{key!r} would not read back from {shorten(values[key])}. Are all its keys strings?')
        added = ''.join(f', {json.dumps(key, ensure_ascii=False)}: {values[key]}' for key in values if key not in spans)
        text = text[:position] + (added if spans else added[2:]) + text[position:]
        for (start, stop), key in sorted(((spans[key], key) for key in values if key in spans), reverse=True):
            text = text[:start] + values[key] + text[stop:]
        return text

    def _check_file_end(self, text: bytes) -> None:
        # Every other block of an array ends after a comma, so its parser cannot tell.
        if re.search(rb'\}\s*,$', text.rstrip()[-100:]):
            raise ValueError('the array ends after a comma. Is the file whole? If so, put ] in its place.')


def _objects_in(data: bytes) -> Iterator[tuple[int, int]]:
    """Where the items lie in a block of an array. A block that is not the last ends after a comma."""
    # As Latin-1, each byte is one character.
    text, decoder = data.decode('latin-1'), json.JSONDecoder()
    position = start.end() if (start := _ARRAY_START.match(data)) else 0
    while position < len(text) and text[position] != ']':
        try:
            stop = decoder.raw_decode(text, position)[1]
        except json.JSONDecodeError:
            raise
        except (RecursionError, ValueError):
            raise json.JSONDecodeError('it is nested too deeply or a number is too long', text, position) from None
        if not (after := _AFTER_OBJECT.match(text, stop)):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, stop)
        yield position, stop
        position = after.end()
    if text[position + 1 :].strip():
        raise json.JSONDecodeError('Text follows the array', text, position + 1)


def _skip(text: str, position: int) -> int:
    return _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [v for v in level if type(v) in (list, dict)]:
        depth, level = depth + 1, [item for v in level for item in (v.values() if type(v) is dict else v)]
    return depth


class JSONLines(KeyedTransform):
    """Reads a JSON object to a line, or an array of them: `JSONLines({'tokens': WORD, 'tags': TAG})`.

    `targets` lists the keys that a model predicts, by default the last. Lists that are read token by token must be
    equally long unless `aligned=False`. Reader options, given to `Dataset`: `encoding` and `on_error='skip'`.
    """

    _format = JSONLinesFormat()

    def _spell(self, instance: Any) -> str:
        return json.dumps(self._cells(instance), ensure_ascii=False) + '\n'
