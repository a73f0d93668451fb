"""Digests of JSON and of files. A source's digest is remembered, so that a warm open need not read it."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any, NamedTuple

from bucketdata.files.outputs import atomic_file
from bucketdata.files.reading import file_signature
from bucketdata.support.parallel import Workers

MEMO_PREFIX = 'source-'
DIGEST_NOTE_PREFIX = 'digest-'
URL_NOTE_PREFIX = 'url-'
SMALL_FILE = 1 << 18
_FEW_FILES = 8
_READ_SIZE = 1 << 20
PIECE_BYTES = 1 << 24
# Less than this is hashed sooner than a pool starts.
_BYTES_PER_TASK = 1 << 27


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


def file_digest(path: Path) -> str:
    return digest_of_pieces(_piece_digest(path, start) for start in range(0, path.stat().st_size, PIECE_BYTES))


def digest_of_pieces(digests: Iterable[bytes]) -> str:
    """A file's digest is the SHA-256 of those of its pieces, so that workers can share the work."""
    return hashlib.sha256(b''.join(digests)).hexdigest()


def _piece_digest(path: Path, start: int) -> bytes:
    digest = hashlib.sha256()
    with open(path, 'rb', buffering=0) as file:
        file.seek(start)
        left = PIECE_BYTES
        while left and (data := file.read(min(left, _READ_SIZE))):
            digest.update(data)
            left -= len(data)
    return digest.digest()


def source_digests(paths: Sequence[Path], folders: Sequence[Path], workers: Workers) -> list[str]:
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
    digests |= _digests_by_workers({path: signatures[path] for path in paths if not digests.get(path)}, workers)
    for path in unknown:
        if file_signature(path) == signatures[path]:
            _remember(names[path], folders, path, digests[path])
    return [digests[path] for path in paths]


class _Piece(NamedTuple):
    """The piece of a file from `start`. `stamp` is the size and the mtime that the file has for the caller."""

    path: Path
    start: int
    stamp: list[int]


def _digests_by_workers(signatures: dict[Path, list[int]], workers: Workers) -> dict[Path, str]:
    pieces = {
        path: [_Piece(path.absolute(), start, [size, mtime]) for start in range(0, size, PIECE_BYTES)]
        for path, (_, size, mtime, _) in signatures.items()
    }
    tasks = list(_in_tasks(chain.from_iterable(pieces.values())))
    results = list(workers.map(_digests_if_seen, tasks, 'Hashing', len(tasks))) if len(tasks) > 1 else []
    # What no worker has hashed is hashed here.
    found = chain(chain.from_iterable(results), repeat(None))
    return {
        path: digest_of_pieces(next(found) or _piece_digest(path, piece.start) for piece in own)
        for path, own in pieces.items()
    }


def _in_tasks(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    task: list[_Piece] = []
    n_bytes = 0
    for piece in pieces:
        task.append(piece)
        n_bytes += min(piece.stamp[0] - piece.start, PIECE_BYTES)
        if n_bytes >= _BYTES_PER_TASK:
            yield task
            task = []
            n_bytes = 0
    if task:
        yield task


def _digests_if_seen(pieces: list[_Piece]) -> list[bytes | None]:
    """A worker on another machine may lack a file, or have another under its name. That gives `None`."""
    digests: list[bytes | None] = []
    for path, start, stamp in pieces:
        try:
            digests.append(_piece_digest(path, start) if file_signature(path)[1:3] == stamp else None)
        except OSError:
            digests.append(None)
    return digests


def noted_digest(name: str, make: Callable[[], str], folders: Sequence[Path]) -> str:
    """A digest that is slow to make, from a note in any of `folders` if there is one. `name` is a quicker digest."""
    name = f'{DIGEST_NOTE_PREFIX}{name[:32]}.json'
    if not (digest := _recall(name, folders)):
        digest = make()
        write_note(name, folders, _memo(name, digest))
    return digest


def _memo(name: str, digest: str) -> dict[str, Any]:
    return {'format': 1, 'digest': digest, 'check': json_digest([name, digest])}


def _recall(name: str, folders: Sequence[Path]) -> str:
    for folder in folders:
        memo = read_json(folder / name)
        if memo and memo.get('format') == 1 and memo.get('check') == json_digest([name, memo.get('digest')]):
            return str(memo['digest'])
    return ''


def _remember(name: str, folders: Sequence[Path], path: Path, digest: str) -> None:
    write_note(name, folders, {**_memo(name, digest), 'path': str(path.resolve()), 'signature': file_signature(path)})


def write_note(name: str, folders: Sequence[Path], note: dict[str, Any]) -> None:
    """Leave a small file in the first of the folders that takes it, if any does."""
    for folder in folders:
        with suppress(OSError):
            if (folder / name).exists() and not os.access(folder / name, os.R_OK):
                continue  # It is another user's, who would only replace it in turn.
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / name, note)
            return
