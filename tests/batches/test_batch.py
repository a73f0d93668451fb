import pickle

import pytest
import torch

from bucketdata import Batch, ChartField, CoNLL, Dataset, Field, collate_fn
from tests.helpers import SAMPLE, conll, plain, reference, snapshot, with_vocabs, write


@pytest.fixture
def dataset(tmp_path):
    return reference(write(tmp_path / 'x.conllu', conll('abc b', 'c'))).build(99)


@pytest.fixture
def batch(dataset):
    return next(iter(dataset.loader))


def test_a_batch_unpacks_into_padded_fields_and_counts_sentences(batch):
    words, chars, tags, arcs, rels = batch
    assert (len(batch), batch.names) == (2, ['words', 'chars', 'tags', 'arcs', 'rels'])
    assert (words.tolist(), arcs.tolist(), chars.shape) == ([[2, 3, 4], [2, 5, 0]], [[0, 0, 1], [0, 0, 0]], (2, 3, 3))
    assert batch[-1] is batch.fields['rels'] is rels
    assert {(tensor.dtype, tensor.is_contiguous()) for tensor in batch} == {(torch.long, True)}
    assert 'chars=[2, 3, 3]' in repr(batch)


def test_edits_to_tensors_do_not_leak(dataset, batch):
    before = snapshot(batch)
    batch.mask[:, 0], batch.lens[0] = False, 0
    assert (batch.mask.tolist(), batch.lens.tolist()) == ([[True] * 3, [True, True, False]], [3, 2])
    for tensor in (*batch, *batch.words):
        tensor.zero_()
    assert snapshot(next(iter(dataset.loader))) == before


def test_reading_gives_unpadded_ids_and_assigning_sets_raw_values(dataset, batch):
    assert list(map(plain, batch.chars)) == [[[2, 0, 0], [3, 4, 5], [4, 0, 0]], [[2], [5]]]
    before = snapshot(batch)
    batch.words, batch.arcs, batch.score = [['x', 'y'], ['z']], [torch.tensor([2, 0]), [0]], [0.5, 1]
    assert (snapshot(batch), plain(batch.words[1])) == (before, [2, 5])
    assert (dataset.chars, batch.score, dataset[0].score) == ([['x', 'y'], ['z']], [0.5, 1], 0.5)
    assert str(dataset[0]) == '1\tx\t_\tX\t_\t_\t2\tdep\t_\t_\n2\ty\t_\tX\t_\t_\t0\tdep\t_\t_\n'
    assert all(ours is theirs for ours, theirs in zip(batch.sentences, dataset.sentences, strict=True))


def test_mistakes_raise(batch):
    assert not hasattr(batch, 'nothing')
    with pytest.raises(ValueError, match='each of 2 sentences'):
        batch.tags = [['A', 'B']]
    with pytest.raises(AttributeError):
        batch.mask = batch.mask
    with pytest.raises(ValueError, match='SubwordField'):
        batch.flatten('words')


def test_composing_by_hand_gives_the_same(dataset, batch):
    transform = dataset.transform
    loaded = transform(transform.load(dataset.data))
    for sentences in (list(dataset), loaded, list(transform.load(dataset.data))):
        by_hand = Batch(sentences)
        assert by_hand.compose(transform).compose(transform) is by_hand
        assert snapshot(by_hand)[2:] == snapshot(collate_fn(sentences))[2:] == snapshot(batch)[2:]
        assert (plain(by_hand.mask), plain(by_hand.tags[1])) == (plain(batch.mask), plain(batch.tags[1]))


def test_shrinking_halves_down_to_an_error(dataset, batch):
    half = batch.shrink()
    assert (len(half), half.names) == (1, [])
    assert half.compose(dataset.transform).sentences[0] is dataset[half.indices.item()]
    with pytest.raises(RuntimeError):
        half.shrink()


def test_a_batch_moves_and_pickles(batch):
    moved = batch.pin_memory().to('meta')
    assert {tensor.device.type for tensor in (*moved, moved.lens, moved.mask)} == {'meta'}
    assert moved.indices.device == batch[0].device == torch.device('cpu')
    twin = pickle.loads(pickle.dumps(batch))
    assert (snapshot(twin), list(map(str, twin.sentences))) == (snapshot(batch), list(map(str, batch.sentences)))


def test_rounding_the_length_keeps_fields_aligned():
    transform = CoNLL(
        FORM=Field('words', bos='<s>'), CPOS=Field('tags'), PHEAD=ChartField('labels', fn=CoNLL.get_labels)
    )
    for batch in with_vocabs(Dataset(transform, SAMPLE)).build(200, 4, pad_to_multiple_of=8).loader:
        words, tags, labels = batch
        rows, length = words.shape
        assert (length % 8, rows * length <= 200, batch.mask.shape) == (0, True, words.shape)
        assert (tags.shape, labels.shape) == ((rows, length - 1), (rows, length, length))
        assert labels[batch.mask[:, :, None] & batch.mask[:, None]].ge(0).sum() == (batch.lens - 1).sum()


def test_negative_indices_give_the_same_chart_as_positive_ones():
    data = Dataset(CoNLL(HEAD=ChartField('sibs', use_vocab=False, fn=CoNLL.get_sibs)), SAMPLE).build(99)
    assert collate_fn(data.__getitems__([-2]))[0].equal(collate_fn(data.__getitems__([298]))[0])
    with pytest.raises(IndexError):
        data.__getitems__([-301])


@pytest.mark.parametrize('device', ['meta', 'cpu'])
def test_a_batch_that_is_composed_anew_stays_on_its_device(device, monkeypatch):
    data = reference().build(300, device=device)
    batch = next(iter(data.loader))
    monkeypatch.setattr('bucketdata.batches.batch.default_device', lambda device=None: torch.device(device or 'meta'))
    for smaller in (batch.shrink(), batch.shrink().shrink(), Batch(batch.sentences).to(device)):
        assert smaller.device.type == smaller.compose(data.transform)[0].device.type == device


def test_so_does_one_that_was_composed_on_a_device():
    data = reference().build(300, device='meta')
    assert next(iter(data.loader)).compose(data.transform)[0].device.type == 'meta'
