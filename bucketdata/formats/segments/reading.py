"""The paragraphs of a treebank and of raw text, each with its first line."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from itertools import groupby

from bucketdata.errors import FormatError, LineError
from bucketdata.files.reading import File
from bucketdata.formats.conll.format import CoNLLFormat
from bucketdata.formats.conll.surface import text_of, tokens_of
from bucketdata.formats.segments.format import MULTIWORD, SENTENCE, TOKEN, Paragraph
from bucketdata.sources.source import Source

Numbered = tuple[int, Paragraph]
_OPENING = re.compile(r'#[ \t]*new(doc|par)\b')
_NEWPAR = '# newpar'


def of_treebank(file: File, encoding: str, split_at: int | None) -> Iterator[Numbered]:
    run: list[Numbered] = []
    length = 0
    for line, sentence in _sentences(file, encoding):
        is_full = split_at is not None and length + len(sentence.text.rstrip(' ')) > split_at
        if run and (sentence.comments or is_full):
            yield _joined(run)
            run = []
            length = 0
        run.append((line, sentence))
        length += len(sentence.text)
    if run:
        yield _joined(run)


def of_raw_text(lines: Iterable[tuple[int, str]], split_at: int | None) -> Iterator[Numbered]:
    """The text is made to look like a treebank's, on which the model was trained: NFC, with single spaces."""
    cleaned = ((number, ' '.join(unicodedata.normalize('NFC', line).split())) for number, line in lines)
    for is_filled, group in groupby(cleaned, lambda pair: bool(pair[1])):
        comments = [_NEWPAR]
        for number, text in _cut(group, split_at) if is_filled else ():
            yield number, Paragraph(comments, text)
            comments = []


def _cut(lines: Iterable[tuple[int, str]], split_at: int | None) -> Iterator[tuple[int, str]]:
    """A paragraph is cut at a line's end if it can be, and else at a space."""
    first = 0
    run: list[str] = []
    length = 0
    for number, line in lines:
        for part in _parts(line, split_at or len(line)):
            if run and split_at is not None and length + len(part) > split_at:
                yield first, ' '.join(run)
                run = []
                length = 0
            first = first if run else number
            run.append(part)
            length += len(part) + 1
    yield first, ' '.join(run)


def _parts(line: str, most: int) -> Iterator[str]:
    start = 0
    while len(line) - start > most:
        space = line.rfind(' ', start, start + most + 1)
        yield line[start : space if space > 0 else start + most]
        start = space + 1 if space > 0 else start + most
    yield line[start:]


def _sentences(file: File, encoding: str) -> Iterator[Numbered]:
    """Each sentence as a paragraph of its own, with any space after it. It has comments only if it opens a real one."""
    source = Source(CoNLLFormat(ragged=True), [file], encoding)
    info = None
    for block in source.blocks():
        chunk, own = block.parse(())
        info = source.place(own, info)
        format = info.origin.format
        assert isinstance(format, CoNLLFormat)
        for row, first in enumerate(format._first_line_numbers(chunk).tolist()):
            line = info.first_line + first
            try:
                yield line, _labelled(format, chunk.sentence_text(row), opens_file=info.first_index + row == 0)
            except LineError as error:
                raise FormatError(f'{file.name}:{line + error.line}: {error}') from error


def _labelled(format: CoNLLFormat, text: str, opens_file: bool) -> Paragraph:
    lines = format._lines(text)
    tokens = tokens_of(lines)
    breaks = []
    for token in tokens:
        if not token.entry['FORM'].strip():
            raise LineError(lines.entries.index(token.entry), 'the token has no form, so no text has it. Give it one.')
        label = TOKEN + SENTENCE * (token is tokens[-1]) + MULTIWORD * token.entry.is_range
        breaks.append('0' * (len(token.entry['FORM']) - 1) + str(label) + '0' * token.has_space_after)
    comments = [entry.cells[0] for entry in lines.entries if entry.is_comment and _OPENING.match(entry.cells[0])]
    if (comments or opens_file) and not any('newpar' in comment.partition('=')[0] for comment in comments):
        comments.append(_NEWPAR)
    multiwords = [[entry['FORM'] for entry in (each.entry, *each.words)] for each in tokens if each.entry.is_range]
    return Paragraph(comments, text_of(tokens) + ' ' * tokens[-1].has_space_after, ''.join(breaks), multiwords)


def _joined(run: list[Numbered]) -> Numbered:
    line, first = run[0]
    text = ''.join(each.text for _, each in run)
    breaks = ''.join(each.breaks or '' for _, each in run).rstrip('0')
    multiwords = [words for _, each in run for words in each.multiwords]
    return line, Paragraph(first.comments, text[: len(breaks)], breaks, multiwords)
