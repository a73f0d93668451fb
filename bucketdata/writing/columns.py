"""Finds what was assigned that a format can splice as it stands. Its `render` writes, or refuses, all the rest."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array, by_segment
from bucketdata.arrays.tensors import as_lists
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.corpus.corpus import Corpus
from bucketdata.sources.limits import MAX_LINE_BYTES
from bucketdata.sources.new_columns import CellRule, NewColumn
from bucketdata.transforms.overlay import Address, AssignedColumn, Overlay
from bucketdata.transforms.transform import slots_of

_PLAIN = frozenset({str, int})


class PlainColumn(NamedTuple):
    """The edits, or the predictions, at one address, and when each was assigned."""

    address: Address
    are_edits: bool
    clocks: list[int]
    new: NewColumn


class Plain(NamedTuple):
    """`columns` have all that was assigned to some rows, but for those at the places `others`."""

    columns: list[PlainColumn]
    others: Array


class PlainFinder:
    """For one corpus. `specials` are each field's special tokens, which are reported sentence by sentence."""

    def __init__(self, corpus: Corpus, specials: Mapping[str, Collection[Any]]) -> None:
        self._corpus = corpus
        self._rules = _rules_of(corpus) if isinstance(corpus, ChunkCorpus) else {}
        self._specials: dict[Address, set[Any]] = {slot: set() for slot in self._rules}
        for name, slot in slots_of(corpus.transform).items():
            self._specials.get(slot, set()).update(specials.get(name, ()))

    def find(self, overlay: Overlay, rows: Array) -> Plain:
        corpus = self._corpus
        if not isinstance(corpus, ChunkCorpus):
            return Plain([], np.arange(len(rows)))
        lengths, n_bytes = _sizes(corpus, rows)
        is_plain = np.ones(len(rows), bool)
        found = []
        for column in overlay.columns(rows.tolist()):
            if corpus.writes(column.address):
                cells = self._cells(column, lengths[column.where])
                sizes = np.fromiter(map(len, cells), np.int64, len(cells))
                is_plain[column.where] &= sizes > 0
                n_bytes[column.where] += sizes
                found.append((column, cells))
        # In a smaller sentence, no line can be too long to read back.
        is_plain &= n_bytes <= MAX_LINE_BYTES
        columns = [self._among(column, cells, is_plain) for column, cells in found if is_plain[column.where].any()]
        return Plain(columns, np.flatnonzero(~is_plain))

    def _cells(self, column: AssignedColumn, lengths: Array) -> list[bytes]:
        """Each sentence's cell as `NewColumn` has it, or no bytes where it cannot be spliced."""
        rule = self._rules.get(column.address)
        if rule is None:
            return [b''] * len(lengths)
        cells = _token_lists(column, lengths)
        types = set(map(type, chain.from_iterable(cells)))
        if not types <= _PLAIN:
            cells = [cell if _PLAIN.issuperset(map(type, cell)) else [] for cell in cells]
        specials = self._specials[column.address]
        values = set(chain.from_iterable(cells))
        least = {value: math.inf if value in specials else rule.least_length(str(value)) for value in values}
        if any(least.values()):
            cells = [cell if max(map(least.__getitem__, cell), default=0) <= len(cell) else [] for cell in cells]
        if types == {str}:
            return ['\t'.join(cell).encode() for cell in cells]
        texts = {value: str(value) for value in values}
        return ['\t'.join(map(texts.__getitem__, cell)).encode() for cell in cells]

    def _among(self, column: AssignedColumn, cells: Sequence[bytes], is_plain: Array) -> PlainColumn:
        is_kept = is_plain[column.where].tolist()
        position = self._rules[column.address].position
        new = NewColumn(position, column.where[is_kept], list(compress(cells, is_kept)))
        clocks = [record.clock for record in compress(column.records, is_kept)]
        return PlainColumn(column.address, column.are_edits, clocks, new)


def _rules_of(corpus: ChunkCorpus) -> dict[Address, CellRule]:
    """By slot, where all the corpus's files have the same."""
    formats = {info.origin.file: info.origin.format for info in corpus.infos}.values()
    by_file = (map(format._cell_rule, corpus.transform._column_names(format)) for format in formats)
    by_slot = enumerate(zip(*by_file, strict=True))
    return {slot: rules[0] for slot, rules in by_slot if rules[0] is not None and len(set(rules)) == 1}


def _sizes(corpus: ChunkCorpus, rows: Array) -> tuple[Array, Array]:
    """Each sentence's tokens, and its bytes."""
    lengths = np.zeros(len(rows), np.int64)
    n_bytes = np.zeros(len(rows), np.int64)
    for number, where, local in by_segment(corpus.bounds, rows):
        chunk = corpus.readers[number].chunk
        lengths[where] = chunk.lengths[local]
        n_bytes[where] = chunk.stops[local] - chunk.starts[local]
    return lengths, n_bytes


def _token_lists(column: AssignedColumn, lengths: Array) -> list[list[Any]]:
    """Each cell as a value for each token. It has none if they are not so many, or are not all that is meant."""
    cells = [cell if type(cell) is list else as_lists(cell) for cell in column.cells]
    return [
        cell if type(cell) is list and len(cell) == length and each.places is None and len(each.by_field) < 2 else []
        for cell, length, each in zip(cells, lengths.tolist(), column.records, strict=True)
    ]
