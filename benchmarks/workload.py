"""The reference workload, which SuPar and bucketdata spell alike, and how a loader is timed on it."""

from __future__ import annotations

import hashlib
import time
from collections import deque
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from benchmarks.harness import seconds

SPECIALS = {'pad': '<pad>', 'unk': '<unk>', 'bos': '<bos>'}


def reference_dataset(library: ModuleType, path: str, **options: Any) -> Any:
    words, chars = library.Field('words', **SPECIALS, lower=True), library.SubwordField('chars', **SPECIALS, fix_len=20)
    tags, rels = library.Field('tags', bos='<bos>'), library.Field('rels', bos='<bos>')
    arcs = library.Field('arcs', bos='<bos>', use_vocab=False, fn=library.CoNLL.get_arcs)
    dataset = library.Dataset(library.CoNLL(FORM=(words, chars), CPOS=tags, HEAD=arcs, DEPREL=rels), path, **options)
    words.build(dataset, min_freq=2)
    for field in (chars, tags, rels):
        field.build(dataset)
    return dataset


def drain(loader: Iterable[Any]) -> None:
    deque(map(tuple, loader), maxlen=0)


def cold_and_epoch(make_loader: Callable[[], Iterable[Any]], epochs: int = 3) -> dict[str, Any]:
    """Cold ends with the first batch. An epoch is the median of some full passes."""
    started = time.perf_counter()
    loader = make_loader()
    next(batches := iter(loader))
    cold = time.perf_counter() - started
    del batches
    return {'cold': cold, 'epoch': seconds(lambda: drain(loader), epochs), 'ids': digest_of(loader)}


def digest_of(loader: Iterable[Any]) -> str:
    """The same for the same sentences' ids, however they are batched. All the fields pad with 0."""
    rows = []
    for batch in loader:
        tensors = [tensor.numpy() for tensor in batch if isinstance(tensor, torch.Tensor)]
        for row in range(len(tensors[0])):
            parts = [
                part for tensor in tensors for where in [tensor[row].nonzero()] for part in (*where, tensor[row][where])
            ]
            rows.append(hashlib.sha256(b''.join(part.tobytes() for part in parts)).digest())
    return hashlib.sha256(b''.join(sorted(rows))).hexdigest()
