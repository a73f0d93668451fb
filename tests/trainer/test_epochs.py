"""Epochs, checkpoints and preemption, on one process."""

import shutil
import signal

import pytest
import torch
import transformers

from bucketdata import StateError
from tests.distributed.hugging_face import PREEMPTIBLE, Signal, trainer_for
from tests.trainer.jobs import trainer_of, weights_of


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []
        for event in ('on_epoch_begin', 'on_epoch_end', 'on_evaluate', 'on_save'):
            setattr(
                self, event, lambda args, state, *rest, event=event, **others: self.seen.append((event, state.epoch))
            )


@pytest.fixture(scope='module')
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp('unbroken')
    trainer = trainer_for(folder, 0.1, budget=120)
    trainer.train()
    assert trainer.state.global_step == 8
    return folder, weights_of(trainer.model)


@pytest.mark.parametrize('options', [{}, {'max_steps': 8, 'restore_callback_states_from_checkpoint': True}])
def test_every_checkpoint_resumes_to_the_same_end(unbroken, options, tmp_path):
    folder, weights = unbroken
    for step in (1, 4, 5, 8):
        trainer = trainer_for(tmp_path, 0.1, budget=120, save_strategy='no', **options)
        assert trainer.train(str(folder / f'checkpoint-{step}')).global_step == 8
        assert weights_of(trainer.model).equal(weights) and trainer.state.epoch == 2


def test_callbacks_and_strategies_see_the_loaders_epochs(tmp_path):
    options = {'eval_strategy': 'epoch', 'save_strategy': 'epoch', 'eval_delay': 2, 'num_train_epochs': 2.5}
    expected = [('on_epoch_begin', 0), ('on_epoch_end', 1), ('on_save', 1)]
    for begin, end in ((1, 2), (2, 2.5)):
        expected += [('on_epoch_begin', begin), ('on_epoch_end', end), ('on_evaluate', end), ('on_save', end)]
    for checkpoint, first in ((None, 0), (str(tmp_path / 'checkpoint-4'), 3)):
        trainer = trainer_for(tmp_path, budget=120, **options)
        trainer.add_callback(events := Events())
        trainer.train(checkpoint)
        assert events.seen == expected[first:] and trainer.state.num_train_epochs == 3


@pytest.mark.parametrize(('event', 'step'), [('on_step_begin', 1), ('on_pre_optimizer_step', 3), ('on_step_end', 5)])
def test_a_signal_at_any_moment_loses_nothing(unbroken, event, step, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    trainer = trainer_for(tmp_path, 0.1, budget=120, **PREEMPTIBLE)
    trainer.add_callback(Signal(event, step))
    assert trainer.train().global_step == step + (event != 'on_step_end')
    assert signal.getsignal(signal.SIGTERM) == handler and trainer.preempted
    trainer = trainer_for(tmp_path, 0.1, budget=120, **PREEMPTIBLE)
    trainer.train(True)
    assert weights_of(trainer.model).equal(unbroken[1]) and not trainer.preempted


def test_the_checkpoint_of_a_signal_is_not_cleared_away_for_the_best_one(tmp_path):
    options = {
        'eval_strategy': 'epoch',
        'save_strategy': 'epoch',
        'load_best_model_at_end': True,
        'save_total_limit': 1,
    }
    trainer = trainer_for(tmp_path, budget=120, enable_jit_checkpoint=True, **options)
    trainer.add_callback(Signal('on_step_end', 6))
    trainer.train()
    assert sorted(path.name for path in tmp_path.iterdir()) == ['checkpoint-4', 'checkpoint-6']
    assert sum('eval_loss' in entry for entry in trainer.state.log_history) == 1


def test_a_checkpoint_that_was_cut_short_is_passed_over(unbroken, tmp_path, caplog):
    trainer = trainer_for(tmp_path, 0.1, budget=120, save_strategy='no')
    with pytest.raises(ValueError, match='No valid checkpoint'):
        trainer.train(True)
    for step in (2, 3, 4):
        shutil.copytree(unbroken[0] / f'checkpoint-{step}', tmp_path / f'checkpoint-{step}')
    (tmp_path / 'checkpoint-4/trainer_state.json').unlink()
    (tmp_path / 'checkpoint-3/trainer_state.json').write_text('{"epoch"')
    with pytest.raises(StateError, match='cut short'):
        trainer.train(tmp_path / 'checkpoint-3')
    trainer.train(True)
    assert trainer.seen[0][0] == 2 and weights_of(trainer.model).equal(unbroken[1]) and 'passed over' in caplog.text


def test_a_checkpoint_of_other_data_is_refused(unbroken, tmp_path):
    with pytest.raises(StateError, match='begin a new run with the weights of'):
        trainer_for(tmp_path, train=[[('a', 'A')]] * 9).train(str(unbroken[0] / 'checkpoint-1'))


@pytest.mark.parametrize('use_cpu', [True, pytest.param(False, marks=pytest.mark.gpu)])
def test_masks_and_dropout_are_the_same_after_resuming(use_cpu, tmp_path):
    results = []
    for checkpoint in (None, str(tmp_path / 'checkpoint-3')):
        options = {'max_steps': 7, 'gradient_accumulation_steps': 1, 'save_strategy': 'steps', 'save_steps': 3}
        trainer = trainer_of('masked', tmp_path, True, learning_rate=0.1, use_cpu=use_cpu, **options)
        for layer in trainer.model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.1
        trainer.train(checkpoint)
        results.append(weights_of(trainer.model))
    assert trainer.state.epoch > 2
    torch.testing.assert_close(*results, rtol=0, atol=0 if use_cpu else 1e-5)
