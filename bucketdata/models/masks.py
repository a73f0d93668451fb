"""The arguments that tell each kind of attention where the rows of a packed batch lie."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch

from bucketdata.arrays.packing import Packing
from bucketdata.models.families import SEQ2SEQ_TYPES, first_position, is_causal, packable_config, sliding_window
from bucketdata.models.hooks import add_hooks, base_models, by_name
from bucketdata.models.reach import Reach, additive
from bucketdata.models.rows import PackedRows, as_mask, is_rows

OUR_ATTENTION = 'bucketdata'
DENSE_ATTENTIONS = ('eager', 'sdpa')
# Up to this length, a mask over the whole row costs little.
_SHORT_ROW = 512

MayAttend = Callable[[Any, Any, torch.Tensor, torch.Tensor], torch.Tensor]


def packed_arguments(packing: Packing, model: Any) -> dict[str, Any]:
    """What a model needs beside the ids. The padding is one more row, so that no query is without keys."""
    config = packable_config(model)
    dtype = model.dtype
    if config._attn_implementation == OUR_ATTENTION:
        for base in base_models(model):
            add_hooks(base, before=_restore_positions)
    if config.model_type in SEQ2SEQ_TYPES:
        _warn_if_long(
            packing, 'T5 makes its position bias for', 'Build without packed=True, or lower batch_size to 512'
        )
        return {'attention_mask': dense_mask(packing, dtype, Reach(is_causal=False))}
    arguments = {'position_ids': packing.positions[None] + first_position(config)}
    arguments |= _attention_arguments(packing, config, dtype)
    return {**arguments, 'use_cache': False} if is_causal(config) else arguments


def dense_mask(packing: Packing, dtype: torch.dtype, reach: Reach) -> torch.Tensor:
    places = torch.arange(len(packing.segments), device=packing.segments.device)
    return additive(_rule(packing, reach)(0, 0, places[:, None], places), dtype)[None, None]


def _attention_arguments(packing: Packing, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    attention = str(config._attn_implementation)
    if attention == OUR_ATTENTION:
        return {'attention_mask': as_mask(packing)}
    if attention in DENSE_ATTENTIONS:
        remedy = f"Import bucketdata.attention, and call model.set_attn_implementation('{OUR_ATTENTION}')"
        _warn_if_long(packing, f'{attention} attention compares', remedy)
        return _by_layer(config, partial(dense_mask, packing, dtype))
    if attention == 'flex_attention':
        return _by_layer(config, partial(_block_mask, packing))
    # Without flash_attn, transformers puts a name such as 'kernels-community/flash-attn2' in its place.
    if 'flash' in attention:
        rows = PackedRows.of(packing)
        offsets = dict.fromkeys(('cu_seq_lens_q', 'cu_seq_lens_k'), rows.offsets)
        return {**offsets, **dict.fromkeys(('max_length_q', 'max_length_k'), rows.longest)}
    raise ValueError(
        f"Packed input cannot be given to attn_implementation={attention!r}. Load the model with '{OUR_ATTENTION}', "
        "'sdpa', 'eager', 'flex_attention' or 'flash_attention_2'."
    )


def _restore_positions(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Read the positions from our mask, if a `forward` of the user's has handed on the mask without them."""
    given = by_name(base, args, kwargs)
    if not is_rows(mask := given.get('attention_mask')) or given.get('position_ids') is not None:
        return None
    return (), {**given, 'position_ids': cast(torch.Tensor, mask)[0, :, :, 1] + first_position(base.config)}


def _by_layer(config: Any, make_mask: Callable[[Reach], Any]) -> dict[str, Any]:
    """One mask or, where only some layers have a sliding window, a mask for each type of layer."""
    reach = Reach(is_causal(config), sliding_window(config))
    # All of Mistral's layers slide.
    if reach.window is None or config.model_type == 'mistral':
        return {'attention_mask': make_mask(reach)}
    return {
        'attention_mask': {'full_attention': make_mask(Reach(reach.is_causal)), 'sliding_attention': make_mask(reach)}
    }


def _rule(packing: Packing, reach: Reach) -> MayAttend:
    segments = packing.segments
    return lambda row, head, query, key: reach.narrowed(segments[query] == segments[key], query, key)


def _block_mask(packing: Packing, reach: Reach) -> Any:
    from torch.nn.attention.flex_attention import create_block_mask

    size = len(packing.segments)
    return create_block_mask(_rule(packing, reach), None, None, size, size, packing.segments.device)


def _warn_if_long(packing: Packing, cause: str, remedy: str) -> None:
    if len(packing.segments) > max(_SHORT_ROW, 2 * packing.longest):
        warnings.warn(
            f'A packed batch is one long row, and {cause} all pairs of its pieces, which is slower than padding. '
            f'{remedy}.',
            stacklevel=1,
        )
