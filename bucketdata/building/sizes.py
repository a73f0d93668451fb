"""What each sentence counts as, and which fields can be packed."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeGuard, cast

import numpy as np

from bucketdata.arrays.ids import IdColumn, Scalars
from bucketdata.arrays.ragged import Array
from bucketdata.building.rows import Rows
from bucketdata.fields.chart import ChartField
from bucketdata.fields.encoder.field import EncodedColumn, encoders_in
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.label import LabelField
from bucketdata.support.checks import overrides
from bucketdata.transforms.transform import Transform, length_field


class Counts(NamedTuple):
    """For each sentence: its length, what it takes from the budget, and what it adds to `step_tokens`."""

    lens: Array
    sizes: Array
    tokens: Array


def is_packable(field: RawField) -> TypeGuard[Field]:
    """Whether a field can be packed: it has ids, is no chart, and has no `compose` of its own."""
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
