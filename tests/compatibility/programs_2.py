"""The programs with which the second release made format_2/more. Stored files name these classes: do not edit."""

from pathlib import Path

import torch
import transformers

from bucketdata import (
    Arrow,
    ChartField,
    Columns,
    CoNLL,
    Dataset,
    Encoding,
    Field,
    Format,
    FormatTransform,
    JSONLines,
    LabelField,
    Mixture,
    RawField,
    SubwordField,
    Text,
    TransformerTokenizer,
)
from tests.compatibility.programs import STORED, Parallel, words

MORE = Path(__file__).with_name('format_2') / 'more'
TREEBANK = STORED / 'tiny.conllu'


class WordTag(Format):
    def __init__(self, sep):
        self.sep = sep

    def parse(self, text):
        pairs = [token.rsplit(self.sep, 1) for token in text.split()]
        return {'word': [word for word, _ in pairs], 'tag': [tag for _, tag in pairs]}

    def spell(self, cells):
        return ' '.join(map(self.sep.join, zip(cells['word'], cells['tag'], strict=True)))


class Shouted(SubwordField):
    def preprocess(self, sequence):
        return sequence.upper()


class Listed(Field):
    def transform(self, sequences):
        for ids in super().transform(sequences):
            yield ids.tolist()


def measures(tokens):
    return [[len(token), len(token) / 2] for token in tokens]


def tokenizer():
    letters = 'abcdefghijklmnopqrstuvwxyz.'
    pieces = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', *letters, *(f'##{letter}' for letter in letters)]
    ids = {piece: index for index, piece in enumerate(pieces)}
    return TransformerTokenizer(transformers.BertTokenizer(ids, model_max_length=64))


def tagger(**options):
    return CoNLL(FORM=tokenizer().encoder('pieces', **options), UPOS=LabelField('tags'), targets=['UPOS'])


def graphs():
    sibs = ChartField('sibs', bos='<bos>', use_vocab=False, fn=CoNLL.get_sibs)
    chars = SubwordField('chars', pad='<pad>', unk='<unk>', bos='<bos>', distinct=True)
    return CoNLL(FORM=(words(), chars), HEAD=sibs, DEPS=ChartField('labels', fn=CoNLL.get_labels))


def hooked():
    vectors = Field('vectors', use_vocab=False, pad=-1, fn=measures)
    return CoNLL(FORM=(words(), Shouted('shouted', pad='<pad>'), Listed('listed', pad='<pad>'), vectors))


# A source, its transform and its reader options.
CASES = {
    'labels': (MORE / 'reviews.jsonl', lambda: JSONLines({'tokens': words(), 'mood': LabelField('mood')}), {}),
    'class ids': (
        MORE / 'reviews.jsonl',
        lambda: JSONLines({'tokens': words(), 'ner': LabelField('ner', ['O', 'B'])}),
        {},
    ),
    'text': ({'de': MORE / 'pairs.de', 'en': MORE / 'pairs.en'}, lambda: Text({'de': words(), 'en': Field('en')}), {}),
    'header': (
        MORE / 'sheet.csv',
        lambda: Columns({'word': words(), 'tag': LabelField('tags')}),
        {'sentence_by': 'id'},
    ),
    'joined': ([MORE / 'a.tsv', MORE / 'b.tsv'], lambda: Columns({0: words(), 1: LabelField('tags')}), {}),
    'graphs': (TREEBANK, graphs, {}),
    'view': (TREEBANK, lambda: CoNLL(FORM=Field('seen', unk='<unk>'), UPOS=LabelField('upos')), {}),
}
# Keys of these hold bytecode or a tokenizer's rules, so they hit only under the versions that made them.
CUSTOM_CASES = {
    'encoder': (TREEBANK, tagger, {}),
    'windows': (TREEBANK, lambda: tagger(max_pieces=24, stride=4, context=6, root=True), {}),
    'running text': (MORE / 'reviews.jsonl', lambda: JSONLines({'text': tokenizer().encoder('pieces')}), {}),
    'format': (MORE / 'tiny.pos', lambda: FormatTransform(WordTag('/'), {'word': words(), 'tag': Field('tags')}), {}),
    'hooks': (TREEBANK, hooked, {}),
    'custom': (STORED / 'more/pairs.tsv', lambda: Parallel(words(), LabelField('target')), {}),
}
SHAPES = {'padded': {}, 'rounded': {'pad_to_multiple_of': 8}, 'packed': {'packed': True, 'pad_to_multiple_of': 8}}


def opened(case, transform=None, **options):
    source, make_transform, reader_options = (CASES | CUSTOM_CASES)[case]
    dataset = Dataset(make_transform() if transform is None else transform, source, **reader_options, **options)
    if case == 'view':
        dataset = dataset.select([7, 2, 5])
    for field in dataset.transform.flattened_fields:
        if field.use_vocab:
            field.build(dataset)
    return dataset


def plain(value):
    if isinstance(value, Encoding):
        return [value.input_ids.tolist(), value.sentences.tolist(), value.to_words(value.input_ids).tolist()]
    return list(map(plain, value)) if isinstance(value, tuple) else [str(value.dtype), value.tolist()]


def contents(dataset):
    """The sizes, and the first batch in each shape."""
    found = {}
    for name, options in SHAPES.items():
        batch = next(iter(dataset.build(400, max_sentences=2, **options).loader))
        found[name] = [dataset.sizes, batch.indices.tolist(), batch.lens.tolist(), *map(plain, batch)]
    return found


def loaders():
    whole = opened('graphs')
    part = whole.split([0.7, 0.3], seed=4)[0]
    ranks = {'shuffle': True, 'rank': 1, 'world_size': 2}
    return {
        'packed view': part.build(40, packed=True, **ranks).loader,
        'accumulated': Dataset.concat([part, whole]).build(40, 2, accumulate=2, **ranks).loader,
        'packed mixture': Mixture({'a': whole, 'b': part}, temperature=2).build(60, packed=True, **ranks).loader,
        'two sides': opened('text').build(4, size_by=('words', 'en'), tokens_by='en', shuffle=True).loader,
    }


def served(batches):
    return [[batch.indices.tolist(), batch.step_tokens, batch.ends_step, batch[0].sum().item()] for batch in batches]


# The data whose predictions two ranks left in parts.
WRITTEN = {
    'text': lambda: Dataset(CoNLL(FORM=RawField('words'), UPOS=RawField('tags')), TREEBANK),
    'table': lambda: Dataset(Arrow({'tokens': RawField('words'), 'tags': RawField('tags')}), STORED / 'tiny.parquet'),
}


def trainer(folder):
    from bucketdata.trainer import BucketTrainer

    data = opened('encoder').build(300, 2, True)
    torch.manual_seed(0)
    sizes = {'hidden_size': 4, 'intermediate_size': 4, 'num_hidden_layers': 1, 'num_attention_heads': 1}
    config = transformers.BertConfig(vocab_size=64, id2label=data.transform.UPOS.id2label, **sizes)
    options = {'num_train_epochs': 2, 'gradient_accumulation_steps': 2, 'save_steps': 2, 'learning_rate': 0.01}
    arguments = transformers.TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **options)
    return BucketTrainer(transformers.BertForTokenClassification(config), arguments, train_dataset=data)
