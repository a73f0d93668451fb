"""The field of characters and word pieces."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from bucketdata.arrays.ragged import distinct_rows
from bucketdata.fields.field import Field, RawField, ids_of, numbers_of
from bucketdata.support.checks import whole_number

_MOST_PIECES = 1 << 27


class SubwordField(Field):
    """Turns each token into several ids: those of its characters, or of the pieces that `tokenize` makes of it.

    It takes the arguments of `Field`, but `fn` and `tokenize` each take one token.
    `fix_len` caps a token's pieces, and 0 means no cap.

    With `distinct`, a batch is `(spellings, index)`, where `spellings[index]` is what it would be without. A model can
    then read each spelling once.
    """

    distinct = False

    def __init__(self, *args: Any, fix_len: int = 0, distinct: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.fix_len = whole_number('fix_len', max(fix_len or 0, 0), 0)
        # Only where it is set, since a field's attributes may be part of a cache's key.
        if distinct:
            self.distinct = True

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        for sequence in sequences:
            words = self._words(sequence)
            ids, start = ids_of(self, [piece for word in words for piece in word]).tolist(), 0
            rows = [] if self.bos is None else [[self.bos_index]]
            for word in words:
                rows.append(ids[start : start + len(word)][: self.fix_len or None] or [self.unk_index])
                start += len(word)
            if self.eos is not None:
                rows.append([self.eos_index])
            width, pad = max(map(len, rows), default=0), self.pad_index
            if width * len(rows) > _MOST_PIECES:
                raise ValueError(f'its words are padded to {width:,} pieces, which takes gigabytes. Pass fix_len=')
            padded = numbers_of([row + [pad] * (width - len(row)) for row in rows])
            yield torch.from_numpy(padded.reshape(len(rows), width))

    def compose(self, batch: Iterable[Any]) -> Any:
        pieces = super().compose(batch)
        return as_distinct(pieces) if self.distinct else pieces

    def _words(self, sequence: Any) -> list[list[Any]]:
        return [list(self.preprocess(token)) for token in sequence]

    def _tokens(self, value: Any) -> Iterable[Any]:
        return (piece for token in value for piece in self.preprocess(token))

    def _pretrained_tokens(self, tokens: list[str]) -> list[Any]:
        return self._lowered(tokens) if self.lower else tokens


def as_distinct(pieces: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    spellings, index = distinct_rows(pieces.numpy(force=True))
    return torch.from_numpy(spellings), torch.from_numpy(index).long()


def spelled_out(field: RawField, composed: Any) -> Any:
    """A composed field as it would be without `distinct`."""
    is_pair = isinstance(field, SubwordField) and field.distinct and isinstance(composed, tuple)
    return composed[0][composed[1]] if is_pair else composed
