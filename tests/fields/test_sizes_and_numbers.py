"""A sentence has one length and one size, and a number is served as it is or refused."""

import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from bucketdata import (
    Arrow,
    ChartField,
    Columns,
    CoNLL,
    Dataset,
    Field,
    FormatError,
    JSONLines,
    LabelField,
    RawField,
    SubwordField,
    Vocab,
    per_token,
)
from bucketdata.building.build import LatestBuild
from bucketdata.cache.layer import Layer, write_manifest
from bucketdata.cache.shard_file import write_shard
from tests.fields.encoder.test_encoder import letters
from tests.helpers import Pairs, with_vocabs, write


def lengths_before_and_after(data):
    before = [len(sentence) for sentence in data]
    (batch,) = with_vocabs(data).build(99).loader
    return before, [len(sentence) for sentence in data], batch.lens[batch.indices.argsort()].tolist()


@pytest.mark.parametrize(
    ('make', 'expected'),
    [
        (lambda: Field('x', tokenize=str.split), [3, 1]),
        (lambda: Field('x', bos='<bos>', fn=lambda text: text.split()[1:]), [3, 1]),
        (lambda: letters().encoder('x', max_pieces=32, root=True), [4, 2]),
    ],
)
def test_a_texts_length_is_its_tokens_before_build_as_after(make, expected):
    data = Dataset(JSONLines({'text': make()}), [{'text': 'abc de f'}, {'text': 'gh'}])
    assert lengths_before_and_after(data) == (expected,) * 3


@pytest.mark.parametrize('words', [RawField, Field])
@pytest.mark.parametrize('is_first', [False, True])
def test_a_sentences_label_never_gives_its_length(words, is_first):
    columns = [('tokens', words('words')), ('label', LabelField('label'))][:: -1 if is_first else 1]
    records = [{'tokens': ['a', 'b', 'c'], 'label': 'positive'}, {'tokens': ['d', 'e'], 'label': 'bad'}]
    assert lengths_before_and_after(Dataset(JSONLines(dict(columns)), records)) == ([3, 2],) * 3


class PassedOn(SubwordField):
    def transform(self, sequences):
        yield from super().transform(sequences)


@pytest.mark.parametrize('kind', [SubwordField, PassedOn])
def test_a_piece_with_the_paddings_id_counts_on_every_path(kind, tmp_path, mode):
    columns = Dataset(Columns({0: kind('chars')}), write(tmp_path / 'x', 'banana\npapaya\n\nplum\n'), **mode)
    objects = Dataset(Pairs(kind('chars')), write(tmp_path / 'y', 'banana papaya ||| a\nplum ||| a\n'), **mode)
    for data in map(with_vocabs, (columns, objects)):
        assert data.build(99, size_by='chars').sizes == [12, 4]
        data[1].chars = ['lump']
        assert data.build(99, size_by='chars').sizes == [12, 4]


def as_an_earlier_release_stored(folder, **arrays):
    """Gives the one ids layer these arrays, and takes its revision away."""
    (path,) = folder.glob('ids-*')
    layer = Layer(path)
    write_shard(path / 'ids.pt', {**{name: a.copy() for name, a in layer.arrays.items()}, **arrays}, path)
    layer.shards[0]['size'] = (path / 'ids.pt').stat().st_size
    del layer.meta['revision']
    write_manifest(path, layer.manifest, path)


def test_only_the_layers_in_which_an_earlier_release_may_have_miscounted_are_built_again(tmp_path):
    def sizes(folder, **specials):
        data = Dataset(Columns({0: PassedOn('chars', **specials)}), path, cache=True, bin=tmp_path / folder)
        return with_vocabs(data).build(99, size_by='chars').sizes

    path = write(tmp_path / 'x', 'banana\n')
    for folder, specials, expected in (('bare', {}, [6]), ('padded', {'pad': '<pad>'}, [5])):
        sizes(folder, **specials)
        as_an_earlier_release_stored(tmp_path / folder, sizes=np.array([5]))
        assert sizes(folder, **specials) == expected


def test_a_layer_in_which_an_earlier_release_wrapped_a_number_around_is_not_served(tmp_path):
    def served():
        return list(Dataset(JSONLines({'n': Field('n', use_vocab=False)}), path, cache=True).build(9).loader)

    path = write(tmp_path / 'x', '{"n": [7]}\n')
    served()
    as_an_earlier_release_stored(tmp_path / '.bucketdata', values=np.array([0, -(2**62)]))
    assert served()[0][0].tolist() == [[7]]


@pytest.mark.parametrize('numbers', [[2**63], [2**64 - 1, 1], [2**63, -1], [2**70], [-(2**63) - 1], [0.5, 2**63]])
@pytest.mark.parametrize('fn', [None, list])
def test_a_number_beyond_64_bits_is_refused(numbers, fn, tmp_path, mode):
    path = write(tmp_path / 'x', json.dumps({'n': [2**63 - 1]}) + '\n' + json.dumps({'n': numbers}) + '\n')
    data = Dataset(JSONLines({'n': Field('n', use_vocab=False, fn=fn)}), path, **mode)
    with pytest.raises(FormatError, match="x:2: field 'n'.*does not fit"):
        data.build(9)
    assert next(iter(data.select([0]).build(9).loader))[0].item() == 2**63 - 1


@pytest.mark.parametrize('kind', [Field, SubwordField, ChartField])
def test_an_unsigned_array_beyond_63_bits_is_refused(kind):
    table = pa.table({'n': pa.array([[2**63]], pa.list_(pa.uint64()))})
    fn = {Field: lambda n: np.array(n, np.uint64), SubwordField: lambda n: [n], ChartField: lambda n: [list(n)]}[kind]
    with pytest.raises(FormatError, match='does not fit'):
        Dataset(Arrow({'n': kind('n', use_vocab=False, fn=fn)}), table).build(9)


def test_a_special_that_is_a_number_gets_its_own_id(tmp_path, mode):
    units = Field('units', pad=9, unk=3, bos=2, eos=0)
    data = Dataset(JSONLines({'units': units}), write(tmp_path / 'x', '{"units": [5, 7]}\n{"units": [7]}\n'), **mode)
    (batch,) = with_vocabs(data).build(99).loader
    assert units.vocab[batch[0]] == [[2, 5, 7, 0], [2, 7, 0, 9]] and units.unk_index == 1


def test_labels_that_are_numbers_do_not_go_through_all_classes(monkeypatch):
    label = LabelField('label', [f'class {n}' for n in range(50)])
    data = Dataset(JSONLines({'words': RawField('words'), 'label': label}), [{'words': ['a'], 'label': 3}] * 20)
    calls = []
    monkeypatch.setattr(Vocab, '__iter__', lambda self: calls.append(1) or iter(self.itos))
    assert next(iter(data.build(99).loader))[1].tolist() == [3] * 20 and len(calls) < 5


def test_a_sentence_of_a_built_concatenation_asks_for_the_ids_of_its_own_dataset_only(monkeypatch):
    transform = CoNLL(FORM=RawField('words'))
    joined = Dataset.concat([Dataset(transform, [[str(n)]]) for n in range(30)]).build(99)
    asked = []
    real = LatestBuild.columns_of
    monkeypatch.setattr(LatestBuild, 'columns_of', lambda self, member: asked.append(member) or real(self, member))
    assert joined[17].fields['words'] == ('17',) and asked == [17]


@pytest.mark.parametrize('labels', [None, ['a']])
def test_a_label_that_is_an_object_is_shown_with_a_remedy(labels):
    label = LabelField('answers', labels)
    data = Dataset(JSONLines({'text': RawField('text'), 'answers': label}), [{'text': 'a', 'answers': {'at': [1]}}])
    with pytest.raises(FormatError, match=r":1: .*\{'at': \[1\]\}.*fn="):
        with_vocabs(data).build(9)


def test_class_ids_in_a_text_column_are_reported_with_a_remedy_that_works(tmp_path, caplog):
    def served(**options):
        transform = Columns({0: RawField('words'), 1: LabelField('tags', ['O', 'B'], **options)})
        return next(iter(Dataset(transform, write(tmp_path / 'x', 'a\t1\nb\t0\n')).build(9).loader))[1].tolist()

    assert served() == [[-100, -100]] and 'fn=per_token(int)' in caplog.text
    assert served(fn=per_token(int)) == [[1, 0]]


@pytest.mark.parametrize('text', ['a b c', ['a', 'b', 'c']])
def test_too_few_labels_beside_an_encoder_name_the_likely_causes(text):
    transform = JSONLines({'text': letters().encoder('p', max_pieces=9), 't': LabelField('t', ['x'])}, aligned=False)
    with pytest.raises(FormatError, match='2 labels for 3 words.*several labels') as caught:
        Dataset(transform, [{'text': text, 't': ['x', 'x']}]).build(99)
    assert ('not a string' in str(caught.value)) == isinstance(text, str)


@pytest.mark.parametrize('side', ['left', 'right'])
def test_an_own_compose_gets_real_sentences_only_and_is_rounded_up_as_it_pads(side):
    def compose(rows):
        given.extend(words.vocab[row] for row in rows)
        return pad_sequence(sorted(rows, key=len, reverse=True), True, -7, padding_side=side)

    given = []
    sentences = [['a'], ['b', 'c', 'd'], ['e', 'f'], ['g', 'h']]
    words = Field('words')
    words.compose = compose
    data = with_vocabs(Dataset(CoNLL(FORM=words), sentences))
    plain = list(data.build(99, max_sentences=2).loader)
    for before, after in zip(plain, data.build(99, max_sentences=2, pad_to_multiple_of=8).loader, strict=True):
        extra = 8 - before[0].shape[1]
        assert torch.equal(
            after[0], torch.nn.functional.pad(before[0], (extra, 0)[:: 1 if side == 'left' else -1], value=-7)
        )
    assert all(row in sentences for row in given)


def test_an_own_compose_whose_padding_cannot_be_told_is_reported():
    words = Field('words')
    words.compose = lambda rows: pad_sequence(list(rows), True) * 2 + 1
    data = with_vocabs(Dataset(CoNLL(FORM=words), [['a', 'b'], ['c']])).build(99, pad_to_multiple_of=8, prefetch=0)
    with pytest.warns(UserWarning, match="compose of field 'words'"):
        assert next(iter(data.loader))[0].shape == (2, 2)
