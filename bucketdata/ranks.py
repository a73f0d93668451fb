"""Which rank this process is, and the one way in which ranks talk to each other."""

import json
import os
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from bucketdata.checks import whole_number
from bucketdata.errors import StateError

_DEFAULT_TIMEOUT = 600.0
_READING_SECONDS = 5.0


def group_size() -> int:
    """The size of the live process group, or 0 without one."""
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 0


def resolve_rank(distributed: bool, rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Rank and world size: from the arguments, else the process group, else the launcher, else 0 and 1."""
    if not distributed and (rank is None) != (world_size is None) and world_size != 1:
        raise ValueError(f'Pass rank and world_size together, or distributed=True; got {rank=}, {world_size=}.')
    found = 0, 1
    if distributed and group_size():
        found = dist.get_rank(), group_size()
    elif distributed and 'RANK' in os.environ and 'WORLD_SIZE' in os.environ:
        found = int(os.environ['RANK']), int(os.environ['WORLD_SIZE'])
    rank = whole_number('rank', found[0] if rank is None else rank, 0)
    world_size = whole_number('world_size', found[1] if world_size is None else world_size)
    if rank >= world_size:
        raise ValueError(f'rank must be below world_size, got {rank=}, {world_size=}.')
    return rank, world_size


def announce(topic: str, value: Any) -> str:
    """This rank's half of an `exchange`, without waiting. Returns the prefix of the exchange's keys."""
    store = dist.distributed_c10d._get_default_store()
    # torchrun keeps its store when it restarts the ranks.
    prefix = f'bucketdata/{os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)}/{topic}'
    prefix = f'{prefix}/{store.add(f"{prefix}/turns/{dist.get_rank()}", 1)}'
    store.set(f'{prefix}/{dist.get_rank()}', json.dumps(value))
    return prefix


def exchange(topic: str, value: Any) -> list[Any]:
    """Give every rank of the live group every rank's JSON-able `value`, within a time limit.

    This goes through the group's key-value store, not a collective: a late rank cannot crash NCCL, and no
    device need be chosen yet.
    """
    store: Any = dist.distributed_c10d._get_default_store()
    limit = float(os.environ.get('BUCKETDATA_RANK_TIMEOUT', min(_DEFAULT_TIMEOUT, store.timeout.total_seconds())))
    prefix = announce(topic, value)
    keys = [f'{prefix}/{rank}' for rank in range(group_size())]
    try:
        store.wait(keys, timedelta(seconds=limit))
    except RuntimeError as error:
        raise StateError(
            f'Rank {dist.get_rank()} gave up waiting for the other ranks to reach {topic} (limit: {limit:g} s). '
            'Every rank must make the same calls in the same order. To wait longer, set BUCKETDATA_RANK_TIMEOUT.'
        ) from error
    values = [json.loads(store.get(key)) for key in keys]
    # Rank 0 may host the store, so it must not leave, perhaps to exit with an error, while others still read.
    readers = f'{prefix}/readers'
    deadline = time.monotonic() + min(limit, _READING_SECONDS)
    done = store.add(readers, 1)
    while dist.get_rank() == 0 and done < len(keys) and time.monotonic() < deadline:
        time.sleep(0.002)
        done = store.add(readers, 0)
    return values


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
