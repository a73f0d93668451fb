"""`Corpus`: read-only text by row, and beside it an overlay of edits. It knows nothing of ids."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from bucketdata.arrays.interned import MergedColumn
from bucketdata.arrays.ragged import Array
from bucketdata.fields.field import RawField
from bucketdata.formats.cells import Cells
from bucketdata.formats.edits import Edits, RowFields
from bucketdata.formats.sentence import Sentence, set_slot
from bucketdata.formats.transform import Transform, slots_of


class Corpus(ABC):
    """In memory, where predictions are kept, a row always gives the same `Sentence` object."""

    def __init__(self, transform: Transform, name: str, edits: Edits) -> None:
        self.transform, self.name, self.edits = transform, name, edits
        self._sentences: dict[int, Sentence] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Pickled alone, a sentence leaves its corpus. Here it must stay attached.
        return {**vars(self), '_sentences': {row: (type(each), vars(each)) for row, each in self._sentences.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _sentences={})
        for row, (kind, attributes) in state['_sentences'].items():
            self._sentences[row] = object.__new__(kind)
            object.__setattr__(self._sentences[row], '__dict__', attributes)

    def sentence(self, row: int) -> Sentence:
        sentence = self._sentences.get(row)
        if sentence is None:
            sentence = self.attach(self.edited(row, self.edits.by_row.get(row, {})), row)
            if isinstance(sentence.values, Cells):
                sentence.values.home = sentence.fields  # type: ignore[assignment]
        return sentence

    def edited(self, row: int, assigned: dict[int | str, Any]) -> Sentence:
        """A new sentence with these assignments, which is not attached to the corpus."""
        sentence = self.read(row)
        for key, value in assigned.items():
            if isinstance(key, str):
                setattr(sentence, key, list(value) if key == 'values' else value)
            else:
                set_slot(sentence, key, value)
        return sentence

    def attach(self, sentence: Sentence, row: int) -> Sentence:
        vars(sentence)['fields'] = RowFields(self.edits, row)
        return self._sentences.setdefault(row, sentence) if self.edits.keeps_predictions else sentence

    def may_differ(self, row: int) -> bool:
        """Whether a row may have been assigned to, or changed in place."""
        return row in self._sentences or row in self.edits.by_row

    def is_edited(self, name: str) -> bool:
        return self.edits.version(slots_of(self.transform)[name]) > 0

    def values(self, name: str, rows: Array) -> list[Any]:
        """A field's raw values, with the edits."""
        return [getattr(self.sentence(row), name) for row in rows.tolist()]

    def snapshot(self, name: str) -> Callable[[int], Any]:
        """A function from a row to a field's raw value, which later assignments do not affect."""
        return partial(self._value_with, name, {row: dict(assigned) for row, assigned in self.edits.by_row.items()})

    def merged_column(self, name: str, rows: Array | None) -> MergedColumn | None:
        """A field's text column for some ascending rows, or for all, if it can take the fast path."""
        return None

    def column_key(self, name: str) -> Any:
        """What a field reads, for the key of its layers."""
        return slots_of(self.transform)[name]

    def check(self, field: RawField, rows: Array | None) -> list[str]:
        """Raise `FormatError` for a cell that the field cannot read. Returns what the user should be told."""
        return []

    def overrides(self, hook: str) -> bool:
        """Whether a class of these sentences has its own version of a method of `Sentence`."""
        return False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, row: int) -> Sentence:
        """A new sentence, as it is in the source."""

    @abstractmethod
    def raw_lengths(self) -> Array:
        """Each sentence's number of tokens."""

    @abstractmethod
    def locate(self, row: int) -> str:
        """The place that an error names."""

    @abstractmethod
    def checksum(self) -> str:
        """Tells this corpus from another, alike in memory and cached. Loader states store it."""

    @abstractmethod
    def patch(self, sentence: Sentence) -> bytes | None:
        """A sentence's output, or `None` if it is as in the source."""

    def _value_with(self, name: str, by_row: dict[int, dict[int | str, Any]], row: int) -> Any:
        return getattr(self.edited(row, by_row.get(row, {})), name)
