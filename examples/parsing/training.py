"""The loop that trains a model. It stops on SIGTERM, and goes on from there on any number of ranks."""

from __future__ import annotations

import argparse
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from running import is_main, save_checkpoint, say, sum_over_ranks
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from bucketdata import Dataset


@dataclass
class Task:
    """A model whose `forward` gives a batch's summed loss, with its built training data."""

    model: torch.nn.Module
    train: Dataset
    # Gives the score on the dev data, and a report of it.
    evaluate: Callable[[], tuple[float, str]]
    metric: str
    # What an epoch is called in the log.
    label: str
    # The checkpoints of the best model so far, and of the whole state of training.
    best: Path
    last: Path
    # What a checkpoint needs for the model to be made again.
    settings: dict[str, Any]


class Trainer:
    def __init__(
        self, task: Task, saved: dict[str, Any] | None, args: argparse.Namespace, stop: threading.Event
    ) -> None:
        self.task = task
        self.args = args
        self.stop = stop
        self.device = next(task.model.parameters()).device
        self.epoch_tokens = sum(map(len, task.train))
        pretrained = {p for name, p in task.model.named_parameters() if name.startswith('encoder.transformer')}
        groups = [
            {'params': [p for p in task.model.parameters() if p not in pretrained], 'peak': args.lr},
            {'params': [p for p in task.model.parameters() if p in pretrained], 'peak': 5e-5},
        ]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
        self.best_key = f'best_{task.metric}'
        # The schedule follows tokens, since the number of steps depends on the number of ranks.
        self.progress = {'epochs_trained': 0, 'epochs_scored': 0, 'tokens': 0, self.best_key: -1.0}
        if saved:
            self.progress = saved['progress']
            task.model.load_state_dict(saved['model'])
            self.optimizer.load_state_dict(saved['optimizer'])
            task.train.loader.load_state_dict(saved['loader'])
            say(f'Resuming from {task.last}, after {self.progress["tokens"] / self.epoch_tokens:.2f} epochs.')
        self.parallel = task.model
        if dist.is_initialized():
            # Without this option the gradients are regrouped after a run's first step. They would then be added in
            # another order after a resume, and the weights would drift from those of an unbroken run.
            self.parallel = DistributedDataParallel(task.model, find_unused_parameters=True)

    def run(self) -> float:
        """Returns the best score."""
        progress = self.progress
        while progress['epochs_scored'] < self.args.epochs:
            epoch = progress['epochs_scored'] + 1
            summary = ''
            if progress['epochs_trained'] < epoch:
                summary = self.train_epoch(epoch)
                progress['epochs_trained'] = epoch
                self.save()
            score, report = self.task.evaluate()
            say(f'{self.task.label} {epoch}: dev {report}{summary}')
            if score > progress[self.best_key]:
                progress[self.best_key] = score
                save_checkpoint(self.model_state(), self.task.best)
            progress['epochs_scored'] = epoch
            self.save()
        return progress[self.best_key]

    def train_epoch(self, epoch: int) -> str:
        progress = self.progress
        self.task.train.transform.train()
        self.task.model.train()
        loader = self.task.train.loader
        loader.set_epoch(epoch)
        sampler = loader.batch_sampler
        started = asked = time.perf_counter()
        waited = 0.0
        total_loss = torch.zeros((), device=self.device)
        n_tokens = 0
        for batch in tqdm(loader, desc=f'{self.task.label} {epoch}', leave=False, disable=None if is_main() else True):
            waited += time.perf_counter() - asked
            # Seeded by the position, so that a resumed run drops what an unbroken one would.
            torch.manual_seed(hash((self.args.seed, progress['tokens'], sampler.rank)))
            done = (progress['tokens'] + batch.step_tokens / 2) / (self.args.epochs * self.epoch_tokens)
            for group in self.optimizer.param_groups:
                group['lr'] = group['peak'] * max(0.0, min(done / 0.03, 1.02 - done, 1.0))
            loss = self.parallel(batch)
            # DistributedDataParallel averages over ranks, so this is the mean over all tokens of the step.
            (loss * sampler.world_size / batch.step_tokens).backward()
            torch.nn.utils.clip_grad_norm_(self.task.model.parameters(), 5.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            progress['tokens'] += batch.step_tokens
            total_loss += loss.detach()
            n_tokens += batch.step_tokens
            # The signal may reach the ranks at different steps, and they must all stop at the same one.
            if sum_over_ranks([self.stop.is_set()], self.device)[0]:
                self.save()
                say(f'Stopped after {progress["tokens"] / self.epoch_tokens:.2f} epochs. Run again to resume.')
                raise SystemExit(128 + signal.SIGTERM)
            asked = time.perf_counter()
        mean_loss = sum_over_ranks([total_loss.item()], self.device)[0] / max(n_tokens, 1)
        seconds = time.perf_counter() - started
        return f', loss {mean_loss:.3f}, {seconds:.1f} s, of which {waited / seconds:.2%} waiting for data'

    def model_state(self) -> dict[str, Any]:
        transform = self.task.train.transform
        return {**self.task.settings, 'transform': transform.state_dict(), 'model': self.task.model.state_dict()}

    def save(self) -> None:
        training = {'optimizer': self.optimizer.state_dict(), 'loader': self.task.train.loader.state_dict()}
        save_checkpoint({**self.model_state(), **training, 'progress': self.progress}, self.task.last)
