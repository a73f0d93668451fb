"""The field of labelled spans of characters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from bucketdata.arrays.characters import PlacedTexts, Texts
from bucketdata.arrays.ragged import Array, spread
from bucketdata.arrays.tensors import as_lists
from bucketdata.arrays.windows import Passages
from bucketdata.errors import FormatError
from bucketdata.fields.counting import summed, token_counts
from bucketdata.fields.encoder.encoding import IGNORED, Encoding
from bucketdata.fields.field import ids_of
from bucketdata.fields.kind import GetCells, kind_for
from bucketdata.fields.label import USE_ALL_LABELS, LabelField, vocab_of
from bucketdata.fields.over_text import MOVED, OverTextKind, Ranges, are_moved, on_host, require_encoder, require_within
from bucketdata.support.checks import shorten

Span = tuple[int, int, str]
_KEYS = ('start', 'end', 'label')
_OUTSIDE = 'O'


class SpanField(LabelField):
    """Turns spans of an encoder's text into a BIO tag for each piece: `[rows, pieces]`, as a model's `labels`.

    A span is `(start, end, label)`, or a mapping with those keys. Offsets count code points, and an end is exclusive.
    A piece that is in several windows has its tag in one, and -100 in the others. Specials and padding are -100 too.

    Args:
        encoder: The field whose text the offsets count in.
        labels: The spans' labels, such as `['PER', 'LOC']`, or a model's own BIO tags in the order of their ids.
            Otherwise `build` finds them. `field.labels` and `id2label` have the tags.
        fn: A function from a cell to its spans, for any other spelling.
    """

    def __init__(self, name: str, encoder: Any, labels: Any = None, fn: Callable[[Any], Any] | None = None) -> None:
        require_encoder(encoder, fn)
        super().__init__(name, labels, fn=fn)
        self.encoder = encoder
        if labels is not None:
            self.vocab = vocab_of(_tags_of(self.labels))

    def build(self, data: Any, min_freq: int = 1, embed: Any = None, norm: Any = None) -> SpanField:
        """Find the labels in a dataset, a `Mixture`, or a list or dict of those, unless there are some already."""
        if getattr(self, 'vocab', None) is None and embed is None and norm is None:
            counts = summed(token_counts(data, self))
            self.vocab = vocab_of(_bio(sorted(label for label, count in counts.items() if count >= min_freq)))
        super().build(data, min_freq, embed, norm)
        return self

    def transform(self, sequences: Iterable[Any]) -> Iterator[Any]:
        raise TypeError(f'Field {self.name!r} reads its text too. Use Batch.of(transform, sentences).')

    def compose(self, batch: Iterable[Any]) -> Any:
        raise TypeError(f"Field {self.name!r} needs its encoder's pieces too. Use Batch.of(transform, sentences).")

    def decode(self, ids: Any, pieces: Encoding) -> list[list[Span]]:  # type: ignore[override]
        """Turn the tags' ids, `[rows, pieces]`, into a list of `(start, end, label)` for each sentence.

        Each piece is read in the window where it is most central. An `I-` tag that continues nothing starts a span.
        """
        flat, placed = on_host(ids, pieces, 'ids, such as logits.argmax(-1),')
        tags = self.labels
        texts = placed.texts
        own = flat[placed.scored_places()]
        if flat.dtype.kind not in 'iu' or not (((own >= 0) & (own < len(tags))) | (own == IGNORED)).all():
            raise ValueError(f'decode takes ids below {len(tags)}, those of field.labels. For scores, take argmax(-1).')
        tagged = np.flatnonzero((own != IGNORED) & (own != tags.index(_OUTSIDE)))
        columns = (each[tagged].tolist() for each in (own, texts.sentences, texts.starts, texts.ends))
        spans: list[list[Span]] = [[] for _ in texts.firsts]
        # The piece that could continue the last span, with its sentence.
        following = None
        for piece, tag, sentence, start, end in zip(tagged.tolist(), *columns, strict=True):
            found = spans[sentence]
            label = tags[tag][2:]
            # Several pieces may make one character, which cannot be in two spans.
            shares_start = piece > 0 and start == texts.starts[piece - 1] < texts.ends[piece - 1]
            if following == (piece, sentence) and (shares_start or tags[tag] == f'I-{found[-1][2]}'):
                first, last, label = found.pop()
                # A piece without visible characters, such as a space, neither opens a span nor lengthens it.
                if first != last:
                    end = max(last, end) if start < end else last
                    start = first
            found.append((start, end, label))
            following = piece + 1, sentence
        return [[span for span in found if span[0] < span[1]] for found in spans]


@kind_for(SpanField)
class SpanKind(OverTextKind):
    field: SpanField
    uses_vocab = True
    has_classes = True
    ranges = 'spans'

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        return [label for _, _, label in _spans_in(self.field.preprocess(cell))]

    def ranges_in(self, cell: Any, text: str) -> list[tuple[int, int, int]]:
        spans = sorted(set(_spans_in(cell)))
        for start, end, _ in spans:
            require_within(start, end, text)
        ids = ids_of(self.field, [f'B-{label}' for _, _, label in spans]).tolist()
        return [(start, end, tag) for (start, end, _), tag in zip(spans, ids, strict=True)]

    def remark_on_unseen(self, total: int, examples: list[str]) -> str:
        return (
            f'gives -100, which a loss ignores, to {total} span(s) whose tag is not among its labels, such as '
            f'{", ".join(examples)}. {USE_ALL_LABELS}'
        )

    def faults(self, ranges: Ranges, passages: Passages) -> dict[str, Array]:
        texts = Texts(passages)
        firsts, stops, is_kept = _settled(ranges, texts)
        return {
            'overlap another, and are left out. Of those that share a piece, the longest is kept, or else the first': (
                ~is_kept & (firsts < stops)
            ),
            MOVED: are_moved(ranges, texts, firsts, stops, is_kept),
            'are on no piece, and are left out. Their text was truncated, or the tokenizer erases it': firsts >= stops,
        }

    def laid_out(self, ranges: Ranges, placed: PlacedTexts) -> Array:
        names = self.field.labels
        ids = {tag: index for index, tag in enumerate(names)}
        firsts, stops, is_kept = _settled(ranges, placed.texts)
        sizes = (stops - firsts)[is_kept]
        firsts = firsts[is_kept]
        openers = ranges.labels[is_kept]
        insides = [IGNORED if tag == IGNORED else ids[f'I{names[tag][1:]}'] for tag in openers.tolist()]
        tags = np.full(len(placed.texts.sentences), ids[_OUTSIDE], np.int32)
        tags[spread(firsts, sizes)] = np.repeat(insides, sizes)
        tags[firsts] = openers
        rows = np.full(placed.shape, IGNORED, np.int32)
        rows.ravel()[placed.scored_places()] = tags
        return rows

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        """Spell spans as the column spells them. Those that the cell has already stay as they are."""
        if self.field.fn is not None:
            return value
        cell, *others = get_cells()
        try:
            spans = _spans_in(as_lists(value))
            for start, end, _ in spans:
                require_within(start, end, self.text_of(*others))
        except ValueError as error:
            problem = str(error).partition('. ')[0]
            raise FormatError(f'Field {self.field.name!r} cannot be assigned this: {problem}.') from None
        known = {_span_of(item): item for item in cell} if isinstance(cell, list | tuple) else {}
        if isinstance(cell, list | tuple) and known.keys() == set(spans):
            return list(cell)
        example = get_cells(filled=True)[0]
        if isinstance(example, list | tuple) and any(isinstance(item, Mapping) for item in example):
            return [known.get(span) or dict(zip(_KEYS, span, strict=True)) for span in spans]
        return list(value)


def _bio(labels: Iterable[str]) -> list[str]:
    return [_OUTSIDE, *(f'{prefix}-{label}' for label in labels for prefix in 'BI')]


def _tags_of(labels: list[Any]) -> list[str]:
    if not all(isinstance(label, str) for label in labels):
        raise ValueError(f'The labels of spans are strings; got {labels!r}.')
    if _OUTSIDE not in labels and not any(label.startswith('B-') for label in labels):
        return _bio(labels)
    if set(labels) != set(_bio(label[2:] for label in labels if label != _OUTSIDE)):
        raise ValueError(
            f"labels are those of spans, as ['PER'], or all their tags, as ['O', 'B-PER', 'I-PER']; got {labels}."
        )
    return labels


def _span_of(item: Any) -> Span | None:
    values = tuple(map(item.get, _KEYS)) if isinstance(item, Mapping) else item
    if isinstance(values, list | tuple) and tuple(map(type, values)) == (int, int, str):
        return values[0], values[1], values[2]
    return None


def _spans_in(cell: Any) -> list[Span]:
    items = list(cell) if isinstance(cell, list | tuple | Iterator) else None
    spans = list(map(_span_of, items or ()))
    if items is None or None in spans:
        found = cell if items is None else items[spans.index(None)]
        raise ValueError(
            'it takes a list of (start, end, label), or of mappings with those keys, with a string as the label; '
            f'found {shorten(repr(found))}. For another spelling, pass fn=, a function from the cell to such a list'
        )
    return list(filter(None, spans))


def _settled(spans: Ranges, texts: Texts) -> tuple[Array, Array, Array]:
    """Each span's first piece, the piece after its last, and whether it is kept. Of two that overlap, the longer is."""
    firsts, stops = texts.covering(spans.sentences, spans.starts, spans.ends)
    is_kept = firsts < stops
    found = np.flatnonzero(is_kept)
    # Spans are stored in the order of their starts.
    are_overlapped = firsts[found[1:]] < np.maximum.accumulate(stops[found])[:-1]
    if are_overlapped.any():
        rivals = found[np.isin(spans.sentences[found], spans.sentences[found[1:][are_overlapped]])]
        is_taken = np.zeros(len(texts.sentences), bool)
        for span in rivals[(spans.starts - spans.ends)[rivals].argsort(kind='stable')].tolist():
            own = is_taken[firsts[span] : stops[span]]
            is_kept[span] = not own.any()
            own |= is_kept[span]
    return firsts, stops, is_kept
