"""The workloads that SuPar and every release of bucketdata spell alike."""

from __future__ import annotations

import importlib
import re
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.epochs import timed_epochs
from benchmarks.harness import Run, corpus, ewt

OURS = 'bucketdata'
SUPAR = 'supar.utils'
BUDGET = 5000
N_BUCKETS = 32
SPECIALS = {'pad': '<pad>', 'unk': '<unk>', 'bos': '<bos>'}


def reference_transform(library: ModuleType) -> Any:
    words = library.Field('words', **SPECIALS, lower=True)
    chars = library.SubwordField('chars', **SPECIALS, fix_len=20)
    tags = library.Field('tags', bos='<bos>')
    arcs = library.Field('arcs', bos='<bos>', use_vocab=False, fn=library.CoNLL.get_arcs)
    rels = library.Field('rels', bos='<bos>')
    return library.CoNLL(FORM=(words, chars), CPOS=tags, HEAD=arcs, DEPREL=rels)


def with_vocabularies(dataset: Any) -> Any:
    """A field named `words` keeps those that occur twice."""
    for field in dataset.transform.flattened_fields:
        if getattr(field, 'use_vocab', False):
            field.build(dataset, min_freq=2 if field.name == 'words' else 1)
    return dataset


def reference_dataset(library: ModuleType, path: str, **options: Any) -> Any:
    return with_vocabularies(library.Dataset(reference_transform(library), path, **options))


def loader_of(dataset: Any) -> Any:
    return dataset.build(BUDGET, N_BUCKETS, True).loader


def cache_in(folder: str | None) -> dict[str, Any]:
    """The keywords of a dataset that is cached there, or else is in memory."""
    return {'cache': True, 'bin': folder} if folder else {}


def dependencies(library_name: str, path: str | None = None, cache: str | None = None) -> Run:
    library = importlib.import_module(library_name)
    return timed_epochs(lambda: loader_of(reference_dataset(library, path or ewt(), **cache_in(cache))))


def write_gum(folder: str) -> str:
    """SuPar reads one tree to a line, and charts only the first child of a root."""
    import nltk

    texts = [path.read_text(encoding='utf-8') for path in sorted(Path(corpus('brackets/gum')).glob('*.ptb'))]
    lines = [' '.join(tree.split()) for text in texts for tree in re.split(r'\n(?=\()', text.strip())]
    path = Path(folder, 'gum.ptb')
    path.write_text(''.join(f'{line}\n' for line in lines if len(nltk.Tree.fromstring(line)) == 1), encoding='utf-8')
    return str(path)


def ewt_blocks() -> list[str]:
    """Each sentence's text, with the blank line that ends it."""
    return [f'{block}\n\n' for block in Path(ewt()).read_text(encoding='utf-8').strip().split('\n\n')]


def constituents(library_name: str, path: str, is_cached: bool) -> Run:
    def make_loader() -> Any:
        words = library.Field('words', **SPECIALS, eos='<eos>')
        tags = library.Field('tags', **SPECIALS, eos='<eos>')
        transform = library.Tree(words, tags, library.RawField('trees'), library.ChartField('charts'))
        return loader_of(with_vocabularies(library.Dataset(transform, path, **cache_in(folder if is_cached else None))))

    library = importlib.import_module(library_name)
    # SuPar has imported it by now.
    importlib.import_module('nltk')
    with tempfile.TemporaryDirectory() as folder:
        return timed_epochs(make_loader)
