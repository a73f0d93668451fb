"""What the rest of the library needs from a loaded corpus, however it is held."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, Protocol

from bucketdata.columns.arrays import Array
from bucketdata.columns.text import Interned
from bucketdata.fields.field import RawField
from bucketdata.formats.sentence import RowIds, Sentence
from bucketdata.formats.transform import Transform

# Takes a run of rows, and returns the output of those among them that changed.
Patches = Callable[[int, int], dict[int, bytes]]


class Finished(Protocol):
    """A field's numericalised values."""

    def value(self, row: int) -> Any: ...


class Corpus(ABC):
    """Sentences by row. With `keeps_assignments`, a row always gives the same `Sentence` object."""

    def __init__(self, transform: Transform, name: str, keeps_assignments: bool) -> None:
        self.transform, self.name, self.keeps_assignments = transform, name, keeps_assignments
        self.ids: dict[str, Finished] = {}
        # The rows that the latest build kept, unless it kept all.
        self.rows: Array | None = None
        self.assigned_slots: set[int | None] = set()
        self._kept: dict[int, Sentence] = {}

    def sentence(self, row: int) -> Sentence:
        sentence = self._kept.get(row)
        return self._attach(row, self._make_sentence(row)) if sentence is None else sentence

    def row_of(self, sentence: Sentence) -> int | None:
        ids = sentence.fields
        return ids.row if isinstance(ids, RowIds) and ids.corpus is self else None

    def position(self, row: int) -> int:
        """Where a row is in the dataset."""
        return row if self.rows is None else int(self.rows.searchsorted(row))

    def note_assignment(self, slot: int | None) -> None:
        self.assigned_slots.add(slot)

    def has_kept_assignments(self, name: str) -> bool:
        """Whether a field's raw values may differ from the source's."""
        return self.keeps_assignments and not self.assigned_slots.isdisjoint({None, self.transform._slots()[name]})

    def column_key(self, name: str) -> Any:
        """What a field reads, for the key of its layers."""
        return self.transform._slots()[name]

    def forget_types(self) -> None:  # noqa: B027
        """Free what only counting and numericalising use."""

    def values(self, name: str, start: int, stop: int) -> Iterator[Any]:
        """A field's raw values, with any assignments that were kept."""
        return (getattr(self.sentence(row), name) for row in range(start, stop))

    def raw_reader(self, name: str) -> Callable[[int], Any]:
        """A function from row to raw value, which later assignments do not affect."""
        if self.keeps_assignments:
            return list(self.values(name, 0, len(self))).__getitem__
        return partial(self._attribute, name)

    def interned(self, name: str) -> Interned | None:
        """The column that a field reads, if it can take the fast path."""
        return None

    def audit(self, field: RawField) -> list[str]:
        """Raise `FormatError` for a cell that this field cannot read. Returns what the user should be told."""
        return []

    def kept_patches(self, start: int, stop: int) -> dict[int, bytes]:
        patches = {row: self.patch(self._kept[row]) for row in range(start, stop) if row in self._kept}
        return {row: patch for row, patch in patches.items() if patch is not None}

    def _attach(self, row: int, sentence: Sentence) -> Sentence:
        vars(sentence)['fields'] = RowIds(self, row)
        return self._kept.setdefault(row, sentence) if self.keeps_assignments else sentence

    def _attribute(self, name: str, row: int) -> Any:
        return getattr(self.sentence(row), name)

    def __getstate__(self) -> dict[str, Any]:
        # Pickled alone, a sentence leaves its corpus. Here it must stay attached.
        kept = {row: (type(sentence), vars(sentence)) for row, sentence in self._kept.items()}
        return {**self.__dict__, '_kept': kept, 'rows': None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _kept={})
        for row, (kind, attributes) in state['_kept'].items():
            self._kept[row] = object.__new__(kind)
            self._kept[row].__dict__ = attributes

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _make_sentence(self, row: int) -> Sentence: ...

    @abstractmethod
    def raw_lengths(self) -> Array:
        """Each sentence's number of tokens."""

    @abstractmethod
    def hooked_classes(self) -> list[type[Sentence]]:
        """The user's own classes among the sentences."""

    @abstractmethod
    def locate(self, row: int) -> str:
        """The place that an error names."""

    @abstractmethod
    def checksum(self) -> str:
        """Tells this corpus from another, alike in memory and cached. Loader states store it."""

    @abstractmethod
    def patch(self, sentence: Sentence) -> bytes | None:
        """A sentence's output, or `None` if it is as in the source."""

    @abstractmethod
    def write(self, file: IO[bytes], suffix: str, patches: Patches) -> None:
        """Write the corpus in source order, to a file with that suffix."""
