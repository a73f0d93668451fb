"""Lays a subword field's pieces end to end, without waiting for the device."""

import numpy as np
import torch

from bucketdata.arrays.ragged import Array


class OnHost:
    """The host's copy of a `tensor` on a device. Reading a size from the tensor itself would wait for the device."""

    def __init__(self, tensor: torch.Tensor, values: torch.Tensor | Array) -> None:
        self.tensor = tensor
        self._values = values
        self._changes = _changes_to(tensor)

    def values_of(self, tensor: torch.Tensor) -> Array | None:
        """`None` if the tensor was replaced or edited since."""
        if tensor is not self.tensor or _changes_to(tensor) != self._changes:
            return None
        return self._values.numpy(force=True) if isinstance(self._values, torch.Tensor) else self._values


def _changes_to(tensor: torch.Tensor) -> object:
    # An inference tensor does not count its changes, so it never passes for unchanged.
    return object() if tensor.is_inference() else tensor._version


def flatten_pieces(
    pieces: torch.Tensor, host: OnHost | None, pad: int, words: tuple[torch.Tensor, Array] | None, multiple: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`Batch.flatten` of [B, L, pieces]. `words` is the batch's mask and its lengths on the host, if they fit that."""
    places = torch.arange(pieces.shape[2], device=pieces.device)
    counts = (pieces.ne(pad) * (places + 1)).amax(2)
    if words is not None:
        counts = counts.maximum(words[0].long())  # A word may be spelled like the pad token.
    totals = counts.sum(1)
    values = None if host is None else host.values_of(pieces)
    longest = int(totals.max()) if values is None else _longest(values, pad, None if words is None else words[1])
    width = -(-longest // multiple) * multiple
    starts = counts.cumsum(1) - counts
    # Padding goes to one more column, which is cut off. Boolean indexing would wait too.
    columns = torch.where(places < counts[..., None], starts[..., None] + places, width)
    ids = pieces.new_full((len(pieces), width + 1), pad).scatter_(1, columns.flatten(1), pieces.flatten(1))
    attended = torch.arange(width, device=pieces.device) < totals[:, None]
    return ids[:, :width].contiguous(), attended.long(), starts * (counts > 0)


def _longest(pieces: Array, pad: int, lens: Array | None) -> int:
    counts = ((pieces != pad) * np.arange(1, pieces.shape[2] + 1, dtype=np.int32)).max(axis=2, initial=0)
    if lens is not None:
        counts = np.maximum(counts, np.arange(pieces.shape[1]) < lens[:, None])
    return int(counts.sum(axis=1).max(initial=0))
