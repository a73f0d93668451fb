"""`BucketTrainer`. It overrides public methods of the Trainer only."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from bucketdata.dataset import Dataset
from bucketdata.loading.buildable import Buildable
from bucketdata.trainer import checkpoints
from bucketdata.trainer.epochs import Epochs
from bucketdata.trainer.evaluation import Tally
from bucketdata.trainer.extras import Trainer, transformers
from bucketdata.trainer.fitting import (
    known_classes,
    require_fit,
    require_readable,
    require_same_classes,
    require_trained_classes,
)
from bucketdata.trainer.inputs import BatchArguments, Inputs, innermost
from bucketdata.trainer.matching import target_of
from bucketdata.trainer.options import SEQUENTIAL, overridden, refusal, refuse_for_target, refuse_unused
from bucketdata.trainer.preemption import Preemption
from bucketdata.trainer.targets import are_real

logger = logging.getLogger(__name__)


class BucketTrainer(Trainer):  # type: ignore[misc]
    """A `transformers.Trainer` whose datasets are built `Dataset` objects. A `Mixture` may be trained on too.

    The transform has one `tokenizer.encoder()` as its input, and one target: classes, scores, spans, answers, or an
    encoder with `predict=`. The ranks and the device are taken from the Trainer. `compute_metrics` and `predict` get
    each sentence's results once, in the dataset's order. After `train`, `preempted` says whether SIGTERM ended the run.
    """

    # A loss is the mean over its own batch, and `training_step` weights it.
    loss_is_scaled_for_ga = False
    preempted = False
    control: Any
    # While `train` runs: the checkpoint that it goes on from, its batches, and what to undo at its end.
    _resumed_from: Path | None = None
    _training: Inputs | None = None
    _cleanup: ExitStack | None = None

    def __init__(
        self, model: Any = None, args: Any = None, data_collator: Any = None, *rest: Any, **kwargs: Any
    ) -> None:
        if not hasattr(transformers.TrainingArguments, 'train_sampling_strategy'):
            raise ImportError('BucketTrainer needs transformers 5.3 or later. Run `pip install -U transformers`.')
        if data_collator is not None:
            raise ValueError('BucketTrainer makes its own batches. Leave data_collator out.')
        if args is not None:
            refuse_unused(args)
        # `Preemption` stands in for the Trainer's own callback.
        with nullcontext() if args is None else overridden(args, enable_jit_checkpoint=False):
            super().__init__(model, args, None, *rest, **kwargs)
        if self.args.n_gpu > 1:
            raise ValueError('BucketTrainer takes one GPU for each process. Launch it with torchrun.')
        if self.is_fsdp_enabled or self.is_deepspeed_enabled:
            raise ValueError('BucketTrainer works with neither FSDP nor DeepSpeed. Launch it with torchrun.')
        self.model_accepts_loss_kwargs = False

    def train(self, resume_from_checkpoint: Any = None, *rest: Any, **kwargs: Any) -> Any:
        """Train as the Trainer does. With `resume_from_checkpoint=True`, an unfinished checkpoint is passed over."""
        checkpoint = resume_from_checkpoint
        if checkpoint:
            checkpoint = checkpoints.last_whole(self.args.output_dir) if checkpoint is True else Path(checkpoint)
            checkpoints.step_of(checkpoint)
        self.preempted = False
        self._has_seen_labels = False
        with ExitStack() as stack, overridden(self, _resumed_from=checkpoint or None, _training=None, _cleanup=stack):
            return super().train(str(checkpoint) if checkpoint else None, *rest, **kwargs)

    def get_train_dataloader(self) -> Any:
        args = self.args
        # A search for hyperparameters may have changed them.
        refuse_unused(args)
        options = _built(self.train_dataset)._latest('options')[1]
        if options.accumulate not in (1, args.gradient_accumulation_steps):
            raise ValueError(
                f'The data was built with accumulate={options.accumulate}, and gradient_accumulation_steps is '
                f'{args.gradient_accumulation_steps}. Set only the second.'
            )
        if options.shuffle and args.train_sampling_strategy == SEQUENTIAL:
            raise refusal('train_sampling_strategy', SEQUENTIAL, 'Build the data without shuffle=True')
        if not options.shuffle and args.train_sampling_strategy != SEQUENTIAL:
            logger.warning(
                'The training data was built without shuffle=True, so every epoch has the same batches in the same '
                "order. Pass that to build() or, if the order is meant, set train_sampling_strategy='sequential'."
            )
        if options.packed and args.neftune_noise_alpha:
            remedy = "Its noise is scaled by the row's length, so build without packed=True"
            raise refusal('neftune_noise_alpha', args.neftune_noise_alpha, remedy)
        accumulate = args.gradient_accumulation_steps
        return self._inputs(self.train_dataset, needs_labels=True, even=True, accumulate=accumulate)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None or isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset if eval_dataset is None else self.eval_dataset[eval_dataset]
        return self._in_order(eval_dataset, needs_labels=True)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._in_order(test_dataset, needs_labels=False)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        """Skip no batches, since the loader's own state says where it goes on."""
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[int, ...]:
        """Count the steps that remain. A run may resume on another number of ranks, where epochs have other lengths."""
        first_step = 0
        if self._resumed_from is not None:
            first_step = checkpoints.step_of(self._resumed_from)
            checkpoints.restore_position(self._resumed_from, dataloader.classes, dataloader.loader)
        if not len(dataloader):
            raise ValueError('The training data has no sentences. Check its max_len and filters.')
        until_begin = ExitStack()
        epochs = Epochs(dataloader.sampler, args, first_step, until_begin.close)
        if self._cleanup is not None:
            self._training = dataloader
            self._cleanup.enter_context(until_begin)
            until_begin.enter_context(overridden(args, ignore_data_skip=True))
            self._cleanup.enter_context(dataloader.attending())
            self._cleanup.enter_context(self._callbacks_of_a_run(epochs))
        n_examples = len(dataloader.dataset)
        per_step = n_examples / epochs.n_steps
        n_samples = round(per_step * args.max_steps if args.max_steps > 0 else n_examples * args.num_train_epochs)
        # An epoch is said to outlast the run, so that only `Epochs` ends one.
        n_steps = epochs.max_steps + 1
        n_batches = n_steps * args.gradient_accumulation_steps
        return epochs.n_epochs_left, n_steps, n_examples, n_samples, round(per_step), n_batches, epochs.max_steps

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Any], None]:
        """A step's batches. Their labels are counted over all ranks, to weight each one's mean loss."""
        batches: list[BatchArguments] = list(islice(epoch_iterator, num_batches))
        counts = torch.stack([batch.n_labels for batch in batches])
        total = counts.sum()
        if self.args.average_tokens_across_devices:
            # The ranks' gradients are averaged.
            total = self.accelerator.reduce(total, 'sum') / self.args.world_size
        if not self._has_seen_labels and not total:
            self._require_any_label()
        self._has_seen_labels = True
        # Each batch with what its mean loss is divided by, so that the step's sum is the mean over all its labels.
        self._step = list(zip(batches, (total / counts).where(counts > 0, math.inf), strict=True))
        return batches, None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        own, divisor = self._step.pop(0)
        n_items = None if self.compute_loss_func is None else own.n_labels.clamp(min=1)
        if own.pieces.packing is not None and self._can_spare_outputs():
            inputs = own.target.for_loss_alone(inputs, innermost(self.model))
        # The Trainer divides only some losses by its own setting. The accelerator divides all, so it gets the divisor.
        self.current_gradient_accumulation_steps = 1
        with self._losses_as_means(), overridden(self.accelerator, gradient_accumulation_steps=divisor):
            loss: torch.Tensor = super().training_step(model, inputs, n_items)
        if own.pieces.packing is not None:
            # The Trainer goes on to count tokens and operations from these two.
            own.update(input_ids=own.pieces['input_ids'], attention_mask=are_real(own.pieces))
        # The mean loss of no labels is NaN, though its gradients are 0.
        return torch.where(own.n_labels > 0, loss / divisor, 0)

    def save_model(self, output_dir: str | None = None, *rest: Any, **kwargs: Any) -> None:
        """Save the model and, in a checkpoint, the position in the data.

        Every checkpoint begins with this call, so one that was finished always has the position.
        """
        is_checkpoint = Path(output_dir or '').name == f'checkpoint-{self.state.global_step}'
        if is_checkpoint and self._training is not None and self.args.should_save:
            checkpoints.save_position(Path(str(output_dir)), self._training.classes, self._training.loader.state_dict())
        super().save_model(output_dir, *rest, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = 'eval',
    ) -> Any:
        """Have each rank evaluate its own sentences, and gather the results once, at the end."""
        args = self.args
        only_loss = args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        if not self.is_in_train and (args.fp16_full_eval or args.bf16_full_eval):
            self.model.to(dtype=torch.float16 if args.fp16_full_eval else torch.bfloat16, device=args.device)
        self.model.eval()
        if hasattr(self.optimizer, 'eval'):
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        with dataloader.attending(), overridden(self, label_names=dataloader.label_names):
            tally = self._tally(dataloader, only_loss, ignore_keys)
        predictions, labels, loss = tally.gathered(dataloader.target.gives_arrays and args.eval_do_concat_batches)
        metrics = {}
        if self.compute_metrics is not None and labels is not None:
            metrics = self.compute_metrics(transformers.EvalPrediction(predictions, labels))
        metrics = transformers.trainer_utils.denumpify_detensorize(metrics) | ({} if loss is None else {'loss': loss})
        metrics = {f'{metric_key_prefix}_{key.removeprefix(metric_key_prefix + "_")}': v for key, v in metrics.items()}
        return transformers.trainer_utils.EvalLoopOutput(predictions, labels, metrics, len(dataloader.dataset))

    def _tally(self, inputs: Inputs, only_loss: bool, ignore_keys: list[str] | None) -> Tally:
        tally = Tally()
        for batch in inputs.batches():
            arguments = inputs.arguments(batch)
            with self._losses_as_means(), self.accelerator.autocast():
                mean, outputs, _ = self.prediction_step(self.model, arguments, only_loss, ignore_keys)
            tally.add_loss(mean, int(arguments.n_labels))
            if not only_loss:
                labels = arguments.get(inputs.label_names[0])
                results = inputs.target.results(batch, _logits_in(outputs), labels, self.preprocess_logits_for_metrics)
                tally.add_results(batch.indices.tolist(), results)
            self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        return tally

    def _has_own_loss(self) -> bool:
        is_overridden = getattr(self.compute_loss, '__func__', None) is not transformers.Trainer.compute_loss
        return is_overridden or self.compute_loss_func is not None

    def _can_spare_outputs(self) -> bool:
        """Whether nobody sees the outputs in training, and nothing is compiled for their shape."""
        is_compiled = self.args.torch_compile or hasattr(self.model, '_orig_mod')
        return not (self._has_own_loss() or is_compiled or self.args.use_liger_kernel)

    def _losses_as_means(self) -> Any:
        """The Trainer would otherwise count labels over all ranks, and scale a loss by their number."""
        return overridden(self.args, average_tokens_across_devices=False)

    @contextmanager
    def _callbacks_of_a_run(self, epochs: Epochs) -> Iterator[None]:
        callbacks = self.callback_handler.callbacks
        with ExitStack() as stack:
            callbacks.insert(0, epochs)
            stack.callback(self.remove_callback, epochs)
            if self.args.enable_jit_checkpoint:
                preemption = Preemption(self)
                callbacks.append(preemption)
                stack.callback(self.remove_callback, preemption)
                stack.enter_context(preemption.listening())
            yield

    def _require_any_label(self) -> None:
        """Search all the training data for a label. Only a run whose first step has none needs this."""
        whole = self._inputs(self.train_dataset, needs_labels=True, distributed=False, rank=0, world_size=1)
        if not any(arguments.n_labels for arguments in whole):
            raise ValueError(
                f'The training data has no label to learn from: all those of field {whole.target.field.name!r} are '
                '-100. Check its column, and the warnings of build().'
            )

    def _inputs(self, data: Any, needs_labels: bool, **changes: Any) -> Inputs:
        args = self.args
        build, options = _built(data)._latest('loader')
        own = {'distributed': True, 'rank': args.process_index, 'world_size': args.world_size, 'device': args.device}
        loader = data._loader_like(**own | changes, pin_memory=options.pin_memory and args.dataloader_pin_memory)
        has_labels = needs_labels or loader.transform.training
        trained_on = (getattr(self.train_dataset, '_built', None) or [None])[0]
        target = target_of(loader.transform, self.model, build if has_labels else None, trained_on)
        refuse_for_target(target, self, innermost(self.model))
        require_readable(target, self.model, options.packed)
        if known_classes(target.field) is not None:
            require_same_classes(target.field, self.model)
            if trained_on is not None:
                require_trained_classes(target.field, self.train_dataset.transform)
        if has_labels and not self._has_own_loss():
            require_fit(target, self.model)
        # An encoder that is the input and predicts has its labels in either mode.
        return Inputs(loader, target, has_labels or target.field is target.encoder, self.model, args)

    def _in_order(self, data: Any, needs_labels: bool) -> Inputs:
        if not isinstance(data, Dataset):
            raise TypeError(
                f'Evaluating and predicting take a built Dataset or a dict of those, got {type(data).__name__}.'
            )
        inputs = self._inputs(data, needs_labels, even=False, shuffle=False, accumulate=1)
        inputs.sampler._may_idle = True
        return inputs


def _logits_in(outputs: Any) -> tuple[Any, ...]:
    """The outputs that are not single numbers. A mixture of experts puts a further loss before its logits."""
    return tuple(each for each in (outputs if isinstance(outputs, tuple) else [outputs]) if getattr(each, 'ndim', 0))


def _built(data: Any) -> Buildable:
    if not isinstance(data, Buildable) or data._built is None:
        raise TypeError(
            f'Give a Dataset or a Mixture on which build() was called. This {type(data).__name__} is not one.'
        )
    return data
