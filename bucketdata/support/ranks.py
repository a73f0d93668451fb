"""Which rank this process is, and the one way in which ranks talk to each other."""

import json
import logging
import os
import time
import uuid
from datetime import timedelta
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from bucketdata.errors import StateError
from bucketdata.support.checks import whole_number

logger = logging.getLogger(__name__)

_DEFAULT_TIMEOUT = 600.0
_POLL_SECONDS = 0.005
_READING_SECONDS = 5.0


def group_size() -> int:
    """The size of the live process group, or 0 without one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def launcher_rank() -> tuple[int, int] | None:
    """The rank and the world size that torchrun, srun, mpirun or Lightning has set, if they can be told."""
    env = os.environ
    for rank, size in (('RANK', 'WORLD_SIZE'), ('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE')):
        if rank in env and size in env:
            return _number_in(rank), _number_in(size)
    # Lightning sets no RANK, and does not say how many ranks the earlier nodes have.
    if 'LOCAL_RANK' in env and 'WORLD_SIZE' in env and env.get('NODE_RANK') == '0':
        return _number_in('LOCAL_RANK'), _number_in('WORLD_SIZE')
    # A batch script, or a shell from `srun --pty`, also has SLURM_PROCID=0, and is one process.
    is_step = env.get('SLURM_PROCID', '0') != '0' or ('SLURM_STEP_NUM_TASKS' in env and 'SLURM_PTY_PORT' not in env)
    tasks = env.get('SLURM_STEP_NUM_TASKS', env.get('SLURM_NTASKS'))
    if is_step and tasks is not None and env.get('WORLD_SIZE', tasks) == tasks:
        return int(env.get('SLURM_PROCID', 0)), int(tasks)
    if 'PMI_RANK' in env and 'PMI_SIZE' in env and env.get('WORLD_SIZE', env['PMI_SIZE']) == env['PMI_SIZE']:
        return _number_in('PMI_RANK'), _number_in('PMI_SIZE')
    return None


def _number_in(variable: str) -> int:
    if not (text := os.environ[variable]).strip().removeprefix('-').isdecimal():
        raise StateError(f'{variable} must be a number, and is {text!r}. Correct it, or unset it.')
    return int(text)


def current_rank() -> tuple[int, int] | None:
    return (dist.get_rank(), group_size()) if group_size() else launcher_rank()


def resolve_rank(distributed: bool, rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Rank and world size: from the arguments, else the process group, else the launcher, else 0 and 1."""
    if not distributed and (rank is None) != (world_size is None) and world_size != 1:
        raise ValueError(f'Pass rank and world_size together, or distributed=True; got {rank=}, {world_size=}.')
    is_needed = distributed and world_size != 1 and (rank is None or world_size is None)
    found = (current_rank() or _alone()) if is_needed else (0, 1)
    rank = whole_number('rank', found[0] if rank is None else rank, 0)
    world_size = whole_number('world_size', found[1] if world_size is None else world_size)
    if rank >= world_size:
        raise ValueError(f'rank must be below world_size, got {rank=}, {world_size=}.')
    return rank, world_size


def _alone() -> tuple[int, int]:
    """Rank 0 of 1, unless there are signs of other ranks."""
    remedy = 'Start the process group first, or pass rank and world_size.'
    if os.environ.get('WORLD_SIZE', '1') != '1':
        raise StateError(f'WORLD_SIZE is {os.environ["WORLD_SIZE"]}, but the rank cannot be told. {remedy}')
    if os.environ.get('SLURM_NTASKS', '1') != '1':
        logger.warning(
            'SLURM_NTASKS is %s, but srun did not start this process, so its rank cannot be told and it takes all '
            'the data. %s',
            os.environ['SLURM_NTASKS'],
            remedy,
        )
    return 0, 1


class _Meeting:
    """Finds a name that only the ranks now alive share.

    torchrun keeps its store when it restarts the ranks, and its nodes count restarts differently, so the store may hold
    keys of dead ranks. Each rank therefore leaves a new random word there. Rank 0 answers every word that it finds with
    its own, which becomes the name, until all ranks have confirmed that.
    """

    def __init__(self) -> None:
        self._word = f'bucketdata/{uuid.uuid4().hex}'
        self.name = ''

    def hold(self, store: Any, rank: int, world_size: int, topic: str) -> str:
        """Return the name. Only the first call waits for the other ranks."""
        if not self.name:
            self.name = self._ask(store, rank, topic) if rank else self._answer(store, world_size, topic)
        return self.name

    def _ask(self, store: Any, rank: int, topic: str) -> str:
        store.set(f'bucketdata/word/{rank}', self._word)
        _wait(store, [f'{self._word}/answer'], rank, topic)
        name: str = store.get(f'{self._word}/answer').decode()
        store.set(f'{name}/confirmed/{rank}', '1')
        return name

    def _answer(self, store: Any, world_size: int, topic: str) -> str:
        missing = list(range(1, world_size))
        deadline = time.monotonic() + _limit(store)
        while missing := [other for other in missing if not store.check([f'{self._word}/confirmed/{other}'])]:
            for key in (f'bucketdata/word/{other}' for other in missing):
                if store.check([key]):
                    store.set(f'{store.get(key).decode()}/answer', self._word)
            if time.monotonic() > deadline:
                raise _gave_up(store, 0, topic)
            time.sleep(_POLL_SECONDS)
        return self._word


# By the store of each process group. A strong reference would keep its port in use.
_meetings: WeakKeyDictionary[Any, _Meeting] = WeakKeyDictionary()


def launch_name(rank: int, world_size: int) -> list[str | None]:
    """What tells this launch from earlier ones, and is the same on all its ranks. It needs no process group."""
    env = os.environ
    if launcher_rank() != (rank, world_size):
        return []
    if env.get('TORCHELASTIC_USE_AGENT_STORE') == 'True':
        store = _torchrun_store()
        return [_meetings.setdefault(store, _Meeting()).hold(store, rank, world_size, 'writer()')]
    return list(map(env.get, ('TORCHELASTIC_RUN_ID', 'SLURM_JOB_ID', 'SLURM_STEP_ID', 'SLURM_RESTART_COUNT')))


@cache
def _torchrun_store() -> Any:
    address = os.environ['MASTER_ADDR']
    port = int(os.environ['MASTER_PORT'])
    return dist.TCPStore(address, port, timeout=timedelta(seconds=_DEFAULT_TIMEOUT))  # type: ignore[attr-defined]


def announce(topic: str, value: Any) -> str:
    """Give this rank's value to an `exchange`, without reading the others'. Returns the prefix of its keys.

    Only the first call in a group waits for the other ranks.
    """
    store = dist.distributed_c10d._get_default_store()
    rank = dist.get_rank()
    name = _meetings.setdefault(store, _Meeting()).hold(store, rank, group_size(), topic)
    turn = store.add(f'{name}/{topic}/turns/{rank}', 1)
    prefix = f'{name}/{topic}/{turn}'
    store.set(f'{prefix}/{rank}', json.dumps(value))
    return prefix


def exchange(topic: str, value: Any) -> list[Any]:
    """Give every rank of the live group every rank's JSON-able `value`, within a time limit.

    This goes through the group's key-value store, not a collective: a late rank cannot crash NCCL, and no
    device need be chosen yet.
    """
    store = dist.distributed_c10d._get_default_store()
    prefix = announce(topic, value)
    keys = [f'{prefix}/{rank}' for rank in range(group_size())]
    _wait(store, keys, dist.get_rank(), topic)
    values = [json.loads(store.get(key)) for key in keys]
    # Rank 0 may host the store, so it must not leave, perhaps to exit with an error, while others still read.
    readers = f'{prefix}/readers'
    deadline = time.monotonic() + min(_limit(store), _READING_SECONDS)
    done = store.add(readers, 1)
    while dist.get_rank() == 0 and done < len(keys) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        done = store.add(readers, 0)
    return values


def _limit(store: Any) -> float:
    return float(os.environ.get('BUCKETDATA_RANK_TIMEOUT', min(_DEFAULT_TIMEOUT, store.timeout.total_seconds())))


def _wait(store: Any, keys: list[str], rank: int, topic: str) -> None:
    try:
        store.wait(keys, timedelta(seconds=_limit(store)))
    except RuntimeError as error:
        raise _gave_up(store, rank, topic) from error


def _gave_up(store: Any, rank: int, topic: str) -> StateError:
    return StateError(
        f'Rank {rank} gave up waiting for the other ranks to reach {topic} (limit: {_limit(store):g} s). '
        'Every rank must make the same calls in the same order. To wait longer, set BUCKETDATA_RANK_TIMEOUT.'
    )


def require_agreement(description: dict[str, Any]) -> None:
    """Raise on every rank of the live group unless all of them give the same description."""
    first, *others = exchange('build()', description)
    for rank, other in enumerate(others, 1):
        if other != first:
            details = '; '.join(
                f'{key} is {first.get(key)!r} on rank 0 and {other.get(key)!r} on rank {rank}'
                for key in {**first, **other}
                if first.get(key) != other.get(key)
            )
            raise StateError(f'The ranks disagree: {details}. Give every rank the same data and build() arguments.')
