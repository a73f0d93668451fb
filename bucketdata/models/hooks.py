"""Hooks on a user's model, and the base models that they go on.

The hooks stay on the model, and act only on arguments that `for_model` has made.
"""

import inspect
from typing import Any

import torch


def add_hooks(module: torch.nn.Module, before: Any = None, after: Any = None) -> None:
    """Add each hook unless the module has it already, as a copy of a hooked model does."""
    if before is not None and before not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(before, with_kwargs=True)
    if after is not None and after not in module._forward_hooks.values():
        module.register_forward_hook(after, with_kwargs=True)


def by_name(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A base model's positional and keyword arguments, all by name. The first positional one is `input_ids`."""
    names = list(inspect.signature(base.forward).parameters) if len(args) > 1 else ['input_ids']
    return {**dict(zip(names, args, strict=False)), **kwargs}


def is_pretrained(model: Any) -> bool:
    """Whether it is a model of transformers. The class is asked, since wrappers pass on a model's attributes."""
    return hasattr(type(model), 'base_model_prefix')


def is_base(model: Any) -> bool:
    """Whether it is a model of transformers without a head."""
    return is_pretrained(model) and model.base_model is model and not any(map(is_pretrained, model.children()))


def base_models(model: Any) -> list[Any]:
    return [model] if is_base(model) else [base for part in model.children() for base in base_models(part)]
