import time

import pytest
import torch

from bucketdata import PrefetchDataLoader, find_optimal_num_workers, optimize_dataloader, profile_dataloader
from bucketdata.loading.profiling import LoaderProfile
from tests.helpers import epoch, reference


def test_profiling_reports_tokens_and_leaves_the_position():
    loader = reference().build(300, 4, True).loader
    next(iter(loader))
    state = loader.state_dict()
    profile = profile_dataloader(PrefetchDataLoader(loader), 5)
    assert (loader.state_dict(), loader.batch_sampler.epoch, profile.num_batches) == (state, 2, 5)
    batches = list(loader)[1:6]
    assert profile.padding == pytest.approx(1 - sum(b.lens.sum() for b in batches) / sum(b[0].numel() for b in batches))
    assert 'padding' in str(profile)


@pytest.mark.parametrize(('wait', 'verdict'), [(3, True), (0.01, False)])
def test_start_up_counts_apart_and_a_step_gives_a_verdict(monkeypatch, wait, verdict):
    now = [0.0]
    monkeypatch.setattr(time, 'perf_counter', lambda: now[0])

    def spend(seconds):
        now[0] += seconds

    def items():
        spend(100)
        while True:
            spend(wait)
            yield torch.ones(1)

    profile = profile_dataloader(items(), 4, step=lambda batch: spend(1))
    times = profile.startup_time, profile.avg_data_time, profile.avg_step_time, profile.batches_per_sec
    assert times == pytest.approx((100 + wait, wait, 1, 1 / (wait + 1)))
    assert (profile.data_is_bottleneck, profile.tokens_per_sec) == (verdict, None)


def test_profiling_a_stock_loader_leaves_its_next_order():
    loader = torch.utils.data.DataLoader(range(50), 5, shuffle=True)
    before = torch.get_rng_state()
    assert profile_dataloader(loader, 100).num_batches == 9
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(ValueError, match='no batches'):
        profile_dataloader([])


@pytest.mark.parametrize(('rates', 'best'), [({0: 100, 1: 104, 2: 108, 3: 90}, 0), ({0: 10, 1: 19, 2: 38, 3: 40}, 2)])
def test_fewer_workers_win_a_tie_within_the_usable_cpus(monkeypatch, rates, best):
    monkeypatch.setattr('bucketdata.loading.profiling.usable_cpus', lambda: 3)
    monkeypatch.setattr(
        'bucketdata.loading.profiling.profile_dataloader',
        lambda loader, *_: LoaderProfile(1, 0, 0, 0, 0, 0, rates[loader.num_workers], 0, 0),
    )
    assert find_optimal_num_workers(range(9), 2, max_workers=64) == best


def test_optimized_loaders_are_valid_and_serve_the_same():
    dataset = reference().build(300, 4, True)
    loaders = [optimize_dataloader(dataset, num_workers=n) for n in (None, 0, 1)]
    assert [(each.persistent_workers, each.prefetch_factor) for each in loaders[1:]] == [(False, None), (True, 2)]
    assert [epoch(loader) for loader in loaders] == [epoch(dataset.loader)] * 3
    assert [batch.tolist() for batch in optimize_dataloader(range(3), 2, num_workers=0)] == [[0, 1], [2]]
