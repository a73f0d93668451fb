"""Reads well-formed brackets with array operations, and makes no object for a node.

Anything irregular is left to the reader of single trees, which defines the result and words the errors.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array, narrow, offsets_of
from bucketdata.formats.lines.grid import is_utf8
from bucketdata.formats.tree.constituents import JOIN
from bucketdata.sources.limits import MAX_SENTENCE_BYTES

MAX_TREE_DEPTH = 300
WHITESPACE = ' \t\n\r\f\v'
_SPACE, _OPEN, _CLOSE, _TEXT = range(4)
_KINDS = np.full(256, _TEXT, np.uint8)
_KINDS[list(WHITESPACE.encode())] = _SPACE
_KINDS[ord('(')] = _OPEN
_KINDS[ord(')')] = _CLOSE


class Forest(NamedTuple):
    """The nodes of some trees, in the order in which they open. A root's parent is -1.

    Node `n` is `text[starts[n]:stops[n]]`, and holds the nodes before `ends[n]`. `words` has those of the `tags`.
    """

    starts: Array
    stops: Array
    ends: Array
    parents: Array
    labels: TextColumn
    tags: Array
    words: TextColumn


def forest_of(text: bytes) -> Forest | None:
    """`None` unless the text is only trees, each of whose nodes is a tag with its word or a phrase with children."""
    if len(text) > MAX_SENTENCE_BYTES or b'(' not in text or not is_utf8(text):
        return None
    data = np.frombuffer(text, np.uint8)
    by_byte = _KINDS.take(data)
    edges = np.flatnonzero(np.diff(is_text := by_byte == _TEXT, prepend=False, append=False))
    starts_item = (by_byte != _SPACE) & ~is_text
    starts_item[edges[::2]] = True
    starts = np.flatnonzero(starts_item)
    kinds = np.append(by_byte.take(starts), [_SPACE] * 3)
    stops = starts + 1
    stops[kinds[:-3] == _TEXT] = edges[1::2]
    opens = np.flatnonzero(kinds == _OPEN)
    closes = np.flatnonzero(kinds == _CLOSE)
    depths = np.cumsum((kinds == _OPEN).astype(np.int32) - (kinds == _CLOSE))
    has_label = kinds[opens + 1] == _TEXT
    is_tag = has_label & (kinds[opens + 2] == _TEXT) & (kinds[opens + 3] == _CLOSE)
    is_root = depths[opens] == 1
    opens_line = data.take(starts[opens] - 1, mode='clip') == ord('\n')
    is_regular = (
        depths.min() == depths[-1] == 0
        and depths.max() <= MAX_TREE_DEPTH
        and (is_tag | (kinds[opens + 1 + has_label] == _OPEN)).all()
        and 2 * (has_label.sum() + is_tag.sum()) == len(edges)
        and not np.where(is_root, is_tag, opens_line).any()
    )
    if not is_regular:
        return None
    # At one depth, nodes open and close in turn. A node's parent is the last that opened before it, one level up.
    levels = depths[opens].astype(np.int16)
    own_closes = np.empty_like(closes)
    by_level = np.argsort(levels, kind='stable')
    own_closes[by_level] = closes[np.argsort(depths[closes].astype(np.int16), kind='stable')]
    keys = levels[by_level].astype(np.int64) * len(opens) + by_level
    parents = np.empty_like(opens)
    parents[by_level] = by_level[keys.searchsorted(keys - len(opens)) - 1]
    parents[is_root] = -1
    label_starts = starts[opens + 1]
    words = opens[is_tag] + 2
    labels = TextColumn.of_slices(text, label_starts, np.where(has_label, stops[opens + 1], label_starts), [len(opens)])
    places = starts[opens], stops[own_closes], np.cumsum(kinds == _OPEN)[own_closes], parents
    own_words = TextColumn.of_slices(text, starts[words], stops[words], [len(words)])
    return Forest(*places, labels, np.flatnonzero(is_tag), own_words)


def renamed(column: TextColumn, entries: Array, lengths: Array, rename: Callable[[str], str] = str) -> TextColumn:
    """Some entries of a column, as sentences of these lengths."""
    ids = column.ids.take(entries)
    used = np.zeros(len(column.types), bool)
    used[ids] = True
    names = TextColumn.of_tokens(list(map(rename, column.types.take(np.flatnonzero(used)))), [])
    return TextColumn(names.ids.take((np.cumsum(used) - 1).take(ids)), offsets_of(lengths), names.types)


def charts_of(
    forest: Forest, labels: list[str], tags: Array, mark: str, left: bool, implicit: bool
) -> tuple[TextColumn, Array]:
    """What `binary_spans` gives for the trees over these of the tags: a column of labels, and their corners.

    `labels` stands for the forest's own, as phrases have them.
    """
    is_tag = np.zeros(len(forest.parents), bool)
    is_tag[tags] = True
    n_before = offsets_of(is_tag)
    firsts = n_before[:-1]
    lasts = n_before.take(forest.ends)
    parents = forest.parents
    children = np.flatnonzero((lasts > firsts) & (parents >= 0))
    roots = np.flatnonzero((lasts > firsts) & (parents < 0))
    n_children = np.bincount(parents[children], minlength=len(parents))
    names = list(labels)
    ids = forest.labels.ids.astype(np.int64)

    def name_anew(keys: Array, name_of: Callable[[int], str]) -> Array:
        distinct, numbers = np.unique(keys, return_inverse=True)
        names.extend(list(map(name_of, distinct.tolist())))
        return numbers + (len(names) - len(distinct))

    ids[roots] = name_anew(
        2 * ids[roots] + (n_children[roots] > 1), lambda key: '' if implicit and key % 2 else names[key // 2] + mark
    )
    # A phrase that is an only child takes over its parent's span, and the label too unless that is a root's.
    only = children[~is_tag[children] & (n_children[parents[children]] == 1)]
    has_span = (lasts > firsts) & ~is_tag
    chains = ids.copy()
    has_span[parents[only]] = False
    waiting = only[parents[parents[only]] >= 0]
    while len(waiting):
        is_ready = ~np.isin(parents[waiting], waiting)
        size = len(names)
        ready = waiting[is_ready]
        waiting = waiting[~is_ready]
        pairs = chains[parents[ready]] * size + ids[ready]
        chains[ready] = name_anew(pairs, partial(_joined, names, size))
    phrases = np.flatnonzero(has_span)
    # Binarizing adds a node over each tag that has sisters, and one for each child beyond the second.
    sisters = children[n_children[parents[children]] > 1]
    own_firsts = firsts[sisters]
    own_lasts = lasts[sisters]
    above = parents[sisters]
    is_inner = (own_firsts > firsts[above]) & (own_lasts < lasts[above])
    is_word = is_tag[sisters]
    inner = (firsts[above], own_lasts) if left else (own_firsts, lasts[above])
    added = name_anew(ids[above], lambda key: '' if implicit else names[key].removesuffix(mark) + mark)
    starts = np.concatenate([firsts[phrases], own_firsts[is_word], inner[0][is_inner]])
    stops = np.concatenate([lasts[phrases], own_lasts[is_word], inner[1][is_inner]])
    entries = np.concatenate([chains[phrases], added[is_word], added[is_inner]])
    order = np.argsort(starts, kind='stable')
    n_spans = 2 * (lasts[roots] - firsts[roots]) - 1
    corners = np.stack([starts[order], stops[order]], 1) - np.repeat(firsts[roots], n_spans)[:, None]
    return renamed(TextColumn.of_tokens(names, []), entries[order], n_spans), narrow(corners)


def _joined(names: list[str], size: int, pair: int) -> str:
    return names[pair // size] + JOIN + names[pair % size]
