"""Runs fields over rows of a corpus: by type where that is possible, and through the cache where there is one."""

import hashlib
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, cast

import numpy as np

from bucketdata.arrays.ids import Column, NamedArrays, is_by_row
from bucketdata.arrays.interned import MergedColumn
from bucketdata.arrays.ragged import Array, narrow
from bucketdata.arrays.strings import Strings
from bucketdata.building.column_tasks import ColumnJob
from bucketdata.building.sentence_tasks import SentenceJob, Unseen, sample_of
from bucketdata.cache.probe import ANSWERS, probed
from bucketdata.cache.spool import Spool
from bucketdata.cache.stage import Stage
from bucketdata.cache.store import Key, ReadOnlyError, Store
from bucketdata.corpus.caching import Cache
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.corpus.corpus import Corpus
from bucketdata.errors import BucketDataError, FormatError
from bucketdata.fields.counting import TokenCounts
from bucketdata.fields.field import tally_unseen
from bucketdata.fields.id_kind import LAYER_REVISION, IdKind
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.fields.raw import RawColumn, RawField
from bucketdata.fields.snapshot import FieldSnapshot
from bucketdata.support.checks import FailedAt, Remarks, shorten
from bucketdata.support.fingerprint import Fingerprinter, Unfingerprintable, fingerprint
from bucketdata.support.parallel import Workers
from bucketdata.support.tagged_json import TaggedJSON
from bucketdata.transforms.chunk_transform import ChunkTransform
from bucketdata.transforms.transform import field_named, slots_read

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 4096


class Numericalizer:
    """`rows` is always a view's, ascending, or `None` for a whole dataset."""

    def __init__(self, corpus: Corpus, cache: Cache | None, workers: Workers) -> None:
        self.corpus = corpus
        self.cache = cache
        self.workers = workers
        self.codec = cache.codec if cache else TaggedJSON()
        self.memory = Store()
        self.remarks = Remarks(logger)
        # By slots, the text column of the rows that were asked for last, with their digest.
        self._merged: dict[tuple[int, ...], tuple[str | None, MergedColumn | None]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_merged': {}}

    def count(self, field: RawField, rows: Array | None) -> TokenCounts:
        """The distinct tokens, sorted, and their counts. The field need not be the one that is bound under its name."""
        bound = field_named(self.corpus.transform, field.name)
        return _FieldWork(self, bound, kind_of(bound).around(kind_of(field)), rows).counts()

    def column(self, field: RawField, rows: Array | None, chunk_size: int) -> Column:
        """The values of this corpus's field of that name. Rows that are not among `rows` may have none."""
        bound = field_named(self.corpus.transform, field.name)
        kind = kind_of(bound)
        if not kind.has_ids:
            _FieldWork(self, bound, kind, rows).check()
            return RawColumn(kind, self.corpus.snapshot(kind), remember=not self.corpus.overlay.is_cached)
        if rows is not None and kind.windows is not None and kind.windows.context:
            # Context may come from any row, and a view takes the ids of all if those have been made.
            rows = np.arange(len(self.corpus))
        return _FieldWork(self, bound, kind, rows).column(chunk_size)

    def check(self, field: RawField, rows: Array | None) -> None:
        """Raise for a cell that this corpus's field of that name cannot read."""
        bound = field_named(self.corpus.transform, field.name)
        _FieldWork(self, bound, kind_of(bound), rows).check()

    def column_job(self, slots: Sequence[int], rows: Array | None) -> ColumnJob | None:
        """The work on the text columns of some slots, if they have any."""
        if isinstance(self.corpus, ChunkCorpus) and max(slots) < self.corpus.n_slots:
            return ColumnJob(self.corpus, slots, rows, self.workers)
        return None

    def merged(self, slots: tuple[int, ...], rows: Array | None) -> MergedColumn | None:
        digest = None if rows is None else rows_digest(rows)
        known = self._merged.get(slots)
        if known is None or known[0] != digest:
            job = self.column_job(slots, rows)
            known = self._merged[slots] = digest, job.merged() if job else None
        return known[1]

    def forget_types(self) -> None:
        """Free what only counting and numericalising use."""
        self._merged.clear()


class _FieldWork:
    """One field, on some rows of one corpus."""

    def __init__(self, owner: Numericalizer, field: RawField, kind: Kind, rows: Array | None) -> None:
        self._owner = owner
        self._corpus = owner.corpus
        self._field = field
        self._kind = cast(IdKind, kind)
        self._rows = rows
        self._slots = slots_read(self._corpus.transform, kind)
        self._version = self._corpus.version(kind)

    def counts(self) -> TokenCounts:
        cache = self._owner.cache
        if cache is not None and (key := self._cache_key(cache, 'counts')):
            with suppress(ReadOnlyError):
                layer = cache.store.get(_of_rows(key, self._rows), self._store_counts)
                return _counts_in(layer.arrays, self._owner.codec)
        return self._count()

    def column(self, chunk_size: int) -> Column:
        corpus = self._corpus
        self._kind.require_ready(partial(corpus.class_names, self._slots[0]), corpus.name)
        layer = self._ids_layer(chunk_size)
        for remark in layer.meta['remarks']:
            # Not stored as text, since the same layer serves the file under any name.
            is_placed = 'first_unseen' in layer.meta and remark == layer.meta['remarks'][-1]
            place = corpus.locate(*layer.meta['first_unseen']) if is_placed else corpus.name
            self._owner.remarks.say(f'{place}: field {self._field.name!r} {remark}')
        return cast(Column, self._kind.open(layer, self._owner.codec, corpus.neighbourhoods))

    def check(self) -> list[str]:
        """Raise `FormatError` for a cell that the field cannot read. Returns what the user should be told."""
        jobs = [] if self._version else [self._owner.column_job([slot], self._rows) for slot in self._slots]
        for job in filter(None, jobs):
            job.require_column(self._field.name)
        if not jobs or jobs[0] is None:
            return []
        checks = cast(ChunkTransform, self._corpus.transform).checks_for(self._field)
        return [f'left out {count} {what}.' for what, count in (jobs[0].check(checks) if checks else {}).items()]

    def _ids_layer(self, chunk_size: int) -> NamedArrays:
        cache = self._owner.cache
        if cache is not None and (key := self._cache_key(cache, 'ids')):
            try:
                layer = self._cached_ids(cache, key, chunk_size)
                if 'revision' not in layer.meta and self._kind.is_outdated(layer, self._own_cells()):
                    key = key._replace(description={**key.description, 'corrected': LAYER_REVISION})
                    layer = self._cached_ids(cache, key, chunk_size)
                return layer
            except ReadOnlyError:
                if self._rows is None:
                    raise
        description = {'field': FieldSnapshot(self._field), 'slots': self._slots, 'edits': self._version}
        key = Key('ids', self._field.name, description)
        shared = None if self._rows is None else self._owner.memory.find(key)
        return self._get_ids(self._owner.memory, key, shared, chunk_size, None)

    def _own_cells(self) -> Iterator[Any]:
        is_listed = np.isin(np.arange(len(self._corpus)), self._listed())
        for start in range(0, len(is_listed), _ROWS_AT_ONCE):
            own = is_listed[start : start + _ROWS_AT_ONCE]
            cells = iter(self._corpus.cells(self._kind, start + np.flatnonzero(own)))
            yield from (next(cells)[0] if is_own else None for is_own in own.tolist())

    def _cached_ids(self, cache: Cache, key: Key, chunk_size: int) -> NamedArrays:
        shared = None
        if self._rows is not None and ANSWERS not in key.description:
            shared = cache.store.find(key)
        elif self._rows is not None and not cache.store.has(_of_rows(key, self._rows)):
            # The whole corpus's key vouches for its own sample only.
            with suppress(Unfingerprintable):
                shared = cache.store.find(self._probed(cache, key, None))
            shared = shared if shared is not None and self._holds_sample(shared) else None
        return self._get_ids(cache.store, key, shared, chunk_size, self._owner.codec)

    def _holds_sample(self, layer: NamedArrays) -> bool:
        """Whether a layer has the ids that the field now gives for the sample of these rows."""
        rows = sample_of(self._rows, len(self._corpus))
        fresh = Stage()
        try:
            fresh.meta = self._job(self._owner.codec).numericalize(rows, len(rows) or 1, Workers(1), fresh, [])
        except FailedAt:
            return False
        fresh.add('ids', fresh.spool.finish())
        stored, made = (self._kind.open(each, self._owner.codec, list) for each in (layer, fresh))
        pairs = ((stored.value(row), made.value(number)) for number, row in enumerate(rows.tolist()))
        return all(fingerprint(old, lenient=True) == fingerprint(new, lenient=True) for old, new in pairs)

    def _get_ids(
        self, store: Store, key: Key, shared: NamedArrays | None, chunk_size: int, codec: TaggedJSON | None
    ) -> NamedArrays:
        """A view takes the `shared` ids of the whole corpus if those exist, and else has only its own rows made."""
        # Remarks on the whole corpus need not hold for the view.
        if shared is not None and not shared.meta['remarks']:
            return shared
        if self._rows is not None and len(self._rows) == len(self._corpus):
            self._rows = None
        return store.get(_of_rows(key, self._rows), partial(self._store_ids, chunk_size, codec))

    def _cache_key(self, cache: Cache, layer_kind: str) -> Key | None:
        """`None` for a field whose results must not be cached."""
        if self._version:
            return None
        kind = self._kind
        has_key = kind.cache_key is not None
        printer = Fingerprinter(lenient=has_key, notes=cache.store.noted_digest)
        column, *others = map(self._corpus.column_key, self._slots)
        try:
            description = {'column': column, **({'reads': others} if others else {}), **kind.key(printer)}
            key = cache.derived_key(layer_kind, self._field.name, description, printer)
            if has_key or not (kind.needs_probe or self._corpus.overrides('numericalize')):
                return key
            return self._probed(cache, key, self._rows)
        except Unfingerprintable as reason:
            self._owner.remarks.say(
                f'Field {self._field.name!r} is not cached, since {reason}. To cache it all the same, give it a '
                'cache_key, and change that whenever its behaviour changes.'
            )
            return None

    def _probed(self, cache: Cache, key: Key, rows: Array | None) -> Key:
        assert key.printer is not None
        answer = partial(self._job(None).answers, sample_of(rows, len(self._corpus)), key.kind == 'ids')
        return probed(key, answer, key.printer.containers_reached, lambda each: cache.store.has(_of_rows(each, rows)))

    def _count(self) -> TokenCounts:
        self.check()
        column = self._text_column(self._kind.counted_by_type)
        with self._locating_errors(column):
            counts = column and self._kind.count_types(column)
        with self._locating_errors(None):
            return counts or self._job(None).count(self._listed(), self._owner.workers)

    def _store_counts(self, stage: Stage) -> dict[str, Any]:
        tokens, counts = self._count()
        arrays = {'tokens': np.frombuffer(self._owner.codec.dumps(list(tokens)), np.uint8), 'counts': narrow(counts)}
        if isinstance(tokens, Strings):
            arrays |= {'types': tokens.data, 'type_offsets': narrow(tokens.offsets)}
        stage.add('counts', arrays)
        return {}

    def _store_ids(self, chunk_size: int, codec: TaggedJSON | None, stage: Stage) -> dict[str, Any]:
        remarks = self.check()
        column = self._text_column(self._kind.encoded_by_type)
        with self._locating_errors(column), tally_unseen() as tally:
            type_ids = self._kind.encode_types(column) if column else None
        unseen: list[Unseen] = []
        if column is not None and type_ids is not None:
            meta = type_ids.meta
            unseen += [Unseen.of(tally, column.first_place(self._kind.types_giving(column, tally)))] if tally else []
            cast(ColumnJob, self._owner.column_job(self._slots, self._rows)).numericalize(column, type_ids, stage)
        else:
            with self._locating_errors(None):
                meta = self._job(codec).numericalize(self._listed(), chunk_size, self._owner.workers, stage, unseen)
        if unseen:
            total, examples, (position, token) = Unseen.joined(unseen)
            meta['first_unseen'] = [int(self._listed()[position]), token]
            remarks.append(self._kind.remark_on_unseen(total, examples))
        if self._rows is not None:
            _spread_among_empty_rows(stage.spool, self._rows, len(self._corpus))
        stage.add_spooled('ids', self._owner.workers)
        return {**meta, 'remarks': remarks, 'revision': LAYER_REVISION}

    def _text_column(self, kinds: Collection[str]) -> MergedColumn | None:
        """The field's column, if it is as in the source and of one of these kinds."""
        column = self._owner.merged(tuple(self._slots), self._rows) if kinds and not self._version else None
        return column if column is not None and column.kind in kinds else None

    def _job(self, codec: TaggedJSON | None) -> SentenceJob:
        # A forked pool inherits the corpus and a cached one travels as paths, but an executor must be sent the rest.
        sends_cells = self._owner.workers.executor is not None and not self._owner.cache
        return SentenceJob(self._field, self._kind, self._corpus, codec, sends_cells)

    def _listed(self) -> Array:
        return np.arange(len(self._corpus)) if self._rows is None else self._rows

    @contextmanager
    def _locating_errors(self, column: MergedColumn | None) -> Iterator[None]:
        """Name the sentence on which the user's code failed. Given a `column`, it failed on one of its types."""
        try:
            yield
            return
        except FailedAt as failure:
            position, error = failure.args
            if failure.__cause__ is not error:
                error.__cause__ = failure.__cause__  # The traceback from a worker.
            # This stays the error's context, and Dask cannot pickle errors that refer to each other.
            failure.args = (position,)
            failure.__cause__ = failure.__context__ = None
        position, token = (position, None) if column is None else column.first_place([position])
        row = self._listed()[position : position + 1]
        where = f'{self._corpus.locate(int(row[0]), token)}: field {self._field.name!r} cannot read this sentence'
        key = self._corpus.column_key(self._slots[0])
        name = repr(key[0] if isinstance(key, list) else self._field.name)
        is_plain = self._field.fn is None and isinstance(error, TypeError)
        if is_plain and (item := _nested_item(self._corpus.cells(self._kind, row)[0][0])) is not None:
            raise FormatError(
                f'{where}: the items of {name} are not tokens, '
                f'but such as {shorten(repr(item))}. Make tokens of them with fn= or, for a chart, use a ChartField.'
            ) from error
        if isinstance(error, ValueError) and not isinstance(error, BucketDataError):
            raise FormatError(f"{where}: {error}. Correct that cell of {name}, or the field's code.") from error
        if hasattr(error, 'add_note'):
            error.add_note(where)
        else:
            logger.error(where)
        raise error


def _counts_in(arrays: dict[str, Array], codec: TaggedJSON) -> TokenCounts:
    if 'types' in arrays:
        return Strings(arrays['types'], arrays['type_offsets']), arrays['counts']
    return codec.loads(arrays['tokens'].tobytes()), arrays['counts']


def _nested_item(cell: Any) -> Any:
    return next(
        (item for item in (cell if isinstance(cell, list | tuple) else [cell]) if isinstance(item, list | dict)), None
    )


def rows_digest(rows: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(rows, '<i8').data).hexdigest()[:32]


def _of_rows(key: Key, rows: Array | None) -> Key:
    return key if rows is None else key._replace(description={**key.description, 'rows': rows_digest(rows)})


def _spread_among_empty_rows(spool: Spool, rows: Array, total: int) -> None:
    """Make the column of some rows one of the whole corpus, so that every column is indexed alike."""
    for name in filter(is_by_row, spool.names):
        own = spool.joined(name)
        whole = np.zeros((total, *own.shape[1:]), own.dtype)
        whole[rows] = own
        spool.replace(name, whole)
