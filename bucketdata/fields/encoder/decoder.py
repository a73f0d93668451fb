"""The encoder of `predict='decoder'`: the target of an encoder-decoder model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.windows import Frame, ModelRows, Passages
from bucketdata.errors import FormatError
from bucketdata.fields.encoder.cells import Given, as_running
from bucketdata.fields.encoder.encoded import Encoded, Form
from bucketdata.fields.encoder.encoding import IGNORED, Encoding
from bucketdata.fields.encoder.field import EncoderField, EncoderKind
from bucketdata.fields.encoder.packed_encoding import PackedEncoding
from bucketdata.fields.kind import Beside, kind_for
from bucketdata.fields.placing import Draw
from bucketdata.models.families import without_ddp
from bucketdata.models.seq2seq import decoder_arguments, packed_decoder_arguments


class DecoderField(EncoderField):
    """Its ids are those of `tokenizer(text_target=text)`."""

    predict = 'decoder'

    @staticmethod
    def _frame(tokenizer: Any, has_lead: bool) -> Frame:
        if has_lead:
            raise ValueError("predict='decoder' takes no after=. Bind the source to an encoder of its own.")
        frame: Frame = tokenizer._frame(is_pair=False, keyword='text_target')
        return replace(frame, pads_left=False, inputs=('input_ids', 'attention_mask'))


class DecoderEncoding(Encoding):
    def for_model(self, model: Any) -> dict[str, Any]:
        return decoder_arguments(without_ddp(model), self['labels'])


class PackedDecoderEncoding(PackedEncoding):
    def for_model(self, model: Any) -> dict[str, Any]:
        return packed_decoder_arguments(without_ddp(model), self['labels'], self.packing)


@kind_for(DecoderField)
class DecoderKind(EncoderKind):
    labels_own_pieces = True
    feeds_decoder = True
    padded_encoding = DecoderEncoding
    packed_encoding = PackedDecoderEncoding

    def is_tokenwise(self) -> bool:
        return False

    def text_kinds(self) -> tuple[str, ...]:
        return ()

    def check(self, column: Any, beside: Beside) -> None:
        for name, (_, source) in beside.encoders.items():
            for row in beside.rows[source.n_pieces[beside.rows] > source.rooms[beside.rows]][:1].tolist():
                raise FormatError(
                    f'{beside.locate(row)}: field {name!r} needs several windows here, and the target '
                    f'{self.field.name!r} can follow only one. Give {name!r} truncate=True, or a higher max_pieces.'
                )
        super().check(column, beside)

    def laid_out(self, passages: Passages, extra_words: int, shaping: Shaping, draw: Draw) -> ModelRows:
        rows = super().laid_out(passages, extra_words, shaping, draw)
        labels = np.where(rows.inputs['attention_mask'], rows.inputs['input_ids'], IGNORED)
        return rows._replace(inputs={**rows.inputs, 'labels': labels})

    def _given(self, cell: Any, *others: Any) -> tuple[Given, ...]:
        return tuple(map(as_running, super()._given(cell)))

    def _split_running(self, texts: list[str]) -> Iterator[Encoded]:
        tokenizer = self.field.tokenize.tokenizer
        if tokenizer.is_fast or not texts:
            return super()._split_running(texts)
        # A slow tokenizer, such as Marian's, may split its targets with another vocabulary than its sources.
        split = tokenizer(text_target=texts, add_special_tokens=False, verbose=False)['input_ids']
        return (Encoded(np.array(ids, np.int64), np.ones(len(ids), np.int64), Form.TEXT) for ids in split)

    def _fitted(self, own: Encoded, lead: Encoded | None = None) -> Encoded:
        if self.field.truncate is None and own.form != Form.IDS and len(own.pieces) > self.windows.room:
            raise ValueError(
                f'its {len(own.pieces)} pieces and their specials exceed max_pieces={self.windows.max_pieces}, and a '
                'target has no windows. Pass truncate=True to cut it, or raise max_pieces'
            )
        return super()._fitted(own)
