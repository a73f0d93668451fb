"""Arrow and Parquet tables with list columns. A chunk's `text` is its rows in Arrow's stream format."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bucketdata.columns.arrays import narrow, offsets_of
from bucketdata.columns.strings import Strings, dictionary_ids
from bucketdata.columns.text import TextColumn
from bucketdata.errors import FormatError
from bucketdata.formats.chunk import Chunk, Fault, Findings
from bucketdata.formats.columnar import IN_MEMORY, instances_of
from bucketdata.formats.keyed_records import RecordReader, RecordTransform, column_of
from bucketdata.formats.reader import MAX_SENTENCE_TOKENS, TOO_LONG, Reader, Stretch, plain_values
from bucketdata.formats.sources import Piece, Source
from bucketdata.streams import open_decompressed

_ROWS_PER_CHUNK = 16_384
_PARQUET_SUFFIXES = ('.parquet', '.pq')


@dataclass(frozen=True)
class ArrowReader(RecordReader):
    """Errors name a row, from 1, where those of text name a line."""

    name = 'arrow'
    suffixes = (*_PARQUET_SUFFIXES, '.arrow', '.feather')
    boundary = re.compile(b'')
    gap = 1
    textual = False

    def parse(self, text: bytes, wanted: Collection[str] | None) -> tuple[Chunk, Findings]:
        table = _table_of(text)
        lengths = np.zeros(len(table), np.int64)
        for array in filter(_is_list, table.columns):
            lengths = np.maximum(lengths, pc.list_value_length(array).fill_null(0).to_numpy())
        names = [name for name in table.column_names if wanted is None or name in wanted]
        nowhere = np.zeros(len(table), np.int64)
        columns = {name: column for name in names if (column := _column(table[name].combine_chunks()))}
        too_long = np.flatnonzero(lengths > MAX_SENTENCE_TOKENS).tolist()
        findings = Findings(len(table), len(table), len(too_long), [Fault(row, TOO_LONG) for row in too_long])
        return Chunk(text, nowhere, nowhere, np.arange(len(table)), lengths, columns).without(too_long), findings

    def first_line(self, chunk: Chunk, row: int) -> int:
        return int(chunk.numbers[row])

    def excerpt(self, chunk: Chunk, row: int) -> str:
        return json.dumps(_record_of(chunk, row), ensure_ascii=False, default=str)

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        return chunk.columns[column].cell(row) if column in chunk.columns else _record_of(chunk, row).get(column)

    def patch(self, chunk: Chunk, row: int, edits: Mapping[str, Any]) -> bytes:
        return json.dumps({key: plain_values(value) for key, value in edits.items()}).encode()

    def write(self, file: IO[bytes], suffix: str, stretches: Iterable[Stretch]) -> None:
        """Parquet if the suffix says so, and otherwise Arrow's file format."""
        import pyarrow.parquet as pq

        try:
            # A column that predictions add, or that was all null, gets its type from every chunk.
            schema = pa.unify_schemas([_patched(stretch).schema for stretch in stretches], promote_options='permissive')
            with (pq.ParquetWriter if suffix in _PARQUET_SUFFIXES else pa.ipc.new_file)(file, schema) as writer:
                for table in map(_patched, stretches):
                    columns = [table[n] if n in table.column_names else pa.nulls(len(table)) for n in schema.names]
                    writer.write_table(pa.table(columns, schema.names).cast(schema))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise FormatError(
                f"The assigned values do not fit the table's columns: {error}. Assign that type."
            ) from error


def _table_of(text: bytes) -> Any:
    return pa.ipc.open_stream(text).read_all()


def _record_of(chunk: Chunk, row: int) -> Any:
    return _table_of(chunk.text[:]).slice(int(chunk.numbers[row]), 1).to_pylist()[0]


def _is_list(array: Any) -> bool:
    return any(test(array.type) for test in (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list))


def _column(array: Any) -> TextColumn | None:
    """`None` for values that JSON cannot hold, such as bytes and dates, which are read from the table itself."""
    if _is_list(array) and not array.null_count:
        tokens = array.flatten()
        is_text = pa.types.is_string(tokens.type) or pa.types.is_large_string(tokens.type)
        if not tokens.null_count and (is_text or pa.types.is_integer(tokens.type)):
            encoded = pc.dictionary_encode(tokens)
            types = Strings.from_arrow(encoded.dictionary.cast(pa.large_string()))
            offsets = offsets_of(pc.list_value_length(array).to_numpy())
            return TextColumn(narrow(dictionary_ids(encoded)), offsets, types, 'text' if is_text else 'json')
    try:
        return column_of(array.to_pylist())
    except TypeError:
        return None


def _patched(stretch: Stretch) -> Any:
    table = _table_of(stretch.chunk.text[:])
    edits = {int(stretch.chunk.numbers[row]): json.loads(patch) for row, patch in stretch.patches.items()}
    for name in dict.fromkeys(name for edit in edits.values() for name in edit):
        known = name in table.column_names
        values = table[name].to_pylist() if known else [None] * len(table)
        for row, edit in edits.items():
            values[row] = edit.get(name, values[row])
        array = pa.array(values)
        if not known:
            table = table.append_column(name, array)
        else:
            typed = table[name].null_count < len(table)
            array = array.cast(table[name].type) if typed else array
            table = table.set_column(table.column_names.index(name), name, array)
    return table


def _pieces(batches: Iterable[Any], schema: Any, number: int, reader: Reader) -> Iterator[Piece]:
    def piece(group: list[Any]) -> Piece:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, schema) as writer:
            writer.write_table(pa.Table.from_batches(group, schema))
        return Piece(reader, number, data=sink.getvalue().to_pybytes())

    group, n_rows = [], 0
    for batch in batches:
        for start in range(0, len(batch), _ROWS_PER_CHUNK):
            group.append(batch.slice(start, _ROWS_PER_CHUNK))
            n_rows += len(group[-1])
            if n_rows >= _ROWS_PER_CHUNK:
                yield piece(group)
                group, n_rows = [], 0
    yield piece(group)


class Arrow(RecordTransform):
    """A Parquet or Arrow file, a `pyarrow.Table` or a Hugging Face dataset: `Arrow({'tokens': WORD, 'tags': TAG})`.

    The arguments are those of `JSONLines`. The one reader option, given to `Dataset`, is `on_error='skip'`.
    """

    def _source(self, data: Any, *, on_error: str = 'raise', **unrelated: Any) -> Source:
        return self._open(data, ArrowReader(), 'utf-8', on_error)

    def _file_pieces(self, path: Path, number: int, reader: Reader, encoding: str) -> Iterator[Piece]:
        import pyarrow.parquet as pq

        try:
            with open_decompressed(path) as file:
                magic = file.read(6)
                file.seek(0)
                if magic.startswith(b'PAR1'):
                    table = pq.ParquetFile(file)
                    yield from _pieces(table.iter_batches(_ROWS_PER_CHUNK), table.schema_arrow, number, reader)
                elif magic == b'ARROW1':
                    table = pa.ipc.open_file(file)
                    yield from _pieces(
                        map(table.get_batch, range(table.num_record_batches)), table.schema, number, reader
                    )
                else:
                    table = pa.ipc.open_stream(file)
                    yield from _pieces(table, table.schema, number, reader)
        except (pa.ArrowException, EOFError, OSError) as error:
            if getattr(error, 'errno', None):
                raise
            raise FormatError(
                f'{path}:1: not a whole Parquet or Arrow file ({error}). Download or copy it again.'
            ) from error

    def _memory_pieces(self, data: Any, reader: Reader) -> Iterator[Piece]:
        if hasattr(data, 'with_format') and hasattr(data, '__len__') and not isinstance(data, Mapping):
            # Not `data.data`, which would ignore a Hugging Face dataset's filter or shuffle.
            data = data.with_format('arrow')[:]
        try:
            if isinstance(data, pa.Table | pa.RecordBatch) or hasattr(data, '__arrow_c_stream__'):
                table = pa.table(data)
            else:
                records = [self._record(instance) for instance in instances_of(data)]
                names = dict.fromkeys(name for record in records for name in record)
                table = pa.table({name: [record.get(name) for record in records] for name in names})
        except (pa.ArrowException, ValueError) as error:
            raise FormatError(f'{IN_MEMORY}:1: the data is not one table: {error}') from error
        return _pieces(table.to_batches(), table.schema, 0, reader)
