"""Every Python block of the README, the docs and the docstrings runs. A page's blocks share one namespace."""

import doctest
import importlib
import pkgutil
import re
import shutil
import sys
import types

import pytest

import bucketdata
from tests.helpers import ROOT, SAMPLE

PAGES = [ROOT / 'README.md', ROOT / 'CONTRIBUTING.md', *sorted((ROOT / 'docs').glob('*.md'))]


def blocks_of(page):
    return re.findall(r'^```python\n(.*?)^```', page.read_text(encoding='utf-8'), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize('page', list(filter(blocks_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ('train.conllu', 'dev.conllu'):
        shutil.copy(SAMPLE.with_name(name), name)
    # A real module, since torch's compiler imports the one that a function is from.
    monkeypatch.setitem(sys.modules, 'page', module := types.ModuleType('page'))
    for number, block in enumerate(blocks_of(page), 1):
        exec(compile(block, f'{page.name}, block {number}', 'exec'), vars(module))


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r'\]\((?!https?:)([^)#]+)', page.read_text(encoding='utf-8')):
            assert (page.parent / target).exists(), f'{page.name}: {target}'
    assert all(page.name in PAGES[0].read_text(encoding='utf-8') for page in PAGES[1:])


def test_the_reference_names_everything_public():
    reference = (ROOT / 'docs/api.md').read_text(encoding='utf-8')
    assert [name for name in bucketdata.__all__ if f'`{name}' not in reference] == []


def test_docstring_examples_hold():
    names = [module.name for module in pkgutil.walk_packages(bucketdata.__path__, 'bucketdata.')]
    results = [doctest.testmod(importlib.import_module(name)) for name in names if '__main__' not in name]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)
