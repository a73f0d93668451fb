"""The per-sentence path, as tasks that any worker can run."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array, Shard, narrow, promote
from bucketdata.cache.probe import SAMPLE_SIZE, attempt
from bucketdata.cache.stage import Stage
from bucketdata.corpus.corpus import Corpus
from bucketdata.fields.by_sentence import numericalize, values_to_shard
from bucketdata.fields.by_type import sorted_counts
from bucketdata.fields.field import Field, TokenCounts, dtype_with_specials, tally_unseen, tokens_of
from bucketdata.fields.sparse import has_sparse_form, sparse_counts, sparse_ids, sparse_shard
from bucketdata.fields.vocab import Vocab
from bucketdata.support.checks import map_located, overrides
from bucketdata.support.parallel import Workers
from bucketdata.support.tagged_json import TaggedJSON
from bucketdata.transforms.sentence import scratch_copy

EXAMPLES_SHOWN = 5
_SENTENCES_PER_COUNT = 1000
# A sample from further on would map many shards at a warm open.
_SAMPLED_FROM = 2048


class _Task(NamedTuple):
    """The rows from position `start`, with their values if the worker cannot read those itself."""

    start: int
    rows: Array
    values: list[Any] | None


class SentenceJob:
    """Runs a field's own methods on each of some rows. Values that are not tensors are stored through `codec`."""

    def __init__(self, field: Field, corpus: Corpus, codec: TaggedJSON | None, sends_values: bool) -> None:
        self._field, self._corpus, self._codec = field, corpus, codec
        self._by_hook = corpus.overrides('numericalize')
        self._is_sparse = has_sparse_form(field) and not self._by_hook
        self._sends_values = sends_values and not self._by_hook

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_corpus': None} if self._sends_values else vars(self)

    def count(self, rows: Array, workers: Workers) -> TokenCounts:
        counts: Counter[Any] = Counter()
        tasks = (task for _, task in self._tasks(rows, _SENTENCES_PER_COUNT))
        label, total = f'Counting {self._field.name}', -(-len(rows) // _SENTENCES_PER_COUNT)
        with closing(replace(workers, uses=self._field).map(self.count_task, tasks, label, total)) as results:
            for result in results:
                counts.update(result)
        return sorted_counts(self._field, counts)

    def numericalize(self, rows: Array, size: int, workers: Workers, stage: Stage) -> dict[str, Any]:
        """Append the column's arrays to `stage`, and return its meta, with each task's summary of `unseen` labels."""
        field, metas = self._field, []
        label, total = f'Numericalising {field.name}', max(-(-len(rows) // size), 1)
        shards = stage.run(replace(workers, uses=field), self.numericalize_task, self._tasks(rows, size), label, total)
        with closing(shards):
            for arrays, meta in shards:
                metas.append(meta)
                if (meta['kind'], meta.get('rank')) != (metas[0]['kind'], metas[0].get('rank')):
                    raise TypeError(
                        f'Field {field.name!r} must give all sentences tensors with equally many axes, or none.'
                    )
                if len(metas) == 1 and meta['kind'] in ('scalars', 'sequences', 'blocks'):
                    stage.spool.append({'values': narrow(np.array([field.pad_index]))})
                stage.spool.append(arrays)
        dtype = promote([np.dtype(name) for meta in metas for name in meta.get('dtypes', ())])
        joined = {'kind': metas[0]['kind'], 'dtype': dtype_with_specials(field, dtype).name, 'pad': field.pad_index}
        if 'objects' in metas[0]:
            joined['objects'] = dict(zip(rows.tolist(), (each for m in metas for each in m['objects']), strict=True))
        return {**joined, 'unseen': [meta['unseen'] for meta in metas]}

    def answers(self, with_ids: bool) -> list[Any]:
        """What the field makes of a fixed sample of the corpus."""
        rows = np.unique(np.linspace(0, min(len(self._corpus), _SAMPLED_FROM) - 1, SAMPLE_SIZE, dtype=np.int64))
        rows, field = rows[: len(self._corpus)], self._field
        # Tokens too, since `unk` would hide a change in them.
        answers = [attempt(lambda v: list(tokens_of(field, v)), v) for v in self._corpus.values(field.name, rows)]
        if with_ids and self._by_hook:
            return answers + [attempt(self._through_sentence, row) for row in rows.tolist()]
        if with_ids and (overrides(field, 'transform') or not isinstance(getattr(field, 'vocab', {}), Vocab | dict)):
            return answers + [attempt(numericalize, field, value) for value in self._corpus.values(field.name, rows)]
        return answers

    def count_task(self, task: _Task) -> Counter[Any]:
        counts: Counter[Any] = Counter()
        count = partial(sparse_counts if self._is_sparse else tokens_of, self._field)
        map_located(lambda value: counts.update(count(value)), self._values(task), task.start)
        return counts

    def numericalize_task(self, task: _Task) -> Shard:
        function: Callable[[Any], Any] = partial(sparse_ids if self._is_sparse else numericalize, self._field)
        items = task.rows.tolist() if self._by_hook else self._values(task)
        with tally_unseen() as unseen:
            function = partial(
                _and_whether_all_were_seen, self._through_sentence if self._by_hook else function, unseen
            )
            results = map_located(function, items, task.start)
        values, n_seen = [value for value, _ in results], sum(were_seen for _, were_seen in results)
        arrays, meta = sparse_shard(values) if self._is_sparse else values_to_shard(self._field, values, self._codec)
        place = [task.start + n_seen, _first_token(items[n_seen], unseen)] if unseen else None
        return arrays, {**meta, 'unseen': summarize(unseen, place)}

    def _tasks(self, rows: Array, size: int) -> Iterator[tuple[str, _Task]]:
        for start in range(0, max(len(rows), 1), size):
            own = rows[start : start + size]
            values = self._corpus.values(self._field.name, own) if self._sends_values else None
            yield f'{start}-{start + len(own)}', _Task(start, own, values)

    def _values(self, task: _Task) -> list[Any]:
        return self._corpus.values(self._field.name, task.rows) if task.values is None else task.values

    def _through_sentence(self, row: int) -> Any:
        sentence = scratch_copy(self._corpus.sentence(row))
        sentence.numericalize([self._field])
        return sentence.fields[self._field.name]


def summarize(unseen: Counter[Any], place: Sequence[int] | None) -> list[Any]:
    """The total, a few examples, and the position and token of the first."""
    return [unseen.total(), sorted(map(repr, unseen))[:EXAMPLES_SHOWN], place]


def _and_whether_all_were_seen(function: Callable[[Any], Any], unseen: Counter[Any], item: Any) -> tuple[Any, bool]:
    return function(item), not unseen


def _first_token(value: Any, unseen: Counter[Any]) -> int:
    """Where the first unseen label stands in a raw value, or 0 if the field has made it of something else."""
    label = next(iter(unseen))
    return value.index(label) if isinstance(value, tuple | list) and isinstance(label, str) and label in value else 0
