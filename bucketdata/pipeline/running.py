"""Applies a pipeline's sentence and batch ops to each batch."""

import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bucketdata.batches.batch import Batch, collate_fn, composed_fields, selection_of
from bucketdata.batches.composer import Composer
from bucketdata.building.build import Selection
from bucketdata.building.sizes import is_packable
from bucketdata.fields.by_sentence import numericalize, size_of
from bucketdata.fields.encoder.encoding import Encoding
from bucketdata.fields.encoder.field import EncoderField, encoded_size, encoders_in
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.subword import SubwordField, spelled_out
from bucketdata.pipeline.ops import BatchOp, SentenceOp, unwrapped
from bucketdata.sampling.budget import Budget
from bucketdata.support.checks import never_stopping
from bucketdata.transforms.cells import Cells
from bucketdata.transforms.sentence import Sentence, scratch_copy

logger = logging.getLogger(__name__)

# An op and its place in the pipeline's list, which is part of its seed.
Numbered = tuple[int, Any]


@dataclass
class OpRunner:
    """A collate function, so that ops run in the workers where there are any."""

    ops: Sequence[Numbered]
    timings: Counter[str] | None = None
    budget: Budget | None = None
    size_by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self._said: set[str] = set()

    @never_stopping
    def __call__(self, selection: Selection) -> Any:
        with self._timed('gather'):
            batch = collate_fn(selection)
        if sentence_ops := [(number, op) for number, op in self.ops if isinstance(unwrapped(op), SentenceOp)]:
            copies = [scratch_copy(sentence) for sentence in batch.sentences]
            for number, op in sentence_ops:
                with self._timed(f'op {number}: {op!r}'):
                    generator = _generator(*selection.step.key, number)
                    for sentence in copies:
                        op(sentence, generator)
            with self._timed('numericalise edits'):
                edits = {field: _edited_ids(batch, field, copies) for field in composed_fields(batch) or ()}
                too_large = self._too_large(batch, copies, edits)
                for field, by_row in edits.items():
                    _recompose(batch, field, {row: ids for row, ids in by_row.items() if row not in too_large})
        return self._checked_batch_ops(batch, selection.step.key)

    def _too_large(self, batch: Batch, copies: list[Sentence], edits: dict[RawField, dict[int, Any]]) -> set[int]:
        """The rows whose edits would take the batch over its budget, which was planned without them."""
        if self.budget is None or not self.budget.strict:
            return set()
        counted = [field for field in edits if field.name in self.size_by] if self.size_by else encoders_in(list(edits))
        sizes = {}
        for row in sorted({row for by_row in edits.values() for row in by_row}):
            ids = {field.name: by_row[row] for field, by_row in edits.items() if row in by_row}
            if counted:
                sizes[row] = max(
                    (_size_of(field, ids[field.name]) for field in counted if field.name in ids), default=0
                )
            elif not self.size_by and type(copies[row]).size is not Sentence.size:
                copies[row].fields.update({**batch.sentences[row].fields, **ids})
                sizes[row] = copies[row].size
        selection = selection_of(batch)
        rows = self.budget.overflowing(selection.build.sizes[selection.positions], sizes)
        if rows:
            self._say_once(
                f'A sentence op would take a batch over batch_size={self.budget.batch_size}, so such sentences are '
                'served unedited. To have the budget count an edit, assign it to the dataset before the pipeline '
                'serves that. To exceed the budget, pass strict=False.'
            )
        return rows

    def _checked_batch_ops(self, batch: Batch, key: tuple[int, ...]) -> Any:
        if (
            self.budget is None
            or not self.budget.strict
            or not any(isinstance(unwrapped(op), BatchOp) for _, op in self.ops)
        ):
            return self.run_batch_ops(batch, key)
        before = _most_cells(batch, self.size_by)
        result = self.run_batch_ops(batch, key)
        if _most_cells(result, self.size_by) > max(before, self.budget.batch_size):
            self._say_once(
                f'A batch op took a batch over batch_size={self.budget.batch_size}. '
                'If memory runs out, lower batch_size by what the op adds.'
            )
        return result

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    def run_batch_ops(self, batch: Any, key: tuple[int, ...]) -> Any:
        for number, op in self.ops:
            if isinstance(unwrapped(op), BatchOp):
                with self._timed(f'op {number}: {op!r}'):
                    result = op(batch, _generator(*key, number))
                batch = batch if result is None else result
        return batch

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        if self.timings is not None:
            self.timings[stage] += time.perf_counter() - started  # type: ignore[assignment]


def _generator(*key: int) -> torch.Generator:
    return torch.Generator().manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


def _edited_ids(batch: Batch, field: RawField, copies: list[Sentence]) -> dict[int, Any]:
    pairs = enumerate(zip(copies, batch.sentences, strict=True))
    changed = (row for row, (twin, sentence) in pairs if _may_differ(twin, sentence, field.name))
    return {row: numericalize(field, getattr(copies[row], field.name)) for row in changed}


def _recompose(batch: Batch, field: RawField, edited: dict[int, Any]) -> None:
    if not edited:
        return
    values = selection_of(batch).rows([field]).values(field.name)
    for row, value in edited.items():
        if isinstance(field, Field) and len(value) != len(values[row]):
            raise ValueError(
                f'A sentence op changed the length of {field.name!r} in sentence {batch.sentences[row].index} from '
                f'{len(values[row])} to {len(value)}. The epoch is planned by length, so ops must keep it.'
            )
        values[row] = value
    batch.fields[field.name] = Composer([selection_of(batch)], composed_fields(batch) or ()).from_values(field, values)


def _size_of(field: RawField, ids: Any) -> int:
    return encoded_size(field, ids) if isinstance(field, EncoderField) else size_of(field, ids)


def _most_cells(batch: Any, size_by: tuple[str, ...]) -> int:
    """The largest rows × length, or packed length, among a batch's fields. The length of `size_by` is in pieces."""
    most = 0
    for field in (composed_fields(batch) or ()) if isinstance(batch, Batch) else ():
        tensor, is_packed = batch.fields.get(field.name), selection_of(batch).build.shaping.packed
        if isinstance(tensor, Encoding):
            most = max(most, tensor['input_ids'].numel())
            continue
        tensor = spelled_out(field, tensor)
        if not isinstance(tensor, torch.Tensor) or not tensor.numel() or (is_packed and not is_packable(field)):
            continue
        tensor = tensor[None] if is_packed else tensor
        most = max(most, tensor.shape[:2].numel())
        if field.name in size_by and isinstance(field, SubwordField) and tensor.dim() == 3:
            most = max(most, len(tensor) * int((tensor != field.pad_index).sum((1, 2)).max()))
    return most


def _may_differ(twin: Sentence, original: Sentence, name: str) -> bool:
    """Whether a scratch copy's raw value may have been edited."""
    if isinstance(twin.values, Cells):
        return twin.maps[name] in twin.values.edits()
    value = getattr(twin, name)
    return not (isinstance(value, list | tuple | str) and repr(value) == repr(getattr(original, name)))
