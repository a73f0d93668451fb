"""Lays sentences of word pieces out as a model's rows: in windows where they are too long, with context where not."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.arrays.shaping import Shaping


class Passages(NamedTuple):
    """Sentences among their neighbours. Word `w` is the next `sizes[w]` of `pieces`, and a root has none.

    `bounds` is [sentences, 4], in words: where a sentence's context starts, where it starts and stops itself, and
    where its context stops.
    """

    pieces: Array
    sizes: Array
    bounds: Array

    @staticmethod
    def join(parts: Sequence[Passages]) -> Passages:
        firsts = offsets_of([len(part.sizes) for part in parts])
        bounds = [part.bounds + first for part, first in zip(parts, firsts, strict=False)]
        empty = np.zeros(0, np.int16)
        pieces, sizes = (np.concatenate([empty, *(part[n] for part in parts)]) for n in (0, 1))
        return Passages(pieces, sizes, np.concatenate([np.zeros((0, 4), np.int64), *bounds]))

    def with_sentence(self, other: Passages) -> Passages:
        """The context of this one sentence, around another that has none."""
        (_, start, stop, end), offsets = self.bounds[0], offsets_of(self.sizes)
        pieces = np.concatenate([self.pieces[: offsets[start]], other.pieces, self.pieces[offsets[stop] :]])
        sizes = np.concatenate([self.sizes[:start], other.sizes, self.sizes[stop:]])
        return Passages(pieces, sizes, np.array([[0, start, len(sizes) - (end - stop), len(sizes)]]))


class ModelRows(NamedTuple):
    """`inputs` are [rows, pieces], and `sentences` and `lengths` give each row's.

    `firsts` and `counts` are [sentences, words]: each word's first place among all the rows' pieces end to end, and its
    number of pieces. Padding has none, and its place is one past the last.

    Packed, `inputs` are [1, pieces] with the rows end to end, and `firsts` and `counts` are [words].
    """

    inputs: dict[str, Array]
    sentences: Array
    lengths: Array
    firsts: Array
    counts: Array


@dataclass(frozen=True)
class Frame:
    """What a model wants around a row's pieces. `types` are the token types of its specials before, body and after."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    pad: int
    pads_left: bool
    inputs: tuple[str, ...]
    types: tuple[int, ...]
    pad_type: int


@dataclass(frozen=True)
class Windows:
    frame: Frame
    max_pieces: int
    stride: int
    context: int
    root: bool

    @property
    def room(self) -> int:
        """What the specials leave of a row."""
        return self.max_pieces - len(self.frame.before) - len(self.frame.after)

    def cut(self, sizes: Array) -> tuple[list[int], list[int]]:
        """The first word of each window of one sentence, and the word after its last."""
        offsets, starts, stops = offsets_of(sizes), [0], list[int]()
        while True:
            stops.append(int(offsets.searchsorted(offsets[starts[-1]] + self.room, 'right')) - 1)
            if stops[-1] == len(sizes):
                return starts, stops
            # As much overlap as the stride allows, and as leaves room for the next word.
            earliest = max(offsets[stops[-1]] - self.stride, offsets[stops[-1] + 1] - self.room)
            starts.append(int(offsets.searchsorted(earliest)))

    def size(self, n_pieces: Array, n_context: Array | int) -> Array:
        """The most that a sentence of one window takes from the budget."""
        size: Array = np.minimum(n_pieces + n_context, self.room) + (self.max_pieces - self.room)
        return size

    def size_of_long(self, sizes: Array) -> int:
        """Every window counts as full, since a batch may pad it to that."""
        return len(self.cut(sizes)[0]) * self.max_pieces

    def lay_out(self, passages: Passages, extra_words: int, shaping: Shaping) -> ModelRows:
        offsets, (_, own_starts, own_stops, _) = offsets_of(passages.sizes), passages.bounds.T
        n_words = own_stops - own_starts
        sentences, starts, stops, row_of_word = self._rows(passages, offsets)
        first, last = offsets.take(starts), offsets.take(stops)
        if self.context:
            first, last = self._with_context(offsets, passages.bounds[sentences], starts, stops)
        n_pieces = last - first
        lengths = n_pieces + (self.max_pieces - self.room)
        shape, bodies = self._bodies(lengths, shaping)
        # Usually the rows take every word once and in order, and nothing need be picked out.
        is_all = len(row_of_word) == len(passages.sizes) and len(sentences) == len(n_words)
        is_all = is_all and bool((own_starts[1:] == own_stops[:-1]).all())
        words = slice(len(passages.sizes)) if is_all else spread(own_starts, n_words)
        pieces = passages.pieces if is_all else passages.pieces.take(spread(first, n_pieces))

        by_word: tuple[int, ...]
        if shaping.packed:
            by_word, beginnings = (shaping.rounded(int(n_words.sum())),), offsets_of(n_words)[:-1]
        else:
            by_word = len(n_words), int(n_words.max(initial=0)) + extra_words
            beginnings = np.arange(len(n_words)) * by_word[1]
        firsts, counts = np.full(by_word, shape[0] * shape[1]), np.zeros(by_word, passages.sizes.dtype)
        places = spread(beginnings, n_words)
        firsts.ravel()[places] = offsets[words] + (bodies - first).take(row_of_word)
        counts.ravel()[places] = passages.sizes[words]
        if self.root and len(sentences):
            rows = sentences.searchsorted(np.arange(len(n_words)))
            to_special = -len(self.frame.before) if self.frame.before else n_pieces[rows]
            firsts.ravel()[beginnings], counts.ravel()[beginnings] = bodies[rows] + to_special, 1
        return ModelRows(self._inputs(pieces, bodies, n_pieces, shape), sentences, lengths, firsts, counts)

    def _bodies(self, lengths: Array, shaping: Shaping) -> tuple[tuple[int, int], Array]:
        """The shape of the inputs, and where each row's own pieces start once they are flattened."""
        if shaping.packed:
            return (1, shaping.rounded(int(lengths.sum()))), offsets_of(lengths)[:-1] + len(self.frame.before)
        width = min(shaping.rounded(int(lengths.max(initial=0))), self.max_pieces)
        bodies = np.arange(len(lengths)) * width + len(self.frame.before)
        return (len(lengths), width), bodies + (width - lengths if self.frame.pads_left else 0)

    def _rows(self, passages: Passages, offsets: Array) -> tuple[Array, Array, Array, Array]:
        """Each row's sentence, and its range of words. Then, for each word, the row in which it is most central."""
        _, starts, stops, _ = passages.bounds.T
        sentences = np.arange(len(starts))
        if (offsets.take(stops) - offsets.take(starts)).max(initial=0) <= self.room:
            return sentences, starts, stops, np.repeat(sentences, stops - starts)
        rows, row_of_word = list[tuple[int, int, int]](), []
        for sentence, start, stop in zip(sentences.tolist(), starts.tolist(), stops.tolist(), strict=True):
            own, best, chosen = offsets[start : stop + 1], np.full(stop - start, -1), np.zeros(stop - start, np.int64)
            for left, right in zip(*self.cut(passages.sizes[start:stop]), strict=True):
                margins = np.minimum(own[left:right] - own[left], own[right] - own[left + 1 : right + 1])
                chosen[left:right][margins > best[left:right]] = len(rows)
                best[left:right] = np.maximum(best[left:right], margins)
                rows.append((sentence, start + left, start + right))
            row_of_word.append(chosen)
        sentences, starts, stops = np.array(rows).T
        return sentences, starts, stops, np.concatenate(row_of_word)

    def _with_context(self, offsets: Array, bounds: Array, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Each row's range of pieces, with whole words of context. The sides share what room there is."""
        first, last = offsets.take(starts), offsets.take(stops)
        spare = self.room - (last - first)
        left = np.minimum(first - offsets.take(bounds[:, 0]), self.context) * (starts == bounds[:, 1])
        right = np.minimum(offsets.take(bounds[:, 3]) - last, self.context) * (stops == bounds[:, 2])
        first = offsets.take(offsets.searchsorted(first - np.minimum(left, np.maximum(spare // 2, spare - right))))
        return first, offsets.take(offsets.searchsorted(np.minimum(last + right, first + self.room), 'right') - 1)

    def _inputs(self, pieces: Array, bodies: Array, n_pieces: Array, shape: tuple[int, int]) -> dict[str, Array]:
        frame = self.frame
        specials = [bodies + offset for offset in range(-len(frame.before), 0)]
        specials += [bodies + n_pieces + offset for offset in range(len(frame.after))]
        ids, mask, places = np.full(shape, frame.pad, np.int32), np.zeros(shape, np.uint8), spread(bodies, n_pieces)
        ids.ravel()[places], mask.ravel()[places] = pieces, 1
        for places, special in zip(specials, (*frame.before, *frame.after), strict=True):
            ids.ravel()[places], mask.ravel()[places] = special, 1
        inputs: dict[str, Array] = {
            'input_ids': ids,
            'attention_mask': mask,
            'token_type_ids': np.zeros(shape, np.uint8),
        }
        if frame.pad_type or any(frame.types):
            types, n_before = inputs['token_type_ids'], len(frame.before)
            types[:] = np.where(mask, frame.types[n_before], frame.pad_type)
            for places, kind in zip(specials, frame.types[:n_before] + frame.types[n_before + 1 :], strict=True):
                types.ravel()[places] = kind
        return {name: inputs[name] for name in frame.inputs}
