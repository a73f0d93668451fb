"""`Rows`: these rows of these columns. A dataset, a view, a mixture and a batch are each one."""

from __future__ import annotations

import logging
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, cast

import numpy as np

from bucketdata.arrays.ids import Column
from bucketdata.arrays.ragged import Array
from bucketdata.arrays.taken import EveryRow, Picks, Taken
from bucketdata.building.numericalizer import Numericalizer, rows_digest
from bucketdata.corpus.corpus import Corpus, Excerpt
from bucketdata.corpus.own_documents import is_counted
from bucketdata.errors import BucketDataError, FormatError
from bucketdata.fields.counting import TokenCounts, sorted_counts, summed
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.sources.documents import Document
from bucketdata.sources.source import IN_MEMORY
from bucketdata.support.checks import FailedAt
from bucketdata.support.parallel import Workers
from bucketdata.transforms.overlay import HasIds, Link, Overlay
from bucketdata.transforms.sentence import Sentence, cells_for, link_of
from bucketdata.transforms.transform import Transform

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Member:
    """A corpus, the id columns that one build has made of it, and what makes more."""

    corpus: Corpus
    numericalizer: Numericalizer
    columns: Mapping[str, Any] = field(default_factory=dict)

    def with_ids(self, fields: Sequence[RawField], rows: Array | None, chunk_size: int) -> Member:
        """With columns for these fields too, which have the ids of some ascending `rows`, or of all."""
        self.corpus.check_edits(fields, rows)
        missing = [field for field in fields if field.name not in self.columns]
        columns = {field.name: self.numericalizer.column(field, rows, chunk_size) for field in missing}
        self.release()
        return replace(self, columns={**self.columns, **columns})

    def token_counts(self, field: RawField, rows: Array | None) -> TokenCounts:
        self.corpus.transform._after_counting(field, self.corpus, rows)
        return self.numericalizer.count(field, rows)

    def release(self) -> None:
        """Free what the corpus holds only for numericalising, or for builds that are gone."""
        self.numericalizer.forget_types()
        self.corpus.release_ids()


class Members(tuple[Member, ...]):
    """All the views and batches of some members share this, so that none of them has to go through every member."""

    @cached_property
    def bounds(self) -> list[int]:
        return [0, *accumulate(len(member.corpus) for member in self)]

    @cached_property
    def starts(self) -> Array:
        """The bounds, for NumPy to search."""
        return np.array(self.bounds)

    @cached_property
    def checksum(self) -> str:
        return ' '.join(member.corpus.checksum() for member in self)


@dataclass(frozen=True, eq=False, init=False)
class Rows:
    """`index` lists rows of the `members`, laid end to end. `None` stands for all of one corpus, in order."""

    members: Members
    index: Array | None

    def __init__(self, members: tuple[Member, ...], index: Array | None = None) -> None:
        vars(self).update(members=members if isinstance(members, Members) else Members(members), index=index)

    def __len__(self) -> int:
        return len(self.members[0].corpus if self.index is None else self.index)

    @property
    def bounds(self) -> list[int]:
        """Member `m` has the rows from `bounds[m]`."""
        return self.members.bounds

    @property
    def numbers(self) -> Array:
        return np.arange(len(self)) if self.index is None else self.index

    def select(self, positions: Array) -> Rows:
        return Rows(self.members, positions if self.index is None else self.index.take(positions))

    @staticmethod
    def concat(parts: Sequence[Rows]) -> Rows:
        distinct = {id(part.members): part.members for part in parts}
        members = Members(dict.fromkeys(chain.from_iterable(distinct.values())))
        starts = dict(zip(members, members.bounds, strict=False))
        indexes = [np.zeros(len(part), np.int64) for part in parts]
        for part, index in zip(parts, indexes, strict=True):
            for member, where, rows in part.by_member():
                index[where] = rows.astype(np.int64) + starts[member]
        return Rows(members, np.concatenate(indexes))

    def picks(self, bounds: Sequence[int] | None = None) -> Picks:
        return EveryRow(len(self), bounds) if self.index is None else Picks(self.index, self.members.starts, bounds)

    def by_member(self) -> list[tuple[Member, Array | slice, Array]]:
        """Each member that has any of these rows, their positions here, and their rows there."""
        return [(self.members[number], where, rows) for number, where, rows in self.picks().shares]

    @cached_property
    def members_in_use(self) -> list[Member]:
        """Those that have any of these rows. Without rows, that is the first."""
        return [self.members[number] for number in self.picks().members]

    def has_ids(self, fields: Sequence[RawField]) -> bool:
        """Whether all the rows have a column for each of these fields."""
        return self._names_with_ids.issuperset(field.name for field in fields)

    @cached_property
    def _names_with_ids(self) -> set[str]:
        return set.intersection(*(set(member.columns) for member in self.members_in_use))

    def with_ids(self, fields: Sequence[RawField], chunk_size: int) -> Rows:
        """The same rows, with id columns for these fields too, in the members that have any of the rows."""
        if self.index is None:
            return Rows((self.members[0].with_ids(fields, None, chunk_size),))
        # The first also stands for an empty selection of them.
        used = {0: self.index[:0]} | {number: rows for number, _, rows in self.picks().shares}
        members = list(self.members)
        for number, rows in used.items():
            members[number] = members[number].with_ids(fields, _distinct(rows), chunk_size)
        return Rows(tuple(members), self.index)

    def promote(self, fields: Sequence[RawField]) -> None:
        """Turn the predictions that these fields read into edits."""
        overlays = [member.corpus.overlay for member in self.members_in_use]
        if not any(overlay.predictions or overlay.watches for overlay in overlays):
            return
        for member, _, rows in self.by_member():
            for each in fields:
                member.corpus.promote(each.name, rows)

    def token_counts(self, field: RawField) -> TokenCounts:
        self.promote([field])
        if self.index is None:
            return self.members[0].token_counts(field, None)
        results = [member.token_counts(field, np.sort(rows)) for member, _, rows in self.by_member()]
        return results[0] if len(results) == 1 else sorted_counts(field, summed(results))

    def place(self, number: int) -> tuple[int, int]:
        """Which member one of `numbers` is in, and its row there."""
        member = bisect_right(self.bounds, number) - 1
        return member, number - self.bounds[member]

    def corpus_of(self, number: int) -> tuple[Corpus, int]:
        """The corpus that one of `numbers` is in, and its row there."""
        member, row = self.place(number)
        return self.members[member].corpus, row

    def first_excerpt(self) -> Excerpt | None:
        """To see which format the rows are in."""
        corpus = next((member.corpus for member in self.members if len(member.corpus)), None)
        return corpus.excerpt(0) if corpus else None

    def place_at(self, position: int) -> tuple[int, int]:
        """Which member the row at a position is in, and its row there."""
        return self.place(position if self.index is None else int(self.index[position]))

    def columns_of(self, member: int) -> Mapping[str, Column]:
        return self.members[member].columns

    def sentence(self, position: int, holder: HasIds, overlays: dict[Corpus, Overlay] | None = None) -> Sentence:
        """The sentence that users get, with the ids of `holder`. A batch passes its `overlays`, which this fills."""
        member, row = self.place_at(position)
        corpus = self.members[member].corpus
        if overlays is not None and corpus not in overlays:
            overlays[corpus] = corpus.overlay.for_batch()
        sentence = corpus.sentence(row, overlays[corpus] if overlays else None)
        self.hand_over(sentence, holder, member, position)
        return sentence

    def served(self, position: int) -> Sentence:
        """A sentence as builds see it, with the ids of these rows."""
        member, row = self.place_at(position)
        sentence = self.members[member].corpus.served(row)
        if link_of(sentence) is None:
            vars(sentence)['fields'] = Link(Overlay(), row)
        self.hand_over(sentence, self, member, position)
        return sentence

    def hand_over(self, sentence: Sentence, holder: HasIds, member: int, position: int) -> None:
        """Have the sentence at a position, which is in that member, show the ids of `holder`."""
        link = cast(Link, sentence.fields)
        link.hand_over(holder, member, position)
        corpus = self.members[member].corpus
        if link.row in corpus.sentences:
            corpus.with_ids.add(link.row)

    def raw_values(self, name: str) -> list[Any]:
        return self.picks().in_order(member.corpus.values(name, rows) for member, _, rows in self.by_member())

    def documents(self) -> list[Document]:
        return self.picks().in_order(member.corpus.documents(rows) for member, _, rows in self.by_member())

    def document_numbers(self) -> Array:
        """They count from 0, in the order in which the documents first occur."""
        keys = [document.key for document in self.documents()]
        positions = np.arange(len(self))
        owners: dict[Any, Corpus] = {}
        for member, where, _ in self.by_member() if len(self.members) > 1 else ():
            counted = {keys[position] for position in positions[where].tolist() if is_counted(keys[position])}
            if shared := [key for key in counted if owners.setdefault(key, member.corpus) is not member.corpus]:
                logger.warning(
                    f'{owners[shared[0]].name} and {member.corpus.name} both have a document {shared[0][0]}, which is '
                    'taken for one. If each only counts its own documents, give them ids that differ.'
                )
        numbers: dict[Any, int] = {}
        return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)

    def taken(self, name: str, picks: Picks | None = None) -> Taken:
        """A field's ids. Several fields may share their `picks`."""
        picks = picks or self.picks()
        return Taken({number: self.members[number].columns[name] for number in picks.members}, picks)

    def checksum(self) -> str:
        """Tells these rows from others. Loader states store it."""
        corpora = self.members.checksum
        return corpora if self.index is None else f'{corpora} rows {rows_digest(self.index)[:16]}'


def _distinct(rows: Array) -> Array:
    """In ascending order. Recent versions of `np.unique` hash the numbers, which is many times slower."""
    rows = np.sort(rows.astype(np.int64))
    distinct: Array = rows[np.diff(rows, prepend=-1) > 0]
    return distinct


def loose_rows(sentences: Sequence[Sentence], columns: Mapping[str, Any] | None = None) -> Rows:
    """Sentences that are given as objects, such as to `Batch(sentences)`. They go on belonging to their owners."""
    corpus = Corpus(sentences[0].transform if sentences else Transform(), IN_MEMORY)
    corpus.sentences = dict(enumerate(sentences))
    return Rows((Member(corpus, _LooseNumericalizer(corpus, None, Workers()), columns or {}),))


class _LooseNumericalizer(Numericalizer):
    def column(self, field: RawField, rows: Array | None, chunk_size: int) -> Column:
        return loose_column(list(self.corpus.sentences.values()), kind_of(field))


def loose_column(sentences: Sequence[Sentence], kind: Kind) -> Column:
    """A sentence's own `fields` count where it has them."""
    name = kind.field.name
    lacking = [row for row, each in enumerate(sentences) if name not in each.fields]
    try:
        made = iter(kind.encode_all([cells_for(sentences[row], kind) for row in lacking], 0))
    except FailedAt as failure:
        position, error = failure.args
        if isinstance(error, ValueError) and not isinstance(error, BucketDataError):
            place = f'{IN_MEMORY}:{lacking[position] + 1}'
            raise FormatError(f'{place}: field {name!r} cannot read this sentence: {error}.') from error
        raise error from None
    values = [each.fields[name] if name in each.fields else next(made) for each in sentences]
    links = map(link_of, sentences)
    return kind.column_of(values, [None if link is None else (link.columns.get(name), link.row) for link in links])
