"""Finds and moves the tensors inside whatever a loader yields."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch

from bucketdata.columns.arrays import Array

_LEAVES = frozenset({str, int, float, bool, bytes, type(None)})


def default_device(device: torch.device | str | int | None = None) -> torch.device:
    """The current CUDA device is per thread, so a bare 'cuda' gets its index here, on the caller's."""
    chosen = torch.device(('cuda' if torch.cuda.is_available() else 'cpu') if device is None else device)
    if chosen.type != 'cuda':
        return chosen
    if not torch.cuda.is_available():
        raise ValueError(f"device={device!r} was asked for, but CUDA is not available. Leave it out, or pass 'cpu'.")
    return chosen if chosen.index is not None else torch.device('cuda', torch.cuda.current_device())


def widen(array: Array, dtype: np.dtype[Any]) -> torch.Tensor:
    """Always a copy, so that no batch is a view of a column."""
    return torch.from_numpy(array.astype(dtype, order='C'))


def map_tensors(item: Any, on_tensor: Callable[[torch.Tensor], Any], on_object: Callable[[Any], Any]) -> Any:
    """A like container with new tensors. `on_object` gets whatever has a `to` method of its own."""
    if type(item) in _LEAVES:
        return item
    if isinstance(item, torch.Tensor):
        return on_tensor(item)
    if hasattr(type(item), 'to'):
        return on_object(item)

    def convert(value: Any) -> Any:
        return map_tensors(value, on_tensor, on_object)

    if isinstance(item, Mapping):
        mapping = copy.copy(item) if isinstance(item, MutableMapping) else {}
        mapping.update({key: convert(value) for key, value in item.items()})
        return mapping
    if type(item) in (list, tuple):
        return item if _LEAVES.issuperset(map(type, item)) else type(item)(map(convert, item))
    if isinstance(item, tuple) and hasattr(item, '_make'):
        return item._make(map(convert, item))
    if is_dataclass(item) and not isinstance(item, type):
        twin = copy.copy(item)
        for field in fields(item):
            object.__setattr__(twin, field.name, convert(getattr(item, field.name)))
        return twin
    return item


def move(item: Any, device: torch.device | str | int, non_blocking: bool = False, pin: bool = False) -> Any:
    """With `pin`, tensors on the CPU go through pinned memory, or stay there if the device is the CPU."""

    def on_tensor(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.pin_memory() if pin and tensor.is_cpu else tensor
        return tensor.to(device, non_blocking=non_blocking and tensor.is_cpu)

    def on_object(value: Any) -> Any:
        if hasattr(type(value), '_map_tensors'):
            return value._map_tensors(on_tensor, on_object)
        value = value.pin_memory() if pin and hasattr(value, 'pin_memory') else value
        try:
            moved = value.to(device, non_blocking=non_blocking)
        except TypeError:
            moved = value.to(device)
        return value if moved is None else moved

    return map_tensors(item, on_tensor, on_object)


def tensors_in(item: Any, seen: set[int] | None = None) -> Iterator[torch.Tensor]:
    """Every tensor that `move` may have put on a device."""
    seen = set() if seen is None else seen
    if isinstance(item, torch.Tensor):
        yield item
    elif type(item) not in _LEAVES and id(item) not in seen:
        seen.add(id(item))
        if hasattr(type(item), '_movable'):
            children = item._movable()
        elif isinstance(item, Mapping):
            children = item.values()
        elif isinstance(item, list | tuple):
            children = item
        elif hasattr(type(item), 'to') or is_dataclass(item):
            slots = [name for kind in type(item).__mro__ for name in getattr(kind, '__slots__', ())]
            children = [*getattr(item, '__dict__', {}).values(), *(getattr(item, name, None) for name in slots)]
        else:
            children = ()
        for child in children:
            yield from tensors_in(child, seen)
