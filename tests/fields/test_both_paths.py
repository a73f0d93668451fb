"""Work per distinct word must give exactly what a field's own methods give sentence by sentence."""

import functools
import io
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from bucketdata import Arrow, ChartField, Columns, CoNLL, Dataset, Field, JSONLines, SubwordField, Tree, per_token
from tests.helpers import SAMPLE, conll, epoch, ids_of, with_vocabs, write

LETTERS = 'abAİΣς字😀\u00a0#_"'


def random_field(seed):
    rng = random.Random(seed)
    options = {name: rng.choice([None, f'<{name}>', '<same>']) for name in ('pad', 'unk', 'bos', 'eos')}
    options['lower'] = rng.random() < 0.5
    if seed % 2:
        tokenize = rng.choice([None, None, lambda word: [word[i : i + 2] for i in range(1, len(word), 2)]])
        fn = rng.choice([None, None, str.upper])
        return SubwordField('x', **options, fix_len=rng.choice([0, 3, 28]), tokenize=tokenize, fn=fn)
    if seed % 6 == 0:
        number = rng.choice([len, lambda word: len(word) / 4, str.isalpha, lambda word: [len(word), -1]])
        return Field('x', **options | {'lower': False}, use_vocab=False, fn=per_token(number))
    return Field('x', **options, fn=rng.choice([None, per_token(lambda word: word[:2])]))


@pytest.mark.parametrize('seed', range(60))
def test_both_paths_give_the_same_tensors(seed, tmp_path, chunk_bytes, monkeypatch):
    rng = random.Random(seed)
    words = [''.join(rng.choices(LETTERS, k=rng.choice([1, 2, 5, 40]))) for _ in range(30)]
    path = write(tmp_path / 'x.conllu', conll(*(' '.join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(25))))
    chunk_bytes(rng.choice([50, 10**6]))
    monkeypatch.setattr('bucketdata.arrays.interned._TYPES_AT_ONCE', rng.choice([7, 1000]))
    results = []
    for path_taken in ('by type', 'by sentence', 'composed by hand'):
        field = random_field(seed)
        if path_taken != 'by type':
            field.preprocess = field.preprocess
        if path_taken == 'composed by hand':
            field.compose = field.compose
        dataset = Dataset(CoNLL(FORM=field), path, cache=seed % 5 == 0)
        if field.use_vocab:
            field.build(dataset, min_freq=1 + seed % 3)
        dataset.build(40, 3, chunk_size=7)
        direct = list(field.transform(dataset.x))
        assert ids_of(dataset) == [{'x': value.tolist()} for value in direct]
        assert (
            {batch[0].dtype for batch in dataset.loader} == {direct[0].dtype} <= {torch.long, torch.float, torch.bool}
        )
        results.append((list(getattr(field, 'vocab', ())), epoch(dataset.loader)))
    assert results[0] == results[1] == results[2]


def test_a_per_token_fn_runs_once_for_each_distinct_word():
    calls = []
    field = Field('x', use_vocab=False, fn=per_token(lambda word: calls.append(word) or len(word)))
    Dataset(CoNLL(FORM=field), [['a', 'bb', 'a'], ['bb']]).build(10)
    assert calls == ['a', 'bb']


@pytest.mark.parametrize('part', ['whole', 'view', 'concat'])
def test_ordinary_fields_never_take_the_per_sentence_path(part, tmp_path, mode, monkeypatch):
    def words():
        plain, shape = Field('words', bos='<s>', lower=True), Field('shapes', fn=per_token(str.istitle))
        return plain, shape, SubwordField('chars', fix_len=3), SubwordField('pieces', tokenize=str.split, fn=str.upper)

    pq.write_table(pa.table({'tokens': [['A'], ['b']], 'ids': [[1], [2]]}), tmp_path / 'x.parquet')
    record = {'tokens': words(), 'ids': Field('ids', use_vocab=False)}
    sources = {
        SAMPLE: CoNLL(FORM=words(), HEAD=Field('arcs', use_vocab=False, fn=CoNLL.get_arcs)),
        write(tmp_path / 'x.txt', 'A b\nc\n'): CoNLL(FORM=words()),
        write(tmp_path / 'x.tsv', 'A\tO\n\nb\tO\n'): Columns({0: words(), -1: Field('tags')}),
        write(tmp_path / 'x.mrg', '(S (N A))\n(S (N b))'): Tree(words(), CHART=ChartField('charts')),
        write(tmp_path / 'x.jsonl', '{"tokens": ["A"], "ids": [1]}\n' * 2): JSONLines(record),
        tmp_path / 'x.parquet': Arrow(record),
    }
    monkeypatch.setattr(
        'bucketdata.building.numericalizer.SentenceJob', lambda field, *_, **__: pytest.fail(f'{field}')
    )
    for source, transform in sources.items():
        data = Dataset(transform, source, **mode)
        data = {'whole': data, 'view': data.select([1]), 'concat': Dataset.concat([data, data])}[part]
        assert len(epoch(with_vocabs(data).build(10**6).loader)) == 1


def test_a_wrapper_of_a_per_token_function_is_not_taken_for_it():
    shifted = functools.wraps(CoNLL.get_arcs)(lambda heads: [head + 5 for head in CoNLL.get_arcs(heads)])
    dataset = Dataset(CoNLL(HEAD=Field('arcs', use_vocab=False, fn=shifted)), io.StringIO(conll('a b')))
    assert ids_of(dataset.build(9)) == [{'arcs': [5, 6]}]


def test_an_empty_list_of_subwords_keeps_its_ends():
    pieces = SubwordField('pieces', pad='<pad>', bos='<bos>')
    records = [{'a': ['x'], 'b': []}, {'a': ['x', 'y'], 'b': ['abc']}]
    dataset = with_vocabs(Dataset(JSONLines({'a': Field('words'), 'b': pieces}, aligned=False), records))
    assert [sentence.fields['pieces'].tolist() for sentence in dataset.build(9)] == [[[1]], [[1, 0, 0], [2, 3, 4]]]
