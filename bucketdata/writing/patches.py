"""Turns assigned sentences into their new text, and keeps count of what the user should be told."""

import io
import json
import logging
from collections.abc import Collection
from typing import Any

from bucketdata.building.rows import Rows
from bucketdata.corpus.corpus import ChunkCorpus, Corpus
from bucketdata.fields.field import Field
from bucketdata.sources.format import TableFormat
from bucketdata.transforms.cells import Cells
from bucketdata.transforms.edits import RowFields
from bucketdata.transforms.sentence import OWN_ATTRIBUTES, Sentence
from bucketdata.transforms.transform import all_fields, slots_of

logger = logging.getLogger(__name__)


class Patcher:
    def __init__(self, rows: Rows) -> None:
        self._rows, transform = rows, rows.members[0].corpus.transform
        self._slots = slots_of(transform)
        self._specials = {f.name: f.specials for f in all_fields(transform) if isinstance(f, Field) and f.use_vocab}
        # By field, where a special token was first written as a label, and in how many sentences.
        self._misused: dict[str, tuple[str, int]] = {}
        self._columns_tried: set[str] = set()

    def patch(self, corpus: Corpus, sentence: Sentence) -> bytes | None:
        """A sentence's output, or `None` if it is as in the source."""
        if isinstance(home := sentence.fields, RowFields):
            corpus.require_one_value(home.row, home.raw_by_field)
            for name, value in home.raw_by_field.items():
                if (special := _first_among(value, self._specials.get(name, ()))) is not None:
                    token = value.index(special) if isinstance(value, list | tuple) and special in value else None
                    first, count = self._misused.get(name) or (f'{special!r} at {corpus.locate(home.row, token)}', 0)
                    self._misused[name] = first, count + 1
        patch = corpus.patch(sentence)
        if patch is not None and isinstance(sentence.values, Cells):
            self._try_table(sentence.values, patch)
        return patch

    def kept_patch(self, number: int) -> bytes | None:
        """The patch of one of the rows, from the edits that its corpus keeps."""
        member, row = self._rows.place(number)
        corpus = self._rows.members[member].corpus
        return self.patch(corpus, corpus.sentence(row)) if corpus.may_differ(row) else None

    def report(self) -> None:
        # A user's own sentences may write any attribute.
        corpora = [member.corpus for member in self._rows.members if isinstance(member.corpus, ChunkCorpus)]
        names = {name for corpus in corpora for name in corpus.edits.other_names if not name.startswith('_')}
        if strays := names - {*self._slots, *OWN_ATTRIBUTES, 'document'}:
            logger.warning(
                'Values were assigned to %s, which no field is called, so they are not written. '
                'To write predictions, assign them to one of %s.',
                ', '.join(map(repr, sorted(strays))),
                list(self._slots),
            )
        for name, (first, count) in self._misused.items():
            logger.warning(
                'Field %r was assigned a special token as a label in %d sentence(s), starting with %s. '
                'Mask the special ids before choosing labels, and leave out bos, eos and padding.',
                name,
                count,
                first,
            )

    def _try_table(self, cells: Cells, patch: bytes) -> None:
        """Write each column's first new value to no file, so that a wrong type is refused early in a pass."""
        format, chunk = cells.reader.format, cells.reader.chunk
        if isinstance(format, TableFormat) and not self._columns_tried.issuperset(edits := json.loads(patch)):
            format.write(
                io.BytesIO(), format.suffixes[0] if format.suffixes else '', [(chunk, {cells.row: edits})], None
            )
            self._columns_tried.update(edits)


def _first_among(value: Any, tokens: Collection[Any]) -> str | None:
    if isinstance(value, str):
        return value if value in tokens else None
    items = value if tokens and isinstance(value, list | tuple) else ()
    if set(map(type, items)) == {str} and set(tokens).isdisjoint(items):
        return None
    return next((found for item in items if (found := _first_among(item, tokens)) is not None), None)
