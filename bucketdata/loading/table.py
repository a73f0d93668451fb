"""A table is what one `build()` made: the sentences that it kept, with their ids and sizes. It never changes."""

from __future__ import annotations

import logging
import uuid
import weakref
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bucketdata.columns.arrays import Array, narrow
from bucketdata.columns.ids import Extents, Gather
from bucketdata.corpora.finished import RawValues, Stored, Tensors
from bucketdata.corpora.numericalizer import Numericalizer
from bucketdata.fields.field import Field, RawField
from bucketdata.formats.sentence import Sentence
from bucketdata.formats.transform import Transform
from bucketdata.portable import Portable
from bucketdata.sampling.passes import Step

logger = logging.getLogger(__name__)

# A padded, narrow array and the type that it stands for.
Padded = tuple[Array, np.dtype[Any]]
_IDS_PER_COUNT = 1 << 22
_LIVE: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()


class Table(Portable, ABC):
    """Serves a torch `DataLoader` as its dataset.

    `lineage` names this table and those it was copied from, so that a batch from a worker finds its way home.
    """

    def __init__(self, transform: Transform, multiple: int | None) -> None:
        self.transform, self.multiple = transform, multiple or 1
        self.lineage: list[str] = []
        self._register()

    def __len__(self) -> int:
        return len(self.lens)

    def __getitem__(self, index: int) -> Sentence:
        return self.sentence(range(len(self))[index])

    def __getitems__(self, indices: Sequence[int]) -> Selection:
        return Selection(self, indices)

    def __getstate__(self) -> dict[str, Any]:
        derived = [name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)]
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    @staticmethod
    def find(lineage: list[str]) -> Table | None:
        return next((_LIVE[name] for name in lineage if name in _LIVE), None)

    def corpora(self, indices: Array) -> list[str] | None:
        """Each sentence's corpus, in a mixture."""
        return None

    @property
    @abstractmethod
    def lens(self) -> Array: ...

    @property
    @abstractmethod
    def sizes(self) -> Array: ...

    @abstractmethod
    def prepare(self, fields: Sequence[RawField]) -> None:
        """Numericalise those that were not active before, as targets are not in eval mode."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def sentence(self, index: int) -> Sentence: ...

    @abstractmethod
    def values(self, name: str, indices: Array) -> list[Any]:
        """Unpadded, numericalised values."""

    @abstractmethod
    def padded(self, names: Sequence[str], indices: Array, extra: int) -> dict[str, Padded]:
        """Those of the fields that are tensors, with `extra` padding beyond the longest row."""

    @abstractmethod
    def id_counts(self, name: str, size: int) -> Array:
        """How often each of a field's `size` ids occurs."""

    @abstractmethod
    def checksum(self) -> str: ...

    def _register(self) -> None:
        self.lineage = [uuid.uuid4().hex, *self.lineage]
        _LIVE[self.lineage[0]] = self


class Selection(Sequence[Sentence]):
    """The sentences of one batch, which need not become objects for the batch to be composed."""

    def __init__(self, table: Table, indices: Sequence[int] | Array) -> None:
        self.table, self.step = table, indices if isinstance(indices, Step) else Step()
        # NumPy is slow to read a list.
        self.indices = np.asarray(array('q', indices) if isinstance(indices, list) else indices, np.int64)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return self.sentences[position]
        return self.sentences[position] if 'sentences' in vars(self) else self.table[int(self.indices[position])]

    def __iter__(self) -> Iterator[Sentence]:
        return iter(self.sentences)

    @cached_property
    def sentences(self) -> list[Sentence]:
        """Made once for a batch and its moved copies, since a cached corpus keeps assignments on these alone."""
        return [self.table.sentence(index) for index in self.indices.tolist()]


class CorpusTable(Table):
    def __init__(
        self,
        numericalizer: Numericalizer,
        max_len: int | None,
        size_by: str | None,
        multiple: int | None,
        chunk_size: int,
    ) -> None:
        self.corpus, self._numericalizer = numericalizer.corpus, numericalizer
        super().__init__(self.corpus.transform, multiple)
        self._max_len, self._size_by, self._chunk_size = max_len, size_by, chunk_size
        self._finished: dict[str, Stored | RawValues] = {}
        fields = self.transform.flattened_fields
        counted = [field.name for field in fields if isinstance(field, Field)]
        if size_by is not None and size_by not in counted:
            raise ValueError(f'size_by must name an active field that has ids, one of {counted}; got {size_by!r}.')
        self._first = getattr(self.transform._length_field(), 'name', '')
        self.corpus.ids = {}
        self.prepare(fields)
        self.corpus.rows = self.rows
        if self.rows is not None:
            logger.warning(
                '%s: max_len=%d left out %d of %d sentences.',
                self.corpus.name,
                max_len,
                len(self.corpus) - len(self.rows),
                len(self.corpus),
            )

    @cached_property
    def rows(self) -> Array | None:
        """The corpus rows that `max_len` keeps, unless it keeps all."""
        kept = self._all_lens.astype(np.int64) < self._max_len if self._max_len else None
        return None if kept is None or kept.all() else np.flatnonzero(kept)

    @cached_property
    def lens(self) -> Array:
        return self._all_lens if self.rows is None else self._all_lens[self.rows]

    @cached_property
    def sizes(self) -> Array:
        if self._size_by is not None:
            sizes = self._stored(self._size_by).sizes
        elif self._numericalizer.hooks('size'):
            sizes = narrow(np.array([self.corpus.sentence(row).size for row in range(len(self.corpus))], np.int64))
        else:
            return self.lens
        return sizes if self.rows is None else sizes[self.rows]

    def prepare(self, fields: Sequence[RawField]) -> None:
        if missing := [field for field in fields if field.name not in self._finished]:
            for field in missing:
                finished = self._numericalizer.finish(field, self._chunk_size)
                self._finished[field.name] = self.corpus.ids[field.name] = finished
                vars(self).pop('_columns', None)
            self.corpus.forget_types()

    def has(self, name: str) -> bool:
        return name in self._finished

    def sentence(self, index: int) -> Sentence:
        return self.corpus.sentence(index if self.rows is None else int(self.rows[index]))

    def values(self, name: str, indices: Array) -> list[Any]:
        return list(map(self._finished[name].value, self._rows_of(indices).tolist()))

    def padded(self, names: Sequence[str], indices: Array, extra: int) -> dict[str, Padded]:
        gather, columns = Gather(self._rows_of(indices), extra), self._columns
        return {name: (columns[name].pad(gather), columns[name].dtype) for name in names if name in columns}

    def id_counts(self, name: str, size: int) -> Array:
        ids, counts = self._stored(name).arrays['values'][1:], np.zeros(size, np.int64)
        for start in range(0, len(ids), _IDS_PER_COUNT):
            counts += np.bincount(ids[start : start + _IDS_PER_COUNT], minlength=size)
        return counts

    def checksum(self) -> str:
        return self.corpus.checksum()

    @cached_property
    def _all_lens(self) -> Array:
        if self._numericalizer.hooks('__len__'):
            return narrow(np.array([len(self.corpus.sentence(row)) for row in range(len(self.corpus))], np.int64))
        lens = self._stored(self._first).lengths if self._first in self._finished else self.corpus.raw_lengths()
        return narrow(np.ascontiguousarray(lens))

    @cached_property
    def _columns(self) -> dict[str, Any]:
        """Columns of equal lengths get the same extents, and so share their positions in a batch."""
        columns = {name: each.column for name, each in self._finished.items() if isinstance(each, Tensors)}
        known: list[Extents] = []
        for column in columns.values():
            known.append(column.extents)
            column.extents = next(e for e in known if np.array_equal(e.lengths, column.extents.lengths))
        return columns

    def _stored(self, name: str) -> Stored:
        finished = self._finished[name]
        assert isinstance(finished, Stored)
        return finished

    def _rows_of(self, indices: Array) -> Array:
        return indices if self.rows is None else self.rows.take(indices)
