"""What the first tokens of a column file say against the options that it was read with."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from bucketdata.formats.diagnosis import comments_option, likely_separator
from bucketdata.formats.lines.delimited import QUOTED_SEPARATORS
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Doubt
from bucketdata.support.checks import shorten

NO_BREAKS = 'If no blank lines part the sentences, pass split_at=N, or sentence_by= with the column that numbers them.'
STRAY_QUOTES = 'If they are no part of the cells, save the file without them, or as CSV.'
_COLUMN_NAME = re.compile(r'(token|word|form|char|tag|label|sentence)s?([\W_]\D*)?|u?pos|ner', re.IGNORECASE)
_LABEL = re.compile(r'[BIESLU]-.*|[^a-z]*')
_ID_NAME = re.compile(r'sent(ence)?([\W_]\D*|id)?', re.IGNORECASE)
_LONGEST_LIKELY_SENTENCE = 1000


class Token(NamedTuple):
    """`line` counts from the first of the sentence at `row`."""

    row: int
    line: int
    text: str
    cells: list[str]

    def doubt(self, message: str) -> Doubt:
        return self.row, self.line, None, message


def comment_doubt(tokens: Sequence[Token], sep: str | None) -> Doubt | None:
    """A doubt if comments seem to be read as tokens. One sentence may start with `#`, but hardly all."""
    openers = [sentence[0] for sentence in _sentences(tokens)]
    marked = [token for token in openers if re.match('#+ ', token.text)]
    for token in marked:
        if sep != ' ' or '\t' in token.text or len(marked) == len(openers) > 1:
            remedy = f'If it is a comment, pass {comments_option(token.text.encode(), sep)}, or else comments=False.'
            return token.doubt(f'{shorten(token.text.rstrip())} is read as a token. {remedy}')
    return None


def header_doubt(tokens: Sequence[Token], header: Sequence[str], text: bytes) -> Doubt | None:
    """A doubt if the first token looks like a header, or the header like a token.

    A label ends many lines of the chunk's `text`, and its column's name only lines that are alike.
    """
    first = tokens[0].cells
    below = {token.cells[-1] for token in tokens[1:]}
    is_closed = len(first) > 1 and len(tokens) > max(100, 10 * len(below)) and not header
    is_named = any(map(_COLUMN_NAME.fullmatch, first)) or (is_closed and not _LABEL.fullmatch(first[-1]))
    if is_named and not any(map(str.isdigit, first)) and first[-1] not in below and not _ends_other_lines(first, text):
        remedy = 'Remove the title above it.' if header else 'If it is one, pass header=True, or else header=False.'
        return tokens[0].doubt(f'{first} is read as a token, and looks like a header. {remedy}')
    if len(header) > 1 and _ends_other_lines(header, text):
        return tokens[0].doubt(f'the header above, {header}, looks like a token. If it is one, pass header=False.')
    return None


def separator_doubt(tokens: Sequence[Token], head: bytes, sep: str | None) -> Doubt | None:
    likely = likely_separator(head, ',;|/') if len(tokens) > 1 == len(tokens[0].cells) else None
    if likely in (None, sep):
        return None
    return tokens[0].doubt(f'each line is read as one token. If {likely!r} separates columns, pass sep={likely!r}.')


def quote_doubt(tokens: Sequence[Token], sep: str | None) -> Doubt | None:
    """A doubt if cells keep quotes. R quotes every string."""
    quoted = [token for token in tokens if any(re.fullmatch('".+"', cell) for cell in token.cells)]
    odd = quoted if len(quoted) == len(tokens) > 1 else [each for each in quoted if sep == ' ' and '""""' in each.cells]
    if sep in QUOTED_SEPARATORS or not odd:
        return None
    return odd[0].doubt(f'the quotes in {shorten(odd[0].text.rstrip())} are read as they stand. {STRAY_QUOTES}')


def break_doubt(tokens: Sequence[Token], names: Sequence[str], chunk: Chunk) -> Doubt | None:
    if chunk.n_found == 1 and chunk.lengths[0] > _LONGEST_LIKELY_SENTENCE:
        return tokens[0].doubt(f'the file is read as one sentence of {chunk.lengths[0]:,} tokens. {NO_BREAKS}')
    for position in (position for position, name in enumerate(names) if _ID_NAME.fullmatch(name)):
        for sentence in _sentences(tokens):
            ids = [cell for token in sentence for cell in token.cells[position : position + 1]]
            if ids[:1] == [''] or len(set(ids) - {'', names[position]}) > 1:
                remedy = f'If it does, pass sentence_by={position}.'
                return sentence[0].doubt(f'the column {names[position]!r} seems to number other sentences. {remedy}')
    return None


def _ends_other_lines(cells: Sequence[str], text: bytes) -> bool:
    for match in re.finditer(re.escape(cells[-1].encode()) + rb'"?[ \t\r,;]*(\n|$)', text):
        before = text[text.rfind(b'\n', 0, match.start()) + 1 : match.start()]
        if before and not before[-1:].isalnum() and not before.lstrip(b'"').startswith((cells[0].encode(), b'#')):
            return True
    return False


def _sentences(tokens: Sequence[Token]) -> list[list[Token]]:
    return [list(group) for _, group in groupby(tokens, lambda token: token.row)]
