"""What was stored for a table before tables had checksums."""

import json
import shutil

import pytest

from tests.compatibility.programs_tables import STORED, loaders, served, table

STATES = json.loads((STORED / 'loader_states.json').read_bytes())


@pytest.mark.parametrize('name', STATES)
def test_a_loader_state_goes_on_with_the_same_batches(name, mode):
    loader = loaders(**mode)[name]
    loader.load_state_dict(STATES[name]['state'])
    assert served(loader) == STATES[name]['following']


def test_a_stored_cache_is_a_hit_and_gives_the_tables_checksum(tmp_path):
    folder = shutil.copytree(STORED / 'cache', tmp_path / 'cache')
    before = sorted(folder.rglob('manifest.json'))
    assert table(cache=True, bin=folder).build(6).loader.state_dict() == table().build(6).loader.state_dict()
    assert sorted(folder.rglob('manifest.json')) == before


def test_a_writers_parts_make_their_file(tmp_path):
    data = table()
    data.save(tmp_path / 'out.parquet', parts=shutil.copytree(STORED / 'parts', tmp_path / 'parts'))
    written = type(data)(data.transform, tmp_path / 'out.parquet')
    assert [list(tags) for tags in written.tags] == [['P'] * len(ids) for ids in data.ids]
