"""One cache for several users and jobs, many files, and pools under a cluster's rules."""

import errno
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from bucketdata import CacheError, Columns, CoNLL, Dataset, Embedding, Field, FormatError, RawField
from bucketdata.cache.stage import DiskStage
from bucketdata.cli.main import main
from bucketdata.sources.source import Block
from bucketdata.support.cpus import cpu_quotas, usable_cpus
from tests.helpers import (
    SAMPLE,
    Child,
    Pairs,
    conll,
    epoch,
    ids_of,
    pairs,
    reference,
    run_python,
    saved_bytes,
    with_vocabs,
    write,
)


@pytest.mark.skipif(os.geteuid() != 0, reason='only root can become two users')
@pytest.mark.parametrize('permissions', [0o1777, 0o777])
def test_users_with_umask_077_neither_block_nor_rebuild_each_other(permissions):
    def job(user, dies=False):
        os.setgid(user), os.setuid(user), os.umask(0o077)
        os.environ['XDG_CACHE_HOME'] = str(folder / f'.home-{user}')
        if dies:
            DiskStage.publish = lambda *arguments: os._exit(0)
        ids = ids_of(reference(source, cache=True, bin=folder).build(99))
        return ids, main(['cache', 'prune', str(folder), '--outdated', '--yes'])

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(permissions)
        source = shutil.copy(SAMPLE, folder)
        expected = ids_of(reference(source, cache=True, bin=folder / '.warm').build(99))
        Child(job, 5001, True).process.join()
        listings = []
        for user in (5002, 5001) * 2:
            assert Child(job, user).result() == (expected, 0)
            listings.append({path.name: path.stat().st_mtime_ns for path in folder.glob('[!.]*')})
        assert listings[1] == listings[3] and len(list(folder.glob('text-*'))) == 2


def test_a_default_prune_leaves_what_a_running_job_may_read(sample, tmp_path):
    original = sample.read_bytes()
    reference(sample, cache=True).build(99)
    job = reference(sample, cache=True).build(99)
    reference(sample, cache=True, binarize=True).build(99)
    write(sample, conll('changed'))
    assert main(['cache', 'prune', str(tmp_path), '--yes']) == 0
    assert saved_bytes(job, tmp_path) == original


@pytest.mark.parametrize('text', [conll('new'), 'cut sho'])
def test_a_source_that_changes_while_it_is_read_is_an_error(sample, mode, text, chunk_bytes, monkeypatch):
    chunk_bytes(30_000)
    parse = Block.parse
    monkeypatch.setattr(Block, 'parse', lambda *arguments: (write(sample, text), parse(*arguments))[1])
    with pytest.raises(CacheError if mode else FormatError, match='changed while it was being read'):
        Dataset(CoNLL(FORM=RawField('words')), sample, n_jobs=1, **mode)


def test_so_is_one_under_a_custom_load_or_an_embedding(tmp_path, monkeypatch):
    class Meddling(Pairs):
        def load(self, data):
            yield from super().load(data)
            write(data, 'other ||| text\n')

    with pytest.raises(FormatError, match='changed while'):
        Dataset(pairs(Meddling), write(tmp_path / 'x', 'a ||| b\n'))
    monkeypatch.setattr(
        'bucketdata.fields.vector_files.VectorReader._report', lambda *arguments: write(tmp_path / 'x', 'b 1')
    )
    with pytest.raises(FormatError, match='changed while'):
        Embedding(write(tmp_path / 'x', 'a 1.0\n'))


def test_a_warm_open_opens_the_source(sample, monkeypatch):
    reference(sample, cache=True)
    opened, real_open = [], os.open
    monkeypatch.setattr(os, 'open', lambda path, *rest: opened.append(path) or real_open(path, *rest))
    reference(sample, cache=True)
    assert sample in opened


@pytest.mark.parametrize('number', [errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOENT])
def test_only_a_full_disk_is_called_full(sample, number):
    def fail(words):
        raise OSError(number, os.strerror(number), *['lexicon.txt'] * (number == errno.ENOENT))

    with pytest.raises(FileNotFoundError if number == errno.ENOENT else CacheError) as caught:
        with_vocabs(Dataset(CoNLL(FORM=Field('words', fn=fail)), sample, cache=True))
    assert ('is full' in str(caught.value)) == (number in (errno.ENOSPC, errno.EDQUOT))


def test_small_files_share_shards_and_an_epoch_maps_each_once(tmp_path, monkeypatch):
    (folder := tmp_path / 'corpus').mkdir()
    for number in range(600):
        rows = [f'w{number * n}\tT{n}' for n in range(number % 300 + 1)]
        write(
            folder / f'{number:03}.tsv',
            '' if number == 7 else '\n'.join([*rows, 'faulty'][: len(rows) + (number == 9)]),
        )

    def dataset(**options):
        transform = Columns({0: (Field('words'), RawField('texts')), 1: Field('tags')})
        return with_vocabs(Dataset(transform, folder, on_error='skip', **options)).build(999, 4, True)

    cached, plain = dataset(cache=True, n_jobs=2), dataset()
    (layer,) = folder.glob('.bucketdata/text-*')
    assert (
        len(list(folder.glob('.bucketdata/**/*'))) < 30
        and json.loads((layer / 'manifest.json').read_text())['format'] == 2
    )
    assert saved_bytes(cached, tmp_path) == saved_bytes(plain, tmp_path)
    mapped = []
    map_file = torch.from_file
    monkeypatch.setattr(torch, 'from_file', lambda path, **kw: mapped.append(Path(path)) or map_file(path, **kw))
    warm = dataset(cache=True)
    assert epoch(warm.loader) == epoch(plain.loader) and warm.loader.state_dict() == plain.loader.state_dict()
    assert sorted(path for path in mapped if path.parent == layer) == sorted(layer.glob('*.pt'))
    with pytest.raises(FormatError, match='009.tsv:11:'):
        Dataset(warm.transform, folder, cache=True)


@pytest.mark.parametrize(
    ('groups', 'files', 'quotas'),
    [
        ('0::/job/step', {'job/step/cpu.max': 'max 100000', 'job/cpu.max': '250000 100000'}, [3]),
        ('0::/elsewhere', {'cpu.max': '50000 100000'}, [1]),
        (
            '4:memory:/a\n2:cpu,cpuacct:/a',
            {'cpu,cpuacct/a/cpu.cfs_quota_us': '200', 'cpu,cpuacct/a/cpu.cfs_period_us': '100'},
            [2],
        ),
        ('2:cpu:/', {'cpu/cpu.cfs_quota_us': '-1', 'cpu/cpu.cfs_period_us': '100'}, []),
    ],
)
def test_the_pool_keeps_to_a_cgroups_quota(tmp_path, groups, files, quotas, monkeypatch):
    for name, text in {'proc/self/cgroup': groups, **{f'sys/fs/cgroup/{k}': v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write(tmp_path / name, f'{text}\n')
    assert cpu_quotas(tmp_path) == quotas
    monkeypatch.setattr('bucketdata.support.cpus.cpu_quotas', lambda root: quotas)
    monkeypatch.setattr(os, 'sched_getaffinity', lambda pid: range(64))
    assert usable_cpus() == min(quotas, default=64)


def test_the_pool_works_under_forkserver(sample, tmp_path):
    script = f"""
import os, multiprocess
from bucketdata import CoNLL, Dataset, Field
def pid(words):
    return [os.getpid()]
if __name__ == '__main__':
    multiprocess.set_start_method('forkserver')
    data = Dataset(CoNLL(FORM=Field('pid', use_vocab=False, fn=pid)), {str(sample)!r}, cache=True, n_jobs=2)
    print(os.getpid() in {{s.fields['pid'].item() for s in data.build(99, chunk_size=50)}}, len(data))
"""
    assert run_python(write(tmp_path / 'script.py', script)).stdout == 'False 300\n'
