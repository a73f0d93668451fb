"""CSV and TSV with an example to a row."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError
from bucketdata.fields.kind import kind_of
from bucketdata.files.reading import member_suffix
from bucketdata.formats.csv.cells import LIST, cell_text
from bucketdata.formats.csv.format import CSVFormat
from bucketdata.formats.csv.rows import Dialect
from bucketdata.sources.format import Format
from bucketdata.sources.source import IN_MEMORY, Source
from bucketdata.transforms.chunk_transform import are_files
from bucketdata.transforms.keyed import KeyedTransform
from bucketdata.transforms.reader import ChunkReader
from bucketdata.transforms.transform import Slot, fields_in

_CELLS_LOOKED_AT = 20


class CSV(KeyedTransform):
    """Reads an example to a row: `CSV({'text': TEXT, 'label': LABEL})`. Every cell is a string.

    The keys are names in the header, or else positions from 0. `targets` lists those that a model predicts, by default
    the last. A file to be labelled may lack the target's column, which is then added when it is written.

    Reader options, given to `Dataset`:
        encoding, on_error: As for every format.
        sep: Any one character. By default it is the tab, comma, semicolon or bar that fits the file's first rows.
        header: Whether the first row names the columns. It must be given where the keys are positions.
        quoting: With `False`, a quote is a character like any other.
    """

    _format = CSVFormat()
    _has_records = True

    def __init__(self, columns: Mapping[Any, Slot], *, targets: Iterable[int | str] | None = None) -> None:
        super().__init__(columns, targets=targets)  # type: ignore[arg-type]

    def _check_keys(self) -> None:
        keys: list[Any] = list(self._keys)
        if not all(type(key) is str for key in keys) and not all(type(key) is int and key >= 0 for key in keys):
            raise TypeError(f"The keys of CSV are all a header's names, or all positions from 0; got {keys}.")

    def _column_names(self, format: Format) -> list[str]:
        names = format.column_names() or ()
        return [names[key] if type(key) is int and key < len(names) else str(key) for key in self._keys]

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        sep: str | None = None,
        header: bool | None = None,
        quoting: bool = True,
        **unrelated: Any,
    ) -> Source:
        if sep is not None and not (isinstance(sep, str) and len(sep) == 1 and sep not in '\n\r"'):
            raise ValueError(f"sep must be one character, such as '\\t' or ',', or None; got {sep!r}.")
        if type(quoting) is not bool or type(header) not in (bool, type(None)):
            raise ValueError(f'quoting and header are True or False; got {quoting!r} and {header!r}.')
        has_names = isinstance(self._keys[0], str)
        has_files = are_files(data)
        if has_names and header is False:
            raise ValueError('Columns are given by name, so header=False cannot apply. Give their positions.')
        if not has_files and (sep is not None or not quoting):
            raise ValueError(
                'sep= and quoting= are for files, and these sentences are given in Python. Leave them out.'
            )
        if has_files and not has_names and header is None:
            raise ValueError('Columns are given by position, so pass header=False, or header=True if a row names them.')
        has_header = has_names or bool(header and has_files)
        format = CSVFormat(sep if has_files else ',', quoting, has_header, list(self._keys), self._required_keys())
        if has_files and member_suffix(data[0]) == '.tsv':
            format = replace(format, usual_sep='\t')
        return self._open(data, format, encoding, on_error)

    def _after_reading(self, readers: Sequence[ChunkReader]) -> Iterator[str]:
        for slot, key in enumerate(self._keys):
            kinds = (kind_of(field) for field in fields_in(self[slot]) if field.fn is None)
            names = [kind.field.name for kind in kinds if kind.has_ids and not kind.needs_list]
            cells = column.types.tolist(0, _CELLS_LOOKED_AT) if names and (column := readers[0].column(slot)) else []
            if cells and all(cell == '[]' or LIST.fullmatch(cell) for cell in cells):
                yield (
                    f'the cells of {key!r} look like lists, and field {names[0]!r} takes each for one string. '
                    'Give it fn=json.loads, or fn=ast.literal_eval for what pandas saved.'
                )

    def _spell_all(self, data: Any) -> Iterator[bytes]:
        if not isinstance(data, Iterable) or isinstance(data, bytes) or hasattr(data, 'columns'):
            raise TypeError(
                f'data must be files, or a list of mappings; got a {type(data).__name__}. Arrow reads tables.'
            )
        records = []
        for number, instance in enumerate([data] if isinstance(data, Mapping) else data, 1):
            try:
                records.append(self._record(instance))
            except (ValueError, TypeError) as error:
                raise FormatError(f'{IN_MEMORY}:{number}: {error}') from error
        keys: list[Any] = list(dict.fromkeys(key for record in records for key in record))
        if isinstance(self._keys[0], str):
            rows = [list(map(str, keys))] * bool(keys)
        else:
            rows = []
            keys = list(range(max(keys, default=-1) + 1))
        rows += [[record.get(key) or '' for key in keys] for record in records]
        dialect = Dialect(',', True)
        for number, row in enumerate(rows, 1 + len(records) - len(rows)):
            try:
                if not any(map(str.strip, row)):
                    raise ValueError('all its cells are empty, so it is no row. Leave it out.')
                yield (','.join(map(dialect.written, row)) + '\n').encode()
            except ValueError as error:
                raise FormatError(f'{IN_MEMORY}:{number}: {error}') from error

    def _n_tokens_in(self, instance: Any) -> int:
        return 1

    def _record(self, instance: Any) -> dict[Any, Any]:
        """A string is the first key's cell, and the items of a tuple go to the keys in order."""
        if isinstance(instance, str | tuple):
            cells = [instance] if isinstance(instance, str) else instance
            if len(cells) > len(self._keys):
                raise ValueError(f'it has {len(cells)} cells, and the keys are {self._keys}.')
            instance = dict(zip(self._keys, cells, strict=False))
        if not isinstance(instance, Mapping):
            raise TypeError(f'a row is a mapping, a tuple of cells or a string; got a {type(instance).__name__}.')
        return {key: None if value is None else cell_text(as_lists(value)) for key, value in instance.items()}
