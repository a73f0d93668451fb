"""`Overlay`: the one place for what is assigned to a corpus's sentences. `Link` is a sentence's way to it."""

from __future__ import annotations

import copy
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from bucketdata.arrays.ids import Column
from bucketdata.arrays.ragged import Array
from bucketdata.transforms.assigned import ABSENT as ABSENT
from bucketdata.transforms.assigned import Assigned as Assigned
from bucketdata.transforms.assigned import Predictions
from bucketdata.transforms.watch import Watch

# A slot, a format's annotation such as '<ranges>', or the name of an attribute that no slot has.
Address = int | str

# A cached corpus watches at least so many of the rows that it gave out last.
_LEAST_WATCHED = 1024


def is_cell(address: Address) -> bool:
    """Whether a sentence keeps what is assigned there in its `values`, and not as an attribute."""
    return isinstance(address, int) or address.startswith('<')


class AssignedColumn(NamedTuple):
    """The edits, or the predictions, at one address. Among some rows, number `where[i]` has `cells[i]`."""

    address: Address
    are_edits: bool
    where: Array
    cells: list[Any]
    # How each was assigned. They may lack the values.
    records: list[Assigned]


class Overlay:
    """Maps an address and a row to an edit, which later builds serve, or to a prediction, which is only written.

    Predictions would fill the memory of a cached corpus, so each of its batches holds them in an overlay of its own.
    """

    def __init__(self, is_cached: bool = False) -> None:
        self.is_cached = is_cached
        self.edits: dict[Address, dict[int, Assigned]] = {}
        self.predictions: dict[Address, Predictions] = {}
        self.n_edits: Counter[Address] = Counter()
        # A flag for each row whose prediction was left to a batch's overlay.
        self.on_batches: dict[Address, bytearray] = {}
        # By field, the row and the ids that were last put in a sentence's `fields`.
        self.own_ids: dict[str, tuple[int, Any]] = {}
        self.watches: dict[int, Watch] = {}
        # By row, the loans under which batches have given out its sentence.
        self.loans: dict[int, set[Loan]] = {}
        # For a batch's overlay, that of its corpus.
        self.parent: Overlay | None = None
        self._most_watches = 2 * _LEAST_WATCHED

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), 'loans': {}}

    def for_batch(self) -> Overlay:
        """In memory this one, and otherwise one that shares all but its predictions."""
        if not self.is_cached:
            return self
        child = copy.copy(self)
        child.parent = self
        child.predictions = {}
        child.watches = {}
        return child

    def assign(
        self, row: int, address: Address, value: Any, is_prediction: bool, name: str = '', replaced: Any = ABSENT
    ) -> None:
        """`name` is the field to which the value was assigned, if any."""
        if is_cell(address) and (row in self.watches or not is_prediction):
            self.settle([row])
            self.watch(row, {}).note(address, value)
        self._record(row, address, value, is_prediction, name, replaced)

    def predict(self, rows: Sequence[int], slot: int, values: Iterable[Any], name: str) -> None:
        """Assign a column of predictions to the field `name` of a format's sentences."""
        (self.parent or self).settle(rows)
        predictions = self.predictions.setdefault(slot, Predictions())
        cells = predictions.cells
        records = predictions.records
        shared = Assigned(None, self.n_edits.total(), time.time_ns(), {name: None}, is_shared=True)
        try:
            for row, value in zip(rows, values, strict=True):
                if row in self.watches or (row in records and records[row].by_field.keys() != {name}):
                    self.assign(row, slot, value, is_prediction=True, name=name)
                else:
                    cells[row] = value
                    records[row] = shared
        finally:
            self._flag(slot, [row for row in rows if row in records])

    def confine(self, row: int, slot: int, place: int, earlier: Assigned | None) -> None:
        """Note that a cell's new prediction is only for one place of its last axis, beside the `earlier` ones."""
        if earlier is None or earlier.places is not None:
            places = frozenset([place]).union((earlier and earlier.places) or ())
            self.predictions[slot][row] = self.predictions[slot][row]._replace(places=places)

    def latest(self, row: int, address: Address) -> Assigned | None:
        if self._is_predicted(row, address):
            return self.predictions[address][row]
        return self.edits.get(address, {}).get(row)

    def edited(self, row: int) -> dict[Address, Assigned]:
        return {address: by_row[row] for address, by_row in self.edits.items() if row in by_row}

    def predicted(self, row: int) -> dict[Address, Assigned]:
        return {at: by_row[row] for at, by_row in self.predictions.items() if self._is_predicted(row, at)}

    def assigned(self, row: int) -> dict[Address, Assigned]:
        """All that a sentence shows in place of its source, with what was changed in place."""
        self.settle([row])
        return self.edited(row) | self.predicted(row)

    def columns(self, rows: Sequence[int]) -> Iterator[AssignedColumn]:
        """What `assigned` gives for each of these rows, by address."""
        self.settle(rows)
        for address, edits in self.edits.items():
            if where := [n for n, row in enumerate(rows) if row in edits and not self._is_predicted(row, address)]:
                records = [edits[rows[n]] for n in where]
                yield AssignedColumn(address, True, np.array(where), [each.value for each in records], records)
        for address, predictions in self.predictions.items():
            where = [n for n, row in enumerate(rows) if row in predictions.records]
            if address in self.edits:
                where = [n for n in where if self._is_predicted(rows[n], address)]
            if where:
                cells = [predictions.cells[rows[n]] for n in where]
                records = [predictions.records[rows[n]] for n in where]
                yield AssignedColumn(address, False, np.array(where), cells, records)

    def addresses(self) -> set[Address]:
        """All that were assigned to, here or on a batch."""
        return {*self.edits, *self.predictions, *self.on_batches}

    def promote(self, address: Address, rows: Array) -> int:
        """Turn the predictions of some rows into edits, and return how many there were."""
        by_row = self.predictions.get(address)
        promoted = by_row.keys() & rows.tolist() if by_row else ()
        for row in promoted:
            prediction = self.predictions[address][row]
            self.assign(row, address, prediction.value, is_prediction=False)
            self.edits[address][row] = self.edits[address][row]._replace(by_field=prediction.by_field)
        return len(promoted)

    def is_on_batch(self, address: Address, rows: Array) -> bool:
        return bool(np.isin(rows, np.flatnonzero(np.frombuffer(bytes(self.on_batches.get(address, b'')), bool))).any())

    def shown(self, row: int, slot: Address, read: Callable[[], Any]) -> Any:
        """A cell of our own sentences. One that may be changed in place is watched, and stays the same object."""
        assigned = self.latest(row, slot)
        if assigned is not None:
            return assigned.value
        if row in self.watches and slot in self.watches[row].values:
            return self.watches[row].values[slot]
        value = read()
        if isinstance(value, list | dict):
            self.watch(row, {}).note(slot, value)
        return value

    def watch(self, row: int, values: Any) -> Watch:
        """The row's watch, which is on these `values` unless it had one."""
        if row not in self.watches:
            if self.is_cached and len(self.watches) >= self._most_watches:
                self._forget_unheld()
            self.watches[row] = Watch(values)
        return self.watches[row]

    def settle(self, rows: Iterable[int] | None = None) -> None:
        """Record what was changed in place in these rows, or in all."""
        for row in list(self.watches) if rows is None else filter(self.watches.__contains__, rows):
            watch = self.watches.get(row)
            for slot, value, before, is_same_object in watch.changes() if watch else ():
                is_prediction = self.is_lent(row) or (is_same_object and slot in self.predicted(row))
                edit = self.edits.get(slot, {}).get(row)
                if is_prediction and edit is not None and edit.value is value:
                    self.edits[slot][row] = edit._replace(value=before)
                self._record(row, slot, value, is_prediction, replaced=before)

    def is_lent(self, row: int) -> bool:
        """A batch's own overlay holds nothing but predictions, and needs no loan."""
        return self.parent is not None or row in self.loans

    def lend(self, row: int, loan: Loan) -> None:
        if self.parent is None:
            self.settle([row])
            loans = self.loans.setdefault(row, set())
            for other in loans - {loan}:
                other.n_changes += 1
            loans.add(loan)
            loan.rows.add((self, row))

    def take_back(self, row: int, loan: Loan | None = None) -> None:
        """End one of a row's loans, or all."""
        if row in self.loans:
            self.settle([row])
            loans = self.loans[row]
            for ended in loans & {loan} if loan else set(loans):
                ended.n_changes += 1
                loans.remove(ended)
            if not loans:
                del self.loans[row]

    def _is_predicted(self, row: int, address: Address) -> bool:
        """An edit cannot reach the overlays of batches to drop their predictions, so it outdates those."""
        prediction = self.predictions[address].records.get(row) if address in self.predictions else None
        edit = self.edits[address].get(row) if address in self.edits else None
        return prediction is not None and (edit is None or edit.time <= prediction.time)

    def _record(
        self, row: int, address: Address, value: Any, is_prediction: bool, name: str = '', replaced: Any = ABSENT
    ) -> None:
        by_row: MutableMapping[int, Assigned]
        if is_prediction:
            by_row = self.predictions.setdefault(address, Predictions())
        else:
            by_row = self.edits.setdefault(address, {})
            self.n_edits[address] += 1
            if row in self.predictions.get(address, ()):
                del self.predictions[address][row]
        earlier = by_row.get(row)
        by_field = {**(earlier.by_field if earlier else {}), name: value} if name else {}
        replaced = earlier.replaced if earlier else replaced
        by_row[row] = Assigned(value, self.n_edits.total(), time.time_ns(), by_field, replaced)
        self._flag(address, [row])

    def _flag(self, address: Address, rows: Sequence[int]) -> None:
        """Note whether the latest values of these rows are on a batch."""
        is_on_batch = self.parent is not None
        if rows and (is_on_batch or address in self.on_batches):
            flags = self.on_batches.setdefault(address, bytearray())
            flags += bytes(max(max(rows) + 1 - len(flags), 0))
            for row in rows:
                flags[row] = is_on_batch

    def _forget_unheld(self) -> None:
        """So that going through a cached corpus takes bounded memory."""
        for row in list(self.watches)[:-_LEAST_WATCHED]:
            self.settle([row])
            if not self.watches[row].is_held():
                del self.watches[row]
        self._most_watches = 2 * len(self.watches)


class Loan:
    """Until it ends, what is assigned to the `rows` that batches have lent is a prediction."""

    def __init__(self) -> None:
        self.rows: set[tuple[Overlay, int]] = set()
        # Grows when one of them is taken back or also lent by another, so that a batch knows to lend it again.
        self.n_changes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Loan, ()

    def end(self) -> None:
        while self.rows:
            overlay, row = self.rows.pop()
            overlay.take_back(row, self)


class HasIds(Protocol):
    def columns_of(self, member: int) -> Mapping[str, Column]: ...


class Link(MutableMapping[str, Any]):
    """A sentence's `fields`: its row of the ids of the `holder`, which is the dataset or build that gave it out last.

    The sentence is at `position` there, and in that `member`. `own` are the ids that were put here.
    """

    holder: HasIds | None = None
    member = 0

    def __init__(self, overlay: Overlay, row: int) -> None:
        self.overlay = overlay
        self.row = self.position = row
        self.own: dict[str, Any] = {}

    def __repr__(self) -> str:
        return repr(dict(self))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), 'holder': None}

    def __getitem__(self, name: str) -> Any:
        return self.own[name] if name in self.own else self.columns[name].value(self.row)

    def __setitem__(self, name: str, ids: Any) -> None:
        self.own[name] = ids
        self.overlay.own_ids[name] = self.row, ids

    def __delitem__(self, name: str) -> None:
        del self.own[name]

    def __contains__(self, name: object) -> bool:
        return name in self.own or name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter({**self.columns, **self.own})

    def __len__(self) -> int:
        return len({**self.columns, **self.own})

    @property
    def columns(self) -> Mapping[str, Column]:
        return {} if self.holder is None else self.holder.columns_of(self.member)

    def assign(self, address: Address, value: Any, name: str = '', replaced: Any = ABSENT) -> None:
        self.overlay.assign(self.row, address, value, self.overlay.is_lent(self.row), name, replaced)

    def hand_over(self, holder: HasIds, member: int, position: int) -> None:
        self.holder = holder
        self.member = member
        self.position = position
