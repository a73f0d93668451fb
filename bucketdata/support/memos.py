"""Memos: dicts that a user's code fills as it runs. What they gain must not change that code's fingerprint."""

from itertools import islice
from typing import Any

_ENTRIES_COMPARED = 32
# By a memo's id: its size before it grew, and marks of the first entries that it gained. A dict cannot be referred to
# weakly, and a strong reference would keep it for ever. So the marks tell it from a later dict that has the same id.
_memos: dict[int, tuple[int, list[tuple[int, int, int]]]] = {}


def note_memo(mapping: dict[Any, Any], size_before: int) -> None:
    if size_before_use(mapping) is None:
        _memos[id(mapping)] = size_before, _marks(mapping, size_before, _ENTRIES_COMPARED)


def size_before_use(mapping: dict[Any, Any]) -> int | None:
    """A memo's size before it grew, or `None` for a dict that is not known to be one."""
    size, marks = _memos.get(id(mapping), (0, []))
    if marks and _marks(mapping, size, len(marks)) == marks:
        return size
    _memos.pop(id(mapping), None)
    return None


def _marks(mapping: dict[Any, Any], start: int, count: int) -> list[tuple[int, int, int]]:
    entries = islice(dict.items(mapping), start, start + count)
    return [(id(key), hash(key), id(type(value))) for key, value in entries]
