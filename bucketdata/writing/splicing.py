"""Writes rows as a file: a whole corpus as a copy of its source with patches, and a view sentence by sentence."""

import codecs
import json
import logging
import shutil
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice, pairwise
from typing import IO, NamedTuple, cast

import numpy as np

from bucketdata.arrays.ragged import Array, by_segment
from bucketdata.building.rows import Rows
from bucketdata.corpus.chunks import ChunkCorpus
from bucketdata.corpus.corpus import Excerpt
from bucketdata.errors import FormatError
from bucketdata.files.archives import ARCHIVES
from bucketdata.files.outputs import Output, create_together
from bucketdata.files.reading import HEAD_BYTES, content_suffix, file_signature, open_bytes
from bucketdata.sources.format import EditedChunk, Format, TableFormat, known_formats
from bucketdata.sources.new_columns import Spans, are_covered
from bucketdata.sources.source import ChunkInfo, Origin
from bucketdata.transforms.cells import DetachedSentence
from bucketdata.transforms.reader import ChunkReader
from bucketdata.writing.changes import Changes, Patches, Unchanged
from bucketdata.writing.document_marks import documents_to_mark, with_marks
from bucketdata.writing.gold import Gold, require_blankable
from bucketdata.writing.request import Request

logger = logging.getLogger(__name__)

# No format of ours has these, but nobody would look for a table in such a file.
_TEXT_SUFFIXES = ('.csv', '.tab', '.txt', '.xls', '.xlsx', '.xml')
# So many sentences of a whole corpus are spliced at a time.
_RUN = 512
# A view's sentences are held in memory while they wait for their turn.
_SPLICED_AT_ONCE = 1 << 13


class _ChunkAt(NamedTuple):
    """Chunk `number` of a corpus. Its first sentence is `start` among the numbers of the rows."""

    corpus: ChunkCorpus
    number: int
    start: int
    # Its rows that are to be written, unless all are.
    rows: Array | None = None

    @property
    def info(self) -> ChunkInfo:
        return self.corpus.infos[self.number]

    @property
    def reader(self) -> ChunkReader:
        return self.corpus.readers[self.number]

    @property
    def numbers(self) -> Array:
        return np.arange(self.start, self.start + self.info.n_sentences)


def write_rows(request: Request, changes: Changes, slots: Collection[int], gold: Gold) -> None:
    """`slots` are those that the patches may assign to."""
    rows = request.rows
    output = request.output
    chunks = _chunks_of(rows)
    origin = _checked_origin(rows, output)
    format = origin.format
    names = dict(enumerate(chunks[0].corpus.transform._column_names(format))) if chunks else {}
    assigned = {slot: names[slot] for slot in slots if slot in names}
    known = format.column_names()
    added = {slot: name for slot, name in assigned.items() if known is not None and name not in known}
    patches = Patches(request, changes, list(added), gold)
    outputs = format._outputs_by_key(output, assigned.values())
    with create_together(list(outputs.values())) as files:
        for (key, target), file in zip(outputs.items(), files, strict=True):
            if format._is_text:
                texts = map(partial(format._text_for_key, key), _texts(request, chunks, patches, list(added.values())))
                _write_text(file, texts, Origin(format, 0) if target.takes_text else origin)
            else:
                edited = _EditedChunks(chunks, patches)
                _write_table(file, content_suffix(target.name), cast(TableFormat, format), rows, edited)
    is_joined = rows.index is None and not _is_copy(rows, chunks) and format._is_text
    if is_joined and (n_lost := sum(place.info.n_found - place.info.n_sentences for place in chunks)):
        logger.warning(
            '%s lacks the %d sentence(s) that were skipped. To keep them, save each file alone.', output.name, n_lost
        )


def _texts(request: Request, chunks: list[_ChunkAt], patches: Patches, added: list[str]) -> Iterator[bytes]:
    """The file's pieces: the header of the first file, which gains the `added` columns, and then the rest."""
    rows = request.rows
    if converted := rows.members[0].corpus.transform._converted(_sentences(rows, patches), request.output.name):
        return converted
    if not chunks:
        first_excerpt = rows.first_excerpt()
        texts = (_with_gap(sentence, first_excerpt) for sentence in _sentences(rows, patches))
        if first_excerpt is None:
            return texts
        return first_excerpt.format._of_copies(_marked(request, first_excerpt.format, texts, b'\n'))
    corpus = chunks[0].corpus
    file = chunks[0].info.origin.file
    first = corpus.readers[next(number for number, info in enumerate(corpus.infos) if info.origin.file == file)]
    head = first.chunk.text[:HEAD_BYTES]
    format = first.format
    header = head[: _header_size(first)]
    if _is_copy(rows, chunks):
        pieces = _with_patches(chunks, patches)
        pieces = chain([next(pieces)[len(header) :]], pieces)
    else:
        newline = b'\r\n' if head.partition(b'\n')[0].endswith(b'\r') else b'\n'
        pieces = format.join((sentence.rstrip(b'\n') for sentence in _sentences(rows, patches)), newline)
        pieces = _marked(request, format, pieces, newline)
    return chain([format.render_header(header.decode(), added).encode() if header and added else header], pieces)


def _with_gap(sentence: bytes, excerpt: Excerpt | None) -> bytes:
    """A user's own sentence lacks only its last line feed."""
    return sentence + b'\n' if excerpt is None else sentence.rstrip(b'\n') + b'\n' * excerpt.format.gap


def _marked(request: Request, format: Format, pieces: Iterator[bytes], newline: bytes) -> Iterator[bytes]:
    documents = documents_to_mark(request, format)
    return with_marks(pieces, documents, newline) if documents else pieces


def _is_copy(rows: Rows, chunks: list[_ChunkAt]) -> bool:
    """Whether the output is a copy of the source with patches, and not its sentences joined anew."""
    if rows.index is not None or not chunks:
        return False
    return chunks[0].info.origin.format._splices_files or chunks[-1].info.origin.file == chunks[0].info.origin.file


def require_writable(request: Request) -> None:
    """Raise before a pass what would be raised after it, whatever is predicted."""
    if request.blank:
        require_blankable(request)
    if _checked_origin(request.rows, request.output).format.boundary is None:
        bare = request._replace(by_document=False, blank=False)
        patches = Patches(bare, Unchanged(), [], Gold(bare, (), (), lambda number: {}, has_places=False))
        deque(_texts(bare, _chunks_of(request.rows), patches, []), maxlen=0)


def _checked_origin(rows: Rows, output: Output) -> Origin:
    """The format and the encoding to write in. Raises if the rows cannot go to that output as one file."""
    chunks = _chunks_of(rows)
    suffix = content_suffix(output.name)
    infos = [place.info for place in chunks if place.info.n_found] or [each.info for each in chunks[:1]]
    origin = infos[0].origin if infos else Origin(Format(), 0)
    if odd := next((info for info in infos if info.origin.format != origin.format), None):
        raise FormatError(
            f'{odd.name} and {infos[0].name} have different columns or separators, '
            'so they cannot be written as one file. Make a Dataset of each.'
        )
    if not output.by_key.keys() <= set(origin.format._file_keys()):
        raise ValueError(f'A dict of paths is for the keys of a Text transform, and {list(output.by_key)} are not.')
    if output.file is None and suffix in ARCHIVES:
        raise ValueError(f'{output.name} would not be an archive. Choose a suffix such as .gz or .zst, or none.')
    is_table = not origin.format._is_text
    foreign = {each for kind in known_formats() if kind._is_text == is_table for each in kind.suffixes}
    foreign.update(_TEXT_SUFFIXES if is_table else ())
    if infos and suffix in {*foreign.difference(origin.format.suffixes), *origin.format._misleading_suffixes}:
        raise ValueError(f'A corpus is written in its own format, which is not {suffix}. Choose another suffix.')
    if not infos and suffix in foreign and DetachedSentence in rows.members[0].corpus.classes:
        raise ValueError(f'Copied sentences are written as text, which {suffix} is not. Save a view, or choose .jsonl.')
    if is_table and output.takes_text:
        raise ValueError(f"A table is not text. Open {output.name} with mode 'wb'.")
    return origin


def _chunks_of(rows: Rows) -> list[_ChunkAt]:
    """The chunks that hold any of the rows, in order. If none does, the first still says what the file is like."""
    every = (
        _ChunkAt(member.corpus, number, start + first)
        for member, start in zip(rows.members, rows.bounds, strict=False)
        if isinstance(member.corpus, ChunkCorpus)
        for number, first in enumerate(member.corpus.bounds[:-1])
    )
    if rows.index is None:
        return list(every)
    used = []
    for member, _, own in by_segment(rows.bounds, np.unique(rows.index).astype(np.int64)):
        corpus = rows.members[member].corpus
        if isinstance(corpus, ChunkCorpus):
            for number, _, local in by_segment(corpus.bounds, own):
                used.append(_ChunkAt(corpus, number, rows.bounds[member] + corpus.bounds[number], local))
    return used or [first._replace(rows=rows.index[:0]) for first in islice(every, 1)]


def _with_patches(chunks: list[_ChunkAt], patches: Patches) -> Iterator[bytes]:
    """The source, but for patched sentences. Several files become one."""
    previous_file = 0
    tail = last_sentence = b''
    for place in chunks:
        reader = place.reader
        pieces = (_patched(reader.format, numbers, spans, patches) for numbers, spans in _runs(place))
        first = next(pieces)
        if place.info.origin.file != previous_file and tail.strip():
            gap = b'\n' * reader.format.gap
            if len(reader.chunk) and last_sentence:
                gap = reader.format._gap_between_files(last_sentence, reader.text(0).encode())
            first = gap[tail[len(tail.rstrip()) :].count(b'\n') :] + first[_header_size(reader) :]
        for piece in chain([first], pieces):
            yield piece
            tail = (tail + piece[-256:])[-256:]
        previous_file = place.info.origin.file
        if len(reader.chunk):
            last_sentence = reader.chunk._sentence_bytes(-1)


def _runs(place: _ChunkAt) -> Iterator[tuple[Array, Spans]]:
    """All of a chunk's text, in one piece or more. Small ones stay in the processor's cache while they are spliced."""
    chunk = place.reader.chunk
    numbers = place.numbers
    edges = [0, *chunk.starts[_RUN::_RUN].tolist(), len(chunk.text)]
    for number, (start, stop) in enumerate(pairwise(edges)):
        rows = slice(number * _RUN, (number + 1) * _RUN)
        starts = chunk.starts[rows].astype(np.int64) - start
        stops = chunk.stops[rows].astype(np.int64) - start
        yield numbers[rows], Spans(chunk.text[start:stop], starts, stops)


def _patched(format: Format, numbers: Array, spans: Spans, patches: Patches) -> bytes:
    columns = patches.columns(numbers)
    spans = format._spliced(spans, columns) if columns else spans
    is_spliced = are_covered(columns, len(numbers))
    position = 0
    texts: list[bytes] = []
    for place in np.flatnonzero(~is_spliced | patches.needs_all).tolist():
        patch = patches.patch(int(numbers[place]), spans.sentence(place) if is_spliced[place] else None)
        if patch is not None:
            texts += spans.text[position : spans.starts[place]], patch
            position = spans.stops[place]
    return b''.join([*texts, spans.text[position:]])


def _sentences(rows: Rows, patches: Patches) -> Iterator[bytes]:
    all_numbers = rows.numbers.astype(np.int64)
    for first in range(0, len(all_numbers), _SPLICED_AT_ONCE):
        numbers = all_numbers[first : first + _SPLICED_AT_ONCE]
        spliced = dict(_spliced_among(rows, numbers, patches))
        for number in numbers.tolist():
            yield _sentence(rows, number, patches.patch(number, spliced.get(number)))


def _spliced_among(rows: Rows, numbers: Array, patches: Patches) -> Iterator[tuple[int, bytes]]:
    """The number and the new text of each of these sentences that has new columns."""
    for member, in_member, own in by_segment(rows.bounds, numbers):
        corpus = rows.members[member].corpus
        if not isinstance(corpus, ChunkCorpus):
            continue
        for chunk_number, in_chunk, local in by_segment(corpus.bounds, own):
            share = numbers[in_member[in_chunk]]
            if columns := patches.columns(share):
                reader = corpus.readers[chunk_number]
                spans = reader.format._spliced(Spans.of(list(map(reader.chunk._sentence_bytes, local))), columns)
                for place in np.flatnonzero(are_covered(columns, len(share))).tolist():
                    yield int(share[place]), spans.sentence(place)


def _sentence(rows: Rows, number: int, patch: bytes | None) -> bytes:
    owner, row = rows.corpus_of(number)
    if not isinstance(owner, ChunkCorpus):
        return str(owner.sentence(row)).encode() if patch is None else patch
    reader, local = owner.place(row)
    # A first sentence may have the header among its comments.
    start = max(_header_size(reader) - int(reader.chunk.starts[0]), 0) if local == 0 else 0
    return (reader.text(local).encode() if patch is None else patch)[start:]


def _header_size(reader: ChunkReader) -> int:
    header = reader.format.header if reader.info.first_line == 1 else None
    match = header and header.match(reader.chunk.text[:HEAD_BYTES])
    return match.end() if match else 0


def _write_text(file: IO[bytes], texts: Iterable[bytes], origin: Origin) -> None:
    encoder = codecs.getincrementalencoder(origin.encoding)()
    texts = filter(None, texts)
    first = next(texts, b'')
    # A mark keeps a reader from taking the text's own first bytes for one, or for UTF-16.
    is_ambiguous = origin.encoding == 'utf-8' and (first.startswith(codecs.BOM_UTF8) or b'\0' in first[:4])
    file.write(encoder.encode('\ufeff') if origin.has_mark or is_ambiguous else b'')
    try:
        for text in chain([first], texts):
            file.write(text if origin.encoding == 'utf-8' else encoder.encode(text.decode()))
    except UnicodeEncodeError as error:
        raise FormatError(
            f"{error.object[error.start : error.end]!r} cannot be written in the source's encoding, "
            f'{origin.encoding}. Convert the source to UTF-8.'
        ) from error


@dataclass
class _EditedChunks(Iterable[EditedChunk]):
    """Can be gone through twice, as a format must that needs a schema first."""

    chunks: list[_ChunkAt]
    patches: Patches

    def __iter__(self) -> Iterator[EditedChunk]:
        for place in self.chunks:
            rows = range(place.info.n_sentences) if place.rows is None else place.rows.tolist()
            patches = ((row, self.patches.patch(place.start + row, None)) for row in rows)
            yield place.reader.chunk, {row: json.loads(patch) for row, patch in patches if patch is not None}


def _write_table(file: IO[bytes], suffix: str, format: TableFormat, rows: Rows, edited: _EditedChunks) -> None:
    if not all(isinstance(member.corpus, ChunkCorpus) for member in rows.members):
        raise FormatError('A table and a dataset of Sentence objects cannot be written as one file. Save each alone.')
    if rows.index is not None:
        held = [place.start + np.arange(place.info.n_sentences) for place in edited.chunks]
        format.write(file, suffix, edited, np.concatenate(held).searchsorted(rows.index))
        return
    source, signature = edited.chunks[0].corpus.table_file or (None, None)
    is_there = source and source.path.is_file() and file_signature(source.path) == signature
    if source and is_there and content_suffix(source.name) == suffix and not any(edits for _, edits in edited):
        # A table's bytes cannot be remade from its rows, so an untouched one is copied.
        with open_bytes(source) as original:
            shutil.copyfileobj(original, file)
    else:
        format.write(file, suffix, edited, None)
