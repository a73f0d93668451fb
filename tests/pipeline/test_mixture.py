from collections import Counter
from itertools import chain, cycle, islice

import pytest

from bucketdata import Batch, Columns, CoNLL, Dataset, Field, Mixture, SubwordField
from tests.helpers import SAMPLE, check_resuming, reference, snapshot


def treebanks():
    whole = reference()
    sentences = list(whole.words)
    spans = {'big': sentences[:120], 'mid': sentences[120:150], 'small': sentences[150:160]}
    whole.transform.eval()
    return {name: Dataset(whole.transform, part) for name, part in spans.items()}


def drawn(loader):
    return [(name, s.index) for batch in loader for name, s in zip(batch.corpora, batch.sentences, strict=True)]


@pytest.mark.parametrize(
    ('options', 'counts'),
    [
        ({}, [120, 30, 10]),
        ({'weights': {'small': 2, 'big': 1, 'mid': 1}}, [40, 40, 80]),
        ({'temperature': 2}, [89, 45, 26]),
        ({'weights': [3, 1, 0], 'epoch_size': 40}, [30, 10, 0]),
    ],
)
def test_epochs_hold_the_proportions_and_cycle_before_repeating(options, counts):
    datasets = treebanks()
    mixture = Mixture(datasets, **options).build(200, 4, shuffle=True)
    seen = Counter()
    for _ in range(5):
        expected_batches, batches = len(mixture.loader), list(mixture.loader)
        assert (len(batches), len(mixture)) == (expected_batches, sum(counts))
        assert [Counter(name for name, _ in drawn(batches))[name] for name in datasets] == counts
        seen.update(drawn(batches))
        for name, dataset in datasets.items():
            times = [seen[name, index] for index in range(len(dataset))]
            assert max(times) - min(times) <= 1
    assert any(len(set(batch.corpora)) > 1 for batch in batches)
    for batch in batches:
        assert batch[0].numel() <= 200
        assert snapshot(batch)[2:] == snapshot(Batch(batch.sentences).compose(mixture.transform))[2:]
        assert [len(row) for row in batch.words] == batch.lens.tolist()


@pytest.mark.parametrize('options', [{}, {'weights': [1, 1, 1]}])
def test_a_pattern_gives_each_step_to_one_corpus_on_all_ranks(options):
    pattern = ['big', 'mid', 'big', 'small']
    for rank in range(2):
        mixture = Mixture(treebanks(), pattern=pattern, **options).build(100, 3, True, rank=rank, world_size=2)
        names = [set(batch.corpora) for batch in mixture.loader]
        assert names == [{name} for name in islice(cycle(pattern), len(names))]
        assert len(names) % 4 == 0


@pytest.mark.parametrize('pattern', [None, ['big', 'mid', 'small']])
def test_a_mixture_resumes_exactly_and_on_other_ranks(pattern):
    mixture = Mixture(treebanks(), temperature=3, pattern=pattern)
    check_resuming(lambda: mixture.build(400, 2, True, rank=1, world_size=2).loader)

    whole = drawn(mixture.build(150, 2, True).loader)
    seen, state = [], None
    for world_size, steps in ((2, 2), (3, None)):
        loaders = [
            mixture.build(150, 2, True, rank=r, world_size=world_size, even=False).loader for r in range(world_size)
        ]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        seen += chain(*(drawn(islice(loader, steps)) for loader in loaders))
        state = loaders[0].state_dict()
    assert sorted(seen) == sorted(whole)


def test_formats_may_differ_but_not_ids():
    words = Field('words', pad='<pad>'), SubwordField('chars', pad='<pad>')
    datasets = {'a': Dataset(CoNLL(FORM=words), SAMPLE), 'b': Dataset(Columns({0: words}), [['x' * 40]])}
    for field in words:
        field.build(list(datasets.values()))
    assert next(iter(Mixture(datasets).build(10**6).loader))[1].shape[::2] == (301, 40)
    with pytest.raises(ValueError, match="'b' lacks the field 'words'"):
        Mixture({**datasets, 'b': reference([['other']])}).build(99)


@pytest.mark.parametrize(
    'options',
    [
        {'weights': [1, 1, 1], 'temperature': 2},
        {'weights': {'big': 1}},
        {'weights': [0, 0, 0]},
        {'temperature': 0},
        {'pattern': ['big']},
    ],
)
def test_contradictions_fail_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Mixture(treebanks(), **options)
