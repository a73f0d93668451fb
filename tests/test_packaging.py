"""An installed copy, run from another folder, with nothing but the required dependencies."""

import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT, write
from tests.test_docs import copy_samples, examples_of


def required_by(name, found):
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        if requirement.name not in found and (not requirement.marker or requirement.marker.evaluate({'extra': ''})):
            found.add(requirement.name)
            required_by(requirement.name, found)
    return found


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True, timeout=250)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize('route', ['wheel', 'git'])
def test_an_install_runs_the_main_job_and_the_command_line(route, tmp_path):
    source, env, pip = tmp_path / 'source', tmp_path / 'env', [sys.executable, '-m', 'pip']
    shutil.copytree(ROOT / 'bucketdata', source / 'bucketdata', ignore=shutil.ignore_patterns('__pycache__'))
    for name in ('pyproject.toml', 'README.md', 'LICENSE'):
        shutil.copy(ROOT / name, source)
    if route == 'wheel':
        run(*pip, 'wheel', '--no-deps', '-w', tmp_path, source, cwd=tmp_path)
    else:
        git = ['git', '-c', 'user.name=test', '-c', 'user.email=test@example.invalid']
        for command in (['init'], ['add', '.'], ['commit', '-m', 'test']):
            run(*git, *command, cwd=source)
    run(sys.executable, '-m', 'venv', '--without-pip', env, cwd=tmp_path)
    target = next(tmp_path.glob('*.whl')) if route == 'wheel' else f'git+file://{source}'
    run(*pip, '--python', env / 'bin/python', 'install', '--no-deps', target, cwd=tmp_path)

    # Links to the installed dependencies, since torch takes a minute to install again.
    site, own_site = next(env.glob('lib/*/site-packages')), Path(sysconfig.get_path('purelib'))
    for name in required_by('bucketdata', set()):
        for top in {file.parts[0] for file in importlib.metadata.files(name)} - {'..', '__pycache__'}:
            if not (site / top).exists():
                (site / top).symlink_to(own_site / top)
    assert (site / 'bucketdata/py.typed').exists()

    copy_samples(tmp_path)
    example, shown = examples_of(ROOT / 'README.md')[0]
    extras = """
import bucketdata
for needs_extra in (lambda: bucketdata.Tree.totree(['a']), lambda: bucketdata.TransformerTokenizer('x')):
    try:
        needs_extra()
    except ImportError as error:
        print(error)
"""
    output = run(env / 'bin/python', write(tmp_path / 'main.py', example + extras), cwd=tmp_path)
    assert output.startswith(shown)
    assert re.findall(r'pip install (\w+)', output) == ['nltk', 'transformers']
    assert '300 sentences' in run(env / 'bin/bucketdata', 'stats', 'train.conllu', cwd=tmp_path)
