"""A layer under construction, in its builder's claim folder.

`layer/` becomes the published folder, and `parts/` holds intermediate shards. A finished shard has a receipt in
`receipts/`, which is how the successor of a dead builder knows that it need not be redone.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from bucketdata.arrays.ragged import Array, Shard
from bucketdata.cache.claim import Claim
from bucketdata.cache.digests import file_digest, read_json, write_json
from bucketdata.cache.layer import COPY, read_shard, write_manifest, write_shard
from bucketdata.cache.spool import Spool
from bucketdata.cache.store import Stage, Task
from bucketdata.files.outputs import atomic_file
from bucketdata.parallel import Workers

_FOLDERS = ('layer', 'parts', 'receipts')


class DiskStage(Stage):
    def __init__(self, claim: Claim) -> None:
        self.path, self._claim = claim.path, claim
        self._shards: list[dict[str, Any]] = []
        self._spool = Spool(self.path)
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

    def add_file(self, path: Path) -> dict[str, Any]:
        """Make a file the layer's content, as it is. Returns the layer's meta."""
        with open(path, 'rb') as file, atomic_file(self.path / 'layer' / COPY, self.path) as copy:
            shutil.copyfileobj(file, copy)
        self._shards.append(_receipt(self.path / 'layer' / COPY, {}))
        return {}

    def append(self, arrays: Mapping[str, Array]) -> None:
        self._spool.append(arrays)

    def joined(self) -> dict[str, Array]:
        return self._spool.finish()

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
        """The results are not published, but a successor can adopt them."""
        with closing(workers.map(partial(_finish, self.path, 'parts', make), tasks, label, total)) as receipts:
            for done, receipt in enumerate(receipts, 1):
                self._claim.report(done, total)
                arrays = read_shard(self.path / 'parts' / receipt['file'], receipt['size'])
                # Copies, since a process may hold only so many mappings.
                yield {name: array.copy() for name, array in arrays.items()}, receipt['meta']

    def publish(self, target: Path, content: dict[str, Any]) -> None:
        folder = self.path / 'layer'
        for name in set(os.listdir(folder)) - {shard['file'] for shard in self._shards}:
            (folder / name).unlink()
        write_manifest(folder, {**content, 'shards': self._shards}, self.path)
        try:
            folder.rename(target)
        except OSError:
            # Either another builder won, or NFS reported a failed rename that in fact succeeded.
            if not target.is_dir():
                raise

    def discard(self) -> None:
        for folder in _FOLDERS:
            shutil.rmtree(self.path / folder, ignore_errors=True)
        for path in self.path.glob('.*.tmp'):
            path.unlink(missing_ok=True)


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
