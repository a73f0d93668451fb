"""The fast path's work on each chunk of a column: here or, for a large cached corpus, as tasks for any workers."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import starmap
from typing import NamedTuple, TypeVar

import numpy as np

from bucketdata.arrays.interned import Census, MergedColumn, TextColumn, select_rows, with_own_tables, zipped
from bucketdata.arrays.ragged import Array, Shard, by_segment, narrow
from bucketdata.arrays.strings import Strings
from bucketdata.cache.layer import ChunkAddress, MappedChunks, read_chunks_at
from bucketdata.cache.spool import Spool
from bucketdata.cache.stage import Stage
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.errors import FormatError
from bucketdata.fields.id_kind import TypeIds
from bucketdata.sources.chunk import Chunk, from_shard
from bucketdata.sources.format import Check, Format
from bucketdata.sources.source import ChunkInfo
from bucketdata.support.parallel import Workers

Result = TypeVar('Result')
_SENTENCES_PER_TASK = 1 << 17
# The caller merges each task's types, so larger tasks leave less to it. They grow by up to this factor, for as long
# as each worker of a pool still gets several.
_MOST_GROWTH = 4
_TASKS_PER_WORKER = 3


class ChunkRows(NamedTuple):
    """Chunk `number` has some slots' cells under `names`. Of its sentences, `n_rows` are wanted: `rows`, or all."""

    number: int
    format: Format
    names: Sequence[str]
    rows: Array | None
    n_rows: int

    def column_in(self, chunk: Chunk) -> TextColumn | None:
        column = zipped([chunk.columns.get(name) for name in self.names])
        return column if column is None or self.rows is None else select_rows(column, self.rows)


class _Verdict(NamedTuple):
    """The chunk, row, line and message of the first sentence that fails a check, and what is lost before it."""

    failure: tuple[int, int, int, str] | None
    losses: Counter[str]


_Opened = Iterator[tuple[ChunkRows, Chunk]]
_Task = list[tuple[ChunkRows, ChunkAddress]]


class ColumnJob:
    """Some slots as one column, in ascending `rows` of a corpus or in all. Any worker gives the same results."""

    def __init__(self, corpus: ChunkCorpus, slots: Sequence[int], rows: Array | None, workers: Workers) -> None:
        self._readers = readers = corpus.readers
        self._slots = slots
        self._workers = workers
        found: list[tuple[ChunkInfo, Array | None, int]]
        if rows is None:
            found = [(info, None, info.n_sentences) for info in corpus.infos if info.n_sentences]
        else:
            found = [(corpus.infos[number], local, len(local)) for number, _, local in by_segment(corpus.bounds, rows)]
        names = corpus.transform._column_names
        self._chunks = [
            ChunkRows(
                info.number, info.origin.format, [names(info.origin.format)[slot] for slot in slots], local, count
            )
            for info, local, count in found
        ]
        self._tasks: list[_Task] = []
        if isinstance(readers, MappedChunks) and len(runs := _in_runs(self._chunks, workers)) > 1:
            self._tasks = [[(wanted, readers.address(wanted.number)) for wanted in run] for run in runs]

    def require_column(self, field_name: str) -> None:
        for number, format, (name,), _, _ in self._chunks:
            names = format.column_names()
            if names is not None and name not in names and self._readers[number].column(self._slots[0]) is None:
                is_training = self._readers[number].transform.training
                remedy = 'To predict that column, call transform.eval() first' if is_training else 'Add it to the file'
                raise FormatError(
                    f'{self._readers[number].locate(0)}: field {field_name!r} reads a column that is not there: {name} '
                    f'is not among {" ".join(names)}. {remedy}.'
                )

    def merged(self) -> MergedColumn | None:
        """`None` unless every chunk has the column, and all are of one kind."""
        if self._tasks:
            census = Census.joined(list(self._on_workers(_census, 'Counting')))
            return census and MergedColumn(census, lambda: map(_columns_of, self._tasks))
        columns = [wanted.column_in(chunk) for wanted, chunk in self._opened()]
        census = Census.of(columns)
        return census and MergedColumn(census, lambda: ([column] for column in columns if column))

    def check(self, checks: Sequence[Check]) -> Counter[str]:
        """Raise `FormatError` for the first sentence that fails. Returns the counts of what is left out."""
        judge = partial(_verdict, checks)
        total = Counter[str]()
        verdicts = self._on_workers(judge, 'Checking') if self._tasks else (each for each in [judge(self._opened())])
        with closing(verdicts):
            for failure, losses in verdicts:
                if failure is not None:
                    number, row, line, message = failure
                    raise FormatError(f'{self._readers[number].locate(row, line)}: {message}')
                total += losses
        return total

    def numericalize(self, column: MergedColumn, type_ids: TypeIds, stage: Stage) -> None:
        """Append the arrays of the id column to `stage`."""
        for arrays in type_ids.first:
            stage.spool.append(arrays)
        if type_ids.ids is None or type_ids.of_chunk is None:
            return
        if not self._tasks:
            for arrays in starmap(type_ids.of_chunk, column.chunks(type_ids.ids)):
                stage.spool.append(arrays)
            return
        # A task is named by its chunks, so that a successor adopts it only for the same ones.
        named = (
            (f'chunks-{task[0][0].number}-to-{task[-1][0].number}', (task, table))
            for task, table in zip(self._tasks, column.tables(type_ids.ids), strict=True)
        )
        make = partial(_ids, type_ids.of_chunk)
        label = f'Numericalising {self._chunks[0].names[0]}'
        with closing(stage.run(self._workers, make, named, label, len(self._tasks))) as shards:
            for runs, _ in shards:
                stage.spool.append(runs)

    def _on_workers(self, function: Callable[[_Opened], Result], verb: str) -> Generator[Result, None, None]:
        label = f'{verb} {self._chunks[0].names[0]}'
        return self._workers.map(partial(_run, function), self._tasks, label, len(self._tasks))

    def _opened(self) -> _Opened:
        for wanted in self._chunks:
            reader = self._readers[wanted.number]
            for slot in self._slots:
                reader.column(slot)  # In memory, this parses a column that had no field.
            yield wanted, reader.chunk


def _in_runs(chunks: Sequence[ChunkRows], workers: Workers) -> list[list[ChunkRows]]:
    # Nothing tells how many workers an executor has.
    share = 0 if workers.executor else sum(each.n_rows for each in chunks) // (_TASKS_PER_WORKER * workers.size)
    size = min(max(share, _SENTENCES_PER_TASK), _MOST_GROWTH * _SENTENCES_PER_TASK)
    runs: list[list[ChunkRows]] = []
    n_rows = size
    for wanted in chunks:
        if n_rows >= size:
            runs.append([])
            n_rows = 0
        runs[-1].append(wanted)
        n_rows += wanted.n_rows
    return runs


def _open(task: _Task) -> _Opened:
    chunks, addresses = zip(*task, strict=True)
    return zip(chunks, starmap(from_shard, read_chunks_at(addresses)), strict=True)


def _run(function: Callable[[_Opened], Result], task: _Task) -> Result:
    return function(_open(task))


def _census(opened: _Opened) -> Census | None:
    """In narrow types, and without the remaps, since all of it is sent to the caller."""
    census = Census.of(list(starmap(ChunkRows.column_in, opened)))
    if census is None:
        return None
    return Census(census.kind, Strings(census.types.data, narrow(census.types.offsets)), narrow(census.counts), [])


def _verdict(checks: Sequence[Check], opened: _Opened) -> _Verdict:
    losses = Counter[str]()
    for (number, format, _, rows, _), chunk in opened:
        for check in checks:
            for row, line, message in format.check(chunk, check):
                if rows is None or row in rows:
                    return _Verdict((number, row, line, message), losses)
            for what, counts in format.losses(chunk, check).items():
                losses[what] += int(np.sum(counts if rows is None else counts[rows]))
    return _Verdict(None, losses)


def _columns_of(task: _Task) -> list[TextColumn]:
    return list(filter(None, starmap(ChunkRows.column_in, _open(task))))


def _ids(of_chunk: Callable[[TextColumn, Array], dict[str, Array]], work: tuple[_Task, Array]) -> Shard:
    task, table = work
    spool = Spool()
    for arrays in starmap(of_chunk, with_own_tables(_columns_of(task), table)):
        spool.append(arrays)
    return spool.finish(), {}
