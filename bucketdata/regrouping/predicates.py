"""The view with a row for each predicate."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import spread
from bucketdata.arrays.tensors import as_lists
from bucketdata.building.numericalizer import rows_digest
from bucketdata.building.rows import Rows
from bucketdata.errors import FormatError, StateError
from bucketdata.fields.chart import ChartColumn
from bucketdata.fields.kind import Kind
from bucketdata.formats.lines.grid import REST
from bucketdata.formats.lines.line import token_values
from bucketdata.regrouping.corpus import Regrouped
from bucketdata.regrouping.group import Share
from bucketdata.transforms.transform import slots_of

_NO_FRAME = ('_', '', None)


class Predicates(Regrouped):
    """A row has its sentence's cells, but only its own predicate's column of `rest`."""

    batched = {'predicates': 'predicate'}
    repeats_sentences = True

    def __init__(self, rows: Rows, name: str) -> None:
        transform = rows.members[0].corpus.transform
        slots = slots_of(transform)
        keys = list(getattr(transform, '_keys', ()))
        self._roles = keys.index(REST) if REST in keys else None
        if slots.get(name, self._roles) == self._roles:
            others = [each for each in slots if slots[each] != self._roles]
            raise ValueError(
                f'by_predicate takes the field that has a frame for each word, one of {others}; got {name!r}.'
            )
        self._frames = slots[name]
        if any(each.corpus.overlay.is_on_batch(self._frames, own) for each, _, own in rows.by_member()):
            raise StateError(
                f'A cached dataset does not keep the predictions for {name!r}, so the view would have the frames of '
                'the file. Write them first, and call by_predicate on a dataset of that output.'
            )
        found = []
        for position, frames in enumerate(map(as_lists, rows.raw_values(name))):
            if not isinstance(frames, list):
                corpus, row = rows.corpus_of(int(rows.numbers[position]))
                raise FormatError(f'{corpus.locate(row)}: {name!r} needs a frame or _ for each word, found {frames!r}.')
            found.append(_predicates_in(frames))
        counts = np.array(list(map(len, found)), np.int64)
        self._words = np.array([word for words in found for word in words], np.int64)
        # Each row's column, and how many its sentence has.
        self._columns = spread(0, counts)
        self._widths = counts.repeat(counts)
        sources = rows.select(np.arange(len(rows)).repeat(counts))
        super().__init__(sources, np.arange(len(sources) + 1), f'by predicate {rows_digest(self._words)[:16]}')
        # The file's roles of each sentence whose predicates were changed since. They no longer fit it.
        self._outdated = {} if self._roles is None else dict(self._outdated_roles(rows, found, self._roles))

    def attributes(self, row: int) -> dict[str, Any]:
        return {'predicate': int(self._words[row])}

    def joined(self, row: int, slot: int, cells: Sequence[Any]) -> Any:
        if slot != self._roles:
            return cells[0]
        return ChartColumn(labels[self._columns[row]] for labels in self._chart(row, cells[0]))

    def parted(self, row: int, slot: int, value: Any, cells: Sequence[Any]) -> Sequence[Share | None]:
        if slot not in (self._roles, self._frames):
            return [(value, None)]
        word = int(self._words[row])
        is_one_frame = slot == self._frames and isinstance(value, str)
        labels = [value] * len(cells[0]) if is_one_frame else self._labels(row, value, len(cells[0]))
        if slot == self._frames and labels[word] in _NO_FRAME:
            raise FormatError(f'{self.locate(row, word)}: this predicate has a column of roles, so it needs a frame.')
        if slot == self._frames:
            return [([*cells[0][:word], labels[word], *cells[0][word + 1 :]], word)]
        column = int(self._columns[row])
        pairs = zip(self._chart(row, cells[0]), labels, strict=True)
        return [([[*others[:column], label, *others[column + 1 :]] for others, label in pairs], column)]

    def check_cells(self, kind: Kind, row: int, slot: int, cells: Sequence[Any]) -> None:
        if slot == self._roles and self._is_outdated(row, cells[0]):
            raise FormatError(
                f"{self.locate(row)}: the frames were changed, and the roles are still those of the file's predicates. "
                'Assign the roles too or, to predict them, call transform.eval() first.'
            )
        if slot == self._roles and len(cells[0][0]) != self._widths[row]:
            raise FormatError(
                f'{self.locate(row)}: the sentence has {self._widths[row]} frame(s) and {len(cells[0][0])} column(s) '
                'of roles. Give each predicate one or, to predict the roles, call transform.eval() first.'
            )

    def _chart(self, row: int, cell: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
        """The sentence's roles. They are blank if they belong to other predicates than the sentence now has."""
        width = int(self._widths[row])
        return cell if len(cell[0]) == width and not self._is_outdated(row, cell) else [['_'] * width] * len(cell)

    def _outdated_roles(self, rows: Rows, predicates: list[list[int]], roles: int) -> Iterator[tuple[int, Any]]:
        for number, words in zip(rows.numbers.tolist(), predicates, strict=True):
            corpus, row = rows.corpus_of(number)
            is_changed = corpus.overlay.latest(row, self._frames) and not corpus.overlay.latest(row, roles)
            if is_changed and _predicates_in(corpus.in_source(row, self._frames)) != words:
                yield number, corpus.in_source(row, roles)

    def _is_outdated(self, row: int, cell: Any) -> bool:
        return bool(self._outdated.get(int(self.numbers[row])) == cell)

    def _labels(self, row: int, value: Any, length: int) -> list[Any]:
        try:
            return token_values(as_lists(value), length)
        except ValueError as error:
            raise FormatError(
                f'{self.locate(row)}: the value for this predicate cannot be assigned: {error}'
            ) from error


def _predicates_in(frames: Any) -> list[int]:
    return [word for word, frame in enumerate(frames or ()) if frame not in _NO_FRAME]
