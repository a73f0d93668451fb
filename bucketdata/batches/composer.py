"""The one way to a batch: take each field's rows, have its kind place them, and then assemble the tensors."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.gather import Gather, Stack, by_batch
from bucketdata.arrays.ids import Column
from bucketdata.arrays.packing import Packing, packing_of
from bucketdata.arrays.ragged import INT64, Array, max_rows
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.tensors import Widen
from bucketdata.building.build import Selection
from bucketdata.building.sizes import n_roots
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.fields.placing import Draw, Placed, Placing
from bucketdata.fields.raw import RawField
from bucketdata.transforms.transform import all_fields

Kinds = Sequence[tuple[RawField, Kind]]


def kinds_of(fields: Sequence[RawField]) -> Kinds:
    return [(field, kind_of(field)) for field in fields]


class Composer:
    """Composes fields for some batches of one build. `replaced` has small columns of new ids, for all their rows."""

    def __init__(
        self,
        selections: Sequence[Selection],
        kinds: Kinds,
        widen: Widen,
        replaced: Mapping[str, Column] | None = None,
    ) -> None:
        self._selections = selections
        self._build = selections[0].build
        self._served_by = self._build if selections[0].served_by is None else selections[0].served_by
        self._shaping = self._build.shaping
        self._widen = widen
        self._replaced = replaced or {}
        self._kinds = kinds
        self._n_roots = n_roots(kind for _, kind in kinds)
        self._encoders = [field.name for field, kind in kinds if kind.windows]
        self._positions = np.concatenate([selection.positions for selection in selections])
        self._bounds = [0, *accumulate(len(selection.positions) for selection in selections)]
        self._lens = self._build.lens.take(self._positions)
        self._picks = self._build.rows.select(self._positions).picks(self._bounds)
        self._placed: dict[str, Placed] = {}

    def compose(self) -> list[dict[str, Any]]:
        self._build.prepare([field for field, _ in self._kinds])
        batches: list[dict[str, Any]] = [{} for _ in self._selections]
        for field, kind in self._kinds:
            placing = self._placing(field, kind)
            for batch, composed in zip(batches, kind.assemble(self._place(field, kind, placing), placing), strict=True):
                batch[field.name] = composed
        return batches

    def lens(self) -> list[torch.Tensor]:
        return self._widen.runs(self._lens, INT64, Gather(self._positions, self._bounds, None).by_sentence())

    def packings(self) -> list[Packing | None]:
        """Each batch's, with the fields that were composed so far."""
        if not self._shaping.packed:
            return [None] * len(self._selections)
        lengths = {name: placed.lengths for name, placed in self._placed.items() if placed.lengths is not None}
        odd = {name: own for name, own in lengths.items() if not np.array_equal(own, self._lens)}
        packings: list[Packing | None] = []
        for run in starmap(slice, pairwise(self._bounds)):
            fields: dict[str, Packing | None] = dict.fromkeys(lengths)
            for name, own in odd.items():
                if not np.array_equal(own[run], self._lens[run]):
                    fields[name] = self._packing(own[run], {})
            packings.append(self._packing(self._lens[run], fields))
        return packings

    def pieces_on_host(self, name: str) -> list[Array]:
        """For each batch, the narrow ids of a composed field that `has_pieces`."""
        stacks = self._placed[name].items
        return by_batch(stacks, map(Stack.arrays, stacks))

    def _placing(self, field: RawField, kind: Kind) -> Placing:
        whole = partial(self._served_by.whole, field)
        extras = self._extras(field, kind)
        beside = self._n_roots, self._encoders, self._served_by.lens
        return Placing(self._shaping, self._widen, extras, *beside, whole, self._encoder, self._draws)

    def _draws(self) -> list[Draw]:
        return [Draw(selection.planned.key[:2], selection.indices) for selection in self._selections]

    def _place(self, field: RawField, kind: Kind, placing: Placing) -> Placed:
        name = field.name
        if name in self._replaced and name not in self._placed:
            self._placed[name] = kind.place(Taken.of(self._replaced[name], len(self._positions)), placing)
        elif name not in self._placed:
            self._placed[name] = kind.place(self._build.rows.taken(name, self._picks), placing)
        return self._placed[name]

    def _encoder(self, name: str) -> tuple[Kind, Placed] | None:
        field = next((each for each in all_fields(self._build.transform) if each.name == name), None)
        if field is None or not (kind := kind_of(field)).windows:
            return None
        self._build.prepare([field])
        return kind, self._place(field, kind, self._placing(field, kind))

    def _extras(self, field: RawField, kind: Kind) -> tuple[int, ...]:
        """Each batch's padding beyond its longest row. Fields that line up get the same, so that they still do."""
        if self._shaping.multiple == 1 or self._shaping.packed:
            return (0,) * len(self._selections)
        lengths = self._lens
        if self._shaping.size_by and self._selections[0].served_by is not None and kind.has_ids:
            indices = np.concatenate([each.indices for each in self._selections])
            lengths = self._served_by.rounded_lengths(field).take(indices)
        return tuple(-longest % self._shaping.multiple for longest in max_rows(lengths, self._bounds).tolist())

    def _packing(self, lengths: Array, fields: dict[str, Packing | None]) -> Packing:
        return packing_of(lengths, self._shaping.rounded(int(lengths.sum())), self._widen, fields)
