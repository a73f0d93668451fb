"""Digests of JSON and of files. A source's digest is remembered, so that a warm open need not read it."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from bucketdata.files.outputs import atomic_file
from bucketdata.files.reading import file_signature

MEMO_PREFIX = 'source-'
URL_NOTE_PREFIX = 'url-'
SMALL_FILE = 1 << 18
_FEW_FILES = 8
_READ_SIZE = 1 << 20
_DIGEST_BLOCK = 1 << 24


def write_json(path: Path, value: Any, scratch: Path | None = None) -> None:
    with atomic_file(path, scratch) as file:
        text = json.dumps(value)
        # Indenting is many times slower, and nobody reads a long file.
        file.write((json.dumps(value, indent=1) if len(text) < 1 << 16 else text).encode())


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


def source_digests(paths: Sequence[Path], folders: Sequence[Path], threads: int) -> list[str]:
    """Each file's digest, from a memo in any of `folders`, or else computed and noted in the first that allows."""
    signatures = {path: file_signature(path) for path in paths}
    # Among many files, a small one is read as quickly as its memo would be.
    names = {
        path: f'{MEMO_PREFIX}{json_digest([str(path.resolve()), signature])[:32]}.json'
        for path, signature in signatures.items()
        if len(paths) <= _FEW_FILES or signature[1] > SMALL_FILE
    }
    digests = {path: _recall(name, folders) for path, name in names.items()}
    if unknown := [path for path in names if not digests[path]]:
        # A write within the same tick of the file system's clock leaves the signature as it is. Let the tick pass.
        time.sleep(2.0 if any(signatures[path][3] % 10**9 == 0 for path in unknown) else 0.012)
    for path in unknown:
        digests[path] = file_digest(path, threads)
        if file_signature(path) == signatures[path]:
            _remember(names[path], folders, path, digests[path])
    return [digests.get(path) or file_digest(path) for path in paths]


def _recall(name: str, folders: Sequence[Path]) -> str:
    for folder in folders:
        memo = read_json(folder / name)
        if memo and memo.get('format') == 1 and memo.get('check') == json_digest([name, memo.get('digest')]):
            return str(memo['digest'])
    return ''


def _remember(name: str, folders: Sequence[Path], path: Path, digest: str) -> None:
    memo = {'format': 1, 'path': str(path.resolve()), 'signature': file_signature(path), 'digest': digest}
    write_note(name, folders, {**memo, 'check': json_digest([name, digest])})


def write_note(name: str, folders: Sequence[Path], note: dict[str, Any]) -> None:
    """Leave a small file in the first of the folders that takes it, if any does."""
    for folder in folders:
        with suppress(OSError):
            if (folder / name).exists() and not os.access(folder / name, os.R_OK):
                continue  # It is another user's, who would only replace it in turn.
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / name, note)
            return
