"""`Reach`: which keys of its own row a query sees."""

from typing import NamedTuple

import torch


class Reach(NamedTuple):
    """A causal query sees no later key. With a `window`, it sees only keys that are fewer than so many places away."""

    is_causal: bool
    window: int | None = None

    def narrowed(self, allowed: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        """Those of the `allowed` pairs of a query's and a key's place that are within reach."""
        if self.window is not None:
            allowed = allowed & (key > query - self.window) & (key < query + self.window)
        return allowed & (key <= query) if self.is_causal else allowed


def additive(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A mask as a bias for the scores: 0 where a key is allowed, and a very low number elsewhere.

    That is half the lowest number, so its sum with a score is finite. A query that may see no key then gives no NaN.
    """
    return allowed.new_full(allowed.shape, torch.finfo(dtype).min / 2, dtype=dtype).masked_fill_(allowed, 0)
