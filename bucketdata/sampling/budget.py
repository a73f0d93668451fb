"""What a row costs, and so where a run of sentences, ordered by bucket, is cut into batches.

`sizes` is [n] in that order, bucket `b` is `sizes[bounds[b]:bounds[b + 1]]`, and batch `i` is `cuts[i]:cuts[i + 1]`.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of, ranked, spread
from bucketdata.checks import whole_number

# A saved batch is worth this share of the budget in padding.
_WORTH_OF_A_BATCH = 0.1


@dataclass(frozen=True)
class Budget:
    """What a batch may hold. Loader states store these fields by name."""

    batch_size: int
    strict: bool = True
    max_sentences: int | None = None
    quadratic_length: float | None = None
    pad_to_multiple_of: int | None = None

    def __post_init__(self) -> None:
        # Python's own types only: a NumPy scalar in a checkpoint does not load with weights_only=True.
        vars(self).update(batch_size=whole_number('batch_size', self.batch_size), strict=bool(self.strict))
        for name in ('max_sentences', 'pad_to_multiple_of'):
            if getattr(self, name) is not None:
                vars(self)[name] = whole_number(name, getattr(self, name))
        if self.quadratic_length is not None:
            if not self.quadratic_length > 0:
                raise ValueError(f'quadratic_length must be above 0, got {self.quadratic_length!r}.')
            vars(self)['quadratic_length'] = float(self.quadratic_length)

    def padded(self, sizes: Array) -> Array:
        multiple = self.pad_to_multiple_of or 1
        return -(-sizes.astype(np.int64) // multiple) * multiple

    def row_cost(self, lengths: Array) -> Array:
        """What a row of each padded length takes from the budget."""
        return lengths + lengths**2 / self.quadratic_length if self.quadratic_length else lengths

    def rows_that_fit(self, sizes: Array) -> Array:
        """The most rows in a batch whose longest sentence has each size; 1 for a sentence over the budget."""
        rows = self.batch_size // np.maximum(self.row_cost(self.padded(sizes)), 1)
        limited: Array = rows.astype(np.int64).clip(1, self.max_sentences)
        return limited


def cut_under_cap(sizes: Array, bounds: Sequence[int], budget: Budget) -> Array:
    """Fill each batch as far as the budget allows. A bucket's leftovers join the next where that costs little."""
    all_sizes, sizes = ranked(sizes)
    room, cost = budget.rows_that_fit(all_sizes), budget.row_cost(budget.padded(all_sizes))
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
                if rows * (cost[joint_width] - cost[width]) < saved * _WORTH_OF_A_BATCH * budget.batch_size:
                    break
            cuts.append(start + rows)
    return np.array(cuts)


def cut_by_average(means: Sequence[float], bounds: Sequence[int], budget: Budget) -> Array:
    """SuPar's rule: the budget is what a bucket's batches hold on average."""
    counts = np.diff(bounds)
    batches = np.rint(budget.row_cost(np.array(means)) * counts / budget.batch_size).astype(np.int64)
    fewest = -(-counts // budget.max_sentences) if budget.max_sentences else 1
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
