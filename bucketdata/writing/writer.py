"""Writes a dataset back with its predictions: at once, or batch by batch from any number of ranks."""

from __future__ import annotations

import json
import logging
import mmap
import os
import tempfile
import uuid
from array import array
from contextlib import ExitStack
from functools import partial
from typing import IO, Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.batches.batch import Batch, selection_of
from bucketdata.building.rows import Rows
from bucketdata.cache.digests import json_digest
from bucketdata.errors import BucketDataError, StateError
from bucketdata.files.outputs import Output
from bucketdata.files.parts import Parts
from bucketdata.support.ranks import announce, exchange, group_size, launch_name
from bucketdata.transforms.edits import RowFields
from bucketdata.writing.patches import Patcher
from bucketdata.writing.splicing import require_writable, write_rows

logger = logging.getLogger(__name__)

PARTS_FORMAT = 1
_UNCHANGED = -1


class _Passes:
    """Numbers the passes that ranks without a group make over one output, so that a fast rank's next stays apart."""

    def __init__(self, world_size: int) -> None:
        self._begun, self._played_here = [0] * world_size, set[int]()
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
        self._begun, self._unaware = [max(self._begun)] * len(self._begun), done - self._played_here


# By output and world size.
_passes: dict[tuple[str, int], _Passes] = {}


def save(rows: Rows, output: Output) -> None:
    if _has_dropped_predictions(rows):
        raise StateError(
            'A cached dataset does not keep what is assigned to its batches, so save() would lose it. '
            'Write each batch through `with dataset.writer(path) as writer: writer.write(batch)`.'
        )
    patcher = Patcher(rows)
    write_rows(rows, output, patcher.kept_patch, _assigned_slots(rows))
    patcher.report()


def _assigned_slots(rows: Rows) -> set[int]:
    return {slot for member, _, own in rows.by_member() for slot in member.corpus.edits.slots_assigned(own)}


def _has_dropped_predictions(rows: Rows) -> bool:
    groups = ((member.corpus.edits, own) for member, _, own in rows.by_member())
    return any(not edits.keeps_predictions and edits.has_predictions(own) for edits, own in groups)


class Writer:
    """Takes batches in any order, and makes one file of the rows when the `with` block ends without an error.

    Each rank appends its sentences' output to a part, and keeps only their places in memory.
    """

    def __init__(self, rows: Rows, served: Rows, output: Output, rank: int, world_size: int) -> None:
        self._rows, self._served, self._output = rows, served, output
        self._rank, self._world_size = rank, world_size
        self._in_group = 1 < world_size == group_size()
        self._members = {member.corpus.edits: number for number, member in enumerate(rows.members)}
        self._is_own = np.bincount(rows.numbers, minlength=rows.bounds[-1]) > 0
        # The number, offset and length of each sentence in this rank's part.
        self._places: array[int]
        self._part: IO[bytes] | None = None

    def __enter__(self) -> Writer:
        require_writable(self._rows, self._output)
        run = uuid.uuid4().hex
        if self._in_group:
            run = exchange('writer()', run)[0]
        elif self._world_size > 1:
            launch = launch_name(self._rank, self._world_size)
            self._passes = _passes.setdefault((self._output.name, self._world_size), _Passes(self._world_size))
            run = json_digest([self._world_size, launch, self._passes.begin(self._rank)])
        self._parts, self._stack = Parts.beside(self._output, run[:12], self._world_size), ExitStack()
        self._places, self._patcher = array('q'), Patcher(self._rows)
        self._part = self._stack.enter_context(self._parts.begin(self._rank))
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
                _end_part(part, self._places, self._rows, self._world_size)
            is_complete = True
        except FileNotFoundError as error:
            # In a group, a rank that fails removes the parts.
            raise (self._another_failed() if self._in_group else error) from error.__cause__
        finally:
            if not is_complete:
                self._give_up()
        self._patcher.report()
        if self._in_group:
            self._finish_in_group()
        else:
            self._finish_alone()

    def write(self, batch: Batch) -> None:
        """Record a batch's sentences as they are now."""
        if self._part is None:
            raise StateError('Use the writer in a with block: `with dataset.writer(path) as writer`.')
        selection = selection_of(batch)
        if selection.step.world_size not in (None, self._world_size):
            raise StateError(
                f'The batch was planned for {selection.step.world_size} rank(s), and this writer is for '
                f'{self._world_size}. Before writer(), build this dataset for those ranks or open its pipeline. '
                "For a view's batches, you can also use the view's writer."
            )
        texts, offset = [], self._part.tell()
        places: list[int] = []
        for sentence in batch.sentences:
            home = sentence.fields
            if not isinstance(home, RowFields) or home.edits not in self._members:
                raise ValueError("The batch is from another dataset. Write it through that dataset's writer.")
            member = self._members[home.edits]
            number = self._rows.bounds[member] + home.row
            if not self._is_own[number]:
                raise ValueError('The batch holds a sentence that is not in this view. Write it through its own.')
            patch = self._patcher.patch(self._rows.members[member].corpus, sentence)
            places += number, offset, _UNCHANGED if patch is None else len(patch)
            texts.append(patch or b'')
            offset += len(texts[-1])
        self._part.write(b''.join(texts))
        self._places.extend(places)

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
            merge(self._rows, self._served, self._output, self._parts)
        except (BucketDataError, OSError, ValueError) as error:
            kind = type(error) if type(error).__module__ in ('builtins', 'bucketdata.errors') else OSError
            raise (ValueError if isinstance(error, UnicodeError) else kind)(
                f'{self._output.name} was not written: {str(error).rstrip(".")}. The predictions are kept. '
                f'Once that is put right, finish with dataset.save(path, parts={self._parts.name!r}).'
            ) from error
        except BaseException:
            logger.error('The predictions are kept. Finish with dataset.save(path, parts=%r).', self._parts.name)
            raise


def _identity_of(rows: Rows) -> str:
    return f'{rows.bounds[-1]} sentences, {rows.checksum()}'


def _end_part(part: IO[bytes], places: array[int], rows: Rows, world_size: int) -> None:
    facts = {'format': PARTS_FORMAT, 'world_size': world_size, 'rows': _identity_of(rows), 'places': len(places)}
    text = json.dumps({**facts, 'slots': sorted(_assigned_slots(rows))}).encode()
    part.write(np.asarray(places, '<i8').tobytes() + text + len(text).to_bytes(8, 'little'))


def _read_end(joined: IO[bytes], name: str) -> tuple[dict[str, Any], Array]:
    """The facts and the places of the part that was appended last."""
    try:
        joined.seek(-8, os.SEEK_END)
        size = int.from_bytes(joined.read(), 'little')
        joined.seek(-8 - size, os.SEEK_END)
        facts = json.loads(joined.read(size))
        if facts['format'] != PARTS_FORMAT:
            raise StateError(f'{name} has format {facts["format"]}, and this release reads 1. Upgrade bucketdata.')
        joined.seek(-8 - size - 8 * facts['places'], os.SEEK_END)
    except (OSError, OverflowError, KeyError, json.JSONDecodeError, UnicodeError) as error:
        raise StateError(f'{name} is not a whole part of a writer. Run the predictions again.') from error
    return facts, np.frombuffer(joined.read(), '<i8', facts['places']).reshape(-1, 3)


def merge(rows: Rows, served: Rows, output: Output, parts: Parts) -> None:
    """Write the file, with one part open at a time. The parts are removed only once it exists."""
    if not parts.exists():
        raise FileNotFoundError(f'{parts.name} holds no parts. Name the folder that the failed writer reported.')
    # The offset and length of each row's output among all the parts, end to end.
    spans, is_written = np.full((rows.bounds[-1], 2), _UNCHANGED), np.zeros(rows.bounds[-1], bool)
    identity, slots, rank, world_size = _identity_of(rows), set(), 0, 1
    with tempfile.TemporaryFile(dir=parts.scratch) as joined:
        while rank < world_size:
            start = joined.tell()
            parts.append_to(joined, rank)
            facts, places = _read_end(joined, f'{parts.name}/{rank}')
            if facts['rows'] != identity:
                raise StateError(
                    f'Rank {rank} wrote other data ({facts["rows"]}) than this ({identity}). '
                    'Give every rank the same dataset or view.'
                )
            is_written[places[:, 0]] = True
            patched = places[places[:, 2] != _UNCHANGED]
            spans[patched[:, 0]] = patched[:, 1:] + np.array([start, 0])
            slots.update(facts['slots'])
            rank, world_size = rank + 1, facts['world_size']
        joined.flush()
        with mmap.mmap(joined.fileno(), 0, access=mmap.ACCESS_READ) as texts:
            write_rows(rows, output, partial(_written_patch, texts, spans), slots)
    parts.remove()
    if slots and (left_out := len(rows) - len(served)):
        logger.warning("%s: the %d sentence(s) that max_len left out keep the source's labels.", output.name, left_out)
    if missing := np.count_nonzero(~is_written[served.numbers]):
        logger.warning('%s: %d sentence(s) were in no batch, and are written unchanged.', output.name, missing)


def _written_patch(texts: mmap.mmap, spans: Array, number: int) -> bytes | None:
    offset, length = spans[number].tolist()
    return None if length == _UNCHANGED else texts[offset : offset + length]
