"""Writes what a dataset's overlays keep, and says where a file of predictions still has the source's labels."""

import logging
from collections.abc import Collection
from typing import NamedTuple, cast

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.building.rows import Rows
from bucketdata.errors import StateError
from bucketdata.files.outputs import Output
from bucketdata.transforms.overlay import Address
from bucketdata.transforms.transform import fields_in, slots_of
from bucketdata.writing.patches import Patcher
from bucketdata.writing.splicing import write_rows

logger = logging.getLogger(__name__)


class Kept(NamedTuple):
    """The `numbers` of some rows for which a corpus's overlay keeps a value at one address."""

    address: Address
    numbers: Array
    are_predictions: bool


def kept_in(rows: Rows) -> list[Kept]:
    """All that is assigned to these rows, kept, and written."""
    kept = []
    for number, _, own in rows.picks().shares:
        corpus = rows.members[number].corpus
        corpus.overlay.settle()
        for by_address, are_predictions in ((corpus.overlay.edits, False), (corpus.overlay.predictions, True)):
            for address in filter(corpus.writes, by_address):
                if len(found := np.intersect1d(own, np.fromiter(by_address[address], np.int64))):
                    kept.append(Kept(address, found + rows.bounds[number], are_predictions))
    return kept


def is_on_batches(rows: Rows) -> bool:
    """Whether any of these rows has a prediction that only a batch of a cached corpus was given."""
    shares = ((member.corpus, own) for member, _, own in rows.by_member())
    return any(
        corpus.overlay.is_on_batch(address, own)
        for corpus, own in shares
        for address in filter(corpus.writes, corpus.overlay.on_batches)
    )


def save(rows: Rows, served: Rows, output: Output) -> None:
    """`served` are those of the rows that `max_len` kept."""
    if is_on_batches(rows):
        raise StateError(
            'A cached dataset does not keep what is assigned to its batches, so save() would lose it. '
            'Write each batch through `with dataset.writer(path) as writer: writer.write(batch)`.'
        )
    kept = [each for each in kept_in(rows) if isinstance(each.address, int)]
    slots = {cast(int, each.address) for each in kept}
    patcher = Patcher(rows)
    write_rows(rows, output, patcher.kept_patch, slots)
    patcher.report()
    if predicted := {each.address for each in kept if each.are_predictions}:
        report_kept_labels(rows, served, output, slots, predicted)
        changed = np.concatenate([each.numbers for each in kept if each.address in predicted])
        if missing := np.count_nonzero(~np.isin(served.numbers, changed)):
            logger.warning("%s: %d sentence(s) got no prediction, and keep the source's labels.", output.name, missing)


def report_kept_labels(
    rows: Rows, served: Rows, output: Output, assigned: Collection[int], predicted: Collection[Address]
) -> None:
    """For a file in which the `predicted` slots, among those `assigned` to, got predictions. The rest would score."""
    if left_out := len(rows) - len(served):
        logger.warning("%s: the %d sentence(s) that max_len left out keep the source's labels.", output.name, left_out)
    transform = rows.members[0].corpus.transform
    slots = slots_of(transform)
    targets = {
        slots[field.name]: field.name for slot in transform.tgt for field in fields_in(slot) if field.name in slots
    }
    if transform.training and targets.keys().isdisjoint(predicted):
        return
    shares = rows.by_member()
    unassigned = (slot for slot in targets if slot not in assigned)
    if names := [
        targets[slot] for slot in unassigned if any(each.corpus.has_labels(slot, own) for each, _, own in shares)
    ]:
        logger.warning(
            "%s: nothing was predicted for the target(s) %s, so they keep the source's labels. Before you score the "
            'file, predict them too, or assign them a placeholder such as "_".',
            output.name,
            ', '.join(map(repr, names)),
        )
