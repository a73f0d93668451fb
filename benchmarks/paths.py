"""Other sources and fields than the reference workload's, each beside the fastest peer that does the same job."""

from __future__ import annotations

import importlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bucketdata
from benchmarks import writing
from benchmarks.epochs import STAGES, Mapped, by_batch, timed_epochs
from benchmarks.harness import Run, Side, ewt, side_by_side
from benchmarks.peers import SortedBatches, read_columns
from benchmarks.tables import milliseconds, print_ratios, print_table, widest_spread
from benchmarks.workload import BUDGET, OURS, SPECIALS, SUPAR, dependencies, ewt_blocks, loader_of, with_vocabularies

JSON_KEYS = ('form', 'upos')
RECORD_COLUMNS = {'label': ('int32', 1), 'dense': ('float32', 13), 'sparse': ('int32', 26)}
N_RECORDS = 2_000_000
RECORDS_PER_BATCH = 16_384
N_FILES = 1000
# Ours, and then the peer.
Pair = dict[str, Side]


def json_lines(path: str) -> Run:
    transform = bucketdata.JSONLines({key: bucketdata.Field(key, pad='<pad>') for key in JSON_KEYS})
    return timed_epochs(lambda: loader_of(with_vocabularies(bucketdata.Dataset(transform, path))))


def json_lines_in_datasets(path: str) -> Run:
    import datasets

    def collate(rows: list[dict[str, Any]]) -> list[torch.Tensor]:
        return [torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True) for key in JSON_KEYS]

    def make_loader() -> Any:
        table = datasets.Dataset.from_json(path, cache_dir=folder)
        tokens = {key: sorted(table.data[key].combine_chunks().flatten().unique().to_pylist()) for key in JSON_KEYS}
        ids = {key: {token: number for number, token in enumerate(tokens[key], 1)} for key in JSON_KEYS}
        table = table.map(lambda rows: {k: [[ids[k][t] for t in row] for row in rows[k]] for k in ids}, batched=True)
        lengths = table.data['form'].combine_chunks().value_lengths().to_pylist()
        return torch.utils.data.DataLoader(table, batch_sampler=SortedBatches(lengths, BUDGET), collate_fn=collate)

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        return timed_epochs(make_loader)


def json_lines_pair(folder: Path) -> Pair:
    columns = read_columns(ewt())
    records = (dict(zip(JSON_KEYS, cells, strict=True)) for cells in zip(*map(columns.get, JSON_KEYS), strict=True))
    path = folder / 'ewt.jsonl'
    path.write_text(''.join(json.dumps(record) + '\n' for record in records))
    return {OURS: Side(json_lines, str(path)), 'datasets': Side(json_lines_in_datasets, str(path))}


def charts(library_name: str, path: str) -> Run:
    library = importlib.import_module(library_name)
    chart = library.ChartField('chart', fn=library.CoNLL.get_labels)
    transform = library.CoNLL(FORM=library.Field('words', **SPECIALS), PHEAD=chart)
    return timed_epochs(lambda: loader_of(with_vocabularies(library.Dataset(transform, path))))


def charts_pair(folder: Path) -> Pair:
    rows = [line.split('\t') for line in Path(ewt()).read_text(encoding='utf-8').split('\n')]
    for row in rows:
        # SuPar cannot read an edge from an empty node.
        if len(row) == 10:
            row[8] = '|'.join(edge for edge in row[8].split('|') if '.' not in edge.partition(':')[0]) or '_'
    path = folder / 'ewt.conllu'
    path.write_text('\n'.join(map('\t'.join, rows)), encoding='utf-8')
    return {OURS: Side(charts, OURS, str(path)), 'SuPar 1.1.4': Side(charts, SUPAR, str(path))}


def small_files_pair(folder: Path) -> Pair:
    blocks = ewt_blocks()
    for number in range(N_FILES):
        (folder / f'{number}.conllu').write_text(''.join(blocks[number::N_FILES]), encoding='utf-8')
    return {OURS: Side(dependencies, OURS, str(folder)), 'bucketdata, one file': Side(dependencies, OURS)}


def binary(folder: str) -> Run:
    columns = {name: (f'{folder}/{name}', dtype, width) for name, (dtype, width) in RECORD_COLUMNS.items()}
    return timed_epochs(lambda: Mapped(dict.values, bucketdata.BinaryDataset(columns, RECORDS_PER_BATCH)), by_batch)


def binary_in_numpy(folder: str) -> Run:
    def make_loader() -> Mapped:
        arrays = [
            np.memmap(f'{folder}/{name}', dtype, 'c').reshape(-1, width)
            for name, (dtype, width) in RECORD_COLUMNS.items()
        ]
        return Mapped(
            lambda start: [torch.from_numpy(array[start : start + RECORDS_PER_BATCH]) for array in arrays],
            range(0, N_RECORDS, RECORDS_PER_BATCH),
        )

    return timed_epochs(make_loader, by_batch)


def binary_pair(folder: Path) -> Pair:
    random = np.random.default_rng(0)
    for name, (dtype, width) in RECORD_COLUMNS.items():
        random.integers(0, 100, (N_RECORDS, width), np.int8).astype(dtype).tofile(folder / name)
    return {OURS: Side(binary, str(folder)), 'numpy.memmap': Side(binary_in_numpy, str(folder))}


# Each writes its files to a folder.
PAIRS: dict[str, Callable[[Path], Pair]] = {
    'JSON Lines': json_lines_pair,
    'Charts of enhanced dependencies': charts_pair,
    f'The reference workload as {N_FILES:,} files': small_files_pair,
    f'{N_RECORDS:,} binary records': binary_pair,
}


def paths(repeats: int) -> None:
    rows = []
    for title, make_pair in PAIRS.items():
        with tempfile.TemporaryDirectory() as folder:
            results = side_by_side(make_pair(Path(folder)), repeats)
        _, peer = results
        cells = (' / '.join(milliseconds(runs, key) for runs in results.values()) for key in STAGES)
        rows.append([title, peer, *cells, widest_spread(results.values(), STAGES)])
    print_table('Other paths', ['ours / the peer, ms', 'peer', *STAGES, 'spread'], rows)

    sides = {
        'bucketdata, cached': Side(writing.with_writer, ['upos'], True),
        'conllu': Side(writing.with_conllu, ['upos']),
    }
    print_ratios('A new tag for each word of EWT train', side_by_side(sides, repeats), ['writing'])
