import pickle
from collections import Counter
from itertools import islice

import pytest
import torch

from bucketdata import (
    BatchOp,
    CoNLL,
    Dataset,
    EpochSchedule,
    Field,
    Filter,
    JSONLines,
    LabelField,
    LengthFilter,
    Mixture,
    Pipeline,
    PrefetchDataLoader,
    RawField,
    RepeatSchedule,
    SentenceOp,
    Sometimes,
    StateError,
    WordDropout,
)
from tests.helpers import SAMPLE, epoch, pairs, reference, snapshot, through_checkpoint, with_vocabs, write
from tests.loading.test_loader import helpers_alive
from tests.pipeline.test_mixture import treebanks


@pytest.fixture
def dataset():
    return reference()


def run(pipe, *args, **kwargs):
    with pipe(*args, **kwargs) as loader:
        length, batches = len(loader), list(loader)
    assert length == len(batches)
    return batches


def test_without_ops_it_serves_what_the_dataset_does(dataset):
    pipe = Pipeline(dataset, dataset, batch_size={'train': 200, 'eval': 500}, n_buckets=4)
    loader = dataset.build(200, 4, True).loader
    loader.set_epoch(3)
    assert epoch(run(pipe, 'train', epoch=3)) == epoch(run(pipe, 'train', epoch=3)) == epoch(loader)
    assert epoch(run(pipe, 'eval')) == epoch(dataset.build(500, 4).loader)


def test_schedules_stand_for_sizes_ops_and_data(dataset):
    other = Dataset(dataset.transform, dataset[:10])
    pipe = Pipeline(
        train={'a': dataset, 'b': RepeatSchedule([None, other])},
        test=EpochSchedule({3: other}),
        batch_size={'train': {'a': EpochSchedule({1: 100, 3: 400}), 'b': 50}, 'test': 999},
        ops=[EpochSchedule({1: LengthFilter(max_len=10, ds_id='!b'), 2: None})],
    )
    assert (pipe.modes(), pipe.modes(1), pipe.epochs('test', 4)) == (['train', 'test'], ['train'], [3, 4])
    assert (pipe.ds_ids('train', 1), pipe.ds_ids('train', 2)) == (['a'], ['a', 'b'])
    first, third = run(pipe, 'train', 1), run(pipe, 'train', 3)
    assert sum(map(len, first)) == sum(len(words) < 9 for words in dataset.words)
    assert (sum(map(len, third)), max(b[0].numel() for b in first) <= 100 < max(b[0].numel() for b in third)) == (
        300,
        True,
    )
    for arguments, known in (
        (('dev',), 'eval'),
        (('train', 2), "'a', 'b'"),
        (('train', 1, 'b'), "'a'"),
        (('test', 1), 'train'),
    ):
        with pytest.raises(ValueError, match=known):
            pipe(*arguments)


def test_filters_keep_ranks_even(dataset):
    ops = [Filter(lambda sentence: 'the' in sentence.words)]
    ranks = [run(Pipeline(dataset, batch_size=99, ops=ops, rank=rank, world_size=3), 'train') for rank in range(3)]
    assert len(set(map(len, ranks))) == 1
    served = sorted(index for batches in ranks for batch in batches for index in batch.indices.tolist())
    assert served == [index for index, words in enumerate(dataset.words) if 'the' in words]


def test_steps_per_epoch_cuts_or_extends_and_output_keys_limit_the_work(dataset):
    pipe = Pipeline(dataset, batch_size=900)
    whole = epoch(run(pipe, 'train'))
    assert epoch(run(pipe, 'train', steps_per_epoch=2)) == whole[:2]
    longer = epoch(run(pipe, 'train', steps_per_epoch=2 * len(whole)))
    assert longer[: len(whole)] == whole != longer[len(whole) :]
    assert set(Counter(index for batch in longer for index in batch[0]).values()) == {2}
    dataset.transform.CPOS.compose = lambda values: pytest.fail('gathered')
    assert run(pipe, 'train', output_keys={'rels', 'words'})[0].names == ['words', 'rels']
    with pytest.raises(ValueError, match='active fields'):
        pipe('train', output_keys=['nothing'])


def test_leaving_the_block_releases_threads_and_workers(dataset):
    with Pipeline(dataset, batch_size=99, n_workers=1, persistent_workers=True)('train') as loader:
        next(batches := iter(loader))
        assert helpers_alive()
    assert (helpers_alive(), list(batches)) == ([], [])


def test_a_sentence_op_edits_a_copy_and_may_not_change_the_length(dataset):
    def lengthen_words(sentence):
        sentence.words = ['the' * 4] * len(sentence.words)

    batch = run(Pipeline(dataset, batch_size=99, pad_to_multiple_of=8, ops=[SentenceOp(lengthen_words)]), 'train')[0]
    assert (batch[0][batch.mask].unique().tolist(), batch[1].shape) == ([1, 2], (*batch[2].shape, 12))
    assert dataset.words == reference().words
    with pytest.raises(ValueError, match='changed the length'):
        run(Pipeline(dataset, batch_size=99, ops=[SentenceOp(lambda s: setattr(s, 'words', s.words[1:]))]), 'train')


def test_a_sentence_op_may_edit_a_custom_sentence_in_place(tmp_path):
    dataset = with_vocabs(Dataset(pairs(), write(tmp_path / 'x', 'a b ||| c\n')))
    pipe = Pipeline(dataset, batch_size=9, ops=[SentenceOp(lambda sentence: sentence.source.reverse())])
    assert (pipe.get_results()[0][0].tolist(), dataset.source) == ([[3, 2]], [['a', 'b']])


def test_word_dropout_spares_specials_and_evaluation(dataset):
    words, chars = dataset.transform.FORM
    counts = Counter(word.lower() for sentence in dataset.words for word in sentence)

    def rates(op, mode='train'):
        (batch,) = run(Pipeline(dataset, dataset, batch_size=10**6, ops=[op]), mode)
        clean, ids = words.compose(batch.words), batch.fields[op.field.name]
        dropped = (ids if ids.dim() == 2 else ids[..., 0]) == 1
        assert not dropped[clean < 3].any()
        return dropped[clean > 2].float().mean().item(), dropped[clean == words.vocab['.']].float().mean().item()

    assert rates(WordDropout(words, 0.3)) == pytest.approx((0.3, 0.3), abs=0.08)
    assert rates(WordDropout(chars, 1.0)) == (1, 1)
    assert rates(WordDropout(words, 1.0), 'eval') == (0, 0)
    overall = sum(count * 30 / (30 + count) for count in counts.values()) / counts.total()
    assert rates(WordDropout(words, alpha=30)) == pytest.approx((overall, 30 / 330), abs=0.05)


def test_generators_differ_by_seed_epoch_step_and_rank(dataset):
    def stamp(batch, generator):
        batch.fields['stamp'] = torch.rand((), generator=generator, dtype=torch.float64).item()

    def stamps(op, number=1, **options):
        return [
            batch.fields.get('stamp')
            for batch in run(Pipeline(dataset, batch_size=60, ops=[op], **options), 'train', number)
        ]

    op = BatchOp(stamp)
    every = stamps(op) + stamps(op, 2) + stamps(op, seed=2) + stamps(op, rank=1, world_size=2)
    assert len(set(every)) == len(every)
    assert stamps(op) == stamps(op, n_workers=1)
    sometimes = stamps(Sometimes(op, 0.25))
    assert sometimes.count(None) / len(sometimes) == pytest.approx(0.75, abs=0.15)


@pytest.mark.parametrize('rank', [0, 1])
def test_a_three_treebank_mixture_with_dropout_resumes_to_identical_tensors(rank):
    def pipeline():
        mixture = Mixture(treebanks(), temperature=2)
        ops = [WordDropout(mixture.transform.FORM[0], alpha=20)]
        return Pipeline(mixture, batch_size=150, n_buckets=3, ops=ops, rank=rank, world_size=2)

    whole = epoch(run(pipeline(), 'train', 2))
    for done in (3, len(whole)):
        with pipeline()('train', 2) as loader:
            first = list(map(snapshot, islice(loader, done)))
            state = through_checkpoint(loader.state_dict())
        with pipeline()('train', 2) as loader:
            loader.load_state_dict(state)
            assert first + epoch(loader) == whole


def test_a_foreign_loader_gets_only_the_batch_ops():
    loader = torch.utils.data.DataLoader([{'x': n, 'y': 0} for n in range(4)], 2)
    ops = [BatchOp(lambda batch: {**batch, 'x': batch['x'] * 10}), Filter(lambda sentence: False)]
    batches = run(Pipeline(loader, ops=ops), 'train', steps_per_epoch=3, output_keys=['x'])
    assert [{key: value.tolist() for key, value in batch.items()} for batch in batches] == [
        {'x': [0, 10]},
        {'x': [20, 30]},
        {'x': [0, 10]},
    ]


def test_one_instance_runs_through_everything(dataset):
    words = dataset.transform.FORM[0]
    pipe = Pipeline(dataset, batch_size=99, ops=[WordDropout(words, 1.0), LengthFilter(min_len=3)])
    batch = pipe.transform([('The', 'DET'), ('baker', 'NOUN')])
    assert (batch.names, words.vocab[batch[0][0]]) == (['words', 'chars', 'tags'], ['<bos>', 'the', 'baker'])
    assert pipe.transform(['The', 'baker'], 'train')[0].tolist() == [[2, 1, 1]]
    assert (pipe.transform(['Hi']), dataset.transform.training) == (None, True)
    report = pipe.benchmark(num_steps=5)
    assert (report.steps, list(report.stages)[:2]) == (5, ['gather', 'op 0: WordDropout(words, p=1.0)'])
    assert 'a second' in str(report)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        ({'train': None}, 'needs data'),
        ({'train': 'x.conllu'}, 'must be a Dataset'),
        ({'train': [1, 2]}, 'batches already'),
        ({'batch_size': None}, 'batch_size for train'),
        ({'batch_size': EpochSchedule({2: 9})}, 'in epoch 1'),
        ({'batch_size': RepeatSchedule([9, 9, 0])}, 'in epoch 3'),
        ({'batch_size': {'train': 9, 'dev': 9}}, "names 'dev'"),
        ({'ops': [LengthFilter(ds_id='ewt')]}, 'unknown ds_id'),
        ({'ops': [len]}, 'Wrap a function'),
        ({'prefetch_factor': 2}, 'n_workers is 0'),
        ({'n_bucket': 2}, 'n_bucket'),
    ],
)
def test_a_contradictory_set_up_fails_at_construction(dataset, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Pipeline(**{'train': dataset, 'batch_size': 9, **options})


def test_a_served_dataset_knows_its_rank_and_its_positions(tmp_path):
    for rank in range(2):
        dataset = reference(max_len=12)
        with (
            Pipeline(test=dataset, batch_size=99, rank=rank, world_size=2)('test') as loader,
            dataset.writer(tmp_path / 'out') as writer,
        ):
            for batch in loader:
                assert [dataset[index] for index in batch.indices] == batch.sentences
                batch.tags = [['Z'] * len(sentence.words) for sentence in batch.sentences]
                writer.write(batch)
    assert sum('Z' in tags for tags in reference(tmp_path / 'out').tags) == len(dataset)


def test_a_new_vocabulary_is_noticed_and_a_state_of_another_epoch_refused(dataset):
    pipe = Pipeline(dataset, batch_size=99)
    with pipe('train', 1) as loader:
        assert next(iter(loader))[2].max() < 20
    dataset.transform.CPOS.vocab = {token: 20 + index for token, index in dataset.transform.CPOS.vocab.items()}
    with pipe('train', 2) as other, pytest.raises(StateError, match='goes on in epoch 1'):
        assert next(iter(other))[2].max() > 20
        other.load_state_dict(loader.state_dict())
    with pytest.raises(TypeError, match='list of tokens'):
        pipe.transform('She left .')


def test_extended_epochs_of_a_mixture_do_not_overlap():
    pipe = Pipeline(Mixture({'big': treebanks()['big']}, epoch_size=10), batch_size=10**4)
    seen = [
        index
        for number in (1, 2, 3)
        for b in run(pipe, 'train', number, steps_per_epoch=4)
        for index in b.indices.tolist()
    ]
    assert sorted(seen) == list(range(120))


def test_the_epoch_reaches_a_foreign_sampler():
    sampler = torch.utils.data.DistributedSampler(range(9), 1, 0)
    run(Pipeline(PrefetchDataLoader(torch.utils.data.DataLoader(range(9), sampler=sampler))), 'train', 4)
    assert sampler.epoch == 4


def test_a_writer_that_was_opened_before_its_distributed_pipeline_refuses_the_batches(tmp_path):
    data = reference()
    pipe = Pipeline(test=data, batch_size=99, rank=0, world_size=2)
    with pytest.raises(StateError, match='planned for 2 rank'), data.writer(tmp_path / 'out') as writer:
        writer.write(pipe.get_results('test')[0])
    assert not (tmp_path / 'out').exists()


def test_indices_stay_positions_in_the_dataset_when_max_len_changes():
    data = reference()
    pipe = Pipeline(data, batch_size=99)
    pipe.get_results()
    data.max_len = 10
    (batch,) = pipe.get_results()
    assert [data[index].index for index in batch.indices.tolist()] == batch.index


def test_a_raw_sentence_gets_the_ops_of_the_only_id():
    def mark(name):
        return lambda batch: batch.fields.update({name: None})

    ops = [BatchOp(mark('own'), ds_id='ewt'), BatchOp(mark('other'), ds_id='!ewt')]
    assert Pipeline(test={'ewt': reference()}, batch_size=99, ops=ops).transform(['a'], 'test').names[-1:] == ['own']


def test_steps_per_epoch_counts_steps_of_the_optimizer_for_foreign_batches_too():
    with Pipeline(train=[{'x': 1}] * 3, accumulate=2)('train', steps_per_epoch=5) as loader:
        assert len(list(loader)) == len(loader) == 10


def test_an_own_getitem_that_cannot_take_effect_is_reported():
    class Own(Dataset):
        def __getitem__(self, index):
            return super().__getitem__(index)

    data = Own(reference().transform, SAMPLE)
    for serve in (lambda: Pipeline(data, batch_size=99).get_results(), lambda: Mixture({'a': data}).build(99)):
        with pytest.warns(UserWarning, match='Own.__getitem__ has no effect'):
            serve()


def test_a_mixture_with_a_lambda_pickles():
    field = Field('lengths', use_vocab=False, fn=lambda words: list(map(len, words)))
    mixture = Mixture({'a': Dataset(CoNLL(FORM=field), SAMPLE)}).build(99)
    assert epoch(pickle.loads(pickle.dumps(mixture)).loader) == epoch(mixture.loader)


def test_a_sentence_op_may_change_a_sentences_one_label():
    label = LabelField('label', ['bad', 'good'])
    data = Dataset(JSONLines({'words': RawField('words'), 'label': label}), [{'words': ['a'], 'label': 'bad'}])
    ops = [SentenceOp(lambda sentence: setattr(sentence, 'label', 'good'))]
    assert Pipeline(data, batch_size=9, ops=ops).get_results()[0].fields['label'].tolist() == [1]
