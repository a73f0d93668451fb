"""Where pickles of earlier releases find the modules that have moved since."""

import sys
from importlib import import_module

_MOVED = {
    'fields.encoder': 'fields.encoder.field',
    'fields.tokenizer': 'fields.encoder.tokenizer',
    'formats.brackets': 'formats.tree.format',
    'formats.cells': 'transforms.cells',
    'formats.chunk': 'sources.chunk',
    'formats.chunk_transform': 'transforms.chunk_transform',
    'formats.columns': 'formats.columns.transform',
    'formats.conll': 'formats.conll.transform',
    'formats.constituents': 'formats.tree.constituents',
    'formats.dependencies': 'formats.conll.dependencies',
    'formats.format': 'sources.format',
    'formats.jsonl': 'formats.jsonl.format',
    'formats.sentence': 'transforms.sentence',
    'formats.transform': 'transforms.transform',
    'formats.tree': 'formats.tree.transform',
    'formats.views': 'transforms.cells',
    'writing': 'writing.writer',
}

for _old, _new in _MOVED.items():
    _module = import_module(f'bucketdata.{_new}')
    # A module that has become a folder keeps its classes' names there.
    _stand_in = sys.modules.setdefault(f'bucketdata.{_old}', _module)
    vars(_stand_in).update({name: value for name, value in vars(_module).items() if isinstance(value, type)})
