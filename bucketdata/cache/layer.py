"""A published layer: a folder of shards and the manifest that vouches for them. See docs/stored-formats.md."""

from __future__ import annotations

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

from bucketdata.arrays.ragged import Array, Shard
from bucketdata.cache.digests import file_digest, json_digest, read_json, write_json
from bucketdata.cache.joining import JOINED, chunk_in, metas_in
from bucketdata.cache.shard_file import read_shard, require_size
from bucketdata.errors import CacheError

# A layer has the lowest format that holds it, so that earlier releases can share a folder for as long as they may.
CACHE_FORMAT = 3
_KINDS_OF_FORMAT_3 = ('encoded',)
# A process may hold about 65,000 mappings.
_MOST_MAPPED = 16_384
MANIFEST = 'manifest.json'
# The files of a layer that holds remote sources start so.
COPY = 'source'
LAYER_NAME = re.compile(
    r'(?P<stem>(?P<label>(?:copy|text|counts|ids|plan)-\w*)-[0-9a-f]{32})-(?P<generation>\d+)', re.ASCII
)


class NewerFormatError(CacheError):
    """Unlike damage, this must not be repaired by building over it."""


def is_readable(folder: Path) -> bool:
    """False for what a user with umask 077 made. A folder that is gone is no obstacle."""
    return os.access(folder, os.R_OK | os.X_OK) or not os.path.lexists(folder)


def write_manifest(folder: Path, content: dict[str, Any], scratch: Path) -> None:
    is_joined = any(JOINED in shard['meta'] for shard in content['shards'])
    version = 3 if content.get('meta', {}).get('kind') in _KINDS_OF_FORMAT_3 else 2 if is_joined else 1
    manifest = {'library': 'bucketdata', 'format': version, **content}
    write_json(folder / MANIFEST, {**manifest, 'checksum': json_digest(manifest)}, scratch)


class Layer:
    """Pickles as its path."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __reduce__(self) -> tuple[type[Layer], tuple[Path]]:
        return Layer, (self.path,)

    @property
    def stem(self) -> str:
        """Its name without the generation."""
        return self.path.name.rpartition('-')[0]

    @cached_property
    def manifest(self) -> dict[str, Any]:
        path = self.path / MANIFEST
        manifest = read_json(path) or {}
        version = manifest.get('format')
        if isinstance(version, int) and version > CACHE_FORMAT:
            raise NewerFormatError(
                f'{self.path} has cache format {version}, and this release reads up to {CACHE_FORMAT}. '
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

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """The content of a layer that has one shard."""
        return self.read(0)

    def read(self, number: int) -> dict[str, Array]:
        return read_shard(self.path_of(self.shards[number]), self.shards[number]['size'])

    def check_sizes(self) -> None:
        for shard in self.shards:
            require_size(self.path_of(shard), shard['size'])

    def verify(self) -> None:
        """Read every byte, and raise `CacheError` unless it is as it was written."""
        self.__dict__.pop('manifest', None)
        self.check_sizes()
        for shard in self.shards:
            if file_digest(self.path_of(shard)) != shard['digest']:
                raise CacheError(f'{self.path_of(shard)} does not match its digest. Rebuild it with binarize=True.')

    def path_of(self, shard: dict[str, Any]) -> Path:
        return self.path / Path(shard['file']).name


class ChunkAddress(NamedTuple):
    """All that another process needs to open chunk `number` of a shard."""

    path: Path
    size: int
    meta: dict[str, Any]
    number: int


def read_chunks_at(addresses: Iterable[ChunkAddress]) -> Iterator[Shard]:
    for (path, size), neighbours in groupby(addresses, lambda address: address[:2]):
        arrays = read_shard(path, size)
        yield from (chunk_in(arrays, address.meta, address.number) for address in neighbours)


class MappedChunks(Sequence[Any]):
    """What `open` makes of each chunk of a text layer, given its number. A shard is mapped when it is first used."""

    def __init__(self, layer: Layer, open: Callable[[int, Shard], Any]) -> None:
        self._layer = layer
        self._open = open
        # Shard `s` holds the chunks from `_bounds[s]`.
        self._bounds = [0, *accumulate(len(metas_in(shard['meta'])) for shard in layer.shards)]
        self._mapped: dict[int, dict[str, Array]] = {}
        self._opened: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return MappedChunks, (self._layer, self._open)

    def __len__(self) -> int:
        return self._bounds[-1]

    def __getitem__(self, number: Any) -> Any:
        opened = self._opened.get(number)
        if opened is None:
            shard = bisect_right(self._bounds, number) - 1
            arrays = self._mapped.get(shard)
            if arrays is None:
                if len(self._mapped) >= _MOST_MAPPED:
                    self._mapped = {}
                    self._opened = {}
                arrays = self._mapped[shard] = self._layer.read(shard)
            chunk = chunk_in(arrays, self._layer.shards[shard]['meta'], number - self._bounds[shard])
            opened = self._opened[number] = self._open(number, chunk)
        return opened

    def address(self, number: int) -> ChunkAddress:
        place = bisect_right(self._bounds, number) - 1
        shard = self._layer.shards[place]
        return ChunkAddress(self._layer.path_of(shard), shard['size'], shard['meta'], number - self._bounds[place])
