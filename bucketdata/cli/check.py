"""`bucketdata check`: every format error with its line, and whatever may be misread."""

import argparse
import json
import logging
import re
from dataclasses import asdict, dataclass, field

from bucketdata.cli.corpus import add_corpus_arguments, data_named, make_transform, reader_options
from bucketdata.errors import FormatError
from bucketdata.fields.field import Field
from bucketdata.files.paths import find_files, local_copies
from bucketdata.files.urls import without_secrets
from bucketdata.formats.conll.dependencies import get_arcs
from bucketdata.sources.source import ChunkInfo
from bucketdata.transforms.chunk_transform import doubts_in

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('files', nargs='+', metavar='FILE', help='a path, a URL, or - for standard input')
    add_corpus_arguments(parser)


def run(args: argparse.Namespace) -> int:
    reports = []
    for name in args.files:
        report = _Report(without_secrets(name))
        try:
            _read(args, name, report)
        except (FormatError, OSError) as error:
            report.errors.append(str(error))
        reports.append(report)
        if not args.json:
            counts = f'{report.sentences:,} sound sentence(s), {len(report.errors):,} error(s)'
            print(*report.errors, f'{report.file}: {counts}', sep='\n')
    if args.json:
        print(json.dumps(list(map(asdict, reports)), indent=2))
    elif any(re.search(r'\b[Pp]ass \w+=', error) for report in reports for error in report.errors):
        logger.warning('On the command line, pass a reader option as --option NAME=VALUE.')
    return int(any(report.errors for report in reports))


@dataclass
class _Report:
    file: str
    sentences: int = 0
    errors: list[str] = field(default_factory=list)


def _read(args: argparse.Namespace, name: str, report: _Report) -> None:
    """A chunk at a time, so that a file of any size can be checked."""
    data = data_named(name)
    infos: list[ChunkInfo] = []
    transform = make_transform(args, data, heads=Field('arcs', use_vocab=False, fn=get_arcs))
    with local_copies(find_files(data, transform._format.suffixes) or []) as files:
        source = transform._source(files, **reader_options(args, transform) | {'on_error': 'skip'})
        for block in source.blocks():
            # A record may have any number of keys, and none of them is checked.
            wanted = block.origin.format.column_names() or ['tokens']
            info = source.place(block.parse(wanted)[1], infos[-1] if infos else None)
            infos.append(info)
            report.sentences += info.n_sentences
            report.errors += info.messages()
            if (unlisted := info.n_faulty - len(info.faults)) > 0:
                report.errors.append(f'{info.name}: and at least {unlisted:,} more faulty sentences after that line')
    report.errors += doubts_in(source, infos)
    if report.errors and not report.sentences and args.format is None:
        logger.warning('%s was read with %s. For another format, pass --format.', source.name, type(transform).__name__)
    if not any(info.n_found for info in infos):
        logger.warning('%s holds no sentences.', source.name)
