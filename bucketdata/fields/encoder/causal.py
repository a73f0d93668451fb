"""The encoder of `predict='next'`: text for a causal language model."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, max_rows, offsets_of, spread
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.windows import Frame, ModelRows, Passages
from bucketdata.fields.encoder.cells import Given, as_running, given_lead
from bucketdata.fields.encoder.encoded import NO_PIECES, Encoded, Form
from bucketdata.fields.encoder.encoding import IGNORED
from bucketdata.fields.encoder.field import EncoderField, EncoderKind
from bucketdata.fields.encoder.stored import N_PIECES
from bucketdata.fields.kind import Beside, kind_for, refuse_hooks
from bucketdata.fields.placing import Draw
from bucketdata.support.fingerprint import Fingerprinter


class CausalField(EncoderField):
    """A prompt and its completion are tokenized as one text, since that is how the model will meet them."""

    predict = 'next'

    @staticmethod
    def _frame(tokenizer: Any, has_lead: bool) -> Frame:
        if tokenizer.eos_token is None:
            raise ValueError(f"predict='next' ends each text with eos_token, and {tokenizer.name} has none. Set one.")
        frame = tokenizer._frame(is_pair=False)
        return opened_by(frame.before, frame)

    def _markers(self) -> set[str]:
        return super()._markers() - {self.tokenize.eos_token}


def opened_by(specials: tuple[int, ...], frame: Frame) -> Frame:
    """A frame with these specials before a text, and none after. It pads on the right, to keep the positions."""
    types = (0,) * (len(specials) + 1)
    return replace(
        frame, before=specials, after=(), pads_left=False, inputs=('input_ids', 'attention_mask'), types=types
    )


@kind_for(CausalField)
class CausalKind(EncoderKind):
    labels_own_pieces = True
    is_causal = True
    # Completes "N sentence(s) have ...", for those without any label.
    without_labels = 'no piece to predict, since truncate=True leaves only the prompt. Raise max_pieces'

    def __init__(self, field: CausalField, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        refuse_hooks(field, hooks, 'Do that work in fn')

    def is_tokenwise(self) -> bool:
        return False

    def text_kinds(self) -> tuple[str, ...]:
        return ()

    def key(self, printer: Fingerprinter) -> dict[str, Any]:
        return super().key(printer) | {'end token': self.field.tokenize.eos_token_id}

    def check(self, column: Any, beside: Beside) -> None:
        super().check(column, beside)
        if 'are_targets' in column.arrays:
            has_targets = max_rows(column.arrays['are_targets'], offsets_of(column.counts(N_PIECES))) > 0
            beside.warn(self.field.name, ~has_targets[beside.rows], self.without_labels)

    def laid_out(self, passages: Passages, extra_words: int, shaping: Shaping, draw: Draw) -> ModelRows:
        """Add the labels. Each stands at its own piece, and the model shifts them.

        A piece that two windows share is labelled only in the first.
        """
        if passages.are_targets is None or len(passages.are_targets) != len(passages.pieces):
            raise ValueError(f'The ids of {self.field.name!r} do not say what to predict. Assign the raw values.')
        rows = super().laid_out(passages, extra_words, shaping, draw)
        firsts, sizes, places = rows.bodies
        # Whether a row is a further window of the sentence in the row before.
        goes_on = np.diff(rows.sentences, prepend=-1) == 0
        n_shared = np.where(goes_on, np.roll(firsts + sizes, 1) - firsts, 0)
        are_targets = passages.are_targets[spread(firsts + n_shared, sizes - n_shared)]
        ids = rows.inputs['input_ids']
        labels = np.full(ids.size, IGNORED, np.int32)
        labelled = spread(places + n_shared, sizes - n_shared)[are_targets]
        labels[labelled] = ids.take(labelled)
        n_specials = rows.lengths - sizes
        if self.field.after is None:
            opening = spread(places - n_specials, n_specials * ~goes_on)
            labels[opening] = ids.take(opening)
        if shaping.packed:
            # A row's first piece follows the end of another text, which must not learn to predict it.
            labels[(places - n_specials)[rows.lengths > 0]] = IGNORED
        return rows._replace(inputs={**rows.inputs, 'labels': labels.reshape(ids.shape)})

    def _given(self, cell: Any, *others: Any) -> tuple[Given, ...]:
        """The whole text, and then any prompt alone."""
        (own,) = super()._given(cell)
        text = as_running(own)
        if self.field.after is None:
            return (text,)
        if not isinstance(text, str):
            raise ValueError('it is a list of ready ids, which cannot be used with after=')
        prompt = str(as_running(given_lead(others[-1], self.field.after)))
        return prompt + ' ' * isinstance(own, list) + text, prompt

    def _fitted(self, own: Encoded, lead: Encoded | None = None) -> Encoded:
        whole = own if own.form == Form.IDS else _ended(own, self.field.tokenize.eos_token_id)
        are_targets = after_prompt(whole.pieces, NO_PIECES if lead is None else lead.pieces)
        return super()._fitted(whole._replace(are_targets=are_targets))


def after_prompt(pieces: Array, prompt: Array) -> Array:
    """A completion begins where the pieces of the whole first differ from those of the prompt alone."""
    n_common = min(len(prompt), len(pieces))
    are_after = np.ones(len(pieces), bool)
    are_after[:n_common] = np.logical_or.accumulate(prompt[:n_common] != pieces[:n_common])
    return are_after


def _ended(text: Encoded, end: int) -> Encoded:
    if text.pieces[-1:].tolist() == [end]:
        return text
    characters = None if text.characters is None else np.pad(text.characters, ((0, 1), (0, 0)))
    return text._replace(pieces=np.append(text.pieces, end), sizes=np.append(text.sizes, 1), characters=characters)
