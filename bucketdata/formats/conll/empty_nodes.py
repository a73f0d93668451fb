"""Empty nodes as tokens. In the file a head is an id, such as 8 or 8.1, and in a cell it is a position."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from bucketdata.errors import LineError
from bucketdata.formats.conll.lines import DEPS, Entry, Lines
from bucketdata.formats.lines.line import column_texts

# A head: all of a HEAD cell, or the start of an item of DEPS.
_HEAD = re.compile(r'(?<![^|])[0-9]+(\.[0-9]+)?(?=:|$)')
EMPTY_HEAD = re.compile(r'(?<![^|])[0-9]+\.[0-9]+(?=:)')


def with_positions(lines: Lines) -> dict[str, list[str]]:
    """The cells of HEAD and DEPS, with positions for ids."""
    nodes = lines.nodes()
    word = 0
    n_after = 0
    for node in nodes:
        word, n_after = (word, n_after + 1) if node.is_empty_node else (word + 1, 0)
        if node.is_empty_node and node['ID'] != f'{word}.{n_after}':
            message = f'expected id {word}.{n_after}, found {node["ID"]}. Is a line missing, repeated or misplaced?'
            raise LineError(lines.entries.index(node), message)
    positions = {'0': '0'} | {node['ID']: str(position) for position, node in enumerate(nodes, 1)}
    return {name: _renumbered(lines, [node[name] for node in nodes], positions) for name in ('HEAD', DEPS)}


def with_ids(lines: Lines, edits: Mapping[str, Any]) -> dict[str, list[str]]:
    """Those of the new cells that have heads, with ids for positions. An empty node is in no basic tree."""
    nodes = lines.nodes()
    ids = {'0': '0'} | {str(position): node['ID'] for position, node in enumerate(nodes, 1)}
    cells = {name: column_texts(edits[name], len(nodes), name) for name in ('HEAD', 'DEPREL', DEPS) if name in edits}
    cells |= {name: _renumbered(lines, cells[name], ids) for name in cells.keys() - {'DEPREL'}}
    for name in cells.keys() - {DEPS}:
        for node, cell in zip(nodes, cells[name], strict=True):
            if cell not in (node[name], '_', '-1') and (node.is_empty_node or (name == 'HEAD' and '.' in cell)):
                raise LineError(
                    lines.entries.index(node),
                    f'{node["ID"]} got {cell} in {name}, but an empty node has edges in DEPS alone. '
                    "Mask empty nodes as heads, and assign '_' to them.",
                )
    return cells


def require_heads(lines: Lines, remedy: str, among: Sequence[Entry], nodes: Sequence[Entry]) -> None:
    """Refuse an edge of those lines whose head is an empty node that is not among `nodes`."""
    ids = {node['ID'] for node in nodes}
    for entry in among:
        if missing := set(EMPTY_HEAD.findall(entry[DEPS])) - ids:
            message = f'the head {min(missing)} is an empty node that is not there. {remedy}'
            raise LineError(lines.entries.index(entry), message)


def _renumbered(lines: Lines, cells: Sequence[str], numbers: Mapping[str, str]) -> list[str]:
    renumbered = []
    for node, cell in zip(lines.nodes(), cells, strict=True):
        try:
            renumbered.append(_HEAD.sub(lambda match: numbers[match[0]], cell))
        except KeyError as error:
            raise LineError(
                lines.entries.index(node),
                f'the head {error.args[0]} is not among those of this sentence, {", ".join(_ends(list(numbers)))}. '
                'Is a line missing? With empty_nodes=True, an assigned head is a position.',
            ) from None
    return renumbered


def _ends(names: list[str]) -> list[str]:
    return names if len(names) < 6 else [*names[:2], '…', *names[-2:]]
