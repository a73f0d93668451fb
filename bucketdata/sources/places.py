"""Where a sentence stands in its source: its line, its document, and what is noted beside it."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Format, TableFormat
from bucketdata.sources.source import ChunkInfo

_DOCUMENT_MARK = re.compile(rb'\n(?:#[ \t]*newdoc\b|#begin document\b|"?-DOCSTART-(?![^\s,;|"]))')
_KEY_AND_VALUE = re.compile(r'^#+ *([^\s=][^\t\n=]*?) *= *(.*?)[ \t\r]*$', re.MULTILINE)


class _Placed(Protocol):
    info: ChunkInfo
    chunk: Chunk


class Documents:
    """Numbers a source's documents from 0. A chunk is searched for their marks when it or a later one is asked for."""

    def __init__(self, chunks: Sequence[_Placed]) -> None:
        self._chunks = chunks
        # For each chunk that was searched: its sentences' documents, and the state that the next one starts from.
        self._known: dict[int, tuple[Array, int, bool]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Documents, (self._chunks,)

    def of_chunk(self, number: int) -> Array:
        for earlier in range(len(self._known), number + 1):
            self._known[earlier] = self._search(earlier)
        return self._known[number][0]

    def _search(self, number: int) -> tuple[Array, int, bool]:
        info, chunk = self._chunks[number].info, self._chunks[number].chunk
        _, latest, is_marked = self._known[number - 1] if number else (None, -1, True)
        # One more place, for a mark after the last sentence.
        opens = np.zeros(len(chunk) + 1, bool)
        opens[0] = is_marked or info.origin.file != self._chunks[number - 1].info.origin.file
        if not isinstance(info.origin.format, TableFormat):
            marks = [match.start() for match in _DOCUMENT_MARK.finditer(b'\n' + chunk.text[:])]
            opens[chunk.stops.astype(np.int64).searchsorted(marks, 'right')] = True
        return latest + np.cumsum(opens[:-1]), latest + int(opens[:-1].sum()), bool(opens[-1])


def first_lines(format: Format, chunk: Chunk) -> Array:
    """Each sentence's first line, counted from 0 in its chunk. In a table, its row."""
    if isinstance(format, TableFormat):
        return chunk.numbers
    return np.flatnonzero(np.frombuffer(chunk.text[:], np.uint8) == ord('\n')).searchsorted(chunk.starts)


def meta_of(format: Format, text: str, bound: Collection[str]) -> dict[str, Any]:
    """A sentence's `# key = value` comments and, if it is a record, its keys that are not `bound`."""
    if isinstance(format, TableFormat):
        return {key: value for key, value in json.loads(text).items() if key not in bound}
    lines = text.split('\n')
    for token in format.token_lines(text):
        lines[token] = ''
    meta: dict[str, Any] = dict(_KEY_AND_VALUE.findall('\n'.join(lines)))
    if type(format).parse is not Format.parse:
        meta |= {
            key: value for key, value in (format.parse(text.replace('\r\n', '\n')) or {}).items() if key not in bound
        }
    return meta
