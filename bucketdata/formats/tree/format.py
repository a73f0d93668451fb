"""The format of Penn-style brackets."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import narrow
from bucketdata.files.reading import not_utf8
from bucketdata.formats import diagnosis
from bucketdata.formats.lines.line import column_texts
from bucketdata.formats.tree.constituents import JOIN, MARK, Node, binary_spans, is_tag, is_word
from bucketdata.formats.tree.nodes import Reading, tree_of
from bucketdata.formats.tree.regular import MAX_TREE_DEPTH, WHITESPACE, Forest, charts_of, forest_of, renamed
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Format
from bucketdata.sources.limits import MAX_FAULTS_PER_CHUNK, MAX_SENTENCE_BYTES, MAX_SENTENCE_TOKENS, TOO_LONG
from bucketdata.support.checks import import_extra, shorten

# `0`, `*` or a name between stars, with any numeric index.
USUAL_TRACES = r'(0|\*([^*]+\*)?)(-[0-9]+)*'

# A tag with its word, an opening bracket with its label, a closing bracket, or stray text.
_ITEM = re.compile(r'\(\s*([^\s()]+)\s+([^\s()]+)\s*\)|\(\s*([^\s()]*)|(\))|([^\s()]+)', re.ASCII)
# A bracket at the start of a line starts a tree. Without this rule, one lost bracket would swallow a file.
_TREE_START = re.compile(rb'\n(?=\()')
_TAGGED = 2
_OPEN = 3
_CLOSE = 4
_TREE_SLOT = 2
_METADATA = ('ID', 'CODE')
NOT_WORDS = (*_METADATA, '-NONE-')
# Between trees: a line of a Penn copyright header, an element with its text on one line, or a tag alone.
_MARKUP = re.compile(r'\*x\*.*|<(\w+)[^<>\n]*>(?!\s*\(|.*\)\s*\))[^<\n]*</\1>|</?[A-Za-z?!][^<>\n]*>')
_FUNCTION_TAGS = re.compile(r'^([^-=]+)[-=].*')


def escape(word: str) -> str:
    """Spell a word's round brackets as treebanks do, such as `-LRB-`."""
    return word.replace('(', '-LRB-').replace(')', '-RRB-')


def unescape(word: str) -> str:
    """Turn `-LRB-` and `-RRB-` in a word back into brackets."""
    return re.sub('-([LR])RB-', lambda match: '(' if match[1] == 'L' else ')', word) if 'RB-' in word else word


def to_brackets(tree: Any) -> str:
    """A tree on one line."""
    parts = []
    stack = [tree]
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


# A tree's start and stop in its text, the tree, and its tags.
_Found = tuple[int, int, Node, list[Node]]


class _Malformed(ValueError):
    def __init__(self, text_before: str, message: str) -> None:
        super().__init__(message)
        self.line = text_before.count('\n')


@dataclass(frozen=True)
class BracketsFormat(Format):
    name = 'brackets'
    suffixes = ('.ptb', '.mrg', '.psd', '.pid', '.tree', '.trees', '.penn', '.parse')
    boundary = _TREE_START
    gap = 1
    _keyed_options = ('keep_empty', 'traces', 'strip_function_tags', 'unescape', 'records_root')
    _made_columns = ('CHART',)

    keep_empty: bool = False
    traces: str | None = None
    strip_function_tags: bool = False
    unescape: bool = False
    records_root: bool = True
    left: bool = True
    implicit: bool = False
    mark: str = MARK

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BracketsFormat)  # No option changes how a tree is written.

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        forest = forest_of(text)
        with_charts = wanted is None or 'CHART' in wanted
        chunk = None if forest is None else self._chunk_of_forest(text, forest, with_charts)
        chunk = self._chunk_of_trees(text, with_charts) if chunk is None else chunk
        if n_empty := chunk.n_found - chunk.n_faulty - len(chunk):
            chunk.left_out['tree(s) with no words'] = n_empty
        if not self.records_root:
            chunk.attributes.clear()
        return chunk

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        if column != 'TREE':
            return chunk.columns[column].cell(row) if column in chunk.columns else ('_',) * int(chunk.lengths[row])
        return tree_of(chunk.sentence_text(row), self._reading(), import_extra('nltk', 'trees').Tree)

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        if 'CHART' in edits:
            raise ValueError('a chart has no place in brackets. Make a tree of it with Tree.build, and assign that.')
        if 'TREE' in edits:
            text = self._replacement(text, edits['TREE'])
        if 'POS' not in edits and 'WORD' not in edits:
            return text
        items = self._word_matches(text)
        position = 0
        pieces: list[str] = []
        tags, words = (
            map(escape, column_texts(edits[column], len(items), column, WHITESPACE))
            if column in edits
            else [item[group] for item in items]
            for column, group in (('POS', 1), ('WORD', 2))
        )
        for item, tag, word in zip(items, tags, words, strict=True):
            if not self._is_word(tag, word):
                raise ValueError(f'({tag} {word}) would not read back as a word.')
            pieces += text[position : item.start(1)], tag, text[item.end(1) : item.start(2)], word
            position = item.end(2)
        return ''.join([*pieces, text[position:]])

    def _guess_foreign(self, head: bytes) -> str | None:
        return diagnosis.guess_foreign(head)

    def _sentence_attribute(self, sentence: Any, name: str) -> Any:
        return sentence.values[_TREE_SLOT].pretty_print if name == 'pretty_print' else None

    def _chunk_of_forest(self, text: bytes, forest: Forest, with_charts: bool) -> Chunk | None:
        labels = forest.labels.types.tolist()
        words = forest.words.types.tolist()
        is_kept = np.array([self._keeps(label) for label in labels], bool).take(forest.labels.ids.take(forest.tags))
        if self.traces is not None:
            is_kept &= np.array([not self._is_trace(word) for word in words], bool).take(forest.words.ids)
        tags = forest.tags[is_kept]
        roots = np.flatnonzero(forest.parents < 0)
        lengths = np.diff(tags.searchsorted(roots), append=len(tags))
        if not len(tags) or lengths.max() > MAX_SENTENCE_TOKENS:
            return None
        numbers = np.flatnonzero(lengths)
        labels = list(map(self._phrase_label, labels))
        lengths = lengths[numbers]
        kept = roots[numbers]
        columns = {
            'WORD': renamed(forest.words, np.flatnonzero(is_kept), lengths, unescape if self.unescape else str),
            'POS': renamed(forest.labels, tags, lengths),
        }
        if with_charts:
            spans, corners = charts_of(forest, labels, tags, self.mark, self.left, self.implicit)
            columns['CHART'] = replace(spans, kind='spans', corners=corners, sides=narrow(lengths + 1))
        places = (forest.starts[kept], forest.stops[kept], numbers, lengths)
        root = labels[forest.labels.ids[kept[0]]]
        return Chunk(text, *places, columns, len(roots), attributes={'root': root})

    def _chunk_of_trees(self, text: bytes, with_charts: bool) -> Chunk:
        # Flat lists only: trees that stayed alive would keep the garbage collector busy.
        places: list[int] = []
        spans: list[Any] = []
        tags: list[Node] = []
        known: dict[str, Node | None] = {}
        faults = []
        root = None
        line = 0
        n_found = 0
        for start, stop in pairwise([0, *(match.end() for match in _TREE_START.finditer(text)), len(text)]):
            try:
                trees = self._read_segment(text[start:stop], known)
            except _Malformed as error:
                faults.append((line + error.line, str(error)))
                trees = []
                n_found += 1
            for first, last, tree, own_tags in trees:
                if own_tags:
                    places += start + first, start + last, n_found, len(own_tags)
                    tags += own_tags
                    spans += chain.from_iterable(
                        binary_spans(tree, self.mark, JOIN, self.left, self.implicit) if with_charts else ()
                    )
                    root = tree.label() if root is None else root
                n_found += 1
            line += text.count(b'\n', start, stop)
        starts, stops, numbers, lengths = np.array(places, np.int64).reshape(-1, 4).T
        chunk = Chunk(text, starts, stops, numbers, lengths, {}, n_found, len(faults), faults[:MAX_FAULTS_PER_CHUNK])
        chunk.columns['WORD'] = TextColumn.of_tokens([tag[0] for tag in tags], lengths)
        chunk.columns['POS'] = TextColumn.of_tokens([tag.label() for tag in tags], lengths)
        if with_charts:
            corners = narrow(np.array([spans[0::3], spans[1::3]], np.int64).T.copy())
            labels = TextColumn.of_tokens(spans[2::3], 2 * lengths - 1)
            chunk.columns['CHART'] = replace(labels, kind='spans', corners=corners, sides=narrow(lengths + 1))
        if root is not None:
            chunk.attributes['root'] = root
        return chunk

    def _replacement(self, old: str, tree: Any) -> str:
        if not isinstance(tree, str) and not (isinstance(tree, list) and hasattr(tree, 'label')):
            raise ValueError(f'expected an nltk.Tree or its brackets, found {shorten(repr(tree))}.')
        text = ' '.join(re.split(r'\s+', tree.strip(), flags=re.ASCII)) if isinstance(tree, str) else to_brackets(tree)
        n_words = len(self._word_matches(text))
        expected = len(self._word_matches(old))
        if len(list(self._trees_in(text, {}))) != 1 or n_words != expected:
            raise ValueError(f'expected one tree over {expected} words, found {n_words} in {shorten(text)}.')
        # The sentence's identifier is no part of its tree, and outlives it.
        identifier = re.search(r'\(ID\s+[^\s()]+\s*\)(?=\s*\)$)', old, re.ASCII)
        return f'{text[:-1]} {identifier[0]})' if identifier and identifier[0] not in text else text

    def _word_matches(self, text: str) -> list[re.Match[str]]:
        return [item for item in _ITEM.finditer(text) if item.lastindex == _TAGGED and self._is_word(item[1], item[2])]

    def _reading(self) -> Reading:
        return Reading(
            tags_left_out=self._tags_left_out(),
            is_trace=None if self.traces is None else self._is_trace,
            respell_word=unescape if self.unescape else None,
            respell_phrase=self._phrase_label if self.strip_function_tags else None,
        )

    def _tags_left_out(self) -> Collection[str]:
        return _METADATA if self.keep_empty else NOT_WORDS

    def _is_word(self, tag: str, word: str) -> bool:
        return self._keeps(tag) and not self._is_trace(word)

    def _keeps(self, tag: str) -> bool:
        return tag not in self._tags_left_out()

    def _is_trace(self, word: str) -> bool:
        return not self.keep_empty and self.traces is not None and re.fullmatch(self.traces, word) is not None

    def _phrase_label(self, label: str) -> str:
        return _FUNCTION_TAGS.sub(r'\1', label) if self.strip_function_tags else label

    def _read_segment(self, segment: bytes, known: dict[str, Node | None]) -> list[_Found]:
        """The trees between two boundaries, with byte positions. After any fault, none of them can be trusted."""
        if len(segment) > MAX_SENTENCE_BYTES:
            raise _Malformed('', TOO_LONG)
        try:
            text = segment.decode()
            found = []
            characters = 0
            position = 0
        except UnicodeDecodeError as error:
            raise _Malformed(segment[: error.start].decode(), not_utf8(error)) from None
        for first, last, tree, tags in self._trees_in(text, known):
            start = position + len(text[characters:first].encode())
            characters = last
            position = start + len(text[first:last].encode())
            found.append((start, position, tree, tags))
        return found

    def _trees_in(self, text: str, known: dict[str, Node | None]) -> Iterator[_Found]:
        """Each tree, without metadata, empty elements and the phrases that held nothing else.

        Equal tagged words share one node, which `known` keeps.
        """
        stack: list[Node] = []
        start = previous = markup_end = 0
        for item in _ITEM.finditer(text):
            kind = item.lastindex
            if not stack:
                while item.end() > markup_end and (markup := _MARKUP.match(text, max(item.start(), markup_end))):
                    markup_end = markup.end()
                if item.end() <= markup_end:
                    continue
                start = item.start()
                tags = []
            if kind == _TAGGED:
                if (tagged := item[0]) not in known:
                    tag, word = item.group(1, 2)
                    kept = self._is_word(tag, word)
                    known[tagged] = Node(tag, [unescape(word) if self.unescape else word]) if kept else None
                if (node := known[tagged]) is not None:
                    tags.append(node)
                    if len(tags) > MAX_SENTENCE_TOKENS:
                        raise _Malformed(text[:start], TOO_LONG)
                    if stack:
                        stack[-1].append(node)
                if not stack:
                    yield start, item.end(), Node('', tags), tags
            elif kind == _OPEN:
                stack.append(Node(self._phrase_label(item[3])))
                if len(stack) > MAX_TREE_DEPTH:
                    raise _Malformed(text[:start], f'the tree is over {MAX_TREE_DEPTH} levels deep. Is a ")" missing?')
            elif kind == _CLOSE and stack and previous != _OPEN:
                node = stack.pop()
                if not stack:
                    yield start, item.end(), node, tags
                elif node:
                    stack[-1].append(node)
            else:
                raise _Malformed(text[: item.start()], _unexpected(text, item, bool(stack)))
            previous = kind or 0
        if stack:
            raise _Malformed(
                text[:start],
                f'unbalanced brackets: {len(stack)} left open in {shorten(text[start:])}. Is a ")" missing? '
                'If the tree goes on in a line that starts with "(", indent that line.',
            )


def _unexpected(text: str, item: re.Match[str], inside: bool) -> str:
    context = shorten(text[max(item.start() - 30, 0) : item.end() + 20].strip())
    if item.lastindex == _CLOSE and not inside:
        return f'unbalanced brackets: a ")" too many in {context}. Is a "(" missing?'
    if not inside:
        return (
            f'found {shorten(item[0])} outside any brackets. Are the brackets unbalanced? '
            f'Plain text needs the suffix .txt. {diagnosis.OWN_FORMAT}'
        )
    return (
        f'expected (TAG word) or a phrase in {context}. Is a bracket missing, or does a word hold a space or bracket?'
    )
