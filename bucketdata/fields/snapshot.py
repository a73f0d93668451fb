"""Tells whether a field has changed since something was made from it."""

from __future__ import annotations

import operator
from collections.abc import Sized

from bucketdata.fields.field import GivesKnownPieces
from bucketdata.fields.kind import kind_of
from bucketdata.fields.raw import RawField


class FieldSnapshot:
    """Equal to a later one while the field has the very same attributes, and no vocabulary has grown."""

    def __init__(self, field: RawField) -> None:
        self._objects = [field, *vars(field).values(), *vars(kind_of(field).field).values()]
        vocab = getattr(field, 'vocab', None)
        tokenizer = getattr(field, 'tokenize', None)
        n_pieces = len(tokenizer) if isinstance(tokenizer, GivesKnownPieces) else 0
        self._sizes = len(self._objects), len(vocab) if isinstance(vocab, Sized) else 0, n_pieces

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, FieldSnapshot) or self._sizes != other._sizes:
            return False
        return all(map(operator.is_, self._objects, other._objects))
