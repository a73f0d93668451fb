"""Files that appear whole or not at all, and their digests."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

_READ_SIZE = 1 << 20
_DIGEST_BLOCK = 1 << 24


@contextmanager
def atomic_file(path: Path, scratch: Path | None = None) -> Iterator[BinaryIO]:
    """Write beside `path`, or in the folder `scratch`, and rename on success."""
    # Not `mkstemp`, whose mode 0600 would ignore the umask.
    temporary = (scratch or path.parent) / f'.{path.name[:100]}.{uuid.uuid4().hex[:12]}.tmp'
    try:
        with open(temporary, 'xb') as file:
            yield file
            file.flush()
            # NFS may report a full disk only here.
            os.fsync(file.fileno())
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any, scratch: Path | None = None) -> None:
    with atomic_file(path, scratch) as file:
        file.write(json.dumps(value, indent=1).encode())


def read_json(path: Path) -> dict[str, Any] | None:
    """A JSON object, or `None` if the file is missing, unreadable or anything else."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
    return value if isinstance(value, dict) else None


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(',', ':')).encode()).hexdigest()


def file_digest(path: Path, threads: int = 1) -> str:
    """SHA-256 over the SHA-256 of each 16 MiB block, so that threads can share the work."""

    def block_digest(start: int) -> bytes:
        digest = hashlib.sha256()
        with open(path, 'rb', buffering=0) as file:
            file.seek(start)
            left = _DIGEST_BLOCK
            while left and (data := file.read(min(left, _READ_SIZE))):
                digest.update(data)
                left -= len(data)
        return digest.digest()

    starts = range(0, path.stat().st_size, _DIGEST_BLOCK)
    if min(threads, len(starts)) < 2:
        return hashlib.sha256(b''.join(map(block_digest, starts))).hexdigest()
    with ThreadPoolExecutor(threads) as pool:
        return hashlib.sha256(b''.join(pool.map(block_digest, starts))).hexdigest()
