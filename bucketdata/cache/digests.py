"""Digests of source files, remembered so that a warm open need not read them."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bucketdata.cache.files import file_digest, json_digest, read_json, write_json
from bucketdata.errors import CacheError

MEMO_PREFIX = 'source-'


def signature(path: Path) -> list[int]:
    """What any write to the file changes. A user can set the mtime back, but not the ctime."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def source_digests(paths: Sequence[Path], folders: Sequence[Path], threads: int) -> list[str]:
    """Each file's digest, from a memo in any of `folders`, or else computed and noted in the first that allows."""
    signatures = [signature(path) for path in paths]
    names = [
        f'{MEMO_PREFIX}{json_digest([str(p.resolve()), s])[:32]}.json' for p, s in zip(paths, signatures, strict=True)
    ]
    digests = [_recall(name, folders) for name in names]
    if all(digests):
        return digests
    # A write within the same tick of the file system's clock leaves the signature as it is. Let the tick pass.
    whole_seconds = any(ctime % 10**9 == 0 for *_, ctime in signatures)
    time.sleep(2.0 if whole_seconds else 0.012)
    for number, path in enumerate(paths):
        if not digests[number]:
            digests[number] = file_digest(path, threads)
            require_unchanged([path], [signatures[number]])
            _remember(names[number], folders, path, digests[number])
    return digests


def require_unchanged(paths: Sequence[Path], signatures: Sequence[list[int]]) -> None:
    for path, before in zip(paths, signatures, strict=True):
        if signature(path) != before:
            raise CacheError(f'{path} changed while it was being read. Try again once it is complete.')


def _recall(name: str, folders: Sequence[Path]) -> str:
    for folder in folders:
        memo = read_json(folder / name)
        if memo and memo.get('format') == 1 and memo.get('check') == json_digest([name, memo.get('digest')]):
            return str(memo['digest'])
    return ''


def _remember(name: str, folders: Sequence[Path], path: Path, digest: str) -> None:
    memo = {'format': 1, 'path': str(path.resolve()), 'signature': signature(path), 'digest': digest}
    for folder in folders:
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / name, {**memo, 'check': json_digest([name, digest])})
            return
