"""`bucketdata stats`: a corpus's lengths, and what bucketing and packing make of them."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.cli.corpus import add_corpus_arguments, data_named, make_transform, reader_options
from bucketdata.dataset import Dataset
from bucketdata.fields.field import Field
from bucketdata.files.outputs import Output
from bucketdata.files.urls import without_secrets
from bucketdata.sampling.budget import NO_CAP
from bucketdata.sampling.kmeans import bucket_by_size
from bucketdata.sampling.sampler import Sampler
from bucketdata.support.checks import import_extra

_BUCKET_COUNTS = (1, 2, 4, 8, 16, 32, 64)
_PERCENTILES = (50, 75, 90, 95, 99, 100)
_BARS = 16
_BAR_WIDTH = 40
# Fewer buckets mix sentences better, so more are recommended only if they save this share of the work.
_WORTHWHILE = 0.03


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('file', help='a path, a URL, or - for standard input')
    parser.add_argument('--batch-size', type=int, default=5000, help='the token budget (default: %(default)s)')
    parser.add_argument('--plot', metavar='FILE', help='draw lengths, bucket edges and padding; - is standard output')
    add_corpus_arguments(parser, words=True)


def run(args: argparse.Namespace) -> int:
    words = Field('words')
    data = data_named(args.file)
    transform = make_transform(args, data, words)
    dataset = Dataset(transform, data, **reader_options(args, transform))
    if not len(dataset):
        raise ValueError(f'{without_secrets(args.file)} holds no sentences.')
    words.build(dataset)
    lengths = np.array(dataset.build(NO_CAP).sizes)
    counts = [count for count in _BUCKET_COUNTS if count < 2 * len(np.unique(lengths))]
    trials = [_try_buckets(lengths, count, args.batch_size) for count in counts]
    least = min(trial['padding'] for trial in trials)
    percentiles = np.percentile(lengths, _PERCENTILES, method='inverted_cdf').tolist()
    report = {
        'file': without_secrets(args.file),
        'sentences': len(lengths),
        'words': int(lengths.sum()),
        'types': len(words.vocab),
        'mean_length': float(lengths.mean()),
        'percentiles': dict(zip(map(str, _PERCENTILES), percentiles, strict=True)),
        'histogram': _histogram(lengths),
        'batch_size': args.batch_size,
        'buckets': trials,
        'packed': _try_packing(lengths, args.batch_size),
        'recommended_buckets': next(trial['n_buckets'] for trial in trials if trial['padding'] <= least + _WORTHWHILE),
    }
    if args.plot:
        _plot(report, lengths, args.plot)
    text = json.dumps(report, indent=2) if args.json else _as_text(report)
    print(text, file=sys.stderr if args.plot == '-' else sys.stdout)
    return 0


def _try_buckets(lengths: Array, count: int, batch_size: int) -> dict[str, Any]:
    buckets = bucket_by_size(lengths, count)
    sampler = Sampler(buckets, batch_size, shuffle=True, sizes=lengths.clip(max=max(batch_size, 1)))
    padded = sum(len(batch) * int(lengths[batch].max()) for batch in sampler)
    edges = [int(lengths[members].max()) for members in buckets.values()]
    return {
        'n_buckets': count,
        'batches': len(sampler),
        'padding': 1 - int(lengths.sum()) / max(padded, 1),
        'fill': _fill(lengths, len(sampler), batch_size),
        'edges': edges,
    }


def _try_packing(lengths: Array, batch_size: int) -> dict[str, Any]:
    sizes = lengths.clip(max=batch_size)
    n_batches = len(Sampler(bucket_by_size(sizes, 1), batch_size, shuffle=True, sizes=sizes, packed=True))
    return {'batches': n_batches, 'padding': 0.0, 'fill': _fill(lengths, n_batches, batch_size)}


def _fill(lengths: Array, n_batches: int, batch_size: int) -> float:
    """The share of the budget that real tokens take. A sentence over it fills its own batch."""
    return int(lengths.clip(max=batch_size).sum()) / (n_batches * batch_size)


def _histogram(lengths: Array) -> list[dict[str, int]]:
    """The last bar takes the long tail, which would otherwise leave most bars empty."""
    width = max(1, -(-int(np.percentile(lengths, 99.5)) // _BARS))
    counts = np.bincount(((lengths - 1) // width).clip(0, _BARS)).tolist()
    bars = [{'from': n * width + 1, 'to': (n + 1) * width, 'sentences': count} for n, count in enumerate(counts)]
    bars[-1]['to'] = int(lengths.max())
    return bars


def _as_text(report: dict[str, Any]) -> str:
    tallest = max(bar['sentences'] for bar in report['histogram'])
    percentiles = '  '.join(f'{"max" if p == "100" else f"p{p}"} {n}' for p, n in report['percentiles'].items())
    lines = [
        f'{report["file"]}: {report["sentences"]:,} sentences, {report["words"]:,} words, {report["types"]:,} types',
        f'length: mean {report["mean_length"]:.1f}  {percentiles}',
        '',
    ]
    for bar in report['histogram']:
        length = -(-bar['sentences'] * _BAR_WIDTH // tallest)
        lines.append(f'{bar["from"]:>5}-{bar["to"]:<5}{"#" * length} {bar["sentences"]:,}')
    lines += ['', f'At batch_size={report["batch_size"]}, without bos or eos:', 'n_buckets  batches  padding   filled']
    for trial in (*report['buckets'], {'n_buckets': 'packed', **report['packed']}):
        lines.append(f'{trial["n_buckets"]:>9}{trial["batches"]:>9,}{trial["padding"]:>9.1%}{trial["fill"]:>9.1%}')
    advice = f'the fewest within {100 * _WORTHWHILE:.0f} points of the least padding'
    return '\n'.join([*lines, '', f'Recommended: n_buckets={report["recommended_buckets"]}, {advice}.'])


def _plot(report: dict[str, Any], lengths: Array, target: str) -> None:
    figure = import_extra('matplotlib.figure', 'plot').Figure(figsize=(11, 4), layout='constrained')
    left, right = figure.subplots(1, 2, width_ratios=(2, 1))
    trials = report['buckets']
    chosen = next(trial for trial in trials if trial['n_buckets'] == report['recommended_buckets'])
    left.stairs(np.bincount(lengths), np.arange(lengths.max() + 2) - 0.5, fill=True, color='#4c78a8')
    for number, edge in enumerate(chosen['edges'][:-1]):
        label = None if number else f'edges of {chosen["n_buckets"]} buckets'
        left.axvline(edge + 0.5, color='#e4842c', linewidth=0.8, label=label)
    left.set(title=Path(report['file']).name, xlabel='sentence length (words)', ylabel='sentences', xlim=(0, None))
    if len(chosen['edges']) > 1:
        left.legend()
    colours = ['#e4842c' if trial is chosen else '#4c78a8' for trial in trials]
    bars = right.bar([str(trial['n_buckets']) for trial in trials], [100 * t['padding'] for t in trials], color=colours)
    right.bar_label(bars, fmt='%.1f')
    right.set(title=f'Padding at batch_size={report["batch_size"]}', xlabel='n_buckets', ylabel='% of padded tokens')
    for axes in (left, right):
        axes.spines[['top', 'right']].set_visible(False)
    with Output(sys.stdout.buffer if target == '-' else target).create() as file:
        figure.savefig(file, format=Path(target).suffix[1:] or 'png', dpi=120)
