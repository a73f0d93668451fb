"""A large cached build keeps its buckets and layouts in the cache."""

import pickle

import pytest

from bucketdata import CacheError
from bucketdata.cli.main import main
from tests.helpers import Child, epoch, reference

SETTINGS = [
    {'n_buckets': 4, 'shuffle': True},
    {'n_buckets': 4, 'shuffle': True, 'seed': 2},
    {'n_buckets': 3, 'shuffle': True},
    {'n_buckets': 4},
    {'n_buckets': 4, 'shuffle': True, 'rank': 1, 'world_size': 3, 'accumulate': 2},
    {'n_buckets': 4, 'shuffle': True, 'size_by': 'chars'},
    {'packed': True, 'shuffle': True},
    {'packed': True},
]


@pytest.fixture(autouse=True)
def any_build_is_large(monkeypatch):
    monkeypatch.setattr('bucketdata.building.kept_plans._FEWEST_SENTENCES', 1)


def two_epochs(dataset, **settings):
    loader = dataset.build(400, **settings).loader
    return epoch(loader), epoch(loader), loader.state_dict()


def forbid_planning(monkeypatch):
    for name in ('building.build.bucket_by_size', 'sampling.planner.Planner._new_layout'):
        monkeypatch.setattr(f'bucketdata.{name}', None)


def test_a_later_run_plans_nothing_and_serves_what_memory_does(sample, monkeypatch):
    def served(**options):
        whole = reference(sample, **options)
        views = [whole.select(range(100)), whole.select(range(100, 200))]
        return [two_epochs(whole, **each) for each in SETTINGS] + [two_epochs(view, shuffle=True) for view in views]

    expected = served()
    assert served(cache=True) == expected
    forbid_planning(monkeypatch)
    assert served(cache=True) == expected


def test_ranks_that_start_at_once_share_one_layout(sample):
    def rank(number, cache=True):
        return two_epochs(reference(sample, cache=cache), shuffle=True, rank=number, world_size=2)

    children = [Child(rank, number) for number in range(2)]
    assert [child.result() for child in children] == [rank(number, False) for number in range(2)]
    assert len(list(sample.parent.glob('.bucketdata/plan-layout-*'))) == 1


def test_resuming_on_other_ranks_from_a_pickled_dataset(sample):
    def rest(**options):
        loader = reference(sample, **options).build(400, 4, True, rank=0, world_size=2).loader
        next(iter(loader))
        resumed = pickle.loads(pickle.dumps(reference(sample, **options).build(400, 4, True).loader))
        resumed.load_state_dict(loader.state_dict())
        return epoch(resumed)

    assert rest(cache=True) == rest()


def test_a_cache_that_takes_no_more_still_serves(sample, monkeypatch):
    def full(*_):
        raise OSError(28, 'No space left on device')

    reference(sample, cache=True).build(99)
    monkeypatch.setattr('bucketdata.cache.stage.write_shard', full)
    assert two_epochs(reference(sample, cache=True), **SETTINGS[0]) == two_epochs(reference(sample), **SETTINGS[0])


def test_plans_are_verified_rebuilt_and_pruned_as_other_layers_are(sample):
    folder = sample.parent / '.bucketdata'
    dataset = reference(sample, cache=True)
    expected = two_epochs(dataset, **SETTINGS[0])
    (shard,) = folder.glob('plan-layout-*/*.pt')
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(CacheError, match='plan-layout'):
        dataset.verify()
    assert two_epochs(reference(sample, cache=True), **SETTINGS[0]) == expected
    assert main(['cache', 'prune', str(folder), '--all', '--yes']) == 0
    assert not list(folder.iterdir())
