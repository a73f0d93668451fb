"""What is assigned takes effect, with a cache as without, or is refused."""

import copy
import pickle

import numpy as np
import pytest
import torch

from bucketdata import ChartField, CoNLL, Dataset, Field, FormatError, JSONLines, RawField, per_token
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
