"""Makes the chunk of a format that parses one sentence at a time."""

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import chain
from typing import Any, ClassVar, Protocol

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, has_returns_alone, not_utf8
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.limits import MAX_FAULTS_PER_CHUNK, MAX_SENTENCE_BYTES, MAX_SENTENCE_TOKENS, TOO_LONG
from bucketdata.support.checks import shorten

_MOST_EMPTY_CELLS = 1 << 22
_BLANK_LINES = re.compile(rb'(\s*\n)?')


class Parser(Protocol):
    name: ClassVar[str]

    @property
    def boundary(self) -> re.Pattern[bytes] | None: ...

    def parse(self, text: str) -> Mapping[str, Any] | None: ...


def chunk_of_records(
    format: Parser, text: bytes, wanted: Collection[str] | None, spans: Iterable[tuple[int, int]]
) -> Chunk:
    """The chunk of what `format.parse` makes of these ranges of `text`."""
    records: list[Mapping[str, Any]] = []
    faults: list[tuple[int, str]] = []
    places = []
    line = 0
    counted = 0
    ends_in_returns = b'\n' not in text and has_returns_alone(text.lstrip())
    for start, stop in spans:
        first = _BLANK_LINES.match(text, start, stop).end()  # type: ignore[union-attr]
        sentence = text[first:stop].rstrip()
        try:
            if ends_in_returns:
                raise ValueError(LONE_CARRIAGE_RETURN)
            if sentence and (record := _parsed(format, sentence)) is not None:
                kept = record if wanted is None else {name: record[name] for name in wanted if name in record}
                places.append((first, first + len(sentence), len(records) + len(faults), _length(kept or record)))
                records.append(kept)
        except (ValueError, LookupError) as error:
            line += text.count(b'\n', counted, first)
            counted = first
            faults.append((line, str(error) if isinstance(error, ValueError) else f'{error!r} in {shorten(sentence)}.'))
    names = list(dict.fromkeys(chain.from_iterable(records)))
    if len(names) * len(records) > max(len(text), _MOST_EMPTY_CELLS):
        raise ValueError(
            f'The sentences have {len(names):,} different keys, too many to keep a column of each. '
            'Name those that you need, in a transform with fields.'
        )
    try:
        columns = {name: TextColumn.of_cells([record.get(name) for record in records]) for name in names}
    except TypeError as error:
        raise TypeError(f'{format.name}.parse must return cells that JSON can hold: {error}.') from error
    starts, stops, numbers, lengths = np.array(places, np.int64).reshape(-1, 4).T
    n_found = len(records) + len(faults)
    return Chunk(text, starts, stops, numbers, lengths, columns, n_found, len(faults), faults[:MAX_FAULTS_PER_CHUNK])


def holds_boundary(format: Parser, sentence: bytes) -> bool:
    match = format.boundary and format.boundary.search(sentence)
    return match is not None and (match.end() < len(sentence) or sentence.endswith(b'\n'))


def _parsed(format: Parser, sentence: bytes) -> Mapping[str, Any] | None:
    if len(sentence) > MAX_SENTENCE_BYTES:
        raise ValueError(TOO_LONG)
    try:
        text = sentence.decode()
    except UnicodeDecodeError as error:
        raise ValueError(not_utf8(error)) from None
    if b'\r\n' in sentence and holds_boundary(format, sentence.replace(b'\r\n', b'\n')):
        raise ValueError(f'{format.name}.boundary misses the CRLF line ends here. Write \\r?\\n for each \\n in it.')
    record = format.parse(text.replace('\r\n', '\n'))
    if record is not None and not isinstance(record, Mapping):
        raise TypeError(f'{type(format).__name__}.parse must return a dict of cells, not a {type(record).__name__}.')
    return record


def _length(record: Mapping[str, Any]) -> int:
    length = max((len(cell) for cell in record.values() if type(cell) in (list, tuple)), default=1)
    if length > MAX_SENTENCE_TOKENS:
        raise ValueError(TOO_LONG)
    return length
