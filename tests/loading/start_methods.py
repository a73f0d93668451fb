"""Serves data that holds lambdas and local classes through workers that are not forked. It prints what differs."""

import enum
import multiprocessing
import sys

import multiprocess
import torch

from bucketdata import (
    BatchOp,
    CoNLL,
    DataLoader,
    Dataset,
    Field,
    Format,
    FormatTransform,
    Mixture,
    Pipeline,
    SentenceOp,
    collate_fn,
)
from tests.helpers import with_vocabs

CUT = 9


class Step(enum.Enum):
    BACKWARDS = -1


class Counted:
    """Its `collate` must see, in a worker, the very object that `start` has changed there."""

    def __init__(self):
        self.started = multiprocessing.Value('i', 0)
        self.offset = 0

    def __getitem__(self, index):
        return index

    def start(self, number):
        self.offset = 100
        self.started.value += 1

    def collate(self, indices):
        return torch.tensor(indices) + self.offset


def ids(loader):
    return [batch[0].tolist() for batch in loader]


def words(fn=None, **options):
    return with_vocabs(Dataset(CoNLL(FORM=Field('words', pad='<pad>', fn=fn)), 'x.txt', **options))


def with_ops(n_workers):
    class Lines(Format):
        def parse(self, text):
            return {'words': text.split()}

    first = words(tokenizer=lambda line: line.split(), cache=True)
    field = Field('words', pad='<pad>', fn=lambda words: words[::-1])
    field.vocab = first.transform.FORM.vocab
    mixture = Mixture({'a': first, 'b': Dataset(FormatTransform(Lines(), {'words': field}), 'x.txt')})
    ops = [
        SentenceOp(lambda sentence: setattr(sentence, 'words', sentence.words[:: Step.BACKWARDS.value])),
        BatchOp(lambda batch: batch.fields.update(words=batch.fields['words'] + CUT)),
    ]
    with Pipeline(mixture, batch_size=8, ops=ops, n_workers=n_workers)('train') as loader:
        return ids(loader)


def with_own_collate(n_workers):
    data = words().build(8)
    options = {'batch_sampler': data.loader.batch_sampler, 'collate_fn': lambda rows: collate_fn(rows)}
    return ids(
        DataLoader(data.transform, dataset=data, num_workers=n_workers, worker_init_fn=lambda _: None, **options)
    )


def through_the_pool(n_workers):
    field = Field('lengths', use_vocab=False, fn=lambda words: [len(word[:CUT]) for word in words])
    data = Dataset(CoNLL(FORM=field), 'x.txt', cache=True, bin=f'bin{n_workers}', n_jobs=n_workers + 1)
    return ids(data.build(8, chunk_size=2).loader)


if __name__ == '__main__':
    multiprocessing.set_start_method(sys.argv[1])
    multiprocess.set_start_method(sys.argv[1])
    CUT = 2
    with open('x.txt', 'w') as file:
        file.write('owls hunt\nat night\nsilently\n' * 3)
    print([job.__name__ for job in (with_ops, with_own_collate, through_the_pool) if job(1) != job(0)])
    counted = Counted()
    options = {'collate_fn': counted.collate, 'worker_init_fn': counted.start, 'num_workers': 1}
    loader = DataLoader(CoNLL(), dataset=counted, batch_sampler=[[1, 2]], **options)
    print(next(iter(loader)).tolist(), counted.started.value)
