"""The descriptions that name layers. Format 1 caches hit only while these stay as they are."""

from typing import Any

from bucketdata.checks import overrides
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.vocab import Vocab, default_id
from bucketdata.fingerprint.values import Fingerprinter, fingerprint
from bucketdata.formats.format import Format
from bucketdata.formats.source import Source

# Part of every key. Raise it when a format or a field comes to give other results for the same input.
REVISION = 1
# The options that keys always hold. Any other option of a built-in format counts only where it is not at its default.
_FIRST_OPTIONS = {
    'conll': ('proj', 'columns'),
    'columns': ('sep', 'comments', 'width'),
    'brackets': ('keep_empty', 'traces', 'strip_function_tags', 'unescape', 'records_root'),
}
_SETTINGS = ('pad', 'unk', 'bos', 'eos', 'lower', 'use_vocab', 'fix_len', 'cache_key')


def describe_source(source: Source) -> dict[str, Any]:
    format = source.format
    description = {'skip': source.skip, 'demands': source.checks, 'encoding': source.encoding, 'format': format.name}
    description |= {name: fingerprint(value) if callable(value) else value for name, value in source.options.items()}
    if _is_built_in(format):
        return description | _built_in_options(format)
    digest = Fingerprinter(lenient=getattr(format, 'cache_key', None) is not None).digest
    options = {f'option {name}': digest(value) for name, value in sorted(vars(format).items())}
    return description | {'code': digest(type(format))} | options


def stored_options(source: Source, settled: Format) -> dict[str, Any]:
    """What a shard holds of the format that its file's head settled."""
    if _is_built_in(settled):
        return {'skip': source.skip, 'demands': source.checks, **_built_in_options(settled)}
    return {name: value for name, value in vars(settled).items() if vars(source.format).get(name, ...) is not value}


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


def _is_built_in(format: Format) -> bool:
    return type(format).__module__.startswith('bucketdata.')


def _built_in_options(format: Format) -> dict[str, Any]:
    always = _FIRST_OPTIONS.get(format.name, ())
    options = vars(format).items()
    return {name: value for name, value in options if name in always or value != getattr(type(format), name)}


def _lookup_table(vocab: Any) -> Any:
    """Flat lists are quick to digest. A tokenizer's dict has another order in every process, so it is sorted."""
    if type(vocab) is Vocab:
        return [list(vocab.stoi), list(vocab.stoi.values()), vocab.unk_index]
    if isinstance(vocab, dict):
        tokens = sorted(vocab, key=str)
        return [tokens, [vocab[token] for token in tokens], default_id(vocab)]
    return vocab
