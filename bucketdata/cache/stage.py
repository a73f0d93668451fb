"""A layer under construction."""

import os
import shutil
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bucketdata.arrays.ragged import Array, Shard
from bucketdata.cache.claim import Claim, rename_folder
from bucketdata.cache.digests import file_digest, read_json, write_json
from bucketdata.cache.layer import read_shard, write_manifest, write_shard
from bucketdata.support.parallel import Workers

_SPILL_BYTES = 1 << 25
Task = TypeVar('Task')
_FOLDERS = ('layer', 'parts', 'receipts')


class Spool:
    """Concatenates the like-named arrays of many shards, and given a folder keeps little of them in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._held_arrays: dict[str, list[Array]] = {}
        self._spilled: dict[str, list[tuple[Path, np.dtype[Any], tuple[int, ...]]]] = {}
        self._held_bytes = 0

    def append(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._held_arrays.setdefault(name, []).append(array)
            self._held_bytes += array.nbytes
        if self._folder is not None and self._held_bytes > _SPILL_BYTES:
            self._spill()

    def finish(self) -> dict[str, Array]:
        if not self._spilled:
            return {name: np.concatenate(arrays) for name, arrays in self._held_arrays.items()}
        self._spill()
        return {name: self._join(name) for name in self._spilled}

    def _new_path(self) -> Path:
        assert self._folder is not None
        return self._folder / f'.spool-{uuid.uuid4().hex}.tmp'

    def _spill(self) -> None:
        for name, arrays in self._held_arrays.items():
            array, path = np.concatenate(arrays), self._new_path()
            path.write_bytes(array.data)
            self._spilled.setdefault(name, []).append((path, array.dtype, array.shape))
        self._held_arrays, self._held_bytes = {}, 0

    def _join(self, name: str) -> Array:
        runs, joined = self._spilled[name], self._new_path()
        dtype = np.result_type(*(dtype for _, dtype, _ in runs))
        shape = (sum(shape[0] for _, _, shape in runs), *runs[0][2][1:])
        # Written with write(), not through a mapping, where a full disk would be a bus error.
        with open(joined, 'wb') as file:
            for path, run_dtype, _ in runs:
                file.write(np.fromfile(path, run_dtype).astype(dtype, copy=False).data)
                path.unlink()
        return np.memmap(joined, dtype, 'r', shape=shape) if all(shape) else np.zeros(shape, dtype)


class Stage:
    """Builds a layer in memory, and then is that layer. A shard's arrays may be collected in `spool`."""

    key: object
    arrays: dict[str, Array]
    meta: dict[str, Any]

    def __init__(self) -> None:
        self.spool = Spool()

    def add(self, name: str, arrays: dict[str, Array]) -> None:
        """Give the layer a shard."""
        self.arrays, self.spool = arrays, Spool()

    def run(
        self, workers: Workers, make: Callable[[Task], Shard], tasks: Iterable[tuple[str, Task]], label: str, total: int
    ) -> Generator[Shard, None, None]:
        """Have the workers make an intermediate result for each named task, and yield those in order."""
        return workers.map(make, (task for _, task in tasks), label, total)


class DiskStage(Stage):
    """Builds a layer in its claim's folder. `layer/` is what is published, and `parts/` holds intermediate results.

    A finished shard has a receipt in `receipts/`, so the successor of a dead builder need not make it again.
    """

    def __init__(self, claim: Claim) -> None:
        self.path, self._claim = claim.path, claim
        self._shards: list[dict[str, Any]] = []
        self.spool = Spool(self.path)
        for folder in _FOLDERS:
            (self.path / folder).mkdir()

    def adopt(self, earlier: Claim) -> None:
        """Take over the finished shards of an earlier attempt."""
        for path in (earlier.path / 'receipts').glob('*.json'):
            receipt = read_json(path) or {}
            with suppress(OSError, KeyError):
                place = Path(path.name.partition('-')[0], Path(receipt['file']).name)
                if (earlier.path / place).stat().st_size == receipt['size'] and not (self.path / place).exists():
                    try:
                        os.link(earlier.path / place, self.path / place)
                    except OSError:  # Another user's file may be read, but not linked.
                        shutil.copyfile(earlier.path / place, self.path / place)
                    write_json(self.path / 'receipts' / path.name, receipt, self.path)

    def add(self, name: str, arrays: dict[str, Array]) -> None:
        write_shard(self.path / 'layer' / f'{name}.pt', arrays, self.path)
        self._shards.append(_receipt(self.path / 'layer' / f'{name}.pt', {}))

    def add_copy(self, name: str, write_to: Callable[[Path], object]) -> None:
        """Give the layer a file as it is, which `write_to` makes."""
        write_to(path := self.path / 'layer' / name)
        # Windows syncs only a file that is open for writing.
        with open(path, 'r+b') as file:
            os.fsync(file.fileno())
        self._shards.append(_receipt(path, {}))

    def add_all(
        self,
        workers: Workers,
        make: Callable[[Task], Shard],
        tasks: Iterable[tuple[str, Task]],
        label: str,
        total: int | None,
    ) -> Generator[dict[str, Any], None, None]:
        """Have the workers write a shard of the layer for each named task. Yields each shard's facts, in order."""
        with closing(workers.map(partial(_finish, self.path, 'layer', make), tasks, label, total)) as receipts:
            for receipt in receipts:
                self._shards.append(receipt)
                self._claim.report(len(self._shards), total)
                yield receipt['meta']

    def run(
        self, workers: Workers, make: Callable[[Task], Shard], tasks: Iterable[tuple[str, Task]], label: str, total: int
    ) -> Generator[Shard, None, None]:
        with closing(workers.map(partial(_finish, self.path, 'parts', make), tasks, label, total)) as receipts:
            for done, receipt in enumerate(receipts, 1):
                self._claim.report(done, total)
                yield _unmapped(self.path / 'parts' / receipt['file'], receipt['size']), receipt['meta']

    def publish(self, target: Path, content: dict[str, Any]) -> None:
        folder = self.path / 'layer'
        for name in set(os.listdir(folder)) - {shard['file'] for shard in self._shards}:
            (folder / name).unlink()
        write_manifest(folder, {**content, 'shards': self._shards}, self.path)
        rename_folder(folder, target)

    def discard(self) -> None:
        for folder in _FOLDERS:
            shutil.rmtree(self.path / folder, ignore_errors=True)
        for path in self.path.glob('.*.tmp'):
            with suppress(OSError):  # Windows keeps a file that is mapped.
                path.unlink()


def _unmapped(path: Path, size: int) -> dict[str, Array]:
    """Copies, since a process may hold only so many mappings, and NFS cannot remove a folder with a mapped file."""
    return {name: array.copy() for name, array in read_shard(path, size).items()}


def _receipt(path: Path, meta: dict[str, Any]) -> dict[str, Any]:
    return {'file': path.name, 'size': path.stat().st_size, 'digest': file_digest(path), 'meta': meta}


def _finish(stage: Path, folder: str, make: Callable[[Task], Shard], named_task: tuple[str, Task]) -> dict[str, Any]:
    """Runs in a worker, perhaps more than once for a task."""
    name, task = named_task
    path = stage / 'receipts' / f'{folder}-{name}.json'
    receipt = read_json(path)
    if receipt is None:
        arrays, meta = make(task)
        write_shard(stage / folder / f'{name}.pt', arrays, stage)
        receipt = _receipt(stage / folder / f'{name}.pt', meta)
        write_json(path, receipt, stage)
    return receipt
