"""What an overlay keeps of one assigned cell, and of a column of predictions."""

from collections.abc import Iterator, KeysView, Mapping, MutableMapping
from typing import Any, NamedTuple

ABSENT: Any = object()


class Assigned(NamedTuple):
    value: Any
    # How many edits the overlay had once this was assigned.
    time: int
    # The same by the wall clock, which orders the predictions of several ranks.
    clock: int
    # What each field of the slot was assigned, since several may share it.
    by_field: Mapping[str, Any]
    # In a user's own sentence, which holds its values itself, what a prediction took the place of.
    replaced: Any = ABSENT
    # The places on the value's last axis that were predicted, unless all were.
    places: frozenset[int] | None = None
    # Whether this stands for several rows in `Predictions`.
    is_shared: bool = False


class Predictions(MutableMapping[int, Assigned]):
    """Those at one address, by row. A batch's stay a column, and a row gets an `Assigned` only when it is read."""

    def __init__(self) -> None:
        self.cells: dict[int, Any] = {}
        # How each of those was assigned. Rows that were assigned together share a record, which lacks their values.
        self.records: dict[int, Assigned] = {}

    def __getitem__(self, row: int) -> Assigned:
        record = self.records[row]
        if not record.is_shared:
            return record
        value = self.cells[row]
        return Assigned(value, record.time, record.clock, dict.fromkeys(record.by_field, value))

    def __setitem__(self, row: int, assigned: Assigned) -> None:
        self.cells[row] = assigned.value
        self.records[row] = assigned

    def __delitem__(self, row: int) -> None:
        del self.records[row]
        del self.cells[row]

    def __contains__(self, row: object) -> bool:
        return row in self.records

    def __iter__(self) -> Iterator[int]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def __ror__(self, edits: dict[int, Assigned]) -> dict[int, Assigned]:
        return {**edits, **self}

    def keys(self) -> KeysView[int]:
        return self.records.keys()

    def get(self, row: int, default: Any = None) -> Any:
        return self[row] if row in self.records else default

    def has_places(self) -> bool:
        """Whether any cell was predicted only in part."""
        return any(record.places is not None for record in self.records.values())
