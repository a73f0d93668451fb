"""New cells for many sentences at once, which a format splices into their text without reading each one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of


class CellRule(NamedTuple):
    """Says which values a column takes as they stand, at that `position` of each token's line."""

    position: int
    # The fewest tokens that a sentence with this value must have. It is infinite where `render` has to judge it.
    least_length: Callable[[str], float]


class NewColumn(NamedTuple):
    """Among some sentences, number `where[i]` gets `cells[i]`: a value for each token, with tabs between them."""

    position: int
    where: Array
    cells: Sequence[bytes]


def are_covered(columns: Sequence[NewColumn], n_sentences: int) -> Array:
    """Whether each of the sentences gets a cell of any of these columns."""
    flags = np.zeros(n_sentences, bool)
    for column in columns:
        flags[column.where] = True
    return flags


class Spans(NamedTuple):
    """Whole lines, among which sentence `i` is `text[starts[i]:stops[i]]`."""

    text: bytes
    starts: Array
    stops: Array

    @staticmethod
    def of(sentences: Sequence[bytes]) -> 'Spans':
        bounds = offsets_of([len(sentence) + 1 for sentence in sentences])
        return Spans(b'\n'.join(sentences), bounds[:-1], bounds[1:] - 1)

    def sentence(self, place: int) -> bytes:
        return self.text[self.starts[place] : self.stops[place]]
