"""What training and prediction share: ranks, checkpoints, and parsing a dataset."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from decoding import best_tree
from model import BiaffineParser

from bucketdata import Batch, BucketDataError, Dataset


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


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    """A job that is killed while it saves keeps its previous checkpoint. Every rank calls this."""
    if is_main():
        with open(path.with_suffix('.part'), 'wb') as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        path.with_suffix('.part').replace(path)
    # A launcher may kill all ranks as soon as one has ended.
    if dist.is_initialized():
        dist.barrier()


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    # NFS may remember that the file was missing, but not once its folder has been listed.
    if path.name not in os.listdir(path.parent):
        return None
    return torch.load(path, map_location='cpu', weights_only=True)


@torch.no_grad()
def parse(model: BiaffineParser, batch: Batch) -> tuple[list[list[int]], list[list[int]]]:
    """Each sentence's heads and relation ids."""
    mask = model.word_mask(batch)
    lens = mask.sum(1).tolist()
    arc_scores, dependents, heads = model.score_arcs(batch)
    trees = [best_tree(scores[: n + 1, : n + 1]) for scores, n in zip(arc_scores.cpu().numpy(), lens, strict=True)]
    arcs = torch.zeros_like(mask, dtype=torch.long)
    arcs[mask] = torch.tensor([head for tree in trees for head in tree], device=mask.device)
    # Id 0 is `bos`, which is no relation.
    rels = model.score_rels(dependents, heads, arcs, mask)[:, 1:].argmax(-1) + 1
    return trees, [ids.tolist() for ids in rels.split(lens)]


def parse_dataset(model: BiaffineParser, dataset: Dataset, output: Path | None) -> tuple[float, float] | None:
    """Parse every sentence once, over all ranks. Returns UAS and LAS if the data has heads.

    As in the CoNLL 2018 shared task, punctuation counts and relation subtypes do not.
    """
    model.eval()
    vocab = dataset.transform.DEPREL.vocab
    total = attached = labelled = 0
    with dataset.writer(output) if output else nullcontext() as writer:
        for batch in dataset.loader:
            trees, rel_ids = parse(model, batch)
            rels = [vocab[ids] for ids in rel_ids]
            for sentence, *guesses in zip(batch.sentences, trees, rels, strict=True):
                for gold_head, gold_rel, head, rel in zip(sentence.arcs, sentence.rels, *guesses, strict=True):
                    total += gold_head != '_'
                    attached += gold_head == str(head)
                    labelled += gold_head == str(head) and gold_rel.split(':')[0] == rel.split(':')[0]
            if writer:
                batch.arcs, batch.rels = trees, rels
                writer.write(batch)
    total, attached, labelled = sum_over_ranks([total, attached, labelled], next(model.parameters()).device)
    return (100 * attached / total, 100 * labelled / total) if total else None
