"""Worker processes under each start method, and when a scheduler signals all of a job."""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from tests.cache.test_races import gone
from tests.helpers import ROOT, SAMPLE, Child, epoch, reference, run_python, wait_until, write


@pytest.mark.parametrize('method', ['spawn', 'forkserver'])
@pytest.mark.slow
def test_lambdas_and_local_classes_reach_workers_that_are_not_forked(method, tmp_path):
    script = Path(__file__).with_name('start_methods.py')
    # Not in tmp_path, which is too long for the path of a socket.
    with tempfile.TemporaryDirectory() as folder:
        result = run_python(script, method, cwd=tmp_path, env={'TMPDIR': folder})
        assert result.stdout.splitlines() == ['[]', '[101, 102] 1']
        assert not list(Path(folder).glob('bucketdata*'))


UNGUARDED = f"""
import multiprocess, multiprocessing
from bucketdata import CoNLL, Dataset, Field
for module in (multiprocess, multiprocessing):
    module.set_start_method('METHOD', force=True)
field = Field('lengths', use_vocab=False, fn=lambda words: list(map(len, words)))
list(Dataset(CoNLL(FORM=field), {str(SAMPLE)!r}, bin='bin', OPTIONS, chunk_size=50).loader)
"""


@pytest.mark.parametrize(
    ('method', 'options', 'last_line'),
    [
        ('spawn', 'n_jobs=2).build(99', '__main__'),
        ('forkserver', 'n_jobs=2, cache=True).build(99', '__main__'),
        ('spawn', 'n_jobs=1).build(99, n_workers=1', 'worker'),
        ('forkserver', 'n_jobs=1).build(99, n_workers=1', 'worker'),
    ],
)
@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so_and_does_not_hang(method, options, last_line, tmp_path):
    script = write(tmp_path / 'train.py', UNGUARDED.replace('METHOD', method).replace('OPTIONS', options))
    errors = run_python(script, cwd=tmp_path, check=False).stderr
    assert "__name__ == '__main__'" in errors
    assert last_line in [line for line in errors.splitlines() if 'Error: ' in line][-1]


SIGNALLED = f"""
import multiprocessing, os, signal, subprocess, sys, time
from bucketdata import CoNLL, Dataset, Field
from tests.helpers import epoch, reference

def lengths(words):
    time.sleep(0.002)
    return list(map(len, words))

if __name__ == '__main__':
    multiprocessing.set_start_method(sys.argv[1])
    received = []
    signal.signal(signal.SIGTERM, lambda *_: received.append(1))
    expected = epoch(reference().build(99).loader)
    loader = reference().build(99, n_workers=1, persistent_workers=True).loader
    # The tracker of semaphores is Python's own, and is safe only once it runs.
    multiprocessing.Lock()
    scheduler = f'while kill -TERM -- -{{os.getpid()}} && kill -0 {{os.getpid()}}; do sleep 0.02; done'
    quiet = dict.fromkeys(('stdout', 'stderr'), subprocess.DEVNULL)
    subprocess.Popen(['bash', '-c', scheduler], start_new_session=True, **quiet)
    assert epoch(loader) == epoch(loader) == expected
    data = Dataset(CoNLL(FORM=Field('n', use_vocab=False, fn=lengths)), {str(SAMPLE)!r}, n_jobs=2)
    assert len(data.build(99, chunk_size=10)) == 300
    print('survived', bool(received), flush=True)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
"""


@pytest.mark.parametrize('method', ['fork', 'spawn', 'forkserver'])
def test_sigterm_to_all_of_a_job_spares_its_workers_from_their_start_and_they_end_with_it(method, tmp_path):
    command = [sys.executable, write(tmp_path / 'job.py', SIGNALLED), method]
    env = {**os.environ, 'PYTHONPATH': str(ROOT)}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, start_new_session=True)
    assert (result.returncode, result.stdout) == (0, 'survived True\n'), result.stderr


def test_workers_end_with_a_main_process_that_does_not_handle_the_signal(tmp_path):
    def serve():
        os.setsid()
        multiprocessing.set_start_method('fork', force=True)
        batches = iter(reference().build(99, n_workers=2, prefetch_factor=50).loader)
        next(batches)
        (tmp_path / 'serving').touch()
        time.sleep(60)

    job = Child(serve)
    wait_until((tmp_path / 'serving').exists)
    workers = [worker.pid for worker in psutil.Process(job.process.pid).children()]
    os.killpg(job.process.pid, signal.SIGTERM)
    assert len(workers) == 2
    wait_until(lambda: gone([job.process.pid, *workers]), 10)
    job.kill()


def test_the_loader_can_still_end_its_own_workers_and_keeps_its_own_signals():
    loader = reference().build(99, n_workers=1, persistent_workers=True).loader
    before = set(multiprocessing.active_children())
    epoch(loader)
    (worker,) = set(multiprocessing.active_children()) - before
    assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
    worker.terminate()
    worker.join(20)
    assert worker.exitcode in (0, -signal.SIGTERM)
    loader.close()
