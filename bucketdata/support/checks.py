"""Checks on what a caller passed, installed or hooked in."""

import importlib
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from numbers import Integral
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec('Arguments')
Result = TypeVar('Result')


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as a plain `int`, or say what is wrong with the argument called `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f'{name} must be a whole number of at least {minimum}, got {value!r}.')
    return int(value)


def check_fn(fn: Any) -> None:
    if fn is not None and not callable(fn):
        raise TypeError(f'fn must be a function of a cell, got {fn!r}.')


def skips_faults(on_error: Any) -> bool:
    if on_error not in ('raise', 'skip'):
        raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}.")
    return bool(on_error == 'skip')


def overrides(instance: object, *hooks: str) -> bool:
    """Whether any of these methods is not the library's own, on the instance or on its class."""
    for hook in hooks:
        scope = getattr(getattr(type(instance), hook), '__globals__', {})
        if hook in instance.__dict__ or not scope.get('__name__', '').startswith('bucketdata.'):
            return True
    return False


class FailedAt(Exception):
    """The user's code raised `args[1]` for the item at position `args[0]`. A caller that knows the file names it."""


def map_located(function: Callable[[Any], Any], items: list[Any], first: int) -> list[Any]:
    """`function` of each item. An error becomes `FailedAt`, with positions that count from `first`."""
    results: list[Any] = []
    try:
        results.extend(map(function, items))
        if len(results) < len(items):
            raise RuntimeError('A hook raised StopIteration.')
    except Exception as error:
        raise FailedAt(first + len(results), error) from error
    return results


def reraise_from_property(instance: object, name: str) -> None:
    """Raise a property's own `AttributeError` again. Python drops it, and calls `__getattr__` instead."""
    if hasattr(type(instance), name):
        object.__getattribute__(instance, name)


def never_stopping(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Turn a hook's `StopIteration` into an error. A torch loader would take it for the end of the epoch."""

    @wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except StopIteration as error:
            raise RuntimeError('A hook raised StopIteration while a batch was made.') from error

    return guarded


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition('.')[0]
        raise ImportError(
            f"This needs {package}, which bucketdata's `{extra}` extra provides. "
            f'Run `pip install {package}`, or `pip install ".[{extra}]"` in a checkout.'
        ) from error


def read_numbers(cell: Any) -> Any:
    """The number or the list that a string spells, and any other cell as it is."""
    if not isinstance(cell, str):
        return cell
    # Python would take 1_000 for a number.
    for read in (int, float, json.loads) if '_' not in cell else ():
        with suppress(ValueError, RecursionError):
            if type(numbers := read(cell)) in (int, float, list):
                return numbers
    remedy = (
        "For a decimal comma, pass fn=lambda cell: cell.replace(',', '.')" if ',' in cell else 'Convert it with fn='
    )
    raise ValueError(f'use_vocab=False needs numbers, found {shorten(cell)}. {remedy}')


def shorten(text: bytes | str, limit: int = 60) -> str:
    """Some text, quoted for a message."""
    text = text[: 4 * limit].decode(errors='replace') if isinstance(text, bytes) else text
    return repr(text if len(text) <= limit else text[:limit] + '…')


class Remarks:
    """Logs each warning once."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._logger.warning(message)
