"""Attention over packed rows where no kernel does that: rows of like length are padded and attended together."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.models.reach import Reach, additive

# What one more group costs, in pairs of a query and a key.
_CPU_GROUP_COST = 10_000
_DEVICE_GROUP_COST = 500_000


class Groups:
    """Moves a packed batch into a few padded groups, attends within each, and moves the result back.

    A *place* is an index into the packed batch, flattened to `[T * heads]`. A *slot* is an index into all the groups,
    flattened and laid end to end. A group is `[runs, width]` slots, where a *run* is one head of one row. A run that is
    shorter than its group repeats its last piece as padding.
    """

    def __init__(self, lengths: Array, n_heads: int, device: torch.device) -> None:
        order = np.argsort(-lengths, kind='stable')[: np.count_nonzero(lengths)]
        cost = _CPU_GROUP_COST if device.type == 'cpu' else _DEVICE_GROUP_COST
        self._shapes = [(n_rows * n_heads, width) for n_rows, width in _grouped(lengths[order], cost)]
        self._sizes = [n_runs * width for n_runs, width in self._shapes]
        n_runs, widths = zip(*self._shapes, strict=True)
        runs = np.repeat(widths, n_runs)
        # For each slot: its column in its run, the run's last real column, and the place where the run starts.
        columns = spread(0, runs)
        lasts = (lengths[order] - 1).repeat(n_heads).repeat(runs)
        firsts = (offsets_of(lengths)[order, None] * n_heads + np.arange(n_heads)).ravel().repeat(runs)
        places = firsts + np.minimum(columns, lasts) * n_heads
        is_real = columns <= lasts
        slots = np.empty(lengths.sum() * n_heads, np.int64)
        slots[places[is_real]] = np.flatnonzero(is_real)
        self._places = torch.from_numpy(places).to(device)
        self._slots = torch.from_numpy(slots).to(device)
        self._is_real = torch.from_numpy(is_real).to(device)
        self._biases: dict[tuple[Reach, torch.dtype], list[torch.Tensor]] = {}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, reach: Reach, dropout: float, scale: float
    ) -> torch.Tensor:
        """Takes and gives `[T, heads, width]`."""
        if (n_sharing := query.shape[1] // key.shape[1]) > 1:
            key, value = (each.repeat_interleave(n_sharing, dim=1) for each in (key, value))
        groups = zip(*map(self._gathered, (query, key, value)), strict=True)
        # On the CPU torch has no fused attention with dropout, and its fallback draws random numbers slowly.
        attend = _spelled_out if dropout and query.is_cpu else _fused
        biases: list[Any] = [None] * len(self._shapes)
        if attend is _spelled_out or reach != Reach(is_causal=True):
            biases = self._biases_for(reach, query.dtype)
        outputs = [attend(group, bias, dropout, scale) for group, bias in zip(groups, biases, strict=True)]
        joined = torch.cat([output.flatten(0, 1) for output in outputs])
        return joined.index_select(0, self._slots).view(*query.shape[:2], -1)

    def _gathered(self, by_piece: torch.Tensor) -> list[torch.Tensor]:
        by_slot = _Gather.apply(by_piece.flatten(0, 1), self._places, self._slots)  # type: ignore[no-untyped-call]
        parts = by_slot.split(self._sizes)
        return [part.view(*shape, -1) for part, shape in zip(parts, self._shapes, strict=True)]

    def _biases_for(self, reach: Reach, dtype: torch.dtype) -> list[torch.Tensor]:
        """For each group, a very low number at the keys that a query must not see, and 0 at the others."""
        if (reach, dtype) not in self._biases:
            biases = []
            for is_real, (n_runs, width) in zip(self._is_real.split(self._sizes), self._shapes, strict=True):
                places = torch.arange(width, device=is_real.device)
                # Padding comes last, so a causal query never sees any.
                allowed = is_real.new_ones(1, 1, width) if reach.is_causal else is_real.view(n_runs, 1, width)
                biases.append(additive(reach.narrowed(allowed, places[:, None], places), dtype))
            self._biases[reach, dtype] = biases
        return self._biases[reach, dtype]


class _Gather(torch.autograd.Function):
    """`index_select` with a cheaper backward pass.

    Padding gets no gradient, so a place's gradient is just that of its one real slot, and nothing need be summed.
    """

    @staticmethod
    def forward(context: Any, by_place: torch.Tensor, places: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
        context.slots = slots
        return by_place.index_select(0, places)

    @staticmethod
    def backward(context: Any, by_slot: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return by_slot.index_select(0, context.slots), None, None


def _grouped(lengths: Array, group_cost: int) -> list[tuple[int, int]]:
    """Each group's number of rows and its width, for descending lengths.

    A group takes in shorter rows until its padding would cost more than a new group does.
    """
    groups: list[tuple[int, int]] = []
    waste = 0
    distinct, counts = np.unique(lengths, return_counts=True)
    for length, count in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        n_rows, width = groups[-1] if groups else (0, 0)
        waste += count * (width**2 - length**2)
        if n_rows and waste <= group_cost:
            groups[-1] = n_rows + count, width
        else:
            groups.append((count, length))
            waste = 0
    return groups


def _fused(group: tuple[torch.Tensor, ...], bias: torch.Tensor | None, dropout: float, scale: float) -> torch.Tensor:
    """Torch's own attention. Without a bias it is causal."""
    query, key, value = (each[:, None] for each in group)
    mask = None if bias is None else bias[:, None]
    return scaled_dot_product_attention(query, key, value, mask, dropout, mask is None, scale=scale).squeeze(1)


def _spelled_out(group: tuple[torch.Tensor, ...], bias: Any, dropout: float, scale: float) -> torch.Tensor:
    """Attention step by step, with a cheaper way to draw the dropout."""
    query, key, value = group
    weights = torch.baddbmm(bias, query, key.mT, alpha=scale).softmax(-1)
    # One draw of 64 bits serves four weights.
    draws = torch.empty(weights.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    is_kept = draws[: weights.numel()].view(weights.shape) >= min(round(dropout * 2**16), 2**16 - 1) - 2**15
    return torch.bmm(weights * is_kept.to(weights.dtype).mul_(1 / (1 - dropout) if dropout < 1 else 0), value)
