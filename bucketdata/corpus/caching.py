"""The cache as one corpus uses it: copies of its remote files, its text layer, and the keys of what follows."""

import copy
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bucketdata.arrays.ragged import Shard
from bucketdata.cache.copies import Copies
from bucketdata.cache.joining import join_chunks, metas_in
from bucketdata.cache.layer import Layer, MappedChunks
from bucketdata.cache.probe import ANSWERS, probed
from bucketdata.cache.stage import DiskStage
from bucketdata.cache.store import BESIDE_SOURCE, DiskStore, Key, key_digest, user_cache_folder
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.corpus.corpus import Corpus
from bucketdata.corpus.keys import REVISION, describe_load, describe_source, stored_options
from bucketdata.corpus.objects import StoredObjects, first_loaded, states_of, store_objects
from bucketdata.errors import CacheError
from bucketdata.files.reading import File, unchanged
from bucketdata.files.remote import Remote
from bucketdata.sources.chunk import from_shard, to_shard
from bucketdata.sources.format import with_options
from bucketdata.sources.sample import first_sentences
from bucketdata.sources.source import (
    FAULTS_SHOWN,
    Block,
    ChunkInfo,
    Origin,
    Source,
    adler_of,
    doubts_of,
    in_shards,
    table_sums,
)
from bucketdata.support.fingerprint import Fingerprinter, cache_key_of, fingerprint
from bucketdata.support.parallel import Workers
from bucketdata.support.tagged_json import TaggedJSON
from bucketdata.transforms.chunk_transform import ChunkTransform, named_columns, reader_for, report
from bucketdata.transforms.reader import ChunkReader
from bucketdata.transforms.transform import Transform

_FINDINGS = ('n_lines', 'n_found', 'n_faulty', 'faults', 'left_out')
_Builder = Callable[[DiskStage], dict[str, Any]]
# A block, and what its shard is to hold of the reader's options.
_Task = tuple[Block, dict[str, Any]]


@dataclass(frozen=True)
class CacheOptions:
    bin: Path | None
    rebuild: bool
    allow_pickle: bool
    # False for `binarize=True` alone, which builds the cache for a dataset in memory.
    is_cached: bool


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
        self.store = DiskStore(folders, names, options.rebuild)
        self.codec = TaggedJSON(options.allow_pickle)
        self._workers = workers
        self._is_cached = options.is_cached
        self._text_identity: dict[str, str] = {}
        self._copies = Copies(self.store)
        self.files = self._copies.of(files)

    def open_chunks(self, transform: ChunkTransform, source: Source) -> Corpus:
        with self._reading() as require_unchanged:
            description, printer, needs_probe = describe_source(source)
            key = self._text_key(source.format.name, description, printer)
            wanted = named_columns(transform, source.format)
            if needs_probe:
                key = probed(key, partial(first_sentences, source, wanted), printer.containers_reached, self.store.has)
            # A layer of all the columns serves any transform.
            if wanted is not None and not self.store.has(key):
                key = key._replace(description={**key.description, 'wanted': wanted})
            build = partial(_store_chunks, source, key.description.get('wanted'), self._workers)
            layer = self._text_layer(key, build, require_unchanged)
        infos: list[ChunkInfo] = []
        for meta in (meta for shard in layer.shards for meta in metas_in(shard['meta'])):
            infos.append(source.place(_info_of(meta, source), infos[-1] if infos else None))
        readers = MappedChunks(layer, partial(_reader_of, transform, infos))
        if infos[0].doubts is None:  # The first release stored none. Most show at the start of a source.
            infos[0].doubts = doubts_of(infos[0].origin.format, readers[0].chunk, 0 not in source.spelled)
        report(transform, source, infos, readers)
        return self._noted(ChunkCorpus(transform, source, infos, readers, self._is_cached))

    def open_objects(self, transform: Transform, data: Any, keywords: Mapping[str, Any]) -> Corpus:
        description, printer = describe_load(transform, [file.name for file in self.files], keywords, self.store)
        reachable = [code for code in printer.code_reached if isinstance(code, type)]
        with self._reading() as require_unchanged:
            key = unprobed = self._text_key(type(transform).__name__, description, printer)
            if cache_key_of(transform) is None:
                answer = partial(first_loaded, transform, data, keywords)
                key = probed(key, answer, printer.containers_reached, self.store.has)
                # The first release's keys hold no answers, so its layers are judged by their first sentences.
                if not self.store.has(key) and (layer := self.store.find(unprobed)):
                    stored = StoredObjects(copy.copy(transform), '', layer, self.codec, reachable, True)
                    digest = fingerprint(states_of(map(stored.read, range(len(stored)))), lenient=True)
                    key = unprobed if digest == key.description[ANSWERS] else key
            build = partial(store_objects, transform, data, keywords, self.codec, self._workers)
            layer = self._text_layer(key, build, require_unchanged)
        return self._noted(StoredObjects(transform, self.files[0].name, layer, self.codec, reachable, self._is_cached))

    def derived_key(self, kind: str, name: str, description: dict[str, Any], printer: Fingerprinter | None) -> Key:
        """The key of a layer that is made from the text layer."""
        return Key(kind, name, {**self._text_identity, **description}, printer)

    def _noted(self, corpus: Corpus) -> Corpus:
        # A login page or an empty answer must not take the place of the last good copy.
        if len(corpus):
            self._copies.note()
        return corpus

    def _reading(self) -> AbstractContextManager[Callable[[], None]]:
        return unchanged((file.path for file in self.files), CacheError)

    def _text_key(self, name: str, description: dict[str, Any], printer: Fingerprinter) -> Key:
        content = self.store.digests([file.path for file in self.files], self._workers)
        return Key('text', name, {'revision': REVISION, 'content': content, **description}, printer)

    def _text_layer(self, key: Key, build: _Builder, require_unchanged: Callable[[], None]) -> Layer:
        # A layer that replaces another is a new edition, so that nothing made from the old one is served with it.
        edition = {'edition': uuid.uuid4().hex} if self.store.has(key) else {}
        layer = self.store.get(key, partial(_checked_before_publishing, build, require_unchanged, edition))
        self._text_identity = {'text': key_digest(key)}
        if 'edition' in layer.meta:
            self._text_identity['edition'] = layer.meta['edition']
        return layer


def _checked_before_publishing(
    build: _Builder, check: Callable[[], None], edition: dict[str, str], stage: DiskStage
) -> dict[str, Any]:
    meta = build(stage)
    check()
    return meta | edition


def _store_chunks(source: Source, wanted: Collection[str] | None, workers: Workers, stage: DiskStage) -> dict[str, Any]:
    label = f'Caching {Path(source.names[0]).name}'
    info = None
    shards = stage.add_all(workers, partial(_parse_all, wanted), _tasks(source), label, source.estimated_shards())
    with closing(shards):
        for meta in (meta for shard in shards for meta in metas_in(shard)):
            info = source.place(_info_of(meta, source), info)
    return {}


def _reader_of(transform: ChunkTransform, infos: list[ChunkInfo], number: int, shard: Shard) -> ChunkReader:
    return reader_for(transform, infos[number], from_shard(*shard))


def _tasks(source: Source) -> Iterator[tuple[str, list[_Task]]]:
    """A shard is named by the bytes that it covers, so a successor can adopt it only for the same bytes."""
    start = 0
    for blocks in in_shards(source.blocks()):
        stop = start + sum(map(len, blocks))
        tasks = [(block, stored_options(source, block.origin.format)) for block in blocks]
        yield f'{blocks[0].origin.file}-{start}-{stop}{f"-of-{len(blocks)}" if blocks[1:] else ""}', tasks
        start = stop


def _parse_all(wanted: Collection[str] | None, tasks: list[_Task]) -> Shard:
    return join_chunks([_parse(block, options, wanted) for block, options in tasks])


def _parse(block: Block, options: dict[str, Any], wanted: Collection[str] | None) -> Shard:
    chunk, info = block.parse(wanted)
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
    # Beside the facts, since the first release, which may share the folder, takes no further ones.
    sums = {} if block.origin.format._is_text else {'sums': table_sums(block.origin.format, chunk)}
    return arrays, {**meta, 'info': facts, 'doubts': info.doubts, **sums}


def _info_of(meta: Mapping[str, Any], source: Source) -> ChunkInfo:
    facts = meta['info']
    format = with_options(type(source.format), vars(source.format) | facts['reader'])
    origin = Origin(format, facts['file'], facts['encoding'], facts['has_mark'])
    findings = {name: facts['findings'][name] for name in _FINDINGS}
    attributes = {
        name: value for name, value in facts['findings'].items() if name not in findings and value is not None
    }
    return ChunkInfo(
        origin,
        facts['n_sentences'],
        **findings,
        attributes=attributes,
        adler=facts['adler'],
        doubts=meta.get('doubts'),
        sums=meta.get('sums'),
    )
