"""A packed `Encoding`, through tiny random models."""

import random

import pytest
import torch
import transformers

from bucketdata import Columns, Dataset, LabelField, Mixture, Pipeline, SentenceOp
from bucketdata.models.families import MODEL_TYPES
from tests.distributed.hugging_face import tagged, tiny
from tests.fields.encoder.test_encoder import letters, rows_of

SLIDING = [
    ('modernbert', {'local_attention': 4, 'global_attn_every_n_layers': 2}),
    ('mistral', {'sliding_window': 3}),
    ('qwen2', {'use_sliding_window': True, 'sliding_window': 3, 'max_window_layers': 1}),
    ('qwen3', {'use_sliding_window': True, 'sliding_window': 4, 'max_window_layers': 0}),
]


def model_of(kind, attention, head=transformers.AutoModelForTokenClassification, **options):
    torch.manual_seed(0)
    sizes = {'vocab_size': 20, 'hidden_size': 32, 'num_hidden_layers': 2, 'num_attention_heads': 2, 'head_dim': 16}
    sizes |= {'intermediate_size': 8, 'hidden_dim': 8, 'embedding_size': 16, 'num_key_value_heads': 1}
    ids = {'pad_token_id': 0, 'bos_token_id': 2, 'eos_token_id': 3, 'cls_token_id': 2, 'sep_token_id': 3}
    # Large weights, so that a wrong position or a leak shows.
    config = transformers.AutoConfig.for_model(kind, **sizes, **ids, **{'initializer_range': 0.4, **options})
    return head.from_config(config, attn_implementation=attention).eval()


def data_of(template='[CLS] $A [SEP]', n_sentences=12, **options):
    encoder = letters(template).encoder('p', max_pieces=12, **options)
    return Dataset(Columns({0: encoder, 1: LabelField('t', ['A', 'B'])}), tagged(n_sentences, 3))


@torch.no_grad()
def word_logits(model, loader):
    logits = {}
    for batch in loader:
        words = batch[0].to_words(model(**batch[0].for_model(model)).logits)
        words = batch.packing.unpack(words) if batch.packing else words
        logits |= {i: row[:n] for i, row, n in zip(batch.indices.tolist(), words, batch.lens.tolist(), strict=True)}
    return logits


@pytest.mark.parametrize('attention', ['sdpa', 'eager'])
@pytest.mark.parametrize(
    ('kind', 'options'), [*((kind, {}) for kind in MODEL_TYPES), *SLIDING, ('bert', {'is_decoder': True})]
)
def test_word_logits_are_the_same_packed_and_padded(kind, options, attention):
    model, data = model_of(kind, attention, **options), data_of(context=3)
    padded = word_logits(model, data.build(64).loader)
    for multiple in (None, 64):
        packed = word_logits(model, data.build(64, packed=True, pad_to_multiple_of=multiple).loader)
        torch.testing.assert_close(packed, padded, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('kind', MODEL_TYPES)
def test_variable_length_attention_is_told_of_every_row_and_of_the_padding(kind, monkeypatch):
    """The kernel runs on a GPU only, so this attends within the bounds that the model hands to it."""

    def within_bounds(module, query, key, value, mask, *, cu_seq_lens_q, cu_seq_lens_k, max_length_q, **kwargs):
        lengths = cu_seq_lens_q.diff().tolist()
        assert mask is None and max(lengths) == max_length_q and cu_seq_lens_k.dtype == torch.int32
        parts = zip(*(x.split(lengths, 2) for x in (query, key, value)), strict=True)
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*part, is_causal=module.is_causal) for part in parts], 2).transpose(1, 2), None

    model, data = model_of(kind, 'sdpa'), data_of()
    padded = word_logits(model, data.build(64).loader)
    functions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    monkeypatch.setitem(functions._global_mapping, 'flash_attention_2', within_bounds)
    model.config._attn_implementation = 'flash_attention_2'
    packed = word_logits(model, data.build(64, packed=True, pad_to_multiple_of=64).loader)
    torch.testing.assert_close(packed, padded, atol=1e-4, rtol=1e-4)
    model.config._attn_implementation = 'kernels-community/flash-attn2'
    assert 'cu_seq_lens_q' in next(iter(data.loader))[0].for_model(model)


@pytest.mark.parametrize(('kind', 'options'), [('bert', {}), ('llama', {}), SLIDING[0]])
@pytest.mark.filterwarnings('ignore:flex_attention called without')
def test_flex_attention_gets_a_block_mask(kind, options):
    data = data_of(n_sentences=5)
    padded = word_logits(model_of(kind, 'sdpa', **options), data.build(64).loader)
    with torch.compiler.set_stance('force_eager'):
        packed = word_logits(model_of(kind, 'flex_attention', **options), data.build(128, packed=True).loader)
    torch.testing.assert_close(packed, padded, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('seed', range(24))
def test_packed_rows_words_and_labels_are_the_padded_ones(seed):
    rng = random.Random(seed)
    template = rng.choice(['[CLS] $A [SEP]', '$A [SEP]', '$A'])
    root = template != '$A' and rng.random() < 0.5
    data = data_of(template, 30, context=rng.choice([0, 4]), stride=rng.choice([0, 4]), root=root)
    budget = rng.choice([64, 128])
    options = {'packed': True, 'pad_to_multiple_of': rng.choice([None, 16, budget]), 'tokens_by': 'p'}
    if seed % 3 == 0:
        ops = [SentenceOp(lambda sentence: setattr(sentence, 'p', list(sentence.p)))]
        batches = Pipeline(data, batch_size=budget, ops=ops, **options).get_results(num_steps=99)
    else:
        batches = (data if seed % 3 == 1 else Mixture({'a': data, 'b': data})).build(budget, **options).loader
    for batch in batches:
        encoding, labels = batch
        ((padded, padded_labels),) = data.select(batch.indices % 30).build(10**6).loader
        assert encoding.input_ids.numel() <= budget and 'attention_mask' not in encoding
        lengths = encoding.packing.offsets.diff().tolist()
        rows = encoding.input_ids[0, : sum(lengths)].split(lengths)
        assert [row.tolist() for row in rows] == rows_of(padded)
        for pooling in ('first', 'last', 'mean'):
            words = batch.packing.unpack(encoding.to_words(encoding.input_ids.float(), pooling))
            assert torch.equal(words, padded.to_words(padded.input_ids.float(), pooling))
        assert torch.equal(batch.packing.unpack(labels, -100)[:, int(root) :], padded_labels)
        pieces = encoding.to_pieces(labels)
        assert torch.equal(pieces[0, : sum(lengths)], padded.to_pieces(padded_labels)[padded.attention_mask > 0])
        assert torch.equal(encoding.to_words(pieces), labels)
        n_letters = sum(len(word) for sentence in batch.sentences for word in sentence.p)
        assert batch.step_tokens == n_letters + template.count('[') * len(batch)


def test_a_compiled_hugging_face_model_compiles_once():
    graphs, model = [], model_of('bert', 'sdpa')
    compiled = torch.compile(model, dynamic=False, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph)
    batches = list(data_of(n_sentences=40).build(64, shuffle=True, packed=True, pad_to_multiple_of=64).loader)
    for pieces, labels in batches:
        compiled(**pieces.for_model(compiled), labels=pieces.to_pieces(labels)).loss.backward()
    assert len(graphs) == 1 < len(set(map(len, batches)))


def test_nothing_waits_for_the_device():
    pieces, labels = next(iter(data_of().build(64, packed=True, device='meta').loader))
    arguments = pieces.for_model(model_of('bert', 'sdpa'))
    assert all(tensor.is_meta for tensor in (*arguments.values(), pieces.to_words(pieces.to_pieces(labels))))


def test_sentences_never_attend_to_each_other_silently():
    batch = next(iter(data_of().build(64, packed=True).loader))
    pieces, model = batch[0], tiny()
    for use in (lambda: model(**pieces), lambda: dict(pieces.items())):
        with pytest.raises(TypeError, match=r'for_model\(model\)'):
            use()
    unknown = tiny()
    unknown.config._attn_implementation = 'mine'
    for other, message in (
        (model_of('convbert', 'eager'), 'this is a convbert'),
        (torch.nn.Linear(1, 1), 'this is a Linear'),
        (tiny(type('Mine', (transformers.BertForMultipleChoice,), {})), 'for one text'),
        (unknown, "attn_implementation='mine'"),
    ):
        with pytest.raises(ValueError, match=message):
            pieces.for_model(other)
    with pytest.raises(ValueError, match='labels of whole sentences'):
        pieces.to_pieces(torch.zeros(len(batch)))


def test_a_language_models_loss_stays_within_sentences():
    model = transformers.AutoModelForCausalLM.from_config(model_of('llama', 'sdpa').config).eval()
    ((padded, _),), ((packed, _),) = (
        data_of().build(512, **options).loader for options in ({}, {'packed': True, 'pad_to_multiple_of': 512})
    )
    expected = model(**padded, labels=padded.input_ids.masked_fill(padded.attention_mask == 0, -100)).loss
    labels = packed.input_ids.masked_fill(packed.packing.positions == 0, -100)
    torch.testing.assert_close(model(**packed.for_model(model), labels=labels).loss, expected)
