"""`LabelField(ignore=)`, and mixtures of corpora that bind different targets."""

import pickle

import pytest

from bucketdata import CoNLL, Dataset, Field, LabelField, Mixture, Pipeline, RawField, SentenceOp, per_token
from tests.helpers import check_resuming, write
from tests.treebanks import TREEBANK, by_oracle, treebank_in, words_of


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / 'x.conllu', TREEBANK)


@pytest.mark.parametrize(
    'options',
    [
        {'ignore': '_'},
        {'ignore': '_', 'fn': list},
        {'ignore': ['_', 'x'], 'labels': ['Nom']},
        {'fn': per_token(lambda case: -100 if case == '_' else case)},
        {'fn': lambda cases: [-100 if case == '_' else case for case in cases]},
    ],
)
def test_an_ignored_label_is_no_class_and_no_warning(path, mode, options, caplog):
    case = LabelField('case', **options)
    data = Dataset(CoNLL(extra={'FEATS.Case': case}), path, **mode)
    assert case.build(data).labels == ['Nom'] and not caplog.text
    assert data.build(99)[2].fields['case'].tolist() == [0, -100, -100] and not caplog.text


def test_ignoring_changes_the_cached_ids_and_contradictions_are_refused(path, mode):
    for ignore, expected in ((None, [0, 1, 1]), ('_', [0, -100, -100])):
        case = LabelField('case', ignore=ignore)
        case.vocab = LabelField('case', ['Nom', '_']).vocab
        assert Dataset(CoNLL(extra={'FEATS.Case': case}), path, **mode).build(99)[2].fields['case'].tolist() == expected
    with pytest.raises(ValueError, match='also to be ignored'):
        LabelField('case', ['Nom', '_'], ignore='_')


@pytest.mark.parametrize(('name', 'column', 'count'), [('Old_East', 'XPOS', 25_911), ('EWT', 'FEATS', 7830)])
def test_public_treebanks_have_the_oracles_gaps(corpora, name, column, count):
    path = treebank_in(corpora, name)
    field = LabelField('x', ignore='_')
    data = Dataset(CoNLL(**{column: field}), path)
    field.build(data)
    found = [index == -100 for sentence in data.build(5000) for index in sentence.fields['x'].tolist()]
    assert found == [word[column.lower()] == '_' for each in by_oracle(path) for word in words_of(each)]
    assert sum(found) == count


def mixed(path, mode, order, **slots):
    words = Field('words', pad='<pad>', bos='<bos>')
    tags = LabelField('tags')
    rels = LabelField('rels')
    genre = LabelField('genre')
    corpora = {
        'tagged': Dataset(CoNLL(FORM=words, UPOS=tags, targets=['UPOS']), path, max_len=7, **mode),
        'parsed': Dataset(CoNLL(FORM=words, DEPREL=rels, extra={'# genre': genre}, **slots), path, **mode),
    }
    mixture = Mixture({name: corpora[name] for name in order})
    for field in (words, tags, rels, genre):
        field.build(mixture)
    return mixture


@pytest.mark.parametrize('order', [('tagged', 'parsed'), ('parsed', 'tagged')])
@pytest.mark.parametrize('options', [{}, {'n_workers': 1}, {'packed': True}], ids=str)
def test_a_label_that_a_corpus_does_not_bind_is_ignored_there(path, mode, order, options):
    mixture = pickle.loads(pickle.dumps(mixed(path, mode, order).build(99, shuffle=True, **options)))
    (batch,) = mixture.loader
    assert len(batch) == 5 and batch.fields['genre'].shape == (5,)
    for name, owner in (('tags', 'tagged'), ('rels', 'parsed')):
        labels = batch.packing.of(name).unpack(batch.fields[name]) if batch.packing else batch.fields[name]
        assert labels.shape == (5, 6) or batch.packing
        counts = [int((row[: n - 1] >= 0).sum()) for row, n in zip(labels, batch.lens.tolist(), strict=True)]
        assert counts == [(n - 1) * (own == owner) for n, own in zip(batch.lens.tolist(), batch.corpora, strict=True)]
    assert (batch.fields['genre'] >= 0).tolist() == [own == 'parsed' for own in batch.corpora]
    assert mixture.transform is mixture.datasets[order[0]].transform
    mixture.transform.eval()
    assert next(iter(mixture.loader)).names == ['words']


def test_such_a_mixture_takes_ops_and_resumes(path, mode):
    mixture = mixed(path, mode, ('tagged', 'parsed'))
    check_resuming(lambda: mixture.build(8, shuffle=True).loader)
    ops = [SentenceOp(lambda each: setattr(each, 'rels', ['root'] * len(each.words)))]
    with Pipeline(mixture, batch_size=99, ops=ops)('train') as loader:
        (batch,) = loader
    assert len(batch.fields['rels'].unique()) == 2


def test_any_other_field_must_be_in_every_corpus(path, caplog):
    mixed(path, {}, ('tagged', 'parsed'), HEAD=RawField('arcs'))
    assert "Field 'arcs' of corpus 'parsed' is in no batch" in caplog.text
    with pytest.raises(ValueError, match="'tagged' lacks the field 'arcs'"):
        mixed(path, {}, ('parsed', 'tagged'), HEAD=RawField('arcs')).build(99)
