"""Lets the heads that read a whole text, such as a classifier, take a packed batch.

Such a head is given one extra keyword, which it hands on to its base model, where our hooks read it. The head itself
gets no hook, since PEFT calls its `forward` directly and would bypass one.
"""

import warnings
from collections.abc import Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from inspect import getfullargspec, unwrap
from typing import Any

import torch

from bucketdata.arrays.packing import Packing
from bucketdata.models.families import SEQ2SEQ_TYPES, is_causal
from bucketdata.models.hooks import add_hooks, by_name, is_base, is_pretrained

TAGGER = 'ForTokenClassification'
MASKED = 'ForMaskedLM'
CAUSAL = ('ForCausalLM', 'LMHeadModel')
CLASSIFIER = 'ForSequenceClassification'
ANSWERER = 'ForQuestionAnswering'
_OF_WHOLE_ROWS = (
    CLASSIFIER,
    ANSWERER,
    'ForMultipleChoice',
    'ForNextSentence',
    'DoubleHeads',
    'BertForPreTraining',
    'AlbertForPreTraining',
)
_MIXING = (torch.nn.RNNBase, torch.nn.Conv1d, torch.nn.MultiheadAttention)
_KEYWORD = 'bucketdata_rows'
# During a forward pass, each row's own places in the logits of an answer.
_own_places: ContextVar[torch.Tensor | None] = ContextVar('own_places', default=None)


@dataclass(frozen=True)
class _Classified:
    """The extra keyword of a classifier: the packed `arguments`, which its base model takes in place of padded rows.

    `reads_first` says that the head reads only each row's first piece, so the others need not be unpacked.
    """

    arguments: dict[str, Any]
    packing: Packing
    reads_first: bool


@dataclass(frozen=True)
class _Answered:
    """The extra keyword of a head for answers. It carries the packed `arguments`, since PEFT drops the positions."""

    arguments: dict[str, Any]
    own_places: torch.Tensor


def head_in(model: Any, *names: str) -> Any:
    """The first transformers model inside `model` whose class, or a base class, has one of `names` in its name."""
    if is_pretrained(model) and _is_named(model, names):
        return model
    if is_base(model):
        return None
    return next((head for part in model.children() if (head := head_in(part, *names)) is not None), None)


def has_stock_forward(head: Any) -> bool:
    """Whether its `forward` is that of transformers, and not the user's."""
    return bool(type(head).forward.__module__.startswith('transformers.'))


def for_head(model: Any, arguments: dict[str, Any], packing: Packing, pad: int) -> dict[str, Any]:
    """A base model's packed arguments, as the head above it takes them."""
    head = head_in(model, *_OF_WHOLE_ROWS)
    if head is None and not _is_named(model, _OF_WHOLE_ROWS):
        _warn_of_mixing(model)
        return arguments
    if _takes_keyword(head) and head.config.model_type not in SEQ2SEQ_TYPES:
        if _is_named(head, [CLASSIFIER]):
            return _for_classifier(head, arguments, packing, pad)
        if can_score_own_places(head):
            rows = torch.arange(len(packing.offsets) - 1, device=packing.offsets.device)
            return with_own_places(head, arguments, packing.segments == rows[:, None])
    raise ValueError(
        f'{type(model if head is None else head).__name__} would take a packed batch for one text. A classifier or a '
        'head for answers must hand its **kwargs on to its base model. If this one cannot, build without packed=True, '
        "or take each row's first piece from the base model: hidden[0, encoding.packing.offsets[:-1]]."
    )


def can_score_own_places(head: Any) -> bool:
    return _takes_keyword(head) and _is_named(head, [ANSWERER]) and _answer_layer(head) is not None


def with_own_places(head: Any, arguments: dict[str, Any], own_places: torch.Tensor) -> dict[str, Any]:
    """Have a head for answers score each row only at its own places.

    `own_places` is a mask of `[rows, pieces]`. The logits get that shape, with the lowest number at all other places.
    """
    add_hooks(head.base_model, before=_remember_own_places)
    add_hooks(_answer_layer(head), after=_hide_other_places)
    return {**arguments, _KEYWORD: _Answered(arguments, own_places)}


def _is_named(model: Any, names: Iterable[str]) -> bool:
    return any(name in base.__name__ for base in type(model).__mro__ for name in names)


def _warn_of_mixing(model: Any) -> None:
    """Warn of any layer above the base model that reads along the row, and so would mix its sentences."""
    if isinstance(model, _MIXING) or 'CRF' in type(model).__name__:
        warnings.warn(
            f"The model's {type(model).__name__} reads a packed batch as one sentence, unless you give it "
            'encoding.packing.unpack(hidden[0]). Build without packed=True.',
            stacklevel=1,
        )
    elif not is_base(model):
        for part in model.children():
            _warn_of_mixing(part)


def _takes_keyword(head: Any) -> bool:
    return head is not None and head.base_model is not head and bool(getfullargspec(unwrap(type(head).forward)).varkw)


def _answer_layer(head: Any) -> Any:
    return getattr(head, 'classifier' if head.config.model_type == 'modernbert' else 'qa_outputs', None)


def _for_classifier(head: Any, arguments: dict[str, Any], packing: Packing, pad: int) -> dict[str, Any]:
    """The head gets padded rows, so that it pools them as it always does. Hooks pack them for its base model alone."""
    add_hooks(head.base_model, _pack_input, _unpack_output)
    config = head.config
    reads_first = (
        has_stock_forward(head) and not is_causal(config) and getattr(config, 'classifier_pooling', 'cls') == 'cls'
    )
    ids = arguments['input_ids'][0]
    # A causal head finds the last piece by the model's own id of padding.
    pad = pad if config.pad_token_id is None else config.pad_token_id
    padded = {'input_ids': packing.unpack(ids, pad), 'attention_mask': packing.unpack(torch.ones_like(ids))}
    if 'token_type_ids' in arguments:
        padded['token_type_ids'] = packing.unpack(arguments['token_type_ids'][0])
    return {**padded, _KEYWORD: _Classified(arguments, packing, reads_first)}


def _pack_input(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pack the padded inputs again. They are read from the call, since the user may have changed them."""
    extra = kwargs.get(_KEYWORD)
    if not isinstance(extra, _Classified):
        return None
    given = by_name(base, args, kwargs)
    packing = extra.packing
    n_rows = len(packing.offsets) - 1
    packed = {**given, 'attention_mask': None, **extra.arguments}
    for name in ('input_ids', 'inputs_embeds', 'token_type_ids'):
        packed.pop(name, None)
        if (padded := given.get(name)) is None:
            continue
        if padded.shape[:2] != (n_rows, packing.longest):
            raise ValueError(f'{name} no longer has the shape that for_model gave it. Build without packed=True.')
        packed[name] = padded[packing.segments.clamp(max=n_rows - 1), packing.positions][None]
    return (), packed


def _unpack_output(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
    """Give the head the base model's output as padded rows."""
    extra = kwargs.get(_KEYWORD)
    if not isinstance(extra, _Classified):
        return None
    if not issubclass(type(output), Mapping):
        raise TypeError('A classifier takes a packed batch only with return_dict=True. Leave return_dict out.')
    packing = extra.packing
    hidden = output.last_hidden_state[0]
    output.last_hidden_state = hidden[packing.offsets[:-1], None] if extra.reads_first else packing.unpack(hidden)
    if output.get('hidden_states') is not None:
        output.hidden_states = tuple(packing.unpack(each[0]) for each in output.hidden_states)
    if output.get('pooler_output') is not None:
        output.pooler_output = _pooled(base, output.last_hidden_state)
    return output


def _pooled(base: Any, hidden: torch.Tensor) -> Any:
    if hasattr(base, 'pooler_activation'):
        return base.pooler_activation(base.pooler(hidden[:, 0]))  # ALBERT
    return base.pooler(hidden)


def _remember_own_places(base: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Keep the mask for `_hide_other_places`, whose layer gets no keywords, and put back what PEFT has dropped."""
    extra = kwargs.get(_KEYWORD)
    if not isinstance(extra, _Answered):
        _own_places.set(None)
        return None
    _own_places.set(extra.own_places)
    given = by_name(base, args, kwargs)
    dropped = {
        name: value for name, value in extra.arguments.items() if given.get(name) is None and name != 'input_ids'
    }
    return (), given | dropped


def _hide_other_places(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], logits: torch.Tensor) -> Any:
    own_places = _own_places.get()
    return None if own_places is None else logits.where(own_places[..., None], torch.finfo(logits.dtype).min)
