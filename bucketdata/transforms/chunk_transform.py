"""Transforms that read through a `Format`: into columns, and not into sentence objects."""

import inspect
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, cast

from bucketdata.errors import FormatError
from bucketdata.fields.kind import Kind, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.files.paths import find_files, local_copies
from bucketdata.files.reading import File
from bucketdata.files.remote import Remote
from bucketdata.sources.cell_checks import NO_TOKENS
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.documents import Documents
from bucketdata.sources.format import Check, Format
from bucketdata.sources.limits import MAX_SENTENCE_TOKENS, TOO_LONG
from bucketdata.sources.source import FAULTS_SHOWN, IN_MEMORY, Block, ChunkInfo, Source
from bucketdata.support.checks import overrides, shorten, skips_faults
from bucketdata.support.parallel import on_threads
from bucketdata.support.progress import progress_bar
from bucketdata.transforms.cells import ChunkSentence
from bucketdata.transforms.reader import ChunkReader
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform, all_fields, fields_in, slots_read

logger = logging.getLogger(__name__)

_WORTH_A_THREAD = 1 << 18


class ChunkTransform(Transform):
    """The underscored members map the slots, reader options and Python sentences of a subclass to its format."""

    _format: Format
    # The column of each slot that has one, by name or by position.
    _keys: Sequence[Any]
    # A probe's `load` parses only as far as its sentences are taken, and reports nothing.
    _is_probed: bool = False
    # Whether a sentence that is given in Python may be a string.
    _takes_strings = False
    # Whether its sentences are records, each of which may come from anywhere.
    _has_records = False
    # Whether the user names its slots.
    _is_keyed = False

    def load(self, data: Any, **kwargs: Any) -> Iterator[Sentence]:
        """Read the sentences of `data`. A `Dataset` reads the same columns without making these objects."""
        readers: Iterable[ChunkReader] = self._readers(data, kwargs)
        return _sentences_of(readers if self._is_probed else list(readers))

    def checks_for(self, field: RawField) -> list[Check]:
        """Say what a field needs of its column. `Format.check` finds the sentences that lack it."""
        return []

    def _given(self, instances: list[Any], kinds: Iterable[Kind]) -> list[Sentence]:
        if overrides(self, 'load'):
            return cast(list[Sentence], super()._given(instances, kinds))
        for number, instance in enumerate(instances, 1) if not self._takes_strings else ():
            if isinstance(instance, str):
                raise FormatError(
                    f'{IN_MEMORY}:{number}: expected a list of tokens, found {shorten(instance)}. Split it.'
                )
        # Not through `load`, which would take strings for the names of files.
        return list(_sentences_of(list(_parsed(self, self._source(instances), 1))))

    def _readers(self, data: Any, options: Mapping[str, Any]) -> Iterator[ChunkReader]:
        found, options = self._find(data, options)
        with local_copies(found or []) as files:
            source = self._source(files or data, **options)
            yield from _parsed(self, source, 1) if self._is_probed else read_chunks(self, source)

    def _find(self, data: Any, options: Mapping[str, Any]) -> tuple[list[File | Remote] | None, Mapping[str, Any]]:
        """The files that `data` names, if it does, and the options with which `_source` is to read them."""
        return find_files(data, self._format.suffixes, options.get('storage_options')), options

    def _column_names(self, format: Format) -> list[str]:
        return list(self._keys)

    def _after_reading(self, readers: Sequence[ChunkReader]) -> Iterable[str]:
        """Take note of a source that has been opened. Returns what the user should be told."""
        return ()

    def _lines_up(self, field: RawField) -> bool:
        """Whether a field's cells have an item for each token of the sentence, if they are lists."""
        return True

    def _reader_options(self) -> set[str]:
        parameters = inspect.signature(self._source).parameters.values()
        return {parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY}

    def _source(self, data: Any, *, encoding: str = 'utf-8', on_error: str = 'raise', **unrelated: Any) -> Source:
        """`data` is files or sentences. The keywords that this names are the reader options."""
        return self._open(data, self._format, encoding, on_error)

    def _spell(self, instance: Any) -> str:
        """A sentence given in Python as text in the format, with the gap after it."""
        raise NotImplementedError

    def _spell_all(self, data: Any) -> Iterator[bytes]:
        return self._spell_numbered(enumerate(instances_of(data), 1), IN_MEMORY)

    def _spell_numbered(self, instances: Iterable[tuple[int, Any]], name: str) -> Iterator[bytes]:
        for number, instance in instances:
            try:
                yield self._spell(instance).encode()
            except (ValueError, TypeError) as error:
                raise FormatError(f'{name}:{number}: {error}') from error

    def _open(self, data: Any, format: Format, encoding: str, on_error: str, is_cut: bool = False) -> Source:
        """`is_cut` says that the format cuts long sentences itself."""
        fields = self.flattened_fields if skips_faults(on_error) else []
        checks = sorted({tuple(check) for field in fields for check in self.checks_for(field)})
        if are_files(data):
            return Source(format, data, encoding, on_error == 'skip', checks)
        if on_error != 'skip' and not is_cut and isinstance(data, list | tuple | Mapping | Iterator):
            data = self._within_limit(data)
        return Source(format, [], encoding, on_error == 'skip', checks, {0: partial(self._spell_all, data)})

    def _within_limit(self, data: Any) -> Any:
        """A sentence that is too long is refused before it is spelled, which would take long."""

        def checked(number: int, instance: Any) -> Any:
            if self._n_tokens_in(instance) > MAX_SENTENCE_TOKENS:
                raise FormatError(f'{IN_MEMORY}:{number}: {TOO_LONG}')
            return instance

        if isinstance(data, Iterator):
            return map(checked, count(1), data)
        is_one_sentence = isinstance(data, Mapping) or isinstance(next(iter(data), None), str)
        for number, instance in enumerate([data] if is_one_sentence else data, 1):
            checked(number, instance)
        return data

    def _n_tokens_in(self, instance: Any) -> int:
        cells = map(instance.get, self._keys) if isinstance(instance, Mapping) else [instance]
        return max((len(cell) for cell in cells if isinstance(cell, list | tuple)), default=0)


def named_columns(transform: ChunkTransform, format: Format) -> list[str] | None:
    """The columns to parse of a format whose sentences may hold any, or `None` for all."""
    is_open_ended = transform._is_keyed and format.column_names() is None
    return sorted(transform._keys) if is_open_ended and all_fields(transform) else None


def reader_for(
    transform: ChunkTransform, info: ChunkInfo, chunk: Chunk, parsed: Collection[str] | None = None
) -> ChunkReader:
    names = transform._column_names(info.origin.format)
    checks = [[c for f in fields_in(transform[slot]) for c in transform.checks_for(f)] for slot in range(len(names))]
    return ChunkReader(transform, info, chunk, names, checks, parsed)


def read_chunks(transform: ChunkTransform, source: Source, threads: int = 1) -> list[ChunkReader]:
    """Parse a source in memory, with only the columns that have a field."""
    readers: list[ChunkReader] = []
    with progress_bar(f'Reading {Path(source.names[0]).name}') as show:
        for reader in _parsed(transform, source, threads):
            readers.append(reader)
            show(len(readers), None)
    report(transform, source, [reader.info for reader in readers], readers)
    return readers


def _sentences_of(readers: Iterable[ChunkReader]) -> Iterator[Sentence]:
    so_far: list[ChunkReader] = []
    documents = Documents(so_far)
    for reader in readers:
        so_far.append(reader)
        # As in a copy, each cell stands alone. A corpus of these would take one that follows another for assigned.
        reader.overlapping = [[] for _ in reader.names]
        yield from (ChunkSentence._at(reader, row, documents) for row in range(len(reader.chunk)))


def _parsed(transform: ChunkTransform, source: Source, threads: int) -> Iterator[ChunkReader]:
    def read(block: Block) -> ChunkReader:
        wanted = named_columns(transform, block.origin.format) or _columns_read(transform, block.origin.format)
        chunk, info = block.parse(wanted)
        return reader_for(transform, info, chunk, wanted)

    info = None
    # Threads, since results need no copying. They help only where NumPy and Arrow do the work, on large blocks.
    is_large = not source.files or any(file.path.stat().st_size > _WORTH_A_THREAD for file in source.files)
    with closing(on_threads(read, source.blocks(), threads if source.format.vectorised and is_large else 1)) as readers:
        for reader in readers:
            info = source.place(reader.info, info)
            yield reader


def doubts_in(source: Source, infos: Iterable[ChunkInfo], transform: ChunkTransform | None = None) -> list[str]:
    """The first doubt of each kind. Given a transform, only for columns that a field takes as they stand."""
    first: dict[str, str] = {}
    for info in infos:
        for number, line, column, message in info.doubts or ():
            if transform is not None and column is not None and message == NO_TOKENS:
                # Any other list, such as one of spans, may well be empty.
                is_shown = column == transform._column_names(info.origin.format)[0]
            else:
                is_shown = not transform or not column or _is_taken_as_it_stands(transform, info.origin.format, column)
            if is_shown:
                first.setdefault(column or message, f'{info.name}:{info.line(number, line)}: {message}')
    return [*source.warnings, *first.values()]


def _is_taken_as_it_stands(transform: ChunkTransform, format: Format, column: str) -> bool:
    slots = (slot for slot, name in enumerate(transform._column_names(format)) if name == column)
    return any(
        field.fn is None and not kind_of(field).ignores_empty for slot in slots for field in fields_in(transform[slot])
    )


def _columns_read(transform: ChunkTransform, format: Format) -> set[str]:
    slots = {slot for field in all_fields(transform) for slot in slots_read(transform, kind_of(field))}
    return {name for slot, name in enumerate(transform._column_names(format)) if slot in slots}


def report(
    transform: ChunkTransform, source: Source, infos: Sequence[ChunkInfo], readers: Sequence[ChunkReader]
) -> None:
    """Log what was left out or is in doubt, and give the transform the attributes that reading found."""
    for doubt in doubts_in(source, infos, transform)[:FAULTS_SHOWN]:
        logger.warning(doubt)
    if n_faulty := sum(info.n_faulty for info in infos):
        faults = '\n  '.join([message for info in infos for message in info.messages()][:FAULTS_SHOWN])
        logger.warning('%s: skipped %d faulty sentence(s), starting with:\n  %s', source.name, n_faulty, faults)
    for what, total in sum((Counter(info.left_out) for info in infos), Counter()).items():
        logger.warning('%s: left out %d %s.', source.name, total, what)
    if source.files and not any(info.n_found for info in infos):
        logger.warning('%s holds no sentences.', source.name)
    for doubt in transform._after_reading(readers) if any(info.n_sentences for info in infos) else ():
        logger.warning('%s: %s', source.name, doubt)
    for info in reversed(infos):
        vars(transform).update(info.attributes)


def are_files(data: Any) -> bool:
    return isinstance(data, list) and bool(data) and isinstance(data[0], File)


def instances_of(data: Any) -> Iterator[Any]:
    """The sentences of data given in Python. A flat run of strings is one sentence."""
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise TypeError(
            f'data must be a path, a URL, an open file or an iterable of sentences, got {type(data).__name__}.'
        )
    items = iter([data] if isinstance(data, Mapping) else data)
    for first in items:
        if isinstance(first, str):
            tokens = [first, *items]
            if all(isinstance(token, str) and ' ' in token.strip() for token in tokens):
                logger.warning(
                    'data is read as one sentence whose tokens hold spaces, such as %s. '
                    'If each string is a sentence, split it into a list of words.',
                    shorten(first),
                )
            yield tokens
        else:
            yield first
            yield from items


def token_rows(tokens: Any) -> list[tuple[Any, ...]]:
    """A sentence's tokens, each as the tuple of its cells."""
    if isinstance(tokens, Mapping | set | frozenset | bytes):
        raise TypeError(
            f'expected a list of tokens, found a {type(tokens).__name__}: {shorten(repr(tokens))}. '
            'Give a list of words, or of tuples such as (word, tag).'
        )
    if isinstance(tokens, str) or not isinstance(tokens, Iterable):
        raise TypeError(f'expected a list of tokens, found {tokens!r}. Split the sentence first.')
    rows = [tuple(token) if isinstance(token, list | tuple) else (token,) for token in tokens]
    if not rows:
        raise ValueError('the sentence has no tokens. Leave it out.')
    return rows
