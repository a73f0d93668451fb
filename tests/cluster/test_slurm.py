"""The commands of docs/cluster.md, as they are written there. It runs inside `tests/cluster/slurm`."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from bucketdata import CoNLL, Dataset
from tests.helpers import ROOT, SAMPLE, wait_until

pytestmark = pytest.mark.timeout(900)

PAGE = (ROOT / 'docs/cluster.md').read_text(encoding='utf-8')
COMMANDS = re.findall(r'^```sh\n(.*?)^```', PAGE, re.MULTILINE | re.DOTALL)
# Each Python block starts with its file's name.
SCRIPTS = dict(re.findall(r'^```python\n# (\w+\.py)\n(.*?)^```', PAGE, re.MULTILINE | re.DOTALL))
MARKS = ['bucketdata binarize', 'train.sbatch', 'scontrol requeue', 'predict.py', 'loop.py', 'with_dask.py']
N_TOKENS = sum(len(sentence.values[1]) + 1 for sentence in Dataset(CoNLL(), SAMPLE))
N_EPOCHS = 6


class Project:
    """A clone on shared storage, and a shell in it that remembers the page's variables."""

    def __init__(self, folder):
        self.folder = folder
        path = f'{Path(sys.executable).parent}:{os.environ["PATH"]}'
        self.variables = {**os.environ, 'PATH': path, 'PYTHONPATH': str(ROOT), 'OMP_NUM_THREADS': '1'}
        shutil.copytree(ROOT / 'examples', folder / 'examples', ignore=shutil.ignore_patterns('.*'))
        for name in ('train.conllu', 'dev.conllu'):
            shutil.copy(SAMPLE.with_name(name), folder)
        for name, code in SCRIPTS.items():
            (folder / name).write_text(code)

    def shell(self, command):
        options = {'cwd': self.folder, 'env': self.variables, 'capture_output': True, 'text': True, 'timeout': 300}
        result = subprocess.run(['bash', '-eu', '-c', command], **options)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def follow(self, mark):
        """Run the page's one block that has this mark."""
        (block,) = (block for block in COMMANDS if mark in block)
        names = re.findall(r'^(\w+)=', block, re.MULTILINE)
        lines = self.shell(block + ''.join(f'echo "${name}"\n' for name in names)).splitlines()
        self.variables |= dict(zip(names, lines[len(lines) - len(names) :], strict=True))

    def fact(self, name, job='job'):
        return re.search(rf'\b{name}=(\S+)', self.shell(f'scontrol show job ${job}'))[1]

    def log(self, job='job'):
        path = self.folder / f'slurm-{self.variables[job]}.out'
        return path.read_text() if path.exists() else ''

    def await_line(self, text):
        """Wait for one more line with this text."""
        before = self.log().count(text)
        self.wait(lambda: self.log().count(text) > before or self.fact('JobState') in ('COMPLETED', 'FAILED'))
        assert self.log().count(text) > before, self.log()

    def await_end(self, job='job'):
        self.wait(lambda: self.fact('JobState', job) in ('COMPLETED', 'FAILED', 'TIMEOUT', 'CANCELLED'))
        assert self.fact('JobState', job) == 'COMPLETED', self.log(job)

    def restart_now(self):
        """SLURM holds a requeued job back for two minutes."""
        self.wait(lambda: self.fact('JobState') == 'PENDING')
        self.shell('scontrol update JobId=$job StartTime=now')

    def wait(self, condition):
        wait_until(condition, 150, pause=0.2)

    def start_training(self):
        self.follow('bucketdata binarize')
        self.follow('train.sbatch')

    def checkpoint(self, name='last.pt'):
        return torch.load(self.folder / 'runs/parser' / name, weights_only=True)

    def layers(self):
        return sorted(path.parent.name for path in self.folder.glob('.bucketdata/*/manifest.json'))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    yield project
    project.shell('scancel --user root; scontrol update NodeName=n2 State=resume || true')
    project.wait(lambda: not project.shell('squeue --noheader'))


@pytest.fixture(scope='module')
def unbroken(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp('unbroken'))
    project.follow('bucketdata binarize')
    project.await_end('cache_job')
    project.built_ahead = project.layers()
    project.follow('train.sbatch')
    project.await_end()
    return project


def assert_same_weights(first, second):
    for name in ('last.pt', 'model.pt'):
        torch.testing.assert_close(first.checkpoint(name)['model'], second.checkpoint(name)['model'], rtol=0, atol=0)


def test_every_command_and_script_of_the_page_is_run_here():
    assert len(COMMANDS) == len(MARKS) and len(SCRIPTS) == PAGE.count('```python') == 2
    assert all(sum(mark in block for block in COMMANDS) == 1 for mark in MARKS)


def test_training_on_two_nodes_finds_all_its_layers_built_and_learns(unbroken):
    assert unbroken.layers() == unbroken.built_ahead != []
    assert 'on 4 rank(s)' in unbroken.log() and unbroken.fact('NumNodes') == '2'
    assert unbroken.checkpoint()['progress']['best_las'] > 50


def test_four_ranks_write_one_file_of_predictions(unbroken):
    unbroken.follow('predict.py')
    scores = unbroken.shell('udeval dev.conllu predicted.conllu')
    assert f'LAS F1 Score: {unbroken.checkpoint()["progress"]["best_las"]:.2f}' in scores


def test_a_job_that_is_requeued_and_then_preempted_ends_with_the_weights_of_an_unbroken_one(project, unbroken):
    project.start_training()
    project.await_line('epoch 1:')
    project.follow('scontrol requeue')
    project.restart_now()
    first_stop = project.checkpoint()['progress']['tokens']

    project.await_line('dev UAS')
    project.shell('sbatch --partition=urgent --nodes=2 --exclusive --wrap true')
    project.restart_now()
    second_stop = project.checkpoint()['progress']['tokens']

    project.await_end()
    assert N_TOKENS < first_stop < second_stop < N_EPOCHS * N_TOKENS
    assert project.log().count('Stopped after') == project.log().count('Resuming from') == 2, project.log()
    assert project.fact('Restarts') == '2' and 'Traceback' not in project.log()
    assert_same_weights(project, unbroken)


def test_a_job_that_comes_back_on_one_node_sees_each_token_once_an_epoch(project):
    project.start_training()
    project.await_line('epoch 1:')
    project.shell('scontrol update NodeName=n2 State=drain Reason=test')
    project.follow('scontrol requeue')
    project.restart_now()
    assert project.checkpoint()['progress']['tokens'] % N_TOKENS, 'It must stop in the middle of an epoch.'
    project.await_end()
    assert re.findall(r'on (\d) rank\(s\)', project.log()) == ['4', '2']
    progress = project.checkpoint()['progress']
    assert progress['tokens'] == N_EPOCHS * N_TOKENS and progress['best_las'] > 50


def test_a_job_requeues_itself_before_its_time_is_up(project, unbroken):
    project.start_training()
    project.await_line('epoch 1:')
    # SLURM looks at time limits every 30 s. Meanwhile the ranks must not finish.
    project.shell('scancel --signal=STOP $job.0; scontrol update JobId=$job TimeLimit=3')
    project.wait(lambda: project.fact('Restarts') == '1')
    project.shell('scontrol update JobId=$job TimeLimit=60')
    project.restart_now()
    project.await_end()
    assert 'Stopped after' in project.log(), project.log()
    assert_same_weights(project, unbroken)


def test_the_pages_own_loop_survives_a_requeue_under_torchrun(project, tmp_path_factory):
    project.follow('loop.py')
    project.await_line('epoch 3')
    project.follow('scontrol requeue')
    project.restart_now()
    assert 3 <= torch.load(project.folder / 'tagger.pt', weights_only=True)['loader']['epoch'] < 100
    project.await_end()

    other = Project(tmp_path_factory.mktemp('loop'))
    other.follow('loop.py')
    other.await_end()
    states = [torch.load(each.folder / 'tagger.pt', weights_only=True) for each in (project, other)]
    assert states[0]['loader'] == states[1]['loader']
    torch.testing.assert_close(states[0]['model'], states[1]['model'])


def test_dask_workers_in_slurm_jobs_build_the_layers_that_the_pool_would(project, unbroken):
    project.shell('scontrol update PartitionName=all State=down')
    with ThreadPoolExecutor(1) as thread:
        script = thread.submit(project.follow, 'with_dask.py')
        try:
            project.wait(lambda: script.done() or list(project.folder.glob('.bucketdata/text-*.build-1/pulse.json')))
            assert not project.layers(), 'Nothing can be built until the workers have started.'
        finally:
            project.shell('scontrol update PartitionName=all State=up')
        script.result()
    (text,) = project.folder.glob('.bucketdata/text-*')
    shards = {path.name: path.read_bytes() for path in text.glob('*.pt')}
    assert shards == {
        path.name: path.read_bytes() for path in (unbroken.folder / '.bucketdata' / text.name).glob('*.pt')
    }
    assert shards and len(project.layers()) == 3
