"""`bucketdata binarize`: build caches ahead of the jobs that will read them."""

import argparse
import importlib
import json
import os
import sys
from contextlib import ExitStack

from bucketdata.cli.corpus import add_corpus_arguments, data_named, make_transform, reader_options
from bucketdata.dataset import Dataset
from bucketdata.fields.kind import kind_of
from bucketdata.files.urls import without_secrets
from bucketdata.sampling.budget import NO_CAP
from bucketdata.support.checks import import_extra
from bucketdata.transforms.transform import Transform


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('files', nargs='+', metavar='FILE', help='each is one dataset; quote a glob to join files')
    parser.add_argument('--bin', required=True, metavar='DIR', help='the cache folder')
    where = parser.add_mutually_exclusive_group()
    where.add_argument('--jobs', type=int, metavar='N', help='pool processes (default: the usable CPUs)')
    where.add_argument('--scheduler', metavar='ADDRESS', help="build on this Dask scheduler's workers")
    parser.add_argument(
        '--transform',
        metavar='MODULE:NAME',
        help='a Transform, or a function that returns one, whose field layers are built too. '
        'Missing vocabularies are built on the first FILE',
    )
    parser.add_argument(
        '--min-freq', action='append', default=[], metavar='FIELD=N', help="the min_freq of a field's vocabulary"
    )
    parser.add_argument('--force', action='store_true', help='rebuild what is there')
    add_corpus_arguments(parser)


def run(args: argparse.Namespace) -> int:
    given = _import_transform(args.transform) if args.transform else None
    fields = {field.name: field for field in (given.flattened_fields if given else ()) if kind_of(field).has_ids}
    min_freqs = {name: count for name, _, count in (entry.partition('=') for entry in args.min_freq)}
    if not min_freqs.keys() <= fields.keys() or not all(count.isdecimal() for count in min_freqs.values()):
        raise ValueError(
            f'--min-freq takes FIELD=N for the fields of --transform, {list(fields)}; got {args.min_freq}.'
        )
    reports = []
    with ExitStack() as stack:
        executor = None
        if args.scheduler:
            client = stack.enter_context(import_extra('distributed', 'dask').Client(args.scheduler, timeout=15))
            executor = client.get_executor(pure=False)
        for name in args.files:
            data = data_named(name)
            transform = make_transform(args, data) if given is None else given
            options = {'n_jobs': args.jobs, 'executor': executor, **reader_options(args, transform)}
            dataset = Dataset(transform, data, cache=True, binarize=args.force, bin=args.bin, **options)
            for field in fields.values():
                if kind_of(field).uses_vocab:
                    field.build(dataset, min_freq=int(min_freqs.get(field.name, 1)))
            if given is not None:
                dataset.build(NO_CAP)
            layers = [str(layer.path) for layer in dataset._layers()]
            reports.append({'file': without_secrets(name), 'sentences': len(dataset), 'layers': layers})
            if not args.json:
                print(f'{without_secrets(name)}: {len(dataset):,} sentences in {len(layers)} layer(s) under {args.bin}')
    if args.json:
        print(json.dumps(reports, indent=2))
    return 0


def _import_transform(reference: str) -> Transform:
    module, _, name = reference.partition(':')
    # As under `python -m`, the working folder comes first.
    sys.path.insert(0, os.getcwd())
    found = getattr(importlib.import_module(module), name, None)
    transform = found() if callable(found) and not isinstance(found, Transform) else found
    if not isinstance(transform, Transform):
        raise ValueError(
            f'--transform {reference} is not MODULE:NAME of a Transform or of a function that returns one.'
        )
    return transform
