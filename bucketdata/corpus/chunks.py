"""The corpus of a `Format`: chunks of columns, whose sentences are made when they are asked for."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from bucketdata.arrays.interned import cells_of
from bucketdata.arrays.ragged import Array, by_segment, offsets_of
from bucketdata.arrays.tensors import as_lists
from bucketdata.corpus.corpus import Corpus, Excerpt, NewCells
from bucketdata.corpus.own_documents import named_document
from bucketdata.errors import FormatError
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.files.reading import file_signature
from bucketdata.sources.class_labels import agreed_names
from bucketdata.sources.documents import Document, Documents
from bucketdata.sources.format import miscounted
from bucketdata.sources.source import ChunkInfo, Source, adler_of, table_sums
from bucketdata.support.checks import Remarks
from bucketdata.support.checksums import joined_adler, joined_crcs, spelled
from bucketdata.transforms.cells import ChunkSentence
from bucketdata.transforms.chunk_transform import ChunkTransform
from bucketdata.transforms.overlay import Address, Assigned, Link, Overlay, is_cell
from bucketdata.transforms.reader import ChunkReader, overlapping_slots
from bucketdata.transforms.sentence import Sentence, restore
from bucketdata.transforms.transform import field_named, slots_of, slots_read

logger = logging.getLogger(__name__)


class ChunkCorpus(Corpus):
    """Chunk `c` holds the rows from `bounds[c]`. `table_file` is the source, and its signature, if it is one table."""

    transform: ChunkTransform

    def __init__(
        self,
        transform: ChunkTransform,
        source: Source,
        infos: Sequence[ChunkInfo],
        readers: Sequence[ChunkReader],
        is_cached: bool,
    ) -> None:
        super().__init__(transform, source.name, is_cached)
        self.infos = infos
        self.readers = readers
        self.bounds: list[int] = offsets_of([info.n_sentences for info in infos]).tolist()
        column_names = transform._column_names(source.format)
        self.n_slots = len(column_names)
        self._overlapping = overlapping_slots(source.format, column_names)
        self._is_text = source.format._is_text
        is_one_table = not self._is_text and len(source.files) == 1
        self.table_file = (source.files[0], file_signature(source.files[0].path)) if is_one_table else None
        self._documents = Documents(readers)
        self._remarks = Remarks(logger)

    def __len__(self) -> int:
        return self.bounds[-1]

    def place(self, row: int) -> tuple[ChunkReader, int]:
        """A row's chunk, and its row there."""
        number = bisect_right(self.bounds, row) - 1
        return self.readers[number], row - self.bounds[number]

    def read(self, row: int) -> Sentence:
        return ChunkSentence._at(*self.place(row), self._documents)

    def served(self, row: int) -> Sentence:
        return self._with(row, self.overlay.edited(row))

    def values(self, name: str, rows: Array) -> list[Any]:
        slot = slots_of(self.transform).get(name)
        if slot is None or not self._are_columns([slot]):
            return super().values(name, rows)
        pairs = zip(rows.tolist(), self._in_source(slot, rows), strict=True)
        return [self.overlay.shown(row, slot, repeat(cell).__next__) for row, cell in pairs]

    def cells(self, kind: Kind, rows: Array) -> list[tuple[Any, ...]]:
        slots = slots_read(self.transform, kind)
        if not self._are_columns(slots):
            return super().cells(kind, rows)
        return list(zip(*(self._with_edits(slot, rows) for slot in slots), strict=True))

    def snapshot(self, kind: Kind) -> Callable[[int], tuple[Any, ...]]:
        slots = slots_read(self.transform, kind)
        if not self._are_columns(slots):
            return super().snapshot(kind)
        return partial(self._cells_in, [(slot, dict(self.overlay.edits.get(slot, {}))) for slot in slots])

    def addresses_read(self, kind: Kind) -> Collection[Address]:
        slots = slots_read(self.transform, kind)
        return [*slots, *self._overlapping_any(slots), kind.field.name]

    def check_edits(self, fields: Sequence[RawField], rows: Array | None) -> set[int]:
        """Fields that line up in the source must still do so, or in a batch words would get each other's labels."""
        edited = super().check_edits(fields, rows)
        slots = slots_of(self.transform)
        own = (field_named(self.transform, field.name) for field in fields if field.name in slots)
        names = {
            slots[each.name]: each.name for each in own if kind_of(each).has_ids and self.transform._lines_up(each)
        }
        changed = np.array(sorted(edited), np.int64)
        sources = {slot: self._in_source(slot, changed) for slot in sorted(names) if edited and slot < self.n_slots}
        for number, row in enumerate(changed.tolist()):
            # By length in the source, the first field that has it and its length now.
            firsts: dict[int, tuple[str, int]] = {}
            for slot, cells in sources.items():
                edit = self.overlay.edits.get(slot, {}).get(row)
                value = as_lists(edit.value) if edit else cells[number]
                if type(cells[number]) in (tuple, list) and type(value) in (tuple, list):
                    first, length = firsts.setdefault(len(cells[number]), (names[slot], len(value)))
                    if len(value) != length:
                        problem = miscounted(len(value), length)
                        raise FormatError(f'{self.locate(row)}: beside {first!r}, field {names[slot]!r} {problem}')
        return edited

    def column_key(self, slot: int) -> Any:
        return sorted({self.transform._column_names(info.origin.format)[slot] for info in self.infos})

    def class_names(self, slot: int) -> list[str] | None:
        if slot >= self.n_slots or self._is_text:
            return None
        firsts = (self.readers[info.number] for info in self.infos if info.first_in_file == 0)
        return agreed_names((reader.class_names for reader in firsts), self.readers[0].names[slot])

    def raw_lengths(self) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *(reader.chunk.lengths for reader in self.readers)])

    def documents(self, rows: Array) -> list[Document]:
        numbers = np.zeros(len(rows), np.int64)
        for number, where, local in by_segment(self.bounds, rows):
            numbers[where] = self._documents.of_chunk(number)[local]
        documents = self._documents.numbered(numbers.tolist())
        if 'document' in slots_of(self.transform):
            return [Document(own.key, mark) for own, (_, mark) in zip(super().documents(rows), documents, strict=True)]
        assigned = self.overlay.edits.get('document', {}) | self.overlay.predictions.get('document', {})
        for position, row in enumerate(rows.tolist()) if assigned else ():
            if row in assigned:
                value = assigned[row].value
                # Beside sentences that keep their documents' numbers, a number is one of those.
                is_ours = type(value) is int and len(assigned) < len(self)
                documents[position] = self._documents.numbered([value])[0] if is_ours else named_document(value)
        return documents

    def neighbourhoods(self) -> list[Any]:
        has_documents = 'document' in slots_of(self.transform) or 'document' in self.overlay.addresses()
        if self.transform._has_records and not has_documents and len(self) > len({i.origin.file for i in self.infos}):
            self._remarks.say(
                f'{self.name}: context= takes all the records of a file for one document, so a record gets the text '
                "of its neighbours. To part them, bind RawField('document') to the key that names their documents."
            )
        return super().neighbourhoods()

    def locate(self, row: int, token: int | None = None) -> str:
        reader, local = self.place(row)
        lines = () if token is None else reader.format.token_lines(reader.text(local))[token:]
        return reader.locate(local, lines[0] if lines else 0)

    def checksum(self) -> str:
        if self._is_text:
            return spelled(joined_adler(info.adler or adler_of(self.readers[info.number].chunk) for info in self.infos))
        for info in self.infos:
            if info.sums is None:
                info.sums = table_sums(info.origin.format, self.readers[info.number].chunk)
        return spelled(joined_adler([]), joined_crcs(info.sums or {} for info in self.infos))

    def writes(self, address: Address) -> bool:
        return is_cell(address)

    def has_labels(self, slot: int, rows: Array) -> bool:
        shares = by_segment(self.bounds, rows) if slot < self.n_slots else ()
        return any(self.readers[number].has_labels(slot, local) for number, _, local in shares)

    def excerpt(self, row: int) -> Excerpt:
        reader, local = self.place(row)
        spaces = reader.spaces(local) if reader.info.is_plain else None
        return Excerpt(reader.format, reader.text(local), reader.names, spaces)

    def may_be_plain(self) -> bool:
        return any(info.is_plain for info in self.infos)

    def patch(self, row: int, sentence: Sentence, assigned: Mapping[Address, Any]) -> tuple[NewCells, bytes | None]:
        if not assigned:
            return {}, None
        reader, local = self.place(row)
        cells, patch = reader.writable(local, assigned)
        return cells, patch.encode()

    def cell_key(self, row: int, address: Address) -> Any:
        return self.place(row)[0].name_of(address)

    def patch_of(self, row: int, cells: NewCells) -> bytes:
        reader, local = self.place(row)
        return reader.format._sentence_patch(reader.chunk, local, cells).encode()

    def _linked(self, link: Link) -> Sentence:
        sentence = ChunkSentence._at(*self.place(link.row), self._documents, link)
        for address, each in link.overlay.assigned(link.row).items():
            if not is_cell(address):
                restore(sentence, address, each.value)
        return sentence

    def _watch(self, sentence: Sentence, overlay: Overlay, row: int) -> None:
        """A cell is watched only once it is read."""

    def _are_columns(self, slots: Sequence[int]) -> bool:
        """Whether these slots' cells are those of their own columns, with whatever was assigned to them."""
        if max(slots) >= self.n_slots:
            return False
        others = self._overlapping_any(slots)
        return not others or self.overlay.addresses().isdisjoint(others)

    def _overlapping_any(self, slots: Sequence[int]) -> list[Address]:
        return [address for slot in slots if slot < self.n_slots for address in self._overlapping[slot]]

    def _in_source(self, slot: int, rows: Array) -> list[Any]:
        values = np.empty(len(rows), object)
        for number, where, local in by_segment(self.bounds, rows):
            reader = self.readers[number]
            column = reader.column(slot)
            cells = cells_of(column, local) if column else (reader.cell(row, slot) for row in local.tolist())
            values[where] = np.fromiter(cells, object, len(where))
        return values.tolist()

    def _with_edits(self, slot: int, rows: Array) -> list[Any]:
        edits = self.overlay.edits.get(slot, {})
        pairs = zip(rows.tolist(), self._in_source(slot, rows), strict=True)
        return [edits[row].value if row in edits else cell for row, cell in pairs]

    def _cells_in(self, edits: Sequence[tuple[int, Mapping[int, Assigned]]], row: int) -> tuple[Any, ...]:
        reader, local = self.place(row)
        return tuple(by_row[row].value if row in by_row else reader.cell(local, slot) for slot, by_row in edits)
