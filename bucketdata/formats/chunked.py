"""The corpus of a built-in format: parsed chunks, in memory or mapped from a cache."""

from __future__ import annotations

import logging
import shutil
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from bucketdata.cache.digests import signature
from bucketdata.columns.arrays import Array, offsets_of
from bucketdata.columns.text import Interned
from bucketdata.errors import FormatError
from bucketdata.fields.field import RawField
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.chunk_info import FAULTS_SHOWN, ChunkInfo, LineCounter, adler_of
from bucketdata.formats.corpus import Corpus, Patches
from bucketdata.formats.reader import READERS, Reader, Stretch
from bucketdata.formats.sentence import Sentence
from bucketdata.formats.sources import Source
from bucketdata.formats.views import Cells, RowSentence
from bucketdata.streams import content_suffix, open_decompressed

if TYPE_CHECKING:
    from bucketdata.formats.columnar import ColumnarTransform

logger = logging.getLogger(__name__)


class ChunkedCorpus(Corpus):
    transform: ColumnarTransform

    def __init__(
        self,
        transform: ColumnarTransform,
        source: Source,
        infos: Sequence[ChunkInfo],
        chunks: Sequence[Chunk],
        keeps_assignments: bool,
    ) -> None:
        names, paths = source.names, source.paths
        super().__init__(transform, names[0] + ' and others' * (len(names) > 1), keeps_assignments)
        self.names, self.infos, self.chunks = names, infos, chunks
        is_binary = len(paths) == 1 and not source.reader.textual
        self._binary_source = (paths[0].absolute(), signature(paths[0])) if is_binary else None
        self.n_slots = transform._n_columns()
        self._bounds: list[int] = offsets_of([info.n_sentences for info in infos]).tolist()
        self._first_numbers: list[int] = offsets_of([info.findings.n_found for info in infos]).tolist()
        self._interned: dict[int, Interned | None] = {}

    def __len__(self) -> int:
        return self._bounds[-1]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), '_interned': {}}

    def report(self) -> None:
        """Log what was left out, and give the transform what reading recorded."""
        counter, where = LineCounter(self.names), self.name
        faults = [fault for info in self.infos for fault in counter.faults(info)][:FAULTS_SHOWN]
        if n_faulty := sum(info.findings.n_faulty for info in self.infos):
            logger.warning(
                '%s: skipped %d faulty sentence(s), starting with:\n  %s', where, n_faulty, '\n  '.join(faults)
            )
        for what, count in sum((Counter(info.findings.left_out) for info in self.infos), Counter()).items():
            logger.warning('%s: left out %d %s.', where, count, what)
        root = next((info.findings.root for info in self.infos if info.findings.root is not None), None)
        if root is not None:
            self.transform.root = root  # type: ignore[attr-defined]

    def place(self, row: int) -> tuple[Reader, Chunk, int]:
        number = bisect_right(self._bounds, row) - 1
        return self.infos[number].reader, self.chunks[number], row - self._bounds[number]

    def cell(self, row: int, slot: int) -> Any:
        """A value as it is in the source."""
        number = bisect_right(self._bounds, row) - 1
        reader, chunk, column = self._with_column(number, slot)
        return reader.cell(chunk, row - self._bounds[number], column)

    def values(self, name: str, start: int, stop: int) -> Iterator[Any]:
        slot = self.transform._slots()[name]
        if slot >= self.n_slots:
            yield from super().values(name, start, stop)
            return
        for number in range(bisect_right(self._bounds, start) - 1, bisect_right(self._bounds, stop - 1)):
            first = self._bounds[number]
            rows = range(max(start, first) - first, min(stop, self._bounds[number + 1]) - first)
            reader, chunk, column = self._with_column(number, slot)
            stored = chunk.columns.get(column)
            cells = stored.cells(rows.start, rows.stop) if stored else (reader.cell(chunk, i, column) for i in rows)
            for row, cell in enumerate(cells, first + rows.start):
                yield self._kept[row].values.current(slot, cell) if row in self._kept else cell

    def raw_reader(self, name: str) -> Callable[[int], Any]:
        slot = self.transform._slots()[name]
        assigned = {row: view.values[slot] for row, view in self._kept.items() if slot in view.values.assigned}
        return partial(self._raw_value, slot, assigned)

    def interned(self, name: str) -> Interned | None:
        slot = self.transform._slots()[name]
        if slot >= self.n_slots or self.has_kept_assignments(name):
            return None
        if slot not in self._interned:
            found = [chunk.columns.get(column) for _, _, chunk, column in self._filled_chunks(slot)]
            columns = [column for column in found if column is not None]
            uniform = len(columns) == len(found) and len({column.kind for column in columns}) == 1
            self._interned[slot] = Interned(columns) if uniform else None
        return self._interned[slot]

    def column_key(self, name: str) -> Any:
        slot = self.transform._slots()[name]
        return sorted({self.transform._column(slot, info.reader) for info in self.infos})

    def forget_types(self) -> None:
        self._interned.clear()

    def audit(self, field: RawField) -> list[str]:
        slot = self.transform._slots()[field.name]
        if slot >= self.n_slots or self.has_kept_assignments(field.name):
            return []
        for first, reader, chunk, column in self._filled_chunks(slot):
            if lack := reader.lacks(column):
                raise FormatError(
                    f'{self.locate(first)}: field {field.name!r} reads a column that is not there: {lack}. '
                    'To predict that column, call transform.eval() first.'
                )
            for demand in self.transform._demands(field):
                for row, line, message in reader.audit(chunk, demand):
                    raise FormatError(f'{self.locate(first + row, line)}: {message}')
        return self.transform._remarks(field, self)

    def raw_lengths(self) -> Array:
        return np.concatenate([np.zeros(0, np.int64), *(chunk.lengths for chunk in self.chunks)])

    def hooked_classes(self) -> list[type[Sentence]]:
        return []

    def locate(self, row: int, line: int = 0) -> str:
        number, counter = bisect_right(self._bounds, row) - 1, LineCounter(self.names)
        first = [counter.advance(info) for info in self.infos[: number + 1]][-1]
        reader, chunk, local = self.place(row)
        return f'{self.names[self.infos[number].file]}:{first + reader.first_line(chunk, local) + line}'

    def checksum(self) -> str:
        """The Adler-32 of all the text. Unlike a hash, it can be put together from those of the chunks."""
        low, high = 1, 0
        for number, info in enumerate(self.infos):
            if info.reader.textual:
                adler, size = info.adler or adler_of(self.chunks[number])
                low, high = (low + (adler & 0xFFFF) - 1) % 65521, (high + (adler >> 16) + size * (low - 1)) % 65521
        return f'{high << 16 | low:08x}'

    def display(self, row: int, edits: Mapping[int, Any]) -> str:
        reader, chunk, local = self.place(row)
        text = reader.excerpt(chunk, local)
        return reader.display(self._rendering(row, edits, partial(reader.render, text)) if edits else text)

    def patch(self, sentence: Sentence) -> bytes | None:
        cells: Cells = sentence.values
        if edits := cells.edits():
            reader, chunk, local = self.place(cells.row)
            patch: bytes = self._rendering(cells.row, edits, partial(reader.patch, chunk, local))
            return patch
        return None

    def write(self, file: IO[bytes], suffix: str, patches: Patches) -> None:
        stretches, filled = _Stretches(self, patches), [info for info in self.infos if info.findings.n_found]
        if odd := next((info for info in filled if info.reader != filled[0].reader), None):
            raise FormatError(
                f'{self.names[odd.file]} and {self.names[filled[0].file]} have different columns or separators, '
                'so they cannot be written as one file. Make a Dataset of each.'
            )
        if suffix in {
            s for kind in READERS.values() if kind.textual != self.infos[0].reader.textual for s in kind.suffixes
        }:
            raise ValueError(f'A corpus is written in its own format, which is not {suffix}. Choose another suffix.')
        if self._binary_source and not any(stretch.patches for stretch in stretches):
            path, before = self._binary_source
            # A table's bytes cannot be remade from its rows, so an untouched one is copied.
            if content_suffix(path) == suffix and path.is_file() and signature(path) == before:
                with open_decompressed(path) as source:
                    shutil.copyfileobj(source, file)
                return
        self.infos[0].reader.write(file, suffix, stretches)

    def _make_sentence(self, row: int) -> Sentence:
        number = bisect_right(self._bounds, row) - 1
        index = self._first_numbers[number] + int(self.chunks[number].numbers[row - self._bounds[number]])
        sentence = object.__new__(RowSentence)
        vars(sentence).update(transform=self.transform, index=index, values=Cells(self, row))
        return sentence

    def note_assignment(self, slot: int | None) -> None:
        """`Cells` notes the assignments that change the output. Other attributes are never written."""

    def _raw_value(self, slot: int, assigned: dict[int, Any], row: int) -> Any:
        return assigned[row] if row in assigned else self.cell(row, slot)

    def _with_column(self, number: int, slot: int) -> tuple[Reader, Chunk, str]:
        reader, chunk = self.infos[number].reader, self.chunks[number]
        column = self.transform._column(slot, reader)
        if not chunk.complete and column not in chunk.columns and reader.stores(column):
            chunk.columns, chunk.complete = reader.read(chunk.text[:])[0].columns, True
        return reader, chunk, column

    def _filled_chunks(self, slot: int) -> Iterator[tuple[int, Reader, Chunk, str]]:
        for number, info in enumerate(self.infos):
            if info.n_sentences:
                yield self._bounds[number], *self._with_column(number, slot)

    def _rendering(self, row: int, edits: Mapping[int, Any], render: Callable[[dict[str, Any]], Any]) -> Any:
        reader = self.place(row)[0]
        try:
            for slot, value in edits.items():
                self.transform._check_edit(slot, value, partial(self.cell, row))
            return render({self.transform._column(slot, reader): value for slot, value in edits.items()})
        except (ValueError, TypeError) as error:
            raise FormatError(f'{self.locate(row)}: the assigned value cannot be written: {error}') from error


@dataclass
class _Stretches(Iterable[Stretch]):
    """Can be gone through twice, as a writer must that needs a schema first."""

    corpus: ChunkedCorpus
    patches: Patches

    def __iter__(self) -> Iterator[Stretch]:
        first = 0
        for info, chunk in zip(self.corpus.infos, self.corpus.chunks, strict=True):
            patches = {row - first: patch for row, patch in self.patches(first, first + len(chunk)).items()}
            yield Stretch(info.reader, chunk, patches, info.file, info.encoding, info.has_mark)
            first += len(chunk)
