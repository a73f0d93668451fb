"""How every loader is timed, read and checked."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.harness import Run, digest

N_LATER_EPOCHS = 3
STAGES = ('first batch', 'first epoch', 'later epochs')
# Can be looped over many times. A batch unpacks into tensors, and lists of trees.
Loader = Iterable[Any]


@dataclass
class Mapped:
    """A loader whose batches have passed through a function."""

    function: Callable[[Any], Any]
    loader: Loader

    def __iter__(self) -> Iterator[Any]:
        return map(self.function, self.loader)


def read(batch: Iterable[Any]) -> int:
    """Add up every tensor and walk every tree, so that no side gains by putting work off."""
    total = 0
    for value in batch:
        if isinstance(value, torch.Tensor):
            # torch's own sum would take both cores from a loader's thread.
            total += int(value.numpy().sum())
        else:
            total += sum(len(tree.leaves()) for tree in value)
    return total


def by_sentence(loader: Loader) -> str:
    """The same for the same sentences' ids and trees, however they are batched. All the fields must pad with 0."""
    sentences = []
    for batch in loader:
        packing = getattr(batch, 'packing', None)
        values = list(batch if packing is None else map(packing.unpack, batch))
        sentences += (digest(map(_without_padding, row)).encode() for row in zip(*values, strict=True))
    return digest(sorted(sentences))


def by_batch(loader: Loader) -> str:
    """The same for the same tensors in the same order."""
    return digest(f'{tensor.shape}'.encode() + tensor.numpy().tobytes() for batch in loader for tensor in batch)


def timed_epochs(make_loader: Callable[[], Loader], check: Callable[[Loader], str] = by_sentence) -> Run:
    """The first batch counts from the file, and the first epoch from the finished loader.

    The check holds what the timed passes read, and the digest of one more pass, which is not timed.
    """
    started = time.perf_counter()
    loader = make_loader()
    made = time.perf_counter()
    batches = iter(loader)
    total = read(next(batches))
    first_batch = time.perf_counter() - started
    totals = [total + sum(map(read, batches))]
    times = [time.perf_counter() - made]
    for _ in range(N_LATER_EPOCHS):
        started = time.perf_counter()
        totals.append(sum(map(read, loader)))
        times.append(time.perf_counter() - started)
    served = check(loader)
    return {
        'first batch': first_batch,
        'first epoch': times[0],
        'later epochs': statistics.median(times[1:]),
        'check': served and [served, *totals],
    }


def _without_padding(value: Any) -> bytes:
    if not isinstance(value, torch.Tensor):
        return _bracketed(value).encode()
    places = value.numpy().nonzero()
    return b''.join(array.tobytes() for array in (*places, value.numpy()[places]))


def _bracketed(tree: Any) -> str:
    return tree if isinstance(tree, str) else f'({tree.label()} {" ".join(map(_bracketed, tree))})'
