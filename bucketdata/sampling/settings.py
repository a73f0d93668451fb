"""Everything besides the data and the epoch that decides a plan."""

from dataclasses import dataclass

import numpy as np

from bucketdata.checks import whole_number
from bucketdata.columns.arrays import Array


@dataclass(frozen=True)
class PlanSettings:
    """Loader states store these fields by name. `steps` cuts or extends an epoch to that length."""

    batch_size: int
    shuffle: bool = False
    seed: int = 1
    world_size: int = 1
    even: bool = True
    strict: bool = True
    max_sentences: int | None = None
    quadratic_length: float | None = None
    pad_to_multiple_of: int | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        # Plain types only: a NumPy scalar in a checkpoint does not load with weights_only=True.
        plain: dict[str, object] = {name: bool(getattr(self, name)) for name in ('shuffle', 'even', 'strict')}
        plain['batch_size'] = whole_number('batch_size', self.batch_size)
        plain['seed'] = whole_number('seed', self.seed, 0)
        for name in ('max_sentences', 'pad_to_multiple_of', 'steps'):
            if getattr(self, name) is not None:
                plain[name] = whole_number(name, getattr(self, name))
        if self.quadratic_length is not None:
            if not self.quadratic_length > 0:
                raise ValueError(f'quadratic_length must be above 0, got {self.quadratic_length!r}.')
            plain['quadratic_length'] = float(self.quadratic_length)
        self.__dict__.update(plain)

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
