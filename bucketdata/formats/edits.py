"""The overlay of assignments on a corpus, and what ties a sentence to it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from bucketdata.arrays.ids import Column


class Edits:
    """`by_row[row]` maps a slot, or the name of another attribute, to what was assigned to it.

    A cached corpus does not keep predictions, which are what is assigned through a batch: they would fill the memory.
    In a user's own sentences, any attribute may decide what a field reads, so there `attributes_count` as edits.
    """

    def __init__(self, keeps_predictions: bool, attributes_count: bool) -> None:
        self.keeps_predictions, self._attributes_count = keeps_predictions, attributes_count
        self.by_row: dict[int, dict[int | str, Any]] = {}
        # Counts of the assignments that were kept, of those that were not predictions, and of those not kept.
        self.n_kept = self.n_direct = self.n_dropped = 0
        self._n_by_slot: Counter[int | None] = Counter()

    def version(self, slot: int) -> int:
        """0 while a slot's values are those of the source, and higher with every assignment."""
        return self._n_by_slot[slot] + self._n_by_slot[None]

    def record(self, row: int, key: int | str, value: Any, is_prediction: bool) -> None:
        counts = isinstance(key, int) or self._attributes_count
        if is_prediction and not self.keeps_predictions:
            self.n_dropped += counts
            return
        assigned = self.by_row.setdefault(row, {})
        assigned.pop(key, None)  # So that they stay in the order in which they were made.
        assigned[key] = value
        if counts:
            self._n_by_slot[key if isinstance(key, int) else None] += 1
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
