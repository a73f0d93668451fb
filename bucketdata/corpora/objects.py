"""The corpus of a user's own `load`: sentence objects in memory, or their attributes in a text layer."""

from __future__ import annotations

import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from bucketdata.cache.fingerprint import fingerprint
from bucketdata.cache.layer import Layer
from bucketdata.cache.shards import Part
from bucketdata.cache.stage import Stage
from bucketdata.columns.arrays import Array, offsets_of
from bucketdata.corpora.load_inputs import describe_load
from bucketdata.corpora.mapped import MappedChunks
from bucketdata.corpora.storage import Storage
from bucketdata.errors import CacheError
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.corpus import Corpus, Patches
from bucketdata.formats.sentence import Sentence
from bucketdata.formats.sources import CHUNK_BYTES
from bucketdata.formats.transform import Transform
from bucketdata.formats.views import DetachedSentence, RowSentence
from bucketdata.plain import PlainCodec

_ROWS_PER_WRITE = 4096


class _Objects(Corpus):
    """A sentence's output is its `str`."""

    def locate(self, row: int) -> str:
        return f'{self.name}: sentence {row}'

    def patch(self, sentence: Sentence) -> bytes:
        return str(sentence).encode()

    def write(self, file: IO[bytes], suffix: str, patches: Patches) -> None:
        for start in range(0, len(self), _ROWS_PER_WRITE):
            rows = range(start, min(start + _ROWS_PER_WRITE, len(self)))
            changed = patches(rows.start, rows.stop)
            for row in rows:
                file.write((changed[row] if row in changed else self.patch(self.sentence(row))) + b'\n')


class LoadedObjects(_Objects):
    def __init__(self, transform: Transform, name: str, sentences: Iterable[Sentence]) -> None:
        super().__init__(transform, name, keeps_assignments=True)
        self._checksum = 1
        for row, sentence in enumerate(_checked(transform, sentences)):
            self._checksum = _add_to_checksum(self._checksum, sentence)
            self._attach(row, sentence)

    def __len__(self) -> int:
        return len(self._kept)

    def raw_lengths(self) -> Array:
        return np.array([sentence._raw_length() for sentence in self._kept.values()], np.int64)

    def hooked_classes(self) -> list[type[Sentence]]:
        return list({type(sentence) for sentence in self._kept.values()})

    def checksum(self) -> str:
        return f'{self._checksum:08x}'

    def _make_sentence(self, row: int) -> Sentence:
        raise IndexError(row)


class StoredObjects(_Objects):
    def __init__(
        self, transform: Transform, name: str, layer: Layer, codec: PlainCodec, reachable: list[type], keeps: bool
    ) -> None:
        super().__init__(transform, name, keeps)
        self._codec, self._chunks = codec, MappedChunks(layer)
        self._checksum: int = layer.meta['checksum']
        self._classes = [_find_class(module, name, reachable) for module, name in layer.meta['classes']]
        self._bounds: list[int] = offsets_of([shard['meta']['n_sentences'] for shard in layer.shards]).tolist()
        if layer.meta['pickled']:
            codec.require_pickle()
        vars(transform).update(codec.loads(layer.meta['recorded']))

    def __len__(self) -> int:
        return self._bounds[-1]

    def raw_lengths(self) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *(chunk.lengths for chunk in self._chunks)])

    def hooked_classes(self) -> list[type[Sentence]]:
        return self._classes

    def checksum(self) -> str:
        return f'{self._checksum:08x}'

    def _make_sentence(self, row: int) -> Sentence:
        number = bisect_right(self._bounds, row) - 1
        kind, attributes = self._codec.loads(self._chunks[number].excerpt(row - self._bounds[number]))
        sentence: Sentence = object.__new__(self._classes[kind])
        vars(sentence).update(attributes, transform=self.transform)
        return sentence


def open_stored(
    transform: Transform, data: Any, paths: list[Path], keywords: Mapping[str, Any], storage: Storage, keeps: bool
) -> StoredObjects:
    description, reachable = describe_load(transform, paths, keywords, storage)

    def build(stage: Stage) -> dict[str, Any]:
        before = {name: fingerprint(value, lenient=True) for name, value in transform._attributes().items()}
        encoder = _Encoder(storage.codec)
        tasks = encoder.tasks(_checked(transform, transform.load(data, **keywords)))
        with closing(stage.add_all(storage.workers, _pack, tasks, f'Caching {paths[0].name}', None)) as metas:
            for _ in metas:
                pass
        # What `load` recorded on the transform must come back on a hit, when `load` does not run.
        after = transform._attributes().items()
        recorded = storage.codec.dumps({k: v for k, v in after if before.get(k) != fingerprint(v, lenient=True)})
        return {
            'classes': [[kind.__module__, kind.__qualname__] for kind in encoder.classes],
            'checksum': encoder.checksum,
            'pickled': encoder.pickled or storage.codec.holds_pickle(recorded),
            'recorded': recorded.decode(),
        }

    layer = storage.text_layer(type(transform).__name__, description, build)
    return StoredObjects(transform, str(paths[0]), layer, storage.codec, reachable, keeps)


class _Encoder:
    """Turns the one stream of sentences into tasks for the workers, which compress and write them."""

    def __init__(self, codec: PlainCodec) -> None:
        self._codec = codec
        self.classes: dict[type, int] = {}
        self.checksum, self.pickled = 1, False

    def tasks(self, sentences: Iterable[Sentence]) -> Iterator[tuple[str, list[tuple[bytes, int]]]]:
        entries: list[tuple[bytes, int]] = []
        size = 0
        for row, sentence in enumerate(sentences):
            entries.append((self._encode(sentence), sentence._raw_length()))
            size += len(entries[-1][0])
            if size >= CHUNK_BYTES:
                yield _name(row, entries), entries
                entries, size = [], 0
        if entries:
            yield _name(row, entries), entries

    def _encode(self, sentence: Sentence) -> bytes:
        is_view = isinstance(sentence, RowSentence)
        state = sentence.detached_state() if isinstance(sentence, RowSentence) else vars(sentence)
        kind = self.classes.setdefault(DetachedSentence if is_view else type(sentence), len(self.classes))
        entry = self._codec.dumps([kind, {k: v for k, v in state.items() if k not in ('transform', 'fields')}])
        self.checksum = _add_to_checksum(self.checksum, sentence)
        self.pickled |= self._codec.holds_pickle(entry)
        return entry


def _name(last_row: int, entries: list[tuple[bytes, int]]) -> str:
    return f'{last_row + 1 - len(entries)}-{last_row + 1}'


def _pack(entries: list[tuple[bytes, int]]) -> Part:
    texts, lengths = zip(*entries, strict=True)
    bounds = offsets_of(list(map(len, texts)))
    arrays, meta = Chunk(b''.join(texts), bounds[:-1], bounds[1:], np.arange(len(texts)), np.array(lengths)).to_part()
    return arrays, {**meta, 'n_sentences': len(texts)}


def _checked(transform: Transform, sentences: Iterable[Any]) -> Iterator[Sentence]:
    for row, sentence in enumerate(sentences):
        if not isinstance(sentence, Sentence) or 'values' not in vars(sentence):
            raise TypeError(
                f'{type(transform).__name__}.load must yield Sentence objects that call '
                f'super().__init__(transform, index), and item {row} is a {type(sentence).__name__} that does not.'
            )
        if sentence.index is None:
            vars(sentence)['index'] = row
        yield sentence


def _add_to_checksum(checksum: int, sentence: Sentence) -> int:
    """Only strings count: the `repr` of other objects may differ between processes."""
    for value in sentence.values:
        if isinstance(value, Sequence):
            with suppress(TypeError):
                checksum = zlib.adler32(' '.join(value).encode(errors='replace') + b'\n', checksum)
    return checksum


def _find_class(module: str, name: str, reachable: list[type]) -> type[Sentence]:
    """Only among the classes that this program has defined: a cache may not choose what is imported."""
    defined: list[type[Sentence]] = [Sentence]
    for kind in defined:
        defined += reversed(kind.__subclasses__())
    named = [kind for kind in defined if kind.__qualname__ == name]
    if not named:
        raise CacheError(f'The cache holds sentences of class {module}.{name}. Import it before making the Dataset.')
    return max(named, key=lambda kind: (kind in reachable, kind.__module__ == module))
