"""The columns that a chunk gains beside the file's own: comments, attributes, spaces, and heads as positions."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from bucketdata.arrays.interned import TextColumn, with_cells
from bucketdata.arrays.ragged import Array, sum_rows
from bucketdata.arrays.strings import Strings
from bucketdata.errors import LineError
from bucketdata.fields.kind import NO_SPACE, SPACE, SPACES
from bucketdata.formats.conll import empty_nodes, surface
from bucketdata.formats.conll.attributes import attribute_column, attribute_in, value_in
from bucketdata.formats.conll.comments import comment_column, comment_in
from bucketdata.formats.conll.lines import DEPS, MISC, Lines
from bucketdata.sources.chunk import Chunk


def made_from(key: str) -> str | None:
    """The file's column from which a slot's is made."""
    return MISC if key == SPACES else (attribute := attribute_in(key)) and attribute[0]


def is_made(key: str) -> bool:
    return made_from(key) is not None or bool(comment_in(key))


def with_made_columns(
    chunk: Chunk, keys: Collection[str], has_empty_nodes: bool, irregular: Array, lines_of: Callable[[str], Lines]
) -> Chunk:
    """Only the `irregular` rows, which have a range or an empty node, are read line by line."""
    for key in keys:
        if attribute := attribute_in(key):
            chunk.columns[key] = attribute_column(chunk.columns[attribute[0]], attribute[1])
        elif name := comment_in(key):
            chunk.columns[key] = comment_column(chunk, name)
        else:
            chunk.columns[key] = _spaces(chunk)
    if has_empty_nodes and DEPS in chunk.columns:
        irregular = np.union1d(irregular, _with_empty_heads(chunk.columns[DEPS]))
    cells: dict[str, dict[int, Sequence[str]]] = {}
    faults = {}
    for row in irregular.tolist() if has_empty_nodes or SPACES in keys else ():
        lines = lines_of(chunk.sentence_text(row))
        try:
            new = empty_nodes.with_positions(lines) if has_empty_nodes else {}
            new |= {SPACES: surface.spaces_of(lines, has_empty_nodes)} if SPACES in keys else {}
        except LineError as error:
            faults[row] = error
            continue
        for name in new.keys() & chunk.columns.keys():
            cells.setdefault(name, {})[row] = new[name]
    chunk.columns |= {name: with_cells(chunk.columns[name], by_row) for name, by_row in cells.items()}
    return _without_faulty(chunk, faults)


def _spaces(chunk: Chunk) -> TextColumn:
    """What is right for the sentences without ranges and empty nodes."""
    misc = chunk.columns.get(MISC) or TextColumn.of_tokens(['_'] * int(chunk.lengths.sum()), chunk.lengths)
    is_joined = np.array([value_in(cell, 'SpaceAfter') == 'No' for cell in misc.types.tolist()], np.uint8)
    ids = np.roll(is_joined.take(misc.ids), 1)
    ids[misc.offsets[:-1]] = 0
    return replace(misc, ids=ids, types=Strings.of([SPACE, NO_SPACE]))


def _with_empty_heads(deps: TextColumn) -> Array:
    has_one = np.array([empty_nodes.EMPTY_HEAD.search(cell) is not None for cell in deps.types.tolist()], bool)
    return np.flatnonzero(sum_rows(has_one.take(deps.ids), deps.offsets))


def _without_faulty(chunk: Chunk, faults: dict[int, LineError]) -> Chunk:
    line = 0
    counted = 0
    for row, error in faults.items():
        line += chunk.text[counted : int(chunk.starts[row])].count(b'\n')
        counted = int(chunk.starts[row])
        chunk.faults.append((line + error.line, str(error)))
    chunk.n_faulty += len(faults)
    return chunk.without(faults)
