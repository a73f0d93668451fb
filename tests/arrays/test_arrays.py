import random

import numpy as np
import pytest

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import narrow, spread, sum_rows
from bucketdata.arrays.strings import merge_tables
from bucketdata.sources.chunk import CompressedText


@pytest.mark.parametrize('values', [[], [0, 255], [-1, 127], [-1, 128], [32_768], [-(2**31) - 1]])
def test_narrowing_keeps_values_in_the_smallest_type(values):
    narrowed = narrow(np.array(values, np.int64))
    assert narrowed.tolist() == values
    assert narrowed.itemsize == {128: 2, 32_768: 4, -(2**31) - 1: 8}.get(values[-1] if values else 0, 1)


def test_ragged_helpers_allow_empty_rows():
    assert spread(np.array([5, 9, 1]), np.array([2, 0, 1])).tolist() == [5, 6, 1]
    assert sum_rows(np.array([200, 200, 7], np.uint8), np.array([0, 2, 2, 3])).tolist() == [400, 0, 7]


def test_interning_and_merging_agree_with_python():
    rng = random.Random(0)
    chunks = [[rng.choice(['', 'a', 'é', 'ab', '字', str(rng.random())]) for _ in range(n)] for n in (50, 0, 1, 300, 0)]
    interned = []
    for words in chunks:
        stops = np.cumsum([len(word.encode()) + 1 for word in words], dtype=int) - 1
        starts = stops - [len(word.encode()) for word in words]
        interned.append(TextColumn.of_slices(' '.join(words).encode(), starts, stops, [len(words)]))
    types, remaps = merge_tables([column.types for column in interned])
    assert sorted(types.tolist()) == sorted({word for words in chunks for word in words})
    assert [types.take(remap[column.ids]) for column, remap in zip(interned, remaps, strict=True)] == chunks


def test_any_slice_of_frames_reads_back():
    rng = random.Random(0)
    text = rng.randbytes(200_000)
    frames = CompressedText.compress(text)
    for start, stop in [
        (0, 0),
        (65_535, 65_537),
        (0, 10**6),
        *(sorted(rng.sample(range(200_000), 2)) for _ in range(20)),
    ]:
        assert frames[start:stop] == text[start:stop]
