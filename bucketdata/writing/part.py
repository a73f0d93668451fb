"""One rank's part of a writer's output: how it is written, and read back. See docs/stored-formats.md."""

import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import IO, Any, NamedTuple, cast

import numpy as np

from bucketdata.arrays.ragged import Array, offsets_of
from bucketdata.building.rows import Rows
from bucketdata.errors import CacheError, StateError
from bucketdata.support.tagged_json import TaggedJSON
from bucketdata.transforms.overlay import Address, Assigned, Link, Overlay, is_cell
from bucketdata.transforms.sentence import Sentence
from bucketdata.writing.columns import PlainColumn
from bucketdata.writing.patches import Patcher
from bucketdata.writing.saving import is_on_batches, kept_in

PARTS_FORMAT = 3
CODEC = TaggedJSON()
# The size of the patch of a sentence that has none.
NO_PATCH = -1
# A sentence's patch, and then the JSON of its cells.
ENTRY = np.dtype([(name, '<i8') for name in ('number', 'offset', 'size', 'json_size')])
# One cell of a `NewColumn`.
PLAIN_CELL = np.dtype([(name, '<i8') for name in ('number', 'offset', 'size', 'position', 'clock', 'origin')])
# Its origins: a batch that was written, or else a prediction or an edit that the corpus kept.
WRITTEN, PREDICTED, EDITED = range(3)


class Part(NamedTuple):
    facts: dict[str, Any]
    entries: Array
    plain_cells: Array


class PartWriter:
    """Appends to `file` what was assigned, and keeps only its places in memory."""

    def __init__(self, rows: Rows, file: IO[bytes], is_blank: bool) -> None:
        self.patcher = Patcher(rows)
        # Whether a written batch may hold the same sentence as another, without knowing what that one was assigned.
        self.has_repeats = False
        self._rows = rows
        self._file = file
        self._is_blank = is_blank
        self._has_places = False
        # The bytes of each `ENTRY`, and of each `PLAIN_CELL`.
        self._entries = bytearray()
        self._plain_cells = bytearray()
        # By address, whether each row's prediction has been written.
        self._is_written: dict[Address, Array] = defaultdict(partial(np.zeros, rows.bounds[-1], bool))

    def write(self, overlay: Overlay, start: int, rows: Array, sentences: Sequence[Sentence] = ()) -> None:
        """Add the predictions in `overlay` for these rows of the corpus that begins at number `start`.

        Sentences that hold their own values must be given.
        """
        numbers = rows + start
        corpus, _ = self._rows.corpus_of(start)
        columns, others = self.patcher.plain(corpus, overlay, rows)
        for column in columns:
            if not column.are_edits:
                own = numbers[column.new.where]
                self._append_plain(column, own, WRITTEN, np.ones(len(own), bool))
                self._is_written[column.address][own] = True
        for place, row in zip(others.tolist(), rows[others].tolist(), strict=True):
            sentence = sentences[place] if sentences else corpus.sentence(row, overlay)
            overlay.settle([row])
            predicted = overlay.predicted(row)
            self._append(start + row, sentence, predicted)
            for address in predicted:
                self._is_written[address][start + row] = True
        unpatched = np.zeros(len(rows) - len(others), ENTRY)
        unpatched['number'] = np.delete(numbers, others)
        unpatched['size'] = NO_PATCH
        self._entries += unpatched.tobytes()

    def end(self, world_size: int) -> None:
        """Add what was assigned and is in no batch that was written, so that the file is the one that `save` gives."""
        n_written = len(self._entries) // ENTRY.itemsize
        predicted = set(filter(self._rows.members[0].corpus.writes, self._is_written))
        if n_written and not predicted and is_on_batches(self._rows):
            raise StateError(
                'Values were assigned, but not to the batches that were written. A cached dataset keeps them on '
                'that batch alone, so write the very batch that you assigned to.'
            )
        kept = kept_in(self._rows)
        if kept:
            unwritten = [numbers[~self._is_written[address][numbers]] for address, numbers, _ in kept]
            self._append_kept(np.flatnonzero(np.bincount(np.concatenate(unwritten))))
        predicted |= {each.address for each in kept if each.are_predictions}
        facts = {
            'format': PARTS_FORMAT,
            'world_size': world_size,
            'rows': identity_of(self._rows),
            'places': len(self._entries) // 8,
            'plain cells': len(self._plain_cells) // PLAIN_CELL.itemsize,
            'written': n_written,
            'repeats': self.has_repeats,
            'blank': self._is_blank,
            'in part': self._has_places,
            'slots': sorted({at for at in (*predicted, *(each.address for each in kept)) if isinstance(at, int)}),
            'predicted': sorted(filter(is_cell, predicted), key=str),
        }
        text = json.dumps(facts).encode()
        self._file.write(self._plain_cells)
        self._file.write(self._entries + text + len(text).to_bytes(8, 'little'))

    def _append_kept(self, all_numbers: Array) -> None:
        """Add the unwritten cells that the corpora keep for these sentences."""
        for member, where, rows in Rows(self._rows.members, all_numbers).by_member():
            corpus = member.corpus
            numbers = all_numbers[where]
            columns, others = self.patcher.plain(corpus, corpus.overlay, rows)
            for column in columns:
                own = numbers[column.new.where]
                origin = EDITED if column.are_edits else PREDICTED
                self._append_plain(column, own, origin, ~self._is_written[column.address][own])
            for number, row in zip(numbers[others].tolist(), rows[others].tolist(), strict=True):
                assigned = corpus.overlay.assigned(row)
                addresses = (at for at in filter(corpus.writes, assigned) if not self._is_written[at][number])
                self._append(number, corpus.sentence(row), {at: assigned[at] for at in addresses})

    def _append_plain(self, column: PlainColumn, numbers: Array, origin: int, is_wanted: Array) -> None:
        cells = list(compress(column.new.cells, is_wanted.tolist()))
        table = np.empty(len(cells), PLAIN_CELL)
        table['number'] = numbers[is_wanted]
        table['size'] = list(map(len, cells))
        table['offset'] = offsets_of(table['size'])[:-1] + self._file.tell()
        table['position'] = column.new.position
        table['clock'] = np.array(column.clocks)[is_wanted]
        table['origin'] = origin
        self._plain_cells += table.tobytes()
        self._file.write(b''.join(cells))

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
            text = b'' if patch is None else CODEC.dumps([keys, clocks, list(cells.values()), *notes])
        except CacheError:  # The values are not plain data.
            text = CODEC.dumps([keys, clocks, None, *notes])
        entry = number, self._file.tell(), NO_PATCH if patch is None else len(patch), len(text)
        self._entries += np.array(entry, ENTRY).tobytes()
        self._file.write((patch or b'') + text)


def identity_of(rows: Rows) -> str:
    return f'{rows.bounds[-1]} sentences, {rows.checksum()}'


def read_last_part(joined: IO[bytes], start: int, name: str) -> Part:
    """The part that runs from `start` to the file's end, in today's format, with its offsets counted in this file."""
    try:
        joined.seek(-8, os.SEEK_END)
        size = int.from_bytes(joined.read(), 'little')
        joined.seek(-8 - size, os.SEEK_END)
        facts = json.loads(joined.read(size))
        if facts['format'] not in range(1, PARTS_FORMAT + 1):
            raise StateError(
                f'{name} has format {facts["format"]}, and this release reads up to {PARTS_FORMAT}. Upgrade bucketdata.'
            )
        plain_size = facts.get('plain cells', 0) * PLAIN_CELL.itemsize
        joined.seek(-8 - size - 8 * facts['places'] - plain_size, os.SEEK_END)
    except (OSError, OverflowError, KeyError, json.JSONDecodeError, UnicodeError) as error:
        raise StateError(f'{name} is not a whole part of a writer. Run the predictions again.') from error
    plain_cells = np.frombuffer(joined.read(plain_size), PLAIN_CELL).copy()
    places = np.frombuffer(joined.read(), '<i8', facts['places'])
    if facts['format'] == 1:
        places = np.pad(places.reshape(-1, 3), ((0, 0), (0, 1)))
        facts |= {'written': len(places), 'repeats': False, 'predicted': facts['slots']}
    entries = places.flatten().view(ENTRY)
    entries['offset'] += start
    plain_cells['offset'] += start
    return Part(facts, entries, plain_cells)
