"""`BinaryDataset`: fixed-width records spread over many files."""

import math
import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.ragged import Array
from bucketdata.errors import FormatError
from bucketdata.files.paths import find_files, local_path
from bucketdata.files.reading import File
from bucketdata.support.checks import whole_number
from bucketdata.support.ranks import resolve_rank

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_MOST_THREADS = 4


class _Column:
    """The records of one name. Only `read` opens a file."""

    def __init__(self, name: str, files: Files, dtype: Any, row_shape: int | Sequence[int]) -> None:
        entries = [files] if isinstance(files, str | os.PathLike) else files
        found = [file for entry in entries for file in find_files(local_path(entry, 'A file of records')) or ()]
        self.paths = [file.path.absolute() for file in found if isinstance(file, File)]
        if not self.paths or any(path.suffix in ('.npy', '.npz') for path in self.paths):
            raise ValueError(f'Column {name!r} needs files of bare records, as array.tofile() writes; got {files!r}.')
        self.dtype = np.dtype(str(dtype).removeprefix('torch.') if isinstance(dtype, torch.dtype) else dtype)
        if self.dtype.kind not in 'biufc':
            raise ValueError(f'Column {name!r} must have a numeric dtype, got {dtype!r}.')
        shape = row_shape if isinstance(row_shape, Sequence) else [row_shape]
        self.shape = tuple(whole_number(f'The row shape of {name!r}', size) for size in shape)
        self.width = self.dtype.itemsize * math.prod(self.shape)
        sizes = [path.stat().st_size for path in self.paths]
        for path, size in zip(self.paths, sizes, strict=True):
            if size % self.width:
                raise FormatError(
                    f'{path}: {size} bytes are not a whole number of {self.width}-byte records of {name!r} '
                    f'({self.dtype}, shape {self.shape}). Is the dtype or the shape wrong, or the file cut short?'
                )
        self._bounds = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        return self._bounds[-1] // self.width

    def read(self, start: int, stop: int) -> Array:
        records = np.empty((stop - start, *self.shape), self.dtype)
        unfilled = records.reshape(-1).view(np.uint8).data
        position = start * self.width
        while unfilled:
            number = bisect_right(self._bounds, position) - 1
            with open(self.paths[number], 'rb', buffering=0) as file:
                file.seek(position - self._bounds[number])
                count = file.readinto(unfilled[: self._bounds[number + 1] - position])
            if not count:
                raise FormatError(f'{self.paths[number]} has shrunk since the dataset was made. Make it again.')
            unfilled = unfilled[count:]
            position += count
        return records.astype(self.dtype.newbyteorder('='), copy=False)


class BinaryDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Serves fixed-width records of numbers. `dataset[i]` is this rank's `i`-th batch, as a dict of tensors.

    `columns` maps each name to `(files, dtype, row_shape)`. `files` is a list, or a glob whose matches are taken in the
    order of their names. Threads read `prefetch` batches ahead.

    Each rank reads one contiguous share of the records. All shares are equally long, so if the records do not divide
    evenly, some ranks start with the last record of the rank before. `rank` and `world_size` default to those of the
    process group or the launcher.
    """

    def __init__(
        self,
        columns: Mapping[str, tuple[Files, Any, int | Sequence[int]]],
        batch_size: int,
        drop_last: bool = False,
        prefetch: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self.batch_size = whole_number('batch_size', batch_size)
        self.drop_last = drop_last
        self.prefetch = whole_number('prefetch', prefetch, 0)
        self.rank, self.world_size = resolve_rank(True, rank, world_size)
        if not columns or not all(isinstance(spec, list | tuple) and len(spec) == 3 for spec in columns.values()):
            raise ValueError("Describe each column as 'name': (files, dtype, row_shape).")
        self._columns = {name: _Column(name, *spec) for name, spec in columns.items()}
        counts = {name: len(column) for name, column in self._columns.items()}
        if len(set(counts.values())) > 1:
            raise FormatError(f'The columns have different numbers of records: {counts}. Is a file missing?')
        share, extra = divmod(max(counts.values()), self.world_size)
        self._stop = (self.rank + 1) * share + min(self.rank + 1, extra)
        self._start = self._stop - share - (extra > 0)
        self._ahead: _ReadAhead | None = None

    def __repr__(self) -> str:
        columns = ', '.join(f'{name}={column.dtype}{list(column.shape)}' for name, column in self._columns.items())
        return f'BinaryDataset({columns}, n_records={self._stop - self._start}, n_batches={len(self)})'

    def __len__(self) -> int:
        full, rest = divmod(self._stop - self._start, self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[dict[str, torch.Tensor]]:
        try:
            yield from map(self.__getitem__, range(len(self)))
        finally:
            self.close()

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if not -len(self) <= index < len(self):
            raise IndexError(f'Batch {index} is out of range for {len(self)} batches.')
        index = range(len(self))[index]
        if not self.prefetch:
            return self._read(index)
        # A forked worker inherits the pool, but not its threads.
        if self._ahead is None or self._ahead.pid != os.getpid():
            self._ahead = _ReadAhead(min(self.prefetch + 1, _MOST_THREADS))
        ahead = self._ahead
        upcoming = range(index + 1, min(index + 1 + self.prefetch, len(self)))
        with ahead.lock:
            ready = ahead.futures.pop(index, None)
            for stale in ahead.futures.keys() - upcoming:
                ahead.futures.pop(stale).cancel()
            for later in upcoming:
                if later not in ahead.futures:
                    ahead.futures[later] = ahead.pool.submit(self._read, later)
        return self._read(index) if ready is None else ready.result()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_ahead': None}

    def close(self) -> None:
        """Stop the threads. They start again with the next batch."""
        ahead = self._ahead
        self._ahead = None
        if ahead is not None and ahead.pid == os.getpid():
            ahead.pool.shutdown(cancel_futures=True)

    def _read(self, index: int) -> dict[str, torch.Tensor]:
        start = self._start + index * self.batch_size
        stop = min(start + self.batch_size, self._stop)
        return {name: torch.from_numpy(column.read(start, stop)) for name, column in self._columns.items()}


class _ReadAhead:
    def __init__(self, threads: int) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.pool = ThreadPoolExecutor(threads, 'bucketdata-read')
        self.futures: dict[int, Future[dict[str, torch.Tensor]]] = {}
