"""Ops: filters, which act before planning, and sentence and batch ops, which act on each batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import numpy as np
import torch

from bucketdata.arrays.ragged import Array
from bucketdata.batches.batch import Batch
from bucketdata.building.build import Build
from bucketdata.fields.field import Field
from bucketdata.fields.kind import is_field, kind_of
from bucketdata.support.checks import overrides, whole_number
from bucketdata.transforms.sentence import Sentence

MODES = ('train', 'eval', 'test', 'infer')
Names = str | Iterable[str] | None


class Scope:
    """The modes or ids that an op is for: those that are named or, if the names start with '!', all the others."""

    def __init__(self, what: str, names: Names) -> None:
        given = [names] if isinstance(names, str) else list(() if names is None else names)
        self.names = {name.removeprefix('!') for name in given}
        self.excludes = names is None or any(name.startswith('!') for name in given)
        if self.excludes and not all(name.startswith('!') for name in given):
            raise ValueError(f"{what} must name either what to include or, with '!', what to exclude; got {given}.")

    def __contains__(self, name: str | None) -> bool:
        return (name in self.names) != self.excludes


class Op:
    def __init__(self, fn: Callable[..., Any] | None = None, *, mode: Names = None, ds_id: Names = None) -> None:
        self.fn = fn
        self.mode = Scope('mode', mode)
        self.ds_id = Scope('ds_id', ds_id)
        if unknown := self.mode.names.difference(MODES):
            raise ValueError(f'Unknown mode {min(unknown)!r}. The modes are {list(MODES)}.')
        self._takes_generator = fn is not None and _wants_generator(fn)

    def __repr__(self) -> str:
        return f'{type(self).__name__}({"" if self.fn is None else getattr(self.fn, "__name__", self.fn)})'

    def _call(self, item: Any, generator: torch.Generator | None) -> Any:
        if self.fn is None:
            raise NotImplementedError(f'{type(self).__name__} needs a function, or a __call__ method of its own.')
        return self.fn(item, generator) if self._takes_generator else self.fn(item)


class Filter(Op):
    """Keeps the sentences for which `fn(sentence)` is true. It runs before planning, and must agree on all ranks.

    Like every op, it can be limited by `mode` and by `ds_id`. Each takes a name or a list of names. A name such as
    `'!train'` means all but that one.
    """

    def __call__(self, sentence: Sentence) -> bool:
        return bool(self._call(sentence, None))


class SentenceOp(Op):
    """Edits a copy of each sentence. `fn(sentence)` or `fn(sentence, generator)` assigns values of the same length."""

    def __call__(self, sentence: Sentence, generator: torch.Generator) -> None:
        result = self._call(sentence, generator)
        if result is not None and result is not sentence:
            raise TypeError(
                f'{self!r} returned a {type(result).__name__}. Assign to the sentence: sentence.words = ...'
            )


class BatchOp(Op):
    """Edits each batch on the CPU. `fn(batch)` or `fn(batch, generator)` changes `batch.fields`, or returns a batch."""

    def __call__(self, batch: Any, generator: torch.Generator) -> Any:
        return self._call(batch, generator)


class LengthFilter(Filter):
    """Keeps sentences with `min_len <= len(sentence) < max_len`, counting `bos` and `eos` as `Dataset` does."""

    def __init__(
        self, *, min_len: int = 0, max_len: int | None = None, mode: Names = None, ds_id: Names = None
    ) -> None:
        super().__init__(mode=mode, ds_id=ds_id)
        self.min_len = whole_number('min_len', min_len, 0)
        self.max_len = np.inf if max_len is None else whole_number('max_len', max_len, self.min_len + 1)

    def __repr__(self) -> str:
        return f'LengthFilter(min_len={self.min_len}, max_len={self.max_len})'

    def __call__(self, sentence: Sentence) -> bool:
        return self.min_len <= len(sentence) < self.max_len


class WordDropout(BatchOp):
    """Replaces words with the field's `unk`, in training unless `mode` says otherwise.

    A word is dropped with probability `p`, or with `alpha / (alpha + its count in the data)`.
    """

    def __init__(
        self,
        field: Field,
        p: float | None = None,
        *,
        alpha: float | None = None,
        mode: Names = 'train',
        ds_id: Names = None,
    ) -> None:
        super().__init__(mode=mode, ds_id=ds_id)
        if not is_field(field) or getattr(field, 'unk', None) is None:
            raise ValueError(f'WordDropout needs a Field that has an unk token, got {field!r}.')
        if kind_of(field).windows:
            raise ValueError('WordDropout cannot drop the pieces of an encoder. Replace words in a SentenceOp.')
        if (p is None) == (alpha is None) or not 0 <= (p or 0) <= 1 or (alpha is not None and not alpha > 0):
            raise ValueError(f'Give either p, from 0 to 1, or alpha, above 0; got {p=}, {alpha=}.')
        self.field = field
        self.p = p or 0.0
        self.alpha = alpha

    def __repr__(self) -> str:
        return f'WordDropout({self.field.name}, {f"p={self.p}" if self.alpha is None else f"alpha={self.alpha}"})'

    def __call__(self, batch: Any, generator: torch.Generator) -> None:
        field = self.field
        tensors = batch.fields if isinstance(batch, Batch) else batch
        if not isinstance(tensors, MutableMapping):
            raise TypeError(f'{self!r} needs batches that are a Batch or a dict, got {type(batch).__name__}.')
        if isinstance(batch, Batch) and field.name not in tensors:
            return  # `output_keys` left the field out.
        kind = kind_of(field)
        ids = kind.spelled_out(tensors[field.name])
        is_packed = isinstance(batch, Batch) and batch._selection.build.shaping.packed and kind.is_packable
        has_pieces = ids.dim() > (1 if is_packed else 2)
        words = ids[..., 0] if has_pieces else ids
        chance = self.p if self.alpha is None else self._chance(batch, None if has_pieces else ids, self.alpha)
        dropped = torch.rand(words.shape, generator=generator, device='cpu') < chance
        for special, index in (
            (field.pad, field.pad_index),
            (field.bos, field.bos_index),
            (field.eos, field.eos_index),
        ):
            if special is not None:
                dropped &= words != index
        if isinstance(batch, Batch) and field.pad is None:
            lens = torch.tensor([len(row) for row in getattr(batch, field.name)], device='cpu')
            dropped &= torch.arange(words.shape[-1], device='cpu') < (lens.sum() if is_packed else lens[:, None])
        if has_pieces:
            ids = ids.masked_fill(dropped[..., None], field.pad_index)
            ids[..., 0].masked_fill_(dropped, field.unk_index)
        else:
            ids = ids.masked_fill(dropped, field.unk_index)
        tensors[field.name] = kind.spelled_like(tensors[field.name], ids)

    def _chance(self, batch: Any, ids: torch.Tensor | None, alpha: float) -> torch.Tensor:
        build = batch._selection.served_by if isinstance(batch, Batch) else None
        if ids is None or build is None:
            raise ValueError(f'{self!r} needs the word counts of a Dataset or a Mixture. For this data, give p.')
        return torch.from_numpy(alpha / (alpha + build.id_counts(self.field)[ids.numpy()]))


class Sometimes(Op):
    """Applies a sentence op to each sentence, or a batch op to each batch, with probability `p`."""

    def __init__(self, op: SentenceOp | BatchOp | Sometimes, p: float = 0.5) -> None:
        if not isinstance(op, SentenceOp | BatchOp | Sometimes):
            raise TypeError(f'Sometimes takes a SentenceOp or a BatchOp, got {op!r}. A filter may not be random.')
        if not 0 <= p <= 1:
            raise ValueError(f'p must be from 0 to 1, got {p!r}.')
        super().__init__()
        self.op = op
        self.p = p
        self.mode = op.mode
        self.ds_id = op.ds_id

    def __repr__(self) -> str:
        return f'Sometimes({self.op!r}, p={self.p})'

    def __call__(self, item: Any, generator: torch.Generator) -> Any:
        return self.op(item, generator) if torch.rand((), generator=generator, device='cpu') < self.p else None


def inner_op(op: Op) -> Op:
    """The op inside any `Sometimes`."""
    return inner_op(op.op) if isinstance(op, Sometimes) else op


def kept_by(op: Filter, build: Build, positions: Array) -> Array:
    """Those of the positions whose sentences a filter keeps."""
    if isinstance(op, LengthFilter) and not overrides(op, '__call__'):
        lens = build.lens[positions].astype(np.int64)
        is_kept = (op.min_len <= lens) & (lens < op.max_len)
    else:
        is_kept = np.array([op(build.rows.served(position)) for position in positions.tolist()], bool)
    kept: Array = positions[is_kept]
    return kept


def _wants_generator(function: Callable[..., Any]) -> bool:
    """Whether it has a second parameter that is required, or that is called `generator`."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:2]
    except ValueError:
        return False
    return any(p.kind != p.VAR_KEYWORD and (p.default is p.empty or p.name == 'generator') for p in parameters)
