"""`bucketdata cache`: list, verify and prune a cache folder."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path

from bucketdata.cache.disk import BESIDE_SOURCE, user_cache_folder
from bucketdata.cache.inventory import Entry, take_inventory
from bucketdata.cache.layer import Layer
from bucketdata.errors import CacheError
from bucketdata.files.remote import local_path

_LAYER_KINDS = ('copy', 'text', 'counts', 'ids')


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('action', choices=('list', 'verify', 'prune'))
    parser.add_argument(
        'folder', nargs='?', metavar='DIR', help=f"default: {BESIDE_SOURCE} here, or else the user's cache"
    )
    parser.add_argument('--older-than', type=float, metavar='DAYS', help='prune also what was built before that')
    parser.add_argument('--all', action='store_true', help='prune every layer')
    parser.add_argument('--yes', action='store_true', help='let prune delete; no job may be reading those entries')


def run(args: argparse.Namespace) -> int:
    default = Path(BESIDE_SOURCE) if Path(BESIDE_SOURCE).is_dir() else user_cache_folder()
    folder = local_path(args.folder or default, 'The cache folder')
    folder = folder / BESIDE_SOURCE if (folder / BESIDE_SOURCE).is_dir() else folder
    entries = take_inventory(folder, check_sources=args.action == 'prune')
    if args.action == 'prune':
        entries = _prunable(entries, 0 if args.all else args.older_than)
        for entry in entries if args.yes else ():
            entry.remove()
        summary = 'deleted' if args.yes else 'would be deleted. Pass --yes to go ahead'
    else:
        entries = [entry for entry in entries if entry.kind != 'memo']
        summary = f'in {folder}'
    if args.action == 'verify':
        entries = [_verified(entry) for entry in entries if entry.kind in _LAYER_KINDS]
        if not entries:
            raise CacheError(f'{folder} holds no cache to verify. Name the folder that was given as bin.')
        summary = f'verified, {sum(entry.problem is not None for entry in entries)} with a problem'
    if args.json:
        print(json.dumps([asdict(entry) for entry in entries], indent=2, default=str))
    else:
        for entry in entries:
            note = entry.problem or entry.waste or ', '.join(Path(source).name for source in entry.sources)
            print(f'{entry.path.name}  {entry.size / 1e6:.2f} MB  {entry.age_days:.0f} day(s) old  {note}')
        print(f'{len(entries)} entries, {sum(entry.size for entry in entries) / 1e6:.2f} MB, {summary}.')
    return int(args.action == 'verify' and any(entry.problem for entry in entries))


def _prunable(entries: list[Entry], days: float | None) -> list[Entry]:
    for entry in entries:
        # Not a build in progress, nor a layer that this release cannot read.
        is_sound = entry.kind != 'build' and not entry.problem
        if is_sound and not entry.waste and days is not None and entry.age_days >= days:
            entry.waste = 'as asked'
    return [entry for entry in entries if entry.waste]


def _verified(entry: Entry) -> Entry:
    try:
        Layer(entry.path).verify()
    except CacheError as error:
        entry.problem = str(error)
    return entry
