import itertools
import random

import numpy as np
import pytest

from bucketdata import kmeans


def squared_error(clusters):
    return sum(np.var(cluster) * len(cluster) for cluster in clusters)


@pytest.mark.parametrize('seed', range(25))
def test_no_other_partition_is_better(seed):
    rng = random.Random(seed)
    sizes, k = [rng.randrange(1, 14) ** 2 for _ in range(rng.randint(4, 40))], rng.randint(1, 4)
    centroids, clusters = kmeans(sizes, k)
    values = sorted(set(sizes))
    best = min(
        squared_error(
            [[size for size in sizes if low <= size < high] for low, high in itertools.pairwise([0, *cuts, 999])]
        )
        for cuts in itertools.combinations(values[1:], min(k, len(values)) - 1)
    )
    assert squared_error([[sizes[i] for i in cluster] for cluster in clusters]) == pytest.approx(best)
    assert centroids == pytest.approx([np.mean([sizes[i] for i in cluster]) for cluster in clusters])
    assert sorted(itertools.chain(*clusters)) == list(range(len(sizes)))


@pytest.mark.parametrize('seed', range(12))
def test_the_search_for_large_problems_changes_nothing_even_among_ties(monkeypatch, seed):
    random = np.random.default_rng(seed)
    sizes = random.lognormal(5, 1, 900).astype(int) if seed % 2 else random.integers(0, 1000, 500)
    searched = [kmeans(sizes, k) for k in (12, 250)]
    monkeypatch.setattr('bucketdata.sampling.kmeans._CELLS_AT_ONCE', 10**9)
    assert [kmeans(sizes, k) for k in (12, 250)] == searched


def test_edges():
    assert kmeans([], 3) == ([], [])
    assert kmeans([5, 2, 5], 10) == ([2.0, 5.0], [[1], [0, 2]])
    assert kmeans([0.5, 9.0, 1.5], 2) == ([1.0, 9.0], [[0, 2], [1]])
    with pytest.raises(ValueError, match='n_buckets'):
        kmeans([1], 0)
