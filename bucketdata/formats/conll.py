"""The transform for CoNLL-X, CoNLL-U and CoNLL-U Plus, and for plain text that is to be parsed."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bucketdata.errors import FormatError
from bucketdata.fields.field import RawField
from bucketdata.files.reading import File, content_suffix, open_text
from bucketdata.formats import dependencies
from bucketdata.formats.chunk_transform import ChunkTransform, are_files, token_rows
from bucketdata.formats.conll_format import COLUMNS, UD_NAMES, CoNLLFormat
from bucketdata.formats.format import MAX_LINE_BYTES, Check
from bucketdata.formats.grid import cell_text
from bucketdata.formats.source import Source
from bucketdata.formats.transform import Slot, slots_of

Tokenizer = Callable[[str], Iterable[str]]
_STARTS_AS_CONLL = re.compile(rb'\s*#\s*global\.columns|(\s*#[^\n]*\n)*\s*[01][-.0-9]*(\t[^\t\n]*){5}')


def _alias(name: str) -> property:
    return property(lambda self: getattr(self, name), lambda self, slot: setattr(self, name, slot), doc=f'`{name}`.')


class CoNLL(ChunkTransform):
    """Dependency treebanks. Comments, multiword ranges and empty nodes are kept, but are not tokens.

    Each slot takes a field or a tuple of them, under its CoNLL-X name or its UD name. `extra` binds further columns
    of a CoNLL-U Plus file by name, as targets.

    Reader options, given to `Dataset`: `encoding`; `on_error='skip'`; `proj=True`, which leaves out non-projective
    sentences in training mode; and `tokenizer`, which splits each line of a `.txt` file or each string of a list.
    """

    _format = CoNLLFormat()
    fields = list(COLUMNS)
    UPOS, XPOS, DEPS, MISC = map(_alias, UD_NAMES.values())

    get_arcs = staticmethod(dependencies.get_arcs)
    get_sibs = staticmethod(dependencies.get_sibs)
    get_edges = staticmethod(dependencies.get_edges)
    get_labels = staticmethod(dependencies.get_labels)
    build_relations = staticmethod(dependencies.build_relations)
    isprojective = staticmethod(dependencies.isprojective)
    istree = staticmethod(dependencies.istree)

    def __init__(
        self,
        ID: Slot = None,
        FORM: Slot = None,
        LEMMA: Slot = None,
        CPOS: Slot = None,
        POS: Slot = None,
        FEATS: Slot = None,
        HEAD: Slot = None,
        DEPREL: Slot = None,
        PHEAD: Slot = None,
        PDEPREL: Slot = None,
        *,
        UPOS: Slot = None,
        XPOS: Slot = None,
        DEPS: Slot = None,
        MISC: Slot = None,
        extra: Mapping[str, Slot] | None = None,
    ) -> None:
        super().__init__()
        self.ID, self.FORM, self.LEMMA, self.CPOS, self.POS = ID, FORM, LEMMA, CPOS, POS
        self.FEATS, self.HEAD, self.DEPREL, self.PHEAD, self.PDEPREL = FEATS, HEAD, DEPREL, PHEAD, PDEPREL
        for (ud_name, name), slot in zip(UD_NAMES.items(), (UPOS, XPOS, DEPS, MISC), strict=True):
            if slot is not None:
                if getattr(self, name) is not None:
                    raise ValueError(f'{ud_name} and {name} are one column. Bind both fields to one, as a tuple.')
                setattr(self, name, slot)
        self._extra = list(extra or ())
        if standard := {*COLUMNS, *UD_NAMES}.intersection(self._extra):
            raise ValueError(f'Bind {", ".join(sorted(standard))} by keyword, not in extra.')
        if extra:
            self.fields = [*COLUMNS, *extra]
            vars(self).update(extra)

    @property
    def src(self) -> tuple[Any, ...]:
        return self.FORM, self.LEMMA, self.CPOS, self.POS, self.FEATS

    @property
    def tgt(self) -> tuple[Any, ...]:
        return self.HEAD, self.DEPREL, self.PHEAD, self.PDEPREL, *(getattr(self, name) for name in self._extra)

    @property
    def _keys(self) -> Sequence[str]:  # type: ignore[override]
        return self.fields[: len(COLUMNS) + len(self._extra)]

    def checks_for(self, field: RawField) -> list[Check]:
        column = self.fields[slots_of(self)[field.name]]
        if field.fn in (dependencies.get_arcs, dependencies.get_sibs):
            return [('heads', column)]
        return [('relations', column)] if field.fn in (dependencies.get_edges, dependencies.get_labels) else []

    @staticmethod
    def toconll(tokens: Sequence[str | Sequence[str]]) -> str:
        r"""A sentence of words, (word, tag) pairs or (word, lemma, tag) triples as CoNLL lines.

        >>> CoNLL.toconll([('Hi', 'INTJ')])
        '1\tHi\t_\tINTJ\t_\t_\t_\t_\t_\t_\n'
        """
        lines = []
        for number, row in enumerate(token_rows(tokens), 1):
            if not 1 <= len(row) <= 3 or not isinstance(row[0], str):
                raise ValueError(f'a token must be a word, (word, tag) or (word, lemma, tag), found {row!r}.')
            lemma, tag = (None, None, *row[1:])[-2:]
            word = row[0] if not row[0].strip(' ') else cell_text(row[0], 'FORM')
            lines.append(f'{number}\t{word}\t{cell_text(lemma, "LEMMA")}\t{cell_text(tag, "CPOS")}' + '\t_' * 6 + '\n')
        return ''.join(lines)

    def _source(
        self,
        data: Any,
        *,
        encoding: str = 'utf-8',
        on_error: str = 'raise',
        proj: bool = False,
        tokenizer: Tokenizer | None = None,
        **unrelated: Any,
    ) -> Source:
        if not are_files(data) and callable(tokenizer):
            data = (list(tokenizer(item)) if isinstance(item, str) else item for item in data)
        source = self._open(data, CoNLLFormat(bool(proj and self.training and are_files(data))), encoding, on_error)
        is_text = [_is_plain_text(file, encoding, tokenizer) for file in source.files]
        if (not source.files or any(is_text)) and unrelated.get('lang') is not None and tokenizer is None:
            raise ValueError('lang= does not load a tokenizer. Pass tokenizer=, a function from a line to its words.')
        if not any(is_text):
            return source
        texts = {number: file for number, file in enumerate(source.files) if is_text[number]}
        spelled = {number: partial(self._spell_lines, file, encoding, tokenizer) for number, file in texts.items()}
        options = {'sentence_per_line': is_text, 'extra': self._extra, 'tokenizer': tokenizer}
        return replace(source, spelled=spelled, options=options)

    def _spell(self, instance: Any) -> str:
        return self.toconll(instance).replace('\n', '\t_' * len(self._extra) + '\n') + '\n'

    def _spell_lines(self, file: File, encoding: str, tokenizer: Tokenizer | None) -> Iterator[bytes]:
        return self._spell_numbered(_tokenized_lines(file, encoding, tokenizer), file.name)

    def _spell_numbered(self, instances: Iterable[tuple[int, Any]], name: str) -> Iterator[bytes]:
        if self._extra:
            standard = {name: ud_name for ud_name, name in UD_NAMES.items()}
            yield f'# global.columns = {" ".join(standard.get(c, c) for c in (*COLUMNS, *self._extra))}\n'.encode()
        yield from super()._spell_numbered(instances, name)


def _is_plain_text(file: File, encoding: str, tokenizer: Tokenizer | None) -> bool:
    if content_suffix(file.name) != '.txt' and not (file.was_open and tokenizer is not None):
        return False
    with open_text(file, encoding) as stream:
        return not _STARTS_AS_CONLL.match(stream.read(1 << 16))


def _tokenized_lines(file: File, encoding: str, tokenizer: Tokenizer | None) -> Iterator[tuple[int, list[str]]]:
    with open_text(file, encoding) as stream:
        for number, line in stream.lines(MAX_LINE_BYTES):
            if '\r' in line:
                raise FormatError(f'{file.name}:{number}: found a carriage return inside the line. Use LF or CRLF.')
            if line := line.strip(' \t'):
                # Not `str.split`, which would also split at a no-break space.
                yield number, re.split('[ \t]+', line) if tokenizer is None else list(tokenizer(line))
