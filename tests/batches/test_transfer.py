import contextlib
import gc
import threading
import time
from collections import Counter, namedtuple
from dataclasses import dataclass

import pytest
import torch

from bucketdata import BatchOp, Pipeline, PrefetchDataLoader, SentenceOp, Sometimes, StateError, WordDropout
from bucketdata.batches.device import CudaTransfer, _side_stream, map_tensors
from bucketdata.loading.prefetch import prefetched
from tests.helpers import Child, epoch, reference

Pair = namedtuple('Pair', 'left right')


@dataclass(frozen=True)
class Record:
    value: torch.Tensor


class Movable:
    def __init__(self, value):
        self.value = value

    def to(self, device):
        return Movable(self.value.to(device))


def tensors_in(item):
    found = []
    map_tensors(item, lambda tensor: found.append(tensor) or tensor, lambda other: found.append(other.value))
    return found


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


@pytest.fixture
def calls(monkeypatch):
    """Stands in for CUDA's streams, and records whether each call was on the main thread, and on which stream."""
    calls, current, to = [], threading.local(), torch.Tensor.to

    def note(*call):
        calls.append((threading.current_thread() is threading.main_thread(), *call))

    class Stream:
        def __init__(self, device=None, name='side'):
            self.name = name

        def wait_event(self, event):
            note('wait', self.name, event.number)

        def wait_stream(self, stream):
            note('wait', self.name, stream.name)

    class Event:
        def record(self, stream):
            self.number = getattr(current, 'number', None)
            note('record', stream.name, self.number)

    @contextlib.contextmanager
    def on_stream(stream):
        before, current.stream = current_stream(), stream
        yield
        current.stream = before

    def current_stream(device=None):
        return getattr(current, 'stream', default)

    def spy(tensor, target, non_blocking=False):
        if isinstance(target, torch.device):
            current.number = tensor.sum().item()
            note('copy', current_stream().name, current.number, non_blocking)
        return to(tensor, target)

    default = Stream(name='default')
    stand_ins = {'Stream': Stream, 'Event': Event, 'stream': on_stream, 'current_stream': current_stream}
    for name, stand_in in {**stand_ins, 'device': lambda device: contextlib.nullcontext()}.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch.Tensor, 'to', spy)
    monkeypatch.setattr(
        torch.Tensor, 'record_stream', lambda tensor, stream: note('keep', stream.name, tensor.sum().item())
    )
    with on_stream(Stream(name='compute')):
        yield calls
    _side_stream.cache_clear()


def through_cuda(items, depth=2):
    return prefetched(iter(items), lambda item: item, depth, CudaTransfer(torch.device('cpu'), pin=False))


def test_stream_calls_come_in_the_right_order_on_the_right_threads(calls):
    for item in through_cuda(map(torch.tensor, range(4))):
        calls.append((True, 'use', 'compute', item.item()))
    for n in range(4):
        assert [call for call in calls if call[3] == n] == [
            (False, 'copy', 'side', n, True),
            (False, 'record', 'side', n),
            (True, 'wait', 'compute', n),
            (True, 'keep', 'compute', n),
            (True, 'use', 'compute', n),
        ]


@pytest.mark.parametrize('depth', [0, 2])
def test_a_users_code_and_sparse_tensors_stay_on_the_consumers_stream(calls, depth):
    def items():
        calls.append((None, 'copy', torch.cuda.current_stream().name, 'made', False))
        yield [Movable(torch.tensor(1)), torch.eye(2).to_sparse(), torch.tensor(3)]

    batches = through_cuda(items(), depth)
    with torch.cuda.stream(torch.cuda.Stream(name='other')):
        list(batches)
    assert [call[2:4] for call in calls if call[1] == 'copy'] == [
        ('compute', 'made'),
        ('compute', 1),
        ('compute', 2),
        ('side', 3),
    ]
    assert [call[1:] for call in calls[-3:]] == [
        ('wait', 'other', 3),
        ('wait', 'other', 'compute'),
        ('keep', 'other', 3),
    ]


def test_memory_that_the_user_pinned_is_copied_before_the_next_item_is_made(calls, monkeypatch):
    monkeypatch.setattr(torch.Tensor, 'is_pinned', lambda tensor: tensor.item() == 1)
    list(through_cuda(map(torch.tensor, range(2))))
    assert [call[2:] for call in calls if call[1] == 'copy'] == [('side', 0, True), ('side', 1, False)]


def test_copies_to_other_devices_block(calls):
    next(iter(reference().build(300, device='meta').loader))
    assert {call[4] for call in calls} == {False}


def test_the_users_own_items_stay_where_they_are(calls, monkeypatch):
    from transformers import BatchEncoding

    class InPlace(Movable):
        def to(self, device):
            self.value = self.value.to(device)

    items = [BatchEncoding({'ids': torch.tensor(1)}), InPlace(torch.tensor(2))]
    moved = list(PrefetchDataLoader(items, device='meta'))
    assert (items[0]['ids'].is_cpu, items[1].value.is_cpu, moved[0]['ids'].is_meta, moved[1].value.is_meta) == (
        True,
    ) * 4
    calls.clear()
    assert type(next(through_cuda(items))) is BatchEncoding and calls[0][1:] == ('copy', 'side', 1, True)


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
@pytest.mark.parametrize('waits', [True, False])
def test_the_consumer_waits_for_a_slow_side_stream(waits, monkeypatch):
    """Every copy here is non-blocking, so only the event orders it. Without that, the values must be wrong."""

    def items():
        for number in range(1, 31):
            with torch.cuda.stream(_side_stream(torch.device('cuda', torch.cuda.current_device()))):
                torch.cuda._sleep(50_000_000)
            yield torch.full((3,), number + 100 * waits)

    if not waits:
        monkeypatch.setattr(torch.cuda.Stream, 'wait_event', lambda stream, event: None)
    seen = [item.clone() for item in PrefetchDataLoader(items())]
    torch.cuda.synchronize()
    assert ([item.tolist() for item in seen] == [[number + 100 * waits] * 3 for number in range(1, 31)]) == waits


@pytest.mark.gpu
def test_flatten_and_sparse_tensors_on_the_device():
    batch = next(iter(reference().build(300, 4).loader))
    torch.cuda.set_sync_debug_mode('error')
    try:
        flat = batch.flatten('chars')
    finally:
        torch.cuda.set_sync_debug_mode('default')
    assert all(a.cpu().equal(b) for a, b in zip(flat, batch.to('cpu').flatten('chars'), strict=True))
    assert next(iter(PrefetchDataLoader([torch.eye(2).to_sparse()]))).to_dense().tolist() == [[1, 0], [0, 1]]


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


def sent(data, **options):
    """The batches of a loader that takes the CPU for a CUDA device."""
    loader = data.build(300, **options).loader
    loader._begin = lambda: (data.transform.flattened_fields, CudaTransfer(torch.device('cpu'), pin=False))
    return loader


@pytest.mark.parametrize('options', [{'prefetch': 0}, {}, {'packed': True, 'pad_to_multiple_of': 64}, {'n_workers': 1}])
def test_a_batch_goes_as_one_block_and_is_widened_after_the_copy(calls, options, monkeypatch):
    data = reference()
    expected = [[(t.dtype, t.tolist()) for t in tensors_in(batch)] for batch in data.build(300, **options).loader]
    # Here a tensor that has arrived is still on the CPU, and would be sent again.
    if 'n_workers' not in options:
        monkeypatch.setattr(CudaTransfer, '_add_to_parcel', lambda transfer, tensor: tensor)
    calls.clear()
    batches = list(sent(data, **options))
    assert [[(t.dtype, t.tolist()) for t in tensors_in(batch)] for batch in batches] == expected
    counts = Counter(call[1:3] for call in calls)
    assert counts['copy', 'side'] == counts['record', 'side'] == counts['wait', 'compute'] <= len(batches)
    assert counts['keep', 'compute'] == sum(map(len, expected)) and not counts['copy', 'compute']


def longer(sentence):
    sentence.chars = [f'{word}s' for word in sentence.chars]


@pytest.mark.parametrize('options', [{}, {'n_workers': 1}, {'ops': [SentenceOp(longer)], 'pad_to_multiple_of': 8}])
def test_flatten_reads_nothing_from_the_device(options):
    """A tensor on `meta` raises where one on CUDA would make the host wait."""
    data = reference()
    on_cpu, on_meta = (
        Pipeline(data, batch_size=300, device=d, **options).get_results(num_steps=4) for d in ('cpu', 'meta')
    )
    for host, device in zip(on_cpu, on_meta, strict=True):
        assert [each.shape for each in host.flatten('chars')] == [
            each.shape for each in device.to('meta').flatten('chars')
        ]
    device.fields['chars'][:, 1:] = 0
    with pytest.raises(RuntimeError, match='meta'):
        device.flatten('chars')


@pytest.mark.parametrize('options', [{'prefetch': 0}, {'n_workers': 1}])
def test_a_default_device_changes_nothing(sample, mode, options):
    def run():
        data = reference(sample, **mode)
        ops = [Sometimes(SentenceOp(longer)), WordDropout(data.transform.FORM[0], 0.5)]
        with Pipeline(data, batch_size=300, pad_to_multiple_of=4, ops=ops, **options)('train') as loader:
            return epoch(loader)

    with torch.device('meta'):
        found = run()
    assert found == run()


def test_building_does_not_ask_for_cuda(sample, mode, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, 'is_built', lambda: True)
    monkeypatch.setattr(torch.cuda, 'is_available', None)
    assert all(len(reference(sample, **mode).build(300, device=device).loader) for device in (None, 'cuda'))


@pytest.mark.parametrize('wrap', [lambda loader: loader, lambda loader: (item for item in loader)])
def test_accelerates_optimizer_steps_stay_where_they_are(wrap):
    def steps(prefetch):
        from accelerate import Accelerator

        accelerator = Accelerator(gradient_accumulation_steps=4, cpu=True)
        model, found = accelerator.prepare(torch.nn.Linear(1, 1)), []
        for item in prefetch(wrap(accelerator.prepare(torch.utils.data.DataLoader(range(10))))):
            time.sleep(0.01)
            with accelerator.accumulate(model):
                found += item.tolist() * accelerator.sync_gradients
        return found

    assert steps(PrefetchDataLoader) == steps(iter) == [3, 7, 9]


@pytest.mark.parametrize('options', [{}, {'n_workers': 1, 'prefetch': 0}, {'n_workers': 1, 'persistent_workers': True}])
def test_a_child_forked_in_mid_pass_gets_an_error_and_can_begin_its_own(options):
    def in_child():
        with pytest.raises(StateError, match='forked'):
            next(batches)
        loader.load_state_dict(loader.state_dict())
        rest = epoch(loader)
        loader.close()
        return rest

    loader = reference().build(300, 4, **options).loader
    next(batches := iter(loader))
    assert Child(in_child).result() == epoch(batches)
    loader.close()


def test_a_forked_child_may_start_workers_at_the_address_of_an_inherited_pass():
    def in_child():
        with pytest.raises(StateError, match='forked'):
            next(batches)
        return torch._C._set_worker_pids(address, ())

    def torchs_passes():
        return {id(each) for each in gc.get_objects() if type(each).__name__ == '_MultiProcessingDataLoaderIter'}

    gc.collect()
    others = torchs_passes()
    next(batches := iter(reference().build(300, 4, n_workers=1, prefetch=0).loader))
    (address,) = torchs_passes() - others
    assert Child(in_child).result() is None


@pytest.mark.parametrize('is_in_use', [False, True])
def test_a_loader_for_the_cpu_pins_only_where_cuda_is_in_use_already(is_in_use, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, 'is_available', lambda: asked.append('driver') or False)
    monkeypatch.setattr(torch.cuda, 'is_initialized', lambda: is_in_use)
    monkeypatch.setattr(torch.Tensor, 'pin_memory', lambda tensor: asked.append('pin') or tensor)
    for loader in (reference().build(999, device='cpu').loader, PrefetchDataLoader([torch.ones(1)], device='cpu')):
        asked.clear()
        assert list(loader) and set(asked) == ({'pin'} if is_in_use else set())
