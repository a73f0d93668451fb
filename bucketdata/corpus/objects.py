"""The corpus of a user's own `load`: sentence objects in memory, or their attributes in a text layer."""

import copy
import logging
import zlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, Shard, offsets_of
from bucketdata.arrays.tensors import as_lists
from bucketdata.cache.layer import Layer, MappedChunks
from bucketdata.cache.probe import SAMPLE_SIZE
from bucketdata.cache.stage import DiskStage
from bucketdata.corpus.corpus import Corpus
from bucketdata.corpus.keywords import keywords_read
from bucketdata.corpus.own_documents import lacks_id
from bucketdata.errors import CacheError
from bucketdata.fields.kind import Kind
from bucketdata.sources.chunk import Chunk, from_shard, to_shard
from bucketdata.sources.documents import Document
from bucketdata.sources.source import CHUNK_BYTES
from bucketdata.support.fingerprint import cache_key_of, fingerprint
from bucketdata.support.parallel import Workers
from bucketdata.support.tagged_json import TaggedJSON
from bucketdata.transforms.cells import ChunkSentence, DetachedSentence
from bucketdata.transforms.chunk_transform import ChunkTransform
from bucketdata.transforms.overlay import Link
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform, all_fields, attributes_of, slots_of

logger = logging.getLogger(__name__)

_NOT_COMPARED = ('transform', 'fields', 'values', '_origin')


class LoadedObjects(Corpus):
    def __init__(self, transform: Transform, name: str, sentences: Iterable[Any]) -> None:
        super().__init__(transform, name)
        checksum = _Checksum()
        for row, sentence in enumerate(_checked(transform, sentences)):
            checksum.add(sentence)
            vars(sentence)['fields'] = Link(self.overlay, row)
            if isinstance(sentence.values, tuple):
                vars(sentence)['values'] = list(sentence.values)
            self.sentences[row] = sentence
        self._adler = checksum.of_text
        self._numbers_crc = checksum.of_numbers
        self.classes = list(set(map(type, self.sentences.values())))

    def snapshot(self, kind: Kind) -> Callable[[int], tuple[Any, ...]]:
        return self.cells(kind, np.arange(len(self))).__getitem__

    def documents(self, rows: Array) -> list[Document]:
        previous = -1
        for row, sentence in self.sentences.items() if 'document' in slots_of(self.transform) else ():
            if (
                isinstance(sentence, DetachedSentence)
                and lacks_id(sentence.document)
                and sentence.index != previous + 1
            ):
                raise ValueError(
                    f'{self.locate(row)} has no document id, and was copied without the sentence before it, whose '
                    'document it is in. Use a view in place of the copy.'
                )
            previous = sentence.index or 0
        return super().documents(rows)

    def neighbourhoods(self) -> list[Any]:
        documents = super().neighbourhoods()
        if DetachedSentence not in self.classes:
            return documents
        logger.warning(
            'These sentences are copies, so their context is only what was copied with them. '
            'For the context of the whole corpus, use a view.'
        )
        # Copies are neighbours only where their originals were.
        gaps = ((sentence.index or 0) - row for row, sentence in self.sentences.items())
        return list(zip(documents, gaps, strict=True))


class StoredObjects(Corpus):
    def __init__(
        self, transform: Transform, name: str, layer: Layer, codec: TaggedJSON, reachable: list[type], is_cached: bool
    ) -> None:
        super().__init__(transform, name, is_cached)
        self._codec = codec
        self._chunks = MappedChunks(layer, _chunk_of)
        self._adler = layer.meta['checksum']
        self._numbers_crc = layer.meta.get('numbers')
        self.classes = [_find_class(module, name, reachable) for module, name in layer.meta['classes']]
        self._bounds: list[int] = offsets_of([shard['meta']['n_sentences'] for shard in layer.shards]).tolist()
        if layer.meta['pickled']:
            codec.require_pickle()
        vars(transform).update(codec.loads(layer.meta['recorded']))

    def __len__(self) -> int:
        return self._bounds[-1]

    def raw_lengths(self) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *(chunk.lengths for chunk in self._chunks)])

    def read(self, row: int) -> Sentence:
        number = bisect_right(self._bounds, row) - 1
        kind, attributes = self._codec.loads(self._chunks[number].sentence_text(row - self._bounds[number]))
        sentence: Sentence = object.__new__(self.classes[kind])
        vars(sentence).update(attributes, transform=self.transform, fields={})
        return sentence


def first_loaded(transform: Transform, data: Any, keywords: Mapping[str, Any]) -> list[Any]:
    """What `load` yields first. It runs on copies, since it may count or collect things as it goes."""
    twin = copy.copy(transform)
    attributes = attributes_of(transform)
    if isinstance(twin, ChunkTransform):
        twin._is_probed = True
    shared = {id(value): value for value in (*attributes.values(), *keywords.values()) if cache_key_of(value)}
    shared |= {id(transform): twin, **{id(field): field for field in all_fields(transform)}}
    # Some objects cannot be copied, and some lose what they need.
    with suppress(Exception):
        read = {name: keywords[name] for name in keywords_read(transform, keywords)}
        copies, read = copy.deepcopy((attributes, read), shared)
        vars(twin).update(copies)
        return states_of(_checked(twin, twin.load(data, **{**keywords, **read})))
    vars(twin).update({name: copy.copy(v) if isinstance(v, list | dict | set) else v for name, v in attributes.items()})
    return states_of(_checked(twin, twin.load(data, **keywords)))


def states_of(sentences: Iterable[Sentence]) -> list[Any]:
    """What the first few sentences hold, alike before and after they are stored."""
    return [
        [list(sentence.values), {name: value for name, value in vars(sentence).items() if name not in _NOT_COMPARED}]
        for sentence in islice(sentences, SAMPLE_SIZE)
    ]


def store_objects(
    transform: Transform, data: Any, keywords: Mapping[str, Any], codec: TaggedJSON, workers: Workers, stage: DiskStage
) -> dict[str, Any]:
    """Fill a text layer with what `load` yields, and return its meta."""
    before = {name: fingerprint(value, lenient=True) for name, value in attributes_of(transform).items()}
    serializer = _Serializer(codec)
    tasks = serializer.tasks(_checked(transform, transform.load(data, **keywords)))
    list(stage.add_all(workers, _to_shard, tasks, f'Caching {type(transform).__name__}', None))
    # What `load` recorded on the transform must come back on a hit, when `load` does not run.
    after = attributes_of(transform).items()
    recorded = codec.dumps({k: v for k, v in after if before.get(k) != fingerprint(v, lenient=True)})
    return {
        'classes': [[kind.__module__, kind.__qualname__] for kind in serializer.classes],
        'checksum': serializer.checksum.of_text,
        'numbers': serializer.checksum.of_numbers,
        'pickled': serializer.pickled or codec.holds_pickle(recorded),
        'recorded': recorded.decode(),
    }


class _Serializer:
    """Turns the one stream of sentences into tasks for the workers, which compress and write them."""

    def __init__(self, codec: TaggedJSON) -> None:
        self._codec = codec
        self.classes: dict[type, int] = {}
        self.checksum = _Checksum()
        self.pickled = False

    def tasks(self, sentences: Iterable[Sentence]) -> Iterator[tuple[str, list[tuple[bytes, int]]]]:
        entries: list[tuple[bytes, int]] = []
        size = 0
        for row, sentence in enumerate(sentences):
            entries.append((self._serialize(sentence), sentence._raw_length()))
            size += len(entries[-1][0])
            if size >= CHUNK_BYTES:
                yield _name(row, entries), entries
                entries = []
                size = 0
        if entries:
            yield _name(row, entries), entries

    def _serialize(self, sentence: Sentence) -> bytes:
        if isinstance(sentence, ChunkSentence):
            kind = self.classes.setdefault(DetachedSentence, len(self.classes))
            state = sentence._detached()
        else:
            kind = self.classes.setdefault(type(sentence), len(self.classes))
            state = vars(sentence)
        entry = self._codec.dumps([kind, {k: v for k, v in state.items() if k not in ('transform', 'fields')}])
        self.checksum.add(sentence)
        self.pickled |= self._codec.holds_pickle(entry)
        return entry


def _name(last_row: int, entries: list[tuple[bytes, int]]) -> str:
    return f'{last_row + 1 - len(entries)}-{last_row + 1}'


def _chunk_of(number: int, shard: Shard) -> Chunk:
    return from_shard(*shard)


def _to_shard(entries: list[tuple[bytes, int]]) -> Shard:
    texts, lengths = zip(*entries, strict=True)
    bounds = offsets_of(list(map(len, texts)))
    chunk = Chunk(b''.join(texts), bounds[:-1], bounds[1:], np.arange(len(texts)), np.array(lengths), {}, len(texts))
    arrays, meta = to_shard(chunk)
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


class _Checksum:
    """The Adler-32 of sentences' strings. Other objects' `repr` may differ between processes, so they do not count.

    Whole numbers count in a CRC-32, but not beside the strings of a user's own sentence, where they may be random.
    """

    def __init__(self) -> None:
        self.of_text = 1
        self.of_numbers: int | None = None

    def add(self, sentence: Sentence) -> None:
        has_text = False
        for value in sentence.values:
            if isinstance(value, Sequence):
                with suppress(TypeError):
                    self.of_text = zlib.adler32(' '.join(value).encode(errors='replace') + b'\n', self.of_text)
                    has_text |= len(value) > 0
        if has_text and not isinstance(sentence, ChunkSentence | DetachedSentence):
            return
        for value in map(as_lists, sentence.values):
            if type(value) is int or (isinstance(value, list) and value and all(type(item) is int for item in value)):
                self.of_numbers = zlib.crc32(repr(value).encode(), self.of_numbers or 0)


def _find_class(module: str, name: str, reachable: list[type]) -> type[Sentence]:
    """Only among the classes that this program has defined: a cache may not choose what is imported."""
    defined: list[type[Sentence]] = [Sentence]
    for kind in defined:
        defined += reversed(kind.__subclasses__())
    named = [kind for kind in defined if kind.__qualname__ == name]
    if not named:
        raise CacheError(f'The cache holds sentences of class {module}.{name}. Import it before making the Dataset.')
    return max(named, key=lambda kind: (kind in reachable, kind.__module__ == module))
