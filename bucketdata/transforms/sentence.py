"""One sentence: its raw values by slot, and its ids by field."""

from __future__ import annotations

import copy
from collections.abc import Iterable, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from bucketdata.errors import FormatError
from bucketdata.fields.by_sentence import numericalize
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.label import LabelField, as_stored
from bucketdata.fields.vocab import Vocab
from bucketdata.support.checks import reraise_from_property
from bucketdata.transforms.edits import RowFields
from bucketdata.transforms.transform import Transform, fields_in, length_field, slots_of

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
        if slot is not None and slot < len(self.values):
            _assign(self, slot, _field_in(self.transform, slot, name), value)
            return
        object.__setattr__(self, name, value)
        if name != 'fields' and isinstance(own.get('fields'), RowFields):
            own['fields'].record(name, value)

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


def assign_to_each(sentences: Sequence[Sentence], name: str, values: Sequence[Any]) -> None:
    """`setattr` for each, with the name looked up once where the sentences would all look it up alike."""
    kinds, transforms = set(map(type, sentences)), {id(each.transform): each.transform for each in sentences}
    are_ours = len(transforms) == 1 and all(kind.__module__.startswith('bucketdata.') for kind in kinds)
    slot = slots_of(sentences[0].transform).get(name) if are_ours else None
    field = None if slot is None else _field_in(sentences[0].transform, slot, name)
    for sentence, value in zip(sentences, values, strict=True):
        if slot is None or field is None or slot >= len(sentence.values):
            setattr(sentence, name, value)
        else:
            _assign(sentence, slot, field, value)


def _field_in(transform: Transform, slot: int, name: str) -> RawField:
    return next(field for field in fields_in(transform[slot]) if field.name == name)


def _assign(sentence: Sentence, slot: int, field: RawField, value: Any) -> None:
    if isinstance(field, LabelField) and field.fn is None and _holds_integers(sentence.values[slot]):
        value = as_stored(field, value)
    _refuse_ids(sentence, slot, field, value)
    set_slot(sentence, slot, value)
    if type(home := vars(sentence).get('fields')) is RowFields:
        home.record_field(field.name, value)
        if getattr(sentence.values, 'home', None) is not home:  # Cells record what they are assigned themselves.
            home.record(slot, value)


def _refuse_ids(sentence: Sentence, slot: int, field: RawField, value: Any) -> None:
    """Raise if whole numbers are assigned to a field of strings, since a model's ids would be written as labels."""
    if not _holds_integers(value):
        return
    if not isinstance(field, Field) or not field.use_vocab or _holds_integers(sentence.values[slot]):
        return
    tokens = (token for token in getattr(field, 'vocab', ()) if token not in field.specials)
    if isinstance(next(tokens, None), str) and (field.fn is None or sentence.values[slot] is not None):
        call = 'field.vocab[ids]' if isinstance(field.vocab, Vocab) else 'tokenizer.convert_ids_to_tokens(ids)'
        call = 'field.decode(ids, lens)' if isinstance(field, LabelField) else call
        raise FormatError(
            f'Field {field.name!r} holds strings, and was assigned numbers. If they are ids, decode those of each '
            f'sentence with {call}, without bos, eos and padding. If they are the labels, assign them as strings.'
        )


def _holds_integers(value: Any) -> bool:
    """Judged by the first entry that is not `None`."""
    if isinstance(value, list | tuple):
        if value and type(value[0]) is str:
            return False
        return _holds_integers(next((item for item in value if item is not None), None))
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point() and value.dtype != torch.bool
    return value.dtype.kind in 'iu' if isinstance(value, np.ndarray | np.generic) else type(value) is int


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
