"""Plain text that a treebank's transform is to parse: a sentence to a line."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bucketdata.errors import FormatError
from bucketdata.fields.kind import NO_SPACE, SPACE
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, File, head_of, member_suffix, open_text
from bucketdata.formats import diagnosis
from bucketdata.sources.format import Format
from bucketdata.sources.limits import MAX_LINE_BYTES
from bucketdata.sources.source import Source
from bucketdata.transforms.chunk_transform import ChunkTransform, are_files

Tokenizer = Callable[[str], Iterable[str]]
# How far ahead in its line a token is looked for, past white space and tokens that were respelled.
_MOST_SKIPPED = 100


class Tokenized(list[Any]):
    """The tokens that were made of a `line`."""

    def __init__(self, tokens: Iterable[Any], line: str) -> None:
        super().__init__(tokens)
        self.line = line

    def spaces(self) -> list[str]:
        """Whether a space comes before each token. One is assumed around a token that the tokenizer has respelled."""
        spaces = []
        position = 0
        for token in self:
            word = token if isinstance(token, str) else token[0]
            is_next = self.line.startswith(word, position)
            spaces.append(NO_SPACE if is_next and position else SPACE)
            if (found := self.line.find(word, position, position + len(word) + _MOST_SKIPPED)) >= 0:
                position = found + len(word)
        return spaces


class NumberedItems(Sequence[int]):
    """The line number of each item that `read` yields.

    They are noted while `items` runs. After a cache hit it never does, so the file is read when a number is asked for.
    """

    def __init__(self, read: Callable[[], Iterator[tuple[int, Any]]]) -> None:
        self._read = read
        self._numbers = array('q')

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, item: Any) -> Any:
        if item >= len(self._numbers):
            self._numbers = array('q', (number for number, _ in self._read()))
        return self._numbers[item]

    def items(self) -> Iterator[tuple[int, Any]]:
        self._numbers = numbers = array('q')
        for number, item in self._read():
            numbers.append(number)
            yield number, item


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
            data = (Tokenized(tokenizer(item), item) if isinstance(item, str) else item for item in data)
        source = self._open(data, format, encoding, on_error)
        suffixes = map(member_suffix, source.files)
        if tokenizer is not None and source.files and set(format.suffixes).isdisjoint(suffixes):
            source = replace(source, remedy='tokenizer= takes a file for plain text only if its name ends in .txt.')
        heads = {n: head_of(file, encoding) for n, file in enumerate(source.files) if _may_be_plain(file, tokenizer)}
        heads = {number: head for number, head in heads.items() if not self._own_text.search(head)}
        if (heads or not source.files) and others.get('lang') is not None and tokenizer is None:
            raise ValueError('lang= does not load a tokenizer. Pass tokenizer=, a function from a line to its words.')
        if not heads:
            return replace(source, plain=[0]) if callable(tokenizer) and not source.files else source
        texts = {number: NumberedItems(partial(_filled_lines, source.files[number], encoding)) for number in heads}
        warnings = [] if tokenizer else plain_warnings({source.files[n].name: head for n, head in heads.items()})
        return replace(
            source,
            spelled={n: partial(self._spell_lines, text, source.files[n].name, tokenizer) for n, text in texts.items()},
            options={'sentence_per_line': [n in texts for n in range(len(source.files))], 'tokenizer': tokenizer},
            sentence_lines=texts,
            warnings=warnings,
            plain=list(texts),
            remedy='',
        )

    def _spell_lines(self, text: NumberedItems, name: str, tokenizer: Tokenizer | None) -> Iterator[bytes]:
        split = partial(split_line, tokenizer=tokenizer)
        sentences = ((n, Tokenized(split(line), line) if tokenizer else split(line)) for n, line in text.items())
        return self._spell_numbered(sentences, name)


def lines_of(file: File, encoding: str) -> Iterator[tuple[int, str]]:
    with open_text(file, encoding) as stream:
        for number, line in stream.lines(MAX_LINE_BYTES):
            if '\r' in line:
                raise FormatError(f'{stream.name}:{number}: {LONE_CARRIAGE_RETURN}')
            yield number, line


def _filled_lines(file: File, encoding: str) -> Iterator[tuple[int, str]]:
    return ((number, text) for number, line in lines_of(file, encoding) if (text := line.strip(' \t')))


def split_line(line: str, tokenizer: Tokenizer | None) -> list[str]:
    if tokenizer is not None and not callable(tokenizer):
        raise TypeError(
            f'tokenizer must be one function from a line to its words, such as str.split; got {tokenizer!r}.'
        )
    if tokenizer is not None:
        return list(tokenizer(line))
    # `str.split()` would also split at a no-break space.
    return list(filter(None, line.replace('\t', ' ').split(' ')))


def plain_warnings(heads: Mapping[str, bytes]) -> list[str]:
    """For the files, given by name, that may not be plain text."""
    return [f'{name}:1: {doubt}' for name, head in heads.items() if (doubt := diagnosis.not_plain_text(head))]


def _may_be_plain(file: File, tokenizer: Tokenizer | None) -> bool:
    return member_suffix(file) == '.txt' or (file.opened_as is not None and tokenizer is not None)
