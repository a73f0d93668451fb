import argparse
import os
import platform
from importlib.metadata import PackageNotFoundError, version

from benchmarks import caching, encoding, gpu, overheads, packing, paths, quality, records, scale, speed, training

# TRL would report each run to the hub.
os.environ.setdefault('HF_HUB_DISABLE_TELEMETRY', '1')

SUITES = [training.training, training.training_on_gpu]
SUITES += [speed.reference, speed.small_batches, speed.views, speed.trees, speed.bert, quality.quality]
SUITES += [paths.paths, packing.packing, encoding.encoding, caching.caching, overheads.overheads, scale.scale, gpu.gpu]
SUITES += [records.records, records.answers]
BY_NAME = {suite.__name__: suite for suite in SUITES}

parser = argparse.ArgumentParser('python -m benchmarks', description='Prints Markdown tables.')
parser.add_argument('suites', nargs='*', metavar='SUITE', help=f'any of {", ".join(BY_NAME)} (default: all)')
parser.add_argument('--repeats', type=int, default=5)
args = parser.parse_args()
if unknown := set(args.suites) - BY_NAME.keys():
    parser.error(f'unknown suite {unknown.pop()}')

versions = [f'{os.cpu_count()} CPUs', f'Python {platform.python_version()}']
for package in ('torch', 'numpy', 'pyarrow', 'supar', 'datasets', 'transformers', 'lhotse', 'trl'):
    try:
        versions.append(f'{package} {version(package)}')
    except PackageNotFoundError:
        continue
print(', '.join(versions))
for name in args.suites or BY_NAME:
    BY_NAME[name](args.repeats)
