"""`Reach`: which keys of its own row a query sees."""

from typing import NamedTuple

import torch


class Reach(NamedTuple):
    """With a `window`, only the keys that are fewer than so many places away."""

    is_causal: bool
    window: int | None = None

    def narrowed(self, allowed: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        """Those of the `allowed` pairs of a query's and a key's place that are within reach."""
        if self.window is not None:
            allowed = allowed & (key > query - self.window) & (key < query + self.window)
        return allowed & (key <= query) if self.is_causal else allowed


def additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """What is added to the scores. It stays finite with them, so that a query of padding may be without keys."""
    return allowed.new_full(allowed.shape, torch.finfo(dtype).min / 2, dtype=dtype).masked_fill_(allowed, 0)
