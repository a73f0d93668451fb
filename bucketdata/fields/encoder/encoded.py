"""`Encoded`: what an encoder makes of one sentence, and how that is made to fit a model's rows."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch

from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.arrays.windows import Windows

NO_PIECES = np.zeros(0, np.int64)
_MOST_PADDED = 1 << 27


class Form(IntEnum):
    """How a cell was given. Layers store these numbers."""

    WORDS = 0
    TEXT = 1
    IDS = 2


class Encoded(NamedTuple):
    """One sentence's pieces. `sizes` says how many of them each word has, in order.

    Running text has `characters`, as in `Passages`. A pair has its first text as `lead`. `n_cut` counts the pieces that
    truncating took from the sentence, and `n_lead_cut` those that it took from the lead. For a causal model,
    `are_targets` marks the pieces that it is to predict.
    """

    pieces: Array
    sizes: Array
    form: Form = Form.WORDS
    characters: Array | None = None
    lead: Encoded | None = None
    n_cut: int = 0
    n_lead_cut: int = 0
    are_targets: Array | None = None

    @staticmethod
    def of_tensor(ids: torch.Tensor, has_root: bool) -> Encoded:
        """The reverse of `tensor`.

        The user may have changed the ids since. They keep their characters and targets only if every word has as many
        pieces as before.
        """
        array = ids.numpy(force=True)[int(has_root) :] if ids.dim() == 2 else np.zeros((0, 0), np.int64)
        is_piece = array >= 0
        found = Encoded(array[is_piece], is_piece.sum(1))
        if 'encoded' not in vars(ids):
            return found
        earlier = Encoded._of_plain(vars(ids)['encoded'])
        if np.array_equal(earlier.sizes, found.sizes):
            return earlier._replace(pieces=found.pieces)
        return found._replace(form=earlier.form, lead=earlier.lead)

    def tensor(self, root: int | None) -> torch.Tensor:
        """`[words, pieces]`, padded with -1, as `sentence.fields` has it. All else goes into an attribute of it."""
        first = int(root is not None)
        width = int(self.sizes.max(initial=first))
        if width * len(self.sizes) > _MOST_PADDED:
            raise ValueError(f'its words are padded to {width:,} pieces, which takes gigabytes. Lower max_pieces')
        array = np.full((first + len(self.sizes), width), -1, np.int64)
        array[first:][np.arange(width) < self.sizes[:, None]] = self.pieces
        array[:first, :1] = root or 0
        tensor = torch.from_numpy(array)
        vars(tensor)['encoded'] = self._as_plain()
        return tensor

    def truncated(self, n_kept: int, side: str) -> Encoded:
        """A word of a list that loses all its pieces stays a word, so that its labels still line up."""
        n_cut = len(self.pieces) - n_kept
        if n_cut <= 0:
            return self
        kept = slice(n_cut, None) if side == 'left' else slice(n_kept)
        sizes = np.diff(offsets_of(self.sizes).clip(kept.start, kept.stop))
        characters = None if self.characters is None else self.characters[kept]
        sizes = sizes[sizes > 0] if self.form == Form.TEXT else sizes
        are_targets = None if self.are_targets is None else self.are_targets[kept]
        pieces = self.pieces[kept]
        return self._replace(pieces=pieces, sizes=sizes, characters=characters, n_cut=n_cut, are_targets=are_targets)

    def with_words_within(self, room: int) -> Encoded:
        """With no word longer than `room`, so that each fits a window.

        A word of a list loses its further pieces. Running text loses nothing: in a script without spaces, a "word" may
        be a whole paragraph, so each of its pieces becomes a word.
        """
        if len(self.pieces) < room or not (is_long := self.sizes >= room).any():
            return self
        if self.form == Form.TEXT:
            return self._replace(sizes=np.where(is_long, 1, self.sizes).repeat(np.where(is_long, self.sizes, 1)))
        sizes = np.minimum(self.sizes, room)
        return self._replace(pieces=self.pieces[spread(offsets_of(self.sizes)[:-1], sizes)], sizes=sizes)

    def _as_plain(self) -> tuple[Any, ...]:
        """As tuples, numbers and tensors, so that a tensor which carries it still loads with `weights_only=True`."""
        values = self._replace(form=int(self.form), lead=self.lead and self.lead._as_plain())  # type: ignore[arg-type]
        return tuple(torch.from_numpy(each.copy()) if isinstance(each, np.ndarray) else each for each in values)

    @staticmethod
    def _of_plain(plain: tuple[Any, ...]) -> Encoded:
        values: list[Any] = [each.numpy(force=True) if isinstance(each, torch.Tensor) else each for each in plain]
        pieces, sizes, form, characters, lead, *rest = values
        return Encoded(pieces, sizes, Form(form), characters, lead and Encoded._of_plain(lead), *rest)


def fitted(own: Encoded, lead: Encoded | None, windows: Windows, side: str | None) -> Encoded:
    """A sentence and any lead, made to fit the model's rows.

    With a `side`, they are truncated there to one row. Without one, the sentence is left to be cut into windows.
    """
    if own.form == Form.IDS:
        if side is None and len(own.pieces) > windows.max_pieces:
            raise ValueError(
                f'its {len(own.pieces)} ready ids exceed max_pieces={windows.max_pieces}, and a window of them would '
                'lack their special tokens. Pass truncate=True to cut them, or raise max_pieces'
            )
        return own.truncated(windows.max_pieces, side or 'right')
    room = windows.room
    if lead is not None:
        n_lead = len(lead.pieces)
        if n_lead + len(own.pieces) > room and side is not None:
            lead = lead.truncated(_longest_first(n_lead, len(own.pieces), room), side)
        elif n_lead + len(own.pieces) > room and room - n_lead <= windows.stride:
            # The lead stands in every window, and would leave them no room to move on.
            lead = lead.truncated(max(room - len(own.pieces), room // 2), 'right')
        own = own._replace(lead=lead, n_lead_cut=lead.n_cut)
        room -= len(lead.pieces)
    return own.with_words_within(max(room, 1)) if side is None else own.truncated(room, side)


def _longest_first(n_first: int, n_second: int, room: int) -> int:
    """How many pieces the first text keeps, if a pair is too long.

    The longer text is cut first. If both are cut, an odd piece goes to the longer one or, in a tie, to the second.
    """
    if n_first <= n_second:
        return min(n_first, room // 2)
    return room - min(n_second, room // 2)
