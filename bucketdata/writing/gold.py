"""The source's labels in a file of predictions, where they would score: blanked, or else reported."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.building.rows import Rows
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.corpus.corpus import Excerpt
from bucketdata.errors import FormatError, LineError
from bucketdata.fields.kind import kind_of
from bucketdata.sources.format import Blanks, Format
from bucketdata.transforms.overlay import Address
from bucketdata.transforms.transform import active_fields, fields_in, slots_of, slots_read
from bucketdata.writing.new_cell import NewCell
from bucketdata.writing.request import Request

logger = logging.getLogger(__name__)

# Gives the new cells of the sentence with one of `Rows.numbers`, as `Corpus.cell_key` calls them.
GetNewCells = Callable[[int], Mapping[Any, NewCell]]


def require_blankable(request: Request) -> None:
    for corpus in (member.corpus for member in request.rows.members if len(member.corpus)):
        excerpt = corpus.excerpt(0)
        if excerpt is None or not excerpt.format._can_blank:
            raise ValueError(
                f'blank=True is for the sentences of CoNLL, Columns and Segments, and those of {corpus.name} are not. '
                'Assign a placeholder to what is not predicted.'
            )
    if n_skipped := _n_skipped(request):
        raise ValueError(
            f'blank=True cannot blank the {n_skipped} sentence(s) that on_error or proj left out. Read the file '
            'without those options or, to leave those sentences out of the output, write dataset.select(slice(None)).'
        )


class Gold:
    """For a file in which the `predicted` slots, among those `assigned` to, got predictions.

    `has_places` says whether any cell may have been assigned in part.
    """

    def __init__(
        self,
        request: Request,
        assigned: Collection[int],
        predicted: Collection[Address],
        new_cells: GetNewCells,
        has_places: bool,
    ) -> None:
        self._request = request
        self._assigned = assigned
        self._predicted = predicted
        self._new_cells = new_cells
        self._has_places = has_places
        transform = request.rows.members[0].corpus.transform
        slots = slots_of(transform)
        fields = (field for slot in transform.tgt for field in fields_in(slot) if field.name in slots)
        self._targets = {slots[field.name]: field.name for field in fields}
        read = (slots_read(transform, kind_of(field)) for field in active_fields(transform, training=False))
        self._inputs = {slot for own in read for slot in own} - {*self._targets, *predicted}
        first = request.rows.first_excerpt()
        self._format = first.format if first else Format()
        self._predicted_columns = [_column(first, slot) for slot in predicted] if first else []
        # How many sentences keep something beside their predictions, by the phrase that reports it.
        self._kept = Counter[str]()
        self._has_blanked_edits = False

    @property
    def needs_all(self) -> bool:
        """Whether a sentence that has new columns must be `treated` too."""
        return self._request.blank or self._has_places or self._format._may_keep_beside(self._predicted_columns)

    def treated(self, number: int, patch: bytes | None) -> bytes | None:
        """The output of the sentence with one of `Rows.numbers`, given its patch."""
        if self._request.blank:
            return self._blanked(number, patch)
        if patch is not None and self._format._may_keep_beside(self._predicted_columns):
            self._kept.update(self._format._kept_beside(patch))
        if patch is not None and self._has_places and any(map(NewCell.keeps_labels, self._new_cells(number).values())):
            self._kept['roles for the predicates that got no prediction'] += 1
        return patch

    def report(self, seen: Array, how_missed: str) -> None:
        """`seen` are the numbers of the sentences that got predictions. A warning says `how_missed` of the others."""
        rows, served, output, is_blank, _ = self._request
        if self._has_blanked_edits:
            logger.warning(
                '%s: blank=True has also blanked some edits, as it does gold labels. A build or a copy turns '
                'predictions into edits. To keep those, write before it, or bind their column as an input.',
                output.name,
            )
        n_missed = self._n_missed(served.select(np.flatnonzero(~np.isin(served.numbers, seen))))
        if is_blank:
            self._report_unblanked(n_missed + len(rows) - len(served))
            if n_missed and not len(seen):
                logger.warning(f'{output.name}: all {n_missed} sentence(s) {how_missed}. Call writer.write(batch).')
            return
        remedy = 'Before you score the file, write it with blank=True.' if self._format._can_blank else ''
        counts = {how_missed: n_missed}
        if self._predicted:
            counts["that max_len left out keep the source's labels"] = len(rows) - len(served)
            counts["that on_error or proj left out keep the source's labels"] = _n_skipped(self._request)
            counts |= {f"keep the source's {what}": count for what, count in self._kept.items()}
        for what, count in counts.items():
            if count:
                logger.warning(f'{output.name}: {count} sentence(s) {what}. {remedy}'.rstrip())
        if names := self._unpredicted_targets():
            logger.warning(
                "%s: nothing was predicted for the target(s) %s, so they keep the source's labels. %s",
                output.name,
                ', '.join(map(repr, names)),
                remedy or 'Before you score the file, predict them too, or assign them a placeholder such as "_".',
            )

    def _report_unblanked(self, n_unseen: int) -> None:
        """An annotation such as `ranges` is never blanked, even where others were predicted."""
        name = self._request.output.name
        for annotation in (each.strip('<>') for each in self._predicted if isinstance(each, str) and n_unseen):
            logger.warning(f"{name}: {n_unseen} sentence(s) got no prediction, and keep the source's {annotation}.")

    def _n_missed(self, missed: Rows) -> int:
        """Where predicates were served, a sentence without any is in no batch, and lacks nothing."""
        if not self._has_places:
            return len(missed)
        places = map(missed.corpus_of, missed.numbers.tolist())
        slots = [slot for slot in self._predicted if isinstance(slot, int)]
        return sum(any(corpus.has_labels(slot, np.array([row])) for slot in slots) for corpus, row in places)

    def _unpredicted_targets(self) -> list[str]:
        rows = self._request.rows
        is_training = rows.members[0].corpus.transform.training
        if not self._predicted or (is_training and self._targets.keys().isdisjoint(self._predicted)):
            return []
        shares = rows.by_member()
        unassigned = (slot for slot in self._targets if slot not in self._assigned)
        kept = (slot for slot in unassigned if any(each.corpus.has_labels(slot, own) for each, _, own in shares))
        return [self._targets[slot] for slot in kept]

    def _blanked(self, number: int, patch: bytes | None) -> bytes:
        corpus, row = self._request.rows.corpus_of(number)
        excerpt = corpus.excerpt(row)
        assert excerpt is not None
        cells = {name: NewCell(value, is_edit=True) for name, value in excerpt.changed.items()}
        cells |= {_column(excerpt, key): cell for key, cell in self._new_cells(number).items()}
        inputs, targets = ([_column(excerpt, slot) for slot in slots] for slots in (self._inputs, self._targets))
        # Beside predictions, an edit is a label that was corrected or converted.
        kept = [name for name, cell in cells.items() if not (cell.is_edit and self._predicted)]
        in_part = {name: cell.alone() for name, cell in cells.items() if cell.places is not None}
        try:
            text = excerpt.with_patch(patch)
            text = excerpt.format.render(text, in_part) if in_part else text
            blanked = excerpt.format._blanked(text, Blanks(inputs, targets, kept))
            if len(kept) < len(cells) and not self._has_blanked_edits:
                self._has_blanked_edits = blanked != excerpt.format._blanked(text, Blanks(inputs, targets, cells))
            return blanked.encode()
        except LineError as error:
            raise FormatError(f'{corpus.locate(row)}: {error}') from error


def _column(excerpt: Excerpt, key: Any) -> str:
    return excerpt.names[key] if isinstance(key, int) and key < len(excerpt.names) else str(key)


def _n_skipped(request: Request) -> int:
    """The sentences that the reader left out, and that a copy of the source has all the same."""
    corpus = request.rows.members[0].corpus
    if request.rows.index is not None or not isinstance(corpus, ChunkCorpus):
        return 0
    return sum(info.n_found - info.n_sentences for info in corpus.infos)
