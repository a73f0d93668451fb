"""Workers hash a large source, and write a large shard, in pieces."""

import os
import random
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch

from bucketdata import CacheError, CoNLL, Dataset, Field
from bucketdata.arrays.ragged import narrow
from bucketdata.cache import digests, spool
from bucketdata.cache.digests import file_digest, source_digests
from bucketdata.cache.shard_file import arrays_in, read_shard, write_shard
from bucketdata.cache.spool import Spool
from bucketdata.support.parallel import Workers
from tests.helpers import FORK, epoch, reference, with_vocabs, write


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(digests, 'PIECE_BYTES', 1024)
    monkeypatch.setattr(digests, '_BYTES_PER_TASK', 4096)
    monkeypatch.setattr(spool, 'PIECE_BYTES', 1024)
    monkeypatch.setattr(spool, '_SPILL_BYTES', 500)


@pytest.mark.parametrize('seed', range(5))
def test_a_shard_in_pieces_is_the_concatenation_to_us_and_to_torch(tmp_path, seed):
    rng = random.Random(seed)
    collected = Spool(tmp_path)
    runs = []
    for number in range(8):
        n = rng.choice([0, 1, 30, 400])
        run = {'a': narrow(np.arange(n) * n - seed), 'b': np.ones((n, 3), np.uint8), 'c': np.zeros(0, np.float32)}
        runs.append(run)
        if rng.random() < 0.5:
            write_shard(path := tmp_path / f'{number}.pt', run, tmp_path)
            run = arrays_in(path, path.stat().st_size)
        collected.append(run)
    path = tmp_path / 'whole.pt'
    assert collected.write_in_pieces(path, Workers(1), '') == file_digest(path)
    loaded = {name: tensor.numpy() for name, tensor in torch.load(path, weights_only=True).items()}
    for arrays in (read_shard(path, path.stat().st_size), loaded):
        for name in 'abc':
            np.testing.assert_array_equal(arrays[name], np.concatenate([run[name] for run in runs]), strict=True)


def test_any_workers_make_the_same_cache_and_the_caller_hashes_and_writes_no_piece(sample, tmp_path, monkeypatch):
    def built(name, **workers):
        dataset = reference(sample, cache=True, bin=tmp_path / name, **workers).build(300, 4)
        dataset.verify()
        assert epoch(dataset.loader) == epoch(reference(sample).build(300, 4).loader)
        return {path.parent.name: path.read_bytes() for path in (tmp_path / name).glob('ids-*/ids.pt')}

    def noting(function):
        return lambda *arguments: in_caller.append(arguments[0]) or function(*arguments)

    alone = built('alone', n_jobs=1)
    in_caller = []
    monkeypatch.setattr(digests, '_piece_digest', noting(digests._piece_digest))
    monkeypatch.setattr(spool, '_write_piece', noting(spool._write_piece))
    assert built('pool', n_jobs=2) == alone and len(alone) == 5
    assert sample not in in_caller and not any(isinstance(each, spool._Piece) for each in in_caller)


def test_a_view_of_a_field_that_runs_on_each_sentence(sample):
    def served(**options):
        transform = CoNLL(FORM=Field('words', fn=lambda words: [*words, *words]))
        view = with_vocabs(Dataset(transform, sample, **options).select(range(5, 250, 2)))
        return epoch(view.build(300, chunk_size=20).loader)

    with ProcessPoolExecutor(2, FORK) as executor:
        assert served(cache=True, executor=executor) == served()


def test_files_of_any_sizes_have_their_own_digests(tmp_path):
    rng = random.Random(0)
    paths = [write(tmp_path / str(size), rng.randbytes(size)) for size in (0, 1, 1024, 1025, 9000, 3, 4096)]
    assert source_digests([*paths, paths[4]], [], Workers(2)) == list(map(file_digest, [*paths, paths[4]]))


@pytest.mark.parametrize('other', [None, b'x' * 9000], ids=['no file', 'another file'])
def test_the_caller_hashes_a_file_that_the_workers_do_not_see(tmp_path, other):
    path = write(tmp_path / 'source', random.Random(0).randbytes(9000))

    class Elsewhere(ThreadPoolExecutor):
        def submit(self, *arguments):
            path.rename(tmp_path / 'hidden')
            if other:
                os.utime(write(path, other), (1, 1))
            future = super().submit(*arguments)
            future.result()
            (tmp_path / 'hidden').replace(path)
            return future

    with Elsewhere() as executor:
        assert source_digests([path], [], Workers(None, executor)) == [file_digest(path)]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_shard_runs_no_code_and_holds_whole_tensors_only(tmp_path):
    for content in ({'a': MakesAFolder(str(tmp_path / 'ran'))}, {'a': torch.arange(9)[3:]}, {'a': 'text'}, [1]):
        torch.save(content, path := tmp_path / 'shard.pt')
        with pytest.raises(CacheError, match='shard.pt is damaged'):
            read_shard(path, path.stat().st_size)
    assert not (tmp_path / 'ran').exists()
