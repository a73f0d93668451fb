"""Turns assigned sentences into their new text, and keeps count of what the user should be told."""

import logging
from collections.abc import Collection
from typing import Any, cast

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.tensors import as_lists
from bucketdata.building.rows import Rows
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.corpus.corpus import Corpus, NewCells
from bucketdata.fields.kind import kind_of
from bucketdata.transforms.overlay import Link, Overlay
from bucketdata.transforms.sentence import OWN_ATTRIBUTES, Sentence
from bucketdata.transforms.transform import all_fields, slots_of
from bucketdata.writing.columns import Plain, PlainFinder

logger = logging.getLogger(__name__)


class Patcher:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        transform = rows.members[0].corpus.transform
        self._slots = slots_of(transform)
        fields: list[Any] = [field for field in all_fields(transform) if kind_of(field).uses_vocab]
        self._specials = {field.name: getattr(field, 'specials', ()) for field in fields}
        # By field, where a special token was first written as a label, and all the sentences in which one was.
        self._misused: dict[str, tuple[str, set[tuple[Corpus, int]]]] = {}
        self._columns_tried: set[str] = set()
        self._finders: dict[Corpus, PlainFinder] = {}

    def plain(self, corpus: Corpus, overlay: Overlay, rows: Array) -> Plain:
        """What these rows were assigned, as columns. The sentences that this leaves out each need a `patch`."""
        if corpus not in self._finders:
            self._finders[corpus] = PlainFinder(corpus, self._specials)
        return self._finders[corpus].find(overlay, rows)

    def patch(self, corpus: Corpus, sentence: Sentence) -> tuple[NewCells, bytes | None]:
        """A sentence's new cells and its output, which is `None` if it is as in the source."""
        link = cast(Link, sentence.fields)
        assigned = {at: each for at, each in link.overlay.assigned(link.row).items() if corpus.writes(at)}
        for each in assigned.values():
            corpus.require_one_value(link.row, each)
            for name, given in each.by_field.items():
                value = as_lists(given) if self._specials.get(name) else None
                if (special := _first_among(value, self._specials.get(name, ()))) is not None:
                    token = value.index(special) if isinstance(value, list | tuple) and special in value else None
                    if name not in self._misused:
                        self._misused[name] = f'{special!r} at {corpus.locate(link.row, token)}', set()
                    self._misused[name][1].add((corpus, link.row))
        cells, patch = corpus.patch(link.row, sentence, {at: each.value for at, each in assigned.items()})
        # Each column's first new value is tried, so that one of a wrong type is refused early in a pass.
        if isinstance(corpus, ChunkCorpus) and not self._columns_tried.issuperset(cells):
            reader, row = corpus.place(link.row)
            reader.format._try_writing(reader.chunk, row, cells)
            self._columns_tried.update(cells)
        return cells, patch

    def report(self) -> None:
        corpora = [member.corpus for member in self._rows.members]
        unwritten = (at for corpus in corpora for at in corpus.overlay.addresses() if not corpus.writes(at))
        names = {str(at) for at in unwritten if not str(at).startswith('_')}
        if strays := names - {*self._slots, *OWN_ATTRIBUTES, 'document', 'ranges'}:
            logger.warning(
                'Values were assigned to %s, which no field is called, so they are not written. '
                'To write predictions, assign them to one of %s.',
                ', '.join(map(repr, sorted(strays))),
                list(self._slots),
            )
        if 'ranges' in names - self._slots.keys():
            logger.warning(
                "What was assigned to 'ranges' is not written. Multiword tokens are a list such as [(1, 2, 'du')], or "
                'an empty one, and are assigned to sentences of CoNLL, not to the rows of by_predicate or by_document.'
            )
        for name, (first, sentences) in self._misused.items():
            logger.warning(
                'Field %r was assigned a special token as a label in %d sentence(s), starting with %s. '
                'Mask the special ids before choosing labels, and leave out bos, eos and padding.',
                name,
                len(sentences),
                first,
            )


def _first_among(value: Any, tokens: Collection[Any]) -> str | None:
    if isinstance(value, str):
        return value if value in tokens else None
    items = value if tokens and isinstance(value, list | tuple) else ()
    if set(map(type, items)) == {str} and set(tokens).isdisjoint(items):
        return None
    return next((found for item in items if (found := _first_among(item, tokens)) is not None), None)
