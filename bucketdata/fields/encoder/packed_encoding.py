"""The `Encoding` of a packed batch, and what keeps its sentences apart in a Hugging Face model."""

from collections.abc import Iterator
from typing import Any

import torch

from bucketdata.arrays.packing import Packing
from bucketdata.fields.encoder.encoding import Encoding

# The models that are tested to give the same results packed and padded. Others may mix tokens outside their attention,
# ignore a mask or count positions in their own way.
_ENCODERS = ('albert', 'bert', 'distilbert', 'electra')
_ENCODERS_AFTER_PAD = ('camembert', 'roberta', 'xlm-roberta')
_DECODERS = ('gpt2', 'llama', 'qwen2', 'qwen3')
MODEL_TYPES = (*_ENCODERS, *_ENCODERS_AFTER_PAD, *_DECODERS)
_HEADS_OF_WHOLE_ROWS: tuple[str, ...] = (
    'ForSequenceClassification',
    'ForMultipleChoice',
    'ForQuestionAnswering',
    'ForNextSentence',
)
_HEADS_OF_WHOLE_ROWS += ('BertForPreTraining', 'AlbertForPreTraining', 'DoubleHeads')
_WHOLE_SENTENCES = (
    "Build without packed=True, or take each row's first piece from the base model: "
    'hidden[0, encoding.packing.offsets[:-1]], with labels[encoding.sentences].'
)


class PackedEncoding(Encoding):
    packing: Packing

    def __iter__(self) -> Iterator[str]:
        raise TypeError(
            'In a packed Encoding the sentences would attend to each other, unless the model is told of them. '
            'Call model(**encoding.for_model(model)).'
        )

    def for_model(self, model: Any) -> dict[str, Any]:
        model = getattr(model, 'module', model)  # Inside DistributedDataParallel.
        config = _checked_config(model)
        packing = self.packing
        first = config.pad_token_id + 1 if config.model_type in _ENCODERS_AFTER_PAD else 0
        is_causal = getattr(config, 'is_causal', config.model_type in _DECODERS or getattr(config, 'is_decoder', False))
        arguments = {**self._inputs, 'position_ids': packing.positions[None] + first}
        arguments |= _attention_arguments(packing, str(config._attn_implementation), is_causal, model.dtype)
        return arguments | ({'use_cache': False} if is_causal else {})

    def to_pieces(self, labels: torch.Tensor) -> torch.Tensor:
        if labels.shape[:1] != self._firsts.shape:
            raise ValueError(
                f'Packed, to_pieces takes a label for each word, here {list(self._firsts.shape)}; got '
                f'{list(labels.shape)}. Use a LabelField. For labels of whole sentences: {_WHOLE_SENTENCES}'
            )
        return self._scattered(labels, self._firsts)


def _checked_config(model: Any) -> Any:
    config = getattr(model, 'config', None)
    if (kind := getattr(config, 'model_type', type(model).__name__)) not in MODEL_TYPES:
        raise ValueError(
            f'Packed input is known to be right for Hugging Face models of the types {", ".join(MODEL_TYPES)}, and '
            f'this is a {kind}. Build without packed=True, or make its mask and positions from encoding.packing.'
        )
    if getattr(config, 'sliding_window', None):
        raise ValueError('Packed input does not keep to a sliding window. Build without packed=True.')
    for name in {base.__name__ for kind in set(map(type, model.modules())) for base in kind.__mro__}:
        if any(head in name for head in _HEADS_OF_WHOLE_ROWS):
            raise ValueError(f'{name} would take a packed batch for one text. {_WHOLE_SENTENCES}')
    return config


def _attention_arguments(packing: Packing, attention: str, is_causal: bool, dtype: torch.dtype) -> dict[str, Any]:
    """What tells that kind of attention of the sentences. The padding is one more, so that no query is without keys."""
    segments = packing.segments
    size = len(packing.segments)

    def may_attend(row: Any, head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        is_own = segments[query] == segments[key]
        return is_own & (key <= query) if is_causal else is_own

    if attention in ('eager', 'sdpa'):
        places = torch.arange(size, device=segments.device)
        mask = segments.new_full((1, 1, size, size), torch.finfo(dtype).min, dtype=dtype)
        return {'attention_mask': mask.masked_fill_(may_attend(0, 0, places[:, None], places), 0)}
    if attention == 'flex_attention':
        from torch.nn.attention.flex_attention import create_block_mask

        return {'attention_mask': create_block_mask(may_attend, None, None, size, size, segments.device)}
    # Without flash_attn, transformers puts a name such as 'kernels-community/flash-attn2' in its place.
    if 'flash' in attention:
        n_padding = size - packing.n_tokens
        offsets = torch.nn.functional.pad(packing.offsets, (0, int(n_padding > 0)), value=size)
        longest = max(packing.longest, n_padding)
        return {'cu_seq_lens_q': offsets, 'cu_seq_lens_k': offsets, 'max_length_q': longest, 'max_length_k': longest}
    raise ValueError(
        f"Packed input cannot be given to attn_implementation={attention!r}. Load the model with 'sdpa', 'eager', "
        "'flex_attention' or 'flash_attention_2'."
    )
