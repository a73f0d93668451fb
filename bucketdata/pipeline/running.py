"""Applies a pipeline's sentence and batch ops to each batch."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from bucketdata.arrays.ids import Column
from bucketdata.arrays.tensors import Widen
from bucketdata.batches.batch import Batch
from bucketdata.building.build import Selection
from bucketdata.building.sizes import counted_fields
from bucketdata.fields.id_kind import IdKind
from bucketdata.fields.kind import Counts, Kind, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.pipeline.ops import BatchOp, SentenceOp, inner_op
from bucketdata.sampling.budget import Budget
from bucketdata.support.checks import Remarks, never_stopping
from bucketdata.support.pickling import DillFallback
from bucketdata.transforms.cells import Cells
from bucketdata.transforms.sentence import Sentence, cells_for, scratch_copy
from bucketdata.transforms.transform import field_named, slots_read
from bucketdata.transforms.watch import outline

logger = logging.getLogger(__name__)

# An op and its place in the pipeline's list, which is part of its seed.
Numbered = tuple[int, Any]


class _Change:
    """The new `ids` of those rows of a batch in which the ops have changed what a field reads."""

    def __init__(
        self, selection: Selection, field: RawField, originals: list[Sentence], copies: list[Sentence]
    ) -> None:
        self.field = field
        self._kind = kind = kind_of(field)
        # In a mixture, each sentence's own transform has a field of this name, unless its labels are -100.
        transforms = {id(each.transform): each.transform for each in originals if field.name in each}
        kinds = {key: kind_of(field_named(transform, field.name)) for key, transform in transforms.items()}
        self.ids: dict[int, Any] = {}
        for row, (twin, original) in enumerate(zip(copies, originals, strict=True)):
            own = kinds.get(id(twin.transform))
            if own is not None and _may_differ(twin, original, own):
                self.ids[row] = own.ids(*cells_for(twin, own))
        taken = selection.taken(field)
        self._values = taken.values() if self.ids else []
        self._origins = taken.origins() if self.ids else []
        for row, ids in self.ids.items() if kind.has_ids else ():
            if kind.length(ids) != kind.length(self._values[row]):
                raise ValueError(
                    f'A sentence op changed the length of {field.name!r} in sentence {originals[row].index} from '
                    f'{kind.length(self._values[row])} to {kind.length(ids)}. The epoch is planned by length, so ops '
                    'must keep it.'
                )

    @property
    def counts(self) -> Counts:
        """The lengths and sizes of the changed rows."""
        column = self._kind.column_of(list(self.ids.values()), [self._origins[row] for row in self.ids])
        return cast(IdKind, self._kind).measure(column, np.arange(len(self.ids)))

    def column(self, without: Collection[int]) -> Column:
        """The ids of all the batch's rows. The rows in `without` keep their old ids."""
        values = [value if row in without else self.ids.get(row, value) for row, value in enumerate(self._values)]
        return self._kind.column_of(values, self._origins)


@dataclass
class OpRunner(DillFallback):
    """A collate function, so that ops run in the workers where there are any."""

    ops: Sequence[Numbered]
    timings: Counter[str] | None = None
    budget: Budget | None = None
    size_by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._remarks = Remarks(logger)

    @never_stopping
    def __call__(self, selection: Selection) -> Any:
        fields = selection.fields()
        replaced = {}
        if sentence_ops := self._ops_of(SentenceOp):
            originals = list(map(selection.build.rows.served, selection.positions.tolist()))
            copies = list(map(scratch_copy, originals))
            for number, op in sentence_ops:
                with self._timed(f'op {number}: {op!r}'):
                    generator = _generator(*selection.planned.key, number)
                    for sentence in copies:
                        op(sentence, generator)
            with self._timed('numericalise edits'):
                changes = [_Change(selection, field, originals, copies) for field in fields]
                too_large = self._too_large(selection, originals, copies, changes)
                replaced = {each.field.name: each.column(without=too_large) for each in changes if each.ids}
        with self._timed('gather'):
            batch = Batch(selection)._compose(fields, Widen(), replaced)
        return self._checked_batch_ops(batch, selection.planned.key)

    def _too_large(
        self, selection: Selection, originals: list[Sentence], copies: list[Sentence], changes: list[_Change]
    ) -> set[int]:
        """The rows whose changes would take the batch over its budget, which was planned without them."""
        if self.budget is None or not self.budget.strict:
            return set()
        counted = counted_fields([change.field for change in changes], self.size_by)
        sizes: dict[int, int] = {}
        for change in (each for each in changes if each.field in counted and each.ids):
            for row, size in zip(change.ids, change.counts.sizes.tolist(), strict=True):
                sizes[row] = max(sizes.get(row, 0), size)
        if not counted and not self.size_by:
            # No field is counted, so only a class of sentences with a `size` of its own can have grown.
            for row in {row for change in changes for row in change.ids if type(copies[row]).size is not Sentence.size}:
                new = {change.field.name: change.ids[row] for change in changes if row in change.ids}
                copies[row].fields.update({**originals[row].fields, **new})
                sizes[row] = copies[row].size
        rows = self.budget.overflowing(selection.build.sizes[selection.positions], dict(sorted(sizes.items())))
        if rows:
            self._remarks.say(
                f'A sentence op would take a batch over batch_size={self.budget.batch_size}, so such sentences are '
                'served unedited. To have the budget count an edit, assign it to the dataset before the pipeline '
                'serves that. To exceed the budget, pass strict=False.'
            )
        return rows

    def _checked_batch_ops(self, batch: Batch, key: tuple[int, ...]) -> Any:
        if self.budget is None or not self.budget.strict or not self._ops_of(BatchOp):
            return self.run_batch_ops(batch, key)
        before = _most_cells(batch, self.size_by)
        result = self.run_batch_ops(batch, key)
        if _most_cells(result, self.size_by) > max(before, self.budget.batch_size):
            self._remarks.say(
                f'A batch op took a batch over batch_size={self.budget.batch_size}. '
                'If memory runs out, lower batch_size by what the op adds.'
            )
        return result

    def run_batch_ops(self, batch: Any, key: tuple[int, ...]) -> Any:
        for number, op in self._ops_of(BatchOp):
            with self._timed(f'op {number}: {op!r}'):
                result = op(batch, _generator(*key, number))
            batch = batch if result is None else result
        return batch

    def _ops_of(self, op_type: type) -> list[Numbered]:
        return [(number, op) for number, op in self.ops if isinstance(inner_op(op), op_type)]

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self.timings is not None:
            self.timings[stage] += time.perf_counter() - started  # type: ignore[assignment]


def _generator(*key: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def _most_cells(batch: Any, size_by: tuple[str, ...]) -> int:
    """The largest rows × length, or packed length, among a batch's fields. Those of `size_by` count their pieces."""
    if not isinstance(batch, Batch):
        return 0
    is_packed = batch._selection.build.shaping.packed
    kinds = {name: kind_of(field) for name, field in batch._composed.items()}
    names = (name for name, kind in kinds.items() if kind.is_packable or not is_packed)
    return max((kinds[name].n_cells(batch.fields.get(name), is_packed, name in size_by) for name in names), default=0)


def _may_differ(twin: Sentence, original: Sentence, kind: Kind) -> bool:
    """Whether an op may have changed what a field reads in a scratch copy."""
    if isinstance(twin.values, Cells):
        return twin.values.are_assigned(slots_read(twin.transform, kind))
    return bool(outline(cells_for(twin, kind)) != outline(cells_for(original, kind)))
