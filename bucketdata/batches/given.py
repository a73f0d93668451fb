"""The batch of `Batch.of`. The fields' kinds make it like any other, but no corpus or build is set up first."""

from __future__ import annotations

import logging
from functools import cached_property
from typing import Any, cast

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.shaping import Shaping
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.tensors import Widen
from bucketdata.batches.composer import Kinds
from bucketdata.building.build import Build, Selection
from bucketdata.building.rows import loose_column, loose_rows
from bucketdata.building.sentence_tasks import Unseen
from bucketdata.building.sizes import count
from bucketdata.fields.field import tally_unseen
from bucketdata.fields.id_kind import IdKind
from bucketdata.fields.kind import Beside, Counts, Kind, kind_of
from bucketdata.fields.placing import Draw, Placed, Placing
from bucketdata.sampling.planner import PlannedBatch
from bucketdata.sources.source import IN_MEMORY
from bucketdata.transforms.sentence import Sentence, cells_for
from bucketdata.transforms.transform import Transform, all_fields

logger = logging.getLogger(__name__)

_PADDED = Shaping()


class Given(Selection):
    """Sentences that are in no dataset, with the ids of some fields. The `build` is made only if it is asked for."""

    def __init__(self, transform: Transform, sentences: list[Sentence], kinds: Kinds) -> None:
        self.sentences = sentences
        self.positions = self.indices = np.arange(len(sentences))
        self.planned = PlannedBatch()
        self.served_by = None
        self._n_changes = None
        self._transform = transform
        self._kinds = {field.name: kind for field, kind in kinds}
        self._columns = {name: self._column(kind) for name, kind in self._kinds.items()}
        self._with_ids = {name: self._columns[name] for name, kind in self._kinds.items() if kind.has_ids}
        self._encoders = {name: (kind, self._columns[name]) for name, kind in self._kinds.items() if kind.windows}
        self._lens = self._lengths()
        self._placed: dict[str, Placed] = {}

    @cached_property
    def build(self) -> Build:  # type: ignore[override]
        lens = self.lens
        rows = loose_rows(self.sentences, self._columns)
        return Build(rows, np.ones(len(lens), bool), Counts(lens, lens, lens), _PADDED, 1)

    @property
    def lens(self) -> Array:
        return self._lens

    def _lengths(self) -> Array:
        # Where just one field has tokens, there is no need to ask which of them gives the lengths.
        with_tokens = [column for column in self._with_ids.values() if column.has_tokens]
        if len(with_tokens) == 1:
            return cast(Array, with_tokens[0].lengths)
        return count(self._transform, loose_rows(self.sentences, self._columns), (), None).lens

    def composed(self) -> dict[str, Any]:
        beside = Beside(lambda: self.positions, self._lens_beside, self._with_ids, self._encoders, self._cells, _locate)
        for name, column in self._with_ids.items():
            cast(IdKind, self._kinds[name]).check(column, beside)
        return {name: kind.assemble(*self._place(name, kind))[0] for name, kind in self._kinds.items()}

    def _place(self, name: str, kind: Kind) -> tuple[Placed, Placing]:
        ids = Taken.of(self._columns[name] if name in self._columns else self._column(kind), len(self))
        placing = Placing(
            shaping=_PADDED,
            widen=Widen(),
            extras=(0,),
            n_roots=0,
            encoders=list(self._encoders),
            all_lens=self.lens,
            whole=lambda: ids,
            encoder=self._encoder,
            draws=lambda: [Draw((), self.indices)],
        )
        if name not in self._placed:
            self._placed[name] = kind.place(ids, placing)
        return self._placed[name], placing

    def _encoder(self, name: str) -> tuple[Kind, Placed] | None:
        kinds = (kind_of(field) for field in all_fields(self._transform) if field.name == name)
        return next(((kind, self._place(name, kind)[0]) for kind in kinds if kind.windows), None)

    def _lens_beside(self, name: str) -> Array:
        return self.lens.astype(np.int64)

    def _column(self, kind: Kind) -> Any:
        with tally_unseen() as unseen:
            column = loose_column(self.sentences, kind)
        if unseen:
            total, examples, _ = Unseen.of(unseen, ())
            logger.warning('Field %r %s', kind.field.name, cast(IdKind, kind).remark_on_unseen(total, examples))
        return column

    def _cells(self, kind: Kind, rows: Array) -> list[tuple[Any, ...]]:
        return [cells_for(self.sentences[row], kind) for row in rows.tolist()]


def _locate(row: int) -> str:
    return f'{IN_MEMORY}:{row + 1}'
