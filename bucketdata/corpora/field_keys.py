"""The description that names a field's layers."""

from typing import Any

from bucketdata.cache.fingerprint import Fingerprinter, fingerprint
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.hooks import overrides
from bucketdata.fields.vocab import Vocab, default_id

_SETTINGS = ('pad', 'unk', 'bos', 'eos', 'lower', 'use_vocab', 'fix_len', 'cache_key')


def describe_field(field: Field) -> dict[str, Any]:
    """One readable entry for each thing that can change, so that the log can say which did."""
    digest = Fingerprinter(lenient=field.cache_key is not None).digest
    attributes = dict(vars(field))
    description: dict[str, Any] = {name: repr(attributes.pop(name, None)) for name in _SETTINGS}
    description['class'] = digest(type(field))
    for name in ('fn', 'tokenize'):
        function = attributes.pop(name, None)
        description[name] = None if function is None else digest(function)
    if 'vocab' in attributes:
        description['vocabulary'] = digest(_lookup_table(attributes.pop('vocab')))
    if not overrides(field, 'preprocess', 'transform'):
        attributes.pop('embed', None)
    description['other attributes'] = digest(sorted(attributes.items()))
    return description


def vocab_digest(field: RawField) -> str | None:
    return fingerprint(_lookup_table(field.vocab), lenient=True) if hasattr(field, 'vocab') else None


def _lookup_table(vocab: Any) -> Any:
    """Flat lists are quick to digest. A tokenizer's dict has another order in every process, so it is sorted."""
    if type(vocab) is Vocab:
        return [list(vocab.stoi), list(vocab.stoi.values()), vocab.unk_index]
    if isinstance(vocab, dict):
        tokens = sorted(vocab, key=str)
        return [tokens, [vocab[token] for token in tokens], default_id(vocab)]
    return vocab
