"""The sentences of a built-in format: views on a row, with an overlay for assignments."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from bucketdata.formats.reader import READERS, plain_values
from bucketdata.formats.sentence import Sentence

if TYPE_CHECKING:
    from bucketdata.formats.chunked import ChunkedCorpus


class Cells(Sequence[Any]):
    """A view's `values`. A cell is read when it is asked for."""

    def __init__(self, corpus: ChunkedCorpus, row: int) -> None:
        self.corpus, self.row = corpus, row
        self.assigned: dict[int, Any] = {}
        # Mutable values that were handed out, and may have been changed in place.
        self._lent: dict[int, Any] = {}
        self._is_scratch = False

    def __repr__(self) -> str:
        return repr(list(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cells | list | tuple) and list(self) == list(other)

    def __len__(self) -> int:
        return self.corpus.n_slots

    def __getitem__(self, slot: Any) -> Any:
        slot = range(len(self))[slot]
        if isinstance(slot, range):
            return [self[position] for position in slot]
        if slot in self.assigned:
            return self.assigned[slot]
        if self.corpus.transform._hides(slot):
            return None
        if slot in self._lent:
            return self._lent[slot]
        value = self.corpus.cell(self.row, slot)
        return self._lent.setdefault(slot, value) if isinstance(value, list | dict) else value

    def __setitem__(self, slot: int, value: Any) -> None:
        slot = range(len(self))[slot]
        self.assigned[slot] = value
        if not self._is_scratch:
            self.corpus.assigned_slots.add(slot)

    def __deepcopy__(self, memo: dict[int, Any]) -> Cells:
        scratch = copy.copy(self)
        scratch.assigned, scratch._lent, scratch._is_scratch = copy.deepcopy(self.assigned, memo), {}, True
        return scratch

    def current(self, slot: int, in_source: Any) -> Any:
        return self.assigned.get(slot, self._lent.get(slot, in_source))

    def edits(self) -> dict[int, Any]:
        changed = {slot: value for slot, value in self._lent.items() if value != self.corpus.cell(self.row, slot)}
        return changed | self.assigned


class RowSentence(Sentence):
    """Pickled or copied, it becomes a `DetachedSentence`, so that it does not take its corpus along."""

    values: Cells

    def __repr__(self) -> str:
        return self.values.corpus.display(self.values.row, self.values.edits())

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (DetachedSentence,), self.detached_state() | {'fields': dict(self.fields)}

    def detached_state(self) -> dict[str, Any]:
        corpus, row = self.values.corpus, self.values.row
        reader, chunk, local = corpus.place(row)
        slots = range(len(self.values))
        origin = {
            'format': reader.name,
            'reader': vars(reader),
            'excerpt': reader.excerpt(chunk, local),
            'columns': [corpus.transform._column(slot, reader) for slot in slots],
            'values': [None if corpus.transform._hides(slot) else corpus.cell(row, slot) for slot in slots],
        }
        return {**vars(self), 'values': list(self.values), '_origin': origin}

    def _may_differ(self, original: Sentence, name: str) -> bool:
        return self.maps[name] in self.values.edits()

    def _raw_length(self) -> int:
        _, chunk, local = self.values.corpus.place(self.values.row)
        return int(chunk.lengths[local])


class DetachedSentence(Sentence):
    """A built-in format's sentence that holds its own values and text, all as plain data."""

    _origin: dict[str, Any]

    def __repr__(self) -> str:
        origin = self._origin
        reader = READERS[origin['format']](**origin['reader'])
        triples = zip(origin['columns'], self.values, origin['values'], strict=False)
        edits = {column: new for column, new, old in triples if repr(plain_values(new)) != repr(plain_values(old))}
        return reader.display(reader.render(origin['excerpt'], edits) if edits else origin['excerpt'])
