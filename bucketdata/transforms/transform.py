"""`Transform`, which binds fields to the slots of a sentence."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from bucketdata.errors import StateError
from bucketdata.fields.kind import Kind, is_field, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.fields.vocab import vocab_from_state, vocab_state

Slot = RawField | Iterable[RawField | None] | None
STATE_FORMAT = 1


class _Numericalizable(Protocol):
    def numericalize(self, fields: Iterable[RawField]) -> Any: ...


AnySentence = TypeVar('AnySentence', bound=_Numericalizable)


def fields_in(slot: Any) -> list[RawField]:
    if slot is None:
        return []
    return [field for field in slot if field is not None] if hasattr(type(slot), '__iter__') else [slot]


class Transform:
    """Reads sentences, and has fields bound to their slots.

    A subclass lists its slots' names in `fields`, has an attribute for each that holds a field, a tuple of fields or
    `None`, says which are inputs (`src`) and targets (`tgt`), and implements `load`.
    """

    fields: list[str] = []
    training = True

    def __init__(self) -> None:
        self.training = True

    def __repr__(self) -> str:
        lines = [f'  {name}={slot!r},\n' for name, slot in zip(self.fields, self, strict=True) if slot is not None]
        return f'{type(self).__name__}(\n{"".join(lines)})' if lines else f'{type(self).__name__}()'

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, index: int) -> Any:
        return getattr(self, self.fields[index])

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self.fields)

    def __call__(self, sentences: Iterable[AnySentence]) -> list[AnySentence]:
        """Numericalise sentences one by one."""
        require_own_fields(self)
        fields = self.flattened_fields
        return [sentence.numericalize(fields) for sentence in sentences]

    @property
    def src(self) -> tuple[Any, ...]:
        """The slots that a model reads."""
        raise NotImplementedError(f'{type(self).__name__} must define src, the tuple of its input slots.')

    @property
    def tgt(self) -> tuple[Any, ...]:
        """The slots that a model predicts."""
        raise NotImplementedError(f'{type(self).__name__} must define tgt, the tuple of its target slots.')

    @property
    def flattened_fields(self) -> list[RawField]:
        """The active fields, in the order in which a batch unpacks. Targets are active in training mode only."""
        return active_fields(self, self.training)

    def load(self, data: Any, **kwargs: Any) -> Iterable[_Numericalizable]:
        """Read the sentences of `data`. It must accept keywords that it does not know."""
        raise NotImplementedError(f'{type(self).__name__} must define load(data, **kwargs), which yields sentences.')

    def train(self, training: bool = True) -> None:
        """Include targets in batches."""
        self.training = training

    def eval(self) -> None:
        """Leave targets out of batches."""
        self.train(False)

    def append(self, field: RawField) -> None:
        """Add a slot for a prediction, such as probabilities. It is neither numericalised nor unpacked."""
        if field.name not in self.fields:
            self.fields = [*self.fields, field.name]
        setattr(self, field.name, field)

    def state_dict(self) -> dict[str, Any]:
        """Return the vocabularies, and what loading recorded (such as a tree's root label), as plain data."""
        vocabs: dict[str, Any] = {}
        owners: dict[int, str] = {}
        for field in all_fields(self):
            if hasattr(field, 'vocab'):
                owner = owners.setdefault(id(field.vocab), field.name)
                vocabs[field.name] = vocab_state(field.vocab) if owner == field.name else {'shared_with': owner}
        attributes = {
            name: value
            for name, value in attributes_of(self).items()
            if type(value) in (str, int, float, bool) and not name.startswith('_') and name != 'cache_key'
        }
        lower = {field.name: bool(field.lower) for field in all_fields(self) if hasattr(field, 'lower')}
        return {'format': STATE_FORMAT, 'vocabs': vocabs, 'attributes': attributes, 'lower': lower}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict()` into a transform with fields of the same names."""
        fields: dict[str, Any] = {field.name: field for field in all_fields(self) if kind_of(field).has_ids}
        try:
            if state['format'] != STATE_FORMAT:
                raise StateError(
                    f'The transform state has format {state["format"]!r}, and this release reads format '
                    f'{STATE_FORMAT}. Upgrade bucketdata.'
                )
            vocabs: dict[str, Any] = {}
            for name, saved in state['vocabs'].items():
                vocabs[name] = vocabs[saved['shared_with']] if 'shared_with' in saved else vocab_from_state(saved)
            attributes = dict(state['attributes'])
        except (KeyError, TypeError) as error:
            raise StateError(f'This is not what transform.state_dict() returns: {error!r}.') from error
        active = active_fields(self, training=True)
        needed = {field.name for field in active if kind_of(field).uses_vocab and not hasattr(field, 'vocab')}
        if not needed <= vocabs.keys() <= fields.keys():
            raise StateError(
                f'The state has vocabularies for {sorted(vocabs)}, but the transform has the fields {sorted(fields)}. '
                'Make the transform as it was when the state was saved.'
            )
        for name, vocab in vocabs.items():
            fields[name].vocab = vocab
            if (lower := state.get('lower', {}).get(name)) not in (None, bool(getattr(fields[name], 'lower', False))):
                message = f'Field {name!r} was saved with lower={lower}, so its words now get other ids. Give it that.'
                warnings.warn(message, stacklevel=2)
        vars(self).update(attributes)

    def _slot_of_column(self, column: Any) -> int:
        """For the columns that a field `reads`."""
        if column not in self.fields:
            raise ValueError(
                f'A field reads the column {column!r}, which is not among {self.fields}. Correct the name.'
            )
        return self.fields.index(column)

    def _given(self, instances: list[Any], kinds: Iterable[Kind]) -> list[Any]:
        """The sentences of `Batch.of`, of which fields of these kinds will be made."""
        return list(self.load(instances))

    def _require_copyable(self, sentence: Any) -> None:
        """Raise if another dataset's sentence does not have the values of these slots."""

    def _after_counting(self, field: RawField, corpus: Any, rows: Any) -> None:
        """Take note that a field's vocabulary is being built on these rows of a corpus, or on all."""

    def _converted(self, sentences: Iterable[bytes], name: str) -> Iterator[bytes] | None:
        """The pieces of the file `name`, if that is not in the format in which the sentences are held."""
        return None


def all_fields(transform: Transform) -> list[RawField]:
    return [field for slot in transform for field in fields_in(slot)]


def require_own_fields(transform: Transform) -> None:
    """Another library's field has some of the same methods, and would give batches of the wrong shape."""
    for name, slot in zip(transform.fields, transform, strict=True):
        if foreign := [type(field) for field in fields_in(slot) if not is_field(field)]:
            raise TypeError(
                f"Slot {name} holds a {foreign[0].__module__}.{foreign[0].__qualname__}, which is not bucketdata's "
                'field. Import the fields from bucketdata. For an old checkpoint, see docs/supar.md.'
            )


def active_fields(transform: Transform, training: bool) -> list[RawField]:
    inputs, targets = ({id(f) for slot in slots for f in fields_in(slot)} for slots in (transform.src, transform.tgt))
    active = inputs | targets if training else inputs - targets
    return [field for field in all_fields(transform) if id(field) in active]


def length_fields(transform: Transform) -> list[RawField]:
    """The fields with ids, inputs first. The first of them that has tokens gives a sentence its length."""
    fields = [*active_fields(transform, training=False), *active_fields(transform, training=True)]
    return [field for field in fields if kind_of(field).has_ids]


def field_named(transform: Transform, name: str) -> RawField:
    for field in all_fields(transform):
        if field.name == name:
            return field
    raise ValueError(f"Field {name!r} is not bound in this dataset's transform. Bind it to a slot.")


def slots_read(transform: Transform, kind: Kind) -> list[int]:
    """A field's own slot, and then those of the columns that it reads beside that."""
    return [slots_of(transform)[kind.field.name], *(slot_read(transform, column) for column in kind.reads)]


def slot_read(transform: Transform, column: Any) -> int:
    """The slot of one of a kind's `reads`."""
    if not is_field(column):
        return transform._slot_of_column(column)
    field_named(transform, column.name)
    return slots_of(transform)[column.name]


def slots_of(transform: Transform) -> dict[str, int]:
    """Each field's name, and the position of its slot."""
    slots = enumerate(map(transform.__getattribute__, transform.fields))
    return {field.name: position for position, slot in slots if slot is not None for field in fields_in(slot)}


def attributes_of(transform: Transform) -> dict[str, Any]:
    """What a transform holds besides its slots and its mode."""
    others = (*transform.fields, 'fields', 'training')
    return {name: value for name, value in vars(transform).items() if name not in others}
