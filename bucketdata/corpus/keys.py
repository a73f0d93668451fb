"""The descriptions that name text layers. Format 1 caches hit only while these stay as they are."""

import os
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from bucketdata.cache.store import DiskStore
from bucketdata.corpus.keywords import keywords_read
from bucketdata.fields.keys import is_vouched_for
from bucketdata.sources.format import Format
from bucketdata.sources.source import Source
from bucketdata.support.fingerprint import Fingerprinter, cache_key_of, library_identity, names_in
from bucketdata.support.parallel import Workers
from bucketdata.transforms.transform import Transform, attributes_of, fields_in

# Part of every key. Raise it when a format or a field comes to give other results for the same input.
REVISION = 1


def describe_source(source: Source) -> tuple[dict[str, Any], Fingerprinter, bool]:
    """The description of a text layer, what described its code, and whether that code has to be probed."""
    format = source.format
    description = {'skip': source.skip, 'demands': source.checks, 'encoding': source.encoding, 'format': format.name}
    printer = Fingerprinter(lenient=cache_key_of(format) is not None)
    description |= {name: printer.digest(value) if callable(value) else value for name, value in source.options.items()}
    if _is_built_in(format):
        is_known = all(map(is_vouched_for, filter(callable, source.options.values())))
        return description | _built_in_options(format), printer, not is_known
    description |= {f'option {name}': printer.digest(value) for name, value in sorted(vars(format).items())}
    description |= {'code': printer.digest(type(format)), 'cache_key': printer.digest(cache_key_of(format))}
    return description, printer, cache_key_of(format) is None


def stored_options(source: Source, settled: Format) -> dict[str, Any]:
    """What a shard holds of the format that its file's head settled."""
    if _is_built_in(settled):
        return {'skip': source.skip, 'demands': source.checks, **_built_in_options(settled)}
    return {name: value for name, value in vars(settled).items() if vars(source.format).get(name, ...) is not value}


def _is_built_in(format: Format) -> bool:
    return type(format).__module__.startswith('bucketdata.')


def _built_in_options(format: Format) -> dict[str, Any]:
    always = format._keyed_options
    options = vars(format).items()
    return {name: value for name, value in options if name in always or value != getattr(type(format), name)}


def describe_load(
    transform: Transform, names: list[str], keywords: Mapping[str, Any], store: DiskStore
) -> tuple[dict[str, Any], Fingerprinter]:
    """The description of a custom text layer, and what described its code."""
    key = cache_key_of(transform)
    printer = Fingerprinter(lenient=key is not None)
    description = {
        'code': printer.digest(type(transform)),
        'attributes': printer.digest(sorted(attributes_of(transform).items())),
        'training': transform.training,
        'slots': list(transform.fields),
        'suffixes': [''.join(Path(name).suffixes[-2:]).lower() for name in names],
    }
    if key is not None and vars(transform).get('cache_key') is not key:
        description['cache_key'] = printer.digest(key)
    for name in sorted(keywords_read(transform, keywords)):
        value = keywords[name]
        items = value if isinstance(value, list | tuple) else [value]
        files = [Path(item) for item in items if isinstance(item, str | os.PathLike) and os.path.isfile(item)]
        description[f'option {name}'] = printer.digest([value, store.digests(files, Workers(1))])
    mentioned = _names_mentioned(transform, printer.code_reached)
    for name, slot in zip(transform.fields, transform, strict=True):
        # A slot's fields count by name, unless the code looks at them.
        ignored = () if 'vocab' in mentioned else ('vocab', 'embed')
        looked_at = not mentioned.isdisjoint({name, 'flattened_fields', 'src', 'tgt'})
        if fields := fields_in(slot):
            settings = [{k: v for k, v in vars(f).items() if k not in ignored} if looked_at else f.name for f in fields]
            description[f'slot {name}'] = printer.digest(settings)
    return description, printer


def _names_mentioned(transform: Transform, code: list[Any]) -> set[str]:
    """The names that the user's code mentions, except in `__init__`, `src` and `tgt`, which name every slot."""
    members = [vars(kind).get(name) for kind in type(transform).__mro__ for name in ('__init__', 'src', 'tgt')]
    routine = [getattr(member, 'fget', member) for member in members]
    functions = [
        f for f in code if isinstance(f, FunctionType) and not library_identity(f.__globals__.get('__name__', ''))
    ]
    return {name for function in functions if function not in routine for name in names_in(function)}
