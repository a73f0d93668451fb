"""Token-a-line files in the manner of CoNLL-2003, and spreadsheets with a token to a row."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from bucketdata.fields.raw import RawField
from bucketdata.files.reading import File, head_of, member_suffix
from bucketdata.formats.columns.format import DOCUMENT_START, ColumnsFormat
from bucketdata.formats.diagnosis import likely_separator
from bucketdata.formats.lines.delimited import QUOTED_SEPARATORS, whole_rows
from bucketdata.formats.lines.grid import REST
from bucketdata.formats.lines.line import cell_text
from bucketdata.sources.format import Check, Format
from bucketdata.sources.limits import check_split_at
from bucketdata.sources.source import Source
from bucketdata.transforms.chunk_transform import are_files, token_rows
from bucketdata.transforms.keyed import KeyedTransform
from bucketdata.transforms.transform import Slot

_QUOTED_BLANK = re.compile(rb'^[,;]*""[,;"]*\r?$', re.MULTILINE)
_ONE_CELL = re.compile(rb'[^",\t]*|"([^"]|"")*"')


class Columns(KeyedTransform):
    """Reads a token to a line, with a blank line after each sentence: `Columns({0: WORD, -1: TAG})`.

    The keys are column positions, or the names in a header. `targets` lists those that a model predicts, by default
    the last key. A file to be tagged may lack the target's column, which is then added when it is written. Negative
    keys count from the end of the file at hand, so name such a column by its position if the file has unbound columns.

    `rest` binds a words × columns chart of the cells after the highest key, and before any negative one. It implies
    `ragged=True`, and is the target in place of the last key.

    Reader options, given to `Dataset`:
        encoding, on_error: As for every format.
        sep: Any one character, if the file's name and first lines would mislead.
        comments: A prefix or a compiled pattern. `True` for every line that starts with `#`, and `False` for none.
        header: Whether the first row names the columns.
        ragged: The number of columns may differ between sentences.
        sentence_by: The column in which a new value starts a sentence. Blank lines then do not.
        split_at: Cut sentences after this many tokens.
    """

    _format = ColumnsFormat()

    def __init__(
        self, columns: Mapping[Any, Slot], *, targets: Iterable[int | str] | None = None, rest: Slot = None
    ) -> None:
        if rest is not None and columns:
            named = [targets] if isinstance(targets, str) else targets or ()
            columns = {**columns, REST: rest}
            targets = [*named, REST]
        super().__init__(columns, targets=targets)  # type: ignore[arg-type]

    def checks_for(self, field: RawField) -> list[Check]:
        return []

    def _lines_up(self, field: RawField) -> bool:
        return True

    def _check_keys(self) -> None:
        if not all(type(key) in (int, str) for key in self._keys):
            raise TypeError(
                f"The keys of Columns are positions, such as 0 and -1, or a header's names; got {self._keys}."
            )

    def _column_names(self, format: Format) -> list[str]:
        assert isinstance(format, ColumnsFormat)
        names = format.column_names()
        width = format.width
        taken = [names.index(key) if key in names else key for key in self._keys]
        # In a file without tags, counting from the end would land on the words.
        negative = [key for key in taken if type(key) is int and key < 0]
        end = width
        while any(key + end in taken for key in negative):
            end += 1
        from_end = {key: key + end for key in negative}
        positions = (from_end.get(key, key) for key in self._keys)
        return [names[key] if type(key) is int and 0 <= key < width else str(key) for key in positions]

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        sep: str | None = None,
        comments: bool | str | re.Pattern[Any] | None = None,
        header: bool | None = None,
        ragged: bool = False,
        sentence_by: int | str | None = None,
        split_at: int | None = None,
        **unrelated: Any,
    ) -> Source:
        if sep is not None and not (isinstance(sep, str) and len(sep) == 1 and sep not in '\n\r'):
            raise ValueError(f"sep must be one character, such as '\\t', ' ' or ',', or None; got {sep!r}.")
        check_split_at(split_at)
        if sentence_by is not None and type(sentence_by) not in (int, str):
            raise ValueError(f"sentence_by must be a column's position or name, got {sentence_by!r}.")
        keys = self._fixed_keys()
        is_ragged = bool(ragged) or REST in self._keys
        has_names = any(isinstance(key, str) for key in keys)
        format = ColumnsFormat(
            '\t', False, split_at=split_at and int(split_at), has_header=has_names or None, ragged=is_ragged
        )
        if has_names or is_ragged:
            format = replace(format, keys=keys, required=self._required_keys())
        warnings = []
        if are_files(data):
            has_names |= isinstance(sentence_by, str)
            if has_names and header is not None and not header:
                raise ValueError('Columns are given by name, so header=False cannot apply. Give their positions.')
            has_header = True if has_names else None if header is None else bool(header)
            if sep is None:
                sep, may_be_spaced = _separator_of(data[0], encoding)
                if may_be_spaced and not has_header and sentence_by is None:
                    remedy = f"Pass sep={sep!r} or sep=' '."
                    warnings.append(f'{data[0].name}:1: it is split at {sep!r}, and spaces would fit too. {remedy}')
            format = replace(format, sep=sep, has_header=has_header)
            format = replace(format, sentence_by=sentence_by, **_comment_options(comments))
        source = self._open(data, format, encoding, on_error, is_cut=split_at is not None)
        if (
            source.files
            and sep in QUOTED_SEPARATORS
            and (source.skip or _QUOTED_BLANK.search(head_of(data[0], encoding)))
        ):
            # Earlier releases took a row of quoted empty cells for a token, and skipped only some lines of a cell.
            source = replace(source, options={'corrected': 'quoted rows'})
        return replace(source, warnings=warnings)

    def _record(self, instance: Any) -> Mapping[Any, Any]:
        """A token's cells go to the keys in order. A longer tuple is a whole line."""
        rows = token_rows(instance)
        positions = self._positions()
        picked = [[row[position] for position in positions] if len(row) > len(positions) else row for row in rows]
        cells = self._cells(picked)
        return {
            key: [cell if isinstance(cell, str) else cell_text(cell, str(key)) for cell in each]
            for key, each in cells.items()
        }

    def _fixed_keys(self) -> list[Any]:
        return [key for key in self._keys if key != REST]

    def _positions(self) -> list[int]:
        """Where the keys lie in the lines of sentences that are given in Python. Names follow the positions."""
        keys = self._fixed_keys()
        first = max((key + 1 for key in keys if type(key) is int and key >= 0), default=0)
        names = [key for key in keys if isinstance(key, str)]
        return [first + names.index(key) if key in names else key for key in keys]

    def _spell_all(self, data: Any) -> Iterator[bytes]:
        positions = self._positions()
        if names := {at: key for at, key in zip(positions, self._keys, strict=False) if isinstance(key, str)}:
            yield '\t'.join(names.get(at, str(at)) for at in range(_width(positions))).encode() + b'\n'
        yield from super()._spell_all(data)

    def _spell(self, instance: Any) -> str:
        positions = self._positions()
        lines = []
        for row in token_rows(instance):
            # A token's cells go to the keys in order. A longer tuple is a whole line.
            cells = list(row) if len(row) > len(positions) else [None] * _width(positions)
            for position, cell in zip(positions, row if len(row) <= len(positions) else (), strict=False):
                cells[position] = cell
            texts = (
                cell if cell == ' ' and cells[at + 1 :] else cell_text(cell, str(at)) for at, cell in enumerate(cells)
            )
            lines.append('\t'.join(texts))
        if any(DOCUMENT_START.match(line.encode()) for line in lines):
            raise ValueError('-DOCSTART- is a boundary, and cannot be a token.')
        return '\n'.join(lines) + '\n\n'


def _width(positions: Sequence[int]) -> int:
    return max(0, max(positions) + 1) - min(0, min(positions))


def _separator_of(file: File, encoding: str) -> tuple[str | None, bool]:
    """The comma or the semicolon of a `.csv` file, and whether spaces fit as well. Others are left to the format."""
    if member_suffix(file) != '.csv':
        return None, False
    head = head_of(file, encoding)
    for each in QUOTED_SEPARATORS:
        head = whole_rows(head, each)
    sep = likely_separator(head, '\t;, ')
    # One column has no separator to go by, but a spreadsheet has quoted its commas and quotes.
    if sep is None and all(map(_ONE_CELL.fullmatch, head.splitlines()[:-1])):
        return ',', False
    return (sep, likely_separator(head, f' {sep}') == ' ') if sep in (',', ';') else (None, False)


def _comment_options(comments: Any) -> dict[str, Any]:
    if isinstance(comments, re.Pattern):
        text = comments.pattern if isinstance(comments.pattern, str) else comments.pattern.decode()
        return {'comments': None, 'comment_pattern': [text, int(comments.flags)]}
    if isinstance(comments, list | tuple | set) and comments:
        raise ValueError(f"comments takes one prefix or a pattern, such as re.compile('#|%'); got {comments!r}.")
    return {'comments': comments if comments is None or (comments and isinstance(comments, str)) else bool(comments)}
