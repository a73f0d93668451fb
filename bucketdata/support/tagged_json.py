"""Python values as JSON, so that a cache can hold them without pickle.

Lists and scalars are written as they are. Every other value is an object with one key, which names its type.
"""

import base64
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from bucketdata.errors import CacheError
from bucketdata.support.checks import import_extra

_SCALARS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, type] = {'tuple': tuple, 'set': set, 'frozenset': frozenset}
_ENCODER = json.JSONEncoder(separators=(',', ':'), check_circular=False)


@lru_cache(8)
def _decoder(untag: Callable[[dict[str, Any]], Any]) -> json.JSONDecoder:
    """Decoders are kept, since making one takes longer than decoding a sentence."""
    return json.JSONDecoder(object_hook=untag)


@dataclass(frozen=True)
class TaggedJSON:
    """Writes and reads plain data. Anything else is pickled, and only where `allow_pickle` says so."""

    allow_pickle: bool = False

    def dumps(self, value: Any) -> bytes:
        try:
            tagged = self._tag(value)
        except RecursionError:
            tagged = self._pickle(value)
        return _ENCODER.encode(tagged).encode()

    def loads(self, data: bytes | str) -> Any:
        return _decoder(self._untag).decode(data if isinstance(data, str) else data.decode())

    @staticmethod
    def holds_pickle(data: bytes) -> bool:
        """Inside a string the quotes would be escaped, so this matches the tag alone."""
        return b'{"pickle":' in data

    def require_pickle(self) -> None:
        if not self.allow_pickle:
            raise CacheError(
                'The cache holds pickled values, which can run code when they are read. '
                'Pass allow_pickle=True if you trust everyone who can write to the cache folder.'
            )

    def _tag(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is list:
            return value if _SCALARS.issuperset(map(type, value)) else [self._tag(item) for item in value]
        if kind in _COLLECTIONS.values():
            return {kind.__name__: self._tag(list(value))}
        if kind is dict:
            return {'dict': [self._tag(list(value)), self._tag(list(value.values()))]}
        if kind is bytes:
            return {'bytes': base64.b64encode(value).decode()}
        if kind is torch.Tensor and value.layout == torch.strided and not value.is_complex():
            return {'tensor': [str(value.dtype).removeprefix('torch.'), list(value.shape), value.flatten().tolist()]}
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in 'biufU':
            shape = list(value.shape) if kind is np.ndarray else None
            return {'ndarray': [value.dtype.str, shape, value.ravel().tolist()]}
        if 'nltk' in sys.modules and kind is sys.modules['nltk'].Tree:
            return {'tree': [self._tag(value.label()), self._tag(list(value))]}
        return self._pickle(value)

    def _pickle(self, value: Any) -> dict[str, str]:
        if not self.allow_pickle:
            raise CacheError(
                f'A value of type {type(value).__qualname__} is not plain data, so caching it needs pickle. Use '
                'strings, numbers, tensors, trees and containers of them, or pass allow_pickle=True if you trust '
                'everyone who can write to the cache folder.'
            )
        import dill

        return {'pickle': base64.b64encode(dill.dumps(value, byref=True)).decode()}

    def _untag(self, tagged: dict[str, Any]) -> Any:
        ((tag, body),) = tagged.items()
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](body)
        if tag == 'dict':
            return dict(zip(*body, strict=True))
        if tag == 'bytes':
            return base64.b64decode(body)
        if tag == 'tensor':
            return torch.tensor(body[2], dtype=getattr(torch, body[0]), device='cpu').reshape(body[1])
        if tag == 'ndarray':
            array = np.array(body[2], dtype=body[0])
            return array[0] if body[1] is None else array.reshape(body[1])
        if tag == 'tree':
            return import_extra('nltk', 'trees').Tree(*body)
        self.require_pickle()
        import dill

        return dill.loads(base64.b64decode(body))
