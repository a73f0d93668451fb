"""The sentences of `Batch.of`, which are in no dataset, as the rows of a small build."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.shaping import Shaping
from bucketdata.batches.composer import Kinds
from bucketdata.building.build import Build, Selection
from bucketdata.building.build_checks import check_fields
from bucketdata.building.rows import Rows, loose_rows
from bucketdata.building.sizes import count
from bucketdata.fields.id_kind import IdKind
from bucketdata.fields.kind import Counts
from bucketdata.sampling.planner import PlannedBatch
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform


def selection_of(transform: Transform, given: Iterable[Any], kinds: Kinds) -> Selection:
    if isinstance(given, str | bytes | Mapping) or not (instances := list(given)):
        raise ValueError('Batch.of takes a list of one or more sentences. For a single one, pass [sentence].')
    if isinstance(instances[0], Sentence):
        return Selection.of(instances)
    sentences = transform._given(instances, [kind for _, kind in kinds])
    rows = loose_rows(sentences, {field.name: kind for field, kind in kinds})
    positions = np.arange(len(sentences))
    with_ids = {field.name: cast(IdKind, kind) for field, kind in kinds if kind.has_ids}
    lens = _lengths(transform, rows, with_ids)
    check_fields(rows, lens, with_ids)
    build = Build(rows, np.ones(len(lens), bool), Counts(lens, lens, lens), Shaping(), 1)
    selection = Selection(build, positions, PlannedBatch())
    selection.sentences = sentences
    selection.served_by = None
    return selection


def _lengths(transform: Transform, rows: Rows, kinds: Mapping[str, IdKind]) -> Array:
    """Where just one field has tokens, there is no need to ask which of them gives the sentences' lengths."""
    (member,) = rows.members
    with_tokens = [member.columns[name] for name in kinds if member.columns[name].has_tokens]
    return cast(Array, with_tokens[0].lengths) if len(with_tokens) == 1 else count(transform, rows, (), None).lens
