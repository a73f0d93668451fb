"""A sentence to a line, in one file or in several that are aligned."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from bucketdata.arrays.interned import TextColumn
from bucketdata.arrays.tensors import as_lists
from bucketdata.errors import FormatError
from bucketdata.fields.raw import RawField
from bucketdata.files.outputs import Output
from bucketdata.files.paths import find_files
from bucketdata.files.reading import LONE_CARRIAGE_RETURN, File, head_of, not_utf8, open_text
from bucketdata.files.remote import Remote
from bucketdata.formats.lines.grid import SpacedGrid
from bucketdata.formats.lines.line import cell_text, checked_line
from bucketdata.formats.plain import Tokenizer, plain_warnings, split_line
from bucketdata.sources.chunk import Chunk
from bucketdata.sources.format import Check, Format
from bucketdata.sources.limits import MAX_LINE_BYTES, MAX_SENTENCE_TOKENS, TOO_LONG
from bucketdata.sources.source import Source
from bucketdata.transforms.chunk_transform import KeyedTransform, are_files
from bucketdata.transforms.transform import Slot

# The option by which `_find` tells `_source` whose files it has found. No keyword can have this name.
_SIDES = 'aligned sides'


@dataclass(frozen=True)
class TextFormat(Format):
    """With several keys, a line is those of its `sides` joined by tabs. Predictions add the `absent` ones."""

    name = 'text'
    vectorised = True

    sides: Sequence[str] = ()
    absent: Sequence[str] = field(default=(), compare=False)

    @property
    def keys(self) -> list[str]:
        return [*self.sides, *self.absent]

    def column_names(self) -> Sequence[str]:
        return self.sides

    def parse_chunk(self, text: bytes, wanted: Collection[str] | None) -> Chunk:
        grid, n_sides = SpacedGrid(text), len(self.sides)
        line_of = np.repeat(np.arange(len(grid.starts)), grid.n_cells)
        side_of = np.zeros(len(line_of), np.int64)
        if n_sides > 1:
            tabs = np.flatnonzero(grid.bytes == ord('\t'))
            side_of = tabs.searchsorted(grid.cell_starts) - tabs.searchsorted(grid.starts).take(line_of)
        lengths = np.bincount(line_of * n_sides + side_of, minlength=len(grid.starts) * n_sides).reshape(-1, n_sides)
        grid.reject(np.flatnonzero(lengths.max(1) > MAX_SENTENCE_TOKENS), lambda line: TOO_LONG)
        grid.reject(
            np.flatnonzero(~grid.is_blank & (lengths.min(1) == 0)),
            lambda line: (
                f'this line is empty in the file of {self.sides[lengths[line].argmin()]!r} alone. '
                "Are the files out of step? To leave such pairs out, pass on_error='skip'."
            ),
        )
        is_sound, columns = ~grid.is_blank & ~grid.is_faulty, {}
        for number, side in enumerate(self.sides):
            if wanted is None or side in wanted:
                cells = np.flatnonzero(is_sound.take(line_of) & (side_of == number))
                bounds = grid.cell_starts.take(cells), grid.cell_stops.take(cells)
                columns[side] = TextColumn.of_slices(text, *bounds, lengths[is_sound, number])
        is_found = is_sound | grid.is_faulty
        places = grid.starts[is_sound], grid.stops[is_sound], np.flatnonzero(is_sound[is_found]), lengths[is_sound, 0]
        return Chunk(text, *places, columns, int(is_found.sum()), int(grid.is_faulty.sum()), grid.faults)

    def cell(self, chunk: Chunk, row: int, column: str) -> Any:
        return chunk.columns[column].cell(row) if column in chunk.columns else ()

    def render(self, text: str, edits: Mapping[str, Any]) -> str:
        lines = dict(zip(self.sides, text.split('\t') if len(self.keys) > 1 else [text], strict=False))
        for key, value in edits.items():
            if key not in lines or split_line(lines[key], None) != value:
                lines[key] = _line_of(value, key)
        if not any(lines.values()):
            raise ValueError('a sentence without tokens would not read back.')
        return '\t'.join(lines.get(key, '') for key in self.keys)

    def _file_keys(self) -> Sequence[str]:
        return self.keys

    def _outputs_by_key(self, output: Output, assigned: Collection[str]) -> dict[str, Output]:
        """One path stands for the key that was assigned to or, without any, for the only one that was read."""
        meant = sorted(assigned or self.sides)
        outputs = output.by_key or {meant[0]: output}
        if not outputs.keys() >= set(assigned if output.by_key else meant):
            raise ValueError(f'Give a path for each of these keys, as in {dict.fromkeys(meant, "path")}.')
        if missing := outputs.keys() - {*self.sides, *assigned}:
            raise ValueError(f'Nothing was read or assigned for {sorted(missing)}. Leave that path out.')
        return outputs

    def _text_for_key(self, key: str, text: bytes) -> bytes:
        if len(self.keys) == 1:
            return text
        number = self.keys.index(key)
        return b'\n'.join(b''.join(line.split(b'\t')[number : number + 1]) for line in text.split(b'\n'))


class Text(KeyedTransform):
    """Reads a sentence to a line: `Dataset(Text({'de': SOURCE, 'en': TARGET}), {'de': 'train.de', 'en': 'train.en'})`.

    With one key, `data` may be just its path. `targets` lists the keys that a model predicts, by default the last of
    several, and their files may be left out. Tokens are split at spaces and tabs. Reader options, given to `Dataset`:
    `encoding`, `on_error='skip'`, and `tokenizer`, which splits each line in place of that.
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
        tokenizer: Tokenizer | None = None,
        **unrelated: Any,
    ) -> Source:
        if not are_files(data):
            records = [self._record(instance, tokenizer) for instance in _instances(data, tokenizer)]
            sides = [key for key in self._keys if key not in self._targets or any(key in each for each in records)]
            return self._open(
                [[each.get(side, ()) for side in sides] for each in records], self._of(sides), encoding, on_error
            )
        sides = unrelated.get(_SIDES, self._keys[:1])
        n_files = len(data) // len(sides)
        source = self._open(data[:n_files], self._of(sides), encoding, on_error)
        if tokenizer is None:
            source = replace(source, warnings=plain_warnings({file.name: head_of(file, encoding) for file in data}))
        if len(self._keys) == 1 and tokenizer is None:
            return source
        spelled = {
            n: partial(_joined_lines, data[n::n_files], encoding, tokenizer, source.skip) for n in range(n_files)
        }
        return replace(source, spelled=spelled, options={'tokenizer': tokenizer})

    def _of(self, sides: Sequence[str]) -> TextFormat:
        return TextFormat(list(sides), [key for key in self._keys if key not in sides] or ())

    def _record(self, instance: Any, tokenizer: Tokenizer | None) -> dict[str, Any]:
        """A mapping has a line or its tokens for each key. Anything else is the first key's."""
        record = instance if isinstance(instance, Mapping) else {self._keys[0]: instance}
        return {key: split_line(line, tokenizer) if isinstance(line, str) else line for key, line in record.items()}

    def _spell(self, instance: Any) -> str:
        if not all(lines := [_line_of(as_lists(tokens), 'of text') for tokens in instance]):
            raise ValueError('the sentence has no tokens, for one key or for all. Leave it out.')
        return '\t'.join(lines) + '\n'


def _instances(data: Any, tokenizer: Tokenizer | None) -> list[Any]:
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise TypeError(f'data must be paths, URLs, open files or sentences, got {type(data).__name__}.')
    items = [data] if isinstance(data, Mapping) else list(data)
    return [items] if items and isinstance(items[0], str) and tokenizer is None else items


def _line_of(value: Any, key: str) -> str:
    """Tokens, or a whole line, as a line."""
    if not isinstance(value, str | list):
        raise ValueError(f'column {key} needs a list of tokens or a line, found {value!r}.')
    tokens = split_line(value, None) if isinstance(value, str) else value
    if any(isinstance(token, str) and ' ' in token for token in tokens):
        raise ValueError('a token holds a space. If these are lines and not tokens, pass tokenizer=str.split.')
    return checked_line(' '.join(cell_text(token, key) for token in tokens))


def _joined_lines(files: Sequence[File], encoding: str, tokenizer: Tokenizer | None, skip: bool) -> Iterator[bytes]:
    """Blank lines at a file's end do not count."""
    with ExitStack() as stack:
        streams = [stack.enter_context(open_text(file, encoding)) for file in files]
        sides = [_lines_of(stream.name, stream.byte_lines(MAX_LINE_BYTES), tokenizer, skip) for stream in streams]
        counts, is_uneven = [0] * len(files), False
        for number, lines in enumerate(zip_longest(*sides), 1):
            if None not in lines:
                counts = [number] * len(files)
                yield b'\t'.join(lines) + b'\n'
            else:
                counts = [count if line is None else number for count, line in zip(counts, lines, strict=True)]
                is_uneven = is_uneven or any(lines)
    if is_uneven:
        sizes = ' and '.join(f'{file.name} has {count:,}' for file, count in zip(files, counts, strict=True))
        raise FormatError(f'Aligned files need equally many lines, but {sizes}. Is one cut short, or a line broken?')


def _lines_of(
    name: str, lines: Iterable[tuple[int, bytes]], tokenizer: Tokenizer | None, skip: bool
) -> Iterator[bytes]:
    """Faults that are not to be skipped are raised here, where their own file is known."""
    for number, line in lines:
        line = line.replace(b'\t', b' ').strip(b' ')
        try:
            text = line.decode() if tokenizer or not skip else ''
        except UnicodeDecodeError as error:
            raise FormatError(f'{name}:{number}: {not_utf8(error)}') from error
        if '\r' in text:
            raise FormatError(f'{name}:{number}: {LONE_CARRIAGE_RETURN}')
        if text and tokenizer:
            tokens = split_line(text, tokenizer)
            if not tokens or split_line(text := ' '.join(tokens), None) != tokens or '\n' in text:
                raise FormatError(f'{name}:{number}: the tokenizer must give tokens without spaces, and gave {tokens}.')
            line = text.encode()
        yield line
