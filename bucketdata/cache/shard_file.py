"""A shard's file: what `torch.save` makes of a dict of tensors, which is a zip archive that compresses nothing.

`torch.load` takes several times as long to open a shard as a task then works on it. So the arrays are found here.
"""

import io
import math
import pickle
import struct
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from bucketdata.arrays.ragged import Array
from bucketdata.errors import CacheError
from bucketdata.files.outputs import atomic_file

_STORAGE_TYPES = {
    'BoolStorage': 'bool',
    'ByteStorage': 'uint8',
    'CharStorage': 'int8',
    'ShortStorage': 'int16',
    'IntStorage': 'int32',
    'LongStorage': 'int64',
    'HalfStorage': 'float16',
    'FloatStorage': 'float32',
    'DoubleStorage': 'float64',
}
# What precedes each member of a zip archive. It ends in the sizes of the name and the extras, which follow it.
_MEMBER_HEADER = struct.Struct('<26xHH')


class StoredArray(NamedTuple):
    """An array that lies in a file, `offset` bytes from its start."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self) -> Array:
        return self.read_flat(0, self.size).reshape(self.shape)

    def read_flat(self, start: int, stop: int) -> Array:
        """A copy, since NFS cannot remove a folder in which a file is mapped."""
        offset = self.offset + start * self.dtype.itemsize
        values = np.fromfile(self.path, self.dtype, stop - start, offset=offset)
        if len(values) < stop - start:
            raise CacheError(f'{self.path} was cut short while the cache was built. Make the Dataset again.')
        return values


def write_shard(path: Path, arrays: Mapping[str, Array], scratch: Path) -> None:
    with warnings.catch_warnings():
        # The tensors only lend the arrays to torch.save.
        warnings.filterwarnings('ignore', message='The given NumPy array is not writable')
        tensors = {name: torch.from_numpy(np.ascontiguousarray(array)) for name, array in arrays.items()}
    # Saved to a file object, equal data gives equal bytes, so a retried task cannot spoil a digest.
    with atomic_file(path, scratch) as file:
        try:
            torch.save(tensors, file)
        except RuntimeError as error:
            # torch hides a failed write behind its complaint about the unfinished archive.
            raise error.__context__ or error from None


def write_outline(path: Path, arrays: Mapping[str, Array], scratch: Path) -> None:
    """Write a shard that has holes in place of the arrays' values, which are not read."""
    with torch.serialization.skip_data():
        write_shard(path, arrays, scratch)


def read_shard(path: Path, size: int) -> dict[str, Array]:
    """Map a shard read-only."""
    places = arrays_in(path, size)
    # Unlike Python's own mappings, this one keeps no file descriptor open.
    data = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8, device='cpu').numpy()
    data.flags.writeable = False
    return {name: np.ndarray(place.shape, place.dtype, data, place.offset) for name, place in places.items()}


def arrays_in(path: Path, size: int) -> dict[str, StoredArray]:
    """Where a shard's arrays lie. Its size is checked first, since reading past the end of a mapping is a bus error."""
    require_size(path, size)
    try:
        with open(path, 'rb') as file, zipfile.ZipFile(file) as archive:
            members = {member.filename.partition('/')[2]: member for member in archive.infolist()}
            index = _IndexReader(io.BytesIO(archive.read(members['data.pkl']))).load()
            return {
                name: _stored_array(path, file, members[f'data/{key}'], np.dtype(dtype), shape)
                for name, (key, dtype, shape) in index.items()
            }
    except Exception as error:  # A damaged archive or pickle raises many kinds.
        raise CacheError(f'{path} is damaged ({type(error).__name__}). Rebuild it with binarize=True.') from error


def require_size(path: Path, size: int) -> None:
    try:
        found = path.stat().st_size
    except OSError as error:
        raise CacheError(f'{path} cannot be opened ({error.strerror}). Make the Dataset again.') from error
    if found != size:
        raise CacheError(f'{path} has {found} bytes instead of {size}. Make the Dataset again.')


def _stored_array(
    path: Path, file: BinaryIO, member: zipfile.ZipInfo, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> StoredArray:
    file.seek(member.header_offset)
    name_size, extras_size = _MEMBER_HEADER.unpack(file.read(_MEMBER_HEADER.size))
    array = StoredArray(path, file.tell() + name_size + extras_size, dtype, shape)
    is_named = file.read(name_size) == member.filename.encode()
    if not is_named or array.nbytes != member.file_size or array.offset % dtype.itemsize:
        raise ValueError(f'{member.filename} does not hold {dtype} in the shape {shape}')
    return array


class _IndexReader(pickle.Unpickler):
    """Reads a shard's pickle as each tensor's member, type and shape. It imports nothing, so it can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ('torch._utils', '_rebuild_tensor_v2'):
            return lambda storage, offset, shape, *others: (*storage, shape)
        if (module, name) == ('collections', 'OrderedDict'):
            return lambda: None  # A tensor's hooks.
        if module == 'torch' and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        raise pickle.UnpicklingError(f'{module}.{name} has no place in a shard')

    def persistent_load(self, identity: Any) -> tuple[str, str]:
        _, dtype, key, _, _ = identity
        if dtype not in _STORAGE_TYPES.values():
            raise pickle.UnpicklingError(f'{dtype!r} is not a type of tensor')
        return key, dtype
