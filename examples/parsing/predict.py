"""Parse a CoNLL file, or a .txt file of one tokenized sentence to a line, and write CoNLL in source order."""

import argparse
from pathlib import Path

import torch
from model import BiaffineParser, make_transform
from running import is_main, launched, parse_dataset

from bucketdata import Dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--model', type=Path, required=True, help='the --out folder of train.py')
    parser.add_argument('--data', type=Path, required=True)
    parser.add_argument('--pred', type=Path, required=True, help='the file to write')
    parser.add_argument('--batch-size', type=int, default=2000)
    parser.add_argument('--cache', action='store_true', help='keep the data in a cache beside it, to bound memory')
    args = parser.parse_args()
    with launched() as device:
        saved = torch.load(args.model / 'model.pt', map_location='cpu', weights_only=True)
        transform = make_transform(saved['encoder'])
        transform.load_state_dict(saved['transform'])
        transform.eval()
        model = BiaffineParser(transform, saved['encoder'])
        model.load_state_dict(saved['model'])
        dataset = Dataset(transform, args.data, cache=args.cache)
        dataset.build(args.batch_size, n_buckets=32, distributed=True, even=False)
        scores = parse_dataset(model.to(device), dataset, args.pred)
        if is_main():
            print(f'Wrote {len(dataset)} sentences to {args.pred}.')
            if scores:
                print(f'UAS {scores[0]:.2f} LAS {scores[1]:.2f}')


if __name__ == '__main__':
    main()
