"""Writes a dataset back with its predictions: at once, or batch by batch from any number of ranks."""

from __future__ import annotations

import logging
import os
import tempfile
import uuid
from array import array
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.cache.digests import json_digest
from bucketdata.corpus.rows import Rows
from bucketdata.corpus.writing import write_rows
from bucketdata.errors import StateError
from bucketdata.files.outputs import Output, Parts
from bucketdata.formats.sentence import RowFields
from bucketdata.loading.batch import Batch, selection_of
from bucketdata.ranks import announce, exchange, group_size

logger = logging.getLogger(__name__)

_UNCHANGED = -1
# What tells one launch of a job from an earlier one, where there is no process group to agree on a name.
_LAUNCH = ('TORCHELASTIC_RUN_ID', 'TORCHELASTIC_RESTART_COUNT', 'SLURM_JOB_ID', 'SLURM_STEP_ID', 'SLURM_RESTART_COUNT')


def save(rows: Rows, output: Output) -> None:
    if _has_dropped_predictions(rows):
        raise StateError(
            'A cached dataset does not keep what is assigned to its batches, so save() would lose it. '
            'Write each batch through `with dataset.writer(path) as writer: writer.write(batch)`.'
        )
    write_rows(rows, output, partial(_kept_patch, rows))


def _has_dropped_predictions(rows: Rows) -> bool:
    groups = ((member.corpus.edits, own) for member, _, own in rows.by_member())
    return any(not edits.keeps_predictions and edits.has_predictions(own) for edits, own in groups)


def _kept_patch(rows: Rows, number: int) -> bytes | None:
    member, row = rows.place(number)
    corpus = rows.members[member].corpus
    return corpus.patch(corpus.sentence(row)) if corpus.may_differ(row) else None


class Writer:
    """Takes batches in any order, and makes one file of the rows when the `with` block ends without an error.

    Each rank appends its sentences' output to a part, and keeps only their places in memory. A part ends with those
    places and their count. `served` are the rows that batches are expected to hold.
    """

    def __init__(self, rows: Rows, served: Rows, output: Output, rank: int, world_size: int) -> None:
        self._rows, self._served, self._output = rows, served, output
        self._rank, self._world_size = rank, world_size
        self._in_group = 1 < world_size == group_size()
        self._members = {member.corpus.edits: number for number, member in enumerate(rows.members)}
        self._is_own = np.bincount(rows.numbers, minlength=rows.bounds[-1]) > 0
        # The number, offset and length of each sentence in this rank's part.
        self._places = array('q')
        self._part: IO[bytes] | None = None

    def __enter__(self) -> Writer:
        run = uuid.uuid4().hex
        if self._in_group:
            run = exchange('writer()', run)[0]
        elif self._world_size > 1:
            run = json_digest([self._world_size, self._rows.checksum(), *map(os.environ.get, _LAUNCH)])
        self._parts, self._stack = Parts(self._output, run[:12], self._world_size), ExitStack()
        self._part = self._stack.enter_context(self._parts.create(self._rank))
        return self

    def __exit__(self, *failure: Any) -> None:
        assert self._part is not None
        part, self._part, is_complete = self._part, None, False
        try:
            if failure[0] is not None:
                self._stack.__exit__(*failure)
                return
            with self._stack:
                self._require_predictions()
                part.write(self._places + array('q', [len(self._places)]))
            is_complete = True
        finally:
            if not is_complete:
                if self._in_group:
                    # The others may be in a collective that waits for this rank, so it must not wait for them.
                    announce('the end of writer()', False)
                self._parts.remove()
        if self._in_group:
            self._finish_in_group()
        elif self._parts.claim():
            self._merge()

    def write(self, batch: Batch) -> None:
        """Record a batch's sentences as they are now."""
        if self._part is None:
            raise StateError('Use the writer in a with block: `with dataset.writer(path) as writer`.')
        selection = selection_of(batch)
        if selection.build.is_view and selection.step.world_size not in (None, self._world_size):
            raise StateError(
                f'The batch is from a view built for {selection.step.world_size} rank(s), and this writer is for '
                f"{self._world_size}. Use the view's writer, or build this dataset for the same ranks."
            )
        for sentence in batch.sentences:
            home = sentence.fields
            if not isinstance(home, RowFields) or home.edits not in self._members:
                raise ValueError("The batch is from another dataset. Write it through that dataset's writer.")
            member = self._members[home.edits]
            number = self._rows.bounds[member] + home.row
            if not self._is_own[number]:
                raise ValueError('The batch holds a sentence that is not in this view. Write it through its own.')
            patch = self._rows.members[member].corpus.patch(sentence)
            self._places.extend((number, self._part.tell(), _UNCHANGED if patch is None else len(patch)))
            self._part.write(patch or b'')

    def _require_predictions(self) -> None:
        """Refuse to write the source unchanged after predictions were dropped. It would score as perfect."""
        if set(self._places[2::3]) == {_UNCHANGED} and _has_dropped_predictions(self._rows):
            raise StateError(
                'Values were assigned, but not to the batches that were written. A cached dataset keeps them on '
                'that batch alone, so write the very batch that you assigned to.'
            )

    def _finish_in_group(self) -> None:
        """Rank 0 merges, and no rank leaves before the file exists."""
        if not all(exchange('the end of writer()', True)):
            raise StateError(f'Another rank failed, so {self._output.name} was not written.')
        problem = None
        try:
            if self._rank == 0:
                self._merge()
        except Exception as error:
            problem = repr(error)
            raise
        finally:
            problem = exchange('the merging of writer()', problem)[0]
        if problem:
            raise StateError(f'Rank 0 could not write {self._output.name}: {problem}')

    def _merge(self) -> None:
        # The offset and length of each row's output among all the parts, end to end.
        spans, is_written = np.full((len(self._is_own), 2), _UNCHANGED), np.zeros(len(self._is_own), bool)
        with ExitStack() as stack:
            stack.callback(self._parts.remove)
            joined = stack.enter_context(tempfile.TemporaryFile(dir=self._parts.scratch))
            for rank in range(self._world_size):
                start = joined.tell()
                if not self._parts.append_to(joined, rank):
                    if self._in_group:
                        raise StateError(f'Not every rank can see {self._output.name}. Write to a shared folder.')
                    return  # Another rank finished at the same moment, and has merged the parts.
                joined.seek(-8, os.SEEK_END)
                (count,) = array('q', joined.read())
                joined.seek(-8 * (count + 1), os.SEEK_END)
                places = np.frombuffer(joined.read(), np.int64, count).reshape(-1, 3)
                is_written[places[:, 0]] = True
                patched = places[places[:, 2] != _UNCHANGED]
                spans[patched[:, 0]] = patched[:, 1:] + np.array([start, 0])
            write_rows(self._rows, self._output, partial(_written_patch, joined, spans))
        if missing := np.count_nonzero(~is_written[self._served.numbers]):
            logger.warning(
                '%s: %d sentence(s) were in no batch, and are written unchanged.', self._output.name, missing
            )


def _written_patch(joined: IO[bytes], spans: Array, number: int) -> bytes | None:
    offset, length = spans[number].tolist()
    if length == _UNCHANGED:
        return None
    joined.seek(offset)
    return joined.read(length)
