"""JSON Lines, or one JSON array: an object for each sentence, with a list for each token-level key."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from bucketdata.files.reading import File
from bucketdata.formats.jsonl.nested import lines_of, path_to, values_in
from bucketdata.formats.jsonl.regular import MAX_NESTING, regular_chunk
from bucketdata.sources.by_sentence import chunk_of_records
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Check, Failure, Format, with_options
from bucketdata.sources.limits import MAX_SENTENCE_BYTES, TOO_LONG
from bucketdata.sources.source import IN_MEMORY, Source
from bucketdata.support.checks import shorten
from bucketdata.transforms.chunk_transform import are_files
from bucketdata.transforms.keyed import KeyedTransform

_SEPARATORS = re.compile(r'[\s,:]*')
_ARRAY_START = re.compile(rb'\s*\[(?:\s*(?=[{\]])|[ \t\r]*\n\s*)')
# An object whose first line ends where a value or a key is still to come.
_INDENTED_OBJECT = re.compile(rb'\s*\{(?:[^\n]*[\[{])?[ \t\r]*\n')
_NESTED = "If it holds the records, name their list, as with records='data' or records='data.paragraphs.qas'."
_AFTER_OBJECT = re.compile(r'[ \t\r\n]*(,[ \t\r\n]*|(?=\]))')


class JSONLinesFormat(Format):
    name = 'jsonl'
    suffixes = ('.jsonl', '.ndjson', '.json')
    is_array = False

    @property
    def boundary(self) -> re.Pattern[bytes] | None:  # type: ignore[override]
        return None if self.is_array else Format.boundary

    def for_file(self, head: bytes) -> Format:
        if _INDENTED_OBJECT.match(head) and not any(line.startswith(b'{"') for line in head.split(b'\n')[1:]):
            raise ValueError(f'the file has a JSON object over several lines, and not one to a line. {_NESTED}')
        return with_options(type(self), {'is_array': True}) if _ARRAY_START.match(head) else self

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        if self.is_array:
            return self._parse_array(text, wanted)
        chunk = regular_chunk(text, wanted) if wanted else None
        chunk = super().parse_chunk(text, wanted) if chunk is None else chunk
        chunk.faults = [(line, f'{why} {_NESTED}' if why == TOO_LONG else why) for line, why in chunk.faults]
        return chunk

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
            remedy = 'Make each item an object with keys.' if self.is_array else 'Is there one object to a line?'
            raise ValueError(f'expected a JSON object, found {shorten(text)}. {remedy}')
        if text.count('[') + text.count('{') > MAX_NESTING and _depth(record) > MAX_NESTING:
            raise ValueError(f'the object is nested over {MAX_NESTING} levels deep. Is this the right file?')
        return record

    def check(self, chunk: Chunk, check: Check) -> Iterator[Failure]:
        for row, line, message in super().check(chunk, check):
            is_missing = not row and self.cell(chunk, row, check[1]) is None
            if is_missing and (path := path_to(check[1], self.parse(chunk.sentence_text(row)))):
                message += f' It is in nested records: pass records={path!r}, or add that to the end of records=.'
            yield row, line, message

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        """Replace the text of the values that have changed, in the style of the rest."""
        spans, end = _value_spans(text)
        is_compact = bool(spans) and all(text[start - 1] == ':' for start, _ in spans.values())
        comma, colon = separators = (',', ':') if is_compact else (', ', ': ')
        values = {
            key: json.dumps(value, ensure_ascii=False, allow_nan=False, separators=separators)
            for key, value in edits.items()
        }
        for key, value in edits.items():
            if _depth(value) >= MAX_NESTING or json.loads(values[key]) != value:
                raise ValueError(f'{key!r} would not read back from {shorten(values[key])}. Are all its keys strings?')
        for key in values.keys() & spans.keys():
            before = text[slice(*spans[key])]
            if before != values[key] and _is_same(json.loads(before), edits[key]):
                values[key] = before
        added = ''.join(
            comma + json.dumps(key, ensure_ascii=False) + colon + values[key] for key in values if key not in spans
        )
        text = text[:end] + (added if spans else added.removeprefix(comma)) + text[end:]
        for (start, stop), key in sorted(((spans[key], key) for key in values if key in spans), reverse=True):
            text = text[:start] + values[key] + text[stop:]
        return text

    def _parse_array(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        spans: list[tuple[int, int]] = []
        try:
            spans.extend(_objects_in(text))
        except json.JSONDecodeError as error:
            chunk = chunk_of_records(self, text, wanted, spans)
            chunk.faults.append(_array_fault(text, error, spans[-1][1] if spans else 0))
            chunk.n_found += 1
            chunk.n_faulty += 1
            return chunk
        return chunk_of_records(self, text, wanted, spans)

    def _check_file_end(self, text: bytes) -> None:
        # All but the last block of an array end after a comma, so the parser of a block cannot tell.
        if re.search(rb'\}\s*,$', text.rstrip()[-100:]):
            raise ValueError('the array ends after a comma. Is the file whole? If so, put ] in its place.')


def _objects_in(data: bytes) -> Iterator[tuple[int, int]]:
    """Where the items lie in a block of an array. A block that is not the last ends after a comma."""
    # As Latin-1, each byte is one character.
    text = data.decode('latin-1')
    decoder = json.JSONDecoder()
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


def _array_fault(text: bytes, error: json.JSONDecodeError, start: int) -> tuple[int, str]:
    """The line and the message for an error in a block of an array. Its last sound item ends at `start`."""
    # A block that is being cut may stop inside an object that is sound, and too long.
    is_cut = error.msg.startswith('Unterminated') or error.pos > len(text) - 100
    if is_cut and len(text) - start > MAX_SENTENCE_BYTES:
        opening = max(text.find(b'{', start), start)
        return text.count(b'\n', 0, opening), TOO_LONG
    found = shorten(text[error.pos :])
    return error.lineno - 1, f'invalid JSON ({error.msg}) at {found}. All after this is lost. Is the file whole?'


def _value_spans(text: str) -> tuple[dict[str, tuple[int, int]], int]:
    """Where each key's value lies in the text of an object, and where a further key would go."""
    decoder = json.JSONDecoder()
    spans = {}
    position = text.index('{') + 1
    while text[start := _skip(text, position)] != '}':
        key, position = decoder.raw_decode(text, start)
        start = _skip(text, position)
        position = decoder.raw_decode(text, start)[1]
        spans[key] = start, position
    return spans, position


def _skip(text: str, position: int) -> int:
    return _SEPARATORS.match(text, position).end()  # type: ignore[union-attr]


def _is_same(first: Any, second: Any) -> bool:
    """Equality that tells 1, 1.0 and true apart, as Python's does not."""
    return bool(first == second) and json.dumps(first, sort_keys=True) == json.dumps(second, sort_keys=True)


def _depth(value: Any) -> int:
    depth = 0
    level = [value]
    while containers := [each for each in level if type(each) in (list, dict)]:
        depth += 1
        level = [item for each in containers for item in (each.values() if type(each) is dict else each)]
    return depth


def _nested_lines(file: File, encoding: str, path: str, keys: list[str]) -> Iterator[bytes]:
    return lines_of(values_in(file, encoding), path, keys, file.name)


class JSONLines(KeyedTransform):
    """Reads a JSON object to a line, or an array of them: `JSONLines({'tokens': WORD, 'tags': TAG})`.

    `targets` lists the keys that a model predicts, by default the last. Lists that are read token by token must be
    equally long unless `aligned=False`.

    Reader options, given to `Dataset`:
        encoding, on_error: As for every format.
        records: The keys that lead to the records in nested JSON, such as `'data.paragraphs.qas'`. A record also has
            the keys of the objects around it. Such records are saved as JSON Lines, and an error gives a record's
            number in place of a line's.
    """

    _format = JSONLinesFormat()
    _has_records = True

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        records: str | None = None,
        **unrelated: Any,
    ) -> Source:
        source = self._open(data, self._format, encoding, on_error)
        if records is None:
            return source
        if not isinstance(records, str) or not all(records.split('.')):
            raise ValueError(f"records must be keys with dots between, such as 'data.paragraphs.qas'; got {records!r}.")
        keys = sorted(self._keys)
        if not are_files(data):
            values = [data] if isinstance(data, Mapping) else data
            return replace(source, spelled={0: partial(lines_of, values, records, keys, IN_MEMORY)})
        return replace(
            source,
            spelled={number: partial(_nested_lines, file, encoding, records, keys) for number, file in enumerate(data)},
            options={'records': records, 'keys': keys},
        )

    def _spell(self, instance: Any) -> str:
        return json.dumps(self._cells(instance), ensure_ascii=False) + '\n'
