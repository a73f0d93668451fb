import pickle
from collections import Counter, defaultdict

import pytest
import torch

from bucketdata import ChartField, CoNLL, Dataset, Embedding, Field, FormatError, StateError, SubwordField, Vocab
from tests.helpers import conll, ids_of, plain, reference, reference_transform, through_checkpoint, with_vocabs, write


def ids(field, *sentences):
    dataset = with_vocabs(Dataset(CoNLL(FORM=field), list(sentences))).build(100)
    return [sentence[field.name] for sentence in ids_of(dataset)]


def test_vocab_sorts_by_code_point_and_never_inserts_on_lookup():
    vocab = Vocab(Counter(b=9, a=2, Z=2, rare=1), 2, ['<pad>', '<unk>', '<pad>'], 1)
    assert vocab.itos == ['<pad>', '<unk>', 'Z', 'a', 'b']
    assert (vocab['new'], vocab.stoi['new'], 'new' in vocab) == (1, 1, False)
    assert vocab.update(['new', 'a', 'c']) is vocab
    assert (vocab[['c', 'new']], vocab[torch.tensor([5, 6])], vocab[[]], vocab.n_init) == ([5, 6], ['c', 'new'], [], 5)
    twin = pickle.loads(pickle.dumps(vocab))
    assert (dict(twin.items()), twin['other']) == (dict(vocab.items()), 1)


def test_steps_run_in_order():
    field = Field(
        'w', bos='<s>', eos='</s>', lower=True, fn=lambda ws: '-'.join(ws), tokenize=lambda s: s.split('-')[::-1]
    )
    assert ids(field, ['B-C', 'a']) == [[0, 2, 4, 3, 1]]
    assert field.vocab.itos == ['<s>', '</s>', 'a', 'b', 'c']


def test_without_a_vocabulary_specials_count_by_position_and_floats_survive():
    assert ids(Field('w', pad='p', bos='b', use_vocab=False, fn=lambda ws: tuple(map(len, ws))), ['abc']) == [[1, 3]]
    assert ids(Field('w', bos='b', use_vocab=False, fn=lambda ws: [len(w) / 2 for w in ws]), ['abc']) == [[0, 1.5]]
    with pytest.raises(FormatError, match="field 'w'.*needs numbers"):
        ids(Field('w', use_vocab=False), ['abc'])


def test_subwords_are_capped_and_never_empty():
    field = SubwordField('c', pad='<pad>', unk='<unk>', bos='<s>', eos='</s>', fix_len=2)
    assert ids(field, ['abc', '', 'b'], ['a']) == [[[2, 0], [4, 5], [1, 0], [5, 0], [3, 0]], [[2], [4], [3]]]
    assert ids(SubwordField('c'), ['a'], ['a' * 30 + 'b']) == [[[0]], [[0] * 30 + [1]]]


def test_charts_map_none_to_minus_one_and_pad_with_the_pad_index():
    field = ChartField('c', bos='<s>', fn=lambda words: [[word, None, None] for word in words])
    dataset = with_vocabs(Dataset(CoNLL(FORM=field), [['a'], ['b', 'a']])).build(100)
    (charts,) = next(iter(dataset.loader))
    assert charts.tolist() == [[[0, 0, 0], [1, -1, -1], [0, 0, 0]], [[0, 0, 0], [2, -1, -1], [1, -1, -1]]]
    vocab = field.vocab
    assert field.build(Dataset(dataset.transform, [['c']])) is field
    assert field.vocab is vocab


def test_min_freq_applies_to_each_dataset_and_later_ones_append():
    field = Field('w', unk='<unk>')
    transform = CoNLL(FORM=field)
    assert not hasattr(field, 'vocab')
    field.build([Dataset(transform, [list('zzb')]), Dataset(transform, [list('baa')])], min_freq=2)
    assert (field.vocab.itos, field.vocab.n_init, field.embed) == (['<unk>', 'z', 'a'], 2, None)


def test_a_defaultdict_serves_as_a_vocabulary_and_does_not_grow():
    field = SubwordField('w', pad='[PAD]', unk='[UNK]')
    field.vocab = defaultdict(lambda: 100, {'[PAD]': 7, '[UNK]': 100, 'a': 300})
    assert ids(field, ['ab', 'a']) == [[[300, 100], [300, 7]]]
    assert len(field.vocab) == 3


def test_unseen_labels_get_id_0_and_one_report(tmp_path, mode, caplog):
    for field in (Field('w'), Field('w', fn=list)):
        transform = CoNLL(FORM=field)
        field.build(Dataset(transform, [['a', 'b']]))
        for _ in range(2):
            caplog.clear()
            dataset = (
                Dataset(transform, write(tmp_path / 'x.conllu', conll('b new new', 'odd')), **mode).build(9).build(9)
            )
            assert ids_of(dataset) == [{'w': [1, 0, 0]}, {'w': [0]}]
            assert ['3 label(s)' in message and "'new', 'odd'" in message for message in caplog.messages] == [True]


def test_a_missing_vocabulary_is_a_clear_error():
    with pytest.raises(StateError, match="'words' has no vocabulary"):
        Dataset(CoNLL(FORM=Field('words')), [['a']]).build(10)


def test_hooks_may_be_overridden_on_the_instance(sample, mode):
    dataset = reference(sample, **mode)
    dataset.transform.CPOS.compose = lambda values: [len(value) for value in values]
    dataset.transform.DEPREL.transform = lambda values: ({'first': value[0]} for value in values)
    dataset.transform.DEPREL.compose = list
    batch = next(iter(dataset.build(100).loader))
    assert batch.fields['tags'] == batch.lens.tolist()
    assert next(iter(dataset.loader))[-1] == [{'first': sentence.rels[0]} for sentence in batch.sentences]


@pytest.mark.parametrize('header', ['', '4 2\n'])
def test_pretrained_vectors_are_appended(tmp_path, header):
    embed = Embedding(write(tmp_path / 'v.vec', f'{header}The 1 1 \nthe 2 2\nUNK 3 3\nnew york 4 4.5\r\n'), unk='UNK')
    field = Field('w', pad='<pad>', unk='<unk>', lower=True)
    field.build(Dataset(CoNLL(FORM=field), [['the', 'zoo']]), embed=embed, norm=lambda x: 2 * x)
    assert (field.vocab.itos, field.vocab.n_init) == (['<pad>', '<unk>', 'the', 'zoo', 'new york'], 4)
    assert field.embed.tolist() == [[0, 0], [6, 6], [4, 4], [0, 0], [8, 9]]
    assert (embed.tokens, embed.dim, plain(embed['The'])) == (['The', 'the', 'UNK', 'new york'], 2, [1, 1])


@pytest.mark.parametrize(
    ('text', 'line'),
    [('a 1 2\nb 1\n', 2), ('a 1 2\nb x 2\n', 2), ('a 1 2\nb 0.1 2 3\n', 2), ('3 1\na 1\n', 1), ('', 1)],
)
def test_bad_vectors_name_their_line(tmp_path, text, line):
    with pytest.raises(FormatError, match=f'v.txt:{line}:'):
        Embedding(write(tmp_path / 'v.txt', text))


def test_transform_state_is_plain_and_keeps_sharing():
    dataset = reference()
    dataset.transform.CPOS.vocab = dataset.transform.DEPREL.vocab.update(dataset.transform.CPOS.vocab)
    fresh = reference_transform()
    fresh.load_state_dict(through_checkpoint(dataset.transform.state_dict()))
    assert fresh.CPOS.vocab is fresh.DEPREL.vocab
    assert fresh.CPOS.vocab.n_init == dataset.transform.CPOS.vocab.n_init < len(fresh.CPOS.vocab)
    assert ids_of(Dataset(fresh, dataset.data).build(99)) == ids_of(dataset.build(99))
    with pytest.raises(StateError, match="'other'"):
        CoNLL(FORM=Field('other')).load_state_dict(fresh.state_dict())


def test_an_error_in_a_fn_does_not_refer_to_itself():
    with pytest.raises(KeyError) as caught:
        Dataset(CoNLL(FORM=Field('x', use_vocab=False, fn={}.__getitem__)), [['a']]).build(9)
    context = caught.value.__context__
    assert context is None or caught.value not in (*context.args, context.__cause__, context.__context__)


def test_loading_vocabularies_into_a_field_with_another_lower_warns():
    saved = with_vocabs(Dataset(CoNLL(FORM=Field('words', lower=True)), [['A']])).transform.state_dict()
    with pytest.warns(UserWarning, match="'words' was saved with lower=True"):
        CoNLL(FORM=Field('words')).load_state_dict(saved)
