"""Tokenizes running text, many texts to a call, and finds each piece's characters."""

import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.fields.encoder.encoded import Encoded, Form

# A tokenizer holds some hundred bytes for each character until its results are dropped.
_CHARACTERS_PER_CALL = 1 << 20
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
    result = tokenizer(texts, **_OPTIONS)
    ids = result['input_ids']
    if not result.encodings:
        # A tokenizer in Python knows neither words nor offsets.
        yield from (Encoded(np.array(each, np.int64), np.ones(len(each), np.int64), Form.TEXT) for each in ids)
        return
    bounds = [0, *accumulate(map(len, ids))]
    total = bounds[-1]
    pieces = np.fromiter(chain.from_iterable(ids), np.int32, total)
    words = np.fromiter(chain.from_iterable(each.word_ids for each in result.encodings), np.int32, total)
    pairs = chain.from_iterable(each.offsets for each in result.encodings)
    offsets = np.fromiter(chain.from_iterable(pairs), np.int32, 2 * total).reshape(-1, 2)
    characters = _with_visible(offsets, texts, bounds)
    starts_word = np.ones(total + 1, bool)
    np.not_equal(words[1:], words[:-1], out=starts_word[1:total])
    starts_word[bounds] = True
    word_starts = starts_word.nonzero()[0]
    sizes = word_starts[1:] - word_starts[:-1]
    for (start, stop), (first, last) in zip(pairwise(bounds), pairwise(word_starts.searchsorted(bounds)), strict=True):
        yield Encoded(pieces[start:stop], sizes[first:last], Form.TEXT, characters[start:stop])


def _with_visible(offsets: Array, texts: list[str], bounds: list[int]) -> Array:
    """The offsets, and beside them those of what a reader sees: without spaces, and with the marks that were erased."""
    joined = '\0'.join(texts) + '\0'
    points = np.frombuffer(joined.encode('utf-32-le'), np.uint32)
    firsts = np.array([0, *accumulate(len(text) + 1 for text in texts[:-1])])
    shifts = firsts.repeat([stop - start for start, stop in pairwise(bounds)])
    starts = offsets[:, 0] + shifts
    ends = offsets[:, 1] + shifts
    is_space = _IS_SPACE.take(points, mode='clip')
    moving = is_space[starts].nonzero()[0]
    while len(moving) and len(moving := moving[starts[moving] < ends[moving]]):
        starts[moving] += 1
        moving = moving[is_space[starts[moving]]]
    moving = is_space[ends - 1].nonzero()[0]
    while len(moving) and len(moving := moving[starts[moving] < ends[moving]]):
        ends[moving] -= 1
        moving = moving[is_space[ends[moving] - 1]]
    if not joined.isascii():
        _take_in_marks(points, starts, ends)
    characters = np.empty((len(offsets), 4), np.int32)
    characters[:, :2] = offsets
    characters[:, 2] = starts - shifts
    characters[:, 3] = ends - shifts
    return characters


def _take_in_marks(points: Array, starts: Array, ends: Array) -> None:
    """A normalizer may strip an accent, or merge it into its letter. It still belongs to the piece before it."""
    following = np.append(starts[1:], len(points))
    moving = ((ends < following) & (starts < ends) & (points[ends] >= _FIRST_MARK)).nonzero()[0]
    while len(moving):
        found = points[ends[moving]]
        marks = [point for point in set(found.tolist()) if unicodedata.category(chr(point)).startswith('M')]
        moving = moving[np.isin(found, marks) & (ends[moving] < following[moving])]
        ends[moving] += 1
