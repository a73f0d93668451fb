"""The per-sentence path as tasks that any worker can run, and errors that name their sentence."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from bucketdata.cache.shards import Part
from bucketdata.errors import BucketDataError, FormatError
from bucketdata.fields.by_sentence import numericalize, pack
from bucketdata.fields.field import Field, tally_unseen
from bucketdata.formats.corpus import Corpus
from bucketdata.plain import PlainCodec

logger = logging.getLogger(__name__)

_EXAMPLES = 5


class Rows(NamedTuple):
    """A run of sentences, with their values if the worker cannot read those itself."""

    start: int
    stop: int
    values: list[Any] | None = None


@dataclass(frozen=True)
class FieldJob:
    field: Field
    corpus: Corpus | None
    codec: PlainCodec | None = None
    # Whether the sentences' own `numericalize` must do the work.
    by_hook: bool = False

    def count(self, rows: Rows) -> Counter[Any]:
        counts: Counter[Any] = Counter()
        self._each(lambda value: counts.update(self.field._tokens(value)), self._values(rows), rows)
        return counts

    def encode(self, rows: Rows) -> Part:
        with tally_unseen() as unseen:
            if self.by_hook:
                values = self._each(self._through_sentence, iter(range(rows.start, rows.stop)), rows)
            else:
                values = self._each(lambda value: numericalize(self.field, value), self._values(rows), rows)
        arrays, meta = pack(self.field, values, self.codec)
        return arrays, {**meta, 'unseen': summarize(unseen)}

    def _through_sentence(self, row: int) -> Any:
        assert self.corpus is not None
        sentence = self.corpus.sentence(row)._scratch_copy()
        sentence.numericalize([self.field])
        return sentence.fields[self.field.name]

    def _values(self, rows: Rows) -> Iterator[Any]:
        if rows.values is not None:
            return iter(rows.values)
        assert self.corpus is not None
        return self.corpus.values(self.field.name, rows.start, rows.stop)

    @staticmethod
    def _each(function: Callable[[Any], Any], values: Iterator[Any], rows: Rows) -> list[Any]:
        results: list[Any] = []
        try:
            for value in values:
                results.append(function(value))
        except Exception as error:
            # An attribute survives the trip from a worker, which may not know the file.
            vars(error)['_bucketdata_row'] = rows.start + len(results)
            raise
        return results


def summarize(unseen: Counter[Any]) -> list[Any]:
    """The total, and a few examples."""
    return [sum(unseen.values()), sorted(map(repr, unseen))[:_EXAMPLES]]


def merge_summaries(summaries: list[list[Any]]) -> list[Any]:
    return [
        sum(total for total, _ in summaries),
        sorted({e for _, examples in summaries for e in examples})[:_EXAMPLES],
    ]


def located(error: BaseException, field: Field, corpus: Corpus, row: int) -> BaseException:
    """Bad data becomes a `FormatError`. Any other error keeps its type, and gains a note."""
    where = f'{corpus.locate(row)}: field {field.name!r} cannot read this sentence'
    if isinstance(error, ValueError) and not isinstance(error, BucketDataError):
        failure = FormatError(f"{where}: {error}. Correct the sentence, or the field's fn.")
        failure.__cause__ = error
        return failure
    if hasattr(error, 'add_note'):
        error.add_note(where)
    else:
        logger.error(where)
    return error
