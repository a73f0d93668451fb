"""Finds out what was changed in place in the lists, charts and trees that a corpus has given out."""

import copy
import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_SCALARS = frozenset({str, int, float, bool, type(None)})


class Watch:
    """One row's `values` by slot: a user's own list of them, or a dict of the cells that can be changed."""

    def __init__(self, values: Any) -> None:
        self.values = values
        self._before = {slot: (values[slot], snapshot(values[slot])) for slot in self._slots()}

    def note(self, slot: Any, value: Any) -> None:
        """Watch this value from now on."""
        put(self.values, slot, value)
        self._before[slot] = value, snapshot(value)

    def changes(self) -> Iterator[tuple[int, Any, Any, bool]]:
        """Each slot that has changed since the last call, its value, that before, and whether it is the same object."""
        for slot in self._slots():
            value = self.values[slot]
            held, before = self._before.get(slot, (None, None))
            if value is not before and outline(value) != outline(before):
                self.note(slot, value)
                yield slot, value, before, value is held

    def is_held(self) -> bool:
        """Whether anybody else has the values, or one of them, and so could still change it."""
        return any(map(operator.gt, self._n_references(), _UNHELD))

    def _n_references(self) -> tuple[int, int]:
        cells = (self.values[slot] for slot in self._slots())
        counts = [sys.getrefcount(cell) for cell in cells if isinstance(cell, list | dict)]
        return sys.getrefcount(self.values), max(counts, default=0)

    def _slots(self) -> Iterable[int]:
        return list(self.values) if isinstance(self.values, dict) else range(len(self.values))


def put(values: Any, slot: Any, value: Any) -> None:
    """A user's list of values may be shorter than the slots."""
    if isinstance(values, list):
        values += [None] * (slot + 1 - len(values))
    values[slot] = value


def snapshot(value: Any) -> Any:
    """A copy of the lists, dicts and trees in a value. All else is shared."""
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: snapshot(item) for key, item in value.items()})
        return twin
    if type(value) is tuple and not _SCALARS.issuperset(map(type, value)):
        return tuple(map(snapshot, value))
    if not isinstance(value, list):
        return value
    items = list(value) if _SCALARS.issuperset(map(type, value)) else list(map(snapshot, value))
    if type(value) is list:
        return items
    tree = list.__new__(type(value))
    list.extend(tree, items)
    getattr(tree, '__dict__', {}).update(getattr(value, '__dict__', {}))
    return tree


def outline(value: Any) -> Any:
    """Equal for values with the same content. Objects that are no containers count by their identity."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = list(value) if _SCALARS.issuperset(map(type, value)) else list(map(outline, value))
        return getattr(value, '_label', None), items  # A tree has one.
    return value if type(value) in _SCALARS else id(value)


_UNHELD = Watch([[]])._n_references()
