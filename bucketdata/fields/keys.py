"""What cache keys hold of a field's functions and of its vocabulary."""

import hashlib
from array import array
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from bucketdata.fields.tokenwise import per_token
from bucketdata.fields.vocab import Vocab, _Ids, default_id, unspelled_of
from bucketdata.support.fingerprint import Fingerprinter, cache_key_of, fingerprint, library_identity

# The digest of a smaller vocabulary takes a few milliseconds.
_TOKENS_WORTH_A_NOTE = 1 << 15
_digests: dict[str, str] = {}


def is_vouched_for(function: Any) -> bool:
    """Whether a function is ours or Python's, or has a `cache_key`. Any other must be probed."""
    if function is None or any(cache_key_of(each) is not None for each in (function, getattr(function, '__self__', 0))):
        return True
    if type(function) is per_token:
        return is_vouched_for(function.token_function)
    if type(function) is partial:
        return all(map(is_vouched_for, filter(callable, (function.func, *function.args, *function.keywords.values()))))
    if isinstance(function, FunctionType):
        return library_identity(function.__globals__.get('__name__', '')) == 'bucketdata'
    return getattr(getattr(function, '__objclass__', function), '__module__', None) == 'builtins'


def vocab_digest(field: Any) -> str | None:
    return table_digest(field.vocab, Fingerprinter(lenient=True)) if hasattr(field, 'vocab') else None


def table_digest(vocab: Any, printer: Fingerprinter) -> str:
    """The digest of a vocabulary. It is slow to make, and every view asks for it, so it is kept under a quick one."""

    def slow_digest() -> str:
        return printer.digest(lookup_table(vocab))

    quick = _quick_digest(vocab)
    if quick is None:
        return slow_digest()
    if quick not in _digests:
        is_large = len(vocab) >= _TOKENS_WORTH_A_NOTE
        _digests[quick] = printer.notes(quick, slow_digest) if printer.notes and is_large else slow_digest()
    return _digests[quick]


def _quick_digest(vocab: Any) -> str | None:
    """`None` unless the vocabulary maps strings to numbers."""
    if unspelled := unspelled_of(vocab):
        tokens = unspelled.tokens
        facts = fingerprint(['unspelled', unspelled.specials, unspelled.unk_index, len(tokens)], lenient=True)
        return _digest_of(facts, tokens.offsets.astype(np.int64).data, tokens.data.data)
    is_ours = type(vocab) is Vocab
    ids = vocab.stoi if is_ours else vocab
    if not isinstance(ids, dict):
        return None
    entries = ids.digest(_entries_digest) if type(ids) is _Ids else _entries_digest(ids)
    return entries and _digest_of(f'{is_ours} {default_id(vocab)} {entries}', b'', b'')


def _entries_digest(ids: dict[Any, Any]) -> str | None:
    try:
        text = '\0'.join(ids).encode(errors='surrogatepass')
        return _digest_of(str(len(ids)), array('q', list(ids.values())), text)
    except (TypeError, OverflowError):
        return None


def _digest_of(facts: str, numbers: Any, text: Any) -> str:
    digest = hashlib.sha256(facts.encode())
    digest.update(numbers)
    digest.update(text)
    return digest.hexdigest()


def lookup_table(vocab: Any) -> Any:
    """Flat lists are quick to digest. A tokenizer's dict has another order in every process, so it is sorted."""
    if unspelled := unspelled_of(vocab):
        return [[*unspelled.specials, *unspelled.tokens], list(range(len(vocab))), unspelled.unk_index]
    if type(vocab) is Vocab:
        return [list(vocab.stoi), list(vocab.stoi.values()), vocab.unk_index]
    if isinstance(vocab, dict):
        tokens = sorted(vocab, key=str)
        return [tokens, [vocab[token] for token in tokens], default_id(vocab)]
    return vocab


def is_plain_vocab(vocab: Any) -> bool:
    """Whether a vocabulary's content says all about what it gives."""
    return type(vocab) is Vocab or isinstance(vocab, dict) or cache_key_of(vocab) is not None
