"""The labels that only some corpora of a mixture bind. They are -100 in the others."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from bucketdata.arrays.ids import Scalars, Sequences
from bucketdata.arrays.ragged import Array, narrow
from bucketdata.building.rows import Member, Rows
from bucketdata.fields.encoder.encoding import IGNORED
from bucketdata.fields.kind import kind_of
from bucketdata.fields.raw import RawField
from bucketdata.transforms.transform import Transform, active_fields, all_fields, slots_of

logger = logging.getLogger(__name__)


class _WithFurtherLabels(Transform):
    """A mixture's first transform, plus the labels that only the others have. Its mode is that of the first."""

    def __init__(self, first: Transform, further: list[tuple[Transform, RawField]]) -> None:
        self._first = first
        self._owned = [*((first, field) for field in all_fields(first)), *further]
        self.fields = [f'FIELD_{field.name}' for _, field in self._owned]
        vars(self).update(zip(self.fields, (field for _, field in self._owned), strict=True))

    @property
    def training(self) -> bool:  # type: ignore[override]
        return self._first.training

    @property
    def src(self) -> tuple[Any, ...]:
        return tuple(field for owner, field in self._owned if field in active_fields(owner, training=False))

    @property
    def tgt(self) -> tuple[Any, ...]:
        active = (field for owner, field in self._owned if field in active_fields(owner, training=True))
        return tuple(field for field in active if field not in self.src)

    def train(self, training: bool = True) -> None:
        self._first.train(training)


def with_further_labels(transforms: Mapping[str, Transform]) -> Transform | None:
    """The transform of a mixture's batches, given those of its corpora by name. `None` if the first will do."""
    (first_name, first), *others = transforms.items()
    known = set(slots_of(first))
    further = []
    for name, transform in others:
        for field in (each for each in active_fields(transform, training=True) if each.name not in known):
            known.add(field.name)
            if kind_of(field).is_label:
                further.append((transform, field))
            else:
                logger.warning(
                    f'Field {field.name!r} of corpus {name!r} is in no batch, since {first_name!r} lacks it. Bind it '
                    'in every corpus, or make it a LabelField, which is -100 where a corpus does not bind it.'
                )
    return _WithFurtherLabels(first, further) if further else None


def with_ignored_labels(rows: Rows, lens: Array, field: RawField, chunk_size: int) -> Rows:
    """The rows, with -100 for that field in every member that does not bind it. `lens` are the rows' lengths."""
    binds = [field.name in slots_of(member.corpus.transform) for member in rows.members]
    shares = rows.picks().shares
    # One sentence that has the field shows whether its labels are of words, and how many a sentence has.
    example = next(((number, where, own) for number, where, own in shares if binds[number] and len(own)), None)
    is_scalar = False
    n_ends = 0
    if example is not None:
        number, where, own = example
        member = rows.members[number]
        column: Any = member.columns.get(field.name) or member.numericalizer.column(field, own[:1], chunk_size)
        is_scalar = not column.has_tokens
        # Labels have no place for a bos, an eos or a root.
        n_ends = int(lens[where][0]) - int(column.lengths[own[0]])
    members = list(rows.members)
    by_member = {number: (where, own) for number, where, own in shares}
    for number in (number for number, is_bound in enumerate(binds) if not is_bound):
        where, own = by_member.get(number, (slice(0), np.zeros(0, np.int64)))
        lengths = np.zeros(len(members[number].corpus), np.int64)
        lengths[own] = 1 if is_scalar else (lens[where].astype(np.int64) - n_ends).clip(0)
        members[number] = _with_column(members[number], field.name, lengths, is_scalar)
    return Rows(tuple(members), rows.index)


def _with_column(member: Member, name: str, lengths: Array, is_scalar: bool) -> Member:
    arrays = {'shapes': narrow(lengths)[:, None], 'values': np.full(1 + lengths.sum(), IGNORED, np.int8)}
    layer = SimpleNamespace(arrays=arrays, meta={'dtype': 'int64', 'pad': IGNORED})
    return replace(member, columns={**member.columns, name: (Scalars if is_scalar else Sequences)(layer)})
