"""`bucketdata check`: every format error, with its line."""

import argparse
import json
from collections.abc import Iterator

from bucketdata.cli.corpus import add_corpus_arguments, make_transform, reader_options
from bucketdata.errors import FormatError
from bucketdata.fields.field import Field
from bucketdata.formats.chunk_info import LineCounter, read_piece
from bucketdata.formats.dependencies import get_arcs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('files', nargs='+', metavar='FILE')
    add_corpus_arguments(parser)


def run(args: argparse.Namespace) -> int:
    reports = []
    for name in args.files:
        errors: list[str] = []
        sentences = 0
        try:
            for count, faults in _read(args, name):
                sentences += count
                errors += faults
        except (FormatError, OSError) as error:
            errors.append(str(error))
        reports.append({'file': name, 'sentences': sentences, 'errors': errors})
        if not args.json:
            print(*errors, f'{name}: {sentences:,} sound sentence(s), {len(errors):,} error(s)', sep='\n')
    if args.json:
        print(json.dumps(reports, indent=2))
    return int(any(report['errors'] for report in reports))


def _read(args: argparse.Namespace, name: str) -> Iterator[tuple[int, list[str]]]:
    """A chunk at a time, so that a file of any size can be checked."""
    transform = make_transform(args, name, heads=Field('arcs', use_vocab=False, fn=get_arcs))
    source = transform._source(name, **reader_options(args, transform) | {'on_error': 'skip'})
    counter = LineCounter(source.names)
    for piece in source.pieces():
        _, info = read_piece(piece, {'HEAD'})
        faults = counter.faults(info)
        if (unlisted := info.findings.n_faulty - len(faults)) > 0:
            faults.append(f'{source.names[info.file]}: and at least {unlisted:,} more faulty sentences after that line')
        yield info.n_sentences, faults
