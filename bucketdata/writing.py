"""Writes a corpus back with its predictions: at once, or batch by batch from any number of ranks."""

from __future__ import annotations

import logging
import os
import shutil
import stat
import uuid
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from bucketdata.cache.files import atomic_file, json_digest
from bucketdata.errors import StateError
from bucketdata.formats.corpus import Corpus
from bucketdata.loading.batch import Batch
from bucketdata.ranks import announce, exchange, group_size
from bucketdata.streams import COMPRESSIONS, content_suffix

logger = logging.getLogger(__name__)

_UNCHANGED = -1
# What tells one launch of a job from an earlier one, where there is no process group to agree on a name.
_LAUNCH = ('TORCHELASTIC_RUN_ID', 'TORCHELASTIC_RESTART_COUNT', 'SLURM_JOB_ID', 'SLURM_STEP_ID', 'SLURM_RESTART_COUNT')


def destination(path: str | os.PathLike[str]) -> Path:
    """Through any link, so that the rename replaces the file and not the link."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f'{path} is not a regular file. Name the file to write.')
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


@contextmanager
def _output(path: Path) -> Iterator[IO[bytes]]:
    with atomic_file(path) as file, ExitStack() as stack:
        if path.exists():
            os.chmod(file.name, stat.S_IMODE(path.stat().st_mode))
        compress = COMPRESSIONS.get(path.suffix.lower())
        yield stack.enter_context(compress(file, 'wb')) if compress else file


def save(corpus: Corpus, path: Path) -> None:
    if corpus.assigned_slots and not corpus.keeps_assignments:
        raise StateError(
            'A cached dataset does not keep what is assigned to its batches, so save() would lose it. '
            'Write each batch through `with dataset.writer(path) as writer: writer.write(batch)`.'
        )
    with _output(path) as file:
        corpus.write(file, content_suffix(path), corpus.kept_patches)


class Writer:
    """Takes batches in any order, and makes one file in source order when the `with` block ends without an error.

    Each rank appends its sentences' output to a part beside the file, and keeps only their positions in memory.
    """

    def __init__(self, corpus: Corpus, path: Path, expected: int, rank: int, world_size: int) -> None:
        self._corpus, self._path, self._expected = corpus, path, expected
        self._rank, self._world_size = rank, world_size
        self._in_group = 1 < world_size == group_size()
        # Row, offset and length of each sentence in this rank's part.
        self._index = array('q')
        self._part: IO[bytes] | None = None

    def __enter__(self) -> Writer:
        run = uuid.uuid4().hex
        if self._in_group:
            run = exchange('writer()', run)[0]
        elif self._world_size > 1:
            run = json_digest([self._world_size, self._corpus.checksum(), *map(os.environ.get, _LAUNCH)])
        self._folder = self._path.with_name(f'.{self._path.name}.{run[:12]}.parts')
        self._folder.mkdir(exist_ok=True)
        self._file(self._rank, 'index').unlink(missing_ok=True)
        self._part = open(self._file(self._rank, 'text'), 'wb')
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        assert self._part is not None
        part, self._part = self._part, None
        complete = False
        try:
            with part:
                part.flush()
                os.fsync(part.fileno())
            if kind is None:
                self._require_predictions()
                with atomic_file(self._file(self._rank, 'index')) as file:
                    file.write(self._index.tobytes())
                complete = True
        finally:
            if self._in_group:
                self._finish_in_group(complete)
            else:
                self._finish_alone(complete)

    def write(self, batch: Batch) -> None:
        """Record a batch's sentences as they are now."""
        if self._part is None:
            raise StateError('Use the writer in a with block: `with dataset.writer(path) as writer`.')
        for sentence in batch.sentences:
            row = self._corpus.row_of(sentence)
            if row is None:
                raise ValueError("The batch is from another dataset. Write it through that dataset's writer.")
            patch = self._corpus.patch(sentence)
            self._index.extend((row, self._part.tell(), _UNCHANGED if patch is None else len(patch)))
            self._part.write(patch or b'')

    def _require_predictions(self) -> None:
        """Otherwise the source would be written out unchanged, and would score as perfect predictions."""
        lengths = self._index[2::3]
        if self._corpus.assigned_slots and not self._corpus.keeps_assignments and set(lengths) == {_UNCHANGED}:
            raise StateError(
                'Values were assigned, but not to the batches that were written. A cached dataset keeps them on '
                'that batch alone, so write the very batch that you assigned to.'
            )

    def _file(self, rank: int, kind: str) -> Path:
        return self._folder / f'{rank}.{kind}'

    def _finish_in_group(self, complete: bool) -> None:
        """Rank 0 merges, and no rank leaves before the file exists."""
        if not complete:
            # The others may be in a collective that waits for this rank, so it must not wait for them.
            announce('the end of writer()', False)
            shutil.rmtree(self._folder, ignore_errors=True)
            return
        if not all(exchange('the end of writer()', True)):
            raise StateError(f'Another rank failed, so {self._path} was not written.')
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
            raise StateError(f'Rank 0 could not write {self._path}: {problem}')

    def _finish_alone(self, complete: bool) -> None:
        """Without a group nobody waits: whichever rank finds all parts complete merges them."""
        if not complete:
            shutil.rmtree(self._folder, ignore_errors=True)
        elif all(self._file(rank, 'index').exists() for rank in range(self._world_size)):
            mine = self._folder.with_suffix(f'.{uuid.uuid4().hex[:8]}')
            try:
                self._folder = self._folder.rename(mine)
            except FileNotFoundError:
                return  # Another rank finished at the same moment, and merges.
            self._merge()

    def _merge(self) -> None:
        with ExitStack() as stack:
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            ranks = range(self._world_size)
            if not all(self._file(rank, 'index').exists() for rank in ranks):
                raise StateError(f'Not every rank can see {self._path.parent}. Write to a shared folder.')
            parts = [stack.enter_context(open(self._file(rank, 'text'), 'rb')) for rank in ranks]
            indexes = [np.fromfile(self._file(rank, 'index'), np.int64).reshape(-1, 3) for rank in ranks]
            entries = np.column_stack((np.concatenate(indexes), np.repeat(ranks, list(map(len, indexes)))))
            entries = entries[np.argsort(entries[:, 0], kind='stable')]
            rows = entries[:, 0].copy()

            def patches(start: int, stop: int) -> dict[int, bytes]:
                found: dict[int, Any] = {}
                for row, offset, length, rank in entries[slice(*rows.searchsorted([start, stop]))].tolist():
                    if length != _UNCHANGED:
                        parts[rank].seek(offset)
                        found[row] = parts[rank].read(length)
                return found

            with _output(self._path) as file:
                self._corpus.write(file, content_suffix(self._path), patches)
        if (missing := self._expected - len(np.unique(rows))) > 0:
            logger.warning('%s: %d sentence(s) were in no batch, and are written unchanged.', self._path, missing)
