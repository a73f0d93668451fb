"""Sentences that are given as objects, such as to `Batch(sentences)`, as `Rows`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from bucketdata.arrays.ragged import Array
from bucketdata.corpus.rows import CorpusIds, Rows
from bucketdata.fields.by_sentence import numericalize
from bucketdata.fields.field import RawField
from bucketdata.formats.sentence import Sentence


class _Values(list[Any]):
    def value(self, row: int) -> Any:
        return self[row]


class _Loose:
    """As much of a corpus and of its numericalizer as a batch uses. The sentences go on belonging to their owners."""

    def __init__(self, sentences: Sequence[Sentence]) -> None:
        self._sentences = sentences

    def __len__(self) -> int:
        return len(self._sentences)

    def column(self, field: RawField, rows: Array | None, chunk_size: int) -> _Values:
        name = field.name
        return _Values(
            s.fields[name] if name in s.fields else numericalize(field, getattr(s, name)) for s in self._sentences
        )

    def forget_types(self) -> None:
        pass


def loose_rows(sentences: Sequence[Sentence]) -> Rows:
    loose = cast(Any, _Loose(sentences))
    return Rows((CorpusIds(loose, loose),))
