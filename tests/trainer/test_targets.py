"""`BucketTrainer` on every kind of target. tests/distributed has the same on two ranks."""

import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from bucketdata import Dataset, Field, JSONLines, LabelField
from bucketdata.trainer import BucketTrainer
from tests.trainer import jobs
from tests.trainer.jobs import JOBS, TEXTS, N, after_one_step, classifier, require_as_alone, trainer_of, weights_of

both_shapes = pytest.mark.parametrize('packed', [False, True], ids=['padded', 'packed'])


@both_shapes
@pytest.mark.parametrize('name', JOBS)
def test_a_step_has_the_loss_and_gradients_of_its_rows_alone(name, packed, tmp_path):
    require_as_alone(name, after_one_step(name, tmp_path, packed))


@pytest.mark.gpu
@both_shapes
@pytest.mark.parametrize('name', JOBS)
def test_the_same_on_a_gpu(name, packed, tmp_path):
    require_as_alone(name, after_one_step(name, tmp_path, packed, use_cpu=False), 2e-3)


@pytest.mark.parametrize('name', JOBS)
def test_predictions_are_the_same_padded_and_packed(name, tmp_path):
    trainers = [trainer_of(name, tmp_path, packed) for packed in (False, True)]
    padded, packed = (trainer.predict(trainer.eval_dataset) for trainer in trainers)
    assert len(padded.predictions) == len(padded.label_ids) == N
    if name in ('spans', 'answers'):
        assert padded[:2] == packed[:2]
        return
    np.testing.assert_allclose(packed.predictions, padded.predictions, atol=1e-4)
    # A packed row's first piece is hidden from the row before it, and in the Trainer a padded one's is too.
    np.testing.assert_array_equal(packed.label_ids, padded.label_ids)


def test_spans_and_answers_come_as_ranges_that_can_be_assigned(tmp_path):
    for name in ('spans', 'answers'):
        trainer = trainer_of(name, tmp_path, True, max_steps=60, gradient_accumulation_steps=1, optim='adamw_torch',
                             learning_rate=0.01)  # fmt: skip
        data = trainer.train_dataset
        trainer.train()
        output = trainer.predict(data)
        firsts = [[(0, len(text.split()[0]), 'A')] for text in TEXTS]
        lasts = [(len(text) - len(text.split()[-1]), len(text)) for text in TEXTS]
        assert output.label_ids == (firsts if name == 'spans' else lasts)
        assert sum(map(lambda found, gold: found == gold, *output[:2])) > N // 2
        data.transform.eval()
        unlabelled = Dataset(
            data.transform, [{'text': each.x, 'lead': lead} for each, lead in zip(data, jobs.OTHERS, strict=True)]
        )
        assert trainer.predict(unlabelled.build(99))[:2] == (output.predictions, None)
        unlabelled[0].y = output.predictions[0]


@pytest.mark.parametrize('n_without', [0, N])
def test_no_answer_is_predicted_only_where_the_data_has_such_questions(n_without, tmp_path):
    trainer = trainer_of('answers', tmp_path, job=partial(jobs.answers, N), max_steps=5, learning_rate=0.1)
    trainer.train()
    trainer.train_dataset.transform.eval()
    assert trainer.predict(trainer.eval_dataset).predictions == [None] * N
    other = trainer_of('answers', tmp_path, model=trainer.model, job=partial(jobs.answers, n_without))
    output = other.predict(other.eval_dataset)
    assert output.predictions.count(None) == output.label_ids.count(None) == n_without


@both_shapes
def test_logits_over_a_vocabulary_are_gathered_only_if_asked_for(packed, tmp_path):
    trainer = trainer_of('chat', tmp_path, packed)
    best, labels, _ = trainer.predict(trainer.eval_dataset)
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits
    logits, _, metrics = trainer.predict(trainer.eval_dataset)
    assert best.shape == labels.shape == logits.shape[:2] and logits.shape[2] == 20
    assert (best == logits.argmax(-1))[best >= 0].all()
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[:, :-1]).mT, torch.tensor(labels[:, 1:]))
    assert metrics['test_loss'] == pytest.approx(loss.item())
    trainer.preprocess_logits_for_metrics = lambda logits, labels: logits[:, :-1]
    with pytest.raises(ValueError, match='an entry for each piece'):
        trainer.predict(trainer.eval_dataset)


def test_a_prompt_gets_no_logits_unless_the_users_loss_may_want_them(tmp_path):
    class Own(BucketTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    totals = []
    for kind in (BucketTrainer, Own):
        trainer = trainer_of('chat', tmp_path, True, kind=kind)
        widths = []
        trainer.model.lm_head.register_forward_hook(lambda *call, widths=widths: widths.append(call[2].shape[1]))
        assert trainer.train().training_loss == pytest.approx(jobs.expected_step('chat')[0], rel=1e-4)
        totals.append(sum(widths))
    rows = list(jobs.rows_alone('chat'))
    assert totals == [sum(count for _, count in rows) + 4, sum(each['input_ids'].numel() for each, _ in rows)]


@pytest.mark.parametrize('dense', ['sdpa', 'eager'])
def test_our_attention_serves_packed_data_and_leaves_no_trace(dense, tmp_path):
    trainer = trainer_of('class', tmp_path, True, save_strategy='steps')
    model = trainer.model
    model.set_attn_implementation(dense)
    seen = set()
    model.register_forward_hook(lambda *call: seen.add(model.config._attn_implementation))
    trainer.train()
    trainer.evaluate()
    assert seen == {'bucketdata'} and model.config._attn_implementation == dense
    assert 'bucketdata' not in json.dumps(json.loads((tmp_path / 'checkpoint-1/config.json').read_text()))
    trainer.evaluate(trainer.eval_dataset.build(99))
    assert seen == {'bucketdata', dense}


def test_a_teacher_takes_the_same_packed_arguments(tmp_path):
    teacher = jobs.causal()
    before = transformers.AttentionInterface()['sdpa']

    class Distilling(BucketTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return (model(**inputs).loss + teacher(**inputs).loss) / 2

    loss = trainer_of('chat', tmp_path, True, kind=Distilling).train().training_loss
    assert loss == pytest.approx(jobs.expected_step('chat')[0], rel=1e-4)
    assert transformers.AttentionInterface()['sdpa'] is before


def test_a_further_loss_among_the_outputs_is_not_taken_for_the_logits(tmp_path):
    model = jobs.model_for('CausalLM', 'mixtral', output_router_logits=True, num_local_experts=2)
    trainer = trainer_of('chat', tmp_path, model=model)
    predictions, labels, _ = trainer.predict(trainer.eval_dataset)
    assert predictions.shape == labels.shape


def test_data_with_other_classes_than_the_training_data_is_refused(tmp_path):
    other = Dataset(*jobs.of_texts(LabelField('y', ['B']), ['B'] * N)).build(99)
    with pytest.raises(ValueError, match=r"\['B'\] here, and \['A', 'B'\] in the training data"):
        trainer_of('class', tmp_path).evaluate(other)


def test_predicting_needs_no_classes_of_the_target(tmp_path):
    trainer = trainer_of('class', tmp_path)
    transform = JSONLines({'text': jobs.encoder(), 'y': LabelField('y')})
    transform.eval()
    unlabelled = Dataset(transform, [{'text': text} for text in TEXTS]).build(160)
    expected = trainer.predict(trainer.eval_dataset).predictions
    np.testing.assert_allclose(trainer.predict(unlabelled).predictions, expected, atol=1e-5)


def with_pad(model, pad):
    model.config.pad_token_id = pad
    return model


def test_flex_attention_is_left_as_it_is(tmp_path):
    trainer = trainer_of('completion', tmp_path, True)
    trainer.model.set_attn_implementation('flex_attention')
    seen = set()
    trainer.model.register_forward_hook(lambda model, *call: seen.add(model.config._attn_implementation))
    with torch.compiler.set_stance('force_eager'):
        assert trainer.evaluate()['eval_loss'] == pytest.approx(jobs.expected_step('completion')[0], rel=1e-4)
    assert seen == {'flex_attention'}


TASK_TYPES = {
    'class': 'SEQ_CLS',
    'spans': 'TOKEN_CLS',
    'answers': 'QUESTION_ANS',
    'chat': 'CAUSAL_LM',
    'decoder': 'SEQ_2_SEQ_LM',
}


@pytest.mark.parametrize('name', TASK_TYPES)
def test_lora_trains_alike_padded_and_packed_and_resumes(name, tmp_path):
    peft = pytest.importorskip('peft')
    config = peft.LoraConfig(task_type=TASK_TYPES[name], r=2, init_lora_weights=False)
    model = peft.get_peft_model(JOBS[name][1](), config)
    results = []
    for packed, checkpoint in ((False, None), (True, None), (True, str(tmp_path / 'checkpoint-1'))):
        options = {'max_steps': 2, 'learning_rate': 0.01, 'save_strategy': 'steps', 'save_steps': 1}
        trainer = trainer_of(name, tmp_path, packed, copy.deepcopy(model), **options)
        trainer.train(checkpoint)
        results.append((weights_of(trainer.model), trainer.predict(trainer.eval_dataset).metrics['test_loss']))
    assert not results[0][0].equal(weights_of(model))
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=1e-5, rtol=1e-4)


def test_a_learned_prompt_is_left_out_of_the_predictions_and_refused_when_packed(tmp_path):
    peft = pytest.importorskip('peft')
    model = peft.get_peft_model(jobs.causal(), peft.PromptTuningConfig(task_type='CAUSAL_LM', num_virtual_tokens=3))
    trainer = trainer_of('chat', tmp_path, model=model)
    trainer.train()
    predictions, labels, _ = trainer.predict(trainer.eval_dataset)
    assert predictions.shape == labels.shape
    with pytest.raises(ValueError, match='A learned prompt'):
        trainer_of('chat', tmp_path, True, model).train()


@pytest.mark.parametrize('wrapper', ['lora', 'compiled'])
def test_another_input_reaches_a_wrapped_model(wrapper, tmp_path):
    class Marked(transformers.BertForSequenceClassification):
        def forward(self, input_ids=None, attention_mask=None, labels=None, marks=None, **others):
            seen.extend(marks.tolist())
            return super().forward(input_ids, attention_mask, labels=labels)

    def job():
        fields = {'text': jobs.encoder(max_pieces=40), 'marks': Field('marks', use_vocab=False)}
        records = [{'text': text, 'marks': number, 'y': 'A'} for number, text in enumerate(TEXTS)]
        return JSONLines({**fields, 'y': LabelField('y', ['A', 'B'])}), records

    seen, model = [], Marked(classifier().config)
    if wrapper == 'lora':
        peft = pytest.importorskip('peft')
        model = peft.get_peft_model(model, peft.LoraConfig(task_type='SEQ_CLS'))
    else:
        model = torch.compile(model, backend='eager')
    with torch.compiler.set_stance('force_eager'):
        trainer_of('class', tmp_path, model=model, job=job).train()
    assert sorted(seen) == list(range(N))


@pytest.mark.parametrize(
    ('name', 'make_model', 'job', 'message'),
    [
        ('scores', classifier, None, "num_labels=2 and problem_type='regression'"),
        ('score', classifier, None, 'num_labels=1'),
        ('several labels', partial(classifier, problem_type='regression'), None, 'multi_label_classification'),
        ('several labels', JOBS['spans'][1], None, 'Load an AutoModelForSequenceClassification'),
        ('class', JOBS['spans'][1], None, 'Load an AutoModelForSequenceClassification'),
        ('spans', partial(jobs.model_for, 'TokenClassification'), None, 'has 2 classes, and field .y. has 3'),
        ('class', partial(classifier, problem_type='regression'), None, 'single_label_classification'),
        ('class', lambda: with_pad(classifier('llama'), 1), None, 'Set model.config.pad_token_id = 0'),
        ('next', JOBS['masked'][1], None, 'Load an AutoModelForCausalLM'),
        ('masked', jobs.causal, None, 'Load an AutoModelForMaskedLM'),
        ('answers', classifier, None, 'Load an AutoModelForQuestionAnswering'),
        (
            'spans',
            partial(jobs.model_for, 'TokenClassification', id2label={0: 'B-A', 1: 'O', 2: 'I-A'}),
            None,
            'classes',
        ),
        ('next', jobs.t5, None, "predict='decoder'"),
        ('ready ids', jobs.t5, None, "predict='decoder'"),
        ('decoder', jobs.causal, None, 'encoder-decoder'),
        ('scores', classifier, partial(jobs.scores, [[1, 2]] * N), r'per_token\(float\)'),
        ('score', JOBS['score'][1], lambda: jobs.of_texts(LabelField('y', [1, 5]), [5] * N), 'use_vocab=False'),
    ],
)
def test_a_model_that_does_not_fit_the_target_is_refused(name, make_model, job, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        trainer_of(name, tmp_path, model=make_model(), job=job).train()


def test_a_loss_of_ones_own_may_use_any_head(tmp_path):
    def mean_and_spread(outputs, labels, num_items_in_batch=None):
        means, spreads = outputs.logits.unbind(1)
        return torch.nn.functional.gaussian_nll_loss(means, labels, spreads.exp())

    trainer = trainer_of('score', tmp_path, model=classifier(), given={'compute_loss_func': mean_and_spread})
    assert trainer.train().training_loss > 0


@pytest.mark.parametrize('n_known', [0, 1])
def test_data_without_any_label_is_refused_and_a_step_without_one_is_not(n_known, tmp_path):
    def job():
        return jobs.of_texts(LabelField('y', ['A', 'B'], ignore='?'), ['?'] * (N - n_known) + ['A'] * n_known)

    trainer = trainer_of('class', tmp_path, job=job, gradient_accumulation_steps=1, max_steps=-1, num_train_epochs=1,
                         train_sampling_strategy='sequential')  # fmt: skip
    trainer.train_dataset.build(48)
    if n_known:
        assert trainer.train().training_loss > 0 and weights_of(trainer.model).isfinite().all()
        return
    with pytest.raises(ValueError, match="no label to learn from: all those of field 'y'"):
        trainer.train()
