"""From what was assigned to each sentence's output."""

from collections.abc import Sequence
from typing import Protocol

from bucketdata.arrays.ragged import Array
from bucketdata.arrays.tensors import as_lists
from bucketdata.building.rows import Rows
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.corpus.corpus import NewCells
from bucketdata.files.reading import content_suffix
from bucketdata.sources.new_columns import NewColumn
from bucketdata.writing.gold import Gold
from bucketdata.writing.request import Request


class Changes(Protocol):
    """What was assigned to the sentences, each of which is known by one of `Rows.numbers`."""

    def columns(self, numbers: Array) -> list[NewColumn]:
        """For some sentences of one chunk. A sentence has all its new cells among these, or none."""

    def patch(self, number: int, placeholders: NewCells) -> bytes | None:
        """`None` if nothing was assigned. Otherwise the sentence also gets those cells, unless they were assigned."""


class Unchanged:
    """The `Changes` that give the source's own text."""

    def columns(self, numbers: Array) -> list[NewColumn]:
        return []

    def patch(self, number: int, placeholders: NewCells) -> bytes | None:
        return None


class Patches:
    """Makes the output in two steps: columns are spliced into many sentences, and then single ones get their `patch`.

    `added` are the slots whose columns the source lacks.
    """

    def __init__(self, request: Request, changes: Changes, added: Sequence[int], gold: Gold) -> None:
        self._rows = request.rows
        self._changes = changes
        self._added = added
        self._gold = gold
        first = self._rows.first_excerpt()
        is_strict = first is not None and first.format._strict_suffix == content_suffix(request.output.name)
        self._needs_completing = is_strict and any(member.corpus.may_be_plain() for member in self._rows.members)
        # Whether a spliced sentence may still be changed, or must be looked at.
        self.needs_all = self._needs_completing or gold.needs_all

    def columns(self, numbers: Array) -> list[NewColumn]:
        """Those to splice into some sentences of one chunk."""
        return self._changes.columns(numbers) if len(numbers) and not self._added else []

    def patch(self, number: int, spliced: bytes | None) -> bytes | None:
        """A sentence's output, or `None` if that is as in the source. `spliced` is its text, if it had columns."""
        patch = spliced or self._rendered(number)
        if self._needs_completing:
            patch = _completed(self._rows, number, patch)
        return self._gold.treated(number, patch)

    def _rendered(self, number: int) -> bytes | None:
        """Where assigned values add a column, every sentence needs it, or the file could not be read."""
        if not self._added:
            return self._changes.patch(number, {})
        corpus, row = self._rows.corpus_of(number)
        if not isinstance(corpus, ChunkCorpus):
            return self._changes.patch(number, {})
        reader, local = corpus.place(row)
        placeholders = {reader.names[slot]: as_lists(reader.cell(local, slot)) for slot in self._added}
        return self._changes.patch(number, placeholders) or corpus.patch_of(row, placeholders)


def _completed(rows: Rows, number: int, patch: bytes | None) -> bytes | None:
    corpus, row = rows.corpus_of(number)
    excerpt = corpus.excerpt(row)
    if excerpt is None or excerpt.spaces is None:
        return patch
    return excerpt.format._completed(excerpt.with_patch(patch), number + 1, excerpt.spaces).encode()
