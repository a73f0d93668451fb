"""The field of classes to predict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import dropwhile
from typing import Any

import numpy as np
import torch

from bucketdata.fields.encoder.encoding import IGNORED
from bucketdata.fields.field import Field, class_names, ids_of, require_vocab, token_counts
from bucketdata.fields.vocab import Vocab


class LabelField(Field):
    """Turns a column into classes to predict: `[B, words]` for labels of tokens, or `[B]` for those of sentences.

    It has no specials. Padding and unknown labels are -100, which a loss ignores. The classes are `labels` in that
    order, which may also be a Hugging Face `ClassLabel`. Otherwise `build` takes the names of the column's
    `ClassLabel`, or else the labels that it finds, sorted. Where classes have names, a whole number is a class's id.

    >>> tags = LabelField('tags', ['O', 'B'])
    >>> next(tags.transform([['B', 'O']])), tags.decode([[1, 0, 0]], [2])
    (tensor([1, 0]), [['B', 'O']])
    """

    def __init__(self, name: str, labels: Any = None, *, fn: Any = None) -> None:
        super().__init__(name, fn=fn)
        if labels is not None:
            feature = getattr(labels, 'feature', labels)
            self.vocab = _vocab_of(getattr(feature, 'names', feature))

    @property
    def pad_index(self) -> int:
        """The id of padding: -100."""
        return IGNORED

    @property
    def unk_index(self) -> int:
        """The id of a label that is not among the classes: -100."""
        return IGNORED

    @property
    def labels(self) -> list[Any]:
        """The classes, by id."""
        require_vocab(self)
        return list(self.vocab)

    @property
    def id2label(self) -> dict[int, str]:
        """Each id's class, for a model's config."""
        return dict(enumerate(map(str, self.labels)))

    @property
    def label2id(self) -> dict[str, int]:
        """Each class's id, for a model's config."""
        return {label: index for index, label in self.id2label.items()}

    def build(self, data: Any, min_freq: int = 1, embed: Any = None, norm: Any = None) -> LabelField:
        """Find the classes in a dataset, a `Mixture`, or a list or dict of those, unless there are some already.

        `min_freq` applies to the counts of all the datasets together.
        """
        if embed is not None or norm is not None:
            raise ValueError('A LabelField has no vectors. Leave out embed and norm.')
        if getattr(self, 'vocab', None) is None:
            names = class_names(data, self) if self.fn is None else None
            totals: Counter[Any] = Counter()
            for tokens, counts in token_counts(data, self) if names is None else ():
                totals.update(dict(zip(tokens, counts.tolist(), strict=True)))
            del totals[IGNORED]
            self.vocab = _vocab_of(names or sorted(label for label, count in totals.items() if count >= min_freq))
        return self

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        for sequence in sequences:
            value = self.preprocess(sequence)
            ids = torch.from_numpy(ids_of(self, _listed(value)))
            yield ids if _is_sequence(value) else ids[0]

    def decode(self, ids: Any, lens: Any = None) -> list[Any]:
        """Turn ids back into labels: those of `[B]`, or of the first `lens` of each row of `[B, words]`.

        -100 becomes `None`. Without `lens`, it is dropped at a row's end.
        """
        labels = {**dict(enumerate(self.labels)), IGNORED: None}
        rows: list[Any] = (
            ids.tolist() if hasattr(ids, 'tolist') else [_listed(row) if _is_sequence(row) else int(row) for row in ids]
        )
        try:
            if not rows or not isinstance(rows[0], list):
                if lens is not None and len(lens) != len(rows):
                    raise ValueError(
                        f'There are {len(rows)} ids for {len(lens)} sentences. '
                        'If they are packed, decode batch.packing.unpack(ids).'
                    )
                return [labels[index] for index in rows]
            if lens is None:
                return [[labels[index] for index in dropwhile(lambda n: n == IGNORED, row[::-1])][::-1] for row in rows]
            pairs = list(zip(rows, _listed(lens), strict=True))
            if any(len(row) < length for row, length in pairs):
                raise ValueError('lens exceeds the ids. If it counts a root or a bos, subtract that.')
            return [[labels[index] for index in row[:length]] for row, length in pairs]
        except (KeyError, TypeError) as error:
            raise ValueError(
                f'decode takes ids below {len(labels) - 1}, as [B] or [B, words]; found {error}. '
                'For scores, take argmax(-1).'
            ) from None

    def _tokens(self, value: Any) -> Iterable[Any]:
        return _listed(self.preprocess(value))

    def _spellings(self, tokens: Any) -> Any:
        if not any(type(token) is int for token in tokens):
            return tokens
        names = {index: label for index, label in enumerate(self.vocab) if isinstance(label, str)}
        return [names.get(token, token) if type(token) is int else token for token in tokens]


def as_stored(field: LabelField, value: Any) -> Any:
    """Labels as the ids by which a column of whole numbers holds them."""
    if isinstance(value, list | tuple):
        return [as_stored(field, item) for item in value]
    return field.vocab[value] if isinstance(value, str) and value in getattr(field, 'vocab', ()) else value


def _vocab_of(labels: Iterable[Any]) -> Vocab:
    if isinstance(labels, str | set | frozenset | dict) or len(set(labels := list(labels))) < len(labels):
        raise ValueError(f'labels must be a list of distinct classes, in the order of their ids; got {labels!r}.')
    vocab = Vocab({}, specials=labels, unk_index=IGNORED)
    vocab.specials = []
    return vocab


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim > 0)


def _listed(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, 'tolist') else value
    return list(value) if _is_sequence(value) else [value]
