"""Exact k-means in one dimension."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bucketdata.arrays.ragged import Array, narrow
from bucketdata.checks import whole_number

_CELLS_PER_BLOCK = 1 << 16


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
        counts, ranks = histogram[values], narrow(np.cumsum(histogram > 0) - 1).take(sizes)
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
    for _ in range(k - 1):
        previous, best, choice = best, np.full(n + 1, -np.inf), np.zeros(n + 1, np.int64)
        # The best start of the last run never moves left as its stop moves right, so a large block can be halved.
        blocks = [(1, n + 1, 0, n)]
        while blocks:
            low, high, first, last = blocks.pop()
            halve = (high - low) * (last - first + 1) > _CELLS_PER_BLOCK and high - low > 2
            stops = np.array([(low + high) // 2]) if halve else np.arange(low, high)
            starts = np.arange(first, last + 1)
            weight = weights[stops, None] - weights[starts]
            gain = previous[starts] + (sums[stops, None] - sums[starts]) ** 2 / np.maximum(weight, 1)
            gain[weight <= 0] = -np.inf
            best[stops], choice[stops] = gain.max(axis=1), first + gain.argmax(axis=1)
            if halve:
                middle, start = int(stops[0]), int(choice[stops[0]])
                blocks += [(low, middle, first, start), (middle + 1, high, start, last)]
        choices.append(choice)
    bounds = [n]
    for choice in reversed(choices):
        bounds.append(int(choice[bounds[-1]]))
    return [0, *reversed(bounds)]
