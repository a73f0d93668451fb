"""The view with a row for each document."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import offsets_of
from bucketdata.arrays.tensors import as_lists
from bucketdata.building.rows import Rows
from bucketdata.errors import FormatError
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.formats.conll.dependencies import get_arcs
from bucketdata.formats.conll.lines import DEPS
from bucketdata.regrouping.corpus import Regrouped
from bucketdata.regrouping.group import Share
from bucketdata.sources.format import miscounted
from bucketdata.support.checks import shorten
from bucketdata.transforms.transform import fields_in, slots_of

_ABSENT = ('_', None)


class WholeDocuments(Regrouped):
    """A document's tokens are those of its sentences, end to end.

    Where each sentence has a single value, a field with ids gets the one that they all share, and a raw field gets all.
    """

    batched = {'sentence_lens': 'sentence_lens'}

    def __init__(self, rows: Rows) -> None:
        numbers = rows.document_numbers()
        sources = rows.select(np.argsort(numbers, kind='stable'))
        super().__init__(sources, offsets_of(np.bincount(numbers)), 'by document')

    def attributes(self, row: int) -> dict[str, Any]:
        return {'sentence_lens': tuple(self._lengths_in(row))}

    def require_servable(self, kind: Kind) -> None:
        name = kind.field.name
        column = self.transform.fields[slots_of(self.transform)[name]]
        if kind.is_chart or column in ('HEAD', DEPS) or kind.field.fn is get_arcs:
            raise ValueError(
                f'by_document cannot serve field {name!r}, since heads and charts count words within one sentence. '
                'Read the documents through a transform without it.'
            )
        if kind.windows and kind.windows.context:
            raise ValueError(f'A whole document has no context, so make the encoder {name!r} without context=.')

    def check_cells(self, kind: Kind, row: int, slot: int, cells: Sequence[Any]) -> None:
        if kind.has_ids and not _are_tokens(cells) and len(values := _distinct(cells)) > 1:
            raise FormatError(
                f'{self.locate(row)}: field {kind.field.name!r} needs one value for this document, and its sentences '
                f'have {shorten(repr(values))}. For a value of each sentence, bind a RawField in its place.'
            )

    def joined(self, row: int, slot: int, cells: Sequence[Any]) -> Any:
        if _are_tokens(cells):
            return tuple(chain.from_iterable(cells))
        values = _distinct(cells) or [cells[0]]
        return values[0] if len(values) == 1 and self._has_ids(slot) else tuple(cells)

    def parted(self, row: int, slot: int, value: Any, cells: Sequence[Any]) -> Sequence[Share | None]:
        items = as_lists(value)
        if not isinstance(items, list) and not _are_tokens(cells):
            has_none = not _distinct(cells)
            return [(items, None) if has_none or cell not in _ABSENT else None for cell in cells]
        if not isinstance(items, list):
            raise FormatError(f'{self.locate(row)}: the document needs a value for each token, found {value!r}.')
        lengths = list(map(len, cells)) if _are_tokens(cells) else self._lengths_in(row)
        # If the source lacks the column, only the number of items tells whether they are of tokens or of sentences.
        is_lacking = all(cell is None for cell in cells)
        is_of_tokens = _are_tokens(cells) or (is_lacking and len(items) == sum(lengths))
        if not is_of_tokens and len(items) == len(cells):
            return [(item, None) for item in items]
        if not is_of_tokens and not is_lacking:
            raise FormatError(f'{self.locate(row)}: the document got {len(items)} values for {len(cells)} sentences.')
        if len(items) != sum(lengths):
            raise FormatError(f'{self.locate(row)}: the document {miscounted(len(items), sum(lengths))}')
        return [(items[start:stop], None) for start, stop in pairwise([0, *accumulate(lengths)])]

    def _has_ids(self, slot: int) -> bool:
        return any(kind_of(field).has_ids for field in fields_in(self.transform[slot]))


def _are_tokens(cells: Sequence[Any]) -> bool:
    """Subclasses do not count, since a tree is a subclass of list."""
    return all(type(cell) in (tuple, list) for cell in cells)


def _distinct(cells: Sequence[Any]) -> list[Any]:
    return list({repr(cell): cell for cell in cells if cell not in _ABSENT}.values())
