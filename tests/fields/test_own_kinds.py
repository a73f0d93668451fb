"""`Derived` and `CustomField`, beyond what test_conformance.py asks of every kind."""

import pickle

import pytest
import torch

from bucketdata import (
    Columns,
    CoNLL,
    CustomField,
    Dataset,
    Derived,
    Field,
    FormatError,
    JSONLines,
    LabelField,
    Part,
    Pipeline,
    RawField,
    StateError,
    WordDropout,
)
from tests.fields.encoder.test_encoder import letters, pieces_of
from tests.helpers import Pairs, conll, saved_bytes, write

RECORDS = '{"a": ["x", "y"], "b": ["p", "q"]}\n{"a": ["z"], "b": ["r"]}\n'


def joined(first, second):
    return list(map(str.__add__, first, second))


def custom(parts, encode, **members):
    return type('Own', (CustomField,), {'parts': parts, 'encode': staticmethod(encode), **members})('own')


def test_a_column_that_is_only_read_needs_no_field_and_is_checked(tmp_path, mode):
    def read(text, transform):
        data = Dataset(transform, write(tmp_path / 'x', text), **mode)
        return transform.flattened_fields[0].build(data).labels

    assert read(RECORDS, JSONLines({'a': Derived(LabelField('ab'), joined, 'b')})) == ['xp', 'yq', 'zr']
    assert read('x\t_\tp\n', Columns({0: Derived(LabelField('ab'), joined, [-1])})) == ['xp']
    assert read('a ||| b\n', Pairs(Derived(LabelField('ab'), joined, ['TGT']))) == ['ab']
    with pytest.raises(FormatError, match="x:3: 'b' is missing"):
        read(RECORDS + '{"a": ["w"]}\n', JSONLines({'a': Derived(LabelField('ab'), joined, ['b'])}))
    with pytest.raises(FormatError, match='x:1: .*not there: 4'):
        read('x\tp\n', Columns({0: Derived(LabelField('ab'), joined, [4])}))
    with pytest.raises(ValueError, match="'WORD', which is not among"):
        read(conll('a'), CoNLL(LEMMA=Derived(LabelField('ab'), joined, ['WORD'])))


def test_a_cached_derived_field_follows_its_fn_its_columns_and_not_the_bare_field(tmp_path):
    path = write(tmp_path / 'x', conll('a b'))

    def labels(field):
        return field.build(Dataset(CoNLL(FORM=field), path, cache=True)).labels

    assert labels(LabelField('x')) == ['a', 'b']
    assert labels(Derived(LabelField('x'), joined, ['UPOS'])) == ['aX', 'bX']
    assert labels(Derived(LabelField('x'), joined, ['DEPREL'])) == ['adep', 'bdep']
    assert labels(Derived(LabelField('x'), lambda words, tags: joined(tags, words), ['UPOS'])) == ['Xa', 'Xb']
    assert labels(Derived(Derived(LabelField('x'), joined, ['HEAD']), joined, ['UPOS'])) == ['aX0', 'bX1']


def test_a_derived_field_stands_for_its_inner_one():
    def transform():
        return JSONLines({'a': Derived(Field('ab', pad='<pad>', unk='<unk>'), joined, ['b'])})

    data = Dataset(transform(), [{'a': ['x', 'y'], 'b': ['p', 'q']}])
    derived = data.transform[0]
    derived.field.build(data)
    assert derived.vocab.itos == ['<pad>', '<unk>', 'xp', 'yq'] and data[0].ab == ('x', 'y')
    restored = transform()
    restored.load_state_dict(data.transform.state_dict())
    assert restored[0].field.vocab.itos == pickle.loads(pickle.dumps(derived)).vocab.itos == derived.vocab.itos
    (batch,) = Pipeline(data, batch_size=9, ops=[WordDropout(derived, 1.0)]).get_results()
    assert batch[0].tolist() == [[1, 1]]
    del derived.vocab
    with pytest.raises(StateError, match='no vocabulary'):
        data.build(9)


def test_what_is_assigned_to_a_derived_field_needs_write_and_labels(tmp_path):
    rules = Derived(LabelField('rules'), joined, ['FORM'])
    data = Dataset(CoNLL(FORM=RawField('words'), LEMMA=rules), write(tmp_path / 'x', conll('a')))
    rules.build(data)
    with pytest.raises(FormatError, match='Give it write='):
        data[0].rules = ['b']
    rules.write = joined
    with pytest.raises(FormatError, match='field.decode'):
        data[0].rules = [0]
    data[0].rules = ['b']
    assert saved_bytes(data, tmp_path).startswith(b'1\ta\tba\t')


@pytest.mark.parametrize('root', [False, True])
@pytest.mark.parametrize('options', [{}, {'packed': True, 'pad_to_multiple_of': 8}])
def test_a_part_along_an_encoders_pieces_lies_where_each_word_is_scored(tmp_path, mode, root, options):
    sentences = ['abc de f gh abcd e', 'b ca', 'hh g']
    pieces = letters().encoder('pieces', max_pieces=10, stride=3, context=2, root=root)
    own = custom({'ids': Part(('pieces',), pad=-100)}, lambda words: {'ids': pieces_of(words)})
    data = Dataset(CoNLL(FORM=(own, pieces)), write(tmp_path / 'x', conll(*sentences)), **mode)
    (batch,) = data.build(999, **options).loader
    ids, encoding = batch
    assert len(encoding.sentences) > len(sentences)
    assert torch.equal(ids[ids != -100], encoding['input_ids'][ids != -100])
    assert sorted(ids[ids != -100].tolist()) == sorted(pieces_of(' '.join(sentences).split()))
    (alone,) = Pipeline(data, batch_size=999, shuffle=False, **options)('train', output_keys=['own']).__enter__()
    assert torch.equal(alone[0], ids)


def test_assemble_decides_what_the_batch_holds():
    def assemble(self, tensors, lengths):
        return tensors['ids'].sum(1) / lengths['ids']

    own = custom({'ids': Part(('words',))}, lambda words: {'ids': list(map(len, words))}, assemble=assemble)
    (batch,) = Dataset(CoNLL(FORM=own), [['a', 'bcd'], ['efg']]).build(9).loader
    assert batch[0].tolist() == [2, 3] and batch.lens.tolist() == [2, 1]


def test_the_cache_follows_a_custom_fields_key(tmp_path):
    path = write(tmp_path / 'x', conll('a'))

    class Scaled(CustomField):
        parts = {'n': Part(())}

        def encode(self, words):
            return {'n': len(words) * self.factor}

    def served(factor):
        field = Scaled('n')
        field.factor = factor
        return next(iter(Dataset(CoNLL(FORM=field), path, cache=True).build(9).loader))[0].item()

    assert [served(2), served(0.5), served(2)] == [2, 0.5, 2]
    assert len(list(tmp_path.glob('.bucketdata/ids-*'))) == 2


@pytest.mark.parametrize(
    ('part', 'encode', 'message'),
    [
        (Part(('words',)), lambda words: [1] * len(words), r"x:1: .*a dict of \['ids'\]"),
        (Part(('words',)), lambda words: {'ids': 1}, r"x:1: .*has the axes \('words',\)"),
        (Part(()), lambda words: {'ids': [1]}, r'x:1: .*has the axes \(\)'),
        (Part(('words',)), lambda words: {'ids': list(words)}, 'x:1: .*numbers'),
        (Part(('words',)), lambda words: {'ids': [1] * (len(words) if words[0] != 'd' else 2)}, 'x:6: .*2 entries'),
        (Part(('words',)), lambda words: {'ids': [1] * (len(words) + 5)}, 'x:1: .*7 entries'),
    ],
)
def test_ids_that_do_not_fit_their_part_are_refused_with_their_line(tmp_path, mode, part, encode, message):
    words = Field('words', use_vocab=False, fn=lambda words: [0] * len(words))
    transform = CoNLL(FORM=(words, custom({'ids': part}, encode)))
    with pytest.raises(FormatError, match=message):
        Dataset(transform, write(tmp_path / 'x', conll('a b', 'c', 'd e f')), **mode).build(9)


@pytest.mark.parametrize(
    ('members', 'message'),
    [
        ({'parts': {}}, 'parts must be like'),
        ({'parts': {'ids': Part('words')}}, 'parts must be like'),
        ({'parts': {'ids': Part(('chars', 'words'))}}, 'parts must be like'),
        ({'parts': {'ids': Part(())}, 'preprocess': lambda self, cell: cell}, 'would never be called'),
    ],
)
def test_a_custom_field_that_cannot_work_is_refused(members, message):
    with pytest.raises(TypeError, match=message):
        Dataset(CoNLL(FORM=type('Own', (CustomField,), members)('own')), [['a']]).build(9)


def test_the_first_field_is_held_to_the_words_of_another_field_in_its_column():
    own = custom({'ids': Part(('words',))}, lambda words: {'ids': [1 for word in words if word != ',']})
    words = Field('words')
    data = Dataset(CoNLL(FORM=(own, words)), [['a'], ['b'], ['a', ',']])
    words.build(data)
    with pytest.raises(FormatError, match='has 1 entries along .words., where 2'):
        data.build(9)


@pytest.mark.parametrize(
    ('axes', 'value', 'message'),
    [
        (('words', 'words'), [[1], [1]], r'the shape \[2, 1\]'),
        (('words',), ['1', '2'], "part 'ids' needs numbers"),
        (('words',), torch.ones(2, dtype=torch.bfloat16), "part 'ids' needs numbers"),
    ],
)
def test_what_encode_must_not_give_is_named(axes, value, message):
    with pytest.raises(FormatError, match=message):
        Dataset(CoNLL(FORM=custom({'ids': Part(axes)}, lambda words: {'ids': value})), [['a', 'b']]).build(9)


def test_an_empty_array_is_an_empty_list_of_any_rank():
    own = custom({'ids': Part(('spans', 'ends'), -1)}, lambda words: {'ids': torch.tensor([[0, 1]] * len(words[1:]))})
    (batch,) = Dataset(CoNLL(FORM=own), [['a'], ['a', 'b']]).build(9).loader
    assert batch[0][batch.indices.argsort()].tolist() == [[[-1, -1]], [[0, 1]]]


def test_an_encoders_pieces_are_only_a_first_axis():
    own = custom({'ids': Part(('x', 'x'))}, lambda words: {'ids': [[1]]})
    with pytest.raises(TypeError, match='only in its first axis'):
        Dataset(CoNLL(FORM=(letters().encoder('x'), own)), [['a']]).build(9)


@pytest.mark.parametrize('tokens', [lambda self, words: words[0], lambda self, words: [len(words)]])
def test_tokens_must_be_a_list_of_strings(tokens):
    own = custom({'ids': Part(())}, lambda words: {'ids': 0}, tokens=tokens)
    with pytest.raises(FormatError, match='list of strings'):
        own.build(Dataset(CoNLL(FORM=own), [['ab']]))


def test_ids_are_not_written_in_place_of_a_custom_fields_tokens():
    own = custom({'ids': Part(('words',))}, lambda words: {'ids': [2] * len(words)}, tokens=lambda self, words: words)
    data = Dataset(CoNLL(FORM=own), [['a']])
    own.build(data)
    (batch,) = data.build(9).loader
    with pytest.raises(FormatError, match='was assigned numbers'):
        batch.own = batch[0].tolist()
