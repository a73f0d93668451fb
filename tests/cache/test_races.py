"""Real processes that race, die, stall and fail while they build."""

import json
import logging
import os
import random
import resource
import signal
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import pytest

from bucketdata import CacheError, CoNLL, Dataset, Field, FormatError
from bucketdata.cache.layer import LAYER_NAME
from tests.helpers import FORK, Child, epoch, reference, reference_transform, wait_until, with_vocabs, write


class Gate:
    """A `fn` that logs each call, and holds the `stop_at`-th of a process until the file `open` exists."""

    cache_key = 'gate'

    def __init__(self, folder, stop_at=None, error=None):
        self.folder, self.stop_at, self.error, self.calls = folder, stop_at, error, 0

    def __call__(self, words):
        self.calls += 1
        with open(self.folder / 'calls', 'a') as file:
            file.write(f'{os.getpid()}\n')
        if self.calls == self.stop_at:
            (self.folder / f'held-{os.getpid()}').touch()
            wait_until((self.folder / 'open').exists, 100)
            if self.error:
                raise self.error
        return list(map(len, words))


def build(sample, stop_at=None, error=None, **options):
    handler = logging.FileHandler(sample.with_name('log'), delay=True)
    logger = logging.getLogger('bucketdata.cache')
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    try:
        field = Field('x', use_vocab=False, fn=Gate(sample.parent, stop_at, error))
        dataset = Dataset(CoNLL(FORM=field), sample, cache=True, **{'n_jobs': 1, **options})
        return epoch(dataset.build(500, chunk_size=50).loader)
    finally:
        logger.removeHandler(handler), logger.setLevel(logging.NOTSET), handler.close()


def held(sample, count=1):
    # In the NFS tests' guest, a Dask worker takes most of a minute to import torch.
    wait_until(lambda: len(list(sample.parent.glob('held-*'))) >= count, 150, pause=0.02)
    return [int(path.name[5:]) for path in sample.parent.glob('held-*')]


def waiters(sample, count):
    wait_until(lambda: sample.with_name('log').read_text().count('Waiting for process') >= count)


def n_calls(sample):
    return len(sample.with_name('calls').read_text().split())


def leftovers(folder):
    return [name for name in os.listdir(folder) if not LAYER_NAME.fullmatch(name) and 'source-' not in name]


def gone(pids):
    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(is_running, pids))


@pytest.fixture
def expected(sample):
    field = Field('x', use_vocab=False, fn=lambda words: list(map(len, words)))
    return epoch(Dataset(CoNLL(FORM=field), sample).build(500).loader)


def test_one_builds_and_the_others_wait(sample, expected):
    builder = Child(build, sample, 120)
    held(sample)
    others = [Child(build, sample) for _ in range(3)]
    waiters(sample, 3)
    sample.with_name('open').touch()
    assert [child.result() for child in (builder, *others)] == [expected] * 4
    assert (n_calls(sample), leftovers(sample.parent / '.bucketdata')) == (300, [])


@pytest.mark.parametrize('fate', ['killed', 'interrupted', 'killed on another host', 'stalled'])
def test_a_lost_builder_is_replaced_and_its_finished_work_kept(sample, expected, fate, monkeypatch):
    monkeypatch.setenv('BUCKETDATA_LEASE', '1000' if fate in ('killed', 'interrupted') else '1')
    builder = Child(build, sample, 120)
    (pid,) = held(sample)
    if fate == 'killed on another host':
        owner = next(sample.parent.rglob('owner.json'))
        write(owner, json.dumps({**json.loads(owner.read_text()), 'space': 'elsewhere'}))
    waiter = Child(build, sample)
    waiters(sample, 1)
    os.kill(pid, {'interrupted': signal.SIGINT, 'stalled': signal.SIGSTOP}.get(fate, signal.SIGKILL))
    assert waiter.result() == expected
    assert (n_calls(sample), leftovers(sample.parent / '.bucketdata')) == (120 + 200, [])
    if fate == 'stalled':
        sample.with_name('open').touch()
        os.kill(pid, signal.SIGCONT)
        assert builder.result() == expected
    builder.kill()


@pytest.mark.parametrize(('error', 'kind'), [(ValueError('bad word'), FormatError), (KeyError('bad word'), CacheError)])
def test_a_builders_error_reaches_those_who_wait_but_not_those_who_come_later(sample, expected, error, kind):
    builder = Child(build, sample, 120, error)
    held(sample)
    waiter = Child(build, sample)
    waiters(sample, 1)
    sample.with_name('open').touch()
    assert 'bad word' in str(builder.result())
    assert isinstance(result := waiter.result(), kind) and 'bad word' in str(result)
    assert (build(sample), leftovers(sample.parent / '.bucketdata')) == (expected, [])


@pytest.mark.parametrize('victim', ['worker', 'parent', 'ctrl-c'])
def test_a_pool_ends_promptly_with_nothing_published_and_no_process_left(sample, victim):
    builder = Child(lambda: build(sample, 20, n_jobs=2))
    workers = held(sample, 2)
    os.kill(
        workers[0] if victim == 'worker' else builder.process.pid,
        signal.SIGINT if victim == 'ctrl-c' else signal.SIGKILL,
    )
    if victim != 'parent':
        error = builder.result(20)
        assert isinstance(error, KeyboardInterrupt) if victim == 'ctrl-c' else 'worker died' in str(error)
    wait_until(lambda: gone(workers), 10)
    builder.kill()
    assert not list(sample.parent.glob('.bucketdata/ids-*/manifest.json'))


@pytest.mark.parametrize('n_jobs', [1, 2])
def test_a_full_disk_is_a_clear_error_with_nothing_left(sample, n_jobs, chunk_bytes):
    def with_small_quota():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        reference(sample, cache=True, n_jobs=n_jobs)

    chunk_bytes(40_000)
    error = Child(with_small_quota).result()
    assert isinstance(error, CacheError) and 'File too large' in str(error) and 'bin=' in str(error)
    assert not [
        path for path in sample.parent.rglob('*') if path.suffix in ('.pt', '.tmp') or path.name == 'manifest.json'
    ]
    assert len(reference(sample, cache=True)) == 300


@pytest.mark.slow
def test_survivors_of_random_kills_serve_what_an_uncached_run_does(sample, tmp_path, chunk_bytes):
    def serve(**options):
        transform = reference_transform()
        transform.CPOS.fn = lambda tags: tags[::-1]
        dataset = with_vocabs(Dataset(transform, sample, **options)).build(300, 4, True, chunk_size=60)
        if options:
            dataset.verify()
        return epoch(dataset.loader), list(dataset.words)

    chunk_bytes(20_000)
    expected, rng, kills, turn = serve(), random.Random(0), 0, 0
    while kills < 36:
        turn += 1
        folder = tmp_path / f'bin{turn}'
        racers = [Child(lambda f=folder, n=n: serve(cache=True, bin=f, n_jobs=1 + n % 2)) for n in range(6)]
        alive = {racer.process.pid: racer for racer in racers}
        deadline = time.monotonic() + 20
        while len(alive) > 2 and len(list(folder.glob('ids-*/manifest.json'))) < 5 and time.monotonic() < deadline:
            time.sleep(rng.uniform(0, 0.12))
            for path in folder.glob('*.build-*/owner.json'):
                try:
                    alive.pop(json.loads(path.read_text())['pid']).process.kill()
                except (OSError, KeyError):
                    continue
                kills += 1
                break
        assert [racer.result() for racer in alive.values()] == [expected] * len(alive)
        for racer in racers:
            racer.kill()
        assert (serve(cache=True, bin=folder), leftovers(folder)) == (expected, [])


def test_any_executor_can_take_the_pools_place(sample, expected, chunk_bytes):
    chunk_bytes(30_000)
    with ProcessPoolExecutor(2, FORK) as executor:
        assert build(sample, executor=executor) == expected
        field = Field('x', use_vocab=False, fn=lambda words: list(map(len, words)))
        assert epoch(Dataset(CoNLL(FORM=field), sample, executor=executor).build(500).loader) == expected
    assert str(os.getpid()) not in sample.with_name('calls').read_text().split()


@pytest.mark.slow
def test_a_dask_cluster_builds_the_cache_though_a_worker_is_killed(sample, expected, chunk_bytes, tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    from distributed import Client, LocalCluster

    from bucketdata.cli.main import main

    def kill_one():
        os.kill(held(sample)[0], signal.SIGKILL)
        sample.with_name('open').touch()

    chunk_bytes(30_000)
    settings = {'host': '127.0.0.1', 'dashboard_address': None, 'worker_dashboard_address': '127.0.0.1:0'}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, local_directory=tmp_path, **settings) as cluster,
        Client(cluster) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        killing = thread.submit(kill_one)
        assert build(sample, 20, executor=client.get_executor(pure=False)) == expected
        killing.result()
        assert (
            main(['binarize', str(sample), '--bin', str(tmp_path / 'cli'), '--scheduler', cluster.scheduler_address])
            == 0
        )
    assert n_calls(sample) > 300
    assert len(list(tmp_path.glob('cli/text-*/*.pt'))) > 3
