"""Loader states of format 2 name positions in these plans. format_2/plans.json is never regenerated."""

import json
from itertools import islice
from pathlib import Path

import pytest

from bucketdata import Sampler, kmeans

STORED = Path(__file__).with_name('format_2') / 'plans.json'
SIZES = [1 + number**2 % 23 + 40 * (number % 17 == 0) for number in range(90)]
OPTIONS = {
    'packed': {'packed': True},
    'packed, limited': {'packed': True, 'max_sentences': 6, 'quadratic_length': 200, 'pad_to_multiple_of': 16},
    'packed, accumulated': {'packed': True, 'accumulate': 3},
    'accumulated': {'accumulate': 4},
}


def sampler_of(name, world_size):
    buckets = dict(zip(*kmeans(SIZES, 1 if 'packed' in name else 3), strict=True))
    return Sampler(buckets, 100, True, sizes=SIZES, rank=1, world_size=world_size, **OPTIONS[name])


def following(name, state):
    """The rest of the epoch and the next one, on the same ranks and on others."""
    samplers = [sampler_of(name, 2), sampler_of(name, 3)]
    for sampler in samplers:
        sampler.load_state_dict(state)
    return [[list(sampler), list(sampler)] for sampler in samplers]


@pytest.mark.parametrize('name', OPTIONS)
def test_a_loader_state_of_format_2_goes_on_with_the_same_batches(name):
    stored, sampler = json.loads(STORED.read_text())[name], sampler_of(name, 2)
    list(islice(sampler, 2))
    assert sampler.state_dict() == stored['state']
    assert following(name, stored['state']) == stored['following']
