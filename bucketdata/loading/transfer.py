"""Brings batches to a device. On CUDA, copies run on a side stream while the model computes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bucketdata.columns.arrays import Array
from bucketdata.loading.tensors import move, tensors_in, widen


class Transfer:
    """`send` runs on the prefetch thread, and `receive` on the consumer's."""

    def __init__(self, device: torch.device, pin: bool, non_blocking: bool = True) -> None:
        self.device, self._pin, self._non_blocking = device, pin and torch.cuda.is_available(), non_blocking

    def widen(self, array: Array, dtype: np.dtype[Any]) -> torch.Tensor:
        """A narrow array as a tensor of its true type."""
        return widen(array, dtype)

    def send(self, make: Callable[[], Any]) -> tuple[Any, Any]:
        """The item on the device, and what `receive` must wait for."""
        item = make()
        if self.device.type != 'cpu' or self._pin:
            item = move(item, self.device, self._non_blocking, self._pin)
        return item, None

    def receive(self, item: Any, event: Any) -> Any:
        return item


class CudaTransfer(Transfer):
    def __init__(self, device: torch.device, pin: bool, non_blocking: bool = True) -> None:
        super().__init__(device, pin, non_blocking)
        self._stream = torch.cuda.Stream(device)

    def widen(self, array: Array, dtype: np.dtype[Any]) -> torch.Tensor:
        # A fresh pinned block for each copy: torch's host allocator does not reuse one until its copy is done.
        host = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=self._pin)
        np.copyto(host.numpy(), array)
        return host.to(self.device, non_blocking=self._non_blocking).to(getattr(torch, dtype.name))

    def send(self, make: Callable[[], Any]) -> tuple[Any, Any]:
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            item = move(make(), self.device, self._non_blocking, self._pin)
            event = torch.cuda.Event()
            event.record(self._stream)
        return item, event

    def receive(self, item: Any, event: Any) -> Any:
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(event)
        # The allocator knows only the side stream, and would reuse this memory while the model still reads it.
        for tensor in tensors_in(item):
            if tensor.device == self.device:
                tensor.record_stream(stream)
        return item


class Transfers:
    """A loader's transfers: one, with its stream, for each device that it is used on."""

    def __init__(self) -> None:
        self._made: dict[tuple[torch.device, bool, bool], Transfer] = {}

    def __reduce__(self) -> tuple[type[Transfers], tuple[()]]:
        return Transfers, ()

    def to(self, device: torch.device, pin: bool, non_blocking: bool = True) -> Transfer:
        key = device, pin, non_blocking
        if key not in self._made:
            self._made[key] = (CudaTransfer if device.type == 'cuda' else Transfer)(*key)
        return self._made[key]
