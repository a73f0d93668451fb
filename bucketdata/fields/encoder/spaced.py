"""The encoder that gives a word its start mark only where the text has a space."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from bucketdata.fields.encoder.cells import Given
from bucketdata.fields.encoder.field import EncoderField, EncoderKind
from bucketdata.fields.kind import NO_SPACE, SPACES, kind_for, refuse_hooks
from bucketdata.support.checks import import_extra

# Each tokenizer's twin without start marks, with the size that it had when the twin was made.
_twins: WeakKeyDictionary[Any, tuple[int, Any]] = WeakKeyDictionary()


class _Joined(str):
    """A word that no space comes before."""

    __slots__ = ()


class SpacedEncoderField(EncoderField):
    """What `encoder(spaces=True)` makes."""

    def __repr__(self) -> str:
        return f'{super().__repr__().removesuffix(")")}, spaces=True)'

    def _words(self, sequence: Any) -> list[list[Any]]:
        spaced = iter(super()._words([word for word in sequence if type(word) is not _Joined]))
        joined = iter(split_unmarked(self.tokenize, [str(word) for word in sequence if type(word) is _Joined]))
        return [next(joined if type(word) is _Joined else spaced) for word in sequence]


@kind_for(SpacedEncoderField)
class SpacedEncoderKind(EncoderKind):
    reads = (SPACES,)

    def __init__(self, field: SpacedEncoderField, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        refuse_hooks(field, hooks, 'Do that work in fn')
        self.needs_list = True

    def split_types(self, types: list[Any], first: int) -> list[list[Any]]:
        """A type is a word and its space, with a tab between."""
        return self.field._words([_marked(*each.rsplit('\t', 1)) for each in types])

    def _given(self, cell: Any, *others: Any) -> tuple[Given, ...]:
        words, *leads = super()._given(cell, *others)
        spaces = others[0]
        if not isinstance(words, list) or len(words) != len(spaces):
            raise ValueError(f'spaces=True needs a word for each of its {len(spaces)} tokens')
        return list(map(_marked, words, spaces)), *leads


def _marked(word: str, space: str) -> str:
    return _Joined(word) if space == NO_SPACE else word


def split_unmarked(wrapper: Any, words: Sequence[str]) -> list[list[str]]:
    """Each word's pieces without a start mark, by the rules of a `TransformerTokenizer`."""
    tokenizer = wrapper.tokenizer
    if tokenizer not in _twins or _twins[tokenizer][0] != len(tokenizer):
        _twins[tokenizer] = len(tokenizer), _without_start_marks(tokenizer.backend_tokenizer)
    twin = _twins[tokenizer][1]
    twin.encode_special_tokens = bool(getattr(tokenizer, 'split_special_tokens', False))
    encodings = twin.encode_batch(list(words), add_special_tokens=False)
    return [list(map(twin.id_to_token, encoding.ids)) or [wrapper.unk] for encoding in encodings]


def _without_start_marks(backend: Any) -> Any:
    steps = {name: getattr(backend, name) for name in ('normalizer', 'pre_tokenizer')}
    rules = {
        name: json.loads(step.__getstate__(), object_hook=_unmarking)
        for name, step in steps.items()
        if step is not None
    }
    rules['model'] = {'type': 'BPE', 'vocab': {}, 'merges': []}
    twin = import_extra('tokenizers', 'transformers').Tokenizer.from_str(json.dumps(rules))
    # The model is shared, since it takes a second to copy.
    twin.model = backend.model
    twin.add_tokens([token for _, token in sorted(backend.get_added_tokens_decoder().items())])
    return twin


def _unmarking(step: dict[str, Any]) -> dict[str, Any]:
    changes: dict[Any, dict[str, Any]] = {
        'Metaspace': {'prepend_scheme': 'never'},
        'ByteLevel': {'add_prefix_space': False},
        'Prepend': {'prepend': ''},
    }
    return step | changes.get(step.get('type'), {})
