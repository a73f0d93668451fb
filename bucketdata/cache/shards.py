"""Shards: `.pt` files of named tensors, written once and mapped for reading."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bucketdata.cache.files import atomic_file, file_digest
from bucketdata.columns.arrays import Array
from bucketdata.errors import CacheError

# Named arrays, and JSON-able facts about them.
Part = tuple[dict[str, Array], dict[str, Any]]


def write_shard(path: Path, arrays: Mapping[str, Array], scratch: Path) -> dict[str, Any]:
    """Returns the size and digest for the manifest."""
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
            raise OSError(str(error.__context__ or error)) from error
    return {'size': path.stat().st_size, 'digest': file_digest(path)}


def read_shard(path: Path, size: int) -> dict[str, Array]:
    """Map a shard read-only. Its size is checked first, since reading past the end of a mapping is a bus error."""
    require_size(path, size)
    try:
        tensors = torch.load(path, mmap=True, weights_only=True)
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
    except Exception as error:  # torch raises many kinds for a damaged archive.
        raise CacheError(f'{path} is damaged ({type(error).__name__}). Rebuild it with binarize=True.') from error
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def require_size(path: Path, size: int) -> None:
    try:
        found = path.stat().st_size
    except OSError as error:
        raise CacheError(f'{path} cannot be opened ({error.strerror}). Make the Dataset again.') from error
    if found != size:
        raise CacheError(f'{path} has {found} bytes instead of {size}. Make the Dataset again.')
