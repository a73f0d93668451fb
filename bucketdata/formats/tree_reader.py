"""Parses and renders Penn-style brackets."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from bucketdata.checks import import_extra
from bucketdata.columns.arrays import narrow
from bucketdata.columns.text import TextColumn
from bucketdata.formats.chunk import Chunk, Fault, Findings
from bucketdata.formats.constituents import Node, binary_spans, convert, is_tag, is_word, tags_of
from bucketdata.formats.grid import column_texts
from bucketdata.formats.reader import (
    MAX_FAULTS_PER_CHUNK,
    MAX_SENTENCE_BYTES,
    MAX_SENTENCE_TOKENS,
    TOO_LONG,
    Reader,
    shorten,
)
from bucketdata.streams import not_utf8

MAX_TREE_DEPTH = 300
WHITESPACE = ' \t\n\r\f\v'

# A tag with its word, an opening bracket with its label, a closing bracket, or stray text.
_ITEM = re.compile(r'\(\s*([^\s()]+)\s+([^\s()]+)\s*\)|\(\s*([^\s()]*)|(\))|([^\s()]+)', re.ASCII)
_TAGGED, _OPEN, _CLOSE = 2, 3, 4
_METADATA = ('ID', 'CODE')
_FUNCTION_TAGS = re.compile(r'^([^-=]+)[-=].*')


def escape(word: str) -> str:
    """A word with its round brackets spelled as treebanks spell them."""
    return word.replace('(', '-LRB-').replace(')', '-RRB-')


def unescape(word: str) -> str:
    """The reverse of `escape`."""
    return re.sub('-([LR])RB-', lambda match: '(' if match[1] == 'L' else ')', word) if 'RB-' in word else word


def to_brackets(tree: Any) -> str:
    """A tree on one line."""
    parts, stack = [], [tree]
    while stack:
        node = stack.pop()
        if node is None:
            parts.append(')')
            continue
        text = str(node if is_word(node) else node.label())
        unnamed = not text and (is_word(node) or is_tag(node))
        if unnamed or node == [] or any(character in text for character in WHITESPACE):
            raise ValueError(f'{shorten(text)} is empty, or holds whitespace, which brackets cannot express.')
        parts.append(f' {escape(text)}' if is_word(node) else f' ({escape(text)}')
        if not is_word(node):
            stack += [None, *reversed(node)]
    return ''.join(parts)[1:]


class _Malformed(ValueError):
    def __init__(self, position: int, message: str) -> None:
        super().__init__(message)
        self.position = position


@dataclass(frozen=True)
class TreeReader(Reader):
    name = 'brackets'
    suffixes = ('.ptb', '.mrg', '.psd', '.pid', '.tree', '.trees', '.penn', '.parse')
    # A bracket at the start of a line starts a tree. Without this rule, one lost bracket would swallow a file.
    boundary = re.compile(rb'\n(?=\()')
    gap = 1

    keep_empty: bool = False
    traces: bool = False
    strip_function_tags: bool = False
    unescape: bool = False
    records_root: bool = True

    def stores(self, column: str) -> bool:
        return column != 'TREE'

    def parse(self, text: bytes, wanted: Collection[str] | None) -> tuple[Chunk, Findings]:
        findings, places, trees, line = Findings(text.count(b'\n')), [], [], 0
        for start, stop in pairwise([0, *(match.end() for match in self.boundary.finditer(text)), len(text)]):
            found = self._read_segment(text[start:stop], line, findings)
            line += text.count(b'\n', start, stop)
            for first, last, tree in found:
                if len(tree):
                    places.append((start + first, start + last, findings.n_found))
                    trees.append(tree)
                else:
                    findings.left_out['tree(s) with no words'] = findings.left_out.get('tree(s) with no words', 0) + 1
                findings.n_found += 1
        findings.root = trees[0].label() if trees and self.records_root else None
        tags = [list(tags_of(tree)) for tree in trees]
        lengths = np.array(list(map(len, tags)), np.int64)
        starts, stops, numbers = np.array(places, np.int64).reshape(-1, 3).T
        chunk = Chunk(text, starts, stops, numbers, lengths)
        chunk.columns['WORD'] = TextColumn.of([tag[0] for tag in chain.from_iterable(tags)], lengths)
        chunk.columns['POS'] = TextColumn.of([tag.label() for tag in chain.from_iterable(tags)], lengths)
        if wanted is None or 'CHART' in wanted:
            charts = [binary_spans(tree) for tree in trees]
            firsts, lasts, labels = ([span[i] for chart in charts for span in chart] for i in range(3))
            column = TextColumn.of(labels, list(map(len, charts)))  # type: ignore[arg-type]
            corners = narrow(np.array([firsts, lasts], np.int64).T.copy())
            chunk.columns['CHART'] = TextColumn(
                column.ids, column.offsets, column.types, 'spans', corners, narrow(lengths + 1)
            )
        return chunk, findings

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        if column != 'TREE':
            return super().cell(chunk, row, column)
        return convert(next(self._trees_in(chunk.excerpt(row)))[2], import_extra('nltk', 'trees').Tree)

    def render(self, excerpt: str, edits: Mapping[str, Any]) -> str:
        if 'CHART' in edits:
            raise ValueError('a chart has no place in brackets. Make a tree of it with Tree.build, and assign that.')
        if 'TREE' in edits:
            excerpt = self._replacement(excerpt, edits['TREE'])
        for column, group in (('POS', 1), ('WORD', 2)):
            if column in edits:
                tags = self._word_matches(excerpt)
                texts = column_texts(edits[column], len(tags), column, WHITESPACE)
                for tag, text in zip(reversed(tags), reversed(texts), strict=True):
                    excerpt = excerpt[: tag.start(group)] + escape(text) + excerpt[tag.end(group) :]
        return excerpt

    def _replacement(self, excerpt: str, tree: Any) -> str:
        if not isinstance(tree, str) and not (isinstance(tree, list) and hasattr(tree, 'label')):
            raise ValueError(f'expected an nltk.Tree or its brackets, found {shorten(repr(tree))}.')
        text = ' '.join(re.split(r'\s+', tree.strip(), flags=re.ASCII)) if isinstance(tree, str) else to_brackets(tree)
        n_words, expected = len(self._word_matches(text)), len(self._word_matches(excerpt))
        if len(list(self._trees_in(text))) != 1 or n_words != expected:
            raise ValueError(f'expected one tree over {expected} words, found {n_words} in {shorten(text)}.')
        # The sentence's identifier is no part of its tree, and outlives it.
        identifier = re.search(r'\(ID\s+[^\s()]+\s*\)(?=\s*\)$)', excerpt, re.ASCII)
        return f'{text[:-1]} {identifier[0]})' if identifier and identifier[0] not in text else text

    def _word_matches(self, text: str) -> list[re.Match[str]]:
        return [item for item in _ITEM.finditer(text) if item.lastindex == _TAGGED and self._is_word(item[1], item[2])]

    def _is_word(self, tag: str, word: str) -> bool:
        is_empty = tag == '-NONE-' or (self.traces and (word == '0' or word[0] == '*'))
        return tag not in _METADATA and (self.keep_empty or not is_empty)

    def _read_segment(self, segment: bytes, line: int, findings: Findings) -> list[tuple[int, int, Node]]:
        """The trees between two boundaries, with byte positions. After any fault, none of them can be trusted."""
        try:
            if len(segment) > MAX_SENTENCE_BYTES:
                raise _Malformed(0, TOO_LONG)
            text, found, characters, position = segment.decode(), [], 0, 0
            for first, last, tree in self._trees_in(text):
                start = position + len(text[characters:first].encode())
                characters, position = last, start + len(text[first:last].encode())
                found.append((start, position, tree))
            return found
        except UnicodeDecodeError as error:
            fault = Fault(line + segment.count(b'\n', 0, error.start), not_utf8(error))
        except _Malformed as error:
            fault = Fault(line + (text.count('\n', 0, error.position) if error.position else 0), str(error))
        findings.faults += [fault] * (len(findings.faults) < MAX_FAULTS_PER_CHUNK)
        findings.n_faulty += 1
        findings.n_found += 1
        return []

    def _trees_in(self, text: str) -> Iterator[tuple[int, int, Node]]:
        """Each tree with its extent, without metadata, empty elements and the phrases that held nothing else."""
        stack: list[Node] = []
        start = n_words = previous = 0
        for item in _ITEM.finditer(text):
            kind = item.lastindex
            if not stack:
                start, n_words = item.start(), 0
            if kind == _TAGGED:
                tag, word = item.group(1, 2)
                kept = [Node(tag, (unescape(word) if self.unescape else word,))] if self._is_word(tag, word) else []
                n_words += 1
                if n_words > MAX_SENTENCE_TOKENS:
                    raise _Malformed(start, TOO_LONG)
                if stack:
                    stack[-1] += kept
                else:
                    yield start, item.end(), Node('', kept)
            elif kind == _OPEN:
                stack.append(Node(_FUNCTION_TAGS.sub(r'\1', item[3]) if self.strip_function_tags else item[3]))
                if len(stack) > MAX_TREE_DEPTH:
                    raise _Malformed(
                        start, f'the tree is over {MAX_TREE_DEPTH} levels deep. Are closing brackets missing?'
                    )
            elif kind == _CLOSE and stack and previous != _OPEN:
                node = stack.pop()
                if not stack:
                    yield start, item.end(), node
                elif node:
                    stack[-1].append(node)
            else:
                raise _Malformed(item.start(), _unexpected(text, item, bool(stack)))
            previous = kind or 0
        if stack:
            raise _Malformed(
                start,
                f'unbalanced brackets: {len(stack)} left open in {shorten(text[start:])}. Is a ")" missing? '
                'If the tree goes on in a line that starts with "(", indent that line.',
            )


def _unexpected(text: str, item: re.Match[str], inside: bool) -> str:
    context = shorten(text[max(item.start() - 30, 0) : item.end() + 20].strip())
    if item.lastindex == _CLOSE and not inside:
        return f'unbalanced brackets: a ")" too many in {context}. Is a "(" missing?'
    if not inside:
        return f'found {shorten(item[0])} outside any brackets. Are the brackets unbalanced, or is this another format?'
    return (
        f'expected (TAG word) or a phrase in {context}. Is a bracket missing, or does a word hold a space or bracket?'
    )
