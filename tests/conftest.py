import gc
import multiprocessing
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.helpers import SAMPLE

# Tests fork, and run two at a time.
torch.set_num_threads(1)
os.environ.setdefault('HF_HUB_DISABLE_TELEMETRY', '1')
os.environ.setdefault('TOKENIZERS_PARALLELISM', 'false')


def pytest_collection_finish():
    # The imported libraries hold a million objects, which every full collection would go through again.
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    # A failed test may leave a child that is stopped or waits, and Python would wait for that at its exit.
    for child in multiprocessing.active_children():
        if not child.daemon:
            child.kill()


def pytest_runtest_setup(item):
    if item.get_closest_marker('gpu') and not torch.cuda.is_available():
        pytest.skip('needs a CUDA device')


@pytest.fixture(autouse=True)
def private_user_cache(tmp_path, monkeypatch):
    # Downloaded tokenizers stay where they are.
    home = Path(os.environ.get('XDG_CACHE_HOME', Path.home() / '.cache'))
    monkeypatch.setenv('HF_HOME', os.environ.get('HF_HOME', str(home / 'huggingface')))
    monkeypatch.setenv('XDG_CACHE_HOME', str(tmp_path / 'user-cache'))


@pytest.fixture(autouse=True)
def cpu_unless_marked(request, monkeypatch):
    """Only the tests marked `gpu` expect batches on CUDA."""
    if torch.cuda.is_available() and not request.node.get_closest_marker('gpu'):
        monkeypatch.setattr(torch.cuda, 'is_available', lambda: False)
        monkeypatch.setenv('CUDA_VISIBLE_DEVICES', '')


@pytest.fixture(scope='session')
def corpora():
    folder = os.environ.get('BUCKETDATA_CORPORA')
    if not folder or not Path(folder).is_dir():
        pytest.skip('BUCKETDATA_CORPORA does not name the folder of public corpora')
    return Path(folder)


@pytest.fixture(scope='session')
def ewt(corpora):
    return corpora / 'conllu/UD_English-EWT/en_ewt-ud-train.conllu'


@pytest.fixture
def sample(tmp_path):
    """A copy of the synthetic sample, so that its cache is private."""
    return Path(shutil.copy(SAMPLE, tmp_path / 'sample.conllu'))


@pytest.fixture(params=[False, True], ids=['memory', 'cached'])
def mode(request, tmp_path):
    """The keywords of a dataset in memory, and of a cached one."""
    return {'cache': True, 'bin': tmp_path / 'bin'} if request.param else {}


@pytest.fixture
def chunk_bytes(monkeypatch):
    """Sets the size of chunks, so that a small file has many."""

    def choose(size):
        monkeypatch.setattr('bucketdata.sources.source.CHUNK_BYTES', size)
        monkeypatch.setattr('bucketdata.corpus.objects.CHUNK_BYTES', size)

    return choose
