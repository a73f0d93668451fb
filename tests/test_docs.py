"""Every Python block of the README, the docs and the docstrings runs. A page's blocks share one namespace.

`make docs` checks the links.
"""

import doctest
import importlib
import pkgutil
import re
import shutil
import sys
import types

import pytest
import torch

import bucketdata
from bucketdata import CoNLL, Dataset, Field
from docs import conf, picture, reference
from tests.helpers import ROOT, SAMPLE, with_vocabs

PAGES = [ROOT / 'README.md', ROOT / 'CONTRIBUTING.md', *sorted((ROOT / 'docs').glob('*.md'))]


def examples_of(page):
    """Each Python block, and the text block that follows it at once, or ''."""
    pattern = r'^```python\n((?:(?!```).*\n)*)```\n(?:\n```text\n((?:(?!```).*\n)*)```)?'
    return re.findall(pattern, page.read_text(encoding='utf-8'), re.MULTILINE)


def copy_samples(folder):
    """The sample treebank, where a clone has it and under its bare names."""
    shutil.copytree(SAMPLE.parent, folder / SAMPLE.parent.relative_to(ROOT), ignore=shutil.ignore_patterns('.*'))
    for name in ('train.conllu', 'dev.conllu'):
        shutil.copy(SAMPLE.with_name(name), folder)


# tests/cluster runs the scripts of the other page.
RUN_HERE = [page for page in PAGES if examples_of(page) and page.name != 'cluster.md']


@pytest.mark.parametrize('page', RUN_HERE, ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    copy_samples(tmp_path)
    # A real module, since torch's compiler imports the one that a function is from.
    monkeypatch.setitem(sys.modules, 'page', module := types.ModuleType('page'))
    for number, (block, shown) in enumerate(examples_of(page), 1):
        exec(compile(block, f'{page.name}, block {number}', 'exec'), vars(module))
        printed = capsys.readouterr().out
        if shown:
            assert printed.expandtabs().rstrip() == shown.expandtabs().rstrip(), f'block {number}'


def test_every_output_that_is_shown_follows_its_code():
    for page in PAGES:
        assert page.read_text(encoding='utf-8').count('```text') == sum(bool(shown) for _, shown in examples_of(page))


def test_every_page_is_in_one_group_of_the_readme():
    readme, *others = PAGES
    groups = conf.page_groups(readme.read_text(encoding='utf-8'))
    assert list(groups) == ['Learn', 'Do', 'Look up']
    assert sorted(ROOT / f'{page}.md' for pages in groups.values() for page in pages) == sorted(others)


def test_the_reference_is_up_to_date_and_names_everything_public():
    assert sorted(' '.join(reference.SECTIONS.values()).split()) == sorted(reference.PUBLIC)
    assert reference.PAGE.read_text(encoding='utf-8') == reference.page(), 'Run make docs.'


def test_the_picture_shows_each_sentence_at_its_length(tmp_path):
    data = with_vocabs(Dataset(CoNLL(FORM=Field('words', pad='<pad>')), SAMPLE).select(range(24)))
    for options in picture.WAYS.values():
        cells = torch.cat([picture.sentences_by_cell(batch).flatten() for batch in data.build(60, **options).loader])
        assert cells[cells >= 0].bincount().tolist() == data.sizes
    picture.draw(tmp_path / 'picture.png')
    assert (tmp_path / 'picture.png').read_bytes().startswith(b'\x89PNG')


def test_docstring_examples_hold():
    names = [module.name for module in pkgutil.walk_packages(bucketdata.__path__, 'bucketdata.')]
    results = [doctest.testmod(importlib.import_module(name)) for name in names if '__main__' not in name]
    assert sum(result.failed for result in results) == 0 < sum(result.attempted for result in results)
