"""Lists that record a change made in place. A cached corpus makes each sentence anew, and would lose it."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from bucketdata.transforms.edits import RowFields

_CHANGING = '__setitem__ __delitem__ __iadd__ __imul__ append extend insert pop remove clear reverse sort'


class _Watched(list[Any]):
    """Calls `on_change` with itself after each change. A copy or a pickle of it is a plain list."""

    def __init__(self, items: Iterable[Any], on_change: Callable[[list[Any]], None]) -> None:
        super().__init__(items)
        self.on_change = on_change

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)


def _reporting(name: str) -> Callable[..., Any]:
    def method(self: _Watched, *args: Any, **kwargs: Any) -> Any:
        result = getattr(list, name)(self, *args, **kwargs)
        self.on_change(self)
        return result

    return method


for _name in _CHANGING.split():
    setattr(_Watched, _name, _reporting(_name))


def watched_values(values: list[Any], home: RowFields) -> list[Any]:
    """A sentence's `values`, which record `values[0] = x` and `values[0][1] = x` through `home`."""
    cells = [
        _Watched(cell, partial(_record, home, slot)) if type(cell) is list else cell for slot, cell in enumerate(values)
    ]
    return _Watched(cells, partial(_record, home, 'values'))


def _record(home: RowFields, key: int | str, value: list[Any]) -> None:
    home.record(key, [list(item) if type(item) is _Watched else item for item in value])
