"""Packed batches hold what padded ones do, on every way from a corpus to a batch."""

import random
from itertools import chain

import pytest
import torch

from bucketdata import (
    Batch,
    BatchOp,
    ChartField,
    CoNLL,
    Dataset,
    Field,
    JSONLines,
    LabelField,
    Mixture,
    Pipeline,
    SentenceOp,
    SubwordField,
    WordDropout,
    collate_fn,
    profile_dataloader,
)
from tests.helpers import SAMPLE, check_resuming, plain, reference, reference_transform, with_vocabs


def padded_twin(batch, transform):
    return Batch(batch.sentences).compose(transform)


def check_against_padded(batch, transform, size=None):
    packing, twin = batch.packing, padded_twin(batch, transform)
    n_tokens, n_padding = int(batch.lens.sum()), len(packing.segments) - int(batch.lens.sum())
    assert len(packing.segments) == (size or n_tokens)
    assert (packing.offsets.dtype, packing.longest, packing.n_tokens) == (torch.int32, batch.lens.max(), n_tokens)
    assert packing.offsets.tolist() == [0, *batch.lens.cumsum(0).tolist()]
    assert packing.positions.tolist() == [*chain(*map(range, batch.lens.tolist())), *[0] * n_padding]
    assert packing.segments.tolist() == [*twin.mask.nonzero()[:, 0].tolist(), *[len(batch)] * n_padding]
    assert torch.equal(batch.mask, packing.segments < len(batch))
    for field, ours, theirs in zip(transform.flattened_fields, batch, twin, strict=True):
        unpacked = packing.unpack(ours, field.pad_index)
        assert torch.equal(unpacked, packing.unpack(ours[:n_tokens], field.pad_index))
        assert torch.equal(unpacked[tuple(map(slice, theirs.shape))], theirs), field.name
        assert unpacked.ne(field.pad_index).sum() == ours.ne(field.pad_index).sum() == theirs.ne(field.pad_index).sum()


class OwnItems(Dataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


def loaders(mode):
    data = reference(SAMPLE, **mode)
    other = Dataset(data.transform, SAMPLE.with_name('dev.conllu'), **mode)

    def through_pipeline(**options):
        ops = [SentenceOp(lambda sentence: setattr(sentence, 'chars', list(sentence.chars)))]
        return Pipeline(data, batch_size=256, ops=ops, **options).get_results(num_steps=99)

    def through_stock(**options):
        sampler = data.build(256, **options).loader.batch_sampler
        return torch.utils.data.DataLoader(data, batch_sampler=sampler, collate_fn=collate_fn, num_workers=1)

    return data.transform, {
        'dataset': lambda **options: data.build(256, **options).loader,
        'workers': lambda **options: data.build(256, n_workers=1, **options).loader,
        'view': lambda **options: data.select(range(299, 0, -2)).build(256, **options).loader,
        'concat': lambda **options: Dataset.concat([other, data]).build(256, **options).loader,
        'mixture': lambda **options: Mixture({'a': data, 'b': other}, temperature=3).build(256, **options).loader,
        'subclass': lambda **options: OwnItems(data.transform, SAMPLE, **mode).build(256, **options).loader,
        'pipeline': through_pipeline,
        'stock': through_stock,
    }


@pytest.mark.parametrize('way', ['dataset', 'workers', 'view', 'concat', 'mixture', 'subclass', 'pipeline', 'stock'])
@pytest.mark.parametrize('multiple', [None, 256])
def test_a_packed_batch_unpacks_to_the_padded_one(way, multiple, mode):
    transform, ways = loaders(mode)
    batches = list(ways[way](packed=True, shuffle=True, pad_to_multiple_of=multiple, accumulate=2))
    for batch in batches:
        check_against_padded(batch, transform, multiple)
        assert len(batch[0]) <= 256
    for first, second in zip(batches[::2], batches[1::2], strict=True):
        totals = int(first.lens.sum() + second.lens.sum()), len(first) + len(second)
        assert [(b.step_tokens, b.step_sentences, b.ends_step) for b in (first, second)] == [
            (*totals, False),
            (*totals, True),
        ]
    if multiple:
        assert len({tuple(tensor.shape for tensor in batch) for batch in batches}) == 1


def test_charts_stay_padded_and_other_values_keep_their_types():
    class Joined(Field):
        def compose(self, batch):
            return [len(ids) for ids in batch]

    class Halves(Field):
        def transform(self, sequences):
            return (torch.tensor(sequence, dtype=torch.bfloat16) for sequence in sequences)

    fields = {
        'w': (Field('words'), Joined('own')),
        'v': (Field('vectors', use_vocab=False, pad=-1), Halves('halves', use_vocab=False)),
        'c': ChartField('chart', use_vocab=False),
        'y': LabelField('label'),
    }
    records = [{'w': ['a'] * n, 'v': [[n, 0.5]] * n, 'c': [[n] * n] * n, 'y': 'AB'[n % 2]} for n in (1, 3)]
    (batch,) = with_vocabs(Dataset(JSONLines(fields), records)).build(5, packed=True, pad_to_multiple_of=5).loader
    assert plain(batch.fields['vectors']) == [[3, 0.5]] * 3 + [[1, 0.5], [-1, -1]]
    assert plain(batch.fields['halves']) == [[3, 0.5]] * 3 + [[1, 0.5], [0, 0]]
    assert (batch.fields['vectors'].dtype, batch.fields['halves'].dtype) == (torch.float32, torch.bfloat16)
    assert (batch.fields['chart'].shape, batch.fields['label'].shape, batch.fields['own']) == ((2, 3, 3), (2,), [3, 1])


def test_the_packing_moves_with_its_batch_and_needs_no_values_from_the_device():
    data = reference().build(200, packed=True, device='meta')
    batch = next(iter(data.loader))
    assert {t.device.type for t in (batch.packing.offsets, batch.packing.segments, batch.mask)} == {'meta'}
    assert batch.packing.unpack(batch[1]).shape[:2] == (len(batch), batch.packing.longest)
    assert next(iter(data.build(200, packed=True).loader)).to('meta').packing.positions.is_meta
    assert next(iter(data.build(200).loader)).packing is None


def test_a_shrunk_batch_is_packed_and_ends_its_step_as_the_whole_did():
    data = reference().build(200, packed=True, accumulate=2)
    batch = next(iter(data.loader)).shrink()
    assert (batch.ends_step, batch.packing.n_tokens) == (False, batch.lens.sum())
    check_against_padded(batch.compose(data.transform), data.transform)


def test_the_costliest_batch_and_the_profile_count_packed_tokens():
    loader = reference().build(200, packed=True, shuffle=True).loader
    most, most_squares = loader.costliest_batch(), loader.costliest_batch(quadratic=True)
    assert (most.lens.sum(), most_squares.lens.square().sum()) == tuple(
        map(max, zip(*((batch.lens.sum(), batch.lens.square().sum()) for batch in loader), strict=True))
    )
    assert profile_dataloader(loader).padding == 0


@pytest.mark.parametrize(
    'options', [{'packed': True}, {'packed': True, 'accumulate': 3}, {'n_buckets': 3, 'accumulate': 3}], ids=str
)
@pytest.mark.parametrize('kind', ['dataset', 'mixture', 'pattern'])
def test_resuming_is_exact_from_every_batch(kind, options):
    data = reference().select(range(70))
    if kind != 'dataset':
        data = Mixture({'a': data, 'b': data.select(range(20))}, pattern=['a', 'b'] if kind == 'pattern' else None)
    check_resuming(lambda: data.build(120, shuffle=True, rank=1, world_size=2, prefetch=0, **options).loader)


def test_with_a_pattern_a_whole_step_comes_from_one_corpus():
    data = reference()
    mixture = Mixture({'a': data, 'b': data.select(range(50))}, pattern=['a', 'a', 'b'])
    corpora = [''.join(set(batch.corpora)) for batch in mixture.build(150, packed=True, accumulate=2).loader]
    assert ''.join(corpora) == 'aaaabb' * (len(corpora) // 6)


def test_a_pipeline_accumulates_in_training_only_and_counts_whole_steps():
    data = reference()
    pipeline = Pipeline(data, data, batch_size=2000, packed=True, accumulate=3, pad_to_multiple_of=8, tokens_by='tags')
    with pipeline('train', steps_per_epoch=4) as train, pipeline('eval') as dev:
        assert [batch.ends_step for batch in train] == [False, False, True] * 4
        assert all(batch.ends_step for batch in dev)
    assert pipeline.transform(['a', 'b'])[0].shape == (8,)
    with pytest.raises(ValueError, match='no train data'):
        Pipeline(eval=data, batch_size=99, accumulate=2)


def test_ops_keep_to_a_packed_budget_and_leave_the_padding_alone(caplog):
    data = reference()
    words, chars = data.transform.FORM

    def lengthen(sentence):
        sentence.chars = [word + 'a' for word in sentence.chars]

    options = {'batch_size': 600, 'packed': True}
    batches = Pipeline(data, ops=[SentenceOp(lengthen)], size_by='chars', **options).get_results(num_steps=99)
    assert all(batch[1].ne(chars.pad_index).sum() <= 600 for batch in batches) and 'served unedited' in caplog.text
    assert any(batch[1].ne(0).sum() > padded_twin(batch, data.transform)[1].ne(0).sum() for batch in batches)
    ops = [WordDropout(words, 1.0), WordDropout(chars, 1.0), WordDropout(words, alpha=1)]
    (batch,) = Pipeline(data, ops=ops, pad_to_multiple_of=600, **options).get_results()
    assert torch.equal(batch[0] == words.unk_index, batch.packing.positions > 0)
    assert torch.equal(batch[1][:, 0] == chars.unk_index, batch.packing.positions > 0)
    assert 'A batch op' not in caplog.text
    doubled = BatchOp(lambda batch: batch.fields.update(words=batch[0].repeat(2)))
    assert Pipeline(data, ops=[doubled], **options).get_results() and 'A batch op took' in caplog.text


def translations():
    rng = random.Random(0)
    records = [{'s': ['a'] * rng.randint(1, 20), 't': ['b'] * rng.randint(1, 40)} for _ in range(300)]
    fields = {'s': Field('source', pad='<pad>'), 't': Field('target', pad='<pad>', eos='<eos>')}
    return with_vocabs(Dataset(JSONLines(fields, aligned=False), records))


@pytest.mark.parametrize('options', [{'n_buckets': 4}, {'pad_to_multiple_of': 8}, {'packed': True}], ids=str)
def test_a_budget_for_two_sides_holds_for_each_and_tokens_by_counts_one(options, caplog):
    data = translations()
    assert max(batch[1].numel() for batch in data.build(200, **options).loader) > 200
    assert ("'target' is longer" in caplog.text) == ('packed' in options)
    caplog.clear()
    for batch in data.build(200, shuffle=True, size_by=('source', 'target'), tokens_by='target', **options).loader:
        source, target = batch
        assert max(source.numel(), target.numel()) <= 200 and batch.step_tokens == target.ne(0).sum()
        assert source.shape[-1] % options.get('pad_to_multiple_of', 1) == 0
        assert target.shape[-1] % options.get('pad_to_multiple_of', 1) == 0
        if batch.packing:
            assert batch.packing.of('source') is batch.packing
            assert torch.equal(batch.packing.of('target').unpack(target), padded_twin(batch, data.transform)[1])
    assert not caplog.messages


def test_mistakes_get_a_remedy(caplog):
    data = translations()
    for options, message in (
        ({'packed': True, 'n_buckets': 8}, 'Leave n_buckets out'),
        ({'size_by': ['source', 'x']}, "size_by must name.*'x'"),
        ({'tokens_by': 'x'}, 'tokens_by must name'),
    ):
        with pytest.raises(ValueError, match=message):
            data.build(200, **options)
    data.transform.eval()
    with pytest.raises(ValueError, match='In eval mode'):
        data.build(200, tokens_by='target')
    data.transform.train()
    batch = next(iter(data.build(200, packed=True).loader))
    with pytest.raises(ValueError, match=r'packing\.of\(name\)'):
        batch.packing.unpack(batch[1])
    with pytest.raises(ValueError, match='not among the packed fields'):
        batch.packing.of('x')
    with pytest.raises(ValueError, match=r'packing\.unpack'):
        LabelField('y', ['a', 'b']).decode(batch[0], batch.lens)
    with pytest.raises(ValueError, match='tokenizer.encoder'):
        next(iter(reference().build(200, packed=True).loader)).flatten('chars')
    with_vocabs(Dataset(CoNLL(FORM=Field('words', bos='<bos>'), UPOS=Field('tags')), SAMPLE)).build(99, packed=True)
    assert "'words' and 'tags' differ by 1 token(s)" in caplog.text


def test_a_field_may_still_be_called_packing():
    data = with_vocabs(Dataset(CoNLL(FORM=Field('packing'), UPOS=Field('ends_step')), SAMPLE)).build(99)
    batch = next(iter(data.loader))
    assert len(batch.packing) == len(batch.ends_step) == len(batch)


def test_a_compiled_model_compiles_once_in_a_whole_run():
    data, graphs = reference().build(256, shuffle=True, packed=True, pad_to_multiple_of=256), []
    embed = torch.nn.Embedding(max(len(field.vocab) for field in data.transform.FORM), 4)

    @torch.compile(dynamic=False, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    def loss_of(words, chars, tags, packing, mask):
        x = embed(words) + embed(chars).sum(1) + packing.positions[:, None]
        is_own = packing.segments[:, None] == packing.segments
        x = torch.nn.functional.scaled_dot_product_attention(x[None], x[None], x[None], is_own)[0]
        return (x.sum(1) * tags * mask).sum()

    batches = [*data.loader, *data.loader]
    for batch in batches:
        loss_of(*batch[:3], batch.packing, batch.mask).backward()
    assert len(graphs) == 1 < len(set(map(len, batches)))


@pytest.mark.parametrize('way', ['dataset', 'workers', 'mixture', 'subclass', 'pipeline'])
@pytest.mark.parametrize('options', [{'n_buckets': 4}, {'pad_to_multiple_of': 8}, {'packed': True}], ids=str)
def test_distinct_spellings_are_those_of_torch_unique(way, options, mode, monkeypatch):
    expected = list(loaders(mode)[1][way](**options))
    distinct = reference_transform(subword_field=lambda *a, **k: SubwordField(*a, **k, distinct=True))
    monkeypatch.setattr('tests.helpers.reference_transform', lambda: distinct)
    for batch, usual in zip(loaders(mode)[1][way](**options), expected, strict=True):
        spellings, index = usual[1].flatten(0, -2).unique(dim=0, return_inverse=True)
        assert plain(batch[1]) == plain((spellings, index.view(usual[0].shape)))
        assert {tensor.dtype for tensor in batch[1]} == {torch.int64}


def test_distinct_shares_its_cache_and_its_words_can_be_dropped(tmp_path):
    def built(distinct):
        chars = SubwordField('chars', pad='<pad>', unk='<unk>', distinct=distinct)
        return with_vocabs(Dataset(CoNLL(FORM=chars), SAMPLE, cache=True, bin=tmp_path)).build(99)

    layers = built(False) and set(tmp_path.glob('ids-*'))
    data = built(True)
    assert set(tmp_path.glob('ids-*')) == layers != set()
    (batch,) = Pipeline(data, batch_size=99, ops=[WordDropout(data.transform.FORM, 1.0)]).get_results()
    spellings, index = batch[0]
    assert spellings[:, 0].tolist() == [0, 1] and torch.equal(index.bool(), batch.mask)
