"""`Rows`: these rows of these columns. A dataset, a view, a mixture and a batch are each one."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

import numpy as np

from bucketdata.arrays.gather import Gather, Stack
from bucketdata.arrays.ids import Column, IdColumn
from bucketdata.arrays.ragged import Array, by_segment, narrow, offsets_of, promote, spread
from bucketdata.arrays.windows import Passages
from bucketdata.building.numericalizer import Numericalizer, rows_digest
from bucketdata.corpus.corpus import Corpus
from bucketdata.corpus.watched import watched_values
from bucketdata.fields.by_sentence import numericalize
from bucketdata.fields.by_type import sorted_counts
from bucketdata.fields.encoder.field import EncodedColumn
from bucketdata.fields.field import Field, RawField, TokenCounts
from bucketdata.sources.source import IN_MEMORY
from bucketdata.support.parallel import Workers
from bucketdata.transforms.edits import Edits, RowFields
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform


@dataclass(frozen=True, eq=False)
class CorpusIds:
    """A corpus, the id columns that one build has made of it, and what makes more."""

    corpus: Corpus
    numericalizer: Numericalizer
    columns: Mapping[str, Column] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Rows:
    """`index` lists rows of the `members`, laid end to end. `None` stands for all of one corpus, in order."""

    members: tuple[CorpusIds, ...]
    index: Array | None = None

    def __len__(self) -> int:
        return len(self.members[0].corpus if self.index is None else self.index)

    @cached_property
    def bounds(self) -> list[int]:
        """Member `m` has the rows from `bounds[m]`."""
        return [0, *accumulate(len(member.corpus) for member in self.members)]

    @property
    def numbers(self) -> Array:
        return np.arange(len(self)) if self.index is None else self.index

    def select(self, positions: Array) -> Rows:
        return Rows(self.members, positions if self.index is None else self.index.take(positions))

    @staticmethod
    def concat(parts: Sequence[Rows]) -> Rows:
        members = tuple(dict.fromkeys(member for part in parts for member in part.members))
        starts = dict(zip(members, Rows(members).bounds, strict=False))
        indexes = [np.zeros(len(part), np.int64) for part in parts]
        for part, index in zip(parts, indexes, strict=True):
            for member, where, rows in part.by_member():
                index[where] = rows.astype(np.int64) + starts[member]
        return Rows(members, np.concatenate(indexes))

    def by_member(self) -> Iterable[tuple[CorpusIds, Array | slice, Array]]:
        """Each member that has any of these rows, their positions here, and their rows there."""
        if len(self.members) == 1:
            return [(self.members[0], slice(None), self.numbers)]
        return [(self.members[number], where, rows) for number, where, rows in by_segment(self.bounds, self.numbers)]

    def with_ids(self, fields: Sequence[RawField], chunk_size: int) -> Rows:
        """The same rows, with id columns for these fields too."""
        members, used = [], {member: rows for member, _, rows in self.by_member()}
        for member in self.members:
            rows = None if self.index is None else np.flatnonzero(np.bincount(used.get(member, self.index[:0])))
            missing = [field for field in fields if field.name not in member.columns]
            columns = {field.name: member.numericalizer.column(field, rows, chunk_size) for field in missing}
            member.numericalizer.forget_types()
            members.append(replace(member, columns={**member.columns, **columns}))
        return Rows(tuple(members), self.index)

    def token_counts(self, field: Field) -> TokenCounts:
        if self.index is None:
            return self.members[0].numericalizer.count(field, None)
        results = [member.numericalizer.count(field, np.sort(rows)) for member, _, rows in self.by_member()]
        if len(results) == 1:
            return results[0]
        totals: Counter[Any] = Counter()
        for tokens, counts in results:
            totals.update(dict(zip(tokens, counts.tolist(), strict=True)))
        return sorted_counts(field, totals)

    def place(self, number: int) -> tuple[int, int]:
        """Which member one of `numbers` is in, and its row there."""
        member = bisect_right(self.bounds, number) - 1
        return member, number - self.bounds[member]

    def sentence(self, position: int, ids: Sequence[Mapping[str, Column]] | None = None) -> Sentence:
        """A batch's sentence, whose `fields` are the ids of these rows. A dataset gives each member's `ids` itself."""
        member, row = self.place(position if self.index is None else int(self.index[position]))
        sentence = self.members[member].corpus.sentence(row)
        if isinstance(fields := sentence.fields, RowFields):
            fields.columns = self.members[member].columns if ids is None else ids[member]
            fields.position, fields.is_in_batch = position, ids is None
            if not fields.is_in_batch and not fields.edits.keeps_predictions and type(sentence.values) is list:
                vars(sentence)['values'] = watched_values(sentence.values, fields)
        return sentence

    def raw_values(self, name: str) -> list[Any]:
        return self._in_order((where, member.corpus.values(name, rows)) for member, where, rows in self.by_member())

    def documents(self) -> Array:
        """A number for each row's document. They count from 0, in the order in which they first occur."""
        groups = [
            (where, [(each.corpus, key) for key in each.corpus.documents(rows)])
            for each, where, rows in self.by_member()
        ]
        numbers: dict[Any, int] = {}
        return np.array([numbers.setdefault(key, len(numbers)) for key in self._in_order(groups)], np.int64)

    def values(self, name: str) -> list[Any]:
        """Unpadded, numericalised values."""
        groups = self.by_member()
        return self._in_order((where, map(member.columns[name].value, rows.tolist())) for member, where, rows in groups)

    def lengths(self, name: str) -> Array:
        """Each row's number of tokens in a field that has ids."""
        lengths = np.zeros(len(self), np.int64)
        for member, where, rows in self.by_member():
            lengths[where] = cast(IdColumn, member.columns[name]).lengths.take(rows)
        return lengths

    def gather(
        self, names: Sequence[str], bounds: Sequence[int], extras: Sequence[int] | None
    ) -> dict[str, list[Stack]]:
        """Those of the fields that are tensors, in batches as a `Gather` describes them."""
        columns = {name: [member.columns[name] for member in self.members] for name in names}
        whole = {name: own for name, own in columns.items() if all(isinstance(each, IdColumn) for each in own)}
        gather, tensors = Gather(self.numbers, bounds, extras), cast(dict[str, list[IdColumn]], whole)
        if len(self.members) == 1:
            return {name: own.gather(gather) for name, (own,) in tensors.items()}
        batches = [self._merged(tensors, batch, n) for n, batch in enumerate(gather.batches())] if len(self) else []
        return {name: [batch[name] for batch in batches] for name in tensors if batches}

    def passages(self, name: str) -> Passages | None:
        """An encoder's sentences with their context, unless they were given as objects."""
        groups = [(member.columns[name], where, rows) for member, where, rows in self.by_member()]
        parts = [column.passages(rows) for column, _, rows in groups if isinstance(column, EncodedColumn)]
        if len(parts) < len(groups):
            return None
        if len(parts) == 1:
            return parts[0]
        joined = Passages.join(parts)
        return joined._replace(
            bounds=joined.bounds[np.argsort([at for _, where, _ in groups for at in np.array(where)])]
        )

    def checksum(self) -> str:
        """Tells these rows from others. Loader states store it."""
        corpora = ' '.join(member.corpus.checksum() for member in self.members)
        return corpora if self.index is None else f'{corpora} rows {rows_digest(self.index)[:16]}'

    def _merged(self, columns: Mapping[str, Sequence[IdColumn]], batch: Gather, batch_number: int) -> dict[str, Stack]:
        """One batch of several members, whose `columns` these are."""
        shares = [
            (number, where, Gather(rows, (0, len(rows)), batch.extras))
            for number, where, rows in by_segment(self.bounds, batch.rows)
        ]
        merged = {}
        for name, own in columns.items():
            used = [own[number] for number, _, _ in shares]
            places = [where for _, where, _ in shares]
            if batch.extras is None:
                starts = offsets_of(lengths := Rows(self.members, batch.rows).lengths(name))
                places = [spread(starts[where], lengths[where]) for where in places]
            arrays = [own[number].gather(gather)[0].arrays()[0] for number, _, gather in shares]
            dtype = promote([column.dtype for column in used])
            merged[name] = Stack.of_one(_placed(places, arrays, used[0].meta['pad']), dtype, batch_number)
        return merged

    def _in_order(self, groups: Iterable[tuple[Array | slice, Iterable[Any]]]) -> list[Any]:
        values = np.empty(len(self), object)
        for where, group in groups:
            values[where] = np.fromiter(group, object)
        ordered: list[Any] = values.tolist()
        return ordered


def _placed(places: Sequence[Array], arrays: Sequence[Array], pad: float) -> Array:
    """One array, with each of these at its places along the first axis."""
    shape = np.max([array.shape[1:] for array in arrays], axis=0).astype(int)
    placed = np.full((sum(map(len, arrays)), *shape), pad, np.result_type(narrow(np.array([pad])), *arrays))
    for where, array in zip(places, arrays, strict=True):
        placed[(slice(None), *map(slice, array.shape[1:]))][where] = array
    return placed


def loose_rows(sentences: Sequence[Sentence]) -> Rows:
    """Sentences that are given as objects, such as to `Batch(sentences)`. They go on belonging to their owners."""
    corpus = Corpus(sentences[0].transform if sentences else Transform(), IN_MEMORY, Edits(True, True))
    corpus.sentences = dict(enumerate(sentences))
    return Rows((CorpusIds(corpus, _LooseNumericalizer(corpus, None, Workers())),))


class _LooseNumericalizer(Numericalizer):
    def column(self, field: RawField, rows: Array | None, chunk_size: int) -> Column:
        """A sentence's own `fields` count where it has them."""
        name, sentences = field.name, self.corpus.sentences.values()
        return _Values(s.fields[name] if name in s.fields else numericalize(field, getattr(s, name)) for s in sentences)


class _Values(list[Any]):
    def value(self, row: int) -> Any:
        return self[row]
