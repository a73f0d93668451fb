"""Dependency treebanks, and plain text that is to be parsed."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, tee
from typing import Any

from bucketdata.fields.kind import SPACES, is_field, kind_of
from bucketdata.fields.raw import RawField
from bucketdata.files.reading import HEAD_BYTES
from bucketdata.formats.conll import charts, dependencies
from bucketdata.formats.conll.comments import STRUCTURAL, comment_in
from bucketdata.formats.conll.format import CoNLLFormat
from bucketdata.formats.conll.lines import COLUMNS, STANDARD_NAMES, UD_NAMES
from bucketdata.formats.conll.made_columns import is_made
from bucketdata.formats.lines.grid import REST
from bucketdata.formats.lines.line import cell_text
from bucketdata.formats.plain import Tokenized, Tokenizer, TreebankTransform
from bucketdata.sources.format import Check
from bucketdata.sources.source import Source, Spelled
from bucketdata.transforms.chunk_transform import are_files, token_rows
from bucketdata.transforms.reader import ChunkReader
from bucketdata.transforms.transform import Slot, fields_in, slots_of

STARTS_AS_CONLL = re.compile(rb'\A(\s*#\s*global\.columns|(\s*#[^\n]*\n)*\s*[01][-.0-9]*(\t[^\t\n]*){5})')


def _alias(name: str) -> property:
    return property(
        lambda self: getattr(self, name),
        lambda self, slot: setattr(self, name, slot),
        doc=f'Another name for the slot `{name}`.',
    )


class CoNLL(TreebankTransform):
    """Reads dependency treebanks. Comments, multiword ranges and empty nodes are kept, but are not tokens.

    Each slot takes a field or a tuple of them, under its CoNLL-X name or its UD name. `extra` binds further targets:
    a comment, as `'# genre'`; one attribute, as `'FEATS.Case'` or `'MISC.Entity'`; or a column of a CoNLL-U Plus
    file. In a ragged file without such a header, it names the columns after the tenth, in order.

    `rest` binds a words × columns chart of all later cells, as a target, and implies `ragged=True`.
    `targets` names the columns that a model predicts, in place of `HEAD` and those after it. The others are inputs.

    Reader options, given to `Dataset`: `encoding`; `on_error='skip'`; `proj=True`, which leaves out non-projective
    sentences in training mode; `ragged=True`, if sentences differ in their number of columns; `empty_nodes=True`,
    which makes those tokens; and `tokenizer`, which splits each line of a `.txt` file or each string of a list.

    `sentence.ranges` lists the multiword tokens as `(first word, last word, form)`, and can be assigned.
    """

    _format = CoNLLFormat()
    _own_text = STARTS_AS_CONLL
    _has_rest = False
    _targets: list[str] | None = None
    fields = list(COLUMNS)
    UPOS, XPOS, DEPS, MISC = map(_alias, UD_NAMES.values())

    get_arcs = staticmethod(dependencies.get_arcs)
    get_sibs = staticmethod(charts.get_sibs)
    get_edges = staticmethod(charts.get_edges)
    get_labels = staticmethod(charts.get_labels)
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
        rest: Slot = None,
        targets: Iterable[str] | None = None,
    ) -> None:
        super().__init__()
        self.ID = ID
        self.FORM = FORM
        self.LEMMA = LEMMA
        self.CPOS = CPOS
        self.POS = POS
        self.FEATS = FEATS
        self.HEAD = HEAD
        self.DEPREL = DEPREL
        self.PHEAD = PHEAD
        self.PDEPREL = PDEPREL
        for (ud_name, name), slot in zip(UD_NAMES.items(), (UPOS, XPOS, DEPS, MISC), strict=True):
            if slot is not None:
                if getattr(self, name) is not None:
                    raise ValueError(f'{ud_name} and {name} are one column. Bind both fields to one, as a tuple.')
                setattr(self, name, slot)
        extra = dict(extra or {})
        _check_extra(extra)
        # What a field only reads gets an empty slot, so that it is parsed.
        slots = [*(getattr(self, name) for name in COLUMNS), *extra.values(), rest]
        bound = [field for slot in slots for field in fields_in(slot)]
        read = (key for field in filter(is_field, bound) for key in kind_of(field).reads if isinstance(key, str))
        extra |= {key: None for key in read if is_made(key) and key not in extra}
        self._extra = list(extra)
        if extra:
            self.fields = [*COLUMNS, *extra]
            vars(self).update(extra)
        if rest is not None:
            self.fields = [*self.fields, REST]
            self._has_rest = True
            vars(self)[REST] = rest
        if targets is not None:
            self._targets = [UD_NAMES.get(name, name) for name in ([targets] if isinstance(targets, str) else targets)]
            if unbound := [name for name in self._targets if name not in self.fields or getattr(self, name) is None]:
                raise ValueError(f"targets must name columns that have a field, such as 'UPOS'; got {unbound}.")

    @property
    def src(self) -> tuple[Any, ...]:
        if self._targets is None:
            places = (getattr(self, key) for key in self._extra if comment_in(key) in STRUCTURAL)
            return self.FORM, self.LEMMA, self.CPOS, self.POS, self.FEATS, *places
        return tuple(getattr(self, name) for name in self._keys[1:] if name not in (*self._targets, REST))

    @property
    def tgt(self) -> tuple[Any, ...]:
        if self._targets is not None:
            return tuple(getattr(self, name) for name in self._keys if name in (*self._targets, REST))
        return (
            self.HEAD,
            self.DEPREL,
            self.PHEAD,
            self.PDEPREL,
            *(getattr(self, name) for name in self._keys[len(COLUMNS) :] if comment_in(name) not in STRUCTURAL),
        )

    @property
    def _keys(self) -> Sequence[str]:  # type: ignore[override]
        return self.fields[: len(COLUMNS) + len(self._extra) + self._has_rest]

    def checks_for(self, field: RawField) -> list[Check]:
        column = self.fields[slots_of(self)[field.name]]
        if field.fn in (dependencies.get_arcs, charts.get_sibs):
            return [('heads', column)]
        return [('relations', column)] if field.fn in (charts.get_edges, charts.get_labels) else []

    @staticmethod
    def toconll(tokens: Sequence[str | Sequence[str]]) -> str:
        r"""Spell a sentence of words, (word, tag) pairs or (word, lemma, tag) triples as CoNLL lines.

        >>> CoNLL.toconll([('Hi', 'INTJ')])
        '1\tHi\t_\tINTJ\t_\t_\t_\t_\t_\t_\n'
        """
        if type(tokens) in (list, tuple, Tokenized) and (text := _lines_from_template(tokens)):
            return text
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
        ragged: bool = False,
        empty_nodes: bool = False,
        **unrelated: Any,
    ) -> Source:
        if unrelated.get('malt') is not None:
            raise ValueError('malt= is not implemented. Projectivize the file with MaltParser first, and read that.')
        made = list(filter(is_made, self._extra)) or ()
        format = CoNLLFormat(bool(proj and self.training and are_files(data)), made=made, empty_nodes=bool(empty_nodes))
        if ragged or self._has_rest:
            format = replace(format, ragged=True, columns=[*COLUMNS, *self._further_columns])
        source = self._open_or_tokenize(data, format, encoding, on_error, tokenizer, unrelated)
        options = {'extra': self._further_columns, **({'keeps spaces': True} if tokenizer else {})}
        return replace(source, options={**source.options, **options}) if source.options else source

    def _after_reading(self, readers: Sequence[ChunkReader]) -> Iterator[str]:
        if self.ID is not None and 'ID' not in (self._targets or ()):
            yield (
                'a field that is bound to ID is in no batch, though each sentence has its values. '
                "To serve them, bind Derived(field, lambda words, ids: ids, reads=['ID']) to FORM."
            )
        encoders: list[Any] = [field for field in fields_in(self.FORM) if kind_of(field).windows]
        for field in (each for each in encoders if SPACES not in kind_of(each).reads):
            head = readers[0].chunk.text[:HEAD_BYTES]
            if 2 * head.count(b'SpaceAfter=No') > head.count(b'\t') / 9 and field.tokenize._marks_words():
                yield (
                    f'most words have SpaceAfter=No, and field {field.name!r} puts a space before each. For the '
                    'pieces of the text as it was written, make that encoder with spaces=True.'
                )
        for slot, key in enumerate(self._extra, len(COLUMNS)):
            format: Any = readers[0].format
            if key == SPACES or key in format.absent:
                continue
            if key not in format.column_names():
                names = ' '.join(STANDARD_NAMES.get(name, name) for name in format.columns)
                yield f'{key!r} is not among the columns {names}, and reads as _. Correct that key of extra=.'
            elif self.training and is_made(key) and not any(reader.has_labels(slot) for reader in readers):
                yield f'no sentence has {key!r}, so it reads as _ throughout. Is that its exact spelling?'

    @property
    def _further_columns(self) -> list[str]:
        return [key for key in self._extra if not is_made(key)]

    def _require_copyable(self, sentence: Any) -> None:
        columns = dict(enumerate(vars(sentence).get('_origin', {}).get('columns', ())))
        for slot, key in enumerate(self._extra, len(COLUMNS)):
            if columns.get(slot) != key and (is_made(key) or is_made(columns.get(slot, ''))):
                what = 'spaces=True' if key == SPACES else repr(key)
                raise ValueError(
                    f'The copied sentences were read without {what}, or with it in another place of extra=. '
                    'Read their file with this transform, or save them and read that.'
                )

    def _slot_of_column(self, column: Any) -> int:
        if isinstance(column, str) and is_made(column) and column not in self.fields:
            raise ValueError(f'A field reads {column!r}. Bind that field when you make the transform.')
        return super()._slot_of_column(UD_NAMES.get(column, column))

    def _spell(self, instance: Any) -> str:
        text = self.toconll(instance)
        return (text.replace('\n', '\t_' * len(self._further_columns) + '\n') if self._extra else text) + '\n'

    def _spell_numbered(self, instances: Iterable[tuple[int, Any]], name: str) -> Iterator[bytes]:
        if self._further_columns:
            names = (STANDARD_NAMES.get(name, name) for name in (*COLUMNS, *self._further_columns))
            yield f'# global.columns = {" ".join(names)}\n'.encode()
        instances, twins = tee(instances)
        for text, (_, tokens) in zip(super()._spell_numbered(instances, name), twins, strict=True):
            yield Spelled(text, {SPACES: tokens.spaces()}) if isinstance(tokens, Tokenized) else text


def _check_extra(extra: Mapping[str, Slot]) -> None:
    if standard := {*COLUMNS, *UD_NAMES}.intersection(extra):
        raise ValueError(f'Bind {", ".join(sorted(standard))} by keyword, not in extra.')
    for key, slot in extra.items():
        name = comment_in(key)
        if name is not None and (name in ('', 'global.columns') or any(each in name for each in '=\t\r\n')):
            raise ValueError(f"A comment is bound by its name alone, as in '# genre'; got {key!r}.")
        if name and (
            fields := [field for field in fields_in(slot) if is_field(field) and kind_of(field).refuses_string]
        ):
            raise ValueError(
                f'{key!r} is one string for each sentence, and field {fields[0].name!r} takes a list of tokens. '
                'Use a LabelField or an encoder, or give it tokenize=.'
            )


def _lines_from_template(tokens: Sequence[Any]) -> str | None:
    """The lines of the usual sentence, whose tokens are all alike and whose cells are plain strings, in one step."""
    width = 1
    cells = tokens
    if tokens and type(tokens[0]) is not str:
        if not {list, tuple}.issuperset(map(type, tokens)) or set(map(len, tokens)) not in ({2}, {3}):
            return None
        width = len(tokens[0])
        cells = list(chain.from_iterable(tokens))
    if set(map(type, cells)) != {str}:
        return None
    joined = ''.join(cells)
    is_blank = width > 1 and not all(map(str.strip, cells))
    if is_blank or '\t' in joined or '\n' in joined or '\r' in joined:
        return None
    return _form(len(tokens), width) % tuple(cells)


@lru_cache(512)
def _form(n_tokens: int, width: int) -> str:
    cells = ('%s\t_\t_', '%s\t_\t%s', '%s\t%s\t%s')[width - 1] + '\t_' * 6
    return ''.join(f'{number}\t{cells}\n' for number in range(1, n_tokens + 1))
