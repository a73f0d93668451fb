"""Writes a dataset back with its predictions: at once, or batch by batch from any number of ranks."""

from __future__ import annotations

import logging
import uuid
from contextlib import ExitStack
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.batches.batch import Batch
from bucketdata.batches.predictions import shares_of
from bucketdata.building.build import Selection
from bucketdata.cache.digests import json_digest
from bucketdata.errors import BucketDataError, StateError
from bucketdata.files.nfs import wait_for
from bucketdata.files.parts import Parts
from bucketdata.support.ranks import announce, exchange, group_size, launch_name
from bucketdata.transforms.overlay import Overlay
from bucketdata.transforms.sentence import Sentence, link_of
from bucketdata.writing.merging import merge
from bucketdata.writing.part import PartWriter
from bucketdata.writing.request import Request
from bucketdata.writing.splicing import require_writable

logger = logging.getLogger(__name__)

_FOREIGN = "The batch is from another dataset. Write it through that dataset's writer."


class _Passes:
    """Numbers the passes that ranks without a group make over one output, so that a fast rank's next stays apart."""

    def __init__(self, world_size: int) -> None:
        self._begun = [0] * world_size
        self._played_here = set[int]()
        # The ranks that completed a pass in which this one failed, and may never have learned of it.
        self._unaware: set[int] = set()

    def begin(self, rank: int) -> int:
        if self._unaware:
            raise StateError(
                f'A pass failed on rank {rank} after rank(s) {sorted(self._unaware)} had completed it, so it cannot be '
                'told which of their passes this one belongs to. Launch all ranks again, or start a process group.'
            )
        self._played_here.add(rank)
        self._begun[rank] += 1
        return self._begun[rank]

    def fail(self, done: set[int]) -> None:
        # A process that plays several ranks in turn starts them all anew.
        self._begun = [max(self._begun)] * len(self._begun)
        self._unaware = done - self._played_here


# By output and world size.
_passes: dict[tuple[str, int], _Passes] = {}


class Writer:
    """Takes batches in any order, and makes one file of the rows when the `with` block ends without an error.

    Each rank appends its predictions to a part. The file also has all that `save` would write.
    """

    def __init__(self, request: Request, rank: int, world_size: int) -> None:
        self._request = request
        rows = request.rows
        self._rows = rows
        self._output = request.output
        self._rank = rank
        self._world_size = world_size
        self._in_group = 1 < world_size == group_size()
        self._starts = {member.corpus.overlay: start for member, start in zip(rows.members, rows.bounds, strict=False)}
        self._is_own = np.bincount(rows.numbers, minlength=rows.bounds[-1]) > 0
        self._part: PartWriter | None = None

    def __enter__(self) -> Writer:
        require_writable(self._request)
        self._launch = uuid.uuid4().hex[:12]
        number = 1
        if self._in_group:
            self._launch = exchange('writer()', self._launch)[0]
        elif self._world_size > 1:
            self._launch = json_digest([self._world_size, launch_name(self._rank, self._world_size)])[:12]
            self._passes = _passes.setdefault((self._output.name, self._world_size), _Passes(self._world_size))
            number = self._passes.begin(self._rank)
        self._parts = Parts.beside(self._output, f'{self._launch}-{number}', self._world_size)
        self._stack = ExitStack()
        file = self._stack.enter_context(self._parts.begin(self._rank))
        self._part = PartWriter(self._rows, file, self._request.blank)
        return self

    def __exit__(self, *failure: Any) -> None:
        assert self._part is not None
        part = self._part
        self._part = None
        is_complete = False
        try:
            if failure[0] is not None:
                self._stack.__exit__(*failure)
                return
            with self._stack:
                part.end(self._world_size)
            is_complete = True
        except FileNotFoundError as error:
            # In a group, a rank that fails removes the parts.
            raise (self._another_failed() if self._in_group else error) from error.__cause__
        finally:
            if not is_complete:
                self._give_up()
        part.patcher.report()
        if self._in_group:
            self._finish_in_group()
        else:
            self._finish_alone()

    def write(self, batch: Batch) -> None:
        """Record a batch's predictions as they are now. Those of an earlier write stay, in the other cells."""
        if self._part is None:
            raise StateError('Use the writer in a with block: `with dataset.writer(path) as writer`.')
        selection = batch._selection
        if selection.planned.world_size not in (None, self._world_size):
            raise StateError(
                f'The batch was planned for {selection.planned.world_size} rank(s), and this writer is for '
                f'{self._world_size}. Before writer(), build this dataset for those ranks or open its pipeline. '
                "For a view's batches, you can also use the view's writer."
            )
        for overlay, rows, sentences in _by_overlay(selection):
            start = self._starts.get(overlay.parent or overlay)
            if start is None:
                raise ValueError(_FOREIGN)
            if not self._is_own[start + rows].all():
                raise ValueError('The batch holds a sentence that is not in this view. Write it through its own.')
            self._part.write(overlay, start, rows, sentences)
            if overlay.is_cached or self._world_size > 1:
                self._part.has_repeats |= selection.served_by is not None and selection.served_by.has_repeats

    def _give_up(self) -> None:
        if self._in_group:
            # The others may be in a collective that waits for this rank, so it must not wait for them.
            announce('the end of writer()', False)
        if self._in_group or self._world_size == 1:
            self._parts.remove()
        else:
            self._parts.fail(self._rank)
            self._passes.fail(self._parts.ranks('done'))
            logger.warning('%s is not written. All ranks must make the pass again, not only this.', self._output.name)

    def _another_failed(self) -> StateError:
        return StateError(f'Another rank failed, so {self._output.name} was not written.')

    def _finish_in_group(self) -> None:
        """Rank 0 merges, and no rank leaves before the file exists."""
        if not all(exchange('the end of writer()', True)):
            raise self._another_failed()
        problem = None
        try:
            if self._rank == 0:
                self._merge()
        except Exception as error:
            problem = str(error)
            raise
        finally:
            problem = exchange('the merging of writer()', problem)[0]
        if problem:
            raise StateError(f'Rank 0 could not write {self._output.name}: {problem}')
        for output in self._output.by_key.values() or [self._output]:
            if output.url is None and not wait_for(output.path):
                raise StateError(
                    f'Rank 0 has written {output.name}, but rank {self._rank} cannot see it. '
                    'Give a path that all ranks share.'
                )

    def _finish_alone(self) -> None:
        """The last rank to finish merges."""
        done, present = self._parts.finish(self._rank)
        if self._parts.ranks('failed'):
            raise self._another_failed()
        if len(done) == self._world_size and self._parts.claim():
            try:
                self._merge()
            except FileNotFoundError:
                if self._parts.exists() or self._output.url is None:
                    raise  # Otherwise another rank finished at the same moment, and has merged the parts.
        elif len(done) < len(present) == self._world_size:
            logger.warning(
                '%s is not written yet, since the parts of rank(s) %s are from an earlier launch. If those ranks '
                'are not to run again, finish with dataset.save(path, parts=%r).',
                self._output.name,
                sorted(present - done),
                self._parts.name,
            )

    def _merge(self) -> None:
        try:
            merge(self._request, self._parts)
        except (BucketDataError, OSError, ValueError) as error:
            kind = type(error) if type(error).__module__ in ('builtins', 'bucketdata.errors') else OSError
            raise (ValueError if isinstance(error, UnicodeError) else kind)(
                f'{self._output.name} was not written: {str(error).rstrip(".")}. The predictions are kept. '
                f'Once that is put right, finish with dataset.save(path, parts={self._parts.name!r}).'
            ) from error
        except BaseException:
            logger.error('The predictions are kept. Finish with dataset.save(path, parts=%r).', self._parts.name)
            raise
        if others := [name for name in self._parts.siblings() if self._launch not in name]:
            logger.warning(
                'Other jobs, perhaps killed ones, have left parts of %s. Unless they still run, remove %s.',
                self._output.name,
                ', '.join(others),
            )


def _by_overlay(selection: Selection) -> list[tuple[Overlay, Array, list[Sentence]]]:
    """The rows of files that a batch stands for, with their sentences if the batch is made of objects."""
    if shares := shares_of(selection):
        return [(share.overlay, share.rows, []) for share in shares]
    found: dict[Overlay, list[tuple[int, Sentence]]] = {}
    for sentence in (source for each in selection.sentences for source in each._stands_for()):
        link = link_of(sentence)
        if link is None:
            raise ValueError(_FOREIGN)
        found.setdefault(link.overlay, []).append((link.row, sentence))
    return [(overlay, np.array([row for row, _ in own]), [each for _, each in own]) for overlay, own in found.items()]
