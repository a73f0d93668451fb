"""Checks the options of `tokenizer.encoder`, and chooses the class of its field."""

from numbers import Real
from typing import Any

from bucketdata.fields.encoder.causal import CausalField
from bucketdata.fields.encoder.chat import ChatField
from bucketdata.fields.encoder.decoder import DecoderField
from bucketdata.fields.encoder.field import EncoderField
from bucketdata.fields.encoder.masked import MaskedField
from bucketdata.fields.encoder.spaced import SpacedEncoderField
from bucketdata.support.checks import check_fn

_PREDICTING = {field.predict: field for field in (CausalField, ChatField, MaskedField, DecoderField)}


def field_class(predict: Any, mask_rate: Any, **for_words: Any) -> type[EncoderField]:
    """The class for these options. `for_words` are those that serve labels of words, and so exclude `predict`."""
    if predict not in (None, *_PREDICTING):
        raise ValueError(f'predict is one of {", ".join(map(repr, _PREDICTING))}; got {predict!r}.')
    if mask_rate is not None and predict != MaskedField.predict:
        raise ValueError("mask_rate is for predict='masked'. Pass that, or leave mask_rate out.")
    if mask_rate is not None and not (isinstance(mask_rate, Real) and 0 < float(mask_rate) <= 1):
        raise ValueError(f'mask_rate is a share above 0 and at most 1, such as 0.15; got {mask_rate!r}.')
    if predict is None:
        return SpacedEncoderField if for_words['spaces'] else EncoderField
    if given := [name for name, value in for_words.items() if value]:
        raise ValueError(f'{given[0]} is for labels of words, and predict= labels the pieces. Leave {given[0]} out.')
    return _PREDICTING[predict]


def check_options(truncate: Any, after: Any, stride: int | None, context: int, fn: Any) -> None:
    if type(truncate) is not bool:
        raise TypeError(f'truncate is True or False, got {truncate!r}. The length is max_pieces.')
    if after is not None and type(after) not in (str, int):
        raise TypeError(f"after takes a column's key, such as 'question', and not a field; got {after!r}.")
    check_fn(fn)
    if truncate and stride is not None:
        raise ValueError('stride is the overlap of windows, and truncate=True makes none. Leave one out.')
    if context and (truncate or after is not None):
        raise ValueError('context cannot be added to a truncated text, or to a pair. Leave one out.')
