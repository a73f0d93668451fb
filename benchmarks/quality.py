"""How full, how padded and how balanced the batches are, against other samplers. Nothing here is timed."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from unittest import mock

import numpy as np
import torch

import bucketdata
from benchmarks.harness import ewt
from benchmarks.tables import print_table
from benchmarks.workload import BUDGET, N_BUCKETS, reference_dataset

# For each rank, its batches.
Epoch = list[list[list[int]]]


def ours(sizes: np.ndarray, world: int) -> Epoch:
    buckets = dict(zip(*bucketdata.kmeans(sizes, N_BUCKETS), strict=True))
    return [
        list(bucketdata.Sampler(buckets, BUDGET, True, sizes=sizes, rank=r, world_size=world)) for r in range(world)
    ]


def supar(sizes: np.ndarray, world: int) -> Epoch:
    from supar.utils import data

    torch.manual_seed(1)
    buckets, ranks = dict(zip(*data.kmeans(sizes.tolist(), N_BUCKETS), strict=True)), []
    for rank in range(world):
        with mock.patch.multiple(data.dist, get_rank=lambda rank=rank: rank, get_world_size=lambda: world):
            ranks.append(list(data.Sampler(buckets, BUDGET, True, True)))
    return ranks


def lhotse(sizes: np.ndarray, world: int) -> Epoch:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet.from_cuts(MonoCut(str(i), 0, float(size), 0) for i, size in enumerate(sizes))
    options = {'max_duration': BUDGET, 'num_buckets': N_BUCKETS, 'shuffle': True, 'buffer_size': len(sizes), 'seed': 1}
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')
        samplers = (DynamicBucketingSampler(cuts, **options, rank=rank, world_size=world) for rank in range(world))
        return [[[int(cut.id.partition('_')[0]) for cut in batch] for batch in sampler] for sampler in samplers]


def transformers(sizes: np.ndarray, world: int) -> Epoch:
    """It takes a number of sentences, so it is given the number that fills the budget on average."""
    from transformers.trainer_pt_utils import DistributedLengthGroupedSampler

    rows = round(BUDGET / sizes.mean())
    samplers = (
        DistributedLengthGroupedSampler(rows, None, world, rank, lengths=sizes.tolist()) for rank in range(world)
    )
    return [list(torch.utils.data.BatchSampler(sampler, rows, False)) for sampler in samplers]


def describe(plan: Callable[[np.ndarray, int], Epoch], sizes: np.ndarray, world: int) -> list[str]:
    ranks = plan(sizes, world)
    served = np.concatenate([batch for batches in ranks for batch in batches])
    rows, lengths = np.array([[(len(batch), sizes[batch].max()) for batch in batches] for batches in ranks]).T
    padded, distinct = rows * lengths, len(np.unique(served))
    waits = [f'{1 - cost.sum() / (world * cost.max(axis=1).sum()):.1%}' for cost in (padded, padded * lengths)]
    return [
        f'{rows.size}',
        f'{padded.max():,}',
        f'{1 - sizes[served].sum() / padded.sum():.1%}',
        f'{sizes[served].sum() / (BUDGET * rows.size):.1%}',
        *waits,
        f'{len(served) - distinct:,}',
        f'{len(sizes) - distinct:,}',
    ]


def quality(repeats: int) -> None:
    sizes = np.array(reference_dataset(bucketdata, ewt()).build(BUDGET).sizes)
    plans = {'bucketdata': ours, 'SuPar 1.1.4': supar, 'Lhotse': lhotse, 'transformers': transformers}
    header = ['', 'batches', 'largest', 'padding', 'budget filled']
    header += ['wait, rows × L', 'wait, rows × L²', 'repeated', 'dropped']
    rows = ([name, *describe(plan, np.tile(sizes, 10), 8)] for name, plan in plans.items())
    print_table('Ten copies of EWT train, 8 ranks', header, rows)
