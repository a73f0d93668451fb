"""A paragraph as a cache holds it: its `# newdoc` and `# newpar` lines, and then one line of JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import narrow, offsets_of
from bucketdata.arrays.strings import Strings
from bucketdata.formats.lines.grid import BLANK_LINE
from bucketdata.formats.lines.line import token_values
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Blanks, Check, Failure, Format
from bucketdata.support.checks import shorten

# A character's label is the sum of what ends there. So 2 ends a token and a sentence, and 3 a multiword token.
TOKEN = 1
SENTENCE = 1
MULTIWORD = 2
_LABELS = '01234'
_PARAGRAPH = re.compile(rb'[^\n]+(?:\n[^\n]+)*')


@dataclass(frozen=True)
class Paragraph:
    """`breaks` has a digit for each character. Each of `multiwords` is a token, and then its words."""

    comments: Sequence[str]
    text: str
    breaks: str | None = None
    multiwords: Sequence[Sequence[str]] = ()

    def __str__(self) -> str:
        return '\n'.join([*self.comments, json.dumps([self.text, self.breaks, self.multiwords], ensure_ascii=False)])

    @staticmethod
    def of(text: str) -> Paragraph:
        *comments, last = text.rstrip('\n').split('\n')
        return Paragraph(comments, *json.loads(last))


class SegmentsFormat(Format):
    name = 'segments'
    suffixes = ('.conllu',)
    boundary = BLANK_LINE
    gap = 2
    _can_blank = True

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        matches = list(_PARAGRAPH.finditer(text))
        paragraphs = [Paragraph.of(match[0].decode()) for match in matches]
        lengths = np.array([len(each.text) for each in paragraphs], np.int64)
        code_points = np.frombuffer(''.join(each.text for each in paragraphs).encode('utf-32-le'), '<u4')
        points, ids = np.unique(code_points, return_inverse=True)
        columns = {'chars': TextColumn(narrow(ids), offsets_of(lengths), Strings.of(map(chr, points.tolist())))}
        if all(each.breaks is not None for each in paragraphs):
            breaks = TextColumn.of_tokens(''.join(each.breaks or '' for each in paragraphs), lengths)
            multiwords = [['\t'.join(words) for words in each.multiwords] for each in paragraphs]
            columns |= {'breaks': replace(breaks, kind='json'), 'multiwords': TextColumn.of_cells(multiwords)}
        starts, stops = np.array([match.span() for match in matches], np.int64).reshape(-1, 2).T
        return Chunk(text, starts, stops, np.arange(len(matches)), lengths, columns, len(matches))

    def check(self, chunk: Chunk, check: Check) -> Iterator[Failure]:
        for row in range(0 if 'breaks' in chunk.columns else len(chunk)):
            yield row, 0, 'raw text has no breaks to learn from. To predict them, call transform.eval() first.'

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        paragraph = Paragraph.of(text)
        length = len(paragraph.text)
        if 'chars' in edits:
            chars = token_values(edits['chars'], length)
            if not all(isinstance(char, str) and len(char) == 1 and char not in '\t\n\r' for char in chars):
                raise ValueError('it needs single characters, and no tab or line break among them.')
            paragraph = replace(paragraph, text=''.join(chars))
        if 'breaks' in edits:
            labels = list(map(str, token_values(edits['breaks'], length)))
            if odd := set(labels).difference(_LABELS):
                raise ValueError(f'a break is a whole number from 0 to 4, found {shorten(min(odd))}.')
            paragraph = replace(paragraph, breaks=''.join(labels))
        return str(paragraph)

    def _sentence_meta(self, text: str) -> tuple[dict[str, str], Mapping[str, Any]]:
        return super()._sentence_meta(text.rpartition('\n')[0])[0], {'text': Paragraph.of(text).text}

    def _blanked(self, text: str, blanks: Blanks) -> str:
        return text if 'breaks' in blanks.assigned else str(replace(Paragraph.of(text), breaks=None))
