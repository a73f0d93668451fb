"""Runs each side of a comparison in a fresh process, in turns, and refuses sides whose results differ."""

from __future__ import annotations

import hashlib
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# Some figures by name, and under 'check' a value that stands for all that was served.
Run = dict[str, Any]
Results = dict[str, list[Run]]


def corpus(name: str) -> str:
    path = Path(os.environ.get('BUCKETDATA_CORPORA', '')) / name
    if not path.exists():
        raise SystemExit(f'{path} is missing. Set BUCKETDATA_CORPORA as CONTRIBUTING.md describes.')
    return str(path)


def ewt() -> str:
    return corpus('conllu/UD_English-EWT/en_ewt-ud-train.conllu')


def digest(parts: Iterable[bytes]) -> str:
    """A check value. That of nothing is empty, so that two sides which serve nothing do not pass as equal."""
    hashes = b''.join(hashlib.sha256(part).digest() for part in parts if part)
    return hashlib.sha256(hashes).hexdigest() if hashes else ''


class Side:
    """A call to make in a fresh process, with the bucketdata that lies in the folder `checkout`."""

    def __init__(self, function: Callable[..., Run], *arguments: Any, checkout: Path = ROOT) -> None:
        self.function = function
        self.arguments = arguments
        self.checkout = checkout.resolve()

    def run(self) -> Run:
        call = [str(self.checkout), self.function.__module__, self.function.__name__, self.arguments]
        # These measure the host's work, and both bucketdata and SuPar would send batches to a GPU if they saw one.
        environment = {**os.environ, 'CUDA_VISIBLE_DEVICES': '', 'PYTHONPATH': str(ROOT)}
        command = [sys.executable, '-m', 'benchmarks.harness']
        process = subprocess.run(command, input=json.dumps(call), capture_output=True, text=True, env=environment)
        if process.returncode:
            raise SystemExit(f'{self.function.__name__} failed:\n{process.stderr}')
        run, imported = json.loads(process.stdout.splitlines()[-1])
        # An editable install supplies any module that the checkout lacks, so each one is looked at.
        for file in imported:
            if not Path(file).resolve().is_relative_to(self.checkout / 'bucketdata'):
                raise SystemExit(f'{self.function.__name__} was to use {self.checkout}, but imported {file}.')
        return run


def side_by_side(sides: Mapping[str, Side], repeats: int) -> Results:
    """The sides take turns, so that a noisy minute hits them all."""
    results: Results = {name: [] for name in sides}
    for _ in range(repeats):
        for name, side in sides.items():
            results[name].append(side.run())
        require_agreement(results)
    return results


def require_agreement(results: Results) -> None:
    """Every run of every side must report a check value, and the same one."""
    checks = [(name, run.get('check')) for name, runs in results.items() for run in runs]
    first_name, first = checks[0]
    for name, check in checks:
        if not check:
            raise SystemExit(f"{name} reports no check value. Return a digest of what it served, under 'check'.")
        if check != first:
            raise SystemExit(f'The sides did different work: {first_name} reports {first}, and {name} {check}.')


def _answer_call() -> None:
    checkout, module, function, arguments = json.load(sys.stdin)
    # Ahead of the working directory, which `-m` puts before PYTHONPATH.
    sys.path.insert(0, checkout)
    run = getattr(importlib.import_module(module), function)(*arguments)
    modules = [each for name, each in sys.modules.items() if name.partition('.')[0] == 'bucketdata']
    # The modules that only stand in for old names have no file.
    print(json.dumps([run, [each.__file__ for each in modules if hasattr(each, '__file__')]]))


if __name__ == '__main__':
    _answer_call()
