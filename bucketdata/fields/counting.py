"""How a field's `build` counts the tokens of whatever data it is given."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.strings import Strings
from bucketdata.errors import FormatError
from bucketdata.fields.kind import kind_of

# Distinct tokens, and how often each occurs. `Strings` are sorted.
TokenCounts = tuple[list[Any] | Strings, Array]


class Countable:
    """Data that counts a field's tokens itself, which is faster than reading its values one by one."""

    def _token_counts(self, field: Any) -> list[TokenCounts]:
        """The counts of each dataset that this is or holds."""
        raise NotImplementedError

    def _binding(self, name: str) -> list[Any]:
        """Those of the datasets that this is or holds which have a field of that name."""
        raise NotImplementedError

    def _class_names(self, field: Any) -> list[str] | None:
        """What the field's column calls the numbers in it, if it is a Hugging Face `ClassLabel`."""
        raise NotImplementedError


def datasets_in(data: Any) -> list[Any]:
    if not isinstance(data, list | tuple | Mapping):
        return [data]
    return [each for item in (data.values() if isinstance(data, Mapping) else data) for each in datasets_in(item)]


def token_counts(data: Any, field: Any) -> Iterator[TokenCounts]:
    """The counts of each dataset in `data`."""
    for dataset in datasets_in(data):
        if isinstance(dataset, Countable):
            yield from dataset._token_counts(field)
        else:
            counts = Counter(chain.from_iterable(map(kind_of(field).tokens, getattr(dataset, field.name))))
            yield list(counts), np.array(list(counts.values()), np.int64)


def summed(results: Iterable[TokenCounts]) -> Counter[Any]:
    totals: Counter[Any] = Counter()
    for tokens, counts in results:
        for token, count in zip(tokens, counts.tolist(), strict=True):
            totals[token] += count
    return totals


def sorted_counts(field: Any, counts: Counter[Any]) -> TokenCounts:
    try:
        tokens = sorted(counts)
    except TypeError:
        examples = list({type(token): token for token in counts}.values())
        raise FormatError(
            f'Field {field.name!r} has tokens of several types, such as {examples}. Convert them, as with '
            'fn=per_token(str).'
        ) from None
    return tokens, np.array([counts[token] for token in tokens], np.int64)
