"""Dependency and constituency treebanks, against the peers."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import bucketdata
from benchmarks import peers
from benchmarks.epochs import STAGES, timed_epochs
from benchmarks.harness import ROOT, Run, Side, ewt, side_by_side
from benchmarks.tables import median, print_ratios
from benchmarks.workload import BUDGET, OURS, SUPAR, constituents, dependencies, reference_dataset, write_gum

MEDIANS = ROOT / 'runs/reference.json'


def packed() -> Run:
    return timed_epochs(lambda: reference_dataset(bucketdata, ewt()).build(BUDGET, shuffle=True, packed=True).loader)


def reference(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        reference_dataset(bucketdata, ewt(), cache=True, bin=folder).build(BUDGET)
        size = sum(file.stat().st_size for file in Path(folder).rglob('*') if file.is_file())
        sides = {
            'bucketdata': Side(dependencies, OURS),
            'bucketdata, warm cache': Side(dependencies, OURS, ewt(), folder),
            'bucketdata, packed': Side(packed),
            'SuPar 1.1.4': Side(dependencies, SUPAR),
            'datasets': Side(peers.hugging_face, ewt(), False),
            'datasets, Arrow buffers': Side(peers.hugging_face, ewt(), True),
            'torch, pad_sequence': Side(peers.plain_torch, ewt()),
        }
        results = side_by_side(sides, repeats)
    print_ratios('The reference workload', results, STAGES)
    print(f'\nThe cache is {size / Path(ewt()).stat().st_size:.0%} of the size of its source.')
    MEDIANS.parent.mkdir(exist_ok=True)
    MEDIANS.write_text(json.dumps({name: {key: median(runs, key) for key in STAGES} for name, runs in results.items()}))


def trees(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = write_gum(folder)
        sides = {
            'bucketdata': Side(constituents, OURS, path, False),
            'bucketdata, new cache': Side(constituents, OURS, path, True),
            'SuPar 1.1.4': Side(constituents, SUPAR, path, False),
        }
        print_ratios("GUM's words, tags, trees and charts", side_by_side(sides, repeats), STAGES)
