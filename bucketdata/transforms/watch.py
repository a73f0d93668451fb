"""Finds out what was changed in place in the lists, charts and trees that a corpus has given out."""

import operator
import sys
from collections.abc import Iterable, Iterator
from typing import Any

_SCALARS = frozenset({str, int, float, bool, type(None)})


class Watch:
    """One row's `values` by slot: a user's own list of them, or a dict of the cells that can be changed."""

    is_lent = False

    def __init__(self, values: Any) -> None:
        self.values = values
        self._before = {slot: (values[slot], outline(values[slot])) for slot in self._slots()}

    def note(self, slot: int, value: Any) -> None:
        """Watch this value from now on."""
        put(self.values, slot, value)
        self._before[slot] = value, outline(value)

    def changes(self) -> Iterator[tuple[int, Any, Any]]:
        """Each slot that has changed since the last call, its value, and the object that it held before."""
        for slot in self._slots():
            value = self.values[slot]
            before, old_outline = self._before.get(slot, (None, None))
            if outline(value) != old_outline:
                self.note(slot, value)
                yield slot, value, before

    def is_held(self) -> bool:
        """Whether anybody else has the values, or one of them, and so could still change it."""
        return any(map(operator.gt, self._n_references(), _UNHELD))

    def _n_references(self) -> tuple[int, int]:
        cells = (self.values[slot] for slot in self._slots())
        counts = [sys.getrefcount(cell) for cell in cells if isinstance(cell, list | dict)]
        return sys.getrefcount(self.values), max(counts, default=0)

    def _slots(self) -> Iterable[int]:
        return list(self.values) if isinstance(self.values, dict) else range(len(self.values))


def put(values: Any, slot: int, value: Any) -> None:
    """A user's list of values may be shorter than the slots."""
    if isinstance(values, list):
        values += [None] * (slot + 1 - len(values))
    values[slot] = value


def outline(value: Any) -> Any:
    """Equal for values with the same content. Objects that are no containers count by their identity."""
    if isinstance(value, dict):
        return {key: outline(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = list(value) if _SCALARS.issuperset(map(type, value)) else list(map(outline, value))
        return getattr(value, '_label', None), items  # A tree has one.
    return value if type(value) in _SCALARS else id(value)


_UNHELD = Watch([[]])._n_references()
