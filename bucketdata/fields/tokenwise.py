"""Declares that a `fn` treats each token alone, which lets it run once for each distinct token."""

from collections.abc import Callable, Iterable
from typing import Any

from bucketdata.support.checks import overrides

# Functions of a sentence that are not `per_token` objects, each with the function of a token that it maps.
TOKEN_FUNCTIONS: list[tuple[Callable[..., Any], Callable[[Any], Any]]] = []


class per_token:
    """Make a field's `fn` out of a pure function of one token.

    >>> shape = per_token(lambda word: 'X' if word.istitle() else 'x')
    >>> shape(['Ada', 'sings'])
    ['X', 'x']
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.token_function = function

    def __repr__(self) -> str:
        return f'per_token({getattr(self.token_function, "__name__", self.token_function)})'

    def __call__(self, sequence: Iterable[Any]) -> list[Any]:
        return [self.token_function(token) for token in sequence]


def token_function(fn: Any) -> Any:
    """The function of one token that a field's `fn` maps, or `None` if it is not known to be such."""
    if isinstance(fn, per_token) and not overrides(fn, '__call__'):
        return fn.token_function
    return next((of_token for of_sentence, of_token in TOKEN_FUNCTIONS if of_sentence is fn), None)
