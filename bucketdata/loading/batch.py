"""A batch: some sentences, and their fields composed into tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from bucketdata.checks import never_stopping
from bucketdata.columns.arrays import Array
from bucketdata.errors import StateError
from bucketdata.fields.by_sentence import numericalize
from bucketdata.fields.field import Field, RawField
from bucketdata.fields.hooks import overrides
from bucketdata.formats.sentence import RowIds, Sentence
from bucketdata.formats.transform import Transform
from bucketdata.loading.table import Selection, Table
from bucketdata.loading.tensors import default_device, map_tensors, move, widen
from bucketdata.sampling.passes import Step

Widen = Callable[[Array, np.dtype[Any]], torch.Tensor]
_INT64 = np.dtype(np.int64)
# Every sentence has these. Trainers probe a batch for such names, and must not find lists.
_SENTENCE_INTERFACE = frozenset({'transform', 'values', 'maps', 'size', 'numericalize'})


class Batch:
    """Unpacks into its composed fields, while `len` counts its sentences.

    `batch[i]` and `batch.fields[name]` are padded tensors. Reading `batch.<name>` gives each sentence's unpadded ids,
    and assigning to it sets each sentence's raw value, which is how predictions are recorded.

    `step_tokens` is the sum of `lens` over all ranks' batches at this step, where a `Sampler` planned it.
    """

    fields: dict[str, Any]
    step_tokens: int | None
    _rows: Selection | list[Sentence]
    _lens: torch.Tensor | None
    _width: int
    _composed: dict[str, RawField]

    def __init__(self, sentences: Iterable[Sentence]) -> None:
        rows = sentences if isinstance(sentences, Selection) else list(sentences)
        tokens = rows.step.tokens if isinstance(rows, Selection) else None
        vars(self).update(_rows=rows, _lens=None, _width=0, _composed={}, fields={}, step_tokens=tokens)

    def __repr__(self) -> str:
        shapes = (
            f'{name}={list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__}'
            for name, value in self.fields.items()
        )
        device = [] if self._lens is None else [f'device={self._lens.device}']
        return f'Batch({", ".join([f"{len(self)} sentences", *shapes, *device])})'

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fields.values())

    def __getitem__(self, position: int | slice) -> Any:
        return list(self.fields.values())[position]

    def __getattr__(self, name: str) -> list[Any]:
        if not name.startswith('_'):
            rows = self._rows
            if isinstance(rows, Selection) and rows.table.has(name):
                return rows.table.values(name, rows.indices)
            if name in self._composed or (rows and name in rows[0].fields):
                return self._values(self._composed.get(name) or RawField(name))
            if rows and hasattr(rows[0], name) and name not in _SENTENCE_INTERFACE:
                return [getattr(sentence, name) for sentence in self.sentences]
        raise AttributeError(f'The batch has no field or sentence attribute {name!r}. Its fields are {self.names}.')

    def __setattr__(self, name: str, values: Any) -> None:
        if name.startswith('_') or name in ('fields', 'step_tokens'):
            vars(self)[name] = values
            return
        if hasattr(Batch, name) or name in ('transform', 'values'):
            raise AttributeError(f'batch.{name} cannot be assigned. Choose another name for it.')
        values = list(values)
        if len(values) != len(self):
            raise ValueError(f'batch.{name} needs a value for each of {len(self)} sentences, and got {len(values)}.')
        for sentence, value in zip(self.sentences, values, strict=True):
            setattr(sentence, name, value)

    def __getstate__(self) -> dict[str, Any]:
        state, rows = dict(vars(self)), self._rows
        if isinstance(rows, Selection) and torch.utils.data.get_worker_info() is not None:
            # The sentences stay behind: predictions must land on the main process's own.
            step = Step(rows.indices.tolist())
            vars(step).update(vars(rows.step))
            state.update(_rows=(rows.table.lineage, step), _composed=list(self._composed))
        elif isinstance(rows, Selection):
            state.update(_rows=self.sentences, _known_indices=self.indices)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state['_rows'], tuple):
            table = Table.find(state['_rows'][0])
            if table is None:
                raise StateError('A batch from a worker arrived after its dataset was dropped. Keep the loader alive.')
            self._rows = Selection(table, state['_rows'][1])
            self._composed = {f.name: f for f in table.transform._all_fields() if f.name in state['_composed']}

    @property
    def sentences(self) -> list[Sentence]:
        """In memory, these are the dataset's own objects."""
        return self._rows.sentences if isinstance(self._rows, Selection) else self._rows

    @property
    def names(self) -> list[str]:
        """The composed fields' names, in order."""
        return list(self.fields)

    @property
    def indices(self) -> torch.Tensor:
        """The sentences' positions in their dataset, on the CPU."""
        if isinstance(self._rows, Selection):
            return torch.from_numpy(self._rows.indices.copy())
        if '_known_indices' in vars(self):
            return torch.as_tensor(vars(self)['_known_indices']).clone()
        return torch.tensor(
            [_position(sentence, number) for number, sentence in enumerate(self._rows)], dtype=torch.long
        )

    @property
    def corpora(self) -> list[str] | None:
        """Each row's corpus, in a batch of a `Mixture`."""
        return self._rows.table.corpora(self._rows.indices) if isinstance(self._rows, Selection) else None

    @property
    def lens(self) -> torch.Tensor:
        """[B] lengths with `bos` and `eos`. A new tensor at every access."""
        return torch.from_numpy(self._host_lens().astype(np.int64)) if self._lens is None else self._lens.clone()

    @property
    def mask(self) -> torch.Tensor:
        """[B, L], true for tokens. A new tensor at every access, so it may be edited."""
        lens = self.lens
        width = int(self._host_lens().max(initial=0)) if self._lens is None else self._width
        return torch.arange(width, device=lens.device) < lens[:, None]

    def compose(self, transform: Transform) -> Batch:
        """Compose the transform's active fields, on the current CUDA device if there is one."""
        self._compose(transform.flattened_fields)
        vars(self).update(vars(self.to(default_device())))
        return self

    def flatten(self, name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """A subword field as a transformer takes it: `input_ids`, `attention_mask`, and each word's first position.

        The first two are [B, pieces], and the third is [B, L] with 0 for padding.
        """
        pieces, field = self.fields.get(name), self._composed.get(name)
        if not isinstance(field, Field) or field.pad is None or getattr(pieces, 'ndim', 0) != 3:
            raise ValueError(f'{name!r} is not a composed SubwordField with a pad token. The fields are {self.names}.')
        assert pieces is not None
        places = torch.arange(pieces.shape[2], device=pieces.device)
        counts = (pieces.ne(field.pad_index) * (places + 1)).amax(2)
        if pieces.shape[1] == self._width:
            # A word may be spelled like the pad token.
            counts = counts.maximum(self.mask.long())
        totals = counts.sum(1)
        multiple = self._rows.table.multiple if isinstance(self._rows, Selection) else 1
        attended = torch.arange(-(-int(totals.max()) // multiple) * multiple, device=pieces.device) < totals[:, None]
        ids = pieces.new_full(attended.shape, field.pad_index).masked_scatter(
            attended, pieces[places < counts[..., None]]
        )
        return ids, attended.long(), (counts.cumsum(1) - counts) * (counts > 0)

    def shrink(self, batch_size: int | None = None) -> Batch:
        """An uncomposed batch of that many of these sentences, half by default, chosen at random."""
        size = len(self) // 2 if batch_size is None else batch_size
        if size <= 0:
            raise RuntimeError('The batch cannot shrink to no sentences. If one is too much, lower max_len.')
        chosen = np.random.default_rng().permutation(len(self))[:size]
        sentences = [self.sentences[position] for position in chosen]
        if not isinstance(self._rows, Selection):
            return Batch(sentences)
        selection = Selection(self._rows.table, self._rows.indices[chosen])
        selection.sentences = sentences
        return Batch(selection)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """A batch of the same sentences with its tensors on `device`."""
        moved: Batch = move(self, device, non_blocking)
        return moved

    def pin_memory(self) -> Batch:
        """A batch of the same sentences in pinned memory. Without CUDA, nothing is pinned."""
        pin = torch.cuda.is_available()
        return self._map_tensors(lambda tensor: tensor.pin_memory() if pin and tensor.is_cpu else tensor, lambda x: x)

    @never_stopping
    def _compose(self, fields: Sequence[RawField], widen: Widen = widen) -> Batch:
        rows, lens = self._rows, self._host_lens()
        longest, extra, padded = int(lens.max(initial=0)), 0, {}
        if isinstance(rows, Selection):
            rows.table.prepare(fields)
            extra = -longest % rows.table.multiple
            padded = rows.table.padded([f.name for f in fields if not overrides(f, 'compose')], rows.indices, extra)
        composed = {
            field.name: widen(*padded[field.name]) if field.name in padded else field.compose(self._values(field))
            for field in fields
        }
        vars(self).update(
            fields=composed, _composed={f.name: f for f in fields}, _lens=widen(lens, _INT64), _width=longest + extra
        )
        return self

    def _host_lens(self) -> Array:
        if isinstance(self._rows, Selection):
            return self._rows.table.lens.take(self._rows.indices)
        return np.array([len(sentence) for sentence in self._rows], np.int64)

    def _values(self, field: RawField) -> list[Any]:
        if isinstance(self._rows, Selection):
            return self._rows.table.values(field.name, self._rows.indices)
        name = field.name
        return [s.fields[name] if name in s.fields else numericalize(field, getattr(s, name)) for s in self._rows]

    def _is_text(self, name: str) -> bool:
        """Lists of raw cells hold no tensors, and are too long to search for one."""
        return is_plain_text(self._composed.get(name))

    def _movable(self) -> list[Any]:
        return [self._lens, *(value for name, value in self.fields.items() if not self._is_text(name))]

    def _map_tensors(self, on_tensor: Callable[[torch.Tensor], Any], on_object: Callable[[Any], Any]) -> Batch:
        twin = object.__new__(type(self))
        fields = {
            name: value if self._is_text(name) else map_tensors(value, on_tensor, on_object)
            for name, value in self.fields.items()
        }
        vars(twin).update(vars(self), fields=fields, _lens=None if self._lens is None else on_tensor(self._lens))
        return twin


def is_plain_text(field: RawField | None) -> bool:
    return type(field) is RawField and field.fn is None and not overrides(field, 'preprocess', 'transform', 'compose')


def _position(sentence: Sentence, fallback: int) -> int:
    if isinstance(sentence.fields, RowIds):
        return sentence.fields.corpus.position(sentence.fields.row)
    return fallback if sentence.index is None else sentence.index


def fields_for(selection: Selection) -> list[RawField]:
    """The fields that the loader settled on when the pass began, or else those that are active now."""
    transform, names = selection.table.transform, selection.step.names
    if names is None:
        return transform.flattened_fields
    by_name = {field.name: field for field in transform._all_fields()}
    return [by_name[name] for name in names]


def collate_fn(sentences: Sequence[Sentence]) -> Batch:
    """A finished `Batch` on the CPU. With this, a `Dataset` and its sampler work in a stock torch `DataLoader`."""
    if isinstance(sentences, Selection):
        return Batch(sentences)._compose(fields_for(sentences))
    return Batch(sentences)._compose(sentences[0].transform.flattened_fields if len(sentences) else [])
