"""A batch lends its sentences, and what is done to them meanwhile is a prediction."""

import pytest

from bucketdata import CoNLL, Dataset, Field, Mixture, Pipeline, RawField, Tree
from tests.helpers import Pairs, conll, saved_bytes, write


def served(data, name):
    with Pipeline(data, batch_size=99, shuffle=False)('train') as loader:
        return [value for batch in loader for value in batch.fields[name]]


def trees(tmp_path, **options):
    return Dataset(Tree(TREE=RawField('trees')), write(tmp_path / 'x', '(A (B (N a)))\n'), **options)


@pytest.mark.parametrize('is_edited', [False, True])
def test_a_tree_changed_in_place_is_a_prediction_inside_the_loop_and_an_edit_after_it(tmp_path, is_edited):
    data = trees(tmp_path)
    if is_edited:
        data[0].trees[0].set_label('E')
    for batch in data.build(9).loader:
        (tree,) = (sentence.trees for sentence in batch.sentences)
        tree[0].set_label('P')
    assert served(data, 'trees')[0][0].label() == ('E' if is_edited else 'B')
    assert saved_bytes(data, tmp_path) == b'(A (P (N a)))\n'

    data = trees(tmp_path)
    for batch in data.build(9).loader:
        (tree,) = (sentence.trees for sentence in batch.sentences)
    tree[0].set_label('E')
    assert served(data, 'trees')[0][0].label() == 'E'


def test_a_users_list_changed_in_place_inside_the_loop_is_a_prediction(tmp_path):
    data = Dataset(Pairs(RawField('source'), RawField('target')), write(tmp_path / 'x', 'a ||| b\n'))
    for batch in data.build(9).loader:
        batch.sentences[0].target[0] = 'P'
    assert (served(data, 'target'), data.target) == ([['b']], [['P']])


def test_an_inner_loop_does_not_end_the_loan_of_an_outer_one(tmp_path):
    data = Dataset(CoNLL(FORM=RawField('words')), write(tmp_path / 'x', conll('a')))
    view = data.select([0]).build(9)
    for batch in data.build(9).loader:
        (sentence,) = batch.sentences
        assert [list(inner.sentences) for inner in view.loader] == [[sentence]]
        sentence.words = ['P']
    assert served(data, 'words') == [('a',)]


def test_the_dataset_takes_a_sentence_back_in_mid_loop(tmp_path):
    data = Dataset(CoNLL(FORM=RawField('words')), write(tmp_path / 'x', conll('a')))
    for batch in data.build(9).loader:
        (sentence,) = batch.sentences
        assert data[0] is sentence
        sentence.words = ['E']
    assert served(data, 'words') == [['E']]


def test_a_copy_has_trees_of_its_own(tmp_path, mode):
    data = trees(tmp_path, **mode)
    copy = Dataset(data.transform, data)
    copy[0].trees[0].set_label('C')
    assert (data[0].trees[0].label(), copy[0].trees[0].label()) == ('B', 'C')


@pytest.mark.parametrize('is_labelled', [False, True])
def test_a_pipeline_warns_once_where_predictions_are_the_only_labels_to_train_on(is_labelled, caplog):
    tags = Field('tags', unk='<unk>')
    data = Dataset(CoNLL(FORM=RawField('words'), UPOS=tags), [[('a', 'N') if is_labelled else 'a']])
    tags.build(data)
    for batch in data.build(9).loader:
        batch.tags = [['P']]
    pipe = Pipeline(Mixture({'raw': data}), batch_size=9)
    pipe.get_results()
    pipe.get_results(epoch=2)
    assert caplog.text.count('To train on those, call build()') == (not is_labelled)


def test_assigning_a_whole_column_to_a_dataset_is_reported():
    data = Dataset(CoNLL(FORM=RawField('words')), [['a']])
    with pytest.warns(UserWarning, match='changes no sentence'):
        data.words = [['b']]
