"""Constituency treebanks, and plain text that is to be parsed."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from bucketdata.formats import diagnosis
from bucketdata.formats.plain import Tokenizer, TreebankTransform
from bucketdata.formats.tree import constituents
from bucketdata.formats.tree.constituents import (
    JOIN,
    MARK,
    Node,
    assemble,
    binary_spans,
    convert,
    is_tag,
    starred_nodes,
    tags_of,
)
from bucketdata.formats.tree.format import NOT_WORDS, USUAL_TRACES, BracketsFormat, escape, to_brackets, unescape
from bucketdata.sources.source import Source
from bucketdata.support.checks import import_extra, overrides
from bucketdata.transforms.chunk_transform import token_rows
from bucketdata.transforms.transform import Slot, fields_in


class Tree(TreebankTransform):
    """Reads Penn-style brackets. `TREE` gives `nltk.Tree` objects, which need the `trees` extra.

    `CHART` is [n + 1, n + 1], with the label of each span of the binarized tree. `root` is the root label of the
    file that was loaded last.

    Reader options, given to `Dataset`: `encoding`; `on_error='skip'`; `keep_empty=True` to keep empty elements;
    `traces=True` where they are untagged leaves such as `0` and `*T*-1`, or a regular expression for such leaves;
    `strip_function_tags=True`; `unescape=True` to read `-LRB-` and `-RRB-` in words as brackets; `left`, `implicit`
    and `mark`, which are those of `binarize`, for `CHART`; and `tokenizer`, which splits each line of a `.txt` file
    or each string of a list.
    """

    _format = BracketsFormat()
    _own_text = re.compile(diagnosis.TREE_START.pattern + rb'|\A\s*\(\S+ [^\s()]+\)\s*$', re.MULTILINE)
    fields = ['WORD', 'POS', 'TREE', 'CHART']
    root = ''

    escape = staticmethod(escape)
    unescape = staticmethod(unescape)
    factorize = staticmethod(constituents.factorize)

    def __init__(self, WORD: Slot = None, POS: Slot = None, TREE: Slot = None, CHART: Slot = None) -> None:
        super().__init__()
        self.WORD = WORD
        self.POS = POS
        self.TREE = TREE
        self.CHART = CHART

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
        """Make a flat tree over words or (word, tag) pairs, with brackets escaped."""
        return convert(_flat_tree(tokens, root), import_extra('nltk', 'trees').Tree)

    @staticmethod
    def binarize(tree: Any, *, left: bool = True, mark: str = MARK, join: str = JOIN, implicit: bool = False) -> Any:
        """Return a binary copy of a tree, whose root has one child. It branches left, or with `left=False` right.

        An added node is labelled as its phrase plus `mark` or, if `implicit`, not at all. A unary chain becomes one
        node with `join` between its labels.
        """
        spans = binary_spans(tree, mark, join, left, implicit)
        return assemble(type(tree)(tree.label(), []), list(tags_of(tree)), spans, lambda label: [label])

    @staticmethod
    def build(
        tree: Any,
        sequence: Iterable[Sequence[Any]],
        delete_labels: Collection[str] | None = None,
        *,
        mark: str | tuple[str, ...] = MARK,
        join: str = JOIN,
        root: str | None = None,
        postorder: bool = False,
    ) -> Any:
        """Build the tree of some `(start, stop, label)` spans, over the words and tags of a tree or a list of tokens.

        Labels that are empty or end in `mark` give no node, so `build(t, factorize(binarize(t)[0]))` equals `t`.
        The default also removes SuPar's `NP*`, unless the spans or the tree show that to be a label of the treebank.
        `mark='*'` always removes it, and `mark=('|<>',)` never does.
        The spans may come in any order. Of two equal ones the first is the outer or, with `postorder`, the inner.
        `root` is the root's label, by default that of `tree`.
        """
        tree = tree if hasattr(tree, 'label') else Tree.totree(tree)
        spans = list(sequence)
        starred = starred_nodes(tree, spans, join) if mark == MARK else set()

        def labels_of(label: str | None) -> list[str]:
            names = [] if label is None else label.split(join)
            kept = (name for name in names if name and not name.endswith(mark) and name not in starred)
            return [name for name in kept if name not in (delete_labels or ())]

        top = type(tree)(tree.label() if root is None else root, [])
        return assemble(top, list(tags_of(tree)), spans[:: -1 if postorder else 1], labels_of)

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
        left: bool = True,
        implicit: bool = False,
        mark: str = MARK,
        tokenizer: Tokenizer | None = None,
        **unrelated: Any,
    ) -> Source:
        self._refuse_unused_members()
        if not isinstance(mark, str) or not mark or JOIN in mark:
            raise ValueError(f"mark must be a string such as '*', without {JOIN!r}; got {mark!r}.")
        format = BracketsFormat(
            keep_empty=bool(keep_empty),
            traces=re.compile(traces).pattern if isinstance(traces, str) else USUAL_TRACES if traces else None,
            strip_function_tags=bool(strip_function_tags),
            unescape=bool(unescape),
            left=bool(left),
            implicit=bool(implicit),
            mark=mark,
        )
        data = [data] if _is_tree(data) else data
        source = self._open_or_tokenize(data, format, encoding, on_error, tokenizer, unrelated)
        if not source.spelled:
            return source
        if len(source.spelled) < len(source.files):
            raise ValueError('Some of these files are plain text, and some are trees. Make a Dataset of each kind.')
        # A user's own "0" or "*" is a word.
        format = replace(format, traces=None, records_root=False)
        totree = self.totree if overrides(self, 'totree') else None
        return replace(source, format=format, options={**source.options, 'root': self.root, 'totree': totree})

    def _refuse_unused_members(self) -> None:
        """A subclass's own `load` can use what the subclass adds. Ours cannot."""
        if overrides(self, 'load'):
            return
        name = type(self).__name__
        active = self.flattened_fields
        slots = [slot for slot in self.fields if any(field in active for field in fields_in(getattr(self, slot)))]
        if unread := [slot for slot in slots if slot not in Tree.fields]:
            raise TypeError(
                f'Nothing fills the slot {unread[0]} of {name}. Define load(), or bind its field to TREE, '
                'with a fn that makes its value from the tree.'
            )
        if 'CHART' in slots and overrides(self, 'binarize'):
            raise TypeError(
                f'CHART is not made with {name}.binarize. Pass left=, implicit= or mark= to the Dataset, '
                'or bind the ChartField to TREE, with a fn that makes the chart from the tree.'
            )

    def _spell(self, instance: Any) -> str:
        if not _is_tree(instance):
            instance = (self.totree if overrides(self, 'totree') else _flat_tree)(instance, self.root)
        return to_brackets(instance) + '\n'


def _is_tree(value: Any) -> bool:
    return isinstance(value, list) and hasattr(value, 'label') and not is_tag(value)


def _flat_tree(tokens: Any, root: str) -> Node:
    rows = token_rows(tokens)
    if any(len(row) > 2 or not all(isinstance(cell, str) for cell in row) for row in rows):
        raise ValueError('a token must be a word or a (word, tag) pair.')
    if reserved := {row[1] for row in rows if row[1:]}.intersection(NOT_WORDS):
        raise ValueError(f'the tag {reserved.pop()} marks what is not a word. Choose another.')
    return Node(root, [Node('', [Node(escape(row[1]) if row[1:] else '_', [escape(row[0])])]) for row in rows])
