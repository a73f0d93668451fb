"""The types of model that take packed input, and how they differ."""

from typing import Any

# The models that are tested to give the same results packed and padded. Others may mix tokens outside their attention,
# ignore a mask or count positions in their own way.
_ENCODERS = ('albert', 'bert', 'distilbert', 'electra', 'modernbert')
_ENCODERS_AFTER_PAD = ('camembert', 'roberta', 'xlm-roberta')
_DECODERS = ('gpt2', 'llama', 'mistral', 'qwen2', 'qwen3')
MODEL_TYPES = (*_ENCODERS, *_ENCODERS_AFTER_PAD, *_DECODERS)
SEQ2SEQ_TYPES = ('t5',)


def without_ddp(model: Any) -> Any:
    """The model inside any `DistributedDataParallel`. A PEFT wrapper stays, since `learns_prompt` must see it."""
    return getattr(model, 'module', model)


def packable_config(model: Any) -> Any:
    """The model's config. Raises unless the model is known to give right results on packed input."""
    config = getattr(model, 'config', None)
    known = (*MODEL_TYPES, *SEQ2SEQ_TYPES)
    if (model_type := getattr(config, 'model_type', type(model).__name__)) not in known:
        raise ValueError(
            f'Packed input is known to be right for Hugging Face models of the types {", ".join(known)}, and '
            f'this is a {model_type}. Build without packed=True, or make its mask and positions from encoding.packing.'
        )
    if learns_prompt(model):
        raise ValueError(
            'A learned prompt would precede only the first row of a packed batch. Build without packed=True.'
        )
    return config


def learns_prompt(model: Any) -> bool:
    return any(adapter.is_prompt_learning for adapter in getattr(model, 'peft_config', {}).values())


def first_position(config: Any) -> int:
    """The position id of a row's first piece. RoBERTa and its relatives start after the id of their padding."""
    return int(config.pad_token_id) + 1 if config.model_type in _ENCODERS_AFTER_PAD else 0


def is_causal(config: Any) -> bool:
    return bool(getattr(config, 'is_causal', config.model_type in _DECODERS or getattr(config, 'is_decoder', False)))


def sliding_window(config: Any) -> int | None:
    """In a layer that slides, a query sees the keys that are fewer than this many places away."""
    window: int | None = getattr(config, 'sliding_window', None)
    if not window or config.model_type not in ('modernbert', 'mistral', 'qwen2', 'qwen3'):
        return None
    return window + 1 if config.model_type == 'modernbert' else window
