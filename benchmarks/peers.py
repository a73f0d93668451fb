"""The reference workload in Hugging Face `datasets` and in plain torch."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from benchmarks.epochs import timed_epochs
from benchmarks.harness import Run
from benchmarks.workload import BUDGET, SPECIALS

NAMES = ('words', 'chars', 'tags', 'arcs', 'rels')


def read_columns(path: str) -> dict[str, list[list[str]]]:
    columns: dict[str, list[list[str]]] = {'form': [], 'upos': [], 'head': [], 'deprel': []}
    for block in Path(path).read_text(encoding='utf-8').strip().split('\n\n'):
        rows = [row for line in block.split('\n') if (row := line.split('\t'))[0].isdigit()]
        for name, position in zip(columns, (1, 3, 6, 7), strict=True):
            columns[name].append([row[position] for row in rows])
    return columns


class Numbering:
    def __init__(self, columns: dict[str, list[list[str]]]) -> None:
        def ids(specials: list[str], tokens: Any) -> dict[str, int]:
            return {token: number for number, token in enumerate([*specials, *sorted(tokens)])}

        forms, tags, rels = (Counter(t for row in columns[name] for t in row) for name in ('form', 'upos', 'deprel'))
        lowered: Counter[str] = Counter()
        for form, count in forms.items():
            lowered[form.lower()] += count
        self.words = ids(list(SPECIALS.values()), (word for word, count in lowered.items() if count >= 2))
        self.chars = ids(list(SPECIALS.values()), set(''.join(forms)))
        self.tags, self.rels = ids(['<bos>'], tags), ids(['<bos>'], rels)

    def __call__(self, columns: dict[str, list[list[str]]]) -> dict[str, Any]:
        return {
            'words': [[2, *(self.words.get(form.lower(), 1) for form in row)] for row in columns['form']],
            'chars': [[[2], *([self.chars[c] for c in form[:20]] for form in row)] for row in columns['form']],
            'tags': [[0, *map(self.tags.get, row)] for row in columns['upos']],
            'arcs': [[0, *map(int, row)] for row in columns['head']],
            'rels': [[0, *map(self.rels.get, row)] for row in columns['deprel']],
        }


class SortedBatches:
    """The cheapest token-budget sampler: fixed batches of sorted sentences, in a new order each epoch."""

    def __init__(self, lengths: list[int], budget: int) -> None:
        self.batches: list[list[int]] = [[]]
        for index in sorted(range(len(lengths)), key=lengths.__getitem__):
            if (len(self.batches[-1]) + 1) * lengths[index] > budget:
                self.batches.append([])
            self.batches[-1].append(index)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(random.sample(self.batches, len(self.batches)))


def pad_lists(rows: list[dict[str, Any]]) -> list[torch.Tensor]:
    length, width = max(len(row['words']) for row in rows), max(len(word) for row in rows for word in row['chars'])
    for row in rows:
        row['chars'] = [word + [0] * (width - len(word)) for word in row['chars']]
    fillers = {name: [0] * width if name == 'chars' else 0 for name in NAMES}
    return [torch.from_numpy(np.array([row[n] + [fillers[n]] * (length - len(row[n])) for row in rows])) for n in NAMES]


def pad_buffers(table: Any) -> list[torch.Tensor]:
    def pad(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        lengths = np.diff(offsets)
        padded = np.zeros((len(lengths), lengths.max(), *values.shape[1:]), np.int64)
        padded[np.arange(lengths.max()) < lengths[:, None]] = values
        return padded

    tensors = []
    for name in NAMES:
        lists = table[name].combine_chunks()
        items = lists.flatten()
        values = pad(items.flatten().to_numpy(), items.offsets.to_numpy()) if name == 'chars' else items.to_numpy()
        tensors.append(torch.from_numpy(pad(values, lists.offsets.to_numpy())))
    return tensors


def hugging_face(path: str, on_buffers: bool) -> Run:
    import datasets

    datasets.disable_progress_bars()

    def make_loader() -> DataLoader:
        columns = read_columns(path)
        dataset = datasets.Dataset.from_dict(columns).map(
            Numbering(columns), batched=True, remove_columns=list(columns)
        )
        batches = SortedBatches([len(row) + 1 for row in columns['form']], BUDGET)
        if not on_buffers:
            return DataLoader(dataset, batch_sampler=batches, collate_fn=pad_lists)
        table = dataset.data.table.combine_chunks()
        return DataLoader(
            range(len(table)), batch_sampler=batches, collate_fn=lambda rows: pad_buffers(table.take(rows))
        )

    return timed_epochs(make_loader)


def plain_torch(path: str) -> Run:
    def collate(rows: list[tuple[torch.Tensor, ...]]) -> list[torch.Tensor]:
        return [pad_sequence(list(column), batch_first=True) for column in zip(*rows, strict=True)]

    def make_loader() -> DataLoader:
        columns = read_columns(path)
        ids = Numbering(columns)(columns)
        ids['chars'] = [[word + [0] * (20 - len(word)) for word in row] for row in ids['chars']]
        rows = list(zip(*([torch.from_numpy(np.array(row)) for row in ids[name]] for name in NAMES), strict=True))
        return DataLoader(rows, batch_sampler=SortedBatches([len(row[0]) for row in rows], BUDGET), collate_fn=collate)

    return timed_epochs(make_loader)
