"""The `Encoding` of a packed batch."""

from collections.abc import Iterator
from typing import Any

import torch

from bucketdata.arrays.packing import Packing
from bucketdata.fields.encoder.encoding import Encoding
from bucketdata.models.families import without_ddp
from bucketdata.models.heads import for_head
from bucketdata.models.masks import packed_arguments


class PackedEncoding(Encoding):
    packing: Packing
    # The id of the padding, for a head that takes padded rows.
    _pad: int

    def __iter__(self) -> Iterator[str]:
        raise TypeError(
            'In a packed Encoding the sentences would attend to each other, unless the model is told of them. '
            'Call model(**encoding.for_model(model)).'
        )

    def for_model(self, model: Any) -> dict[str, Any]:
        model = without_ddp(model)
        arguments = self._inputs | packed_arguments(self.packing, model)
        return for_head(model, arguments, self.packing, self._pad)

    def to_pieces(self, labels: torch.Tensor) -> torch.Tensor:
        if labels.shape[:1] != self._firsts.shape:
            raise ValueError(
                f'Packed, to_pieces takes a label for each word, here {list(self._firsts.shape)}; got '
                f'{list(labels.shape)}. Use a LabelField. For labels of whole sentences, take '
                'labels[encoding.sentences].'
            )
        return self._scattered(labels, self._firsts)
