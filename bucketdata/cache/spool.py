"""The arrays of many tasks, joined by name into one shard."""

import hashlib
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.cache.digests import PIECE_BYTES, digest_of_pieces
from bucketdata.cache.shard_file import StoredArray, arrays_in, write_outline
from bucketdata.files.nfs import refresh
from bucketdata.support.parallel import Workers

# One task's share of an array.
Run = Array | StoredArray
# A task's runs, and JSON-able facts about them.
Result = tuple[Mapping[str, Run], dict[str, Any]]
_SPILL_BYTES = 1 << 25


class Spool:
    """Collects runs. Given a folder, it keeps little of them in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._runs: dict[str, list[Run]] = {}
        self._held_bytes = 0

    @property
    def names(self) -> list[str]:
        return list(self._runs)

    def append(self, arrays: Mapping[str, Run]) -> None:
        for name, run in arrays.items():
            self._runs.setdefault(name, []).append(run)
            self._held_bytes += 0 if isinstance(run, StoredArray) else run.nbytes
        if self._folder is not None and self._held_bytes > _SPILL_BYTES:
            self._spill()

    def joined(self, name: str) -> Array:
        return np.concatenate([run.read() if isinstance(run, StoredArray) else run for run in self._runs[name]])

    def replace(self, name: str, array: Array) -> None:
        self._runs[name] = [array]

    def finish(self) -> dict[str, Array]:
        return {name: self.joined(name) for name in self._runs}

    def is_large(self) -> bool:
        """Whether it is worth `write_in_pieces`. That depends on the content alone, so that the shard's bytes do."""
        n_bytes = (_joined_type(runs).itemsize * sum(run.size for run in runs) for runs in self._runs.values())
        return sum(n_bytes) > PIECE_BYTES

    def write_in_pieces(self, path: Path, workers: Workers, label: str) -> str:
        """Have the workers write the shard and hash it, each a piece at a time. Returns its digest."""
        stored = self._spill()
        outline = self._new_path()
        write_outline(outline, {name: _blank_like(runs) for name, runs in stored.items()}, outline.parent)
        size = outline.stat().st_size
        pieces = [_Piece(path, outline, start, []) for start in range(0, size, PIECE_BYTES)]
        for name, target in arrays_in(outline, size).items():
            for number, copy in _copies(stored[name], target):
                pieces[number].copies.append(copy)
        # This process writes none of the bytes itself, so on NFS it has none in its memory that could be stale.
        with open(path, 'wb') as file:
            file.truncate(size)
        digest = digest_of_pieces(workers.map(_write_piece, pieces, label, len(pieces)))
        refresh(path)
        return digest

    def _new_path(self) -> Path:
        assert self._folder is not None
        return self._folder / f'.spool-{uuid.uuid4().hex}.tmp'

    def _spill(self) -> dict[str, list[StoredArray]]:
        """Put the runs that are in memory into a file, and return all."""
        path = self._new_path()
        stored: dict[str, list[StoredArray]] = {name: [] for name in self._runs}
        with open(path, 'wb') as file:
            for name, runs in self._runs.items():
                for run in runs:
                    if isinstance(run, StoredArray):
                        stored[name].append(run)
                    else:
                        stored[name].append(StoredArray(path, file.tell(), run.dtype, run.shape))
                        file.write(run.tobytes())
        self._runs = {name: list(runs) for name, runs in stored.items()}
        self._held_bytes = 0
        return stored


class _Copy(NamedTuple):
    """The values of `run` from `start` to `stop` go `offset` bytes into a piece, as `dtype`."""

    run: StoredArray
    start: int
    stop: int
    offset: int
    dtype: np.dtype[Any]


class _Piece(NamedTuple):
    """The bytes of the shard at `path` from `start`: those of its `outline`, with these copies over them.

    A piece is whole pages, since NFS may lose a write to a page that another machine writes too.
    """

    path: Path
    outline: Path
    start: int
    copies: list[_Copy]


def _joined_type(runs: Sequence[Run]) -> np.dtype[Any]:
    return np.result_type(*{run.dtype for run in runs})


def _blank_like(runs: Sequence[StoredArray]) -> Array:
    """An array of the shape that the runs have together. It takes no memory, since nothing reads it."""
    (rest,) = {run.shape[1:] for run in runs}
    return np.empty((sum(run.shape[0] for run in runs), *rest), _joined_type(runs))


def _copies(runs: Sequence[StoredArray], target: StoredArray) -> Iterator[tuple[int, _Copy]]:
    """What fills `target`, cut where pieces end, each with the number of its piece."""
    position = target.offset
    width = target.dtype.itemsize
    for run in runs:
        start = 0
        while start < run.size:
            number, offset = divmod(position, PIECE_BYTES)
            stop = min(run.size, start + (PIECE_BYTES - offset) // width)
            yield number, _Copy(run, start, stop, offset, target.dtype)
            position += (stop - start) * width
            start = stop


def _write_piece(piece: _Piece) -> bytes:
    """Runs in a worker, perhaps on another machine and more than once. Returns the piece's digest."""
    paths = [piece.path, piece.outline, *(copy.run.path for copy in piece.copies)]
    for one_of_each_folder in {path.parent: path for path in paths}.values():
        refresh(one_of_each_folder)
    data = np.fromfile(piece.outline, np.uint8, PIECE_BYTES, offset=piece.start)
    for run, start, stop, offset, dtype in piece.copies:
        np.ndarray(stop - start, dtype, data, offset)[:] = run.read_flat(start, stop)
    # Not through a mapping, where a full disk would be a bus error.
    with open(piece.path, 'r+b') as file:
        file.seek(piece.start)
        file.write(data.data)
        file.flush()
        os.fsync(file.fileno())
    return hashlib.sha256(data.data).digest()
