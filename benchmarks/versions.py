"""Gets an earlier release from the repository's history, to run beside the working tree."""

from __future__ import annotations

import compileall
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import ROOT

RELEASE = '5f8ba6f'
CURRENT = 'now'


@contextmanager
def checkouts() -> Iterator[dict[str, Path]]:
    """The folders that hold the release's bucketdata, and the current one."""
    archive = subprocess.run(['git', 'archive', RELEASE, 'bucketdata'], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(
            f'git cannot give release {RELEASE}: {archive.stderr.decode().strip()}. '
            'Run this in a clone with its whole history, as `git fetch --unshallow` gets it.'
        )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(['tar', '-x', '-C', folder], input=archive.stdout, check=True)
        folders = {RELEASE: Path(folder), CURRENT: ROOT}
        # Or a module that is imported late would be compiled on one side's time only.
        for each in folders.values():
            compileall.compile_dir(each / 'bucketdata', quiet=1)
        yield folders
