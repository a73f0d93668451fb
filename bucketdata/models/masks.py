"""The arguments that tell each kind of attention where the rows of a packed batch lie."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from bucketdata.arrays.packing import Packing
from bucketdata.models.families import SEQ2SEQ_TYPES, first_position, is_causal, sliding_window
from bucketdata.models.rows import PackedRows, as_mask

OUR_ATTENTION = 'bucketdata'
DENSE_ATTENTIONS = ('eager', 'sdpa')
# Up to this length, a mask over the whole row costs little.
_SHORT_ROW = 512

MayAttend = Callable[[Any, Any, torch.Tensor, torch.Tensor], torch.Tensor]


def packed_arguments(packing: Packing, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    """What a model needs beside the ids. The padding is one more row, so that no query is without keys."""
    if config.model_type in SEQ2SEQ_TYPES:
        _warn_if_long(
            packing, 'T5 makes its position bias for', 'Build without packed=True, or lower batch_size to 512'
        )
        return {'attention_mask': dense_mask(packing, dtype, causal=False)}
    arguments = {'position_ids': packing.positions[None] + first_position(config)}
    return (
        arguments | _attention_arguments(packing, config, dtype) | ({'use_cache': False} if is_causal(config) else {})
    )


def dense_mask(packing: Packing, dtype: torch.dtype, causal: bool, window: int | None = None) -> torch.Tensor:
    places = torch.arange(len(packing.segments), device=packing.segments.device)
    return additive(_rule(packing, causal, window)(0, 0, places[:, None], places), dtype)


def additive(may_attend: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    mask = may_attend.new_full((1, 1, *may_attend.shape), torch.finfo(dtype).min, dtype=dtype)
    return mask.masked_fill_(may_attend, 0)


def within(
    allowed: torch.Tensor, query: torch.Tensor, key: torch.Tensor, causal: bool, window: int | None
) -> torch.Tensor:
    """Narrow the `allowed` pairs of a query's and a key's place to those that the layer can see."""
    if window is not None:
        allowed = allowed & (key > query - window) & (key < query + window)
    return allowed & (key <= query) if causal else allowed


def _attention_arguments(packing: Packing, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    attention = str(config._attn_implementation)
    causal = is_causal(config)
    if attention == OUR_ATTENTION:
        return {'attention_mask': as_mask(packing)}
    if attention in DENSE_ATTENTIONS:
        remedy = f"Import bucketdata.attention, and call model.set_attn_implementation('{OUR_ATTENTION}')"
        _warn_if_long(packing, f'{attention} attention compares', remedy)
        return _by_layer(config, lambda window: dense_mask(packing, dtype, causal, window))
    if attention == 'flex_attention':
        return _by_layer(config, lambda window: _block_mask(packing, causal, window))
    # Without flash_attn, transformers puts a name such as 'kernels-community/flash-attn2' in its place.
    if 'flash' in attention:
        rows = PackedRows.of(packing)
        offsets = dict.fromkeys(('cu_seq_lens_q', 'cu_seq_lens_k'), rows.offsets)
        return {**offsets, **dict.fromkeys(('max_length_q', 'max_length_k'), rows.longest)}
    raise ValueError(
        f"Packed input cannot be given to attn_implementation={attention!r}. Load the model with '{OUR_ATTENTION}', "
        "'sdpa', 'eager', 'flex_attention' or 'flash_attention_2'."
    )


def _by_layer(config: Any, make_mask: Callable[[int | None], Any]) -> dict[str, Any]:
    window = sliding_window(config)
    # All of Mistral's layers slide.
    if window is None or config.model_type == 'mistral':
        return {'attention_mask': make_mask(window)}
    return {'attention_mask': {'full_attention': make_mask(None), 'sliding_attention': make_mask(window)}}


def _rule(packing: Packing, causal: bool, window: int | None) -> MayAttend:
    segments = packing.segments
    return lambda row, head, query, key: within(segments[query] == segments[key], query, key, causal, window)


def _block_mask(packing: Packing, causal: bool, window: int | None) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    size = len(packing.segments)
    return create_block_mask(_rule(packing, causal, window), None, None, size, size, packing.segments.device)


def _warn_if_long(packing: Packing, cause: str, remedy: str) -> None:
    if len(packing.segments) > max(_SHORT_ROW, 2 * packing.longest):
        warnings.warn(
            f'A packed batch is one long row, and {cause} all pairs of its pieces, which is slower than padding. '
            f'{remedy}.',
            stacklevel=1,
        )
