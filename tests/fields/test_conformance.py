"""What every kind of field must do, ours or a user's. A new kind gets all these tests by joining `CASES`.

Each batch is compared with one that is put together here, from the ids of single sentences that are in no dataset.
"""

import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pytest
import torch

from bucketdata import (
    AnswerField,
    Batch,
    ChartField,
    CoNLL,
    CustomField,
    Dataset,
    Derived,
    Encoding,
    Field,
    LabelField,
    Mixture,
    Part,
    Pipeline,
    RawField,
    SentenceOp,
    SpanField,
    SubwordField,
    per_token,
)
from bucketdata.fields.kind import _KINDS, _KINDS_BY_OPTION, kind_of
from bucketdata.transforms.transform import fields_in
from tests.fields.encoder.test_encoder import LETTERS, letters
from tests.fields.encoder.test_spaces import marked_letters
from tests.helpers import Child, write

COLUMNS = {'LEMMA': 2, 'HEAD': 6, 'DEPS': 8}
N_SENTENCES = 30
WORDS = ('words',)
CHART = ('words', 'words')


class Bigrams(CustomField):
    reads = ('UPOS',)
    parts = {'ids': Part(WORDS, pad=0)}

    def tokens(self, lemmas, tags):
        return map('+'.join, zip(lemmas, tags, strict=True))

    def encode(self, lemmas, tags):
        return {'ids': self.vocab[list(self.tokens(lemmas, tags))]}


class Everything(CustomField):
    reads = ('FORM',)
    parts = {
        'count': Part(()),
        'letters': Part(('words', 'letters'), pad=-1),
        'alike': Part(CHART, pad=7),
        'shares': Part(('vowels',), pad=0.5),
    }

    def encode(self, lemmas, words):
        return {
            'count': len(set(lemmas)),
            'letters': [list(map(ord, lemma + word)) for lemma, word in zip(lemmas, words, strict=True)],
            'alike': [[int(lemma[0] == word[0]) for word in words] for lemma in lemmas],
            'shares': [1 / len(lemma) for lemma in lemmas if lemma[0] in 'ae'],
        }

    def to_cell(self, value, lemmas, words):
        return [lemma.lower() for lemma in value]


class Listed(Field):
    def transform(self, sequences):
        return (ids.tolist() for ids in super().transform(sequences))


class Composed(Field):
    def compose(self, batch):
        return super().compose(batch)


def new_lemmas(sentence):
    return [lemma[::-1] + 'a' for lemma in sentence.values[COLUMNS['LEMMA']]]


def new_heads(sentence):
    return [str(len(sentence.words))] * (len(sentence.words) - 1) + ['0']


def ending(lemmas, words):
    return [f'{len(word)}:{lemma}' for lemma, word in zip(lemmas, words, strict=True)]


def without_length(rules, words):
    return [rule.partition(':')[2] for rule in rules]


@dataclass
class Case:
    """`parts` is what the batch should hold, or `None` for a list. `value` is assigned to get the `new_cell`.

    A field with `is_own_text` has other words than the sentence.
    A field that lies along an encoder is made together with that, and `decoded` turns its batch back into its ids.
    """

    make: Callable[[], Any]
    parts: dict[str, Part] | None
    column: str = 'LEMMA'
    new_cell: Callable[[Any], list[str]] = new_lemmas
    value: Callable[[Any, list[str]], Any] = lambda sentence, cell: cell
    is_packed: bool = True
    is_own_text: bool = False
    decoded: Callable[[Batch], list[Any]] | None = None


def one(axes, pad=0):
    return {'': Part(axes, pad)}


PIECES = one(('words', 'pieces'))


def encoder(**options):
    return letters().encoder('x', **options)


def first_letters(lemmas):
    """A span for every other lemma of the text that they make."""
    starts = accumulate((len(lemma) + 1 for lemma in lemmas), initial=0)
    return [(start, start + len(lemma), lemma[0]) for start, lemma in zip(starts, lemmas, strict=False)][::2]


def last_lemma(lemmas):
    return [{'text': lemmas[-1], 'answer_start': len(' '.join(lemmas)) - len(lemmas[-1])}]


def along_text(kind, **options):
    text = letters().encoder('text', max_pieces=14, stride=5, fn=' '.join)
    return kind('x', text, **options), text


def decoded_spans(batch):
    field = batch._composed['x']
    spans = field.decode(batch.fields['x'], batch.fields['text'])
    return [[[start, end, field.label2id[f'B-{label}']] for start, end, label in each] for each in spans]


def decoded_answers(batch):
    pieces = batch.fields['text']
    logits = torch.zeros(2, *pieces['input_ids'].shape)
    for row, (start, end) in enumerate(batch.fields['x']):
        logits[0, 0 if batch.packing else row, start] = logits[1, 0 if batch.packing else row, end] = 1
    return [[[*answer, 0]] for answer in batch._composed['x'].decode(*logits, pieces)]


def predicting(predict, **options):
    template = "{% for turn in messages %}{{ turn['content'] }} {% endfor %}"
    tokenizer = letters(eos_token='[SEP]', mask_token='[UNK]', chat_template=template)
    return tokenizer.encoder('x', predict=predict, **options)


def as_chat(lemmas):
    return [{'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': ' '.join(lemmas)}]


CASES = {
    'raw': Case(lambda: RawField('x', fn=sorted), None),
    'tokens': Case(lambda: Field('x', pad='<pad>', unk='<unk>'), one(WORDS)),
    'by sentence': Case(lambda: Field('x', pad='<pad>', unk='<unk>', fn=sorted), one(WORDS)),
    'numbers': Case(lambda: Field('x', pad=-1, use_vocab=False, fn=CoNLL.get_arcs), one(WORDS, -1), 'HEAD', new_heads),
    'vectors': Case(
        lambda: Field('x', use_vocab=False, fn=per_token(lambda lemma: [len(lemma), ord(lemma[0]) / 4])),
        one(('words', 'features')),
    ),
    'own transform': Case(lambda: Listed('x', pad='<pad>', unk='<unk>'), one(WORDS)),
    'own compose': Case(lambda: Composed('x', pad='<pad>', unk='<unk>'), one(WORDS), is_packed=False),
    'subwords': Case(lambda: SubwordField('x', pad='<pad>', unk='<unk>', fix_len=3), one(('words', 'pieces'))),
    'distinct': Case(lambda: SubwordField('x', pad='<pad>', unk='<unk>', distinct=True), one(('words', 'pieces'))),
    'labels': Case(lambda: LabelField('x'), one(WORDS, -100)),
    'ignored labels': Case(lambda: LabelField('x', ignore=list(LETTERS)), one(WORDS, -100)),
    'one label': Case(lambda: LabelField('x', fn=max), one(())),
    'score': Case(lambda: Field('x', use_vocab=False, fn=lambda lemmas: len(lemmas[0]) / 4), one(())),
    'several labels': Case(
        lambda: LabelField('x', fn=lambda cell: {each[0] for each in cell}, multiple=True), one(('classes',))
    ),
    'spans': Case(lambda: along_text(SpanField, fn=first_letters), {}, decoded=decoded_spans),
    'answers': Case(lambda: along_text(AnswerField, fn=last_lemma), {}, decoded=decoded_answers),
    'chart': Case(lambda: ChartField('x', unk='<unk>', fn=lambda cell: [list(cell)] * len(cell)), one(CHART)),
    'siblings': Case(lambda: ChartField('x', use_vocab=False, fn=CoNLL.get_sibs), one(CHART), 'HEAD', new_heads),
    'graph': Case(
        lambda: ChartField('x', fn=CoNLL.get_labels),
        one(CHART),
        'DEPS',
        lambda sentence: [f'{head}:dep' for head in new_heads(sentence)],
    ),
    'encoder': Case(lambda: encoder(max_pieces=64), one(('words', 'pieces'))),
    'spaces': Case(lambda: marked_letters().encoder('x', max_pieces=64, spaces=True), one(('words', 'pieces'))),
    'windows': Case(lambda: encoder(max_pieces=12, stride=3, context=4), one(('words', 'pieces'))),
    'running text': Case(lambda: encoder(max_pieces=12, stride=3, fn=' '.join), one(('words', 'pieces'))),
    'pair': Case(lambda: encoder(max_pieces=40, after='FORM'), one(('words', 'pieces'))),
    'ready ids': Case(lambda: encoder(fn=per_token(lambda lemma: len(lemma) + 4)), one(('words', 'pieces'))),
    'next': Case(lambda: predicting('next', max_pieces=12, stride=3, after='FORM'), PIECES, is_own_text=True),
    'chat': Case(lambda: predicting('assistant', max_pieces=40, fn=as_chat), PIECES, is_own_text=True),
    'masked': Case(lambda: predicting('masked', max_pieces=12, stride=3, mask_rate=0.5), PIECES),
    'decoder': Case(lambda: predicting('decoder', max_pieces=40), PIECES),
    'derived': Case(
        lambda: Derived(LabelField('x'), ending, ['FORM'], without_length),
        one(WORDS, -100),
        value=lambda sentence, cell: ending(cell, sentence.words),
    ),
    'derived subwords': Case(
        lambda: Derived(SubwordField('x', pad='<pad>', unk='<unk>'), ending, ['FORM'], without_length),
        one(('words', 'pieces')),
        value=lambda sentence, cell: ending(cell, sentence.words),
    ),
    'derived raw': Case(
        lambda: Derived(RawField('x'), ending, ['FORM'], without_length),
        None,
        value=lambda sentence, cell: ending(cell, sentence.words),
    ),
    'custom': Case(lambda: Bigrams('x'), one(WORDS)),
    'custom parts': Case(
        lambda: Everything('x'), Everything.parts, value=lambda sentence, cell: [lemma.upper() for lemma in cell]
    ),
}
SHAPES = {
    'padded': {'n_buckets': 3},
    'rounded': {'n_buckets': 3, 'pad_to_multiple_of': 4},
    'packed': {'packed': True},
    'packed, rounded': {'packed': True, 'pad_to_multiple_of': 8},
}


def treebank():
    rng = random.Random(0)
    lines = []
    for _ in range(N_SENTENCES):
        length = rng.randint(1, 7)
        for number in range(1, length + 1):
            word, lemma = (''.join(rng.choices(LETTERS, k=rng.randint(1, 4))) for _ in range(2))
            head = rng.choice([other for other in range(length + 1) if other != number])
            misc = 'SpaceAfter=No' if len(word) % 2 else '_'
            lines.append(f'{number}\t{word}\t{lemma}\t{rng.choice("XY")}\t_\t_\t{head}\tdep\t{head}:dep\t{misc}')
        lines.append('')
    return '\n'.join(lines) + '\n'


@pytest.fixture(params=CASES)
def case(request):
    return CASES[request.param]


@pytest.fixture
def data(case, mode, tmp_path, chunk_bytes):
    chunk_bytes(1000)
    transform = CoNLL(FORM=Field('words', pad='<pad>'), **{case.column: case.make()})
    data = Dataset(transform, write(tmp_path / 'x.conllu', treebank()), **mode)
    for field in transform.flattened_fields:
        if getattr(field, 'use_vocab', True):
            field.build(data)
    return data


def alone(data, path):
    """Each sentence's ids, made without a dataset."""
    return [sentence.fields['x'] for sentence in data.transform(data.transform.load(path))]


def padded(rows, part, extra):
    n_rounded = 0 if part.axes[:1] != WORDS else part.axes.count('words')
    sides = [max(side) + extra * (axis < n_rounded) for axis, side in enumerate(zip(*(row.shape for row in rows)))]  # noqa: B905
    expected = torch.full((len(rows), *sides), part.pad, dtype=torch.float64)
    for number, row in enumerate(rows):
        expected[(number, *map(slice, row.shape))] = row
    return expected


def check_batch(case, batch, rows, multiple=1):
    """`rows` are the ids of its sentences."""
    found = batch.fields['x']
    if case.parts is None:
        assert found == rows
        return
    if case.decoded:
        assert case.decoded(batch) == [row.tolist() for row in rows]
    if isinstance(found, Encoding):
        # A piece that is masked has its own id as its label.
        ids = found['input_ids'] if 'labels' not in found else found.input_ids.where(found.labels < 0, found.labels)
        ends = [found.to_words(ids, pooling) for pooling in ('first', 'last')]
        rows = [torch.stack([row[:, 0], row.gather(1, (row >= 0).sum(1, True) - 1)[:, 0]], 1) for row in rows]
        found = torch.stack(ends, -1).clamp(min=0)
    if case.is_own_text:
        assert found[found[..., 0] > 0].tolist() == torch.cat(rows).tolist()
        return
    if isinstance(found, tuple):
        found = found[0][found[1]]
    for name, part in case.parts.items():
        tensor = found[name] if name else found
        own = [torch.as_tensor(row[name] if name else row) for row in rows]
        if batch.packing is not None and case.is_packed and part.axes[:1] == WORDS and part.axes != CHART:
            tokens = padded(own, part, 0)[torch.arange(batch.lens.max()) < batch.lens[:, None]]
            expected = torch.cat([tokens, tokens.new_full((-len(tokens) % multiple, *tokens.shape[1:]), part.pad)])
        else:
            expected = padded(own, part, 0 if batch.packing else -int(batch.lens.max()) % multiple)
        assert torch.equal(tensor.double(), expected), name
        assert tensor.dtype in (torch.int64, torch.float32)


def check_epoch(case, loader, rows, multiple=1):
    """Returns the positions that were served."""
    seen = []
    for batch in loader:
        seen += batch.indices.tolist()
        check_batch(case, batch, [rows[index] for index in batch.indices], multiple)
    return seen


def test_every_kind_of_ours_is_among_the_cases():
    fields = [fields_in(case.make())[0] for case in CASES.values()]
    covered = {next(base for base in type(field).__mro__ if base in _KINDS) for field in fields}
    assert covered == set(_KINDS)
    by_option = {kind for kinds in _KINDS_BY_OPTION.values() for kind in kinds.values()}
    assert by_option <= {type(kind_of(field)) for field in fields}


def with_modes(name, values):
    """Each value in memory or cached, in turn. All the pairs would double the time of these tests."""
    pairs = zip(values, [False, True, True, False], strict=False)
    return pytest.mark.parametrize((name, 'mode'), list(pairs), indirect=['mode'])


@with_modes('shape', SHAPES)
def test_batches_of_a_dataset_a_view_and_a_concatenation(case, data, mode, shape):
    rows = alone(data, data.data)
    options = SHAPES[shape]
    chosen = [17, 3, 3, 29, 8]
    view = data.select(chosen)
    joined = Dataset.concat([view, Dataset(data.transform, data.data, **mode)])
    view_rows = [rows[index] for index in chosen]
    for dataset, own in ((view, view_rows), (data, rows), (joined, view_rows + rows)):
        loader = dataset.build(160 if case.parts is None else 64, shuffle=True, **options).loader
        assert sorted(check_epoch(case, loader, own, options.get('pad_to_multiple_of', 1))) == list(range(len(own)))


@with_modes('packed', [False, True])
def test_workers_and_two_ranks(case, data, packed):
    rows = alone(data, data.data)
    builds = (data.build(64, shuffle=True, packed=packed, n_workers=rank, rank=rank, world_size=2) for rank in (0, 1))
    seen = [index for built in builds for index in check_epoch(case, built.loader, rows)]
    assert sorted(seen) == list(range(N_SENTENCES))


@pytest.mark.parametrize('mode', [False], indirect=True)
def test_a_pool_a_warm_cache_and_a_pickle_give_the_same(case, data, tmp_path):
    rows = alone(data, data.data)
    options = {'cache': True, 'bin': tmp_path / 'pooled'}
    check_epoch(case, Dataset(data.transform, data.data, n_jobs=2, **options).build(64, chunk_size=7).loader, rows)
    layers = sorted(options['bin'].glob('*/manifest.json'))
    warm = Dataset(data.transform, data.data, **options).build(64)
    check_epoch(case, pickle.loads(pickle.dumps(warm)).loader, rows)
    assert sorted(options['bin'].glob('*/manifest.json')) == layers
    assert len(layers) == 2 + sum(kind_of(field).has_ids for field in fields_in(case.make()))


def test_loose_sentences_and_a_mixture(case, data):
    rows = alone(data, data.data)
    data.build(64)
    check_batch(case, Batch([data[5], data[1]]).compose(data.transform), [rows[5], rows[1]])
    mixture = Mixture({'a': data.select(range(10)), 'b': data.select(range(10, 30))})
    assert sorted(check_epoch(case, mixture.build(64, shuffle=True).loader, rows)) == list(range(N_SENTENCES))


def test_there_is_one_size(case, data):
    transform = CoNLL(**{case.column: data.transform.flattened_fields[1:]}, targets=[])
    own = Dataset(transform, data.data)
    before = [len(sentence) for sentence in own]
    lens = {
        index: length for b in own.build(999).loader for index, length in zip(b.indices.tolist(), b.lens, strict=True)
    }
    assert before == [len(sentence) for sentence in own] == [lens[index] for index in range(N_SENTENCES)]
    if case.parts is not None:
        sizes = data.build(999, size_by='x').sizes
        data[0].values[COLUMNS[case.column]] = data[0].values[COLUMNS[case.column]]
        assert data.build(999, size_by='x').sizes == sizes


def edited_text(case, data, indices):
    blocks = [[line.split('\t') for line in block.split('\n')] for block in treebank().strip().split('\n\n')]
    for index in indices:
        for cells, new in zip(blocks[index], case.new_cell(data[index]), strict=True):
            cells[COLUMNS[case.column]] = new
    return ''.join('\n'.join(map('\t'.join, block)) + '\n\n' for block in blocks)


def change(case, sentence):
    sentence.x = case.value(sentence, case.new_cell(sentence))


def test_an_edit_is_served_by_later_builds_only_and_is_saved(case, data, tmp_path):
    expected = write(tmp_path / 'expected.conllu', edited_text(case, data, [2, 11]))
    earlier = data.build(64).loader
    change(case, data[2])
    change(case, data.select([11])[0])
    check_epoch(case, earlier, alone(data, data.data))
    check_epoch(case, data.build(64).loader, alone(data, expected))
    data.save(tmp_path / 'out.conllu')
    assert (tmp_path / 'out.conllu').read_text() == expected.read_text()


def test_an_edit_of_a_column_that_is_only_read_outdates_the_ids(case, data, tmp_path):
    layers = data.build(64)._layers()
    data[4].words = ['a'] * len(data[4].words)
    data[4].values[3] = ['Y'] * len(data[4].words)
    data.save(tmp_path / 'out.conllu')
    check_epoch(case, data.build(64).loader, alone(data, tmp_path / 'out.conllu'))
    # In a large corpus, ids that were looked up in the cache would be those of the source.
    assert {layer.path for layer in data._layers()} == {layer.path for layer in layers}


@with_modes('shape', ['packed', 'rounded'])
def test_a_sentence_op_changes_its_batch_alone(case, data, tmp_path, shape):
    expected = write(tmp_path / 'expected.conllu', edited_text(case, data, range(0, N_SENTENCES, 2)))
    ops = [SentenceOp(lambda sentence: None if sentence.index % 2 else change(case, sentence))]
    with Pipeline(data, batch_size=9999, ops=ops, max_sentences=8, **SHAPES[shape])('train') as loader:
        check_epoch(case, loader, alone(data, expected), SHAPES[shape].get('pad_to_multiple_of', 1))
    check_epoch(case, data.build(64).loader, alone(data, data.data))


def test_two_ranks_write_their_predictions_back(case, data, tmp_path):
    def predict(rank):
        with data.build(64, rank=rank, world_size=2, n_workers=rank).writer(tmp_path / 'out.conllu') as writer:
            for batch in data.loader:
                batch.x = [case.value(sentence, case.new_cell(sentence)) for sentence in batch.sentences]
                writer.write(batch)

    assert [Child(predict, rank).result() for rank in (0, 1)] == [None, None]
    assert (tmp_path / 'out.conllu').read_text() == edited_text(case, data, range(N_SENTENCES))
