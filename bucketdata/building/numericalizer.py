"""Runs fields over rows of a corpus: by type where that is possible, and through the cache where there is one."""

import hashlib
import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from bucketdata.arrays.ids import COLUMN_KINDS, PER_SENTENCE, Column, NamedArrays
from bucketdata.arrays.interned import MergedColumn
from bucketdata.arrays.ragged import Array, narrow
from bucketdata.building.sentence_tasks import EXAMPLES_SHOWN, SentenceJob, summarize
from bucketdata.cache.probe import probed
from bucketdata.cache.stage import Stage
from bucketdata.cache.store import Key, ReadOnlyError, Store
from bucketdata.corpus.caching import Cache
from bucketdata.corpus.corpus import Corpus
from bucketdata.corpus.keys import describe_field, needs_probe
from bucketdata.corpus.objects import LoadedObjects
from bucketdata.errors import BucketDataError, FormatError
from bucketdata.fields import by_type
from bucketdata.fields.by_sentence import ObjectColumn, RawColumn
from bucketdata.fields.encoder.field import EncodedColumn, EncoderField
from bucketdata.fields.field import Field, RawField, TokenCounts, require_vocab, tally_unseen
from bucketdata.fields.label import LabelField
from bucketdata.fields.snapshot import FieldSnapshot
from bucketdata.fields.sparse import ColumnForm, column_counts, column_ids, has_sparse_form
from bucketdata.fields.vocab import Vocab
from bucketdata.formats.conll.charts import COLUMN_FORMS
from bucketdata.sources.format import shorten
from bucketdata.support.checks import FailedAt, overrides
from bucketdata.support.fingerprint import Fingerprinter, Unfingerprintable, cache_key_of
from bucketdata.support.parallel import Workers
from bucketdata.support.tagged_json import TaggedJSON
from bucketdata.transforms.cells import DetachedSentence
from bucketdata.transforms.transform import all_fields, slots_of

logger = logging.getLogger(__name__)


class Numericalizer:
    """`rows` is always a view's, ascending, or `None` for a whole dataset."""

    def __init__(self, corpus: Corpus, cache: Cache | None, workers: Workers) -> None:
        self.corpus, self.cache, self._workers = corpus, cache, workers
        self._codec = cache.codec if cache else TaggedJSON()
        self._memory = Store()
        self._said: set[str] = set()
        # By slot, the text column of the rows that were asked for last, with their digest.
        self._merged: dict[int, tuple[str | None, MergedColumn | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_merged': {}}

    def count(self, field: Field, rows: Array | None) -> TokenCounts:
        """The distinct tokens, sorted, and their counts."""
        key = self._cache_key('counts', field)
        if self.cache is not None and key is not None:
            with suppress(ReadOnlyError):
                layer = self.cache.store.get(_of_rows(key, rows), partial(self._build_counts, field, rows))
                return self._codec.loads(layer.arrays['tokens'].tobytes()), layer.arrays['counts']
        return self._count(field, rows)

    def column(self, field: RawField, rows: Array | None, chunk_size: int) -> Column:
        """The values of this corpus's field of that name. Rows that are not among `rows` may have none."""
        field = next((own for own in all_fields(self.corpus.transform) if own.name == field.name), field)
        if not isinstance(field, Field):
            self._slot(field)
            self.corpus.check(field, rows, self._workers)
            read, is_costly = self.corpus.snapshot(field.name), self.corpus.holds_trees(field.name)
            return RawColumn(field, read, self.corpus.edits.keeps_predictions, is_costly)
        if not overrides(field, 'transform'):
            require_vocab(field)
        edits = self.corpus.edits
        for row in edits.by_field if rows is None or not edits.by_field else edits.by_field.keys() & rows.tolist():
            self.corpus.require_one_value(row, edits.by_field[row])
        if edits.keeps_predictions and edits.has_predictions(rows, self._slot(field)):
            self._say_once(
                f'{self.corpus.name}: field {field.name!r} is built from predictions that were assigned to batches, '
                "and not from the source's values. To keep those, predict on a copy: Dataset(transform, dataset)."
            )
        if isinstance(field, LabelField) and field.fn is None:
            self._require_same_classes(field)
        has_context = isinstance(field, EncoderField) and field.windows.context > 0
        layer = self._ids_layer(field, None if has_context else rows, chunk_size)
        for remark in layer.meta['remarks']:
            # Not stored as text, since the same layer serves the file under any name.
            is_placed = 'first_unseen' in layer.meta and remark == layer.meta['remarks'][-1]
            place = self.corpus.locate(*layer.meta['first_unseen']) if is_placed else self.corpus.name
            self._say_once(f'{place}: field {field.name!r} {remark}')
        if layer.meta['kind'] == 'objects':
            return ObjectColumn(layer, self._codec)
        column = COLUMN_KINDS[layer.meta['kind']](layer)
        if isinstance(field, EncoderField):
            return EncodedColumn(layer, column, field.windows, self._document_starts() if has_context else None)
        return column

    def forget_types(self) -> None:
        """Free what only counting and numericalising use."""
        self._merged.clear()

    def _document_starts(self) -> Array:
        rows = np.arange(len(self.corpus))
        documents = self.corpus.documents(rows)
        if isinstance(self.corpus, LoadedObjects) and DetachedSentence in self.corpus.classes:
            # Copies are neighbours only where their originals were.
            gaps = [(self.corpus.sentence(row).index or 0) - row for row in rows.tolist()]
            documents = list(zip(documents, gaps, strict=True))
            self._say_once(
                'These sentences are copies, so their context is only what was copied with them. '
                'For the context of the whole corpus, use a view.'
            )
        changes = (row for row, (before, own) in enumerate(pairwise(documents), 1) if before != own)
        return np.array([0, *changes, len(documents)])

    def _require_same_classes(self, field: LabelField) -> None:
        names = self.corpus.class_names(field.name)
        if names is not None and names != field.labels[: len(names)]:
            raise FormatError(
                f'{self.corpus.name}: field {field.name!r} has the classes {field.labels}, and this data numbers them '
                f'as {names}. Give it those as labels, or renumber the data with align_labels_with_mapping.'
            )

    def _ids_layer(self, field: Field, rows: Array | None, chunk_size: int) -> NamedArrays:
        key = self._cache_key('ids', field)
        if self.cache is not None and key is not None:
            try:
                return self._get_ids(self.cache.store, key, field, rows, chunk_size)
            except ReadOnlyError:
                if rows is None:
                    raise
        slot = self._slot(field)
        key = Key(
            'ids', field.name, {'field': FieldSnapshot(field), 'slot': slot, 'edits': self.corpus.edits.version(slot)}
        )
        return self._get_ids(self._memory, key, field, rows, chunk_size)

    def _get_ids(self, store: Store, key: Key, field: Field, rows: Array | None, chunk_size: int) -> NamedArrays:
        """A view shares the ids of the whole corpus if those exist, and otherwise has only its own rows made."""
        shared = None if rows is None else store.find(key)
        # Remarks on the whole corpus need not hold for the view.
        if shared is not None and not shared.meta['remarks']:
            return shared
        rows = rows if rows is not None and len(rows) < len(self.corpus) else None
        codec = None if store is self._memory else self._codec
        return store.get(_of_rows(key, rows), partial(self._build_ids, field, rows, chunk_size, codec))

    def _cache_key(self, kind: str, field: Field) -> Key | None:
        """`None` for a field whose results must not be cached."""
        self._slot(field)
        if self.cache is None or self.corpus.is_edited(field.name):
            return None
        has_key = cache_key_of(field) is not None
        printer = Fingerprinter(lenient=has_key)
        try:
            description = {'column': self.corpus.column_key(field.name), **describe_field(field, printer)}
            key = self.cache.derived_key(kind, field.name, description)
            if has_key or not (needs_probe(field) or self.corpus.overrides('numericalize')):
                return key
            answer = partial(self._job(field, None).answers, with_ids=kind == 'ids')
            return probed(key, answer, printer.containers_reached, self.cache.store)
        except Unfingerprintable as reason:
            self._say_once(
                f'Field {field.name!r} is not cached, since {reason}. To cache it all the same, give it a cache_key, '
                'and change that whenever its behaviour changes.'
            )
            return None

    def _count(self, field: Field, rows: Array | None) -> TokenCounts:
        self.corpus.check(field, rows, self._workers)
        if (charts := self._chart_column(field, rows)) and (totals := column_counts(*charts)) is not None:
            return by_type.sorted_counts(field, totals)
        column = self._merged_column(field, rows, by_type.column_kinds(field, 'preprocess'))
        with self._locating_errors(field, rows, column):
            if column is not None:
                return by_type.count(field, column)
            return self._job(field, None).count(self._listed(rows), self._workers)

    def _build_counts(self, field: Field, rows: Array | None, stage: Stage) -> dict[str, Any]:
        tokens, counts = self._count(field, rows)
        stage.add('counts', {'tokens': np.frombuffer(self._codec.dumps(tokens), np.uint8), 'counts': narrow(counts)})
        return {}

    def _build_ids(
        self, field: Field, rows: Array | None, chunk_size: int, codec: TaggedJSON | None, stage: Stage
    ) -> dict[str, Any]:
        remarks, summaries = self.corpus.check(field, rows, self._workers), list[Any]()
        column = self._merged_column(field, rows, by_type.column_kinds(field, 'preprocess', 'transform'))
        with self._locating_errors(field, rows, column), tally_unseen() as unseen:
            result = None if column is None else by_type.numericalize(field, column)
        if (charts := self._chart_column(field, rows)) and (shards := column_ids(field, *charts)):
            meta: dict[str, Any] = {'kind': 'charts', 'dtype': 'int64', 'pad': field.pad_index}
            for arrays in shards:
                stage.spool.append(arrays)
        elif column is not None and result is not None:
            place = column.first_place(by_type.types_giving(field, column, unseen)) if unseen else None
            meta, summaries = result.meta, [summarize(unseen, place)]
            job = self.corpus.column_job(field.name, rows, self._workers)
            assert job is not None
            job.numericalize(column, result, stage)
        else:
            with self._locating_errors(field, rows, None):
                meta = self._job(field, codec).numericalize(self._listed(rows), chunk_size, self._workers, stage)
            summaries = meta.pop('unseen')
        # A task that an earlier release left unpublished has no place.
        if places := [summary[2] for summary in summaries if summary[2:] and summary[2]]:
            meta['first_unseen'] = [int(self._listed(rows)[places[0][0]]), places[0][1]]
        if total := sum(count for count, *_ in summaries):
            examples = sorted({label for _, labels, *_ in summaries for label in labels})[:EXAMPLES_SHOWN]
            remarks.append(_unseen_remark(field, total, ', '.join(examples)))
        arrays = stage.spool.finish()
        stage.add('ids', arrays if rows is None else _among_empty_rows(arrays, rows, len(self.corpus)))
        return {**meta, 'remarks': remarks}

    def _chart_column(self, field: Field, rows: Array | None) -> tuple[ColumnForm, MergedColumn] | None:
        """For one of our own chart functions, its form for whole columns, and the column."""
        has_form = has_sparse_form(field) and type(getattr(field, 'vocab', {})) in (Vocab, dict)
        column = self._merged_column(field, rows, ['text']) if has_form else None
        return None if column is None or field.fn is None else (COLUMN_FORMS[field.fn], column)

    def _merged_column(self, field: Field, rows: Array | None, kinds: Collection[str]) -> MergedColumn | None:
        """The text column, if it is of one of the kinds on which the field can be run once for each type."""
        slot = self._slot(field)
        if not kinds or self.corpus.is_edited(field.name):
            return None
        digest = None if rows is None else rows_digest(rows)
        if slot not in self._merged or self._merged[slot][0] != digest:
            job = self.corpus.column_job(field.name, rows, self._workers)
            self._merged[slot] = digest, None if job is None else job.merged()
        column = self._merged[slot][1]
        return column if column is not None and column.kind in kinds else None

    def _job(self, field: Field, codec: TaggedJSON | None) -> SentenceJob:
        # A forked pool inherits the corpus and a cached one travels as paths, but an executor must be sent the rest.
        return SentenceJob(
            field, self.corpus, codec, sends_values=self._workers.executor is not None and not self.cache
        )

    def _listed(self, rows: Array | None) -> Array:
        return np.arange(len(self.corpus)) if rows is None else rows

    def _slot(self, field: RawField) -> int:
        slot = slots_of(self.corpus.transform).get(field.name)
        if slot is None:
            raise ValueError(f"Field {field.name!r} is not bound in this dataset's transform. Bind it to a slot.")
        return slot

    def _nested_item(self, field: Field, row: int) -> Any:
        (value,) = self.corpus.values(field.name, np.array([row]))
        items = value if isinstance(value, list | tuple) else ()
        return next((item for item in items if isinstance(item, list | dict)), None)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    @contextmanager
    def _locating_errors(self, field: Field, rows: Array | None, column: MergedColumn | None) -> Iterator[None]:
        """Name the sentence on which the user's code failed. Given a `column`, it failed on one of its types."""
        try:
            yield
            return
        except FailedAt as failure:
            position, error = failure.args
            if failure.__cause__ is not error:
                error.__cause__ = failure.__cause__  # The traceback from a worker.
            # This stays the error's context, and Dask cannot pickle errors that refer to each other.
            failure.args, failure.__cause__, failure.__context__ = (position,), None, None
        position, token = (position, None) if column is None else column.first_place([position])
        row = int(self._listed(rows)[position])
        where = f'{self.corpus.locate(row, token)}: field {field.name!r} cannot read this sentence'
        if isinstance(error, TypeError) and field.fn is None and (item := self._nested_item(field, row)) is not None:
            key = self.corpus.column_key(field.name)
            raise FormatError(
                f'{where}: the items of {key[0] if isinstance(key, list) else field.name!r} are not tokens, '
                f'but such as {shorten(repr(item))}. Make tokens of them with fn= or, for a chart, use a ChartField.'
            ) from error
        if isinstance(error, ValueError) and not isinstance(error, BucketDataError):
            raise FormatError(f"{where}: {error}. Correct the sentence, or the field's fn.") from error
        if hasattr(error, 'add_note'):
            error.add_note(where)
        else:
            logger.error(where)
        raise error


def _unseen_remark(field: Field, total: int, examples: str) -> str:
    if isinstance(field, LabelField):
        return (
            f'gives -100, which a loss ignores, to {total} label(s) that are not among its classes, such as '
            f'{examples}. Make it with all the labels, or build a new one on a list of all the data.'
        )
    if field.unk is None:
        return (
            f'has no unk, and gives id {field.unk_index} to {total} label(s) that its vocabulary has never seen, '
            f'such as {examples}. Give it an unk, or build it on this data too.'
        )
    return (
        f'gives unk to {total} piece(s) that its vocabulary lacks, such as {examples}. '
        'If tokens were added to the tokenizer, set field.vocab = tokenizer.vocab.'
    )


def rows_digest(rows: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(rows, '<i8').data).hexdigest()[:32]


def _of_rows(key: Key, rows: Array | None) -> Key:
    return key if rows is None else key._replace(description={**key.description, 'rows': rows_digest(rows)})


def _among_empty_rows(arrays: dict[str, Array], rows: Array, total: int) -> dict[str, Array]:
    """The column of some rows as one of the whole corpus, so that every column is indexed alike."""
    spread = {name: np.zeros((total, *a.shape[1:]), a.dtype) for name, a in arrays.items() if name in PER_SENTENCE}
    for name, array in spread.items():
        array[rows] = arrays[name]
    return arrays | spread
