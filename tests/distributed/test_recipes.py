import json
from itertools import chain
from pathlib import Path

import pytest

from tests.helpers import reference, run_python


@pytest.fixture(scope='module')
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp('ranks')
    run_python(Path(__file__).with_name('recipes.py'), folder, ranks=2, cwd=folder)
    return folder


def ranks(folder, recipe):
    return [json.loads((folder / f'{recipe}-{rank}.json').read_text()) for rank in range(2)]


@pytest.mark.parametrize(
    ('recipe', 'key'),
    [('plain_ddp', 'epochs'), ('lightning', 'epochs'), ('accelerate', 'epochs'), ('accelerate', 'prepared')],
)
def test_each_sentence_comes_once_an_epoch_in_a_new_order(folder, recipe, key):
    zero, one = (rank[key] for rank in ranks(folder, recipe))
    for first, second in zip(zero, one, strict=True):
        assert len(first) == len(second)
        assert sorted(chain(*first, *second)) == list(range(300))
    assert zero[0] != zero[1]


def test_weighting_by_step_tokens_gives_the_gradients_of_one_process(folder):
    assert all(rank['gap'] < 1e-6 for rank in ranks(folder, 'plain_ddp'))


def test_an_accumulated_step_gives_the_gradients_of_one_process_on_all_its_batches(folder):
    assert all(len(gaps) > 4 and max(gaps) < 1e-6 for gaps in ranks(folder, 'accumulation'))


def test_two_ranks_write_one_ordered_file(folder):
    assert all(rank['written'] for rank in ranks(folder, 'plain_ddp'))
    assert reference(folder / 'out.conllu').tags == [tuple(map(str.lower, tags)) for tags in reference().tags]


def test_ranks_that_disagree_or_stay_away_give_errors(folder):
    for rank in ranks(folder, 'disagreements'):
        assert 'batch_size is 300 on rank 0 and 301 on rank 1' in rank['settings']
        assert ('sentences is' in rank['data'], rank['none']) == (True, None)
    assert 'gave up waiting' in ranks(folder, 'absence')[0]


def test_lightning_resumes_and_predicts(folder):
    results = ranks(folder, 'lightning')
    for rank in results:
        for step, rest in rank['resumed'].items():
            assert rest == list(chain(*rank['epochs']))[int(step) :], step
    assert sorted(chain(*results[0]['predicted'], *results[1]['predicted'])) == list(range(300))
