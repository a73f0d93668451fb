"""Pretrained word vectors."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from bucketdata.fields.vector_files import VectorReader
from bucketdata.files.paths import find_files, local_copies
from bucketdata.files.remote import Remote
from bucketdata.files.urls import without_secrets
from bucketdata.support.checks import skips_faults, whole_number

# The names by which SuPar downloads vectors.
_KNOWN_NAME = re.compile(r'(glove|fasttext|giga|tencent)-[\w-]+')


class Embedding:
    """Reads pretrained vectors for `Field.build(embed=...)`: GloVe, fastText `.vec`, or word2vec as text or binary.

    Indexing by a token gives its vector, and by an id, a list or a tensor of ids their vectors.

    Args:
        path: A path, a URL or an open file. It may be compressed, or the one file of an archive.
        unk: The file's unknown token, whose vector a field gives to its own `unk`.
        skip_first: Pass over the first line. A header of two numbers is recognised without this.
        sep: What separates a text file's cells, in place of a space or a tab.
        limit: Read only this many vectors.
        on_error: With `'skip'`, faulty vectors are left out, and a warning counts them.
    """

    def __init__(
        self,
        path: Any,
        unk: str | None = None,
        *,
        encoding: str = 'utf-8',
        storage_options: Mapping[str, Any] | None = None,
        skip_first: bool = False,
        sep: str | None = None,
        limit: int | None = None,
        on_error: str = 'raise',
    ) -> None:
        if isinstance(path, str) and _KNOWN_NAME.fullmatch(path) and not os.path.exists(path):
            raise FileNotFoundError(
                f'Vectors are not fetched by name. Download the file of {path!r}, and pass its path.'
            )
        files = find_files(path, (), storage_options) or []
        if len(files) != 1:
            raise ValueError(f'An Embedding reads one file, and {without_secrets(str(path))!r} names {len(files)}.')
        path = files[0].name
        limit = None if limit is None else whole_number('limit', limit)
        self.path = path if isinstance(files[0], Remote) else Path(path)
        self.unk = unk
        with local_copies(files) as (file,):
            reader = VectorReader(file, encoding, bool(skip_first), sep, limit, skips_faults(on_error))
            reader.read()
        self.tokens = reader.tokens
        self.dim = reader.dim
        self.vectors = torch.frombuffer(reader.values, dtype=torch.float32).view(len(self.tokens), self.dim)
        if unk is not None and unk not in self:
            among = '' if limit is None else f' among its first {limit}'
            raise ValueError(f'{path} has no vector for unk={unk!r}{among}. Name one of its tokens, or leave unk out.')

    def __repr__(self) -> str:
        return f'Embedding({str(self.path)!r}, tokens={len(self)}, dim={self.dim}, unk={self.unk!r})'

    def __len__(self) -> int:
        return len(self.tokens)

    def __contains__(self, token: object) -> bool:
        return token in self._rows

    def __getitem__(self, token: Any) -> torch.Tensor:
        if isinstance(token, str):
            return self.vectors[self._rows[token]]
        return self.vectors[torch.as_tensor(token, dtype=torch.long, device='cpu')]

    @classmethod
    def load(cls, path: Any, unk: str | None = None, **kwargs: Any) -> Embedding:
        """Read a file of vectors, as `Embedding(path, unk, **kwargs)` does."""
        return cls(path, unk, **kwargs)

    @property
    def unk_index(self) -> int | None:
        """The row of `unk`."""
        return None if self.unk is None else self._rows[self.unk]

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {token: row for row, token in enumerate(self.tokens)}
