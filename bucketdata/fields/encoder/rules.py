"""The digest of a tokenizer's rules, for cache keys."""

import hashlib
import json
from typing import Any
from weakref import WeakKeyDictionary

_PIECES_SAMPLED = 256
# Each tokenizer's last digest, with its outline at that time. A digest reads all the pieces, and every view needs one.
_known: WeakKeyDictionary[Any, tuple[list[Any], str]] = WeakKeyDictionary()


def digest_of_rules(tokenizer: Any, settings: tuple[Any, ...]) -> str:
    backend = tokenizer.backend_tokenizer
    outline = [settings, *_outline(backend)]
    if tokenizer not in _known or _known[tokenizer][0] != outline:
        rules = json.loads(backend.to_str()) | {'padding': None, 'truncation': None}
        _known[tokenizer] = outline, digest_of(rules, *settings)
    return _known[tokenizer][1]


def digest_of(*described: Any) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()


def _outline(backend: Any) -> list[Any]:
    """A cheap description that changes whenever the rules do.

    It has all that can be set on a tokenizer. The pieces change only with the whole model, so a sample of them will do.
    """
    model = backend.model
    size = backend.get_vocab_size(with_added_tokens=False)
    steps = backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder
    options = {name: getattr(model, name) for name in dir(model) if not name.startswith('_')}
    return [
        id(backend),
        [None if step is None else step.__getstate__() for step in steps],
        {number: token.__getstate__() for number, token in backend.get_added_tokens_decoder().items()},
        {name: value for name, value in options.items() if not callable(value)},
        type(model),
        size,
        list(map(model.id_to_token, range(0, size, size // _PIECES_SAMPLED + 1))),
    ]
