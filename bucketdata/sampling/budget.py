"""What a row costs, and so where a run of sentences, ordered by bucket, is cut into batches.

`sizes` is [n] in that order, bucket `b` is `sizes[bounds[b]:bounds[b + 1]]`, and batch `i` is `cuts[i]:cuts[i + 1]`.
"""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of, ranked, spread
from bucketdata.support.checks import whole_number

# A budget for builds whose batches do not matter.
NO_CAP = 2**40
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
    packed: bool = False

    def __post_init__(self) -> None:
        # Python's own types only: a NumPy scalar in a checkpoint does not load with weights_only=True.
        vars(self).update(strict=bool(self.strict), packed=bool(self.packed))
        vars(self)['batch_size'] = whole_number('batch_size', self.batch_size)
        for name in ('max_sentences', 'pad_to_multiple_of'):
            if getattr(self, name) is not None:
                vars(self)[name] = whole_number(name, getattr(self, name))
        if self.quadratic_length is not None:
            if not self.quadratic_length > 0:
                raise ValueError(f'quadratic_length must be above 0, got {self.quadratic_length!r}.')
            vars(self)['quadratic_length'] = float(self.quadratic_length)
        if self.packed and not self.strict:
            raise ValueError('A packed batch always keeps to batch_size. Leave strict=False out.')
        if not self.capacity:
            raise ValueError(
                f'With packed=True, pad_to_multiple_of={self.pad_to_multiple_of} rounds up a whole batch, so it '
                f'cannot exceed batch_size={self.batch_size}. Lower it.'
            )

    @property
    def capacity(self) -> int:
        """What a batch's rows may cost together. A packed batch is rounded up as a whole, and must still fit then."""
        return self.batch_size - (self.batch_size % (self.pad_to_multiple_of or 1) if self.packed else 0)

    def padded(self, sizes: Array) -> Array:
        multiple = 1 if self.packed else self.pad_to_multiple_of or 1
        return -(-sizes.astype(np.int64) // multiple) * multiple

    def row_cost(self, lengths: Array) -> Array:
        """What a row of each padded length takes from the budget."""
        return lengths + lengths**2 / self.quadratic_length if self.quadratic_length else lengths

    def cost_alone(self, sizes: Array) -> Array:
        """What a sentence of each size takes from the budget, where no longer one sets its padding."""
        return np.maximum(self.row_cost(self.padded(sizes)), 1)

    def rows_that_fit(self, sizes: Array) -> Array:
        """The most rows in a batch whose longest sentence has each size; 1 for a sentence over the budget."""
        rows = self.batch_size // self.cost_alone(sizes)
        limited: Array = rows.astype(np.int64).clip(1, self.max_sentences)
        return limited

    def overflowing(self, planned: Array, edited: Mapping[int, int]) -> set[int]:
        """Those of a batch's rows that it has no room for at their `edited` sizes, when it was `planned` for others."""
        costs = self.cost_alone(np.array(list(edited.values()), np.int64))
        before = self.cost_alone(planned)
        if not self.packed:
            most = max(self.batch_size / len(planned), before.max())
            return {row for row, cost in zip(edited, costs, strict=True) if cost > most}
        rows = set()
        spare = max(self.capacity - before.sum(), 0)
        for row, growth in zip(edited, (costs - before[list(edited)]).clip(0), strict=True):
            if growth > spare:
                rows.add(row)
            else:
                spare -= growth
        return rows


def cut_under_cap(sizes: Array, bounds: Sequence[int], budget: Budget) -> Array:
    """Fill each batch as far as the budget allows. A bucket's leftovers join the next where that costs little."""
    all_sizes, sizes = ranked(sizes)
    room = budget.rows_that_fit(all_sizes)
    cost = budget.row_cost(budget.padded(all_sizes))
    row_numbers = np.arange(1, min(int(room[0]), len(sizes)) + 1)
    cuts = [0]
    for stop, next_stop in pairwise([*bounds[1:], len(sizes)]):
        while cuts[-1] < stop:
            start = cuts[-1]
            window = sizes[start : min(start + room.item(sizes.item(start)), stop)]
            width = window.item(window.argmax())
            rows = len(window)
            if rows > room.item(width):
                widths = np.maximum.accumulate(window)
                rows = int(np.count_nonzero(room.take(widths) >= row_numbers[:rows]))
                width = widths.item(rows - 1)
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
    rows = np.diff(cuts)
    parts = np.ones(len(costs), np.int64)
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
