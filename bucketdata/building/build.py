"""`Build`, which is what one `build()` made, and `Selection`, which is the sentences of one batch."""

from __future__ import annotations

import logging
import os
import pickle
import weakref
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np
import torch

from bucketdata.arrays.ids import Column, Sequences
from bucketdata.arrays.ragged import Array, narrow
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.taken import Taken
from bucketdata.building.build_checks import check_fields, warn_of_drift, warn_of_uncounted
from bucketdata.building.kept_plans import keeper_for
from bucketdata.building.rows import Rows, loose_rows
from bucketdata.building.sizes import constant_gap, count, require_counted
from bucketdata.corpus.corpus import Corpus
from bucketdata.errors import StateError
from bucketdata.fields.id_kind import id_kind_of
from bucketdata.fields.kind import Counts, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.sampling.kmeans import bucket_by_size
from bucketdata.sampling.planner import Buckets, Keeper, PlannedBatch, Planner
from bucketdata.support.pickling import DillFallback
from bucketdata.transforms.overlay import Link, Loan, Overlay
from bucketdata.transforms.sentence import Sentence, link_of
from bucketdata.transforms.transform import Transform, all_fields

logger = logging.getLogger(__name__)

_ROWS_PER_COUNT = 1 << 16
# A worker sends a batch's indices and not its sentences. A stock torch loader gives us no say in what happens to
# that batch next, so it must find its build again as it is unpickled.
_BY_TOKEN: weakref.WeakValueDictionary[str, Build] = weakref.WeakValueDictionary()


class Build(DillFallback):
    """The `rows` that a loader serves, with their ids and their counts. A torch loader takes it as its dataset.

    `all_rows` also has those that `max_len` left out, for which `is_kept` is false.
    """

    def __init__(self, all_rows: Rows, is_kept: Array, counts: Counts, shaping: Shaping, chunk_size: int) -> None:
        self.transform = all_rows.members[0].corpus.transform
        self.all_rows = all_rows
        self.is_kept = is_kept
        self.lens, self.sizes, self.tokens = counts
        self.shaping = shaping
        self.chunk_size = chunk_size
        self.token = os.urandom(16).hex()
        self.loan = Loan()
        self._n_passes = 0
        self._id_counts: dict[str, Array] = {}
        self._whole: dict[str, Taken] = {}
        self._rounded_lengths: dict[str, Array] = {}
        _BY_TOKEN[self.token] = self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != 'rows'} | {'_whole': {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A spawned worker's copy stands for the original, and a copy beside the original for itself.
        self.token = os.urandom(16).hex() if self.token in _BY_TOKEN else self.token
        _BY_TOKEN[self.token] = self

    def __len__(self) -> int:
        return len(self.lens)

    def __getitem__(self, index: int) -> Sentence:
        return Selection(self, np.array([range(len(self))[index]]), PlannedBatch()).lend()[0]

    def __getitems__(self, indices: Sequence[int]) -> Selection:
        # NumPy is slow to read a list.
        positions = np.asarray(array('q', indices) if isinstance(indices, list) else indices, np.int64)
        if isinstance(indices, PlannedBatch):
            return Selection(self, positions, indices)
        if len(positions) and not -len(self) <= positions.min() <= positions.max() < len(self):
            raise IndexError(f'An index is outside the {len(self)} sentences.')
        return Selection(self, np.where(positions < 0, positions + len(self), positions), PlannedBatch())

    @cached_property
    def rows(self) -> Rows:
        return self.all_rows if self.is_kept.all() else self.all_rows.select(np.flatnonzero(self.is_kept))

    @cached_property
    def has_repeats(self) -> bool:
        are_repeated = self.rows.index is not None and len(np.unique(self.rows.index)) < len(self)
        return are_repeated or any(member.corpus.repeats_sentences for member in self.rows.members)

    def prepare(self, fields: Sequence[RawField]) -> None:
        """Numericalise those of the fields that were not active before, as targets are not in eval mode."""
        if not self.rows.has_ids(fields):
            self.all_rows = self.all_rows.with_ids(fields, self.chunk_size)
            self.rows = Rows(self.all_rows.members, self.rows.index)

    def buckets(self, n_buckets: int, chosen: Array | None = None) -> dict[float, Array]:
        """The buckets of all the rows, or of the `chosen` ones."""
        if chosen is None:
            return bucket_by_size(self.sizes, n_buckets)
        return {mean: chosen[members] for mean, members in bucket_by_size(self.sizes[chosen], n_buckets).items()}

    def planner(self, n_buckets: int, chosen: Array | None) -> Planner:
        # Rows are chosen anew for each epoch, so their plans are not worth keeping.
        keeper = keeper_for(self.all_rows, self.sizes, n_buckets) if chosen is None else Keeper()
        arrays = keeper.get('buckets', {}, lambda: Buckets.of(self.buckets(n_buckets, chosen))._asdict())
        return Planner(Buckets(**arrays), self.sizes, self, keeper)

    def checksum(self) -> str:
        return self.all_rows.checksum()

    def corpora(self, positions: Array) -> list[str] | None:
        """Each sentence's corpus, in a mixture."""
        return None

    def columns_of(self, member: int) -> Mapping[str, Column]:
        return self.rows.columns_of(member)

    @contextmanager
    def lending(self) -> Iterator[None]:
        """A pass. When the last one that is open ends, so does the loan of the sentences that batches gave out."""
        self._n_passes += 1
        try:
            yield
        finally:
            self._n_passes -= 1
            if not self._n_passes:
                self.loan.end()

    def whole(self, field: RawField) -> Taken:
        """A field's ids in all the rows."""
        if field.name not in self._whole:
            self.prepare([field])
            self._whole[field.name] = self.rows.taken(field.name)
        return self._whole[field.name]

    def rounded_lengths(self, field: RawField) -> Array:
        """The lengths by which a field's padding is rounded up: `lens`, or those of a counted field that it fits."""
        if field.name not in self._rounded_lengths:
            own = self.whole(field).lengths()
            counted = (narrow(self.rows.taken(name).lengths()) for name in self.shaping.size_by)
            alike = (lengths for lengths in chain([self.lens], counted) if constant_gap(own, lengths) is not None)
            self._rounded_lengths[field.name] = next(alike, self.lens)
        return self._rounded_lengths[field.name]

    def id_counts(self, field: Any) -> Array:
        """How often each of a field's ids occurs."""
        if field.name not in self._id_counts:
            counts = np.zeros(len(field.vocab), np.int64)
            for member, _, rows in self.all_rows.by_member():
                column = member.columns[field.name]
                assert isinstance(column, Sequences)
                for start in range(0, len(rows), _ROWS_PER_COUNT):
                    counts += np.bincount(column.flat(rows[start : start + _ROWS_PER_COUNT]), minlength=len(counts))
            self._id_counts[field.name] = counts
        return self._id_counts[field.name]


class LatestBuild:
    """The ids that a dataset's sentences show. A sentence that was given out earlier follows each build."""

    def __init__(self, build: Build | None = None) -> None:
        self.build = build

    def columns_of(self, member: int) -> Mapping[str, Column]:
        return {} if self.build is None else self.build.columns_of(member)


def build_rows(
    transform: Transform, rows: Rows, max_len: int | None, shaping: Shaping, tokens_by: str | None, chunk_size: int
) -> Build:
    """Numericalise the active fields, and keep the rows that are shorter than `max_len`."""
    require_counted(transform, 'size_by', shaping.size_by)
    require_counted(transform, 'tokens_by', [tokens_by])
    rows = rows.with_ids(transform.flattened_fields, chunk_size)
    counts = count(transform, rows, shaping.size_by, tokens_by)
    is_kept = counts.lens < max_len if max_len else np.ones(len(rows), bool)
    if left_out := np.count_nonzero(~is_kept):
        name = rows.members[0].corpus.name
        logger.warning('%s: max_len=%d left out %d of %d sentences.', name, max_len, left_out, len(rows))
        counts = Counts(*(narrow(each[is_kept]) for each in counts))
    # Equal counts share their memory.
    others = (counts.lens if np.array_equal(each, counts.lens) else each for each in counts[1:])
    build = Build(rows, is_kept, Counts(counts.lens, *others), shaping, chunk_size)
    kinds = {field.name: id_kind_of(field) for field in transform.flattened_fields if kind_of(field).has_ids}
    check_fields(build.rows, build.lens, kinds)
    if shaping.packed:
        warn_of_uncounted(build.rows, build.sizes, kinds)
        warn_of_drift(build.rows, kinds)
    return build


class Selection(Sequence[Sentence]):
    """Some `positions` of a build. They need not become `Sentence` objects for a batch to be composed.

    `indices` are the sentences' positions in their dataset, which differ only where they were given as objects.
    """

    def __init__(self, build: Build, positions: Array, planned: PlannedBatch, indices: Array | None = None) -> None:
        self.build = build
        self.positions = positions
        self.planned = planned
        self._n_changes: int | None = None
        self.indices = positions if indices is None else indices
        # The build whose sentences these are, if a worker may leave them behind.
        self.served_by: Build | None = build

    @staticmethod
    def of(sentences: list[Sentence], indices: Array | None = None, shaping: Shaping | None = None) -> Selection:
        """The selection of sentences that are given as objects."""
        lens = np.array(list(map(len, sentences)), np.int64)
        if indices is None:
            indices = np.array([_position(sentence, number) for number, sentence in enumerate(sentences)], np.int64)
        build = Build(
            loose_rows(sentences), np.ones(len(lens), bool), Counts(lens, lens, lens), shaping or Shaping(), 1
        )
        selection = Selection(build, np.arange(len(sentences)), PlannedBatch(), indices)
        selection.sentences = sentences
        selection.served_by = None
        return selection

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, position: Any) -> Any:
        return self.lend()[position]

    def __iter__(self) -> Iterator[Sentence]:
        return iter(self.lend())

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.stays_behind():
            return Selection.of, (self.sentences, self.indices, self.build.shaping)
        assert self.served_by is not None
        planned = PlannedBatch()
        vars(planned).update(vars(self.planned))
        # Pickled here, since torch would send each tensor through a file descriptor of its own.
        assigned = (
            None
            if self.served_by is self.build
            else pickle.dumps([cast(Link, each.fields).own for each in self.sentences])
        )
        return _rejoined, (self.served_by.token, self.indices, planned, assigned)

    @cached_property
    def overlays(self) -> dict[Corpus, Overlay]:
        """Shared by a batch and its moved copies, since a cached corpus keeps predictions in these alone."""
        return {}

    @cached_property
    def sentences(self) -> list[Sentence]:
        return [self.build.rows.sentence(position, self.build, self.overlays) for position in self.positions.tolist()]

    def lend(self) -> list[Sentence]:
        """The sentences, for a user. What is assigned to them is a prediction for as long as the loan lasts."""
        build = self.build if self.served_by is None else self.served_by
        if self._n_changes != build.loan.n_changes:
            for position, sentence in zip(self.positions.tolist(), self.sentences, strict=True):
                link = link_of(sentence)
                if link is not None:
                    link.overlay.lend(link.row, build.loan)
                if link is not None and self.served_by is self.build and link.holder is not build:
                    build.rows.hand_over(sentence, build, build.rows.place_at(position)[0], position)
            self._n_changes = build.loan.n_changes
        return self.sentences

    def first(self) -> Sentence | None:
        """To see which attributes the sentences have, without making them all."""
        if not len(self) or 'sentences' in vars(self):
            return next(iter(self.sentences), None)
        return self.build.rows.sentence(int(self.positions[0]), self.build, {})

    @property
    def lens(self) -> Array:
        return self.build.lens.take(self.positions)

    def n_places(self) -> int:
        """The padded length of a row or, if the batch is packed, of all its tokens."""
        shaping = self.build.shaping
        return shaping.rounded(int(self.lens.sum() if shaping.packed else self.lens.max(initial=0)))

    def fields(self, names: Iterable[str] | None = None) -> list[RawField]:
        """Those of these names, or those that the loader settled when its pass began, or else the active ones."""
        names = self.planned.names if names is None else names
        if names is None:
            return self.build.transform.flattened_fields if len(self) else []
        by_name = {field.name: field for field in all_fields(self.build.transform)}
        return [by_name[name] for name in names if name in by_name]

    def taken(self, field: RawField) -> Taken:
        self.build.prepare([field])
        return self.build.rows.select(self.positions).taken(field.name)

    def take(self, chosen: Array) -> Selection:
        selection = Selection(self.build, self.positions[chosen], PlannedBatch(), self.indices[chosen])
        selection.sentences = [self.sentences[position] for position in chosen]
        selection.overlays = self.overlays
        selection.served_by = self.served_by
        return selection

    def replaced_by(self, sentences: list[Sentence]) -> Selection:
        """The same batch, with the sentences that a subclass's `__getitem__` gave for it."""
        selection = Selection.of(sentences, self.indices, self.build.shaping)
        rows = self.build.rows
        places = map(rows.place_at, self.positions.tolist())
        expected = [(rows.members[member].corpus.overlay, row) for member, row in places]
        found = [
            (link.overlay.parent or link.overlay, link.row) for link in map(link_of, sentences) if link is not None
        ]
        selection.planned = self.planned
        selection.served_by = self.build if found == expected else None
        return selection

    def stays_behind(self) -> bool:
        """Whether pickling leaves the sentences out, so that predictions land on the main process's own."""
        return self.served_by is not None and torch.utils.data.get_worker_info() is not None


def _rejoined(token: str, indices: Array, planned: PlannedBatch, assigned: bytes | None) -> Selection:
    if token not in _BY_TOKEN:
        raise StateError('A batch from a worker arrived after its dataset was dropped. Keep the loader alive.')
    selection = Selection(_BY_TOKEN[token], indices, planned)
    if assigned is None:
        return selection
    for sentence, ids in zip(selection.sentences, pickle.loads(assigned), strict=True):
        cast(Link, sentence.fields).own.update(ids)
    return selection.replaced_by(selection.sentences)


def _position(sentence: Sentence, fallback: int) -> int:
    if (link := link_of(sentence)) is not None:
        return link.position
    return fallback if sentence.index is None else sentence.index
