import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest
from pathlib import Path

import pytest
import torch.distributed as dist

from bucketdata import Pipeline, Sampler, StateError
from bucketdata.support.ranks import _Meeting
from tests.helpers import ROOT, epoch, reference


@pytest.mark.slow
def test_building_and_writing_work_after_an_elastic_restart_on_two_nodes(tmp_path):
    with socket.socket() as free:
        free.bind(('127.0.0.1', 0))
        endpoint = f'127.0.0.1:{free.getsockname()[1]}'
    launcher = [sys.executable, '-m', 'torch.distributed.run', '--nnodes=2', '--max-restarts=1', '--rdzv-backend=c10d']
    launcher += [f'--rdzv-endpoint={endpoint}', '--local-addr=127.0.0.1']
    script = [Path(__file__).with_name('restarts.py'), tmp_path]
    env = {**os.environ, 'PYTHONPATH': str(ROOT), 'GLOO_SOCKET_IFNAME': 'lo', 'BUCKETDATA_RANK_TIMEOUT': '60'}
    agents = [subprocess.Popen([*launcher, f'--rdzv-conf=is_host={host}', *script], env=env) for host in (1, 0)]
    try:
        assert [agent.wait(200) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert sorted(path.name for path in tmp_path.glob('restarts-*')) == ['restarts-0', 'restarts-1']
    assert (tmp_path / 'alone').read_text() == (tmp_path / 'together').read_text() == 'a\tnew\n\nb\tnew\n\n'


def test_each_life_of_the_ranks_gets_its_own_name_in_one_store():
    store, names = dist.HashStore(), []
    for order in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(lambda rank: _Meeting().hold(store, rank, 3, 'a test'), order))
        names.append(name)
    assert len(set(names)) == 3


@pytest.mark.parametrize(
    ('variables', 'expected'),
    [
        ('RANK=1 WORLD_SIZE=8 SLURM_PROCID=1 SLURM_NTASKS=2', (1, 8)),
        ('SLURM_PROCID=3 SLURM_NTASKS=4', (3, 4)),
        ('SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=4', (0, 4)),
        ('PMI_RANK=1 PMI_SIZE=2', (1, 2)),
        ('OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3', (2, 3)),
        ('LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1', (1, 2)),
        ('SLURM_PROCID=0 SLURM_NTASKS=4', 'warns'),
        ('SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1', 'warns'),
        ('LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=4', 'refuses'),
        ('WORLD_SIZE=4', 'refuses'),
    ],
)
def test_a_launchers_variables_give_the_rank_or_a_message(variables, expected, monkeypatch, caplog):
    def ranks(**options):
        sampler = Sampler({1.0: range(99)}, 1, **options)
        return sampler.rank, sampler.world_size

    monkeypatch.setattr(os, 'environ', dict(variable.split('=') for variable in variables.split()))
    assert (ranks(), ranks(distributed=True, rank=4, world_size=5), caplog.text) == ((0, 1), (4, 5), '')
    if expected == 'refuses':
        with pytest.raises(StateError, match='cannot be told'):
            ranks(distributed=True)
    else:
        assert ranks(distributed=True) == ((0, 1) if expected == 'warns' else expected)
        assert ('cannot be told' in caplog.text) == (expected == 'warns')


def test_a_build_from_before_the_group_began_is_refused(monkeypatch):
    early, alone = reference().build(300, distributed=True).loader, reference().build(300).loader
    monkeypatch.setattr('bucketdata.sampling.sampler.group_size', lambda: 2)
    assert epoch(alone)
    with pytest.raises(StateError, match='before the group'):
        epoch(early)


@pytest.mark.parametrize('world_size', [3, 4, 5, 400])
def test_states_are_the_same_on_all_ranks_without_even_steps(world_size):
    data = reference()
    ranks = [0, 1, world_size - 1]
    loaders = [data.build(400, 4, True, even=False, rank=rank, world_size=world_size).loader for rank in ranks]
    for _ in range(2):
        for _ in zip_longest(*loaders):
            assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
        assert all(loader.state_dict() == loaders[0].state_dict() for loader in loaders)
    resumed = data.build(400, 4, True, even=False, rank=0, world_size=world_size).loader
    resumed.load_state_dict(loaders[-1].state_dict())
    assert resumed.state_dict()['epoch'] == 3 and epoch(resumed) == epoch(loaders[0])
    resumed.load_state_dict(loaders[-1].state_dict())
    resumed.set_epoch(2)
    assert bool(epoch(resumed)) == (len(loaders[0]) == len(loaders[1]) == len(loaders[2]))


def test_one_ranks_state_resumes_all_in_an_extended_uneven_epoch():
    def loader(rank):
        pipe = Pipeline(data, batch_size=1500, even=False, rank=rank, world_size=5)
        return pipe('train', steps_per_epoch=9).__enter__()

    data = reference()
    whole = [epoch(loader(rank)) for rank in range(5)]
    assert len(set(map(len, whole))) > 1
    for taken, _ in enumerate(first := loader(0), 1):
        for rank in range(5) if taken < 9 else ():
            (resumed := loader(rank)).load_state_dict(first.state_dict())
            assert epoch(resumed) == whole[rank][taken:]
