"""The text layer of a built-in format: one shard for each chunk."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bucketdata.cache.fingerprint import fingerprint
from bucketdata.cache.layer import Layer
from bucketdata.cache.shards import Part
from bucketdata.cache.stage import Stage
from bucketdata.corpora.storage import Storage
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.chunk_info import ChunkInfo, LineCounter, adler_of, read_piece
from bucketdata.formats.chunked import ChunkedCorpus
from bucketdata.formats.columnar import ColumnarTransform
from bucketdata.formats.sources import Piece, Source

# A process may hold about 65,000 mappings.
_MOST_OPEN = 4096


class MappedChunks(Sequence[Chunk]):
    """A text layer's chunks, each mapped when it is first used."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._open: dict[int, Chunk] = {}

    def __reduce__(self) -> tuple[type[MappedChunks], tuple[Layer]]:
        return MappedChunks, (self._layer,)

    def __len__(self) -> int:
        return len(self._layer.shards)

    def __getitem__(self, number: Any) -> Any:
        chunk = self._open.get(number)
        if chunk is None:
            meta = self._layer.shards[number]['meta']
            if len(self._open) >= _MOST_OPEN:
                self._open.clear()
            chunk = self._open[number] = Chunk.from_part(self._layer.read(number), meta)
        return chunk


def open_mapped(
    transform: ColumnarTransform, source: Source, storage: Storage, keeps_assignments: bool
) -> ChunkedCorpus:
    kind = type(source.reader)
    options = {name: fingerprint(value) if callable(value) else value for name, value in source.options.items()}

    def build(stage: Stage) -> dict[str, Any]:
        counter, label = LineCounter(source.names), f'Caching {Path(source.names[0]).name}'
        metas = stage.add_all(storage.workers, _parse, _named(source.pieces()), label, source.estimated_pieces())
        with closing(metas):
            for meta in metas:
                counter.raise_first_fault(ChunkInfo.from_meta(meta['info'], kind))
        return {}

    layer = storage.text_layer(kind.name, {**asdict(source.reader), **options, 'format': kind.name}, build)
    infos = [ChunkInfo.from_meta(shard['meta']['info'], kind) for shard in layer.shards]
    corpus = ChunkedCorpus(transform, source, infos, MappedChunks(layer), keeps_assignments)
    corpus.report()
    return corpus


def _named(pieces: Iterator[Piece]) -> Iterator[tuple[str, Piece]]:
    """A shard is named by the bytes that it covers, so a successor can adopt it only for the same bytes."""
    start = 0
    for piece in pieces:
        stop = start + (len(piece.data) if piece.extent is None else piece.extent[2] - piece.extent[1])
        yield f'{piece.file}-{start}-{stop}', piece
        start = stop


def _parse(piece: Piece) -> Part:
    chunk, info = read_piece(piece)
    info.adler = adler_of(chunk)
    arrays, meta = chunk.to_part()
    return arrays, {**meta, 'info': info.to_meta()}
