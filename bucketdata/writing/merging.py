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
from typing import IO, Any, cast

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
from bucketdata.transforms.overlay import Address, Assigned, Link
from bucketdata.transforms.sentence import Sentence
from bucketdata.writing.patches import Patcher
from bucketdata.writing.saving import is_on_batches, kept_in, report_kept_labels
from bucketdata.writing.splicing import write_rows

logger = logging.getLogger(__name__)

PARTS_FORMAT = 2
_UNCHANGED = -1
_CODEC = TaggedJSON()


class PartWriter:
    """Appends an entry to `file` for each sentence, and keeps only their places in memory."""

    def __init__(self, rows: Rows, file: IO[bytes]) -> None:
        self.patcher = Patcher(rows)
        # Whether a written batch may hold the same sentence as another, without knowing what that one was assigned.
        self.has_repeats = False
        self._rows = rows
        self._file = file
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
            member, row = self._rows.place(number)
            corpus = self._rows.members[member].corpus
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
            'slots': sorted({at for at in (*predicted, *(each.address for each in kept)) if isinstance(at, int)}),
            'predicted': sorted(at for at in predicted if isinstance(at, int)),
        }
        text = json.dumps(facts).encode()
        self._file.write(np.asarray(self._places, '<i8').tobytes() + text + len(text).to_bytes(8, 'little'))

    def _append(self, number: int, sentence: Sentence, assigned: Mapping[Address, Assigned]) -> None:
        """The entry answers for these cells. Its patch also shows any others that were assigned."""
        member, row = self._rows.place(number)
        corpus = self._rows.members[member].corpus
        cells, patch = self.patcher.patch(corpus, sentence)
        own = {corpus.cell_key(row, at): each.clock for at, each in assigned.items() if corpus.writes(at)}
        keys = list(cells)
        clocks = list(map(own.get, keys))
        try:
            text = b'' if patch is None else _CODEC.dumps([keys, clocks, list(cells.values())])
        except CacheError:  # The values are not plain data.
            text = _CODEC.dumps([keys, clocks, None])
        self._places.extend((number, self._file.tell(), _UNCHANGED if patch is None else len(patch), len(text)))
        self._file.write((patch or b'') + text)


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
        places = self._places[first:stop].tolist()
        offset, length, n_bytes = places[-1]
        last_patch = self._texts[offset : offset + length]
        # Format 1 has no cells.
        if not n_bytes or (len(places) == 1 and not placeholders):
            return last_patch
        entries = [_CODEC.loads(self._texts[at + size : at + size + n]) for at, size, n in places if n]
        if any(values is None for _, _, values in entries):
            own = {key for keys, clocks, _ in entries for key, clock in zip(keys, clocks, strict=True) if clock}
            if not own.issubset(entries[-1][0]):
                self.unmerged.add(number)
            return last_patch
        merged = dict(placeholders)
        written: NewCells = {}
        precedence: dict[Any, tuple[bool, int]] = {}
        for (keys, clocks, values), is_written in zip(entries, self._is_written[first:stop], strict=False):
            cells = dict(zip(keys, values, strict=True))
            for key, clock in zip(keys, clocks, strict=True):
                if clock is None:
                    continue
                if (is_written, clock) >= precedence.get(key, (False, 0)):
                    precedence[key] = is_written, clock
                    merged[key] = cells[key]
                if is_written and _differ(written.setdefault(key, cells[key]), cells[key]):
                    self.overwritten.add(number)
        if not any(key not in cells or _differ(cells[key], value) for key, value in merged.items()):
            return last_patch
        member, row = self._rows.place(number)
        return self._rows.members[member].corpus.patch_of(row, merged)


def merge(rows: Rows, served: Rows, output: Output, parts: Parts) -> None:
    """Write the file, with one part open at a time. The parts are removed only once it exists."""
    if not parts.exists():
        raise FileNotFoundError(f'{parts.name} holds no parts. Name the folder that the failed writer reported.')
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
        with mmap.mmap(joined.fileno(), 0, access=mmap.ACCESS_READ) as texts:
            entries = _Entries(rows, places, is_written, texts)
            write_rows(rows, output, entries.patch, slots)
    parts.remove()
    if predicted := {slot for facts in all_facts for slot in facts['predicted']}:
        report_kept_labels(rows, served, output, slots, predicted)
    if missing := np.count_nonzero(~np.isin(served.numbers, places[is_written, 0])):
        logger.warning('%s: %d sentence(s) were in no batch that was written.', output.name, missing)
    if entries.overwritten and any(facts['repeats'] for facts in all_facts):
        problem = 'are in several batches, which gave one cell different values. Assign all of a cell in one batch'
        _report(rows, output, entries.overwritten, problem)
    if entries.unmerged:
        problem = 'were written twice with objects that cannot be merged. Assign strings, numbers or lists of them'
        _report(rows, output, entries.unmerged, problem)


def _report(rows: Rows, output: Output, numbers: set[int], problem: str) -> None:
    member, row = rows.place(min(numbers))
    first = rows.members[member].corpus.locate(row)
    logger.warning(
        '%s: only the last write counts for %d sentence(s), from %s. They %s.',
        output.name,
        len(numbers),
        first,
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
