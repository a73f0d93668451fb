"""Writes the API reference from the docstrings: `python -m docs.reference`."""

import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import bucketdata
from bucketdata.loading.profiling import LoaderProfile
from bucketdata.pipeline.pipeline import PipelineBenchmark
from bucketdata.trainer import BucketTrainer
from bucketdata.writing.writer import Writer

PAGE = Path(__file__).with_name('api.md')
HEAD = """# API reference

<!-- `make docs` writes this page from the docstrings. Edit those. -->

Import these from `bucketdata`, and `BucketTrainer` from `bucketdata.trainer`. A class that is shown without a signature
is one that the library makes for you. In shapes, B counts a batch's sentences, L is their padded length, and T counts a
packed batch's tokens.

Whatever is left out or altered is reported as a warning of the `bucketdata` logger. A keyword that looks like a typo
gives a `UserWarning`. Progress bars appear for long work only, on a terminal or in a notebook, on rank 0.
"""
SECTIONS = {
    'Datasets and batches': 'Dataset Batch Packing Writer',
    'Fields and vocabularies': 'RawField Field SubwordField ChartField LabelField per_token Vocab Embedding',
    'Fields of your own': 'Derived CustomField Part',
    'Pretrained models': 'TransformerTokenizer Encoding SpanField AnswerField BucketTrainer',
    'Transforms': 'Transform Sentence CoNLL Columns Tree Text CSV JSONLines Arrow Segments',
    'Formats of your own': 'Format TableFormat FormatTransform Chunk TextColumn',
    'Loading': 'DataLoader Sampler kmeans collate_fn PrefetchGenerator PrefetchDataLoader BinaryDataset',
    'Mixtures and pipelines': 'Mixture Pipeline PipelineBenchmark EpochSchedule RepeatSchedule',
    'Ops': 'Filter LengthFilter SentenceOp BatchOp WordDropout Sometimes',
    'Profiling': 'profile_dataloader LoaderProfile find_optimal_num_workers optimize_dataloader',
    'Errors': 'BucketDataError FormatError CacheError StateError',
}
PUBLIC = {name: getattr(bucketdata, name) for name in bucketdata.__all__}
PUBLIC |= {kind.__name__: kind for kind in (BucketTrainer, LoaderProfile, PipelineBenchmark, Writer)}
_MADE_FOR_YOU = ('Encoding', 'LoaderProfile', 'Packing', 'PipelineBenchmark', 'Writer')
_WIDTH = 100


def signature(name: str, function: Any) -> str:
    """Without annotations, which say less than the docstrings do, and vary between versions of Python."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != 'self']
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    lines = [name]
    for word in re.split(r'(?<=,)(?= )', str(bare).replace('<factory>', '...')):
        if len(lines[-1] + word) > _WIDTH:
            lines.append('   ')
        lines[-1] += word
    return '```py\n' + '\n'.join(lines) + '\n```'


def prose(thing: Any) -> Iterator[str]:
    for paragraph in (inspect.getdoc(thing) or '').split('\n\n'):
        title, *entries = re.split(r'\n    (?=\S)', paragraph)
        if paragraph.startswith('>>>'):
            yield f'```pycon\n{paragraph}\n```'
        elif title.endswith(':') and entries:
            pairs = (' '.join(entry.split()).split(': ', 1) for entry in entries)
            yield 'Arguments:' if title == 'Args:' else title
            yield '\n'.join(f'- `{name}`: {text}' for name, text in pairs)
        else:
            yield paragraph


def own_members(kind: type) -> dict[str, Any]:
    """The members that have a docstring here, or in a base that has no entry of its own."""
    members: dict[str, Any] = {}
    for owner in kind.__mro__:
        if not owner.__module__.startswith('bucketdata') or (owner is not kind and owner in PUBLIC.values()):
            break
        members |= {name: getattr(kind, name) for name in vars(owner) if name[0] != '_' or name == '__call__'}
    described = (property, cached_property)
    return {
        name: each for name, each in members.items() if (callable(each) or isinstance(each, described)) and each.__doc__
    }


def entry(name: str) -> Iterator[str]:
    thing = PUBLIC[name]
    yield f'### {name}'
    if not inspect.isclass(thing):
        yield from (signature(name, thing), *prose(thing))
        return
    if name not in _MADE_FOR_YOU and inspect.isfunction(thing.__init__):
        yield signature(name, thing.__init__)
    elif issubclass(thing, tuple):
        yield signature(name, thing)
    yield from prose(thing)
    if name in _MADE_FOR_YOU and dataclasses.is_dataclass(thing):
        yield textwrap.fill(f'Attributes: {", ".join(f"`{each.name}`" for each in dataclasses.fields(thing))}.', 120)
    if issubclass(thing, Exception):
        yield f'Bases: {", ".join(f"`{base.__name__}`" for base in thing.__bases__)}.'
    elif base := next((each.__name__ for each in thing.__mro__[1:] if each in PUBLIC.values()), None):
        yield f'It also has the members of [`{base}`](#{base.lower()}).'
    # The trainer's methods are hooks for its base class to call.
    for member, value in {} if thing is BucketTrainer else own_members(thing).items():
        yield f'#### {name}.{member}'.replace('__', r'\_\_')
        if callable(value):
            yield signature(member, value)
        yield from prose(value)


def page() -> str:
    parts = [HEAD.strip()]
    links = {title: (f'[`{name}`](#{name.lower()})' for name in names.split()) for title, names in SECTIONS.items()}
    parts.append('\n'.join(f'- {title}: {", ".join(each)}' for title, each in links.items()))
    for title, names in SECTIONS.items():
        parts += [f'## {title}', *(part for name in names.split() for part in entry(name))]
    return '\n\n'.join(parts) + '\n'


if __name__ == '__main__':
    PAGE.write_text(page(), encoding='utf-8')
