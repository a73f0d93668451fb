"""What is rebuilt, and what is not."""

import functools
import importlib
import logging
import os
import re
import shutil
import sys
import threading
from pathlib import Path

import pytest
import torch

from bucketdata import CoNLL, Dataset, Field
from bucketdata.cache.store import DiskStore, Key
from bucketdata.support.fingerprint import fingerprint
from tests.helpers import Pairs, ids_of, pairs, reference, reference_transform, run_python, with_vocabs, write


@pytest.fixture
def built(tmp_path):
    """Gives the layers that are new since it was last called."""
    known = set()

    def new_layers():
        names = {path.parent.name for path in tmp_path.rglob('manifest.json')} - known
        known.update(names)
        return sorted(name.rsplit('-', 2)[0] for name in names)

    return new_layers


def test_only_what_depends_on_a_change_is_rebuilt(sample, built, caplog):
    def open_with(change=None, path=sample, **options):
        transform = reference_transform()
        if change:
            change(transform)
        cached = with_vocabs(Dataset(transform, path, cache=True, bin=sample.parent / 'bin', **options)).build(99)
        assert ids_of(cached) == ids_of(Dataset(transform, path, **options).build(99))
        return built()

    caplog.set_level(logging.INFO)
    everything = open_with()
    assert len(everything) == 10
    assert open_with(lr=0.1, max_len=9) == open_with(path=shutil.copy(sample, sample.with_name('moved'))) == []
    assert open_with(lambda t: setattr(t.CPOS, 'lower', True)) == ['counts-tags', 'ids-tags']
    assert re.search("counts layer of 'tags'.* in lower", caplog.text)
    assert open_with(lambda t: t.CPOS.build(Dataset(t, [[('a', 'NOUN')]]))) == ['ids-tags']
    assert re.search("ids layer of 'tags'.* in vocabulary", caplog.text)
    assert open_with(lambda t: setattr(t.FORM[1], 'tokenize', str.split)) == ['counts-chars', 'ids-chars']
    assert open_with(lambda t: setattr(t, 'LEMMA', Field('lemmas'))) == ['counts-lemmas', 'ids-lemmas']
    assert open_with(proj=True) == open_with(binarize=True) == everything

    status = sample.stat()
    write(sample, sample.read_bytes().replace(b'baker', b'maker'))
    os.utime(sample, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert open_with() == everything
    assert re.search('text layer.* in content', caplog.text)


def test_a_warm_open_reads_no_source_and_no_text_shard(sample, monkeypatch):
    reference(sample, cache=True).build(99)
    mapped = []
    map_file = torch.from_file
    monkeypatch.setattr('bucketdata.cache.digests._piece_digest', None)
    monkeypatch.setattr(torch, 'from_file', lambda path, **kw: mapped.append(Path(path).name) or map_file(path, **kw))
    assert len(list(reference(sample, cache=True).build(99).loader))
    assert set(mapped) == {'counts.pt', 'ids.pt'}


def test_a_new_process_hits(sample, tmp_path, built):
    script = f"""
import dataclasses, enum, re
from bucketdata import CoNLL, Dataset, Field
class Case(enum.Enum):
    UPPER = 1
@dataclasses.dataclass
class Rules:
    stop: set
RULES, DIGITS = Rules({{'the', 'a', 'of', 'in'}}), re.compile('[0-9]')
field = Field('words', fn=lambda words: [DIGITS.sub('0', w) for w in words if w not in RULES.stop | {{Case.UPPER}}])
dataset = Dataset(CoNLL(FORM=field), {str(sample)!r}, cache=True)
field.build(dataset)
dataset.build(99)
"""
    for seed, expected in ((1, ['counts-words', 'ids-words', 'text-conll']), (2, [])):
        run_python(write(tmp_path / f'script{seed}.py', '\n' * seed + script), env={'PYTHONHASHSEED': str(seed)})
        assert built() == expected


@pytest.mark.parametrize(
    'source',
    [
        'def fn(x): return x[:N]'.replace('N', '{n}'),
        'def fn(x, n={n}): return x[:n]',
        'def fn(x, *, n={n}): return x[:n]',
        'fn = (lambda n: lambda x: x[:n])({n})',
        'N = dict(a=[{n}])\ndef fn(x): return [w[: N["a"][0]] for w in x]',
        'def helper(x): return fn(x) if x else {n}\ndef fn(x): return helper(x)',
        'import functools\n@functools.lru_cache\ndef helper(): return {n}\ndef fn(x): return helper()',
        'import functools\nfn = functools.partial(round, ndigits={n})',
        'class A:\n  n = {n}\nclass B(A):\n  def go(self, x): return self.n\nfn = B().go',
        'class A:\n  @property\n  def n(self): return {n}\n  def __call__(self, x): return self.n\nfn = A()',
        'import re\nfn = re.compile("a{n}").findall',
        'import operator\nfn = operator.itemgetter({n})',
        'fn = "{n}".join',
        'import numpy\nTABLE = numpy.arange(5000)\nTABLE[2500] = {n}\ndef fn(x): return TABLE[x]',
        'import torch\nfn = torch.nn.Embedding.from_pretrained(torch.full((2, 2), {n}.0))',
        'import user_helpers\nuser_helpers.N = {n}\ndef fn(x): return user_helpers.cut(x)',
        'import user_helpers as h\nh.N = {n}\ndef cut(x, c): return x[: c.N]\ndef fn(x): return cut(x, h)',
        'import os\nos.environ["CUT"] = "{n}"\ndef fn(x): return x[: int(os.environ["CUT"])]',
        'class A:\n  cache_key = "v1"\n  def __call__(self, x): return {n}\nfn = A()',
        'from bucketdata import Field\nF = Field("f", cache_key="v")\nF.vocab = dict(a={n})\nfn = lambda x: F.vocab[x]',
        'import user_helpers as h\nh.N = {n}\ndef fn(x):\n  from user_helpers import cut\n  return cut(x)',
    ],
)
def test_a_fingerprint_follows_everything_that_a_fn_reaches(source, tmp_path, monkeypatch):
    write(tmp_path / 'user_helpers.py', 'N = 0\ndef cut(x): return x[:N]')
    monkeypatch.syspath_prepend(tmp_path)
    importlib.invalidate_caches()
    monkeypatch.setenv('CUT', '')

    def of(n, noise=''):
        scope = {'__name__': 'script'}
        exec(noise + source.format(n=n), scope)
        return fingerprint(scope['fn'])

    try:
        assert of(1) == of(1, 'UNRELATED = 5\n\n') != of(2)
    finally:
        sys.modules.pop('user_helpers', None)


def test_what_cannot_be_fingerprinted_is_rebuilt_unless_it_has_a_key(sample, built, caplog):
    fn = functools.partial(lambda lock, words: words, threading.Lock())
    for key, layers in (
        (None, ['text-conll']),
        ('v1', ['counts-w', 'ids-w']),
        ('v1', []),
        ('v2', ['counts-w', 'ids-w']),
    ):
        with_vocabs(Dataset(CoNLL(FORM=Field('w', fn=fn, cache_key=key)), sample, cache=True)).build(99)
        assert built() == layers
    assert ['cache_key' in message for message in caplog.messages] == [True]


class Reversed(Pairs):
    def load(self, data, **kwargs):
        sentences = list(super().load(data, **kwargs))
        return sentences[::-1] if kwargs.get('backwards') else sentences


class Opaque(Pairs):
    def load(self, data, **kwargs):
        return super().load(data, limit=len(kwargs))


class Configured(Pairs):
    def load(self, data, **kwargs):
        return super().load(data, limit=locals()['kwargs']['n'])


def test_a_custom_load_is_keyed_by_the_keywords_that_it_reads_and_the_mode(tmp_path, built):
    path = write(tmp_path / 'pairs', 'a ||| b\nc ||| d\n')

    def first_words(kind, training=True, **options):
        transform = pairs(kind)
        transform.train(training)
        return [sentence.source[0] for sentence in Dataset(transform, path, cache=True, **options)], len(built())

    assert [first_words(Reversed), first_words(Reversed, lr=1)] == [(['a', 'c'], 1), (['a', 'c'], 0)]
    assert [first_words(Reversed, backwards=True), first_words(Reversed, limit=1)] == [(['c', 'a'], 1), (['a'], 1)]
    assert [first_words(Configured, n=1), first_words(Configured, n=2)] == [(['a'], 1), (['a', 'c'], 1)]
    assert first_words(Reversed, training=False) == (['a', 'c'], 1)
    assert [first_words(Opaque, x=1), first_words(Opaque, x=1, y=2)] == [(['a'], 1), (['a', 'c'], 1)]


def test_results_are_the_same_for_any_number_of_jobs(sample, tmp_path, chunk_bytes):
    chunk_bytes(15_000)
    shards = []
    for n_jobs in (1, 3):
        transform = reference_transform()
        transform.CPOS.fn = lambda tags: tags[::-1]
        with_vocabs(Dataset(transform, sample, True, bin=tmp_path / f'{n_jobs}', n_jobs=n_jobs)).build(
            99, chunk_size=40
        )
        shards.append({(p.parent.name, p.name): p.read_bytes() for p in (tmp_path / f'{n_jobs}').rglob('*.pt')})
    assert shards[0] == shards[1] and len(shards[0]) > 15


def test_only_long_work_starts_a_pool(sample, monkeypatch):
    def pids(held=None):
        field = Field('pids', use_vocab=False, fn=lambda words, held=held: [os.getpid()])
        return {ids['pids'][0] for ids in ids_of(Dataset(CoNLL(FORM=field), sample).build(99, chunk_size=30))}

    monkeypatch.setattr('bucketdata.support.parallel.usable_cpus', lambda: 2)
    monkeypatch.setattr('bucketdata.support.parallel._WORTH_A_POOL_SECONDS', 3600)
    assert pids() == {os.getpid()}
    monkeypatch.setattr('bucketdata.support.parallel._WORTH_A_POOL_SECONDS', 0)
    assert pids() > {os.getpid()} == pids(held=threading.Lock())
    monkeypatch.setattr(torch.cuda, 'is_initialized', lambda: True)
    assert pids() == {os.getpid()}


def test_a_layer_that_was_rebuilt_elsewhere_replaces_that_of_a_read_only_folder(tmp_path):
    folders, key = [tmp_path / 'shared', tmp_path / 'own'], Key('text', 'a', {})
    DiskStore(folders, []).get(key, lambda stage: {'is': 'old'})
    rebuilding = DiskStore(folders, [], rebuild=True)
    folders[1].mkdir()
    rebuilding._writable_folder = lambda *_: folders[1]  # Permissions do not hold for root.
    rebuilding.get(key, lambda stage: {'is': 'new'})
    assert DiskStore(folders, []).find(key).meta == {'is': 'new'}
