"""Where a batch's predictions go. For a format's sentences they go to the overlays by row, and no object is made."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.building.build import Selection
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.transforms.overlay import Link, Loan, Overlay
from bucketdata.transforms.sentence import cells_for, predict_each
from bucketdata.transforms.transform import field_named, slots_of


class Share(NamedTuple):
    """The `rows` of one corpus that a batch has at the places `where`, and the overlay that has their predictions."""

    corpus: ChunkCorpus
    overlay: Overlay
    where: Array
    rows: Array


def shares_of(selection: Selection) -> list[Share]:
    """There are none if the batch has sentences that only their objects know, such as a user's own."""
    if selection.served_by is None or selection.served_by is not selection.build:
        return []
    shares = []
    for member, where, rows in selection.build.rows.select(selection.positions).by_member():
        if not isinstance(member.corpus, ChunkCorpus):
            return []
        if member.corpus not in selection.overlays:
            selection.overlays[member.corpus] = member.corpus.overlay.for_batch()
        overlay = selection.overlays[member.corpus]
        shares.append(Share(member.corpus, overlay, np.arange(len(selection))[where], rows.astype(np.int64)))
    return shares


def predict(selection: Selection, name: str, values: Sequence[Any]) -> None:
    """Assign a prediction to each of a batch's sentences."""
    shares = shares_of(selection)
    if not shares or not all(_is_column(share.corpus, name) for share in shares):
        predict_each(selection.sentences, name, values)
        return
    loan = Loan()
    try:
        for corpus, overlay, where, rows in shares:
            kind = kind_of(field_named(corpus.transform, name))
            cells = (kind.to_cell(values[n], partial(_lent_cells, selection, n, kind, loan)) for n in where.tolist())
            overlay.predict(rows.tolist(), slots_of(corpus.transform)[name], cells, name)
    finally:
        loan.end()


def _is_column(corpus: ChunkCorpus, name: str) -> bool:
    return slots_of(corpus.transform).get(name, corpus.n_slots) < corpus.n_slots


def _lent_cells(selection: Selection, place: int, kind: Kind, loan: Loan, filled: bool = False) -> tuple[Any, ...]:
    """Lent, since a field may make its new cell by changing the old one in place, which must not count as an edit."""
    sentence = selection.sentences[place]
    link = cast(Link, sentence.fields)
    link.overlay.lend(link.row, loan)
    return cells_for(sentence, kind, filled)
