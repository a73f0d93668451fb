"""Damage, permissions and pickle."""

import json
import os
import shutil
import stat
import tempfile
from fractions import Fraction
from pathlib import Path

import nltk
import numpy as np
import pytest
import torch

from bucketdata import CacheError, Dataset
from bucketdata.support.tagged_json import TaggedJSON
from tests.helpers import SAMPLE, Child, Pairs, conll, epoch, ids_of, pairs, reference, write

DAMAGE = {
    'missing shard': lambda layer: next(layer.glob('*.pt')).unlink(),
    'truncated shard': lambda layer: os.truncate(next(layer.glob('*.pt')), 100),
    'missing manifest': lambda layer: (layer / 'manifest.json').unlink(),
    'garbled manifest': lambda layer: write(layer / 'manifest.json', '{"format": 1, "sha'),
    'edited manifest': lambda layer: write(
        m := layer / 'manifest.json',
        m.read_text().replace('"revision": 1', '"revision": 0').replace('"text": "', '"text": "0'),
    ),
}


@pytest.mark.parametrize('damage', DAMAGE)
@pytest.mark.parametrize('kind', ['text', 'counts-words', 'ids-chars'])
def test_a_damaged_layer_is_rebuilt(sample, damage, kind, caplog):
    expected = reference(sample, cache=True).build(99)
    expected = ids_of(expected), list(expected.words)
    DAMAGE[damage](next(sample.parent.glob(f'.bucketdata/{kind}-*')))
    dataset = reference(sample, cache=True).build(99)
    assert (ids_of(dataset), list(dataset.words)) == expected
    assert 'is damaged' in caplog.text
    dataset.verify()


def test_a_shard_truncated_after_opening_is_an_error_and_not_a_bus_error(sample):
    reference(sample, cache=True)
    dataset = Dataset(reference().transform, sample, cache=True)
    DAMAGE['truncated shard'](next(sample.parent.glob('.bucketdata/text-*')))
    with pytest.raises(CacheError, match='100 bytes'):
        dataset[0]


def test_verify_finds_a_flipped_bit(sample):
    dataset = reference(sample, cache=True).build(99)
    with open(next(sample.parent.glob('.bucketdata/ids-words-*/ids.pt')), 'r+b') as file:
        byte = os.pread(file.fileno(), 1, 2000)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), 2000)
    with pytest.raises(CacheError, match='ids-words.*digest'):
        dataset.verify()


def test_a_newer_format_is_refused(sample):
    reference(sample, cache=True)
    manifest = next(sample.parent.glob('.bucketdata/text-*/manifest.json'))
    write(manifest, json.dumps({**json.loads(manifest.read_text()), 'format': 4}))
    with pytest.raises(CacheError, match='format 4.*Upgrade'):
        reference(sample, cache=True)


def test_rebuilding_does_not_disturb_a_reader(sample):
    reader = reference(sample, cache=True).build(99)
    before = {path: path.stat().st_mtime_ns for path in sample.parent.rglob('*.pt')}
    assert epoch(reference(sample, cache=True, binarize=True).build(99).loader) == epoch(reader.loader)
    assert {path: path.stat().st_mtime_ns for path in before} == before
    assert len(list(sample.parent.rglob('*.pt'))) == 2 * len(before)


def test_files_follow_the_umask_and_setgid(sample, tmp_path):
    folder = tmp_path / 'group'
    folder.mkdir()
    folder.chmod(0o2775)
    previous = os.umask(0o002)
    try:
        reference(sample, cache=True, bin=folder).build(99)
    finally:
        os.umask(previous)
    assert {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in folder.rglob('*')} == {
        (True, 0o2775),
        (False, 0o664),
    }


def test_a_user_without_write_access(monkeypatch, caplog):
    def as_stranger(**options):
        if os.geteuid() == 0:
            os.setgid(65534)
            os.setuid(65534)
        return ids_of(reference(source, cache=True, **options).build(99)), caplog.text

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for folder, permissions in ((root, 0o755), (root / 'data', 0o755), (root / 'home', 0o777)):
            folder.mkdir(exist_ok=True)
            folder.chmod(permissions)
        monkeypatch.setenv('XDG_CACHE_HOME', str(root / 'home'))
        source = shutil.copy(SAMPLE, root / 'data')
        expected = ids_of(reference(source, cache=True, bin=root / 'shared').build(99))
        for memo in root.glob('shared/source-*'):
            memo.unlink()
        for folder in (root / 'data', root / 'shared'):
            folder.chmod(0o555)

        assert Child(lambda: as_stranger(bin=root / 'shared')).result() == (expected, '')
        assert [path.name[:7] for path in root.glob('home/bucketdata/*')] == ['source-']
        error = Child(lambda: as_stranger(bin=root / 'shared', proj=True)).result()
        assert isinstance(error, CacheError) and 'cannot be written to' in str(error)
        ids, log = Child(as_stranger).result()
        assert ids == expected and f'the cache is in {root}/home/bucketdata' in log


def test_a_source_that_changes_during_the_build_is_not_cached(tmp_path):
    class Meddling(Pairs):
        def load(self, data):
            yield from super().load(data)
            write(data, 'other ||| text\n')

    with pytest.raises(CacheError, match='changed while'):
        Dataset(pairs(Meddling), write(tmp_path / 'pairs', 'a ||| b\n'), cache=True)
    assert not list(tmp_path.rglob('manifest.json'))


def test_equal_names_do_not_collide(tmp_path):
    for word in 'ab':
        (tmp_path / word).mkdir()
        path = write(tmp_path / word / 'train.conllu', conll(word))
        assert list(reference(path, cache=True, bin=tmp_path / 'bin').words) == [(word,)]


def test_plain_data_round_trips_without_pickle():
    value = [
        None,
        1.5,
        '\ud800',
        b'\xff',
        (1, [2]),
        {(1, 2): {'pickle': 3}},
        {1},
        frozenset('a'),
        nltk.Tree('S', ['a']),
    ]
    value += [torch.ones(2, 0), torch.tensor([[1.5]], dtype=torch.bfloat16), np.arange(2, dtype=np.int8), np.float32(2)]
    data = TaggedJSON().dumps(value)
    assert repr(TaggedJSON().loads(data)) == repr(value)
    assert not TaggedJSON.holds_pickle(data)


class WithFractions(Pairs):
    def load(self, data):
        for sentence in super().load(data):
            sentence.weight = Fraction(1, 3)
            yield sentence


def test_pickle_needs_permission_to_write_and_to_read(tmp_path):
    path = write(tmp_path / 'pairs', 'a ||| b\n')
    for message in ('Fraction is not plain data', 'holds pickled values'):
        with pytest.raises(CacheError, match=f'{message}.*allow_pickle=True'):
            Dataset(pairs(WithFractions), path, cache=True)
        assert Dataset(pairs(WithFractions), path, cache=True, allow_pickle=True)[0].weight == Fraction(1, 3)
