"""Runs fields over a corpus: by type where that is possible, and through the cache where there is one."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from bucketdata.cache.fingerprint import Unfingerprintable, is_self_contained
from bucketdata.cache.layer import Layer
from bucketdata.cache.shards import Part
from bucketdata.cache.spool import Spool
from bucketdata.cache.stage import Stage
from bucketdata.cache.store import ReadOnlyError
from bucketdata.cache.workers import Workers
from bucketdata.columns.arrays import Array, narrow
from bucketdata.columns.text import Interned
from bucketdata.corpora.field_keys import describe_field
from bucketdata.corpora.finished import RawValues, Stored, from_layer, from_part
from bucketdata.corpora.sentence_tasks import FieldJob, Rows, located, merge_summaries, summarize
from bucketdata.corpora.storage import Storage
from bucketdata.fields import by_sentence, by_type
from bucketdata.fields.field import Field, RawField, tally_unseen
from bucketdata.fields.hooks import overrides
from bucketdata.formats.corpus import Corpus
from bucketdata.formats.sentence import Sentence
from bucketdata.plain import PlainCodec

logger = logging.getLogger(__name__)

_SENTENCES_PER_COUNT = 1000


class Numericalizer:
    def __init__(self, corpus: Corpus, storage: Storage | None, workers: Workers) -> None:
        self.corpus, self.storage, self._workers = corpus, storage, workers
        self._codec = storage.codec if storage else PlainCodec()
        self._said: set[str] = set()

    def frequent_tokens(self, field: Field, min_freq: int) -> list[Any]:
        def build(stage: Stage) -> dict[str, Any]:
            tokens, counts = self._count(field)
            blob = np.frombuffer(self._codec.dumps(tokens), np.uint8)
            stage.add('counts', ({'tokens': blob, 'counts': narrow(counts)}, {}))
            return {}

        def load(layer: Layer) -> tuple[list[Any], Array]:
            arrays = layer.read(0)
            return self._codec.loads(arrays['tokens'].tobytes()), arrays['counts']

        description = self._describe(field)
        try:
            if self.storage is None or description is None:
                tokens, counts = self._count(field)
            else:
                tokens, counts = self.storage.derived_layer('counts', field.name, description, build, load)
        except ReadOnlyError:
            tokens, counts = self._count(field)
        return list(compress(tokens, (counts.astype(np.int64) >= min_freq).tolist()))

    def finish(self, field: RawField, chunk_size: int) -> Stored | RawValues:
        """The field's value for every sentence."""
        if not isinstance(field, Field):
            self.corpus.audit(field)
            return RawValues(field, self.corpus.raw_reader(field.name), remember=self.corpus.keeps_assignments)
        if not overrides(field, 'transform'):
            field._require_vocab()

        def build(stage: Stage) -> dict[str, Any]:
            arrays, meta = self._encode(field, chunk_size, stage)
            stage.add('ids', (arrays, {}))
            return meta

        description = self._describe(field)
        if self.storage is None or description is None:
            finished = from_part(self._encode(field, chunk_size, None), self._codec)
        else:
            finished = self.storage.derived_layer('ids', field.name, description, build, self._load)
        for remark in finished.meta['remarks']:
            self._say_once(f'{self.corpus.name}: field {field.name!r} {remark}')
        return finished

    def hooks(self, *names: str) -> bool:
        """Whether a class of the corpus's sentences overrides any of these."""
        kinds = self.corpus.hooked_classes()
        return any(getattr(kind, name) is not getattr(Sentence, name) for kind in kinds for name in names)

    def _load(self, layer: Layer) -> Stored:
        return from_layer(layer, self._codec)

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logger.warning(message)

    def _describe(self, field: Field) -> dict[str, Any] | None:
        """`None` for a field whose results must not be stored."""
        if field.name not in self.corpus.transform._slots():
            raise ValueError(f"Field {field.name!r} is not bound in this dataset's transform. Bind it to a slot.")
        if self.storage is None or self.corpus.has_kept_assignments(field.name):
            return None
        try:
            return {'column': self.corpus.column_key(field.name), **describe_field(field)}
        except Unfingerprintable as reason:
            self._say_once(
                f'Field {field.name!r} cannot be fingerprinted ({reason}), so it is rebuilt every time. '
                'To cache it, give it a cache_key, and change that whenever its behaviour changes.'
            )
            return None

    def _by_type(self, field: Field, *hooks: str) -> Interned | None:
        column = self.corpus.interned(field.name) if by_type.may_apply(field, *hooks) else None
        return column if column is not None and by_type.applies(field, column.kind) else None

    def _count(self, field: Field) -> tuple[list[Any], Array]:
        """The distinct tokens, sorted, and their counts."""
        self.corpus.audit(field)
        column = self._by_type(field, 'preprocess')
        with self._locating_errors(field, column):
            if column is not None:
                return by_type.count(field, column)
            job, tasks = self._tasks(field, _SENTENCES_PER_COUNT, None, by_hook=False)
            counts: Counter[Any] = Counter()
            total = -(-len(self.corpus) // _SENTENCES_PER_COUNT)
            with closing(self._workers_for(field).map(job.count, tasks, f'Counting {field.name}', total)) as parts:
                for part in parts:
                    counts.update(part)
        return by_type.sorted_counts(field, counts)

    def _encode(self, field: Field, chunk_size: int, stage: Stage | None) -> Part:
        remarks = self.corpus.audit(field)
        column = self._by_type(field, 'preprocess', 'transform')
        spool = Spool(stage.path if stage else None)
        with self._locating_errors(field, column):
            with tally_unseen() as unseen:
                meta = None if column is None else by_type.encode(field, column, spool)
            total, examples = summarize(unseen)
            if meta is None:
                meta, (total, examples) = self._encode_sentences(field, chunk_size, stage, spool)
        if total:
            remarks.append(
                f'has no unk, and gives id {field.unk_index} to {total} label(s) that its vocabulary has never seen, '
                f'such as {", ".join(examples)}. Give it an unk, or build it on this data too.'
            )
        return spool.finish(), {**meta, 'remarks': remarks}

    def _encode_sentences(
        self, field: Field, chunk_size: int, stage: Stage | None, spool: Spool
    ) -> tuple[dict[str, Any], list[Any]]:
        job, tasks = self._tasks(field, chunk_size, self._codec if stage else None, by_hook=self.hooks('numericalize'))
        label, total = f'Numericalising {field.name}', -(-len(self.corpus) // chunk_size)
        if stage is None:
            parts = self._workers_for(field).map(job.encode, tasks, label, total)
        else:
            parts = stage.checkpoint(
                self._workers_for(field), job.encode, ((f'{t.start}-{t.stop}', t) for t in tasks), label, total
            )
        summaries = []

        def noted() -> Iterator[Part]:
            for part in parts:
                summaries.append(part[1]['unseen'])
                yield part

        with closing(parts):
            return by_sentence.join(field, noted(), spool), merge_summaries(summaries)

    def _workers_for(self, field: Field) -> Workers:
        return replace(self._workers, may_fork=lambda: is_self_contained(field))

    def _tasks(
        self, field: Field, size: int, codec: PlainCodec | None, by_hook: bool
    ) -> tuple[FieldJob, Iterator[Rows]]:
        corpus = self.corpus
        runs = (Rows(start, min(start + size, len(corpus))) for start in range(0, len(corpus), size))
        # A forked pool inherits the corpus and a cached one travels as paths, but an executor must be sent the rest.
        if self._workers.executor is None or self.storage is not None or by_hook:
            return FieldJob(field, corpus, codec, by_hook), runs
        with_values = (run._replace(values=list(corpus.values(field.name, run.start, run.stop))) for run in runs)
        return FieldJob(field, None, codec), with_values

    @contextmanager
    def _locating_errors(self, field: Field, column: Interned | None) -> Iterator[None]:
        try:
            yield
        except by_type.TypeFailed as failure:
            assert column is not None and failure.__cause__ is not None
            error = located(failure.__cause__, field, self.corpus, column.first_row(failure.args[0]))
        except Exception as failure:
            if '_bucketdata_row' not in vars(failure):
                raise
            error = located(failure, field, self.corpus, vars(failure).pop('_bucketdata_row'))
        else:
            return
        raise error
