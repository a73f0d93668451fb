"""The warnings that a build gives about an encoder's rows, such as of words that are cut off."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from bucketdata.arrays.ids import Pieces
from bucketdata.arrays.ragged import Array, max_rows, offsets_of
from bucketdata.arrays.windows import Windows
from bucketdata.fields.encoder.column import EncodedColumn
from bucketdata.fields.encoder.encoded import Form
from bucketdata.fields.encoder.stored import FORM, N_CUT, N_LEAD_CUT, N_PIECES, Flat
from bucketdata.fields.kind import Beside

NO_LIMIT = 1 << 30
_USUAL_LIMIT = 512
# Which rows are concerned, and what completes "N sentence(s) have ...".
Doubt = tuple[Array, str]


def doubts_about(field: Any, column: EncodedColumn, beside: Beside) -> Iterator[Doubt]:
    windows: Windows = field.windows
    rows = beside.rows
    by_word = [name for name, other in beside.columns.items() if _lines_up(other, column, rows)]
    if field.truncate is None:
        yield from _of_windows(field.name, windows, column, beside)
    elif by_word:
        yield (
            (column.counts(N_CUT)[rows] > 0) & (column.counts(FORM)[rows] != int(Form.TEXT)),
            f'words that truncate=True cuts off, so the model does not see those of {by_word[0]!r}, and to_words '
            'gives padding for them. Leave truncate out to keep them in windows',
        )
    if np.count_nonzero(column.sizes) < len(column.sizes):
        yield column.sizes[rows] == 0, 'no pieces, and would be rows of padding alone. Leave them out with filter()'
    markers = sorted(token for token in field._markers() if token in field.vocab)
    if (found := _rows_holding(column, [field.vocab[token] for token in markers])) is not None:
        yield (
            (found & ~column.are_ready)[rows],
            f'text that is spelled like one of {markers}, and becomes that special token. If it is only text, load '
            'the tokenizer with split_special_tokens=True',
        )
    if np.count_nonzero(column.are_ready):
        yield from _of_ready_ids(field, column, rows, bool(by_word))


def _of_ready_ids(field: Any, column: EncodedColumn, rows: Array, has_labels: bool) -> Iterator[Doubt]:
    frame = field.windows.frame
    if frame.pads_left and has_labels:
        yield (
            column.are_ready[rows],
            'ready ids, which its tokenizer pads on the left while other fields are padded on the right. Set its '
            "padding_side to 'right', or line them up with to_pieces",
        )
    if field.tokenize.pad != field.tokenize.eos and (found := _rows_holding(column, [frame.pad])) is not None:
        yield (
            (found & column.are_ready)[rows],
            f'ready ids with the padding {frame.pad}, which the model would attend to. Strip it with fn=',
        )


def _of_windows(name: str, windows: Windows, column: EncodedColumn, beside: Beside) -> Iterator[Doubt]:
    rows = beside.rows
    rooms = column.rooms[rows]
    longest_words = column.arrays['shapes'][:, 1].take(rows)
    if np.count_nonzero(fills_row := longest_words >= rooms):
        yield (
            fills_row & (rooms > 0) & (column.counts(FORM)[rows] == int(Form.WORDS)),
            f'a word that fills a whole row of {windows.max_pieces} pieces. Any more of it is left out',
        )
    if windows.is_pair:
        yield (
            column.counts(N_LEAD_CUT)[rows] > 0,
            f'a first text that leaves a row of {windows.max_pieces} no room for windows, so its end is left out. '
            'Raise max_pieces, lower stride, or pass truncate=True',
        )
    if windows.max_pieces >= NO_LIMIT:
        yield (
            column.sizes[rows] > _USUAL_LIMIT,
            f"over {_USUAL_LIMIT} pieces, and the tokenizer does not know its model's limit. Pass it as max_pieces",
        )
    if others := [other for other in beside.encoders if other != name]:
        yield (
            column.n_pieces[rows] > rooms,
            f'several windows, so the rows of a batch do not match those of {others[0]!r}. Pass truncate=True, or '
            'match the rows by their `sentences`',
        )


def _lines_up(other: Any, column: EncodedColumn, rows: Array) -> bool:
    """Whether another field has an entry for each word, give or take a `bos` and an `eos`."""
    if isinstance(other, EncodedColumn) or not other.has_tokens:
        return False
    gaps = other.lengths[rows].astype(np.int64) - column.lengths[rows]
    return bool((abs(gaps) <= 2).all())


def _rows_holding(column: EncodedColumn, ids: Collection[int]) -> Array | None:
    """Whether each row has any of these ids, or `None` if none has."""
    stored = column.stored
    values = stored.arrays['values']
    if isinstance(stored, Pieces):
        is_found: Any = _among(stored.arrays['head'], ids).any(1)
        # The first rows of the table are the padding and the root.
        is_found[:3] = False
        return max_rows(is_found.take(values[1:]), offsets_of(stored.lengths)) > 0 if is_found.any() else None
    if not isinstance(stored, Flat) or not np.count_nonzero(is_found := _among(values, ids)):
        return None
    return max_rows(is_found, offsets_of(stored.counts[:, N_PIECES])) > 0


def _among(values: Array, ids: Collection[int]) -> Array:
    """Unlike `np.isin`, this makes no wider copy of the values."""
    found = np.zeros(values.shape, bool)
    for each in ids:
        found |= values == each
    return found
