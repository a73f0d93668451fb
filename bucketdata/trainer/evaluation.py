"""Gathers what the ranks have predicted, in the dataset's order."""

from typing import Any

import numpy as np

from bucketdata.fields.encoder.encoding import IGNORED
from bucketdata.trainer.extras import accelerate
from bucketdata.trainer.targets import Results


class Tally:
    """One rank's results. Ranks may have unequally many batches, so they exchange nothing until all are done."""

    def __init__(self) -> None:
        self._sentences: list[tuple[int, Any, Any]] = []
        self._has_labels = False
        self._loss = 0.0
        self._n_labels = 0

    def add_loss(self, mean: Any, n_labels: int) -> None:
        if mean is not None and n_labels:
            self._loss += mean.item() * n_labels
            self._n_labels += n_labels

    def add_results(self, indices: list[int], results: Results) -> None:
        predictions, labels = results
        self._has_labels = labels is not None
        self._sentences += zip(indices, predictions, labels or [None] * len(indices), strict=True)

    def gathered(self, as_arrays: bool) -> tuple[Any, Any, float | None]:
        """All the ranks' predictions and labels, and their mean loss."""
        tallies: list[Tally] = accelerate.utils.gather_object([self])
        sentences = sorted((each for tally in tallies for each in tally._sentences), key=lambda each: each[0])
        join = _padded if as_arrays else list
        predictions = join([each[1] for each in sentences]) if sentences else None
        labels = join([each[2] for each in sentences]) if any(tally._has_labels for tally in tallies) else None
        n_labels = sum(tally._n_labels for tally in tallies)
        loss = sum(tally._loss for tally in tallies) / n_labels if n_labels else None
        return predictions, labels, loss


def _padded(rows: list[Any]) -> Any:
    """One array, padded with -100 as the Trainer's are."""
    shape = np.max([np.shape(row) for row in rows], axis=0).astype(int)
    padded = np.full((len(rows), *shape), IGNORED, rows[0].dtype)
    for number, row in enumerate(rows):
        place: Any = number, *map(slice, np.shape(row))
        padded[place] = row
    return padded
