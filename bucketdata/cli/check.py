"""`bucketdata check`: every format error, with its line."""

import argparse
import json
from collections.abc import Iterator

from bucketdata.cli.corpus import add_corpus_arguments, data_named, make_transform, reader_options
from bucketdata.errors import FormatError
from bucketdata.fields.field import Field
from bucketdata.files.paths import find_files, local_copies
from bucketdata.formats.chunk_transform import source_of, suffixes_of
from bucketdata.formats.dependencies import get_arcs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('files', nargs='+', metavar='FILE', help='a path, a URL, or - for standard input')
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
    data, info = data_named(name), None
    transform = make_transform(args, data, heads=Field('arcs', use_vocab=False, fn=get_arcs))
    with local_copies(find_files(data, suffixes_of(transform)) or []) as files:
        source = source_of(transform, files, reader_options(args, transform) | {'on_error': 'skip'})
        for block in source.blocks():
            info = source.place(block.parse({'HEAD'})[1], info)
            faults = info.messages()
            if (unlisted := info.n_faulty - len(faults)) > 0:
                faults.append(f'{info.name}: and at least {unlisted:,} more faulty sentences after that line')
            yield info.n_sentences, faults
