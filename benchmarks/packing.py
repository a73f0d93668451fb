"""How full and how balanced packed batches are, beside TRL's best-fit-decreasing packer. Nothing here is timed."""

from __future__ import annotations

import numpy as np

import bucketdata
from benchmarks.harness import digest, ewt, require_agreement
from benchmarks.planning import WORLD, sampler_of
from benchmarks.tables import print_table
from benchmarks.workload import BUDGET, reference_dataset

# Each batch's sizes. The ranks take the batches in turn.
Epoch = list[np.ndarray]


def ours(sizes: np.ndarray) -> Epoch:
    return [sizes[batch] for batch in sampler_of(sizes, WORLD, packed=True).all_ranks()]


def trl(sizes: np.ndarray, at_once: bool) -> Epoch:
    """It packs 1,000 sentences at a time unless told otherwise. Its batches are shuffled, as a trainer does."""
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    table = datasets.Dataset.from_dict({'input_ids': [[0] * size for size in sizes.tolist()]})
    packed = pack_dataset(table, BUDGET, 'bfd', {'batch_size': len(table)} if at_once else None)
    return list(map(np.array, packed.shuffle(seed=1)['seq_lengths']))


def describe(batches: Epoch) -> list[str]:
    sums = np.array([[batch.sum(), (batch**2).sum()] for batch in batches] + [[0, 0]] * (-len(batches) % WORLD))
    waits = 1 - sums.sum(0) / (WORLD * sums.reshape(-1, WORLD, 2).max(1).sum(0))
    fill = sums[:, 0].sum() / (BUDGET * len(batches))
    return [str(len(batches)), *(f'{share:.1%}' for share in (fill, *waits))]


def packing(repeats: int) -> None:
    sizes = np.tile(reference_dataset(bucketdata, ewt()).build(BUDGET).sizes, 10).astype(np.int64)
    epochs = {'bucketdata': ours(sizes), 'TRL': trl(sizes, False), 'TRL, all at once': trl(sizes, True)}
    served = {name: np.bincount(np.concatenate(batches)) for name, batches in epochs.items()}
    require_agreement({name: [{'check': digest([counts.tobytes()])}] for name, counts in served.items()})
    header = ['', 'batches', 'budget filled', 'wait, tokens', 'wait, ΣL²']
    rows = ([name, *describe(batches)] for name, batches in epochs.items())
    print_table(f'Ten copies of EWT train, packed, {WORLD} ranks', header, rows)
