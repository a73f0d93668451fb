"""`PackedRows`: the rows of a packed batch, as our attention function needs them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from bucketdata.arrays.packing import Packing
from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.models.groups import Groups


class PackedRows:
    """The batch's padding is one more row. All this is worked out once for a batch, and serves every layer."""

    def __init__(self, lengths: Array, offsets: torch.Tensor) -> None:
        self.lengths = lengths
        self.offsets = offsets
        self.longest = int(lengths.max())
        self._groups: dict[int, Groups] = {}

    def groups(self, n_heads: int) -> Groups:
        if n_heads not in self._groups:
            self._groups[n_heads] = Groups(self.lengths, n_heads, self.offsets.device)
        return self._groups[n_heads]

    @staticmethod
    def of(packing: Packing) -> PackedRows:
        size = len(packing.segments)
        if size == packing.n_tokens:
            return PackedRows(packing._lengths, packing.offsets)
        lengths = np.append(packing._lengths, size - packing.n_tokens)
        return PackedRows(lengths, torch.nn.functional.pad(packing.offsets, (0, 1), value=size))


def as_mask(packing: Packing) -> torch.Tensor:
    """The rows in the guise of an attention mask, since that is the one argument that every model hands to its layers.

    It is `[1, 1, T, 2]`, with each place's row and position. Another attention function fails on that shape.
    """
    mask = torch.stack([packing.segments, packing.positions], dim=1)[None, None]
    vars(mask)['rows'] = PackedRows.of(packing)
    return mask


def is_rows(mask: Any) -> bool:
    """Whether `as_mask` made this."""
    return isinstance(mask, torch.Tensor) and mask.dtype == torch.int64 and mask.dim() == 4 and mask.shape[3] == 2


def rows_in(mask: torch.Tensor) -> PackedRows:
    """The reverse of `as_mask`."""
    if 'rows' not in vars(mask):
        # This is a copy, such as reentrant checkpointing makes.
        lengths = mask[0, 0, :, 0].bincount().numpy(force=True)
        offsets = torch.tensor(offsets_of(lengths), dtype=torch.int32, device=mask.device)
        vars(mask)['rows'] = PackedRows(lengths, offsets)
    rows: PackedRows = vars(mask)['rows']
    return rows
