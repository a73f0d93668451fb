"""A loader's batches as a model's arguments."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain, islice
from typing import Any, cast

import torch

from bucketdata import attention  # noqa: F401  Importing it registers the function.
from bucketdata.batches.batch import Batch
from bucketdata.fields.encoder.encoding import Encoding
from bucketdata.fields.kind import kind_of
from bucketdata.loading.loader import DataLoader
from bucketdata.models.families import MODEL_TYPES
from bucketdata.models.hooks import base_models
from bucketdata.models.masks import DENSE_ATTENTIONS, OUR_ATTENTION
from bucketdata.sampling.sampler import Sampler
from bucketdata.trainer.extras import accelerate, transformers
from bucketdata.trainer.options import refusal
from bucketdata.trainer.targets import Target
from bucketdata.transforms.transform import active_fields


class BatchArguments(dict[str, Any]):
    """A model's keyword arguments for one batch. Its attributes are for the training step, and not for the model."""

    n_labels: torch.Tensor
    pieces: Encoding
    target: Target


class Inputs:
    """What the Trainer takes for a data loader. It has no `set_epoch`, since the loader counts its own epochs."""

    def __init__(self, loader: DataLoader, target: Target, has_labels: bool, model: Any, args: Any) -> None:
        self.loader = loader
        self.dataset = loader.dataset
        self.sampler = cast(Sampler, loader.batch_sampler)
        self.target = target
        self.classes = list(target.field.label2id) if has_labels and kind_of(target.field).has_classes else []
        self.is_packed = self.sampler._settings.budget.packed
        self.label_names = list(args.label_names or target.names)
        if len(self.label_names) != len(target.names):
            raise refusal('label_names', args.label_names, f'It may only rename {list(target.names)}')
        self._has_labels = has_labels
        self._model = model
        taken = _arguments_of(model)
        others = (field.name for field in active_fields(loader.transform, False) if field is not target.encoder)
        self._others = [name for name in others if name in taken or not args.remove_unused_columns]

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[BatchArguments]:
        return map(self.arguments, self.batches())

    def batches(self) -> Iterator[Batch]:
        transform = self.loader.transform
        before = transform.training
        with closing(cast(Any, iter(self.loader))) as batches:
            # A pass keeps the mode that it began in, so the user's transform is switched for the first batch only.
            transform.train(self._has_labels)
            try:
                first = list(islice(batches, 1))
            finally:
                transform.train(before)
            yield from chain(first, batches)

    def arguments(self, batch: Batch) -> BatchArguments:
        target = self.target
        pieces = batch.fields[target.encoder.name]
        own = pieces.for_model(self._model)
        if self._has_labels:
            own = target.labelled(batch, own, self._model)
        renamed = dict(zip(target.names, self.label_names, strict=True))
        arguments = BatchArguments({renamed.get(name, name): value for name, value in own.items()})
        arguments.update({name: batch.fields[name] for name in self._others if name not in arguments})
        arguments.pieces = pieces
        arguments.target = target
        arguments.n_labels = target.count(own[target.names[0]]) if self._has_labels else torch.tensor(0)
        return arguments

    @contextmanager
    def attending(self) -> Iterator[None]:
        """For packed data, our attention stands in for one that would compare all the pieces of a batch."""
        if not self.is_packed:
            yield
            return
        with ExitStack() as stack:
            for base in base_models(self._model):
                before = base.config._attn_implementation
                if before in DENSE_ATTENTIONS and base.config.model_type in MODEL_TYPES:
                    base.set_attn_implementation(OUR_ATTENTION)
                    stack.callback(base.set_attn_implementation, before)
            # A loss may give the same arguments to another model, such as a teacher, so ours replaces sdpa everywhere.
            # That is safe, since it is sdpa on any input that is not packed.
            functions = transformers.AttentionInterface
            stack.callback(functions.register, 'sdpa', functions()['sdpa'])
            functions.register('sdpa', functions()[OUR_ATTENTION])
            yield


def innermost(model: Any) -> Any:
    """The model inside all wrappers: those of distributed training, `torch.compile` and PEFT."""
    model = accelerate.utils.extract_model_from_parallel(model, keep_torch_compile=False)
    return model.get_base_model() if hasattr(model, 'get_base_model') else model


def _arguments_of(model: Any) -> set[str]:
    """The names that `forward` takes. Those of the innermost model count too, since a wrapper hands them on."""
    return {name for each in (model, innermost(model)) for name in inspect.signature(each.forward).parameters}
