"""Lays sentences of word pieces out as a model's rows: in windows where they are too long, with context where not."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.arrays.shaping import Shaping


class Passages(NamedTuple):
    """Sentences among their neighbours. Word `w` is the next `sizes[w]` of `pieces`, and a root has none.

    `bounds` is [sentences, 4], in words: where a sentence's context starts, where it starts and stops itself, and
    where its context stops. A pair has no context. Its first text, the *lead*, stands in that place as one word.

    `characters` is [pieces, 4], if all are of running text: the tokenizer's offsets, and the same without any spaces.
    `are_ready` marks the sentences that were given as ids, and so get no specials, if there are any.
    `are_targets` marks the pieces that a causal model is to predict.
    """

    pieces: Array
    sizes: Array
    bounds: Array
    characters: Array | None = None
    are_ready: Array | None = None
    are_targets: Array | None = None

    @staticmethod
    def join(parts: Sequence[Passages]) -> Passages:
        firsts = offsets_of([len(part.sizes) for part in parts])
        bounds = [part.bounds + first for part, first in zip(parts, firsts, strict=False)]
        empty = np.zeros(0, np.int16)
        pieces, sizes = (np.concatenate([empty, *(part[n] for part in parts)]) for n in (0, 1))
        joined = Passages(pieces, sizes, np.concatenate([np.zeros((0, 4), np.int64), *bounds]))
        for name in ('characters', 'are_targets'):
            if parts and all(getattr(part, name) is not None for part in parts):
                joined = joined._replace(**{name: np.concatenate([getattr(part, name) for part in parts])})
        if any(part.are_ready is not None for part in parts):
            marks = [np.zeros(len(part.bounds), bool) if part.are_ready is None else part.are_ready for part in parts]
            joined = joined._replace(are_ready=np.concatenate(marks))
        return joined

    def in_order(self, order: Array) -> Passages:
        are_ready = None if self.are_ready is None else self.are_ready[order]
        return self._replace(bounds=self.bounds[order], are_ready=are_ready)

    def with_sentence(self, other: Passages) -> Passages:
        """The context of this one sentence, around another that has none."""
        _, start, stop, end = self.bounds[0]
        joined = Passages.join([self._words(0, start), other, self._words(stop, end)])
        return joined._replace(bounds=np.array([[0, start, start + len(other.sizes), len(joined.sizes)]]))

    def _words(self, start: int, stop: int) -> Passages:
        run = slice(*offsets_of(self.sizes)[[start, stop]])
        characters = None if self.characters is None else self.characters[run]
        return Passages(self.pieces[run], self.sizes[start:stop], self.bounds[:0], characters)


class Runs(NamedTuple):
    """Row `r` has `sizes[r]` of some pieces from `firsts[r]`. In the flat inputs they start at `places[r]`."""

    firsts: Array
    sizes: Array
    places: Array


class ModelRows(NamedTuple):
    """`inputs` are [rows, pieces], and `sentences` and `lengths` give each row's.

    `firsts` and `counts` are [sentences, words]: each word's first place among all the rows' pieces end to end, and its
    number of pieces. Padding and words that were cut off have none, and their place is one past the last.

    Packed, `inputs` are [1, pieces] with the rows end to end, and `firsts` and `counts` are [words].

    `bodies` and `leads` say where the pieces of the `passages` have gone.
    """

    inputs: dict[str, Array]
    sentences: Array
    lengths: Array
    firsts: Array
    counts: Array
    passages: Passages
    bodies: Runs
    leads: Runs | None


@dataclass(frozen=True)
class Frame:
    """What a model wants around a row's pieces. `types` are the token types of its specials before, body and after.

    That of a pair also has the specials `between` its lead and its body, and `lead_types` for the lead and for those.
    """

    before: tuple[int, ...]
    after: tuple[int, ...]
    pad: int
    pads_left: bool
    inputs: tuple[str, ...]
    types: tuple[int, ...]
    pad_type: int
    between: tuple[int, ...] = ()
    lead_types: tuple[int, ...] = ()

    @property
    def specials(self) -> tuple[int, ...]:
        return *self.before, *self.between, *self.after


@dataclass(frozen=True)
class Windows:
    frame: Frame
    max_pieces: int
    stride: int
    context: int
    root: bool

    @cached_property
    def room(self) -> int:
        """What the specials leave of a row."""
        return self.max_pieces - len(self.frame.specials)

    @property
    def is_pair(self) -> bool:
        return bool(self.frame.lead_types)

    def rooms(self, n_leads: Array, are_ready: Array | None) -> Array:
        """What a row has for each sentence's own pieces."""
        rooms: Array = self.room - n_leads.astype(np.int64, copy=False)
        return rooms if are_ready is None else np.where(are_ready, self.max_pieces, rooms)

    def cut(self, sizes: Array, room: int) -> tuple[list[int], list[int]]:
        """The first word of each window of one sentence, and the word after its last."""
        offsets = offsets_of(sizes)
        stride = self.stride if self.stride < room else room // 2
        starts = [0]
        stops: list[int] = []
        while True:
            stops.append(int(offsets.searchsorted(offsets[starts[-1]] + room, 'right')) - 1)
            if stops[-1] == len(sizes):
                return starts, stops
            # As much overlap as the stride allows, and as leaves room for the next word.
            earliest = max(offsets[stops[-1]] - stride, offsets[stops[-1] + 1] - room)
            starts.append(int(offsets.searchsorted(earliest)))

    def lay_out(self, passages: Passages, extra_words: int, shaping: Shaping) -> ModelRows:
        frame = self.frame
        offsets = offsets_of(passages.sizes)
        edges = offsets.take(passages.bounds.T)
        own_starts = passages.bounds[:, 1]
        n_words = passages.bounds[:, 2] - own_starts
        sentences = np.arange(len(n_words))
        first = edges[1]
        n_pieces = edges[2] - first
        # What a row has beside its own pieces, and how much of that follows them.
        n_others: Any = self.max_pieces - self.room
        n_after: Any = len(frame.after)
        if self.is_pair or passages.are_ready is not None:
            n_others = self.max_pieces - self.rooms((first - edges[0]) * self.is_pair, passages.are_ready)
        lengths = n_pieces + n_others
        row_of_word = None
        if self.context or max(lengths.tolist(), default=0) > self.max_pieces:
            rooms = self.max_pieces - (lengths - n_pieces)
            sentences, starts, stops, row_of_word = self._rows(passages, offsets, rooms)
            first, last = self._with_context(offsets, passages.bounds[sentences], starts, stops)
            n_pieces = last - first
            lengths = n_pieces + self.max_pieces - rooms[sentences]
        shape, row_starts = self._row_starts(lengths, shaping)
        framed: Any = slice(None)
        if passages.are_ready is not None:
            framed = ~passages.are_ready.take(sentences)
            n_after = n_after * framed
        bodies = Runs(first, n_pieces, row_starts + lengths - n_after - n_pieces)
        leads = None
        if self.is_pair:
            leads = Runs(edges[0][sentences], (edges[1] - edges[0])[sentences], row_starts + len(frame.before))
        # Usually the rows take every word once and in order, and nothing need be picked out.
        is_all = row_of_word is None and not self.is_pair and own_starts.tolist() == sorted(own_starts.tolist())
        words = slice(-1) if is_all else spread(own_starts, n_words)
        pieces = passages.pieces if is_all else passages.pieces.take(spread(first, n_pieces))
        shifts = bodies.places - first
        places = offsets[words] + (shifts.repeat(n_words) if row_of_word is None else shifts.take(row_of_word))
        sizes = passages.sizes if is_all else passages.sizes[words]
        if np.count_nonzero(sizes) < len(sizes):
            places[sizes == 0] = shape[0] * shape[1]
        firsts, counts, beginnings = _by_word(places, sizes, n_words, shape[0] * shape[1], extra_words, shaping)
        if self.root and len(sentences):
            rows = sentences.searchsorted(np.arange(len(n_words)))
            firsts.ravel()[beginnings] = self.first_specials(bodies, leads)[rows]
            counts.ravel()[beginnings] = 1
        inputs = self._inputs(shape, passages, pieces, bodies, leads, framed)
        return ModelRows(inputs, sentences, lengths, firsts, counts, passages, bodies, leads)

    def first_specials(self, bodies: Runs, leads: Runs | None) -> Array:
        """Where each row's first special lies in the flat inputs. Without any, that is the row's first place."""
        frame = self.frame
        opening = leads or bodies
        if frame.before or not frame.specials:
            return opening.places - len(frame.before)
        closing = opening if frame.between else bodies
        places: Array = closing.places + closing.sizes
        return places

    def _row_starts(self, lengths: Array, shaping: Shaping) -> tuple[tuple[int, int], Array]:
        """The shape of the inputs, and where each row starts once they are flattened."""
        if shaping.packed:
            return (1, shaping.rounded(int(lengths.sum()))), offsets_of(lengths)[:-1]
        width = min(shaping.rounded(max(lengths.tolist(), default=0)), self.max_pieces)
        starts = np.arange(len(lengths)) * width
        return (len(lengths), width), starts + (width - lengths) if self.frame.pads_left else starts

    def _rows(self, passages: Passages, offsets: Array, rooms: Array) -> tuple[Array, Array, Array, Array]:
        """Each row's sentence, and its range of words. Then, for each word, the row in which it is most central."""
        _, starts, stops, _ = passages.bounds.T
        sentences = np.arange(len(starts))
        if (offsets.take(stops) - offsets.take(starts) <= rooms).all():
            return sentences, starts, stops, sentences.repeat(stops - starts)
        rows: list[tuple[int, int, int]] = []
        row_of_word = []
        for sentence, (start, stop, room) in enumerate(
            zip(starts.tolist(), stops.tolist(), rooms.tolist(), strict=True)
        ):
            own = offsets[start : stop + 1]
            if own[-1] - own[0] <= room:
                row_of_word.append(np.full(stop - start, len(rows)))
                rows.append((sentence, start, stop))
                continue
            best = np.full(stop - start, -1)
            chosen = np.zeros(stop - start, np.int64)
            for left, right in zip(*self.cut(passages.sizes[start:stop], room), strict=True):
                margins = np.minimum(own[left:right] - own[left], own[right] - own[left + 1 : right + 1])
                chosen[left:right][margins > best[left:right]] = len(rows)
                best[left:right] = np.maximum(best[left:right], margins)
                rows.append((sentence, start + left, start + right))
            row_of_word.append(chosen)
        sentences, starts, stops = np.array(rows).T
        return sentences, starts, stops, np.concatenate(row_of_word)

    def _with_context(self, offsets: Array, bounds: Array, starts: Array, stops: Array) -> tuple[Array, Array]:
        """Each row's range of pieces, with whole words of context. The sides share what room there is."""
        first = offsets.take(starts)
        last = offsets.take(stops)
        if not self.context:
            return first, last
        spare = self.room - (last - first)
        left = np.minimum(first - offsets.take(bounds[:, 0]), self.context) * (starts == bounds[:, 1])
        right = np.minimum(offsets.take(bounds[:, 3]) - last, self.context) * (stops == bounds[:, 2])
        first = offsets.take(offsets.searchsorted(first - np.minimum(left, np.maximum(spare // 2, spare - right))))
        return first, offsets.take(offsets.searchsorted(np.minimum(last + right, first + self.room), 'right') - 1)

    def _inputs(
        self, shape: tuple[int, int], passages: Passages, pieces: Array, bodies: Runs, leads: Runs | None, framed: Any
    ) -> dict[str, Array]:
        """`pieces` are those of the `bodies`, and `framed` picks the rows that get specials."""
        frame = self.frame
        n_before = len(frame.before)
        ends = (bodies.places + bodies.sizes)[framed]
        starts = (leads or bodies).places[framed] - n_before
        # Places in the flat inputs, with their ids and their token type.
        parts: list[tuple[Array, Any, int]] = [(spread(bodies.places, bodies.sizes), pieces, frame.types[n_before])]
        parts += [(starts + n, special, frame.types[n]) for n, special in enumerate(frame.before)]
        parts += [(ends + n, special, frame.types[n_before + 1 + n]) for n, special in enumerate(frame.after)]
        if leads is not None:
            lead_pieces = passages.pieces.take(spread(leads.firsts, leads.sizes))
            parts.append((spread(leads.places, leads.sizes), lead_pieces, frame.lead_types[0]))
            between = enumerate(zip(frame.between, frame.lead_types[1:], strict=True))
            parts += [(leads.places + leads.sizes + n, special, kind) for n, (special, kind) in between]
        size = shape[0] * shape[1]
        ids = np.empty(size, np.int32)
        ids.fill(frame.pad)
        mask = np.zeros(size, np.uint8)
        types = np.full(size, frame.pad_type, np.uint8) if frame.pad_type else np.zeros(size, np.uint8)
        for places, own, kind in parts:
            ids[places] = own
            mask[places] = 1
            if kind != frame.pad_type:
                types[places] = kind
        inputs: dict[str, Array] = {'input_ids': ids, 'attention_mask': mask, 'token_type_ids': types}
        return {name: inputs[name].reshape(shape) for name in frame.inputs}


def _by_word(
    places: Array, sizes: Array, n_words: Array, nowhere: int, extra_words: int, shaping: Shaping
) -> tuple[Array, Array, Array]:
    """The words' places and sizes in the batch's shape, and where each sentence begins in those once they are flat."""
    shape: tuple[int, ...]
    if shaping.packed:
        shape = (shaping.rounded(len(places)),)
        beginnings = offsets_of(n_words)[:-1]
    else:
        shape = len(n_words), max(n_words.tolist(), default=0) + extra_words
        beginnings = np.arange(len(n_words)) * shape[1]
    if math.prod(shape) == len(places):
        return places.reshape(shape), sizes.reshape(shape).copy(), beginnings
    firsts = np.full(shape, nowhere)
    counts = np.zeros(shape, sizes.dtype)
    own = spread(beginnings, n_words)
    firsts.ravel()[own] = places
    counts.ravel()[own] = sizes
    return firsts, counts, beginnings
