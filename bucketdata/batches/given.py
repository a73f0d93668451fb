"""The sentences of `Batch.of`, which are in no dataset, as the rows of a small build."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from bucketdata.arrays.shaping import Shaping
from bucketdata.batches.composer import Kinds
from bucketdata.building.build import Build, Selection
from bucketdata.building.build_checks import check_fields
from bucketdata.building.rows import Rows, loose_column, loose_rows
from bucketdata.building.sizes import count
from bucketdata.fields.field import tally_unseen
from bucketdata.fields.id_kind import IdKind
from bucketdata.sampling.planner import PlannedBatch
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform

logger = logging.getLogger(__name__)


def selection_of(transform: Transform, given: Iterable[Any], kinds: Kinds) -> Selection:
    if isinstance(given, str | bytes | Mapping) or not (instances := list(given)):
        raise ValueError('Batch.of takes a list of one or more sentences. For a single one, pass [sentence].')
    if isinstance(instances[0], Sentence):
        return Selection.of(instances)
    sentences = transform._given(instances)
    (member,) = loose_rows(sentences).members
    columns = {}
    for field, kind in kinds:
        with tally_unseen() as unseen:
            columns[field.name] = loose_column(member.corpus, kind)
        if unseen:
            examples = sorted(map(repr, unseen))[:5]
            logger.warning('Field %r %s', field.name, cast(IdKind, kind).remark_on_unseen(unseen.total(), examples))
    rows = Rows((replace(member, columns=columns),))
    counts = count(transform, rows, (), None)
    check_fields(rows, counts.lens, {field.name: cast(IdKind, kind) for field, kind in kinds if kind.has_ids})
    selection = Selection(
        Build(rows, np.ones(len(rows), bool), counts, Shaping(), 1), np.arange(len(rows)), PlannedBatch()
    )
    selection.sentences = sentences
    selection.served_by = None
    return selection
