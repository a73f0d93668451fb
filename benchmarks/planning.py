"""Planning an epoch of ten million sentences for eight ranks, from their sizes."""

from __future__ import annotations

import time
import tracemalloc
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

import numpy as np

import bucketdata
from benchmarks.harness import Run, Side, digest, ewt, side_by_side
from benchmarks.tables import median, milliseconds, print_table, widest_spread
from benchmarks.workload import BUDGET, N_BUCKETS, reference_dataset
from bucketdata.sampling.kmeans import bucket_by_size

N_SENTENCES = 10**7
WORLD = 8
STEPS_BEFORE_RESUMING = 100


def drawn_sizes() -> np.ndarray:
    sizes = np.array(reference_dataset(bucketdata, ewt()).build(BUDGET).sizes, np.uint8)
    return np.random.default_rng(0).choice(sizes, N_SENTENCES)


def sampler_of(sizes: np.ndarray, world: int, packed: bool = False) -> bucketdata.Sampler:
    buckets = {0: np.arange(len(sizes))} if packed else bucket_by_size(sizes, N_BUCKETS)
    return bucketdata.Sampler(buckets, BUDGET, True, sizes=sizes, packed=packed, rank=0, world_size=world)


def measured(make_sampler: Callable[[], bucketdata.Sampler], served_before: Iterable[Any] = ()) -> Run:
    """From a new sampler to the last of one rank's batches. The check is how often all ranks serve each sentence."""
    started = time.perf_counter()
    for _ in make_sampler():
        pass
    took = time.perf_counter() - started
    tracemalloc.start()
    batches = iter(make_sampler().all_ranks())
    first = next(batches)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    counts = np.bincount(np.concatenate(list(chain(served_before, [first], batches))), minlength=N_SENTENCES)
    return {'planning': took, 'peak': peak, 'check': digest([counts.tobytes()])}


def from_the_start(packed: bool) -> Run:
    sizes = drawn_sizes()
    return measured(lambda: sampler_of(sizes, WORLD, packed))


def resumed() -> Run:
    def make_sampler() -> bucketdata.Sampler:
        sampler = sampler_of(sizes, WORLD // 2)
        sampler.load_state_dict(earlier.state_dict())
        return sampler

    sizes = drawn_sizes()
    earlier = sampler_of(sizes, WORLD).all_ranks()
    served = list(islice(earlier, WORLD * STEPS_BEFORE_RESUMING))
    return measured(make_sampler, served)


def planning(repeats: int) -> None:
    sides = {
        'In buckets': Side(from_the_start, False),
        'Packed': Side(from_the_start, True),
        'In buckets, resumed on four ranks': Side(resumed),
    }
    rows = (
        [name, milliseconds(runs, 'planning'), widest_spread([runs], ['planning']), f'{median(runs, "peak") / 1e6:.0f}']
        for name, runs in side_by_side(sides, repeats).items()
    )
    print_table(f'Planning {N_SENTENCES:,} sentences for {WORLD} ranks', ['', 'ms', 'spread', 'peak, MB'], rows)
