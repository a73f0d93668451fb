import io
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

from bucketdata import CoNLL, Dataset, Field, Sentence, SubwordField, Transform

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / 'examples/parsing/sample/train.conllu'
FORK = multiprocessing.get_context('fork')


def reference_transform(kind=CoNLL, field=Field, subword_field=SubwordField):
    words = field('words', pad='<pad>', unk='<unk>', bos='<bos>', lower=True)
    chars = subword_field('chars', pad='<pad>', unk='<unk>', bos='<bos>', fix_len=20)
    arcs = field('arcs', bos='<bos>', use_vocab=False, fn=kind.get_arcs)
    return kind(FORM=(words, chars), CPOS=field('tags', bos='<bos>'), HEAD=arcs, DEPREL=field('rels', bos='<bos>'))


def with_vocabs(dataset):
    for field in dataset.transform.flattened_fields:
        if getattr(field, 'use_vocab', False):
            field.build(dataset)
    return dataset


def reference(data=SAMPLE, **kwargs):
    return with_vocabs(Dataset(reference_transform(), data, **kwargs))


def plain(value):
    if isinstance(value, tuple) and value and isinstance(value[0], torch.Tensor):
        return tuple(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def snapshot(batch):
    return [batch.indices.tolist(), batch.step_tokens, *map(plain, batch)]


def epoch(loader):
    return [snapshot(batch) for batch in loader]


def ids_of(dataset):
    """Every sentence's ids, by field."""
    return [{name: plain(ids) for name, ids in sentence.fields.items()} for sentence in dataset]


def conll(*sentences):
    """CoNLL-U for sentences of space-separated words, each word hanging on the one before."""
    return ''.join(
        ''.join(f'{n}\t{word}\t_\tX\t_\t_\t{n - 1}\tdep\t_\t_\n' for n, word in enumerate(sentence.split(' '), 1))
        + '\n'
        for sentence in sentences
    )


def write(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def saved_bytes(dataset, folder, name='saved'):
    dataset.save(folder / name)
    return (folder / name).read_bytes()


def through_checkpoint(state):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def check_resuming(make_loader, n_epochs=2):
    """Save at every step, restore each state into a fresh loader, and compare all that follows."""

    def seen(batch):
        return snapshot(batch), batch.step_sentences, batch.ends_step

    loader, stream, states = make_loader(), [], []
    states.append((0, loader.state_dict()))
    for _ in range(n_epochs):
        for batch in loader:
            stream.append(seen(batch))
            states.append((len(stream), loader.state_dict()))
        states.append((len(stream), loader.state_dict()))
    stream += map(seen, loader)
    for done, state in states:
        resumed, rest = make_loader(), []
        resumed.load_state_dict(through_checkpoint(state))
        while done + len(rest) < len(stream):
            batches = list(map(seen, resumed))
            assert batches
            rest += batches
        assert rest == stream[done:], f'after {done} steps'


def wait_until(condition, seconds=30, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, 'the condition never held'
        time.sleep(pause)


def run_python(*arguments, cwd=None, env=None, ranks=None, check=True):
    launcher = ['-m', 'torch.distributed.run', '--standalone', '--local-addr=127.0.0.1', f'--nproc-per-node={ranks}']
    command = [sys.executable, *(launcher if ranks else []), *map(str, arguments)]
    env = {**os.environ, 'PYTHONPATH': str(ROOT), 'OMP_NUM_THREADS': '1', **(env or {})}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=280)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


class Child:
    """Runs a function in a forked process. `result()` gives its value, or the exception that it raised."""

    def __init__(self, function, *arguments):
        self._receiver, sender = FORK.Pipe(duplex=False)

        def run():
            try:
                sender.send(function(*arguments))
            except BaseException as error:
                sender.send(error)

        self.process = FORK.Process(target=run)
        self.process.start()
        sender.close()

    def result(self, seconds=60):
        try:
            assert self._receiver.poll(seconds), 'the process hangs'
            return self._receiver.recv()
        finally:
            self.process.join(5)
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.join()


class PairSentence(Sentence):
    def __init__(self, transform, line, index):
        super().__init__(transform, index)
        self.values = [side.split() for side in line.rstrip('\n').split(' ||| ')]
        self.note = {'line': index + 1}

    def __repr__(self):
        return ' ||| '.join(' '.join(map(str, side)) for side in self.values)


class Pairs(Transform):
    """A user's own format: `source words ||| target words`."""

    fields = ['SRC', 'TGT']
    sentence_class = PairSentence

    def __init__(self, SRC=None, TGT=None):
        super().__init__()
        self.SRC, self.TGT = SRC, TGT

    @property
    def src(self):
        return (self.SRC,)

    @property
    def tgt(self):
        return (self.TGT,)

    def load(self, data, limit=None, **kwargs):
        with open(data, encoding='utf-8') as file:
            for index, line in enumerate(file):
                if limit is None or index < limit:
                    yield self.sentence_class(self, line, index)
        self.n_lines = index + 1


def pairs(kind=Pairs):
    return kind(Field('source', pad='<pad>', unk='<unk>'), Field('target', pad='<pad>', eos='<eos>'))
