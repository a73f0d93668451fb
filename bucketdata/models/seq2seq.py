"""The arguments of an encoder-decoder model's target side."""

from typing import Any

import torch

from bucketdata.arrays.packing import Packing
from bucketdata.models.families import SEQ2SEQ_TYPES, packable_config
from bucketdata.models.hooks import add_hooks
from bucketdata.models.masks import dense_mask
from bucketdata.models.reach import Reach, additive


def decoder_arguments(model: Any, labels: torch.Tensor) -> dict[str, Any]:
    """The labels, and the decoder's input that is made by shifting them.

    A model can shift the labels itself, but it is not given them where the loss is computed outside it.
    """
    _require_decoder(model)
    if not hasattr(model, 'prepare_decoder_input_ids_from_labels'):
        return {'labels': labels}
    return {'labels': labels, 'decoder_input_ids': model.prepare_decoder_input_ids_from_labels(labels=labels)}


def packed_decoder_arguments(model: Any, labels: torch.Tensor, packing: Packing) -> dict[str, Any]:
    """Each target is shifted alone, and sees only its own source."""
    _require_decoder(model)
    config = packable_config(model)
    assert config.model_type in SEQ2SEQ_TYPES
    add_hooks(model.get_decoder(), before=_mask_cross_attention)
    shifted = model.prepare_decoder_input_ids_from_labels(labels=labels)
    mask = dense_mask(packing, model.dtype, Reach(is_causal=True))
    ids = shifted.where(packing.positions > 0, shifted[:, :1])
    return {'labels': labels, 'decoder_input_ids': ids, 'decoder_attention_mask': mask, 'use_cache': False}


def _require_decoder(model: Any) -> None:
    if not getattr(getattr(model, 'config', None), 'is_encoder_decoder', True):
        raise ValueError(
            f"predict='decoder' is for an encoder-decoder model, and {type(model).__name__} is none. "
            "For a causal model, use one encoder with predict='next' and after=."
        )


def _mask_cross_attention(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give the cross-attention a mask of targets by sources.

    T5 reuses the source's mask there. Packed, that is one of sources by sources, which does not fit.
    """
    masks = [kwargs.get(name) for name in ('attention_mask', 'encoder_attention_mask')]
    if not all(mask is not None and mask.shape[:-2] == (1, 1) and mask.shape[2] == mask.shape[3] for mask in masks):
        return None
    targets, sources = map(_segments_of, masks)
    mask = additive(targets[:, None] == sources, kwargs['encoder_attention_mask'].dtype)
    return args, {**kwargs, 'encoder_attention_mask': mask[None, None]}


def _segments_of(mask: Any) -> torch.Tensor:
    """A row starts at each place that does not see the one before it."""
    return torch.nn.functional.pad((mask[0, 0].diagonal(-1) < 0).cumsum(0), (1, 0))
