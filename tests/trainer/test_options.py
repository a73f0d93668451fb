"""Every one of the `TrainingArguments` works or is refused."""

import dataclasses
import re

import pytest
import torch
import transformers

from bucketdata import Dataset, JSONLines, RawField
from bucketdata.trainer import BucketTrainer
from tests.helpers import ROOT
from tests.trainer import jobs
from tests.trainer.jobs import N, after_one_step, require_as_alone, trainer_of

both_shapes = pytest.mark.parametrize('packed', [False, True], ids=['padded', 'packed'])
NAMES = {field.name for field in dataclasses.fields(transformers.TrainingArguments) if field.init}
REFUSED = {
    'per_device_train_batch_size': 4,
    'per_device_eval_batch_size': 4,
    'auto_find_batch_size': True,
    'dataloader_num_workers': 2,
    'dataloader_persistent_workers': True,
    'dataloader_prefetch_factor': 4,
    'dataloader_multiprocessing_context': 'spawn',
    'dataloader_in_order': False,
    'dataloader_drop_last': True,
    'data_seed': 0,
    'length_column_name': 'n',
    'train_sampling_strategy': 'group_by_length',
    'ignore_data_skip': True,
    'batch_eval_metrics': True,
    'include_for_metrics': ['loss'],
    'fsdp': True,
    'deepspeed': 'config.json',
    'parallelism_config': object(),
}


def test_the_manual_says_what_becomes_of_each():
    section = (ROOT / 'docs/training.md').read_text().partition('## TrainingArguments')[2]
    patterns = [re.escape(name).replace(r'\*', '.*') for name in re.findall(r'`([\w*]+)(?:=[^`]*)?`', section)]
    assert [name for name in sorted(NAMES) if not any(re.fullmatch(pattern, name) for pattern in patterns)] == []


@pytest.mark.parametrize('name', sorted(NAMES & REFUSED.keys()))
def test_what_cannot_take_effect_is_refused_also_if_it_is_set_later(name, tmp_path):
    trainer = trainer_of('class', tmp_path)
    setattr(trainer.args, name, REFUSED[name])
    for use in (trainer.get_train_dataloader, lambda: BucketTrainer(trainer.model, trainer.args)):
        with pytest.raises(ValueError, match=f'{name}=.* cannot take effect'):
            use()


@pytest.mark.parametrize(
    ('name', 'options'),
    [
        ('class', {'accelerator_config': {'split_batches': True}}),
        ('class', {'neftune_noise_alpha': 5, 'packed': True}),
        ('class', {'train_sampling_strategy': 'sequential'}),
        ('class', {'label_names': ['a', 'b']}),
        ('score', {'label_smoothing_factor': 0.1}),
        ('answers', {'label_smoothing_factor': 0.1}),
    ],
)
def test_what_does_not_go_with_the_data_is_refused(name, options, tmp_path):
    with pytest.raises(ValueError, match=next(iter(options))):
        trainer_of(name, tmp_path, **options).train()


def test_the_options_of_other_trainers_are_refused(tmp_path):
    import trl

    with pytest.raises(ValueError, match='predict_with_generate'):
        BucketTrainer(jobs.t5(), transformers.Seq2SeqTrainingArguments(str(tmp_path), predict_with_generate=True))
    with pytest.raises(TypeError, match='SFTConfig'):
        BucketTrainer(jobs.causal(), trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False))


def test_data_that_is_never_shuffled_is_warned_of_unless_that_is_meant(tmp_path, caplog):
    for strategy, shuffle, n_warnings in (('random', True, 0), ('sequential', False, 0), ('random', False, 1)):
        trainer = trainer_of('class', tmp_path, train_sampling_strategy=strategy)
        trainer.train_dataset.build(160, shuffle=shuffle)
        trainer.train()
        assert sum('without shuffle=True' in message for message in caplog.messages) == n_warnings


@both_shapes
@pytest.mark.parametrize('style', ['sum', 'mean'])
@pytest.mark.parametrize('name', ['words', 'chat'])
def test_a_loss_function_may_divide_by_its_count_or_take_a_mean(name, style, packed, tmp_path):
    def loss_of(outputs, labels, num_items_in_batch=None):
        logits, labels = (outputs.logits[:, :-1], labels[:, 1:]) if name == 'chat' else (outputs.logits, labels)
        loss = torch.nn.functional.cross_entropy(logits.mT, labels, reduction=style)
        return loss / num_items_in_batch if style == 'sum' else loss

    require_as_alone(name, after_one_step(name, tmp_path, packed, given={'compute_loss_func': loss_of}))


@pytest.mark.parametrize('name', ['class', 'spans', 'chat', 'decoder'])
def test_smoothed_labels_give_one_step_however_the_data_is_cut(name, tmp_path):
    padded = after_one_step(name, tmp_path, False, label_smoothing_factor=0.2)
    packed = after_one_step(name, tmp_path, True, label_smoothing_factor=0.2, gradient_accumulation_steps=7)
    torch.testing.assert_close(padded, packed, atol=1e-5, rtol=1e-4)
    assert padded[0][0] == pytest.approx(padded[0][1]) != jobs.expected_step(name)[0]


@both_shapes
@pytest.mark.parametrize('name', ['class', 'words', 'decoder'])
def test_tokens_are_counted(name, packed, tmp_path):
    trainer = trainer_of(name, tmp_path, packed, include_num_input_tokens_seen='non_padding')
    trainer.train()
    n_tokens = sum(arguments['input_ids'].numel() for arguments, _ in jobs.rows_alone(name))
    assert trainer.state.num_input_tokens_seen == n_tokens
    if packed:
        assert trainer.state.total_flos == 6 * n_tokens * trainer.model.num_parameters(exclude_embeddings=True)


@both_shapes
@pytest.mark.parametrize('name', ['class', 'chat', 'answers'])
def test_bf16_full_eval(name, packed, tmp_path):
    trainer = trainer_of(name, tmp_path, packed, bf16_full_eval=True)
    output = trainer.predict(trainer.eval_dataset)
    assert trainer.model.dtype == torch.bfloat16 and len(output.predictions) == N
    assert output.metrics['test_loss'] == pytest.approx(jobs.expected_step(name)[0], rel=0.05)


@pytest.mark.parametrize(
    'options',
    [
        {'activation_checkpointing' if 'activation_checkpointing' in NAMES else 'gradient_checkpointing': True},
        {'average_tokens_across_devices': False, 'use_cache': True, 'torch_empty_cache_steps': 1},
        {'eval_accumulation_steps': 1, 'eval_use_gather_object': True, 'dataloader_pin_memory': False},
        {'remove_unused_columns': False, 'label_names': ['labels'], 'eval_on_start': True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_should_not_change_a_step_does_not(options, tmp_path):
    for name in ('class', 'chat'):
        require_as_alone(name, after_one_step(name, tmp_path, True, **options))


def test_a_compiled_classifier_takes_packed_data(tmp_path):
    options = {'torch_compile': True, 'torch_compile_backend': 'eager', 'gradient_accumulation_steps': 1}
    trainer = trainer_of('class', tmp_path, **options)
    trainer.train_dataset.build(1024, shuffle=True, packed=True)
    before = jobs.weights_of(trainer.model)
    require_as_alone('class', ([trainer.train().training_loss], before - jobs.weights_of(trainer.model)))
    assert hasattr(trainer.model_wrapped, '_orig_mod')


def test_labels_may_be_renamed_and_predictions_left_unpadded(tmp_path):
    class Tagger(transformers.BertForTokenClassification):
        def forward(self, input_ids, attention_mask, tags=None, **others):
            return super().forward(input_ids, attention_mask, labels=tags)

    model = Tagger(jobs.model_for('TokenClassification').config)
    trainer = trainer_of('words', tmp_path, model=model, label_names=['tags'], eval_do_concat_batches=False)
    assert trainer.train().training_loss > 0
    predictions, labels, metrics = trainer.predict(trainer.eval_dataset)
    assert [each.shape for each in predictions] == [(len(text.split()), 2) for text in jobs.TEXTS]
    assert list(map(len, labels)) == list(map(len, predictions)) and 'test_loss' in metrics


def test_with_remove_unused_columns_off_every_input_reaches_the_model(tmp_path):
    def job():
        transform, records = jobs.JOBS['class'][0]()
        return JSONLines({'text': transform[0], 'lead': RawField('lead'), 'y': transform[1]}), records

    for removes in (True, False):
        trainer = trainer_of('class', tmp_path, job=job, remove_unused_columns=removes)
        assert ('lead' in next(iter(trainer.get_train_dataloader()))) != removes


def test_the_arguments_are_left_and_saved_as_they_were_given(tmp_path):
    trainer = trainer_of('class', tmp_path, True, save_strategy='steps', enable_jit_checkpoint=True)
    before, callbacks = trainer.args.to_dict(), list(trainer.callback_handler.callbacks)
    trainer.train()
    saved = torch.load(tmp_path / 'checkpoint-1/training_args.bin', weights_only=False)
    assert saved.to_dict() == trainer.args.to_dict() == before and before['enable_jit_checkpoint']
    assert trainer.callback_handler.callbacks == callbacks


def test_a_model_may_be_made_anew_for_each_run(tmp_path):
    data = Dataset(*jobs.JOBS['class'][0]()).build(160, shuffle=True, packed=True)
    args = trainer_of('class', tmp_path).args
    trainer = BucketTrainer(None, args, train_dataset=data, model_init=lambda: jobs.classifier())
    for _ in range(2):
        assert trainer.train().training_loss == pytest.approx(jobs.expected_step('class')[0], rel=1e-4)


def test_no_private_member_of_the_trainer_is_overridden_or_used():
    private = {name for name in dir(transformers.Trainer) if re.match('_[a-z]', name)}
    source = ''.join(path.read_text() for path in (ROOT / 'bucketdata/trainer').glob('*.py'))
    assert '_save_checkpoint' in private and not private & set(re.findall(r'\w+', source))
