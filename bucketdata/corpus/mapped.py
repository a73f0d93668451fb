"""The text layer of a `Format`: one shard for each chunk. docs/stored-formats.md has the layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from bucketdata.arrays.ragged import Shard
from bucketdata.cache.layer import Layer
from bucketdata.cache.stage import DiskStage
from bucketdata.corpus.chunked import ChunkCorpus
from bucketdata.corpus.keys import stored_options
from bucketdata.formats.chunk import from_shard, to_shard
from bucketdata.formats.chunk_transform import ChunkTransform, reader_for, report
from bucketdata.formats.format import with_options
from bucketdata.formats.source import FAULTS_SHOWN, Block, ChunkInfo, Origin, Source, adler_of
from bucketdata.parallel import Workers

# A process may hold about 65,000 mappings.
_MOST_OPEN = 4096
_FINDINGS = ('n_lines', 'n_found', 'n_faulty', 'faults', 'left_out')


class MappedShards(Sequence[Any]):
    """A text layer's chunks, each mapped when it is first used."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._mapped: dict[int, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_mapped': {}}

    def __len__(self) -> int:
        return len(self._layer.shards)

    def __getitem__(self, number: Any) -> Any:
        chunk = self._mapped.get(number)
        if chunk is None:
            if len(self._mapped) >= _MOST_OPEN:
                self._mapped.clear()
            chunk = self._mapped[number] = self.open(number)
        return chunk

    def open(self, number: int) -> Any:
        return from_shard(self._layer.read(number), self._layer.shards[number]['meta'])


class _MappedReaders(MappedShards):
    def __init__(self, layer: Layer, transform: ChunkTransform, infos: Sequence[ChunkInfo]) -> None:
        super().__init__(layer)
        self._transform, self._infos = transform, infos

    def open(self, number: int) -> Any:
        return reader_for(self._transform, self._infos[number], super().open(number))


def store_chunks(source: Source, workers: Workers, stage: DiskStage) -> dict[str, Any]:
    label, info = f'Caching {Path(source.names[0]).name}', None
    with closing(stage.add_all(workers, _parse, _tasks(source), label, source.estimated_blocks())) as metas:
        for meta in metas:
            info = source.place(_info_of(meta['info'], source), info)
    return {}


def open_mapped(transform: ChunkTransform, source: Source, layer: Layer, keeps_predictions: bool) -> ChunkCorpus:
    infos: list[ChunkInfo] = []
    for shard in layer.shards:
        infos.append(source.place(_info_of(shard['meta']['info'], source), infos[-1] if infos else None))
    report(transform, source, infos)
    return ChunkCorpus(transform, source, infos, _MappedReaders(layer, transform, infos), keeps_predictions)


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
