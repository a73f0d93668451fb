"""The best dependency tree with exactly one root, by the Chu-Liu-Edmonds algorithm."""

import numpy as np


def best_tree(scores: np.ndarray) -> list[int]:
    """Each word's head, from `scores[dependent, head]` in which position 0 is the root."""
    scores = scores.astype(np.float64)
    greedy = _best_heads(scores)
    if np.count_nonzero(greedy[1:] == 0) == 1 and _find_cycle(greedy) is None:
        return greedy[1:].tolist()
    # Make an arc from the root cost more than any tree can gain, and the best tree has only one.
    scores[:, 0] -= len(scores) * np.ptp(scores) + 1
    contractions = []
    while (cycle := _find_cycle(heads := _best_heads(scores))) is not None:
        outside = np.setdiff1d(np.arange(len(scores)), cycle)
        # Entering the cycle at a word replaces that word's arc. The cycle becomes the last node.
        entering = scores[np.ix_(cycle, outside)] - scores[cycle, heads[cycle]][:, None]
        leaving = scores[np.ix_(outside, cycle)]
        contractions.append((heads, outside, cycle[entering.argmax(0)], cycle[leaving.argmax(1)]))
        scores = np.block([[scores[np.ix_(outside, outside)], leaving.max(1)[:, None]], [entering.max(0), 0]])
    for larger, outside, entry, exit_ in reversed(contractions):
        larger[outside] = np.where(heads[:-1] == len(outside), exit_, np.append(outside, 0)[heads[:-1]])
        larger[entry[heads[-1]]] = outside[heads[-1]]
        heads = larger
    return heads[1:].tolist()


def _best_heads(scores: np.ndarray) -> np.ndarray:
    heads = np.where(np.eye(len(scores), dtype=bool), -np.inf, scores).argmax(1)
    heads[0] = 0
    return heads


def _find_cycle(heads: np.ndarray) -> np.ndarray | None:
    # After enough jumps every word has reached either the root or a cycle.
    ancestors = heads
    for _ in range(len(heads).bit_length()):
        ancestors = ancestors[ancestors]
    if not ancestors.any():
        return None
    cycle = [ancestors.max()]
    while heads[cycle[-1]] != cycle[0]:
        cycle.append(heads[cycle[-1]])
    return np.array(cycle)
