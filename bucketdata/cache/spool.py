"""Arrays that grow by appending, and move to disk once they are large."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array

_SPILL_BYTES = 1 << 25


class Spool:
    """Concatenates the like-named arrays of many shards, and keeps little of them in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held_arrays: dict[str, list[Array]] = {}
        self._spilled: dict[str, list[tuple[Path, np.dtype[Any], tuple[int, ...]]]] = {}
        self._held_bytes = 0

    def append(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._held_arrays.setdefault(name, []).append(array)
            self._held_bytes += array.nbytes
        if self._held_bytes > _SPILL_BYTES:
            self._spill()

    def finish(self) -> dict[str, Array]:
        if not self._spilled:
            return {name: np.concatenate(arrays) for name, arrays in self._held_arrays.items()}
        self._spill()
        return {name: self._join(name) for name in self._spilled}

    def _new_path(self) -> Path:
        return self._folder / f'.spool-{uuid.uuid4().hex}.tmp'

    def _spill(self) -> None:
        for name, arrays in self._held_arrays.items():
            array, path = np.concatenate(arrays), self._new_path()
            path.write_bytes(array.tobytes())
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
