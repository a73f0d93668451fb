"""Gets objects to processes that are not forked, also objects that hold lambdas or local classes."""

import copyreg
import io
import os
import pickle
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import EnumMeta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch

# What the standard pickler raises for a function or a class that it cannot find by its name.
_NOT_BY_NAME = (pickle.PicklingError, AttributeError, TypeError)
_state = threading.local()


def pickled(value: Any) -> bytes:
    """The standard pickler is many times faster than dill, but refuses lambdas and local classes."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except _NOT_BY_NAME:
        return by_dill(value)


def by_dill(value: Any) -> bytes:
    """Pickle with dill. A function of the main script takes its globals along, since a worker's may differ."""
    import dill

    class Pickler(dill.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            # dill cannot rebuild an enum of the main script, so that goes by its name.
            return value.__qualname__ if isinstance(value, EnumMeta) else NotImplemented

    with _decided():
        Pickler(buffer := io.BytesIO(), recurse=True).dump(value)
    return buffer.getvalue()


def for_worker(value: Any) -> bytes:
    """Like `pickled`, for a process that is just being started, to which queues and shared tensors can be sent."""
    if _needs_dill(value):
        return by_dill(value)
    with _decided():
        return bytes(ForkingPickler.dumps(value))


class DillFallback:
    """If the standard pickler refuses anything that this object holds, the whole object travels through dill."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not getattr(_state, 'is_decided', False) and _needs_dill(self):
            return pickle.loads, (by_dill(self),)
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __copy__(self) -> Any:
        twin = object.__new__(type(self))
        vars(twin).update(self.__getstate__())
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


class ByFile:
    """Stands for a value, and is unpickled as that value from a temporary file, which lasts no longer than this.

    A spawned child reads its pipe only once it has run the main script. With much in the pipe, its parent would start
    workers one after the other, and would wait for ever for one that fails first.
    """

    def __init__(self, value: Any, dumps: Callable[[Any], bytes]) -> None:
        self._value = value
        self._dumps = dumps
        self._folder = tempfile.mkdtemp(prefix='bucketdata-')
        weakref.finalize(self, _remove_folder, self._folder, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        path = os.path.join(self._folder, uuid.uuid4().hex)
        Path(path).write_bytes(self._dumps(self._value))
        return _taken_from, (path,)


def _remove_folder(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _taken_from(path: str) -> Any:
    data = Path(path).read_bytes()
    os.remove(path)
    return pickle.loads(data)


class _Trial(pickle.Pickler):
    """Pickles to nowhere, and passes over arrays and whatever multiprocessing has its own way to send."""

    def __init__(self) -> None:
        super().__init__(self, pickle.HIGHEST_PROTOCOL)

    def write(self, data: Any) -> None:
        pass

    def reducer_override(self, value: Any) -> Any:
        is_array = isinstance(value, torch.Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject)
        is_shared = type(value).__module__.startswith('multiprocessing.')
        return (tuple, ()) if is_array or is_shared else NotImplemented


def _needs_dill(value: Any) -> bool:
    try:
        with _decided():
            _Trial().dump(value)
    except _NOT_BY_NAME:
        return True
    return False


@contextmanager
def _decided() -> Iterator[None]:
    """Tells each `DillFallback` inside the object at hand that the pickler is chosen, so that it tries no other."""
    before = getattr(_state, 'is_decided', False)
    _state.is_decided = True
    try:
        yield
    finally:
        _state.is_decided = before
