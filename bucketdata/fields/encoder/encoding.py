"""`Encoding`: a batch as a transformer takes it, and the way between its pieces and the words."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from bucketdata.arrays.characters import PlacedTexts
from bucketdata.arrays.packing import Packing
from bucketdata.arrays.tensors import HoldsTensors, OnObject, OnTensor

IGNORED = -100
NO_CHARACTERS = (
    'They need a string in each cell, and a tokenizer that gives offsets. If you have both, an earlier release made '
    'the cache, so rebuild it with binarize=True.'
)


class Encoding(Mapping[str, torch.Tensor], HoldsTensors):
    """A batch as a pretrained model takes it: a mapping of `[rows, pieces]` tensors, for `model(**encoding)`.

    A sentence has one row or, if it is too long, one for each of its windows. `sentences` is `[rows]`, and says which
    of the batch's sentences each row belongs to.

    In a packed batch the rows lie end to end in `[1, pieces]`, and `packing` says where each starts. Values of words
    are then `[T]`, and a model must be called with `model(**encoding.for_model(model))`.
    """

    packing: Packing | None = None

    def __init__(
        self,
        inputs: dict[str, torch.Tensor],
        places: tuple[torch.Tensor, ...],
        has_root: bool,
        texts: PlacedTexts | None = None,
    ) -> None:
        self._inputs = inputs
        self._has_root = has_root
        self._texts = texts
        # As in `ModelRows`.
        self.sentences, self._firsts, self._counts = places

    def __repr__(self) -> str:
        return f'Encoding({", ".join(f"{name}={list(tensor.shape)}" for name, tensor in self._inputs.items())})'

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._inputs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inputs)

    def __len__(self) -> int:
        return len(self._inputs)

    def __getattr__(self, name: str) -> torch.Tensor:
        if name.startswith('_') or name not in self._inputs:
            raise AttributeError(f'An Encoding has no attribute {name!r}.')
        return self._inputs[name]

    @property
    def characters(self) -> torch.Tensor:
        """`[rows, pieces, 2]`: where each piece starts and ends in its running text. Specials and padding have 0."""
        return torch.from_numpy(self._placed_texts().characters()).to(self['input_ids'].device)

    def for_model(self, model: Any) -> dict[str, Any]:
        """Return the arguments for a Hugging Face model, packed or not: `model(**encoding.for_model(model))`."""
        return dict(self)

    def to_words(self, x: torch.Tensor, pooling: str = 'first') -> torch.Tensor:
        """Turn `[rows, pieces, ...]` into `[B, words, ...]`. Each word comes from the window where it is most central.

        `pooling` takes a word's `'first'` or `'last'` piece, or their `'mean'`. Padding is 0, or -100 for integers.
        """
        if pooling not in ('first', 'last', 'mean'):
            raise ValueError(f"pooling must be 'first', 'last' or 'mean', got {pooling!r}.")
        if x.shape[:2] != self['input_ids'].shape:
            raise ValueError(
                f'to_words takes [rows, pieces, ...], here {list(self["input_ids"].shape)}; got {list(x.shape)}.'
            )
        flat = x.flatten(0, 1)
        counts = self._counts.view(*self._counts.shape, *[1] * (x.dim() - 2))
        if pooling == 'mean':
            sums = flat.new_zeros(counts.numel() + 1, *x.shape[2:]).index_add(0, self._word_of_piece(), flat)
            return sums[:-1].view(*self._counts.shape, *x.shape[2:]) / counts.clamp(min=1)
        places = self._firsts if pooling == 'first' else self._firsts + self._counts - 1
        is_label = x.is_signed() and not x.is_floating_point()
        return flat[places.clamp(max=len(flat) - 1)].masked_fill(counts == 0, IGNORED if is_label else 0)

    def to_pieces(self, labels: torch.Tensor) -> torch.Tensor:
        """Turn labels of words, `[B, words, ...]`, into labels of pieces, `[rows, pieces, ...]`.

        A word's label goes to its first piece, in one window only. All other places get -100. The labels need no entry
        for the root. Labels of whole sentences, `[B]`, become `[rows]`.
        """
        firsts = self._firsts
        if labels.shape == firsts.shape[:1]:
            return labels[self.sentences]
        if self._has_root and labels.dim() > 1 and labels.shape[1] == firsts.shape[1] - 1:
            firsts = firsts[:, 1:]
        if labels.shape[:2] != firsts.shape:
            raise ValueError(
                f'to_pieces takes a label for each word, here {list(firsts.shape)}; got {list(labels.shape)}. '
                'Leave bos and eos out of that field, as a LabelField does. For several values of each sentence, take '
                'values[encoding.sentences].'
            )
        return self._scattered(labels.flatten(0, 1), firsts)

    def _mapped(self, on_tensor: OnTensor, on_object: OnObject) -> Encoding:
        twin = copy.copy(self)
        twin.sentences = on_tensor(self.sentences)
        twin._firsts = on_tensor(self._firsts)
        twin._counts = on_tensor(self._counts)
        twin._inputs = {name: on_tensor(tensor) for name, tensor in self._inputs.items()}
        twin.packing = self.packing and self.packing._mapped(on_tensor, on_object)
        return twin

    def _placed_texts(self) -> PlacedTexts:
        if self._texts is None:
            raise ValueError(f'These pieces have no characters. {NO_CHARACTERS}')
        return self._texts

    def _scattered(self, labels: torch.Tensor, firsts: torch.Tensor) -> torch.Tensor:
        labels = labels if labels.is_signed() else labels.long()
        shape = self['input_ids'].shape
        # The padding goes to one more place, which is cut off.
        pieces = labels.new_full((shape.numel() + 1, *labels.shape[1:]), IGNORED)
        pieces.scatter_(0, firsts.reshape(-1, *[1] * (labels.dim() - 1)).expand_as(labels), labels)
        return pieces[:-1].view(*shape, *labels.shape[1:])

    def _word_of_piece(self) -> torch.Tensor:
        """For each place of the flattened rows, the number of its word in the batch.

        A place at which no word is read, such as padding, gets the number after the last word's.
        """
        firsts = self._firsts.flatten()
        counts = self._counts.flatten()
        places = torch.arange(self['input_ids'].numel() + 1, device=firsts.device)
        words = torch.full_like(places, len(firsts)).scatter(0, firsts, torch.arange(len(firsts), device=firsts.device))
        starts = torch.where(words < len(firsts), places, 0).cummax(0).values
        words = words[starts]
        return torch.where(places - starts < counts[words.clamp(max=len(firsts) - 1)], words, len(firsts))[:-1]
