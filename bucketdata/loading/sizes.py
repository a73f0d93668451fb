"""What each sentence counts as, and what a budget by that count does not see."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, TypeGuard, cast

import numpy as np

from bucketdata.arrays.ids import Charts, IdColumn, Scalars
from bucketdata.arrays.ragged import Array
from bucketdata.checks import overrides
from bucketdata.corpus.rows import Rows
from bucketdata.fields.chart import ChartField
from bucketdata.fields.encoder import EncodedColumn, EncoderField, encoders_in
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.label import LabelField
from bucketdata.formats.transform import Transform, length_field

logger = logging.getLogger(__name__)

_HUGE = 1 << 30


class Counts(NamedTuple):
    """For each sentence: its length, what it takes from the budget, and what it adds to `step_tokens`."""

    lens: Array
    sizes: Array
    tokens: Array


def is_packable(field: RawField) -> TypeGuard[Field]:
    """A chart has two axes of tokens, and a `compose` of the user's own decides its own shape."""
    return isinstance(field, Field) and not isinstance(field, ChartField) and not overrides(field, 'compose')


def has_scalars(rows: Rows, field: RawField) -> bool:
    """One label for each sentence is [B], packed or not."""
    return any(isinstance(member.columns[field.name], Scalars) for member in rows.members)


def gains_roots(field: Field, fields: Sequence[RawField]) -> bool:
    """Whether packed labels get a place for each root, without which they would drift away from the encoder's words."""
    return isinstance(field, LabelField) and [each.windows.root for each in encoders_in(fields)] == [True]


def constant_gap(first: Array, second: Array) -> int | None:
    """By how much two fields' lengths differ in every sentence, if that may be just `bos` and `eos`."""
    gaps = first.astype(np.int64) - second
    return abs(int(gaps[0])) if len(gaps) and abs(gaps[0]) <= 2 and (gaps == gaps[0]).all() else None


def require_counted(transform: Transform, argument: str, names: Iterable[str | None]) -> None:
    counted = [field.name for field in transform.flattened_fields if isinstance(field, Field)]
    for name in names:
        if name is not None and name not in counted:
            remedy = '' if transform.training else ' In eval mode the targets are not active, so leave those out.'
            raise ValueError(
                f'{argument} must name an active field that has ids, one of {counted}; got {name!r}.{remedy}'
            )


def count(transform: Transform, rows: Rows, size_by: Sequence[str], tokens_by: str | None) -> Counts:
    lens, sizes, tokens = np.zeros((3, len(rows)), np.int64)
    first, sized = length_field(transform), size_by or [field.name for field in encoders_in(transform.flattened_fields)]
    for member, where, own in rows.by_member():
        corpus, columns = member.corpus, cast(Mapping[str, IdColumn], member.columns)
        positions = np.arange(len(rows))[where]
        if corpus.overrides('__len__'):
            lens[where] = [len(rows.sentence(position)) for position in positions.tolist()]
        elif first and first.name in columns:
            lens[where] = columns[first.name].lengths[own]
        else:
            lens[where] = corpus.raw_lengths()[own]
        if sized:
            sizes[where] = np.max([columns[name].sizes[own] for name in sized], axis=0)
        elif corpus.overrides('size'):
            sizes[where] = [rows.sentence(position).size for position in positions.tolist()]
        else:
            sizes[where] = lens[where]
        if tokens_by is not None:
            column = columns[tokens_by]
            tokens[where] = (column.own_sizes if isinstance(column, EncodedColumn) else column.sizes)[own]
    return Counts(lens, sizes, lens if tokens_by is None else tokens)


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
