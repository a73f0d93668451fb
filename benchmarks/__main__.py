import argparse
import os
import platform
import sys
import time
from importlib.metadata import PackageNotFoundError, version

from benchmarks import (
    answers,
    encoding,
    gpu,
    packing,
    paths,
    planning,
    quality,
    records,
    release,
    scale,
    speed,
    training,
)

# TRL would report each run to the hub.
os.environ.setdefault('HF_HUB_DISABLE_TELEMETRY', '1')

# Each suite with its repeats.
USUAL = {
    speed.reference: 3,
    speed.trees: 3,
    paths.paths: 2,
    encoding.encoding: 3,
    records.records: 2,
    quality.quality: 1,
    packing.packing: 1,
    planning.planning: 1,
    release.release: 3,
    scale.scale: 3,
}
ON_REQUEST = {training.training: 3, training.training_on_gpu: 3, gpu.gpu: 5, answers.answers: 1}
REPEATS = USUAL | ON_REQUEST
BY_NAME = {suite.__name__: suite for suite in REPEATS}

parser = argparse.ArgumentParser('python -m benchmarks', description='Prints Markdown tables.')
on_request = ', '.join(suite.__name__ for suite in ON_REQUEST)
parser.add_argument('suites', nargs='*', metavar='SUITE', help=f'{", ".join(BY_NAME)} (default: all but {on_request})')
parser.add_argument('--repeats', type=int, help="runs of each measurement (default: the suite's own)")
args = parser.parse_args()
if unknown := set(args.suites) - BY_NAME.keys():
    parser.error(f'unknown suite {unknown.pop()}')
if args.repeats is not None and args.repeats < 1:
    parser.error('--repeats must be at least 1')

versions = [f'{os.cpu_count()} CPUs', f'Python {platform.python_version()}']
for package in ('torch', 'numpy', 'pyarrow', 'supar', 'datasets', 'transformers', 'lhotse', 'trl'):
    try:
        versions.append(f'{package} {version(package)}')
    except PackageNotFoundError:
        continue
print(', '.join(versions))
for suite in [BY_NAME[name] for name in args.suites] or USUAL:
    started = time.perf_counter()
    suite(args.repeats or REPEATS[suite])
    print(f'{suite.__name__} took {time.perf_counter() - started:.0f} s.', file=sys.stderr)
