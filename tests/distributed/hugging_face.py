"""Runs a BucketTrainer in several ways, under torchrun or alone, and saves what came of each."""

import gc
import random
import signal
import sys
from pathlib import Path

import torch
import transformers

from bucketdata import Columns, Dataset, LabelField
from bucketdata.trainer import BucketTrainer
from tests.fields.encoder.test_encoder import LETTERS, letters


def tagged(n_sentences, seed):
    rng = random.Random(seed)
    lengths = rng.choices([1, 2, 3, 14], k=n_sentences)
    sentences = [[''.join(rng.choices(LETTERS, k=rng.randint(1, 2))) for _ in range(length)] for length in lengths]
    return [[(word, 'AB'[word < 'e']) for word in words] for words in sentences]


def tiny(kind=transformers.BertForTokenClassification, dropout=0.0):
    torch.manual_seed(0)
    sizes = {'hidden_size': 8, 'intermediate_size': 8, 'num_hidden_layers': 1, 'num_attention_heads': 1}
    dropouts = {'hidden_dropout_prob': dropout, 'attention_probs_dropout_prob': dropout}
    return kind(transformers.BertConfig(vocab_size=20, max_position_embeddings=12, **sizes, **dropouts))


def accuracy(output):
    is_word = output.label_ids != -100
    return {'n_words': is_word.sum(), 'accuracy': (output.predictions.argmax(-1) == output.label_ids)[is_word].mean()}


class Recording(BucketTrainer):
    seen = ()

    def training_step(self, model, inputs, num_items_in_batch=None):
        self.seen = [*self.seen, (self.state.global_step, int(inputs['labels'].ne(-100).sum()))]
        return super().training_step(model, inputs, num_items_in_batch)


PREEMPTIBLE = {'enable_jit_checkpoint': True, 'save_strategy': 'no'}


class Signal(transformers.TrainerCallback):
    """Sends SIGTERM at an event, once so many steps are done."""

    def __init__(self, event, step):
        def send(args, state, control, **others):
            if state.global_step == step:
                signal.raise_signal(signal.SIGTERM)

        setattr(self, event, send)


def trainer_for(folder, dropout=0.0, train=None, budget=40, **options):
    transform = Columns({0: letters().encoder('p', max_pieces=12), 1: LabelField('t', ['A', 'B'])})
    options = {
        'num_train_epochs': 2,
        'gradient_accumulation_steps': 2,
        'save_steps': 1,
        'learning_rate': 0.01,
        **options,
    }
    return Recording(
        tiny(dropout=dropout),
        transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **options),
        train_dataset=Dataset(transform, train or tagged(40, 0)).build(budget, 2, True),
        eval_dataset=Dataset(transform, tagged(9, 1)).build(30, 2, True),
        compute_metrics=accuracy,
    )


def one_step(folder):
    """All the data in one step, however it is cut."""
    options = {'gradient_accumulation_steps': 20, 'optim': 'sgd', 'max_grad_norm': 0, 'learning_rate': 1}
    return options | {'folder': folder, 'budget': 80, 'num_train_epochs': 1, 'save_strategy': 'no'}


if __name__ == '__main__':
    from tests.trainer.jobs import JOBS, after_one_step

    # Every run collects garbage, which would go through all that was imported.
    gc.freeze()
    folder, results = Path(sys.argv[1]), {}
    fresh = trainer_for(folder / 'unused')
    results['evaluate'], results['predict'] = fresh.evaluate(), tuple(fresh.predict(fresh.eval_dataset))
    results['one sentence'] = fresh.predict(fresh.eval_dataset.select([3]).build(99)).predictions
    runs = {
        'unbroken': (trainer_for(folder / 'unbroken', 0.1, eval_strategy='steps', eval_steps=2), None),
        'resumed': (trainer_for(folder / 'resumed', 0.1), str(folder / 'unbroken/checkpoint-3')),
        'one step': (trainer_for(**one_step(folder / 'unused')), None),
    }
    for name, (trainer, checkpoint) in runs.items():
        trainer.train(checkpoint)
        results[name] = trainer.model.state_dict(), trainer.seen
    results['targets'] = {
        (name, packed): after_one_step(name, folder / 'unused', packed) for name in JOBS for packed in (False, True)
    }
    # Only one rank hears of it, and in the middle of a step.
    preempted = trainer_for(folder / 'preempted', 0.1, **PREEMPTIBLE)
    preempted.add_callback(Signal('on_substep_end', 2 if fresh.args.process_index else None))
    results['stopped at'] = preempted.train().global_step
    fresh.accelerator.wait_for_everyone()
    restarted = trainer_for(folder / 'preempted', 0.1, **PREEMPTIBLE)
    restarted.train(True)
    results['restarted'] = restarted.model.state_dict()
    torch.save(results, folder / f'results-{fresh.args.process_index}.pt')
