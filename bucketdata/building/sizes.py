"""What each sentence counts as."""

from collections.abc import Iterable, Sequence

import numpy as np

from bucketdata.arrays.ragged import Array, narrow
from bucketdata.building.rows import Rows
from bucketdata.fields.id_kind import id_kind_of
from bucketdata.fields.kind import Counts, Kind, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.transforms.transform import Transform, length_fields

_ROWS_AT_ONCE = 1 << 18


def constant_gap(first: Array, second: Array) -> int | None:
    """By how much two fields' lengths differ in every sentence, if that may be just `bos` and `eos`."""
    gaps = first.astype(np.int64) - second
    return abs(int(gaps[0])) if len(gaps) and abs(gaps[0]) <= 2 and (gaps == gaps[0]).all() else None


def require_counted(transform: Transform, argument: str, names: Iterable[str | None]) -> None:
    counted = [field.name for field in transform.flattened_fields if kind_of(field).has_ids]
    for name in names:
        if name is not None and name not in counted:
            remedy = '' if transform.training else ' In eval mode the targets are not active, so leave those out.'
            raise ValueError(
                f'{argument} must name an active field that has ids, one of {counted}; got {name!r}.{remedy}'
            )


def counted_fields(fields: Sequence[RawField], size_by: Sequence[str]) -> list[RawField]:
    """Those whose ids the budget counts. If there are none, it counts the sentences' lengths."""
    return [field for field in fields if (field.name in size_by if size_by else kind_of(field).windows)]


def count(transform: Transform, rows: Rows, size_by: Sequence[str], tokens_by: str | None) -> Counts:
    """In narrow types. A large corpus is measured some rows at a time, since wide arrays of all are slow to make."""
    blocks = [
        _count_block(
            transform, rows.select(np.arange(start, min(start + _ROWS_AT_ONCE, len(rows)))), size_by, tokens_by
        )
        for start in range(0, max(len(rows), 1), _ROWS_AT_ONCE)
    ]
    return Counts(*map(np.concatenate, zip(*blocks, strict=True)))


def _count_block(transform: Transform, rows: Rows, size_by: Sequence[str], tokens_by: str | None) -> Counts:
    lens, sizes, tokens = np.zeros((3, len(rows)), np.int32)
    kinds = {field.name: id_kind_of(field) for field in length_fields(transform)}
    counted = [field.name for field in counted_fields(transform.flattened_fields, size_by)]
    for member, where, own in rows.by_member():
        corpus = member.corpus
        columns = member.columns
        first = next((name for name in kinds if name in columns and columns[name].has_tokens), None)
        if corpus.overrides('__len__'):
            lens[where] = [len(rows.served(position)) for position in np.arange(len(rows))[where].tolist()]
        else:
            lens[where] = kinds[first].measure(columns[first], own).lens if first else corpus.raw_lengths()[own]
        if counted:
            sizes[where] = np.max([kinds[name].measure(columns[name], own).sizes for name in counted], axis=0)
        elif corpus.overrides('size'):
            sizes[where] = [rows.served(position).size for position in np.arange(len(rows))[where].tolist()]
        else:
            sizes[where] = lens[where]
        if tokens_by is not None:
            tokens[where] = kinds[tokens_by].measure(columns[tokens_by], own).tokens
    lens = narrow(lens)
    return Counts(lens, narrow(sizes), lens if tokens_by is None else narrow(tokens))


def n_roots(kinds: Iterable[Kind]) -> int:
    """The places that the one encoder among these has before each sentence's words."""
    return int([kind.windows.root for kind in kinds if kind.windows] == [True])
