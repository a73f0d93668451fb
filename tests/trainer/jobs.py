"""A small job for each kind of target, and what a step on all its data must give."""

from functools import cache, partial

import torch
import transformers

from bucketdata import AnswerField, Dataset, Field, JSONLines, LabelField, SpanField
from bucketdata.trainer import BucketTrainer
from tests.fields.encoder.test_packed_encoding import model_of
from tests.fields.encoder.test_predict import texts, turns, writer
from tests.models.test_heads import t5

N = 14
TEXTS = texts(N, longest=7)
OTHERS = texts(N, 1, longest=3)
shared_writer = cache(writer)


def model_for(head, kind='bert', **options):
    model = model_of(kind, 'sdpa', getattr(transformers, f'AutoModelFor{head}'), initializer_range=0.2, **options)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    return model


def encoder(**options):
    return shared_writer().encoder('x', **{'max_pieces': 16, 'stride': 4, **options})


def of_texts(target, values, source=None):
    records = [{'text': text, 'lead': lead, 'y': y} for text, lead, y in zip(TEXTS, OTHERS, values, strict=True)]
    return JSONLines({'text': source or encoder(), 'y': target}), records


def own_target(cells=TEXTS, **options):
    records = [{'text': cell, 'lead': lead + ' '} for cell, lead in zip(cells, OTHERS, strict=True)]
    return JSONLines({'text': encoder(**options)}), records


def words():
    records = [{'words': text.split(), 'y': ['AB'[word < 'e'] for word in text.split()]} for text in TEXTS]
    return JSONLines({'words': encoder(), 'y': LabelField('y', ['A', 'B'])}), records


def spans():
    text = encoder()
    return of_texts(SpanField('y', text, ['A']), [[(0, len(each.split()[0]), 'A')] for each in TEXTS], text)


def answers(n_without=0):
    text = encoder(after='lead', max_pieces=20)
    lasts = [each.split()[-1] for each in TEXTS]
    found = [[{'text': last, 'answer_start': len(each) - len(last)}] for each, last in zip(TEXTS, lasts, strict=True)]
    return of_texts(AnswerField('y', text), [[]] * n_without + found[n_without:], text)


def ready_ids():
    ids = shared_writer().tokenizer(TEXTS)['input_ids']
    records = [{'ids': own, 'y': [-100 if piece % 3 == 0 else piece for piece in own]} for own in ids]
    return JSONLines({'ids': encoder(max_pieces=30), 'y': Field('y', use_vocab=False, pad=-100)}), records


def scores(values):
    return of_texts(Field('y', use_vocab=False), values)


classifier = partial(model_for, 'SequenceClassification')
causal = partial(model_for, 'CausalLM', 'llama')
JOBS = {
    'words': (words, partial(model_for, 'TokenClassification', 'modernbert', local_attention=4)),
    'class': (lambda: of_texts(LabelField('y', ['A', 'B']), ['AB'[text < 'e'] for text in TEXTS]), classifier),
    'score': (lambda: scores([-100.0] + [len(text) / 9 for text in TEXTS[1:]]), partial(classifier, num_labels=1)),
    'stars': (lambda: scores([len(text) % 5 for text in TEXTS]), partial(classifier, 'llama', num_labels=1)),
    'scores': (
        lambda: scores([[len(text) / 9, 0.5] for text in TEXTS]),
        partial(classifier, problem_type='regression'),
    ),
    'several labels': (
        lambda: of_texts(
            LabelField('y', ['a', 'b'], multiple=True), [sorted({'a', 'b'} & set(text)) for text in TEXTS]
        ),
        classifier,
    ),
    'spans': (spans, partial(model_for, 'TokenClassification', num_labels=3)),
    'answers': (answers, partial(model_for, 'QuestionAnswering')),
    'next': (partial(own_target, predict='next'), partial(model_for, 'CausalLM', 'gpt2')),
    'completion': (partial(own_target, predict='next', after='lead'), causal),
    'chat': (partial(own_target, list(map(turns, OTHERS, TEXTS)), predict='assistant', max_pieces=40), causal),
    'masked': (partial(own_target, predict='masked', mask_rate=0.3), partial(model_for, 'MaskedLM')),
    'ready ids': (ready_ids, causal),
    'decoder': (
        lambda: of_texts(shared_writer().encoder('y', predict='decoder'), OTHERS, encoder(truncate=True, stride=None)),
        t5,
    ),
}


def trainer_of(name, folder, packed=False, model=None, job=None, given=None, kind=BucketTrainer, **options):
    """One step of plain descent takes all the data."""
    make_data, make_model = JOBS[name]
    data = Dataset(*(job or make_data)()).build(160, shuffle=True, packed=packed)
    step = {'gradient_accumulation_steps': 4, 'optim': 'sgd', 'max_grad_norm': 0, 'learning_rate': 1, 'max_steps': 1}
    quiet = {'use_cpu': True, 'disable_tqdm': True, 'save_strategy': 'no'}
    args = transformers.TrainingArguments(str(folder), **step | quiet | options)
    return kind(make_model() if model is None else model, args, train_dataset=data, eval_dataset=data, **given or {})


def weights_of(model):
    return torch.cat([each.detach().flatten().cpu() for each in model.parameters()])


def after_one_step(name, folder, packed, **options):
    """The loss by evaluating and by training, and the gradient."""
    trainer = trainer_of(name, folder, packed, **options)
    before = weights_of(trainer.model)
    losses = trainer.evaluate()['eval_loss'], trainer.train().training_loss
    assert trainer.state.epoch == 1
    return losses, before - weights_of(trainer.model)


def rows_alone(name):
    """For each row of the data, the model's arguments without any padding, and the number of its labels."""
    make_data, _ = JOBS[name]
    ((pieces, *targets),) = Dataset(*make_data()).build(10**6).loader
    for row, sentence in enumerate(pieces.sentences.tolist()):
        is_real = pieces.attention_mask[row] > 0
        arguments = {key: tensor[row][is_real][None] for key, tensor in pieces.items()}
        count = 1
        if name == 'answers':
            arguments |= {'start_positions': targets[0][row, :1], 'end_positions': targets[0][row, 1:]}
        elif name in ('class', 'score', 'stars', 'scores', 'several labels'):
            arguments['labels'] = targets[0][sentence, None].to(torch.long if name == 'class' else torch.float)
        else:
            if name == 'decoder':
                arguments['labels'] = targets[0].labels[row][targets[0].attention_mask[row] > 0][None]
            elif targets:
                arguments['labels'] = (pieces.to_pieces(targets[0]) if name == 'words' else targets[0])[row][is_real][
                    None
                ]
            is_shifted = name in ('next', 'completion', 'chat', 'ready ids')
            count = int((arguments['labels'][:, int(is_shifted) :] != -100).sum())
        if count:
            yield arguments, count


@cache
def expected_step(name):
    model = JOBS[name][1]()
    rows = list(rows_alone(name))
    loss = sum(model(**arguments).loss * count for arguments, count in rows) / sum(count for _, count in rows)
    loss.backward()
    gradients = (torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters())
    return loss.item(), torch.cat([each.flatten() for each in gradients])


def require_as_alone(name, found, tolerance=1e-4):
    losses, gradient = found
    loss, expected = expected_step(name)
    assert all(abs(each - loss) < tolerance * loss for each in losses), (losses, loss)
    assert (gradient - expected).norm() < tolerance * expected.norm()
