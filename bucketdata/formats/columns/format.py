"""The format of token-a-line files, whose columns are known by their positions or by a header's names."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, islice
from typing import Any

import numpy as np

from bucketdata.arrays.ragged import Array, spread
from bucketdata.files.reading import HEAD_BYTES
from bucketdata.formats import diagnosis
from bucketdata.formats.columns import first_tokens
from bucketdata.formats.columns.other_kinds import guess_records, line_doubts
from bucketdata.formats.lines.delimited import (
    HIDDEN_FEED,
    QUOTED_SEPARATORS,
    DelimitedGrid,
    whole_rows,
    with_breaks_hidden,
    with_breaks_shown,
)
from bucketdata.formats.lines.grid import BLANK_LINE, REST, TRAILING, Grid, Paragraphs, SpacedGrid
from bucketdata.formats.lines.line import Line, chart_rows, token_values, with_plain_cells
from bucketdata.formats.lines.splice import as_word, spliced
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Blanks, Doubt, Format
from bucketdata.sources.limits import TOO_LONG
from bucketdata.sources.new_columns import CellRule, NewColumn, Spans
from bucketdata.support.checks import shorten

DOCUMENT_START = re.compile(rb'"?-DOCSTART-"?($|[ \t,;|])')
_DOCUMENT_EDGE = re.compile(rb'#(begin|end) document\b')
_KEY_AND_VALUE = re.compile(rb'# [^\s=][^\t=]* =( |$)')
# How R, pandas and databases spell an empty cell.
_NO_ID = ('', 'NA', 'N/A', 'NaN', 'nan', 'NULL', 'null')
_MOST_TITLE_LINES = 10
_LINES_LOOKED_AT = 300


@dataclass(frozen=True)
class ColumnsFormat(Format):
    """Text with a token to a line. Options with `compare=False` may differ between files that are written as one."""

    name = 'columns'
    suffixes = ('.conll', '.iob', '.iob2', '.bio', '.bioes', '.tsv')
    gap = 2
    vectorised = True
    _splices_files = True
    _keyed_options = ('sep', 'comments', 'width')
    _document_mark = '-DOCSTART-'
    _can_blank = True

    sep: str | None = None
    comments: bool | str | None = field(default=None, compare=False)
    width: int = 0
    # A pattern's text and flags.
    comment_pattern: Sequence[Any] = field(default=(), compare=False)
    has_header: bool | None = field(default=None, compare=False)
    sentence_by: int | str | None = None
    split_at: int | None = field(default=None, compare=False)
    ragged: bool = False
    # The transform's keys, where names or `ragged` make them matter, and those that the file must have.
    keys: Sequence[int | str] = field(default=(), compare=False)
    required: Sequence[int | str] = field(default=(), compare=False)

    # The rest is settled by a file's first lines. Where a line `varies`, it has further cells after `n_leading`.
    names: Sequence[str] = ()
    n_leading: int = 0
    varies: bool = False
    # The file's first bytes as Latin-1, by which its first chunk is known. The header ends after `header_size`.
    opening: str = field(default='', compare=False)
    header_size: int = field(default=0, compare=False)

    @property
    def boundary(self) -> re.Pattern[bytes] | None:  # type: ignore[override]
        # In a spreadsheet, a blank line may lie inside a cell, and the one between sentences may have separators.
        return BLANK_LINE if self._ends_at_blank_lines and self.sep not in QUOTED_SEPARATORS else None

    @property
    def header(self) -> re.Pattern[bytes] | None:  # type: ignore[override]
        return re.compile(re.escape(self.opening[: self.header_size].encode('latin-1'))) if self.header_size else None

    def for_file(self, head: bytes) -> Format:
        """The separator and the width are those of most lines, so that an error names the line that is wrong."""
        lines = [line.rstrip(b' \t\r') for line in whole_rows(head, self.sep).split(b'\n')]
        rows = [number for number, line in enumerate(lines) if line and not DOCUMENT_START.match(line)]
        is_remark = self._is_comment if self.comment_pattern or type(self.comments) is str else _starts_with_hash
        rows = [number for number in rows if not is_remark(lines[number])] or rows
        sep = self.sep or ('\t' if 2 * sum(b'\t' in lines[number] for number in rows) >= max(len(rows), 1) else ' ')
        grid = replace(self, sep=sep)._grid(head)
        rows = [number for number in rows if not grid.is_blank[number]]
        counts = (grid.n_written if isinstance(grid, DelimitedGrid) else grid.n_cells)[rows]
        usual = Counter(counts.tolist()).most_common(1)[0][0] if rows else 1
        # A spreadsheet may have saved columns that are empty throughout.
        format = replace(self, sep=sep, width=int(grid.n_cells[rows][counts == usual].max(initial=1)))
        format = format._with_header(head, grid) if self.has_header and rows else format
        if rows and isinstance(self.sentence_by, int) and not 0 <= self.sentence_by < format.width:
            raise ValueError(f'sentence_by={self.sentence_by} is not among the {format.width} columns, counted from 0.')
        return format._with_rest(int(grid.n_cells[rows].max(initial=0))) if self.ragged else format

    def column_names(self) -> Sequence[str]:
        named = self.names[: self.n_leading] if self.varies else self.names
        return [*named, *map(str, range(len(named), self.width)), *([REST] if self.varies else [])]

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        grid = self._grid(text)
        is_edge = self._edges(grid)
        lines = self._tokens_among(grid, ~grid.is_blank & ~is_edge)
        paragraphs = self._sentences(grid, is_edge, lines)
        if isinstance(grid, DelimitedGrid):
            grid.reject(lines[grid.is_unbalanced[lines]], partial(_unbalanced, grid))
        fits = grid.n_cells[lines] >= self.width if self.varies else grid.n_cells[lines] == self.width
        if not fits.all():
            uneven = set(paragraphs.of_line[grid.odd_widths(lines, paragraphs)].tolist())
            grid.reject(lines[~fits], lambda line: self._misfit(grid, line, paragraphs.of_line[line] not in uneven))
        if self.varies:
            grid.reject(grid.odd_widths(lines, paragraphs), partial(diagnosis.uneven_sentence, grid))
        columns = {name: self._position(name) for name in self.column_names() if wanted is None or name in wanted}
        return grid.to_chunk(paragraphs, lines[fits], columns, f'{TOO_LONG} {first_tokens.NO_BREAKS}')

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        if column == REST and not self.varies:
            return [[] for _ in range(chunk.lengths[row])]
        return super().cell(chunk, row, column)

    def token_lines(self, text: str) -> Sequence[int]:
        rows = with_breaks_hidden(text, self.sep).split('\n')
        lines = list(accumulate((1 + row.count(HIDDEN_FEED) for row in rows), initial=0))
        return [lines[number] for number in self._token_rows(rows)]

    def doubts(self, chunk: Chunk, opens_file: bool) -> Iterator[Doubt]:
        yield from self._first_doubts(chunk) if opens_file and len(chunk) else ()
        exempt = [] if self.sentence_by is None else [self.column_names()[self._id_position]]
        yield from diagnosis.odd_cells(self, chunk, exempt)
        yield from line_doubts(chunk, self.sep)

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        text = with_breaks_hidden(text, self.sep)
        tokens = self._token_rows(text.split('\n'))
        edited = None
        if self.sep in ('\t', ' ') and self.sentence_by is None and REST not in edits:
            new = {self._fixed_position(name): values for name, values in edits.items()}
            edited = with_plain_cells(text, tokens, self.sep, new) if min(new, default=0) >= 0 else None
        texts = self._edited_lines(text, tokens, edits) if edited is None else edited.split('\n')
        # What is a comment depends on the width, and predictions may add columns.
        width = max([self.width, *(self._fixed_position(name) + 1 for name in edits if name != REST)])
        written = self if width == self.width else replace(self, width=width)
        for line in (texts[number].rstrip(TRAILING).encode() for number in tokens):
            if written._is_edge(line) or written._is_comment(line):
                raise ValueError(f'{shorten(line)} would not read back as a token.')
        return with_breaks_shown('\n'.join(texts))

    def render_header(self, text: str, added: Sequence[str]) -> str:
        *above, last = text.removesuffix('\n').split('\n')
        line = self._line(last)
        for name in sorted(set(added) - {REST}, key=self._fixed_position):
            line.set(len(line), name, name)
        return '\n'.join([*above, str(line), ''])

    def join(self, sentences: Iterable[bytes], newline: bytes) -> Iterator[bytes]:
        previous = None
        for sentence in sentences:
            if self.sentence_by is not None:
                own = self._first_token(sentence.decode())[self._id_position]
                if previous is not None and own in (*_NO_ID, previous):
                    raise ValueError(
                        f'Two neighbouring sentences have the id {previous!r}, and would read back as one. '
                        'Write each file alone, or give them other ids.'
                    )
                previous = own
            yield sentence + newline * (self.gap if self.sentence_by is None else 1)

    def _cell_rule(self, column: str) -> CellRule | None:
        # A new value must not need quotes, or make its line a comment, as one in the first column may.
        if self.sep not in ('\t', ' ') or self.comment_pattern or len(str(self.comments).split()) > 1:
            return None
        fixed = self.column_names()[: self.n_leading if self.varies else self.width]
        if column not in fixed[1:] or (self.sentence_by is not None and fixed.index(column) == self._id_position):
            return None
        return CellRule(fixed.index(column), _as_spaced_word if self.sep == ' ' else as_word)

    def _spliced(self, spans: Spans, columns: Sequence[NewColumn]) -> Spans:
        grid = self._grid(spans.text)
        return spliced(spans, grid, self._tokens_among(grid, ~grid.is_blank), columns)

    def _guess_foreign(self, head: bytes) -> str | None:
        guess = diagnosis.guess_foreign(head) if self.sep is None and self._infers_comments else None
        return guess or (guess_records(head, self.sep) if self.sentence_by is None else None)

    def _gap_between_files(self, last: bytes, first: bytes) -> bytes:
        joined, _ = self.join([last, first], b'\n')
        return joined[len(last) :]

    def _blanked(self, text: str, blanks: Blanks) -> str:
        tokens = self.token_lines(text)
        kept = {*blanks.inputs, *blanks.assigned}
        kept.update([] if self.sentence_by is None else [self.column_names()[self._id_position]])
        edits: dict[str, Any] = {name: ['_'] * len(tokens) for name in self.column_names() if name not in kept}
        if REST in edits:
            edits[REST] = [['_'] * (len(self._first_token(text)) - self.width)] * len(tokens)
        return self.render(text, edits)

    @property
    def _ends_at_blank_lines(self) -> bool:
        return self.sentence_by is None and self.split_at is None

    @property
    def _infers_comments(self) -> bool:
        return self.comments is None and not self.comment_pattern

    @property
    def _id_position(self) -> int:
        return self.sentence_by if isinstance(self.sentence_by, int) else self._fixed_position(str(self.sentence_by))

    @property
    def _least_width(self) -> int:
        """The width that empty cells, or a space as a token, may make up."""
        if self.sep == '\t':
            return self.width if self.varies or self.has_header else 0
        return 0 if self.sep == ' ' and self.varies else self.width

    def _token_rows(self, rows: Sequence[str]) -> list[int]:
        lines = list(enumerate(row.rstrip(TRAILING) for row in rows))
        if self.sep in QUOTED_SEPARATORS:
            lines = [(number, line) for number, line in lines if not set(line.split(self.sep)) <= {'', '""'}]
        return [number for number, line in lines if line.strip(self.sep) and not self._is_comment(line.encode())]

    def _first_token(self, text: str) -> Line:
        rows = with_breaks_hidden(text, self.sep).split('\n')
        return self._line(rows[self._token_rows(rows)[0]])

    def _edited_lines(self, text: str, tokens: Sequence[int], edits: Mapping[str, Any]) -> list[str]:
        texts = text.split('\n')
        lines = [self._line(texts[number]) for number in tokens]
        for name in sorted(edits.keys() - {REST}, key=self._fixed_position):
            position = self._fixed_position(name)
            for line, value in zip(lines, token_values(edits[name], len(lines)), strict=True):
                if position > len(line) or (position < 0 and not self.varies):
                    raise ValueError(f'column {name} cannot be added to a file of {len(line)} column(s).')
                if self.sentence_by is not None and position == self._id_position and value != line[position]:
                    raise ValueError(f'column {name} tells the sentences apart, and cannot be changed.')
                line.set(position + len(line) if position < 0 else position, value, name)
        for line, cells in zip(lines, chart_rows(edits[REST], len(lines)), strict=True) if REST in edits else ():
            if cells and len(line) < self.n_leading:
                raise ValueError(f'rest follows column {self.n_leading - 1}, which the file lacks. Assign that too.')
            line.splice(self.n_leading, len(line) - max(self.width - self.n_leading, 0), cells, 'rest')
        for number, line in zip(tokens, lines, strict=True):
            texts[number] = str(line)
        return texts

    def _grid(self, text: bytes) -> Grid:
        if self.sep in ('\t', ' '):
            return (Grid if self.sep == '\t' else SpacedGrid)(text, self._least_width)
        return DelimitedGrid(text, str(self.sep), self._least_width)

    def _line(self, text: str) -> Line:
        return Line(text, self.sep or '\t', self._least_width)

    def _position(self, name: str) -> int | slice:
        return slice(self.n_leading, self.n_leading - self.width) if name == REST else self._fixed_position(name)

    def _fixed_position(self, name: str) -> int:
        """Negative after the varying cells. A name that the header lacks comes after the file's columns."""
        if name in self.names:
            return self.names.index(name)
        if name in self.keys:
            return self.width + [key for key in self.keys if type(key) is str and key not in self.names].index(name)
        if name == self.sentence_by:  # The file is empty.
            return 0
        return int(name) - self.width if self.varies and int(name) >= self.n_leading else int(name)

    def _with_header(self, head: bytes, grid: Grid) -> 'ColumnsFormat':
        """The header is the first line with the first of the named keys or, without any, with more than one cell."""
        numbers = (n for n in np.flatnonzero(~grid.is_blank).tolist() if not self._is_comment(grid.line(n)))
        lines = {n: self._line(grid.line(n).decode(errors='replace')) for n in islice(numbers, _MOST_TITLE_LINES)}
        keys = {key.strip().casefold(): key for key in (*self.keys, self.sentence_by) if isinstance(key, str)}
        found = {n: [keys.get(cell.strip(' "').casefold(), cell) for cell in line] for n, line in lines.items()}
        if not found:
            return self
        candidates = [n for n in found if next(iter(keys.values()), None) in found[n]]
        number = (candidates or [n for n in found if grid.n_cells[n] > 1 or self.width == 1] or list(found))[0]
        names = found[number]
        for key in keys.values():
            if names.count(key) > 1 or (key not in names and key in (*self.required, self.sentence_by)):
                sep = diagnosis.likely_separator(head, ',;|') if len(names) == 1 else None
                remedy = f'Pass sep={sep!r}.' if sep else 'Correct the key, or give the column by its position.'
                shown = names if len(str(names)) < 500 else shorten(str(names))
                raise ValueError(f'the header must name the column {key!r} once, and has {shown}. {remedy}')
        if len(names) != self.width and not self.ragged:
            raise ValueError(
                f'the header {shorten(grid.line(number))} has {len(names)} column(s), and most lines have '
                f'{self.width}. Give each column a name, row numbers too. If it is a title, remove it.'
            )
        # A column without a name of its own is called by its position, unless another column has that name.
        by_position = [f'<{n}>' if str(n) in names else str(n) for n in range(len(names))]
        names = [name if name and names.count(name) == 1 else by_position[n] for n, name in enumerate(names)]
        size = min(int(grid.ends[number]) + 1, len(head))
        return replace(self, names=names, header_size=size, opening=head[: size + 200].decode('latin-1'))

    def _with_rest(self, most_cells: int) -> 'ColumnsFormat':
        keys = [key for key in (*self.keys, self.sentence_by) if key is not None]
        positions = [self._fixed_position(key) if isinstance(key, str) else key for key in keys]
        n_leading = max(0, *positions) + 1
        n_trailing = -min(0, *positions)
        # A file that is yet to be labelled may stop short of the fixed columns.
        if most_cells < n_leading and not n_trailing:
            return replace(self, n_leading=n_leading)
        return replace(self, n_leading=n_leading, width=n_leading + n_trailing, varies=True)

    def _edges(self, grid: Grid) -> Array:
        """Whether each line is a document's edge, or a header, or a title above that."""
        is_edge = np.zeros(len(grid.starts), bool)
        sizes = grid.stops - grid.starts
        suspects = np.isin(grid.first_bytes, list(b'-#"')) & (sizes >= len('-DOCSTART-'))
        is_edge[[line for line in np.flatnonzero(suspects).tolist() if self._is_edge(grid.line(line))]] = True
        if self.header_size:
            opening = self.opening.encode('latin-1')
            is_edge |= (grid.starts < self.header_size) & opening.startswith(grid.text[: len(opening)])
            # Files that were joined end to end repeat their header.
            header = opening[: self.header_size].rstrip(b' \t\r\n').rpartition(b'\n')[2]
            alike = np.flatnonzero((sizes == len(header)) & (grid.first_bytes == header[0]) & (self.width > 1))
            is_edge[[line for line in alike.tolist() if grid.line(line) == header]] = True
        return is_edge & ~grid.is_faulty

    def _is_edge(self, line: bytes) -> bool:
        if _DOCUMENT_EDGE.match(line):
            return self.comments is not False and (self._infers_comments or not self._is_comment(line))
        return DOCUMENT_START.match(line) is not None

    def _tokens_among(self, grid: Grid, among: Array) -> Array:
        """The lines that are flagged in `among`, and are no comments."""
        suspects = among
        if not self.comment_pattern:
            suspects = among & (grid.first_bytes == (self.comments if type(self.comments) is str else '#').encode()[0])
        is_token = among.copy()
        is_token[[line for line in np.flatnonzero(suspects).tolist() if self._is_comment(grid.line(line))]] = False
        return np.flatnonzero(is_token)

    def _is_comment(self, line: bytes) -> bool:
        if self.comment_pattern:
            return _compiled(*self.comment_pattern).match(line.decode(errors='replace')) is not None
        if isinstance(self.comments, str):
            # The line has lost its trailing spaces.
            return (line + b' ').startswith(self.comments.encode())
        if self.comments is not None or not line.startswith(b'# '):
            return bool(self.comments) and line.startswith(b'#')
        if _KEY_AND_VALUE.match(line):
            return True
        if self.sep != ' ' and self.width > 1:
            return len(Line(line.decode(errors='replace'), str(self.sep))) == 1
        n_cells = len(re.findall(rb'[^ \t]+', line)) if self.sep == ' ' else line.count(b' ') + 1
        return n_cells > self.width and not self.varies

    def _sentences(self, grid: Grid, is_edge: Array, tokens: Array) -> Paragraphs:
        if self.sentence_by is None:
            paragraphs = Paragraphs.between(is_edge | grid.is_blank)
        else:
            has_id = tokens[grid.n_cells[tokens] > self._id_position]
            column = grid.column(has_id, self._id_position, np.array([len(has_id)]))
            is_filled = np.array([cell not in _NO_ID for cell in column.types.tolist()], bool).take(column.ids)
            firsts = has_id[is_filled][np.diff(column.ids[is_filled].astype(np.int64), prepend=-1) != 0]
            before = tokens.searchsorted(firsts) - 1
            paragraphs = Paragraphs.between(is_edge).cut_after(tokens[before[before >= 0]], grid.is_blank)
        if self.split_at is None:
            return paragraphs
        counts = spread(1, np.bincount(paragraphs.of_line[tokens]))
        return paragraphs.cut_after(tokens[counts % self.split_at == 0], grid.is_blank)

    def _misfit(self, grid: Grid, line: int, is_like_its_sentence: bool) -> str:
        text = grid.line(line)
        found = int(grid.n_cells[line])
        message = diagnosis.wrong_width(text, found, self.width, str(self.sep))
        if text.startswith(b'#'):
            return f'{message} If it is a comment, pass {diagnosis.comments_option(text, self.sep)}.'
        if (sep := diagnosis.likely_separator(grid.text, ',;|')) and sep != self.sep and self.sep == ' ':
            return f'{message} If {sep!r} separates the columns, pass sep={sep!r}.'
        if line < _MOST_TITLE_LINES and grid.is_blank[:line].all() and not self.has_header and found == 1:
            return f'{message} If it is a title above a header, pass header=True.'
        return f'{message} {diagnosis.MAY_BE_RAGGED}' if is_like_its_sentence and not self.ragged else message

    def _first_doubts(self, chunk: Chunk) -> Iterator[Doubt]:
        text = chunk.text[:HEAD_BYTES]
        tokens = list[first_tokens.Token]()
        for row in range(len(chunk)):
            sentence = text[chunk.starts[row] : chunk.stops[row]].decode(errors='replace')
            lines = with_breaks_hidden(sentence, self.sep).split('\n')[:_LINES_LOOKED_AT]
            own = self._token_rows(lines)
            tokens += (first_tokens.Token(row, n, lines[n], list(self._line(lines[n]))) for n in own)
            if not own or len(tokens) >= _LINES_LOOKED_AT:
                break
        if not tokens:
            return
        if self._infers_comments and (doubt := first_tokens.comment_doubt(tokens, self.sep)):
            yield doubt
            return
        doubts = [first_tokens.separator_doubt(tokens, text, self.sep), first_tokens.quote_doubt(tokens, self.sep)]
        if self.has_header is not False and not any(isinstance(key, str) for key in self.keys):
            doubts.append(first_tokens.header_doubt(tokens, self.names, chunk.text[:]))
        if self._ends_at_blank_lines:
            names = self.names or (tokens[0].cells if self.has_header is None else ())
            doubts.append(first_tokens.break_doubt(tokens, names, chunk))
        yield from filter(None, doubts)


_compiled = cache(re.compile)


def _as_spaced_word(value: str) -> float:
    """After some words these would make a comment, as in `# id =`, or an edge, as in `#end document`."""
    return math.inf if value.startswith(('=', 'document')) else as_word(value)


def _starts_with_hash(line: bytes) -> bool:
    return line.startswith(b'#')


def _unbalanced(grid: Grid, line: int) -> str:
    return (
        f'a quote is left open in {shorten(grid.line(line))}. '
        'Put a cell that holds a quote in quotes, and double that. For an example to a row, use CSV.'
    )
