"""One rank's part of a writer's output, and the merging of all parts, cell by cell. See docs/stored-formats.md."""

from __future__ import annotations

import json
import logging
import mmap
import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from operator import itemgetter
from typing import IO, Any, NamedTuple, cast

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.arrays.tensors import as_lists
from bucketdata.building.rows import Rows
from bucketdata.corpus.corpus import NewCells
from bucketdata.errors import CacheError, StateError
from bucketdata.files.outputs import Output
from bucketdata.files.parts import Parts
from bucketdata.support.checksums import may_be_same
from bucketdata.support.tagged_json import TaggedJSON
from bucketdata.transforms.overlay import Address, Assigned, Link, is_cell
from bucketdata.transforms.sentence import Sentence
from bucketdata.writing.gold import Gold, require_blankable
from bucketdata.writing.new_cell import NewCell
from bucketdata.writing.patches import Patcher
from bucketdata.writing.request import Request
from bucketdata.writing.saving import is_on_batches, kept_in
from bucketdata.writing.splicing import write_rows

logger = logging.getLogger(__name__)

PARTS_FORMAT = 2
_UNCHANGED = -1
_CODEC = TaggedJSON()


class PartWriter:
    """Appends an entry to `file` for each sentence, and keeps only their places in memory."""

    def __init__(self, rows: Rows, file: IO[bytes], is_blank: bool) -> None:
        self.patcher = Patcher(rows)
        # Whether a written batch may hold the same sentence as another, without knowing what that one was assigned.
        self.has_repeats = False
        self._rows = rows
        self._file = file
        self._is_blank = is_blank
        self._has_places = False
        # The number, the offset, and the lengths of the patch and of the cells of each entry.
        self._places = array('q')
        # By address, whether each row's prediction has been written.
        self._is_written: dict[Address, Array] = defaultdict(partial(np.zeros, rows.bounds[-1], bool))

    def write(self, number: int, sentence: Sentence) -> None:
        link = cast(Link, sentence.fields)
        link.overlay.settle([link.row])
        predicted = link.overlay.predicted(link.row)
        self._append(number, sentence, predicted)
        for address in predicted:
            self._is_written[address][number] = True

    def end(self, world_size: int) -> None:
        """Add what was assigned and is in no batch that was written, so that the file is the one that `save` gives."""
        n_written = len(self._places) // 4
        predicted = set(filter(self._rows.members[0].corpus.writes, self._is_written))
        if n_written and not predicted and is_on_batches(self._rows):
            raise StateError(
                'Values were assigned, but not to the batches that were written. A cached dataset keeps them on '
                'that batch alone, so write the very batch that you assigned to.'
            )
        kept = kept_in(self._rows)
        unwritten: dict[int, set[Address]] = defaultdict(set)
        for address, numbers, _ in kept:
            for number in numbers[~self._is_written[address][numbers]].tolist():
                unwritten[number].add(address)
        for number, addresses in unwritten.items():
            corpus, row = self._rows.corpus_of(number)
            assigned = corpus.overlay.assigned(row)
            self._append(number, corpus.sentence(row), {address: assigned[address] for address in addresses})
        predicted |= {each.address for each in kept if each.are_predictions}
        facts = {
            'format': PARTS_FORMAT,
            'world_size': world_size,
            'rows': _identity_of(self._rows),
            'places': len(self._places),
            'written': n_written,
            'repeats': self.has_repeats,
            'blank': self._is_blank,
            'in part': self._has_places,
            'slots': sorted({at for at in (*predicted, *(each.address for each in kept)) if isinstance(at, int)}),
            'predicted': sorted(filter(is_cell, predicted), key=str),
        }
        text = json.dumps(facts).encode()
        self._file.write(np.asarray(self._places, '<i8').tobytes() + text + len(text).to_bytes(8, 'little'))

    def _append(self, number: int, sentence: Sentence, assigned: Mapping[Address, Assigned]) -> None:
        """The entry answers for these cells. Its patch also shows any others that were assigned."""
        corpus, row = self._rows.corpus_of(number)
        cells, patch = self.patcher.patch(corpus, sentence)
        own = {corpus.cell_key(row, at): each for at, each in assigned.items() if corpus.writes(at)}
        keys = list(cells)
        clocks = [own[key].clock if key in own else None for key in keys]
        predicted = cast(Link, sentence.fields).overlay.predicted(row)
        edited = {corpus.cell_key(row, at) for at in assigned if at not in predicted}
        places = {key: sorted(each.places) for key, each in own.items() if each.places is not None}
        notes = [[n, places.get(key), key in edited] for n, key in enumerate(keys) if key in places or key in edited]
        self._has_places |= bool(places)
        try:
            text = b'' if patch is None else _CODEC.dumps([keys, clocks, list(cells.values()), *notes])
        except CacheError:  # The values are not plain data.
            text = _CODEC.dumps([keys, clocks, None, *notes])
        self._places.extend((number, self._file.tell(), _UNCHANGED if patch is None else len(patch), len(text)))
        self._file.write((patch or b'') + text)


class _Entry(NamedTuple):
    """`cells` are all that its patch shows, or `None` if they are not plain data. It answers for those in `own`."""

    keys: list[Any]
    cells: NewCells | None
    # By key: what orders the assignments of one cell, and the cell.
    own: dict[Any, tuple[tuple[bool, int], NewCell]]


class _Entries:
    """Those of all the parts, by row. A cell gets the value assigned last, but a written batch's over any other."""

    def __init__(self, rows: Rows, places: Array, is_written: Array, texts: mmap.mmap) -> None:
        order = np.lexsort((is_written, places[:, 0]))
        order = order[places[order, 2] != _UNCHANGED]
        self._rows = rows
        self._places = places[order, 1:]
        self._is_written = is_written[order]
        self._bounds = offsets_of(np.bincount(places[order, 0], minlength=rows.bounds[-1]))
        self._texts = texts
        # The rows in which a written cell was overwritten by another value, and those that could not be merged.
        self.overwritten: set[int] = set()
        self.unmerged: set[int] = set()

    def patch(self, number: int, placeholders: NewCells) -> bytes | None:
        first, stop = self._bounds[number : number + 2].tolist()
        if first == stop:
            return None
        offset, length, n_bytes = self._places[stop - 1].tolist()
        last_patch = self._texts[offset : offset + length]
        # Format 1 has no cells.
        if not n_bytes or (stop - first == 1 and not placeholders):
            return last_patch
        entries = self._entries(number)
        if any(entry.cells is None for entry in entries):
            if not {key for entry in entries for key in entry.own}.issubset(entries[-1].keys):
                self.unmerged.add(number)
            return last_patch
        last = entries[-1].cells or {}
        merged = placeholders | {key: cell.value for key, cell in self._merged(number, entries).items()}
        if not any(key not in last or _differ(last[key], value) for key, value in merged.items()):
            return last_patch
        corpus, row = self._rows.corpus_of(number)
        return corpus.patch_of(row, merged)

    def cells(self, number: int) -> dict[Any, NewCell]:
        entries = self._entries(number)
        if any(entry.cells is None for entry in entries):
            return {key: cell for entry in entries for key, (_, cell) in entry.own.items()}
        return self._merged(number, entries)

    def _entries(self, number: int) -> list[_Entry]:
        span = slice(*self._bounds[number : number + 2].tolist())
        entries = []
        for (at, size, n_bytes), is_written in zip(self._places[span].tolist(), self._is_written[span], strict=True):
            if n_bytes:
                keys, clocks, values, *notes = _CODEC.loads(self._texts[at + size : at + size + n_bytes])
                noted = {n: note for n, *note in notes}
                cells = [NewCell(values[n] if values else None, *noted.get(n, ())) for n in range(len(keys))]
                own = {keys[n]: ((is_written, clock), cells[n]) for n, clock in enumerate(clocks) if clock}
                entries.append(_Entry(keys, None if values is None else dict(zip(keys, values, strict=True)), own))
        return entries

    def _merged(self, number: int, entries: list[_Entry]) -> dict[Any, NewCell]:
        assignments = [(order, key, cell) for entry in entries for key, (order, cell) in entry.own.items()]
        merged: dict[Any, NewCell] = {}
        written: NewCells = {}
        for (is_written, _), key, cell in sorted(assignments, key=itemgetter(0)):
            merged[key] = cell.over(merged[key]) if key in merged else cell
            if is_written and cell.places is None and _differ(written.setdefault(key, cell.value), cell.value):
                self.overwritten.add(number)
        return merged


def merge(request: Request, parts: Parts) -> None:
    """Write the file, with one part open at a time. The parts are removed only once it exists."""
    if not parts.exists():
        raise FileNotFoundError(f'{parts.name} holds no parts. Name the folder that the failed writer reported.')
    rows = request.rows
    output = request.output
    identity = _identity_of(rows)
    all_facts: list[dict[str, Any]] = []
    all_places = []
    with tempfile.TemporaryFile(dir=parts.scratch) as joined:
        while not all_facts or len(all_facts) < all_facts[0]['world_size']:
            rank = len(all_facts)
            start = joined.tell()
            parts.append_to(joined, rank)
            facts, places = _read_end(joined, f'{parts.name}/{rank}')
            if not may_be_same(facts['rows'], identity):
                raise StateError(
                    f'Rank {rank} wrote other data ({facts["rows"]}) than this ({identity}). '
                    'Give every rank the same dataset or view.'
                )
            all_facts.append(facts)
            all_places.append(places + np.array([0, start, 0, 0]))
        joined.flush()
        places = np.concatenate(all_places)
        flags = (np.arange(len(own)) < facts['written'] for own, facts in zip(all_places, all_facts, strict=True))
        is_written = np.concatenate(list(flags))
        slots = {slot for facts in all_facts for slot in facts['slots']}
        predicted = {slot for facts in all_facts for slot in facts['predicted']}
        request = _as_the_parts_ask(request, all_facts)
        with mmap.mmap(joined.fileno(), 0, access=mmap.ACCESS_READ) as texts:
            entries = _Entries(rows, places, is_written, texts)
            gold = Gold(request, slots, predicted, entries.cells, any(facts.get('in part') for facts in all_facts))
            write_rows(request, entries.patch, slots, gold)
    parts.remove()
    gold.report(places[is_written, 0], 'were in no batch that was written')
    if entries.overwritten and any(facts['repeats'] for facts in all_facts):
        problem = 'are in several batches, which gave one cell different values. Assign all of a cell in one batch'
        _report(rows, output, entries.overwritten, problem)
    if entries.unmerged:
        problem = 'were written twice with objects that cannot be merged. Assign strings, numbers or lists of them'
        _report(rows, output, entries.unmerged, problem)


def _as_the_parts_ask(request: Request, all_facts: list[dict[str, Any]]) -> Request:
    if not request.blank and not any(facts.get('blank') for facts in all_facts):
        return request
    if any(facts['format'] == 1 for facts in all_facts):
        raise StateError('These parts are from a release that did not record what was assigned. Leave blank=True out.')
    require_blankable(request)
    return request._replace(blank=True)


def _report(rows: Rows, output: Output, numbers: set[int], problem: str) -> None:
    corpus, row = rows.corpus_of(min(numbers))
    logger.warning(
        '%s: only the last write counts for %d sentence(s), from %s. They %s.',
        output.name,
        len(numbers),
        corpus.locate(row),
        problem,
    )


def _differ(first: Any, second: Any) -> bool:
    return bool(as_lists(first) != as_lists(second))


def _identity_of(rows: Rows) -> str:
    return f'{rows.bounds[-1]} sentences, {rows.checksum()}'


def _read_end(joined: IO[bytes], name: str) -> tuple[dict[str, Any], Array]:
    """The facts and the places of the part that was appended last, as format 2 has them."""
    try:
        joined.seek(-8, os.SEEK_END)
        size = int.from_bytes(joined.read(), 'little')
        joined.seek(-8 - size, os.SEEK_END)
        facts = json.loads(joined.read(size))
        if facts['format'] not in (1, PARTS_FORMAT):
            raise StateError(
                f'{name} has format {facts["format"]}, and this release reads up to {PARTS_FORMAT}. Upgrade bucketdata.'
            )
        joined.seek(-8 - size - 8 * facts['places'], os.SEEK_END)
    except (OSError, OverflowError, KeyError, json.JSONDecodeError, UnicodeError) as error:
        raise StateError(f'{name} is not a whole part of a writer. Run the predictions again.') from error
    places = np.frombuffer(joined.read(), '<i8', facts['places'])
    if facts['format'] == PARTS_FORMAT:
        return facts, places.reshape(-1, 4)
    places = np.pad(places.reshape(-1, 3), ((0, 0), (0, 1)))
    return {**facts, 'written': len(places), 'repeats': False, 'predicted': facts['slots']}, places
