"""Train a parser and a segmenter on some treebanks. Run it again with the same --out to resume."""

from __future__ import annotations

import argparse
import signal
import threading
from pathlib import Path
from typing import Any

import torch
from inference import parse_dataset, score_breaks
from model import BiaffineParser, make_transform
from running import launched, load_checkpoint, say
from segmenter import Segmenter, make_segments
from training import Task, Trainer

from bucketdata import Dataset, Transform

SAMPLE = Path(__file__).parent / 'sample'
# A few sentences. Shorter rows would show the segmenter too few places where one follows another.
TRAINING_CHARACTERS = 500


def parser_task(args: argparse.Namespace, saved: dict[str, Any] | None, device: torch.device) -> Task:
    settings = {'encoder': args.encoder, 'tags': saved['tags'] if saved else True, 'spaces': args.spaces}
    for name in ('encoder', 'spaces'):
        if saved and saved[name] != settings[name]:
            raise SystemExit(f'error: {args.out / "last.pt"} has --{name} {saved[name]}. Pass that, or another --out.')
    transform = make_transform(**settings)
    limits = (args.batch_size or 100, args.batch_size or 1000)
    train, dev = built_data(args, transform, saved, rare='words', limits=limits)
    say(f'{train} on {train.loader.batch_sampler.world_size} rank(s)')
    torch.manual_seed(args.seed)
    model = BiaffineParser(transform, args.encoder).to(device)

    def evaluate() -> tuple[float, str]:
        transform.eval()
        uas, las = parse_dataset(model, dev, None) or (0.0, 0.0)
        return las, f'UAS {uas:.2f} LAS {las:.2f}'

    return Task(model, train, evaluate, 'las', 'epoch', args.out / 'model.pt', args.out / 'last.pt', settings)


def segmenter_task(args: argparse.Namespace, saved: dict[str, Any] | None, device: torch.device) -> Task:
    segments = make_segments()
    limits = (TRAINING_CHARACTERS, 3000)
    train, dev = built_data(args, segments, saved, rare='chars', limits=limits, split_at=TRAINING_CHARACTERS)
    torch.manual_seed(args.seed)
    model = Segmenter(segments).to(device)

    def evaluate() -> tuple[float, str]:
        segments.train()
        f1 = score_breaks(model, dev)
        return f1, f'F1 {f1:.2f}'

    checkpoints = args.out / 'segmenter.pt', args.out / 'segmenter-last.pt'
    return Task(model, train, evaluate, 'f1', 'segmenter, pass', *checkpoints, {})


def built_data(
    args: argparse.Namespace,
    transform: Transform,
    saved: dict[str, Any] | None,
    rare: str,
    limits: tuple[int, int],
    **options: Any,
) -> tuple[Dataset, Dataset]:
    """The training and the dev data. `limits` are those of the batch size.

    The field `rare` leaves what occurs once out of its vocabulary, so that a model learns what `unk` is.
    """
    train = Dataset(transform, args.train, cache=args.cache, **options)
    dev = Dataset(transform, args.dev, cache=args.cache, **options)
    if saved:
        transform.load_state_dict(saved['transform'])
    for field in transform.flattened_fields:
        if field.use_vocab:
            field.build(train, min_freq=2 if field.name == rare else 1)
    # A small treebank needs small batches, or an epoch is too few updates to learn from.
    batch_size = min(max(sum(train.build(10**9).sizes) // 50, limits[0]), limits[1])
    train.build(batch_size, n_buckets=32, shuffle=True, distributed=True, n_workers=args.workers, seed=args.seed)
    transform.eval()
    return train, dev.build(2000, n_buckets=32, distributed=True, even=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--train', type=Path, nargs='+', help='CoNLL files (default: the synthetic sample)')
    parser.add_argument('--dev', type=Path, nargs='+', help='the CoNLL files to score after each epoch')
    parser.add_argument('--out', type=Path, default=Path('runs/sample'), help='the folder for checkpoints')
    parser.add_argument('--epochs', type=int, default=6)
    parser.add_argument('--encoder', metavar='NAME', help='a pretrained transformer, in place of the BiLSTM')
    parser.add_argument('--spaces', action='store_true', help='give the encoder no space where the text has none')
    parser.add_argument('--batch-size', type=int, help="the parser's words for each rank (default: up to 1000)")
    parser.add_argument('--lr', type=float, default=3e-3)
    parser.add_argument('--seed', type=int, default=1)
    parser.add_argument('--workers', type=int, default=0, help='loader processes for each rank')
    parser.add_argument('--cache', action='store_true', help='keep the data in a cache beside it')
    args = parser.parse_args()
    if (args.train is None) != (args.dev is None):
        parser.error('give both --train and --dev, or neither')
    if args.spaces and args.encoder is None:
        parser.error('--spaces needs --encoder')
    args.train = args.train or SAMPLE / 'train.conllu'
    args.dev = args.dev or SAMPLE / 'dev.conllu'
    args.out.mkdir(parents=True, exist_ok=True)
    with launched() as device:
        stop = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: stop.set())
        saved = load_checkpoint(args.out / 'last.pt')
        las = Trainer(parser_task(args, saved, device), saved, args, stop).run()
        saved = load_checkpoint(args.out / 'segmenter-last.pt')
        Trainer(segmenter_task(args, saved, device), saved, args, stop).run()
        say(f'Best dev LAS {las:.2f}, saved in {args.out / "model.pt"}.')


if __name__ == '__main__':
    main()
