"""Puts the ids of some batches in their places: in padded rows, or end to end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from bucketdata.arrays.gather import Stack, by_batch
from bucketdata.arrays.ragged import Array, narrow, offsets_of, spread
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.tensors import Widen


class Placed(NamedTuple):
    """What a kind has made of some batches, in arrays. If they are packed, `lengths` has each sentence's tokens."""

    items: Any
    lengths: Array | None = None
    # The tensors' type, if it is one that NumPy lacks.
    dtype: torch.dtype | None = None


class Draw(NamedTuple):
    """What a batch's random choices depend on: the seed and the epoch, if a plan made it, and its indices."""

    key: tuple[int, ...]
    indices: Array


class Placing(NamedTuple):
    """How one field is to lie in some batches."""

    shaping: Shaping
    widen: Widen
    # Each batch's padding beyond its longest row.
    extras: tuple[int, ...]
    # 1 if the batches have one encoder and that has a root before each sentence's words, and else 0.
    n_roots: int
    # The names of the encoders in the batches.
    encoders: Sequence[str]
    # The lengths of all the build's sentences.
    all_lens: Array
    # Gives the field's ids in all the build's sentences.
    whole: Callable[[], Taken]
    # Given an encoder's name, its kind and what that has placed, or `None` if there is no such encoder.
    encoder: Callable[[str], tuple[Any, Placed] | None]
    draws: Callable[[], list[Draw]]


def place_tokens(ids: Taken, placing: Placing, n_roots: int = 0, width: int = 0) -> Placed:
    """Place ids that have an entry for each token.

    The last two arguments are for packed batches. Each sentence gets `n_roots` empty places before its tokens. Where
    all batches must have one shape, `width` is the size of their last axis.
    """
    shaping = placing.shaping
    columns = [column for column, _, _ in ids.shares()]
    if not shaping.packed or not all(column.has_tokens for column in columns):
        return Placed(ids.gather(placing.extras))
    stacks = ids.gather(None)
    lengths = ids.lengths()
    if shaping.multiple == 1 and not n_roots:
        return Placed(stacks, lengths)
    pad = narrow(np.array(columns[0].meta['pad']))
    lengths_by_batch = ids.by_batch(lengths)
    packed = []
    for stack in stacks:
        for number, tokens in zip(stack.numbers, stack.arrays(), strict=True):
            own = lengths_by_batch[number]
            offsets = offsets_of(own + n_roots)
            rest = tokens.shape[1:]
            if shaping.is_fixed and rest:
                rest = tuple(map(max, rest, [width] if width and len(rest) == 1 else placing.whole().widest or rest))
            array = np.full((shaping.rounded(int(offsets[-1])), *rest), pad, np.result_type(pad, tokens))
            array[(slice(None), *map(slice, tokens.shape[1:]))][spread(offsets[:-1] + n_roots, own)] = tokens
            packed.append(Stack.of_one(array, stack.dtype, number))
    return Placed(packed, lengths + n_roots)


def widened(stacks: Sequence[Stack], widen: Widen) -> list[torch.Tensor]:
    return by_batch(stacks, (widen.runs(stack.values, stack.dtype, stack.runs) for stack in stacks))
