"""Arrow and Parquet tables with list columns. A chunk's `text` is its rows in Arrow's stream format."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import starmap
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bucketdata.arrays.interned import TextColumn, is_arrow_list
from bucketdata.arrays.ragged import Array
from bucketdata.errors import FormatError
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.chunk_transform import KeyedTransform, instances_of
from bucketdata.formats.format import MAX_SENTENCE_TOKENS, TOO_LONG, EditedChunk, TableFormat
from bucketdata.formats.source import IN_MEMORY, Source

_ROWS_PER_CHUNK = 16_384
_PARQUET_SUFFIXES = ('.parquet', '.pq')


class ArrowFormat(TableFormat):
    name = 'arrow'
    suffixes = (*_PARQUET_SUFFIXES, '.arrow', '.feather')

    def cut(self, file: IO[bytes]) -> Iterator[bytes]:
        import pyarrow.parquet as pq

        try:
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b'PAR1'):
                table = pq.ParquetFile(file)
                yield from _blocks(table.iter_batches(_ROWS_PER_CHUNK), table.schema_arrow)
            elif magic == b'ARROW1':
                table = pa.ipc.open_file(file)
                yield from _blocks(map(table.get_batch, range(table.num_record_batches)), table.schema)
            else:
                table = pa.ipc.open_stream(file)
                yield from _blocks(table, table.schema)
        except Exception as error:  # Arrow and each decompressor have errors of their own.
            if getattr(error, 'errno', None) or isinstance(error, MemoryError):
                raise
            raise ValueError(f'not a whole Parquet or Arrow file ({error}). Download or copy it again.') from error

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        table, columns = _table_of(text), {}
        lengths = np.zeros(len(table), np.int64)
        for array in filter(is_arrow_list, table.columns):
            lengths = np.maximum(lengths, pc.list_value_length(array).fill_null(0).to_numpy())
        for name in (name for name in table.column_names if wanted is None or name in wanted):
            # Values that JSON cannot hold, such as bytes and dates, are read from the table itself.
            with suppress(TypeError):
                columns[name] = TextColumn.of_cells(table[name].combine_chunks())
        nowhere = np.zeros(len(table), np.int64)
        too_long = np.flatnonzero(lengths > MAX_SENTENCE_TOKENS).tolist()
        faults = [(row, TOO_LONG) for row in too_long]
        chunk = Chunk(text, nowhere, nowhere, np.arange(len(table)), lengths, columns, len(table), len(faults), faults)
        return chunk.without(too_long)

    def record(self, chunk: Chunk, row: int) -> Any:
        return _table_of(chunk.text[:]).slice(int(chunk.numbers[row]), 1).to_pylist()[0]

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        return chunk.columns[column].cell(row) if column in chunk.columns else self.record(chunk, row).get(column)

    def write(self, file: IO[bytes], suffix: str, chunks: Iterable[EditedChunk], order: Array | None) -> None:
        """Parquet if the suffix says so, and otherwise Arrow's file format."""
        import pyarrow.parquet as pq

        try:
            # A column that predictions add, or that was all null, gets its type from every chunk.
            schemas = [table.schema for table in starmap(_edited, chunks)]
            schema = pa.unify_schemas(schemas, promote_options='permissive')
            tables: Iterable[Any] = (_conformed(_edited(chunk, edits), schema) for chunk, edits in chunks)
            if order is not None:
                sound = [table.take(chunk.numbers) for table, (chunk, _) in zip(tables, chunks, strict=True)]
                tables = [pa.concat_tables(sound).take(order)]
            with (pq.ParquetWriter if suffix in _PARQUET_SUFFIXES else pa.ipc.new_file)(file, schema) as writer:
                for table in tables:
                    writer.write_table(table)
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise FormatError(f"The values do not fit the table's columns: {error}. Assign that type.") from error


def _table_of(text: bytes) -> Any:
    return pa.ipc.open_stream(text).read_all()


def _conformed(table: Any, schema: Any) -> Any:
    columns = [table[name] if name in table.column_names else pa.nulls(len(table)) for name in schema.names]
    return pa.table(columns, schema.names).cast(schema)


def _edited(chunk: Chunk, edits: Mapping[int, Mapping[str, Any]]) -> Any:
    table = _table_of(chunk.text[:])
    for name in dict.fromkeys(name for edit in edits.values() for name in edit):
        known = name in table.column_names
        values = table[name].to_pylist() if known else [None] * len(table)
        for row, edit in edits.items():
            number = int(chunk.numbers[row])
            values[number] = edit.get(name, values[number])
        array = pa.array(values)
        if not known:
            table = table.append_column(name, array)
        else:
            typed = table[name].null_count < len(table)
            array = array.cast(table[name].type) if typed else array
            table = table.set_column(table.column_names.index(name), name, array)
    return table


def _blocks(batches: Iterable[Any], schema: Any) -> Iterator[bytes]:
    def block(group: list[Any]) -> Any:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, schema) as writer:
            writer.write_table(pa.Table.from_batches(group, schema))
        return sink.getvalue().to_pybytes()

    group, n_rows = [], 0
    for batch in batches:
        for start in range(0, len(batch), _ROWS_PER_CHUNK):
            group.append(batch.slice(start, _ROWS_PER_CHUNK))
            n_rows += len(group[-1])
            if n_rows >= _ROWS_PER_CHUNK:
                yield block(group)
                group, n_rows = [], 0
    yield block(group)


class Arrow(KeyedTransform):
    """A Parquet or Arrow file, a `pyarrow.Table` or a Hugging Face dataset: `Arrow({'tokens': WORD, 'tags': TAG})`.

    The arguments are those of `JSONLines`. The one reader option, given to `Dataset`, is `on_error='skip'`.
    """

    _format = ArrowFormat()

    def _source(self, data: Any, *, on_error: str = 'raise', **unrelated: Any) -> Source:
        return self._open(data, self._format, 'utf-8', on_error)

    def _spell_all(self, data: Any) -> Iterator[bytes]:
        if hasattr(data, 'with_format') and hasattr(data, '__len__') and not isinstance(data, Mapping):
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
