"""The checksums by which loader states and a writer's parts tell one corpus from another.

Unlike a hash, each can be put together from those of its pieces. A corpus's is the Adler-32 of its text and, after a +,
a CRC-32 of any content that is no text, since Adler-32 often misses a change of small numbers. Earlier releases stored
only the first.
"""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

# Some bytes' checksum, and their number.
Sum = tuple[int, int]
_MODULUS = 65521
# A CRC is a polynomial over GF(2), with the constant in the highest bit.
_CRC_POLYNOMIAL = 0xEDB88320
_X_TO_THE_8 = 1 << 23
_BEYOND_TEXT = re.compile(r'\+[0-9a-f]{8}')


def joined_adler(sums: Iterable[Sum]) -> int:
    """The Adler-32 of those pieces, laid end to end."""
    low = 1
    high = 0
    for adler, size in sums:
        high = (high + (adler >> 16) + size * (low - 1)) % _MODULUS
        low = (low + (adler & 0xFFFF) - 1) % _MODULUS
    return high << 16 | low


def crcs_by_name(runs: Iterable[tuple[str, Any]]) -> dict[str, Sum]:
    """The CRC-32 of the bytes of each name."""
    sums: dict[str, Sum] = {}
    for name, data in runs:
        crc, size = sums.get(name, (0, 0))
        sums[name] = zlib.crc32(data, crc), size + memoryview(data).nbytes
    return sums


def joined_crcs(pieces: Iterable[Mapping[str, Sum]]) -> int:
    """One number for those of consecutive pieces. It does not depend on where the pieces end."""
    crcs: dict[str, int] = {}
    for piece in pieces:
        for name, (crc, size) in piece.items():
            if size:
                crcs[name] = _shifted(crcs.get(name, 0), size) ^ crc
    return zlib.crc32(json.dumps(crcs, sort_keys=True).encode())


def spelled(of_text: int, beyond_text: int | None = None) -> str:
    return f'{of_text:08x}' if beyond_text is None else f'{of_text:08x}+{beyond_text:08x}'


def goes_beyond_text(checksum: str | None) -> bool:
    return _BEYOND_TEXT.search(checksum or '') is not None


def may_be_same(first: str | None, second: str | None) -> bool:
    """For strings that hold checksums. If either is an earlier release's, only those of the text can be compared."""
    if goes_beyond_text(first) == goes_beyond_text(second):
        return first == second
    return _BEYOND_TEXT.sub('', first or '') == _BEYOND_TEXT.sub('', second or '')


def _shifted(crc: int, n_bytes: int) -> int:
    """What a CRC adds to that of a whole in which so many bytes follow."""
    for bit in range(n_bytes.bit_length()):
        if n_bytes >> bit & 1:
            crc = _product(crc, _shift_by_bytes(bit))
    return crc


@cache
def _shift_by_bytes(log2: int) -> int:
    return _product(_shift_by_bytes(log2 - 1), _shift_by_bytes(log2 - 1)) if log2 else _X_TO_THE_8


def _product(first: int, second: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        if first >> bit & 1:
            product ^= second
        second = second >> 1 ^ (_CRC_POLYNOMIAL if second & 1 else 0)
    return product
