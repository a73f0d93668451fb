"""How long a training step on a GPU waits for its batch. Uses a generated treebank, so it needs no corpus."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import bucketdata
from benchmarks.tables import print_table, spread
from benchmarks.workload import reference_dataset


class Model(torch.nn.Module):
    def __init__(self, n_words: int) -> None:
        super().__init__()
        self.words, self.chars = torch.nn.Embedding(n_words, 512), torch.nn.EmbeddingBag(100, 512)
        self.layers = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, 8, batch_first=True), 4)

    def forward(self, batch: bucketdata.Batch) -> torch.Tensor:
        x = self.words(batch[0]) + self.chars(batch[1].flatten(0, 1)).unflatten(0, batch[0].shape)
        return self.layers(x).square().mean()


def one_epoch(loader: Iterable[Any], model: Model | None, synchronous: bool) -> dict[str, float]:
    """`wait` is the host's time in `next()` and any copy. A synchronous copy also waits for the queued kernels."""
    waited, steps = 0.0, 0
    torch.cuda.synchronize()
    started = asked = time.perf_counter()
    for batch in loader:
        batch = batch.to('cuda') if synchronous else batch
        waited, steps = waited + time.perf_counter() - asked, steps + 1
        if model is not None:
            model(batch).backward()
        asked = time.perf_counter()
    torch.cuda.synchronize()
    return {'wait': waited / steps, 'step': (time.perf_counter() - started) / steps}


def gpu(repeats: int) -> None:
    from benchmarks.zipf import write_treebank

    if not torch.cuda.is_available():
        print('\nThe GPU benchmark needs a CUDA device, and was not run.')
        return
    with tempfile.TemporaryDirectory() as folder:
        write_treebank(Path(folder, 'zipf.conllu'), 500_000)
        dataset = reference_dataset(bucketdata, f'{folder}/zipf.conllu')

    def loader(**options: Any) -> bucketdata.DataLoader:
        return dataset.build(5000, 32, True, **options).loader

    on_cpu = loader(device='cpu', prefetch=0, pin_memory=False)
    loaders = {
        'side stream, narrow integers (the default)': loader(),
        'side stream, int64': bucketdata.PrefetchDataLoader(loader(device='cpu', pin_memory=False), 2),
        'synchronous copy': on_cpu,
    }
    model = Model(len(dataset.transform.FORM[0].vocab)).cuda()
    runs: dict[tuple[str, bool], list[dict[str, float]]] = {}
    for turn in range(repeats + 1):
        for name, each in loaders.items():
            for training in (True, False):
                run = one_epoch(each, model if training else None, each is on_cpu)
                runs.setdefault((name, training), []).extend([run] if turn else [])
    rows = (
        [
            name,
            *(
                spread(runs[name, training], key, 1e3)
                for training, key in ((True, 'wait'), (True, 'step'), (False, 'step'))
            ),
        ]
        for name in loaders
    )
    title = f'{torch.cuda.get_device_name()}, torch {torch.__version__}'
    print_table(title, ['', 'wait a step, ms', 'whole step, ms', 'a batch with no model, ms'], rows)
