import contextlib
import gc
import threading
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch

from bucketdata import Batch, BatchOp, Pipeline, PrefetchDataLoader
from bucketdata.loading.batch import compose_fields, selection_of
from bucketdata.loading.device import CudaTransfer, tensors_in
from bucketdata.loading.prefetch import prefetched
from tests.helpers import epoch, reference

Pair = namedtuple('Pair', 'left right')


@dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Movable:
    def __init__(self, value):
        self.value = value

    def to(self, device):
        return Movable(self.value.to(device))


def nested(number):
    one = torch.full((3,), number)
    return {'a': one, 'b': [one, (one, 'text')], 'c': Pair(one, 1), 'd': Record(one), 'e': Movable(one)}


def test_any_kind_of_item_is_moved():
    loader = PrefetchDataLoader([nested(n) for n in range(5)], device='meta')
    for _ in range(2):
        items = list(loader)
        assert len(items) == len(loader) == 5
        assert [tensor.device.type for tensor in tensors_in(items[0])] == ['meta'] * 6
        assert (items[0]['b'][1][1], type(items[0]['c']), type(items[0]['d'])) == ('text', Pair, Record)


def test_a_foreign_loaders_error_comes_after_its_items():
    def items():
        yield 1
        raise OSError('disk')

    source = iter(PrefetchDataLoader(items()))
    assert next(source) == 1
    with pytest.raises(OSError, match='disk'):
        next(source)


def test_stream_calls_come_in_the_right_order_on_the_right_threads(monkeypatch):
    calls, current = [], threading.local()

    def note(*call):
        calls.append((threading.current_thread() is threading.main_thread(), *call))

    class Stream:
        def __init__(self, device=None, name='side'):
            self.name = name
            note('new stream', name)

        def wait_event(self, event):
            note('wait', self.name, event.number)

    class Event:
        def record(self, stream):
            self.number = current.number
            note('record', stream.name, self.number)

    @contextlib.contextmanager
    def on_stream(stream):
        current.stream = stream.name
        yield
        current.stream = None

    class Spy(torch.Tensor):
        def to(self, device, non_blocking):
            current.number = self.item()
            note('copy', current.stream, self.item(), non_blocking)
            return self

        def record_stream(self, stream):
            note('keep', stream.name, self.item())

    compute = Stream(name='compute')
    stand_ins = {'Stream': Stream, 'Event': Event, 'stream': on_stream, 'current_stream': lambda device: compute}
    for name, stand_in in {**stand_ins, 'device': lambda device: contextlib.nullcontext()}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    items = (torch.tensor(number).as_subclass(Spy) for number in range(4))
    for item in prefetched(items, lambda x: x, 2, CudaTransfer(torch.device('cpu'), pin=False)):
        note('use', 'compute', item.item())

    assert calls[:2] == [(True, 'new stream', 'compute'), (True, 'new stream', 'side')]
    for n in range(4):
        assert [call for call in calls[2:] if call[3] == n] == [
            (False, 'copy', 'side', n, True),
            (False, 'record', 'side', n),
            (True, 'wait', 'compute', n),
            (True, 'keep', 'compute', n),
            (True, 'use', 'compute', n),
        ]


def read_late(loader):
    """Each item's tensors as a busy compute stream sees them, long after the item was dropped."""
    copies = []
    for number, item in enumerate(loader):
        torch.cuda._sleep(3_000_000)
        tensors = list(tensors_in(item))
        assert all(tensor.is_cuda for tensor in tensors)
        copies.append([tensor.clone() for tensor in tensors])
        del item, tensors
        torch.full((1000 * (number % 7 + 1),), -1, device='cuda')
        torch.full((4000,), 255, dtype=torch.uint8).pin_memory()
    return [[tensor.tolist() for tensor in tensors] for tensors in copies]


@pytest.mark.gpu
@pytest.mark.parametrize('options', [{}, {'prefetch': 0}, {'n_workers': 2}, {'pin_memory': False}, {'ops': True}])
def test_batches_arrive_intact_while_the_compute_stream_is_busy(options):
    dataset = reference()
    expected = [[t.tolist() for t in tensors_in(b)] for b in dataset.build(60, 4, True, device='cpu').loader]
    if options.get('ops'):
        with Pipeline(dataset, batch_size=60, n_buckets=4, ops=[BatchOp(lambda batch: batch)])('train') as loader:
            assert read_late(loader) == expected
        return
    with torch.cuda.stream(torch.cuda.Stream()):
        assert read_late(dataset.build(60, 4, True, **options).loader) == expected


@pytest.mark.gpu
def test_the_consumer_waits_for_a_slow_side_stream():
    def items():
        for number in range(30):
            torch.cuda._sleep(20_000_000)
            yield nested(number)

    assert read_late(PrefetchDataLoader(items())) == [[[number] * 3] * 6 for number in range(30)]


@pytest.mark.gpu
def test_devices_and_memory():
    dataset = reference().build(300, 4)
    gc.collect()
    before = torch.cuda.memory_allocated()
    for batch in dataset.loader:
        assert batch.mask.is_cuda and batch.flatten('chars')[0].is_cuda and not batch.indices.is_cuda
        assert batch.shrink().compose(dataset.transform)[0].is_cuda
        break
    del batch
    assert torch.cuda.memory_allocated() == before
    on_device = epoch(dataset.loader)
    assert dataset.loader.costliest_batch()[0].is_cuda
    assert all(batch[0].is_pinned() for batch in dataset.build(300, 4, device='cpu').loader)
    assert epoch(dataset.loader) == on_device


def test_widening_after_the_copy_gives_what_widening_before_it_does(monkeypatch):
    monkeypatch.setattr(torch.cuda, 'Stream', lambda device: None)
    dataset = reference().build(300, 4)
    widen = CudaTransfer(torch.device('cpu'), pin=False).widen
    for batch in dataset.loader:
        twin = compose_fields(Batch(selection_of(batch)), dataset.transform.flattened_fields, widen)
        assert all(
            a.dtype == b.dtype and a.equal(b) for a, b in zip((*batch, batch.lens), (*twin, twin.lens), strict=True)
        )
