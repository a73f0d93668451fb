"""Tag and parse a CoNLL file, a .txt file of one tokenized sentence to a line or, with --raw, running text."""

import argparse
from pathlib import Path
from typing import Any

import torch
from inference import parse_dataset, segment_dataset
from model import BiaffineParser, make_transform
from running import barrier, is_main, launched, load_checkpoint, say
from segmenter import Segmenter, make_segments

from bucketdata import Dataset

# A longer paragraph is cut, which also ends a sentence.
MOST_CHARACTERS = 20_000


def checkpoint(path: Path) -> dict[str, Any]:
    saved = load_checkpoint(path)
    if saved is None:
        raise SystemExit(f'error: {path} is missing. Run train.py with --out {path.parent} to its end.')
    return saved


def segment(args: argparse.Namespace, output: Path, device: torch.device) -> None:
    saved = checkpoint(args.model / 'segmenter.pt')
    segments = make_segments()
    segments.load_state_dict(saved['transform'])
    segments.eval()
    model = Segmenter(segments)
    model.load_state_dict(saved['model'])
    text = Dataset(segments, args.data, cache=args.cache, split_at=MOST_CHARACTERS)
    text.build(MOST_CHARACTERS, n_buckets=32, distributed=True, even=False)
    segment_dataset(model.to(device), text, output)


def parse(args: argparse.Namespace, data: Path, device: torch.device) -> None:
    saved = checkpoint(args.model / 'model.pt')
    transform = make_transform(saved['encoder'], saved['tags'], saved['spaces'])
    transform.load_state_dict(saved['transform'])
    transform.eval()
    model = BiaffineParser(transform, saved['encoder'])
    model.load_state_dict(saved['model'])
    dataset = Dataset(transform, data, cache=args.cache)
    dataset.build(args.batch_size, n_buckets=32, distributed=True, even=False)
    scores = parse_dataset(model.to(device), dataset, args.pred)
    say(f'Wrote {len(dataset)} sentences to {args.pred}.')
    if scores:
        say(f'UAS {scores[0]:.2f} LAS {scores[1]:.2f}')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--model', type=Path, required=True, help='the --out folder of train.py')
    parser.add_argument('--data', type=Path, required=True)
    parser.add_argument('--pred', type=Path, required=True, help='the file to write')
    parser.add_argument('--raw', action='store_true', help='find the tokens and the sentences of --data first')
    parser.add_argument('--batch-size', type=int, default=2000)
    parser.add_argument('--cache', action='store_true', help='keep the data in a cache beside it, to bound memory')
    args = parser.parse_args()
    if args.pred.resolve() == args.data.resolve():
        parser.error('--pred would overwrite --data, and its gold labels with it')
    with launched() as device:
        if args.raw:
            # Beside the output, where all ranks can read it.
            tokens = args.pred.with_name(f'.{args.pred.name}.tokens.conllu')
            segment(args, tokens, device)
            parse(args, tokens, device)
            barrier()
            if is_main():
                tokens.unlink()
        else:
            parse(args, args.data, device)


if __name__ == '__main__':
    main()
