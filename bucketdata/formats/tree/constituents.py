"""Constituency trees as labelled spans, and back. Nothing here recurses, so depth is no danger.

A tree is a list of children with a `label()`, as an `nltk.Tree` is. A tag's only child is its word.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

Span = tuple[int, int, str]
# What ends the label of a node that binarizing added, and what joins the labels of a unary chain.
MARK = '|<>'
JOIN = '::'


class Node(list[Any]):
    """A tree that needs no nltk."""

    __slots__ = ('_label',)

    def __init__(self, label: str, children: Iterable[Any] = ()) -> None:
        self += children
        self._label = label

    def label(self) -> str:
        return self._label


def is_word(node: Any) -> bool:
    return not isinstance(node, list)


def is_tag(tree: Any) -> bool:
    return len(tree) == 1 and not isinstance(tree[0], list)


def tags_of(tree: Any) -> Iterator[Any]:
    """The nodes just above the words, in order."""
    stack = [tree]
    while stack:
        node = stack.pop()
        if is_word(node):
            raise ValueError(f'the word {node!r} needs a tag of its own.')
        if is_tag(node):
            yield node
        else:
            stack += reversed(node)


def convert(tree: Any, make: Callable[[str, list[Any]], Any]) -> Any:
    """A copy whose nodes `make` makes."""
    root = make(tree.label(), [])
    stack = [(tree, root)]
    while stack:
        node, twin = stack.pop()
        for child in node:
            twin.append(child if is_word(child) else make(child.label(), []))
            if not is_word(child):
                stack.append((child, twin[-1]))
    return root


def binary_spans(
    tree: Any, mark: str = MARK, join: str = JOIN, left: bool = True, implicit: bool = False
) -> list[Span]:
    """The 2n - 1 spans of the binarized tree below the root. Children come before their parents."""
    spans: list[Span] = []
    position = 0
    # A lone word keeps the root's label even where added nodes have none, as in SuPar.
    top_label = '' if implicit and len(tree) > 1 else tree.label() + mark
    entering: Any = tree[0] if len(tree) == 1 and not is_tag(tree[0]) else Node(top_label, tree)
    # For each open phrase: its label, that of the nodes added in it, where its children start, and those children.
    stack: list[tuple[str, str, list[int], Any, Iterator[Any]]] = []
    while True:
        if entering is not None:
            chain = entering.label()
            while len(entering) == 1 and not is_tag(entering[0]):
                entering = entering[0]
                chain += join + entering.label()
            added = '' if implicit else entering.label().removesuffix(mark) + mark
            stack.append((chain, added, [], entering, iter(entering)))
            entering = None
        chain, added, starts, node, children = stack[-1]
        for child in children:
            starts.append(position)
            if len(child) != 1 or isinstance(child[0], list):  # Not a tag.
                entering = child
                break
            position += 1
            if len(node) > 1:
                spans.append((position - 1, position, added))
        else:
            if len(starts) > 2 and left:
                spans += [(starts[0], stop, added) for stop in starts[2:]]
            elif len(starts) > 2:
                spans += [(start, position, added) for start in starts[-2:0:-1]]
            spans.append((starts[0] if starts else position, position, chain))
            stack.pop()
            if not stack:
                return spans


def factorize(
    tree: Any,
    delete_labels: Collection[str] | None = None,
    equal_labels: Mapping[str, str] | None = None,
    *,
    postorder: bool = False,
) -> list[Span]:
    """List every phrase as `(start, stop, label)`, parents first or, with `postorder`, last.

    Phrases in `delete_labels` give no span, and words whose tag is in it are not counted, as in EVALB.
    `equal_labels` renames labels.
    """
    deleted = delete_labels or ()
    renamed = equal_labels or {}
    spans: list[list[Any]] = []
    position = 0
    stack = [tree]
    while stack:
        node = stack.pop()
        if isinstance(node, int):
            spans[node][1] = position
        elif is_tag(node):
            position += node.label() not in deleted
        else:
            if node.label() not in deleted:
                stack.append(len(spans))
                spans.append([position, position, renamed.get(node.label(), node.label())])
            stack += reversed(node)
    found = [(start, stop, label) for start, stop, label in spans if stop > start]
    if postorder:
        found.reverse()  # The sort is stable, so of equal spans the inner one comes first.
        found.sort(key=lambda span: (span[1], -span[0]))
    return found


def starred_nodes(tree: Any, spans: Sequence[Sequence[Any]], join: str) -> set[str]:
    """The labels among the spans that SuPar's binarizing has added. A treebank's own may end in `*` too."""
    named = [(start, stop, name) for start, stop, label in spans if label for name in label.split(join)]
    starred = {name for _, _, name in named if name.endswith('*')}
    if not starred or any(name.endswith(MARK) for _, _, name in named):
        return set()
    # The spans of a binarized tree cover each word. Among fewer, an added node is known by the phrase around it.
    if len({int(start) for start, stop, _ in spans if stop == start + 1}) < len(list(tags_of(tree))):
        phrases = [*named, (0, float('inf'), tree.label()), (0, float('inf'), '')]
        inside = (name for i, j, name in named if any(name == f'{own}*' and a <= i <= j <= b for a, b, own in phrases))
        starred = set(inside)
    return starred - _own_labels(tree, join)


def _own_labels(tree: Any, join: str) -> set[str]:
    """Those of its phrases, unless it may be binarized. Then no tag has a sibling, and each `X*` is below an `X`."""
    phrases = [tree]
    is_binarized = True
    for node in phrases:
        children = [child for child in node if not is_word(child) and not is_tag(child)]
        added = ('*', node.label().split(join)[-1].removesuffix('*') + '*')
        is_binarized &= len(node) == 1 or len(children) == len(node)
        is_binarized &= all(child.label() in added for child in children if child.label().endswith('*'))
        phrases += children
    return set() if is_binarized else {node.label() for node in phrases}


def assemble(
    root: Any, tags: Sequence[Any], spans: Iterable[Sequence[Any]], labels_of: Callable[[Any], Sequence[str]]
) -> Any:
    """Hang `tags` below the empty `root`, inside the nodes that `labels_of` gives for each span's label."""
    make = type(root)
    position = 0
    stack = [(root, len(tags))]

    def advance(target: int) -> None:
        nonlocal position
        while True:
            while len(stack) > 1 and stack[-1][1] <= position:
                stack.pop()
            if position == target:
                return
            stack[-1][0].append(make(tags[position].label(), list(tags[position])))
            position += 1

    # The sort is stable, so of equal spans the first given is the outermost.
    for start, stop, label in sorted(spans, key=lambda span: (span[0], -span[1])):
        if not 0 <= start < stop <= len(tags):
            raise ValueError(f'The span {(start, stop, label)} does not lie within {len(tags)} words.')
        advance(int(start))
        if stop > stack[-1][1]:
            raise ValueError(f'The span {(start, stop, label)} crosses another.')
        for name in labels_of(label):
            stack[-1][0].append(make(name, []))
            stack.append((stack[-1][0][-1], int(stop)))
    advance(len(tags))
    return root
