"""Pretrained word vectors from a text file."""

from __future__ import annotations

import re
from array import array
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from bucketdata.errors import FormatError
from bucketdata.files.paths import Remote, find_files, local_copies
from bucketdata.files.reading import open_text

_LINE_LIMIT = 1 << 20
_HEADER = re.compile(r'(\d+)[ \t](\d+)', re.ASCII)


class Embedding:
    """GloVe, word2vec text or fastText `.vec` vectors, for `Field.build(embed=...)`.

    `path` may also be a URL or an open file, and may be compressed.
    `unk` names the file's unknown token, whose vector a field gives to its own `unk`.
    """

    def __init__(
        self,
        path: Any,
        unk: str | None = None,
        *,
        encoding: str = 'utf-8',
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        files = find_files(path, (), storage_options) or []
        if len(files) != 1:
            raise ValueError(f'An Embedding reads one file, and {path!r} names {len(files)}.')
        path = files[0].name
        self.path, self.unk = path if isinstance(files[0], Remote) else Path(path), unk
        self.tokens: list[str] = []
        self.dim = 0
        values, promised = array('f'), None
        with local_copies(files) as (file,), open_text(file, encoding) as stream:
            for number, line in stream.lines(_LINE_LIMIT):
                line = line.rstrip(' \t')
                if line and not self.dim and (header := _HEADER.fullmatch(line)):
                    promised, self.dim = int(header[1]), int(header[2])
                elif line:
                    self._read_line(line, number, values)
        if not self.tokens or promised not in (None, len(self.tokens)):
            expected = 'at least 1' if promised is None else promised
            raise FormatError(f'{path}:1: expected {expected} vectors, found {len(self.tokens)}. Is the file complete?')
        self.vectors = torch.frombuffer(values, dtype=torch.float32).view(len(self.tokens), self.dim)
        if unk is not None and unk not in self:
            raise ValueError(f'{path} has no vector for unk={unk!r}. Name one of its tokens, or leave unk out.')

    def __repr__(self) -> str:
        return f'Embedding({str(self.path)!r}, tokens={len(self)}, dim={self.dim}, unk={self.unk!r})'

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._rows

    def __getitem__(self, token: str) -> torch.Tensor:
        return self.vectors[self._rows[token]]

    @property
    def unk_index(self) -> int | None:
        """The row of `unk`."""
        return None if self.unk is None else self._rows[self.unk]

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {token: row for row, token in enumerate(self.tokens)}

    def _read_line(self, line: str, number: int, values: array[float]) -> None:
        line = line.replace('\t', ' ')
        self.dim = self.dim or line.count(' ')
        # From the right, since some tokens hold spaces.
        token, *numbers = line.rsplit(' ', self.dim)
        try:
            if len(numbers) != self.dim or not numbers or _ends_in_decimal(token):
                raise ValueError(f'found {line.count(" ")}')
            values.extend(map(float, numbers))
        except ValueError as error:
            raise FormatError(
                f'{self.path}:{number}: expected a token and {self.dim or "some"} numbers ({error}): {line[:60]!r}. '
                'Is the line cut short, or the file binary?'
            ) from error
        self.tokens.append(token)


def _ends_in_decimal(token: str) -> bool:
    """Such a token has swallowed one number too many."""
    return ' ' in token and re.fullmatch(r'-?\d+(\.\d+|(\.\d+)?[eE][-+]?\d+)', token.rpartition(' ')[2]) is not None
