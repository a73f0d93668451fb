"""The encoder of `predict='masked'`: text for a masked language model."""

from __future__ import annotations

from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.windows import Frame, ModelRows, Passages
from bucketdata.fields.encoder.encoding import IGNORED
from bucketdata.fields.encoder.field import EncoderField, EncoderKind
from bucketdata.fields.kind import kind_for
from bucketdata.fields.placing import Draw

# As in BERT's training, these shares of the chosen pieces become the mask and a random piece. The rest stay.
_MASKED = 0.8
_REPLACED = 0.1


class MaskedField(EncoderField):
    """The stored ids are whole. Pieces are hidden when a batch is made."""

    predict = 'masked'
    mask_rate = 0.15

    def __repr__(self) -> str:
        return f'{super().__repr__().removesuffix(")")}, mask_rate={self.mask_rate})'

    @staticmethod
    def _frame(tokenizer: Any, has_lead: bool) -> Frame:
        if tokenizer.mask_token is None:
            raise ValueError(f"predict='masked' needs a mask_token, and {tokenizer.name} has none. Set one.")
        return EncoderField._frame(tokenizer, has_lead)


@kind_for(MaskedField)
class MaskedKind(EncoderKind):
    field: MaskedField
    labels_own_pieces = True
    unkeyed = (*EncoderKind.unkeyed, 'mask_rate')

    def laid_out(self, passages: Passages, extra_words: int, shaping: Shaping, draw: Draw) -> ModelRows:
        """Hide some pieces, and make them the labels.

        What becomes of a piece depends only on the seed, the epoch, its sentence and its place in that. So it is the
        same however the batches are cut.
        """
        rows = super().laid_out(passages, extra_words, shaping, draw)
        tokenizer = self.field.tokenize
        shape = rows.inputs['input_ids'].shape
        ids = rows.inputs['input_ids'].flatten()
        places, bits = _random_bits(rows, draw)
        # Uniform numbers that are below 1 for the chosen pieces, and so also say which way each of those is hidden.
        shares = (bits >> np.uint64(11)) / 2.0**53 / self.field.mask_rate
        is_chosen = (shares < 1) & ~np.isin(ids[places], tokenizer.all_special_ids)
        labels = np.full(ids.size, IGNORED, np.int32)
        labelled = places[is_chosen & _are_scored(rows)[places]]
        labels[labelled] = ids[labelled]
        is_replaced = is_chosen & (shares < _MASKED + _REPLACED)
        ids[places[is_replaced]] = _mixed(bits[is_replaced]) % np.uint64(len(tokenizer))
        ids[places[is_chosen & (shares < _MASKED)]] = tokenizer.mask_token_id
        return rows._replace(inputs={**rows.inputs, 'input_ids': ids.reshape(shape), 'labels': labels.reshape(shape)})


def _random_bits(rows: ModelRows, draw: Draw) -> tuple[Array, Array]:
    """The flat places of the rows' own pieces, and 64 random bits for each."""
    passages = rows.passages
    epoch = np.random.SeedSequence([*draw.key, 0]).generate_state(1, np.uint64)
    of_rows = _mixed(epoch + draw.indices.astype(np.uint64))[rows.sentences]
    origins = offsets_of(passages.sizes)[passages.bounds[rows.sentences, 0]]
    places = []
    bits = []
    for runs in filter(None, (rows.leads, rows.bodies)):
        places.append(spread(runs.places, runs.sizes))
        bits.append(of_rows.repeat(runs.sizes) + spread(runs.firsts - origins, runs.sizes).astype(np.uint64))
    return np.concatenate(places), _mixed(np.concatenate(bits))


def _are_scored(rows: ModelRows) -> Array:
    """The places that may have a label. A piece in several windows is hidden in all, and labelled in one."""
    are_scored = np.zeros(rows.inputs['input_ids'].size, bool)
    are_scored[spread(rows.firsts.ravel(), rows.counts.ravel())] = True
    if rows.leads is not None:
        is_first = np.diff(rows.sentences, prepend=-1) > 0
        are_scored[spread(rows.leads.places[is_first], rows.leads.sizes[is_first])] = True
    return are_scored


def _mixed(numbers: Array) -> Array:
    """SplitMix64, which turns consecutive numbers into independent ones."""
    mixed: Array = numbers * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed
