"""Single attributes of FEATS and MISC, such as `FEATS.Case`, as columns of their own."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from bucketdata.arrays.interned import TextColumn
from bucketdata.formats.conll.lines import MISC, Entry
from bucketdata.formats.lines.line import cell_text

_KEY = re.compile(r'(FEATS|MISC)\.([^\s=|]+)')


def attribute_in(key: str) -> tuple[str, str] | None:
    """The column and the attribute that a slot's key names, if it names one."""
    match = _KEY.fullmatch(key)
    return match and ('FEATS' if match[1] == 'FEATS' else MISC, match[2])


def value_in(cell: str, name: str) -> str:
    prefix = f'{name}='
    return next((item[len(prefix) :] for item in cell.split('|') if item.startswith(prefix)), '_')


def attribute_column(whole: TextColumn, name: str) -> TextColumn:
    values = TextColumn.of_tokens([value_in(cell, name) for cell in whole.types.tolist()], [])
    return replace(whole, ids=values.ids.take(whole.ids), types=values.types)


def set_attribute(entry: Entry, column: str, name: str, value: Any) -> None:
    """`_` removes it. A new feature takes its place in UD's order, and a new item of MISC comes last."""
    if value == value_in(entry[column], name):
        return
    text = cell_text(value, name, '|\t\n\r')
    if text != text.strip() or (column == 'FEATS' and (' ' in text or '=' in text)):
        raise ValueError(f'{text!r} cannot be a value of {name}. Give the value alone, without spaces around it.')
    items = _items(entry[column])
    places = [place for place, item in enumerate(items) if item.startswith(f'{name}=')]
    items = [item for place, item in enumerate(items) if place not in places]
    if text != '_':
        items.insert(places[0] if places else len(items), f'{name}={text}')
    if column == 'FEATS' and not places:
        items.sort(key=str.lower)
    entry[column] = '|'.join(items) or '_'


def only_attributes(cell: str, is_kept: Callable[[str], bool]) -> str:
    return '|'.join(item for item in _items(cell) if is_kept(item.partition('=')[0])) or '_'


def _items(cell: str) -> list[str]:
    return [] if cell in ('_', '') else cell.split('|')
