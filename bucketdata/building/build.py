"""`Build`, which is what one `build()` made, and `Selection`, which is the sentences of one batch."""

from __future__ import annotations

import logging
import pickle
import uuid
import weakref
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np
import torch

from bucketdata.arrays.ids import IdColumn, Sequences
from bucketdata.arrays.ragged import Array, narrow
from bucketdata.arrays.shaping import Shaping
from bucketdata.building.build_checks import check_pieces, warn_of_drift, warn_of_uncounted
from bucketdata.building.rows import Rows, loose_rows
from bucketdata.building.sizes import Counts, constant_gap, count, require_counted
from bucketdata.errors import StateError
from bucketdata.fields.field import Field, RawField
from bucketdata.sampling.kmeans import bucket_by_size
from bucketdata.sampling.planner import Planner, Step
from bucketdata.support.pickling import DillFallback
from bucketdata.transforms.edits import RowFields
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform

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
        self.transform, self.all_rows, self.is_kept = all_rows.members[0].corpus.transform, all_rows, is_kept
        self.lens, self.sizes, self.tokens = counts
        self.shaping, self.chunk_size = shaping, chunk_size
        self.token = uuid.uuid4().hex
        self._id_counts: dict[str, Array] = {}
        self._widest: dict[str, list[int]] = {}
        self._side_lengths: dict[str, Array] = {}
        _BY_TOKEN[self.token] = self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != 'rows'}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A spawned worker's copy stands for the original, and a copy beside the original for itself.
        self.token = uuid.uuid4().hex if self.token in _BY_TOKEN else self.token
        _BY_TOKEN[self.token] = self

    def __len__(self) -> int:
        return len(self.lens)

    def __getitem__(self, index: int) -> Sentence:
        return self.rows.sentence(range(len(self))[index])

    def __getitems__(self, indices: Sequence[int]) -> Selection:
        # NumPy is slow to read a list.
        positions = np.asarray(array('q', indices) if isinstance(indices, list) else indices, np.int64)
        if isinstance(indices, Step):
            return Selection(self, positions, indices)
        if len(positions) and not -len(self) <= positions.min() <= positions.max() < len(self):
            raise IndexError(f'An index is outside the {len(self)} sentences.')
        return Selection(self, np.where(positions < 0, positions + len(self), positions), Step())

    @cached_property
    def rows(self) -> Rows:
        return self.all_rows if self.is_kept.all() else self.all_rows.select(np.flatnonzero(self.is_kept))

    def prepare(self, fields: Sequence[RawField]) -> None:
        """Numericalise those of the fields that were not active before, as targets are not in eval mode."""
        if any(field.name not in member.columns for member in self.rows.members for field in fields):
            self.all_rows = self.all_rows.with_ids(fields, self.chunk_size)
            self.rows = Rows(self.all_rows.members, self.rows.index)

    def buckets(self, n_buckets: int, chosen: Array | None = None) -> dict[float, Array]:
        """The buckets of all the rows, or of the `chosen` ones."""
        if chosen is None:
            return bucket_by_size(self.sizes, n_buckets)
        return {mean: chosen[members] for mean, members in bucket_by_size(self.sizes[chosen], n_buckets).items()}

    def planner(self, n_buckets: int, chosen: Array | None) -> Planner:
        return Planner(self.buckets(n_buckets, chosen), self.sizes, self)

    def checksum(self) -> str:
        return self.all_rows.checksum()

    def corpora(self, positions: Array) -> list[str] | None:
        """Each sentence's corpus, in a mixture."""
        return None

    def widest(self, name: str) -> list[int]:
        """A field's largest size on each axis after that of the tokens, or nothing if it has no such column."""
        if name not in self._widest:
            columns = [(member.columns.get(name), rows) for member, _, rows in self.rows.by_member()]
            shapes = [column.arrays['shapes'][rows, 1:] for column, rows in columns if isinstance(column, IdColumn)]
            self._widest[name] = np.concatenate(shapes).max(axis=0, initial=0).tolist() if shapes else []
        return self._widest[name]

    def side_lengths(self, name: str) -> Array:
        """The lengths by which a field's padding is rounded up: `lens`, or those of the side that it lines up with."""
        if name not in self._side_lengths:
            own, sides = self.rows.lengths(name), (narrow(self.rows.lengths(side)) for side in self.shaping.sides)
            alike = (lengths for lengths in chain([self.lens], sides) if constant_gap(own, lengths) is not None)
            self._side_lengths[name] = next(alike, self.lens)
        return self._side_lengths[name]

    def id_counts(self, field: Field) -> Array:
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


def build_rows(
    transform: Transform, rows: Rows, max_len: int | None, shaping: Shaping, tokens_by: str | None, chunk_size: int
) -> Build:
    """Numericalise the active fields, and keep the rows that are shorter than `max_len`."""
    require_counted(transform, 'size_by', shaping.sides)
    require_counted(transform, 'tokens_by', [tokens_by])
    rows = rows.with_ids(transform.flattened_fields, chunk_size)
    counts = count(transform, rows, shaping.sides, tokens_by)
    is_kept = counts.lens < (max_len or np.inf)
    if left_out := np.count_nonzero(~is_kept):
        name = rows.members[0].corpus.name
        logger.warning('%s: max_len=%d left out %d of %d sentences.', name, max_len, left_out, len(rows))
    lens = narrow(counts.lens[is_kept])
    others = (lens if np.array_equal(each, counts.lens) else narrow(each[is_kept]) for each in counts[1:])
    build = Build(rows, is_kept, Counts(lens, *others), shaping, chunk_size)
    check_pieces(build.rows, transform.flattened_fields)
    if shaping.packed:
        warn_of_uncounted(build.rows, build.sizes, transform.flattened_fields)
        warn_of_drift(build.rows, transform.flattened_fields)
    return build


class Selection(Sequence[Sentence]):
    """Some `positions` of a build. They need not become `Sentence` objects for a batch to be composed.

    `indices` are the sentences' positions in their dataset, which differ only where they were given as objects.
    """

    def __init__(self, build: Build, positions: Array, step: Step, indices: Array | None = None) -> None:
        self.build, self.positions, self.step = build, positions, step
        self.indices = positions if indices is None else indices
        # The build whose sentences these are, if a worker may leave them behind.
        self.home: Build | None = build

    @staticmethod
    def of(sentences: list[Sentence], indices: Array | None = None, shaping: Shaping | None = None) -> Selection:
        """The selection of sentences that are given as objects."""
        lens = np.array(list(map(len, sentences)), np.int64)
        if indices is None:
            indices = np.array([_position(sentence, number) for number, sentence in enumerate(sentences)], np.int64)
        build = Build(
            loose_rows(sentences), np.ones(len(lens), bool), Counts(lens, lens, lens), shaping or Shaping(), 1
        )
        selection = Selection(build, np.arange(len(sentences)), Step(), indices)
        selection.sentences, selection.home = sentences, None
        return selection

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice) or 'sentences' in vars(self):
            return self.sentences[position]
        return self.build[int(self.positions[position])]

    def __iter__(self) -> Iterator[Sentence]:
        return iter(self.sentences)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.stays_behind():
            return Selection.of, (self.sentences, self.indices, self.build.shaping)
        assert self.home is not None
        step = Step()
        vars(step).update(vars(self.step))
        # Pickled here, since torch would send each tensor through a file descriptor of its own.
        assigned = None if self.home is self.build else pickle.dumps([cast(RowFields, s.fields).assigned for s in self])
        return _come_home, (self.home.token, self.indices, step, assigned)

    @cached_property
    def sentences(self) -> list[Sentence]:
        """Made once for a batch and its moved copies, since a cached corpus keeps predictions on these alone."""
        return list(map(self.build.rows.sentence, self.positions.tolist()))

    @property
    def lens(self) -> Array:
        return self.build.lens.take(self.positions)

    def rows(self, fields: Sequence[RawField]) -> Rows:
        """These rows, with the ids of those fields."""
        self.build.prepare(fields)
        return self.build.rows.select(self.positions)

    def take(self, chosen: Array) -> Selection:
        selection = Selection(self.build, self.positions[chosen], Step(), self.indices[chosen])
        selection.sentences, selection.home = [self.sentences[position] for position in chosen], self.home
        return selection

    def replaced_by(self, sentences: list[Sentence]) -> Selection:
        """The same step, with the sentences that a subclass's `__getitem__` gave for it."""
        selection = Selection.of(sentences, self.indices, self.build.shaping)
        places = (self.build.rows.place(number) for number in self.rows([]).numbers.tolist())
        expected = [(self.build.rows.members[member].corpus.edits, row) for member, row in places]
        found = [(each.fields.edits, each.fields.row) for each in sentences if isinstance(each.fields, RowFields)]
        selection.step, selection.home = self.step, self.build if found == expected else None
        return selection

    def stays_behind(self) -> bool:
        """Whether pickling leaves the sentences out, so that predictions land on the main process's own."""
        return self.home is not None and torch.utils.data.get_worker_info() is not None


def _come_home(token: str, indices: Array, step: Step, assigned: bytes | None) -> Selection:
    if token not in _BY_TOKEN:
        raise StateError('A batch from a worker arrived after its dataset was dropped. Keep the loader alive.')
    selection = Selection(_BY_TOKEN[token], indices, step)
    if assigned is None:
        return selection
    for sentence, ids in zip(selection, pickle.loads(assigned), strict=True):
        sentence.fields.update(ids)
    return selection.replaced_by(selection.sentences)


def _position(sentence: Sentence, fallback: int) -> int:
    if isinstance(sentence.fields, RowFields):
        return sentence.fields.position
    return fallback if sentence.index is None else sentence.index
