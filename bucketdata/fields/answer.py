"""The field of answers that are spans of a passage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.characters import PlacedTexts, Texts
from bucketdata.arrays.ragged import Array
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.tensors import as_lists
from bucketdata.arrays.windows import Passages, Windows
from bucketdata.errors import FormatError
from bucketdata.fields.encoder.encoding import Encoding
from bucketdata.fields.kind import GetCells, kind_for, kind_of
from bucketdata.fields.over_text import MOVED, OverTextKind, Ranges, are_moved, on_host, require_encoder, require_within
from bucketdata.fields.raw import RawField
from bucketdata.support.checks import shorten
from bucketdata.support.fingerprint import PartlyKeyed

# A start and a text.
Answer = tuple[int, str]


class AnswerField(RawField, PartlyKeyed):
    """Turns a question's first answer into the positions of its first and its last piece in each row: `[rows, 2]`.

    If a window lacks the answer, or the question has none, both positions point at the row's first special token. A
    cell is as in SQuAD: a list of mappings with `answer_start` and `text`, or a mapping of those two lists.

    Args:
        encoder: The field of the passage, usually made with `after='question'`.
        fn: A function from a cell to such answers, for any other spelling.
    """

    def __init__(self, name: str, encoder: Any, fn: Callable[[Any], Any] | None = None) -> None:
        require_encoder(encoder, fn)
        windows = kind_of(encoder).windows
        if windows is not None and not windows.frame.specials and not windows.is_pair:
            raise ValueError(f'{encoder.name!r} has no special token that could stand for no answer. Give it after=.')
        super().__init__(name, fn)
        self.encoder = encoder

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        raise TypeError(f'Field {self.name!r} reads its text too. Use Batch.of(transform, sentences).')

    def compose(self, batch: Iterable[Any]) -> Any:
        raise TypeError(f"Field {self.name!r} needs its encoder's pieces too. Use Batch.of(transform, sentences).")

    def decode(
        self, start_logits: Any, end_logits: Any, pieces: Encoding, *, allow_none: bool = False
    ) -> list[tuple[int, int] | None]:
        """Return each sentence's best answer, as `(start, end)` in characters.

        That is the one whose start and end logits have the highest sum, in any window. With `allow_none`, as for SQuAD
        2, the answer is `None` if the first special token scores higher than that in every window.
        """
        as_starts, placed = on_host(_as_laid_out(start_logits, pieces), pieces, 'logits')
        as_ends, _ = on_host(_as_laid_out(end_logits, pieces), pieces, 'logits')
        texts = placed.texts
        is_visible = texts.starts < texts.ends
        best: list[tuple[int, int] | None] = [None] * len(texts.firsts)
        scores = np.full(len(best), -np.inf)
        for sentence, first, size, place in zip(placed.sentences.tolist(), *placed.own_runs(), strict=True):
            own = np.flatnonzero(is_visible[first : first + size])
            starts = as_starts[place + own].astype(np.float64)
            # For each end, its logit and that of the best start up to there.
            sums = np.maximum.accumulate(starts) + as_ends[place + own]
            if np.isnan(sums).any():
                raise ValueError('The logits hold NaN, so no answer is the best.')
            if len(own) and (best[sentence] is None or sums.max() > scores[sentence]):
                last = sums.argmax()
                scores[sentence] = sums[last]
                opening = starts[: last + 1].argmax()
                best[sentence] = int(texts.starts[first + own[opening]]), int(texts.ends[first + own[last]])
        if not allow_none:
            return best
        specials = placed.first_specials()
        of_none = np.full(len(best), np.inf)
        np.minimum.at(of_none, placed.sentences, as_starts[specials] + as_ends[specials])
        return [None if is_none else answer for answer, is_none in zip(best, of_none > scores, strict=True)]


@kind_for(AnswerField)
class AnswerKind(OverTextKind):
    field: AnswerField
    ranges = 'answers'

    def ranges_in(self, cell: Any, text: str) -> list[tuple[int, int, int]]:
        for start, answer in _answers_in(cell)[:1]:
            end = start + len(answer)
            if (found := text[max(start, 0) : end]) != answer:
                raise ValueError(
                    f'its answer is {shorten(answer)}, and at {start} the text has {shorten(found)}. '
                    'Offsets count code points. Convert others with fn=, or leave such sentences out with filter()'
                )
            require_within(start, end, text)
            return [(start, end, 0)]
        return []

    def faults(self, ranges: Ranges, passages: Passages) -> dict[str, Array]:
        texts = Texts(passages)
        firsts, stops = texts.covering(ranges.sentences, ranges.starts, ranges.ends)
        is_found = firsts < stops
        windows: Windows = self._encoder.windows
        placed = PlacedTexts(windows.lay_out(passages, 0, Shaping(packed=True)), windows)
        has_answer = _rows_with_answer(ranges, placed)[0]
        is_served = np.isin(ranges.sentences, placed.sentences[has_answer])
        return {
            'lie whole in no window, and count as none. Raise stride or max_pieces': is_found & ~is_served,
            MOVED: are_moved(ranges, texts, firsts, stops, is_served),
            'are on no piece, and count as none. Their text was truncated, or the tokenizer erases it': ~is_found,
        }

    def laid_out(self, ranges: Ranges, placed: PlacedTexts) -> Array:
        has_answer, places = _rows_with_answer(ranges, placed)
        positions: Array = np.where(has_answer[:, None], places, placed.first_specials()[:, None])
        return positions % max(placed.shape[1], 1)

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        """Spell `(start, end)` or `None` as the column spells answers. A value that is spelled so already stays."""
        cell, *others = get_cells()
        span = as_lists(value)
        try:
            if span is not None and not (isinstance(span, list) and list(map(type, span)) == [int, int]):
                if self.field.fn is None:
                    self.ranges_in(value, self.text_of(*others))
                return value
            text = self.text_of(*others)
            if span is not None:
                require_within(span[0], span[1], text)
        except ValueError as error:
            raise FormatError(
                f'Field {self.field.name!r} takes (start, end) in characters, or None: {str(error).partition(". ")[0]}.'
            ) from None
        answers = [] if span is None else [(span[0], text[span[0] : span[1]])]
        if isinstance(get_cells(filled=True)[0], Mapping):
            return {'text': [each for _, each in answers], 'answer_start': [start for start, _ in answers]}
        return [{'text': each, 'answer_start': start} for start, each in answers]


def _as_laid_out(logits: Any, pieces: Any) -> Any:
    """Logits in the shape of the ids.

    For a packed batch, a Hugging Face head gives `[rows, T]`, with the lowest number outside each row's own places.
    """
    packing = getattr(pieces, 'packing', None)
    tensor = torch.as_tensor(logits)
    if packing is not None and tensor.shape == (len(packing.offsets) - 1, len(packing.segments)):
        return tensor.amax(0, keepdim=True)
    return tensor


def _answers_in(cell: Any) -> list[Answer]:
    pairs: Any = None
    if isinstance(cell, list | tuple) and all(isinstance(item, Mapping) for item in cell):
        pairs = [(item.get('answer_start'), item.get('text')) for item in cell]
    elif isinstance(cell, Mapping):
        starts = cell.get('answer_start')
        texts = cell.get('text')
        if isinstance(starts, list | tuple) and isinstance(texts, list | tuple) and len(starts) == len(texts):
            pairs = list(zip(starts, texts, strict=True))
    if pairs is None or any((type(start), type(text)) != (int, str) for start, text in pairs):
        raise ValueError(
            "it takes a list of mappings with 'answer_start' and 'text', or a mapping of those two lists; found "
            f'{shorten(repr(cell))}. For another spelling, pass fn=, a function from the cell to such a list'
        )
    return list(pairs)


def _rows_with_answer(answers: Ranges, placed: PlacedTexts) -> tuple[Array, Array]:
    """Whether each row has all of its sentence's answer, and then the flat places of its first and its last piece."""
    pieces = np.zeros((len(placed.texts.firsts), 2), np.int64)
    pieces[answers.sentences] = np.stack(placed.texts.covering(answers.sentences, answers.starts, answers.ends), 1)
    runs = placed.own_runs()
    firsts, stops = (pieces[placed.sentences] - runs.firsts[:, None]).T
    has_answer = (firsts >= 0) & (firsts < stops) & (stops <= runs.sizes)
    return has_answer, np.stack([firsts, stops - 1], 1) + runs.places[:, None]
