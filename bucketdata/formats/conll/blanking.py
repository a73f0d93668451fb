"""A sentence without the annotation that a model neither read nor predicted."""

from collections.abc import Collection
from functools import partial

from bucketdata.formats.conll.attributes import attribute_in, only_attributes
from bucketdata.formats.conll.comments import STRUCTURAL, comment_in, set_comment
from bucketdata.formats.conll.empty_nodes import require_heads
from bucketdata.formats.conll.lines import DEPS, MISC, Lines
from bucketdata.formats.lines.grid import REST
from bucketdata.sources.format import Blanks

_ALWAYS = ('ID', 'FORM', 'MISC.SpaceAfter')


def blank(lines: Lines, blanks: Blanks, are_empty_nodes_tokens: bool) -> None:
    kept = {*_ALWAYS, *blanks.inputs, *blanks.assigned}
    hidden = set(blanks.targets) - kept
    # The graph of an input needs its empty nodes.
    if not are_empty_nodes_tokens and DEPS not in blanks.inputs:
        if DEPS in blanks.assigned:
            remedy = 'blank=True removes them. To predict their edges, read the file with empty_nodes=True.'
            require_heads(lines, remedy, lines.words(), nodes=())
        lines.remove(entry for entry in lines.entries if entry.is_empty_node)
    for name in filter(None, map(comment_in, hidden)):
        if name not in STRUCTURAL:
            set_comment(lines, name, None)
    for position, column in enumerate([*lines.columns, REST]):
        if column in ('ID', 'FORM') or (column in blanks.inputs and not _attributes(column, hidden)):
            continue
        for entry in (each for each in lines.entries if not each.is_comment):
            if column in blanks.assigned and (entry.is_word or (entry.is_empty_node and are_empty_nodes_tokens)):
                continue
            places = slice(position, None if column == REST else position + 1)
            entry.cells[places] = map(partial(_blanked, column, blanks.inputs, kept, hidden), entry.cells[places])


def _blanked(column: str, inputs: Collection[str], kept: Collection[str], hidden: Collection[str], cell: str) -> str:
    if column not in ('FEATS', MISC) or cell == '_':
        return cell and '_'
    if column in inputs:
        return only_attributes(cell, lambda name: name not in _attributes(column, hidden))
    return only_attributes(cell, _attributes(column, kept).__contains__)


def _attributes(column: str, keys: Collection[str]) -> set[str]:
    return {name for own, name in filter(None, map(attribute_in, keys)) if own == column}
