"""SuPar 1.1.4 as an oracle."""

import random

import pytest

from bucketdata import ChartField, CoNLL, Dataset, Field, Sampler, Tree
from tests.helpers import reference_transform, with_vocabs

supar = pytest.importorskip('supar.utils')


@pytest.fixture(scope='module')
def oracle(ewt):
    transform = reference_transform(supar.CoNLL, supar.Field, supar.SubwordField)
    dataset = supar.Dataset(transform, str(ewt))
    for field in transform.flattened_fields:
        if field.use_vocab:
            field.build(dataset, min_freq=2 if field.name == 'words' else 1)
    vocabs = {field.name: list(field.vocab.itos) for field in transform.flattened_fields if field.use_vocab}
    transform(dataset.sentences)
    return vocabs, [sentence.transformed for sentence in dataset.sentences]


def test_the_reference_workload_gives_supars_vocabularies_and_ids(oracle, ewt, tmp_path):
    vocabs, sentences = oracle
    cached = {'cache': True, 'bin': tmp_path}
    for options, n_workers in (({}, 0), (cached, 0), (cached, 0), (cached, 2)):
        dataset = Dataset(reference_transform(), ewt, **options)
        fields = dataset.transform.flattened_fields
        for field in fields:
            if field.use_vocab:
                field.build(dataset, min_freq=2 if field.name == 'words' else 1)
        assert {field.name: field.vocab.itos for field in fields if field.use_vocab} == vocabs
        seen = []
        for batch in dataset.build(5000, 32, shuffle=True, distributed=True, n_workers=n_workers).loader:
            indices = batch.indices.tolist()
            seen += indices
            for name, tensor in batch.fields.items():
                assert tensor.equal(supar.fn.pad([sentences[i][name] for i in indices], 0))
        assert sorted(seen) == list(range(len(sentences)))
    assert sum(path.stat().st_size for path in tmp_path.rglob('*') if path.is_file()) <= ewt.stat().st_size


def test_the_average_rule_gives_supars_batch_counts():
    rng = random.Random(0)
    for _ in range(20):
        buckets = {rng.uniform(1, 60): list(range(1000 * b, 1000 * b + rng.randint(1, 400))) for b in range(6)}
        budget = rng.randint(20, 3000)
        assert sorted(map(len, Sampler(buckets, budget))) == sorted(map(len, supar.data.Sampler(buckets, budget)))


def test_tree_helpers_agree_on_random_heads():
    rng = random.Random(0)
    for _ in range(3000):
        length = rng.randint(1, 6)
        heads = [rng.choice([h for h in range(-1, length + 1) if h != word]) for word in range(1, length + 1)]
        cells = ['_' if head < 0 else str(head) for head in heads]
        assert CoNLL.isprojective(heads) == supar.CoNLL.isprojective(heads)
        assert CoNLL.get_sibs(cells) == supar.CoNLL.get_sibs(cells)
        if min(heads) >= 0:
            for options in ({}, {'proj': True}, {'multiroot': True}):
                assert CoNLL.istree(heads, **options) == supar.CoNLL.istree(heads, **options)


def test_charts_are_supars(corpora):
    import nltk

    files = sorted((corpora / 'brackets/gum').glob('*.ptb'))[::7]
    dataset = with_vocabs(Dataset(Tree(Field('words'), None, None, ChartField('charts')), files)).build(500)
    vocab = dataset.transform.CHART.vocab
    for sentence in dataset:
        tree = nltk.Tree.fromstring(str(sentence))
        if len(tree) == 1:
            spans = supar.Tree.factorize(supar.Tree.binarize(tree)[0])
            chart = sentence.fields['charts']
            assert sorted((i, j, vocab[chart[i, j]]) for i, j in chart.ge(0).nonzero().tolist()) == sorted(spans)
            assert Tree.factorize(Tree.binarize(tree)[0]) == spans
