"""What is assigned takes effect, with a cache as without, or is refused."""

import copy
import pickle

import numpy as np
import pytest
import torch

from bucketdata import (
    Batch,
    ChartField,
    Columns,
    CoNLL,
    Dataset,
    Field,
    FormatError,
    JSONLines,
    Pipeline,
    RawField,
    Tree,
    per_token,
)
from tests.helpers import Pairs, PairSentence, conll, ids_of, pairs, reference, saved_bytes, with_vocabs, write


def by_name(sentence):
    sentence.target = ['z']


def by_slot(sentence):
    sentence.values[1] = ['z']


def in_place(sentence):
    sentence.target[0] = 'z'


@pytest.mark.parametrize('edit', [by_name, by_slot, in_place])
def test_an_edit_of_a_users_sentence_takes_effect(tmp_path, mode, edit):
    data = Dataset(pairs(), write(tmp_path / 'x', 'a ||| b\nc ||| d\n'), **mode)
    edit(data[1])
    assert with_vocabs(data).transform.TGT.vocab.itos[2:] == ['b', 'z']
    assert [ids['target'] for ids in ids_of(data.build(9))] == [[2, 1], [3, 1]]
    assert saved_bytes(data, tmp_path) == b'a ||| b\nc ||| z\n'
    assert all(type(each) is list for each in (copy.copy(data[1].target), pickle.loads(pickle.dumps(data[1])).values))


class Echo(PairSentence):
    target = property(lambda self: self.values[0])


class Echoes(Pairs):
    sentence_class = Echo


def test_a_field_that_reads_another_slot_follows_its_edits(tmp_path, mode):
    data = with_vocabs(Dataset(pairs(Echoes), write(tmp_path / 'x', 'a ||| b\nc ||| d\n'), **mode)).build(9)
    data[0].source = ['c']
    assert [ids['target'] for ids in ids_of(data.build(9))] == [[3, 1], [3, 1]]


def test_two_fields_of_one_column_must_agree(tmp_path, mode):
    case, number = Field('case'), Field('number')
    data = with_vocabs(Dataset(CoNLL(FEATS=(case, number)), write(tmp_path / 'x', conll('a', 'b')), **mode)).build(9)
    with pytest.raises(FormatError, match="x:1: 'case' and 'number' share"), data.writer(tmp_path / 'out') as writer:
        (batch,) = data.loader
        batch.case, batch.number = [['Nom']] * 2, [['Sing']] * 2
        writer.write(batch)
    with data.writer(tmp_path / 'out') as writer:
        batch.case = batch.number = [['Nom|Sing']] * 2
        writer.write(batch)
    assert (tmp_path / 'out').read_text().count('Nom|Sing') == 2

    data = Dataset(data.transform, tmp_path / 'x', **mode)
    data[1].case = ['Nom']
    data[1].number = ['Sing']
    for use in (lambda: data.build(9), lambda: data.save(tmp_path / 'out')):
        with pytest.raises(FormatError, match='x:3: .* share a column'):
            use()
    assert len(data.select([0]).build(9)) == 1


@pytest.mark.parametrize('convert', [torch.as_tensor, np.array, list, lambda ids: list(torch.tensor(ids))])
def test_ids_are_refused_with_the_call_that_decodes_them(tmp_path, mode, convert):
    data = reference(write(tmp_path / 'x', conll('a b')), **mode).build(9)
    (batch,) = data.loader
    with pytest.raises(FormatError, match=r"'rels' holds strings.* field.vocab\[ids\]"):
        batch.rels = [convert([1, 1])]
    batch.rels, batch.arcs = [data.transform.DEPREL.vocab[convert([1, 1])]], [convert([2, 0])]
    assert [line.split('\t')[6:8] for line in str(batch.sentences[0]).splitlines()] == [['2', 'dep'], ['0', 'dep']]


def test_numbers_are_labels_where_the_source_has_numbers():
    transform = JSONLines({'a': Field('a'), 'b': Field('b', fn=per_token(str)), 'c': ChartField('c')})
    (sentence,) = with_vocabs(Dataset(transform, [{'a': [1], 'b': [2], 'c': [[None, 'x']]}]))
    sentence.a, sentence.b = [3], [4]
    assert str(sentence).startswith('{"a": [3], "b": [4]')
    with pytest.raises(FormatError, match='holds strings'):
        sentence.c = [[None, 0]]


def test_a_special_token_as_a_label_is_reported(tmp_path, mode, caplog):
    data = reference(write(tmp_path / 'x', conll('a', 'b', 'c')), **mode)
    data[0].tags = ['X']
    data.save(tmp_path / 'out')
    assert not caplog.text
    data[1].tags = data[2].tags = ['<bos>']
    data.save(tmp_path / 'out')
    with data.build(9).writer(tmp_path / 'out') as writer:
        (batch,) = data.loader
        batch.words = [['<pad>']] * 3
        writer.write(batch)
    assert "2 sentence(s), starting with '<bos>' at" in caplog.messages[0] and 'x:3' in caplog.messages[0]
    assert "'words' was assigned a special token as a label in 3" in caplog.text


def test_raw_fields_take_any_value(tmp_path):
    (sentence,) = Dataset(CoNLL(UPOS=RawField('tags')), write(tmp_path / 'x', conll('a')))
    sentence.tags = torch.tensor([7])
    assert '\t7\t' in str(sentence)


def tagged(tmp_path, mode, **options):
    transform = CoNLL(FORM=Field('words', pad='<pad>'), UPOS=Field('tags', pad='<pad>'), targets=['UPOS'])
    return with_vocabs(Dataset(transform, write(tmp_path / 'x', conll('a b c', 'd e')), **mode, **options))


@pytest.mark.parametrize(('name', 'value'), [('tags', ['X']), ('tags', ('X',) * 3), ('words', np.array(['a']))])
def test_an_edit_that_would_shift_the_labels_is_refused_by_build(tmp_path, mode, name, value):
    data = tagged(tmp_path, mode)
    setattr(data[1], name, value)
    with pytest.raises(FormatError, match="x:5: beside 'words', field 'tags' got"):
        data.build(9, packed=True)
    assert len(data.select([0]).build(9)) == 1
    data[1].words = ['a']
    data[1].tags = ['X']
    assert data.build(9).sizes == [3, 1]


@pytest.mark.parametrize(('n_tags', 'advice'), [(1, 'Some are missing'), (3, 'Leave out bos')])
def test_a_wrong_number_of_predictions_names_the_field_and_a_fitting_remedy(tmp_path, n_tags, advice):
    data = tagged(tmp_path, {})
    data[1].words = ['f', 'g']
    data[1].tags = ['X'] * n_tags
    with pytest.raises(FormatError, match=f"x:5: .* to 'tags': it got {n_tags} values for 2 tokens. {advice}"):
        data.save(tmp_path / 'out')


def test_all_values_can_be_assigned_at_once(tmp_path, mode):
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), write(tmp_path / 'x', 'a\tX\n\n'), **mode)
    data[0].values = [['a'], ['Y']]
    assert saved_bytes(data, tmp_path) == b'a\tY\n\n'
    with pytest.raises(ValueError, match='values needs one value for each of 2 slots'):
        data[0].values = [['a']]
    own = Dataset(pairs(), write(tmp_path / 'y', 'a ||| b\n'), **mode)
    own[0].values = [['c'], ['d']]
    assert saved_bytes(own, tmp_path) == b'c ||| d\n'


def test_a_subclass_may_give_its_sentences_values_for_slots_of_its_own(tmp_path, mode):
    class Lengths(CoNLL):
        def load(self, data, **kwargs):
            for sentence in super().load(data, **kwargs):
                sentence.values = [*sentence.values, len(sentence.words)]
                yield sentence

    transform = Lengths(FORM=RawField('words'))
    transform.append(RawField('n'))
    data = Dataset(transform, write(tmp_path / 'x', conll('a b')), **mode)
    assert (data[0].n, saved_bytes(data, tmp_path).decode()) == (2, conll('a b'))


@pytest.mark.parametrize('through', ['sentence', 'dataset', 'batch'])
def test_a_chart_or_a_tree_that_is_changed_in_place_is_an_edit(tmp_path, mode, through):
    chart = ChartField('charts')
    path = write(tmp_path / 'x', '(TOP (S (NP (N a)) (VP (V b))))\n')
    data = with_vocabs(Dataset(Tree(Field('words'), TREE=RawField('trees'), CHART=chart), path, **mode)).build(9)
    pipe = Pipeline(data, batch_size=9)
    (batch,) = pipe.get_results()
    sentence = batch.sentences[0] if through == 'batch' else data[0]
    (data.charts[0] if through == 'dataset' else sentence.charts)[0][1] = 'VP'
    sentence.trees[0].set_label('SQ')
    (batch,) = pipe.get_results()
    # What is done to a batch's sentences is a prediction.
    expected = ('NP', 'S') if through == 'batch' else ('VP', 'SQ')
    assert (chart.vocab[batch[2][0, 0, 1]], batch[1][0][0].label()) == expected


def test_a_cached_corpus_watches_few_rows_but_all_that_are_still_held(tmp_path, monkeypatch):
    monkeypatch.setattr('bucketdata.transforms.overlay._LEAST_WATCHED', 4)
    data = Dataset(pairs(), write(tmp_path / 'x', 'a ||| b\n' * 100), cache=True)
    sentence = data[0]
    target = data[1].target
    data[2].target[0] = 'x'
    assert len(data.filter(lambda each: each.source)) == 100
    assert len(sentence.fields.overlay.watches) < 20
    sentence.values[1] = ['y']
    target[0] = 'z'
    assert data.target[:4] == [['y'], ['z'], ['x'], ['b']]


class OwnSetter(PairSentence):
    def __setattr__(self, name, value):
        if name == 'target':
            self.values[1] = value
        else:
            super().__setattr__(name, value)


class OwnSetters(Pairs):
    sentence_class = OwnSetter


@pytest.mark.parametrize('through_sentences', [False, True])
def test_a_prediction_that_a_users_class_stores_itself_is_still_one(tmp_path, through_sentences):
    data = with_vocabs(Dataset(pairs(OwnSetters), write(tmp_path / 'x', 'a ||| b\nc ||| d\n')))
    pipe = Pipeline(data, batch_size=9, shuffle=False)
    with pipe('train') as loader:
        for batch in loader:
            if through_sentences:
                batch.sentences[0].values[1] = ['d']
            else:
                batch.target = [['d'], ['d']]
    data[1].source = ['a']
    assert pipe.get_results()[0][1].tolist() == batch[1].tolist() and data.target == [['d'], ['d']]


def test_a_batch_of_a_cached_datasets_own_sentences_keeps_its_predictions(tmp_path):
    data = tagged(tmp_path, {'cache': True}).build(9)
    Batch([data[1]]).tags = [['Y', 'Z']]
    assert b'\tZ\t' in saved_bytes(data, tmp_path)


def test_a_pass_inside_another_does_not_end_its_loan(tmp_path):
    data = tagged(tmp_path, {}).build(9)
    for batch in data.loader:
        sentences = batch.sentences
        list(data.loader)
        sentences[0].words = ['e'] * len(sentences[0].words)
    assert 'a' in data.transform.FORM.vocab[Pipeline(data, batch_size=9).get_results()[0][0].flatten()]


def test_ids_that_are_put_in_a_sentence_are_reported_since_no_loader_serves_them(tmp_path, mode, caplog):
    data = tagged(tmp_path, mode).build(9)
    data.transform(data)
    list(data.loader)
    assert not caplog.text
    sentence = data[1]
    sentence.fields['words'] = torch.tensor([1, 1])
    list(data.loader)
    assert "x:5: the ids that were put in sentence.fields['words'] are not served" in caplog.text
    assert Batch([sentence]).compose(data.transform)[0].tolist() == [[1, 1]]
