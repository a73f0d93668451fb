"""One sentence: its raw values by slot, its ids by field, and the record of what is assigned to it."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence, Sized
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.ids import Column
from bucketdata.arrays.ragged import Array
from bucketdata.checks import reraise_from_property
from bucketdata.errors import FormatError
from bucketdata.fields.by_sentence import numericalize
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.label import LabelField, as_stored
from bucketdata.fields.vocab import Vocab
from bucketdata.formats.transform import Transform, fields_in, length_field, slots_of

OWN_ATTRIBUTES = frozenset({'transform', 'index', 'values', 'fields'})


class Edits:
    """`by_row[row]` maps a slot, or the name of another attribute, to what was assigned to it.

    A cached corpus does not keep predictions, which are what is assigned through a batch: they would fill the memory.
    In a user's own sentences, any slot or attribute may decide what a field reads, so there all `attributes_count`.
    """

    def __init__(self, keeps_predictions: bool, attributes_count: bool) -> None:
        self.keeps_predictions, self._attributes_count = keeps_predictions, attributes_count
        self.by_row: dict[int, dict[int | str, Any]] = {}
        # The same values under the field that each was assigned to, since several may share a slot.
        self.by_field: dict[int, dict[str, Any]] = {}
        # Counts of the assignments that were kept, and of those that were not predictions.
        self.n_kept = self.n_direct = 0
        # `None` stands for the other attributes.
        self._n_by_slot: Counter[int | None] = Counter()
        self._is_predicted: dict[int | None, bytearray] = {}

    def version(self, slot: int) -> int:
        """0 while a slot's values are those of the source, and higher with every assignment."""
        return self.n_kept if self._attributes_count else self._n_by_slot[slot]

    def has_predictions(self, rows: Array | None, slot: int | None = None) -> bool:
        """Whether the latest value of any of these rows, in that slot or in any, is a prediction."""
        for key, flags in self._is_predicted.items():
            if slot in (None, key):
                predicted = np.flatnonzero(np.frombuffer(bytes(flags), bool))
                if len(predicted) and (rows is None or np.isin(predicted, rows).any()):
                    return True
        return False

    def slots_assigned(self, rows: Array) -> set[int]:
        """The slots that were assigned to in any of these rows, kept or not."""
        kept = {key for row in self.by_row.keys() & rows.tolist() for key in self.by_row[row]} if self.by_row else ()
        predicted = (slot for slot in self._is_predicted if self.has_predictions(rows, slot))
        return {slot for slot in (*kept, *predicted) if isinstance(slot, int)}

    def record(self, row: int, key: int | str, value: Any, is_prediction: bool) -> None:
        slot = key if isinstance(key, int) else None
        counts = slot is not None or self._attributes_count
        if counts:
            flags = self._is_predicted.setdefault(slot, bytearray())
            if row >= len(flags):
                flags += bytes(row + 1 - len(flags))
            flags[row] = is_prediction
        if is_prediction and not self.keeps_predictions:
            return
        assigned = self.by_row.setdefault(row, {})
        assigned.pop(key, None)  # So that they stay in the order in which they were made.
        assigned[key] = value
        if counts:
            self._n_by_slot[slot] += 1
            self.n_kept += 1
            self.n_direct += not is_prediction


class RowFields(MutableMapping[str, Any]):
    """The `fields` of a corpus's sentence: one row of the id `columns` of whichever dataset or batch gave it out.

    `position` is the sentence's place in that dataset.
    """

    def __init__(self, edits: Edits, row: int) -> None:
        self.edits, self.row = edits, row
        self.columns: Mapping[str, Column] = {}
        self.position, self.is_in_batch = row, False
        self.assigned: dict[str, Any] = {}
        self.raw_by_field = dict(edits.by_field.get(row, ()))

    def __repr__(self) -> str:
        return repr(dict(self))

    def __getitem__(self, name: str) -> Any:
        return self.assigned[name] if name in self.assigned else self.columns[name].value(self.row)

    def __setitem__(self, name: str, value: Any) -> None:
        self.assigned[name] = value

    def __delitem__(self, name: str) -> None:
        del self.assigned[name]

    def __contains__(self, name: object) -> bool:
        return name in self.assigned or name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter({**self.columns, **self.assigned})

    def __len__(self) -> int:
        return len({**self.columns, **self.assigned})

    def record(self, key: int | str, value: Any) -> None:
        self.edits.record(self.row, key, value, self.is_in_batch)

    def record_field(self, name: str, value: Any) -> None:
        self.raw_by_field[name] = value
        if self.edits.keeps_predictions or not self.is_in_batch:
            self.edits.by_field.setdefault(self.row, {})[name] = value


class Sentence:
    """One sentence of a corpus. `sentence.<name>` is a field's raw value, and `sentence.fields[name]` its ids.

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
        home.record(slot, value)


def _refuse_ids(sentence: Sentence, slot: int, field: RawField, value: Any) -> None:
    """A model's ids would be written as if they were labels."""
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
