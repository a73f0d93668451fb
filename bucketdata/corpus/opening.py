"""Chooses how a corpus is read and held."""

import copy
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from bucketdata.corpus.caching import Cache, CacheOptions
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.corpus.corpus import Corpus
from bucketdata.corpus.objects import LoadedObjects
from bucketdata.files.paths import find_files, is_open_file, local_copies
from bucketdata.files.reading import unchanged
from bucketdata.files.urls import without_secrets
from bucketdata.sources.source import IN_MEMORY
from bucketdata.support.checks import Remarks, overrides
from bucketdata.support.fingerprint import Unfingerprintable
from bucketdata.support.parallel import Workers
from bucketdata.transforms.chunk_transform import ChunkTransform, read_chunks
from bucketdata.transforms.overlay import is_cell
from bucketdata.transforms.sentence import Sentence, link_of
from bucketdata.transforms.transform import Transform
from bucketdata.transforms.watch import snapshot

logger = logging.getLogger(__name__)


def open_corpus(
    transform: Transform, data: Any, keywords: Mapping[str, Any], caching: CacheOptions | None, workers: Workers
) -> tuple[Corpus, Cache | None]:
    """Without `caching`, or where a reader cannot be fingerprinted, the corpus is read into memory."""
    data, are_objects = _peek(data)
    chunked = transform if isinstance(transform, ChunkTransform) and not overrides(transform, 'load') else None
    files = None
    if not are_objects and chunked is not None:
        files, keywords = chunked._find(data, keywords)
    elif not are_objects and caching and not is_open_file(data):
        files = find_files(data, (), keywords.get('storage_options'))
    if caching and not files and caching.is_cached:
        raise FileNotFoundError(
            f'cache=True needs a file, and data is a {type(data).__name__}. '
            'Pass a path, a URL or an open file or, for sentences, cache=False.'
        )
    if caching and files:
        cache = Cache(files, caching, workers)
        try:
            if chunked is None:
                return cache.open_objects(transform, data, keywords), cache
            return cache.open_chunks(chunked, chunked._source(cache.files, **keywords)), cache
        except Unfingerprintable as reason:
            logger.warning(
                '%s is not cached, and is read into memory. Its reader is why: %s. '
                'To cache it all the same, set a cache_key attribute on the transform, the format or the tokenizer.',
                files[0].name,
                reason,
            )
            files = list(cache.files)
    if chunked is not None and not are_objects:
        with local_copies(files or []) as copies:
            source = chunked._source(copies or data, **keywords)
            readers = read_chunks(chunked, source, workers.size)
            return ChunkCorpus(chunked, source, [reader.info for reader in readers], readers, False), None
    name = without_secrets(os.fspath(data)) if isinstance(data, str | os.PathLike) else IN_MEMORY
    if are_objects:
        if unused := [option for option in ('empty_nodes', 'split_at') if chunked is not None and keywords.get(option)]:
            logger.warning('%s= has no effect on copied sentences. Give it where their file is read.', unused[0])
        return LoadedObjects(transform, name, _copies(data, transform)), None
    names = [
        each for each in (data if isinstance(data, list | tuple) else [data]) if isinstance(each, str | os.PathLike)
    ]
    with unchanged(map(Path, filter(os.path.isfile, names))):
        return LoadedObjects(transform, name, transform.load(data, **keywords)), None


def _peek(data: Any) -> tuple[Any, bool]:
    """`data`, still whole, and whether it holds `Sentence` objects."""
    if isinstance(data, Iterator) and not is_open_file(data):
        first = list(islice(data, 1))
        return chain(first, data), any(isinstance(item, Sentence) for item in first)
    is_indexed = isinstance(data, Sequence | torch.utils.data.Dataset) and isinstance(data, Sized) and len(data) > 0
    return data, is_indexed and isinstance(data[0], Sentence)


def _copies(sentences: Iterable[Sentence], transform: Transform) -> Iterator[Sentence]:
    """The sentences go on belonging to the dataset that they came from."""
    remarks = Remarks(logger)
    for sentence in sentences:
        if '_batched' in vars(sentence):
            raise ValueError(
                'The rows of by_predicate and by_document cannot be copied. Call it on a copy of their parent.'
            )
        link = link_of(sentence)
        if link is not None and any(map(is_cell, link.overlay.predicted(link.row))):
            remarks.say(
                'The copied sentences hold predictions, which the copy turns into edits, and serves as its labels. '
                "To keep the source's values, copy them before you predict."
            )
        twin = copy.copy(sentence)
        transform._require_copyable(twin)
        values = list(map(snapshot, sentence.values))
        vars(twin).update(transform=transform, values=values)
        yield twin
