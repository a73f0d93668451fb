"""What a build can tell of its batches before a model meets them."""

import logging
from collections.abc import Sequence
from itertools import combinations
from typing import cast

import numpy as np

from bucketdata.arrays.ids import Charts, IdColumn, Scalars
from bucketdata.arrays.ragged import Array
from bucketdata.building.rows import Rows
from bucketdata.building.sizes import constant_gap, gains_roots, has_scalars, is_packable
from bucketdata.corpus.corpus import Corpus
from bucketdata.errors import FormatError
from bucketdata.fields.encoder.field import EncodedColumn, EncoderField, encoders_in
from bucketdata.fields.encoder.tokenizer import TransformerTokenizer, piece_limit
from bucketdata.fields.field import RawField
from bucketdata.fields.label import LabelField
from bucketdata.fields.subword import SubwordField

logger = logging.getLogger(__name__)

_HUGE = 1 << 30


def check_pieces(rows: Rows, fields: Sequence[RawField]) -> None:
    encoders = encoders_in(fields)
    for member, _, own in rows.by_member():
        columns = {name: column for name, column in member.columns.items() if isinstance(column, IdColumn)}
        for field in (field for field in fields if field.name in columns):
            if isinstance(field, SubwordField) and isinstance(field.tokenize, TransformerTokenizer):
                _report_long(field, columns[field.name], member.corpus, own)
            elif isinstance(field, LabelField) and len(encoders) == 1 and not isinstance(columns[field.name], Scalars):
                n_words = columns[encoders[0].name].lengths[own].astype(int) - encoders[0].windows.root
                _require_one_for_each(field, columns[field.name].lengths[own], n_words, member.corpus, own)


def _report_long(field: SubwordField, column: IdColumn, corpus: Corpus, rows: Array) -> None:
    if isinstance(field, EncoderField):
        long = rows[column.arrays['shapes'][rows, 1] >= field.windows.room]
        problem = f'a word that fills a whole row of {field.windows.max_pieces} pieces. Any more of it is left out'
    else:
        long = rows[column.sizes[rows].astype(int) > (limit := piece_limit(field.tokenize))]
        problem = f"more pieces than the model's limit of {limit}. tokenizer.encoder() would cut windows"
    if len(long):
        logger.warning(
            '%s: in field %r, %d sentence(s) have %s.', corpus.locate(int(long[0])), field.name, len(long), problem
        )


def _require_one_for_each(field: LabelField, n_labels: Array, n_words: Array, corpus: Corpus, rows: Array) -> None:
    if (n_labels != n_words).any():
        first = int((n_labels != n_words).argmax())
        raise FormatError(
            f'{corpus.locate(int(rows[first]))}: field {field.name!r} has {n_labels[first]} labels for '
            f'{n_words[first]} words. For a label on each word, give the encoder a list of words, and not a string.'
        )


def warn_of_uncounted(rows: Rows, sizes: Array, fields: Sequence[RawField]) -> None:
    """Packed, a field that is longer than the budget's own has no cap on its length."""
    for field in filter(is_packable, fields):
        for member, where, own in rows.by_member():
            column = cast(IdColumn, member.columns[field.name])
            lengths = column.sizes if isinstance(field, EncoderField) else column.lengths
            if (lengths[own] > np.maximum(sizes[where], 1)).any():
                logger.warning(
                    'Field %r is longer than what the budget counts, so packed it may exceed batch_size. '
                    'Name it in size_by, together with the others.',
                    field.name,
                )
                break


def warn_of_drift(rows: Rows, fields: Sequence[RawField]) -> None:
    """Fields that differ in `bos` or `eos` do not line up when packed, and rounding may hide that from their shapes."""
    packed = [field for field in fields if is_packable(field) and not has_scalars(rows, field)]
    lengths = {field.name: rows.lengths(field.name) + gains_roots(field, fields) for field in packed}
    for first, second in combinations(lengths, 2):
        if len(rows) > 2 and (gap := constant_gap(lengths[first], lengths[second])):
            logger.warning(
                'Fields %r and %r differ by %d token(s) in every sentence, so packed they do not line up. '
                'Give them the same bos and eos, or unpack each by batch.packing.of(name).',
                first,
                second,
                gap,
            )
            return


def warn_of_huge_batches(rows: Rows, lens: Array, batch_size: int, is_packed: bool) -> None:
    """The budget counts words, so it does not see one long word, or a long sentence's chart."""
    longest = int(lens.max(initial=0))
    in_budget = max(batch_size, longest)
    for member, _, own in rows.by_member():
        for name, column in member.columns.items():
            if not isinstance(column, IdColumn) or isinstance(column, EncodedColumn) or not len(own):
                continue
            # In a packed batch, each of many short sentences gets a chart as large as the longest one's.
            padding = longest / max(lens.mean(), 1) if is_packed and isinstance(column, Charts) else 1
            shapes, most_words = column.arrays['shapes'], min(in_budget * padding, len(lens) * longest)
            if shapes.shape[1] < 2 or 8 * most_words * float(shapes.max()) ** (shapes.shape[1] - 1) < _HUGE:
                continue
            widths = shapes[own, 1:].prod(axis=1, dtype=np.float64)
            if (size := 8 * most_words * widths.max()) >= _HUGE:
                logger.warning(
                    '%s: field %r has %d entries for each word here, so a batch may take %.1f GB. Cap the pieces of a '
                    'word with fix_len, or leave long sentences out with max_len or filter().',
                    member.corpus.locate(int(own[widths.argmax()])),
                    name,
                    widths.max(),
                    size / 1e9,
                )
