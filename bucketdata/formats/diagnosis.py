"""Guesses at what a file holds, and the messages for a file that is not what it was taken for."""

import re
from collections import Counter
from collections.abc import Collection, Iterator

import numpy as np

from bucketdata.arrays.interned import place_of
from bucketdata.formats.lines.grid import Grid
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Doubt, Format
from bucketdata.support.checks import shorten

OWN_FORMAT = 'For a kind of file that is not built in, write a Format: see docs/custom.md.'
MAY_BE_RAGGED = 'If sentences differ in their columns, as with one for each predicate, pass ragged=True.'
# A phrase that opens a line.
TREE_START = re.compile(rb'^[ \t]*\(\s*(?:[^\s()]+\s*)?\(', re.MULTILINE)

_LOOKED_AT = 4096
_FOREIGN = {
    "Negra's export format": re.compile(rb'^#(BOS|FORMAT) \d', re.MULTILINE),
    'CCGbank': re.compile(rb'\AID=\S+ PARSER=|^\(<[TL] ', re.MULTILINE),
    "brat's standoff annotation": re.compile(rb'^T\d+\t\S+ \d+ \d+(;\d+ \d+)*\t', re.MULTILINE),
    "PubTator's standoff annotation": re.compile(rb'^\w+\|t\|.*\n\w+\|a\|', re.MULTILINE),
}
_LEAF = re.compile(rb'\([^\s()]* ([^\s()]+)\)')
_WORD_AND_TAG = re.compile(rb'\S+([/|_])[^\s/|_]+')


def guess_foreign(head: bytes) -> str | None:
    """Completes "the file ...", if it is of a format that we would misread, or refuse for a misleading reason."""
    head = head[:_LOOKED_AT]
    guesses = [name for name, sign in _FOREIGN.items() if sign.search(head)]
    leaves = _LEAF.findall(head.partition(b'\n')[0])
    if any(leaf.startswith(b'0=') for leaf in leaves) and all(re.match(rb'\d+=.', leaf) for leaf in leaves):
        guesses.append('discontinuous brackets')
    lines = [line.split() for line in _whole_lines(head) if not line.startswith(b'# ')]
    if b'\t' not in head and (max(map(len, lines), default=0) > 2 or len(set(map(len, lines))) > 1):
        marks = {match and match[1] for line in lines for match in map(_WORD_AND_TAG.fullmatch, line)}
        guesses += [f'word{mark.decode()}TAG' for mark in marks if mark and len(marks) == 1]
    return f'looks like {guesses[0]}, which needs a reader of its own. {OWN_FORMAT}' if guesses else None


def likely_separator(head: bytes, candidates: str) -> str | None:
    """The one of `candidates` that cuts most of the first lines into equally many cells."""
    lines = [re.sub(rb'"[^"]*"', b'x', line) for line in _whole_lines(head[:_LOOKED_AT]) if not line.startswith(b'#')]
    scores = {}
    for sep in candidates:
        counts = Counter(line.count(sep.encode()) for line in lines)
        scores[sep] = max((n_lines for count, n_lines in counts.items() if count), default=0)
    best = max(scores, key=scores.__getitem__)
    return best if 2 * scores[best] > len(lines) else None


def not_plain_text(head: bytes) -> str | None:
    """Why a file that is about to be read as a sentence to a line seems to be something else."""
    lines = _whole_lines(head[:_LOOKED_AT])
    rows = [line.split() for line in lines if not line.startswith((b'# ', b'-DOCSTART-'))]
    has_tabs = all(b'\t' in line for line in lines)
    is_numbered = [row[:1] for row in rows[:2]] == [[b'1'], [b'2']]
    has_breaks = len(rows) > 2 and re.search(rb'\S[ \t\r]*\n[ \t\r]*\n\S', head) is not None
    is_even = len(set(map(len, rows))) == 1 and (len(rows[0]) > 1 or has_breaks)
    # A few lines of prose may be equally long by chance.
    is_table = is_even and (is_numbered or len(rows) > 9 or (has_breaks and len(rows[0]) > 1))
    if guess := guess_foreign(head):
        cause = f'it {guess.removesuffix(".")}'
    elif TREE_START.match(head.lstrip()):
        cause = 'it looks like brackets. Read it with Tree'
    elif len(rows) > 1 and (has_tabs or is_table):
        cause = 'its lines look like columns. Read it with Columns or, if it is CoNLL, separate the columns by tabs'
    else:
        return None
    return f'it is read as a sentence to a line, but {cause}. If it is plain text, pass tokenizer=str.split.'


def comments_option(line: bytes, sep: str | None) -> str:
    """The `comments=` that covers lines like this one. Its prefix is long, so that it takes few tokens for comments."""
    prefix = re.match(rb'# \S+ |#+ ' if sep == ' ' else rb'#+ ', line)
    return f'comments={prefix[0].decode(errors="replace")!r}' if prefix else 'comments=True'


def wrong_width(line: bytes, found: int, width: int, sep: str = '\t') -> str:
    name = {'\t': 'tab', ' ': 'space', ',': 'comma', ';': 'semicolon'}.get(sep, repr(sep))
    if sep == '\t' and found == 1 and width > 1 and b' ' in line:
        remedy = 'Have spaces replaced the tabs?'
    elif sep == ' ' and width == 1:
        remedy = "If a token may hold spaces, pass sep='\\t'."
    else:
        remedy = f'Is a {name} missing?' if found < width else f'Is there a {name} too many?'
    return f'expected {width} {name}-separated columns, found {found}: {shorten(line)}. {remedy}'


def uneven_sentence(grid: Grid, line: int) -> str:
    return (
        f'found {grid.n_cells[line]} columns, unlike in the first line of this sentence: {shorten(grid.line(line))}. '
        'Is a cell missing in one of them, or a blank line?'
    )


def odd_cells(format: Format, chunk: Chunk, exempt: Collection[str] = ()) -> Iterator[Doubt]:
    """In each column, the first cell that is empty or has a space at its edge. A space alone is a token."""
    for name, column in chunk.columns.items():
        offsets = column.types.offsets.astype(np.int64)
        data = np.append(column.types.data, np.uint8(0))
        sizes = np.diff(offsets)
        is_odd = (sizes == 0) | ((sizes > 1) & ((data[offsets[:-1]] == ord(' ')) | (data[offsets[1:] - 1] == ord(' '))))
        if name not in exempt and is_odd.any():
            entry = int(is_odd.take(column.ids).argmax())
            row, token = place_of(column, entry)
            (cell,) = column.types.take(column.ids[entry : entry + 1])
            problem = f'has spaces around {shorten(cell)}' if cell else 'has an empty cell'
            remedy = 'Remove them, or give its field fn=per_token(str.strip)' if cell else 'Fill it in, as with _'
            line = format.token_lines(chunk.sentence_text(row))[token]
            yield row, line, name, f'column {name} {problem}, and is read as it stands. {remedy}.'


def _whole_lines(head: bytes) -> list[bytes]:
    """The lines of a file's head that are not blank, without a last one that may be cut short."""
    lines = head.split(b'\n')
    return [line.strip(b' \r') for line in (lines[:-1] if len(head) >= _LOOKED_AT else lines) if line.strip()]
