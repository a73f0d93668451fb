"""Heads for whole texts, and T5, on packed batches."""

import copy
import pickle

import pytest
import torch
import transformers

import bucketdata.attention  # noqa: F401
from bucketdata import AnswerField, Dataset, JSONLines, LabelField
from bucketdata.models.families import MODEL_TYPES
from tests.fields.encoder.test_packed_encoding import model_of
from tests.fields.encoder.test_predict import texts, writer

CLASSIFIER = transformers.AutoModelForSequenceClassification


def padded_and_packed(data):
    """All the data as one batch of each kind, in the same order."""
    (packed,) = data.build(1024, packed=True, pad_to_multiple_of=64).loader
    (padded,) = data.select(packed.indices).build(10**6).loader
    return padded, packed


def classified():
    records = [{'text': text, 'y': 'AB'[text < 'e']} for text in texts(9)]
    return Dataset(JSONLines({'text': writer().encoder('p', max_pieces=16), 'y': LabelField('y', ['A', 'B'])}), records)


def with_gradients(model, output):
    model.zero_grad()
    output.loss.backward()
    return output.loss, torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def require_close(found, expected):
    for own, other in zip(found, expected, strict=True):
        assert own.shape == other.shape and (own - other).norm() < 2e-4 * other.norm()


def classify(model, batch, **options):
    pieces, labels = batch
    output = model(**pieces.for_model(model), labels=labels[pieces.sentences], **options)
    return output.logits, *with_gradients(model, output)


@pytest.mark.parametrize('attention', ['bucketdata', 'sdpa'])
@pytest.mark.parametrize(
    ('kind', 'options'), [*((kind, {}) for kind in MODEL_TYPES), ('modernbert', {'classifier_pooling': 'mean'})]
)
def test_a_classifier_has_the_padded_logits_loss_and_gradients(kind, options, attention):
    model = model_of(kind, attention, CLASSIFIER, **options)
    padded, packed = padded_and_packed(classified())
    expected = classify(model, padded)
    widths = []
    model.get_input_embeddings().register_forward_hook(lambda layer, inputs, output: widths.append(output.shape[:2]))
    require_close(classify(model, packed), expected)
    assert widths == [packed[0].input_ids.shape]
    # Its hooks leave other input alone.
    require_close(classify(model, padded), expected)


def test_a_head_of_ones_own_sees_padded_rows_and_may_be_copied_and_compiled():
    class Mean(transformers.BertForSequenceClassification):
        def forward(self, input_ids, attention_mask, labels, **others):
            output = self.bert(input_ids, attention_mask=attention_mask, output_hidden_states=True, **others)
            hidden = (output.last_hidden_state + output.hidden_states[1]) * attention_mask[..., None]
            logits = self.classifier(hidden.sum(1) + output.pooler_output)
            return transformers.modeling_outputs.SequenceClassifierOutput(logits.square().mean(), logits)

    stock = model_of('bert', 'sdpa', CLASSIFIER)
    padded, packed = padded_and_packed(classified())
    own = Mean(stock.config).eval()
    require_close(classify(own, packed), classify(own, padded))
    expected = classify(stock, packed)
    for twin in (copy.deepcopy(stock), pickle.loads(pickle.dumps(stock)), torch.compile(stock, backend='eager')):
        require_close(classify(twin, packed), expected)
        assert len(twin.bert._forward_hooks) == 1


def test_a_causal_classifier_reads_the_last_piece_whatever_its_id_of_padding():
    model = model_of('llama', 'sdpa', CLASSIFIER)
    padded, packed = padded_and_packed(classified())
    expected = classify(model, padded)
    model.config.pad_token_id = 1
    require_close(classify(model, packed), expected)


def test_a_layer_that_reads_along_the_packed_row_is_warned_of(recwarn):
    pieces = padded_and_packed(classified())[1][0]
    model = model_of('gpt2', 'bucketdata')
    pieces.for_model(model)
    assert not recwarn
    model.above = torch.nn.Sequential(torch.nn.LSTM(2, 2))
    with pytest.warns(UserWarning, match='LSTM reads a packed batch as one sentence'):
        pieces.for_model(model)


def test_ids_that_are_changed_or_embedded_are_the_ones_that_count():
    model = model_of('bert', 'sdpa', CLASSIFIER)
    results = []
    for batch in padded_and_packed(classified()):
        arguments = batch[0].for_model(model)
        ids = arguments.pop('input_ids').index_fill(1, torch.tensor(1), 9)
        changes = {'input_ids': ids}, {'inputs_embeds': model.get_input_embeddings()(ids)}
        results.append([model(**arguments, **change).logits for change in changes])
    require_close(*results)
    with pytest.raises(ValueError, match='no longer has the shape'):
        model(ids[:, 1:], **arguments)


@pytest.mark.parametrize('kind', ['bert', 'distilbert', 'modernbert', 'roberta', 'llama'])
def test_answers_are_scored_as_if_each_row_ran_alone(kind):
    passage = writer().encoder('p', max_pieces=16, after='question')
    answer = AnswerField('a', passage)
    records = [
        {'question': 'a', 'text': text, 'a': [{'text': text.split()[0], 'answer_start': 0}]} for text in texts(7)
    ]
    (padded, positions), (packed, places) = padded_and_packed(
        Dataset(JSONLines({'text': passage, 'a': answer}), records)
    )
    model = model_of(kind, 'sdpa', transformers.AutoModelForQuestionAnswering)
    output = model(**packed.for_model(model), start_positions=places[:, 0], end_positions=places[:, 1])
    found = with_gradients(model, output)
    alone = model(**padded)
    assert answer.decode(*output[1:3], packed) == answer.decode(alone.start_logits, alone.end_logits, padded)
    rows = zip(padded.input_ids, padded.attention_mask > 0, positions[:, :, None], strict=True)
    losses = [
        model(ids[is_real][None], start_positions=own[0], end_positions=own[1]).loss for ids, is_real, own in rows
    ]
    alone.loss = torch.stack(losses).mean()
    require_close(found, with_gradients(model, alone))


def t5(**options):
    torch.manual_seed(0)
    sizes = {'d_model': 16, 'd_kv': 4, 'd_ff': 8, 'num_layers': 2, 'num_heads': 2, 'dropout_rate': 0.0}
    config = transformers.T5Config(vocab_size=20, decoder_start_token_id=1, **sizes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config, **options)


def translations(n=9):
    make = writer().encoder
    records = [{'a': a, 'b': b} for a, b in zip(texts(n, 1), texts(n, 2), strict=True)]
    return Dataset(JSONLines({'a': make('a', truncate=True), 'b': make('b', predict='decoder')}), records)


@pytest.mark.parametrize('options', [{}, {'attn_implementation': 'eager'}])
def test_t5_has_the_padded_loss_and_gradients(options):
    model = t5(**options)
    padded, packed = (
        with_gradients(model, model(**source.for_model(model), **target.for_model(model)))
        for source, target in padded_and_packed(translations())
    )
    require_close(packed, padded)
    source, target = next(iter(translations(99).build(1024, packed=True).loader))
    with pytest.warns(UserWarning, match='T5 makes its position bias'):
        source.for_model(model)
    with pytest.raises(ValueError, match='is for an encoder-decoder model'):
        target.for_model(model_of('llama', 'sdpa'))
