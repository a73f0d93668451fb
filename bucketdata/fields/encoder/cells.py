"""Tells what an encoder's cell holds: running text, words or ready ids. Anything else is refused."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.support.checks import shorten

# A string, a list of strings, or an array of ids.
Given = str | list[str] | Array
_TAKES = 'an encoder takes a string, a list of words or a list of ids'


def given(cell: Any, tokenizer: Sized, has_fn: bool) -> Given:
    if isinstance(cell, str):
        return encodable(cell)
    items = cell.tolist() if hasattr(cell, 'tolist') else cell
    classes = set(map(type, items)) if isinstance(items, list | tuple) else {None}
    if classes == {int}:
        n_ids = len(tokenizer)
        if not 0 <= min(items) <= max(items) < n_ids:
            odd = next(item for item in items if not 0 <= item < n_ids)
            raise ValueError(f"{odd} is not among the {n_ids:,} ids of its tokenizer. It may be another tokenizer's")
        return np.array(items, np.int64)
    if None not in classes and all(issubclass(each, str) for each in classes):  # type: ignore[arg-type]
        encodable(''.join(items))
        return list(items)
    remedy = 'Have its fn return one of those' if has_fn else 'Make one of those with fn='
    raise ValueError(f'{_TAKES}, and this is {_described(items)}: {shorten(repr(cell))}. {remedy}')


def given_lead(cell: Any, column: Any) -> Given:
    """The first text of a pair."""
    if not is_text_or_words(cell):
        raise ValueError(
            f'after={column!r} needs a string or a list of words there, and that is {_described(cell)}: '
            f'{shorten(repr(cell))}'
        )
    return given(cell, (), False)


def as_running(text: Given) -> str | Array:
    """A model that writes text learns it as it would stand on a page, so words are joined by spaces."""
    return ' '.join(text) if isinstance(text, list) else text


def is_text_or_words(cell: Any) -> bool:
    return isinstance(cell, str) or (isinstance(cell, list | tuple) and all(isinstance(word, str) for word in cell))


def encodable(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        found = error.object[max(error.start - 10, 0) : error.end + 10]
        raise ValueError(f'{found!a} holds half of a surrogate pair, which is no character. Remove it') from None
    return text


def _described(cell: Any) -> str:
    if isinstance(cell, Mapping):
        return 'an object'
    if isinstance(cell, list | tuple):
        return 'a list of lists' if any(isinstance(item, list | tuple) for item in cell) else 'another kind of list'
    if isinstance(cell, int | float):
        return 'a number'
    return 'missing' if cell is None else f'a {type(cell).__name__}'
