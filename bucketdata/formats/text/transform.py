"""`Text`, and how its aligned files become one source."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any, Literal

from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError
from bucketdata.fields.kind import kind_of
from bucketdata.fields.raw import RawField
from bucketdata.files.paths import find_files
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, File, head_of, not_utf8, open_text
from bucketdata.files.remote import Remote
from bucketdata.formats.plain import Tokenizer, plain_warnings, split_line
from bucketdata.formats.text.format import TextFormat, line_of
from bucketdata.formats.text.whole_lines import WholeLinesFormat, whole_line
from bucketdata.sources.format import Check
from bucketdata.sources.limits import MAX_LINE_BYTES
from bucketdata.sources.source import IN_MEMORY, Source
from bucketdata.transforms.chunk_transform import are_files
from bucketdata.transforms.keyed import KeyedTransform
from bucketdata.transforms.transform import Slot, fields_in

# The option by which `_find` tells `_source` which keys have files. Its space keeps it apart from a user's keywords.
_SIDES = 'aligned sides'
_LOST_SPACES = re.compile(rb'^[ \t]+\S|\S(\t|  )[ \t]*\S', re.MULTILINE)


class Text(KeyedTransform):
    """Reads a sentence to a line: `Dataset(Text({'de': SOURCE, 'en': TARGET}), {'de': 'train.de', 'en': 'train.en'})`.

    With one key, `data` may be just its path. `targets` lists the keys that a model predicts, by default the last of
    several. Their files may be left out.

    Reader options, given to `Dataset`:
        encoding, on_error: As for every format.
        tokenizer: A function from a line to its tokens. By default a line is split at spaces and tabs. With `False`, a
            line stays one string, for an encoder.
    """

    _format = TextFormat()

    def __init__(self, columns: Mapping[str, Slot], *, targets: Iterable[str] | None = None) -> None:
        super().__init__(columns, targets=targets, aligned=False)

    def checks_for(self, field: RawField) -> list[Check]:
        return []

    def _find(self, data: Any, options: Mapping[str, Any]) -> tuple[list[File | Remote] | None, Mapping[str, Any]]:
        if not isinstance(data, Mapping):
            files = super()._find(data, options)[0]
            if files and len(self._keys) > 1 and self.training:
                raise ValueError(
                    f'Give a file for each key, as in {dict.fromkeys(self._keys, "path")}, or call eval().'
                )
            return files, {**options, _SIDES: self._keys[:1]}
        sides = [key for key in self._keys if key in data or key not in self._targets]
        if set(sides) != set(data):
            raise ValueError(f'data has the keys {list(data)}, and needs {self._keys}. Only targets may be left out.')
        found = {side: find_files(data[side], (), options.get('storage_options')) or [] for side in sides}
        if len(set(counts := [len(files) for files in found.values()])) > 1:
            raise ValueError(f'The keys {sides} have {counts} files. Give each as many, in the same order.')
        return [file for files in found.values() for file in files] or None, {**options, _SIDES: sides}

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        tokenizer: Tokenizer | Literal[False] | None = None,
        **unrelated: Any,
    ) -> Source:
        if tokenizer is False:
            self._require_takers_of_strings()
        if not are_files(data):
            return self._of_instances(data, encoding, on_error, tokenizer)
        sides = unrelated.get(_SIDES, self._keys[:1])
        n_files = len(data) // len(sides)
        format = self._format_for(sides, tokenizer)
        source = self._open(data[:n_files], format, encoding, on_error)
        if tokenizer is None:
            heads = [(sides[number // n_files], file.name, head_of(file, encoding)) for number, file in enumerate(data)]
            warnings = plain_warnings({name: head for _, name, head in heads})
            source = replace(source, warnings=warnings or list(self._lost_spaces(heads))[:1])
        if len(self._keys) == 1 and tokenizer in (None, False):
            return source
        read = partial(
            _joined_lines, encoding=encoding, between=format.between_sides, tokenizer=tokenizer, skip=source.skip
        )
        spelled = {number: partial(read, data[number::n_files]) for number in range(n_files)}
        return replace(source, spelled=spelled, options={'tokenizer': tokenizer})

    def _of_instances(self, data: Any, encoding: str, on_error: str, tokenizer: Any) -> Source:
        records = [self._by_key(instance, tokenizer) for instance in _instances(data, tokenizer)]
        sides = [key for key in self._keys if key not in self._targets or any(key in each for each in records)]
        rows = [[each.get(side, ()) for side in sides] for each in records]
        source = self._open(rows, self._format_for(sides, tokenizer), encoding, on_error)
        return replace(source, spelled={0: partial(_whole_lines, rows, sides)}) if tokenizer is False else source

    def _n_tokens_in(self, instance: Any) -> int:
        return max(len(side) if isinstance(side, list | tuple) else 0 for side in instance)

    def _require_takers_of_strings(self) -> None:
        if fields := [field for field in self.flattened_fields if kind_of(field).refuses_string]:
            raise ValueError(
                f'With tokenizer=False a line is one string, and field {fields[0].name!r} takes a list of tokens. '
                'Use an encoder or a LabelField, or give it fn=str.split.'
            )

    def _lost_spaces(self, heads: Iterable[tuple[str, str, bytes]]) -> Iterator[str]:
        """Warn where splitting would lose spaces that an encoder keeps. `heads` has each file's key, name and head."""
        for side, name, head in heads:
            encoders: list[Any] = [each for each in fields_in(self[self._keys.index(side)]) if kind_of(each).windows]
            if encoders and (found := _LOST_SPACES.search(head)) and encoders[0].tokenize._keeps_spaces():
                line = head.count(b'\n', 0, found.start()) + 1
                yield (
                    f'{name}:{line}: lines are split into words, so field {encoders[0].name!r} loses their '
                    'indentation, tabs and double spaces. For each line as it stands, pass tokenizer=False.'
                )

    def _format_for(self, sides: Sequence[str], tokenizer: Any) -> TextFormat:
        format_type = WholeLinesFormat if tokenizer is False else TextFormat
        return format_type(list(sides), [key for key in self._keys if key not in sides] or ())

    def _by_key(self, instance: Any, tokenizer: Any) -> Mapping[str, Any]:
        """A mapping has a line or its tokens for each key. Anything else is the first key's."""
        record = instance if isinstance(instance, Mapping) else {self._keys[0]: instance}
        if tokenizer is False:
            return record
        return {key: split_line(line, tokenizer) if isinstance(line, str) else line for key, line in record.items()}

    def _record(self, instance: Any) -> Mapping[Any, Any]:
        return self._by_key(instance, False)

    def _spell(self, instance: Any) -> str:
        if not all(lines := [line_of(as_lists(tokens), 'of text') for tokens in instance]):
            raise ValueError('the sentence has no tokens, for one key or for all. Leave it out.')
        return '\t'.join(lines) + '\n'


def _instances(data: Any, tokenizer: Any) -> list[Any]:
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise TypeError(f'data must be paths, URLs, open files or sentences, got {type(data).__name__}.')
    items = [data] if isinstance(data, Mapping) else list(data)
    return [items] if items and isinstance(items[0], str) and tokenizer is None else items


def _whole_lines(rows: Sequence[Sequence[Any]], sides: Sequence[str]) -> Iterator[bytes]:
    for number, row in enumerate(rows, 1):
        try:
            lines = [whole_line(line, side).encode() for line, side in zip(row, sides, strict=True)]
            if not all(map(bytes.strip, lines)):
                raise ValueError('the line is empty, for one key or for all. Leave it out.')
        except ValueError as error:
            raise FormatError(f'{IN_MEMORY}:{number}: {error}') from error
        yield WholeLinesFormat.between_sides.join(lines) + b'\n'


def _joined_lines(files: Sequence[File], encoding: str, between: bytes, tokenizer: Any, skip: bool) -> Iterator[bytes]:
    """The files' lines side by side. The files must be equally long, apart from blank lines at their ends."""
    with ExitStack() as stack:
        streams = [stack.enter_context(open_text(file, encoding)) for file in files]
        sides = [_lines_of(stream.name, stream.byte_lines(MAX_LINE_BYTES), tokenizer, skip) for stream in streams]
        counts = [0] * len(files)
        is_uneven = False
        for number, lines in enumerate(zip_longest(*sides), 1):
            if None not in lines:
                counts = [number] * len(files)
                yield between.join(lines) + b'\n'
            else:
                counts = [count if line is None else number for count, line in zip(counts, lines, strict=True)]
                is_uneven = is_uneven or any(line and line.strip() for line in lines)
    if is_uneven:
        sizes = ' and '.join(f'{file.name} has {count:,}' for file, count in zip(files, counts, strict=True))
        raise FormatError(f'Aligned files need equally many lines, but {sizes}. Is one cut short, or a line broken?')


def _lines_of(name: str, lines: Iterable[tuple[int, bytes]], tokenizer: Any, skip: bool) -> Iterator[bytes]:
    """One file's lines. A fault is raised here, where its file is known, or with `skip` is left for the format."""
    for number, line in lines:
        line = line if tokenizer is False else line.replace(b'\t', b' ').strip(b' ')
        try:
            text = line.decode()
            fault = LONE_CARRIAGE_RETURN if '\r' in text else None
        except UnicodeDecodeError as error:
            fault = not_utf8(error)
        if fault and not skip:
            raise FormatError(f'{name}:{number}: {fault}')
        if not fault and text and tokenizer:
            tokens = split_line(text, tokenizer)
            if not tokens or split_line(text := ' '.join(tokens), None) != tokens or '\n' in text:
                raise FormatError(f'{name}:{number}: the tokenizer must give tokens without spaces, and gave {tokens}.')
            line = text.encode()
        yield line
