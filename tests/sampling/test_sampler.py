import random
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest

from bucketdata import Sampler, StateError, kmeans
from tests.helpers import reference, through_checkpoint


def samplers(sizes, batch_size, world_size=1, n_buckets=4, **options):
    buckets = dict(zip(*kmeans(sizes, n_buckets), strict=True))
    return [
        Sampler(buckets, batch_size, sizes=sizes, rank=r, world_size=world_size, **options) for r in range(world_size)
    ]


def random_case(seed):
    rng = random.Random(seed)
    sizes = [int(rng.lognormvariate(2, rng.choice([0.1, 1]))) for _ in range(rng.choice([1, 3, 40, 700]))]
    options = {
        'n_buckets': rng.choice([1, 3, 32]),
        'shuffle': rng.random() < 0.7,
        'even': rng.random() < 0.6,
        'seed': rng.randrange(9),
        'max_sentences': rng.choice([None, None, 1, 7]),
        'quadratic_length': rng.choice([None, None, 20]),
        'pad_to_multiple_of': rng.choice([None, None, 8]),
    }
    return sizes, rng.choice([1, 30, 200, 10**6]), options


def cost_of(sizes, options):
    multiple, quadratic = options['pad_to_multiple_of'] or 1, options['quadratic_length'] or np.inf
    if options['packed']:
        return max(-(-sum(sizes) // multiple) * multiple, sum(size + size**2 / quadratic for size in sizes) - 1e-9)
    length = -(-max(sizes) // multiple) * multiple
    return len(sizes) * (length + length**2 / quadratic)


@pytest.mark.parametrize(('packed', 'accumulate'), [(False, 1), (True, 1), (False, 3), (True, 2)])
@pytest.mark.parametrize('seed', range(128))
def test_plans_hold_the_cap_with_equal_steps_exact_len_and_each_sentence_once(seed, packed, accumulate):
    (sizes, budget, options), world_size = random_case(seed), seed % (5 if packed or accumulate > 1 else 64) + 1
    options |= {'packed': packed, 'accumulate': accumulate, **({'n_buckets': 1} if packed else {})}
    budget = max(budget, options['pad_to_multiple_of'] or 1) if packed else budget
    ranks = samplers(sizes, budget, world_size, **options)
    lengths = [len(sampler) for sampler in ranks]
    for _ in range(2):
        batches = [list(sampler) for sampler in ranks]
        assert list(map(len, batches)) == lengths == list(map(len, ranks))
        assert max(lengths) - min(lengths) <= (0 if options['even'] else 1)
        assert lengths[0] % accumulate == 0 or (not options['even'] and sum(lengths) == len(sizes))
        for batch in chain(*batches):
            assert cost_of([sizes[i] for i in batch], options) <= budget or len(batch) == 1
            assert len(batch) <= (options['max_sentences'] or len(sizes))
        seen = Counter(chain(*chain(*batches)))
        assert set(seen) == set(range(len(sizes)))
        assert seen.total() == max(len(sizes), sum(lengths))
        for first in range(0, max(lengths), accumulate):
            step = [own[first : first + accumulate] for own in batches if own[first:]]
            members = list(chain(*chain(*step)))
            assert {batch.totals[:2] for batch in chain(*step)} == {(sum(sizes[i] for i in members), len(members))}
            assert all([batch.totals.ends for batch in own] == [False] * (len(own) - 1) + [True] for own in step)


@pytest.mark.parametrize('seed', range(90))
def test_the_rest_of_an_epoch_survives_two_changes_of_world_size_and_budget(seed):
    rng = random.Random(seed)
    sizes, seen, state = [rng.randint(1, 30) for _ in range(900)], [], None
    options = {'shuffle': seed % 4 > 0, 'even': seed % 3 > 0, 'strict': seed % 5 > 0}
    for steps in (rng.randint(0, 3), rng.randint(1, 3), None):
        if seed >= 30:
            options |= {'n_buckets': 1, 'strict': True, 'packed': rng.random() < 0.7, 'accumulate': rng.randint(1, 4)}
        ranks = samplers(sizes, rng.randint(60, 200), rng.randint(1, 6), **options)
        for sampler in ranks:
            if state:
                sampler.load_state_dict(through_checkpoint(state))
            seen += chain(*islice(sampler, steps))
        state = ranks[0].state_dict()
        assert all(sampler.state_dict() == state for sampler in ranks)
    assert sorted(seen) == list(range(900))
    assert state['epoch'] == 2


@pytest.mark.parametrize('n_buckets', [1, 4])
def test_every_epoch_and_seed_has_batches_with_new_members(n_buckets):
    sizes = list(range(100, 300))
    first, second = (samplers(sizes, 3000, n_buckets=n_buckets, shuffle=True, seed=seed)[0] for seed in (1, 2))
    epochs = [set(map(frozenset, sampler)) for sampler in (first, first, second)]
    assert len(set().union(*epochs)) > 0.9 * sum(map(len, epochs))


def test_epochs_advance_with_each_pass_that_begins():
    (sampler,) = samplers([3] * 50, 9, shuffle=True)
    iter(sampler)
    assert sampler.epoch == 1
    first, second = list(sampler), list(sampler)
    next(iter(sampler))
    assert (sampler.epoch, first != second) == (4, True)
    sampler.sampler.set_epoch(2)
    assert list(sampler) == second


def test_a_state_at_an_epochs_end_goes_on_unless_that_epoch_is_asked_for():
    (sampler,) = samplers([3] * 9, 9, shuffle=True)
    list(islice(sampler, 3))
    state, second = sampler.state_dict(), list(sampler)
    sampler.load_state_dict(state)
    assert list(sampler) == second
    sampler.load_state_dict(state)
    sampler.set_epoch(1)
    assert (list(sampler), list(sampler)) == ([], second)


def test_unshuffled_order_is_by_bucket():
    assert list(samplers([90, 2, 90, 2, 2], 180, n_buckets=2, max_sentences=3)[0]) == [[1, 3, 4], [0, 2]]


def test_the_average_rule_holds_without_sizes_or_strictness():
    buckets = {2.0: list(range(10)), 50.0: [10, 11], 4.0: [12]}
    expected = [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9], [10], [11], [12]]
    assert (
        list(Sampler(buckets, 7)) == list(Sampler(buckets, 7, sizes=[2] * 10 + [50, 50, 4], strict=False)) == expected
    )


def test_oversize_and_repeated_sentences_are_reported_once(caplog):
    sampler = Sampler({5.0: [0, 1]}, 4, sizes=[1, 9], rank=2, world_size=3)
    assert len(list(sampler)) == len(list(sampler)) == 1
    assert [message[:24] for message in caplog.messages] == ['1 sentence(s) exceed bat', 'There are too few senten']


def test_all_ranks_interleaves_the_ranks():
    ranks = samplers(list(range(1, 60)), 100, 3, shuffle=True)
    joined = ranks[0].all_ranks()
    assert len(joined) == 3 * len(ranks[0])
    assert list(joined) == list(chain(*zip(*ranks, strict=True)))


def test_rank_comes_from_the_arguments_then_the_launcher(monkeypatch):
    def place(**options):
        sampler = Sampler({1.0: [0]}, 1, **options)
        return sampler.rank, sampler.world_size

    assert place(distributed=True) == (0, 1)
    monkeypatch.setenv('RANK', '2')
    monkeypatch.setenv('WORLD_SIZE', '4')
    assert (place(distributed=True), place(), place(distributed=True, rank=1, world_size=2)) == ((2, 4), (0, 1), (1, 2))
    for options in ({'rank': 2, 'world_size': 2}, {'world_size': 2}):
        with pytest.raises(ValueError, match='world_size'):
            place(**options)


def test_foreign_state_is_refused_with_both_sides():
    sampler, other = samplers([1, 2, 3], 9)[0], samplers([1, 2], 9)[0]
    with pytest.raises(StateError, match=r"(?s)'sentences': 2.*'sentences': 3"):
        sampler.load_state_dict(other.state_dict())
    with pytest.raises(StateError, match='Upgrade'):
        sampler.load_state_dict({**sampler.state_dict(), 'format': 4})
    with pytest.raises(StateError, match='state_dict'):
        sampler.load_state_dict({})


def shapes(sizes, batches):
    return np.array([[len(batch), sizes[batch].max()] for batch in batches]).T


def test_batches_on_ewt_are_few_and_tight(ewt):
    sizes = np.array(reference(ewt).build(5000).sizes)
    rows, lengths = shapes(sizes, samplers(sizes, 5000, n_buckets=32, shuffle=True)[0])
    assert (rows * lengths).max() <= 5000
    assert len(rows) <= 54
    assert 1 - sizes.sum() / (rows * lengths).sum() <= 0.04
    assert len(samplers(sizes, 5000, n_buckets=1, shuffle=True)[0]) <= 175

    sizes = np.tile(sizes, 10)
    rows, lengths = np.stack([shapes(sizes, s) for s in samplers(sizes, 5000, 8, n_buckets=32, shuffle=True)], axis=1)
    for cost, limit in ((rows * lengths, 0.015), (rows * lengths**2, 0.06)):
        assert 1 - cost.sum() / (8 * cost.max(axis=0).sum()) <= limit
    assert 1 - sizes.sum() / (rows * lengths).sum() <= 0.033
    assert sizes.sum() / (5000 * rows.size) >= 0.93


def test_working_in_blocks_changes_no_resumed_plan(monkeypatch):
    sizes = np.random.RandomState(0).randint(1, 40, 500)

    def resumed():
        buckets = dict(zip(*kmeans(sizes, 5), strict=True))
        first, second = (Sampler(buckets, 90, True, sizes=sizes, rank=1, world_size=n) for n in (3, 2))
        next(iter(first))
        second.load_state_dict(state := first.state_dict())
        return state, [(list(step), step.totals.tokens) for step in second]

    expected = resumed()
    for name in ('arrays.ragged.BLOCK', 'sampling.planner.BLOCK', 'sampling.planner._SORTED_AT_ONCE'):
        monkeypatch.setattr(f'bucketdata.{name}', 7)
    monkeypatch.setattr('bucketdata.sampling.plan._BATCHES_AT_ONCE', 2)
    assert resumed() == expected


def test_a_rank_without_any_batch_is_reported_once(caplog):
    sampler = Sampler({2: [0, 1, 2]}, 9, sizes=[2, 2, 2], even=False, rank=0, world_size=2)
    assert list(sampler) == list(sampler) == [[0, 1, 2]] and caplog.text.count('rank(s) [1] of 2 get no batch') == 1
    assert list(Sampler({2: [0, 1, 2]}, 4, sizes=[2, 2, 2], even=False, rank=0, world_size=2))
    assert caplog.text.count('get no batch') == 1
