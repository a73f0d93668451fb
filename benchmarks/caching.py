"""What the cache costs where it has more to do: for many small files, and for a user's own code."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path

import bucketdata
from benchmarks.harness import ewt, print_table, seconds, side_by_side, spread
from benchmarks.overheads import paired
from benchmarks.workload import reference_dataset

DIGITS = re.compile('[0-9]')


def small_files() -> dict[str, float]:
    sentences = Path(ewt()).read_text(encoding='utf-8').strip().split('\n\n')
    with tempfile.TemporaryDirectory() as folder:
        for number in range(5000):
            Path(folder, f'{number}.conllu').write_text('\n\n'.join(sentences[number::5000]) + '\n', encoding='utf-8')
        ours, baseline = (
            seconds(lambda cache=cache: reference_dataset(bucketdata, folder, cache=cache).build(5000, 32, True))
            for cache in (True, False)
        )
    return {'ours': ours, 'baseline': baseline, 'ratio': ours / baseline}


def normalize(words: list[str]) -> list[str]:
    return [DIGITS.sub('0', word) for word in words]


def sampled_function() -> dict[str, float]:
    def warm_open(cache_key: str | None) -> None:
        field = bucketdata.Field('words', unk='<unk>', fn=normalize, cache_key=cache_key)
        dataset = bucketdata.Dataset(bucketdata.CoNLL(FORM=field), ewt(), cache=True, bin=folder)
        field.build(dataset)
        dataset.build(5000, 32, True)

    with tempfile.TemporaryDirectory() as folder:
        warm_open(None), warm_open('v1')
        return paired(lambda: warm_open(None), lambda: warm_open('v1'), 20)


def caching(repeats: int) -> None:
    cases = {
        'EWT train as 5,000 files: caching it / reading it into memory': (small_files,),
        'A warm open of a field with a `fn`: tried on a sample / with a `cache_key`': (sampled_function,),
    }
    rows = (
        [name, spread(runs, 'ours', 1e3), spread(runs, 'baseline', 1e3), spread(runs, 'ratio')]
        for name, runs in side_by_side(cases, repeats).items()
    )
    print_table('The cache', ['this / that', 'this, ms', 'that, ms', 'ratio'], rows)
