import gc
import multiprocessing
import random
import threading
import traceback
from itertools import islice

import numpy as np
import pytest
import torch

from bucketdata import Batch, DataLoader, PrefetchDataLoader, PrefetchGenerator, Sampler, StateError, collate_fn
from bucketdata.batches.device import Transfer
from tests.helpers import SAMPLE, check_resuming, epoch, reference, snapshot, wait_until, write


def helpers_alive():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith('bucketdata')]
    return threads + multiprocessing.active_children()


@pytest.fixture(
    params=[{'prefetch': 0}, {}, {'n_workers': 2, 'prefetch_factor': 3}], ids=['inline', 'thread', 'workers']
)
def serving(request):
    gc.collect()
    return request.param


def test_all_ways_of_serving_agree_and_predictions_reach_the_dataset(serving):
    dataset = reference()
    expected = [epoch(loader) for loader in [dataset.build(300, 4, True).loader] * 2]
    loader = dataset.build(300, 4, True, **serving).loader
    assert [epoch(loader), epoch(loader)] == expected
    assert (len(loader), loader.prefetch_factor) == (len(expected[0]), serving.get('prefetch_factor'))
    for batch in loader:
        batch.tags = [sentence.words for sentence in batch.sentences]
    assert dataset.tags == dataset.words


def test_resuming_is_exact_from_every_step(serving):
    dataset = reference()
    check_resuming(lambda: dataset.build(900, 3, True, rank=1, world_size=2, **serving).loader)


def test_state_moves_between_memory_and_cache_but_not_to_other_text(sample, chunk_bytes):
    loader = reference(sample).build(300, 4, True).loader
    next(iter(loader))
    chunk_bytes(10_000)
    cached = reference(sample, cache=True).build(300, 4, True).loader
    cached.load_state_dict(loader.state_dict())
    assert len(epoch(cached)) == len(cached) - 1
    write(sample, sample.read_bytes().replace(b'baker', b'maker'))
    with pytest.raises(StateError, match='other data'):
        reference(sample).build(300, 4, True).loader.load_state_dict(loader.state_dict())


def test_no_global_random_state_is_read_or_moved(serving):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    results = []
    for seed in (1, 2):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        before = states()
        results.append(epoch(reference().build(300, 4, True, **serving).loader))
        assert states() == before
    assert results[0] == results[1]


@pytest.mark.parametrize('options', [{}, {'n_workers': 1, 'persistent_workers': True}])
def test_a_pass_takes_epoch_and_mode_at_its_first_next_and_keeps_them(options):
    dataset = reference()
    dataset.transform.eval()
    loader = dataset.build(300, 4, True, **options).loader
    assert {len(batch.names) for batch in loader} == {3}
    batches = iter(loader)
    loader.set_epoch(7)
    dataset.transform.train()
    first = next(batches)
    dataset.transform.eval()
    served = [snapshot(batch) for batch in (first, *batches)]
    expected = reference().build(300, 4, True).loader
    expected.set_epoch(7)
    assert served == epoch(expected)
    loader.close()
    assert not helpers_alive()


def test_an_error_reaches_the_consumer_with_its_traceback(serving):
    def broken_compose(values):
        raise KeyError('broken')

    dataset = reference()
    dataset.transform.CPOS.compose = broken_compose
    batches = iter(dataset.build(300, **serving).loader)
    with pytest.raises(KeyError) as caught:
        next(batches)
    assert 'broken_compose' in ''.join(traceback.format_exception(caught.value))
    assert next(batches, 'exhausted') == 'exhausted'
    assert not helpers_alive()


def test_a_stop_iteration_in_a_hook_does_not_end_the_epoch_silently(serving):
    dataset = reference()
    dataset.transform.CPOS.compose = lambda values: next(iter(()))
    with pytest.raises(RuntimeError):
        list(dataset.build(300, **serving).loader)


def test_leaving_early_leaves_nothing_behind(serving):
    loader = reference().build(100, **serving).loader
    gc.disable()
    try:
        for _ in loader:
            assert helpers_alive() or serving == {'prefetch': 0}
            break
        assert not helpers_alive()
        assert sum(type(each) is Batch for each in gc.get_objects()) == 1
    finally:
        gc.enable()
    assert loader.state_dict()['legs'][0]['steps'] == 1
    batches = iter(loader)
    assert len(list(batches)) == len(loader)
    assert list(batches) == list(batches) == []


def test_the_thread_runs_exactly_prefetch_batches_ahead():
    dataset, composed = reference(), []
    dataset.transform.CPOS.compose = lambda values: composed.append(threading.current_thread())
    batches = iter(dataset.build(100, prefetch=3).loader)
    assert not composed
    next(batches)
    wait_until(lambda: len(composed) == 4)
    batches.close()
    assert len(composed) == 4
    assert all(thread.daemon and thread is not threading.current_thread() for thread in composed)


def test_the_costliest_batch_is_found_without_moving():
    loader = reference().build(300, 6, True).loader
    linear, quadratic = loader.costliest_batch(), loader.costliest_batch(quadratic=True)
    shapes = [batch[0].shape for batch in loader]
    assert linear[0].numel() == max(rows * length for rows, length in shapes)
    assert quadratic[0].numel() * quadratic[0].shape[1] == max(rows * length**2 for rows, length in shapes)
    assert loader.state_dict()['epoch'] == 2


@pytest.mark.parametrize('context', [None, 'fork', 'spawn'])
def test_a_stock_loader_gives_finished_batches(sample, context):
    dataset = reference(sample, cache=True)
    dataset.transform.CPOS.fn = lambda tags: tags[::-1]
    expected = epoch(dataset.build(300, 4, True).loader)
    workers = {'num_workers': 1, 'multiprocessing_context': context} if context else {}
    sampler = dataset.build(300, 4, True).loader.batch_sampler
    batches = list(torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=collate_fn, **workers))
    assert list(map(snapshot, batches)) == expected
    assert batches[0].sentences[0].transform is dataset.transform


def test_supars_way_of_wiring_the_parts_works():
    dataset = reference().build(300, 4)
    transform, buckets = dataset.transform, dataset.buckets
    ours = DataLoader(transform, dataset=dataset, batch_sampler=Sampler(buckets, 300), collate_fn=lambda x: Batch(x))
    stock = torch.utils.data.DataLoader(list(dataset), batch_sampler=Sampler(buckets, 300), collate_fn=Batch)
    generator = PrefetchGenerator(transform, stock)
    assert epoch(ours) == epoch(generator)
    assert next(generator, None) is None
    by_count = DataLoader(transform, dataset=reference(SAMPLE), batch_size=7)
    assert [len(batch) for batch in islice(by_count, 2)] == [7, 7]
    with pytest.raises(StateError, match='Sampler'):
        by_count.state_dict()


@pytest.mark.parametrize('options', [{}, {'n_workers': 1, 'persistent_workers': True}])
def test_a_peek_in_mid_epoch_spoils_neither_the_pass_nor_its_state(options):
    loader = reference().build(300, 4, True, **options).loader
    for step, _ in enumerate(loader, 1):
        state = loader.state_dict()
        assert (state['epoch'], state['legs'][0]['steps']) == (1, step)
        if step == 3:
            next(iter(loader))
    assert step == len(loader)
    loader.close()


def test_a_wrapper_around_our_loader_does_not_run_its_state_ahead():
    loader = reference().build(300, 4, True).loader
    for wrapper in (PrefetchDataLoader(loader), PrefetchGenerator(loader.transform, loader)):
        assert len(list(islice(wrapper, 3))) == loader.state_dict()['legs'][0]['steps'] == 3


def test_persistent_workers_of_a_stock_loader_follow_the_mode():
    dataset = reference().build(900)
    options = {'collate_fn': collate_fn, 'num_workers': 1, 'persistent_workers': True}
    stock = torch.utils.data.DataLoader(dataset, batch_sampler=dataset.loader.batch_sampler, **options)
    for training, n_fields in ((True, 5), (False, 3)):
        dataset.transform.train(training)
        assert {len(batch.names) for batch in stock} == {n_fields}


def test_every_batch_goes_through_the_thread_however_fast_the_loop(monkeypatch):
    threads, real = [], Batch.__init__
    monkeypatch.setattr(Batch, '__init__', lambda *args: threads.append(threading.current_thread()) or real(*args))
    loader = reference().build(60, 4, True).loader
    assert len(list(loader)) == len(threads) > 50
    assert {thread.name for thread in threads} == {'bucketdata-prefetch'}


@pytest.mark.parametrize('options', [{'n_buckets': 4}, {'pad_to_multiple_of': 8}, {'packed': True}], ids=str)
def test_batches_that_are_made_together_are_independent(options):
    data = reference()
    expected, found = epoch(data.build(60, shuffle=True, prefetch=0, **options).loader), []
    for batch in data.build(60, shuffle=True, **options).loader:
        found.append(snapshot(batch))
        for tensor in batch:
            assert tensor._base is None and tensor.is_contiguous()
            assert tensor.untyped_storage().nbytes() == 8 * tensor.numel()
            tensor.fill_(-1)
    assert found == expected


@pytest.mark.parametrize('n_workers', [0, 1])
def test_a_wrapper_reads_ahead_of_a_loader_that_has_no_thread(n_workers, monkeypatch):
    def send(transfer, make, real=Transfer.send):
        sent.append((transfer.device.type, threading.current_thread().name))
        return real(transfer, make)

    sent = []
    monkeypatch.setattr(Transfer, 'send', send)
    loader = reference().build(300, prefetch=0, n_workers=n_workers).loader
    batches = iter(PrefetchDataLoader(loader, 3, device='meta'))
    assert next(batches)[0].device.type == 'meta'
    wait_until(lambda: sent.count(('meta', 'bucketdata-prefetch')) > 1)
    assert loader.state_dict()['legs'][0]['steps'] == 1
    assert 1 + len(list(batches)) == len(loader)


def test_a_wrapper_says_when_it_cannot_read_ahead():
    class Own(DataLoader):
        def __iter__(self):
            return super().__iter__()

    data = reference()
    with pytest.warns(UserWarning, match='prefetch=4'):
        next(iter(PrefetchDataLoader(Own(data.transform, dataset=data, batch_size=2, prefetch=0))))
