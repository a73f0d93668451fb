"""`Corpus`: read-only text by row, and beside it an overlay of edits. It knows nothing of ids."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from bucketdata.arrays.interned import cells_of
from bucketdata.arrays.ragged import Array, by_segment, offsets_of
from bucketdata.building.column_tasks import ChunkRows, ColumnJob
from bucketdata.errors import FormatError
from bucketdata.fields.field import RawField
from bucketdata.files.reading import file_signature
from bucketdata.formats.tree.format import BracketsFormat
from bucketdata.sources.class_labels import agreed_names
from bucketdata.sources.format import TableFormat, as_lists
from bucketdata.sources.places import Documents
from bucketdata.sources.source import ChunkInfo, Source, adler_of
from bucketdata.support.parallel import Workers
from bucketdata.transforms.cells import Cells, ChunkReader, DetachedSentence, copied_class_names
from bucketdata.transforms.chunk_transform import ChunkTransform, column_names
from bucketdata.transforms.edits import Edits, RowFields
from bucketdata.transforms.sentence import Sentence, raw_length, set_slot
from bucketdata.transforms.transform import Transform, slots_of


class Corpus:
    """Sentences by row. In memory, where predictions are kept, a row always gives the same object.

    This class holds all of its `sentences` as objects. A subclass may `read` each when it is first asked for.
    """

    def __init__(self, transform: Transform, name: str, edits: Edits) -> None:
        self.transform, self.name, self.edits = transform, name, edits
        self.sentences: dict[int, Sentence] = {}
        # The user's own classes among the sentences.
        self.classes: list[type[Sentence]] = []
        self._adler = 1

    def __len__(self) -> int:
        return len(self.sentences)

    def __getstate__(self) -> dict[str, Any]:
        # Pickled alone, a sentence leaves its corpus. Here it must stay attached.
        return {**vars(self), 'sentences': {row: (type(each), vars(each)) for row, each in self.sentences.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, sentences={})
        for row, (kind, attributes) in state['sentences'].items():
            self.sentences[row] = object.__new__(kind)
            object.__setattr__(self.sentences[row], '__dict__', attributes)

    def sentence(self, row: int) -> Sentence:
        sentence = self.sentences.get(row)
        if sentence is None:
            sentence = self.attach(self.edited(row, self.edits.by_row.get(row, {})), row)
            if isinstance(sentence.values, Cells):
                sentence.values.home = sentence.fields  # type: ignore[assignment]
        return sentence

    def read(self, row: int) -> Sentence:
        """A new sentence, as it is in the source."""
        raise IndexError(row)

    def edited(self, row: int, assigned: dict[int | str, Any]) -> Sentence:
        """A new sentence with these assignments, which is not attached to the corpus."""
        sentence = self.read(row)
        for key, value in assigned.items():
            if isinstance(key, str):
                setattr(sentence, key, list(value) if key == 'values' else value)
            else:
                set_slot(sentence, key, value)
        return sentence

    def attach(self, sentence: Sentence, row: int) -> Sentence:
        vars(sentence)['fields'] = RowFields(self.edits, row)
        return self.sentences.setdefault(row, sentence) if self.edits.keeps_predictions else sentence

    def may_differ(self, row: int) -> bool:
        """Whether a row may have been assigned to, or changed in place."""
        return row in self.sentences or row in self.edits.by_row

    def is_edited(self, name: str) -> bool:
        return self.edits.version(slots_of(self.transform)[name]) > 0

    def require_one_value(self, row: int, by_field: Mapping[str, Any]) -> None:
        """Refuse different values for the fields of one column, of which only the last would count."""
        if len(by_field) < 2:
            return
        slots, first_in = slots_of(self.transform), dict[int, str]()
        for name in filter(slots.__contains__, by_field):
            other = first_in.setdefault(slots[name], name)
            if other != name and as_lists(by_field[name]) != as_lists(by_field[other]):
                raise FormatError(
                    f'{self.locate(row)}: {other!r} and {name!r} share a column, and were assigned different values. '
                    "Join them into the column's one value, and assign that to both."
                )

    def values(self, name: str, rows: Array) -> list[Any]:
        """A field's raw values, with the edits."""
        return [getattr(self.sentence(row), name) for row in rows.tolist()]

    def snapshot(self, name: str) -> Callable[[int], Any]:
        """A function from a row to a field's raw value, which later assignments do not affect."""
        return partial(self._value_with, name, {row: dict(assigned) for row, assigned in self.edits.by_row.items()})

    def column_job(self, name: str, rows: Array | None, workers: Workers) -> ColumnJob | None:
        """The work on a field's text column for some ascending rows, or for all, if it has such a column."""
        return None

    def column_key(self, name: str) -> Any:
        """What a field reads, for the key of its layers."""
        return slots_of(self.transform)[name]

    def holds_trees(self, name: str) -> bool:
        """Whether a field's column is one of trees, each of which is parsed when it is asked for."""
        return False

    def class_names(self, name: str) -> list[str] | None:
        """What a field's column calls the numbers in it, if it is a Hugging Face `ClassLabel`."""
        first = self.sentence(0) if len(self) else None
        return (
            copied_class_names(first, slots_of(self.transform)[name]) if isinstance(first, DetachedSentence) else None
        )

    def check(self, field: RawField, rows: Array | None, workers: Workers) -> list[str]:
        """Raise `FormatError` for a cell that the field cannot read. Returns what the user should be told."""
        return []

    def overrides(self, hook: str) -> bool:
        """Whether a class of these sentences has its own version of a method of `Sentence`."""
        return any(getattr(kind, hook) is not getattr(Sentence, hook) for kind in self.classes)

    def raw_lengths(self) -> Array:
        """Each sentence's number of tokens."""
        return np.array(list(map(raw_length, self.sentences.values())), np.int64)

    def documents(self, rows: Array) -> list[Any]:
        """What tells each row's document from the others of this corpus."""
        try:
            return [self.sentence(row).document for row in rows.tolist()]
        except AttributeError as error:
            raise ValueError(
                f'The sentences of {self.name} do not say which document they are in. Set sentence.document in your '
                'load or, if it passes on the sentences of a built-in format, rebuild its cache with binarize=True.'
            ) from error

    def locate(self, row: int, token: int | None = None) -> str:
        """The place that an error names."""
        return f'{self.name}: sentence {row}'

    def checksum(self) -> str:
        """Tells this corpus from another, alike in memory and cached. Loader states store it."""
        return f'{self._adler:08x}'

    def patch(self, sentence: Sentence) -> bytes | None:
        """A sentence's output, or `None` if it is as in the source."""
        return str(sentence).encode()

    def _value_with(self, name: str, by_row: dict[int, dict[int | str, Any]], row: int) -> Any:
        return getattr(self.edited(row, by_row.get(row, {})), name)


class ChunkCorpus(Corpus):
    """Chunk `c` holds the rows from `bounds[c]`. `table_file` is the source, and its signature, if it is one table."""

    transform: ChunkTransform

    def __init__(
        self,
        transform: ChunkTransform,
        source: Source,
        infos: Sequence[ChunkInfo],
        readers: Sequence[ChunkReader],
        keeps_predictions: bool,
    ) -> None:
        super().__init__(transform, source.name, Edits(keeps_predictions, attributes_count=False))
        self.infos, self.readers, self._documents = infos, readers, Documents(readers)
        self.bounds: list[int] = offsets_of([info.n_sentences for info in infos]).tolist()
        self.is_table = isinstance(source.format, TableFormat)
        is_one_table = self.is_table and len(source.files) == 1
        self.table_file = (source.files[0], file_signature(source.files[0].path)) if is_one_table else None
        self._n_slots = len(column_names(transform, source.format))

    def __len__(self) -> int:
        return self.bounds[-1]

    def place(self, row: int) -> tuple[ChunkReader, int]:
        """A row's chunk, and its row there."""
        number = bisect_right(self.bounds, row) - 1
        return self.readers[number], row - self.bounds[number]

    def read(self, row: int) -> Sentence:
        reader, local = self.place(row)
        return reader.sentence(local, self._documents)

    def values(self, name: str, rows: Array) -> list[Any]:
        slot, values = slots_of(self.transform)[name], np.empty(len(rows), object)
        if slot >= self._n_slots:
            return super().values(name, rows)
        for number, where, local in by_segment(self.bounds, rows):
            reader = self.readers[number]
            column = reader.column(slot)
            cells = cells_of(column, local) if column else (reader.cell(row, slot) for row in local.tolist())
            values[where] = np.fromiter(cells, object, len(where))
        pairs = zip(rows.tolist(), values.tolist(), strict=True)
        return [self.sentence(row).values.current(slot, cell) if self.may_differ(row) else cell for row, cell in pairs]

    def snapshot(self, name: str) -> Callable[[int], Any]:
        slot = slots_of(self.transform)[name]
        if slot >= self._n_slots:
            return super().snapshot(name)
        return partial(
            self._cell, slot, {row: edits[slot] for row, edits in self.edits.by_row.items() if slot in edits}
        )

    def column_job(self, name: str, rows: Array | None, workers: Workers) -> ColumnJob | None:
        slot = slots_of(self.transform)[name]
        return ColumnJob(self.readers, slot, self._chunk_rows(slot, rows), workers) if slot < self._n_slots else None

    def column_key(self, name: str) -> Any:
        slot = slots_of(self.transform)[name]
        return sorted({column_names(self.transform, info.origin.format)[slot] for info in self.infos})

    def holds_trees(self, name: str) -> bool:
        is_read = slots_of(self.transform)[name] < self._n_slots
        return is_read and isinstance(self.infos[0].origin.format, BracketsFormat) and self.column_key(name) == ['TREE']

    def class_names(self, name: str) -> list[str] | None:
        slot = slots_of(self.transform)[name]
        if slot >= self._n_slots or not self.is_table:
            return None
        firsts = (self.readers[info.number] for info in self.infos if info.first_in_file == 0)
        return agreed_names((reader.class_names for reader in firsts), self.readers[0].names[slot])

    def check(self, field: RawField, rows: Array | None, workers: Workers) -> list[str]:
        slot = slots_of(self.transform)[field.name]
        if slot >= self._n_slots or self.is_edited(field.name):
            return []
        chunks, checks = self._chunk_rows(slot, rows), self.transform.checks_for(field)
        for number, format, name, _, _ in chunks:
            names = format.column_names()
            if names is not None and name not in names and self.readers[number].column(slot) is None:
                raise FormatError(
                    f'{self.readers[number].locate(0)}: field {field.name!r} reads a column that is not there: {name} '
                    f'is not among {" ".join(names)}. To predict that column, call transform.eval() first.'
                )
        losses = ColumnJob(self.readers, slot, chunks, workers).check(checks) if checks else {}
        return [f'left out {count} {what}.' for what, count in losses.items()]

    def raw_lengths(self) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *(reader.chunk.lengths for reader in self.readers)])

    def documents(self, rows: Array) -> list[Any]:
        if 'document' in slots_of(self.transform):
            return self.values('document', rows)
        found = np.empty(len(rows), object)
        for number, where, local in by_segment(self.bounds, rows):
            found[where] = self._documents.of_chunk(number)[local]
        pairs = zip(rows.tolist(), found.tolist(), strict=True)
        return [self.edits.by_row.get(row, {}).get('document', document) for row, document in pairs]

    def locate(self, row: int, token: int | None = None) -> str:
        reader, local = self.place(row)
        lines = () if token is None else reader.format.token_lines(reader.text(local))[token:]
        return reader.locate(local, lines[0] if lines else 0)

    def checksum(self) -> str:
        """The Adler-32 of all the text. Unlike a hash, it can be put together from those of the chunks.

        Tables all give the same value.
        """
        low, high = 1, 0
        for number, info in enumerate([] if self.is_table else self.infos):
            adler, size = info.adler or adler_of(self.readers[number].chunk)
            low, high = (low + (adler & 0xFFFF) - 1) % 65521, (high + (adler >> 16) + size * (low - 1)) % 65521
        return f'{high << 16 | low:08x}'

    def patch(self, sentence: Sentence) -> bytes | None:
        """A table's patch is a JSON object of the new cells alone."""
        cells: Cells = sentence.values
        if edits := cells.edits():
            return cells.reader.render(
                cells.row, edits, '{}' if self.is_table else cells.reader.text(cells.row)
            ).encode()
        return None

    def _cell(self, slot: int, assigned: dict[int, Any], row: int) -> Any:
        reader, local = self.place(row)
        return assigned[row] if row in assigned else reader.cell(local, slot)

    def _chunk_rows(self, slot: int, rows: Array | None) -> list[ChunkRows]:
        """The chunks that hold any of these rows, each with its own of them."""
        found: list[tuple[ChunkInfo, Array | None, int]]
        if rows is None:
            found = [(info, None, info.n_sentences) for info in self.infos if info.n_sentences]
        else:
            found = [(self.infos[number], local, len(local)) for number, _, local in by_segment(self.bounds, rows)]
        return [
            ChunkRows(
                info.number, info.origin.format, column_names(self.transform, info.origin.format)[slot], local, count
            )
            for info, local, count in found
        ]
