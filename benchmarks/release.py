"""The working tree against an earlier release. Every measurement uses only what both have."""

from __future__ import annotations

import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import bucketdata
from benchmarks.epochs import STAGES, timed_epochs
from benchmarks.harness import Results, Run, Side, digest, ewt, side_by_side
from benchmarks.peers import read_columns
from benchmarks.tables import milliseconds, print_table, ratio, widest_spread
from benchmarks.versions import CURRENT, RELEASE, checkouts
from benchmarks.workload import (
    OURS,
    constituents,
    dependencies,
    ewt_blocks,
    loader_of,
    reference_transform,
    with_vocabularies,
    write_gum,
)
from benchmarks.writing import with_writer

WRITTEN = {
    'Writing tags, cached': (['upos'], True),
    'Writing tags, in memory': (['upos'], False),
    'Writing heads and relations, cached': (['head', 'deprel'], True),
}
N_SPLITS = (5, 50)
ROWS_PER_SPLIT = 400
N_DATASETS = (75, 750)
SENTENCES_PER_DATASET = 16
# Runs a function with its arguments on both versions.
Compare = Callable[..., Results]
Rows = Iterator[list[str]]


def write_table(folder: str, n_rows: int) -> str:
    columns = read_columns(ewt())
    cells = {key: list(islice(cycle(columns[key]), n_rows)) for key in ('form', 'upos')}
    path = f'{folder}/{n_rows}.parquet'
    pq.write_table(pa.table({'id': range(n_rows), **cells}), path)
    return path


def saving_splits(path: str, n_splits: int) -> Run:
    """From an open dataset to the last file."""
    dataset = bucketdata.Dataset(bucketdata.Arrow({key: bucketdata.Field(key) for key in ('form', 'upos')}), path)
    with tempfile.TemporaryDirectory() as folder:
        files = [f'{folder}/{number}.parquet' for number in range(n_splits)]
        started = time.perf_counter()
        for view, file in zip(dataset.split([ROWS_PER_SPLIT] * n_splits), files, strict=True):
            view.save(file)
        took = time.perf_counter() - started
        return {'saving': took, 'check': digest(json.dumps(pq.read_table(file).to_pydict()).encode() for file in files)}


def write_small_treebanks(folder: str, n_files: int) -> list[str]:
    blocks = iter(ewt_blocks())
    paths = [f'{folder}/{number}.conllu' for number in range(n_files)]
    for path in paths:
        Path(path).write_text(''.join(islice(blocks, SENTENCES_PER_DATASET)), encoding='utf-8')
    return paths


def concatenated(paths: list[str]) -> Run:
    def make_loader() -> Any:
        transform = reference_transform(bucketdata)
        datasets = [bucketdata.Dataset(transform, path) for path in paths]
        return loader_of(with_vocabularies(bucketdata.Dataset.concat(datasets)))

    return timed_epochs(make_loader)


def rows_of(title: str, results: Results, keys: Sequence[str]) -> Rows:
    for key in keys:
        yield [
            f'{title}: {key}' if key in STAGES else title,
            *(milliseconds(runs, key) for runs in results.values()),
            ratio(results[RELEASE], results[CURRENT], key),
            widest_spread(results.values(), [key]),
        ]


def growth_row(title: str, small: Results, large: Results, key: str) -> list[str]:
    return [title, *(ratio(large[version], small[version], key) for version in small), '', '']


def all_rows(compare: Compare, folder: str) -> Rows:
    yield from rows_of('The reference workload', compare(dependencies, OURS), STAGES)
    for title, arguments in WRITTEN.items():
        yield from rows_of(title, compare(with_writer, *arguments), ['writing'])
    yield from rows_of("GUM's trees, cached", compare(constituents, OURS, write_gum(folder), True), STAGES)

    by_splits = {n: compare(saving_splits, write_table(folder, n * ROWS_PER_SPLIT), n) for n in N_SPLITS}
    for n, results in by_splits.items():
        yield from rows_of(f'Saving {n} splits of {n * ROWS_PER_SPLIT:,} rows of Parquet', results, ['saving'])
    yield growth_row('Growth, for ten times the rows', *by_splits.values(), 'saving')

    paths = write_small_treebanks(folder, max(N_DATASETS))
    small, large = (compare(concatenated, paths[:n]) for n in N_DATASETS)
    yield from rows_of(f'{N_DATASETS[0]} datasets, concatenated', small, ['later epochs'])
    yield from rows_of(f'{N_DATASETS[1]} datasets, concatenated', large, STAGES)
    yield growth_row('Growth of later epochs, for ten times the rows', small, large, 'later epochs')


def release(repeats: int) -> None:
    def compare(function: Callable[..., Run], *arguments: Any) -> Results:
        return side_by_side(
            {name: Side(function, *arguments, checkout=each) for name, each in folders.items()}, repeats
        )

    with checkouts() as folders, tempfile.TemporaryDirectory() as folder:
        print_table(f'Against release {RELEASE}', ['ms', *folders, 'speed-up', 'spread'], all_rows(compare, folder))
