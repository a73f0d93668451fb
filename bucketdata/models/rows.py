"""`PackedRows`: the rows of a packed batch, as our attention function needs them."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from bucketdata.arrays.packing import Packing
from bucketdata.arrays.ragged import Array, offsets_of, spread

# What one more call of the attention costs, in pairs of a query and a key.
_CALL_COST = {'cpu': 3_000, 'other': 500_000}


class Groups(NamedTuple):
    """Rows of like length, padded to one. Each has its `shape`, and `[rows, 1, 1, length]` that marks its real keys.

    A *slot* is a place in the groups, end to end. `places` has each slot's place in the packed row, and `slots` is the
    reverse. A slot of padding repeats its row's last place.
    """

    shapes: list[tuple[int, int]]
    are_real: list[torch.Tensor | None]
    places: torch.Tensor
    slots: torch.Tensor


class PackedRows:
    """The batch's padding is one more row. All this is worked out once for a batch, and serves every layer."""

    def __init__(self, lengths: Array, offsets: torch.Tensor) -> None:
        self.lengths = lengths
        self.offsets = offsets
        self.longest = int(lengths.max())

    @staticmethod
    def of(packing: Packing) -> PackedRows:
        size = len(packing.segments)
        if size == packing.n_tokens:
            return PackedRows(packing._lengths, packing.offsets)
        lengths = np.append(packing._lengths, size - packing.n_tokens)
        return PackedRows(lengths, torch.nn.functional.pad(packing.offsets, (0, 1), value=size))

    @cached_property
    def groups(self) -> Groups:
        device = self.offsets.device
        order = np.argsort(-self.lengths, kind='stable')[: np.count_nonzero(self.lengths)]
        lengths = self.lengths[order]
        shapes = _group_shapes(lengths, _CALL_COST['cpu' if device.type == 'cpu' else 'other'])
        widths = np.repeat([width for _, width in shapes], [n_rows for n_rows, _ in shapes])
        columns = spread(0, widths)
        lasts = (lengths - 1).repeat(widths)
        places = offsets_of(self.lengths)[order].repeat(widths) + np.minimum(columns, lasts)
        is_real = columns <= lasts
        slots = np.empty(self.lengths.sum(), np.int64)
        slots[places[is_real]] = np.flatnonzero(is_real)
        are_real = [
            None if own.all() else torch.from_numpy(own).view(n_rows, 1, 1, width).to(device)
            for own, (n_rows, width) in zip(np.split(is_real, np.prod(shapes, 1).cumsum()[:-1]), shapes, strict=True)
        ]
        return Groups(shapes, are_real, torch.from_numpy(places).to(device), torch.from_numpy(slots).to(device))


def _group_shapes(lengths: Array, call_cost: int) -> list[tuple[int, int]]:
    """For descending lengths. A group ends once its padding would cost more than another call."""
    shapes: list[tuple[int, int]] = []
    waste = 0
    distinct, counts = np.unique(lengths, return_counts=True)
    for length, count in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        n_rows, width = shapes[-1] if shapes else (0, 0)
        waste += count * (width**2 - length**2)
        if n_rows and waste <= call_cost:
            shapes[-1] = n_rows + count, width
        else:
            shapes.append((count, length))
            waste = 0
    return shapes


def as_mask(packing: Packing) -> torch.Tensor:
    """The rows in the guise of an attention mask, since that is the one argument that every model hands to its layers.

    It is `[1, 1, T, 2]`, with each place's row and position. Another attention function fails on that shape.
    """
    mask = torch.stack([packing.segments, packing.positions], dim=1)[None, None]
    vars(mask)['rows'] = PackedRows.of(packing)
    return mask


def rows_in(mask: torch.Tensor) -> PackedRows:
    """The reverse of `as_mask`."""
    if 'rows' not in vars(mask):
        # This is a copy, such as reentrant checkpointing makes.
        lengths = mask[0, 0, :, 0].bincount().numpy(force=True)
        offsets = torch.tensor(offsets_of(lengths), dtype=torch.int32, device=mask.device)
        vars(mask)['rows'] = PackedRows(lengths, offsets)
    rows: PackedRows = vars(mask)['rows']
    return rows
