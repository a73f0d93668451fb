"""Train a biaffine dependency parser. Run it again with the same --out to resume, on any number of ranks."""

from __future__ import annotations

import argparse
import signal
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from model import BiaffineParser, make_transform
from running import is_main, launched, load_checkpoint, parse_dataset, save_checkpoint, sum_over_ranks
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from bucketdata import Dataset

SAMPLE = Path(__file__).parent / 'sample'


@dataclass
class Progress:
    epochs_trained: int = 0
    epochs_scored: int = 0
    # The schedule follows tokens, since the number of steps depends on the number of ranks.
    tokens: int = 0
    best_las: float = -1.0


class Trainer:
    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        self.args, self.device = args, device
        self.stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self.stop.set())
        last = args.out / 'last.pt'
        saved = load_checkpoint(last)
        if saved and saved['encoder'] != args.encoder:
            raise SystemExit(f'error: {last} has --encoder {saved["encoder"]}. Pass that, or another --out.')

        self.transform = make_transform(args.encoder)
        self.train = Dataset(self.transform, args.train, cache=args.cache)
        self.dev = Dataset(self.transform, args.dev, cache=args.cache)
        if saved:
            self.transform.load_state_dict(saved['transform'])
        for field in self.transform.flattened_fields:
            if field.use_vocab:
                field.build(self.train, min_freq=2 if field.name == 'words' else 1)
        self.epoch_tokens = sum(map(len, self.train.build(10**9)))
        # A small treebank needs small batches, or an epoch is too few updates to learn from.
        batch_size = args.batch_size or min(1000, max(100, self.epoch_tokens // 50))
        self.train.build(
            batch_size, n_buckets=32, shuffle=True, distributed=True, n_workers=args.workers, seed=args.seed
        )
        self.transform.eval()
        self.dev.build(2000, n_buckets=32, distributed=True, even=False)

        torch.manual_seed(args.seed)
        self.model = BiaffineParser(self.transform, args.encoder).to(device)
        pretrained = {p for name, p in self.model.named_parameters() if name.startswith('encoder.transformer')}
        groups = [
            {'params': [p for p in self.model.parameters() if p not in pretrained], 'peak': args.lr},
            {'params': [p for p in self.model.parameters() if p in pretrained], 'peak': 5e-5},
        ]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True)
        self.progress = Progress(**saved['progress']) if saved else Progress()
        if saved:
            self.model.load_state_dict(saved['model'])
            self.optimizer.load_state_dict(saved['optimizer'])
            self.train.loader.load_state_dict(saved['loader'])
            self.say(f'Resuming from {last}, after {self.progress.tokens / self.epoch_tokens:.2f} epochs.')
        self.parallel = self.model
        if dist.is_initialized():
            # Without this option the gradients are regrouped after a run's first step. They would then be added in
            # another order after a resume, and the weights would drift from those of an unbroken run.
            self.parallel = DistributedDataParallel(self.model, find_unused_parameters=True)

    def run(self) -> None:
        progress = self.progress
        self.say(f'{self.train} on {self.train.loader.batch_sampler.world_size} rank(s)')
        while progress.epochs_scored < self.args.epochs:
            epoch, summary = progress.epochs_scored + 1, ''
            if progress.epochs_trained < epoch:
                summary = self.train_epoch(epoch)
                progress.epochs_trained = epoch
                self.save()
            self.transform.eval()
            uas, las = parse_dataset(self.model, self.dev, None) or (0.0, 0.0)
            self.say(f'epoch {epoch}: dev UAS {uas:.2f} LAS {las:.2f}{summary}')
            if las > progress.best_las:
                progress.best_las = las
                save_checkpoint(self.parser_state(), self.args.out / 'model.pt')
            progress.epochs_scored = epoch
            self.save()
        self.say(f'Best dev LAS {progress.best_las:.2f}, saved in {self.args.out / "model.pt"}.')

    def train_epoch(self, epoch: int) -> str:
        self.transform.train()
        self.model.train()
        loader = self.train.loader
        loader.set_epoch(epoch)
        rank, world_size = loader.batch_sampler.rank, loader.batch_sampler.world_size
        started = asked = time.perf_counter()
        waited, total_loss, n_tokens = 0.0, torch.zeros((), device=self.device), 0
        for batch in tqdm(loader, desc=f'epoch {epoch}', leave=False, disable=None if is_main() else True):
            waited += time.perf_counter() - asked
            # Seeded by the position, so that a resumed run drops what an unbroken one would.
            torch.manual_seed(hash((self.args.seed, self.progress.tokens, rank)))
            done = (self.progress.tokens + batch.step_tokens / 2) / (self.args.epochs * self.epoch_tokens)
            for group in self.optimizer.param_groups:
                group['lr'] = group['peak'] * max(0.0, min(done / 0.03, 1.02 - done, 1.0))
            loss = self.parallel(batch)
            # DistributedDataParallel averages over ranks, so this is the mean over all tokens of the step.
            (loss * world_size / batch.step_tokens).backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 5.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.progress.tokens += batch.step_tokens
            total_loss, n_tokens = total_loss + loss.detach(), n_tokens + batch.step_tokens
            # The signal may reach the ranks at different steps, and they must all stop at the same one.
            if sum_over_ranks([self.stop.is_set()], self.device)[0]:
                self.save()
                self.say(f'Stopped after {self.progress.tokens / self.epoch_tokens:.2f} epochs. Run again to resume.')
                raise SystemExit(128 + signal.SIGTERM)
            asked = time.perf_counter()
        mean_loss = sum_over_ranks([total_loss.item()], self.device)[0] / max(n_tokens, 1)
        seconds = time.perf_counter() - started
        return f', loss {mean_loss:.3f}, {seconds:.1f} s, of which {waited / seconds:.2%} waiting for data'

    def parser_state(self) -> dict[str, object]:
        return {
            'encoder': self.args.encoder,
            'transform': self.transform.state_dict(),
            'model': self.model.state_dict(),
        }

    def save(self) -> None:
        training = {'optimizer': self.optimizer.state_dict(), 'loader': self.train.loader.state_dict()}
        save_checkpoint(
            {**self.parser_state(), **training, 'progress': asdict(self.progress)}, self.args.out / 'last.pt'
        )

    @staticmethod
    def say(message: object) -> None:
        if is_main():
            print(message, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--train', type=Path, help='a CoNLL file (default: the synthetic sample)')
    parser.add_argument('--dev', type=Path, help='the CoNLL file to score after each epoch')
    parser.add_argument('--out', type=Path, default=Path('runs/sample'), help='the folder for checkpoints')
    parser.add_argument('--epochs', type=int, default=6)
    parser.add_argument('--encoder', metavar='NAME', help='a pretrained transformer, in place of the BiLSTM')
    parser.add_argument('--batch-size', type=int, help='tokens for each rank (default: 1000, less for small treebanks)')
    parser.add_argument('--lr', type=float, default=3e-3)
    parser.add_argument('--seed', type=int, default=1)
    parser.add_argument('--workers', type=int, default=0, help='loader processes for each rank')
    parser.add_argument('--cache', action='store_true', help='keep the data in a cache beside it')
    args = parser.parse_args()
    if (args.train is None) != (args.dev is None):
        parser.error('give both --train and --dev, or neither')
    args.train, args.dev = args.train or SAMPLE / 'train.conllu', args.dev or SAMPLE / 'dev.conllu'
    args.out.mkdir(parents=True, exist_ok=True)
    with launched() as device:
        Trainer(args, device).run()


if __name__ == '__main__':
    main()
