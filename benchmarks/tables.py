"""Prints medians, ratios and spreads as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Sequence

from benchmarks.harness import Results, Run


def median(runs: list[Run], key: str) -> float:
    return statistics.median(run[key] for run in runs)


def figure(value: float) -> str:
    """Three digits, or more before the point."""
    return f'{value:,.{_decimals(value)}f}'


def milliseconds(runs: list[Run], key: str) -> str:
    return figure(1e3 * median(runs, key))


def ratio(runs: list[Run], others: list[Run], key: str) -> str:
    value = median(runs, key) / median(others, key)
    return f'{value:,.{max(_decimals(value) - 1, 0) if value >= 1 else 2}f} ×'


def spread(runs: list[Run], key: str, scale: float = 1.0) -> str:
    """The median, with the least and the most in brackets."""
    values = [scale * run[key] for run in runs]
    digits = _decimals(min(values))
    return f'{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})'


def widest_spread(sides: Iterable[list[Run]], keys: Sequence[str]) -> str:
    """How far the farthest run lies from its median, among all these figures. A single run has no spread."""
    repeated = [runs for runs in sides if len(runs) > 1]
    distances = [abs(run[key] / median(runs, key) - 1) for runs in repeated for key in keys for run in runs]
    return f'{max(distances):.0%}' if distances else ''


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    header = list(header)
    print(f'\n### {title}\n')
    for row in (header, ['---'] * len(header), *rows):
        print(f'| {" | ".join(map(str, row))} |', flush=True)


def print_ratios(title: str, results: Results, keys: Sequence[str]) -> None:
    """A row for each side, in milliseconds and as a multiple of the first side's."""
    ours = next(iter(results.values()))

    def cell(runs: list[Run], key: str) -> str:
        return milliseconds(runs, key) + ('' if runs is ours else f' ({ratio(runs, ours, key)})')

    rows = ([name, *(cell(runs, key) for key in keys), widest_spread([runs], keys)] for name, runs in results.items())
    print_table(title, ['ms', *keys, 'spread'], rows)


def _decimals(value: float) -> int:
    return 0 if value >= 100 else 1 if value >= 10 else 2
