"""Exact k-means in one dimension."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bucketdata.arrays.ragged import Array, narrow, offsets_of, spread
from bucketdata.support.checks import whole_number

_CELLS_AT_ONCE = 1 << 16
_ROUNDING = 1e-14


def kmeans(sizes: Sequence[float] | Array, k: int) -> tuple[list[float], list[list[int]]]:
    """Cluster `sizes` with the least possible squared error, the same way on every machine.

    Returns the ascending centroids and each cluster's indices. There are fewer than `k` clusters only where there
    are fewer distinct sizes.

    >>> kmeans([3, 20, 4, 22], 2)
    ([3.5, 21.0], [[0, 2], [1, 3]])
    """
    buckets = bucket_by_size(np.asarray(sizes), k)
    return list(buckets), [members.tolist() for members in buckets.values()]


def bucket_by_size(sizes: Array, k: int) -> dict[float, Array]:
    """`kmeans` as a mapping from centroid to an array of indices."""
    k = whole_number('n_buckets', k)
    if not len(sizes):
        return {}
    if sizes.dtype.kind in 'iu' and sizes.min() >= 0 and sizes.max() < 1 << 20:
        histogram = np.bincount(sizes)
        values = np.flatnonzero(histogram)
        counts = histogram[values]
        ranks = narrow(np.cumsum(histogram > 0) - 1).take(sizes)
    else:
        values, ranks, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    bounds = _best_bounds(values.astype(np.float64), counts, min(k, len(values)))
    labels = narrow(np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))).take(ranks)
    members = np.split(np.argsort(labels, kind='stable'), np.cumsum(counts)[np.array(bounds[1:-1], int) - 1])
    centroids = [float(np.average(values[a:b], weights=counts[a:b])) for a, b in pairwise(bounds)]
    return dict(zip(centroids, members, strict=True))


def _best_bounds(values: Array, counts: Array, k: int) -> list[int]:
    """Cut a histogram into `k` runs by dynamic programming. Run `c` is `values[bounds[c]:bounds[c + 1]]`."""
    n = len(values)
    if k == n:
        return list(range(n + 1))
    weights, sums = (np.concatenate(([0.0], np.cumsum(terms))) for terms in (counts, counts * values))

    # The squared error is a constant less the sum over runs of (sum of sizes)² / count, so maximise that sum.
    best = np.concatenate(([-np.inf], sums[1:] ** 2 / weights[1:]))
    choices = []
    earliest = np.zeros(n + 1, np.int64)
    for _ in range(k - 1):
        if n * (n + 1) <= _CELLS_AT_ONCE:
            weight = weights[:, None] - weights
            gain = np.where(weight > 0, best + (sums[:, None] - sums) ** 2 / np.maximum(weight, 1), -np.inf)
            best = gain.max(axis=1)
            choice = gain.argmax(axis=1)
        else:
            best, choice, earliest = _one_more_run(best, earliest, weights, sums)
        choices.append(narrow(choice))
    bounds = [n]
    for choice in reversed(choices):
        bounds.append(int(choice[bounds[-1]]))
    return [0, *reversed(bounds)]


def _one_more_run(previous: Array, earliest: Array, weights: Array, sums: Array) -> tuple[Array, Array, Array]:
    """For each stop, the best gain with one more run, where that run starts, and the earliest start as good.

    The start never moves left as the stop moves right, or as runs are added. So stops are solved at ever finer
    spacings, each between its neighbours' starts.
    """
    n = len(previous) - 1
    best = np.full(n + 1, -np.inf)
    choice = np.zeros(n + 2, np.int64)
    spacing = 1 << n.bit_length()
    choice[-1] = n
    earliest = earliest.copy()
    while spacing := spacing // 2:
        stops = np.arange(spacing, n + 1, 2 * spacing)
        last = np.minimum(choice.take(stops + spacing, mode='clip'), stops - 1)
        counts = (last - np.maximum(choice[stops - spacing], earliest[stops])).clip(0) + 1
        starts = spread(last + 1 - counts, counts)
        offsets = offsets_of(counts)[:-1]
        gain = np.repeat(sums[stops], counts) - sums.take(starts)
        gain *= gain
        gain /= np.repeat(weights[stops], counts) - weights.take(starts)
        gain += previous.take(starts)
        best[stops] = np.maximum.reduceat(gain, offsets)
        # Rounding decides between equally good starts, and stored states rely on which way.
        top = np.repeat(best[stops], counts)
        for found, least in ((choice, top), (earliest, top * (1 - _ROUNDING))):
            good = np.flatnonzero(gain >= least)
            found[stops] = starts[good[good.searchsorted(offsets)]]
    return best, choice[:-1], earliest
