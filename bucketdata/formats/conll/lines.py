"""One sentence of a CoNLL-U file as lines of named cells. Those that are not changed keep their bytes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from bucketdata.formats.lines.grid import TRAILING

COLUMNS = ('ID', 'FORM', 'LEMMA', 'CPOS', 'POS', 'FEATS', 'HEAD', 'DEPREL', 'PHEAD', 'PDEPREL')
UD_NAMES = {'UPOS': 'CPOS', 'XPOS': 'POS', 'DEPS': 'PHEAD', 'MISC': 'PDEPREL'}
STANDARD_NAMES = {name: ud_name for ud_name, name in UD_NAMES.items()}
DEPS = UD_NAMES['DEPS']
MISC = UD_NAMES['MISC']


@dataclass(eq=False)
class Entry:
    """A line. A comment has no `columns`, and one cell. `end` is the white space that follows the cells."""

    columns: Sequence[str]
    cells: list[str]
    end: str = ''

    def __getitem__(self, column: str) -> str:
        return self.cells[self.columns.index(column)] if column in self else '_'

    def __contains__(self, column: str) -> bool:
        return column in self.columns and self.columns.index(column) < len(self.cells)

    def __setitem__(self, column: str, cell: str) -> None:
        if column in self:
            self.cells[self.columns.index(column)] = cell
        elif cell != '_':
            raise ValueError(f'the file has no column {STANDARD_NAMES.get(column, column)}. Add it first.')

    @property
    def is_comment(self) -> bool:
        return not self.columns

    @property
    def is_range(self) -> bool:
        return '-' in self['ID']

    @property
    def is_empty_node(self) -> bool:
        return '.' in self['ID']

    @property
    def is_word(self) -> bool:
        return not (self.is_comment or self.is_range or self.is_empty_node)


class Lines:
    def __init__(self, text: str, columns: Sequence[str], is_comment: Callable[[bytes], bool]) -> None:
        self.columns = columns
        self.entries: list[Entry] = []
        self._new_end = '\r' if '\r\n' in text else ''
        for line in text.split('\n'):
            body = line.rstrip(TRAILING)
            if body.startswith('#') and is_comment(body.encode()):
                self.entries.append(Entry((), [body], line[len(body) :]))
            else:
                self.entries.append(Entry(columns, body.split('\t'), line[len(body) :]))

    def __str__(self) -> str:
        return '\n'.join('\t'.join(entry.cells) + entry.end for entry in self.entries).rstrip('\r')

    def words(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.is_word]

    def nodes(self) -> list[Entry]:
        """The words and the empty nodes."""
        return [entry for entry in self.entries if not entry.is_comment and not entry.is_range]

    def read_by_fields(self, with_empty_nodes: bool) -> list[Entry]:
        return self.nodes() if with_empty_nodes else self.words()

    def add_comment(self, comment: str) -> None:
        """It follows the comments that there are."""
        first = next(number for number, entry in enumerate(self.entries) if not entry.is_comment)
        self.entries.insert(first, Entry((), [comment], self._new_end))

    def add_before(self, word: Entry) -> Entry:
        """A new line of `_`, as wide as that word's."""
        entry = Entry(self.columns, ['_'] * len(word.cells), self._new_end)
        self.entries.insert(self.entries.index(word), entry)
        return entry

    def remove(self, entries: Iterable[Entry]) -> None:
        gone = set(entries)
        self.entries = [entry for entry in self.entries if entry not in gone]
