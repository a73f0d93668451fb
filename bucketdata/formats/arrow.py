"""Arrow and Parquet tables with list columns."""

import errno
import io
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bucketdata.arrays.arrow_content import content_of
from bucketdata.arrays.interned import TextColumn, is_arrow_list
from bucketdata.arrays.ragged import Array, offsets_of, sum_rows
from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError
from bucketdata.formats.arrow_rows import batch_ranges, row_of, table_of
from bucketdata.formats.arrow_writing import PARQUET_SUFFIXES, write_chunks
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.class_labels import class_names_in
from bucketdata.sources.format import Doubt, EditedChunk, TableFormat
from bucketdata.sources.limits import MAX_SENTENCE_BYTES, MAX_SENTENCE_TOKENS, TOO_LONG
from bucketdata.sources.source import IN_MEMORY, Source
from bucketdata.transforms.chunk_transform import instances_of
from bucketdata.transforms.keyed import KeyedTransform

_ROWS_PER_CHUNK = 16_384
_BYTES_PER_CHUNK = 1 << 25
_BYTES_PER_BATCH = 1 << 15
_ROWS_MEASURED = 16
_ROWS_PER_READ = 2048


class ArrowFormat(TableFormat):
    name = 'arrow'
    suffixes = (*PARQUET_SUFFIXES, '.arrow', '.feather')

    def cut(self, file: IO[bytes]) -> Iterator[bytes]:
        import pyarrow.parquet as pq

        try:
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b'PAR1'):
                table = pq.ParquetFile(file, page_checksum_verification=True)
                yield from _blocks(_parquet_batches(table), table.schema_arrow)
            elif magic == b'ARROW1':
                table = pa.ipc.open_file(file)
                yield from _blocks(map(table.get_batch, range(table.num_record_batches)), table.schema)
            else:
                table = pa.ipc.open_stream(file)
                yield from _blocks(table, table.schema)
        except Exception as error:  # Arrow and each decompressor have errors of their own.
            # A damaged size makes Arrow seek before the file's start, or ask for more memory than there is.
            if getattr(error, 'errno', None) not in (None, errno.EINVAL):
                raise
            raise ValueError(f'not a whole Parquet or Arrow file ({error}). Download or copy it again.') from error

    def doubts(self, chunk: Chunk, opens_file: bool) -> Iterator[Doubt]:
        # A table of whole texts has no lists, and so no tokens to miss.
        return super().doubts(chunk, opens_file) if chunk.lengths.any() else iter(())

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        whole = table_of(text)
        columns = {}
        table = whole.select([name for name in whole.column_names if wanted is None or name in wanted])
        lengths, sizes = np.zeros((2, len(whole)), np.int64)
        for array in table.columns:
            sizes += np.concatenate([sizes[:0], *map(_row_bytes, array.chunks)])
            if is_arrow_list(array):
                lengths = np.maximum(lengths, pc.list_value_length(array).fill_null(0).to_numpy())
        is_sound = (lengths <= MAX_SENTENCE_TOKENS) & (sizes <= MAX_SENTENCE_BYTES)
        numbers = np.flatnonzero(is_sound)
        faults = [(row, TOO_LONG) for row in np.flatnonzero(~is_sound).tolist()]
        for name, array in zip(table.column_names, (table.filter(is_sound) if faults else table).columns, strict=True):
            # Values that JSON cannot hold, such as bytes and dates, are read from the table itself.
            with suppress(TypeError, OverflowError):
                columns[name] = TextColumn.of_cells(array.combine_chunks())
        starts, stops = batch_ranges(text)[:, numbers]
        return Chunk(text, starts, stops, numbers, lengths[numbers], columns, len(whole), len(faults), faults)

    def record(self, chunk: Chunk, row: int) -> Any:
        return _in_python(row_of(chunk, row))

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        if column in chunk.columns:
            return chunk.columns[column].cell(row)
        found = row_of(chunk, row)
        return _in_python(found.select([column]))[column] if column in found.schema.names else None

    def write(self, file: IO[bytes], suffix: str, chunks: Iterable[EditedChunk], order: Array | None) -> None:
        """Parquet if the suffix says so, and otherwise Arrow's file format."""
        write_chunks(file, suffix, chunks, order)

    def _try_writing(self, chunk: Chunk, row: int, cells: Mapping[str, Any]) -> None:
        edits = json.loads(self._sentence_patch(chunk, row, cells))
        self.write(io.BytesIO(), self.suffixes[0], [(chunk, {row: edits})], np.array([row]))

    def _content(self, chunk: Chunk) -> Iterator[tuple[str, Any]]:
        table = table_of(chunk.text[:])
        for name, column in zip(table.column_names, table.columns, strict=True):
            is_plain = 'dictionary<' not in str(column.type)
            # Decoded all at once, a dictionary's long values could fill the memory.
            for array in (column.combine_chunks(),) if is_plain else column.chunks:
                yield from content_of(array, name)

    def _column_classes(self, chunk: Chunk) -> dict[str, list[str]]:
        return class_names_in(pa.ipc.open_stream(chunk.text[:]).schema)


def _row_bytes(array: Any) -> Array:
    """The bytes of text in each row."""
    if pa.types.is_dictionary(array.type):
        indices: Array = array.indices.cast(pa.int64()).fill_null(-1).to_numpy()
        return np.append(_row_bytes(array.dictionary), 0).take(indices)
    if is_arrow_list(array):
        return sum_rows(_row_bytes(array.flatten()), offsets_of(pc.list_value_length(array).fill_null(0).to_numpy()))
    if pa.types.is_struct(array.type):
        return sum(map(_row_bytes, array.flatten()), np.zeros(len(array), np.int64))
    with suppress(pa.ArrowNotImplementedError):
        sizes: Array = pc.binary_length(array).fill_null(0).to_numpy()
        return sizes
    return np.zeros(len(array), np.int64)


def _in_python(row: Any) -> Any:
    try:
        return row.to_pylist()[0]
    except (OverflowError, pa.ArrowInvalid) as error:
        raise FormatError(
            f'A value in {row.column_names} is beyond what Python holds ({error}). Is the file damaged?'
        ) from error


def _parquet_batches(file: Any) -> Iterator[Any]:
    """Fewer rows at a time where they are large."""
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        # The stored size counts a repeated text once, so the first rows are decoded and measured too.
        first = next(file.iter_batches(_ROWS_MEASURED, row_groups=[number]), None)
        decoded = 0 if first is None else first.nbytes * group.num_rows // len(first)
        n_rows = min(
            _rows_within(_BYTES_PER_CHUNK, max(group.total_byte_size, decoded), group.num_rows), _ROWS_PER_READ
        )
        n_read = 0
        for batch in file.iter_batches(n_rows, row_groups=[number]):
            n_read += len(batch)
            yield batch
        # Arrow passes over a page whose header is damaged.
        if n_read != group.num_rows:
            raise ValueError(f'a group of {group.num_rows} rows gave {n_read}')


def _rows_within(limit: int, n_bytes: int, n_rows: int) -> int:
    return min(max(limit * n_rows // max(n_bytes, 1), 1), _ROWS_PER_CHUNK)


def _blocks(batches: Iterable[Any], schema: Any) -> Iterator[bytes]:
    def block(group: list[Any]) -> Any:
        sink = pa.BufferOutputStream()
        table = pa.Table.from_batches(group, schema).unify_dictionaries().combine_chunks()
        with pa.ipc.new_stream(sink, schema) as writer:
            writer.write_table(table, _rows_within(_BYTES_PER_BATCH, table.nbytes, len(table)))
        return sink.getvalue().to_pybytes()

    if len(set(schema.names)) < len(schema.names):
        raise ValueError(f'its columns {schema.names} repeat a name')
    group = []
    n_rows = n_bytes = 0
    for batch in batches:
        # Arrow reads a file without checking it, and a damaged offset would crash Python later.
        batch.validate(full=True)
        step = _rows_within(_BYTES_PER_CHUNK, batch.nbytes, len(batch))
        for start in range(0, len(batch), step):
            group.append(batch.slice(start, step))
            n_rows += len(group[-1])
            n_bytes += group[-1].nbytes
            if n_rows >= _ROWS_PER_CHUNK or n_bytes >= _BYTES_PER_CHUNK:
                yield block(group)
                group = []
                n_rows = n_bytes = 0
    yield block(group)


class Arrow(KeyedTransform):
    """Reads Parquet, Arrow, a `pyarrow.Table` or a Hugging Face dataset: `Arrow({'tokens': WORD, 'tags': TAG})`.

    The arguments are those of `JSONLines`. The one reader option, given to `Dataset`, is `on_error='skip'`.
    """

    _format = ArrowFormat()
    _has_records = True

    def _source(self, data: Any, *, on_error: str = 'raise', **unrelated: Any) -> Source:
        return self._open(data, self._format, 'utf-8', on_error)

    def _spell_all(self, data: Any) -> Iterator[bytes]:
        if hasattr(data, 'with_format') and hasattr(data, '__len__') and not isinstance(data, Mapping):
            if getattr(data, 'format', {}).get('type') == 'custom':
                # Another format would discard what `with_transform` set.
                data = pa.table({name: as_lists(cells) for name, cells in data[:].items()})
            else:
                # Not `data.data`, which would ignore a Hugging Face dataset's filter or shuffle.
                data = data.with_format('arrow')[:]
        try:
            if isinstance(data, pa.Table | pa.RecordBatch) or hasattr(data, '__arrow_c_stream__'):
                table = pa.table(data)
            else:
                records = [self._cells(instance) for instance in instances_of(data)]
                names = dict.fromkeys(name for record in records for name in record)
                table = pa.table({name: [record.get(name) for record in records] for name in names})
        except (pa.ArrowException, ValueError) as error:
            raise FormatError(f'{IN_MEMORY}:1: the data is not one table: {error}') from error
        return _blocks(table.to_batches(), table.schema)
