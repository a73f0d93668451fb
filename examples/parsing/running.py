"""What training and prediction share: ranks and checkpoints."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from bucketdata import BucketDataError

# A checkpoint without a format is of format 1, whose parser has no taggers.
CHECKPOINT_FORMAT = 2


@contextmanager
def launched() -> Iterator[torch.device]:
    """Join the process group under torchrun or srun, yield this rank's device, and make bad input a plain message."""
    if 'WORLD_SIZE' not in os.environ and int(os.environ.get('SLURM_STEP_NUM_TASKS', 1)) > 1:
        os.environ.update(variables_under_srun())
    device = torch.device('cpu')
    if torch.cuda.is_available():
        # Where SLURM shows each task one GPU, its index is 0 whatever the local rank.
        device = torch.device('cuda', int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    if int(os.environ.get('WORLD_SIZE', 1)) > 1:
        dist.init_process_group('nccl' if device.type == 'cuda' else 'gloo')
    try:
        yield device
    except (BucketDataError, FileNotFoundError) as error:
        raise SystemExit(f'error: {error}') from None
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def variables_under_srun() -> dict[str, str]:
    """Those that torchrun would set. A port of each step's own lets several jobs share a node."""
    env = os.environ
    hosts = subprocess.check_output(['scontrol', 'show', 'hostnames', env['SLURM_STEP_NODELIST']], text=True)
    port = 20_000 + (16 * int(env['SLURM_JOB_ID']) + int(env['SLURM_STEP_ID'])) % 10_000
    return {
        'RANK': env['SLURM_PROCID'],
        'LOCAL_RANK': env['SLURM_LOCALID'],
        'WORLD_SIZE': env['SLURM_STEP_NUM_TASKS'],
        'MASTER_ADDR': env.get('MASTER_ADDR', hosts.split()[0]),
        'MASTER_PORT': env.get('MASTER_PORT', str(port)),
    }


def is_main() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def sum_over_ranks(values: list[float], device: torch.device) -> list[float]:
    if not dist.is_initialized():
        return values
    total = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.tolist()


def say(message: object) -> None:
    if is_main():
        print(message, flush=True)


def barrier() -> None:
    if dist.is_initialized():
        dist.barrier()


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    """A job that is killed while it saves keeps its previous checkpoint. Every rank calls this."""
    if is_main():
        with open(path.with_suffix('.part'), 'wb') as file:
            torch.save({'format': CHECKPOINT_FORMAT, **state}, file)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix('.part').replace(path)
    # A launcher may kill all ranks as soon as one has ended.
    barrier()


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    # NFS may remember that the file was missing, but not once its folder has been listed.
    if path.name not in os.listdir(path.parent):
        return None
    saved = {'format': 1, 'tags': False, 'spaces': False} | torch.load(path, map_location='cpu', weights_only=True)
    if saved['format'] > CHECKPOINT_FORMAT:
        raise SystemExit(f'error: {path} has format {saved["format"]}. Use the newer example that wrote it.')
    return saved
