"""`Segments`: the data of a model that cuts raw text into tokens and sentences."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from bucketdata.arrays.interned import cells_of
from bucketdata.arrays.ragged import Array, by_segment, offsets_of
from bucketdata.errors import FormatError, StateError
from bucketdata.fields.raw import RawField
from bucketdata.files.reading import File, head_of, member_suffix
from bucketdata.formats.conll.format import CoNLLFormat
from bucketdata.formats.conll.transform import STARTS_AS_CONLL
from bucketdata.formats.plain import NumberedItems, lines_of
from bucketdata.formats.segments import reading
from bucketdata.formats.segments.format import Paragraph, SegmentsFormat
from bucketdata.formats.segments.writing import Expand, as_conllu
from bucketdata.sources.documents import DOCUMENT_MARK
from bucketdata.sources.format import Check
from bucketdata.sources.limits import MAX_SENTENCE_TOKENS, check_split_at
from bucketdata.sources.source import IN_MEMORY, Source
from bucketdata.support.checks import shorten, skips_faults
from bucketdata.transforms.chunk_transform import ChunkTransform, are_files
from bucketdata.transforms.reader import ChunkReader
from bucketdata.transforms.transform import Slot, fields_in


class Segments(ChunkTransform):
    """Reads paragraphs as characters, for a model that cuts them into tokens, and writes those tokens as CoNLL-U.

    The data is CoNLL-U, or raw text in which a blank line ends a paragraph. Given in Python, it is a list of texts.

    `BREAK` is the target, with a number for each character. It is 1 at the last character of a token, 2 at that of a
    sentence, 3 at that of a multiword token, and 4 if the multiword token also ends a sentence. Elsewhere it is 0.

    `expand` takes a multiword token and returns its words, or `None`. By default the token is looked up in a lexicon,
    which is part of `state_dict`. The lexicon comes from the data on which a vocabulary was built, or else from the
    first treebank that was read in training mode.

    Reader options, given to `Dataset`:
        encoding: As for every format.
        split_at: Cut paragraphs to at most this many characters. A treebank is cut between sentences, and raw text at
            a line's end or a space.
    """

    _format = SegmentsFormat()
    _keys = ('chars', 'breaks')
    fields = ['CHAR', 'BREAK']

    _takes_strings = True

    def __init__(self, CHAR: Slot = None, BREAK: Slot = None, *, expand: Expand | None = None) -> None:
        super().__init__()
        if expand is not None and not callable(expand):
            raise TypeError(
                f"expand must be a function from a token to its words, such as a dict's get; got {expand!r}."
            )
        self.CHAR = CHAR
        self.BREAK = BREAK
        self._expand = expand
        # Counts of entries such as 'del\tde\tel': a multiword token and its words. `None` until a treebank is seen.
        self._lexicon: Counter[str] | None = None
        # The field whose `build` made the lexicon. Building the other fields leaves it alone.
        self._built_by: str | None = None

    @property
    def src(self) -> tuple[Any, ...]:
        return (self.CHAR,)

    @property
    def tgt(self) -> tuple[Any, ...]:
        return (self.BREAK,)

    def checks_for(self, field: RawField) -> list[Check]:
        return [('present', 'breaks')] if field in fields_in(self.BREAK) else []

    def state_dict(self) -> dict[str, Any]:
        """Return the vocabularies and the lexicon of multiword tokens, as plain data."""
        return {**super().state_dict(), 'lexicon': self._likeliest_words()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if 'lexicon' not in state:
            raise StateError('This is not the state of a Segments transform, since it has no lexicon.')
        super().load_state_dict(state)
        self._lexicon = Counter('\t'.join([token, *words]) for token, words in state['lexicon'].items())
        self._built_by = ''

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        split_at: int | None = None,
        **unrelated: Any,
    ) -> Source:
        if skips_faults(on_error):
            raise ValueError("Segments cannot skip a sentence of a paragraph. Leave on_error='skip' out.")
        check_split_at(split_at)
        source = Source(self._format, data if are_files(data) else [], encoding)
        if not source.files:
            texts = _checked_texts(data)
            return replace(source, spelled={0: lambda: _spelled(_of_texts(texts, split_at), IN_MEMORY)})
        are_treebanks = [_is_treebank(file, encoding) for file in source.files]
        readers = (reading.of_treebank if each else _of_raw_file for each in are_treebanks)
        found = [NumberedItems(partial(read, f, encoding, split_at)) for read, f in zip(readers, data, strict=True)]
        spelled = {n: partial(_spelled_file, each, data[n].name, len(data) > 1) for n, each in enumerate(found)}
        options = {'are treebanks': are_treebanks, 'split_at': split_at and int(split_at)}
        return replace(source, spelled=spelled, sentence_lines=dict(enumerate(found)), options=options)

    def _after_reading(self, readers: Sequence[ChunkReader]) -> Iterable[str]:
        if self.training and self._lexicon is None:
            self._lexicon = _multiwords_in(readers, np.arange(sum(len(reader.chunk) for reader in readers)))
        return ()

    def _after_counting(self, field: RawField, corpus: Any, rows: Array | None) -> None:
        rows = np.arange(len(corpus)) if rows is None else rows
        found = _multiwords_in(getattr(corpus, 'readers', ()), rows) if self._built_by in (None, field.name) else None
        if found is not None:
            self._lexicon = found + self._lexicon if self._built_by and self._lexicon else found
            self._built_by = field.name

    def _likeliest_words(self) -> dict[str, list[str]]:
        ranked = sorted((self._lexicon or {}).items(), key=lambda pair: (pair[1], pair[0]))
        return {token: words for token, *words in (entry.split('\t') for entry, _ in ranked)}

    def _converted(self, sentences: Iterable[bytes], name: str) -> Iterator[bytes]:
        paragraphs = (Paragraph.of(sentence.decode()) for sentence in sentences)
        return as_conllu(paragraphs, self._expand or partial(_looked_up, self._likeliest_words()), name)


def _looked_up(lexicon: Mapping[str, list[str]], token: str) -> list[str] | None:
    """A token that is known only in lower case keeps its capital, as at the start of a sentence."""
    if token in lexicon or (words := lexicon.get(token[:1].lower() + token[1:])) is None:
        return lexicon.get(token)
    return [words[0][:1].upper() + words[0][1:], *words[1:]]


def _multiwords_in(readers: Sequence[ChunkReader], rows: Array) -> Counter[str] | None:
    """The lexicon of some rows, or `None` if they are all of raw text."""
    bounds = offsets_of([len(reader.chunk) for reader in readers]).tolist()
    shares = ((readers[number].chunk.columns, own) for number, _, own in (by_segment(bounds, rows) if readers else ()))
    cells = [cells_of(columns['multiwords'], own) for columns, own in shares if 'multiwords' in columns]
    return Counter(entry for chunk in cells for cell in chunk for entry in cell) if cells else None


def _is_treebank(file: File, encoding: str) -> bool:
    return member_suffix(file) in CoNLLFormat.suffixes or STARTS_AS_CONLL.search(head_of(file, encoding)) is not None


def _checked_texts(data: Any) -> list[str]:
    texts = list(data) if isinstance(data, Iterable) else [data]
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f'Segments reads files, or a list of texts; got {shorten(repr(text))} in it.')
    return texts


def _of_texts(texts: Sequence[str], split_at: int | None) -> Iterator[reading.Numbered]:
    for number, text in enumerate(texts, 1):
        yield from reading.of_raw_text(((number, line) for line in text.splitlines()), split_at)


def _of_raw_file(file: File, encoding: str, split_at: int | None) -> Iterator[reading.Numbered]:
    return reading.of_raw_text(lines_of(file, encoding), split_at)


def _spelled_file(paragraphs: NumberedItems, name: str, is_one_of_several: bool) -> Iterator[bytes]:
    """Several files are written as one, in which each must still open a document."""
    for number, text in enumerate(_spelled(paragraphs.items(), name)):
        lacks_mark = is_one_of_several and not number and not DOCUMENT_MARK.search(b'\n' + text)
        yield b'# newdoc\n' + text if lacks_mark else text


def _spelled(paragraphs: Iterable[reading.Numbered], name: str) -> Iterator[bytes]:
    for line, paragraph in paragraphs:
        if len(paragraph.text) > MAX_SENTENCE_TOKENS:
            raise FormatError(
                f'{name}:{line}: the paragraph exceeds {MAX_SENTENCE_TOKENS:,} characters. Pass split_at=2000, say.'
            )
        yield f'{paragraph}\n\n'.encode()
