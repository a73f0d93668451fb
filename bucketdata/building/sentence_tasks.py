"""The per-sentence path, as tasks that any worker can run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array, Shard
from bucketdata.cache.probe import SAMPLE_SIZE, attempt
from bucketdata.cache.spool import Result
from bucketdata.cache.stage import Stage
from bucketdata.corpus.corpus import Corpus
from bucketdata.fields.counting import TokenCounts, sorted_counts
from bucketdata.fields.field import tally_unseen
from bucketdata.fields.id_kind import IdKind
from bucketdata.fields.raw import RawField
from bucketdata.fields.shards import join_shards
from bucketdata.support.checks import map_located
from bucketdata.support.parallel import Workers
from bucketdata.support.tagged_json import TaggedJSON
from bucketdata.transforms.sentence import scratch_copy

_EXAMPLES_SHOWN = 5
_SENTENCES_PER_COUNT = 1000
# Such a task is so quick that storing a smaller one would take a good share of its time.
_CHUNKS_PER_THREADED_TASK = 4
# A sample from further on would map many shards at a warm open.
_SAMPLED_FROM = 2048


class Unseen(NamedTuple):
    """How many tokens had no id, a few of them, and the position and the token of the first."""

    total: int
    examples: list[str]
    place: Sequence[int]

    @staticmethod
    def of(tally: Counter[Any], place: Sequence[int]) -> Unseen:
        return Unseen(tally.total(), sorted(map(repr, tally))[:_EXAMPLES_SHOWN], place)

    @staticmethod
    def joined(parts: Sequence[Unseen]) -> Unseen:
        examples = sorted({example for part in parts for example in part.examples})
        return Unseen(sum(part.total for part in parts), examples[:_EXAMPLES_SHOWN], parts[0].place)


class _Task(NamedTuple):
    """The rows from position `start`, with their cells if the worker cannot read those itself."""

    start: int
    rows: Array
    cells: list[tuple[Any, ...]] | None


class SentenceJob:
    """Runs a field's kind on each of some rows. Values that are not tensors are stored through `codec`."""

    def __init__(
        self, field: RawField, kind: IdKind, corpus: Corpus, codec: TaggedJSON | None, sends_cells: bool
    ) -> None:
        self._field = field
        self._kind = kind
        self._corpus = corpus
        self._codec = codec
        self._by_hook = corpus.overrides('numericalize')
        self._sends_cells = sends_cells and not self._by_hook

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), '_corpus': None} if self._sends_cells else vars(self)

    def count(self, rows: Array, workers: Workers) -> TokenCounts:
        counts: Counter[Any] = Counter()
        tasks = (task for _, task in self._tasks(rows, _SENTENCES_PER_COUNT))
        label = f'Counting {self._field.name}'
        total = -(-len(rows) // _SENTENCES_PER_COUNT)
        with closing(replace(workers, uses=self._field).map(self.count_task, tasks, label, total)) as results:
            for result in results:
                counts.update(result)
        return sorted_counts(self._field, counts)

    def numericalize(
        self, rows: Array, size: int, workers: Workers, stage: Stage, unseen: list[Unseen]
    ) -> dict[str, Any]:
        """Append the column's arrays to `stage` and each task's `unseen` tokens to that list, and return its meta."""

        def noting_unseen(shard: Result) -> Result:
            unseen.extend(Unseen(*each) for each in shard[1]['unseen'])
            return shard

        name = self._field.name
        workers = replace(workers, uses=self._field)
        if self._kind.is_threaded and not self._by_hook and workers.executor is None and workers.n_jobs is None:
            workers = replace(workers, on_threads=True)
            # A corpus is read on this thread alone.
            self._sends_cells = True
            size *= _CHUNKS_PER_THREADED_TASK
        total = max(-(-len(rows) // size), 1)
        shards = stage.run(workers, self.numericalize_task, self._tasks(rows, size), f'Numericalising {name}', total)
        with closing(shards):
            return join_shards(name, map(noting_unseen, shards), rows, stage.spool)

    def answers(self, rows: Array, with_ids: bool) -> list[Any]:
        """What the field makes of these few rows."""
        answers = self._kind.answers(self._corpus.cells(self._kind, rows), with_ids and not self._by_hook)
        return answers + [attempt(self._through_sentence, row) for row in rows.tolist() if with_ids and self._by_hook]

    def count_task(self, task: _Task) -> Counter[Any]:
        counts: Counter[Any] = Counter()
        map_located(lambda cells: counts.update(self._kind.tokens(*cells)), self._cells(task), task.start)
        return counts

    def numericalize_task(self, task: _Task) -> Shard:
        items: list[Any] = [(row,) for row in task.rows.tolist()] if self._by_hook else self._cells(task)
        with tally_unseen() as tally:
            values = self._encode_all(items, task.start)
        arrays, meta = self._kind.to_shard(values, self._codec)
        unseen = []
        if tally:
            n_seen = next((n for n, item in enumerate(items) if self._has_unseen(item, task.start + n)), 0)
            unseen.append(Unseen.of(tally, [task.start + n_seen, _first_token(items[n_seen][0], tally)]))
        return arrays, {**meta, 'unseen': unseen}

    def _encode_all(self, items: list[Any], first: int) -> list[Any]:
        if self._by_hook:
            return map_located(lambda item: self._through_sentence(*item), items, first)
        return self._kind.encode_all(items, first)

    def _has_unseen(self, item: Any, position: int) -> bool:
        with tally_unseen() as tally:
            self._encode_all([item], position)
        return bool(tally)

    def _tasks(self, rows: Array, size: int) -> Iterator[tuple[str, _Task]]:
        """Their names differ from those of earlier releases, whose unfinished work must not be adopted."""
        for start in range(0, max(len(rows), 1), size):
            own = rows[start : start + size]
            cells = self._corpus.cells(self._kind, own) if self._sends_cells else None
            yield f'rows-{start}-to-{start + len(own)}', _Task(start, own, cells)

    def _cells(self, task: _Task) -> list[tuple[Any, ...]]:
        return self._corpus.cells(self._kind, task.rows) if task.cells is None else task.cells

    def _through_sentence(self, row: int) -> Any:
        sentence = scratch_copy(self._corpus.served(row))
        sentence.numericalize([self._field])
        return sentence.fields[self._field.name]


def sample_of(rows: Array | None, n_rows: int) -> Array:
    """A fixed sample of some ascending rows of a corpus, or of all."""
    first = np.arange(min(n_rows, _SAMPLED_FROM)) if rows is None else np.unique(rows)[:_SAMPLED_FROM]
    return first[np.unique(np.linspace(0, len(first) - 1, SAMPLE_SIZE, dtype=np.int64))[: len(first)]]


def _first_token(value: Any, unseen: Counter[Any]) -> int:
    """Where the first unseen label stands in a raw value, or 0 if the field has made it of something else."""
    label = next(iter(unseen))
    return value.index(label) if isinstance(value, tuple | list) and isinstance(label, str) and label in value else 0
