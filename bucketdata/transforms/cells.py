"""The sentences of a `Format`, which read a cell from their chunk when it is asked for."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, cast

from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError, LineError
from bucketdata.sources.documents import Document, Documents
from bucketdata.sources.format import Format, known_formats, with_options
from bucketdata.transforms.overlay import Address, Link, Overlay, is_cell
from bucketdata.transforms.reader import ChunkReader
from bucketdata.transforms.sentence import Sentence, link_of

_PLACES = ('line', 'document')


class Cells(Sequence[Any]):
    """The `values` of a `ChunkSentence`. They read through the overlay of their `link`, and assign to it."""

    def __init__(self, reader: ChunkReader, row: int, documents: Documents, link: Link) -> None:
        self.reader = reader
        self.row = row
        self.link = link
        self._documents = documents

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
        if self.reader.hides(slot) and not self.link.overlay.latest(self.link.row, slot):
            return None
        if others := self.reader.overlapping[slot]:
            assigned = self.assigned()
            if not assigned.keys().isdisjoint(others):
                return self.reader.remade(
                    self.row, slot, {at: assigned[at] for at in (slot, *others) if at in assigned}
                )
        return self.link.overlay.shown(self.link.row, slot, partial(self.reader.cell, self.row, slot))

    def __setitem__(self, slot: Address, value: Any) -> None:
        self.link.assign(slot if isinstance(slot, str) else range(len(self))[slot], value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Cells:
        scratch = Cells(self.reader, self.row, self._documents, Link(Overlay(), self.row))
        for slot, value in self.assigned().items():
            scratch[slot] = copy.deepcopy(value, memo)
        return scratch

    def place(self, name: str) -> int:
        """The sentence's 'line' or its 'document'."""
        if name == 'line':
            return self.reader.line(self.row)
        return int(self._documents.of_chunk(self.reader.info.number)[self.row])

    def document(self) -> Document:
        return self._documents.numbered([self.place('document')])[0]

    def are_assigned(self, slots: Iterable[int]) -> bool:
        """Whether anything was assigned that changes one of these cells."""
        return (
            not self.assigned().keys().isdisjoint(at for each in slots for at in (each, *self.reader.overlapping[each]))
        )

    def assigned(self) -> dict[Address, Any]:
        assigned = self.link.overlay.assigned(self.link.row)
        return {slot: each.value for slot, each in assigned.items() if is_cell(slot)}


class _FormatSentence(Sentence):
    """Offers what its format knows of it, unless a field or an attribute has that name."""

    def __repr__(self) -> str:
        """A line feed turns this into a complete entry of a file."""
        format, text, _ = self._source()
        cells = self._new_cells()
        text = format.render(text, cells) if cells else text
        return (text if format._takes_returns else text.replace('\r\n', '\n')) + '\n' * (format.gap - 1)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            found = None if name.startswith('_') or 'values' not in vars(self) else self._offered(name)
            if found is None:
                raise
            return found

    def _offered(self, name: str) -> Any:
        format, text, bound = self._source()
        if name in format._annotations:
            return self._annotation(name, partial(self._read_annotation, name))
        if name != 'meta':
            return format._sentence_attribute(self, name)
        comments, record = format._sentence_meta(text)
        return comments | {key: value for key, value in record.items() if key not in bound}

    def _read_annotation(self, name: str) -> Any:
        format, text, _ = self._source()
        try:
            return format._annotations[name].read(format, text)
        except LineError as error:
            raise FormatError(f'{self._locate(error.line)}: {error}') from error

    def _annotation(self, name: str, read: Callable[[], Any]) -> Any:
        """What was assigned, or else what `read` gives. That may be changed in place."""
        raise NotImplementedError

    def _locate(self, line: int) -> str:
        raise NotImplementedError

    def _source(self) -> tuple[Format, str, Sequence[str]]:
        """The format, the sentence's text in the source, and each slot's column."""
        raise NotImplementedError

    def _new_cells(self) -> dict[str, Any]:
        raise NotImplementedError


class ChunkSentence(_FormatSentence):
    """Pickled or copied, it becomes a `DetachedSentence`, so that it does not take its chunk along."""

    values: Cells

    @staticmethod
    def _at(reader: ChunkReader, row: int, documents: Documents, link: Link | None = None) -> ChunkSentence:
        """Without a link it is in no corpus, and has an overlay to itself."""
        sentence = object.__new__(ChunkSentence)
        vars(sentence).update(
            transform=reader.transform,
            index=reader.info.first_index + int(reader.chunk.numbers[row]),
            values=Cells(reader, row, documents, Link(Overlay(), row) if link is None else link),
            fields={} if link is None else link,
        )
        return sentence

    def __setattr__(self, name: str, value: Any) -> None:
        annotation = self.values.reader.format._annotations.get(name)
        if annotation and name not in self.maps and name not in vars(self) and annotation.fits(value):
            self.values[f'<{name}>'] = value
            return
        if name == 'values' and link_of(self) is None:
            # A subclass's `load` may give it any values, also for slots that it adds.
            vars(self).update(self._detached())
            object.__setattr__(self, '__class__', DetachedSentence)
        Sentence.__setattr__(self, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (DetachedSentence,), self._detached() | {'fields': dict(self.fields)}

    def _raw_length(self) -> int:
        return int(self.values.reader.chunk.lengths[self.values.row])

    def _example(self, slot: int) -> Any:
        return self.values.reader.example(slot)

    def _offered(self, name: str) -> Any:
        return self.values.place(name) if name in _PLACES else super()._offered(name)

    def _source(self) -> tuple[Format, str, Sequence[str]]:
        return self.values.reader.format, self.values.reader.text(self.values.row), self.values.reader.names

    def _annotation(self, name: str, read: Callable[[], Any]) -> Any:
        return self.values.link.overlay.shown(self.values.link.row, f'<{name}>', read)

    def _locate(self, line: int) -> str:
        return self.values.reader.locate(self.values.row, line)

    def _new_cells(self) -> dict[str, Any]:
        assigned = self.values.assigned()
        return self.values.reader.writable(self.values.row, assigned)[0] if assigned else {}

    def _detached(self) -> dict[str, Any]:
        """The attributes of a `DetachedSentence` like this one."""
        reader = self.values.reader
        row = self.values.row
        origin = {
            'format': reader.format.name,
            'reader': vars(reader.format),
            'excerpt': reader.text(row),
            'columns': list(reader.names),
            'values': [None if reader.hides(slot) else reader.cell(row, slot) for slot in range(len(reader.names))],
            **{name: self.values.place(name) for name in _PLACES},
            **({'class_names': reader.class_names} if reader.class_names else {}),
            'in_document': list(self.values.document()),
            **({'spaces': reader.spaces(row)} if reader.info.is_plain else {}),
        }
        annotations = {at.strip('<>'): value for at, value in self.values.assigned().items() if isinstance(at, str)}
        return {**annotations, **vars(self), 'values': list(self.values), '_origin': origin}


class DetachedSentence(_FormatSentence):
    """A format's sentence that holds its own values and text. Caches store its name, and the keys of `_origin`."""

    _origin: dict[str, Any]

    def _offered(self, name: str) -> Any:
        return self._origin.get(name) if name in _PLACES else super()._offered(name)

    def _source(self) -> tuple[Format, str, Sequence[str]]:
        kind = {kind.name: kind for kind in known_formats()}[self._origin['format']]
        return with_options(kind, self._origin['reader']), self._origin['excerpt'], self._origin['columns']

    def _new_cells(self) -> dict[str, Any]:
        triples = zip(self._origin['columns'], as_lists(self.values), as_lists(self._origin['values']), strict=False)
        cells = {column: new for column, new, old in triples if repr(new) != repr(old)}
        annotations = ((name, each) for name, each in self._source()[0]._annotations.items() if name in vars(self))
        return cells | {f'<{name}>': vars(self)[name] for name, each in annotations if each.fits(vars(self)[name])}

    def _annotation(self, name: str, read: Callable[[], Any]) -> Any:
        return vars(self).setdefault(name, read())

    def _locate(self, line: int) -> str:
        return f'line {self._origin.get("line", 1) + line}'

    def _class_names(self, slot: int) -> list[str] | None:
        column = dict(enumerate(self._origin['columns'])).get(slot)
        return cast(list[str] | None, self._origin.get('class_names', {}).get(column))
