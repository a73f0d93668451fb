"""How arrays become tensors, and our own containers of those."""

from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeVar

import numpy as np
import torch

from bucketdata.arrays.gather import Run
from bucketdata.arrays.ragged import Array

OnTensor = Callable[[torch.Tensor], Any]
OnObject = Callable[[Any], Any]
Holder = TypeVar('Holder', bound='HoldsTensors')


class HoldsTensors:
    """Its tensors can be moved without running any of the user's code."""

    def to(self: Holder, device: torch.device | str | int, non_blocking: bool = False) -> Holder:
        """Return a copy with its tensors on `device`."""
        # Only CUDA keeps the source of such a copy alive.
        non_blocking = non_blocking and torch.device(device).type == 'cuda'
        moved: Holder = self._mapped(lambda tensor: tensor.to(device, non_blocking=non_blocking), lambda other: other)
        return moved

    def _mapped(self, on_tensor: OnTensor, on_object: OnObject) -> Any:
        raise NotImplementedError


class Widen:
    """Makes tensors of narrow arrays. Always copies, so that no batch is a view of a column."""

    def __call__(self, array: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> torch.Tensor:
        return torch.from_numpy(array.astype(dtype, order='C'))

    def runs(self, array: Array, dtype: np.dtype[Any], runs: Sequence[Run]) -> list[torch.Tensor]:
        """A tensor of each run, in its shape. To torch each has a storage of its own, and is saved alone."""
        wide = array.astype(dtype, order='C')
        return [torch.from_numpy(wide[run].reshape(shape)) for run, shape in runs]


def as_lists(value: Any) -> Any:
    """Tensors and arrays as lists and numbers, also inside a list or a dict. A tree stays a tree."""
    if type(value) is dict:
        return {key: as_lists(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and not hasattr(value, 'label'):
        return list(value) if {str, int}.issuperset(map(type, value)) else list(map(as_lists, value))
    if isinstance(value, str):
        # A subclass's own `__str__`, such as an `Enum`'s, need not give its characters.
        return str.__str__(value)
    if isinstance(value, Enum) and isinstance(value, int):
        return int(value)
    return value.tolist() if hasattr(value, 'tolist') else value


def unshared(value: Any) -> Any:
    """A copy of a tensor or an array, whose memory its owner may fill anew. Anything else as it is."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
