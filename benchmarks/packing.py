"""Packed plans beside TRL's best-fit-decreasing packer, planning at scale, and what serving such batches takes."""

from __future__ import annotations

import time
import tracemalloc
from functools import partial
from typing import Any

import numpy as np

import bucketdata
from benchmarks.harness import ewt, median, print_table, seconds, side_by_side, spread
from benchmarks.overheads import paired
from benchmarks.workload import drain, reference_dataset

BUDGET, WORLD = 5000, 8


def ewt_sizes() -> np.ndarray:
    return np.array(reference_dataset(bucketdata, ewt()).build(BUDGET).sizes, np.uint8)


def sampler_of(sizes: np.ndarray) -> bucketdata.Sampler:
    buckets = {0: np.arange(len(sizes))}
    return bucketdata.Sampler(buckets, BUDGET, True, sizes=sizes, packed=True, rank=0, world_size=WORLD)


def described(batches: list[np.ndarray], took: float) -> dict[str, Any]:
    """`batches` has each one's sizes, and the ranks take them in turn."""
    sums = np.array([[batch.sum(), (batch**2).sum()] for batch in batches] + [[0, 0]] * (-len(batches) % WORLD))
    waits = 1 - sums.sum(0) / (WORLD * sums.reshape(-1, WORLD, 2).max(1).sum(0))
    fill = sums[:, 0].sum() / (BUDGET * len(batches))
    return {'seconds': took, 'row': [len(batches), *(f'{share:.2%}' for share in (fill, *waits))]}


def ours() -> dict[str, Any]:
    sizes, started = np.tile(ewt_sizes(), 10).astype(np.int64), time.perf_counter()
    batches = list(sampler_of(sizes).all_ranks())
    took = time.perf_counter() - started
    return described([sizes[batch] for batch in batches], took)


def trl(at_once: bool) -> dict[str, Any]:
    """It packs 1,000 sentences at a time unless told otherwise. Its batches are shuffled, as a trainer does."""
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_dict({'input_ids': [[0] * size for size in np.tile(ewt_sizes(), 10).tolist()]})
    started = time.perf_counter()
    packed = pack_dataset(table, BUDGET, 'bfd', {'batch_size': len(table)} if at_once else None)
    took = time.perf_counter() - started
    return described(list(map(np.array, packed.shuffle(seed=1)['seq_lengths'])), took)


def at_scale() -> dict[str, Any]:
    random = np.random.default_rng(0)
    sizes = random.choice(ewt_sizes(), 10**7)
    times = paired(lambda: next(iter(sampler_of(sizes))), lambda: random.permutation(10**7), 3)
    tracemalloc.start()
    next(iter(sampler_of(sizes)))
    return {**times, 'memory': tracemalloc.get_traced_memory()[1] / 1e6}


def serving(packed: bool, spellings: str) -> dict[str, Any]:
    dataset = reference_dataset(bucketdata, ewt())
    dataset.transform.FORM[1].distinct = spellings == 'distinct'
    loader = dataset.build(BUDGET, 1 if packed else 32, True, packed=packed).loader

    def with_unique() -> None:
        for batch in loader:
            batch[1].flatten(0, -2).unique(dim=0, return_inverse=True)

    return {'epoch': seconds(with_unique if spellings == 'unique' else partial(drain, loader), 5)}


def packing(repeats: int) -> None:
    cases = {'bucketdata': (ours,), 'TRL': (trl, False), 'TRL, all at once': (trl, True)}
    header = ['', 'batches', 'budget filled', 'wait, tokens', 'wait, ΣL²', 'planning, ms']
    results = side_by_side(cases, repeats)
    rows = ([name, *runs[0]['row'], spread(runs, 'seconds', 1e3)] for name, runs in results.items())
    print_table('Ten copies of EWT train, packed, 8 ranks', header, rows)

    runs = side_by_side({'bucketdata': (at_scale,)}, repeats)['bucketdata']
    row = [spread(runs, 'ours', 1e3), spread(runs, 'baseline', 1e3), spread(runs, 'ratio'), spread(runs, 'memory')]
    print_table('Planning 10 million sentences', ['packed, ms', 'a permutation, ms', 'ratio', 'peak, MB'], [row])

    cases = {
        'padded': (serving, False, 'all'),
        'packed': (serving, True, 'all'),
        'padded, distinct=True': (serving, False, 'distinct'),
        'padded, torch.unique in the loop': (serving, False, 'unique'),
    }
    results = side_by_side(cases, repeats)
    usual = median(results['padded'], 'epoch')
    rows = (
        [name, spread(runs, 'epoch', 1e3), f'{median(runs, "epoch") / usual:.3g}'] for name, runs in results.items()
    )
    print_table('An epoch of the reference workload', ['', 'epoch, ms', '× padded'], rows)
