import importlib.util
import itertools
import random
import re
import runpy
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from bucketdata import CoNLL, Dataset
from tests.helpers import ROOT, SAMPLE, conll, run_python, write
from tests.treebanks import TREEBANK, assert_valid, by_oracle, scores

PARSING = ROOT / 'examples/parsing'
DEV = SAMPLE.with_name('dev.conllu')
# Sends the real signal to this process during its tenth step.
INTERRUPTED = f"""
import os, runpy, sys, torch
sys.path.insert(0, {str(PARSING)!r})
steps = []
def count(*_):
    steps.append(1)
    if len(steps) == 10:
        os.kill(os.getpid(), {int(signal.SIGTERM)})
from torch.optim.optimizer import register_optimizer_step_post_hook
register_optimizer_step_post_hook(count)
runpy.run_path({str(PARSING / 'train.py')!r}, run_name='__main__')
"""


def test_decoding_finds_the_best_tree_with_one_root():
    spec = importlib.util.spec_from_file_location('decoding', PARSING / 'decoding.py')
    spec.loader.exec_module(decoding := importlib.util.module_from_spec(spec))
    rng = np.random.default_rng(0)
    for length in range(1, 6):
        trees = np.array([t for t in itertools.product(range(length + 1), repeat=length) if CoNLL.istree(t)])
        for _ in range(60):
            scores = rng.normal(size=(length + 1, length + 1))
            assert decoding.best_tree(scores) == trees[scores[np.arange(1, length + 1), trees].sum(1).argmax()].tolist()


@pytest.mark.slow
def test_a_run_stops_on_sigterm_resumes_on_two_ranks_learns_and_predicts(tmp_path):
    options = ['--out', tmp_path, '--epochs', 4]
    stopped = run_python(write(tmp_path / 'interrupted.py', INTERRUPTED), *options, check=False)
    assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
    assert torch.load(tmp_path / 'last.pt', weights_only=True)['loader']['legs'][0]['steps'] == 10

    log = run_python(PARSING / 'train.py', *options, ranks=2).stdout
    tokens = sum(len(sentence.values[1]) + 1 for sentence in Dataset(CoNLL(), SAMPLE))
    assert torch.load(tmp_path / 'last.pt', weights_only=True)['progress']['tokens'] == 4 * tokens
    best = re.search(r'Best dev LAS ([\d.]+),', log)[1]
    assert float(best) > 50

    run_python(PARSING / 'predict.py', '--model', tmp_path, '--data', DEV, '--pred', tmp_path / 'pred', ranks=2)
    assert all(CoNLL.istree(sentence.values[6]) for sentence in Dataset(CoNLL(), tmp_path / 'pred'))
    scorer = [f'{sys.prefix}/bin/udeval', DEV, tmp_path / 'pred']
    assert f'LAS F1 Score: {best}' in subprocess.run(scorer, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_several_treebanks_train_models_that_turn_raw_text_into_valid_conllu(tmp_path):
    other = write(tmp_path / 'other.conllu', TREEBANK * 100)
    run_python(PARSING / 'train.py', '--train', DEV, other, '--dev', DEV, '--out', tmp_path, '--epochs', 4)
    texts = [sentence.metadata['text'] for sentence in by_oracle(other)]
    raw = write(tmp_path / 'raw.txt', '\n\n'.join(texts))
    predicted = tmp_path / 'out' / 'pred.conllu'
    run_python(PARSING / 'predict.py', '--model', tmp_path, '--data', raw, '--raw', '--pred', predicted, ranks=2)
    assert_valid(predicted)
    found = scores(other, predicted)
    assert min(found[name] for name in ('Words', 'UPOS', 'XPOS', 'UFeats', 'Lemmas')) > 85 and found['ELAS'] == 0
    assert list(predicted.parent.iterdir()) == [predicted]


def test_a_checkpoint_from_before_the_taggers_resumes_and_predicts(tmp_path):
    options = ['--train', DEV, '--dev', DEV, '--out', tmp_path, '--epochs']
    run_python(PARSING / 'train.py', *options, 1)
    saved = torch.load(tmp_path / 'last.pt', weights_only=True)
    old = {name: saved[name] for name in ('encoder', 'transform', 'optimizer', 'loader', 'progress')}
    old['model'] = {name: weight for name, weight in saved['model'].items() if 'taggers' not in name}
    old['transform']['vocabs'] = {name: old['transform']['vocabs'][name] for name in ('words', 'chars', 'rels')}
    del old['optimizer']['param_groups'][0]['params'][len(old['model']) :]
    old['optimizer']['state'] = {n: old['optimizer']['state'][n] for n in range(len(old['model']))}
    torch.save(old, tmp_path / 'last.pt')
    assert 'epoch 2: dev' in run_python(PARSING / 'train.py', *options, 2).stdout
    torch.save(old, tmp_path / 'model.pt')
    run_python(PARSING / 'predict.py', '--model', tmp_path, '--data', DEV, '--pred', tmp_path / 'pred')
    found = scores(DEV, tmp_path / 'pred')
    assert found['UPOS'] == 0 < found['LAS']


def test_a_lemmas_rule_gives_it_back():
    lemmas = runpy.run_path(str(PARSING / 'lemmas.py'))
    rng = random.Random(0)
    for _ in range(500):
        lemma, word = (''.join(rng.choices('aAİß:', k=rng.randint(1, 4))) for _ in range(2))
        assert lemmas['lemma_of'](lemmas['rule_of'](lemma, word), word) == lemma
    assert lemmas['lemma_of']('lower:9:', 'Owl') == 'Owl' and lemmas['rule_of']('_', 'Owl') == '_'


@pytest.mark.slow
def test_a_transformer_encoder_trains_and_parses_text(tmp_path):
    transformers = pytest.importorskip('transformers')
    tokenizer = transformers.AutoTokenizer.from_pretrained('google-bert/bert-base-cased')
    sizes = {'hidden_size': 16, 'intermediate_size': 16, 'num_hidden_layers': 1, 'num_attention_heads': 1}
    config = transformers.BertConfig(vocab_size=len(tokenizer), max_position_embeddings=18, **sizes)
    for part in (tokenizer, transformers.BertModel(config)):
        part.save_pretrained(tmp_path / 'tiny')
    run_python(
        PARSING / 'train.py',
        '--train',
        DEV,
        '--dev',
        DEV,
        '--out',
        tmp_path,
        '--epochs',
        1,
        '--encoder',
        tmp_path / 'tiny',
    )
    text = write(tmp_path / 'text.txt', 'Hi\n' + 'long ' * 40)
    run_python(PARSING / 'predict.py', '--model', tmp_path, '--data', text, '--pred', tmp_path / 'pred')
    parsed = Dataset(CoNLL(), tmp_path / 'pred')
    assert [(len(sentence), CoNLL.istree(sentence.values[6])) for sentence in parsed] == [(1, True), (40, True)]


def test_the_demo_reports_on_a_users_file(tmp_path):
    assert 'Padding: 0.0%' in run_python(ROOT / 'examples/demo.py', write(tmp_path / 'x.conllu', conll('a b'))).stdout
