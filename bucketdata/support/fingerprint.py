"""Fingerprints of values and of the code that they can reach, equal across processes and paths."""

import copyreg
import dis
import hashlib
import importlib
import inspect
import logging
import os
import sys
import sysconfig
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from functools import cache, cached_property, partialmethod
from itertools import islice
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from bucketdata.support.memos import size_before_use

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...), type(NotImplemented)})
_COMPILED = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_DESCRIPTORS = (staticmethod, classmethod, property, cached_property, partialmethod)
_MOST_HOLDERS = 8


class Unfingerprintable(Exception):
    """Nothing can vouch for what some code will give. The message says why."""


class PartlyKeyed:
    """A base for objects whose `cache_key` covers only what cannot be fingerprinted. Their attributes still count."""


def cache_key_of(value: Any) -> Any:
    """An object's `cache_key`, be that a value, a property or a method, or `None`."""
    # Through the class and the instance's own dict, since some objects answer to any attribute.
    if 'cache_key' not in getattr(value, '__dict__', ()) and not hasattr(type(value), 'cache_key'):
        return None
    key = value.cache_key
    if not callable(key):
        return key
    # Other libraries have methods of this name that take arguments.
    return None if any(p.default is p.empty for p in inspect.signature(key).parameters.values()) else key()


def fingerprint(value: Any, *, lenient: bool = False) -> str:
    """A digest of a value, and of the user's code and data that it refers to by name.

    An object with a `cache_key` is known by that and its class. `lenient` passes over what cannot be read.
    """
    return Fingerprinter(lenient).digest(value)


def is_self_contained(value: Any) -> bool:
    """Whether nothing that it reaches is a lock, a pipe or the like, which forked processes would share."""
    try:
        Fingerprinter(trusts_keys=False).digest(value)
    except Unfingerprintable:
        return False
    return True


class Fingerprinter:
    """`notes(name, make)` gives the digest that any process has noted under that name, or else makes and notes it."""

    def __init__(
        self,
        lenient: bool = False,
        trusts_keys: bool = True,
        notes: Callable[[str, Callable[[], str]], str] | None = None,
    ) -> None:
        self._lenient = lenient
        self._trusts_keys = trusts_keys
        self.notes = notes
        self._open: list[int] = []
        self._code_seen: dict[int, tuple[int, Any]] = {}
        self.containers_reached: list[dict[Any, Any] | list[Any]] = []
        # The outermost objects with attributes: by id in the digest under way, and by each digest that is done.
        self._holders: dict[int, Any] = {}
        self._holders_by_digest: dict[str, list[Any]] = {}

    @property
    def code_reached(self) -> list[Any]:
        """The functions and classes that were described."""
        return [code for _, code in self._code_seen.values()]

    def digest(self, value: Any) -> str:
        self._holders = {}
        try:
            digest = self._digest(value)[:32]
        except RecursionError:
            if self._lenient:
                return 'too deep'
            raise Unfingerprintable('it is nested too deeply') from None
        if self._holders:
            self._holders_by_digest[digest] = list(self._holders.values())
        return digest

    def attributes_behind(self, description: dict[str, Any]) -> dict[str, dict[str, str]]:
        """For the entries whose digests cover objects, a short digest of each of those objects' attributes."""
        return {
            entry: {
                f'{type(holder).__name__}.{name}': fingerprint(attribute, lenient=True)[:8]
                for holder in holders
                for name, attribute in vars(holder).items()
            }
            for entry, value in description.items()
            for digest, holders in self._holders_by_digest.items()
            if digest in str(value)
        }

    def _digest(self, value: Any) -> str:
        if type(value) in _SCALARS:
            return _hash(ascii(value))
        if isinstance(value, FunctionType | type):
            # Code refers to code in a web, so each piece is described once.
            if id(value) in self._code_seen:
                return f'code {self._code_seen[id(value)][0]}'
            self._code_seen[id(value)] = len(self._code_seen), value
        if id(value) in self._open:
            return f'cycle {self._open[::-1].index(id(value))}'
        self._open.append(id(value))
        try:
            return _hash(' '.join(map(self._digest, self._parts(value))))
        finally:
            self._open.pop()

    def _leniently(self, value: Any) -> str:
        before = self._lenient
        self._lenient = True
        try:
            return self._digest(value)
        finally:
            self._lenient = before

    def _parts(self, value: Any) -> list[Any]:
        kind = type(value)
        if kind is list:
            self.containers_reached.append(value)
        if kind in (list, tuple):
            return [kind.__name__, *([ascii(value)] if _SCALARS.issuperset(map(type, value)) else value)]
        if kind is MappingProxyType:
            return ['dict', list(value), list(value.values())]
        if kind is dict:
            keys = self._keys(value)
            return ['dict', keys, [value[key] for key in keys]]
        if isinstance(value, set | frozenset):
            return [kind, getattr(value, '__dict__', None), sorted(map(self._digest, sorted(value, key=repr)))]
        if isinstance(value, ModuleType):
            return self._module_parts(value)
        if isinstance(value, type):
            return self._class_parts(value)
        if isinstance(value, MethodType):
            return ['method', value.__func__, value.__self__]
        if self._trusts_keys and (key := cache_key_of(value)) is not None:
            return ['key', key, self._leniently([kind, vars(value) if isinstance(value, PartlyKeyed) else None])]
        if isinstance(value, FunctionType):
            return self._function_parts(value)
        if isinstance(value, CodeType):
            arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount
            handlers = getattr(value, 'co_exceptiontable', b'')
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, arguments, handlers]
        return self._object_parts(value)

    def _keys(self, mapping: dict[Any, Any]) -> list[Any]:
        """Sorted, since a dict that is made from a set has another order in every process."""
        self.containers_reached.append(mapping)
        return sorted(islice(mapping, size_before_use(mapping)), key=repr)

    def _object_parts(self, value: Any) -> list[Any]:
        if isinstance(value, BuiltinFunctionType):
            owner = value.__self__
            return [
                'builtin',
                value.__qualname__,
                library_identity(value.__module__ or 'builtins'),
                _unless_module(owner),
            ]
        if isinstance(value, staticmethod | classmethod):
            return [type(value).__name__, value.__func__]
        if isinstance(value, property):
            return ['property', value.fget, value.fset]
        if isinstance(value, cached_property | partialmethod):
            return [type(value), value.func, getattr(value, 'args', None), getattr(value, 'keywords', None)]
        if isinstance(value, type(library_identity)):
            return ['lru_cache', value.__wrapped__]
        if type(value) is getattr(sys.modules.get('regex'), 'Pattern', None):
            # Its pickle holds compiled code, in which sets have another order in every process.
            return [type(value), value.pattern, value.flags, value.named_lists]
        if isinstance(value, logging.Logger) or value is sys.stdout or value is sys.stderr:
            return ['output']
        if isinstance(value, torch.Tensor):
            # A copy, since a tensor of one element or none counts as contiguous with any stride.
            flat = value.detach().cpu().to_dense().reshape(-1)
            data = flat.new_empty(len(flat)).copy_(flat).view(torch.uint8).numpy()
            return ['tensor', str(value.dtype), tuple(value.shape), hashlib.sha256(data.data).hexdigest()]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return ['ndarray', str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            recipe = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:  # An object may refuse to be pickled in any way.
            if self._lenient:
                return ['opaque', type(value).__qualname__]
            raise Unfingerprintable(f'it refers to a {type(value).__qualname__} object') from error
        if isinstance(recipe, str):
            return ['global', type(value), recipe, getattr(value, '__wrapped__', None)]
        self._note_holder(value)
        if isinstance(value, dict) and not isinstance(value, OrderedDict):
            keys = self._keys(value)
            recipe = *recipe[:3], keys, [dict.get(value, key) for key in keys]
            recipe = recipe[2:] if isinstance(value, Counter) else recipe  # Its arguments are its items again.
        return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in recipe)]

    def _note_holder(self, value: Any) -> None:
        is_outermost = len(self._holders) < _MOST_HOLDERS and self._holders.keys().isdisjoint(self._open)
        if (
            is_outermost
            and type(value).__dictoffset__
            and vars(value)
            and not type(value).__module__.startswith('bucketdata.')
        ):
            self._holders[id(value)] = value

    def _function_parts(self, function: FunctionType) -> list[Any]:
        closure = []
        for cell in function.__closure__ or ():
            try:
                closure.append(cell.cell_contents)
            except ValueError:
                closure.append('unbound')
        # `functools.wraps` copies `__module__`, but not the globals.
        module_name = function.__globals__.get('__name__') or ''
        if library := library_identity(module_name):
            name = (
                function.__code__.co_name if library == 'bucketdata' else f'{module_name}.{function.__code__.co_name}'
            )
            defaults = [function.__defaults__, function.__kwdefaults__] if '<locals>' in function.__qualname__ else []
            return ['library function', library, name, function.__qualname__, closure, defaults]
        reached = {**dict(zip(function.__code__.co_freevars, closure, strict=True)), **_globals_and_imports(function)}
        names = names_in(function)
        referred = [(name, _mentioned(value, names)) for name, value in reached.items()]
        given = [*reached.values(), *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        names |= {value for value in given if type(value) is str}
        variables = sorted(names & os.environ.keys()) if names & {'environ', 'getenv'} else []
        referred += [(name, os.environ[name]) for name in variables]
        return [function.__code__, function.__defaults__, function.__kwdefaults__, vars(function), referred]

    def _module_parts(self, module: ModuleType) -> list[Any]:
        if _is_users_source(module):
            return sorted((name, member) for name, member in vars(module).items() if not name.startswith('__'))
        library = library_identity(module.__name__)
        if library is None and not self._lenient:
            raise Unfingerprintable(f'it uses the compiled module {module.__name__}, which pip did not install')
        return ['library', module.__name__, library]

    def _class_parts(self, kind: type) -> list[Any]:
        # A class that is made at run time may claim a library's module without being in it.
        found = '<locals>' not in kind.__qualname__ and hasattr(
            sys.modules.get(kind.__module__), kind.__qualname__.partition('.')[0]
        )
        library = library_identity(kind.__module__)
        if (library and found) or kind.__flags__ & _COMPILED:
            return ['library class', library, None if library == 'bucketdata' else kind.__module__, kind.__qualname__]
        members = {name: member for name, member in vars(kind).items() if not _is_bookkeeping(name, member)}
        return ['class', kind.__name__, kind.__bases__, sorted(members.items())]


def _mentioned(value: Any, names: set[str], above: tuple[ModuleType, ...] = ()) -> Any:
    """Of a user's module, just the members that the code names count. If it names none, it passes the module on."""
    if not isinstance(value, ModuleType) or not _is_users_source(value):
        return value
    if value in above:
        return []
    members = sorted(names & vars(value).keys())
    return [(name, _mentioned(vars(value)[name], names, (*above, value))) for name in members] or value


def _is_bookkeeping(name: str, member: Any) -> bool:
    """Whether Python added this to a class, or it says only where the class was written."""
    is_code = callable(member) or isinstance(member, _DESCRIPTORS)
    return name in ('_abc_impl', '__annotate_func__') or (name.startswith('__') and name.endswith('__') and not is_code)


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _unless_module(owner: Any) -> Any:
    return None if isinstance(owner, ModuleType) and library_identity(owner.__name__) else owner


def _is_users_source(module: ModuleType) -> bool:
    return not library_identity(module.__name__) and not str(getattr(module, '__file__', '')).endswith(('.so', '.pyd'))


@cache
def library_identity(module: str) -> str | None:
    """What stands for all the code of an installed module, or `None` if its code must be looked at."""
    package = module.partition('.')[0]
    if package == 'bucketdata':
        return package  # Descriptions carry the revision of our own code.
    imported = sys.modules.get(package)
    file = getattr(imported, '__file__', None)
    in_stdlib = file is None or file.startswith((sysconfig.get_path('stdlib'), sysconfig.get_path('platstdlib')))
    if package in sys.stdlib_module_names and in_stdlib:
        return f'python {sys.version_info.major}.{sys.version_info.minor}'
    if file is None or package == '__main__':
        return None
    site = Path(file).parents[1 if hasattr(imported, '__path__') else 0]
    return _installed_digest(site, package)


@cache
def _installed_digest(site: Path, package: str) -> str | None:
    """A version number is not enough: people reinstall their own packages without raising it."""
    records = sorted(site.glob('*.dist-info/RECORD'))
    named_alike = [path for path in records if path.parent.name.lower().startswith(f'{package.lower()}-')]
    for record in named_alike or records:
        lines = record.read_text(encoding='utf-8').splitlines()
        own = sorted(line for line in lines if line.startswith((f'{package}/', f'{package}.')) and 'sha256=' in line)
        if own:
            return hashlib.sha256('\n'.join(own).encode()).hexdigest()
    return None


def names_in(function: FunctionType) -> set[str]:
    """The globals, attributes and strings that a function mentions."""
    codes = _nested_code(function.__code__)
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}


def _globals_and_imports(function: FunctionType) -> dict[str, Any]:
    """The values of the globals that a function loads, and the modules that it imports, by the name it uses."""
    scope = function.__globals__
    reached = {}
    for code in _nested_code(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != 'EXTENDED_ARG']
        for number, step in enumerate(steps):
            if step.opname in ('LOAD_GLOBAL', 'LOAD_NAME') and step.argval in scope:
                reached[step.argval] = scope[step.argval]
            elif step.opname == 'IMPORT_NAME':
                level = steps[number - 2].argval
                members = steps[number - 1].argval
                try:
                    module = importlib.__import__(step.argval, scope, None, members or (), level)
                except ImportError:
                    module = None
                reached[f'{step.argval} {members}' if members else str(steps[number + 1].argval)] = module
    return reached


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
