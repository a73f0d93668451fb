"""Draws the chart of docs/benchmarks.md from the last run of the reference benchmark."""

import json

from matplotlib.figure import Figure

from benchmarks.harness import ROOT
from benchmarks.speed import MEDIANS

if __name__ == '__main__':
    medians = json.loads(MEDIANS.read_text())
    names = [name for name in medians if not name.startswith('bucketdata,')]
    figure = Figure(figsize=(9, 2.6), layout='constrained')
    titles = {'first batch': 'From the file to the first batch', 'later epochs': 'Each epoch after the first'}
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        times = [medians[name][key] for name in names]
        bars = axes.barh(names, times, color=['#e4842c' if name == 'bucketdata' else '#9db4cc' for name in names])
        axes.bar_label(bars, [f'{time:.3g} s' for time in times], padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(times)), ylim=(len(names) - 0.5, -0.5))
        axes.spines[['top', 'right', 'bottom']].set_visible(False)
    figure.savefig(ROOT / 'docs/speed.png', dpi=110)
