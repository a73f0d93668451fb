"""Runs each measurement in a fresh process, with its peers in turn, and tabulates medians, spread and ratios."""

from __future__ import annotations

import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

Results = dict[str, list[dict[str, Any]]]


def corpus(name: str) -> str:
    path = Path(os.environ.get('BUCKETDATA_CORPORA', '')) / name
    if not path.exists():
        raise SystemExit(f'{path} is missing. Set BUCKETDATA_CORPORA as CONTRIBUTING.md describes.')
    return str(path)


def ewt() -> str:
    return corpus('conllu/UD_English-EWT/en_ewt-ud-train.conllu')


def in_fresh_process(function: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    command = [
        sys.executable,
        '-m',
        'benchmarks.harness',
        function.__module__,
        function.__name__,
        json.dumps(arguments),
    ]
    # These measure the host's work, and both bucketdata and SuPar would send batches to a GPU if they saw one.
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, 'CUDA_VISIBLE_DEVICES': ''})
    if result.returncode:
        raise SystemExit(f'{function.__name__}{arguments} failed:\n{result.stderr}')
    return json.loads(result.stdout.splitlines()[-1])


def side_by_side(cases: Mapping[str, tuple[Any, ...]], repeats: int) -> Results:
    """Peers take turns, so that a noisy minute hits them all. Those that report `ids` must agree on them."""
    results: Results = {name: [] for name in cases}
    for _ in range(repeats):
        for name, case in cases.items():
            results[name].append(in_fresh_process(*case))
    ids = {name: run['ids'] for name, runs in results.items() for run in runs if 'ids' in run}
    if len(set(ids.values())) > 1:
        raise SystemExit(f'The peers serve different ids: {ids}')
    return results


def seconds(function: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def median(runs: list[dict[str, Any]], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def spread(runs: list[dict[str, Any]], key: str, scale: float = 1.0) -> str:
    values = [scale * run[key] for run in runs]
    digits = 0 if min(values) >= 100 else 1 if min(values) >= 10 else 2
    return f'{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})'


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f'\n### {title}\n')
    for row in (header, ['---'] * len(header), *rows):
        print(f'| {" | ".join(map(str, row))} |', flush=True)


def print_ratios(title: str, results: Results, keys: Iterable[str]) -> None:
    """Milliseconds as median (least-most), and as a multiple of bucketdata's."""
    keys, ours = list(keys), results['bucketdata']
    rows = []
    for name, runs in results.items():
        pairs = (
            (spread(runs, key, 1e3), f'{median(runs, key) / median(ours, key):.3g}') if key in runs[0] else ('', '')
            for key in keys
        )
        rows.append([name, *(cell for pair in pairs for cell in pair)])
    print_table(title, ['', *(cell for key in keys for cell in (f'{key}, ms', '× ours'))], rows)


if __name__ == '__main__':
    module, name, arguments = sys.argv[1:]
    print(json.dumps(getattr(importlib.import_module(module), name)(*json.loads(arguments))))
