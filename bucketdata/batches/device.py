"""Brings whatever a loader yields to a device. On CUDA, copies run on a side stream while the model computes."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any

import torch

from bucketdata.arrays.tensors import HoldsTensors, OnObject, OnTensor, Widen
from bucketdata.batches.parcel import Parcel
from bucketdata.support.checks import overrides

_LEAVES = frozenset({str, int, float, bool, bytes, type(None)})


class Transfer:
    """Moves one pass's items. `send` runs on the prefetch thread, and `receive` on the consumer's, which made this."""

    def __init__(self, device: torch.device, pin: bool, non_blocking: bool = True) -> None:
        self.device = device
        self.widen = Widen()
        self._non_blocking = non_blocking
        # Pinning makes a CUDA context, which a program that keeps to the CPU must not get.
        self._pin = pin and (device.type == 'cuda' or (device.type == 'cpu' and torch.cuda.is_initialized()))

    def send(self, make: Callable[[], Any]) -> tuple[Any, Any]:
        """The item on the device, and what `receive` must wait for."""
        item = make()
        if self.device.type != 'cpu' or self._pin:
            item = move(item, self.device, self._non_blocking, self._pin)
        return item, None

    def receive(self, item: Any, ticket: Any) -> Any:
        return item


class CudaTransfer(Transfer):
    """Only our own copies from the host run on the side stream. The user's code runs on the consumer's."""

    def __init__(self, device: torch.device, pin: bool, non_blocking: bool = True) -> None:
        super().__init__(device, pin, non_blocking)
        self._side = _side_stream(device)
        self._consumer = torch.cuda.current_stream(device)
        # What the side stream has made for the item at hand.
        self._copied: list[torch.Tensor] = []

    def send(self, make: Callable[[], Any]) -> tuple[Any, Any]:
        self.widen = self._parcel = Parcel(self.device, self._side)
        with torch.cuda.device(self.device), torch.cuda.stream(self._consumer):
            item = make()
            self._copied = self._parcel.dispatch(self._pin, self._non_blocking)
            # Batches that a worker or an op left on the CPU go as one block too.
            are_batches = type(item) is list and all(isinstance(each, HoldsTensors) for each in item)
            item = map_tensors(item, self._add_to_parcel if are_batches else self._move_tensor, self._move_object)
            self._copied += self._parcel.dispatch(self._pin, self._non_blocking)
            event = torch.cuda.Event()
            event.record(self._side)
        return item, (event, self._copied)

    def receive(self, item: Any, ticket: Any) -> Any:
        (event, copied) = ticket
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        if stream != self._consumer:
            stream.wait_stream(self._consumer)
        # The allocator knows only the side stream, and would reuse this memory while the model still reads it.
        for tensor in copied:
            tensor.record_stream(stream)
        return item

    def _add_to_parcel(self, tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and _is_dense(tensor) and not tensor.requires_grad
        if (
            not is_plain
            or not tensor.is_cpu
            or tensor.dtype not in (torch.int64, torch.int32, torch.float32, torch.bool)
        ):
            return self._move_tensor(tensor)
        array = tensor.numpy(force=True)
        return self._parcel(array, array.dtype)

    def _move_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        # `record_stream` takes only dense tensors, and a subclass may run code of its own.
        if not tensor.is_cpu or not _is_dense(tensor) or type(tensor) is not torch.Tensor:
            return tensor.to(self.device)
        # Memory that the user pinned may be written to again as soon as the next item is made.
        is_own = not tensor.is_pinned()
        host = tensor.pin_memory() if self._pin else tensor
        with torch.cuda.stream(self._side):
            self._copied.append(host.to(self.device, non_blocking=self._non_blocking and is_own))
        return self._copied[-1]

    def _move_object(self, value: Any) -> Any:
        return _moved_object(value, self.device, self._non_blocking, self._pin)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all passes to a device, so that they share the memory that is cached for it."""
    return torch.cuda.Stream(device)


def transfer_to(device: torch.device, pin: bool, non_blocking: bool = True) -> Transfer:
    return (CudaTransfer if device.type == 'cuda' else Transfer)(device, pin, non_blocking)


def check_device(device: torch.device | str | int) -> None:
    """Refuse CUDA if torch lacks it. The driver is not asked, since a forked process could then not use CUDA."""
    if torch.device(device).type == 'cuda' and not torch.backends.cuda.is_built():
        raise _no_cuda(device)


def default_device(device: torch.device | str | int | None = None) -> torch.device:
    """The current CUDA device is per thread, so a bare 'cuda' gets its index here, on the caller's."""
    chosen = torch.device(('cuda' if torch.cuda.is_available() else 'cpu') if device is None else device)
    if chosen.type != 'cuda':
        return chosen
    if not torch.cuda.is_available():
        raise _no_cuda(device)
    return chosen if chosen.index is not None else torch.device('cuda', torch.cuda.current_device())


def _no_cuda(device: object) -> ValueError:
    return ValueError(f"device={device!r} was asked for, but CUDA is not available. Leave it out, or pass 'cpu'.")


def on_cpu() -> AbstractContextManager[Any]:
    """Set aside a default device, which torch's own loader fails on and forked workers would inherit."""
    return nullcontext() if torch.get_default_device().type == 'cpu' else torch.device('cpu')


def map_tensors(item: Any, on_tensor: OnTensor, on_object: OnObject) -> Any:
    """A like container with new tensors. `on_object` gets whatever has a `to` method of its own."""
    if type(item) in _LEAVES:
        return item
    if isinstance(item, torch.Tensor):
        return on_tensor(item)
    if isinstance(item, HoldsTensors) and not overrides(item, 'to'):
        return item._mapped(on_tensor, on_object)
    # A `BatchEncoding` is a plain mapping to us. Its own `to` would change the user's object, and pin nothing.
    is_encoding = isinstance(item, Mapping) and type(item).__module__.startswith('transformers.')
    if hasattr(type(item), 'to') and not is_encoding:
        return on_object(item)

    def convert(value: Any) -> Any:
        return map_tensors(value, on_tensor, on_object)

    if isinstance(item, Mapping):
        mapping = copy.copy(item) if isinstance(item, MutableMapping) else {}
        mapping.update({key: convert(value) for key, value in item.items()})
        return mapping
    if type(item) in (list, tuple):
        return item if _LEAVES.issuperset(map(type, item)) else type(item)(map(convert, item))
    if _is_named_tuple(item):
        return item._make(map(convert, item))
    if is_dataclass(item) and not isinstance(item, type):
        twin = copy.copy(item)
        for field in fields(item):
            object.__setattr__(twin, field.name, convert(getattr(item, field.name)))
        return twin
    return item


def move(item: Any, device: torch.device | str | int, non_blocking: bool = False, pin: bool = False) -> Any:
    """With `pin`, tensors on the CPU go through pinned memory, or stay there if the device is the CPU."""
    # Only CUDA keeps the source of such a copy alive. MPS would read freed memory.
    non_blocking = non_blocking and torch.device(device).type == 'cuda'

    def on_tensor(tensor: torch.Tensor) -> torch.Tensor:
        return (pinned(tensor) if pin else tensor).to(device, non_blocking=non_blocking and tensor.is_cpu)

    return map_tensors(item, on_tensor, lambda value: _moved_object(value, device, non_blocking, pin))


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.pin_memory() if tensor.is_cpu and _is_dense(tensor) else tensor


def _moved_object(value: Any, device: torch.device | str | int, non_blocking: bool, pin: bool) -> Any:
    # A copy, since `to` may work in place, and a later pass would then find the user's data on the device.
    value = value if isinstance(value, HoldsTensors) else copy.copy(value)
    value = value.pin_memory() if pin and hasattr(value, 'pin_memory') else value
    try:
        moved = value.to(device, non_blocking=non_blocking)
    except TypeError:
        moved = value.to(device)
    return value if moved is None else moved


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_quantized


def _is_named_tuple(item: Any) -> bool:
    return isinstance(item, tuple) and hasattr(item, '_make')
