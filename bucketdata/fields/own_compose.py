"""The batches of a field whose `compose` is overridden.

That `compose` is given only the real sentences. Any padding for `pad_to_multiple_of` is added to its result.
"""

import warnings
from collections.abc import Sized
from contextlib import suppress
from itertools import product
from typing import Any

import torch

from bucketdata.arrays.ids import Column
from bucketdata.arrays.taken import Taken
from bucketdata.fields.placing import Placed, Placing


class OwnCompose:
    """Wraps a kind. It makes the batches with the field's `compose`, and leaves all else to that kind."""

    is_packable = False
    has_pieces = False

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get('_kind'), name)

    def is_cheap(self, column: Column) -> bool:
        return False

    def place(self, ids: Taken, placing: Placing) -> Placed:
        return Placed([batch.values() for batch in ids.batches()])

    def assemble(self, placed: Placed, placing: Placing) -> list[Any]:
        return [self._composed(*pair, placing) for pair in zip(placed.items, placing.extras, strict=True)]

    def _composed(self, values: list[Any], extra: int, placing: Placing) -> Any:
        composed = self.field.compose(list(values))
        tensor = self.spelled_out(composed) if extra else None
        if not isinstance(tensor, torch.Tensor) or not all(isinstance(value, Sized) for value in values):
            return composed
        if tensor.shape[:2] != (len(values), max(map(len, values))):
            return composed
        padding = self._padding_in(tensor, values)
        if len(set(map(len, values))) == 1 and self.has_ids:
            # Rows of one length show no padding, so two other real sentences are composed.
            others = placing.whole().shortest_and_longest
            if len(others[0]) != len(others[1]):
                padding = self._padding_in(self.spelled_out(self.field.compose(list(others))), others)
            elif placing.all_lens.min() < placing.all_lens.max():
                return composed  # Its rows have a fixed width of their own.
        if padding is None:
            warnings.warn(
                f'pad_to_multiple_of cannot tell how the compose of field {self.field.name!r} pads, so that field is '
                'not rounded up. Round it up in that compose.',
                stacklevel=1,
            )
            return composed
        value, is_left = padding
        n_axes = 2 if self.is_chart else 1
        amounts = (0, 0) * (tensor.dim() - 1 - n_axes) + ((extra, 0) if is_left else (0, extra)) * n_axes
        return self.spelled_like(composed, torch.nn.functional.pad(tensor, amounts, value=value))

    def _padding_in(self, tensor: torch.Tensor, values: list[Any]) -> tuple[Any, bool] | None:
        """The value with which the shortest row was padded, and whether on the left. The rows may be in any order."""
        n_short = sum(len(value) < tensor.shape[1] for value in values)
        with suppress(TypeError, ValueError):  # Values that are no numbers cannot be found in the tensor.
            shortest = torch.as_tensor(min(values, key=len), device=tensor.device)
            for row, is_left in product(tensor, (False, True)) if n_short else ():
                corner = row[tuple(slice(-side or None, None) if is_left else slice(side) for side in shortest.shape)]
                rest = (row[: len(row) - len(shortest)] if is_left else row[len(shortest) :]).unique()
                if len(rest) == 1 and corner.shape == shortest.shape and (corner == shortest).all():
                    return rest.item(), is_left
        # A `compose` that alters the ids hides the row from that search, but may still pad as ours does.
        pad = getattr(self.field, 'pad_index', None)
        return (pad, False) if pad is not None and (tensor[:, -1] == pad).sum() >= n_short else None
