"""Tokenizes running text, many texts to a call, and finds each piece's characters."""

import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.fields.encoder.encoded import Encoded, Form

# A tokenizer holds some hundred bytes for each character until its results are dropped.
_CHARACTERS_PER_CALL = 1 << 17
# The last of Unicode's spaces is U+3000, so the entry after it stands for all that follow.
_IS_SPACE = np.array([chr(point).isspace() for point in range(0x3002)])
_FIRST_MARK = 0x300
_OPTIONS = dict.fromkeys(('add_special_tokens', 'return_attention_mask', 'return_token_type_ids', 'verbose'), False)


def tokenized(tokenizer: Any, texts: Sequence[str]) -> Iterator[Encoded]:
    """Each text's ids, as `tokenizer(text)` gives them without its specials."""
    start = size = 0
    for stop, text in enumerate(texts, 1):
        size += len(text)
        if size >= _CHARACTERS_PER_CALL or stop == len(texts):
            yield from _in_one_call(tokenizer, list(texts[start:stop]))
            start = stop
            size = 0


def _in_one_call(tokenizer: Any, texts: list[str]) -> Iterator[Encoded]:
    if only_calls_backend(tokenizer) and _is_reset(tokenizer):
        # Straight to the backend, since the wrapper would turn more of its results into lists than we need.
        encodings = tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)
    else:
        result = tokenizer(texts, **_OPTIONS)
        encodings = result.encodings
        if not encodings:
            # A slow tokenizer knows neither words nor offsets.
            for ids in result['input_ids']:
                yield Encoded(np.array(ids, np.int64), np.ones(len(ids), np.int64), Form.TEXT)
            return
    bounds = [0, *accumulate(map(len, encodings))]
    pieces = _joined(each.ids for each in encodings)
    words = _joined(each.word_ids for each in encodings)
    offsets = _joined(list(chain.from_iterable(each.offsets)) for each in encodings).reshape(-1, 2)
    characters = _with_visible(offsets, texts, bounds)
    starts_word = np.empty(len(words) + 1, bool)
    np.not_equal(words[1:], words[:-1], out=starts_word[1:-1])
    starts_word[bounds] = True
    word_starts = starts_word.nonzero()[0]
    sizes = word_starts[1:] - word_starts[:-1]
    word_bounds = word_starts.searchsorted(bounds).tolist()
    for (start, stop), (first, last) in zip(pairwise(bounds), pairwise(word_bounds), strict=True):
        yield Encoded(pieces[start:stop], sizes[first:last], Form.TEXT, characters[start:stop])


def _joined(lists: Iterable[list[int]]) -> Array:
    """The lists end to end. This is twice as fast as having NumPy read them."""
    numbers = array('I')
    for each in lists:
        numbers.fromlist(each)
    return np.frombuffer(numbers, np.int32)


def only_calls_backend(tokenizer: Any) -> bool:
    """Whether all that it does with a text is to pass it on to its backend in Rust."""
    if not hasattr(tokenizer, 'backend_tokenizer'):
        return False
    methods = tokenizer.__call__, tokenizer._encode_plus
    return all(method.__module__.startswith('transformers.tokenization_utils') for method in methods)


def _is_reset(tokenizer: Any) -> bool:
    """Whether the backend is free of an earlier call's options, which stay on it until the wrapper's next call."""
    backend = tokenizer.backend_tokenizer
    return not (
        backend.truncation or backend.padding or backend.encode_special_tokens != tokenizer.split_special_tokens
    )


def _with_visible(offsets: Array, texts: list[str], bounds: list[int]) -> Array:
    """`[pieces, 4]`: the tokenizer's offsets, and then those of the piece's visible text.

    The visible text has no spaces at its ends, and includes any combining marks that the tokenizer erased.
    """
    joined = '\0'.join([*texts, ''])
    points = np.frombuffer(joined.encode('utf-32-le'), np.uint32)
    is_space = _IS_SPACE.take(points, mode='clip')
    shifts: Any = 0
    if len(texts) > 1:
        shifts = np.repeat([0, *accumulate(len(text) + 1 for text in texts[:-1])], np.diff(bounds))[:, None]
    visible = offsets + shifts
    starts, ends = visible.T
    # Each round moves the starts, and then the ends, that are still on a space by one character.
    moving = is_space.take(starts).nonzero()[0]
    while len(moving) and len(moving := moving[starts[moving] < ends[moving]]):
        starts[moving] += 1
        moving = moving[is_space[starts[moving]]]
    moving = is_space.take(ends - 1).nonzero()[0]
    while len(moving) and len(moving := moving[starts[moving] < ends[moving]]):
        ends[moving] -= 1
        moving = moving[is_space[ends[moving] - 1]]
    if not joined.isascii():
        _take_in_marks(points, starts, ends)
    return np.concatenate([offsets, visible - shifts], axis=1, dtype=np.int32)


def _take_in_marks(points: Array, starts: Array, ends: Array) -> None:
    """Move each end past the combining marks after it, which a normalizer may have stripped or merged."""
    following = np.append(starts[1:], len(points))
    moving = ((ends < following) & (starts < ends) & (points[ends] >= _FIRST_MARK)).nonzero()[0]
    while len(moving):
        found = points[ends[moving]]
        marks = [point for point in set(found.tolist()) if unicodedata.category(chr(point)).startswith('M')]
        moving = moving[np.isin(found, marks) & (ends[moving] < following[moving])]
        ends[moving] += 1
