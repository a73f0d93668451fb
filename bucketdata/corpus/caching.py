"""The cache as one corpus uses it: copies of its remote files, its text layer, and the keys of what follows."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bucketdata.cache.digests import file_digest, require_unchanged
from bucketdata.cache.disk import BESIDE_SOURCE, DiskStore, key_digest, user_cache_folder
from bucketdata.cache.layer import COPY, Layer
from bucketdata.cache.stage import DiskStage
from bucketdata.cache.store import Key
from bucketdata.corpus.corpus import Corpus
from bucketdata.corpus.keys import REVISION, describe_source
from bucketdata.corpus.load_inputs import describe_load
from bucketdata.corpus.mapped import open_mapped, store_chunks
from bucketdata.corpus.objects import StoredObjects, store_objects
from bucketdata.files.reading import File, file_signature
from bucketdata.files.remote import Remote
from bucketdata.formats.chunk_transform import ChunkTransform
from bucketdata.formats.source import Source
from bucketdata.formats.transform import Transform
from bucketdata.parallel import Workers
from bucketdata.tagged_json import TaggedJSON


@dataclass(frozen=True)
class CacheOptions:
    bin: Path | None
    rebuild: bool
    allow_pickle: bool
    keeps_predictions: bool


class Cache:
    """`files` are the corpus's, each remote one as its copy in the `store`."""

    def __init__(self, files: Sequence[File | Remote], options: CacheOptions, workers: Workers) -> None:
        for file in files:
            if isinstance(file, File) and not file.path.is_file():
                raise FileNotFoundError(f'cache=True needs regular files, and {file.name} is not one. Open it first.')
        if options.bin is not None:
            folders = [options.bin]
        elif isinstance(files[0], File):
            folders = [files[0].path.parent / BESIDE_SOURCE, user_cache_folder()]
        else:
            folders = [user_cache_folder()]
        names = [str(file.path.absolute()) if isinstance(file, File) else file.name for file in files]
        self.store, self.codec = DiskStore(folders, names, options.rebuild), TaggedJSON(options.allow_pickle)
        self._workers, self._keeps_predictions, self._text_key = workers, options.keeps_predictions, ''
        self.files = [file if isinstance(file, File) else self._copy_of(file) for file in files]

    def open_chunks(self, transform: ChunkTransform, source: Source) -> Corpus:
        build = partial(store_chunks, source, self._workers)
        layer = self._text_layer(source.format.name, describe_source(source), build)
        return open_mapped(transform, source, layer, self._keeps_predictions)

    def open_objects(self, transform: Transform, data: Any, keywords: Mapping[str, Any]) -> Corpus:
        description, reachable = describe_load(transform, [file.name for file in self.files], keywords, self.store)
        build = partial(store_objects, transform, data, keywords, self.codec, self._workers)
        layer = self._text_layer(type(transform).__name__, description, build)
        return StoredObjects(transform, self.files[0].name, layer, self.codec, reachable, self._keeps_predictions)

    def derived_key(self, kind: str, name: str, description: dict[str, Any]) -> Key:
        """The key of a layer that is made from the text layer."""
        return Key(kind, name, {'text': self._text_key, **description})

    def _text_layer(self, name: str, description: dict[str, Any], build: Callable[[DiskStage], Any]) -> Layer:
        paths = [file.path for file in self.files]
        signatures = list(map(file_signature, paths))
        content = self.store.digests(paths, self._workers.size)
        key = Key('text', name, {'revision': REVISION, 'content': content, **description})
        self._text_key = key_digest(key)
        return self.store.get(key, partial(_from_unchanged, paths, signatures, build))

    def _copy_of(self, remote: Remote) -> File:
        label = os.path.basename(remote.name)
        if remote.version is not None:
            layer = self.store.get(Key('copy', label, {'version': remote.version}), partial(_download, remote))
        else:
            # Nothing but its content can tell whether this file is the one that was cached.
            with tempfile.TemporaryDirectory(prefix='bucketdata-') as folder:
                path = remote.copy_to(Path(folder, COPY)).path
                key = Key('copy', label, {'digest': file_digest(path)})
                layer = self.store.get(key, partial(DiskStage.add_file, path=path))
        return File(remote.name, layer.path / COPY, remote.was_open, remote.is_decoded)


def _download(remote: Remote, stage: DiskStage) -> dict[str, Any]:
    return stage.add_file(remote.copy_to(stage.path / 'parts' / COPY).path)


def _from_unchanged(
    paths: list[Path], signatures: list[list[int]], build: Callable[[DiskStage], dict[str, Any]], stage: DiskStage
) -> dict[str, Any]:
    meta = build(stage)
    require_unchanged(paths, signatures)
    return meta
