"""`Store.get(key, build)`, and the store that keeps its layers in memory. `disk.py` has the other."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bucketdata.arrays.ids import NamedArrays
from bucketdata.arrays.ragged import Array, Shard
from bucketdata.parallel import Workers

Task = TypeVar('Task')


class Key(NamedTuple):
    """Names a layer. `description` has an entry for each thing that the layer depends on."""

    kind: str
    name: str
    description: dict[str, Any]


class Stage(ABC):
    """A layer under construction."""

    @abstractmethod
    def add(self, name: str, arrays: dict[str, Array]) -> None:
        """Give the layer a shard."""

    @abstractmethod
    def append(self, arrays: Mapping[str, Array]) -> None:
        """Extend the like-named arrays that `joined` gives."""

    @abstractmethod
    def joined(self) -> dict[str, Array]: ...

    @abstractmethod
    def run(
        self, workers: Workers, make: Callable[[Task], Shard], tasks: Iterable[tuple[str, Task]], label: str, total: int
    ) -> Generator[Shard, None, None]:
        """Have the workers make an intermediate result for each named task, and yield those in order."""


class Store(ABC):
    @abstractmethod
    def get(self, key: Key, build: Callable[[Stage], dict[str, Any]]) -> NamedArrays:
        """The layer for `key`. If it has to be built, `build` fills a stage and returns the layer's meta."""

    @abstractmethod
    def find(self, key: Key) -> NamedArrays | None:
        """The layer for `key`, if it has been built."""


@dataclass(eq=False)
class MemoryLayer:
    key: Key
    arrays: dict[str, Array]
    meta: dict[str, Any]


class MemoryStore(Store):
    """Its keys say nothing of the user's code, so `get` always builds. `find` sees the layers that are still in use."""

    def __init__(self) -> None:
        self._layers: list[weakref.ref[MemoryLayer]] = []

    def __reduce__(self) -> tuple[type[MemoryStore], tuple[()]]:
        return MemoryStore, ()

    def get(self, key: Key, build: Callable[[Stage], dict[str, Any]]) -> MemoryLayer:
        stage = _MemoryStage()
        meta = build(stage)
        layer = MemoryLayer(key, stage.arrays, meta)
        self._layers = [weakref.ref(layer), *(held for held in self._layers if (old := held()) and old.key != key)]
        return layer

    def find(self, key: Key) -> MemoryLayer | None:
        return next((layer for held in self._layers if (layer := held()) and layer.key == key), None)


class _MemoryStage(Stage):
    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._appended: dict[str, list[Array]] = {}

    def add(self, name: str, arrays: dict[str, Array]) -> None:
        self.arrays = arrays

    def append(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            self._appended.setdefault(name, []).append(array)

    def joined(self) -> dict[str, Array]:
        return {name: np.concatenate(arrays) for name, arrays in self._appended.items()}

    def run(
        self, workers: Workers, make: Callable[[Task], Shard], tasks: Iterable[tuple[str, Task]], label: str, total: int
    ) -> Generator[Shard, None, None]:
        return workers.map(make, (task for _, task in tasks), label, total)
