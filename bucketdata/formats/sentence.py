"""One sentence: its raw values by slot, and its numericalised values by field."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, MutableMapping, Sized
from typing import TYPE_CHECKING, Any

from bucketdata.fields.by_sentence import numericalize
from bucketdata.fields.field import RawField

if TYPE_CHECKING:
    from bucketdata.formats.corpus import Corpus
    from bucketdata.formats.transform import Transform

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
        field = self.transform._length_field()
        if field is None:
            return self._raw_length()
        if field.name in self.fields:
            return len(self.fields[field.name])
        return len(getattr(self, field.name)) + (field.bos is not None) + (field.eos is not None)

    def __getattr__(self, name: str) -> Any:
        if 'transform' in self.__dict__ and not name.startswith('__'):
            if name == 'maps':
                return self.transform._slots()
            slot = self.maps.get(name)
            if slot is not None and slot < len(self.values):
                return self.values[slot]
        raise AttributeError(f'{type(self).__name__} has no field or attribute {name!r}.')

    def __setattr__(self, name: str, value: Any) -> None:
        own = self.__dict__
        slot = self.maps.get(name) if name not in OWN_ATTRIBUTES and 'values' in own else None
        if slot is not None and slot < len(self.values):
            if isinstance(self.values, tuple):
                self.values = list(self.values)
            self.values[slot] = value
        else:
            object.__setattr__(self, name, value)
        if name != 'fields' and isinstance(own.get('fields'), RowIds):
            own['fields'].corpus.note_assignment(slot)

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

    def _scratch_copy(self) -> Sentence:
        """A copy whose edits reach neither this sentence nor its corpus."""
        scratch = object.__new__(type(self))
        vars(scratch).update(vars(self), values=copy.deepcopy(self.values), fields={})
        return scratch

    def _may_differ(self, original: Sentence, name: str) -> bool:
        """Whether this scratch copy's raw value may have been edited."""
        value, before = getattr(self, name), getattr(original, name)
        return not (isinstance(value, list | tuple | str) and repr(value) == repr(before))


class RowIds(MutableMapping[str, Any]):
    """The `fields` of a dataset's sentence: a view on one row of the id columns of the latest build."""

    def __init__(self, corpus: Corpus, row: int) -> None:
        self.corpus, self.row = corpus, row
        self._assigned: dict[str, Any] = {}

    def __repr__(self) -> str:
        return repr(dict(self))

    def __getitem__(self, name: str) -> Any:
        return self._assigned[name] if name in self._assigned else self.corpus.ids[name].value(self.row)

    def __setitem__(self, name: str, value: Any) -> None:
        self._assigned[name] = value

    def __delitem__(self, name: str) -> None:
        del self._assigned[name]

    def __contains__(self, name: object) -> bool:
        return name in self._assigned or name in self.corpus.ids

    def __iter__(self) -> Iterator[str]:
        return iter({**self.corpus.ids, **self._assigned})

    def __len__(self) -> int:
        return len({**self.corpus.ids, **self._assigned})
