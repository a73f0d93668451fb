"""The package's modules keep out of each other's private state. import-linter checks that there is no import circle."""

import ast

import pytest

from tests.helpers import ROOT

MODULES = sorted((ROOT / 'bucketdata').rglob('*.py'))
# Members of torch's tensors, loader and process group, of pathos's pool, of named tuples, of os and of a config.
FOREIGN = {'_get_default_store', '_iterator', '_shutdown_workers', '_persistent_workers', '_shutdown', '_version'}
FOREIGN |= {'_pool', '_inqueue', '_outqueue', '_rlock', '_wlock', '_ProcessPool', '_make', '_replace', '_exit'}
FOREIGN |= {'_attn_implementation'}


def is_private(name):
    return isinstance(name, str) and name.startswith('_') and not name.startswith('__') and name != '_'


def intrusions(source):
    """The private names that a module takes from other objects or modules, but does not define itself."""
    nodes = list(ast.walk(ast.parse(source)))
    own, used = set(), set()
    for node in nodes:
        match node:
            case (
                ast.FunctionDef(name)
                | ast.AnnAssign(ast.Name(name))
                | ast.Attribute(ast.Name('self'), name, ast.Store())
            ):
                own.add(name)
            case ast.Attribute(ast.Name('self' | 'cls') | ast.Call(ast.Name('super')), _):
                pass
            case (
                ast.Attribute(_, name) | ast.alias(name) | ast.Subscript(ast.Call(ast.Name('vars')), ast.Constant(name))
            ):
                used.add(name)
            case ast.Call(ast.Name('hasattr' | 'getattr' | 'setattr'), [_, ast.Constant(name), *_]):
                used.add(name)
    return set(filter(is_private, used - own - FOREIGN))


@pytest.mark.parametrize('path', MODULES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_module_touches_only_its_own_private_members(path):
    assert intrusions(path.read_text(encoding='utf-8')) == set()


def test_an_intrusion_is_found():
    source = 'from a import _b\nx._c = self._d\nhasattr(x, "_e")\nvars(x)["_f"]\nself._g = y._g'
    assert intrusions(source) == {'_b', '_c', '_e', '_f'}
