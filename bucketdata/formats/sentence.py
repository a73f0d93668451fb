"""One sentence: its raw values by slot, and its numericalised values by field."""

from __future__ import annotations

import copy
from collections.abc import Iterable, MutableMapping, Sized
from typing import Any

from bucketdata.checks import reraise_from_property
from bucketdata.fields.by_sentence import numericalize
from bucketdata.fields.field import RawField
from bucketdata.formats.edits import RowFields
from bucketdata.formats.transform import Transform, length_field, slots_of

OWN_ATTRIBUTES = frozenset({'transform', 'index', 'values', 'fields'})


class Sentence:
    """`sentence.<name>` is a field's raw value, and `sentence.fields[name]` its numericalised one.

    A subclass calls `super().__init__(transform, index)`, sets `values` by slot position, and defines `__repr__` as
    its output format. `len` drives `max_len` and `batch.lens`; `size` drives bucketing.
    """

    def __init__(self, transform: Transform, index: int | None = None) -> None:
        self.transform = transform
        self.index = index
        self.values: Any = []
        self.fields: MutableMapping[str, Any] = {}

    def __repr__(self) -> str:
        shown = (f'{name}={self.values[slot]!r}' for name, slot in self.maps.items() if slot < len(self.values))
        return f'{type(self).__name__}({", ".join(shown)})'

    def __contains__(self, name: object) -> bool:
        return name in self.maps

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The length of the first input field that is not raw, with `bos` and `eos`."""
        field = length_field(self.transform)
        if field is None:
            return self._raw_length()
        if field.name in self.fields:
            return len(self.fields[field.name])
        return len(getattr(self, field.name)) + (field.bos is not None) + (field.eos is not None)

    def __getattr__(self, name: str) -> Any:
        if 'transform' in self.__dict__ and not name.startswith('__'):
            if name == 'maps':
                return slots_of(self.transform)
            slot = self.maps.get(name)
            if slot is not None and slot < len(self.values):
                return self.values[slot]
        reraise_from_property(self, name)
        raise AttributeError(f'{type(self).__name__} has no field or attribute {name!r}.')

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        slot = self.maps.get(name) if name not in OWN_ATTRIBUTES and 'values' in own else None
        key: int | str = name
        if slot is not None and slot < len(self.values):
            set_slot(self, slot, value)
            key = slot
        else:
            object.__setattr__(self, name, value)
        if name != 'fields' and isinstance(own.get('fields'), RowFields):
            own['fields'].record(key, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, 'fields': dict(self.fields)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    @property
    def size(self) -> int:
        """What this sentence takes from a batch's budget."""
        return len(self)

    def numericalize(self, fields: Iterable[RawField]) -> Sentence:
        """Fill `self.fields` from the raw values."""
        for field in fields:
            self.fields[field.name] = numericalize(field, getattr(self, field.name))
        return self

    def _raw_length(self) -> int:
        return next((len(value) for value in self.values if isinstance(value, Sized)), 0)


def set_slot(sentence: Sentence, slot: int, value: Any) -> None:
    if isinstance(sentence.values, tuple):
        vars(sentence)['values'] = list(sentence.values)
    sentence.values[slot] = value


def raw_length(sentence: Sentence) -> int:
    """A sentence's number of tokens."""
    return sentence._raw_length()


def scratch_copy(sentence: Sentence) -> Sentence:
    """A copy whose edits reach neither the sentence nor its corpus."""
    scratch = object.__new__(type(sentence))
    vars(scratch).update(vars(sentence), values=copy.deepcopy(sentence.values), fields={})
    return scratch
