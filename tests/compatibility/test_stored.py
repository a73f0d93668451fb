"""What a release stored must open in every later one. The files in format_1 are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

from bucketdata import Arrow, ChartField, Columns, Dataset, Field, JSONLines, Mixture, Tree
from tests.helpers import epoch, ids_of, reference, reference_transform, saved_bytes, with_vocabs

STORED = Path(__file__).with_name('format_1')
TRANSFORMS = {
    'tiny.conllu': reference_transform,
    'tiny.mrg': lambda: Tree(Field('words'), CHART=ChartField('charts')),
    'tiny.conll': lambda: Columns({0: Field('words')}),
    'tiny.jsonl': lambda: JSONLines({'tokens': Field('words')}),
    'tiny.parquet': lambda: Arrow({'tokens': Field('words')}),
}


def stored(name):
    return json.loads((STORED / name).read_text(encoding='utf-8'))


def loaders(world_size):
    dataset = reference(STORED / 'tiny.conllu')
    mixture = Mixture({'a': dataset, 'b': Dataset(dataset.transform, dataset[:5])}, temperature=2)
    sources = {'dataset': dataset, 'mixture': mixture}
    return {name: data.build(45, 3, True, rank=0, world_size=world_size).loader for name, data in sources.items()}


@pytest.mark.parametrize('name', TRANSFORMS)
def test_a_cache_of_format_1_is_a_hit(name, tmp_path):
    folder = shutil.copytree(STORED / 'cache', tmp_path / 'cache')
    before = sorted(folder.rglob('manifest.json'))
    dataset = with_vocabs(Dataset(TRANSFORMS[name](), STORED / name, cache=True, bin=folder)).build(99)
    dataset.verify()
    assert sorted(folder.rglob('manifest.json')) == before
    assert ids_of(dataset) == ids_of(with_vocabs(Dataset(TRANSFORMS[name](), STORED / name)).build(99))
    assert saved_bytes(dataset, tmp_path, name) == (STORED / name).read_bytes()


@pytest.mark.parametrize('name', ['dataset', 'mixture'])
def test_a_loader_state_of_format_1_goes_on_with_the_same_batches(name):
    saved, loader = stored('loader_states.json')[name], loaders(3)[name]
    loader.load_state_dict(saved['state'])
    assert [[batch[0] for batch in epoch(loader)] for _ in range(2)] == saved['following']


def test_a_transform_state_of_format_1_gives_the_same_ids():
    transform = reference_transform()
    transform.load_state_dict(stored('transform_state.json'))
    assert ids_of(Dataset(transform, STORED / 'tiny.conllu').build(99)) == ids_of(
        reference(STORED / 'tiny.conllu').build(99)
    )


def test_a_text_shards_facts_have_only_the_keys_that_the_first_release_takes(sample):
    def keys_in(folder):
        manifest = json.loads(next(folder.glob('**/text-conll-*/manifest.json')).read_text())
        return manifest['format'], sorted(manifest['shards'][0]['meta']['info'])

    reference(sample, cache=True)
    assert keys_in(sample.parent / '.bucketdata') == keys_in(Path(__file__).with_name('format_1'))
