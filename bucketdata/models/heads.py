"""Lets the heads that read a whole text take a packed batch.

`for_model` leaves a note on the `input_ids` that it returns, and hooks on the model act on that note. They do nothing
for other input. They are on the parts of a head and never on the head itself, whose `forward` PEFT calls directly.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from bucketdata.arrays.packing import Packing
from bucketdata.models.families import SEQ2SEQ_TYPES, is_causal

CLASSIFIER = 'ForSequenceClassification'
ANSWERER = 'ForQuestionAnswering'
_REFUSED = ('ForMultipleChoice', 'ForNextSentence', 'BertForPreTraining', 'AlbertForPreTraining', 'DoubleHeads')
_NOTE = 'bucketdata'
# During a forward pass, each row's own places in the logits of an answer.
_own_places: ContextVar[torch.Tensor | None] = ContextVar('own_places', default=None)


class _Packed(NamedTuple):
    """What a classifier's base model takes in place of padded rows. It gives back the first `width` places of each."""

    arguments: dict[str, Any]
    packing: Packing
    width: int


def head_in(model: Any, *names: str) -> Any:
    """The model or the part of it whose class, or a base of that, has any of these in its name."""
    # A head holds a base model, so there is no need to look inside one.
    if any(name in base.__name__ for base in type(model).__mro__ for name in names):
        return model
    if hasattr(model, 'base_model_prefix') and model.base_model is model:
        return None
    return next((head for part in model.children() if (head := head_in(part, *names)) is not None), None)


def for_head(model: Any, arguments: dict[str, Any], packing: Packing, pad: int) -> dict[str, Any]:
    """A base model's packed arguments, as the head above it takes them."""
    refused = _REFUSED + (CLASSIFIER, ANSWERER) * (model.config.model_type in SEQ2SEQ_TYPES)
    if (head := head_in(model, *refused)) is not None:
        raise ValueError(
            f'{type(head).__name__} would take a packed batch for one text. Build without packed=True, or take each '
            "row's first piece from the base model: hidden[0, encoding.packing.offsets[:-1]]."
        )
    if (head := head_in(model, CLASSIFIER)) is not None:
        return _for_classifier(head, arguments, packing, pad)
    if (head := head_in(model, ANSWERER)) is not None:
        rows = torch.arange(len(packing.offsets) - 1, device=packing.offsets.device)
        return with_own_places(head, arguments, packing.segments == rows[:, None])
    return arguments


def with_own_places(head: Any, arguments: dict[str, Any], own_places: torch.Tensor) -> dict[str, Any]:
    """Have a head for answers score only each row's own places, `[rows, pieces]`, and give its logits that shape."""
    add_hooks(head.base_model, _remember_own_places, None)
    add_hooks(head.qa_outputs, None, _hide_other_places)
    return {**arguments, 'input_ids': _with_note(arguments['input_ids'], own_places)}


def _for_classifier(head: Any, arguments: dict[str, Any], packing: Packing, pad: int) -> dict[str, Any]:
    """The head gets padded rows, so it finds their first, last or mean piece as ever. Only its base model is packed."""
    add_hooks(head.base_model, _swap_in_packed, _unpack_output)
    config = head.config
    is_stock = type(head).forward.__module__.startswith('transformers.')
    reads_first = is_stock and not is_causal(config) and getattr(config, 'classifier_pooling', 'cls') == 'cls'
    ids = arguments['input_ids'][0]
    padded = {name: packing.unpack(arguments[name][0]) for name in arguments.keys() & {'token_type_ids'}}
    padded['attention_mask'] = packing.unpack(torch.ones_like(ids))
    note = _Packed(arguments, packing, 1 if reads_first else packing.longest)
    return {'input_ids': _with_note(packing.unpack(ids, pad), note), **padded}


def _with_note(ids: torch.Tensor, note: Any) -> torch.Tensor:
    noted = ids.view_as(ids)
    setattr(noted, _NOTE, note)
    return noted


def _note_in(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    return getattr(args[0] if args else kwargs.get('input_ids'), _NOTE, None)


def add_hooks(module: torch.nn.Module, before: Any, after: Any) -> None:
    """Once only. A copy of a model has the hooks of its original."""
    if before is not None and before not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(before, with_kwargs=True)
    if after is not None and after not in module._forward_hooks.values():
        module.register_forward_hook(after, with_kwargs=True)


def _swap_in_packed(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    note = _note_in(args, kwargs)
    if not isinstance(note, _Packed) or len(args) > 1:
        return None
    padded = args[0] if args else kwargs['input_ids']
    # From the padded ids, which may have been changed in place.
    ids = padded[note.packing.segments.clamp(max=len(padded) - 1), note.packing.positions][None]
    return (), {**kwargs, 'attention_mask': None, **note.arguments, 'input_ids': _with_note(ids, note)}


def _unpack_output(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    note = _note_in(args, kwargs)
    if not isinstance(note, _Packed) or args:
        return None
    if not isinstance(output, Mapping):
        raise TypeError('A classifier takes a packed batch only with return_dict=True. Leave return_dict out.')
    packing = note.packing
    outputs: Any = output

    def unpacked(hidden: torch.Tensor) -> torch.Tensor:
        return packing.unpack(hidden[0])

    hidden = outputs.last_hidden_state
    outputs.last_hidden_state = hidden[0, packing.offsets[:-1], None] if note.width == 1 else unpacked(hidden)
    if outputs.get('hidden_states') is not None:
        outputs.hidden_states = tuple(map(unpacked, outputs.hidden_states))
    if outputs.get('pooler_output') is not None:
        outputs.pooler_output = _pooled(base, outputs.last_hidden_state)
    return outputs


def _pooled(base: Any, hidden: torch.Tensor) -> Any:
    if hasattr(base, 'pooler_activation'):
        return base.pooler_activation(base.pooler(hidden[:, 0]))  # ALBERT
    return base.pooler(hidden)


def _remember_own_places(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    note = _note_in(args, kwargs)
    _own_places.set(note if isinstance(note, torch.Tensor) else None)


def _hide_other_places(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logits: torch.Tensor) -> Any:
    own_places = _own_places.get()
    return None if own_places is None else logits.where(own_places[..., None], torch.finfo(logits.dtype).min)
