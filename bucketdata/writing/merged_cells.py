"""What all ranks' parts say of each sentence, merged cell by cell."""

import mmap
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple, cast

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of, spread
from bucketdata.arrays.tensors import as_lists
from bucketdata.building.rows import Rows
from bucketdata.corpus.corpus import Excerpt, NewCells
from bucketdata.sources.format import as_strings
from bucketdata.sources.new_columns import NewColumn
from bucketdata.writing.new_cell import NewCell
from bucketdata.writing.part import CODEC, EDITED, NO_PATCH, WRITTEN, Part


class _Assignment(NamedTuple):
    # Whether it was in a written batch, and its clock.
    order: tuple[bool, int]
    key: Any
    cell: NewCell
    is_plain: bool = False


class _Entry(NamedTuple):
    """`cells` are all that its patch shows, or `None` if they are not plain data. It answers for those in `own`."""

    keys: list[Any]
    cells: NewCells | None
    own: list[_Assignment]


class MergedCells:
    """A cell gets the value that was assigned last, but a written batch's over any other."""

    def __init__(self, rows: Rows, parts: Sequence[Part], texts: mmap.mmap) -> None:
        self._rows = rows
        self._texts = texts

        entries = np.concatenate([part.entries for part in parts])
        is_written = np.concatenate([np.arange(len(part.entries)) < part.facts['written'] for part in parts])
        # The numbers of the sentences in the batches that were written.
        self.written = entries['number'][is_written]
        order = np.flatnonzero(entries['size'] != NO_PATCH)
        order = order[np.lexsort((is_written[order], entries['number'][order]))]
        self._entries = entries[order]
        self._is_written = is_written[order]
        self._entry_bounds = self._bounds_of(self._entries)

        plain = np.concatenate([part.plain_cells for part in parts])
        plain = plain[np.lexsort((plain['clock'], plain['origin'] == WRITTEN, plain['position'], plain['number']))]
        self._plain = plain
        self._plain_bounds = self._bounds_of(plain)
        self._is_last = (np.diff(plain['number'], append=-1) != 0) | (np.diff(plain['position'], append=-1) != 0)

        # The rows in which a written cell was overwritten by another value, and those that could not be merged.
        self.overwritten = self._overwritten_in_plain()
        self.unmerged: set[int] = set()

    def columns(self, numbers: Array) -> list[NewColumn]:
        """The new cells of those of these sentences that have only plain ones."""
        firsts = self._plain_bounds[numbers]
        has_no_entry = self._entry_bounds[numbers] == self._entry_bounds[numbers + 1]
        counts = (self._plain_bounds[numbers + 1] - firsts) * has_no_entry
        places = spread(firsts, counts)
        is_last = self._is_last[places]
        where = np.repeat(np.arange(len(numbers)), counts)[is_last]
        plain = self._plain[places[is_last]]
        columns = []
        for position in np.flatnonzero(np.bincount(plain['position'])).tolist():
            is_own = plain['position'] == position
            columns.append(NewColumn(position, where[is_own], self._bytes_of(plain[is_own])))
        return columns

    def patch(self, number: int, placeholders: NewCells) -> bytes | None:
        corpus, row = self._rows.corpus_of(number)
        first, stop = self._entry_bounds[number : number + 2].tolist()
        plain = self._plain_of(number)
        if first == stop:
            return corpus.patch_of(row, placeholders | _values(self._merged(number, plain))) if plain else None
        _, offset, size, json_size = self._entries[stop - 1].tolist()
        last_patch = self._texts[offset : offset + size]
        # Format 1 has no cells.
        if not json_size or (stop - first == 1 and not placeholders and not plain):
            return last_patch
        entries = self._entries_of(number)
        assignments = [*(each for entry in entries for each in entry.own), *plain]
        if any(entry.cells is None for entry in entries):
            return self._over_last_patch(number, last_patch, entries[-1], assignments)
        last = entries[-1].cells or {}
        merged = placeholders | _values(self._merged(number, assignments))
        if not any(key not in last or _differ(last[key], value) for key, value in merged.items()):
            return last_patch
        return corpus.patch_of(row, merged)

    def cells(self, number: int) -> dict[Any, NewCell]:
        entries = self._entries_of(number)
        assignments = [*(each for entry in entries for each in entry.own), *self._plain_of(number)]
        if any(entry.cells is None for entry in entries):
            return {each.key: each.cell for each in sorted(assignments, key=itemgetter(0))}
        return self._merged(number, assignments)

    def _bounds_of(self, table: Array) -> Array:
        """Where each sentence's rows start in a table that is sorted by number."""
        return offsets_of(np.bincount(table['number'], minlength=self._rows.bounds[-1]))

    def _bytes_of(self, plain: Array) -> list[bytes]:
        spans = zip(plain['offset'].tolist(), plain['size'].tolist(), strict=True)
        return [self._texts[offset : offset + size] for offset, size in spans]

    def _overwritten_in_plain(self) -> set[int]:
        # A cell's written values come last, so what follows one of them was written too.
        earlier = np.flatnonzero(~self._is_last & (self._plain['origin'] == WRITTEN))
        pairs = zip(self._bytes_of(self._plain[earlier]), self._bytes_of(self._plain[earlier + 1]), strict=True)
        return set(self._plain['number'][earlier][[before != after for before, after in pairs]].tolist())

    def _plain_of(self, number: int) -> list[_Assignment]:
        first, stop = self._plain_bounds[number : number + 2].tolist()
        assignments = []
        for _, offset, size, position, clock, origin in self._plain[first:stop].tolist() if first < stop else ():
            name = (self._excerpt(number).format.column_names() or ())[position]
            cell = NewCell(self._texts[offset : offset + size].decode().split('\t'), is_edit=origin == EDITED)
            assignments.append(_Assignment((origin == WRITTEN, clock), name, cell, is_plain=True))
        return assignments

    def _entries_of(self, number: int) -> list[_Entry]:
        span = slice(*self._entry_bounds[number : number + 2].tolist())
        entries = []
        for entry, is_written in zip(self._entries[span].tolist(), self._is_written[span].tolist(), strict=True):
            _, offset, size, json_size = entry
            if json_size:
                keys, clocks, values, *notes = CODEC.loads(self._texts[offset + size : offset + size + json_size])
                noted = {n: note for n, *note in notes}
                cells = [NewCell(values[n] if values else None, *noted.get(n, ())) for n in range(len(keys))]
                own = [_Assignment((is_written, clock), keys[n], cells[n]) for n, clock in enumerate(clocks) if clock]
                entries.append(_Entry(keys, None if values is None else dict(zip(keys, values, strict=True)), own))
        return entries

    def _merged(self, number: int, assignments: Sequence[_Assignment]) -> dict[Any, NewCell]:
        # A plain cell has forgotten which of its values were numbers.
        as_text = {each.key for each in assignments if each.is_plain}
        merged: dict[Any, NewCell] = {}
        written: NewCells = {}
        for (is_written, _), key, cell, _ in sorted(assignments, key=itemgetter(0)):
            merged[key] = cell.over(merged[key]) if key in merged else cell
            if is_written and cell.places is None:
                value = as_strings(cell.value) if key in as_text else cell.value
                if _differ(written.setdefault(key, value), value):
                    self.overwritten.add(number)
        return merged

    def _over_last_patch(self, number: int, patch: bytes, last: _Entry, assignments: Sequence[_Assignment]) -> bytes:
        """Objects that are not plain data are known only by their patches, so other cells go into the last of those."""
        if not {each.key for each in assignments if not each.is_plain}.issubset(last.keys):
            self.unmerged.add(number)
        latest = {each.key: each for each in sorted(assignments, key=itemgetter(0))}
        plain = {key: each.cell.value for key, each in latest.items() if each.is_plain}
        return self._excerpt(number).format.render(patch.decode(), plain).encode() if plain else patch

    def _excerpt(self, number: int) -> Excerpt:
        corpus, row = self._rows.corpus_of(number)
        return cast(Excerpt, corpus.excerpt(row))


def _values(cells: dict[Any, NewCell]) -> NewCells:
    return {key: cell.value for key, cell in cells.items()}


def _differ(first: Any, second: Any) -> bool:
    return bool(as_lists(first) != as_lists(second))
