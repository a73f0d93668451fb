"""A sentence as it was written: its multiword tokens, the spaces between its tokens, and its text."""

import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

from bucketdata.errors import LineError
from bucketdata.fields.kind import NO_SPACE, SPACE
from bucketdata.formats.conll.attributes import set_attribute, value_in
from bucketdata.formats.conll.comments import comment_value, set_comment
from bucketdata.formats.conll.lines import MISC, Entry, Lines
from bucketdata.support.checks import shorten

Range = tuple[int, int, str]


class Token(NamedTuple):
    """A word that is in no range, or a range. Its `words` start at number `first`, and `entry` is its own line."""

    entry: Entry
    first: int
    words: list[Entry]

    @property
    def has_space_after(self) -> bool:
        return value_in(self.entry[MISC], 'SpaceAfter') != 'No'


def tokens_of(lines: Lines) -> list[Token]:
    words = lines.words()
    tokens = []
    n_seen = 0
    n_covered = 0
    for line, entry in enumerate(lines.entries):
        if entry.is_range:
            first, last = map(int, entry['ID'].split('-'))
            if fault := _fault_in_range(first, last, n_covered, len(words)):
                raise LineError(line, f'{fault} Correct it, or remove its line.')
            if first != n_seen + 1:
                raise LineError(line, f'the range {first}-{last} is not right above word {first}. Move it there.')
            tokens.append(Token(entry, first, words[first - 1 : last]))
            n_covered = last
        elif entry.is_word:
            n_seen += 1
            if n_seen > n_covered:
                tokens.append(Token(entry, n_seen, [entry]))
                n_covered = n_seen
    return tokens


def text_of(tokens: Sequence[Token]) -> str:
    return ''.join(token.entry['FORM'] + ' ' * token.has_space_after for token in tokens).removesuffix(' ')


def spaces_of(lines: Lines, with_empty_nodes: bool) -> list[str]:
    """For each word, whether a space comes before it. One does at the start, and before an empty node."""
    joined = set()
    has_space = True
    for token in tokens_of(lines):
        joined.update(token.words[int(has_space) :])
        has_space = token.has_space_after
    return [NO_SPACE if entry in joined else SPACE for entry in lines.read_by_fields(with_empty_nodes)]


def ranges_of(lines: Lines) -> list[Range]:
    ranges = (token for token in tokens_of(lines) if token.entry.is_range)
    return [(first, first + len(words) - 1, entry['FORM']) for entry, first, words in ranges]


def are_ranges(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(each, list | tuple) and len(each) == 3 for each in value)


def set_ranges(lines: Lines, ranges: Any) -> None:
    """`SpaceAfter` moves between a range and its words."""
    before = tokens_of(lines)
    words = lines.words()
    known = ranges_of(lines)
    forms = _checked_forms(ranges, len(words), known)
    for token in (each for each in before if each.entry.is_range):
        form = forms.pop((token.first, token.first + len(token.words) - 1), None)
        if form is None:
            _dissolve(lines, token)
        else:
            token.entry['FORM'] = form
    for (first, last), form in forms.items():
        entry = lines.add_before(words[first - 1])
        entry['ID'] = f'{first}-{last}'
        entry['FORM'] = form
        set_attribute(entry, MISC, 'SpaceAfter', value_in(words[last - 1][MISC], 'SpaceAfter'))
        for word in words[first - 1 : last]:
            set_attribute(word, MISC, 'SpaceAfter', '_')


@contextmanager
def text_following(lines: Lines) -> Iterator[None]:
    """A `# text` that the tokens spelled before the block follows their changes in it."""
    before = text_of(tokens_of(lines))
    yield
    if comment_value(lines, 'text') == before != '_':
        set_comment(lines, 'text', text_of(tokens_of(lines)))


def complete(lines: Lines, sent_id: int, spaces: Sequence[str]) -> None:
    """Add what CoNLL-U requires to a sentence of plain text, given whether a space came before each word."""
    for entry in lines.entries:
        entry.cells = [unicodedata.normalize('NFC', cell) for cell in entry.cells]
    tokens = tokens_of(lines)
    for token, following in pairwise(tokens):
        # An accent that a tokenizer has cut off must not join its letter again in the text.
        stays_apart = unicodedata.is_normalized('NFC', token.entry['FORM'] + following.entry['FORM'])
        if spaces[following.first - 1] == NO_SPACE and stays_apart:
            set_attribute(token.entry, MISC, 'SpaceAfter', 'No')
    for name, value in (('sent_id', sent_id), ('text', text_of(tokens))):
        if comment_value(lines, name) == '_':
            lines.add_comment(f'# {name} = {value}')


def _dissolve(lines: Lines, token: Token) -> None:
    lines.remove([token.entry])
    if MISC in lines.columns and ''.join(word['FORM'] for word in token.words) == token.entry['FORM']:
        for word in token.words[:-1]:
            set_attribute(word, MISC, 'SpaceAfter', 'No')
    if not token.has_space_after:
        set_attribute(token.words[-1], MISC, 'SpaceAfter', 'No')


def _checked_forms(ranges: Any, n_words: int, known: Sequence[Range]) -> dict[tuple[int, int], str]:
    """Each range's form, by its first and last word."""
    kinds = (Integral, Integral, str)
    if not are_ranges(ranges) or not all(all(map(isinstance, each, kinds)) for each in ranges):
        raise ValueError(f"a range is (first word, last word, form), as in (1, 2, 'du'); found {shorten(str(ranges))}.")
    forms = {}
    n_covered = 0
    for first, last, form in sorted(map(tuple, ranges)):
        if fault := _fault_in_range(first, last, n_covered, n_words):
            raise ValueError(fault)
        if form.split() != [form] and (first, last, form) not in known:
            raise ValueError(f'the form of the range {first}-{last}, {shorten(form)}, is empty or holds white space.')
        forms[int(first), int(last)] = form
        n_covered = last
    return forms


def _fault_in_range(first: int, last: int, n_covered: int, n_words: int) -> str | None:
    if not 1 <= first < last <= n_words:
        return f'the range {first}-{last} must cover two or more of the words 1 to {n_words}.'
    return f'the range {first}-{last} overlaps the token before it.' if first <= n_covered else None
