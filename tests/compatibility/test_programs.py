"""The programs in programs.py give what they gave under the first release, and open what they stored then."""

import ast
import json
import pickle
import shutil
import sys

import dill
import pytest

from tests.compatibility.programs import CASES, CUSTOM_CASES, MORE, built, contents, plans, served
from tests.compatibility.test_api import surface

CONTENTS, PLANS = (json.loads((MORE / name).read_bytes()) for name in ('contents.json', 'plans.json'))
SAME_BYTECODE = sys.version_info[:2] == (3, 11)


@pytest.mark.parametrize('case', CASES | CUSTOM_CASES)
def test_a_stored_cache_is_a_hit(case, tmp_path):
    folder = shutil.copytree(MORE / 'cache', tmp_path / 'cache')
    before = sorted(folder.rglob('manifest.json'))
    assert contents(built(case, cache=True, bin=folder)) == contents(built(case)) == CONTENTS[case]
    if case in CASES or SAME_BYTECODE:
        assert sorted(folder.rglob('manifest.json')) == before


@pytest.mark.parametrize('case', CASES | CUSTOM_CASES)
def test_a_pickled_transform_gives_the_same_ids(case):
    transform = pickle.loads((MORE / 'transforms.pickle').read_bytes())[case]
    assert hasattr(transform.flattened_fields[0], 'vocab')
    assert contents(built(case, transform)) == CONTENTS[case]


@pytest.mark.skipif(not SAME_BYTECODE, reason='dill stores the bytecode of Python 3.11')
def test_a_subclass_with_a_lambda_saved_by_dill_gives_the_same_ids():
    assert contents(built('parser', dill.loads((MORE / 'transform.dill').read_bytes()))) == CONTENTS['dill']


@pytest.mark.parametrize('name', PLANS)
def test_plans_are_the_same_batch_for_batch_and_their_states_go_on(name):
    saved, loader, resumed = PLANS[name], plans()[name], plans()[name]
    assert [served(loader), served(loader)] == saved['epochs']
    resumed.load_state_dict(saved['state'])
    assert resumed.state_dict() == saved['state']
    assert served(resumed) == saved['epochs'][0][1:]


def parameters_by_name(lines):
    """For each name, its positional parameters and the set of its keyword-only ones."""
    found = {}
    for line in lines:
        name, bracket, rest = line.replace('<factory>', '...').partition('(')
        arguments = ast.parse(f'def f({rest if bracket else ")"}: ...').body[0].args
        keywords = {
            (keyword.arg, default and ast.unparse(default))
            for keyword, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        }
        arguments.kwonlyargs, arguments.kw_defaults = [], []
        found[name] = ast.unparse(arguments), keywords
    return found


@pytest.mark.parametrize('record', [MORE / 'api.txt', MORE.parent.with_name('format_2') / 'more/api.txt'])
def test_signatures_have_gained_only_keywords_with_defaults(record):
    today = parameters_by_name(surface())
    for name, (positional, keywords) in parameters_by_name(record.read_text().splitlines()).items():
        assert today[name][0] == positional and today[name][1] >= keywords, name
        assert all(default for _, default in today[name][1] - keywords), name
