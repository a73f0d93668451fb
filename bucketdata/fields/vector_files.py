"""Reads word vectors: GloVe, word2vec and fastText text, and word2vec's binary form."""

import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO

import numpy as np

from bucketdata.errors import FormatError
from bucketdata.files.archives import damaged
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, File, not_utf8, open_bytes, open_text

logger = logging.getLogger(__name__)

_LINE_LIMIT = 1 << 20
_LINES_AHEAD = 9
_HEADER = re.compile(rb'(\d+)[ \t,;](\d+)[ \t\r]*')
_FASTTEXT_MODEL = (793712314).to_bytes(4, 'little')
_DECIMAL = re.compile(r'-?\d+(\.\d+|(\.\d+)?[eE][-+]?\d+)')
_SKIP = "To leave such vectors out, pass on_error='skip'."


@dataclass
class VectorReader:
    """Fills `tokens`, and `values` with `dim` numbers for each."""

    file: File
    encoding: str
    skip_first: bool
    sep: str | None
    limit: int | None
    skips_faults: bool

    dim: int = 0
    tokens: list[str] = field(default_factory=list)
    values: 'array[float]' = field(default_factory=lambda: array('f'))
    _promised: int | None = None
    _has_header: bool = False
    _faults: list[str] = field(default_factory=list)

    def read(self) -> None:
        with open_bytes(self.file) as opened:
            head = self._more(opened)
            if head.startswith(_FASTTEXT_MODEL):
                raise FormatError(f'{self.file.name}:1: this is a fastText model. Read its .vec file instead.')
            if is_binary := _is_binary(head):
                self._read_binary(head, opened)
        if not is_binary:
            self._read_text()
        self._report()

    def _read_text(self) -> None:
        with open_text(self.file, self.encoding) as stream:
            lines = ((number, line) for number, line in stream.byte_lines(_LINE_LIMIT) if line.strip())
            for first in lines:
                if not self._take_header(first[1]) and not self.skip_first:
                    lines = chain([first], lines)  # type: ignore[assignment]
                break
            ahead = list(islice(lines, _LINES_AHEAD))
            self.dim = self.dim or self._usual_width(line for _, line in ahead)
            for number, line in chain(ahead, lines):
                try:
                    self._add_line(line.decode())
                except ValueError as error:
                    self._fault(number, error)
                if len(self.tokens) == self.limit:
                    return

    def _take_header(self, line: bytes) -> bool:
        if header := _HEADER.fullmatch(line):
            self._promised = None if self.skip_first else int(header[1])
            self.dim = int(header[2])
        self._has_header = header is not None
        return self._has_header

    def _usual_width(self, lines: Iterable[bytes]) -> int:
        """How many numbers most of these lines end in. One line would not do, since a token may end in a number."""
        rows = (self._tidied(line.decode(errors='replace')).split(self.sep or ' ') for line in lines)
        widths = Counter(filter(None, (_n_final_numbers(cells[1:]) for cells in rows)))
        return widths.most_common(1)[0][0] if widths else 0

    def _tidied(self, line: str) -> str:
        return line.rstrip(f' \t{self.sep}') if self.sep else line.rstrip(' \t').replace('\t', ' ')

    def _add_line(self, line: str) -> None:
        if '\r' in line.partition(' ')[2]:
            raise ValueError(LONE_CARRIAGE_RETURN)
        line = self._tidied(line)
        sep = self.sep or ' '
        dim = self.dim
        # From the right, since some tokens hold spaces.
        token, *numbers = line.rsplit(sep, dim)
        try:
            if len(numbers) != dim or not dim or _holds_decimal(token, sep, self._has_header):
                raise ValueError(f'found {line.count(sep)}')
            self.values += array('f', map(float, numbers))
        except ValueError as error:
            cause = 'Is the line cut short?' if self.tokens else 'For a title pass skip_first=True, or name the sep=.'
            raise ValueError(
                f'expected a token and {dim or "some"} numbers ({error}): {line[:60]!r}. {cause}'
            ) from None
        self.tokens.append(token)

    def _read_binary(self, head: bytes, opened: IO[bytes]) -> None:
        if self.sep not in (None, ' '):
            raise ValueError(f'{self.file.name} is binary, so sep= cannot apply. Leave it out.')
        first, _, rest = head.partition(b'\n')
        self._take_header(first)
        has_line_feeds = False
        for number, (token, vector) in enumerate(self._records(rest, opened), 2):
            has_line_feeds |= token.startswith(b'\n')
            if vector and (has_line_feeds != token.startswith(b'\n') or re.search(rb'[\0-\x08]', token)):
                raise FormatError(
                    f'{self.file.name}:{number}: the vectors are out of step from here. Does the token before hold '
                    "a space, or is the header's width wrong? Save the vectors as text."
                )
            token = token.lstrip(b'\n')
            try:
                if len(vector) < 4 * self.dim:
                    raise ValueError('the file ends in the middle of a vector. Download or copy it again.')
                self.tokens.append(token.decode(self.encoding))
                self.values.frombytes(np.frombuffer(vector, '<f4').astype(np.float32).tobytes())
            except ValueError as error:
                self._fault(number, error)
            if len(self.tokens) == self.limit:
                return

    def _records(self, buffer: bytes, opened: IO[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Each token and the bytes of its vector. A space lies between the two, and some writers add a line feed."""
        position = 0
        while True:
            space = buffer.find(b' ', position)
            if space >= 0 and (stop := space + 1 + 4 * self.dim) <= len(buffer):
                yield buffer[position:space], buffer[space + 1 : stop]
                position = stop
            elif len(buffer) - position < _LINE_LIMIT and (more := self._more(opened)):
                buffer = buffer[position:] + more
                position = 0
            else:
                if buffer[position:].strip():
                    yield buffer[position:], b''
                return

    def _more(self, opened: IO[bytes]) -> bytes:
        try:
            return opened.read(_LINE_LIMIT)
        except Exception as error:
            raise damaged(f'{self.file.name}:{len(self.tokens) + 1}', error) from error.__cause__

    def _fault(self, number: int, error: ValueError) -> None:
        problem = not_utf8(error) if isinstance(error, UnicodeDecodeError) else error
        self._faults.append(f'{self.file.name}:{number}: {problem}')
        if not self.skips_faults:
            raise FormatError(f'{self._faults[0]} {_SKIP}') from error

    def _report(self) -> None:
        name = self.file.name
        n_found = len(self.tokens) + len(self._faults)
        if not self.tokens:
            raise FormatError(self._faults[0] if self._faults else f'{name}:1: expected vectors, and found none.')
        if self._promised not in (None, n_found) and len(self.tokens) != self.limit:
            problem = f'{name}:1: expected {self._promised} vectors, found {n_found}. Is the file complete?'
            if not self.skips_faults:
                raise FormatError(f'{problem} To read these alone, pass limit={n_found}.')
            logger.warning(problem)
        if self._faults:
            logger.warning(
                '%s: skipped %d faulty vector(s), starting with %s', name, len(self._faults), self._faults[0]
            )
        if odd := [token for token in self.tokens if _ends_in_decimal(token, self.sep or ' ')]:
            if len(odd) == len(self.tokens) > 1:
                raise FormatError(
                    f'{name}:1: the header gives {self.dim} numbers, and every line has more. Correct it.'
                )
            logger.warning(
                '%s: by the width in its header, %d token(s) end in a number, such as %r.', name, len(odd), odd[0]
            )


def _is_binary(head: bytes) -> bool:
    """Whether a header is followed by a token and then by bytes that no text file has."""
    first, _, rest = head.partition(b'\n')
    if not (header := _HEADER.fullmatch(first)):
        return False
    cells = rest.lstrip().partition(b'\n')[0].decode('latin-1').split()
    if 0 < int(header[2]) <= _n_final_numbers(cells):
        return False
    vector = rest.partition(b' ')[2][: 4 * int(header[2])]
    return re.search(rb'[\0-\x08\x0e-\x1f]', vector) is not None or not vector.partition(b'\n')[0].isascii()


def _n_final_numbers(cells: list[str]) -> int:
    for count, cell in enumerate(reversed(cells)):
        try:
            float(cell)
        except ValueError:
            return count
    return len(cells)


def _holds_decimal(token: str, sep: str, has_header: bool) -> bool:
    """Whether a token has swallowed part of its vector. With a header, its last part may be a decimal."""
    return sep in token and any(map(_DECIMAL.fullmatch, token.split(sep)[1 : -1 if has_header else None]))


def _ends_in_decimal(token: str, sep: str) -> bool:
    """Such a token may have swallowed a number."""
    return sep in token and _DECIMAL.fullmatch(token.rpartition(sep)[2]) is not None
