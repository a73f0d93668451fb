"""The checksums by which loader states and a writer's parts tell one corpus from another.

They are Adler-32s, since unlike a hash that of a whole can be put together from those of its pieces. A corpus's is that
of its text, and after a + that of any content that is no text. Earlier releases stored only the first.
"""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

# Some bytes' Adler-32, and their number.
Sum = tuple[int, int]
_MODULUS = 65521
_BEYOND_TEXT = re.compile(r'\+[0-9a-f]{8}')


def sum_of(data: Any) -> Sum:
    return zlib.adler32(data), memoryview(data).nbytes


def joined(sums: Iterable[Sum]) -> Sum:
    """The sum of those bytes, laid end to end."""
    low = 1
    high = 0
    total = 0
    for adler, size in sums:
        high = (high + (adler >> 16) + size * (low - 1)) % _MODULUS
        low = (low + (adler & 0xFFFF) - 1) % _MODULUS
        total += size
    return high << 16 | low, total


def joined_by_name(pieces: Iterable[Mapping[str, Sum]]) -> dict[str, Sum]:
    by_name: dict[str, list[Sum]] = {}
    for piece in pieces:
        for name, each in piece.items():
            by_name.setdefault(name, []).append(each)
    return {name: joined(sums) for name, sums in by_name.items()}


def folded(sums: Mapping[str, Sum]) -> int:
    """One number for all of them."""
    return zlib.crc32(json.dumps({name: each for name, each in sums.items() if each[1]}, sort_keys=True).encode())


def spelled(of_text: int, beyond_text: int | None = None) -> str:
    return f'{of_text:08x}' if beyond_text is None else f'{of_text:08x}+{beyond_text:08x}'


def goes_beyond_text(checksum: str | None) -> bool:
    return _BEYOND_TEXT.search(checksum or '') is not None


def may_be_same(first: str | None, second: str | None) -> bool:
    """For strings that hold checksums. If either is an earlier release's, only those of the text can be compared."""
    if goes_beyond_text(first) == goes_beyond_text(second):
        return first == second
    return _BEYOND_TEXT.sub('', first or '') == _BEYOND_TEXT.sub('', second or '')
