"""Which document of its source a sentence is in."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.source import ChunkInfo, adler_of

DOCUMENT_MARK = re.compile(rb'\n((?:#[ \t]*newdoc\b|#begin document\b|"?-DOCSTART-(?![^\s,;|"]))[^\r\n]*)')


class Document(NamedTuple):
    """`key` is the same wherever this document is read or copied. `mark` is the line that opens it, if one does."""

    key: Any
    mark: str = ''


class _Placed(Protocol):
    info: ChunkInfo
    chunk: Chunk


class Documents:
    """Numbers a source's documents from 0. A chunk is searched for their marks when it or a later one is asked for."""

    def __init__(self, chunks: Sequence[_Placed]) -> None:
        self._chunks = chunks
        # For each chunk that was searched: its sentences' documents, and the state that the next one starts from.
        self._known: dict[int, tuple[Array, int, bool]] = {}
        self._marks: dict[int, str] = {}
        # Each file's first document, and what tells that file from others.
        self._firsts: list[int] = []
        self._files: list[str] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Documents, (self._chunks,)

    def of_chunk(self, number: int) -> Array:
        for earlier in range(len(self._known), number + 1):
            self._known[earlier] = self._search(earlier)
        return self._known[number][0]

    def numbered(self, numbers: Sequence[int]) -> list[Document]:
        """The documents of these numbers, which `of_chunk` has given."""
        found = {}
        for number in set(numbers):
            file = max(bisect_right(self._firsts, number) - 1, 0)
            found[number] = Document(f'{self._files[file]} {number - self._firsts[file]}', self._marks.get(number, ''))
        return list(map(found.__getitem__, numbers))

    def _search(self, number: int) -> tuple[Array, int, bool]:
        info = self._chunks[number].info
        chunk = self._chunks[number].chunk
        _, latest, is_marked = self._known[number - 1] if number else (None, -1, True)
        opens_file = not number or info.origin.file != self._chunks[number - 1].info.origin.file
        if opens_file:
            # A mark at the end of the file before opens nothing.
            self._marks.pop(latest + 1, None)
            self._files.append(f'{info.name} {(info.adler or adler_of(chunk))[0]}')
            self._firsts.append(latest + 1)
        # One more place, for a mark after the last sentence.
        opens = np.zeros(len(chunk) + 1, bool)
        opens[0] = is_marked or opens_file
        marks = list(DOCUMENT_MARK.finditer(b'\n' + chunk.text[:])) if info.origin.format._is_text else []
        rows = chunk.stops.astype(np.int64).searchsorted([match.start() for match in marks], 'right')
        opens[rows] = True
        documents = latest + np.cumsum(opens)
        self._marks.update(
            zip(documents[rows].tolist(), (each[1].decode(errors='replace') for each in marks), strict=True)
        )
        return documents[:-1], latest + int(opens[:-1].sum()), bool(opens[-1])
