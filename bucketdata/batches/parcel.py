"""Sends all the arrays of a batch to a CUDA device as one pinned block, in one copy."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.gather import Run
from bucketdata.arrays.ragged import Array
from bucketdata.arrays.tensors import Widen

_ALIGNMENT = 16


class Parcel(Widen):
    """Hands out empty tensors on the device, which `dispatch` fills on `stream`. Nothing may read them before that."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream) -> None:
        self._device = device
        self._stream = stream
        self._arrays: list[Array] = []
        # For each array, its runs and the tensors that they are for.
        self._targets: list[list[tuple[slice, torch.Tensor]]] = []

    def __call__(self, array: Array, dtype: np.dtype[Any]) -> torch.Tensor:
        return self.runs(array, dtype, [(slice(None), array.shape)])[0]

    def runs(self, array: Array, dtype: np.dtype[Any], runs: Sequence[Run]) -> list[torch.Tensor]:
        with torch.cuda.stream(self._stream):
            tensors = [torch.empty(shape, dtype=getattr(torch, dtype.name), device=self._device) for _, shape in runs]
        self._arrays.append(np.atleast_1d(array))
        self._targets.append([(run, tensor) for (run, _), tensor in zip(runs, tensors, strict=True)])
        return tensors

    def dispatch(self, pin: bool, non_blocking: bool) -> list[torch.Tensor]:
        """Returns the tensors that were handed out since the last call."""
        arrays = self._arrays
        targets = self._targets
        self._arrays = []
        self._targets = []
        if not arrays:
            return []
        *starts, size = accumulate((array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays), initial=0)
        # A fresh block each time: torch's host allocator does not reuse one until its copy is done.
        host = torch.empty(size, dtype=torch.uint8, device='cpu', pin_memory=pin)
        for array, start in zip(arrays, starts, strict=True):
            np.copyto(host.numpy()[start : start + array.nbytes].view(array.dtype).reshape(array.shape), array)
        with torch.cuda.stream(self._stream):
            block = host.to(self._device, non_blocking=non_blocking)
            for array, start, own in zip(arrays, starts, targets, strict=True):
                narrow = block[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
                for run, tensor in own:
                    # Through `data`, so that this does not count as an edit of the tensor.
                    tensor.data.copy_(narrow[run].view(tensor.shape))
        return [tensor for own in targets for _, tensor in own]
