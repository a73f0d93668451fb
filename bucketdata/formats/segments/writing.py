"""Paragraphs with their breaks as CoNLL-U."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from bucketdata.errors import FormatError
from bucketdata.formats.segments.format import MULTIWORD, SENTENCE, TOKEN, Paragraph

logger = logging.getLogger(__name__)

Expand = Callable[[str], Sequence[str] | None]


class _Token(NamedTuple):
    start: int
    stop: int
    is_multiword: bool


def as_conllu(paragraphs: Iterable[Paragraph], expand: Expand, name: str) -> Iterator[bytes]:
    sent_ids = count(1)
    n_unlabelled = 0
    unexpanded = []
    for paragraph in paragraphs:
        n_unlabelled += paragraph.breaks is None
        text = paragraph.text
        comments = paragraph.comments
        for tokens in _sentences(text, paragraph.breaks or _at_spaces(text)):
            lines = [*comments, f'# sent_id = {next(sent_ids)}', f'# text = {text[tokens[0].start : tokens[-1].stop]}']
            comments = ()
            number = 1
            for start, stop, is_multiword in tokens:
                form = text[start:stop]
                misc = 'SpaceAfter=No' if text[stop : stop + 1].strip() else '_'
                words = _words_of(form, expand) if is_multiword else [form]
                if len(words) > 1:
                    lines.append(_line(f'{number}-{number + len(words) - 1}', form, misc))
                elif is_multiword:
                    unexpanded.append(form)
                lines += (_line(n, word, misc if len(words) == 1 else '_') for n, word in enumerate(words, number))
                number += len(words)
            yield '\n'.join(lines).encode() + b'\n\n'
    if n_unlabelled:
        logger.warning(
            '%s: %d paragraph(s) have no breaks, so each is one sentence, cut at spaces.', name, n_unlabelled
        )
    if unexpanded:
        logger.warning(
            '%s: %d multiword token(s), such as %r, are written as one word, since their words are not known. '
            'Give Segments an expand= that knows them.',
            name,
            len(unexpanded),
            unexpanded[0],
        )


def _sentences(text: str, breaks: str) -> Iterator[list[_Token]]:
    """A break at a space ends what came before that space, and a paragraph's end ends a sentence."""
    tokens: list[_Token] = []
    start = 0
    for match in re.finditer('[1-4]|.$', breaks):
        label = int(match[0])
        piece = text[start : match.end()]
        if piece.strip():
            stop = start + len(piece.rstrip())
            tokens.append(_Token(stop - len(piece.strip()), stop, label >= TOKEN + MULTIWORD))
        start = match.end()
        if tokens and (label in (TOKEN + SENTENCE, TOKEN + SENTENCE + MULTIWORD) or start == len(text)):
            yield tokens
            tokens = []


def _at_spaces(text: str) -> str:
    return ''.join(str(TOKEN) if char == ' ' else '0' for char in text)


def _words_of(form: str, expand: Expand) -> Sequence[str]:
    """A multiword token's words. One with a space stays one word, since CoNLL-U allows none in a multiword token."""
    words = expand(form) if form.split() == [form] else None
    if words is None:
        return [form]
    is_list = isinstance(words, list | tuple) and all(isinstance(word, str) for word in words)
    if not is_list or not all(word and word == ' '.join(word.split()) for word in words):
        raise FormatError(f'expand({form!r}) must give a list of words, or None; it gave {words!r}.')
    return words if len(words) > 1 else [form]


def _line(number: int | str, form: str, misc: str) -> str:
    return '\t'.join([str(number), form, *'_______', misc])
