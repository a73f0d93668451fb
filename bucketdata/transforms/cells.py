"""The sentences of a `Format`, which read a cell from their chunk when it is asked for."""

from __future__ import annotations

import copy
import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.ragged import Array
from bucketdata.errors import FormatError
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.class_labels import class_names_in
from bucketdata.sources.format import (
    MAX_SENTENCE_BYTES,
    MAX_SENTENCE_TOKENS,
    TOO_LONG,
    Check,
    Format,
    TableFormat,
    as_lists,
    known_formats,
    shorten,
    with_options,
)
from bucketdata.sources.places import Documents, first_lines, meta_of
from bucketdata.sources.source import ChunkInfo
from bucketdata.transforms.attributes import ATTRIBUTES
from bucketdata.transforms.edits import RowFields
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform

_PLACES = ('line', 'document')


@dataclass(eq=False)
class ChunkReader:
    """A chunk as a transform sees it: by slot. `parsed` lists the columns that were wanted, unless all were."""

    transform: Transform
    info: ChunkInfo
    chunk: Chunk
    # For each slot, its column and what its fields need of that.
    names: Sequence[str]
    checks: Sequence[Sequence[Check]]
    hidden_in_eval: Collection[str]
    parsed: Collection[str] | None

    def __post_init__(self) -> None:
        self.format = self.info.origin.format

    def column(self, slot: int) -> TextColumn | None:
        name = self.names[slot]
        if name not in self.chunk.columns and self.parsed is not None and name not in self.parsed:
            # In memory, a column without a field is parsed only now that somebody asks for it.
            whole = self.format.parse_chunk(self.chunk.text[:], self.names)
            left_out = set(whole.numbers.tolist()).difference(self.chunk.numbers.tolist())
            self.chunk.columns = whole.without(whole.numbers.searchsorted(list(left_out)).tolist()).columns
            self.parsed = None
        return self.chunk.columns.get(name)

    def cell(self, row: int, slot: int) -> Any:
        """A value as it is in the source."""
        self.column(slot)
        return self.format.cell(self.chunk, row, self.names[slot])

    def hides(self, slot: int) -> bool:
        return not self.transform.training and self.names[slot] in self.hidden_in_eval

    def sentence(self, row: int, documents: Documents) -> ChunkSentence:
        sentence, index = object.__new__(ChunkSentence), self.info.first_index + int(self.chunk.numbers[row])
        vars(sentence).update(transform=self.transform, index=index, values=Cells(self, row, documents), fields={})
        return sentence

    def locate(self, row: int, line: int = 0) -> str:
        return f'{self.info.name}:{self.line(row, line)}'

    def line(self, row: int, line: int = 0) -> int:
        """The line in the file of a line of this sentence."""
        return self.info.line(int(self.chunk.numbers[row]), int(self._first_lines[row]) + line)

    @cached_property
    def class_names(self) -> dict[str, list[str]]:
        return class_names_in(pa.ipc.open_stream(self.chunk.text[:]).schema) if self.format.name == 'arrow' else {}

    @cached_property
    def _first_lines(self) -> Array:
        return first_lines(self.format, self.chunk)

    def text(self, row: int) -> str:
        if isinstance(self.format, TableFormat):
            return json.dumps(self.format.record(self.chunk, row), ensure_ascii=False, default=str)
        return self.chunk.sentence_text(row)

    def render(self, row: int, edits: Mapping[int, Any], text: str) -> str:
        """`text` with new values in some slots, or a `FormatError` that names the row."""
        try:
            cells = {self.names[slot]: self._checked(row, slot, as_lists(value)) for slot, value in edits.items()}
            rendered = self.format.render(text, cells)
            if len(rendered.encode()) > MAX_SENTENCE_BYTES:
                raise ValueError(TOO_LONG)
            return rendered
        except (ValueError, TypeError) as error:
            raise FormatError(f'{self.locate(row)}: the assigned value cannot be written: {error}') from error

    def _checked(self, row: int, slot: int, value: Any) -> Any:
        """Refuse a value that the format could write, but that the fields could not read back."""
        if isinstance(value, list) and len(value) > MAX_SENTENCE_TOKENS:
            raise ValueError(TOO_LONG)
        for kind, name, *other in self.checks[slot]:
            if kind == 'present' and value is None:
                raise ValueError(f'{name!r} needs a value, found None.')
            if kind == 'list' and (not isinstance(value, list) or None in value):
                raise ValueError(f'{name!r} needs a list without None, found {shorten(repr(value))}.')
            tokens = self.format.cell(self.chunk, row, other[0]) if kind == 'aligned' else None
            if isinstance(value, list) and isinstance(tokens, list | tuple) and len(value) != len(tokens):
                raise ValueError(
                    f'{name!r} got {len(value)} values for {len(tokens)} tokens. Leave out bos, eos and padding.'
                )
        return value


class Cells(Sequence[Any]):
    """The `values` of a `ChunkSentence`. In a corpus, assignments are also recorded through `home`."""

    def __init__(self, reader: ChunkReader, row: int, documents: Documents) -> None:
        self.reader, self.row, self._documents = reader, row, documents
        self.home: RowFields | None = None
        self._assigned: dict[int, Any] = {}
        # Mutable values that were read, and may have been changed in place since.
        self._mutable: dict[int, Any] = {}

    def __repr__(self) -> str:
        return repr(list(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cells | list | tuple) and list(self) == list(other)

    def __len__(self) -> int:
        return len(self.reader.names)

    def __getitem__(self, slot: Any) -> Any:
        slot = range(len(self))[slot]
        if isinstance(slot, range):
            return [self[position] for position in slot]
        if slot in self._assigned:
            return self._assigned[slot]
        if self.reader.hides(slot):
            return None
        if slot in self._mutable:
            return self._mutable[slot]
        value = self.reader.cell(self.row, slot)
        return self._mutable.setdefault(slot, value) if isinstance(value, list | dict) else value

    def __setitem__(self, slot: int, value: Any) -> None:
        slot = range(len(self))[slot]
        self._assigned[slot] = value
        if self.home is not None:
            self.home.record(slot, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Cells:
        scratch = Cells(self.reader, self.row, self._documents)
        scratch._assigned = copy.deepcopy(self._assigned, memo)
        return scratch

    def place(self, name: str) -> int:
        """The sentence's 'line' or its 'document'."""
        if name == 'line':
            return self.reader.line(self.row)
        return int(self._documents.of_chunk(self.reader.info.number)[self.row])

    def current(self, slot: int, in_source: Any) -> Any:
        return self._assigned.get(slot, self._mutable.get(slot, in_source))

    def edits(self) -> dict[int, Any]:
        changed = {slot: value for slot, value in self._mutable.items() if value != self.reader.cell(self.row, slot)}
        return changed | self._assigned


class ChunkSentence(Sentence):
    """Pickled or copied, it becomes a `DetachedSentence`, so that it does not take its chunk along."""

    values: Cells

    def __repr__(self) -> str:
        reader, row, edits = self.values.reader, self.values.row, self.values.edits()
        return _shown(reader.render(row, edits, reader.text(row)) if edits else reader.text(row), reader.format.gap)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith('_') or 'values' not in vars(self):
                raise
            reader, row = self.values.reader, self.values.row
            if name in _PLACES:
                return self.values.place(name)
            if name == 'meta':
                return meta_of(reader.format, reader.text(row), reader.names)
            if attribute := ATTRIBUTES.get((reader.format.name, name)):
                return attribute(self)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (DetachedSentence,), detached_state(self) | {'fields': dict(self.fields)}

    def _raw_length(self) -> int:
        return int(self.values.reader.chunk.lengths[self.values.row])


class DetachedSentence(Sentence):
    """A format's sentence that holds its own values and text. Caches store its name, and the keys of `_origin`."""

    _origin: dict[str, Any]

    def __repr__(self) -> str:
        origin, format = self._origin, _format_of(self._origin)
        triples = zip(origin['columns'], as_lists(self.values), as_lists(origin['values']), strict=False)
        edits = {column: new for column, new, old in triples if repr(new) != repr(old)}
        return _shown(format.render(origin['excerpt'], edits) if edits else origin['excerpt'], format.gap)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith('_') or '_origin' not in vars(self):
                raise
            origin = self._origin
            if name in _PLACES and name in origin:
                return origin[name]
            if name == 'meta':
                return meta_of(_format_of(origin), origin['excerpt'], origin['columns'])
            if attribute := ATTRIBUTES.get((origin['format'], name)):
                return attribute(self)
            raise


def copied_class_names(sentence: DetachedSentence, slot: int) -> list[str] | None:
    origin = sentence._origin
    names: list[str] | None = origin.get('class_names', {}).get(dict(enumerate(origin['columns'])).get(slot))
    return names


def _format_of(origin: Mapping[str, Any]) -> Format:
    return with_options({kind.name: kind for kind in known_formats()}[origin['format']], origin['reader'])


def detached_state(sentence: ChunkSentence) -> dict[str, Any]:
    reader, row = sentence.values.reader, sentence.values.row
    origin = {
        'format': reader.format.name,
        'reader': vars(reader.format),
        'excerpt': reader.text(row),
        'columns': list(reader.names),
        'values': [None if reader.hides(slot) else reader.cell(row, slot) for slot in range(len(reader.names))],
        **{name: sentence.values.place(name) for name in _PLACES},
        **({'class_names': reader.class_names} if reader.class_names else {}),
    }
    return {**vars(sentence), 'values': list(sentence.values), '_origin': origin}


def _shown(text: str, gap: int) -> str:
    """`str(sentence)`, which a line feed turns into a complete entry of a file."""
    return text.replace('\r\n', '\n') + '\n' * (gap - 1)
