"""The cache as one dataset uses it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from bucketdata.cache.digests import require_unchanged, signature, source_digests
from bucketdata.cache.files import json_digest
from bucketdata.cache.layer import Layer
from bucketdata.cache.stage import Stage
from bucketdata.cache.store import BESIDE_SOURCE, Store, user_cache_folder
from bucketdata.cache.workers import Workers
from bucketdata.plain import PlainCodec

Opened = TypeVar('Opened')
# Part of every key. Raise it when a reader or a field comes to give other results for the same input.
REVISION = 1


class Storage:
    """One text layer, and the layers that are derived from it."""

    def __init__(
        self,
        paths: Sequence[Path],
        bin: str | os.PathLike[str] | None,
        rebuild: bool,
        codec: PlainCodec,
        workers: Workers,
    ) -> None:
        for path in paths:
            if not path.is_file():
                raise FileNotFoundError(f'cache=True needs regular files, and {path} is not one. Pass cache=False.')
        user_folder = user_cache_folder()
        folders = [paths[0].parent / BESIDE_SOURCE, user_folder] if bin is None else [Path(bin).expanduser()]
        self.codec, self.workers = codec, workers
        self.layers: dict[Path, Layer] = {}
        self._store, self._paths = Store(folders, paths, rebuild), paths
        self._memo_folders = list(dict.fromkeys([*self._store.folders, user_folder]))
        self._text_key = ''

    def digests(self, paths: Sequence[Path]) -> list[str]:
        return source_digests(paths, self._memo_folders, self.workers.size)

    def text_layer(self, name: str, description: dict[str, Any], build: Callable[[Stage], dict[str, Any]]) -> Layer:
        signatures = [signature(path) for path in self._paths]
        description = {'revision': REVISION, 'content': self.digests(self._paths), **description}
        self._text_key = json_digest(description)[:32]

        def build_from_same_source(stage: Stage) -> dict[str, Any]:
            meta = build(stage)
            require_unchanged(self._paths, signatures)
            return meta

        return self._store.layer('text', name, description, build_from_same_source, self._note)

    def derived_layer(
        self,
        kind: str,
        name: str,
        description: dict[str, Any],
        build: Callable[[Stage], dict[str, Any]],
        load: Callable[[Layer], Opened],
    ) -> Opened:
        def load_and_note(layer: Layer) -> Opened:
            opened = load(layer)
            self._note(layer)
            return opened

        return self._store.layer(kind, name, {'text': self._text_key, **description}, build, load_and_note)

    def _note(self, layer: Layer) -> Layer:
        self.layers[layer.path] = layer
        return layer
