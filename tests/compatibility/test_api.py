"""api.txt records what was promised. Add to it with `python -m tests.compatibility.test_api`."""

import inspect
from functools import cached_property
from pathlib import Path

import bucketdata
from bucketdata.loading.profiling import LoaderProfile
from bucketdata.pipeline.pipeline import PipelineBenchmark
from bucketdata.trainer import BucketTrainer
from bucketdata.writing.writer import Writer

RECORD = Path(__file__).with_name('api.txt')
# Public, but not exported.
OTHERS = [LoaderProfile, PipelineBenchmark, Writer, BucketTrainer]
# Users get these from the library, so their constructors are no promise.
MADE_BY_US = [Writer, bucketdata.Encoding, bucketdata.Packing]
PROTOCOLS = {'__call__', '__contains__', '__enter__', '__getitem__', '__iter__', '__len__', '__next__'}


def signature(function):
    full = inspect.signature(function)
    parameters = [parameter.replace(annotation=full.empty) for parameter in full.parameters.values()]
    return str(inspect.Signature([parameter for parameter in parameters if parameter.name != 'self']))


def own_members(kind):
    owners = [owner for owner in kind.__mro__ if owner.__module__.startswith('bucketdata')]
    return sorted({name for owner in owners for name in vars(owner) if not name.startswith('_') or name in PROTOCOLS})


def surface():
    lines = []
    for thing in [*(getattr(bucketdata, name) for name in bucketdata.__all__), *OTHERS]:
        name = thing.__name__
        if inspect.isclass(thing) and issubclass(thing, Exception):
            lines.append(f'{name} < {", ".join(base.__name__ for base in thing.__bases__)}')
            continue
        is_made_by_init = inspect.isclass(thing) and not issubclass(thing, tuple)
        if thing not in MADE_BY_US:
            lines.append(name + signature(thing.__init__ if is_made_by_init else thing))
        for member in own_members(thing) if inspect.isclass(thing) else ():
            value = getattr(thing, member)
            lines.append(f'{name}.{member}{signature(value) if callable(value) else ""}')
        if hasattr(thing, '_source'):
            lines.append(f'{name} reader options{signature(thing._source)}')
    return lines


def test_the_public_surface_is_the_recorded_one():
    assert surface() == RECORD.read_text().splitlines()


def test_public_names_have_docstrings():
    things = {name: getattr(bucketdata, name) for name in bucketdata.__all__}
    for name, kind in [(name, kind) for name, kind in things.items() if inspect.isclass(kind)]:
        things |= {f'{name}.{member}': getattr(kind, member) for member in own_members(kind) if member not in PROTOCOLS}
    documentable = {n: t for n, t in things.items() if callable(t) or isinstance(t, property | cached_property)}
    assert [name for name, thing in documentable.items() if not inspect.getdoc(thing)] == []


if __name__ == '__main__':
    RECORD.write_text('\n'.join(surface()) + '\n')
