"""The record of what is assigned to a corpus's sentences, and a sentence's link to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np

from bucketdata.arrays.ids import Column
from bucketdata.arrays.ragged import Array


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
        # The names that were assigned to, and that no slot has.
        self.other_names: set[str] = set()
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
        if isinstance(key, str):
            self.other_names.add(key)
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
