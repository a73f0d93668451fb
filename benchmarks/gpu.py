"""How long a training step on a GPU waits for its batch. Uses a generated treebank, so it needs no corpus."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import bucketdata
from benchmarks.harness import Results, Run, require_agreement
from benchmarks.tables import milliseconds, print_table, widest_spread
from benchmarks.workload import BUDGET, N_BUCKETS, reference_dataset


class Model(torch.nn.Module):
    def __init__(self, n_words: int) -> None:
        super().__init__()
        self.words, self.chars = torch.nn.Embedding(n_words, 512), torch.nn.EmbeddingBag(100, 512)
        self.layers = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, 8, batch_first=True), 4)

    def forward(self, batch: bucketdata.Batch) -> torch.Tensor:
        x = self.words(batch[0]) + self.chars(batch[1].flatten(0, 1)).unflatten(0, batch[0].shape)
        return self.layers(x).square().mean()


def one_epoch(loader: Iterable[Any], model: Model | None, synchronous: bool) -> Run:
    """`wait` is the host's time in `next()` and any copy. A synchronous copy also waits for the queued kernels."""
    waited = 0.0
    sums = []
    torch.cuda.synchronize()
    started = asked = time.perf_counter()
    for batch in loader:
        batch = batch.to('cuda') if synchronous else batch
        waited += time.perf_counter() - asked
        # They stay on the device, since fetching one would wait for the GPU.
        sums.append(torch.stack([tensor.sum() for tensor in batch]))
        if model is not None:
            model(batch).backward()
        asked = time.perf_counter()
    torch.cuda.synchronize()
    took = time.perf_counter() - started
    return {'wait': waited / len(sums), 'step': took / len(sums), 'check': sum(sums).tolist()}


def gpu(repeats: int) -> None:
    from benchmarks.zipf import write_treebank

    if not torch.cuda.is_available():
        print('\nThe GPU benchmark needs a CUDA device, and was not run.')
        return
    with tempfile.TemporaryDirectory() as folder:
        write_treebank(Path(folder, 'zipf.conllu'), 500_000)
        dataset = reference_dataset(bucketdata, f'{folder}/zipf.conllu')

    def loader(**options: Any) -> bucketdata.DataLoader:
        return dataset.build(BUDGET, N_BUCKETS, True, **options).loader

    on_cpu = loader(device='cpu', prefetch=0, pin_memory=False)
    loaders = {
        'side stream, narrow integers (the default)': loader(),
        # Its thread widens each batch on the host, and sends it on, as far ahead as the default does.
        'side stream, int64': bucketdata.PrefetchDataLoader(loader(device='cpu', pin_memory=False), 2),
        'synchronous copy': on_cpu,
    }
    model = Model(len(dataset.transform.FORM[0].vocab)).cuda()
    # Or the first side would pay for starting CUDA.
    one_epoch(loader(), model, False)
    first: Results = {name: [one_epoch(each, model, each is on_cpu)] for name, each in loaders.items()}
    later: Results = {name: [] for name in loaders}
    alone: Results = {name: [] for name in loaders}
    for _ in range(repeats):
        for name, each in loaders.items():
            later[name].append(one_epoch(each, model, each is on_cpu))
            alone[name].append(one_epoch(each, None, each is on_cpu))
    require_agreement({name: first[name] + later[name] + alone[name] for name in loaders})
    columns = {
        'wait, first epoch': (first, 'wait'),
        'wait, later epochs': (later, 'wait'),
        'whole step': (later, 'step'),
        'with no model': (alone, 'step'),
    }
    rows = (
        [
            name,
            *(milliseconds(results[name], key) for results, key in columns.values()),
            widest_spread([later[name], alone[name]], ['step']),
        ]
        for name in loaders
    )
    print_table(f'{torch.cuda.get_device_name()}, torch {torch.__version__}', ['ms a step', *columns, 'spread'], rows)
