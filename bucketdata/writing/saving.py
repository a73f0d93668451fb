"""Writes what a dataset's overlays keep."""

from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.building.rows import Rows
from bucketdata.corpus.corpus import NewCells
from bucketdata.errors import StateError
from bucketdata.sources.new_columns import NewColumn
from bucketdata.transforms.overlay import Address, is_cell
from bucketdata.writing.gold import Gold, require_blankable
from bucketdata.writing.new_cell import NewCell
from bucketdata.writing.patches import Patcher
from bucketdata.writing.request import Request
from bucketdata.writing.splicing import write_rows


class Kept(NamedTuple):
    """The `numbers` of some rows for which a corpus's overlay keeps a value at one address."""

    address: Address
    numbers: Array
    are_predictions: bool


class _KeptCells:
    """The changes that the overlays of the rows' corpora keep."""

    def __init__(self, rows: Rows) -> None:
        self.patcher = Patcher(rows)
        self._rows = rows

    def columns(self, numbers: Array) -> list[NewColumn]:
        corpus, row = self._rows.corpus_of(int(numbers[0]))
        start = numbers[0] - row
        return [column.new for column in self.patcher.plain(corpus, corpus.overlay, numbers - start).columns]

    def patch(self, number: int, placeholders: NewCells) -> bytes | None:
        corpus, row = self._rows.corpus_of(number)
        if not corpus.overlay.assigned(row):
            return None
        cells, patch = self.patcher.patch(corpus, corpus.sentence(row))
        return patch if placeholders.keys() <= cells.keys() else corpus.patch_of(row, placeholders | cells)

    def cells(self, number: int) -> dict[Any, NewCell]:
        corpus, row = self._rows.corpus_of(number)
        assigned = ((at, each) for at, each in corpus.overlay.assigned(row).items() if corpus.writes(at))
        predicted = corpus.overlay.predicted(row)
        return {
            corpus.cell_key(row, at): NewCell(each.value, each.places, at not in predicted) for at, each in assigned
        }


def kept_in(rows: Rows) -> list[Kept]:
    """All that is assigned to these rows, kept, and written."""
    kept = []
    for number, _, own in rows.picks().shares:
        corpus = rows.members[number].corpus
        corpus._settle(own)
        for by_address, are_predictions in ((corpus.overlay.edits, False), (corpus.overlay.predictions, True)):
            for address in filter(corpus.writes, by_address):
                if found := sorted(by_address[address].keys() & own.tolist()):
                    kept.append(Kept(address, np.array(found) + rows.bounds[number], are_predictions))
    return kept


def is_on_batches(rows: Rows) -> bool:
    """Whether any of these rows has a prediction that only a batch of a cached corpus was given."""
    shares = ((member.corpus, own) for member, _, own in rows.by_member())
    return any(
        corpus.overlay.is_on_batch(address, own)
        for corpus, own in shares
        for address in filter(corpus.writes, corpus.overlay.on_batches)
    )


def save(request: Request) -> None:
    rows = request.rows
    if is_on_batches(rows):
        raise StateError(
            'A cached dataset does not keep what is assigned to its batches, so save() would lose it. '
            'Write each batch through `with dataset.writer(path) as writer: writer.write(batch)`.'
        )
    if request.blank:
        require_blankable(request)
    kept = [each for each in kept_in(rows) if is_cell(each.address)]
    slots = {each.address for each in kept if isinstance(each.address, int)}
    predicted = {each.address for each in kept if each.are_predictions}
    has_places = has_cells_in_part(rows)
    changes = _KeptCells(rows)
    gold = Gold(request, slots, predicted, changes.cells, has_places)
    write_rows(request, changes, slots, gold)
    changes.patcher.report()
    changed = [each.numbers for each in kept if each.address in predicted]
    gold.report(
        np.concatenate(changed) if changed else request.served.numbers,
        "got no prediction, and keep the source's labels",
    )


def has_cells_in_part(rows: Rows) -> bool:
    return any(each.has_places() for member in rows.members for each in member.corpus.overlay.predictions.values())
