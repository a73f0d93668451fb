"""The cache's copies of URLs and open files, and the notes by which a URL finds its copies without its server."""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from bucketdata.cache.digests import SMALL_FILE, URL_NOTE_PREFIX, file_digest, read_json, write_note
from bucketdata.cache.layer import COPY, Layer
from bucketdata.cache.stage import DiskStage
from bucketdata.cache.store import DiskStore, Key
from bucketdata.files.nfs import refresh
from bucketdata.files.reading import File
from bucketdata.files.remote import Remote

logger = logging.getLogger(__name__)


class _Copy(NamedTuple):
    """That `version` of the file `name` is shard `number` of the layer with this `stem`."""

    name: str
    version: str | None
    stem: str
    number: int


class Copies:
    def __init__(self, store: DiskStore) -> None:
        self._store = store
        self._layers: dict[str, Layer | None] = {}
        self._by_request: dict[str, dict[str, _Copy]] = {}

    def of(self, files: Sequence[File | Remote]) -> list[File]:
        """The files, with a copy in place of each remote one."""
        remotes = [file for file in files if isinstance(file, Remote)]
        copies = {remote: self._in_place_of(remote) for remote in remotes if remote.failure}
        reachable = [remote for remote in remotes if not remote.failure]
        small = dict.fromkeys(each for each in reachable if each.version and (each.size or 0) <= SMALL_FILE)
        # A layer for each file, except that the small ones share one.
        for group in filter(None, [list(small), *([each] for each in reachable if each not in small)]):
            copies |= {remote: [copy] for remote, copy in zip(group, self._copied(group), strict=True)}
        for remote in reachable:
            if remote.request is not None:
                self._by_request.setdefault(remote.request, {})[remote.name] = copies[remote][0]
        local = []
        for file in files:
            local += [file] if isinstance(file, File) else [self._file(copy, file) for copy in copies[file]]
        return local

    def note(self) -> None:
        """Have the copies stand in for their URLs from now on. That is for those that proved to hold sentences."""
        for request, by_name in self._by_request.items():
            self._note(request, list(by_name.values()))

    def _copied(self, remotes: list[Remote]) -> list[_Copy]:
        key = Key('copy', os.path.basename(remotes[0].name), {'versions': [remote.version for remote in remotes]})
        is_new_url = any(remote.may_be_alias for remote in remotes) and not self._store.has(key)
        if remotes[0].version is None or (is_new_url and self._may_have(remotes, key)):
            return [self._noted_as(remote) or self._by_content(remote) for remote in remotes]
        stem = self._get(key, [remote.write_to for remote in remotes])
        return [_Copy(remote.name, remote.version, stem, number) for number, remote in enumerate(remotes)]

    def _may_have(self, remotes: list[Remote], key: Key) -> bool:
        """Whether the same files may be here under another query, such as one with a token of an unknown kind."""
        sizes = {shard['size'] for layer in self._store.neighbours(key).layers for shard in layer.shards}
        return bool(sizes) and all(remote.size is None or remote.size in sizes for remote in remotes)

    def _by_content(self, remote: Remote) -> _Copy:
        """Download a file, and store it unless these bytes are here already."""
        with tempfile.TemporaryDirectory(prefix='bucketdata-') as folder:
            path = remote.copy_to(Path(folder, COPY)).path
            digest = file_digest(path)
            key = Key('copy', os.path.basename(remote.name), {'digest': digest})
            twins = (
                _Copy(remote.name, remote.version, layer.stem, number)
                for layer in ([] if self._store.has(key) else self._store.neighbours(key).layers)
                for number, shard in enumerate(layer.shards)
                if shard['digest'] == digest
            )
            twin = next(filter(self._layer, twins), None)
            return twin or _Copy(remote.name, remote.version, self._get(key, [partial(shutil.copyfile, path)]), 0)

    def _noted_as(self, remote: Remote) -> _Copy | None:
        """The copy that this very version was found to equal."""
        noted = self._noted(remote.request) if remote.version else []
        return next((copy for copy in noted if copy.version == remote.version and self._layer(copy)), None)

    def _in_place_of(self, remote: Remote) -> list[_Copy]:
        """What a URL that cannot be asked gave the last time."""
        assert remote.failure is not None
        copies = self._noted(remote.request)
        if not copies or not all(map(self._layer, copies)):
            raise type(remote.failure)(
                f'{remote.failure} No cached copy in {self._store.folders[0]} can stand in. To work offline, first '
                'open it with the same cache on a machine that reaches it, and leave binarize=True out here.'
            ) from remote.failure.__cause__
        logger.warning('The cached copy of %s is used, which may be out of date. %s', remote.name, remote.failure)
        return copies

    def _noted(self, request: str | None) -> list[_Copy]:
        """The newest note counts, since one in a folder that this user cannot write to stays as it is."""
        paths = [folder / f'{URL_NOTE_PREFIX}{request}.json' for folder in self._store.note_folders]
        for path in paths:
            refresh(path)
        notes = [note for note in map(read_json, paths) if note and note.get('format') == 1]
        try:
            return [_Copy(**copy) for copy in max(notes, key=lambda note: note['time'])['copies']] if notes else []
        except (KeyError, TypeError):
            return []

    def _note(self, request: str, copies: list[_Copy]) -> None:
        name = f'{URL_NOTE_PREFIX}{request}.json'
        if self._noted(request) != copies or not (self._store.folders[0] / name).exists():
            note = {'format': 1, 'time': time.time(), 'copies': [copy._asdict() for copy in copies]}
            write_note(name, self._store.note_folders, note)

    def _get(self, key: Key, writers: Sequence[Callable[[Path], object]]) -> str:
        layer = self._store.get(key, partial(_store_copies, writers))
        self._layers[layer.stem] = layer
        return layer.stem

    def _layer(self, copy: _Copy) -> Layer | None:
        if copy.stem not in self._layers:
            self._layers[copy.stem] = self._store.find_copy(copy.stem, copy.name)
        return self._layers[copy.stem]

    def _file(self, copy: _Copy, remote: Remote) -> File:
        layer = self._layer(copy)
        assert layer is not None
        return File(copy.name, layer.path_of(layer.shards[copy.number]), remote.opened_as)


def _store_copies(writers: Sequence[Callable[[Path], object]], stage: DiskStage) -> dict[str, Any]:
    for number, write_to in enumerate(writers):
        stage.add_copy(f'{COPY}-{number}', write_to)
    return {}
