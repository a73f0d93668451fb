"""A list that is filled when it is first used."""

from collections.abc import Callable, Iterable
from typing import Any

from torch.utils._pytree import register_pytree_node

_USES = '__contains__ __delitem__ __eq__ __ge__ __getitem__ __gt__ __iadd__ __imul__ __iter__ __le__ __len__ __lt__'
_USES += ' __add__ __mul__ __ne__ __repr__ __reversed__ __rmul__ __setitem__'
_USES += ' append clear copy count extend index insert pop remove reverse sort'


class Deferred(list[Any]):
    """Holds what `make` returns. A copy or a pickle of it is a plain list."""

    def __init__(self, make: Callable[[], list[Any]] | Iterable[Any] = ()) -> None:
        # Code that rebuilds a container of the same type passes the items.
        super().__init__(() if callable(make) else make)
        self._make = make if callable(make) else None

    def __radd__(self, other: object) -> Any:
        self._fill()  # The other list now adds it as any list, also in place.
        return NotImplemented

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)

    def _fill(self) -> None:
        if self._make is not None:
            list.extend(self, self._make())
            self._make = None


def _after_filling(name: str) -> Callable[..., Any]:
    def method(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Deferred):
                argument._fill()
        return getattr(list, name)(*arguments, **options)

    return method


for _name in _USES.split():
    setattr(Deferred, _name, _after_filling(_name))
# torch's `tree_map` goes by the exact type.
register_pytree_node(Deferred, lambda items: (list(items), None), lambda items, _: list(items))
