"""`bucketdata profile`: how fast a corpus's words and characters are served."""

import argparse
import json
from dataclasses import asdict

from bucketdata.cli.corpus import add_corpus_arguments, data_named, make_transform, reader_options
from bucketdata.dataset import Dataset
from bucketdata.fields.field import Field
from bucketdata.fields.subword import SubwordField
from bucketdata.loading.profiling import profile_dataloader


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('file', help='a path, a URL, or - for standard input')
    parser.add_argument('--batch-size', type=int, default=5000, help='the token budget (default: %(default)s)')
    parser.add_argument('--buckets', type=int, default=32, help='default: %(default)s')
    parser.add_argument('--workers', type=int, default=0, help='loader processes (default: %(default)s)')
    parser.add_argument('--batches', type=int, default=200, help='the most batches to time (default: %(default)s)')
    parser.add_argument('--device', help='default: CUDA if there is one')
    parser.add_argument('--bin', metavar='DIR', help='serve from a cache in this folder')
    add_corpus_arguments(parser, words=True)


def run(args: argparse.Namespace) -> int:
    specials = '<pad>', '<unk>', '<bos>'
    fields = Field('words', *specials, lower=True), SubwordField('chars', *specials, fix_len=20)
    data = data_named(args.file)
    transform = make_transform(args, data, fields)
    dataset = Dataset(transform, data, cache=bool(args.bin), bin=args.bin, **reader_options(args, transform))
    for field in fields:
        field.build(dataset)
    dataset.build(args.batch_size, args.buckets, shuffle=True, n_workers=args.workers, device=args.device)
    profile = profile_dataloader(dataset.loader, args.batches, args.device)
    print(json.dumps(asdict(profile), indent=2) if args.json else f'{dataset}\n{profile}')
    return 0
