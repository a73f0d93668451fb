"""What a function's bytecode refers to."""

import dis
import importlib
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

_ATTRIBUTE_LOADS = ('LOAD_ATTR', 'LOAD_METHOD')


def names_in(function: FunctionType) -> set[str]:
    """The globals, attributes and strings that a function mentions."""
    codes = _nested_code(function.__code__)
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}


def names_used_whole(function: FunctionType) -> set[str]:
    """The names whose value is used for more than looking up an attribute, such as by passing it on."""
    used: set[str] = set()
    for code in _nested_code(function.__code__):
        for step, following in pairwise(_steps(code)):
            if 'LOAD' in step.opname:
                *others, last = step.argval if isinstance(step.argval, tuple) and step.argval else (step.argval,)
                used.update(name for name in others if isinstance(name, str))
                used.update([last] if isinstance(last, str) and following.opname not in _ATTRIBUTE_LOADS else [])
    return used


def globals_and_imports(function: FunctionType) -> dict[str, Any]:
    """The values of the globals that a function loads, and the modules that it imports, by the name it uses."""
    scope, reached = function.__globals__, {}
    for code in _nested_code(function.__code__):
        steps = _steps(code)
        for number, step in enumerate(steps):
            if step.opname in ('LOAD_GLOBAL', 'LOAD_NAME') and step.argval in scope:
                reached[step.argval] = scope[step.argval]
            elif step.opname == 'IMPORT_NAME':
                level, members = steps[number - 2].argval, steps[number - 1].argval
                try:
                    module = importlib.__import__(step.argval, scope, None, members or (), level)
                except ImportError:
                    module = None
                reached[f'{step.argval} {members}' if members else str(steps[number + 1].argval)] = module
    return reached


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != 'EXTENDED_ARG']


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)
