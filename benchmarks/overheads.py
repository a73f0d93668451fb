"""What the library costs beside a baseline that does the bare work."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

import bucketdata
from benchmarks.harness import ewt, print_table, seconds, side_by_side, spread
from benchmarks.workload import drain, reference_dataset

_RESUMING = 'Resuming that epoch on another number of ranks / a permutation'


def paired(ours: Callable[[], object], baseline: Callable[[], object], turns: int) -> dict[str, float]:
    """They take turns, and the ratio is the median of each turn's."""
    times = [(seconds(ours), seconds(baseline)) for _ in range(turns)]
    columns = [*zip(*times, strict=True), [mine / theirs for mine, theirs in times]]
    return dict(zip(('ours', 'baseline', 'ratio'), map(statistics.median, columns), strict=True))


def importing() -> dict[str, float]:
    script = 'from time import time; a = time(); import torch; b = time(); import bucketdata; print(time() - a, b - a)'
    both, torch_alone = map(float, subprocess.check_output([sys.executable, '-c', script]).split())
    return {'ours': both, 'baseline': torch_alone, 'ratio': both / torch_alone}


def ten_million_sizes(random: np.random.Generator) -> np.ndarray:
    return random.choice(reference_dataset(bucketdata, ewt()).build(5000).sizes, 10**7).astype(np.uint8)


def planning(from_scratch: bool) -> dict[str, float]:
    from bucketdata.sampling.kmeans import bucket_by_size

    sizes = ten_million_sizes(random := np.random.default_rng(0))

    def make_sampler() -> bucketdata.Sampler:
        return bucketdata.Sampler(bucket_by_size(sizes, 32), 5000, True, sizes=sizes, rank=0, world_size=8)

    next(iter(sampler := make_sampler()))
    return paired(lambda: next(iter(make_sampler() if from_scratch else sampler)), lambda: random.permutation(10**7), 3)


def resuming() -> dict[str, float]:
    """From a new sampler on four ranks, with a state from eight, to its first batch."""
    from bucketdata.sampling.kmeans import bucket_by_size

    sizes = ten_million_sizes(random := np.random.default_rng(0))
    make_sampler = partial(bucketdata.Sampler, bucket_by_size(sizes, 32), 5000, True, sizes=sizes, rank=0)
    earlier = make_sampler(world_size=8)
    list(islice(earlier, 100))

    def resume() -> None:
        sampler = make_sampler(world_size=4)
        sampler.load_state_dict(earlier.state_dict())
        next(iter(sampler))

    tracemalloc.start()
    resume()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return {**paired(resume, lambda: random.permutation(10**7), 3), 'peak': peak}


def python_step() -> dict[str, float]:
    loader = reference_dataset(bucketdata, ewt()).build(5000, 32, True).loader

    def step(work: int) -> None:
        total = 0
        for number in range(work):
            total += number

    work = int(0.05 / seconds(lambda: step(10**6), 5) * 10**6)
    batches = (batch for _ in range(99) for batch in loader)
    # Each step's batch is made during that step, so a step without one runs with the thread idle.
    return paired(lambda: [(next(batches), step(work)) for _ in range(2)], lambda: [step(work) for _ in range(2)], 50)


def bare_pipeline() -> dict[str, float]:
    dataset = reference_dataset(bucketdata, ewt()).build(5000, 32, True)
    pipe = bucketdata.Pipeline(dataset, batch_size=5000, n_buckets=32)

    def through_pipeline() -> None:
        with pipe('train', epoch=2) as loader:
            drain(loader)

    return paired(through_pipeline, lambda: drain(dataset.loader), 60)


def binary_records() -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        columns: dict[str, Any] = {}
        for name, dtype, width in (('label', 'int32', 1), ('dense', 'float32', 13), ('sparse', 'uint32', 26)):
            for part in range(4):
                np.ones((10**6, width), dtype).tofile(f'{folder}/{name}-{part}')
            columns[name] = (f'{folder}/{name}-*', dtype, width)

        def read_plainly() -> None:
            for path in sorted(Path(folder).iterdir()):
                with open(path, 'rb', buffering=0) as file:
                    while file.read(1 << 20):
                        pass

        return paired(lambda: drain(bucketdata.BinaryDataset(columns, 16_384)), read_plainly, 7)


def hidden_wait() -> dict[str, float]:
    """A loader and a step that each take 10 ms: how long is the wait for data with the thread, and without."""

    def slow_items() -> Iterator[int]:
        while True:
            time.sleep(0.01)
            yield 0

    def wait(loader: Any) -> float:
        waits, items = [], iter(loader)
        for _ in range(100):
            waits.append(seconds(lambda: next(items)))
            time.sleep(0.01)
        return sum(waits)

    ours, baseline = wait(bucketdata.PrefetchDataLoader(slow_items())), wait(slow_items())
    return {'ours': ours, 'baseline': baseline, 'ratio': ours / baseline}


def overheads(repeats: int) -> None:
    cases = {
        'Importing torch and bucketdata / torch': (importing,),
        'Planning an epoch of 10 million sentences / a permutation': (planning, False),
        'The same with k-means and the layout / a permutation': (planning, True),
        _RESUMING: (resuming,),
        'Two 50 ms Python steps beside the thread / alone': (python_step,),
        'An epoch through a Pipeline / the bare loader': (bare_pipeline,),
        'BinaryDataset / a sequential read, 640 MB in the page cache': (binary_records,),
        'Waiting for data behind PrefetchDataLoader / without': (hidden_wait,),
    }
    results = side_by_side(cases, repeats)
    rows = (
        [name, spread(runs, 'ours', 1e3), spread(runs, 'baseline', 1e3), spread(runs, 'ratio')]
        for name, runs in results.items()
    )
    print_table('Overheads', ['ours / baseline', 'ours, ms', 'baseline, ms', 'ratio'], rows)
    print(f'\nResuming allocates at most {spread(results[_RESUMING], "peak", 1e-6)} MB.')
