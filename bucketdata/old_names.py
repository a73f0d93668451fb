"""Where pickles of earlier releases find the modules that have moved since."""

import sys
from importlib import import_module
from types import ModuleType

_MOVED = {
    'fields.encoder': ['fields.encoder.field'],
    'fields.tokenizer': ['fields.encoder.tokenizer'],
    'formats.cells': ['transforms.cells'],
    'formats.chunk': ['sources.chunk'],
    'formats.chunk_transform': ['transforms.chunk_transform', 'transforms.keyed', 'formats.custom'],
    'formats.columns': ['formats.columns.transform'],
    'formats.conll': ['formats.conll.transform'],
    'formats.constituents': ['formats.tree.constituents'],
    'formats.brackets': ['formats.tree.format'],
    'formats.dependencies': ['formats.conll.dependencies', 'formats.conll.charts'],
    'formats.format': ['sources.format'],
    'formats.jsonl': ['formats.jsonl.format'],
    'formats.sentence': ['transforms.sentence'],
    'formats.text': ['formats.text.transform', 'formats.text.format'],
    'formats.transform': ['transforms.transform'],
    'formats.tree': ['formats.tree.transform', 'formats.tree.format', 'formats.tree.constituents'],
    'formats.views': ['transforms.cells'],
    'writing': ['writing.writer'],
}

for _old, _new_modules in _MOVED.items():
    for _new in _new_modules:
        _names = vars(import_module(f'bucketdata.{_new}'))
        # A module that has become a folder gets the names itself.
        _module = sys.modules.setdefault(f'bucketdata.{_old}', ModuleType(f'bucketdata.{_old}'))
        vars(_module).update({name: value for name, value in _names.items() if callable(value)})
