"""`bucketdata cache`: list, verify and prune a cache folder."""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bucketdata.cache.claim import CLAIM_SUFFIX, Claim
from bucketdata.cache.digests import DIGEST_NOTE_PREFIX, MEMO_PREFIX, URL_NOTE_PREFIX, file_digest, read_json
from bucketdata.cache.layer import COPY, LAYER_NAME, MANIFEST, Layer, NewerFormatError
from bucketdata.cache.store import BESIDE_SOURCE, user_cache_folder
from bucketdata.errors import CacheError
from bucketdata.files.paths import local_path
from bucketdata.files.reading import file_signature

_LAYER_KINDS = ('copy', 'text', 'counts', 'ids', 'plan')
_MEMO_NAME = re.compile(rf'{MEMO_PREFIX}[0-9a-f]{{32}}\.json')
_NOTE_NAME = re.compile(rf'({URL_NOTE_PREFIX}|{DIGEST_NOTE_PREFIX})[0-9a-f]{{32}}\.json')
_DAY = 86_400
_DAMAGED_BUT_REBUILT = (
    'It is damaged, but has been rebuilt, so no new run reads it. '
    'Once no job is running, delete it with cache prune --outdated --yes.'
)
_REBUILT = 'it was rebuilt'
_SOURCE_CHANGED = 'its source changed'
# Such a layer is pruned only on request, since a job on some machine may still be reading it.
_OUTDATED = (_REBUILT, _SOURCE_CHANGED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('action', choices=('list', 'verify', 'prune'))
    parser.add_argument(
        'folder', nargs='?', metavar='DIR', help=f"default: {BESIDE_SOURCE} here, or else the user's cache"
    )
    parser.add_argument('--outdated', action='store_true', help='prune also what was rebuilt, or whose source changed')
    parser.add_argument('--older-than', type=float, metavar='DAYS', help='prune also what was built before that')
    parser.add_argument('--all', action='store_true', help='prune every layer')
    parser.add_argument(
        '--yes',
        action='store_true',
        help='let prune delete. With any of the three options above, no job may be running',
    )


def run(args: argparse.Namespace) -> int:
    default = Path(BESIDE_SOURCE) if Path(BESIDE_SOURCE).is_dir() else user_cache_folder()
    folder = local_path(args.folder or default, 'The cache folder')
    folder = folder / BESIDE_SOURCE if (folder / BESIDE_SOURCE).is_dir() else folder
    if args.action == 'prune':
        entries, summary = _prune(folder, args)
    elif args.action == 'verify':
        entries, summary = _verify(folder)
    else:
        entries = [entry for entry in _take_inventory(folder) if entry.kind != 'memo']
        summary = f'in {folder}'
    if args.json:
        print(json.dumps([asdict(entry) for entry in entries], indent=2, default=str))
    else:
        for entry in entries:
            remark = entry.problem or entry.waste or ', '.join(Path(source).name for source in entry.sources)
            print(f'{entry.path.name}  {entry.size / 1e6:.2f} MB  {entry.age_days:.0f} day(s) old  {remark}')
        print(f'{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:.2f} MB, {summary}.')
    return int(args.action == 'verify' and any(entry.problem for entry in entries))


def _prune(folder: Path, args: argparse.Namespace) -> tuple[list[Entry], str]:
    days = 0 if args.all else args.older_than
    entries = _prunable(_take_inventory(folder, check_sources=True), days)
    summary = 'deleted' if args.yes else 'would be deleted. Pass --yes to go ahead'
    n_outdated = sum(entry.waste in _OUTDATED for entry in entries)
    if n_outdated and not args.outdated and days is None:
        entries = [entry for entry in entries if entry.waste not in _OUTDATED]
        summary += (
            f'. {n_outdated} outdated layer(s) stay, since a job may be reading them. If none is, pass --outdated'
        )
    if args.yes:
        for entry in entries:
            entry.remove()
    return entries, summary


def _verify(folder: Path) -> tuple[list[Entry], str]:
    entries = [entry for entry in _take_inventory(folder) if entry.kind in _LAYER_KINDS]
    if not entries:
        raise CacheError(f'{folder} holds no cache to verify. Name the folder that was given as bin.')
    for entry in entries:
        try:
            Layer(entry.path).verify()
        except CacheError as error:
            entry.problem = _DAMAGED_BUT_REBUILT if entry.waste == _REBUILT else str(error)
    return entries, f'verified, {sum(entry.problem is not None for entry in entries)} with a problem'


def _prunable(entries: list[Entry], days: float | None) -> list[Entry]:
    for entry in entries:
        # Age alone never removes a build in progress, or a layer that this release cannot read.
        is_sound = entry.kind != 'build' and not entry.problem
        if is_sound and not entry.waste and days is not None and entry.age_days >= days:
            entry.waste = 'as asked'
    return [entry for entry in entries if entry.waste]


@dataclass
class Entry:
    """`kind` is copy, text, counts, ids, plan, build or memo. `waste` says why the entry can go, if it can."""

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


class _FoundLayer(NamedTuple):
    entry: Entry
    stem: str
    generation: int
    # It is empty if the layer cannot be read.
    description: dict[str, Any]


def _take_inventory(folder: Path, check_sources: bool = False) -> list[Entry]:
    """The readable entries whose name and content are ours. `check_sources` finds layers of files that changed."""
    entries: list[Entry] = []
    layers: list[_FoundLayer] = []
    for path in sorted(path for path in folder.iterdir() if not path.is_symlink() and os.access(path, os.R_OK)):
        match = LAYER_NAME.match(path.name)
        if match and path.is_dir() and match.end() == len(path.name):
            if all(re.fullmatch(rf'{MANIFEST}|{COPY}-\d+|.*\.pt', name) for name in os.listdir(path)):
                entry, description = _layer_entry(path)
                layers.append(_FoundLayer(entry, match['stem'], int(match['generation']), description))
                entries.append(entry)
        elif match and path.is_dir() and (suffix := CLAIM_SUFFIX.fullmatch(path.name, match.end())):
            entry = _entry(path, 'build')
            abandoned = entry.age_days > 1 or (suffix['attempt'] is not None and Claim(path).is_over())
            entry.waste = 'its builder is gone' if abandoned else None
            entries.append(entry)
        elif _MEMO_NAME.fullmatch(path.name) and (memo := read_json(path)) and 'signature' in memo:
            entry = _entry(path, 'memo', [memo['path']])
            source = Path(memo['path'])
            is_current = os.access(source, os.R_OK) and file_signature(source) == memo['signature']
            entry.waste = None if is_current else 'its file changed'
            entries.append(entry)
        elif _NOTE_NAME.fullmatch(path.name) and {'copies', 'digest'} & (read_json(path) or {}).keys():
            entries.append(_entry(path, 'memo'))
    _mark_outdated(layers, check_sources)
    return entries


def _mark_outdated(layers: list[_FoundLayer], check_sources: bool) -> None:
    """Mark the layers that were rebuilt or whose source changed, and then those that were made from such text."""
    newest = {layer.stem: layer.generation for layer in sorted(layers, key=lambda layer: layer.generation)}
    outdated = set()
    editions = {}
    for entry, stem, generation, description in layers:
        digest = stem.rpartition('-')[2]
        if generation < newest[stem]:
            entry.waste = _REBUILT
        elif check_sources and entry.kind == 'text' and description and _source_changed(entry, description):
            entry.waste = _SOURCE_CHANGED
            outdated.add(digest)
        elif entry.kind == 'text' and description:
            editions[digest] = Layer(entry.path).meta.get('edition')
    for entry, _, _, description in layers:
        if description.get('text') in outdated:
            entry.waste = _SOURCE_CHANGED
        elif description.get('text') in editions and description.get('edition') != editions[description['text']]:
            entry.waste = _REBUILT


def _entry(path: Path, kind: str, sources: list[str] | None = None) -> Entry:
    statuses = [each.lstat() for each in (path, *path.rglob('*')) if each.exists()]
    size = sum(status.st_size for status in statuses[path.is_dir() :])
    return Entry(path, kind, size, (time.time() - max(status.st_mtime for status in statuses)) / _DAY, sources or [])


def _layer_entry(path: Path) -> tuple[Entry, dict[str, Any]]:
    entry = _entry(path, path.name.partition('-')[0])
    layer = Layer(path)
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
    return any(os.access(path, os.R_OK) and file_digest(path) != digest for path, digest in pairs)
