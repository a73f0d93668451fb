"""Which keywords a transform's `load` reads, as far as its code shows."""

import ast
import dis
import inspect
import textwrap
from collections.abc import Callable, Mapping
from typing import Any

from bucketdata.support.fingerprint import names_in
from bucketdata.transforms.chunk_transform import ChunkTransform
from bucketdata.transforms.transform import Transform

_FORWARDED = '**'


def keywords_of(transform: Transform) -> tuple[set[str], bool]:
    """The keywords that `load` is seen to read, and whether it may read others."""
    loads = [vars(owner)['load'] for owner in (transform, *type(transform).__mro__) if 'load' in vars(owner)]
    names: set[str] = set()
    for load in loads:
        if load is ChunkTransform.load:
            assert isinstance(transform, ChunkTransform)
            return names | transform._reader_options(), False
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


def keywords_read(transform: Transform, keywords: Mapping[str, Any]) -> set[str]:
    read, reads_any = keywords_of(transform)
    # Credentials may change while the content stays.
    return (set(keywords) if reads_any else keywords.keys() & read) - {'storage_options'}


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
