"""The field of span and edge charts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from bucketdata.fields.field import Field, between_ends, ids_of, numbers_of


class ChartField(Field):
    """Turns a column into a matrix of labels. `None` becomes -1, and `bos` and `eos` add a row each."""

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        for sequence in sequences:
            chart: Sequence[Any] = self.preprocess(sequence)
            if isinstance(chart, torch.Tensor) or (isinstance(chart, np.ndarray) and not self.use_vocab):
                yield torch.from_numpy(between_ends(self, numbers_of(chart)))
                continue
            shape = len(chart), len(chart[0]) if len(chart) else 0
            if any(len(row) != shape[1] for row in chart):
                raise ValueError('the rows of a chart must all have the same length')
            cells = [cell for row in chart for cell in row]
            labelled = [position for position, cell in enumerate(cells) if cell is not None]
            labels = ids_of(self, [cells[position] for position in labelled])
            if labels.dtype == bool and len(labelled) < len(cells):
                labels = labels.astype(np.int64)
            ids = np.full(len(cells), -1).astype(labels.dtype)
            ids[labelled] = labels
            yield torch.from_numpy(between_ends(self, ids.reshape(shape)))

    def _lowered(self, tokens: Iterable[Any]) -> list[Any]:
        return [[None if cell is None else cell.lower() for cell in row] for row in tokens]

    def _tokens(self, value: Any) -> Iterable[Any]:
        return (cell for row in self.preprocess(value) for cell in row if cell is not None)

    def _pretrained_tokens(self, tokens: list[str]) -> list[Any]:
        return [token.lower() for token in tokens] if self.lower else tokens
