"""An Arrow column's values as runs of bytes that do not depend on how it was stored, sliced or cut into batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bucketdata.arrays.interned import is_arrow_list


def content_of(array: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each run is named after the column and what it holds, and a name's runs of consecutive slices add up."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from content_of(array.storage, name)
    elif pa.types.is_dictionary(kind):
        yield from content_of(array.dictionary_decode(), name)
    elif len(array):
        is_valid = array.is_valid().to_numpy(zero_copy_only=False)
        yield f'{name} is set', is_valid
        if is_valid.any():
            yield from _values(array if is_valid.all() else array.filter(is_valid), name)


def _values(array: Any, name: str) -> Iterator[tuple[str, Any]]:
    kind = array.type
    if pa.types.is_map(kind):
        yield from _values(array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))), name)
    elif is_arrow_list(array):
        yield f'{name} lengths', pc.list_value_length(array).to_numpy().astype('<i8')
        yield from content_of(array.flatten(), f'{name}[]')
    elif pa.types.is_struct(kind):
        for field, member in zip(kind, array.flatten(), strict=True):
            yield from content_of(member, f'{name}.{field.name}')
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        _, offsets, data = array.cast(pa.large_binary()).buffers()
        bounds = np.frombuffer(offsets, np.int64)[array.offset : array.offset + len(array) + 1]
        yield f'{name} sizes', np.diff(bounds).astype('<i4')
        yield name, b'' if data is None else data[int(bounds[0]) : int(bounds[-1])]
    elif pa.types.is_boolean(kind):
        yield name, array.to_numpy(zero_copy_only=False)
    elif pa.types.is_primitive(kind):
        yield name, array.buffers()[1].slice(array.offset * kind.byte_width, len(array) * kind.byte_width)
    else:
        yield name, ''.join(f'{value!r}\n' for value in array.to_pylist()).encode()
