"""Puts assigned values into the cells of token-a-line text, and refuses those that would not read back."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bucketdata.formats.lines.delimited import QUOTED_SEPARATORS, quoted, unquoted, with_breaks_shown
from bucketdata.formats.lines.grid import TRAILING
from bucketdata.sources.format import miscounted
from bucketdata.sources.limits import MAX_LINE_BYTES
from bucketdata.support.checks import shorten

_SPACED_CELL = re.compile(r'[^ \t]+')


class Line:
    """A line's cells and what stands between them. It is split as a grid of that `sep` and `width` splits it."""

    def __init__(self, text: str, sep: str, width: int = 0) -> None:
        self._sep = sep
        self._is_quoting = sep in QUOTED_SEPARATORS
        body = text.rstrip(TRAILING)
        if sep == '\t' and text.startswith(padded := body + '\t' * (width - 1 - body.count('\t'))):
            body = padded
        spans = self._spans(body, width)
        while len(spans) > max(width, 1) and spans[-1][0] == spans[-1][1]:
            spans.pop()
        stops = [0, *(stop for _, stop in spans)]
        self._gaps = [body[previous:start] for previous, (start, _) in zip(stops, spans, strict=False)]
        self._cells = [body[start:stop] for start, stop in spans]
        self._end = text[stops[-1] :]

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, position: int) -> str:
        return unquoted(self._cells[position]) if self._is_quoting else self._cells[position]

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))

    def __str__(self) -> str:
        """Raises `ValueError` if the reader would trim or refuse it."""
        body = ''.join(map(str.__add__, self._gaps, self._cells))
        checked_line(body.rstrip('\t'))
        return body + self._end

    def set(self, position: int, value: Any, column: str) -> None:
        """Replace a cell, or add one at the end."""
        if position == len(self):
            self._insert(position)
        elif isinstance(value, str) and value == with_breaks_shown(self[position]):
            return
        if value == ' ' and self._sep != ' ' and position == 0 < len(self) - 1:
            text = ' '
        else:
            text = cell_text(value, column, '\t\n\r' if self._is_quoting else f'{self._sep}\t\n\r')
        needs_quotes = self._sep in text or '"' in text or text != text.strip(' ')
        was_quoted = self._cells[position].startswith('"')
        self._cells[position] = quoted(text) if self._is_quoting and (needs_quotes or was_quoted) else text

    def splice(self, start: int, stop: int, values: Sequence[Any], column: str) -> None:
        """Replace a run of cells by any number of others."""
        del self._cells[start + len(values) : stop], self._gaps[start + len(values) : stop]
        for position, value in enumerate(values, start):
            if position >= stop:
                self._insert(position)
                self._cells[position] = '_'
            self.set(position, value, column)

    def _insert(self, position: int) -> None:
        self._cells.insert(position, '')
        self._gaps.insert(position, self._sep)

    def _spans(self, body: str, width: int) -> list[tuple[int, int]]:
        if self._sep == ' ':
            spans = [match.span() for match in _SPACED_CELL.finditer(body)]
            is_space_token = 0 < len(spans) == width - 1 and spans[0][0] == 2 and body[0] == ' '
            return [(0, 1), *spans] if is_space_token else spans
        spans = []
        start = 0
        stop = -1
        n_quotes = 0
        for part in body.split(self._sep):
            stop = stop + len(part) + 1
            n_quotes = n_quotes + part.count('"')
            if not self._is_quoting or n_quotes % 2 == 0 or stop == len(body):
                spans.append((start, stop))
                start = stop + 1
        return spans


def with_plain_cells(text: str, tokens: Sequence[int], sep: str, columns: Mapping[int, Any]) -> str | None:
    """The usual edit, many times faster than through `Line`: words or numbers replace cells that single `sep` part.

    `columns` has new values by position, for the lines of these `tokens`. The result is `None` for any other edit.
    """
    newline = '\r\n' if '\r' in text else '\n'
    texts = text.split(newline)
    has_mixed_ends = newline != '\n' and len(texts) != text.count('\n') + 1
    if has_mixed_ends or (sep == ' ' and ('\t' in text or '  ' in text or '\n ' in f'\n{text}')):
        return None
    for position, values in columns.items():
        if (
            type(values) is not list
            or len(values) != len(tokens)
            or not (kinds := set(map(type, values))) <= {str, int}
        ):
            return None
        values = list(map(str, values)) if int in kinds else values
        if ' '.join(values).split() != values:
            return None
        try:
            for number, value in zip(tokens, values, strict=True):
                cells = texts[number].split(sep)
                if not cells[-1] or cells[-1][-1] in TRAILING:
                    return None
                cells[position] = value
                texts[number] = sep.join(cells)
        except IndexError:
            return None
    text = newline.join(texts)
    return text if 4 * len(text) <= MAX_LINE_BYTES else None


def cell_text(value: Any, column: str, forbidden: str = '\t\n\r') -> str:
    """A value as a cell, or `ValueError` if it would not read back."""
    text = '_' if value is None else str(value)
    if isinstance(value, list | tuple | dict | bytes):
        raise ValueError(
            f'column {column} needs one value for each token, as a string or a number, found {shorten(text)}.'
        )
    if not text.strip(' ') or any(character in text for character in forbidden):
        raise ValueError(f'{shorten(text)} in column {column} is empty, or holds a separator or a line break.')
    return text


def checked_line(line: str) -> str:
    """An edited line, or `ValueError` if the reader would trim or refuse it."""
    if line != line.rstrip(TRAILING):
        raise ValueError(f'{shorten(line)} ends in a space, which would not read back.')
    if len(line.encode()) > MAX_LINE_BYTES:
        raise ValueError(f'{shorten(line)} exceeds {MAX_LINE_BYTES >> 20} MiB, and would not read back.')
    return line


def token_values(values: Any, length: int) -> list[Any]:
    """An assigned value as a list with an item for each token."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise ValueError(f'it needs a sequence of {length} values, found {values!r}.')
    items = list(values)
    if len(items) != length:
        raise ValueError(f'it {miscounted(len(items), length)}')
    return items


def column_texts(values: Any, length: int, column: str, forbidden: str = '\t\n\r') -> list[str]:
    """An assigned value as a column of cells."""
    return [cell_text(value, column, forbidden) for value in token_values(values, length)]


def chart_rows(values: Any, length: int) -> list[list[Any]]:
    """An assigned value as the varying cells of each token."""
    rows = token_values(values, length)
    if not all(isinstance(row, list) for row in rows) or len(set(map(len, rows))) > 1:
        raise ValueError(f'rest needs a list for each token, all equally long, found {shorten(repr(values))}.')
    return rows
