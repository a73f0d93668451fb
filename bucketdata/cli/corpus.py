"""The arguments that say what a corpus is and how to read it."""

import argparse
import ast
import io
import re
import sys
from pathlib import Path
from typing import Any

from bucketdata.corpus.keywords import keywords_of
from bucketdata.fields.derived import Derived
from bucketdata.fields.raw import RawField
from bucketdata.files.paths import find_files, local_copies
from bucketdata.files.reading import HEAD_BYTES, open_bytes, open_text
from bucketdata.formats.arrow import Arrow, ArrowFormat
from bucketdata.formats.columns.format import ColumnsFormat
from bucketdata.formats.columns.transform import Columns
from bucketdata.formats.conll.format import CoNLLFormat
from bucketdata.formats.conll.transform import CoNLL
from bucketdata.formats.csv.transform import CSV
from bucketdata.formats.diagnosis import TREE_START
from bucketdata.formats.jsonl.format import JSONLines, JSONLinesFormat
from bucketdata.formats.text.transform import Text
from bucketdata.formats.tree.format import BracketsFormat
from bucketdata.formats.tree.transform import Tree
from bucketdata.transforms.chunk_transform import ChunkTransform
from bucketdata.transforms.transform import Slot, Transform, fields_in

_SUFFIXES = {
    'conll': CoNLLFormat.suffixes,
    'columns': (*ColumnsFormat.suffixes, '.csv'),
    'csv': (),
    'tree': (*BracketsFormat.suffixes, '.fid'),
    'jsonl': JSONLinesFormat.suffixes,
    'arrow': ArrowFormat.suffixes,
    'text': (),
}


def add_corpus_arguments(parser: argparse.ArgumentParser, words: bool = False) -> None:
    parser.add_argument('--format', choices=_SUFFIXES, help="default: told from the file's name and first lines")
    parser.add_argument('--encoding', help='default: UTF-8, or what a byte-order mark says')
    parser.add_argument(
        '--option', action='append', default=[], metavar='NAME=VALUE', help='a reader option, such as proj=True'
    )
    if words:
        parser.add_argument(
            '--column', help="the words' column: a position or a header's name, or a key for csv, jsonl and arrow"
        )


def reader_options(args: argparse.Namespace, transform: Transform) -> dict[str, Any]:
    options: dict[str, Any] = {'encoding': args.encoding} if args.encoding else {}
    if isinstance(transform, CSV):
        options['header'] = True
    known, takes_any = keywords_of(transform)
    for option in args.option:
        name, equals, text = option.partition('=')
        if not equals or not (takes_any or name in known):
            raise ValueError(f'--option takes NAME=VALUE with a name from {sorted(known)}, got {option!r}.')
        try:
            options[name] = ast.literal_eval(text.capitalize() if text in ('true', 'false') else text)
        except (ValueError, SyntaxError):
            options[name] = str.split if text == 'str.split' else text
    return options


def data_named(name: str) -> Any:
    """What to give `Dataset` for a file argument. `-` is standard input, read once and kept."""
    if name != '-':
        return name
    copy = io.BytesIO(sys.stdin.buffer.read())
    copy.name = '<stdin>'
    return copy


def make_transform(
    args: argparse.Namespace, data: Any, words: Slot = None, heads: RawField | None = None
) -> ChunkTransform:
    format = args.format or _guess_format(data, args.encoding or 'utf-8')
    column = getattr(args, 'column', None)
    if column and format in ('conll', 'tree', 'text'):
        raise ValueError(f'--column is for columns, csv, jsonl and arrow, and this is read as {format}. Leave it out.')
    if format == 'conll':
        return CoNLL(FORM=words, HEAD=heads)
    if format == 'tree':
        return Tree(words)
    if format == 'columns':
        return Columns({int(column or 0) if re.fullmatch(r'-?\d*', column or '') else column: words})
    if format == 'csv':
        # Without a field any column will do, and a file's first is always there.
        key = int(column) if column and column.isdecimal() else column or ('text' if words else 0)
        return CSV({key: [Derived(field, str.split) for field in fields_in(words)]})
    if format == 'text':
        return Text({'words': words})
    return (JSONLines if format == 'jsonl' else Arrow)({column or 'tokens': words})


def _guess_format(data: Any, encoding: str) -> str:
    found = (find_files(data, [suffix for suffixes in _SUFFIXES.values() for suffix in suffixes]) or [])[0]
    suffixes = set(Path(found.name.partition('::')[0].lower()).suffixes)
    by_suffix = [format for format, known in _SUFFIXES.items() if suffixes.intersection(known)]
    if len(by_suffix) == 1:
        return by_suffix[0]
    with local_copies([found]) as (file,):
        if isinstance(data, io.BytesIO):
            data.seek(0)
        with open_bytes(file) as opened:
            if opened.read(8).startswith((b'PAR1\x15', b'ARROW1\0')):
                return 'arrow'
        with open_text(file, encoding) as stream:
            head = stream.read(HEAD_BYTES)
    lines = [line for line in head.splitlines() if line.strip() and not line.startswith(b'#')]
    first = lines[0].strip() if lines else b''
    if not first or (first[:1].isdigit() and first.count(b'\t') >= 7):
        return 'conll'
    if not by_suffix and (first.startswith(b'(') or any(map(TREE_START.match, lines))):
        return 'tree'
    if not by_suffix and re.match(rb'\{|\[\s*(\{|$)', first):
        return 'jsonl'
    # Sentences differ in length, and the lines of a table do not.
    is_table = len({len(line.split()) for line in lines[:-1] if not line.startswith(b'-DOCSTART-')}) == 1
    return 'columns' if by_suffix or b'\t' in first or (is_table and len(lines) > 20) else 'conll'
