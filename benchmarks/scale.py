"""Building, serving and reopening a large cached corpus, now and in an earlier release. Linux only."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import bucketdata
from benchmarks.epochs import by_batch, read
from benchmarks.harness import ROOT, Results, Run, Side, digest, require_agreement, side_by_side
from benchmarks.tables import figure, median, print_table, widest_spread
from benchmarks.versions import checkouts
from benchmarks.workload import loader_of, reference_dataset

N_JOBS = (2, 8)


def private_megabytes(pid: int | str = 'self') -> float:
    """Anonymous memory. Mapped shards are not in it: the system shares and evicts those."""
    try:
        lines = Path(f'/proc/{pid}/status').read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith('RssAnon')) * 1024 / 1e6


def watch_memory(done: threading.Event) -> tuple[float, float]:
    """The most that this process or one of its children held, and the CPU time that watching took."""
    peak = 0.0
    while not done.wait(0.1):
        children = Path(f'/proc/self/task/{os.getpid()}/children').read_text().split()
        peak = max(peak, *map(private_megabytes, ['self', *children]))
    return peak, time.thread_time()


def open_loader(path: str, folder: str, n_jobs: int | None = None) -> Any:
    return loader_of(reference_dataset(bucketdata, path, cache=True, bin=folder, n_jobs=n_jobs))


def check_of(loader: Any, first_batch: Any) -> str:
    vocabularies = [field.vocab for field in loader.transform.flattened_fields if field.use_vocab]
    tokens = chain.from_iterable(vocabulary.itos for vocabulary in vocabularies)
    return digest(['\n'.join(tokens).encode(), by_batch([first_batch]).encode()])


def build(path: str, folder: str, n_jobs: int) -> Run:
    """From the file, with no cache, to the first batch."""
    done = threading.Event()
    with ThreadPoolExecutor(1) as watcher:
        watching = watcher.submit(watch_memory, done)
        before = os.times()
        try:
            loader = open_loader(path, folder, n_jobs)
            batch = next(iter(loader))
            read(batch)
            after = os.times()
        finally:
            done.set()
    peak, cost_of_watching = watching.result()
    user, system, children_user, children_system, took = (end - start for start, end in zip(before, after, strict=True))
    return {
        'seconds': took,
        'caller': user + system - cost_of_watching,
        'workers': children_user + children_system,
        'peak': peak,
        'disk': sum(file.stat().st_size for file in Path(folder).rglob('*') if file.is_file()),
        'check': check_of(loader, batch),
    }


def serve(path: str, folder: str) -> Run:
    """A first epoch. Each sentence's ids are weighted by its position, so that ids in the wrong place show."""
    before = private_megabytes()
    loader = open_loader(path, folder)
    total = 0
    peak = 0.0
    started = time.perf_counter()
    for step, batch in enumerate(loader):
        weights = batch.indices.numpy() + 1
        for number, tensor in enumerate(batch, 1):
            total += number * int(tensor.numpy().reshape(len(weights), -1).sum(1) @ weights)
        if step % 100 == 0:
            peak = max(peak, private_megabytes())
    return {'seconds': time.perf_counter() - started, 'memory': peak - before, 'check': total}


def reopen(path: str, folder: str) -> Run:
    """From `Dataset(...)`, through the vocabularies and `build`, to the first batch."""
    before = private_megabytes()
    started = time.perf_counter()
    loader = open_loader(path, folder)
    batches = iter(loader)
    batch = next(batches)
    read(batch)
    return {
        'seconds': time.perf_counter() - started,
        'memory': private_megabytes() - before,
        'vocabulary': len(loader.transform.FORM[0].vocab),
        'check': check_of(loader, batch),
    }


def treebank(millions: int) -> Path:
    """It is kept for the next run."""
    from benchmarks.zipf import write_treebank

    path = ROOT / f'runs/zipf-{millions}.conllu'
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix('.part')
        write_treebank(unfinished, millions * 10**6)
        unfinished.rename(path)
    return path


def scale(repeats: int) -> None:
    """Each cache is built and served once. `repeats` counts the reopenings."""

    def compare(function: Callable[..., Run], *arguments: Any, repeats: int = 1) -> Results:
        # Or one measurement would pay for the files of the one before.
        os.sync()
        sides = {
            version: Side(function, str(path), f'{caches}/{version}', *arguments, checkout=folder)
            for version, folder in folders.items()
        }
        return side_by_side(sides, repeats)

    millions = int(os.environ.get('BUCKETDATA_MILLIONS', 100))
    builds = {}
    epochs: Results = {}
    with checkouts() as folders, tempfile.TemporaryDirectory() as caches:
        path = treebank(millions)
        for n_jobs in N_JOBS:
            for version in folders:
                shutil.rmtree(f'{caches}/{version}', ignore_errors=True)
            builds[n_jobs] = compare(build, n_jobs)
            for version, runs in compare(serve).items():
                epochs.setdefault(version, []).extend(runs)
        require_agreement(epochs)
        reopenings = compare(reopen, repeats=repeats)
    title = f'Building {millions} million words, {path.stat().st_size / 1e6:,.0f} MB'
    print_builds(title, builds)
    print_reopenings(reopenings, epochs)


def print_builds(title: str, builds: dict[int, Results]) -> None:
    rows = (
        [
            version,
            n_jobs,
            *(figure(run[key]) for key in ('seconds', 'caller', 'workers')),
            f'{run["caller"] / (run["caller"] + run["workers"]):.1%}',
            f'{run["peak"]:,.0f}',
            f'{run["disk"] / 1e6:,.0f}',
        ]
        for n_jobs, results in builds.items()
        for version, (run,) in results.items()
    )
    header = ['', 'jobs', 'time, s', "caller's CPU, s", "workers' CPU, s", "caller's share", 'peak, MB', 'cache, MB']
    print_table(title, header, rows)


def print_reopenings(reopenings: Results, epochs: Results) -> None:
    rows = (
        [
            version,
            figure(median(runs, 'seconds')),
            widest_spread([runs], ['seconds']),
            f'{median(runs, "memory"):,.0f}',
            figure(median(epochs[version], 'seconds')),
            f'{median(epochs[version], "memory"):,.0f}',
        ]
        for version, runs in reopenings.items()
    )
    vocabulary = next(iter(reopenings.values()))[0]['vocabulary']
    header = ['', 'first batch, s', 'spread', 'memory added, MB', 'first epoch, s', 'most added in it, MB']
    print_table(f'Reopening it, with {vocabulary:,} words in the vocabulary', header, rows)
