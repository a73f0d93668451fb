"""Builds share nothing that one of them can change, and every batch is the same kind of batch."""

import pickle

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from bucketdata import Batch, ChartField, CoNLL, Dataset, Field, Mixture, Pipeline, RawField, collate_fn
from tests.helpers import SAMPLE, Pairs, PairSentence, ids_of, pairs, reference, reference_transform, with_vocabs, write


class Muted(Dataset):
    def __getitem__(self, index):
        sentence = super().__getitem__(index)
        sentence.fields['arcs'] = sentence.fields['arcs'] * 0
        return sentence


@pytest.mark.parametrize('n_workers', [0, 1])
def test_a_subclass_keeps_its_ids_indices_padding_and_predictions(sample, tmp_path, mode, n_workers):
    data = with_vocabs(Muted(reference_transform(), sample, max_len=16, **mode))
    data.build(200, 4, n_workers=n_workers, pad_to_multiple_of=16)
    seen = []
    with data.writer(tmp_path / 'out') as writer:
        for batch in data.loader:
            seen += batch.indices.tolist()
            assert batch[0].shape == batch.mask.shape == batch[1].shape[:2] == (len(batch), 16)
            assert not batch.fields['arcs'].any() and not torch.cat(batch.arcs).any()
            batch.tags = [['Z'] * (length - 1) for length in batch.lens.tolist()]
            writer.write(batch)
    assert sorted(seen) == list(range(len(data))) and len(data) < 300
    assert sum('Z' in tags for tags in reference(tmp_path / 'out').tags) == len(data)
    assert {'Z' in tags for tags in data.tags} == {not mode}


def test_predictions_from_a_stock_loaders_workers_reach_the_dataset_and_its_copy():
    data = reference().build(300)
    for dataset, tag in ((data, 'A'), (pickle.loads(pickle.dumps(data)), 'B')):
        sampler = dataset.loader.batch_sampler
        for batch in torch.utils.data.DataLoader(dataset, batch_sampler=sampler, collate_fn=collate_fn, num_workers=1):
            batch.tags = [[tag] * (length - 1) for length in batch.lens.tolist()]
        assert {tags[0] for tags in dataset.tags} == {tag}
    assert {tags[0] for tags in data.tags} == {'A'}


def test_later_builds_leave_an_earlier_loaders_sentences_alone(sample, mode):
    data = reference(sample, **mode).build(64)
    batch = next(iter(data.loader))
    sentence, expected = batch.sentences[0], batch.tags[0].tolist()
    data.transform.CPOS.vocab = {token: 50 + index for token, index in data.transform.CPOS.vocab.items()}
    data.transform.eval()
    data.build(64), data.select([0]).build(64), Mixture({'a': data}).build(64)
    assert sentence.fields['tags'].tolist() == expected and 'rels' in sentence.fields
    assert data[0].fields['tags'].min() >= 50 and 'rels' not in data[0].fields


def test_a_sentence_from_the_dataset_follows_its_builds(sample, mode):
    data = reference(sample, **mode)
    sentence = data[3]
    assert not sentence.fields
    assert len(data.build(64)) and sentence.fields['words'].tolist() == ids_of(data)[3]['words']


@pytest.mark.parametrize('mixed', [False, True])
def test_a_pipeline_serves_edits_but_not_predictions_until_a_build(mixed):
    data = reference()
    pipe = Pipeline(Mixture({'a': data}) if mixed else data, batch_size=10**6)

    def tags_served():
        (batch,) = pipe.get_results()
        return batch, set(data.transform.CPOS.vocab[batch[2][:, 1]])

    batch, gold = tags_served()
    batch.tags = [['NOUN'] * len(sentence.words) for sentence in batch.sentences]
    assert tags_served()[1] == gold != {'NOUN'}
    data.build(64)
    assert tags_served()[1] == {'NOUN'}
    for sentence in data:
        sentence.tags = ['VERB'] * len(sentence.words)
    assert tags_served()[1] == {'VERB'}


@pytest.mark.parametrize('transform', [reference_transform, pairs])
def test_an_assignment_through_the_dataset_takes_effect_with_a_cache_too(transform, tmp_path, mode):
    source = write(tmp_path / 'x', 'a ||| b\n' if transform is pairs else CoNLL.toconll(['a']))
    data = Dataset(transform(), source, **mode)
    field = data.transform.flattened_fields[0]
    first, second = data[0], data[0]
    setattr(first, field.name, ['new'])
    second.score = 0.5
    with_vocabs(data).build(9).save(tmp_path / 'out')
    assert (field.vocab[next(iter(data.loader))[0][0, -1]], data[0].score) == ('new', 0.5)
    assert 'new' in (tmp_path / 'out').read_text()


def test_an_own_compose_is_padded_like_the_mask_and_with_its_own_padding():
    words, left = Field('words', pad='<pad>'), Field('left')
    left.compose = lambda rows: pad_sequence(list(rows), True, -100, padding_side='left')
    fixed = Field('fixed', use_vocab=False, fn=lambda words: [len(words), 1])
    fixed.compose = lambda rows: torch.stack(list(rows))
    chart = ChartField('chart', fn=lambda words: [list(words)] * len(words))
    chart.compose = chart.compose
    data = with_vocabs(Dataset(CoNLL(FORM=(words, left, fixed, chart, RawField('texts'))), SAMPLE))
    for batch in data.build(200, 4, pad_to_multiple_of=8).loader:
        rows, length = batch.mask.shape
        assert [tuple(each.shape) for each in batch[:4]] == [(rows, length)] * 2 + [(rows, 2), (rows, length, length)]
        assert torch.equal(batch[1] != -100, batch.mask.flip(1)) and len(batch[4]) == rows


def test_indices_and_padding_survive_pickling():
    data = reference(max_len=12).build(64, pad_to_multiple_of=16)
    assert Batch(pickle.loads(pickle.dumps(data))[-2:]).indices.tolist() == [len(data) - 2, len(data) - 1]
    batch = list(data.loader)[-1]
    twin = pickle.loads(pickle.dumps(batch))
    assert (twin.indices.tolist(), twin.mask.shape) == (batch.indices.tolist(), batch[0].shape)


def test_shrinking_can_be_seeded():
    batch = next(iter(reference().build(900).loader))

    def drawn(seed):
        torch.manual_seed(seed)
        by_generator = batch.shrink(generator=torch.Generator().manual_seed(seed))
        return batch.shrink().indices.tolist(), by_generator.indices.tolist()

    assert drawn(1) == drawn(1)
    assert all(first != second for first, second in zip(drawn(1), drawn(2), strict=True))


@pytest.mark.parametrize('member', ['size', 'weight'])
def test_an_attribute_error_in_a_users_property_is_reported_as_itself(tmp_path, mode, member):
    class Broken(Pairs):
        sentence_class = type(f'Broken_{member}', (PairSentence,), {member: property(lambda self: self.mispelt)})

    data = with_vocabs(Dataset(pairs(Broken), write(tmp_path / 'x', 'a ||| b\n'), **mode))
    with pytest.raises(AttributeError, match='mispelt'):
        getattr(next(iter(data.build(9).loader)), member)


def test_an_attribute_error_in_a_dataset_subclass_is_reported_as_itself():
    class Broken(Dataset):
        weights = property(lambda self: self.mispelt)

    with pytest.raises(AttributeError, match='mispelt'):
        _ = Broken(CoNLL(), SAMPLE).weights
