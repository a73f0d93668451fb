"""The attention function `'bucketdata'`, against each row run alone."""

import copy
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from bucketdata import attention
from bucketdata.arrays.packing import packing_of
from bucketdata.arrays.tensors import Widen
from bucketdata.models.families import MODEL_TYPES
from bucketdata.models.rows import PackedRows, as_mask
from tests.fields.encoder.test_packed_encoding import SLIDING, data_of, model_of, word_logits

attend = transformers.AttentionInterface()['bucketdata']


def alone(query, key, value, lengths, causal, window):
    """In float64, with the softmax spelled out."""
    outputs = []
    for q, k, v in zip(*(each[0].double().split(lengths, 1) for each in (query, key, value)), strict=True):
        k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
        places = torch.arange(q.shape[1], device=q.device)
        distances = places[:, None] - places
        is_hidden = (distances.abs() >= (window or 10**6)) | ((distances < 0) & causal)
        outputs.append((0.3 * q @ k.mT).masked_fill(is_hidden, -torch.inf).softmax(-1) @ v)
    return torch.cat(outputs, 1).transpose(0, 1)[None]


def compare(seed, device, dtype, tolerance, dropout=0.0):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    lengths = [rng.choice([0, 1, 2, 7, 8, 9, 30, 70, 150]) for _ in range(rng.randint(0, 25))] + [3]
    n_padding = rng.choice([0, 5, 200])
    causal, window, n_key_heads = seed % 2 > 0, [None, 1, 4, 40][seed // 2 % 4], [4, 2, 1][seed % 3]
    size = sum(lengths) + n_padding
    mask = as_mask(packing_of(np.array(lengths), size, Widen()).to(device))
    inputs = [
        torch.randn(1, size, n, 16, device=device, dtype=dtype).transpose(1, 2).requires_grad_()
        for n in (4, n_key_heads, n_key_heads)
    ]
    # A copy has lost what was worked out on the host.
    mask = mask.clone() if seed % 5 == 0 else mask
    found, _ = attend(
        SimpleNamespace(is_causal=causal), *inputs, mask, dropout=dropout, scaling=0.3, sliding_window=window
    )
    expected = alone(*inputs, [*lengths, n_padding], causal, window)
    weights = torch.randn_like(found)
    results = [(each, *torch.autograd.grad((each * weights).sum(), inputs)) for each in (found, expected)]
    for own, other in zip(*results, strict=True):
        assert (own.double() - other).norm() <= tolerance * (other.norm() + 0.1 * expected.norm())


@pytest.mark.parametrize('seed', range(24))
def test_outputs_and_gradients_are_those_of_each_row_alone(seed):
    compare(seed, 'cpu', torch.float32, 1e-5)
    # With any dropout the CPU takes another way, and this one drops nothing.
    compare(seed, 'cpu', torch.float32, 1e-5, dropout=1e-9)


@pytest.mark.parametrize('seed', range(8))
def test_the_kernel_is_called_as_its_schema_and_its_documentation_say(seed, monkeypatch):
    """It runs on a GPU only, so a stand-in takes its place behind torch's dispatcher."""

    def kernel(query, key, value, bounds, key_bounds, longest, longest_key, dropout, causal, debug, **options):
        lengths = bounds.diff().tolist()
        left, right = (options.get(f'window_size_{side}') for side in ('left', 'right'))
        assert bounds.dtype == torch.int32 and key_bounds.equal(bounds) and longest == longest_key == max(lengths)
        assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1 and options['scale'] == 0.3
        assert left is right is None or right == (0 if causal else left)
        by_head = (each.transpose(0, 1)[None] for each in (query, key, value))
        output = alone(*by_head, lengths, causal, None if left is None else left + 1)[0].to(query.dtype)
        return output, *(torch.empty(0) for _ in range(4))

    monkeypatch.setattr(attention, '_has_kernel', lambda query, rows: True)
    monkeypatch.delattr(PackedRows, 'groups')
    with torch.library._scoped_library('aten', 'IMPL') as library:
        library.impl('_flash_attention_forward', kernel, 'AutogradCPU')
        compare(seed, 'cpu', torch.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float16, torch.float32])
def test_on_a_gpu_too_and_half_precision_takes_the_kernel(dtype, monkeypatch):
    monkeypatch.delattr(*((attention, '_attend_by_kernel') if dtype == torch.float32 else (PackedRows, 'groups')))
    for seed in range(24):
        compare(seed, 'cuda', dtype, 1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.parametrize(
    ('device', 'dtype'), [('cpu', torch.float32), pytest.param('cuda', torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_dropout_drops_the_same_weights_forward_and_backward(device, dtype):
    torch.manual_seed(0)
    mask = as_mask(packing_of(np.array([5, 40, 9] * 20), 1080, Widen()).to(device))
    query, key = torch.randn(2, 1, 2, 1080, 16, device=device, dtype=dtype)
    value = torch.ones_like(query, requires_grad=True)
    output, _ = attend(SimpleNamespace(is_causal=False), query, key, value, mask, dropout=0.3)
    assert output.float().mean().item() == pytest.approx(1, abs=0.03) and output.float().std() > 0.1
    # The output is linear in the values.
    (gradient,) = torch.autograd.grad(output, value, output.detach())
    assert gradient.float().sum().item() == pytest.approx(output.float().square().sum().item(), rel=5e-3)


def gradients(model, loader):
    model.zero_grad()
    for pieces, labels in loader:
        labels = pieces.to_pieces(labels)
        (model(**pieces.for_model(model), labels=labels).loss * (labels != -100).sum()).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


MODELS = [*((kind, {}) for kind in MODEL_TYPES), *SLIDING, ('bert', {'is_decoder': True})]


@pytest.mark.parametrize(('kind', 'options'), MODELS)
def test_every_model_has_the_gradients_of_padded_batches(kind, options):
    data = data_of()
    expected = gradients(model_of(kind, 'sdpa', **options), data.build(64).loader)
    model = model_of(kind, 'bucketdata', **options)
    for shape in ({}, {'packed': True}, {'packed': True, 'pad_to_multiple_of': 64}):
        assert (gradients(model, data.build(64, **shape).loader) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(('kind', 'options'), MODELS)
def test_every_model_runs_packed_on_a_gpu_under_autocast(kind, options):
    data = data_of()
    options = {**options, 'initializer_range': 0.15}
    expected = gradients(model_of(kind, 'sdpa', **options).cuda(), data.build(64).loader)
    model = model_of(kind, 'bucketdata', **options).cuda()
    with torch.autocast('cuda', torch.float16):
        found = gradients(model, data.build(64, packed=True, pad_to_multiple_of=16).loader)
    assert (found - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize('is_reentrant', [False, True])
def test_activations_may_be_checkpointed(is_reentrant):
    model = model_of('llama', 'bucketdata', classifier_dropout=0.0).train()
    loader = data_of().build(64, packed=True).loader
    expected = gradients(model, loader)
    enable = getattr(model, 'activation_checkpointing_enable', None) or model.gradient_checkpointing_enable
    enable({'use_reentrant': is_reentrant})
    torch.testing.assert_close(gradients(model, loader), expected)


def test_a_model_that_hands_on_the_mask_alone_still_gets_the_rows_and_their_positions():
    class Narrow(transformers.BertForTokenClassification):
        def forward(self, input_ids, attention_mask, **ignored):
            return SimpleNamespace(logits=self.classifier(self.bert(input_ids, attention_mask)[0]))

    model = Narrow(model_of('bert', 'bucketdata').config).eval()
    results = [word_logits(model, data_of().build(64, packed=packed).loader) for packed in (False, True)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_compiled_model_is_right_and_stops_compiling():
    graphs, model = [], model_of('bert', 'bucketdata')
    compiled = torch.compile(model, dynamic=False, backend=lambda graph, _: graphs.append(1) or graph)
    counts = []
    for pieces, _ in data_of(n_sentences=40).build(64, shuffle=True, packed=True, pad_to_multiple_of=64).loader:
        torch.testing.assert_close(
            compiled(**pieces.for_model(compiled)).logits, model(**pieces.for_model(model)).logits
        )
        counts.append(len(graphs))
    assert len(counts) > 3 and counts[0] == counts[-1] > 0


def test_generating_is_as_with_sdpa():
    model = transformers.AutoModelForCausalLM.from_config(model_of('llama', 'sdpa').config).eval()
    ours = copy.deepcopy(model)
    ours.set_attn_implementation('bucketdata')
    prompts = {
        'input_ids': torch.tensor([[0, 0, 5], [6, 7, 8]]),
        'attention_mask': torch.tensor([[0, 0, 1], [1, 1, 1]]),
    }
    assert ours.generate(**prompts, max_new_tokens=5).equal(model.generate(**prompts, max_new_tokens=5))


@pytest.mark.parametrize('dense', ['sdpa', 'eager'])
def test_a_long_row_under_a_dense_mask_is_warned_of(dense):
    long, short = (next(iter(data_of(n_sentences=99).build(size, packed=True).loader))[0] for size in (2048, 512))
    with pytest.warns(UserWarning, match=rf"{dense} attention.*set_attn_implementation\('bucketdata'\)"):
        long.for_model(model_of('bert', dense))
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        short.for_model(model_of('bert', dense))
        arguments = long.for_model(model_of('bert', 'bucketdata'))
    with pytest.raises(RuntimeError):
        model_of('bert', dense)(**arguments)
