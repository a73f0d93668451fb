"""The cache and the writer on two NFS clients that remember different things. It runs inside `tests/cluster/nfs`."""

import ctypes
import os
import shutil
import signal
import socket
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from bucketdata import CacheError, Columns, Dataset, Field, RawField, per_token
from bucketdata.cache.layer import LAYER_NAME
from tests.helpers import FORK, Child, wait_until

CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
MS_BIND = 0x1000
MS_REC_PRIVATE = 0x44000
N_SENTENCES = 60
# Half of what an NFS client would by default remember a folder for.
PROMPT_SECONDS = 15


def become(node, folder):
    """Make this process one on that node: it has its own name and boot id, and its own mount as /mnt/shared."""
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.unshare(CLONE_NEWNS | CLONE_NEWUTS) == 0
    assert libc.mount(None, b'/', None, MS_REC_PRIVATE, None) == 0
    Path(f'/run/boot-{node}').write_text(node)
    for source, target in ((f'/mnt/{node}', '/mnt/shared'), (f'/run/boot-{node}', '/proc/sys/kernel/random/boot_id')):
        assert libc.mount(source.encode(), target.encode(), None, MS_BIND, None) == 0
    socket.sethostname(node)
    os.chdir(f'/mnt/shared/{folder}')


class Nodes:
    """`local` is a folder off NFS, for a test's own signals. `disk` is the shared folder as the server has it."""

    def __init__(self):
        self.name = uuid.uuid4().hex
        self.local = Path('/run/tmp', self.name)
        self.disk = Path('/mnt/disk', self.name)
        self.local.mkdir()
        Path('/mnt/a', self.name).mkdir()

    def start(self, node, function, *arguments, **keywords):
        def run():
            become(node, self.name)
            return function(*arguments, **keywords)

        return Child(run)

    def run(self, node, function, *arguments, **keywords):
        return self.start(node, function, *arguments, **keywords).result(120)

    def leftovers(self):
        names = os.listdir(self.disk / '.bucketdata')
        return [name for name in names if not LAYER_NAME.fullmatch(name) and not name.startswith('source-')]


@pytest.fixture
def nodes():
    nodes = Nodes()
    assert nodes.run('a', write_corpus, 'old') is None
    return nodes


def text_of(word, tag='O'):
    return ''.join(f'{word}{number}\t{tag}\n\n' for number in range(N_SENTENCES))


def write_corpus(word, name='corpus.tsv'):
    Path(name).write_text(text_of(word))


def words_like(word):
    return [f'{word}{number}' for number in range(N_SENTENCES)]


def served(fn=None, name='corpus.tsv', **options):
    """The words as the cached ids give them."""
    field = Field('words', fn=fn, cache_key='v1')
    data = Dataset(Columns({0: field}), name, **{'cache': True, 'n_jobs': 1, **options})
    field.build(data)
    return [field.vocab[sentence.fields['words']][0] for sentence in data.build(99, chunk_size=10)]


class Hold:
    """A `fn` that notes each call, and waits at its 25th until the test lets it go on."""

    cache_key = 'hold'

    def __init__(self, folder, error=None):
        self.folder = folder
        self.error = error
        self.n_calls = 0

    def __call__(self, words):
        self.n_calls += 1
        with open(self.folder / 'calls', 'a') as file:
            file.write(f'{socket.gethostname()}\n')
        if self.n_calls == 25:
            (self.folder / 'held').touch()
            wait_until((self.folder / 'go').exists, 100)
            if self.error:
                raise self.error
        return list(map(len, words))


def lengths(fn):
    data = Dataset(Columns({0: Field('lengths', use_vocab=False, fn=fn)}), 'corpus.tsv', cache=True, n_jobs=1)
    return [sentence.fields['lengths'].item() for sentence in data.build(99, chunk_size=10)]


LENGTHS = list(map(len, words_like('old')))


def held_builder_and_waiters(nodes, error=None):
    """The waiters have looked for the layer for some seconds, so that their clients remember it as missing."""
    builder = nodes.start('a', lengths, Hold(nodes.local, error))
    wait_until((nodes.local / 'held').exists, 60)
    waiters = [nodes.start(node, lengths, Hold(nodes.local)) for node in 'bb']
    time.sleep(5)
    return builder, waiters


def callers(nodes):
    return (nodes.local / 'calls').read_text().split()


def test_one_node_builds_and_the_other_sees_the_layer_promptly(nodes):
    builder, waiters = held_builder_and_waiters(nodes)
    (nodes.local / 'go').touch()
    assert builder.result() == LENGTHS
    assert [waiter.result(PROMPT_SECONDS) for waiter in waiters] == [LENGTHS] * 2
    assert callers(nodes) == ['a'] * N_SENTENCES
    assert nodes.leftovers() == []


def test_jobs_that_start_at_once_on_both_nodes_get_the_same_ids(nodes):
    jobs = [nodes.start(node, served, per_token(str.upper)) for node in 'ababab']
    assert [job.result(120) for job in jobs] == [words_like('OLD')] * 6
    assert len(list(nodes.disk.glob('.bucketdata/*/manifest.json'))) == 3


def test_the_other_node_takes_over_from_a_killed_builder_and_keeps_its_work(nodes, monkeypatch):
    monkeypatch.setenv('BUCKETDATA_LEASE', '8')
    builder, waiters = held_builder_and_waiters(nodes)
    builder.kill()
    (nodes.local / 'go').touch()
    assert [waiter.result() for waiter in waiters] == [LENGTHS] * 2
    assert callers(nodes) == ['a'] * 25 + ['b'] * (N_SENTENCES - 20)
    assert nodes.leftovers() == []


def test_the_other_node_takes_over_promptly_from_an_interrupted_builder(nodes):
    builder, waiters = held_builder_and_waiters(nodes)
    os.kill(builder.process.pid, signal.SIGINT)
    assert isinstance(builder.result(), KeyboardInterrupt)
    (nodes.local / 'go').touch()
    assert [waiter.result(PROMPT_SECONDS) for waiter in waiters] == [LENGTHS] * 2


def test_a_builders_error_reaches_the_other_node_promptly(nodes):
    builder, waiters = held_builder_and_waiters(nodes, KeyError('bad word'))
    (nodes.local / 'go').touch()
    assert isinstance(builder.result(), KeyError)
    for error in (waiter.result(PROMPT_SECONDS) for waiter in waiters):
        assert isinstance(error, CacheError) and 'bad word' in str(error)


def rewrite_in_place():
    write_corpus('new')


def replace_and_keep_the_old_file():
    write_corpus('new', 'corpus.new')
    os.rename('corpus.tsv', 'corpus.bak')
    os.rename('corpus.new', 'corpus.tsv')


def remove_the_cache_and_rewrite():
    shutil.rmtree('.bucketdata', ignore_errors=True)
    write_corpus('new')


@pytest.mark.parametrize('cache', [False, True])
@pytest.mark.parametrize('change', [rewrite_in_place, replace_and_keep_the_old_file, remove_the_cache_and_rewrite])
def test_a_source_that_changed_on_the_other_node_is_read_anew(nodes, change, cache):
    assert [nodes.run('b', served, cache=cache) for _ in range(2)] == [words_like('old')] * 2
    nodes.run('a', change)
    assert nodes.run('b', served, cache=cache) == words_like('new')


@pytest.mark.parametrize('name', ['later.tsv', 'later/part/x.tsv'])
def test_a_source_that_was_missing_is_found_once_the_other_node_has_saved_it(nodes, name):
    assert isinstance(nodes.run('b', served, name=name), FileNotFoundError)
    nodes.run('a', lambda: Dataset(Columns({0: None}), 'corpus.tsv').save(name))
    assert nodes.run('b', served, name=name) == words_like('old')


def test_a_rebuild_on_one_node_is_served_on_the_other_and_spares_its_readers(nodes):
    class Cased:
        cache_key = 'the same for both'

        def __init__(self, method):
            self.method = method

        def __call__(self, words):
            return list(map(self.method, words))

    def read_across_the_rebuild():
        field = Field('words', fn=Cased(str.lower), cache_key='v1')
        data = Dataset(Columns({0: field}), 'corpus.tsv', cache=True)
        field.build(data)
        data.build(99)
        (nodes.local / 'held').touch()
        wait_until((nodes.local / 'go').exists, 100)
        data.verify()
        return [field.vocab[sentence.fields['words']][0] for sentence in data]

    reader = nodes.start('b', read_across_the_rebuild)
    wait_until((nodes.local / 'held').exists, 60)
    assert nodes.run('a', served, Cased(str.upper), binarize=True) == words_like('OLD')
    assert nodes.run('b', served, Cased(str.lower)) == words_like('OLD')
    (nodes.local / 'go').touch()
    assert reader.result() == words_like('old')


def test_an_executors_workers_on_the_other_node_build_the_cache_of_the_present_source(nodes, chunk_bytes):
    def with_workers_on_b():
        with ProcessPoolExecutor(2, FORK, become, ('b', nodes.name)) as executor:
            return served(lambda words: words[::-1], executor=executor)

    chunk_bytes(100)
    assert nodes.run('a', with_workers_on_b) == words_like('old')
    assert nodes.run('b', lambda: Path('corpus.tsv').read_text()) == text_of('old')
    nodes.run('a', replace_and_keep_the_old_file)
    assert nodes.run('a', with_workers_on_b) == words_like('new')
    assert nodes.leftovers() == []


def test_workers_on_both_nodes_write_the_pieces_of_one_shard(nodes, monkeypatch):
    words = [f'w{number % 997}' for number in range(30_000)]

    def served_by_both(**options):
        field = Field('words')
        data = Dataset(Columns({0: field}), 'long.tsv', cache=True, **options)
        field.build(data)
        data.build(999).verify()
        return [word for sentence in data for word in field.vocab[sentence.fields['words']]]

    def with_workers_on_both():
        Path('long.tsv').write_text(''.join(word + '\tO\n' + '\n' * (n % 100 == 99) for n, word in enumerate(words)))
        with ProcessPoolExecutor(1, FORK) as here, ProcessPoolExecutor(1, FORK, become, ('b', nodes.name)) as there:
            pools = cycle([here, there])
            return served_by_both(executor=SimpleNamespace(submit=lambda *task: next(pools).submit(*task)))

    for name in ('digests.PIECE_BYTES', 'digests._BYTES_PER_TASK', 'spool.PIECE_BYTES'):
        monkeypatch.setattr(f'bucketdata.cache.{name}', 8192)
    assert nodes.run('a', with_workers_on_both) == words
    assert nodes.run('b', served_by_both) == words
    assert nodes.leftovers() == []


def predict(rank, tag, store=None, delay=0.0):
    """Returns the output as this rank sees it on leaving the block, if it does."""
    os.environ.update(SLURM_JOB_ID='1', SLURM_STEP_ID=tag, SLURM_STEP_NUM_TASKS='2', SLURM_PROCID=str(rank))
    if store:
        os.environ['GLOO_SOCKET_IFNAME'] = 'lo'
        dist.init_process_group('gloo', f'file://{store}', rank=rank, world_size=2)
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), 'corpus.tsv', cache=True)
    output = Path('out.tsv')
    with data.build(10, distributed=True, even=False).writer(output) as writer:
        for batch in data.loader:
            batch.tags = [[tag]] * len(batch)
            writer.write(batch)
        time.sleep(delay)
        output.exists()  # The client now remembers the answer.
    return output.read_text() if output.exists() else None


@pytest.mark.parametrize('delays', [(3, 0), (0, 3)])
def test_in_a_group_each_rank_reads_the_new_file_as_it_leaves_the_block(nodes, delays):
    for tag in ('FIRST', 'SECOND'):
        store = nodes.local / tag
        ranks = [nodes.start(node, predict, rank, tag, store, delays[rank]) for rank, node in enumerate('ab')]
        assert [rank.result(120) for rank in ranks] == [text_of('old', tag)] * 2
        # With a second name the old file lives on, so that a client that remembers it could still open it.
        nodes.run('a', os.link, 'out.tsv', f'.{tag}')
        assert nodes.run('b', lambda: Path('out.tsv').read_text()) == text_of('old', tag)
    assert not list(nodes.disk.glob('*parts*'))


@pytest.mark.parametrize('delays', [(3, 0), (0, 3), (0, 0), (0, 0.01)])
def test_without_a_group_the_last_rank_writes_the_file(nodes, delays):
    ranks = [nodes.start(node, predict, rank, 'P', None, delays[rank]) for rank, node in enumerate('ab')]
    seen = [rank.result(120) for rank in ranks]
    assert text_of('old', 'P') in seen and set(seen) <= {None, text_of('old', 'P')}
    assert sorted(os.listdir(nodes.disk)) == ['.bucketdata', 'corpus.tsv', 'out.tsv']
