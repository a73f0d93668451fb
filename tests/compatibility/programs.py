"""The programs with which the first release made format_1/more. Stored files name these classes: do not edit."""

from itertools import islice
from pathlib import Path

from bucketdata import (
    Arrow,
    ChartField,
    Columns,
    CoNLL,
    Dataset,
    Field,
    Filter,
    JSONLines,
    Mixture,
    Pipeline,
    RawField,
    Sampler,
    Sentence,
    SubwordField,
    Transform,
    Tree,
    WordDropout,
    kmeans,
    per_token,
)

STORED = Path(__file__).with_name('format_1')
MORE = STORED / 'more'


class Pair(Sentence):
    def __init__(self, transform, line, index):
        super().__init__(transform, index)
        self.values = [side.split() for side in line.split('\t')]
        self.note = {'line': index + 1}

    def __repr__(self):
        return '\t'.join(' '.join(side) for side in self.values)


class Parallel(Transform):
    fields = ['SRC', 'TGT']
    src = property(lambda self: (self.SRC,))
    tgt = property(lambda self: (self.TGT,))

    def __init__(self, SRC, TGT):
        super().__init__()
        self.SRC, self.TGT = SRC, TGT

    def load(self, data, **kwargs):
        with open(data, encoding='utf-8') as file:
            for index, line in enumerate(file):
                yield Pair(self, line.rstrip('\n'), index)
        self.n_lines = index + 1


class FirstThree(CoNLL):
    def load(self, data, **kwargs):
        return list(super().load(data, **kwargs))[:3]


def words():
    return Field('words', pad='<pad>', unk='<unk>', bos='<bos>', lower=True)


def parser():
    chars = SubwordField('chars', pad='<pad>', unk='<unk>', bos='<bos>', fix_len=4)
    arcs = Field('arcs', bos='<bos>', use_vocab=False, fn=CoNLL.get_arcs)
    labels = ChartField('labels', fn=CoNLL.get_labels)
    return CoNLL(FORM=(words(), chars, RawField('texts')), HEAD=arcs, DEPS=labels)


def records(kind):
    return kind({'tokens': words(), 'tags': RawField('tags')}, targets=['tags'])


# A source, its transform and its reader options.
CASES = {
    'parser': (STORED / 'tiny.conllu', parser, {'proj': True, 'on_error': 'skip'}),
    'plus': (MORE / 'plus.conllup', lambda: CoNLL(FORM=words(), extra={'MY:NER': Field('names')}), {}),
    'text': (MORE / 'plain.txt', lambda: CoNLL(FORM=words()), {}),
    'columns': (MORE / 'wide.tsv', lambda: Columns({0: words(), -1: Field('tags')}), {'comments': True}),
    'latin': (MORE / 'latin.conll.gz', lambda: Columns({0: words()}), {'encoding': 'latin-1', 'sep': ' '}),
    'tree': (
        STORED / 'tiny.mrg',
        lambda: Tree(words(), None, RawField('trees'), ChartField('charts')),
        {'traces': True},
    ),
    'jsonl': (MORE / 'faulty.jsonl', lambda: records(JSONLines), {'on_error': 'skip'}),
    'arrow': (STORED / 'tiny.parquet', lambda: Arrow({'tokens': words()}, aligned=False), {'on_error': 'skip'}),
}
# Keys of these hold bytecode, so they hit only under the Python that made them.
CUSTOM_CASES = {
    'custom': (MORE / 'pairs.tsv', lambda: Parallel(words(), Field('target', eos='<eos>')), {}),
    'subclass': (STORED / 'tiny.conllu', lambda: FirstThree(FORM=Field('cased', fn=per_token(str.title))), {}),
}


def built(case, transform=None, **options):
    source, make_transform, reader_options = (CASES | CUSTOM_CASES)[case]
    dataset = Dataset(make_transform() if transform is None else transform, source, **reader_options, **options)
    for field in dataset.transform.flattened_fields:
        if getattr(field, 'use_vocab', False):
            field.build(dataset)
    return dataset.build(99)


def contents(dataset):
    """The first sentences, as text and as ids."""
    return [
        [str(s), s.index, {name: ids.tolist() for name, ids in s.fields.items() if hasattr(ids, 'tolist')}]
        for s in dataset[:3]
    ]


def plans():
    """Loaders and samplers by name."""
    sizes = [1 + (7 * n * n + 3 * n) % 41 for n in range(90)]
    buckets = dict(zip(*kmeans(sizes, 4), strict=True))
    settings = {
        'in order': {},
        'shuffled': {'shuffle': True, 'seed': 5},
        'ranks': {'shuffle': True, 'rank': 2, 'world_size': 3},
        'uneven': {'shuffle': True, 'rank': 3, 'world_size': 4, 'even': False},
        'average': {'shuffle': True, 'strict': False},
        'costs': {'shuffle': True, 'max_sentences': 6, 'quadratic_length': 50, 'pad_to_multiple_of': 8},
    }
    found = {name: Sampler(buckets, 200, sizes=sizes, **options) for name, options in settings.items()}
    whole = built('parser')
    short = built('parser', whole.transform, max_len=12)
    found['max_len'] = short.build(120, 3, True, size_by='chars').loader
    mixture = Mixture({'a': whole, 'b': short}, pattern=['a', 'a', 'b'])
    found['pattern'] = mixture.build(40, 2, True, rank=1, world_size=2).loader
    found['weights'] = Mixture(mixture.datasets, [1, 3], epoch_size=30).build(60, 2, True).loader
    found['custom'] = built('custom').build(6, 2, True).loader
    ops = [Filter(lambda sentence: sentence.index % 3), WordDropout(whole.transform.FORM[0], alpha=2)]
    found['pipeline'] = Pipeline(short, batch_size=50, ops=ops, n_buckets=2)('train', steps_per_epoch=7).__enter__()
    return found


def served(loader, steps=None):
    return [
        list(batch) if isinstance(batch, list) else [batch.indices.tolist(), batch.step_tokens, batch[0].sum().item()]
        for batch in islice(loader, steps)
    ]
