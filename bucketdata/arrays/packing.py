"""`Packing`: where the sentences of a packed batch lie."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from bucketdata.arrays.ragged import Array, narrowest, offsets_of, spread
from bucketdata.arrays.tensors import HoldsTensors, OnObject, OnTensor, Widen


class Packing(HoldsTensors):
    """Says which of the T tokens of a packed batch belong to which of its B sentences. Any padding comes last.

    Attributes:
        offsets: int32 `[B + 1]`. Sentence `b` is `offsets[b]:offsets[b + 1]`. Attention kernels call it `cu_seqlens`.
        positions: `[T]`, each token's place in its sentence, and 0 for padding.
        segments: `[T]`, each token's sentence, and B for padding.
        longest: The longest sentence's length.
        n_tokens: The tokens without the padding.
    """

    def __init__(self, tensors: tuple[torch.Tensor, ...], lengths: Array, fields: Mapping[str, Packing | None]) -> None:
        self.offsets, self.positions, self.segments = tensors
        self.longest = int(lengths.max(initial=0))
        self.n_tokens = int(lengths.sum())
        # These stay on the host, so that nobody need wait for the device to learn them.
        self._lengths = lengths
        # Each packed field's own, or `None` where that is this one.
        self._fields = fields

    def __repr__(self) -> str:
        return f'Packing({len(self.offsets) - 1} sentences, {self.n_tokens} of {len(self.segments)} tokens)'

    def of(self, name: str) -> Packing:
        """Return the packing of a field that has other lengths than `batch.lens`, such as a translation's target."""
        if name not in self._fields:
            raise ValueError(f'{name!r} is not among the packed fields, {list(self._fields)}.')
        return self._fields[name] or self

    def unpack(self, x: torch.Tensor, padding: float = 0) -> torch.Tensor:
        """Turn `[T, ...]`, with or without its padding, into a row for each sentence: `[B, longest, ...]`."""
        if x.shape[:1] not in (self.segments.shape, (self.n_tokens,)):
            raise ValueError(
                f'unpack takes [T, ...], and T is {len(self.segments)} here; got {list(x.shape)}. Squeeze a leading '
                '1. For a field with lengths of its own, use batch.packing.of(name).'
            )
        places = self.offsets[:-1, None] + torch.arange(self.longest, device=self.offsets.device)
        is_padding = (places >= self.offsets[1:, None]).view(*places.shape, *[1] * (x.dim() - 1))
        return x[places.clamp(max=len(x) - 1)].masked_fill(is_padding, padding)

    def _mapped(self, on_tensor: OnTensor, on_object: OnObject) -> Packing:
        tensors = tuple(map(on_tensor, (self.offsets, self.positions, self.segments)))
        fields = {name: own and own._mapped(on_tensor, on_object) for name, own in self._fields.items()}
        return Packing(tensors, self._lengths, fields)


def packing_of(lengths: Array, size: int, widen: Widen, fields: Mapping[str, Packing | None] | None = None) -> Packing:
    """Of sentences with these lengths, padded to `size` tokens."""
    offsets = offsets_of(lengths)
    longest = int(lengths.max(initial=0))
    n_tokens = int(offsets[-1])
    int64 = np.dtype(np.int64)
    positions = np.zeros(size, narrowest(0, longest))
    positions[:n_tokens] = spread(0, lengths)
    numbers = np.arange(len(offsets), dtype=narrowest(0, len(lengths)))
    segments = np.repeat(numbers, np.append(lengths, size - n_tokens))
    tensors = widen(offsets.astype(np.int32), np.dtype(np.int32)), widen(positions, int64), widen(segments, int64)
    return Packing(tensors, lengths.astype(np.int64), fields or {})
