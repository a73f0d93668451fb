"""`BucketTrainer`: the Hugging Face `Trainer` on token-budget batches. It needs the `trainer` extra."""

from __future__ import annotations

import copy
import inspect
import json
import math
import sys
from collections.abc import Iterator
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from bucketdata.batches.batch import Batch
from bucketdata.dataset import Dataset
from bucketdata.errors import StateError
from bucketdata.fields.encoder.encoding import IGNORED, Encoding
from bucketdata.fields.kind import kind_of
from bucketdata.files.outputs import atomic_file
from bucketdata.loading.buildable import Buildable
from bucketdata.loading.loader import DataLoader
from bucketdata.sampling.sampler import Sampler
from bucketdata.support.checks import import_extra
from bucketdata.transforms.transform import active_fields

accelerate, transformers = import_extra('accelerate', 'trainer'), import_extra('transformers', 'trainer')
Trainer: Any = object if TYPE_CHECKING else transformers.Trainer

STATE_FILE, STATE_FORMAT = 'bucketdata.json', 1
# What `Dataset.build` decides in place of these, or what is not supported.
_REFUSED = {
    'per_device_train_batch_size': 'Pass batch_size to build()',
    'per_device_eval_batch_size': 'Pass batch_size to build()',
    'auto_find_batch_size': 'Pass batch_size to build()',
    'dataloader_num_workers': 'Pass n_workers to build()',
    'data_seed': 'Pass seed to build()',
    'train_sampling_strategy': 'Pass shuffle and n_buckets to build()',
    **dict.fromkeys(('dataloader_drop_last', 'ignore_data_skip', 'batch_eval_metrics'), 'Leave it out'),
    **dict.fromkeys(('include_for_metrics', 'fsdp', 'deepspeed', 'parallelism_config'), 'Leave it out'),
}


class _Inputs:
    """A loader's batches as a model's arguments. The Trainer counts epochs from 0, and loaders from 1."""

    def __init__(self, loader: DataLoader, model: torch.nn.Module, needs_labels: bool) -> None:
        self.loader, self.dataset, self.sampler = loader, loader.dataset, cast(Sampler, loader.batch_sampler)
        self._training = needs_labels or loader.transform.training
        fields, inputs = (active_fields(loader.transform, training) for training in (self._training, False))
        encoders: list[Any] = [field for field in fields if kind_of(field).windows]
        targets: list[Any] = [field for field in fields if kind_of(field).is_label and field not in inputs]
        if len(encoders) != 1 or len(targets) > 1 or (needs_labels and not targets):
            raise ValueError(
                f'BucketTrainer needs one tokenizer.encoder(), and one LabelField as a target; got {fields}. '
                "With CoNLL, name that column, as in targets=['UPOS']. Scores, spans, answers and multiple=True "
                'need a training loop of your own.'
            )
        self.encoder, self.target = encoders[0], targets[0].name if targets else None
        self.classes = list(targets[0].label2id) if targets else []
        for field in active_fields(loader.transform, True):
            if kind_of(field).is_label and field not in inputs and hasattr(field, 'vocab'):
                _require_same_classes(field, model)
        self._model = model
        arguments = inspect.signature(model.forward).parameters
        self._others = [field.name for field in inputs if field.name in arguments and field is not self.encoder]

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.arguments, self.batches())

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch + 1)

    def batches(self) -> Iterator[Batch]:
        transform, before = self.loader.transform, self.loader.transform.training
        with closing(cast(Any, iter(self.loader))) as batches:
            # A pass keeps the mode that it began in.
            transform.train(self._training)
            try:
                first = list(islice(batches, 1))
            finally:
                transform.train(before)
            yield from chain(first, batches)

    def arguments(self, batch: Batch) -> dict[str, Any]:
        encoding = batch.fields[self.encoder.name]
        inputs = encoding.for_model(self._model)
        labels = {} if self.target is None else {'labels': encoding.to_pieces(batch.fields[self.target])}
        return {**inputs, **{name: batch.fields[name] for name in self._others}, **labels}

    def n_batches(self, epoch: int) -> int:
        """Of the whole of an epoch. A mixture's may differ."""
        sampler = copy.copy(self.sampler)
        sampler.set_epoch(epoch + 1)
        return len(sampler)


class BucketTrainer(Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose datasets are built `Dataset` objects. A `Mixture` may be trained on too.

    The transform has one `tokenizer.encoder()`, and one `LabelField` as its target. Ranks and the device are the
    Trainer's. `compute_metrics` and `predict` get logits and labels by word, or by sentence, in the dataset's order.
    """

    # So that `training_step` divides each loss by `current_gradient_accumulation_steps`.
    loss_is_scaled_for_ga = False
    control: Any

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, *rest: Any, **kwargs: Any
    ) -> None:
        if not hasattr(Trainer, 'get_resumed_dataloader'):
            raise ImportError(
                'BucketTrainer needs Python 3.11 and transformers 5.27 or later. Run `pip install -U transformers`.'
            )
        if data_collator is not None:
            raise ValueError('BucketTrainer makes its own batches. Leave data_collator out.')
        for name, remedy in _REFUSED.items() if args is not None else ():
            if (value := getattr(args, name, None)) and value != getattr(transformers.TrainingArguments, name, None):
                raise ValueError(f'{name}={value!r} cannot take effect in BucketTrainer. {remedy}.')
        super().__init__(model, args, None, *rest, **kwargs)
        if self.args.n_gpu > 1:
            raise ValueError('BucketTrainer takes one GPU for each process. Launch it with torchrun.')
        self._resumed_from: Path | None = None

    def get_train_dataloader(self) -> Any:
        accumulate = self.args.gradient_accumulation_steps
        if (own := _built(self.train_dataset)._latest('options')[1].accumulate) not in (1, accumulate):
            raise ValueError(
                f'The data was built with accumulate={own}, and gradient_accumulation_steps is {accumulate}. '
                'Set only the second.'
            )
        self._training = self._inputs(self.train_dataset, needs_labels=True, even=True, accumulate=accumulate)
        if self._resumed_from is not None:
            if not (path := self._resumed_from / STATE_FILE).exists():
                raise StateError(
                    f'{path} is missing, so the position in the data is unknown. Resume an earlier checkpoint.'
                )
            state = json.loads(path.read_bytes())
            if state['format'] != STATE_FORMAT:
                raise StateError(f'{path} has format {state["format"]}, and this release reads 1. Upgrade bucketdata.')
            if state['classes'] != self._training.classes:
                raise StateError(f'{path.parent} was trained on other classes. Pass labels={state["classes"]}.')
            self._training.loader.load_state_dict(state['loader'])
        return self._training

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        return self._in_order(eval_dataset, needs_labels=True)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._in_order(test_dataset, needs_labels=False)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, ...]:
        """The steps that remain are counted anew, since on other ranks an epoch has another length."""
        _, steps_per_epoch, *sizes, max_steps = super().set_initial_training_values(args, dataloader)
        if args.max_steps > 0:
            return sys.maxsize, steps_per_epoch, *sizes, max_steps
        max_steps, (first_epoch, n_left) = 0, self._position()
        if self._resumed_from is not None:
            max_steps = json.loads((self._resumed_from / 'trainer_state.json').read_bytes())['global_step']
        for epoch in range(first_epoch, math.ceil(args.num_train_epochs)):
            whole = self._n_steps(dataloader.n_batches(epoch))
            left_out = whole - math.ceil(min(args.num_train_epochs - epoch, 1) * whole)
            max_steps += max((self._n_steps(n_left) if epoch == first_epoch else whole) - left_out, 0)
        return math.ceil(args.num_train_epochs), steps_per_epoch, *sizes, max_steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Any], None]:
        """A step's batches. Their labels are counted over all ranks, to weight each one's mean loss."""
        batches = list(islice(epoch_iterator, num_batches))
        counts = torch.stack([(batch['labels'] != IGNORED).sum() for batch in batches])
        total = self.accelerator.reduce(counts.sum(), 'sum').item()
        # The ranks' gradients are averaged.
        self._divisors = [total / (count * self.args.world_size) if count else math.inf for count in counts.tolist()]
        return batches, None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        self.current_gradient_accumulation_steps = self._divisors.pop(0)
        loss: torch.Tensor = super().training_step(model, inputs)
        # A mean of no labels is not a number, though its gradients are 0.
        return loss if self.current_gradient_accumulation_steps < math.inf else torch.zeros_like(loss)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = 'eval',
    ) -> Any:
        """Each rank takes its own sentences, with no collective until all are done."""
        only_loss = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        self.model.eval()
        if hasattr(self.optimizer, 'eval'):
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        results, loss, n_labels = [], 0.0, 0
        for batch in dataloader.batches():
            arguments = dataloader.arguments(batch)
            with self.accelerator.autocast():
                mean, logits, _ = self.prediction_step(self.model, arguments, only_loss, ignore_keys)
            if mean is not None and (count := int((arguments['labels'] != IGNORED).sum())):
                loss, n_labels = loss + mean.item() * count, n_labels + count
            results += [] if only_loss else self._by_sentence(batch, dataloader, logits)
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        gathered = accelerate.utils.gather_object([(results, loss, n_labels)])
        results = sorted((result for own, _, _ in gathered for result in own), key=lambda result: result[0])
        predictions, labels = (_padded([result[column] for result in results]) for column in (1, 2))
        metrics = {}
        if self.compute_metrics is not None and labels is not None:
            metrics = transformers.trainer_utils.denumpify_detensorize(
                self.compute_metrics(transformers.EvalPrediction(predictions, labels))
            )
        if n_labels := sum(count for _, _, count in gathered):
            metrics['loss'] = sum(loss for _, loss, _ in gathered) / n_labels
        metrics = {f'{metric_key_prefix}_{key.removeprefix(metric_key_prefix + "_")}': v for key, v in metrics.items()}
        return transformers.trainer_utils.EvalLoopOutput(predictions, labels, metrics, len(dataloader.dataset))

    def _by_sentence(self, batch: Batch, inputs: _Inputs, logits: Any) -> list[tuple[int, Any, Any]]:
        """Each sentence's position, its logits without any root or padding, and its labels."""
        encoding: Encoding = batch.fields[inputs.encoder.name]
        logits = (logits[0] if isinstance(logits, tuple) else logits).float()
        labels = None if inputs.target is None else batch.fields[inputs.target]
        n_roots, is_by_word = int(inputs.encoder.windows.root), logits.dim() > 2
        if encoding.packing is not None:
            packing = batch.packing.of(inputs.encoder.name)
            logits = packing.unpack(encoding.to_words(logits))[:, n_roots:]
            labels = None if labels is None else packing.unpack(labels, IGNORED)[:, n_roots:]
        elif is_by_word:
            logits = encoding.to_words(logits)[:, n_roots:]
        else:
            sums = logits.new_zeros(len(batch), logits.shape[1]).index_add(0, encoding.sentences, logits)
            logits = sums / encoding.sentences.bincount()[:, None]
        if self.preprocess_logits_for_metrics is not None:
            logits = self.preprocess_logits_for_metrics(logits, labels)
        lens = [len(ids) - n_roots for ids in getattr(batch, inputs.encoder.name)] if is_by_word else None
        columns = [[None] * len(batch) if each is None else _rows_of(each, lens) for each in (logits, labels)]
        return list(zip(batch.indices.tolist(), *columns, strict=True))

    def _inputs(self, data: Any, needs_labels: bool, **changes: Any) -> _Inputs:
        ranks = {'distributed': True, 'rank': self.args.process_index, 'world_size': self.args.world_size}
        return _Inputs(_built(data)._loader_like(device=self.args.device, **ranks, **changes), self.model, needs_labels)

    def _in_order(self, data: Any, needs_labels: bool) -> _Inputs:
        if not isinstance(data, Dataset):
            raise TypeError(
                f'Evaluating and predicting take a built Dataset or a dict of those, got {type(data).__name__}.'
            )
        return self._inputs(data, needs_labels, even=False, shuffle=False, accumulate=1)

    def _n_steps(self, n_batches: int) -> int:
        return int(-(-n_batches // self.args.gradient_accumulation_steps))

    def _position(self) -> tuple[int, int]:
        """The epoch in which training goes on, and the batches that are left of it."""
        return self._training.sampler.epoch - 1, self._training.sampler._steps_left()

    def _inner_training_loop(self, *args: Any, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        self._resumed_from = Path(resume_from_checkpoint) if resume_from_checkpoint else None
        return super()._inner_training_loop(*args, resume_from_checkpoint=resume_from_checkpoint, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        return self._position()[0], 0

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        """Tell the Trainer this epoch's own length, as if a whole number of its steps had been taken."""
        self._training.set_epoch(epoch)
        n_left, whole = self._position()[1], self._training.n_batches(epoch)
        taken = max(self._n_steps(whole) - self._n_steps(n_left), 0)
        n_taken = taken * self.args.gradient_accumulation_steps
        kwargs |= {
            'steps_in_epoch': n_taken + n_left,
            'num_update_steps_per_epoch': taken + self._n_steps(n_left),
            'steps_trained_in_current_epoch': n_taken,
        }
        if self.state.global_step < self.state.max_steps:
            super()._run_epoch(epoch=epoch, **kwargs)
        else:
            self.control.should_training_stop = True

    def _get_num_items_in_batch(self, batch_samples: Any, device: torch.device) -> None:
        """The Trainer's own count is a collective, and in evaluation some ranks have fewer batches."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint which is otherwise whole has it.
        if self.args.should_save:
            folder = Path(self._get_output_dir(trial=trial), f'checkpoint-{self.state.global_step}')
            folder.mkdir(parents=True, exist_ok=True)
            state = {'classes': self._training.classes, 'loader': self._training.loader.state_dict()}
            with atomic_file(folder / STATE_FILE) as file:
                file.write(json.dumps({'format': STATE_FORMAT, **state}).encode())
        super()._save_checkpoint(model, trial)


def _built(data: Any) -> Buildable:
    if not isinstance(data, Buildable) or data._built is None:
        raise TypeError(f'Give a Dataset or a Mixture on which build() was called. This {type(data).__name__} is none.')
    return data


def _require_same_classes(field: Any, model: Any) -> None:
    """A config's made-up names, such as LABEL_0, say nothing of the order."""
    names = getattr(getattr(model, 'config', None), 'id2label', None) or {}
    own = [names[index] for index in sorted(names)]
    is_named = not all(str(name).startswith('LABEL_') for name in own)
    is_numbered = field.labels == list(range(len(field.labels)))
    if is_named and not is_numbered and own[: len(field.labels)] != list(field.label2id):
        raise ValueError(
            f'The model has the classes {own}, and field {field.name!r} has {field.labels}. '
            "Make the field with the model's as labels=, or the model with id2label=field.id2label."
        )


def _rows_of(tensor: torch.Tensor, lens: list[int] | None) -> list[Any]:
    array = tensor.numpy(force=True)
    return list(array) if lens is None else [row[:length].copy() for row, length in zip(array, lens, strict=True)]


def _padded(rows: list[Any]) -> Any:
    """One array, padded with -100 as the Trainer's are."""
    if not rows or rows[0] is None:
        return None
    shape = np.max([np.shape(row) for row in rows], axis=0).astype(int)
    padded = np.full((len(rows), *shape), IGNORED, rows[0].dtype)
    for number, row in enumerate(rows):
        place: Any = number, *map(slice, np.shape(row))
        padded[place] = row
    return padded
