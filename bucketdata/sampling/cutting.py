"""Where a run of sentences, ordered by bucket, is cut into batches.

`sizes` is [n] in that order, bucket `b` is `sizes[bounds[b]:bounds[b + 1]]`, and batch `i` is `cuts[i]:cuts[i + 1]`.
"""

import heapq
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from bucketdata.columns.arrays import Array, offsets_of, spread
from bucketdata.sampling.settings import PlanSettings

# A saved batch is worth this share of the budget in padding.
_WORTH_OF_A_BATCH = 0.1


def cut_under_cap(sizes: Array, bounds: Sequence[int], settings: PlanSettings) -> Array:
    """Fill each batch as far as the budget allows. A bucket's leftovers join the next where that costs little."""
    all_sizes = np.arange(int(sizes.max(initial=0)) + 1)
    room, cost = settings.rows_that_fit(all_sizes), settings.row_cost(settings.padded(all_sizes))
    row_numbers = np.arange(1, min(int(room[0]), len(sizes)) + 1)
    cuts = [0]
    for stop, next_stop in pairwise([*bounds[1:], len(sizes)]):
        while cuts[-1] < stop:
            start = cuts[-1]
            window = sizes[start : min(start + room[sizes[start]], stop)]
            width = window.max()
            rows = len(window)
            if rows > room[width]:
                widths = np.maximum.accumulate(window)
                rows = int(np.count_nonzero(room[widths] >= row_numbers[:rows]))
                width = widths[rows - 1]
            if start + rows == stop < next_stop:
                joint_width = max(width, sizes[stop : min(stop + room[width], next_stop)].max())
                saved = 1 - rows / room[joint_width]
                if rows * (cost[joint_width] - cost[width]) < saved * _WORTH_OF_A_BATCH * settings.batch_size:
                    break
            cuts.append(start + rows)
    return np.array(cuts)


def cut_by_average(means: Sequence[float], bounds: Sequence[int], settings: PlanSettings) -> Array:
    """SuPar's rule: the budget is what a bucket's batches hold on average."""
    counts = np.diff(bounds)
    batches = np.rint(settings.row_cost(np.array(means)) * counts / settings.batch_size).astype(np.int64)
    fewest = -(-counts // settings.max_sentences) if settings.max_sentences else 1
    return _split(np.array(bounds), np.minimum(np.maximum(batches, fewest), counts))


def cut_further(cuts: Array, costs: Array, count: int, world_size: int) -> Array:
    """Split batches until there are `count` of them, or every sentence is alone."""
    rows, parts = np.diff(cuts), np.ones(len(costs), np.int64)
    missing = count - len(costs)
    # To complete one step, share the cheapest batches among its ranks, so that no other step is unbalanced.
    cheapest = np.argsort(costs, kind='stable')[: max(world_size - missing, 0)].tolist()
    for candidates in (cheapest, range(len(costs))):
        heap = [(-costs[i] / parts[i], i) for i in candidates if parts[i] < rows[i]] if missing else []
        heapq.heapify(heap)
        while missing and heap:
            _, i = heapq.heappop(heap)
            parts[i] += 1
            missing -= 1
            if parts[i] < rows[i]:
                heapq.heappush(heap, (-costs[i] / parts[i], i))
    return _split(cuts, parts)


def _split(cuts: Array, parts: Array) -> Array:
    """Split run `i` into `parts[i]` runs whose lengths differ by at most one."""
    rows, longer = np.divmod(np.diff(cuts), parts)
    return offsets_of(np.repeat(rows, parts) + (spread(0, parts) < np.repeat(longer, parts)))
