"""Which document of its source a sentence is in."""

import re
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.source import ChunkInfo

_DOCUMENT_MARK = re.compile(rb'\n(?:#[ \t]*newdoc\b|#begin document\b|"?-DOCSTART-(?![^\s,;|"]))')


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
        info = self._chunks[number].info
        chunk = self._chunks[number].chunk
        _, latest, is_marked = self._known[number - 1] if number else (None, -1, True)
        # One more place, for a mark after the last sentence.
        opens = np.zeros(len(chunk) + 1, bool)
        opens[0] = is_marked or info.origin.file != self._chunks[number - 1].info.origin.file
        if info.origin.format._is_text:
            marks = [match.start() for match in _DOCUMENT_MARK.finditer(b'\n' + chunk.text[:])]
            opens[chunk.stops.astype(np.int64).searchsorted(marks, 'right')] = True
        return latest + np.cumsum(opens[:-1]), latest + int(opens[:-1].sum()), bool(opens[-1])
