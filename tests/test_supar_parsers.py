"""What SuPar's parsers call, beyond datasets and batches."""

import copy
import pickle
import random

import nltk
import pytest
import torch

from bucketdata import Batch, ChartField, CoNLL, Dataset, Field, RawField, TransformerTokenizer, Tree
from tests.formats.test_tree import random_tree
from tests.helpers import conll, write

parse = nltk.Tree.fromstring
FLAT = '(TOP (S (A a) (B b) (C c)))'


@pytest.mark.parametrize(
    ('options', 'expected'),
    [
        ({}, '(S (S|<> (S|<> (A a)) (S|<> (B b))) (S|<> (C c)))'),
        ({'left': False, 'mark': '*'}, '(S (S* (A a)) (S* (S* (B b)) (S* (C c))))'),
        ({'implicit': True}, '(S ( ( (A a)) ( (B b))) ( (C c)))'),
    ],
)
def test_the_chart_is_binarized_as_asked(options, expected, tmp_path, mode):
    assert Tree.binarize(parse(FLAT), **options)[0] == parse(expected)
    for chosen in ({}, options):
        chart = Dataset(Tree(CHART=ChartField('charts')), write(tmp_path / 'x', FLAT), **chosen, **mode)[0].charts
    spans = {(i, j, label) for i, row in enumerate(chart) for j, label in enumerate(row) if label is not None}
    assert spans == set(Tree.factorize(parse(expected)))


@pytest.mark.parametrize('seed', range(30))
def test_build_undoes_every_kind_of_binarizing_in_either_order(seed):
    rng = random.Random(seed)
    tree = nltk.Tree('TOP', [random_tree(rng, 4) for _ in range(rng.choice([1, 1, 3]))])
    binary = Tree.binarize(tree, left=seed % 2, implicit=seed % 3 == 0, mark=rng.choice(['*', '|<>']))
    assert max(map(len, binary.subtrees())) <= 2
    assert Tree.build(tree, Tree.factorize(binary[0])) == tree
    assert Tree.build(tree.pos(), Tree.factorize(tree, postorder=True)[:-1], root='TOP', postorder=True) == tree


def test_of_equal_spans_the_first_is_the_outer_unless_in_postorder():
    spans = [(0, 1, 'X'), (0, 1, 'Y*'), (0, 1, 'Z')]
    assert Tree.build(['a'], spans) == parse('( (X (Z (_ a))))')
    assert Tree.build(['a'], spans, postorder=True, mark=('|<>',)) == parse('( (Z (Y* (X (_ a)))))')


@pytest.mark.parametrize(
    'text',
    ['(TOP (S (NP* (D a) (N b)) (V c)))', '(TOP (S (NP (NP* (N a)) (PP (P b))) (VP* (V c))))', '(TOP (X* (N a)))'],
)
def test_a_treebanks_own_starred_label_comes_back(text):
    tree = parse(text)
    assert Tree.build(tree, Tree.factorize(Tree.binarize(tree)[0])) == tree
    assert Tree.build(tree, Tree.factorize(tree[0])) == tree


def test_what_a_subclass_adds_is_used_or_refused(tmp_path):
    class Rebinarized(Tree):
        binarize = staticmethod(lambda tree: tree)

    class Actions(Tree):
        fields, tgt = ['WORD', 'POS', 'TREE', 'ACTION'], property(lambda self: (self.ACTION,))
        ACTION = Field('actions')

    class Loaded(Actions):
        def load(self, data, **kwargs):
            for sentence in super().load(data, **kwargs):
                sentence.actions = ['shift'] * len(sentence.values[0])
                yield sentence

    class Shouting(Tree):
        totree = staticmethod(lambda tokens, root='': Tree.totree([token.upper() for token in tokens], root))

    path = write(tmp_path / 'x', FLAT)
    with pytest.raises(TypeError, match='Rebinarized.binarize.*left='):
        Dataset(Rebinarized(CHART=ChartField('charts')), path)
    with pytest.raises(TypeError, match='ACTION of Actions. Define load'):
        Dataset(Actions(), path)
    assert Dataset(Loaded(), path).actions == [['shift'] * 3]
    assert Dataset(Shouting(RawField('words')), write(tmp_path / 'x.txt', 'a'), cache=True)[0].words == ('A',)


@pytest.mark.parametrize('copier', [lambda sentence: sentence, copy.deepcopy])
def test_sentences_have_supars_methods(copier, tmp_path, capsys):
    sentence = copier(Dataset(CoNLL(HEAD=RawField('arcs')), write(tmp_path / 'x', conll('a b c')))[0])
    lines = sentence.conll_format([3, 0, 2], ['x', 'y', 'z']).splitlines()
    assert [line.split('\t')[6:8] for line in lines] == [['3', 'x'], ['0', 'y'], ['2', 'z']]
    assert sentence.projective and sentence.conll_format() == str(sentence) == conll('a b c')[:-1]
    sentence.arcs = [3, 0, 2]
    assert not sentence.projective and not hasattr(sentence, 'pretty_print')
    copier(Dataset(Tree(), write(tmp_path / 'x', FLAT))[0]).pretty_print()
    assert capsys.readouterr().out.split()[-3:] == ['a', 'b', 'c']


def test_a_batch_tells_its_device():
    dataset = Dataset(CoNLL(FORM=RawField('words')), [['a']]).build(9, device='meta')
    assert (next(iter(dataset.loader)).device, Batch(dataset[:]).device) == (torch.device('meta'), torch.device('cpu'))


def test_what_is_not_ours_is_refused_by_name():
    with pytest.raises(ValueError, match='malt='):
        Dataset(CoNLL(), [['a']], malt='maltparser.jar')
    sentences = Dataset(CoNLL(), [['a']], malt=None)[:]
    foreign = CoNLL(FORM=type('Field', (), {'name': 'words', '__module__': 'old.fields'})())
    for use in (
        lambda: Dataset(foreign, [['a']]),
        lambda: foreign(sentences),
        lambda: Batch(sentences).compose(foreign),
    ):
        with pytest.raises(TypeError, match='FORM holds a old.fields.Field'):
            use()


def test_the_tokenizer_passes_attributes_on_and_can_be_extended():
    tokenizer = pickle.loads(pickle.dumps(TransformerTokenizer('google-bert/bert-base-cased')))
    field, size = tokenizer.field('pieces'), tokenizer.vocab_size
    assert (tokenizer.padding_side, tokenizer.tokens[101], hasattr(tokenizer, 'nonsense')) == ('right', '[CLS]', False)
    (ids,) = field.transform([['unbelievably', 'so']])
    assert tokenizer.decode(ids[ids > 0]) == 'unbelievably so'
    assert tokenizer.extend(['zyzzyva'] * 9, 40) is tokenizer and len(tokenizer.tokens) == tokenizer.vocab_size > size
    assert next(field.transform([['zyzzyva']]))[1].tolist() == [tokenizer.tokens.index('zyzzyva')]
