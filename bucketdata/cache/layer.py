"""A published layer: a folder of shards and the manifest that vouches for them. See docs/stored-formats.md."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from bucketdata.cache.files import file_digest, json_digest, read_json, write_json
from bucketdata.cache.shards import read_shard, require_size
from bucketdata.columns.arrays import Array
from bucketdata.errors import CacheError

CACHE_FORMAT = 1
MANIFEST = 'manifest.json'
LAYER_NAME = re.compile(r'(?P<stem>(?P<label>(?:text|counts|ids)-\w*)-[0-9a-f]{32})-(?P<generation>\d+)', re.ASCII)


class NewerFormatError(CacheError):
    """Unlike damage, this must not be repaired by building over it."""


def write_manifest(folder: Path, content: dict[str, Any], scratch: Path) -> None:
    manifest = {'library': 'bucketdata', 'format': CACHE_FORMAT, **content}
    write_json(folder / MANIFEST, {**manifest, 'checksum': json_digest(manifest)}, scratch)


class Layer:
    """Pickles as its path."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[type[Layer], tuple[Path]]:
        return Layer, (self.path,)

    @cached_property
    def manifest(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        manifest = read_json(path) or {}
        version = manifest.get('format')
        if isinstance(version, int) and version > CACHE_FORMAT:
            raise NewerFormatError(
                f'{self.path} has cache format {version}, and this release reads format {CACHE_FORMAT}. '
                'Upgrade bucketdata, or choose another folder with bin=.'
            )
        if manifest.pop('checksum', None) != json_digest(manifest):
            raise CacheError(f'{path} is missing, unreadable or damaged. Make the Dataset again.')
        return manifest

    @property
    def meta(self) -> dict[str, Any]:
        meta: dict[str, Any] = self.manifest['meta']
        return meta

    @property
    def shards(self) -> list[dict[str, Any]]:
        shards: list[dict[str, Any]] = self.manifest['shards']
        return shards

    def read(self, number: int) -> dict[str, Array]:
        return read_shard(self._path_of(self.shards[number]), self.shards[number]['size'])

    def check_sizes(self) -> None:
        for shard in self.shards:
            require_size(self._path_of(shard), shard['size'])

    def verify(self) -> None:
        """Read every byte, and raise `CacheError` unless it is as it was written."""
        self.__dict__.pop('manifest', None)
        self.check_sizes()
        for shard in self.shards:
            if file_digest(self._path_of(shard)) != shard['digest']:
                raise CacheError(f'{self._path_of(shard)} does not match its digest. Rebuild it with binarize=True.')

    def _path_of(self, shard: dict[str, Any]) -> Path:
        return self.path / Path(shard['file']).name
