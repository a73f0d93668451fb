import gc
import random

import nltk
import pytest

from bucketdata import ChartField, Dataset, Field, FormatError, RawField, Tree
from bucketdata.formats.tree.constituents import convert
from tests.helpers import epoch, saved_bytes, with_vocabs, write

TEXT = """\
( (S (NP-SBJ-1 (-NONE- *)) (CODE <x>)
     (VP (VB gé) (NP=2 (-LRB- -LRB-) (NN f-LRB-x-RRB-)))) (ID a.1))

(TOP (NP (NN 0))) (TOP (X (NN two)))"""


def transform():
    return Tree(Field('words'), RawField('tags'), RawField('trees'), ChartField('charts'))


def test_reading_leaves_out_what_is_not_a_word(tmp_path, mode):
    path = write(tmp_path / 'x.mrg', TEXT)
    for _ in range(2):
        dataset = Dataset(transform(), path, **mode)
        assert list(dataset.words) == [('gé', '-LRB-', 'f-LRB-x-RRB-'), ('0',), ('two',)]
        assert dataset[0].trees == nltk.Tree.fromstring('( (S (VP (VB gé) (NP=2 (-LRB- -LRB-) (NN f-LRB-x-RRB-)))))')
        assert dataset[0].charts[0] == [None, 'VP|<>', None, 'S::VP']
        assert saved_bytes(dataset, tmp_path) == TEXT.encode()
    other = Dataset(transform(), path, strip_function_tags=True, unescape=True, keep_empty=True, **mode)[0]
    assert (other.words, other.tags[2], other.charts[0][1]) == (('*', 'gé', '(', 'f(x)'), '-LRB-', 'NP')
    assert len(Dataset(transform(), path, traces=True, **mode)) == 2


def test_the_root_label_is_recorded_on_a_hit_too(tmp_path):
    path = write(tmp_path / 'x', '(TOP (NP (NN a)))')
    for _ in range(2):
        trees = Dataset(transform(), path, cache=True).transform
        assert trees.root == trees.state_dict()['attributes']['root'] == 'TOP'
    trees.eval()
    sentence = Dataset(trees, [['f(x)', ')']])[0]
    assert (str(sentence), sentence.charts) == ('(TOP ( (_ f-LRB-x-RRB-)) ( (_ -RRB-)))', None)
    assert list(map(Tree.unescape, sentence.words)) == ['f(x)', ')']
    with pytest.raises(FormatError, match='tag ID'):
        Dataset(trees, [[('passport', 'ID')]])
    assert sentence.trees == Tree.totree(['f(x)', ')'], 'TOP')


def test_sparse_charts_equal_dense_ones(tmp_path, mode):
    path, results = write(tmp_path / 'x.mrg', TEXT), []
    for hook in ('name', 'transform', 'compose'):
        field = ChartField('charts')
        setattr(field, hook, getattr(field, hook))
        results.append(epoch(with_vocabs(Dataset(Tree(CHART=field), path, **mode)).build(99).loader))
    assert results[0] == results[1] == results[2]


def test_only_assigned_trees_and_tags_change(tmp_path):
    dataset = Dataset(transform(), write(tmp_path / 'x.mrg', TEXT))
    dataset[0].trees = Tree.build(dataset[0].trees, [(0, 3, 'S'), (1, 3, 'A::B')])
    dataset[2].tags = ['CD']
    first = '( (S (VB gé) (A (B (-LRB- -LRB-) (NN f-LRB-x-RRB-)))) (ID a.1))'
    assert saved_bytes(dataset, tmp_path).decode() == f'{first}\n\n(TOP (NP (NN 0))) (TOP (X (CD two)))'
    for bad in (nltk.Tree('A B', [nltk.Tree('N', ['0'])]), '(S (N a) (N b))', '(S (N a)', 7):
        dataset[1].trees = bad
        with pytest.raises(FormatError, match='x.mrg:4:'):
            dataset.save(tmp_path / 'out')


@pytest.mark.parametrize(
    ('text', 'line', 'message'),
    [
        ('(S (N a)\n  (N b)', 2, 'unbalanced'),
        ('(S (N a))\n  (N b))', 3, 'unbalanced'),
        ('(S (N a b))', 2, 'TAG word'),
        ('(S (N))', 2, 'TAG word'),
        pytest.param('(S ' * 5000 + '(N a)' + ')' * 5000, 2, 'levels deep', id='deep'),
    ],
)
def test_bad_brackets_name_their_line(tmp_path, text, line, message):
    path = write(tmp_path / 'x', f'(S (N first))\n{text}\n(S (N last))')
    with pytest.raises(FormatError, match=f'x:{line}: .*{message}'):
        Dataset(transform(), path)
    assert Dataset(transform(), path, on_error='skip').words == [('first',), ('last',)]


def random_tree(rng, depth):
    if not depth or rng.random() < 0.3:
        return nltk.Tree(rng.choice('nv'), [rng.choice('abc')])
    return nltk.Tree(rng.choice('SPQ'), [random_tree(rng, depth - 1) for _ in range(rng.choice([1, 1, 2, 3, 5]))])


@pytest.mark.parametrize('seed', range(40))
def test_binarize_factorize_and_build_round_trip(seed):
    rng = random.Random(seed)
    tree = nltk.Tree('TOP', [random_tree(rng, 4) for _ in range(rng.choice([1, 1, 3]))])
    spans = Tree.factorize(Tree.binarize(tree)[0])
    assert len(spans) == 2 * len(tree.leaves()) - 1
    assert Tree.build(tree, rng.sample(spans, len(spans))) == Tree.build(tree, Tree.factorize(tree)[1:]) == tree


def test_a_very_wide_tree_needs_no_recursion():
    tree = nltk.Tree('TOP', [nltk.Tree('S', [nltk.Tree('N', ['a']) for _ in range(3000)])])
    assert Tree.build(tree, Tree.factorize(Tree.binarize(tree)[0])) == tree
    assert Tree.factorize(Tree.totree([('a', 'N'), ('.', '.')], 'TOP'), {'.', ''}, {'TOP': 'S'}) == [(0, 1, 'S')]


def test_a_batchs_trees_are_a_plain_list_of_those_that_were_built(tmp_path, mode):
    data = with_vocabs(Dataset(transform(), write(tmp_path / 'x.mrg', TEXT), **mode)).build(99)
    expected = list(data.trees)
    data[0].trees = data[1].trees
    (batch,) = data.loader
    assert type(batch.fields['trees']) is list
    assert batch.fields['trees'] == [expected[index] for index in batch.indices]


def random_brackets(rng, depth=0):
    """With odd spacing, and with characters that are whitespace only beyond ASCII."""

    def gap(least=0):
        return ''.join(rng.choices([' ', '\t', '\n ', '\r\n ', '\f', '\v'], k=rng.choice([least, least, 2])))

    if rng.random() < 0.1 + depth / 5:
        tag = rng.choice(['NN', 'NN-X', '-LRB-', '-NONE-', 'CODE', 'ID', 'N\xa0'])
        word = rng.choice(['a', 'gé', '0', '*T*-1', 'f-LRB-x-RRB-', '\xa0', 'a\x1cb', '\u2028c'])
        return f'({gap()}{tag}{gap(1)}{word}{gap()})'
    children = ''.join(gap() + random_brackets(rng, depth + 1) for _ in range(rng.randint(1, 3)))
    return f'({gap()}{rng.choice(["", "S", "NP-SBJ=1", "-NONE-", "ID", chr(0x85)])}{children}{gap()})'


def spelled_out(tree):
    return tree if isinstance(tree, str) else (type(tree), vars(tree), list(map(spelled_out, tree)))


@pytest.mark.parametrize('seed', range(16))
def test_trees_are_those_of_the_reader_that_checked_them(seed, tmp_path, mode):
    rng = random.Random(seed)
    names = ['keep_empty', 'traces', 'strip_function_tags', 'unescape']
    options = {name: bool(seed >> bit & 1) for bit, name in enumerate(names)}
    text = '\n'.join(random_brackets(rng) for _ in range(60))
    dataset = Dataset(transform(), write(tmp_path / 'x.mrg', text), **options, **mode)
    format = dataset._rows.first_excerpt().format
    expected = [convert(tree, nltk.Tree) for _, _, tree, tags in format._trees_in(text, {}) if tags]
    assert len(expected) > 30
    assert list(map(spelled_out, dataset.trees)) == list(map(spelled_out, expected))


def test_cached_trees_rarely_start_the_garbage_collector(tmp_path):
    text = f'(S {"(NP (DT a) (NN b))" * 30})\n' * 800
    dataset = Dataset(Tree(Field('words'), TREE=RawField('trees')), write(tmp_path / 'x.mrg', text), cache=True)
    loader = with_vocabs(dataset).build(5000, prefetch=0).loader

    def n_collections_in_an_epoch():
        before = gc.get_stats()[0]['collections']
        assert sum(len(tree) for _, trees in loader for tree in trees) == 800 * 30
        return gc.get_stats()[0]['collections'] - before

    n_collections_in_an_epoch()
    assert n_collections_in_an_epoch() < 20
