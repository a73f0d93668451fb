"""Spells assigned values as the cells of a spreadsheet."""

import json
import re
import warnings
from collections.abc import Callable
from typing import Any

from bucketdata.support.checks import shorten

# A list of strings or of numbers, as JSON or Python spells it.
LIST = re.compile(r"""\[['"\d-].*['"\d]\]""", re.DOTALL)
# What a spreadsheet would run as a formula. Signs alone, as in the label `++`, are safe, and so is a `_NUMBER`.
_FORMULA = re.compile(r'\s*[=+\-@](?![+\-]*$)|[\t\r]')
# A spreadsheet runs nothing for a class such as `-ve`, though it shows an error.
_SIGNED_WORD = re.compile(r'[+-][A-Za-z-]+')
_NUMBER = re.compile(r'[+-](\d+([.,]\d*)?|\.\d+)([eE][+-]?\d+)?')


def cell_text(value: Any) -> str:
    """`None` is an empty cell, and a list or a mapping is its JSON."""
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    if value is not None and not isinstance(value, str | int | float):
        raise ValueError(f'a cell needs a string, a number or a list, found {shorten(repr(value))}.')
    return '' if value is None else str(value)


def new_cell(value: Any, before: str, is_known: Callable[[str], bool]) -> str:
    """The cell for an assigned value. If the cell `before` already spells that value, it stays as it is.

    `is_known` says whether the column has a given cell already.
    """
    text = cell_text(value)
    if text == before or (not isinstance(value, str) and _spells(before, text)):
        return before
    if isinstance(value, list | tuple) and before.strip()[:1] not in ('', '['):
        is_number = list(map(type, value)) == [float]
        remedy = (
            'For one score, squeeze that axis.' if is_number else 'Join the items as the file does, and assign that.'
        )
        raise ValueError(f'a list is written as JSON, and this cell held {shorten(before)}. {remedy}')
    if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        if _SIGNED_WORD.fullmatch(text) and is_known(text):
            return text
        if f"'{text}" != before:
            warnings.warn(
                "A value starts like a spreadsheet's formula, so its cell gets a ' before it. Reading keeps that, "
                'unless the field has fn=lambda cell: cell.removeprefix("\'").',
                stacklevel=1,
            )
        return f"'{text}"
    return text


def _spells(cell: str, text: str) -> bool:
    """Whether two texts are the same number or list."""
    try:
        return bool(json.loads(cell) == json.loads(text))
    except (ValueError, RecursionError):
        return False
