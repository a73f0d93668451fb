"""What a user's code does joins the cache's keys, beside what it says."""

import functools
import logging
import os
import random
import sys
import types
from collections import defaultdict
from itertools import count

import pytest

from bucketdata import Columns, CoNLL, Dataset, Field, Format, FormatTransform, RawField, SubwordField, per_token
from bucketdata.cli.main import main
from bucketdata.support.fingerprint import fingerprint
from bucketdata.support.memos import note_memo
from tests.helpers import Pairs, PairSentence, ids_of, pairs, run_python, with_vocabs, write

TEXT = 'The\ncats\n'
# Each gives a `fn` that cuts words to N letters, where reading its code does not show N.
HIDDEN = {
    'a variable': "import os\nK = 'CUT'\nos.environ[K] = 'N'\nfn = lambda w: w[: int(os.environ[K])]",
    'eval': "def cut(w): return w[:N]\nfn = lambda w: eval('cut')(w)",
    'globals': "def cut(w): return w[:N]\nfn = lambda w: globals()['cut'](w)",
    'a library setting': 'import json\njson.cut = N\nfn = lambda w: w[: json.cut]',
    'a registry': 'class R: pass\nclass C(R):\n n = N\nfn = lambda w: w[: R.__subclasses__()[0].n]',
    'state': 'class A:\n def __getstate__(s): return {}\n def f(s, w): return w[:s.n]\na = A(); a.n = N; fn = a.f',
    'a file': "from pathlib import Path\nPath('n').write_text('N')\nfn = lambda w: w[: int(Path('n').read_text())]",
    'the order of a dict': 'RULES = dict.fromkeys([N, 5 - N])\nfn = lambda w: w[: next(iter(RULES))]',
}


class Lines(Format):
    def __init__(self, fn):
        self.fn = fn

    def parse(self, text):
        return {'w': [self.fn(text)]}


class Loading(Pairs):
    def load(self, data, cut, **kwargs):
        for index, line in enumerate(data.read_text().split()):
            yield PairSentence(self, f'{cut(line)} ||| x', index)


class Hooked(Field):
    def transform(self, sequences):
        return super().transform(list(map(self.cut, words)) for words in sequences)


def hooked(fn):
    field = Hooked('w')
    field.cut, field.vocab = fn, {word: len(word) for word in ('Th', 'ca', 'The', 'cat')}
    return field


def words(fn):
    return Field('w', fn=per_token(fn))


# Each place where a user's code runs, as a transform and its reader options.
PLACES = {
    'fn': lambda fn: (Columns({0: words(fn)}), {}),
    'tokenize': lambda fn: (Columns({0: SubwordField('w', tokenize=fn)}), {}),
    'hook': lambda fn: (Columns({0: hooked(fn)}), {}),
    'format': lambda fn: (FormatTransform(Lines(fn), {'w': Field('w')}), {}),
    'load': lambda fn: (pairs(Loading), {'cut': fn}),
    'tokenizer': lambda fn: (CoNLL(FORM=Field('w')), {'tokenizer': lambda line: [fn(line)]}),
}


def layers(folder):
    return sorted(path.parent.name for path in folder.rglob('manifest.json'))


def served(place, fn, path, **options):
    transform, keywords = PLACES[place](fn)
    dataset = with_vocabs(Dataset(transform, path, **keywords, **options)).build(9)
    return ids_of(dataset), list(transform.flattened_fields[0].vocab)


@pytest.mark.parametrize('place', PLACES)
@pytest.mark.parametrize('source', HIDDEN)
def test_a_change_that_only_running_shows_is_not_served_stale(place, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path), monkeypatch.setenv('CUT', ''), monkeypatch.setattr('json.cut', 0, raising=False)
    path, results = write(tmp_path / 'x.txt', TEXT), []
    for n in (2, 3, 2):
        monkeypatch.setitem(sys.modules, 'script', script := types.ModuleType('script'))
        exec(HIDDEN[source].replace('N', str(n)), vars(script))
        results.append((served(place, script.fn, path, cache=True), layers(tmp_path)))
        assert results[-1][0] == served(place, script.fn, path)
    assert results[0][0] != results[1][0] and results[1][1] == results[2][1]


@pytest.mark.parametrize('place', ['fn', 'tokenize', 'format', 'load', 'tokenizer'])
def test_code_with_two_answers_is_not_cached(place, tmp_path, caplog):
    served(place, lambda word: str(random.random()), write(tmp_path / 'x.txt', TEXT), cache=True)
    assert [name for name in layers(tmp_path) if not name.startswith('text-columns')] == []
    assert 'two different answers' in caplog.text


@pytest.mark.parametrize('make', [lambda: defaultdict(count().__next__), dict])
def test_a_fn_that_numbers_tokens_runs_every_time(sample, make, caplog):
    for _ in range(2):
        ids = make()

        def number(words, ids=ids):
            return [ids[word] if isinstance(ids, defaultdict) else ids.setdefault(word, len(ids)) for word in words]

        data = Dataset(CoNLL(FORM=Field('w', use_vocab=False, fn=number)), sample, cache=True).build(99)
        assert ids_of(data) == [{'w': [dict(ids)[word] for word in words]} for words in data.w]
    # Python 3.14 no longer shows the state of a `count`.
    assert 'numbers tokens' in caplog.text or 'a count object' in caplog.text


CALLS = types.SimpleNamespace(n=0)


class Costly:
    def __init__(self, n):
        self.n = n

    def __call__(self, words):
        CALLS.n += 1
        return [word[: self.n] for word in words]

    def __getstate__(self):
        return {}

    def cache_info(self):
        return 'not that of an lru_cache'


KEYS = {'value': None, 'property': property(lambda self: self.n), 'method': lambda self: self.n}


@pytest.mark.parametrize('key', KEYS)
@pytest.mark.parametrize('owner', [Costly, Field])
def test_a_cache_key_of_any_kind_names_the_layer_and_skips_the_sample(key, owner, tmp_path):
    path = write(tmp_path / 'x', TEXT)

    def calls(n):
        keyed = type('Keyed', (owner,), {'cache_key': KEYS[key] or f'v{n}'})
        field = Field('w', fn=keyed(n)) if owner is Costly else keyed('w', fn=Costly(n))
        field.n = n if owner is Field else None
        ran = []
        sys.setprofile(lambda frame, *_: frame.f_code is Costly.__call__.__code__ and ran.append(1))
        try:
            field.build(Dataset(Columns({0: field}), path, cache=True))
        finally:
            sys.setprofile(None)
            CALLS.n = 0
        return bool(ran), field.vocab.itos

    assert [calls(2), calls(2), calls(3)] == [(True, ['Th', 'ca']), (False, ['Th', 'ca']), (True, ['The', 'cat'])]


def test_our_own_functions_and_pythons_are_not_tried(sample, monkeypatch):
    monkeypatch.setattr('bucketdata.building.numericalizer.probed', None)
    arcs = Field('arcs', use_vocab=False, fn=functools.partial(CoNLL.get_arcs, placeholder='-'))
    assert len(with_vocabs(Dataset(CoNLL(FORM=words(str.upper), HEAD=arcs), sample, cache=True)).build(99)) == 300


def test_trying_a_load_leaves_no_trace_on_its_transform(tmp_path):
    class Collecting(Pairs):
        def load(self, data, **kwargs):
            for sentence in super().load(data):
                self.seen.append(sentence.index)
                yield sentence

    path = write(tmp_path / 'x', 'a ||| b\nc ||| d\n')
    for _ in range(2):
        transform = pairs(Collecting)
        transform.seen = []
        assert Dataset(transform, path, cache=True)[1].transform.seen == [0, 1]


def test_trying_a_load_that_calls_ours_parses_one_chunk(sample, chunk_bytes, monkeypatch):
    class Lowering(CoNLL):
        def load(self, data, **kwargs):
            yield from super().load(data, **kwargs)

    chunk_bytes(30_000)
    expected = list(Dataset(Lowering(FORM=RawField('w')), sample, cache=True).w)
    parsed, parse = [], sys.modules['bucketdata.sources.source'].Block.parse
    monkeypatch.setattr('bucketdata.sources.source.Block.parse', lambda *a: parsed.append(1) or parse(*a))
    assert list(Dataset(Lowering(FORM=RawField('w')), sample, cache=True).w) == expected and parsed == [1]


def test_common_things_stay_hits_in_a_new_process(sample, tmp_path):
    script = f"""
import collections, enum, functools, typing, nltk, regex
from bucketdata import CoNLL, Dataset, Field, per_token
STOP = {{'a', 'the', 'of', 'in', 'on', 'to'}}
TABLE, COUNTS = {{word: '<stop>' for word in STOP}}, collections.Counter(STOP)
KINDS, MEMO, PATTERN = set(enum.Enum('Kind', 'A B C D E')), {{}}, regex.compile(r'(?P<a>[\\p{{L}}--a])(?P<b>x|y)')
class Rule(typing.NamedTuple):
    size: int = 2
def remembered(word):
    return MEMO[word] if word in MEMO else MEMO.setdefault(word, word.lower())
functions = [
    lambda word: TABLE.get(word, word) * (1 + COUNTS[word]), lambda word: word * len(KINDS), remembered,
    lambda word: remembered(word)[:2], lambda word: PATTERN.sub('_', word), lambda word: word[: Rule().size],
    nltk.PorterStemmer().stem, nltk.SnowballStemmer('german').stem, functools.cache(lambda word: word[1:]),
]
fields = [Field(f'f{{number}}', unk='?', fn=per_token(function)) for number, function in enumerate(functions)]
dataset = Dataset(CoNLL(FORM=fields), {str(sample)!r}, cache=True)
for field in fields:
    field.build(dataset)
dataset.build(99)
"""
    for seed in '12':
        assert not run_python('-c', script, env={'PYTHONHASHSEED': seed}).stderr
        assert len(layers(tmp_path)) == 1 + 2 * 9


def test_a_slow_sample_says_how_to_skip_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr('bucketdata.cache.probe._SLOW_SECONDS', 0)
    for expected in (0, 1):
        served('load', str.lower, write(tmp_path / 'x', TEXT), cache=True)
        assert sum(r.levelno == logging.WARNING and 'cache_key' in r.message for r in caplog.records) == expected


def test_a_rebuilt_text_retires_the_layers_of_fields_and_views_that_were_not_built_with_it(tmp_path, capsys):
    def last_word(**options):
        field = Field('w', fn=per_token(lambda word: lexicon.read_text() if word == 'rare' else word))
        dataset = Dataset(Columns({0: field}), path, cache=True, bin=tmp_path / 'bin', **options)
        view = dataset.select([-1])
        return None if options else field.build(view).vocab[view.build(9)[0].fields['w']]

    path, lexicon = write(tmp_path / 'x', 'a\n\n' * 3000 + 'rare\n'), write(tmp_path / 'lexicon', 'old')
    assert last_word() == ['old']
    lexicon.write_text('new')
    last_word(binarize=True)
    assert last_word() == ['new']
    main(['cache', 'prune', str(tmp_path / 'bin'), '--outdated', '--yes'])
    assert capsys.readouterr().out.count('it was rebuilt') == 3 and len(list(tmp_path.glob('bin/*-*-*'))) == 3


def test_numbering_labels_in_a_list_is_not_cached(tmp_path, caplog):
    def number(label):
        if label not in labels:
            labels.append(label)
        return labels.index(label)

    path = write(tmp_path / 'x', ''.join(f'label{n}\n\n' for n in range(100)))
    for _ in range(2):
        labels = []
        dataset = Dataset(Columns({0: Field('w', use_vocab=False, fn=per_token(number))}), path, cache=True).build(9)
        assert [labels[sentence.fields['w'][0]] for sentence in dataset] == [f'label{n}' for n in range(100)]
    assert 'numbers tokens' in caplog.text


def test_a_variable_that_is_named_through_a_constant_counts(monkeypatch):
    def masked(word, name='MASKED'):
        return word == os.environ[name]

    digests = set()
    for word in ('one', 'another'):
        monkeypatch.setenv('MASKED', word)
        digests.add(fingerprint(masked))
    assert len(digests) == 2


@pytest.mark.parametrize('is_whole_built', [False, True])
@pytest.mark.parametrize('use_vocab', [False, True])
def test_a_views_own_rows_are_tried(tmp_path, is_whole_built, use_vocab):
    def first_tags(spelling):
        lexicon.write_text(spelling)
        spell = str if use_vocab else int
        field = Field(
            'tags',
            use_vocab=use_vocab,
            fn=lambda tags: [spell(lexicon.read_text() if tag == 'N' else 0) for tag in tags],
        )
        field.vocab = {'0': 0, '1': 1, '2': 2}
        data = Dataset(Columns({0: field}), path, cache=True)
        if is_whole_built:
            data.build(99)
        view = data.select(range(2100, 2200))
        ids = view.build(99)[0].fields['tags'].tolist()
        if use_vocab:
            del field.vocab
            assert field.build(view).vocab.itos == [spelling]
        return ids, len(layers(tmp_path))

    lexicon = tmp_path / 'lexicon'
    path = write(tmp_path / 'x', '_\n\n' * 2100 + 'N\n\n' * 100)
    first, second, again = map(first_tags, '122')
    assert (first[0], second[0]) == ([1], [2]) and second == again
    assert first[1] == 2 + use_vocab, 'The view shares the ids of the whole corpus while those are right.'


class Commented(Format):
    def __init__(self, lexicon):
        self.lexicon = str(lexicon)

    def parse(self, text):
        if text.startswith('!'):
            raise ValueError('a faulty line')
        with open(self.lexicon) as file:
            return None if text.startswith('%') else {'w': [file.read() if text == 'a' else text]}


@pytest.mark.parametrize(
    'texts',
    [
        ['%\n' * 40 + 'a\n'],
        ['% A long licence.\n' * 9000 + 'a\n'],
        ['title\n' + '%\n' * 40 + 'a\n'],
        ['!\n' * 40 + 'a\n'],
        ['', '%\n' * 40, 'a\n'],
    ],
    ids=['comments', 'many comments', 'one sentence', 'faults', 'files without sentences'],
)
def test_a_reader_is_tried_on_sentences_wherever_they_start(tmp_path, texts):
    paths = [write(tmp_path / f'{number}.txt', text) for number, text in enumerate(texts)]
    for word in ('old', 'new'):
        transform = FormatTransform(Commented(write(tmp_path / 'lexicon', word)), {'w': RawField('w')})
        assert list(Dataset(transform, paths, cache=True, on_error='skip')[-1].w) == [word]


class Experiment:
    def __init__(self, run_id, prefix=2):
        self.run_id = run_id
        self.prefix = prefix

    def cut(self, word):
        return word[: self.prefix]


@pytest.mark.parametrize('place', ['fn', 'tokenize', 'hook', 'load', 'tokenizer'])
def test_an_attribute_that_makes_every_run_a_miss_is_named_and_the_remedy_works(place, tmp_path, caplog):
    path = write(tmp_path / 'x.txt', TEXT)
    for experiment in (Experiment(1), Experiment(1), Experiment(1, prefix=3)):
        served(place, experiment.cut, path, cache=True)
    assert not caplog.text
    served(place, Experiment(2).cut, path, cache=True)
    assert 'can reach Experiment.run_id,' in caplog.text

    found = []
    for experiment in map(Experiment, (3, 4)):
        experiment.cache_key = 'v1'
        served(place, experiment.cut, path, cache=True)
        found.append(layers(tmp_path))
    assert found[0] == found[1]


def test_so_is_one_that_a_fields_cache_key_does_not_cover(tmp_path, caplog):
    for arguments in (types.SimpleNamespace(n=2, out=f'runs/{run}') for run in range(2)):
        fn = functools.partial(lambda arguments, words: words[: arguments.n], arguments)
        field = Field('w', fn=fn, cache_key='v1')
        field.build(Dataset(Columns({0: field}), write(tmp_path / 'x', TEXT), cache=True))
    assert 'SimpleNamespace.out,' in caplog.text


def test_another_dict_at_a_memos_address_counts_in_full():
    memo = {'a': 1}
    note_memo(memo, 0)
    assert fingerprint(memo) == fingerprint({})
    memo.clear()
    memo['b'] = 1
    assert fingerprint(memo) == fingerprint({'b': 1})
