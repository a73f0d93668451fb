"""`Format`: cutting, parsing and rendering one kind of file. It knows nothing of fields or of the cache."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from bucketdata.arrays.ragged import Array
from bucketdata.errors import StateError
from bucketdata.files.outputs import Output
from bucketdata.sources import cell_checks
from bucketdata.sources.by_sentence import chunk_of_records, holds_boundary
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.new_columns import CellRule, NewColumn, Spans
from bucketdata.support.checks import shorten

# What a field needs of a column, such as ('heads', 'HEAD').
Check = Sequence[str]
# A row that fails a check, a line counted from that sentence's first, and a message.
Failure = tuple[int, int, str]
# A row that may have been misread, a line counted likewise, the column concerned if there is one, and a message.
Doubt = tuple[int, int, str | None, str]
# A chunk, and the new cells of some of its rows by column.
EditedChunk = tuple[Chunk, Mapping[int, Mapping[str, Any]]]
_KEY_AND_VALUE = re.compile(r'^#+ *([^\s=][^\t\n=]*?) *= *(.*?)[ \t\r]*$', re.MULTILINE)


class Blanks(NamedTuple):
    """The columns that decide what `blank=True` leaves of a sentence. No target is among the inputs."""

    inputs: Collection[str]
    targets: Collection[str]
    assigned: Collection[str]


class Annotation(NamedTuple):
    """What a format's sentences have beside their slots, and `render` takes as the column `<name>`."""

    # Takes the format and a sentence's text.
    read: Callable[[Any, str], Any]
    # Tells such a value from what a user keeps on a sentence under the same name.
    fits: Callable[[Any], bool]


class Format:
    """Parses and writes one kind of file. A subclass needs only `parse`, and `spell` to write.

    The instance's attributes are its options, and with the class's code they name the cache.

    Attributes:
        suffixes: Those of the files that a folder gives.
        boundary: A sentence ends where a match ends. It is matched against the file's bytes, CRLF included.
            With `None`, only `parse_chunk` can tell. It is then also given blocks that stop in mid-sentence.
        gap: The line feeds to write after a sentence: 2 where a blank line ends it.
        header: Matches the lines at a file's start that are written once, also before a view's sentences.
        vectorised: Whether `parse_chunk` spends its time outside the interpreter, so that threads help.
    """

    name: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()
    boundary: re.Pattern[bytes] | None = re.compile(rb'\n')
    gap: ClassVar[int] = 1
    header: re.Pattern[bytes] | None = None
    vectorised: ClassVar[bool] = False

    # The underscored members are how the core asks a format about itself. They are no promise to other formats.
    _is_text: ClassVar[bool] = True
    # Cache keys always hold these options of a built-in format, and the others where they are not at their default.
    _keyed_options: ClassVar[tuple[str, ...]] = ()
    # The columns that are made from another. They are never written, and are hidden in eval mode.
    _made_columns: ClassVar[tuple[str, ...]] = ()
    _annotations: ClassVar[Mapping[str, Annotation]] = {}
    # The line that opens a document which has none of its own, if the format knows of documents.
    _document_mark: ClassVar[str] = ''
    # Whether a carriage return may end a line by itself, or be part of a cell.
    _takes_returns: ClassVar[bool] = False
    _can_blank: ClassVar[bool] = False
    # The suffix under which sentences that were plain text must be `_completed`.
    _strict_suffix: ClassVar[str | None] = None

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get('name', cls.__name__)
        for pattern in (each for each in (cls.boundary, cls.header) if each and not isinstance(each, property)):
            if not isinstance(pattern, re.Pattern) or not isinstance(pattern.pattern, bytes):
                raise TypeError(f"{cls.name}: boundary and header are made by re.compile(rb'...'); got {pattern!r}.")

    def __eq__(self, other: object) -> bool:
        """Whether files in the two formats can be written as one."""
        return type(other) is type(self) and vars(other) == vars(self)

    def parse(self, text: str) -> Mapping[str, Any] | None:
        """Parse one sentence into cells by column. Return `None` if it is no sentence; raise `ValueError` if faulty."""
        raise NotImplementedError(f'{type(self).__name__} must define parse(text) or parse_chunk(text, wanted).')

    def spell(self, cells: Mapping[str, Any]) -> str:
        """Return the text of a sentence with these cells: the reverse of `parse`."""
        raise NotImplementedError(f'{type(self).__name__} must define spell(cells) to write sentences.')

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        """Return a sentence's text with new cells in some columns. Raise `ValueError` if they would not read back."""
        cells = self.parse(text.replace('\r\n', '\n')) or {}
        spelled = spell_faithfully(self, {**cells, **edits})
        if edits.keys() <= cells.keys() and ''.join(self.spell(cells).split()) != ''.join(text.split()):
            raise ValueError(
                f'spell() does not give {shorten(text)} back, so some of it would be lost. '
                'Have parse() return the rest as further cells, or override render().'
            )
        return spelled.replace('\n', '\r\n') if '\r\n' in text else spelled

    def render_header(self, text: str, added: Sequence[str]) -> str:
        """Return the text that `header` matched, as it is to be once predictions have added these columns."""
        return text

    def join(self, sentences: Iterable[bytes], newline: bytes) -> Iterator[bytes]:
        """Yield the pieces of a file of these sentences, after any header. By default `gap` follows each."""
        gap = b''
        for sentence in sentences:
            gap = gap or gap_after(self, sentence, newline)
            yield sentence + gap

    def token_lines(self, text: str) -> Sequence[int]:
        """Return each token's line in a sentence's text, from 0, or nothing if tokens have no lines of their own."""
        return ()

    def for_file(self, head: bytes) -> Format:
        """Return this format with the options that a file's first lines settle, for all chunks of that file."""
        return self

    def column_names(self) -> Sequence[str] | None:
        """Return the columns of the file at hand, in order, or `None` if each sentence names its own."""
        return None

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        """Parse a block's sound sentences, with at least the `wanted` columns, or all. By default it calls `parse`."""
        if self.boundary is None:
            raise NotImplementedError(f'{type(self).__name__} has no boundary, so it must define parse_chunk.')
        ends = [match.end() for match in self.boundary.finditer(text)]
        return chunk_of_records(self, text, wanted, pairwise([0, *ends, len(text)]))

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        """Return one sentence's value in a column. Override this for a column that is made on demand."""
        if column in chunk.columns:
            return chunk.columns[column].cell(row)
        return None if self.column_names() is None else ('_',) * int(chunk.lengths[row])

    def check(self, chunk: Chunk, check: Check) -> Iterator[Failure]:
        """Yield the sentences that lack what a field needs. It knows 'present', 'list', 'numbers' and 'aligned'."""
        kind, name, *other = check
        if kind == 'aligned':
            found = cell_checks.misaligned(chunk, name, other[0])
        else:
            found = cell_checks.faulty(chunk, name, kind, lambda row: self.cell(chunk, row, name))
        for row, message in found:
            yield row, 0, message

    def losses(self, chunk: Chunk, check: Check) -> Mapping[str, Array]:
        """Count for each sentence what a field with this check cannot represent, by the phrase that reports it."""
        return {}

    def doubts(self, chunk: Chunk, opens_file: bool) -> Iterator[Doubt]:
        """Find what was read, but perhaps not as it was meant, to be warned of. By default that is empty sentences."""
        for row, name in cell_checks.first_empty_lists(chunk):
            yield row, 0, name, cell_checks.NO_TOKENS

    def _guess_foreign(self, head: bytes) -> str | None:
        """What other kind of file this head looks like. It only words an error or a warning."""
        return None

    def _quick_cut(self, text: bytes, size: int) -> int | None:
        """For a format without a boundary, where a sentence starts after `size` bytes, if that is plain to see."""
        return None

    def _check_file_end(self, text: bytes) -> None:
        """Raise `ValueError` if the last block of a file without boundaries shows that it was cut short."""

    def _first_line_numbers(self, chunk: Chunk) -> Array:
        """Each sentence's first line, counted from 0 in its chunk."""
        return np.flatnonzero(np.frombuffer(chunk.text[:], np.uint8) == ord('\n')).searchsorted(chunk.starts)

    def _sentence_text(self, chunk: Chunk, row: int) -> str:
        return chunk.sentence_text(row)

    def _sentence_meta(self, text: str) -> tuple[dict[str, str], Mapping[str, Any]]:
        """A sentence's `# key = value` comments and, if it is a record, its keys."""
        lines = text.split('\n')
        for token in self.token_lines(text):
            lines[token] = ''
        record = None if type(self).parse is Format.parse else self.parse(text.replace('\r\n', '\n'))
        return dict(_KEY_AND_VALUE.findall('\n'.join(lines))), record or {}

    def _sentence_attribute(self, sentence: Any, name: str) -> Any:
        """What this format's sentences offer under that name, or `None`."""
        return None

    def _overlapping(self, column: str) -> Collection[str]:
        """The other columns whose new cells change this one's."""
        return ()

    def _blanked(self, text: str, blanks: Blanks) -> str:
        """A sentence with `_` for all that a model has neither read nor been assigned, if the format `_can_blank`."""
        raise NotImplementedError

    def _may_keep_beside(self, columns: Collection[str]) -> bool:
        """Whether a sentence may keep some of its source's annotation in these columns, whatever they are assigned."""
        return False

    def _kept_beside(self, patch: bytes) -> Sequence[str]:
        """What this sentence then keeps."""
        return ()

    def _completed(self, text: str, number: int, spaces: Sequence[str]) -> str:
        """A sentence that was plain text, with what a strict file needs. `spaces` are its `<spaces>`."""
        return text

    def _column_classes(self, chunk: Chunk) -> dict[str, list[str]]:
        """For each column that numbers its classes, their names."""
        return {}

    def _sentence_patch(self, chunk: Chunk, row: int, cells: Mapping[str, Any]) -> str:
        """What is kept of a sentence with new cells until its file is written."""
        return self.render(chunk.sentence_text(row), cells)

    def _cell_rule(self, column: str) -> CellRule | None:
        """Which of a column's new values `_spliced` can write, if it can write any."""
        return None

    def _spliced(self, spans: Spans, columns: Sequence[NewColumn]) -> Spans:
        """These sentences as `render` would give them, where the new cells meet their `_cell_rule`."""
        raise StateError(f'The predictions are for lines of tokens, not for {self.name}. Read the file as it was then.')

    def _try_writing(self, chunk: Chunk, row: int, cells: Mapping[str, Any]) -> None:
        """Raise now what these cells would raise only when the whole file is written."""

    @property
    def _misleading_suffixes(self) -> Collection[str]:
        """Those of text files under which nobody would look for this format."""
        return ()

    @property
    def _splices_files(self) -> bool:
        """Whether several files can be written end to end as they are. Otherwise `join` gets their sentences alone."""
        return self.boundary is not None

    def _of_copies(self, sentences: Iterator[bytes]) -> Iterator[bytes]:
        """The pieces of a file of copied sentences, each of which comes with its gap."""
        return sentences

    def _gap_between_files(self, last: bytes, first: bytes) -> bytes:
        """What parts one file's last sentence from the next one's first."""
        return gap_after(self, first)

    def _file_keys(self) -> Sequence[str]:
        """The columns that each have a file of their own."""
        return ()

    def _outputs_by_key(self, output: Output, assigned: Collection[str]) -> dict[str, Output]:
        """The files to write, given the columns that were assigned to."""
        return {'': output}

    def _text_for_key(self, key: str, text: bytes) -> bytes:
        """What one of those files gets of some whole sentences."""
        return text


class TableFormat(Format):
    """A format that is not text. A chunk's `text` is a block that `cut` made, and errors name rows as lines."""

    _is_text = False

    def cut(self, file: IO[bytes]) -> Iterator[bytes]:
        """Cut a file into blocks that `parse_chunk` can read alone. Raise `ValueError` if it is damaged."""
        raise NotImplementedError(f'{type(self).__name__} must define cut(file).')

    def record(self, chunk: Chunk, row: int) -> Mapping[str, Any]:
        """Return all the cells of one sentence."""
        return {name: column.cell(row) for name, column in chunk.columns.items()}

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        """Return a sentence with new cells as a JSON object."""
        if json.loads(json.dumps(dict(edits))) != edits and 'NaN' not in json.dumps(dict(edits)):
            raise ValueError(f'{shorten(repr(edits))} would not read back. Are all its keys strings?')
        return json.dumps({**json.loads(text), **edits}, ensure_ascii=False)

    def write(self, file: IO[bytes], suffix: str, chunks: Iterable[EditedChunk], order: Array | None) -> None:
        """Write the chunks, which may be gone through twice, or else those of their sentences that `order` lists."""
        raise NotImplementedError(f'{type(self).__name__} must define write(file, suffix, chunks, order).')

    def _content(self, chunk: Chunk) -> Iterator[tuple[str, Any]]:
        """Named runs of bytes that tell this table from others. Those of one name go on in the next chunk."""
        yield '', chunk.text[:]

    def _first_line_numbers(self, chunk: Chunk) -> Array:
        return chunk.numbers

    def _sentence_text(self, chunk: Chunk, row: int) -> str:
        return json.dumps(self.record(chunk, row), ensure_ascii=False, default=str)

    def _sentence_meta(self, text: str) -> tuple[dict[str, str], Mapping[str, Any]]:
        return {}, json.loads(text)

    def _sentence_patch(self, chunk: Chunk, row: int, cells: Mapping[str, Any]) -> str:
        return self.render('{}', cells)

    def _try_writing(self, chunk: Chunk, row: int, cells: Mapping[str, Any]) -> None:
        edits = json.loads(self._sentence_patch(chunk, row, cells))
        self.write(io.BytesIO(), self.suffixes[0] if self.suffixes else '', [(chunk, {row: edits})], None)


def spell_faithfully(format: Format, cells: Mapping[str, Any]) -> str:
    """`format.spell(cells)`, or `ValueError` if that would not read back as those cells."""
    text = format.spell(cells)
    is_cut = not text.strip() or holds_boundary(format, text.encode())
    found = {} if is_cut else format.parse(text.rstrip(' \t\r\n')) or {}
    for name, cell in cells.items():
        if as_strings(found.get(name)) != as_strings(cell):
            raise ValueError(f'{name!r} would not read back from {shorten(text)}. Does a value hold a separator?')
    return text


def gap_after(format: Format, sentence: bytes, newline: bytes = b'\n') -> bytes:
    """What parts this sentence from the next, or `ValueError` if the two would read back as one."""
    gap = newline * format.gap
    if format.boundary is None:
        return gap
    ends = (match.end() - len(sentence) for match in format.boundary.finditer(sentence + gap + sentence))
    if not any(0 <= end <= len(gap) for end in ends):
        raise ValueError(f'{format.name}.boundary does not match {gap!r} after a sentence. Set gap to fit it.')
    return gap


def known_formats() -> list[type[Format]]:
    """The formats that this program has defined, the latest last."""
    kinds = Format.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    return kinds


def with_options(kind: type[Format], options: Mapping[str, Any]) -> Format:
    format = object.__new__(kind)
    vars(format).update(options)
    return format


def as_strings(cell: Any) -> Any:
    return list(map(as_strings, cell)) if isinstance(cell, list | tuple) else str(cell)


def miscounted(n_values: int, n_tokens: int) -> str:
    remedy = 'Leave out bos, eos and padding.' if n_values > n_tokens else 'Some are missing: give one for each token.'
    return f'got {n_values} values for {n_tokens} tokens. {remedy}'
