"""How many CPUs this process may use."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def usable_cpus() -> int:
    """The CPUs that this process may use, which under SLURM or in a container are fewer than the machine has."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, 'sched_getaffinity') else os.cpu_count() or 1
    return min([allowed, *cpu_quotas(Path('/'))])


def cpu_quotas(root: Path) -> list[int]:
    """The quotas of this process's cgroups and of those above them, in CPUs. Affinity does not show these."""
    mount = root / 'sys/fs/cgroup'
    quotas = []
    with suppress(OSError):
        for line in (root / 'proc/self/cgroup').read_text().splitlines():
            _, controllers, name = line.split(':', 2)
            if controllers and 'cpu' not in controllers.split(','):
                continue
            files = ('cpu.cfs_quota_us', 'cpu.cfs_period_us') if controllers else ('cpu.max',)
            group = Path(name.lstrip('/'))
            for folder in (group, *group.parents):
                with suppress(OSError, ValueError):  # No limit is `max` or -1.
                    texts = [(mount / controllers / folder / file).read_text() for file in files]
                    quota, period = map(int, ' '.join(texts).split())
                    quotas += [-(-quota // period)] if quota > 0 else []
    return quotas
