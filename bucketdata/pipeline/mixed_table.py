"""Several datasets' tables as one, laid end to end."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from bucketdata.columns.arrays import Array, offsets_of
from bucketdata.corpora.field_keys import vocab_digest
from bucketdata.fields.by_type import promote
from bucketdata.fields.field import Field, RawField
from bucketdata.formats.sentence import Sentence
from bucketdata.loading.table import Padded, Table


class MixedTable(Table):
    """The first table's transform says which fields a batch has."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self.names, self.tables = list(tables), list(tables.values())
        super().__init__(self.tables[0].transform, self.tables[0].multiple)
        self.bounds = offsets_of([len(table) for table in self.tables])
        self._pads: dict[str, int] = {}
        self.prepare(self.transform.flattened_fields)

    @cached_property
    def lens(self) -> Array:
        return np.concatenate([table.lens for table in self.tables])

    @cached_property
    def sizes(self) -> Array:
        return np.concatenate([table.sizes for table in self.tables])

    def prepare(self, fields: Sequence[RawField]) -> None:
        for field in [field for field in fields if field.name not in self._pads]:
            for name, table in zip(self.names, self.tables, strict=True):
                own = next((each for each in table.transform._all_fields() if each.name == field.name), None)
                if own is None or (own is not field and _identity(own) != _identity(field)):
                    raise ValueError(
                        f'Corpus {name!r} lacks the field {field.name!r} of {self.names[0]!r}, or gives it other ids. '
                        'Bind the same field objects in every transform of a Mixture.'
                    )
                table.prepare([own])
            self._pads[field.name] = field.pad_index if isinstance(field, Field) else 0

    def has(self, name: str) -> bool:
        return name in self._pads

    def corpora(self, indices: Array) -> list[str]:
        return [self.names[number] for number in self._owners(indices).tolist()]

    def sentence(self, index: int) -> Sentence:
        number = int(self._owners(index))
        return self.tables[number].sentence(index - int(self.bounds[number]))

    def values(self, name: str, indices: Array) -> list[Any]:
        values: dict[int, Any] = {}
        for table, rows, own in self._shares(indices):
            values.update(zip(rows.tolist(), table.values(name, own), strict=True))
        return [values[row] for row in range(len(indices))]

    def padded(self, names: Sequence[str], indices: Array, extra: int) -> dict[str, Padded]:
        shares = [(rows, table.padded(names, own, extra)) for table, rows, own in self._shares(indices)]
        if len(shares) == 1:
            return shares[0][1]
        merged = {}
        for name in (name for name in names if shares and all(name in padded for _, padded in shares)):
            arrays, dtypes = zip(*(padded[name] for _, padded in shares), strict=True)
            shape = np.max([array.shape[1:] for array in arrays], axis=0)
            whole = np.full((len(indices), *shape), self._pads[name], np.result_type(*arrays))
            for (rows, _), array in zip(shares, arrays, strict=True):
                whole[(slice(None), *(slice(side) for side in array.shape[1:]))][rows] = array
            merged[name] = whole, promote(list(dtypes))
        return merged

    def id_counts(self, name: str, size: int) -> Array:
        counts: Array = np.sum([table.id_counts(name, size) for table in self.tables], axis=0)
        return counts

    def checksum(self) -> str:
        return ' '.join(table.checksum() for table in self.tables)

    def _owners(self, indices: Array | int) -> Any:
        return self.bounds.searchsorted(indices, 'right') - 1

    def _shares(self, indices: Array) -> Iterator[tuple[Table, Array, Array]]:
        """Each table, its rows in the batch, and their indices in that table."""
        owners = self._owners(indices)
        for number in np.unique(owners).tolist():
            rows = np.flatnonzero(owners == number)
            yield self.tables[number], rows, indices[rows] - self.bounds[number]


def _identity(field: RawField) -> list[Any]:
    specials = [getattr(field, name, None) for name in ('pad_index', 'bos', 'eos')]
    return [type(field), vocab_digest(field), *specials]
