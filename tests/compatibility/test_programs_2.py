"""The programs in programs_2.py give what they gave under the second release, and open what they stored then."""

import json
import pickle
import shutil
import sys

import pytest
import torch
import transformers

from tests.compatibility import programs_2
from tests.compatibility.programs_2 import CASES, CUSTOM_CASES, MORE, WRITTEN, contents, loaders, opened, served
from tests.helpers import run_python

SAME_VERSIONS = sys.version_info[:2] == (3, 11) and transformers.__version__.startswith('5.27.')
WITH_TOKENIZERS = ('encoder', 'windows', 'running text')


def stored(name):
    return json.loads((MORE / name).read_bytes())


@pytest.mark.parametrize('case', CASES | CUSTOM_CASES)
def test_a_stored_cache_is_a_hit(case, tmp_path):
    folder = shutil.copytree(MORE / 'cache', tmp_path / 'cache')
    before = sorted(folder.rglob('manifest.json'))
    assert contents(opened(case, cache=True, bin=folder)) == contents(opened(case)) == stored('contents.json')[case]
    if case in CASES or SAME_VERSIONS:
        assert sorted(folder.rglob('manifest.json')) == before


@pytest.mark.parametrize('case', CASES | CUSTOM_CASES)
def test_a_pickled_transform_gives_the_same_batches(case):
    if case in WITH_TOKENIZERS and not SAME_VERSIONS:
        pytest.skip('the pickle holds a tokenizer of transformers 5.27')
    transform = pickle.loads((MORE / 'pickles' / f'{case.replace(" ", "_")}.pickle').read_bytes())
    assert hasattr(transform.flattened_fields[0], 'vocab')
    assert contents(opened(case, transform)) == stored('contents.json')[case]


def test_a_pickle_loads_before_the_library_is_imported():
    program = 'import pickle, sys; print(pickle.load(open(sys.argv[1], "rb")).tags[0])'
    assert run_python('-c', program, MORE / 'pickles/sentence.pickle').stdout == 'X\n'


@pytest.mark.parametrize('case', CASES | CUSTOM_CASES)
def test_a_transform_state_gives_the_same_batches(case):
    transform = (CASES | CUSTOM_CASES)[case][1]()
    transform.load_state_dict(stored('transform_states.json')[case])
    assert transform.state_dict() == stored('transform_states.json')[case]
    assert contents(opened(case, transform)) == stored('contents.json')[case]


@pytest.mark.parametrize('name', stored('loader_states.json'))
def test_a_loader_state_goes_on_with_the_same_batches(name):
    saved = stored('loader_states.json')[name]
    loader = loaders()[name]
    loader.load_state_dict(saved['state'])
    assert [served(loader), served(loader)] == saved['following']


@pytest.mark.parametrize('name', WRITTEN)
def test_a_writers_parts_make_their_file(name, tmp_path):
    parts = shutil.copytree(MORE / 'parts' / name, tmp_path / 'parts')
    data = WRITTEN[name]()
    data.save(tmp_path / 'out', parts=parts)
    written = type(data)(data.transform, tmp_path / 'out')
    assert written.words == data.words
    assert written.tags == [(f'T{index}',) * len(words) for index, words in enumerate(data.words)]


def test_a_trainer_checkpoint_ends_with_the_same_weights(tmp_path):
    trainer = programs_2.trainer(tmp_path)
    trainer.train(str(shutil.copytree(MORE / 'checkpoint-2', tmp_path / 'checkpoint-2')))
    assert trainer.state.global_step == stored('trained.json')['steps'] > 2
    torch.testing.assert_close(trainer.model.classifier.weight.data, torch.tensor(stored('trained.json')['classifier']))
