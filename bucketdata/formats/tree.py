"""The transform for constituency treebanks."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from bucketdata.checks import import_extra
from bucketdata.formats import brackets, constituents
from bucketdata.formats.brackets import NOT_WORDS, USUAL_TRACES, BracketsFormat, escape, to_brackets
from bucketdata.formats.chunk_transform import ChunkTransform, are_files, token_rows
from bucketdata.formats.constituents import JOIN, MARK, Node, assemble, binary_spans, convert, is_tag, tags_of
from bucketdata.formats.source import Source
from bucketdata.formats.transform import Slot


class Tree(ChunkTransform):
    """Penn-style brackets. `TREE` gives `nltk.Tree` objects, which need the `trees` extra.

    `CHART` is [n + 1, n + 1], with the label of each span of the binarized tree. `root` is the root label of the
    file that was loaded last.

    Reader options, given to `Dataset`: `encoding`; `on_error='skip'`; `keep_empty=True` to keep empty elements;
    `traces=True` where they are untagged leaves such as `0` and `*T*-1`, or a regular expression for such leaves;
    `strip_function_tags=True`; and `unescape=True` to read `-LRB-` and `-RRB-` in words as brackets.
    """

    _format, _hidden_in_eval = BracketsFormat(), ('CHART',)
    fields = ['WORD', 'POS', 'TREE', 'CHART']
    root = ''

    escape = staticmethod(brackets.escape)
    unescape = staticmethod(brackets.unescape)
    factorize = staticmethod(constituents.factorize)

    def __init__(self, WORD: Slot = None, POS: Slot = None, TREE: Slot = None, CHART: Slot = None) -> None:
        super().__init__()
        self.WORD, self.POS, self.TREE, self.CHART = WORD, POS, TREE, CHART

    @property
    def src(self) -> tuple[Any, ...]:
        return self.WORD, self.POS, self.TREE

    @property
    def tgt(self) -> tuple[Any, ...]:
        return (self.CHART,)

    @property
    def _keys(self) -> Sequence[str]:  # type: ignore[override]
        return type(self).fields

    @staticmethod
    def totree(tokens: Sequence[str | Sequence[str]], root: str = '') -> Any:
        """A flat tree over words or (word, tag) pairs, with brackets escaped."""
        return convert(_flat_tree(tokens, root), import_extra('nltk', 'trees').Tree)

    @staticmethod
    def binarize(tree: Any, *, mark: str = MARK, join: str = JOIN) -> Any:
        """A left-branching binary copy, whose root has one child.

        An added node is labelled as its phrase plus `mark`, and a unary chain becomes one node with `join` between
        its labels.
        """
        spans = binary_spans(tree, mark, join)
        return assemble(type(tree)(tree.label(), []), list(tags_of(tree)), spans, lambda label: [label])

    @staticmethod
    def build(
        tree: Any,
        sequence: Iterable[Sequence[Any]],
        delete_labels: Collection[str] | None = None,
        *,
        mark: str | tuple[str, ...] = MARK,
        join: str = JOIN,
    ) -> Any:
        """The tree with the words, tags and root of `tree`, and the `(start, stop, label)` spans in any order.

        Binarizing is undone, so `build(t, factorize(binarize(t)[0]))` equals `t`.
        """

        def labels_of(label: str | None) -> list[str]:
            names = [] if label is None else label.split(join)
            return [name for name in names if not name.endswith(mark) and name not in (delete_labels or ())]

        return assemble(type(tree)(tree.label(), []), list(tags_of(tree)), sequence, labels_of)

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        keep_empty: bool = False,
        traces: bool | str = False,
        strip_function_tags: bool = False,
        unescape: bool = False,
        **unrelated: Any,
    ) -> Source:
        pattern = re.compile(traces).pattern if isinstance(traces, str) else USUAL_TRACES if traces else None
        format = BracketsFormat(
            keep_empty=bool(keep_empty),
            traces=pattern if are_files(data) else None,  # A user's own "0" or "*" is a word.
            strip_function_tags=bool(strip_function_tags),
            unescape=bool(unescape),
            records_root=are_files(data),
        )
        return self._open([data] if _is_tree(data) else data, format, encoding, on_error)

    def _spell(self, instance: Any) -> str:
        return to_brackets(instance if _is_tree(instance) else _flat_tree(instance, self.root)) + '\n'


def _is_tree(value: Any) -> bool:
    return isinstance(value, list) and hasattr(value, 'label') and not is_tag(value)


def _flat_tree(tokens: Any, root: str) -> Node:
    rows = token_rows(tokens)
    if any(len(row) > 2 or not all(isinstance(cell, str) for cell in row) for row in rows):
        raise ValueError('a token must be a word or a (word, tag) pair.')
    if reserved := {row[1] for row in rows if row[1:]}.intersection(NOT_WORDS):
        raise ValueError(f'the tag {reserved.pop()} marks what is not a word. Choose another.')
    return Node(root, [Node('', [Node(escape(row[1]) if row[1:] else '_', [escape(row[0])])]) for row in rows])
