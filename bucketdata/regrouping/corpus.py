"""`Regrouped`: a corpus whose rows are made of another's sentences."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from bucketdata.arrays.ids import Column
from bucketdata.arrays.ragged import Array, spread, sum_rows
from bucketdata.arrays.taken import Picks
from bucketdata.building.numericalizer import Numericalizer, rows_digest
from bucketdata.building.rows import Member, Rows
from bucketdata.corpus.corpus import Corpus
from bucketdata.fields.counting import TokenCounts
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.regrouping.group import GroupCells, GroupOverlay, GroupSentence, Share
from bucketdata.sources.documents import Document
from bucketdata.transforms.overlay import Link, Overlay, is_cell
from bucketdata.transforms.sentence import Sentence, restore
from bucketdata.transforms.transform import field_named, slots_read


class Regrouped(Corpus):
    """Row `r` is made of the sentences from `offsets[r]` up to `offsets[r + 1]` of `sources`.

    `recipe` describes whatever else decides its cells, for the cache's keys.
    """

    overlay: GroupOverlay
    # The further tensors that a batch has, each by its name, with the attribute of the rows that it is made of.
    batched: Mapping[str, str] = {}

    def __init__(self, sources: Rows, offsets: Array, recipe: str) -> None:
        self.corpora: Sequence[Corpus] = [member.corpus for member in sources.members]
        if any(isinstance(corpus, Regrouped) or corpus.overrides('numericalize') for corpus in self.corpora):
            raise ValueError(
                'by_predicate and by_document take plain sentences: not those of such a view, nor those of a class '
                'with its own numericalize. Call it on the original dataset.'
            )
        super().__init__(self.corpora[0].transform, self.corpora[0].name)
        self.overlay = GroupOverlay(self)
        self.numbers = sources.numbers
        self.offsets = offsets
        self._bounds = sources.bounds
        self._identity = f'{recipe} {rows_digest(np.concatenate([self.numbers, offsets]))[:16]}'
        self._lengths = np.concatenate([corpus.raw_lengths() for corpus in self.corpora])[self.numbers]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def joined(self, row: int, slot: int, cells: Sequence[Any]) -> Any:
        """A row's cell, given those of its sources."""
        raise NotImplementedError

    def parted(self, row: int, slot: int, value: Any, cells: Sequence[Any]) -> Sequence[Share | None]:
        """The reverse of `joined`: each source's share of an assigned value, or `None` if it gets nothing."""
        raise NotImplementedError

    def attributes(self, row: int) -> dict[str, Any]:
        raise NotImplementedError

    def require_servable(self, kind: Kind) -> None:
        """Raise if this view cannot serve such a field."""

    def check_cells(self, kind: Kind, row: int, slot: int, cells: Sequence[Any]) -> None:
        """Raise if the sources' cells cannot be joined for such a field."""

    def picks(self, rows: Array) -> Picks:
        """The sources of some rows."""
        starts = self.offsets[rows]
        return Picks(self.numbers[spread(starts, self.offsets[rows + 1] - starts)], self._bounds)

    def sources(self, row: int, overlays: Sequence[Overlay]) -> list[Sentence]:
        return [self.corpora[member].sentence(own, overlays[member]) for member, own in self._places(row)]

    def served(self, row: int) -> Sentence:
        sources = [self.corpora[member].served(own) for member, own in self._places(row)]
        return self._sentence(row, GroupCells(self, row, sources, None), {})

    def cells(self, kind: Kind, rows: Array) -> list[tuple[Any, ...]]:
        picks = self.picks(rows)
        found = picks.in_order(self.corpora[member].cells(kind, own) for member, _, own in picks.shares)
        bounds = pairwise([0, *np.cumsum(self.offsets[rows + 1] - self.offsets[rows]).tolist()])
        return [self._cells(kind, row, found[a:b]) for row, (a, b) in zip(rows.tolist(), bounds, strict=True)]

    def snapshot(self, kind: Kind) -> Callable[[int], tuple[Any, ...]]:
        return partial(self._cells_in, kind, [corpus.snapshot(kind) for corpus in self.corpora])

    def version(self, kind: Kind) -> int:
        return sum(corpus.version(kind) for corpus in self.corpora)

    def n_edits(self) -> int:
        return sum(corpus.n_edits() for corpus in self.corpora)

    def promote(self, name: str, rows: Array) -> None:
        for member, _, own in self.picks(rows).shares:
            self.corpora[member].promote(name, own)

    def check_edits(self, fields: Sequence[RawField], rows: Array | None) -> set[int]:
        for member, _, own in self.picks(np.arange(len(self)) if rows is None else rows).shares:
            self.corpora[member].check_edits(fields, own)
        return set()

    def column_key(self, slot: int) -> Any:
        return [self.corpora[0].column_key(slot), self._identity]

    def class_names(self, slot: int) -> list[str] | None:
        return self.corpora[0].class_names(slot)

    def raw_lengths(self) -> Array:
        return sum_rows(self._lengths, self.offsets)

    def documents(self, rows: Array) -> list[Document]:
        picks = Picks(self.numbers[self.offsets[rows]], self._bounds)
        return picks.in_order(self.corpora[member].documents(own) for member, _, own in picks.shares)

    def locate(self, row: int, token: int | None = None) -> str:
        for (member, own), length in zip(self._places(row), self._lengths_in(row), strict=True):
            if token is None or token < length:
                return self.corpora[member].locate(own, token)
            token -= length
        return self.locate(row)

    def checksum(self) -> str:
        return f'{" ".join(corpus.checksum() for corpus in self.corpora)} {self._identity}'

    def _linked(self, link: Link) -> Sentence:
        sources = self.sources(link.row, cast(GroupOverlay, link.overlay).targets)
        sentence = self._sentence(link.row, GroupCells(self, link.row, sources, link), link)
        for address, each in link.overlay.assigned(link.row).items():
            if not is_cell(address):
                restore(sentence, address, each.value)
        return sentence

    def _watch(self, sentence: Sentence, overlay: Overlay, row: int) -> None:
        """There is nothing to watch: a row's own cells are tuples, and the sources watch theirs."""

    def _sentence(self, row: int, values: GroupCells, fields: Any) -> Sentence:
        sentence = object.__new__(GroupSentence)
        vars(sentence).update(self.attributes(row), _batched=self.batched)
        vars(sentence).update(transform=self.transform, index=row, values=values, fields=fields)
        return sentence

    def _places(self, row: int) -> list[tuple[int, int]]:
        """The corpus of each of a row's sources, and its row there."""
        numbers = self.numbers[self.offsets[row] : self.offsets[row + 1]]
        members = np.searchsorted(self._bounds, numbers, 'right') - 1
        return list(zip(members.tolist(), (numbers - np.take(self._bounds, members)).tolist(), strict=True))

    def _lengths_in(self, row: int) -> list[int]:
        return cast(list[int], self._lengths[self.offsets[row] : self.offsets[row + 1]].tolist())

    def _cells_in(self, kind: Kind, readers: Sequence[Callable[[int], tuple[Any, ...]]], row: int) -> tuple[Any, ...]:
        return self._cells(kind, row, [readers[member](own) for member, own in self._places(row)])

    def _cells(self, kind: Kind, row: int, by_source: Sequence[tuple[Any, ...]]) -> tuple[Any, ...]:
        by_slot = list(zip(slots_read(self.transform, kind), zip(*by_source, strict=True), strict=True))
        for slot, cells in by_slot:
            self.check_cells(kind, row, slot, cells)
        return tuple(self.joined(row, slot, cells) for slot, cells in by_slot)


class _RegroupedNumericalizer(Numericalizer):
    """`parent` are the rows that the view was made of. The ids of one corpus's view go into its cache."""

    corpus: Regrouped

    def __init__(self, corpus: Regrouped, parent: Rows) -> None:
        first = parent.members[0].numericalizer
        super().__init__(corpus, first.cache if len(parent.members) == 1 else None, first.workers)
        self.parent = parent

    def count(self, field: RawField, rows: Array | None) -> TokenCounts:
        self.check(field, rows)
        return super().count(field, rows)

    def column(self, field: RawField, rows: Array | None, chunk_size: int) -> Column:
        self.check(field, rows)
        kind = kind_of(field_named(self.corpus.transform, field.name))
        if kind.windows is None or not kind.windows.context:
            return super().column(field, rows, chunk_size)
        # Context must come from the source sentences, since the rows next to a predicate's are other predicates.
        sources = Rows(self.parent.members, self.corpus.numbers).with_ids([field], chunk_size).taken(field.name)
        return kind.column_of(sources.values(), sources.origins())

    def check(self, field: RawField, rows: Array | None) -> None:
        self.corpus.require_servable(kind_of(field_named(self.corpus.transform, field.name)))
        for member, _, own in self.corpus.picks(np.arange(len(self.corpus)) if rows is None else rows).shares:
            self.parent.members[member].numericalizer.check(field, np.unique(own))


def rows_of(corpus: Regrouped, parent: Rows) -> Rows:
    for field in corpus.transform.flattened_fields:
        corpus.require_servable(kind_of(field))
    return Rows((Member(corpus, _RegroupedNumericalizer(corpus, parent)),))


def sentences_in(rows: Rows) -> Rows | None:
    """The sentences that regrouped rows stand for, each once, or `None` if the rows are not regrouped.

    A whole view stands for all that it was made of, even for sentences without a predicate.
    """
    makers = [member.numericalizer for member in rows.members]
    if not any(isinstance(maker, _RegroupedNumericalizer) for maker in makers):
        return None
    if rows.index is None:
        return cast(_RegroupedNumericalizer, makers[0]).parent
    parts = []
    for member, _, own in rows.by_member():
        maker = member.numericalizer
        if isinstance(maker, _RegroupedNumericalizer):
            parts.append(Rows(maker.parent.members, maker.corpus.picks(own).numbers))
        else:
            parts.append(Rows((member,), own))
    joined = Rows.concat(parts)
    return joined.select(np.sort(np.unique(joined.numbers, return_index=True)[1]))
