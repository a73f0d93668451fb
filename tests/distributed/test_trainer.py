from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from bucketdata import Columns, Dataset, JSONLines, LabelField, Mixture, StateError
from bucketdata.trainer import BucketTrainer
from tests.distributed.hugging_face import letters, one_step, tagged, tiny, trainer_for
from tests.helpers import run_python
from tests.trainer.jobs import JOBS, require_as_alone

N_WORDS = sum(map(len, tagged(40, 0)))


@pytest.fixture(scope='module')
def two_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp('trainer')
    run_python(Path(__file__).with_name('hugging_face.py'), folder, ranks=2, env={'GLOO_SOCKET_IFNAME': 'lo'})
    return folder, [torch.load(folder / f'results-{rank}.pt', weights_only=False) for rank in range(2)]


def test_a_run_resumed_in_mid_epoch_ends_with_the_same_weights(two_ranks):
    for results in two_ranks[1]:
        (weights, seen), (resumed, seen_after) = results['unbroken'], results['resumed']
        assert seen_after == [each for each in seen if each[0] >= 3] and seen[-1][0] > 6
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
    assert sum(count for results in two_ranks[1] for _, count in results['unbroken'][1]) == 2 * N_WORDS


def test_a_signal_to_one_rank_saves_one_step_on_both_and_loses_nothing(two_ranks):
    for results in two_ranks[1]:
        assert results['stopped at'] == 3
        torch.testing.assert_close(results['restarted'], results['unbroken'][0], rtol=0, atol=0)


@pytest.mark.parametrize('packed', [False, True])
@pytest.mark.parametrize('name', JOBS)
def test_on_two_ranks_every_target_has_the_loss_and_gradients_of_its_rows_alone(two_ranks, name, packed):
    for results in two_ranks[1]:
        require_as_alone(name, results['targets'][name, packed])


def test_on_other_ranks_each_word_still_comes_once_an_epoch(two_ranks, tmp_path):
    folder, results = two_ranks
    for step in (3, results[0]['unbroken'][1][-1][0] // 2 + 1, 7):
        trainer = trainer_for(tmp_path, save_strategy='no')
        trainer.train(str(folder / f'unbroken/checkpoint-{step}'))
        before = [count for each in results for taken, count in each['unbroken'][1] if taken < step]
        assert sum(before) + sum(count for _, count in trainer.seen) == 2 * N_WORDS
        assert (trainer.state.epoch, trainer.state.global_step) == (2, trainer.state.max_steps)
        assert trainer.lr_scheduler.get_last_lr()[0] == 0


def test_evaluating_and_predicting_equal_one_process(two_ranks, tmp_path):
    trainer = trainer_for(tmp_path)
    metrics, output = trainer.evaluate(), trainer.predict(trainer.eval_dataset)
    assert trainer.eval_dataset.transform[1].decode(output.label_ids) == list(map(list, trainer.eval_dataset.t))
    assert metrics['eval_n_words'] == sum(map(len, tagged(9, 1)))
    logits, labels = torch.tensor(output.predictions).flatten(0, 1), torch.tensor(output.label_ids).flatten()
    assert metrics['eval_loss'] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item())
    for results in two_ranks[1]:
        for name in ('eval_loss', 'eval_accuracy', 'eval_n_words'):
            assert results['evaluate'][name] == pytest.approx(metrics[name])
        np.testing.assert_allclose(results['predict'][0], output.predictions, atol=1e-6)
        (alone,) = results['one sentence']
        np.testing.assert_allclose(alone, output.predictions[3, : len(alone)], atol=1e-6)


def test_a_steps_gradient_is_that_of_the_mean_over_its_words(two_ranks, tmp_path):
    trainer, model = trainer_for(**one_step(tmp_path)), tiny()
    ((pieces, labels),) = trainer.train_dataset.build(10**6).loader
    model(**pieces, labels=pieces.to_pieces(labels)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    # A batch without a known label adds nothing.
    trainer = trainer_for(**one_step(tmp_path), train=[*tagged(40, 0), [('a', 'unknown')] * 40])
    assert np.isfinite(trainer.train().training_loss) and 0 in [count for _, count in trainer.seen]
    for weights in (two_ranks[1][0]['one step'][0], trainer.model.state_dict()):
        torch.testing.assert_close(weights, model.state_dict())


def test_a_mixture_trains_and_sentences_are_classified_in_either_mode(tmp_path):
    transform = JSONLines({'text': letters().encoder('p', max_pieces=12, stride=0), 'y': LabelField('y', ['A', 'B'])})
    records = [{'text': ' '.join(word for word, _ in words), 'y': words[0][1]} for words in tagged(20, 2)]
    data, model = Dataset(transform, records).build(40, 2), tiny(transformers.BertForSequenceClassification)
    mixture = Mixture({'a': data, 'b': data.select([0, 1])}, temperature=2).build(40, shuffle=True)
    args = transformers.TrainingArguments(str(tmp_path), use_cpu=True, num_train_epochs=2.5, save_strategy='no')
    trainer = BucketTrainer(model, args, train_dataset=mixture, eval_dataset={'all': data})
    transform.eval()
    assert trainer.train().global_step == trainer.state.max_steps and 2.5 <= trainer.state.epoch < 2.7
    assert 'eval_all_loss' in trainer.evaluate() and not transform.training
    output = trainer.predict(Dataset(transform, [{'text': record['text']} for record in records]).build(30, 3))
    for row, logits in enumerate(output.predictions):
        ((pieces,),) = data.select([row]).build(999).loader
        np.testing.assert_allclose(logits, model(**pieces).logits.mean(0).detach(), atol=1e-6)
    assert output.label_ids is None


def test_what_cannot_take_effect_is_refused(two_ranks, tmp_path):
    with pytest.raises(ValueError, match='per_device_train_batch_size=4.*build'):
        trainer_for(tmp_path, per_device_train_batch_size=4)
    trainer = trainer_for(tmp_path, max_steps=2)
    with pytest.raises(TypeError, match=r'build\(\)'):
        trainer.predict(trainer.eval_dataset.select([0]))
    with pytest.raises(ValueError, match='one LabelField as a target'):
        trainer.evaluate(Dataset(Columns({0: letters().encoder('p')}), [['a']]).build(9))
    assert trainer.train().global_step == 2
    (tmp_path / 'checkpoint-1/bucketdata.json').unlink()
    with pytest.raises(StateError, match='position in the data is unknown'):
        trainer.train(str(tmp_path / 'checkpoint-1'))


def test_classes_in_another_order_than_the_models_or_the_checkpoints_are_refused(two_ranks, tmp_path):
    trainer = trainer_for(tmp_path)
    trainer.train_dataset.transform[1].vocab = LabelField('t', ['B', 'A']).vocab
    with pytest.raises(StateError, match=r"labels=\['A', 'B'\]"):
        trainer.train(str(two_ranks[0] / 'unbroken/checkpoint-3'))
    trainer.model.config.id2label = {0: 'A', 1: 'B'}
    with pytest.raises(ValueError, match='The model has the classes'):
        trainer.predict(trainer.eval_dataset)


def test_packed_data_trains_and_predicts_as_padded_data_does(tmp_path):
    results = []
    for packed in (False, True):
        trainer = trainer_for(**one_step(tmp_path))
        trainer.train_dataset.build(128, shuffle=True, packed=packed)
        assert trainer.train().global_step == 1
        output = trainer.predict(trainer.eval_dataset.build(64, packed=packed))
        results.append((trainer.model.state_dict(), output.predictions, output.label_ids, output.metrics['test_loss']))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


def test_every_step_has_all_its_batches_and_only_the_trainer_says_how_many(tmp_path):
    trainer = trainer_for(tmp_path, gradient_accumulation_steps=7, save_strategy='no')
    trainer.train()
    assert set(Counter(step for step, _ in trainer.seen).values()) == {7}
    trainer.train_dataset.build(40, accumulate=3)
    with pytest.raises(ValueError, match='accumulate=3, and gradient_accumulation_steps is 7'):
        trainer.train()
