"""The encoder of `predict='assistant'`: chats in a tokenizer's template, with labels on the assistant's turns."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any, cast

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.windows import Frame
from bucketdata.fields.encoder.causal import CausalField, CausalKind, after_prompt, opened_by
from bucketdata.fields.encoder.cells import encodable
from bucketdata.fields.encoder.encoded import Encoded, Form, fitted
from bucketdata.fields.encoder.running_text import tokenized
from bucketdata.fields.kind import Kind, kind_for
from bucketdata.support.checks import shorten
from bucketdata.support.fingerprint import Fingerprinter

Turns = list[dict[str, Any]]

_ASSISTANT = 'assistant'
_ROLES = ('system', 'user', _ASSISTANT, 'tool')
_REMEDY = (
    'Give the tokenizer a chat_template with {% generation %} around each reply. For most models, '
    'trl.chat_template_utils.get_training_chat_template(tokenizer) has one'
)
_MARKS_REPLIES = re.compile(r'\{%[-+]?\s*generation\s*[-+]?%\}')


class ChatField(CausalField):
    """A cell is a list of turns, each with a `role` and a `content`."""

    predict = 'assistant'

    @staticmethod
    def _frame(tokenizer: Any, has_lead: bool) -> Frame:
        if not tokenizer.chat_template:
            raise ValueError(
                f"predict='assistant' needs a chat template, and {tokenizer.name} has none. Load an instruction-tuned "
                "model's tokenizer, or pass chat_template= to TransformerTokenizer."
            )
        if not tokenizer.is_fast:
            raise ValueError(f"predict='assistant' needs offsets, and {tokenizer.name} gives none. Load a fast one.")
        if tokenizer.split_special_tokens:
            raise ValueError("split_special_tokens=True would split the chat template's specials too. Leave it out.")
        _warn_if_endless(tokenizer)
        return opened_by((), tokenizer._frame(is_pair=False))

    def _markers(self) -> set[str]:
        return set()


@kind_for(ChatField)
class ChatKind(CausalKind):
    without_labels = (
        f'no turn of the role {_ASSISTANT!r} to predict. Check the roles or, with truncate=True, raise max_pieces'
    )
    is_threaded = False

    def key(self, printer: Fingerprinter) -> dict[str, Any]:
        tokenizer = self.field.tokenize
        template = [tokenizer.get_chat_template(), sorted(tokenizer.special_tokens_map.items())]
        return super().key(printer) | {'chat template': printer.digest(template)}

    def encode(self, cell: Any, *others: Any) -> Encoded:
        tokenizer = self.field.tokenize.tokenizer
        prompt = [] if self.field.after is None else _turns_in(others[-1])
        turns = prompt + _turns_in(self.text(cell))
        # Rendered alone first, so that a fault of the template or of the text gets a clear error.
        text = encodable(_rendered(tokenizer, turns))
        if _MARKS_REPLIES.search(tokenizer.get_chat_template()):
            encoded = _by_marks(tokenizer, turns, prompt)
        else:
            encoded = _by_prefixes(tokenizer, turns, len(prompt), text)
        return fitted(encoded, None, self.windows, self.field.truncate)

    def encode_all(self, cells: list[tuple[Any, ...]], first: int) -> list[Any]:
        return Kind.encode_all(self, cells, first)


def _warn_if_endless(tokenizer: Any) -> None:
    """Warn if the template puts no special token after a reply. Some end one only with the next turn's header."""
    reply = 'Indeed'
    if not _MARKS_REPLIES.search(tokenizer.get_chat_template()):
        with suppress(ValueError):  # A real chat will say what is wrong.
            text = _rendered(tokenizer, [{'role': 'user', 'content': 'So?'}, {'role': _ASSISTANT, 'content': reply}])
            if not any(token in text.rpartition(reply)[2] for token in tokenizer.get_added_vocab()):
                message = 'The chat template ends a reply with no special token, so the model will not learn to stop.'
                warnings.warn(f'{message} {_REMEDY}.', stacklevel=4)


def _turns_in(cell: Any) -> Turns:
    items = list(cell) if isinstance(cell, list | tuple) and cell else [cell]
    for item in items:
        is_turn = isinstance(item, Mapping) and isinstance(item.get('role'), str) and item is not cell
        if not is_turn or (item.get('content') is None and not item.get('tool_calls')):
            raise ValueError(
                f"a chat is a list of mappings with 'role' and 'content', and this has {shorten(repr(item))}. "
                'For another spelling, pass fn=, a function from the cell to such a list'
            )
        if (role := item['role'].strip().lower()) != item['role'] and role in _ROLES:
            raise ValueError(f'a template does not know the role {item["role"]!r}. Respell it as {role!r} with fn=')
    return list(map(dict, items))


def _rendered(tokenizer: Any, turns: Turns, is_prompt: bool = False) -> str:
    try:
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=is_prompt))
    except Exception as error:  # A template may raise anything.
        raise ValueError(f'the chat template cannot render it ({error}). Respell the turns with fn=') from error


def _by_marks(tokenizer: Any, turns: Turns, prompt: Turns) -> Encoded:
    """The chat with its replies as targets, for a template that marks those itself."""
    options = {'return_dict': True, 'tokenizer_kwargs': {'verbose': False}}
    result = tokenizer.apply_chat_template(turns, return_assistant_tokens_mask=True, **options)
    pieces = np.array(result['input_ids'], np.int64)
    sizes = np.array([len(list(word)) for _, word in groupby(result.word_ids())], np.int64)
    are_targets = np.array(result['assistant_masks'], bool)
    if prompt:
        alone = tokenizer.apply_chat_template(prompt, **options)['input_ids']
        are_targets &= after_prompt(pieces, np.array(alone))
    return Encoded(pieces, sizes, Form.TEXT, are_targets=are_targets)


def _by_prefixes(tokenizer: Any, turns: Turns, n_prompt: int, text: str) -> Encoded:
    """The chat with its replies as targets, for a template without marks.

    The chat is rendered up to the prompt for a reply, and again through that reply. The reply is the difference.
    """
    (encoded,) = tokenized(tokenizer, [text])
    starts, ends = cast(Array, encoded.characters)[:, :2].T
    are_targets = np.zeros(len(starts), bool)
    for number, turn in enumerate(turns):
        if number < n_prompt or turn['role'] != _ASSISTANT:
            continue
        if not number:
            raise ValueError("nothing prompts the assistant's first turn. Drop it, or add a turn before it, with fn=")
        before = _rendered(tokenizer, turns[:number], is_prompt=True)
        through = text if number + 1 == len(turns) else _rendered(tokenizer, turns[: number + 1])
        if not through.startswith(before) or not text.startswith(through):
            raise ValueError(
                f'the chat template changes the text before or in turn {number + 1} as the chat goes on, so the reply '
                f'cannot be found. {_REMEDY}'
            )
        are_targets |= (ends > len(before)) & (starts < len(through))
    # The offsets count in the template's text, which users never see.
    return encoded._replace(characters=None, are_targets=are_targets)
