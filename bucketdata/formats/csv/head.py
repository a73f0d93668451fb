"""What a CSV file's first rows say: its separator, its header and the names of its columns."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from bucketdata.formats.csv.rows import Dialect, Row
from bucketdata.support.checks import shorten

# In the order in which they win a tie, since prose is full of commas and has no tabs.
_SEPARATORS = '\t,;|'
_MOST_TITLE_ROWS = 10
_ROWS_LOOKED_AT = 200


class Reading(NamedTuple):
    """What the first rows look like under one separator.

    The header has `n_keys` of the transform's keys, and `agreement` is the share of rows that have `width` cells.
    """

    sep: str
    header: Row | None
    n_keys: int
    width: int
    agreement: float


def best_reading(head: bytes, sep: str | None, quoting: bool, keys: Sequence[int | str], least_width: int) -> Reading:
    def fit(reading: Reading) -> tuple[float, ...]:
        is_table = reading.agreement > 0.5 and reading.width > 1
        return reading.n_keys, reading.width >= least_width, is_table, reading.agreement

    names = {_folded(key) for key in keys if isinstance(key, str)}
    readings = [_reading(head, Dialect(each, quoting), names) for each in sep or _SEPARATORS]
    best, *rivals = (reading for reading in readings if fit(reading) == max(map(fit, readings)))
    if rivals and best.sep != '\t' and best.width > 1 and not best.n_keys:
        raise ValueError(f'both {best.sep!r} and {rivals[0].sep!r} could separate the columns. Pass sep=.')
    return best


def column_names(cells: Sequence[str], keys: Sequence[int | str], required: Sequence[int | str]) -> list[str]:
    """The header's cells, spelled as the keys where they match those in any letter case."""
    respelled = {_folded(key): key for key in keys if isinstance(key, str) and key not in cells}
    names = [cell if cell in keys else respelled.get(_folded(cell), cell) for cell in cells]
    for key in (key for key in keys if isinstance(key, str)):
        problem = f'the header must name the column {key!r} once, and has {shorten(", ".join(cells), 300)}.'
        if names.count(key) > 1:
            raise ValueError(f'{problem} Rename the others.')
        if key in required and key not in names:
            remedy = 'Correct the key.' if cells[1:] else 'Correct the key, or pass sep=.'
            raise ValueError(f'{problem} {remedy} Without a header, make the keys positions, and pass header=False.')
    # A column without a name of its own is called by its position, unless another column has that name.
    by_position = [f'<{n}>' if str(n) in names else str(n) for n in range(len(names))]
    return [name if name and names.count(name) == 1 else by_position[n] for n, name in enumerate(names)]


def _reading(head: bytes, dialect: Dialect, keys: set[str]) -> Reading:
    rows = list(islice(dialect.rows(head), _ROWS_LOOKED_AT))
    found = [len(keys.intersection(map(_folded, row.cells))) for row in rows[:_MOST_TITLE_ROWS]]
    n_keys = max(found, default=0)
    first = found.index(n_keys) if found else 0
    # A title has fewer cells than the header below it. So a row with only some of the keys is data, if one above it is
    # just as full.
    if n_keys < len(keys) and any(_n_filled(row) >= _n_filled(rows[first]) for row in rows[:first]):
        n_keys = 0
    if n_keys:
        rows = rows[first:]
        width = len(rows[0].cells)
    else:
        widths = Counter(len(row.cells) for row in rows if row.cells)
        width = max(widths, key=widths.__getitem__, default=1)
    fitting = [row for row in rows if len(row.cells) == width]
    return Reading(dialect.sep, next(iter(fitting), None), n_keys, width, len(fitting) / max(len(rows), 1))


def _n_filled(row: Row) -> int:
    return sum(bool(cell.strip()) for cell in row.cells)


def _folded(name: str) -> str:
    return name.strip(' "').casefold()
