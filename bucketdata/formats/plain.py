"""Plain text that a treebank's transform is to parse: a sentence to a line."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bucketdata.errors import FormatError
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, File, head_of, member_suffix, open_text
from bucketdata.formats import diagnosis
from bucketdata.sources.format import MAX_LINE_BYTES, Format
from bucketdata.sources.source import Source
from bucketdata.transforms.chunk_transform import ChunkTransform, are_files

Tokenizer = Callable[[str], Iterable[str]]


class PlainFile(Sequence[int]):
    """As a sequence, it gives each sentence's line. Those are noted as it is read or, after a cache hit, on demand."""

    def __init__(self, file: File, encoding: str) -> None:
        self._file, self._encoding, self._numbers = file, encoding, array('q')

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, sentence: Any) -> Any:
        if sentence >= len(self._numbers):
            self._numbers = array('q', (number for number, _ in self._lines()))
        return self._numbers[sentence]

    def sentences(self, tokenizer: Tokenizer | None) -> Iterator[tuple[int, list[str]]]:
        self._numbers = numbers = array('q')
        for number, line in self._lines():
            numbers.append(number)
            yield number, split_line(line, tokenizer)

    def _lines(self) -> Iterator[tuple[int, str]]:
        with open_text(self._file, self._encoding) as stream:
            for number, line in stream.lines(MAX_LINE_BYTES):
                if '\r' in line:
                    raise FormatError(f'{stream.name}:{number}: {LONE_CARRIAGE_RETURN}')
                if line := line.strip(' \t'):
                    yield number, line


class TreebankTransform(ChunkTransform):
    """Reads a `.txt` file as plain text, unless its first lines match `_own_text`."""

    _own_text: re.Pattern[bytes]

    def _open_or_tokenize(
        self,
        data: Any,
        format: Format,
        encoding: str,
        on_error: str,
        tokenizer: Tokenizer | None,
        others: Mapping[str, Any],
    ) -> Source:
        """`others` are the keywords that are not reader options."""
        if not are_files(data) and callable(tokenizer):
            data = (list(tokenizer(item)) if isinstance(item, str) else item for item in data)
        source = self._open(data, format, encoding, on_error)
        heads = {n: head_of(file, encoding) for n, file in enumerate(source.files) if _may_be_plain(file, tokenizer)}
        heads = {number: head for number, head in heads.items() if not self._own_text.search(head)}
        if (heads or not source.files) and others.get('lang') is not None and tokenizer is None:
            raise ValueError('lang= does not load a tokenizer. Pass tokenizer=, a function from a line to its words.')
        if not heads:
            return source
        texts = {number: PlainFile(source.files[number], encoding) for number in heads}
        warnings = [] if tokenizer else plain_warnings({source.files[n].name: head for n, head in heads.items()})
        return replace(
            source,
            spelled={n: partial(self._spell_lines, text, source.files[n].name, tokenizer) for n, text in texts.items()},
            options={'sentence_per_line': [n in texts for n in range(len(source.files))], 'tokenizer': tokenizer},
            sentence_lines=texts,
            warnings=warnings,
        )

    def _spell_lines(self, text: PlainFile, name: str, tokenizer: Tokenizer | None) -> Iterator[bytes]:
        return self._spell_numbered(text.sentences(tokenizer), name)


def split_line(line: str, tokenizer: Tokenizer | None) -> list[str]:
    if tokenizer is not None and not callable(tokenizer):
        raise TypeError(
            f'tokenizer must be one function from a line to its words, such as str.split; got {tokenizer!r}.'
        )
    if tokenizer is not None:
        return list(tokenizer(line))
    # Not at any whitespace, which would take in a no-break space.
    return list(filter(None, line.replace('\t', ' ').split(' ')))


def plain_warnings(heads: Mapping[str, bytes]) -> list[str]:
    """For the files, given by name, that may not be plain text."""
    return [f'{name}:1: {doubt}' for name, head in heads.items() if (doubt := diagnosis.not_plain_text(head))]


def _may_be_plain(file: File, tokenizer: Tokenizer | None) -> bool:
    return member_suffix(file) == '.txt' or (file.opened_as is not None and tokenizer is not None)
