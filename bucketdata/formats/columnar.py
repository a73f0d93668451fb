"""What the built-in formats share: they are read into columns, not into sentence objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from bucketdata.cache.workers import on_threads
from bucketdata.errors import FormatError
from bucketdata.fields.field import RawField
from bucketdata.formats.chunk import Chunk
from bucketdata.formats.chunk_info import ChunkInfo, LineCounter, read_piece
from bucketdata.formats.chunked import ChunkedCorpus
from bucketdata.formats.paths import find_files
from bucketdata.formats.reader import Demand, Reader
from bucketdata.formats.sentence import Sentence
from bucketdata.formats.sources import Piece, Source, file_pieces, text_pieces
from bucketdata.formats.transform import Slot, Transform, fields_in
from bucketdata.progress import progress_bar

IN_MEMORY = '<sentences>'


class ColumnarTransform(Transform):
    """The underscored methods are the hooks of the built-in formats, and not for users to override."""

    def load(self, data: Any, **kwargs: Any) -> Iterator[Sentence]:
        """The sentences of `data`, as views. A `Dataset` reads the same columns without making these objects."""
        corpus = self._read(self._source(data, **kwargs))
        return map(corpus.sentence, range(len(corpus)))

    def _source(self, data: Any, **options: Any) -> Source:
        """The keywords that this names are the format's reader options."""
        raise NotImplementedError

    def _spell(self, instance: Any) -> str:
        """A sentence given in Python as text in the format, with the gap after it."""
        raise NotImplementedError

    def _column(self, slot: int, reader: Reader) -> str:
        """The name of the column that a slot reads in the reader's file."""
        return self.fields[slot]

    def _n_columns(self) -> int:
        """The number of slots that read a column, which appended slots do not."""
        return len(type(self).fields)

    def _demands(self, field: RawField) -> list[Demand]:
        return []

    def _remarks(self, field: RawField, corpus: ChunkedCorpus) -> list[str]:
        return []

    def _check_edit(self, slot: int, value: Any, cell: Callable[[int], Any]) -> None:
        """Raise `ValueError` for a value that the reader would write, but that the fields could not read back."""

    def _hides(self, slot: int) -> bool:
        return False

    def _open(self, data: Any, reader: Reader, encoding: str, on_error: str) -> Source:
        if on_error not in ('raise', 'skip'):
            raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}.")
        if on_error == 'skip':
            demands = {tuple(demand) for field in self.flattened_fields for demand in self._demands(field)}
            reader = replace(reader, skip=True, demands=sorted(demands))
        paths = find_files(data, reader.suffixes)
        if paths is None:
            return Source(reader, [IN_MEMORY], lambda: self._memory_pieces(data, reader))

        def pieces() -> Iterator[Piece]:
            for number, path in enumerate(paths):
                yield from self._file_pieces(path, number, reader, encoding)

        return Source(reader, list(map(str, paths)), pieces, paths, {'encoding': encoding})

    def _file_pieces(self, path: Path, number: int, reader: Reader, encoding: str) -> Iterator[Piece]:
        return file_pieces(path, number, reader, encoding)

    def _memory_pieces(self, data: Any, reader: Reader) -> Iterator[Piece]:
        return text_pieces(self._spelled(enumerate(instances_of(data), 1), IN_MEMORY), 0, reader, IN_MEMORY)

    def _spelled(self, instances: Iterable[tuple[int, Any]], name: str) -> Iterator[bytes]:
        for number, instance in instances:
            try:
                yield self._spell(instance).encode()
            except (ValueError, TypeError) as error:
                raise FormatError(f'{name}:{number}: {error}') from error

    def _read(self, source: Source, threads: int = 1) -> ChunkedCorpus:
        """Parse a source in memory. Columns without a field wait until somebody asks for them."""
        bound = [slot for slot in range(self._n_columns()) if fields_in(self[slot])]
        counter, chunks, infos = LineCounter(source.names), [], []

        def read(piece: Piece) -> tuple[Chunk, ChunkInfo]:
            return read_piece(piece, {self._column(slot, piece.reader) for slot in bound})

        # Threads, since results need no copying. They help only where NumPy and Arrow do the work.
        results = on_threads(read, source.pieces(), threads if source.reader.vectorised else 1)
        with progress_bar(f'Reading {Path(source.names[0]).name}') as show, closing(results):
            for chunk, info in results:
                counter.raise_first_fault(info)
                chunks.append(chunk)
                infos.append(info)
                show(len(chunks), None)
        corpus = ChunkedCorpus(self, source, infos, chunks, keeps_assignments=True)
        corpus.report()
        return corpus


class KeyedTransform(ColumnarTransform):
    """A format whose slots the user names. `targets` lists the keys that a model predicts: by default the last."""

    def __init__(self, columns: Mapping[Any, Slot], *, targets: Iterable[Any] | None = None) -> None:
        super().__init__()
        self._keys = list(columns)
        self._targets = list(self._keys[1:][-1:] if targets is None else targets)
        if not self._keys or not set(self._targets) <= set(self._keys):
            raise ValueError(
                f'Bind at least one column, and choose targets among them; got {self._keys} and {targets}.'
            )
        self.fields = [f'COLUMN_{key}' for key in self._keys]
        vars(self).update(zip(self.fields, columns.values(), strict=True))

    @property
    def src(self) -> tuple[Any, ...]:
        return tuple(self[slot] for slot, key in enumerate(self._keys) if key not in self._targets)

    @property
    def tgt(self) -> tuple[Any, ...]:
        return tuple(self[slot] for slot, key in enumerate(self._keys) if key in self._targets)

    def _column(self, slot: int, reader: Reader) -> str:
        return str(self._keys[slot])

    def _n_columns(self) -> int:
        return len(self._keys)


def instances_of(data: Any) -> Iterator[Any]:
    """The sentences of data given in Python. A flat run of strings is one sentence."""
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise TypeError(f'data must be a path or an iterable of sentences, got {type(data).__name__}.')
    items = iter([data] if isinstance(data, Mapping) else data)
    for first in items:
        if isinstance(first, str):
            yield [first, *items]
        else:
            yield first
            yield from items


def token_rows(tokens: Any) -> list[tuple[Any, ...]]:
    """A sentence's tokens, each as the tuple of its cells."""
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise TypeError(f'expected a list of tokens, found {tokens!r}. Split the sentence first.')
    rows = [tuple(token) if isinstance(token, list | tuple) else (token,) for token in tokens]
    if not rows:
        raise ValueError('the sentence has no tokens. Leave it out.')
    return rows
