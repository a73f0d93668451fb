"""Makes the `nltk.Tree` of one sentence's brackets, which were checked when their file was read.

A cached corpus does this for every tree in every epoch, so the loop calls as little Python as it can.
"""

from collections import deque
from collections.abc import Callable, Container
from typing import Any, NamedTuple

# Python collects garbage when more objects were made than freed. Batches of trees that are made and freed whole set off
# full collections, which take longer than making the trees. Held here, an old node is freed as each new one is made.
# That needs room for the batches in use, and takes about 20 MB.
_LATEST_NODES: deque[Any] = deque(maxlen=1 << 16)


class Reading(NamedTuple):
    """What a tree leaves out of its brackets, and how it respells them. `None` changes nothing."""

    tags_left_out: Container[str]
    is_trace: Callable[[str], object] | None
    respell_word: Callable[[str], str] | None
    respell_phrase: Callable[[str], str] | None


def tree_of(text: str, reading: Reading, tree_class: Any) -> Any:
    """The tree without what is left out, and without the phrases that held nothing else."""
    tags_left_out, is_trace, respell_word, respell_phrase = reading
    # The constructor only checks and copies its arguments, and would take a third of the time.
    new_node = tree_class.__new__
    parent: list[Any] = []
    above = []
    for item in _items(text):
        label, _, rest = item.partition(' ')
        node = new_node(tree_class)
        _LATEST_NODES.append(node)
        if not rest:
            node.set_label(respell_phrase(label) if respell_phrase else label)
            above.append(parent)
            parent = node
            continue
        word, _, closings = rest.partition(')')
        if label not in tags_left_out and not (is_trace and is_trace(word)):
            node.set_label(label)
            node.append(respell_word(word) if respell_word else word)
            parent.append(node)
        for _ in closings:
            phrase = parent
            parent = above.pop()
            if phrase:
                parent.append(phrase)
    (root,) = parent
    is_lone_word = isinstance(root[0], str)
    return tree_class('', [root]) if is_lone_word else root


def _items(text: str) -> list[str]:
    """What follows each opening bracket: `(S (NP (DT a)))` gives `S`, `NP` and `DT a)))`."""
    # As bytes, since only ASCII whitespace parts words.
    spaced = b' '.join(text.encode().split()).decode()
    return spaced.replace(' )', ')').replace('( ', '(').replace(' (', '(').split('(')[1:]
