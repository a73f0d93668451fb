"""Where the pieces of running text lie: in their own text, and in a model's rows."""

from functools import cached_property

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.arrays.windows import ModelRows, Passages, Runs, Windows

# More than the characters of any text, so that a sentence and an offset in it make one ascending number.
_APART = 1 << 32


class Texts:
    """Some sentences' own pieces, numbered end to end. Sentence `s` has those from `bounds[s]` to `bounds[s + 1]`.

    `starts` and `ends` are each piece's offsets without any spaces, so they are equal for a piece of spaces alone.
    """

    def __init__(self, passages: Passages) -> None:
        assert passages.characters is not None
        _, self.firsts, stops, _ = offsets_of(passages.sizes).take(passages.bounds).T
        sizes = stops - self.firsts
        self.bounds = offsets_of(sizes)
        self.sentences = np.arange(len(sizes)).repeat(sizes)
        self.starts, self.ends = passages.characters[spread(self.firsts, sizes), 2:].astype(np.int64).T

    def covering(self, sentences: Array, starts: Array, ends: Array) -> tuple[Array, Array]:
        """For some spans of characters, the first piece that each one touches, and the piece after the last."""
        piece_starts, piece_ends = (
            np.maximum.accumulate(self.sentences * _APART + offsets) for offsets in (self.starts, self.ends)
        )
        base = sentences.astype(np.int64) * _APART
        return piece_ends.searchsorted(base + starts, 'right'), piece_starts.searchsorted(base + ends)


class PlacedTexts:
    """The running text in a batch's rows. It stays on the host, and works nothing out before it is asked."""

    def __init__(self, rows: ModelRows, windows: Windows) -> None:
        self.shape = rows.inputs['input_ids'].shape
        self.sentences = rows.sentences
        self._rows = rows._replace(inputs={})
        self._windows = windows

    @cached_property
    def texts(self) -> Texts:
        return Texts(self._rows.passages)

    def characters(self) -> Array:
        """[rows, pieces, 2], with zeros for specials and padding."""
        rows = self._rows
        assert rows.passages.characters is not None
        flat = np.zeros((self.shape[0] * self.shape[1], 2), np.int64)
        for runs in filter(None, (rows.bodies, rows.leads)):
            flat[spread(runs.places, runs.sizes)] = rows.passages.characters[spread(runs.firsts, runs.sizes), :2]
        return flat.reshape(*self.shape, 2)

    def scored_places(self) -> Array:
        """For each piece of `texts`, its place in the flat inputs, in the window where its word is most central."""
        rows = self._rows
        places = spread(rows.firsts.ravel(), rows.counts.ravel())
        if self._windows.root:
            return np.delete(places, self.texts.bounds[:-1] + np.arange(len(self.texts.firsts)))
        return places

    def own_runs(self) -> Runs:
        """What each row has of `texts`, without any context."""
        texts = self.texts
        bodies = self._rows.bodies
        lowest = texts.bounds[self.sentences]
        numbers = bodies.firsts - texts.firsts[self.sentences] + lowest
        firsts = np.maximum(numbers, lowest)
        stops = np.minimum(numbers + bodies.sizes, texts.bounds[self.sentences + 1])
        return Runs(firsts, stops - firsts, bodies.places + firsts - numbers)

    def first_specials(self) -> Array:
        return self._windows.first_specials(self._rows.bodies, self._rows.leads)
