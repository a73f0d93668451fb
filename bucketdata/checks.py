"""Checks on what a caller passed or installed."""

import importlib
from numbers import Integral
from types import ModuleType
from typing import Any


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as a plain `int`, or say what is wrong with the argument called `name`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f'{name} must be a whole number of at least {minimum}, got {value!r}.')
    return int(value)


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
