"""The kind of a `Field`: an id for each token. Where it can, it works once for each distinct token."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from bucketdata.arrays.ids import Column, IdColumn, NamedArrays, Sequences
from bucketdata.arrays.interned import WHOLE_CELLS, MergedColumn, TextColumn
from bucketdata.arrays.ragged import INT64, Array, Shard, narrow, offsets_of, promote, sum_rows
from bucketdata.arrays.strings import Strings
from bucketdata.arrays.taken import Taken
from bucketdata.arrays.tensors import Widen
from bucketdata.errors import FormatError
from bucketdata.fields.counting import TokenCounts, sorted_counts, summed
from bucketdata.fields.field import Field, dtype_with_specials, ids_of
from bucketdata.fields.id_kind import IdKind, TypeIds
from bucketdata.fields.keys import is_plain_vocab, is_vouched_for, table_digest
from bucketdata.fields.kind import GetCells, kind_for
from bucketdata.fields.placing import Placed, Placing, place_tokens, widened
from bucketdata.fields.shards import arrays_shard, objects_shard
from bucketdata.fields.tokenwise import token_function
from bucketdata.fields.vocab import Vocab
from bucketdata.support.checks import map_located, read_numbers
from bucketdata.support.fingerprint import Fingerprinter
from bucketdata.support.tagged_json import TaggedJSON

_SETTINGS = ('pad', 'unk', 'bos', 'eos', 'lower', 'use_vocab', 'fix_len', 'cache_key')
_NUMPY_TYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_NUMPY_TYPES |= {torch.float16, torch.float32, torch.float64}


class TypeGroup(NamedTuple):
    """What some types become. With subwords, type `t` is the next `lengths[t]` of `tokens[pieces]`."""

    tokens: Strings | list[Any]
    counts: Array
    pieces: Array | None = None
    lengths: Array | None = None


class Ends(NamedTuple):
    """What goes before and after each sentence, if anything does."""

    bos: int | None
    eos: int | None

    def around(self, values: Array, offsets: Array) -> tuple[Array, Array]:
        given = [end for end in self if end is not None]
        if not given:
            return values, offsets
        offsets = offsets + np.arange(len(offsets)) * len(given)
        result = np.empty(offsets[-1], np.result_type(values, narrow(np.array(given))))
        is_token = np.ones(len(result), bool)
        if self.bos is not None:
            result[offsets[:-1]] = self.bos
            is_token[offsets[:-1]] = False
        if self.eos is not None:
            result[offsets[1:] - 1] = self.eos
            is_token[offsets[1:] - 1] = False
        result[is_token] = values
        return result, offsets


@kind_for(Field)
class TokensKind(IdKind):
    field: Field
    # The axes of a sentence's ids.
    rank = 1
    # The attributes that do not change the stored ids.
    unkeyed: tuple[str, ...] = ()
    decoding = 'tokenizer.convert_ids_to_tokens(ids)'

    def __init__(self, field: Field, hooks: frozenset[str]) -> None:
        super().__init__(field, hooks)
        self.uses_vocab = field.use_vocab
        self.runs_own_code = not hooks.isdisjoint({'preprocess', 'transform'})
        self.reads_tokens = self.needs_list = self.is_tokenwise() and not self.runs_own_code
        self.takes_number = self.needs_list and field.fn is None and self.has_single_values()
        is_plain = field.fn in (None, int, float) and field.tokenize is None and not field.lower
        kinds = self.text_kinds() + (WHOLE_CELLS if is_plain and self.has_single_values() else ())
        self.counted_by_type = () if 'preprocess' in hooks else kinds
        self.encoded_by_type = () if self.runs_own_code else kinds

    @property
    def needs_probe(self) -> bool:  # type: ignore[override]
        is_known = is_vouched_for(self.field.fn) and is_vouched_for(self.field.tokenize)
        return self.runs_own_code or not is_known or not is_plain_vocab(getattr(self.field, 'vocab', {}))

    def is_tokenwise(self) -> bool:
        return self.field.tokenize is None and (self.field.fn is None or token_function(self.field.fn) is not None)

    def has_single_values(self) -> bool:
        """Whether a cell may be one value for its whole sentence."""
        return self.rank == 1 and not self.uses_vocab and self.field.bos is None and self.field.eos is None

    def is_by_type(self, column: MergedColumn) -> bool:
        """Whole cells are types only if each is a single value."""
        if column.kind not in WHOLE_CELLS:
            return True
        firsts = column.types.first_bytes()
        return not np.isin(firsts, list(b'[{n' if column.kind == 'value' else b'[ ')).any()

    def text_kinds(self) -> tuple[str, ...]:
        """The kinds of text column whose types the field can take one by one."""
        return ('text', 'json') if self.is_tokenwise() else ()

    def key(self, printer: Fingerprinter) -> dict[str, Any]:
        field = self.field
        attributes = dict(vars(field))
        description: dict[str, Any] = {name: repr(attributes.pop(name, None)) for name in _SETTINGS}
        key = self.cache_key
        description['cache_key'] = repr(key) if isinstance(key, str | int | None) else printer.digest(key)
        # Earlier releases cached other ids for specials that are numbers.
        if any(isinstance(special, Real) for special in (field.pad, field.unk, field.bos, field.eos)):
            description['specials'] = 'looked up' if field.use_vocab else 'as given'
        description['class'] = printer.digest(type(field))
        for name in ('fn', 'tokenize'):
            function = attributes.pop(name, None)
            description[name] = None if function is None else printer.digest(function)
        if 'vocab' in attributes:
            description['vocabulary'] = table_digest(attributes.pop('vocab'), printer)
        for name in self.unkeyed if self.runs_own_code else (*self.unkeyed, 'embed'):
            attributes.pop(name, None)
        description['other attributes'] = printer.digest(sorted(attributes.items()))
        return description

    def answers(self, sample: list[tuple[Any, ...]], with_ids: bool) -> list[Any]:
        is_own = 'transform' in self.hooks or not isinstance(getattr(self.field, 'vocab', {}), Vocab | dict)
        return super().answers(sample, with_ids and is_own)

    def is_outdated(self, layer: NamedArrays, cells: Iterable[Any]) -> bool:
        """Numbers of 2**63 and more were wrapped around."""
        arrays = (layer.arrays[name] for name in ('values', 'head') if name in layer.arrays)
        return not self.uses_vocab and any(each.dtype == np.int64 and each.min(initial=0) < -(2**31) for each in arrays)

    def tokens(self, cell: Any, *others: Any) -> Iterable[Any]:
        tokens = self.field.preprocess(cell)
        return () if isinstance(tokens, Real) and not self.uses_vocab else cast(Iterable[Any], tokens)

    def length_of_cells(self, cell: Any, *others: Any) -> int | None:
        if 'transform' in self.hooks and (hasattr(self.field, 'vocab') or not self.uses_vocab):
            return super().length_of_cells(cell)
        n_tokens = self.n_tokens(cell)
        return n_tokens if n_tokens is None else n_tokens + (self.field.bos is not None) + (self.field.eos is not None)

    def n_tokens(self, cell: Any) -> int | None:
        """Without `bos` and `eos`, and without the vocabulary."""
        tokens = cell if self.reads_tokens else self.field.preprocess(cell)
        if not self.uses_vocab and isinstance(tokens := read_numbers(tokens), Real):
            return None
        return len(list(tokens))

    def to_cell(self, value: Any, get_cells: GetCells) -> Any:
        """Whole numbers are refused in a field of strings, since a model's ids would be written as labels."""
        field = self.field
        if not field.use_vocab or not holds_integers(value) or holds_integers(cell := get_cells()[0]):
            return value
        tokens = (token for token in getattr(field, 'vocab', ()) if token not in field.specials)
        if isinstance(next(tokens, None), str) and (field.fn is None or cell is not None):
            call = 'field.vocab[ids]' if isinstance(field.vocab, Vocab) and not self.is_label else self.decoding
            raise FormatError(
                f'Field {field.name!r} holds strings, and was assigned numbers. If they are ids, decode those of each '
                f'sentence with {call}, without bos, eos and padding. If they are the labels, assign them as strings.'
            )
        return value

    def group(self, types: Strings | list[Any], counts: Array, first: int, text_kind: str) -> TypeGroup:
        """`first` is the number of the first of these types, for errors."""
        if text_kind in WHOLE_CELLS:
            types = map_located(self.field.preprocess, list(types), first)
            return TypeGroup(types if self.uses_vocab else map_located(read_numbers, types, first), counts)
        if self.field.fn is not None:
            types = map_located(token_function(self.field.fn), list(types), first)
        if self.field.lower:
            types = types.lower() if isinstance(types, Strings) else map_located(str.lower, types, first)
        return TypeGroup(types, counts)

    def groups(self, column: MergedColumn) -> Iterator[TypeGroup]:
        for first, types in column.decoded_types():
            yield self.group(types, column.counts[first : first + len(types)], first, column.kind)

    def count_types(self, column: MergedColumn) -> TokenCounts | None:
        if not self.is_by_type(column):
            return None
        tables = []
        counts = []
        for group in self.groups(column):
            counts.append(group.counts)
            try:
                tables.append(group.tokens if isinstance(group.tokens, Strings) else Strings.of(group.tokens))
            except (TypeError, UnicodeEncodeError):
                return sorted_counts(self.field, summed((each.tokens, each.counts) for each in self.groups(column)))
        # Not a dict, since millions of Python's strings would not fit a building process.
        tokens, places = Strings.concat(tables).distinct()
        return tokens, np.bincount(places, joined(counts), len(tokens)).astype(np.int64)

    def encode_types(self, column: MergedColumn) -> TypeIds | None:
        """`None` if the tokens turn out to be anything but single numbers."""
        if not self.is_by_type(column):
            return None
        ids = []
        lengths = []
        dtypes = []
        try:
            for group in self.groups(column):
                own = ids_of(self.field, group.tokens, group.counts)
                if own.ndim != 1:
                    return None
                ids.append(narrow(own) if group.pieces is None else narrow(own).take(group.pieces))
                lengths.append(group.lengths)
                dtypes += [own.dtype] if len(ids[-1]) else []
        except ValueError:
            return None
        dtype = promote(dtypes)
        if dtype == np.bool_ and (self.field.bos is not None or self.field.eos is not None or self.has_pieces):
            dtype = INT64
        meta = {'dtype': dtype_with_specials(self.field, dtype).name, 'pad': self.field.pad_index}
        if column.kind in WHOLE_CELLS:
            meta['kind'] = 'scalars'
        return self.type_ids(meta, joined(ids), lengths)

    def type_ids(self, meta: dict[str, Any], ids: Array, lengths: list[Any]) -> TypeIds:
        """How the column follows from the `ids` of its types, of which each group has `lengths` if they are pieces."""
        field = self.field
        ends = Ends(None if field.bos is None else field.bos_index, None if field.eos is None else field.eos_index)
        padding = {'values': narrow(np.array([field.pad_index]))}
        return TypeIds({'kind': 'sequences', **meta}, [padding], ids, partial(_sequences, ends))

    def types_giving(self, column: MergedColumn, tokens: Container[Any]) -> list[int]:
        found = []
        for group in self.groups(column):
            is_given = np.array([token in tokens for token in group.tokens], bool)
            if group.pieces is not None and group.lengths is not None:
                is_given = sum_rows(is_given.take(group.pieces), offsets_of(group.lengths)) > 0
            found.append(is_given)
        return np.flatnonzero(joined(found)).tolist()

    def remark_on_unseen(self, total: int, examples: list[str]) -> str:
        if self.field.unk is None:
            return (
                f'has no unk, and gives id {self.field.unk_index} to {total} label(s) that its vocabulary has never '
                f'seen, such as {", ".join(examples)}. Give it an unk, or build it on this data too.'
            )
        return (
            f'gives unk to {total} piece(s) that its vocabulary lacks, such as {", ".join(examples)}. '
            'If tokens were added to the tokenizer, set field.vocab = tokenizer.vocab.'
        )

    def to_shard(self, values: list[Any], codec: TaggedJSON | None) -> Shard:
        if not all(type(value) is torch.Tensor and value.dtype in _NUMPY_TYPES for value in values):
            return objects_shard(values, codec)
        # An empty list of tokens has one axis, however many its tokens would have had.
        ranks = {value.dim() for value in values if value.numel() or value.dim() > 1} or {self.rank}
        rank = ranks.pop()
        if ranks or (rank == 0 and any(value.dim() for value in values)):
            return objects_shard(values, codec)
        arrays = [value.numpy(force=True) if value.dim() == rank else np.zeros((0,) * rank) for value in values]
        shard, meta = arrays_shard(arrays, rank, self.field.pad_index, self.is_chart)
        dtypes = [dtype_with_specials(self.field, np.dtype(name)).name for name in meta['dtypes']]
        return shard, {**meta, 'dtypes': dtypes}

    def is_cheap(self, column: Column) -> bool:
        return isinstance(column, Sequences)

    def place(self, ids: Taken, placing: Placing) -> Placed:
        if all(isinstance(column, IdColumn) for column in ids.columns.values()):
            return self.place_arrays(ids, placing)
        # What a field's own `transform` gave becomes a small column of tensors first.
        tensors = [torch.as_tensor(value) for value in ids.values()]
        odd_type = next((each.dtype for each in tensors if each.dtype == torch.bfloat16), None)
        column = self.column_of([each.float() for each in tensors] if odd_type else tensors, ids.origins())
        if not isinstance(column, IdColumn):
            raise TypeError(f'Field {self.field.name!r} must give all sentences tensors with equally many axes.')
        small = Taken.of(column, len(tensors))
        return self.place_arrays(small, placing._replace(whole=lambda: small))._replace(dtype=odd_type)

    def place_arrays(self, ids: Taken, placing: Placing) -> Placed:
        if self.uses_vocab:
            return place_tokens(ids, placing)
        is_vector = _are_vectors(ids, placing) and self.field.name not in placing.shaping.size_by
        placed = Placed(ids.gather((0,) * len(placing.extras))) if is_vector else place_tokens(ids, placing)
        # If one corpus has floats, so do the batches that happen to have none of its sentences.
        dtype = placing.whole().dtype
        if dtype is None or all(stack.dtype == dtype for stack in placed.items):
            return placed
        return placed._replace(items=[stack._replace(dtype=dtype) for stack in placed.items])

    def assemble(self, placed: Placed, placing: Placing) -> list[Any]:
        if placed.dtype is None:
            return widened(placed.items, placing.widen)
        return [tensor.to(placed.dtype) for tensor in widened(placed.items, Widen())]


def _are_vectors(ids: Taken, placing: Placing) -> bool:
    """Equally many floats are scores of the whole sentence, beside running text or an encoder's words of any number."""
    shaping = placing.shaping
    if not placing.encoders or not (shaping.packed or shaping.multiple > 1):
        return False
    if not all(type(column) is Sequences and column.dtype.kind == 'f' for column in ids.columns.values()):
        return False
    length = placing.whole().common_length
    if length is None:
        return False
    for _, placed in filter(None, map(placing.encoder, placing.encoders)):
        if any(rows.passages.characters is not None for rows in placed.items):
            return True
    shortest = int(placing.all_lens.min())
    longest = int(placing.all_lens.max())
    return shortest < longest or abs(longest - length) > 2


def holds_integers(value: Any) -> bool:
    """Judged by the first entry that is not `None`."""
    if isinstance(value, (list, tuple, range)) or (isinstance(value, np.ndarray) and value.dtype == object):
        for item in value.flat if isinstance(value, np.ndarray) else value:
            if item is not None:
                return type(item) is not str and holds_integers(item)
        return False
    if isinstance(value, torch.Tensor):
        return not value.is_floating_point() and value.dtype != torch.bool
    return value.dtype.kind in 'iu' if isinstance(value, np.ndarray | np.generic) else type(value) is int


def joined(arrays: list[Any]) -> Array:
    return np.concatenate(arrays) if arrays else np.zeros(0, np.uint8)


def _sequences(ends: Ends, chunk: TextColumn, ids: Array) -> dict[str, Array]:
    values, offsets = ends.around(ids.take(chunk.ids), chunk.offsets)
    return {'values': values, 'shapes': narrow(np.diff(offsets))[:, None]}
