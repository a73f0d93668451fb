"""What bucketdata has put in a cache folder, and which of it is of no further use."""

from __future__ import annotations

import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bucketdata.cache.claim import CLAIM_SUFFIX, Claim
from bucketdata.cache.digests import MEMO_PREFIX, read_json, source_digests
from bucketdata.cache.layer import COPY, LAYER_NAME, MANIFEST, Layer, NewerFormatError
from bucketdata.errors import CacheError
from bucketdata.files.reading import file_signature

_MEMO_NAME = re.compile(rf'{MEMO_PREFIX}[0-9a-f]{{32}}\.json')
_DAY = 86_400


@dataclass
class Entry:
    """`kind` is copy, text, counts, ids, build or memo. `waste` says why the entry can go, if it can."""

    path: Path
    kind: str
    size: int
    age_days: float
    sources: list[str]
    waste: str | None = None
    problem: str | None = None

    def remove(self) -> None:
        if self.path.is_dir():
            # Without its manifest, a half-removed layer is seen as damaged and not as a hit.
            (self.path / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(self.path)
        else:
            self.path.unlink()


def take_inventory(folder: Path, check_sources: bool = False) -> list[Entry]:
    """Only entries whose name and content are both ours. `check_sources` also finds layers of files that changed."""
    entries: list[Entry] = []
    layers: dict[Path, tuple[Entry, re.Match[str], dict[str, Any]]] = {}
    for path in sorted(path for path in folder.iterdir() if not path.is_symlink()):
        match = LAYER_NAME.match(path.name)
        if match and path.is_dir() and match.end() == len(path.name):
            if all(name in (MANIFEST, COPY) or name.endswith('.pt') for name in os.listdir(path)):
                entry, description = _layer_entry(path)
                layers[path] = entry, match, description
                entries.append(entry)
        elif match and path.is_dir() and (suffix := CLAIM_SUFFIX.fullmatch(path.name, match.end())):
            entry = _entry(path, 'build')
            abandoned = entry.age_days > 1 or (suffix['attempt'] is not None and Claim(path).is_over())
            entry.waste = 'its builder is gone' if abandoned else None
            entries.append(entry)
        elif _MEMO_NAME.fullmatch(path.name) and (memo := read_json(path)) and 'signature' in memo:
            entry, source = _entry(path, 'memo', [memo['path']]), Path(memo['path'])
            is_current = source.exists() and file_signature(source) == memo['signature']
            entry.waste = None if is_current else 'its file changed'
            entries.append(entry)
    newest = {match['stem']: int(match['generation']) for _, match, _ in sorted(layers.values(), key=_generation)}
    outdated = set()
    for entry, match, description in layers.values():
        if int(match['generation']) < newest[match['stem']]:
            entry.waste = 'it was rebuilt'
        elif check_sources and entry.kind == 'text' and description and _source_changed(entry, description):
            entry.waste = 'its source changed'
            outdated.add(match['stem'].rpartition('-')[2])
    for entry, _, description in layers.values():
        if description.get('text') in outdated:
            entry.waste = 'its source changed'
    return entries


def _generation(layer: tuple[Entry, re.Match[str], dict[str, Any]]) -> int:
    return int(layer[1]['generation'])


def _entry(path: Path, kind: str, sources: list[str] | None = None) -> Entry:
    statuses = [each.lstat() for each in (path, *path.rglob('*')) if each.exists()]
    size = sum(status.st_size for status in statuses[path.is_dir() :])
    return Entry(path, kind, size, (time.time() - max(status.st_mtime for status in statuses)) / _DAY, sources or [])


def _layer_entry(path: Path) -> tuple[Entry, dict[str, Any]]:
    entry, layer = _entry(path, path.name.partition('-')[0]), Layer(path)
    try:
        entry.sources = layer.manifest['sources']
        layer.check_sizes()
    except CacheError as error:
        entry.problem = str(error)
        # What a newer release or another user made may be sound, though it cannot be read here.
        unreadable = (path / MANIFEST).exists() and not os.access(path / MANIFEST, os.R_OK)
        entry.waste = None if isinstance(error, NewerFormatError) or unreadable else 'it is damaged'
        return entry, {}
    return entry, layer.manifest['description']


def _source_changed(entry: Entry, description: dict[str, Any]) -> bool:
    """A source that is missing may be on another machine, so only one that is here and differs counts."""
    pairs = zip(map(Path, entry.sources), description['content'], strict=False)
    return any(os.access(path, os.R_OK) and source_digests([path], [], 1) != [digest] for path, digest in pairs)
