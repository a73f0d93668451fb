"""Cold start and epoch, against the peers and the floors."""

from __future__ import annotations

import hashlib
import importlib
import json
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.harness import (
    corpus,
    ewt,
    in_fresh_process,
    median,
    print_ratios,
    print_table,
    seconds,
    side_by_side,
    spread,
)
from benchmarks.workload import SPECIALS, cold_and_epoch, reference_dataset

OURS, SUPAR = 'bucketdata', 'supar.utils'


def dependencies(library_name: str, path: str, budget: int, options: dict[str, Any]) -> dict[str, Any]:
    library = importlib.import_module(library_name)
    epochs = 15 if library_name == OURS else 3
    return cold_and_epoch(lambda: reference_dataset(library, path, **options).build(budget, 32, True).loader, epochs)


def half(path: str, own: str) -> dict[str, Any]:
    """The whole corpus's cold time, and then that of a view of half of it, which makes its `own` of some things."""
    library, started = importlib.import_module(OURS), time.perf_counter()
    whole = reference_dataset(library, path)
    next(iter(whole.build(5000, 32, True).loader))
    cold, started = time.perf_counter() - started, time.perf_counter()
    view = whole.split([0.5, 0.5])[0]
    for field in whole.transform.flattened_fields:
        if 'ids' in own:
            field.cache_key = 'A changed field shares no ids.'
        if 'vocabularies' in own and field.use_vocab:
            del field.vocab
            field.build(view, min_freq=2 if field.name == 'words' else 1)
    next(iter(view.build(5000, 32, True).loader))
    took = time.perf_counter() - started
    return {'cold': cold, 'view': took, 'share': took / cold}


def floors(path: str) -> dict[str, Any]:
    cold = seconds(lambda: hashlib.sha256(Path(path).read_bytes()))
    loader = reference_dataset(importlib.import_module(OURS), path).build(5000, 32, True).loader
    tensors = [tensor.numpy() for batch in loader for tensor in batch]
    return {'cold': cold, 'epoch': seconds(lambda: all(tensor.copy() is not None for tensor in tensors), 15)}


def constituents(library_name: str, path: str) -> dict[str, Any]:
    library = importlib.import_module(library_name)
    importlib.import_module('nltk')

    def make_loader() -> Any:
        fields = [library.Field(name, **SPECIALS, eos='<eos>') for name in ('words', 'tags')] + [
            library.ChartField('charts')
        ]
        dataset = library.Dataset(library.Tree(*fields[:2], library.RawField('trees'), fields[2]), path)
        for field in fields:
            field.build(dataset)
        return dataset.build(5000, 32, True).loader

    return cold_and_epoch(make_loader, 5)


def subwords(library_name: str, path: str, cache: bool = False) -> dict[str, Any]:
    """Loading the tokenizer is not timed."""
    from transformers import AutoTokenizer

    library, name = importlib.import_module(library_name), 'google-bert/bert-base-cased'
    if library_name == OURS:
        field = library.TransformerTokenizer(name).field('words', fix_len=20)
    else:
        tokenizer = AutoTokenizer.from_pretrained(name)
        field = library.SubwordField(
            'words', '[PAD]', '[UNK]', '[CLS]', '[SEP]', tokenize=tokenizer.tokenize, fix_len=20
        )
        field.vocab = tokenizer.get_vocab()
    with tempfile.TemporaryDirectory() as folder:
        options = {'cache': cache, 'bin': folder}
        return cold_and_epoch(
            lambda: library.Dataset(library.CoNLL(FORM=field), path, **options).build(5000, 32, True).loader
        )


def reference(repeats: int) -> None:
    path = ewt()
    with tempfile.TemporaryDirectory() as folder:
        warm = (dependencies, OURS, path, 5000, {'cache': True, 'bin': folder})
        in_fresh_process(*warm)
        size = sum(file.stat().st_size for file in Path(folder).rglob('*') if file.is_file())
        cases = {
            'bucketdata': (dependencies, OURS, path, 5000, {}),
            'bucketdata, warm cache': warm,
            'SuPar 1.1.4': (dependencies, SUPAR, path, 5000, {}),
            'datasets': (peers.hugging_face, path, 5000, False),
            'datasets, Arrow buffers': (peers.hugging_face, path, 5000, True),
            'torch, pad_sequence': (peers.plain_torch, path, 5000),
            'floor': (floors, path),
        }
        results = side_by_side(cases, repeats)
    print_ratios('The reference workload', results, ('cold', 'epoch'))
    print(f'\nThe cache is {size / Path(path).stat().st_size:.0%} of the size of its source.')
    medians = {name: {key: median(runs, key) for key in ('cold', 'epoch')} for name, runs in results.items()}
    Path('runs').mkdir(exist_ok=True)
    Path('runs/reference.json').write_text(json.dumps(medians))


def small_batches(repeats: int) -> None:
    cases = {
        name: (dependencies, library, ewt(), 500, {})
        for name, library in (('bucketdata', OURS), ('SuPar 1.1.4', SUPAR))
    }
    print_ratios('With batch_size=500', side_by_side(cases, repeats), ['epoch'])


def views(repeats: int) -> None:
    cases = {own: (half, ewt(), own) for own in ('nothing', 'ids', 'vocabularies and ids')}
    rows = (
        [name, spread(runs, 'cold', 1e3), spread(runs, 'view', 1e3), spread(runs, 'share')]
        for name, runs in side_by_side(cases, repeats).items()
    )
    print_table('A view of half the corpus', ['the view makes its own', 'whole, cold, ms', 'view, ms', 'ratio'], rows)


def gum_trees(folder: str) -> str:
    """SuPar reads one tree to a line, and charts only the first child of a root."""
    import nltk

    texts = [path.read_text(encoding='utf-8') for path in sorted(Path(corpus('brackets/gum')).glob('*.ptb'))]
    lines = [' '.join(tree.split()) for text in texts for tree in re.split(r'\n(?=\()', text.strip())]
    lines = [line for line in lines if len(nltk.Tree.fromstring(line)) == 1]
    (path := Path(folder, 'gum.ptb')).write_text('\n'.join(lines) + '\n', encoding='utf-8')
    return str(path)


def trees(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = gum_trees(folder)
        cases = {'bucketdata': (constituents, OURS, path), 'SuPar 1.1.4': (constituents, SUPAR, path)}
        print_ratios("GUM's trees with charts", side_by_side(cases, repeats), ('cold', 'epoch'))


def bert(repeats: int) -> None:
    cases = {
        'bucketdata': (subwords, OURS, ewt()),
        'bucketdata, writing a cache': (subwords, OURS, ewt(), True),
        'SuPar 1.1.4': (subwords, SUPAR, ewt()),
    }
    print_ratios('EWT train with bert-base-cased', side_by_side(cases, repeats), ['cold'])
