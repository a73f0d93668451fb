import heapq
import random
from itertools import chain, islice

import numpy as np
import pytest

from bucketdata import Sampler
from tests.helpers import reference
from tests.sampling.test_sampler import samplers


def packed(sizes, batch_size, world_size=1, **options):
    return samplers(sizes, batch_size, world_size, 1, packed=True, **options)


@pytest.mark.parametrize('seed', range(40))
def test_sizes_are_dealt_as_if_one_by_one_longest_first_to_the_emptiest_batch(seed):
    rng = random.Random(seed)
    sizes = [rng.choice([rng.randint(1, 90), 7, 2]) for _ in range(rng.choice([5, 60, 900]))]
    batches = list(packed(sizes, rng.choice([100, 700]))[0])
    loads = [0] * len(batches)
    for size in sorted(sizes, reverse=True):
        heapq.heapreplace(loads, loads[0] + size)
    assert sorted(sum(sizes[i] for i in batch) for batch in batches) == sorted(loads)


@pytest.mark.parametrize(('size', 'per_batch'), [(34, 2), (51, 1), (26, 3), (25, 4)])
def test_sizes_that_fit_badly_get_the_fewest_batches(size, per_batch):
    assert len(packed([size] * 600, 100)[0]) == 600 // per_batch


@pytest.mark.parametrize('sizes', [list(range(100, 300)), [1, 2, 3, 50, 60] * 100], ids=['distinct', 'repeated'])
def test_every_batch_mixes_lengths_and_has_new_members_each_epoch(sizes):
    first, second = (packed(sizes, 3000, shuffle=True, seed=seed)[0] for seed in (1, 2))
    epochs = [set(map(frozenset, sampler)) for sampler in (first, first, second)]
    assert len(set().union(*epochs)) == sum(map(len, epochs))
    for batch in chain(*epochs):
        own = [sizes[i] for i in batch]
        assert min(own) <= np.percentile(sizes, 20) and max(own) >= np.percentile(sizes, 80)


def test_ten_copies_of_ewt_fill_the_budget_and_keep_eight_ranks_busy(ewt):
    sizes = np.tile(reference(ewt).build(5000).sizes, 10)
    ranks = [list(sampler) for sampler in packed(sizes, 5000, 8, shuffle=True)]
    for power, limit in ((1, 0.001), (2, 0.005)):
        costs = np.array([[(sizes[batch] ** power).sum() for batch in batches] for batches in ranks])
        assert 1 - costs.sum() / (8 * costs.max(axis=0).sum()) <= limit
    assert sizes.sum() / (5000 * costs.size) >= 0.98


def test_a_state_has_format_2_only_if_it_needs_it():
    def format_of(**options):
        (sampler,) = samplers([3] * 20, 9, n_buckets=1, **options)
        next(iter(sampler))
        return sampler.state_dict()['format']

    assert [format_of(), format_of(packed=True), format_of(accumulate=2)] == [1, 2, 2]


def test_another_plan_in_the_middle_of_a_step_begins_a_new_one_and_says_so(caplog):
    (before,), (same,), (other,) = (packed([3] * 60, budget, accumulate=3) for budget in (9, 9, 12))
    list(islice(before, 4))
    same.load_state_dict(before.state_dict())
    assert [batch.totals.ends for batch in islice(same, 3)] == [False, True, False] and not caplog.messages
    other.load_state_dict(before.state_dict())
    assert [batch.totals.ends for batch in islice(other, 3)] == [False, False, True]
    assert 'middle of a step' in caplog.text and '1 batch(es)' in caplog.text


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'buckets': {1.0: [0], 2.0: [1]}}, 'one bucket'),
        ({'sizes': None}, 'needs sizes'),
        ({'strict': False}, 'Leave strict=False out'),
        ({'pad_to_multiple_of': 16}, 'cannot exceed batch_size=9'),
        ({'accumulate': 0}, 'accumulate must be'),
    ],
)
def test_what_cannot_take_effect_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Sampler(**{'buckets': {0: range(2)}, 'batch_size': 9, 'sizes': [1, 2], 'packed': True, **options})
