"""What a build can tell of its batches before a model meets them."""

import logging
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import combinations

import numpy as np

from bucketdata.arrays.ids import Charts
from bucketdata.arrays.ragged import Array
from bucketdata.arrays.tensors import as_lists
from bucketdata.building.rows import Member, Rows
from bucketdata.building.sizes import constant_gap, n_roots
from bucketdata.fields.id_kind import IdKind, id_kind_of
from bucketdata.fields.kind import Beside
from bucketdata.transforms.transform import length_fields, slots_of

logger = logging.getLogger(__name__)

_HUGE = 1 << 30


def check_fields(rows: Rows, lens: Array, kinds: Mapping[str, IdKind]) -> None:
    shares = cache(rows.by_member)

    def check_member(number: int, member: Member) -> None:
        def lens_beside(name: str) -> Array:
            _, where, own = shares()[number]
            return _lens_beside(member, own, lens[where], kinds, name)

        encoders = {name: (kind, member.columns[name]) for name, kind in kinds.items() if kind.windows}
        columns = {name: member.columns[name] for name in kinds}
        corpus = member.corpus
        beside = Beside(lambda: shares()[number][2], lens_beside, columns, encoders, corpus.cells, corpus.locate)
        for name, kind in kinds.items():
            kind.check(columns[name], beside)

    for number, member in enumerate(rows.members_in_use):
        check_member(number, member)


def _lens_beside(member: Member, rows: Array, lens: Array, kinds: Mapping[str, IdKind], name: str) -> Array:
    """The field that gives the sentences' `lens` would always match them, so it gets another's of its column."""
    transform = member.corpus.transform
    slots = slots_of(transform)
    names = [field.name for field in length_fields(transform) if field.name in kinds]
    with_tokens = [each for each in names if member.columns[each].has_tokens]
    if with_tokens[:1] == [name]:
        for other in with_tokens[1:]:
            if slots[other] == slots[name] and kinds[other].reads_tokens:
                return kinds[other].measure(member.columns[other], rows).lens.astype(np.int64)
    return lens.astype(np.int64)


def warn_of_uncounted(rows: Rows, sizes: Array, kinds: Mapping[str, IdKind]) -> None:
    """Packed, a field that is longer than the budget's own has no cap on its length."""
    for name, kind in kinds.items():
        for member, where, own in rows.by_member() if kind.is_packable else ():
            counts = kind.measure(member.columns[name], own)
            if ((counts.sizes if kind.windows else counts.lens) > np.maximum(sizes[where], 1)).any():
                logger.warning(
                    'Field %r is longer than what the budget counts, so packed it may exceed batch_size. '
                    'Name it in size_by, together with the others.',
                    name,
                )
                break


def warn_of_drift(rows: Rows, kinds: Mapping[str, IdKind]) -> None:
    """Fields that differ in `bos` or `eos` do not line up when packed, and rounding may hide that from their shapes."""
    lengths = {
        name: rows.taken(name).lengths() + (n_roots(kinds.values()) if kind.is_label else 0)
        for name, kind in kinds.items()
        if kind.is_packable and all(member.columns[name].has_tokens for member in rows.members_in_use)
    }
    for first, second in combinations(lengths, 2):
        if len(rows) > 2 and (gap := constant_gap(lengths[first], lengths[second])):
            logger.warning(
                'Fields %r and %r differ by %d token(s) in every sentence, so packed they do not line up. '
                'Give them the same bos and eos, or unpack each by batch.packing.of(name).',
                first,
                second,
                gap,
            )
            return


def warn_of_huge_batches(rows: Rows, lens: Array, batch_size: int, is_packed: bool) -> None:
    """The budget counts words, so it does not see one long word, or a long sentence's chart."""
    longest = int(lens.max(initial=0))
    for number, member in enumerate(rows.members_in_use if len(rows) else ()):
        fields = (field for field in length_fields(member.corpus.transform) if field.name in member.columns)
        by_name = {field.name: id_kind_of(field).padded_columns(member.columns[field.name]) for field in fields}
        for name, column in ((name, column) for name, columns in by_name.items() for column in columns):
            # In a packed batch, each of many short sentences gets a chart as large as the longest one's.
            padding = longest / max(lens.mean(), 1) if is_packed and isinstance(column, Charts) else 1
            most_words = min(max(batch_size, longest) * padding, len(lens) * longest)
            shapes = column.arrays['shapes']
            if shapes.shape[1] < 2 or 8 * most_words * float(shapes.max()) ** (shapes.shape[1] - 1) < _HUGE:
                continue
            _, _, own = rows.by_member()[number]
            widths = shapes[own, 1:].prod(axis=1, dtype=np.float64)
            if (size := 8 * most_words * widths.max()) >= _HUGE:
                logger.warning(
                    '%s: field %r has %d entries for each word here, so a batch may take %.1f GB. Cap the pieces of a '
                    'word with fix_len, or leave long sentences out with max_len or filter().',
                    member.corpus.locate(int(own[widths.argmax()])),
                    name,
                    widths.max(),
                    size / 1e9,
                )


def unserved_predictions(rows: Rows) -> Iterator[str]:
    """A message for each active field that has predictions in these rows, and perhaps no labels of its own."""
    for member, _, own in rows.by_member():
        corpus = member.corpus
        slots = slots_of(corpus.transform)
        for name in member.columns.keys() & slots.keys():
            predicted = corpus.overlay.predictions.get(slots[name])
            if predicted and not predicted.keys().isdisjoint(own.tolist()) and not corpus.has_labels(slots[name], own):
                yield (
                    f'{corpus.name}: a pipeline serves field {name!r} as it was before its predictions. '
                    'To train on those, call build() on the dataset first, which turns them into edits.'
                )


def warn_of_own_ids(rows: Rows) -> None:
    """A loader gathers from the columns, and so does not see the ids that were put in a sentence's `fields`."""
    for member in rows.members_in_use:
        own_ids = member.corpus.overlay.own_ids
        for name in own_ids.keys() & member.columns.keys():
            row, ids = own_ids.pop(name)
            if repr(as_lists(ids)) != repr(as_lists(member.columns[name].value(row))):
                logger.warning(
                    f'{member.corpus.locate(row)}: the ids that were put in sentence.fields[{name!r}] are not served. '
                    f'Assign the raw value to sentence.{name} and build again, or change the batch in a BatchOp.'
                )
