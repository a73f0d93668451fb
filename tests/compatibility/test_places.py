"""What later releases tell of a sentence, they also tell from a cache that the first one built."""

import shutil

import pytest

from bucketdata import Dataset
from tests.compatibility.test_stored import STORED, TRANSFORMS


@pytest.mark.parametrize('name', TRANSFORMS)
def test_a_cache_of_format_1_gives_meta_lines_and_documents(name, tmp_path):
    folder = shutil.copytree(STORED / 'cache', tmp_path / 'cache')
    before = sorted(folder.rglob('manifest.json'))
    cached, fresh = (
        [
            (sentence.meta, sentence.line, sentence.document)
            for sentence in Dataset(TRANSFORMS[name](), STORED / name, **mode)
        ]
        for mode in ({'cache': True, 'bin': folder}, {})
    )
    assert cached == fresh and cached[0][1:] == (1, 0) and sorted(folder.rglob('manifest.json')) == before
