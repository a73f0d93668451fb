"""Works out what a user's own `load` depends on, which is what its text layer is named by."""

from __future__ import annotations

import ast
import dis
import inspect
import os
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

from bucketdata.cache.disk import DiskStore
from bucketdata.fingerprint.libraries import library_identity
from bucketdata.fingerprint.references import names_in
from bucketdata.fingerprint.values import Fingerprinter
from bucketdata.formats.chunk_transform import ChunkTransform, reader_options_of
from bucketdata.formats.transform import Transform, attributes_of, fields_in

_FORWARDED = '**'


def keywords_of(transform: Transform) -> tuple[set[str], bool]:
    """The keywords that `load` is seen to read, and whether it may read others."""
    loads = [vars(owner)['load'] for owner in (transform, *type(transform).__mro__) if 'load' in vars(owner)]
    names: set[str] = set()
    for load in loads:
        if load is ChunkTransform.load:
            assert isinstance(transform, ChunkTransform)
            return names | reader_options_of(transform), False
        load = getattr(load, '__func__', load)
        names |= _named_parameters(load)
        rest = inspect.getfullargspec(inspect.unwrap(load)).varkw
        uses = set() if rest is None else _uses_of(rest, load)
        if uses is None or (rest and names_in(inspect.unwrap(load)) & {'locals', 'vars'}):
            return names, True
        names |= uses - {_FORWARDED}
        if _FORWARDED not in uses:
            break
    return names, False


def describe_load(
    transform: Transform, names: list[str], keywords: Mapping[str, Any], store: DiskStore
) -> tuple[dict[str, Any], list[type]]:
    """The description of a custom text layer, and the classes that its code can reach."""
    key = getattr(transform, 'cache_key', None)
    printer = Fingerprinter(lenient=key is not None)
    description = {
        'code': printer.digest(type(transform)),
        'attributes': printer.digest(sorted(attributes_of(transform).items())),
        'training': transform.training,
        'slots': list(transform.fields),
        'suffixes': [''.join(Path(name).suffixes[-2:]).lower() for name in names],
    }
    read, reads_any = keywords_of(transform)
    # Credentials may change while the content stays.
    for name in sorted((keywords.keys() if reads_any else keywords.keys() & read) - {'storage_options'}):
        value = keywords[name]
        items = value if isinstance(value, list | tuple) else [value]
        files = [Path(item) for item in items if isinstance(item, str | os.PathLike) and os.path.isfile(item)]
        description[f'option {name}'] = printer.digest([value, store.digests(files, 1)])
    mentioned = _names_mentioned(transform, printer.code_reached)
    for name, slot in zip(transform.fields, transform, strict=True):
        # A slot's fields count by name, unless the code looks at them.
        ignored = () if 'vocab' in mentioned else ('vocab', 'embed')
        looked_at = not mentioned.isdisjoint({name, 'flattened_fields', 'src', 'tgt'})
        if fields := fields_in(slot):
            settings = [{k: v for k, v in vars(f).items() if k not in ignored} if looked_at else f.name for f in fields]
            description[f'slot {name}'] = printer.digest(settings)
    return description, [code for code in printer.code_reached if isinstance(code, type)]


def _named_parameters(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)} - {'self', 'data'}


def _uses_of(variable: str, function: Callable[..., Any]) -> set[str] | None:
    """The constant keys that a function takes from its `**kwargs`, or `None` if it does anything less plain."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        code = function.__code__
        plain = variable not in code.co_cellvars and not _loads_local(function, variable)
        return set() if plain else None
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    uses = set()
    for node in ast.walk(tree):
        if not (isinstance(node, ast.Name) and node.id == variable):
            continue
        match parents[node], parents.get(parents[node]):
            case (ast.Subscript(slice=ast.Constant(value=str(key))), _) | (
                ast.Attribute(attr='get' | 'pop'),
                ast.Call(args=[ast.Constant(value=str(key)), *_]),
            ):
                uses.add(key)
            case ast.keyword(arg=None), ast.Call(func=ast.Attribute(ast.Call(ast.Name('super')), 'load')):
                uses.add(_FORWARDED)
            case _:
                return None
    return uses


def _loads_local(function: Callable[..., Any], variable: str) -> bool:
    steps = (step.argval for step in dis.get_instructions(function) if 'FAST' in step.opname)
    return any(variable == names or (isinstance(names, tuple) and variable in names) for names in steps)


def _names_mentioned(transform: Transform, code: list[Any]) -> set[str]:
    """Every transform names all its slots in these three members, without reading their fields."""
    members = [vars(kind).get(name) for kind in type(transform).__mro__ for name in ('__init__', 'src', 'tgt')]
    routine = [getattr(member, 'fget', member) for member in members]
    functions = [
        f for f in code if isinstance(f, FunctionType) and not library_identity(f.__globals__.get('__name__', ''))
    ]
    return {name for function in functions if function not in routine for name in names_in(function)}
