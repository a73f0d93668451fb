"""Cached corpora from one to a hundred million words: time and private memory. Linux only."""

from __future__ import annotations

import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import bucketdata
from benchmarks.harness import in_fresh_process, median, print_table, seconds, side_by_side, spread
from benchmarks.workload import drain, reference_dataset


def private_megabytes(pid: int | str = 'self') -> float:
    """Anonymous memory. Mapped shards are not in it: the system shares and evicts those."""
    try:
        lines = Path(f'/proc/{pid}/status').read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) for line in lines if line.startswith('RssAnon')) / 1e3


def build(path: str, folder: str, n_jobs: int) -> dict[str, Any]:
    peak, done = [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            children = Path(f'/proc/self/task/{os.getpid()}/children').read_text().split()
            peak[0] = max(peak[0], *map(private_megabytes, ['self', *children]))

    shutil.rmtree(folder, ignore_errors=True)
    threading.Thread(target=watch).start()
    before = time.process_time()
    try:
        took = seconds(lambda: open_loader(path, folder, n_jobs=n_jobs))
    finally:
        done.set()
    own, workers = time.process_time() - before, sum(os.times()[2:4])
    disk = sum(file.stat().st_size for file in Path(folder).rglob('*.pt'))
    return {'seconds': took, 'peak': peak[0], 'own': own, 'workers': workers, 'disk': disk}


def open_loader(path: str, folder: str, n_jobs: int = 1, **options: Any) -> bucketdata.DataLoader:
    dataset = reference_dataset(bucketdata, path, cache=True, bin=folder, n_jobs=n_jobs)
    next(iter(dataset.build(5000, 32, True, **options).loader))
    return dataset.loader


def serve(path: str, folder: str) -> dict[str, Any]:
    before, started = private_megabytes(), time.perf_counter()
    loader = open_loader(path, folder)
    opening, tokens, peak = time.perf_counter() - started, 0, 0.0
    for step, batch in enumerate(loader):
        tokens += batch.step_tokens
        peak = peak if step % 100 else max(peak, private_megabytes())
    rate = tokens / seconds(lambda: drain(loader), 3)
    return {'open': opening, 'rate': rate, 'memory': peak - before, 'vocab': len(loader.transform.FORM[0].vocab)}


def serve_with_workers(path: str, folder: str) -> dict[str, Any]:
    loader, totals = open_loader(path, folder, n_workers=4, persistent_workers=True), []
    for _ in range(3):
        drain(loader)
        totals.append(sum(private_megabytes(child.pid) for child in multiprocessing.active_children()))
    return {'totals': totals}


def scale(repeats: int) -> None:
    from benchmarks.zipf import write_treebank

    rows, shares = [], []
    for millions in map(int, os.environ.get('BUCKETDATA_MILLIONS', '1,10,100').split(',')):
        with tempfile.TemporaryDirectory() as name:
            path, folder = f'{name}/zipf.conllu', f'{name}/bin'
            write_treebank(Path(path), millions * 10**6)
            os.sync()
            cases = {'one': (build, path, folder, 1), 'two': (build, path, folder, 2), 'warm': (serve, path, folder)}
            cases['eight'] = (build, path, folder, 8)
            one, two, warm, eight = side_by_side(cases, repeats if millions < 100 else 1).values()
            for jobs, runs in ((2, two), (8, eight)):
                own, workers = median(runs, 'own'), median(runs, 'workers')
                shares.append(
                    [f'{millions} million', str(jobs), f'{own:.1f}', f'{workers:.1f}', f'{own / (own + workers):.0%}']
                )
            if millions == 10:
                totals = ', '.join(
                    f'{total:,.0f}' for total in in_fresh_process(serve_with_workers, path, folder)['totals']
                )
                print(f'\nAt 10 million words, the private memory of four workers after each epoch: {totals} MB.')
            rows.append(
                [
                    f'{millions} million, {Path(path).stat().st_size / 1e6:,.0f} MB',
                    f'{warm[0]["vocab"]:,}',
                    spread(one, 'seconds'),
                    spread(two, 'seconds'),
                    f'{median(one, "seconds") / median(two, "seconds"):.2f}',
                    f'{max(run["peak"] for run in one + two):,.0f}',
                    f'{median(two, "disk") / 1e6:,.0f}',
                    spread(warm, 'open'),
                    spread(warm, 'rate', 1e-6),
                    f'{median(warm, "memory"):,.0f}',
                ]
            )
    header = ['words', 'vocabulary', 'build, 1 job, s', '2 jobs, s', 'gain', 'build peak, MB', 'cache, MB', 'reopen, s']
    print_table('Cached Zipf corpora', [*header, 'million tokens/s', 'serving, MB'], rows)
    print_table("A build's CPU time", ['words', 'jobs', 'caller, s', 'workers, s', "caller's share"], shares)
