"""A batch: some sentences, and their fields composed into tensors."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from bucketdata.arrays.ids import Column
from bucketdata.arrays.packing import Packing
from bucketdata.arrays.ragged import INT64
from bucketdata.arrays.tensors import HoldsTensors, OnObject, OnTensor, Widen, unshared
from bucketdata.batches.composer import Composer, Kinds, kinds_of
from bucketdata.batches.device import default_device, map_tensors, move, pinned
from bucketdata.batches.given import Given
from bucketdata.batches.pieces import OnHost, flatten_pieces
from bucketdata.batches.predictions import predict
from bucketdata.building.build import Selection
from bucketdata.fields.field import GivesKnownPieces
from bucketdata.fields.kind import kind_of
from bucketdata.fields.raw import RawField
from bucketdata.sampling.planner import Totals
from bucketdata.support.checks import never_stopping, reraise_from_property
from bucketdata.transforms.sentence import Sentence
from bucketdata.transforms.transform import Transform, require_own_fields

# Every sentence has these. Trainers probe a batch for such names, and must not find lists.
_SENTENCE_INTERFACE = frozenset({'transform', 'values', 'maps', 'size', 'numericalize'})


class Batch(HoldsTensors):
    """Some sentences as tensors. It unpacks into its fields, while `len` counts its sentences.

    `batch[i]` and `batch.fields[name]` are padded or packed. Reading `batch.<name>` gives each sentence's unpadded ids,
    and assigning to it sets each sentence's raw value, which is how predictions are recorded. Any other attribute of
    the sentences, such as `meta`, is given as a list.

    Where a `Sampler` planned the batch, `step_tokens` and `step_sentences` count those of all ranks' batches in this
    step of the optimizer, and `ends_step` is true for this rank's last of them. `packing` is a `Packing`, or `None`.
    `device` is where its tensors are or, before `compose`, will be.

    A batch of `by_predicate` also has `predicates`, `[B]`, and one of `by_document` has `sentence_lens`.
    """

    fields: dict[str, Any]
    step_tokens: int | None
    _selection: Selection
    _composed: Mapping[str, RawField] = {}
    # Once composed, the lengths on the batch's device.
    _lens: torch.Tensor | None = None
    # Until then, the device that it is meant for, if that is known.
    _device: torch.device | None = None
    _packing: Packing | None = None
    _totals: Totals = Totals()
    # What `flatten` needs of the fields that are on a device.
    _on_host: Mapping[str, OnHost] = {}

    def __init__(self, sentences: Iterable[Sentence]) -> None:
        selection = sentences if isinstance(sentences, Selection) else Selection.of(list(sentences))
        totals = selection.planned.totals
        vars(self).update(_selection=selection, _totals=totals, step_tokens=totals.tokens, fields={})

    def __repr__(self) -> str:
        shapes = (f'{name}={_described(value)}' for name, value in self.fields.items())
        device = [] if self._lens is None else [f'device={self._lens.device}']
        return f'Batch({", ".join([f"{len(self)} sentences", *shapes, *device])})'

    def __len__(self) -> int:
        return len(self._selection)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fields.values())

    def __getitem__(self, position: int | slice) -> Any:
        return list(self.fields.values())[position]

    def __getattr__(self, name: str) -> Any:
        reraise_from_property(self, name)
        if not name.startswith('_'):
            first = self._selection.first()
            if name in self._composed or (first is not None and name in first.fields):
                return self._selection.taken(self._composed.get(name) or RawField(name)).values()
            if first is not None and (attribute := vars(first).get('_batched', {}).get(name)):
                values = [torch.tensor(getattr(each, attribute)) for each in self._selection.sentences]
                tensor = pad_sequence(values, batch_first=True) if values[0].dim() else torch.stack(values)
                return tensor if self._lens is None else tensor.to(self._lens.device)
            is_known = hasattr(type(first), name) or hasattr(first, name)
            if first is not None and is_known and name not in _SENTENCE_INTERFACE:
                return [getattr(sentence, name) for sentence in self._selection.sentences]
            # These are no properties, so that a field or a sentence's attribute may have their names.
            match name:
                case 'device':
                    return default_device(self._device) if self._lens is None else self._lens.device
                case 'packing':
                    return (
                        Composer([self._selection], [], Widen()).packings()[0] if self._lens is None else self._packing
                    )
                case 'ends_step':
                    return self._totals.ends
                case 'step_sentences':
                    return self._totals.sentences
        raise AttributeError(f'The batch has no field or sentence attribute {name!r}. Its fields are {self.names}.')

    def __setattr__(self, name: str, values: Any) -> None:
        if name.startswith('_') or name in ('fields', 'step_tokens'):
            vars(self)[name] = values
            return
        if hasattr(Batch, name) or name in ('transform', 'values'):
            raise AttributeError(f'batch.{name} cannot be assigned. Choose another name for it.')
        values = list(map(unshared, values))
        if len(values) != len(self):
            raise ValueError(f'batch.{name} needs a value for each of {len(self)} sentences, and got {len(values)}.')
        predict(self._selection, name, values)

    def __getstate__(self) -> dict[str, Any]:
        # A worker sends the fields' names only, since fields hold whole vocabularies.
        composed = list(self._composed) if self._selection.stays_behind() else self._composed
        return {**vars(self), '_composed': composed, '_on_host': None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _on_host={})
        if isinstance(state['_composed'], list):
            self._composed = {field.name: field for field in self._selection.fields(state['_composed'])}

    @property
    def sentences(self) -> list[Sentence]:
        """The batch's sentences. In memory, these are the dataset's own objects.

        What is assigned to them is a prediction, until the pass ends or the dataset gives that sentence out.
        """
        return self._selection.lend()

    @property
    def names(self) -> list[str]:
        """The composed fields' names, in order."""
        return list(self.fields)

    @property
    def indices(self) -> torch.Tensor:
        """The sentences' positions in their dataset, on the CPU. A `Mixture` counts through all its corpora."""
        return torch.from_numpy(self._selection.indices.copy())

    @property
    def corpora(self) -> list[str] | None:
        """Each row's corpus, in a batch of a `Mixture`."""
        return self._selection.build.corpora(self._selection.positions)

    @property
    def lens(self) -> torch.Tensor:
        """Each sentence's length with any `bos` and `eos`, `[B]`. It is a new tensor at every access."""
        return Widen()(self._selection.lens, INT64) if self._lens is None else self._lens.clone()

    @property
    def mask(self) -> torch.Tensor:
        """True for tokens, `bos` and `eos` included: `[B, L]`, or `[T]` if packed. A new tensor at every access."""
        lens = self.lens
        places = torch.arange(self._selection.n_places(), device=lens.device)
        return places < (lens.sum() if self._selection.build.shaping.packed else lens[:, None])

    @staticmethod
    def of(transform: Transform, sentences: Iterable[Any], device: torch.device | str | int | None = None) -> Batch:
        """Make one batch of the transform's active fields at once, with no plan, thread or cache: for serving.

        Each sentence is a list of tokens. For a format of records, it may also be a mapping by key, or a string. The
        default `device` is the current CUDA device, or else the CPU.
        """
        require_own_fields(transform)
        if isinstance(sentences, str | bytes | Mapping) or not (instances := list(sentences)):
            raise ValueError('Batch.of takes a list of one or more sentences. For a single one, pass [sentence].')
        fields = transform.flattened_fields
        if isinstance(instances[0], Sentence):
            batch = Batch(instances)._compose(fields, Widen())
        else:
            kinds = kinds_of(fields)
            given = Given(transform, transform._given(instances, [kind for _, kind in kinds]), kinds)
            batch = Batch(given)
            by_name = {field.name: field for field in fields}
            vars(batch).update(fields=given.composed(), _composed=by_name, _lens=Widen()(given.lens, INT64))
        device = default_device(device)
        return batch if device.type == 'cpu' else batch.to(device)

    def compose(self, transform: Transform) -> Batch:
        """Compose the transform's active fields, on the current CUDA device if there is one.

        A batch that is on another device than the CPU, or that `shrink` or `to` meant for one, stays there.
        """
        require_own_fields(transform)
        device = self._device if self._lens is None or self._lens.is_cpu else self._lens.device
        vars(self).update(vars(self._compose(transform.flattened_fields, Widen()).to(default_device(device))))
        return self

    def flatten(self, name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Lay a subword field out for a transformer: `input_ids`, `attention_mask`, and each word's first position.

        The first two are [B, pieces], and the third is [B, L] with 0 for padding.
        """
        pieces = self.fields.get(name)
        field: Any = self._composed.get(name)
        if self._selection.build.shaping.packed or getattr(field, 'distinct', False):
            raise ValueError('flatten takes neither packed=True nor distinct=True. Use tokenizer.encoder() instead.')
        if getattr(field, 'pad', None) is None or getattr(pieces, 'ndim', 0) != 3:
            raise ValueError(f'{name!r} is not a composed SubwordField with a pad token. The fields are {self.names}.')
        assert pieces is not None
        is_aligned = pieces.shape[1] == self._selection.n_places()
        host = self._on_host.get(name)
        words = (self.mask, self._selection.lens) if is_aligned else None
        flat = flatten_pieces(pieces, host, field.pad_index, words, self._selection.build.shaping.multiple)
        if isinstance(field.tokenize, GivesKnownPieces) and flat[0].shape[1] > (limit := field.tokenize._piece_limit()):
            message = (
                f"A row of {name!r} exceeds the model's limit of {limit} pieces. tokenizer.encoder() cuts windows."
            )
            warnings.warn(message, stacklevel=2)
        return flat

    def shrink(self, batch_size: int | None = None, *, generator: torch.Generator | None = None) -> Batch:
        """Draw an uncomposed batch of that many sentences, by default half, with `generator` or torch's own."""
        size = len(self) // 2 if batch_size is None else batch_size
        if size <= 0:
            raise RuntimeError('The batch cannot shrink to no sentences. If one is too much, lower max_len.')
        order = torch.randperm(len(self), generator=generator, device='cpu' if generator is None else generator.device)
        smaller = Batch(self._selection.take(order[:size].numpy(force=True)))
        smaller._totals = Totals(ends=self._totals.ends)
        smaller._device = self._device if self._lens is None else self._lens.device
        return smaller

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Batch:
        """Return a batch of the same sentences with its tensors on `device`."""
        moved = self._with(*move((self.fields, self._lens, self._packing), device, non_blocking))
        moved._device = torch.device(device) if self._lens is None else None
        return moved

    def pin_memory(self) -> Batch:
        """Return a batch of the same sentences in pinned memory. Without CUDA, nothing is pinned."""
        return self._mapped(pinned if torch.cuda.is_available() else lambda tensor: tensor, lambda other: other)

    def _compose(self, fields: Sequence[RawField], widen: Widen, replaced: Mapping[str, Column] | None = None) -> Batch:
        return Batch._compose_together([self], kinds_of(fields), widen, replaced)[0]

    @staticmethod
    @never_stopping
    def _compose_together(
        batches: list[Batch], kinds: Kinds, widen: Widen, replaced: Mapping[str, Column] | None = None
    ) -> list[Batch]:
        """Compose some batches of one build in place."""
        composer = Composer([batch._selection for batch in batches], kinds, widen, replaced)
        by_name = {field.name: field for field, _ in kinds}
        results = zip(batches, composer.compose(), composer.lens(), composer.packings(), strict=True)
        for batch, composed, lens, packing in results:
            vars(batch).update(fields=composed, _composed=by_name, _lens=lens, _packing=packing, _on_host={})
        for name in (field.name for field, kind in kinds if kind.has_pieces):
            tensor = batches[0].fields[name]
            if type(tensor) is torch.Tensor and not tensor.is_cpu:
                for batch, array in zip(batches, composer.pieces_on_host(name), strict=True):
                    batch._on_host = {**batch._on_host, name: OnHost(batch.fields[name], array)}
        return batches

    def _mapped(self, on_tensor: OnTensor, on_object: OnObject) -> Batch:
        return self._with(*map_tensors((self.fields, self._lens, self._packing), on_tensor, on_object))

    def _with(self, fields: dict[str, Any], lens: torch.Tensor | None, packing: Packing | None) -> Batch:
        on_host = {name: host for name, host in self._on_host.items() if fields.get(name) is host.tensor}
        for name, before in self.fields.items():
            has_left_host = type(before) is torch.Tensor and before.is_cpu and not fields[name].is_cpu
            if has_left_host and name in self._composed and kind_of(self._composed[name]).has_pieces:
                on_host[name] = OnHost(fields[name], before)
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), fields=fields, _lens=lens, _packing=packing, _on_host=on_host)
        return twin


def collate_fn(sentences: Sequence[Sentence]) -> Batch:
    """Make a finished `Batch` on the CPU. With this, a `Dataset` and its sampler work in a stock torch `DataLoader`."""
    batch = Batch(sentences)
    return batch._compose(batch._selection.fields(), Widen())


def _described(value: Any) -> str:
    if isinstance(value, tuple):
        return f'({", ".join(map(_described, value))})'
    if isinstance(value, torch.Tensor):
        return str(list(value.shape))
    if isinstance(value, HoldsTensors):
        return repr(value)
    return 'list' if isinstance(value, list) else type(value).__name__
