"""`KeyedTransform`: the base of the transforms whose slots the user names."""

from collections.abc import Iterable, Mapping
from typing import Any

from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError
from bucketdata.fields.kind import Kind, is_field, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.sources.cell_checks import fault_in
from bucketdata.sources.format import Check, miscounted
from bucketdata.sources.limits import MAX_SENTENCE_BYTES, MAX_SENTENCE_TOKENS, TOO_LONG
from bucketdata.sources.source import IN_MEMORY
from bucketdata.support.checks import overrides
from bucketdata.transforms.chunk_transform import ChunkTransform, token_rows
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Slot, active_fields, all_fields, fields_in, slots_of, slots_read


class KeyedTransform(ChunkTransform):
    """A transform whose slots the user names."""

    _is_keyed = True

    def __init__(
        self, columns: Mapping[str, Slot], *, targets: Iterable[str] | None = None, aligned: bool = True
    ) -> None:
        super().__init__()
        self._aligned = aligned
        targets = [targets] if isinstance(targets, str) else targets
        self._targets = list(list(columns)[1:][-1:] if targets is None else targets)
        if not columns or not set(self._targets) <= set(columns):
            raise ValueError(
                f'Bind at least one column, and choose targets among them; got {list(columns)}, {targets}.'
            )
        # A column that a field only reads gets an empty slot, so that it is parsed.
        fields = (field for slot in columns.values() for field in fields_in(slot) if is_field(field))
        read = (key for field in fields for key in kind_of(field).reads if not is_field(key))
        self._keys = list(dict.fromkeys([*columns, *read]))
        self._check_keys()
        self.fields = [f'COLUMN_{key}' for key in self._keys]
        vars(self).update(zip(self.fields, map(columns.get, self._keys), strict=True))

    @property
    def src(self) -> tuple[Any, ...]:
        return tuple(self[slot] for slot, key in enumerate(self._keys) if key not in self._targets)

    @property
    def tgt(self) -> tuple[Any, ...]:
        return tuple(self[slot] for slot, key in enumerate(self._keys) if key in self._targets)

    def checks_for(self, field: RawField) -> list[Check]:
        kind = kind_of(field)
        key = self._keys[slots_of(self)[field.name]]
        checks: list[Check] = [(_need_of(kind), key)]
        if self._lines_up(field) and any(kind_of(first).reads_tokens for first in fields_in(self[0])):
            checks.append(('aligned', key, self._keys[0]))
        return checks + [('present', other) for other in kind.reads if not is_field(other)]

    def _lines_up(self, field: RawField) -> bool:
        return self._aligned and kind_of(field).reads_tokens

    def _slot_of_column(self, column: Any) -> int:
        if column not in self._keys:
            raise ValueError(f'A field reads the column {column!r}. Bind that field when you make the transform.')
        return self._keys.index(column)

    def _required_keys(self) -> list[Any]:
        """Those that a file needs even if it is yet to be labelled."""
        inputs = active_fields(self, training=False)
        of_inputs = {slot for field in inputs for slot in slots_read(self, kind_of(field))}
        of_targets = {slot for field in all_fields(self) for slot in slots_read(self, kind_of(field))} - of_inputs
        return [key for slot, key in enumerate(self._keys) if key not in self._targets and slot not in of_targets]

    def _require_copyable(self, sentence: Any) -> None:
        """A copy keeps each value in its slot, which must not be that of another of its own columns."""
        columns = vars(sentence).get('_origin', {}).get('columns')
        for slot, key in enumerate(self._keys) if columns is not None else ():
            if (
                isinstance(key, str)
                and columns[slot : slot + 1] != [key]
                and (key in columns or key in sentence._offered('meta'))
            ):
                raise ValueError(
                    f'The copied sentences were read with the keys {columns}, and this transform has {self._keys}. '
                    'Give it those in the same order, or read their file with it.'
                )

    def _check_keys(self) -> None:
        if not all(isinstance(key, str) for key in self._keys):
            raise TypeError(f'The keys of {type(self).__name__} are names, such as "tokens"; got {self._keys}.')

    def _given(self, instances: list[Any], kinds: Iterable[Kind]) -> list[Sentence]:
        """These are never spelled and parsed, which would take longer than all the rest."""
        if overrides(self, 'load'):
            return super()._given(instances, kinds)
        slots = slots_of(self)
        needs = [(slots[kind.field.name], kind) for kind in kinds]
        sentences = []
        for index, instance in enumerate(instances):
            try:
                record = self._record(instance)
                values = [record.get(key) for key in self._keys]
                self._check_values(values, needs)
            except (ValueError, TypeError) as error:
                raise FormatError(f'{IN_MEMORY}:{index + 1}: {error}') from error
            sentence = object.__new__(Sentence)
            vars(sentence).update(transform=self, index=index, values=values, fields={})
            if 'meta' not in slots:
                vars(sentence)['meta'] = {key: cell for key, cell in record.items() if key not in self._keys}
            sentences.append(sentence)
        return sentences

    def _check_values(self, values: list[Any], needs: list[tuple[int, Kind]]) -> None:
        for slot, kind in needs:
            cell = values[slot]
            if isinstance(cell, str | list) and len(cell) > (
                MAX_SENTENCE_BYTES if isinstance(cell, str) else MAX_SENTENCE_TOKENS
            ):
                raise ValueError(TOO_LONG)
            if fault := fault_in(cell, _need_of(kind), self._keys[slot]):
                raise ValueError(fault)
            are_lists = slot and isinstance(cell, list) and isinstance(values[0], list)
            if are_lists and len(cell) != len(values[0]) and self._lines_up(kind.field):
                raise ValueError(f'{self._keys[slot]!r} {miscounted(len(cell), len(values[0]))}')

    def _record(self, instance: Any) -> Mapping[Any, Any]:
        """A sentence of `Batch.of` by key. A string is the first key's cell."""
        return {self._keys[0]: instance} if isinstance(instance, str) and self._has_records else self._cells(instance)

    def _cells(self, instance: Any) -> dict[str, Any]:
        """A mapping as it is. The cells of a list of tokens go to the keys in order."""
        if isinstance(instance, Mapping):
            return {key: as_lists(value) for key, value in instance.items()}
        return dict(zip(self._keys, map(list, zip(*token_rows(instance), strict=True)), strict=False))


def _need_of(kind: Kind) -> str:
    return 'numbers' if kind.takes_number else 'list' if kind.needs_list else 'present'
