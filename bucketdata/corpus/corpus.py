"""`Corpus`: read-only text by row, and over it the overlay of what was assigned. It knows nothing of ids."""

import logging
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import islice, pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.tensors import as_lists
from bucketdata.corpus.own_documents import named_document, named_documents
from bucketdata.errors import FormatError
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.sources.documents import Document
from bucketdata.sources.format import Format
from bucketdata.support.checksums import spelled
from bucketdata.transforms.cells import ChunkSentence, DetachedSentence
from bucketdata.transforms.overlay import ABSENT, Address, Assigned, Link, Overlay, is_cell
from bucketdata.transforms.sentence import Sentence, cells_for, restore, scratch_copy
from bucketdata.transforms.transform import Transform, field_named, slots_of, slots_read

logger = logging.getLogger(__name__)

# A sentence's new cells, under whatever `Corpus.patch_of` takes.
NewCells = dict[Any, Any]
# The sentences that a user holds are looked at in turns, or each view would have to go through them all.
_HELD_AT_ONCE = 1024


class Excerpt(NamedTuple):
    """A sentence as a format has read it. `names` are the slots' columns. If it was plain text, it has `spaces`."""

    format: Format
    text: str
    names: Sequence[str]
    spaces: Sequence[str] | None
    # The cells in which a copy differs from that text.
    changed: Mapping[str, Any] = {}

    def with_patch(self, patch: bytes | None) -> str:
        """The sentence's output, without any gap after it."""
        if patch is not None:
            return patch.decode().rstrip('\n')
        return self.format.render(self.text, self.changed) if self.changed else self.text


class Corpus:
    """Sentences by row. In memory, a row always gives the same object.

    This class is for sentences that hold their own values, and in which any attribute may decide what a field reads.
    """

    # Whether several rows may stand for one sentence of a file.
    repeats_sentences = False

    def __init__(self, transform: Transform, name: str, is_cached: bool = False) -> None:
        self.transform = transform
        self.name = name
        self.overlay = Overlay(is_cached)
        self.sentences: dict[int, Sentence] = {}
        # The rows among those whose sentences show some build's ids, and so keep that build alive.
        self.with_ids: set[int] = set()
        # The same, where the user held the sentence when `release_ids` last looked. The longest unseen come first.
        self._held: dict[int, None] = {}
        # The user's own classes among the sentences.
        self.classes: list[type[Sentence]] = []
        self._adler = 1
        # That is of the text, and this of any numbers that count.
        self._numbers_crc: int | None = None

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

    def read(self, row: int) -> Sentence:
        """A new sentence as it is in the source, for a corpus that does not hold them all."""
        raise IndexError(row)

    def sentence(self, row: int, overlay: Overlay | None = None) -> Sentence:
        """The sentence that users get. It shows what was assigned, and assigns to that overlay or to the corpus's."""
        overlay = overlay or self.overlay
        sentence = self.sentences.get(row)
        if sentence is None:
            sentence = self._linked(Link(overlay, row))
            if not overlay.is_cached:
                sentence = self.sentences.setdefault(row, sentence)
        self._watch(sentence, overlay, row)
        return sentence

    def served(self, row: int) -> Sentence:
        """A sentence as builds see it: with its edits and without its predictions. It is only to be read."""
        own = self.sentences.get(row)
        if own is None:
            return self._with(row, self.overlay.edited(row))
        predicted = self.overlay.predicted(row)
        sentence = scratch_copy(own) if predicted else own
        for address, prediction in predicted.items():
            restore(sentence, address, prediction.replaced)
        return sentence

    def in_source(self, row: int, slot: int) -> Any:
        """A cell as it was before anything was assigned to it."""
        first = self.overlay.edited(row).get(slot) or self.overlay.predicted(row).get(slot)
        if first is not None and first.replaced is not ABSENT:
            return first.replaced
        return (self.read(row) if first else self.served(row)).values[slot]

    def release_ids(self) -> None:
        """Free the builds that only this corpus's sentences hold. Whoever gives one out next links it anew."""
        rows = {*self.with_ids, *islice(self._held, _HELD_AT_ONCE)}
        self.with_ids -= rows
        for row in rows:
            self._held.pop(row, None)
            if _n_references(self.sentences, row) == _UNHELD:
                cast(Link, self.sentences[row].fields).holder = None
            else:
                self._held[row] = None

    def values(self, name: str, rows: Array) -> list[Any]:
        """A field's raw values as its sentences show them."""
        return [getattr(self.sentence(row), name) for row in rows.tolist()]

    def cells(self, kind: Kind, rows: Array) -> list[tuple[Any, ...]]:
        """For each row, the cells from which a field's ids are made."""
        return [cells_for(self.served(row), kind) for row in rows.tolist()]

    def snapshot(self, kind: Kind) -> Callable[[int], tuple[Any, ...]]:
        """A function from a row to its `cells`, which later assignments do not affect."""
        return partial(
            self._cells_with, kind, {address: dict(by_row) for address, by_row in self.overlay.edits.items()}
        )

    def addresses_read(self, kind: Kind) -> Collection[Address]:
        """Those whose edits outdate a field's ids."""
        return self.overlay.n_edits.keys()

    def version(self, kind: Kind) -> int:
        """0 while what a field reads is as in the source, and higher with every edit."""
        return sum(self.overlay.n_edits[address] for address in self.addresses_read(kind))

    def n_edits(self) -> int:
        self.overlay.settle()
        return self.overlay.n_edits.total()

    def promote(self, name: str, rows: Array) -> None:
        """Turn the predictions that a field reads into edits."""
        self._settle(rows)
        if not self.overlay.predictions or name not in slots_of(self.transform):
            return
        slots = slots_read(self.transform, kind_of(field_named(self.transform, name)))
        addresses: list[Address] = [*slots, *self._overlapping_any(slots), name]
        if sum(self.overlay.promote(address, rows) for address in addresses):
            logger.warning(
                f'{self.name}: field {name!r} is built from predictions that were assigned to batches, which '
                "turns them into edits. To keep the source's values, predict on a copy: Dataset(transform, dataset)."
            )
        for address in list(self.overlay.predictions):
            if not is_cell(address) and self.writes(address):
                self.overlay.promote(address, rows)

    def require_one_value(self, row: int, assigned: Assigned) -> None:
        """Refuse different values for the fields of one column, of which only the last would count."""
        for (first, value), (second, other) in pairwise(assigned.by_field.items()):
            if as_lists(value) != as_lists(other):
                raise FormatError(
                    f'{self.locate(row)}: {first!r} and {second!r} share a column, and were assigned different values. '
                    "Join them into the column's one value, and assign that to both."
                )

    def check_edits(self, fields: Sequence[RawField], rows: Array | None) -> set[int]:
        """Raise for edits of which these fields cannot be built. Returns the rows that have any."""
        self._settle(None if any(map(_reads_context, fields)) else rows)
        slots = slots_of(self.transform)
        edited = set[int]()
        for field in fields:
            by_row = self.overlay.edits.get(slots.get(field.name, -1), {})
            own = by_row.keys() if rows is None or not by_row else by_row.keys() & rows.tolist()
            for row in sorted(own):
                self.require_one_value(row, by_row[row])
            edited.update(own)
        return edited

    def column_key(self, slot: int) -> Any:
        """What a slot holds, for the key of a field's layers."""
        return slot

    def class_names(self, slot: int) -> list[str] | None:
        """What a column calls the numbers in it, if it is a Hugging Face `ClassLabel`."""
        first = self.served(0) if len(self) else None
        return first._class_names(slot) if isinstance(first, DetachedSentence) else None

    def overrides(self, hook: str) -> bool:
        """Whether a class of these sentences has its own version of a method of `Sentence`."""
        return any(getattr(kind, hook) is not getattr(Sentence, hook) for kind in self.classes)

    def raw_lengths(self) -> Array:
        """Each sentence's number of tokens."""
        return np.array([sentence._raw_length() for sentence in self.sentences.values()], np.int64)

    def documents(self, rows: Array) -> list[Document]:
        if 'document' in slots_of(self.transform):
            documents = named_documents(self.values('document', np.arange(rows.max(initial=-1) + 1)))
            return [documents[row] for row in rows.tolist()]
        return [self._document_of(self.sentence(row)) for row in rows.tolist()]

    def neighbourhoods(self) -> list[Any]:
        """For each row, a value that it shares with the rows beside it if they are its context."""
        return [document.key for document in self.documents(np.arange(len(self)))]

    def locate(self, row: int, token: int | None = None) -> str:
        """The place that an error names."""
        return f'{self.name}: sentence {row}'

    def checksum(self) -> str:
        """Tells this corpus from another, alike in memory and cached. Loader states store it."""
        return spelled(self._adler, self._numbers_crc)

    def writes(self, address: Address) -> bool:
        """Whether what is assigned there may show in the output."""
        return True

    def has_labels(self, slot: int, rows: Array) -> bool:
        """Whether the output is known to keep any of the source's values in that slot."""
        origins = (vars(self.served(row)).get('_origin') for row in (rows.tolist() if self._has_copies() else ()))
        cells = (origin['values'][slot] for origin in origins if origin and slot < len(origin['values']))
        return any(isinstance(cell, tuple | list) and any(each != '_' for each in cell) for cell in cells)

    def excerpt(self, row: int) -> Excerpt | None:
        """`None` for a sentence of the user's own class."""
        sentence = self.served(row)
        if isinstance(sentence, ChunkSentence):
            reader = sentence.values.reader
            spaces = reader.spaces(sentence.values.row) if reader.info.is_plain else None
        elif isinstance(sentence, DetachedSentence):
            spaces = sentence._origin.get('spaces')
        else:
            return None
        return Excerpt(*sentence._source(), spaces, sentence._new_cells())

    def may_be_plain(self) -> bool:
        """Whether any of the sentences may have been plain text."""
        return self._has_copies()

    def patch(self, row: int, sentence: Sentence, assigned: Mapping[Address, Any]) -> tuple[NewCells, bytes | None]:
        """What was assigned as new cells, and the sentence's output. That is `None` if it is as in the source."""
        cells = dict(assigned)
        # A cached batch's sentence does not show the edits that were made after it.
        is_stale = self.overlay.is_cached and self.overlay.edited(row)
        return cells, self.patch_of(row, cells) if is_stale else str(sentence).encode()

    def cell_key(self, row: int, address: Address) -> Any:
        """What `patch` calls an address among the new cells."""
        return address

    def patch_of(self, row: int, cells: NewCells) -> bytes:
        """The output of a sentence with these new cells."""
        sentence = scratch_copy(self.served(row))
        for address, value in cells.items():
            restore(sentence, address, value)
        return str(sentence).encode()

    def _settle(self, rows: Array | None) -> None:
        """Record what was changed in place in these rows, or in all if that is less work."""
        if rows is not None and len(rows) < len(self.overlay.watches):
            self.overlay.settle(rows.tolist())
        else:
            self.overlay.settle()

    def _has_copies(self) -> bool:
        return not {ChunkSentence, DetachedSentence}.isdisjoint(self.classes)

    def _overlapping_any(self, slots: Sequence[int]) -> list[Address]:
        """The other addresses whose new values change the cells of these slots."""
        return []

    def _document_of(self, sentence: Sentence) -> Document:
        if isinstance(sentence, ChunkSentence) and 'document' not in vars(sentence):
            return sentence.values.document()
        if isinstance(sentence, DetachedSentence) and 'document' not in vars(sentence):
            if 'in_document' in sentence._origin:
                return Document(*sentence._origin['in_document'])
            if 'document' in sentence._origin:
                return Document(f'{self.name} {self.checksum()} {sentence._origin["document"]}')
        if not hasattr(sentence, 'document'):
            raise ValueError(
                f'The sentences of {self.name} do not say which document they are in. Set sentence.document in your '
                'load or, if it passes on the sentences of a built-in format, rebuild its cache with binarize=True.'
            )
        return named_document(sentence.document)

    def _linked(self, link: Link) -> Sentence:
        self.overlay.settle([link.row])  # The link's may be a batch's overlay, which settles only its own watches.
        sentence = self._with(link.row, link.overlay.assigned(link.row))
        vars(sentence)['fields'] = link
        return sentence

    def _watch(self, sentence: Sentence, overlay: Overlay, row: int) -> None:
        """All the sentences of one row share their values."""
        values = list(sentence.values) if isinstance(sentence.values, tuple) else sentence.values
        vars(sentence)['values'] = overlay.watch(row, values).values

    def _with(self, row: int, assigned: Mapping[Address, Assigned]) -> Sentence:
        sentence = self.read(row)
        for address, each in assigned.items():
            restore(sentence, address, each.value)
        return sentence

    def _cells_with(self, kind: Kind, edits: Mapping[Address, Mapping[int, Assigned]], row: int) -> tuple[Any, ...]:
        own = {address: by_row[row] for address, by_row in edits.items() if row in by_row}
        return cells_for(self._with(row, own), kind)


def _reads_context(field: RawField) -> bool:
    """Whether a row's ids depend on other rows."""
    windows = kind_of(field).windows
    return windows is not None and bool(windows.context)


def _n_references(sentences: Mapping[int, Any], row: int) -> tuple[int, int]:
    """Those to a sentence and to its `fields`, which the cells of a format's sentence also refer to."""
    is_shared = hasattr(sentences[row].values, 'link')
    return sys.getrefcount(sentences[row]), sys.getrefcount(sentences[row].fields) - is_shared


_UNHELD = _n_references({0: SimpleNamespace(values=[], fields={})}, 0)
