"""The `TrainingArguments` that `BucketTrainer` refuses. docs/training.md has the whole list."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bucketdata.trainer.extras import transformers
from bucketdata.trainer.targets import Target

_LEAVE_OUT = 'Leave it out'
_REMEDIES = {
    'per_device_train_batch_size': 'Pass batch_size to build()',
    'per_device_eval_batch_size': 'Pass batch_size to build()',
    'auto_find_batch_size': 'Pass batch_size to build()',
    'dataloader_num_workers': 'Pass n_workers to build()',
    'dataloader_persistent_workers': 'Pass persistent_workers to build()',
    'dataloader_prefetch_factor': 'Pass prefetch_factor to build()',
    'dataloader_multiprocessing_context': 'Call multiprocessing.set_start_method',
    'data_seed': 'Pass seed to build()',
    'length_column_name': 'Pass n_buckets or size_by to build()',
    'dataloader_in_order': _LEAVE_OUT,
    'dataloader_drop_last': _LEAVE_OUT,
    'ignore_data_skip': _LEAVE_OUT,
    'batch_eval_metrics': _LEAVE_OUT,
    'include_for_metrics': _LEAVE_OUT,
    'predict_with_generate': 'Nothing is generated here. Call model.generate yourself',
    'sortish_sampler': 'Pass n_buckets to build()',
    'fsdp': _LEAVE_OUT,
    'deepspeed': _LEAVE_OUT,
    'parallelism_config': _LEAVE_OUT,
}
# What `accelerator_config` says of how Accelerate would deal out batches.
_DEALING = {'split_batches': False, 'dispatch_batches': None, 'even_batches': True, 'use_seedable_sampler': True}
SEQUENTIAL = 'sequential'


def refuse_unused(args: Any) -> None:
    """Raise for any argument that would have no effect, since the loader does its job."""
    if any(base.__module__.startswith('trl.') for base in type(args).__mro__):
        raise TypeError(
            f'The options of {type(args).__name__} cannot take effect in BucketTrainer. Pass TrainingArguments.'
        )
    for name, remedy in _REMEDIES.items():
        if _differs(value := getattr(args, name, None), getattr(transformers.TrainingArguments, name, None)):
            raise refusal(name, value, remedy)
    if args.train_sampling_strategy not in ('random', SEQUENTIAL):
        raise refusal('train_sampling_strategy', args.train_sampling_strategy, 'Pass n_buckets or packed to build()')
    for name, default in _DEALING.items():
        if _differs(value := getattr(args.accelerator_config, name, default), default):
            raise refusal(name, value, 'Leave it out of accelerator_config')


def refuse_for_target(target: Target, trainer: Any, model: Any) -> None:
    """Raise for any argument that cannot take effect with this target."""
    if factor := trainer.args.label_smoothing_factor:
        if not target.are_class_ids:
            remedy = f'The labels of field {target.field.name!r} are not single classes. Leave it out'
            raise refusal('label_smoothing_factor', factor, remedy)
        causal_names = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        if target.is_shifted and type(model).__name__ not in causal_names:
            remedy = f'The Trainer would not shift the labels of a {type(model).__name__}. Use compute_loss_func'
            raise refusal('label_smoothing_factor', factor, remedy)
    if trainer.preprocess_logits_for_metrics is not None and not target.gives_arrays:
        raise ValueError(
            f'The results of field {target.field.name!r} are decoded ranges of characters, and not logits. '
            'Leave preprocess_logits_for_metrics out.'
        )


def refusal(name: str, value: Any, remedy: str) -> ValueError:
    return ValueError(f'{name}={value!r} cannot take effect in BucketTrainer. {remedy}.')


@contextmanager
def overridden(owner: Any, **values: Any) -> Iterator[None]:
    """Set some attributes for a block only. A lasting change to the Trainer's arguments would end up in checkpoints."""
    before = {name: getattr(owner, name) for name in values}
    try:
        for name, value in values.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(owner, name, value)


def _differs(value: Any, default: Any) -> bool:
    """`None`, `False` and an empty list all mean that an option is off, but a seed may be 0."""
    return bool(value or default or type(value) is int) and value != default
