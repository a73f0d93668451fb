"""The kinds of target: what a model is given as labels, how many those are, and what it predicts for each sentence."""

from __future__ import annotations

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from bucketdata.batches.batch import Batch
from bucketdata.fields.encoder.encoding import IGNORED, Encoding
from bucketdata.models.heads import (
    ANSWERER,
    CAUSAL,
    CLASSIFIER,
    MASKED,
    TAGGER,
    can_score_own_places,
    has_stock_forward,
    head_in,
    with_own_places,
)

Arguments = dict[str, Any]
Preprocess = Callable[[Any, Any], Any] | None
# Each sentence's prediction, and its labels if there are any.
Results = tuple[list[Any], list[Any] | None]


class Target:
    """`field` is `None` if the transform has no target, and `encoder` is the model's input."""

    # The model's arguments that take the labels.
    names: tuple[str, ...] = ('labels',)
    # A head can learn this target if its class has one of these in its name.
    heads: tuple[str, ...]
    # Whether the labels are ids of classes.
    are_class_ids = True
    # Whether the field has a label for each word, and how many floats a label is, if it is any.
    is_by_word = False
    n_scores = 0
    # Whether the model shifts the labels, to predict each next piece.
    is_shifted = False
    # Whether the results are arrays, and not decoded ranges.
    gives_arrays = True

    def __init__(self, field: Any, encoder: Any) -> None:
        self.field = field
        self.encoder = encoder

    def labelled(self, batch: Batch, arguments: Arguments, model: Any) -> Arguments:
        """The encoder's arguments, with the labels."""
        raise NotImplementedError

    def for_loss_alone(self, arguments: Arguments, model: Any) -> Arguments:
        """Packed arguments that give the same loss, but may let the model skip outputs that the loss does not need."""
        return arguments

    def count(self, labels: torch.Tensor) -> torch.Tensor:
        """The number of labels that the model's loss is a mean of."""
        return (labels != IGNORED).sum()

    def results(self, batch: Batch, outputs: tuple[Any, ...], labels: Any, preprocess: Preprocess) -> Results:
        raise NotImplementedError

    def _pieces(self, batch: Batch) -> Encoding:
        pieces: Encoding = batch.fields[self.encoder.name]
        return pieces

    def _values(self, batch: Batch) -> Any:
        return None if self.field is None else batch.fields.get(self.field.name)

    def _stored(self, batch: Batch) -> list[Any] | None:
        """Each sentence's own ids, or `None` if the batch has no labels."""
        if self._values(batch) is None:
            return None
        return [ids.tolist() for ids in batch._selection.taken(self.field).values()]


class Labels(Target):
    """Classes or scores, for each word or for the whole sentence."""

    def __init__(self, field: Any, encoder: Any, is_by_word: bool = False, n_scores: int = 0) -> None:
        super().__init__(field, encoder)
        self.is_by_word = is_by_word
        self.n_scores = n_scores
        self.are_class_ids = not n_scores
        self.heads = (TAGGER, MASKED, *CAUSAL) if is_by_word else (CLASSIFIER,)

    def labelled(self, batch: Batch, arguments: Arguments, model: Any) -> Arguments:
        pieces = self._pieces(batch)
        values = self._values(batch)
        labels = pieces.to_pieces(values) if self.is_by_word else values[pieces.sentences]
        return {**arguments, 'labels': labels if self.are_class_ids else labels.float()}

    def count(self, labels: torch.Tensor) -> torch.Tensor:
        # A sentence's score may well be -100, so all such scores count.
        return super().count(labels if self.are_class_ids or self.is_by_word else torch.zeros_like(labels))

    def results(self, batch: Batch, outputs: tuple[Any, ...], labels: Any, preprocess: Preprocess) -> Results:
        pieces = self._pieces(batch)
        logits = outputs[0].float()
        labels = self._values(batch)
        lens = None
        if logits.dim() > 2:
            n_roots = int(self.encoder.windows.root)
            lens = batch._selection.taken(self.encoder).lengths() - n_roots
            logits = pieces.to_words(unprompted(logits, pieces))
            if pieces.packing is not None:
                words = batch.packing.of(self.encoder.name)
                logits = words.unpack(logits)
                labels = None if labels is None else words.unpack(labels, IGNORED)[:, n_roots:]
            logits = logits[:, n_roots:]
        else:
            # A sentence's logits are the mean of its windows'.
            sums = logits.new_zeros(len(batch), logits.shape[1]).index_add(0, pieces.sentences, logits)
            logits = sums / pieces.sentences.bincount()[:, None]
        logits = logits if preprocess is None else preprocess(logits, labels)
        return _unpadded(logits, lens), None if labels is None else _unpadded(labels, lens)


class Spans(Target):
    heads = (TAGGER,)
    gives_arrays = False

    def labelled(self, batch: Batch, arguments: Arguments, model: Any) -> Arguments:
        return {**arguments, 'labels': self._values(batch)}

    def results(self, batch: Batch, outputs: tuple[Any, ...], labels: Any, preprocess: Preprocess) -> Results:
        """The gold spans are those of the data, even the ones that overlap or that no piece could be tagged with."""
        pieces = self._pieces(batch)
        predicted = self.field.decode(unprompted(outputs[0], pieces).argmax(-1), pieces)
        if (stored := self._stored(batch)) is None:
            return predicted, None
        names = {index: tag[2:] for index, tag in self.field.id2label.items()}
        return predicted, [[(start, end, names.get(tag)) for start, end, tag in spans] for spans in stored]


class Answers(Target):
    names = ('start_positions', 'end_positions')
    heads = (ANSWERER,)
    are_class_ids = False
    gives_arrays = False

    def __init__(self, field: Any, encoder: Any, allow_none: bool) -> None:
        super().__init__(field, encoder)
        self._allow_none = allow_none

    def labelled(self, batch: Batch, arguments: Arguments, model: Any) -> Arguments:
        # The head's loss would count the padding among the places, and so depend on the batch.
        head = head_in(model, ANSWERER)
        if self._pieces(batch).packing is None and can_score_own_places(head):
            arguments = with_own_places(head, arguments, arguments['attention_mask'] > 0)
        return {**arguments, **dict(zip(self.names, self._values(batch).unbind(1), strict=True))}

    def results(self, batch: Batch, outputs: tuple[Any, ...], labels: Any, preprocess: Preprocess) -> Results:
        predicted = self.field.decode(*outputs[:2], self._pieces(batch), allow_none=self._allow_none)
        if (stored := self._stored(batch)) is None:
            return predicted, None
        return predicted, [tuple(answers[0][:2]) if answers else None for answers in stored]


class Pieces(Target):
    """Ids of the tokenizer's pieces. The field is an encoder with `predict=`, or has a label for each ready id."""

    def __init__(self, field: Any, encoder: Any, is_shifted: bool) -> None:
        super().__init__(field, encoder)
        self.is_shifted = is_shifted
        self.heads = (*CAUSAL, 'ForConditionalGeneration') if is_shifted else (MASKED,)

    def labelled(self, batch: Batch, arguments: Arguments, model: Any) -> Arguments:
        values = self._values(batch)
        pieces = self._pieces(batch)
        if not isinstance(values, Encoding):
            arguments = {**arguments, 'labels': pieces.to_pieces(values)}
        elif values is not pieces:
            arguments = {**arguments, **values.for_model(model)}
        if self.is_shifted:
            # Nothing predicts a row's first piece.
            arguments = {**arguments, 'labels': arguments['labels'].masked_fill(_are_first(pieces), IGNORED)}
        return arguments

    def for_loss_alone(self, arguments: Arguments, model: Any) -> Arguments:
        """Ask for logits only at the places that predict a label, which leaves out a prompt.

        The model still shifts the labels by one. So they get a spare place in front, and the logits one at the end.
        """
        if (
            not self.is_shifted
            or not has_stock_forward(model)
            or 'logits_to_keep' not in signature(model.forward).parameters
        ):
            return arguments
        labels = arguments['labels']
        (places,) = (labels[0] != IGNORED).nonzero(as_tuple=True)
        return {**arguments, 'labels': labels[:, pad(places, (1, 0))], 'logits_to_keep': pad(places - 1, (0, 1))}

    def results(self, batch: Batch, outputs: tuple[Any, ...], labels: Any, preprocess: Preprocess) -> Results:
        """Only the best piece at each place is kept, unless `preprocess` asks for more."""
        values = self._values(batch)
        pieces = values if isinstance(values, Encoding) else self._pieces(batch)
        logits = unprompted(outputs[0], pieces)
        predicted = logits.argmax(-1) if preprocess is None else preprocess(logits, labels)
        if getattr(predicted, 'shape', ())[:2] != logits.shape[:2]:
            raise ValueError(
                'preprocess_logits_for_metrics must return one tensor with an entry for each piece, here '
                f'{list(logits.shape[:2])}. Shift and select in compute_metrics.'
            )
        return _by_sentence(predicted, pieces), None if labels is None else _by_sentence(labels, pieces)


def are_real(pieces: Encoding) -> torch.Tensor:
    """False for padding, in the shape of the ids."""
    if pieces.packing is None:
        return pieces['attention_mask'] > 0
    return (pieces.packing.segments < len(pieces.sentences))[None]


def unprompted(logits: torch.Tensor, pieces: Encoding) -> torch.Tensor:
    """The logits without the places of any prompt that PEFT has learned."""
    return logits[:, logits.shape[1] - pieces['input_ids'].shape[1] :]


def _are_first(pieces: Encoding) -> torch.Tensor:
    return are_real(pieces).cumsum(1) == 1 if pieces.packing is None else pieces.packing.positions[None] == 0


def _by_sentence(values: torch.Tensor, pieces: Encoding) -> list[Any]:
    """Each sentence's values without padding, with those of its windows end to end."""
    is_real = are_real(pieces)
    lengths = is_real.sum(1) if pieces.packing is None else pieces.packing.offsets.diff()
    sizes = np.bincount(pieces.sentences.numpy(force=True), lengths.numpy(force=True)).astype(int)
    return np.split(_on_host(values[is_real]), sizes.cumsum()[:-1])


def _unpadded(tensor: torch.Tensor, lens: Any) -> list[Any]:
    array = _on_host(tensor)
    return list(array) if lens is None else [row[:length].copy() for row, length in zip(array, lens, strict=True)]


def _on_host(tensor: torch.Tensor) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
