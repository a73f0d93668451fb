"""`CustomField`: a kind of field that a user writes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from bucketdata.arrays.ids import COLUMN_KINDS, IdColumn, NamedArrays
from bucketdata.arrays.ragged import Array, Shard
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.tensors import Widen, as_lists
from bucketdata.errors import FormatError, StateError
from bucketdata.fields.counting import summed, token_counts
from bucketdata.fields.field import numbers_of
from bucketdata.fields.id_kind import IdKind
from bucketdata.fields.keys import table_digest
from bucketdata.fields.kind import Beside, GetCells, as_columns, kind_for, kind_of, refuse_hooks
from bucketdata.fields.placing import Placed, Placing, place_tokens, widened
from bucketdata.fields.raw import RawField
from bucketdata.fields.shards import arrays_shard
from bucketdata.fields.tokens import holds_integers
from bucketdata.fields.vocab import Vocab
from bucketdata.support.checks import overrides, shorten
from bucketdata.support.fingerprint import Fingerprinter, PartlyKeyed
from bucketdata.support.tagged_json import TaggedJSON

_WORDS = 'words'


class Part(NamedTuple):
    """Describes one array that a `CustomField` makes for each sentence.

    Attributes:
        axes: A name for each axis, or `()` for one number. If the first is `'words'`, the array is padded or packed as
            other fields are. If it is an encoder's name, the array has an entry for each of that encoder's pieces.
            `('words', 'words')` is a chart. An axis with any other name is padded to the batch's longest.
        pad: What fills the padding.
    """

    axes: tuple[str, ...]
    pad: float = 0


class CustomField(RawField, PartlyKeyed):
    """The base of a field of your own. A subclass sets `parts` and defines `encode`.

    Args:
        name: What batches and sentences call this field.
        cache_key: Stands for your code where the cache cannot read it or should not try it. Change it with that code.

    Attributes:
        parts: A `Part` for each array that `encode` returns, by name.
        reads: The columns that it reads beside the one that it is bound to, named as the transform names them.
    """

    parts: Mapping[str, Part] = {}
    reads: Sequence[Any] = ()
    vocab: Vocab

    def __init__(self, name: str, *, cache_key: str | None = None) -> None:
        super().__init__(name)
        if cache_key is not None:
            self.cache_key = cache_key

    def encode(self, cell: Any, *others: Any) -> Mapping[str, Any]:
        """Return one sentence's numbers for each part, given its cell and those of `reads`. Lists may be ragged."""
        raise NotImplementedError(f'{type(self).__name__} must define encode(cell, *others).')

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        """Return the strings that `build` counts in one sentence. A field that defines this has a `vocab`."""
        return ()

    def build(self, data: Any, min_freq: int = 1) -> CustomField:
        """Make `vocab` from what `tokens` gives, unless there is one. `<pad>` is 0, and `<unk>` is 1."""
        if kind_of(self).uses_vocab and not hasattr(self, 'vocab'):
            self.vocab = Vocab(summed(token_counts(data, self)), min_freq, ['<pad>', '<unk>'], unk_index=1)
        return self

    def key(self) -> Any:
        """Return all that decides the ids, apart from the class's code, for the cache. By default: every attribute."""
        return sorted((name, value) for name, value in vars(self).items() if name != 'vocab')

    def assemble(self, tensors: Mapping[str, torch.Tensor], lengths: Mapping[str, torch.Tensor]) -> Any:
        """Return what the batch holds. By default that is the tensor of the only part, or else a dict of all.

        `tensors` has each part's tensor. `lengths` has, for each part, how long each sentence's first axis is, as
        `[B]`. Both are on the CPU.
        """
        return _one_or_all(tensors)

    def to_cell(self, value: Any, cell: Any, *others: Any) -> Any:
        """Return an assigned value as the field's own column holds it. By default it stays as it is."""
        return value


class PartsColumn:
    """An id column for each part. Its lengths are those of the first that lies along the words."""

    def __init__(self, layer: NamedArrays, main: str | None) -> None:
        self._arguments = layer, main
        self.parts: dict[str, IdColumn] = {}
        for part, meta in layer.meta['parts'].items():
            arrays = {name.rpartition('/')[2]: a for name, a in layer.arrays.items() if name.rpartition('/')[0] == part}
            self.parts[part] = COLUMN_KINDS[meta['kind']](SimpleNamespace(arrays=arrays, meta=meta))
        self.has_tokens = main is not None
        self.lengths = self.sizes = self.parts[main or next(iter(self.parts))].lengths

    def __reduce__(self) -> tuple[Any, ...]:
        return PartsColumn, self._arguments

    def value(self, row: int) -> Any:
        return _one_or_all({part: column.value(row) for part, column in self.parts.items()})


@kind_for(CustomField)
class CustomKind(IdKind):
    field: CustomField

    def __init__(self, field: CustomField, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        refuse_hooks(field, hooks, 'Do that work in encode')
        self._parts = field.parts
        for name, part in self._parts.items() or [('', None)]:
            if fault := _fault_in(name, part):
                raise TypeError(
                    f"{type(field).__name__}.parts must be like {{'ids': Part(('words',), pad=0)}}: {fault}."
                )
        self.reads = as_columns(field.reads)
        self.uses_vocab = overrides(field, 'tokens')
        self._main = next((name for name, part in self._parts.items() if part.axes[:1] == (_WORDS,)), None)
        self.is_chart = self._main is not None and self._parts[self._main].axes == (_WORDS, _WORDS)
        self.is_packable = self._main is not None and not self.is_chart

    def key(self, printer: Fingerprinter) -> dict[str, Any]:
        described = {
            'class': type(self.field),
            'parts': [[name, *part] for name, part in self._parts.items()],
            'cache_key': self.cache_key,
            'attributes': self.field.key(),
        }
        description = {name: printer.digest(value) for name, value in described.items()}
        return {**description, 'vocabulary': table_digest(getattr(self.field, 'vocab', None), printer)}

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        given = self.field.tokens(cell, *others)
        tokens = [] if isinstance(given, str) else list(given)
        if isinstance(given, str) or not all(isinstance(token, str) for token in tokens):
            raise ValueError(f'tokens must return a list of strings, and gave {shorten(repr(tokens or given))}')
        return tokens

    def require_ready(self, class_names: Callable[[], list[str] | None], corpus_name: str) -> None:
        if self.uses_vocab and not hasattr(self.field, 'vocab'):
            raise StateError(f'Field {self.field.name!r} has no vocabulary. Call its build(dataset) first.')

    def ids(self, cell: Any, *others: Any) -> Any:
        encoded = self.field.encode(cell, *others)
        if not isinstance(encoded, Mapping) or encoded.keys() != self._parts.keys():
            raise ValueError(f'encode must return a dict of {list(self._parts)}, and gave {shorten(repr(encoded))}')
        return _one_or_all({name: _tensor(name, part, encoded[name]) for name, part in self._parts.items()})

    def length(self, ids: Any) -> int | None:
        return None if self._main is None else len(self._by_part(ids)[self._main])

    def length_of_cells(self, cell: Any, *others: Any) -> int | None:
        if self._main is not None and self.uses_vocab and not hasattr(self.field, 'vocab'):
            return len(cell)
        return None if self._main is None else super().length_of_cells(cell, *others)

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        cells = get_cells()
        cell = self.field.to_cell(value, *cells)
        if self.uses_vocab and holds_integers(cell) and not holds_integers(cells[0]):
            raise FormatError(
                f'Field {self.field.name!r} holds strings, and was assigned numbers. If they are ids, decode them with '
                'field.vocab[ids], before you assign them or in to_cell. If they are the labels, make them strings.'
            )
        return cell

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        arrays: dict[str, Array] = {}
        metas = {}
        for name, (axes, pad) in self._parts.items():
            rows = [np.asarray(self._by_part(ids)[name]) for ids in values]
            own, metas[name] = arrays_shard(rows, len(axes), pad, axes == (_WORDS, _WORDS))
            arrays |= {f'{name}/{key}': array for key, array in own.items()}
        return arrays, {'parts': metas}

    def open(self, layer: NamedArrays, codec: TaggedJSON, neighbourhoods: Callable[[], list[Any]]) -> PartsColumn:
        return PartsColumn(layer, self._main)

    def column_of(self, values: list[Any], origins: Sequence[Any]) -> PartsColumn:
        return PartsColumn(self.small_layer(values), self._main)

    def check(self, column: Any, beside: Beside) -> None:
        """Raise unless each part has an entry for each word or piece.

        A part along the words may have or lack entries for `bos` and `eos`, but must do so alike in every sentence.
        """
        for name, part in self._parts.items():
            if misplaced := beside.encoders.keys() & part.axes[1:]:
                raise TypeError(
                    f'Part {name!r} of field {self.field.name!r} may lie along {min(misplaced)!r} only in its first '
                    'axis. Give the others another name.'
                )
            axis = part.axes[0] if part.axes else None
            if not len(beside.rows) or (axis != _WORDS and axis not in beside.encoders):
                continue
            found = column.parts[name].lengths[beside.rows].astype(np.int64)
            if axis == _WORDS:
                expected = beside.lens(self.field.name)
                gap = int(np.median(found - expected))
                expected += gap if abs(gap) <= 2 else 0
            else:
                expected = beside.encoders[cast(str, axis)][1].n_pieces[beside.rows]
            for position in np.flatnonzero(found != expected)[:1].tolist():
                raise FormatError(
                    f'{beside.locate(int(beside.rows[position]))}: part {name!r} of field {self.field.name!r} has '
                    f'{found[position]} entries along {axis!r}, where {expected[position]} were expected. '
                    'Give it one for each, or give that axis another name.'
                )

    def padded_columns(self, column: Any) -> list[IdColumn]:
        return list(column.parts.values())

    def place(self, ids: Taken, placing: Placing) -> Placed:
        placed = {name: self._place_part(name, part, ids.part(name), placing) for name, part in self._parts.items()}
        return Placed((placed, ids), placed[self._main].lengths if self._main else None)

    def assemble(self, placed: Placed, placing: Placing) -> list[Any]:
        by_part, ids = placed.items
        # A transfer fills its tensors only later, so the user's code must get others, which it can read now.
        widen = Widen() if overrides(self.field, 'assemble') else placing.widen
        tensors = {name: widened(each.items, widen) for name, each in by_part.items()}
        lengths = {name: ids.by_batch(ids.part(name).lengths()) for name in by_part}
        return [
            self.field.assemble(
                {name: tensors[name][number] for name in by_part},
                {name: torch.from_numpy(lengths[name][number]) for name in by_part},
            )
            for number in range(len(placing.extras))
        ]

    def n_cells(self, composed: Any, is_packed: bool, is_counted: bool) -> int:
        tensor = composed.get(self._main) if isinstance(composed, Mapping) else composed
        return super().n_cells(tensor, is_packed, is_counted) if self._main else 0

    def _place_part(self, name: str, part: Part, ids: Taken, placing: Placing) -> Placed:
        if part.axes == (_WORDS, _WORDS):
            return Placed(ids.gather(placing.extras))
        if part.axes[:1] == (_WORDS,):
            return place_tokens(ids, placing._replace(whole=lambda: placing.whole().part(name)))
        if part.axes and (found := placing.encoder(part.axes[0])):
            return Placed(found[0].along_pieces(found[1], ids))
        return Placed(ids.gather((0,) * len(placing.extras)))

    def _by_part(self, ids: Any) -> Mapping[str, Any]:
        return ids if isinstance(ids, Mapping) else dict.fromkeys(self._parts, ids)


def _fault_in(name: Any, part: Any) -> str | None:
    if not (isinstance(name, str) and name and isinstance(part, Part)):
        return f'it needs a name and a Part for each array, and has {name!r}: {part!r}'
    if not isinstance(part.axes, tuple):
        return f'the axes of {name!r} must be a tuple, and are {part.axes!r}'
    if type(part.pad) not in (int, float):
        return f'the pad of {name!r} must be a number, and is {part.pad!r}'
    if _WORDS in part.axes[1:] and part.axes != (_WORDS, _WORDS):
        return f"{name!r} may have 'words' only as its first axis, or as both of a chart. Give the others another name"
    return None


def _one_or_all(by_part: Mapping[str, Any]) -> Any:
    return dict(by_part) if len(by_part) > 1 else next(iter(by_part.values()))


def _tensor(name: str, part: Part, value: Any) -> torch.Tensor:
    rank = len(part.axes)
    if not isinstance(value, torch.Tensor | np.ndarray) or value.shape == (0,):
        # The size of each axis is that of its longest list.
        level = [as_lists(value)]
        shape: list[int] = []
        while len(shape) < rank and all(isinstance(each, list) for each in level):
            shape.append(max(map(len, level), default=0))
            level = list(chain.from_iterable(level))
        array = _numbers(name, [_padded(as_lists(value), shape, part.pad)])[0, ...]
        value = array if array.size else array.reshape(shape)
    tensor = torch.from_numpy(np.array(_numbers(name, value)))
    if tensor.dim() != rank or (part.axes == (_WORDS, _WORDS) and tensor.shape[0] != tensor.shape[1]):
        raise ValueError(f'part {name!r} has the axes {part.axes}, and encode gave the shape {list(tensor.shape)}')
    return tensor


def _numbers(name: str, value: Any) -> Array:
    try:
        return numbers_of(value)
    except (TypeError, ValueError):
        found = shorten(repr(value[0] if isinstance(value, list) else value))
        raise ValueError(f'part {name!r} needs numbers that fit int64 or float32, and encode gave {found}') from None


def _padded(items: Any, shape: list[int], pad: float) -> Any:
    if len(shape) < 2:
        return items + [pad] * (shape[0] - len(items)) if shape else items
    return [_padded(item, shape[1:], pad) for item in items + [[]] * (shape[0] - len(items))]
