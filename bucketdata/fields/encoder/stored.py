"""How an encoder's ids are stored where they are made sentence by sentence. See docs/stored-formats.md."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.gather import Gather, Stack
from bucketdata.arrays.ids import IdColumn, NamedArrays
from bucketdata.arrays.ragged import Array, Shard, narrow, spread
from bucketdata.arrays.windows import Passages, Windows
from bucketdata.fields.encoder.encoded import NO_PIECES, Encoded, Form

KIND = 'encoded'
# The columns of a layer's `counts`. The first three are a sentence's entries in `word_sizes`, `values` and `starts`.
N_WORDS, N_PIECES, N_STARTS, FORM, N_LEAD, N_CUT, N_LEAD_CUT = range(7)
_NO_CHARACTERS = np.zeros((0, 4), np.int32)


def _joined(sentences: Sequence[Encoded], windows: Windows) -> tuple[dict[str, Array], Array]:
    """A layer's arrays and, apart from those, the characters.

    In `word_sizes`, each sentence starts with one entry for any lead, and a 0 for any root. Its own words follow.
    """
    pieces = [NO_PIECES]
    word_sizes = [NO_PIECES]
    characters = [_NO_CHARACTERS]
    facts: list[int] = []
    root = int(windows.root)
    is_pair = windows.is_pair
    for own in sentences:
        lead = own.lead
        if is_pair and lead is None:
            raise ValueError('The ids of a pair lack its first text. Assign the raw values, and build again.')
        n_lead = 0 if lead is None else len(lead.pieces)
        opening = [n_lead] * is_pair + [0] * root
        pieces += [own.pieces] if lead is None else [lead.pieces, own.pieces]
        word_sizes += [np.array(opening), own.sizes] if opening else [own.sizes]
        if own.characters is not None:
            if lead is not None:
                characters.append(np.zeros((n_lead, 4), np.int32) if lead.characters is None else lead.characters)
            characters.append(own.characters)
        n_pieces = n_lead + len(own.pieces)
        widest = max(own.sizes.tolist(), default=0) if own.form is Form.WORDS else 0
        n_starts = 0 if own.characters is None else n_pieces
        # One row of the table: two numbers of `shapes`, one of `sizes`, and seven of `counts`.
        facts += root + len(own.sizes), widest
        facts.append(root + len(own.pieces))
        facts += len(opening) + len(own.sizes), n_pieces, n_starts, own.form, n_lead, own.n_cut, own.n_lead_cut
    table = np.array(facts, np.int64).reshape(-1, 10)
    arrays: dict[str, Array] = {
        'shapes': table[:, :2],
        'sizes': table[:, 2],
        'counts': table[:, 3:],
        'values': np.concatenate(pieces),
        'word_sizes': np.concatenate(word_sizes),
    }
    if marks := [own.are_targets for own in sentences if own.are_targets is not None]:
        arrays['are_targets'] = np.concatenate(marks).astype(np.uint8)
    return arrays, np.concatenate(characters)


def encoded_shard(sentences: Sequence[Encoded], windows: Windows) -> Shard:
    arrays, characters = _joined(sentences, windows)
    # A piece's other offsets are stored relative to its start, since they then nearly always fit a byte.
    arrays |= {'starts': characters[:, 0], 'extents': characters[:, 1:] - characters[:, :1]}
    return {name: narrow(array) for name, array in arrays.items()}, {'kind': KIND, 'dtypes': ['int64'], 'pad': -1}


class Flat(IdColumn):
    """The column of such shards. `root` is the id that a sentence's own ids show for its root."""

    def __init__(self, layer: NamedArrays, is_pair: bool, root: int | None) -> None:
        super().__init__(layer)
        self._is_pair = is_pair
        self._root = root
        self.counts = self.arrays['counts']

    def __reduce__(self) -> tuple[Any, ...]:
        return Flat, (self._layer, self._is_pair, self._root)

    @cached_property
    def starts(self) -> Array:
        """[sentences, 3]: where each one starts in `word_sizes`, `values` and `starts`."""
        entries = self.counts[:, : N_STARTS + 1]
        starts: Array = entries.cumsum(0, np.int64) - entries
        return starts

    def value(self, row: int) -> torch.Tensor:
        pieces, sizes, _, characters, _, are_targets = self.passages(np.array([row]))
        form, n_lead, n_cut, n_lead_cut = self.counts[row, FORM:].tolist()

        def text(run: slice, own_sizes: Array) -> Encoded:
            own_characters = None if characters is None else characters[run]
            return Encoded(pieces[run], own_sizes.astype(np.int64), Form(form), own_characters)

        own = text(slice(n_lead, None), sizes[self._is_pair + (self._root is not None) :])
        lead = text(slice(n_lead), sizes[:1]) if self._is_pair else None
        return own._replace(lead=lead, n_cut=n_cut, n_lead_cut=n_lead_cut, are_targets=are_targets).tensor(self._root)

    def row(self, row: int) -> Array:
        return self.value(row).numpy()

    def gather(self, gather: Gather) -> list[Stack]:
        raise TypeError("An encoder's ids are laid out by its windows.")

    def passages(self, rows: Array) -> Passages:
        """These rows without any context."""
        n_words, n_pieces, n_starts, forms = self.counts.take(rows, axis=0).T[: FORM + 1].tolist()
        ends = pairwise(accumulate(n_words, initial=0))
        bounds = np.array([(start, start + self._is_pair, stop, stop) for start, stop in ends], np.int64)
        are_ready = np.array(forms) == int(Form.IDS) if Form.IDS in forms else None
        pieces, sizes, characters = self._entries(rows, n_starts == n_pieces and set(forms) == {Form.TEXT})
        return Passages(pieces, sizes, bounds.reshape(-1, 4), characters, are_ready, self._are_targets(rows))

    def _are_targets(self, rows: Array) -> Array | None:
        if 'are_targets' not in self.arrays:
            return None
        places = spread(self.starts[rows, N_PIECES], self.counts[rows, N_PIECES])
        return self.arrays['are_targets'].take(places).astype(bool)

    def _entries(self, rows: Array, has_characters: bool) -> tuple[Array, Array, Array | None]:
        starts = self.starts.take(rows, axis=0)
        counts = self.counts.take(rows, axis=0)
        places = spread(starts[:, N_PIECES], counts[:, N_PIECES])
        pieces = self.arrays['values'].take(places)
        sizes = self.arrays['word_sizes'].take(spread(starts[:, N_WORDS], counts[:, N_WORDS]))
        if not has_characters:
            return pieces, sizes, None
        if len(self.arrays['starts']) < len(self.arrays['values']):
            places = spread(starts[:, N_STARTS], counts[:, N_STARTS])
        characters = np.zeros((len(places), 4), np.int32)
        characters[:, 1:] = self.arrays['extents'].take(places, axis=0)
        characters += self.arrays['starts'].take(places)[:, None]
        return pieces, sizes, characters


class Unstored(Flat):
    """A `Flat` of a few sentences that are in no layer. They are mostly read all at once, which needs no copy."""

    def __init__(self, sentences: Sequence[Encoded], windows: Windows, root: int | None) -> None:
        self._arguments = sentences, windows, root
        arrays, self._characters = _joined(sentences, windows)
        super().__init__(SimpleNamespace(arrays=arrays, meta={'dtype': 'int64', 'pad': -1}), windows.is_pair, root)

    def __reduce__(self) -> tuple[Any, ...]:
        return Unstored, self._arguments

    def _entries(self, rows: Array, has_characters: bool) -> tuple[Array, Array, Array | None]:
        entries = [self.arrays['word_sizes'], self.arrays['values'], self._characters]
        if rows.tolist() != list(range(len(self.lengths))):
            entries = [each[spread(self.starts[rows, n], self.counts[rows, n])] for n, each in enumerate(entries)]
        return entries[N_PIECES], entries[N_WORDS], entries[N_STARTS] if has_characters else None
