"""Reads the rows of CSV with the standard library, and finds where each lies in the text."""

import csv
import io
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from bucketdata.formats.lines.delimited import quoted
from bucketdata.sources.limits import MAX_SENTENCE_BYTES

# How bytes that are not UTF-8 pass through, so that only their own row is at fault.
_UNDECODED = 'surrogateescape'


class Row(NamedTuple):
    """A row is `text[start:stop]`, without its line end. It has no `cells` if there is an `error`."""

    start: int
    stop: int
    cells: list[str]
    error: str | None = None


class Dialect(NamedTuple):
    sep: str
    quoting: bool
    # Whether spaces follow each separator, as people type them.
    is_spaced: bool = False

    def rows(self, text: bytes) -> Iterator[Row]:
        """The rows that are not blank. One empty cell in quotes is a row. After an error, the next line is read."""
        # The csv module's limit is too low for a long text. It holds for the whole process, so it is only ever raised.
        csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_SENTENCE_BYTES))
        bounds = [0, *accumulate(map(len, text.splitlines(keepends=True)))]
        reader = csv.reader(
            io.StringIO(text.decode(errors=_UNDECODED), newline=''),
            delimiter=self.sep,
            quoting=csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            skipinitialspace=self.is_spaced,
            strict=True,
        )
        start = 0
        while reader.line_num < len(bounds) - 1:
            try:
                for cells in reader:
                    stop = bounds[reader.line_num]
                    if cells and (cells[0].strip() or any(map(str.strip, cells)) or cells == ['']):
                        yield Row(start, stop - _size_of_end(text, stop), cells)
                    start = stop
            except csv.Error as error:
                stop = bounds[reader.line_num]
                yield Row(start, stop - _size_of_end(text, stop), [], str(error))
                start = stop

    def row_after(self, text: bytes, size: int) -> int | None:
        """Where the first row starts after `size` bytes, found by counting quotes.

        That works only if every quote encloses a cell. Otherwise this gives `None`.
        """
        data = np.frombuffer(b'\n' + text + b'\n', np.uint8)
        quotes = np.flatnonzero(data == ord('"')) if self.quoting else np.zeros(0, np.int64)
        neighbours = np.concatenate([data[quotes[::2] - 1], data[quotes[1::2] + 1]])
        if not self.sep.isascii() or not np.isin(neighbours, list(f'"\r\n{self.sep}'.encode())).all():
            return None
        feeds = np.flatnonzero(data[size:-1] == ord('\n')) + size
        return next(iter(feeds[quotes.searchsorted(feeds) % 2 == 0].tolist()), None)

    def cells(self, text: str) -> list[str]:
        """The cells of one sound row."""
        return next((row.cells for row in self.rows(text.encode())), [])

    def written_cells(self, text: str) -> list[str]:
        """The cells of one sound row as they are written, with their quotes. Joined by `sep`, they are the row."""
        cells: list[str] = []
        is_open = False
        for part in text.split(self.sep):
            if is_open:
                cells[-1] += self.sep + part
            else:
                cells.append(part)
            if is_open or self.is_quoted(part):
                is_open ^= part.count('"') % 2 == 1
        return cells

    def is_quoted(self, written: str) -> bool:
        return self.quoting and (written.lstrip(' ') if self.is_spaced else written).startswith('"')

    def written(self, cell: str, like: str = '') -> str:
        """A cell as it must be written. It keeps the quotes and the spacing of the one that it replaces."""
        indent = like[: len(like) - len(like.lstrip(' '))] if self.is_spaced else ''
        is_odd = any(character in cell for character in f'{self.sep}\r\n') or (self.is_spaced and cell.startswith(' '))
        if is_odd and not self.quoting:
            raise ValueError('with quoting=False, a cell cannot hold the separator or a line break.')
        if is_odd or self.is_quoted(like) or (self.quoting and '"' in cell):
            return indent + quoted(cell)
        return indent + cell


def _size_of_end(text: bytes, stop: int) -> int:
    """The size of the line end before `stop`. A file's last line may have none."""
    return 2 if text[stop - 2 : stop] == b'\r\n' else int(text[stop - 1] in b'\r\n')
