"""A sentence's comments, such as `# genre = news`, as columns of their own."""

import re
from functools import cache
from typing import Any

from bucketdata.arrays.interned import TextColumn
from bucketdata.formats.conll.lines import Entry, Lines
from bucketdata.sources.chunk import Chunk
from bucketdata.support.checks import shorten

# They say where a sentence is and what its text was, so no model predicts them.
STRUCTURAL = ('sent_id', 'text', 'newdoc', 'newdoc id', 'newpar', 'newpar id')


def comment_in(key: str) -> str | None:
    """The comment that a slot's key names, if it names one."""
    return key[1:].strip() if key.startswith('#') else None


def comment_column(chunk: Chunk, name: str) -> TextColumn:
    """Each sentence's value. That is `_` without such a comment, and empty for one without `=`."""
    values = ['_'] * len(chunk)
    for match in re.finditer(_pattern(name).pattern.encode(), chunk.text[:], re.MULTILINE):
        row = int(chunk.stops.searchsorted(match.start(), 'right'))
        if row < len(chunk) and chunk.starts[row] <= match.start():
            values[row] = (match[1] or b'').decode()
    return TextColumn.of_cells(values)


def comment_value(lines: Lines, name: str) -> str:
    found = _found(lines, name)
    return found[-1][1] if found else '_'


def set_comment(lines: Lines, name: str, value: Any) -> None:
    """`_` or `None` removes it."""
    text = '_' if value is None else str(value)
    if not isinstance(value, str | int | float | None) or text != text.strip(' \t') or '\n' in text or '\r' in text:
        raise ValueError(f'a comment needs one value on one line, without spaces around it, found {shorten(text)}.')
    if text == comment_value(lines, name):
        return
    found = _found(lines, name)
    comment = f'# {name} = {text}' if text else f'# {name}'
    if text == '_':
        lines.remove(entry for entry, _ in found)
    elif found:
        found[-1][0].cells = [comment]
    else:
        lines.add_comment(comment)


def _found(lines: Lines, name: str) -> list[tuple[Entry, str]]:
    matches = ((entry, _pattern(name).match(entry.cells[0])) for entry in lines.entries if entry.is_comment)
    return [(entry, match[1] or '') for entry, match in matches if match]


@cache
def _pattern(name: str) -> re.Pattern[str]:
    return re.compile(rf'^#+[ \t]*{re.escape(name)}(?:[ \t]*=[ \t]*(.*[^ \t\r\n])?)?[ \t\r]*$')
