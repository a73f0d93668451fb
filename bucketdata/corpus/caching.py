"""The cache as one corpus uses it: copies of its remote files, its text layer, and the keys of what follows."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bucketdata.arrays.ragged import Shard
from bucketdata.cache.digests import file_digest, require_unchanged
from bucketdata.cache.layer import COPY, Layer, MappedShards
from bucketdata.cache.stage import DiskStage
from bucketdata.cache.store import BESIDE_SOURCE, DiskStore, Key, key_digest, user_cache_folder
from bucketdata.corpus.corpus import ChunkCorpus, Corpus
from bucketdata.corpus.keys import REVISION, describe_load, describe_source, stored_options
from bucketdata.corpus.objects import StoredObjects, store_objects
from bucketdata.files.paths import Remote
from bucketdata.files.reading import File, file_signature
from bucketdata.formats.cells import ChunkReader
from bucketdata.formats.chunk import from_shard, to_shard
from bucketdata.formats.chunk_transform import ChunkTransform, reader_for, report
from bucketdata.formats.format import with_options
from bucketdata.formats.source import FAULTS_SHOWN, Block, ChunkInfo, Origin, Source, adler_of
from bucketdata.formats.transform import Transform
from bucketdata.parallel import Workers
from bucketdata.tagged_json import TaggedJSON

_FINDINGS = ('n_lines', 'n_found', 'n_faulty', 'faults', 'left_out')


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
        build = partial(_store_chunks, source, self._workers)
        layer = self._text_layer(source.format.name, describe_source(source), build)
        infos: list[ChunkInfo] = []
        for shard in layer.shards:
            infos.append(source.place(_info_of(shard['meta']['info'], source), infos[-1] if infos else None))
        report(transform, source, infos)
        readers = MappedShards(layer, partial(_reader_of, transform, infos))
        return ChunkCorpus(transform, source, infos, readers, self._keeps_predictions)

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
        return File(remote.name, layer.path / COPY, remote.opened_as)


def _download(remote: Remote, stage: DiskStage) -> dict[str, Any]:
    return stage.add_file(remote.copy_to(stage.path / 'parts' / COPY).path)


def _from_unchanged(
    paths: list[Path], signatures: list[list[int]], build: Callable[[DiskStage], dict[str, Any]], stage: DiskStage
) -> dict[str, Any]:
    meta = build(stage)
    require_unchanged(paths, signatures)
    return meta


def _store_chunks(source: Source, workers: Workers, stage: DiskStage) -> dict[str, Any]:
    label, info = f'Caching {Path(source.names[0]).name}', None
    with closing(stage.add_all(workers, _parse, _tasks(source), label, source.estimated_blocks())) as metas:
        for meta in metas:
            info = source.place(_info_of(meta['info'], source), info)
    return {}


def _reader_of(transform: ChunkTransform, infos: list[ChunkInfo], number: int, shard: Shard) -> ChunkReader:
    return reader_for(transform, infos[number], from_shard(*shard))


def _tasks(source: Source) -> Iterator[tuple[str, tuple[Block, dict[str, Any]]]]:
    """A shard is named by the bytes that it covers, so a successor can adopt it only for the same bytes."""
    start = 0
    for block in source.blocks():
        yield f'{block.origin.file}-{start}-{start + len(block)}', (block, stored_options(source, block.origin.format))
        start += len(block)


def _parse(task: tuple[Block, dict[str, Any]]) -> Shard:
    block, options = task
    chunk, info = block.parse()
    info.faults = info.faults[:FAULTS_SHOWN]
    facts = {
        'reader': options,
        'file': block.origin.file,
        'encoding': block.origin.encoding,
        'has_mark': block.origin.has_mark,
        'n_sentences': info.n_sentences,
        'findings': {**info.attributes, **{name: getattr(info, name) for name in _FINDINGS}},
        'adler': adler_of(chunk),
    }
    arrays, meta = to_shard(chunk)
    return arrays, {**meta, 'info': facts}


def _info_of(facts: Mapping[str, Any], source: Source) -> ChunkInfo:
    format = with_options(type(source.format), vars(source.format) | facts['reader'])
    origin = Origin(format, facts['file'], facts['encoding'], facts['has_mark'])
    findings = {name: facts['findings'][name] for name in _FINDINGS}
    attributes = {
        name: value for name, value in facts['findings'].items() if name not in findings and value is not None
    }
    return ChunkInfo(origin, facts['n_sentences'], **findings, attributes=attributes, adler=facts['adler'])
