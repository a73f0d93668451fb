"""Views, against the same steps on a Python list."""

import pickle
import random
from collections import Counter
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from bucketdata import (
    Arrow,
    ChartField,
    Columns,
    CoNLL,
    Dataset,
    Field,
    FormatError,
    JSONLines,
    Mixture,
    Pipeline,
    RawField,
    StateError,
    SubwordField,
    Tree,
    WordDropout,
    per_token,
)
from tests.helpers import (
    SAMPLE,
    check_resuming,
    conll,
    epoch,
    ids_of,
    pairs,
    reference,
    saved_bytes,
    with_vocabs,
    write,
)

WORDS = ['a', 'bb', 'C', 'ddd', 'é', 'ff', 'g' * 30]


def fields():
    words = Field('words', pad='<pad>', unk='<unk>', bos='<s>', lower=True)
    chars = SubwordField('chars', pad='<pad>', unk='<unk>', bos='<s>')
    return words, chars, Field('backwards', fn=lambda words: words[::-1], cache_key='v1'), RawField('texts')


def tagger():
    return Columns({0: fields(), 1: Field('tags')})


def as_text(records):
    return ''.join(''.join(f'{w}\t{t}\n' for w, t in zip(r['words'], r['tags'], strict=True)) + '\n' for r in records)


def random_chain(rng, tmp_path, transform, mode):
    """Pairs of a dataset or view and the list that it stands for. Records are shared as sentences are."""
    chains = []
    for name in 'ab':
        sentences = [rng.choices(WORDS, k=rng.randint(1, 6)) for _ in range(rng.choice([1, 12, 30]))]
        records = [{'words': words, 'tags': [f'T{len(word)}' for word in words]} for words in sentences]
        chains.append((Dataset(transform, write(tmp_path / name, as_text(records)), **mode), records))
    for _ in range(rng.randint(1, 6)):
        (data, records), step = rng.choice(chains[-2:]), rng.choice(['select', 'filter', 'split', 'concat', 'edit'])
        if step == 'select' and records:
            indices = rng.choices(range(-len(records), len(records)), k=rng.randint(0, 25))
            chains.append((data.select(indices), [records[index] for index in indices]))
        elif step == 'filter':
            word = rng.choice(WORDS)
            chains.append(
                (data.filter(lambda s, w=word: w not in s.words), [r for r in records if word not in r['words']])
            )
        elif step == 'split':
            # A dataset of the positions tells which ones this seed draws.
            numbers = Dataset(JSONLines({'n': RawField('n')}), [{'n': n} for n in range(len(records))])
            part, seed = rng.randrange(2), rng.randrange(9)
            positions = numbers.split([0.7, 0.3], seed=seed)[part].n
            chains.append((data.split([0.7, 0.3], seed=seed)[part], [records[n] for n in positions]))
        elif step == 'concat':
            other, more = rng.choice(chains)
            chains.append((Dataset.concat([data, other]), records + more))
        elif records:
            position, name = rng.randrange(len(records)), rng.choice(['words', 'tags'])
            records[position][name] = ['new'] * len(records[position][name])
            setattr(data[position], name, records[position][name])
    return chains


@pytest.mark.parametrize('seed', range(50))
def test_any_chain_of_views_is_the_same_chain_on_a_list(seed, tmp_path, mode, chunk_bytes):
    rng = random.Random(seed)
    chunk_bytes(rng.choice([40, 10**6]))
    chains = random_chain(rng, tmp_path, tagger(), mode)
    view, records = chains[-1]
    view.max_len = rng.choice([None, 6])
    plain = Dataset(tagger(), write(tmp_path / 'plain', as_text(records)), max_len=view.max_len, sep='\t')
    for data in (view, plain):
        for field in data.transform.flattened_fields:
            field.build(data, min_freq=1 + seed % 3)
    vocabs = [[list(getattr(f, 'vocab', ())) for f in data.transform.flattened_fields] for data in (view, plain)]
    assert vocabs[0] == vocabs[1]
    if seed % 2:
        chains[0][0].build(99)  # So that the view may share its ids.
    options = {'batch_size': 20, 'n_buckets': 2, 'shuffle': True, 'rank': 1, 'world_size': 2, 'chunk_size': 4}
    view.build(**options), plain.build(**options)
    assert [[*s.fields['texts'], *s.fields['chars'].tolist()] for s in view] == [
        [*s.fields['texts'], *s.fields['chars'].tolist()] for s in plain
    ]
    assert [[*batch[:5], *batch[6:]] for batch in epoch(view.loader)] == [[*b[:5], *b[6:]] for b in epoch(plain.loader)]
    if len(view):
        check_resuming(lambda: view.build(**options).loader, 1)
    for data, expected in chains:
        assert saved_bytes(data, tmp_path).decode() == as_text(expected)
    assert list(map(list, view.tags)) == [r['tags'] for r in records if len(r['tags']) + 1 < (view.max_len or 99)]

    for rank in (1, 0):
        with view.build(20, rank=rank, world_size=2, even=False).writer(tmp_path / 'out') as writer:
            for batch in view.loader:
                batch.tags = [[f'P{word}' for word in sentence.words] for sentence in batch.sentences]
                writer.write(batch)
    served = [r if len(r['tags']) + 1 < (view.max_len or 99) else None for r in records]
    written = Dataset(tagger(), tmp_path / 'out', sep='\t')
    assert len(written) == len(records)
    assert all(r is None or list(s.tags) == [f'P{w}' for w in r['words']] for r, s in zip(served, written, strict=True))


def test_a_split_is_disjoint_complete_ordered_and_the_same_for_ever():
    data = reference()
    parts = [[sentence.index for sentence in part] for part in data.split([0.8, 0.1, 0.1], seed=1)]
    assert (list(map(len, parts)), sorted(chain(*parts))) == ([240, 30, 30], list(range(300)))
    assert all(part == sorted(part) for part in parts)
    assert parts[1][:5] == [4, 32, 35, 39, 41]
    assert parts[1] != [sentence.index for sentence in data.split([240, 30, 30], seed=2)[1]]
    assert list(map(len, data.select(range(10)).split([1 / 3] * 3))) == [4, 3, 3]


def test_positions_come_as_any_kind_of_sequence_and_count_after_max_len():
    data = reference(max_len=10)
    for indices in ([5, 3], (5, -297), np.array([5, 3], np.uint8), torch.tensor([5, 3]), slice(5, 2, -2), iter([5, 3])):
        assert [sentence.index for sentence in data.select(indices)] == [5, 3]
    assert len(data.select(range(300)).build(99)) == len(data.build(99)) < 300
    assert data.select([7])[0] is data[7] and data[7].index > 7


def test_bad_arguments_name_the_remedy(caplog):
    data = reference()
    for call, kind, message in [
        (lambda: data.select([300]), IndexError, '300 is out of range'),
        (lambda: data.select([True, False]), TypeError, 'flatnonzero'),
        (lambda: data.select([0.5]), TypeError, 'whole positions'),
        (lambda: data.select(3), TypeError, 'flat list'),
        (lambda: data.split([0.5, 0.4]), ValueError, 'sum to 1'),
        (lambda: data.split([1.5, -0.5]), ValueError, 'sum to 1'),
        (lambda: data.split(0.8), TypeError, r'\[0.8, 0.2\]'),
        (lambda: Dataset.concat([]), TypeError, 'one or more'),
        (lambda: Dataset.concat([data, reference()]), ValueError, 'Mixture'),
        (lambda: Dataset.concat([data, Dataset(data.transform, SAMPLE, max_len=9)]), ValueError, 'max_len'),
    ]:
        with pytest.raises(kind, match=message):
            call()
    data.select([0]).split([0.9, 0.1])
    assert 'leaves a part empty' in caplog.text


def test_a_view_shares_its_parents_ids_until_something_changes(sample, mode, tmp_path):
    calls = []
    field = Field('n', use_vocab=False, fn=Counted(calls))
    data = Dataset(CoNLL(FORM=field), sample, n_jobs=1, **mode)

    def work(view):
        calls.clear()
        assert ids_of(view.build(99)) == [{'n': list(map(len, words))} for words in view.n]
        return len(calls)

    assert (work(data.select([4, 2])), work(data), work(data.select([9, 1]))) == (2, 300, 0)
    assert len(list(tmp_path.glob('bin/ids-*'))) == (2 if mode else 0)
    field.cache_key = 'changed'
    assert (work(data.select([1])), work(data), work(data.select([1]))) == (1, 300, 0)
    data[1].n = ['longer']
    assert work(data.select([1])) == 1


class Counted:
    cache_key = 'counted'

    def __init__(self, calls):
        self.calls = calls

    def __call__(self, words):
        self.calls.append(words)
        return list(map(len, words))


def test_a_cached_view_is_a_hit_and_holds_no_text(sample):
    def half():
        data = Dataset(reference().transform, sample, cache=True)
        return data.split([0.5, 0.5])[0].build(200)

    first = half()
    layers = sorted(sample.parent.rglob('manifest.json'))
    assert epoch(pickle.loads(pickle.dumps(half())).loader) == epoch(first.loader)
    assert sorted(sample.parent.rglob('manifest.json')) == layers
    assert sum(path.parent.name.startswith('text') for path in layers) == 1
    first.verify()


def test_what_a_view_leaves_out_is_neither_checked_nor_reported(tmp_path, mode, caplog):
    text = conll('a b', 'c d', 'e').replace('d\t_\tX\t_\t_\t1', 'd\t_\tX\t_\t_\t9').replace('e\t_\tX', 'e\t_\tNEW')
    tags, arcs = Field('tags'), Field('arcs', use_vocab=False, fn=CoNLL.get_arcs)
    data = Dataset(CoNLL(UPOS=tags, HEAD=arcs), write(tmp_path / 'x.conllu', text), **mode)
    tags.build(data.select([0]))
    assert (ids_of(data.select([0]).build(9)), caplog.text) == ([{'tags': [0, 0], 'arcs': [0, 1]}], '')
    with pytest.raises(FormatError, match='x.conllu:5:'):
        data.select([2, 1]).build(9)
    data.transform.eval()
    data.build(9), caplog.clear()
    data.select([1]).build(9)
    assert not caplog.text


def test_an_error_in_a_fn_names_the_line_in_the_source(tmp_path, mode):

    for fn in (per_token(int), lambda words: list(map(int, words))):
        data = Dataset(
            CoNLL(FORM=Field('n', use_vocab=False, fn=fn)), write(tmp_path / 'x', conll('w', '1', 'x')), **mode
        )
        with pytest.raises(FormatError, match="x:5: field 'n'"):
            data.select([2, 1]).build(9)


def test_a_state_fits_only_its_own_view():
    data = reference([['a'], ['b'], ['c']])
    loader = data.select([0, 1]).build(9).loader
    with pytest.raises(StateError, match='other data'):
        data.select([0, 2]).build(9).loader.load_state_dict(loader.state_dict())


def test_views_work_in_mixtures_and_pipelines_with_workers(sample, mode):
    data = reference(sample, **mode)
    views = dict(zip('ab', data.split([0.8, 0.2]), strict=True))
    copies = {name: Dataset(data.transform, view[:]) for name, view in views.items()}
    results = []
    for datasets in (views, copies):
        ops = [WordDropout(data.transform.FORM[0], alpha=5)]
        train = {'mixed': Mixture(datasets, temperature=2), 'one': datasets['b']}
        pipe = Pipeline(train, batch_size=200, ops=ops, n_workers=1)
        results.append([epoch(pipe.get_results(ds_id=name, num_steps=99)) for name in train])
    assert results[0] == results[1]


def test_a_vocabulary_is_built_from_a_mixture_or_a_dict():
    transform = CoNLL(FORM=Field('w'))
    datasets = {'z': Dataset(transform, [list('zzb')]), 'a': Dataset(transform, [list('baa')])}
    assert Field('w').build(datasets, 2).vocab.itos == Field('w').build(Mixture(datasets), 2).vocab.itos == ['z', 'a']
    assert Field('w').build(Dataset.concat(datasets.values()), 2).vocab.itos == ['a', 'b', 'z']


def test_a_parents_writer_takes_a_views_batches_but_not_the_reverse(sample, tmp_path, mode):
    data = reference(sample, **mode)
    view = data.select([3]).build(99)
    with data.writer(tmp_path / 'out') as writer:
        (batch,) = view.loader
        batch.tags = [['Z'] * len(view[0].words)]
        writer.write(batch)
    assert [set(tags) == {'Z'} for tags in reference(tmp_path / 'out').tags] == [n == 3 for n in range(300)]
    with pytest.raises(ValueError, match='not in this view'), view.writer(tmp_path / 'out') as writer:
        writer.write(next(iter(data.build(99).loader)))
    with pytest.raises(StateError, match='2 rank'), data.writer(tmp_path / 'out') as writer:
        writer.write(next(iter(data.select(range(9)).build(99, rank=0, world_size=2).loader)))


PLUS = '# global.columns = FORM UPOS\r\n'


@pytest.mark.parametrize(
    ('transform', 'source', 'expected'),
    [
        (CoNLL(FORM=RawField('w')), f'{PLUS}# c\r\na\tX\r\n\r\nb\tY\r\n', f'{PLUS}b\tY\r\n\r\n# c\r\na\tX\r\n\r\n'),
        (CoNLL(FORM=RawField('w')), f'{PLUS}\r\na\tX\r\n\r\nb\tY', f'{PLUS}b\tY\r\n\r\na\tX\r\n\r\n'),
        (Columns({0: RawField('w')}), '\ufeff-DOCSTART- O\n\na O\n\nb O', '\ufeffb O\n\na O\n\n'),
        (Tree(RawField('w')), '(S\n (N a)) (S (N b))', '(S (N b))\n(S\n (N a))\n'),
        (JSONLines({'w': RawField('w')}), '{"w": ["a"]}\n\n{"w":["b"]}', '{"w":["b"]}\n{"w": ["a"]}\n'),
        (pairs(), 'a ||| x\nb ||| y\n', 'b ||| y\na ||| x\n'),
    ],
)
def test_every_format_writes_a_view_as_a_whole_file(transform, source, expected, tmp_path, mode, chunk_bytes):
    chunk_bytes(1)
    data = Dataset(transform, write(tmp_path / 'x', source), **mode)
    assert saved_bytes(data.select([1, 0]), tmp_path).decode() == expected


def test_a_view_of_a_table_is_written_with_all_its_columns(tmp_path, mode, monkeypatch):
    monkeypatch.setattr('bucketdata.formats.arrow._ROWS_PER_CHUNK', 2)
    records = [{'tokens': [f'w{n}'] if n != 1 else None, 'blob': bytes([n])} for n in range(7)]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / 'x.parquet')
    data = Dataset(Arrow({'tokens': Field('words')}), tmp_path / 'x.parquet', on_error='skip', **mode)
    data[5].words = records[6]['tokens'] = ['new']
    for indices, rows in (([5, 0, 1, 5], [6, 0, 2, 6]), ([], [])):
        data.select(indices).save(tmp_path / 'out.parquet')
        assert pq.read_table(tmp_path / 'out.parquet').to_pylist() == [records[row] for row in rows]


def test_charts_and_objects_of_a_view_are_those_of_its_parent(tmp_path, mode):
    summary = Field('summary')
    summary.transform, summary.compose = lambda values: (Counter(tags).total() for tags in values), list
    transform = Tree(Field('words'), summary, CHART=ChartField('charts'))
    data = with_vocabs(Dataset(transform, write(tmp_path / 'x', '(S (N a))\n(T (U (N b) (N c)))\n(V (N d))'), **mode))
    assert ids_of(data.select([2, 1]).build(9)) == ids_of(data.build(9))[:0:-1]


def test_a_field_called_like_a_method_wins():
    data = Dataset(JSONLines({'a': RawField('split'), 'b': RawField('concat')}), [{'a': 'dev', 'b': 1}] * 2)
    assert (data.split, data.concat, data.select([0]).split) == (['dev'] * 2, [1, 1], ['dev'])
    assert list(map(len, Dataset.split(data, [0.5, 0.5]))) == [1, 1]


def test_a_folds_predictions_reach_another_folds_ids_only_with_a_warning(sample, tmp_path, mode, caplog):
    data = reference(sample, **mode)
    fold, rest = data.split([0.5, 0.5])
    for predicting, warns in ((Dataset(data.transform, fold), False), (fold, not mode)):
        gold = ids_of(data.select(range(len(data))).build(99))
        for batch in predicting.build(99).loader:
            batch.rels = [['root'] * len(sentence.rels) for sentence in batch.sentences]
        rest.build(99).save(tmp_path / 'rest')
        assert not caplog.text
        assert (ids_of(Dataset.concat([data]).build(99)) != gold) == ('from predictions' in caplog.text) == warns


def test_a_vocabulary_that_is_deleted_or_none_is_built_again(sample):
    data = reference(sample)
    data.transform.CPOS.vocab = None
    assert data.transform.CPOS.build(data.select([0])).vocab.itos == ['<bos>', *sorted(set(data[0].tags))]
