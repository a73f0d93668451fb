"""One sentence: its raw values by slot, and its ids by field."""

from __future__ import annotations

import copy
from collections.abc import Iterable, MutableMapping, Sequence, Sized
from functools import partial
from typing import Any, cast

from bucketdata.fields.kind import Kind, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.support.checks import reraise_from_property
from bucketdata.transforms.overlay import ABSENT, Address, Link, Loan, is_cell
from bucketdata.transforms.transform import Transform, field_named, length_fields, slot_read, slots_of
from bucketdata.transforms.watch import outline, put

OWN_ATTRIBUTES = frozenset({'transform', 'index', 'values', 'fields'})


class Sentence:
    """One sentence of a corpus. `sentence.<name>` is a field's raw value, and `sentence.fields[name]` its ids.

    `index` is its number in its source. Those of the built-in formats also have `line`, their first line in their
    file; `document`, their document's number; and `meta`, a dict of their `# key = value` comments or unbound keys.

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
        """The length of the first input field that has ids for tokens, with `bos` and `eos`."""
        active = self.transform.flattened_fields
        for field in length_fields(self.transform):
            kind = kind_of(field)
            if field.name in self.fields:
                length = kind.length(self.fields[field.name])
            else:
                length = kind.length_of_cells(*cells_for(self, kind)) if field in active else None
            if length is not None:
                return length
        return self._raw_length()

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
        slot = self.maps.get(name) if name not in OWN_ATTRIBUTES and 'values' in vars(self) else None
        link = link_of(self)
        if slot is not None and slot < len(self.values):
            _assign_field(self, slot, kind_of(field_named(self.transform, name)), value)
        elif link is None:
            object.__setattr__(self, name, value)
        elif name == 'fields':
            link.own = dict(value)
        elif name == 'values':
            _assign_values(self, list(value))
        else:
            replaced = vars(self).get(name, ABSENT)
            object.__setattr__(self, name, value)
            link.assign(name, value, replaced=replaced)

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
            kind = kind_of(field)
            self.fields[field.name] = kind.ids(*cells_for(self, kind))
        return self

    def _raw_length(self) -> int:
        return next((len(value) for value in self.values if isinstance(value, Sized)), 0)

    def _example(self, slot: int) -> Any:
        """A filled cell of another sentence in that slot, if one is known."""
        return None

    def _stands_for(self) -> Sequence[Sentence]:
        """The sentences of a file that this one stands for, and that get what is assigned to it."""
        return [self]


# A sentence's attributes are its user's to name, so what follows are functions.


def link_of(sentence: Sentence) -> Link | None:
    """`None` for a sentence that is in no corpus."""
    fields = vars(sentence).get('fields')
    return fields if type(fields) is Link else None


def cells_for(sentence: Sentence, kind: Kind, filled: bool = False) -> tuple[Any, ...]:
    """A field's own cell, and then those of the columns that it reads beside that. `filled` is as in `GetCells`."""
    own = getattr(sentence, kind.field.name)
    if filled and (own is None or (type(own) in (list, tuple) and not own)):
        own = sentence._example(sentence.maps[kind.field.name])
    return own, *(sentence.values[slot_read(sentence.transform, column)] for column in kind.reads)


def predict_each(sentences: Sequence[Sentence], name: str, values: Sequence[Any]) -> None:
    """Assign a prediction to each sentence, whoever holds it."""
    loan = Loan()
    # Finding a name's slot and kind takes longer than assigning, so it is done once for each transform.
    transforms = {id(sentence.transform): sentence.transform for sentence in sentences}
    slots = {key: slots_of(transform).get(name) for key, transform in transforms.items()}
    kinds = {key: kind_of(field_named(transforms[key], name)) for key, slot in slots.items() if slot is not None}
    try:
        for sentence, value in zip(sentences, values, strict=True):
            if (link := link_of(sentence)) is not None:
                link.overlay.lend(link.row, loan)
            slot = slots[id(sentence.transform)]
            if slot is None or slot >= len(sentence.values) or type(sentence).__module__.split('.')[0] != 'bucketdata':
                setattr(sentence, name, value)
            else:
                _assign_field(sentence, slot, kinds[id(sentence.transform)], value)
    finally:
        loan.end()


def restore(sentence: Sentence, address: Address, value: Any) -> None:
    """Give a sentence a value that was assigned earlier, without recording that again."""
    if is_cell(address):
        if isinstance(sentence.values, tuple):
            vars(sentence)['values'] = list(sentence.values)
        put(sentence.values, address, value)
    elif value is ABSENT:
        vars(sentence).pop(str(address), None)
    else:
        vars(sentence)[str(address)] = value


def _assign_field(sentence: Sentence, slot: int, kind: Kind, value: Any) -> None:
    assign_slot(sentence, slot, kind.to_cell(value, partial(cells_for, sentence, kind)), kind.field.name)


def _assign_values(sentence: Sentence, values: list[Any]) -> None:
    if isinstance(sentence.values, list):
        del sentence.values[len(values) :]
    elif len(values) != len(sentence.values):
        raise ValueError(f'values needs one value for each of {len(sentence.values)} slots, and got {len(values)}.')
    for slot, value in enumerate(values):
        if slot >= len(sentence.values) or outline(value) != outline(sentence.values[slot]):
            assign_slot(sentence, slot, value)


def assign_slot(sentence: Sentence, slot: int, value: Any, name: str = '') -> None:
    link = link_of(sentence)
    if link is None:
        restore(sentence, slot, value)
    elif getattr(sentence.values, 'link', None) is not link:
        # A user's own values do not read through the overlay, so its watch puts the value in them.
        link.overlay.watch(link.row, sentence.values)
        link.assign(slot, value, name, sentence.values[slot] if slot < len(sentence.values) else None)
    else:
        cast(Link, link).assign(slot, value, name)


def scratch_copy(sentence: Sentence) -> Sentence:
    """A copy whose edits reach neither the sentence nor its corpus."""
    scratch = object.__new__(type(sentence))
    vars(scratch).update(vars(sentence), values=copy.deepcopy(sentence.values), fields={})
    return scratch
