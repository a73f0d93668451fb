"""Writes Arrow chunks, with new cells, as a Parquet or an Arrow file."""

from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa

from bucketdata.arrays.ragged import Array
from bucketdata.errors import FormatError
from bucketdata.formats.arrow_rows import filled_columns, rows_of, table_of
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.class_labels import agreed_names, class_names_in
from bucketdata.sources.format import EditedChunk
from bucketdata.support.checks import shorten

PARQUET_SUFFIXES = ('.parquet', '.pq')


def write_chunks(file: IO[bytes], suffix: str, chunks: Iterable[EditedChunk], order: Array | None) -> None:
    try:
        if order is None:
            # Each table is made twice, so that only one is in memory at a time.
            schema = _common_schema(_whole_table(*each).schema for each in chunks)
            _write_tables(file, suffix, schema, (_conformed(_whole_table(*each), schema) for each in chunks))
        else:
            table = _ordered_table(chunks, order)
            _write_tables(file, suffix, table.schema, [table])
    except FormatError:
        raise
    except (ValueError, OverflowError, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
        raise FormatError(f"The values do not fit the table's columns: {error}. Assign that type.") from error


def _conformed(table: Any, schema: Any) -> Any:
    columns = [table[name] if name in table.column_names else pa.nulls(len(table)) for name in schema.names]
    return pa.table(columns, schema.names).cast(schema)


def _whole_table(chunk: Chunk, edits: Mapping[int, Mapping[str, Any]]) -> Any:
    """All of a chunk's rows, with those that were left out as faulty."""
    by_position = {int(chunk.numbers[row]): edit for row, edit in edits.items()}
    return _edited(table_of(chunk.text[:]), by_position, chunk)


def _ordered_table(chunks: Iterable[EditedChunk], order: Array) -> Any:
    """The sentences that `order` lists. It counts through all the chunks."""
    wanted, places = np.unique(order, return_inverse=True)
    tables = []
    start = 0
    for chunk, edits in chunks:
        rows = wanted[slice(*wanted.searchsorted([start, start + len(chunk)]))].astype(np.int64) - start
        by_position = {position: edits[row] for position, row in enumerate(rows.tolist()) if row in edits}
        tables.append(_edited(rows_of(chunk, rows), by_position, chunk))
        start += len(chunk)
    schema = _common_schema(table.schema for table in tables)
    return pa.concat_tables(_conformed(table, schema) for table in tables).take(places)


def _common_schema(schemas: Iterable[Any]) -> Any:
    """A column that predictions add, or that was all null, gets its type from every chunk."""
    schemas = list(schemas)
    classes = list(map(class_names_in, schemas))
    for column in {column for names in classes for column in names}:
        agreed_names(classes, column)
    return pa.unify_schemas(schemas, promote_options='permissive')


def _write_tables(file: IO[bytes], suffix: str, schema: Any, tables: Iterable[Any]) -> None:
    import pyarrow.parquet as pq

    if suffix not in PARQUET_SUFFIXES and 'dictionary<' in str(schema):
        # Arrow's file format has one dictionary for a whole column.
        tables = [pa.concat_tables(tables).unify_dictionaries()]
    open_writer = pq.ParquetWriter if suffix in PARQUET_SUFFIXES else pa.ipc.new_file
    with open_writer(file, schema) as writer:
        for table in tables:
            writer.write_table(table.combine_chunks())


def _edited(table: Any, edits: Mapping[int, Mapping[str, Any]], chunk: Chunk) -> Any:
    """Some rows of a chunk, with new cells by position. A column keeps its type unless the chunk has only nulls."""
    for name in dict.fromkeys(name for edit in edits.values() for name in edit):
        is_known = name in table.column_names
        values = table[name].to_pylist() if is_known else [None] * len(table)
        for position, edit in edits.items():
            values[position] = edit.get(name, values[position])
        array = pa.array(values)
        if name in filled_columns(chunk):
            kind = table[name].type
            array = array.cast(kind) if 'dictionary<' not in str(kind) else pa.array(values, kind)
        for value, stored in zip(values, array.to_pylist(), strict=True):
            if value != stored and not _is_rounded(stored, value):
                raise ValueError(f'{shorten(repr(value))} in {name!r} would read back as {shorten(repr(stored))}')
        if is_known:
            table = table.set_column(table.column_names.index(name), name, array)
        else:
            table = table.append_column(name, array)
    return table


def _is_rounded(stored: Any, value: Any) -> bool:
    """Whether the two differ only as a column of narrower floats makes them."""
    if isinstance(stored, list) and isinstance(value, list):
        return all(a == b or _is_rounded(a, b) for a, b in zip(stored, value, strict=True))
    if isinstance(stored, dict) and isinstance(value, dict):
        return all(a == b or _is_rounded(a, b) for a, b in ((stored.get(k), value.get(k)) for k in stored | value))
    return type(stored) is type(value) is float and bool(np.isclose(stored, value, rtol=1e-3, equal_nan=True))
