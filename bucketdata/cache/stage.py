"""A layer under construction."""

import os
import shutil
from collections.abc import Callable, Generator, Iterable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from bucketdata.arrays.ragged import Array, Shard
from bucketdata.cache.claim import Claim, rename_folder
from bucketdata.cache.digests import file_digest, read_json, write_json
from bucketdata.cache.layer import write_manifest
from bucketdata.cache.shard_file import arrays_in, write_shard
from bucketdata.cache.spool import Result, Spool
from bucketdata.files.reading import file_signature
from bucketdata.support.parallel import Workers

Task = TypeVar('Task')
_FOLDERS = ('layer', 'parts', 'receipts')


class Stage:
    """Builds a layer in memory, and then is that layer. A shard's arrays may be collected in `spool`."""

    key: object
    arrays: dict[str, Array]
    meta: dict[str, Any]

    def __init__(self) -> None:
        self.spool = Spool()

    def add(self, name: str, arrays: dict[str, Array]) -> None:
        """Give the layer a shard."""
        self.arrays = arrays

    def add_spooled(self, name: str, workers: Workers) -> None:
        """Give the layer a shard of all that is in `spool`."""
        self.add(name, self.spool.finish())
        self.spool = Spool()

    def run(
        self, workers: Workers, make: Callable[[Task], Shard], tasks: Iterable[tuple[str, Task]], label: str, total: int
    ) -> Generator[Result, None, None]:
        """Have the workers make an intermediate result for each named task, and yield those in order."""
        return workers.map(make, (task for _, task in tasks), label, total)


class DiskStage(Stage):
    """Builds a layer in its claim's folder. `layer/` is what is published, and `parts/` holds intermediate results.

    A finished shard has a receipt in `receipts/`, so the successor of a dead builder need not make it again.
    """

    def __init__(self, claim: Claim) -> None:
        self.path = claim.path
        self._claim = claim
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

    def add_spooled(self, name: str, workers: Workers) -> None:
        if not self.spool.is_large():
            super().add_spooled(name, workers)
            return
        path = self.path / 'layer' / f'{name}.pt'
        digest = self.spool.write_in_pieces(path, workers, f'Writing {name}')
        self._shards.append({'file': path.name, 'size': file_signature(path)[1], 'digest': digest, 'meta': {}})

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
    ) -> Generator[Result, None, None]:
        with closing(workers.map(partial(_finish, self.path, 'parts', make), tasks, label, total)) as receipts:
            for done, receipt in enumerate(receipts, 1):
                self._claim.report(done, total)
                yield arrays_in(self.path / 'parts' / receipt['file'], receipt['size']), receipt['meta']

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
