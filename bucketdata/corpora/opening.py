"""Chooses how a corpus is read and held."""

from __future__ import annotations

import copy
import io
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch

from bucketdata.cache.fingerprint import Unfingerprintable
from bucketdata.corpora.mapped import open_mapped
from bucketdata.corpora.objects import LoadedObjects, open_stored
from bucketdata.corpora.storage import Storage
from bucketdata.fields.hooks import overrides
from bucketdata.formats.columnar import IN_MEMORY, ColumnarTransform
from bucketdata.formats.corpus import Corpus
from bucketdata.formats.paths import find_files
from bucketdata.formats.sentence import Sentence
from bucketdata.formats.transform import Transform

logger = logging.getLogger(__name__)


def open_corpus(
    transform: Transform,
    data: Any,
    keywords: Mapping[str, Any],
    make_storage: Callable[[list[Path]], Storage] | None,
    keeps_assignments: bool,
    threads: int,
) -> tuple[Corpus, Storage | None]:
    """Without `make_storage`, or where a reader cannot be fingerprinted, the corpus is read into memory."""
    data, given_sentences = _peek(data)
    source = None
    if isinstance(transform, ColumnarTransform) and not overrides(transform, 'load') and not given_sentences:
        source = transform._source(data, **keywords)
    if make_storage is not None:
        paths = source.paths if source else find_files(data)
        if not paths and not keeps_assignments:
            raise FileNotFoundError(f'cache=True needs a file, and data is a {type(data).__name__}. Pass cache=False.')
        try:
            if paths and source and isinstance(transform, ColumnarTransform):
                storage = make_storage(paths)
                return open_mapped(transform, source, storage, keeps_assignments), storage
            if paths:
                storage = make_storage(paths)
                return open_stored(transform, data, paths, keywords, storage, keeps_assignments), storage
        except Unfingerprintable as reason:
            logger.warning(
                'The reader of %s cannot be fingerprinted (%s), so it is read again and not cached. '
                'To cache it, set a cache_key attribute on the transform or the tokenizer.',
                data,
                reason,
            )
    if source and isinstance(transform, ColumnarTransform):
        return transform._read(source, threads), None
    name = os.fspath(data) if isinstance(data, str | os.PathLike) else IN_MEMORY
    sentences = (_adopted(s, transform) for s in data) if given_sentences else transform.load(data, **keywords)
    return LoadedObjects(transform, name, sentences), None


def _peek(data: Any) -> tuple[Any, bool]:
    """`data`, still whole, and whether it holds `Sentence` objects."""
    if isinstance(data, Iterator) and not isinstance(data, io.IOBase):
        first = list(islice(data, 1))
        return chain(first, data), any(isinstance(item, Sentence) for item in first)
    is_indexed = isinstance(data, Sequence | torch.utils.data.Dataset) and isinstance(data, Sized) and len(data) > 0
    return data, is_indexed and isinstance(data[0], Sentence)


def _adopted(sentence: Sentence, transform: Transform) -> Sentence:
    """A copy, since the sentence goes on belonging to the dataset that it came from."""
    twin = copy.copy(sentence)
    vars(twin).update(transform=transform, values=list(sentence.values))
    return twin
