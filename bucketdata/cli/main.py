"""Parses the command line, and turns errors into one line."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from bucketdata.cli import binarize, cache, check, profile, stats
from bucketdata.files.urls import without_secrets

_COMMANDS = {
    'stats': (stats, 'count a corpus, and compare numbers of buckets'),
    'check': (check, 'list every format error with its line'),
    'binarize': (binarize, 'build caches ahead of time'),
    'cache': (cache, 'list, verify or prune a cache folder'),
    'profile': (profile, 'time the loader on a corpus'),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser('bucketdata', description='Inspect, check and cache treebanks and tagged corpora.')
    parser.add_argument('--version', action='version', version=f'bucketdata {_version()}')
    commands = parser.add_subparsers(dest='command', required=True, metavar='COMMAND')
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f'{summary.capitalize()}.')
        module.add_arguments(command)
        command.add_argument('--json', action='store_true', help='report as JSON')
        command.add_argument('-v', '--verbose', action='store_true', help='log what is built and why; show tracebacks')
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        parser.error(f'unrecognized arguments: {" ".join(map(without_secrets, unknown))}')
    logging.basicConfig(format='%(message)s')
    logging.getLogger('bucketdata').setLevel(logging.INFO if args.verbose else logging.NOTSET)
    try:
        status: int = _COMMANDS[args.command][0].run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.verbose:
            raise
        print(f'bucketdata: error: {str(error) or repr(error)}', file=sys.stderr)
        return 1
    return status


def _version() -> str:
    try:
        return version('bucketdata')
    except PackageNotFoundError:
        return '(not installed)'
