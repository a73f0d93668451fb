"""Ids that must be the ones that were asked for, and sizes that must not take the machine down."""

import random
import tracemalloc

import pytest

from bucketdata import (
    BatchOp,
    ChartField,
    Columns,
    CoNLL,
    Dataset,
    Field,
    FormatError,
    JSONLines,
    Mixture,
    Pipeline,
    RawField,
    Sampler,
    SentenceOp,
    SubwordField,
    TransformerTokenizer,
    Tree,
    kmeans,
)
from tests.helpers import epoch, with_vocabs, write


class Composing(Field):
    def compose(self, batch):
        return super().compose(batch)


@pytest.mark.parametrize(('pad', 'bos', 'eos'), [(-100, -100, -100), (0, 7, 0), (300, -1, 70_000), (-0.5, 1.5, 2)])
@pytest.mark.parametrize(('kind', 'fn'), [(Field, None), (Field, list), (Composing, None)])
@pytest.mark.parametrize('values', ['[5, 6]', '[true, false]', '[0.25, 2.0]'])
def test_numeric_specials_are_used_as_given(tmp_path, mode, pad, bos, eos, kind, fn, values):
    field = kind('labels', pad=pad, bos=bos, eos=eos, use_vocab=False, fn=fn)
    data = Dataset(JSONLines({'n': field}), write(tmp_path / 'x', f'{{"n": {values}}}\n{{"n": []}}'), **mode)
    first, second = map(float, data[0].labels)
    for each in (data, Mixture({'a': data.select([0]), 'b': data.select([1])})):
        assert next(iter(each.build(99).loader))[0].tolist() == [[bos, first, second, eos], [bos, eos, pad, pad]]


def test_numeric_specials_of_charts_and_subwords():
    chart = ChartField('sibs', pad=-100, bos=-1, use_vocab=False, fn=lambda words: [[1] * len(words)] * len(words))
    codes = SubwordField('codes', pad=-100, bos=-1, use_vocab=False, fn=str.encode)
    ((*_, charts, pieces),) = epoch(Dataset(Columns({0: (chart, codes)}), [['ab', 'c'], ['a']]).build(99).loader)
    assert charts[1] == [[-1, -100], [1, -100], [-100, -100]]
    assert pieces[1] == [[-1, -100], [97, -100], [-100, -100]]
    with pytest.warns(UserWarning, match='its id is 0.*use_vocab=False'):
        Field('labels', pad=-100)


def test_tokens_added_to_a_tokenizer_get_their_ids(tmp_path, mode, caplog):
    tokenizer, path = TransformerTokenizer('google-bert/bert-base-cased'), write(tmp_path / 'x', 'zyzzyva\n')
    early, stale = tokenizer.field('early'), tokenizer.field('stale')
    stale.vocab = tokenizer.tokenizer.get_vocab()
    parent = Dataset(Columns({0: early}), path, **mode).build(99)
    tokenizer.tokenizer.add_tokens(['zyzzyva'])
    assert parent.select([0]).build(99)[0].fields['early'][1].tolist() == [len(tokenizer) - 1]
    for make in (lambda: early, lambda: tokenizer.field('late')):
        (batch,) = Dataset(Columns({0: make()}), path, **mode).build(99).loader
        assert batch[0][0, 1].tolist() == [len(tokenizer) - 1] and not caplog.text
    Dataset(Columns({0: stale}), path, **mode).build(99)
    assert 'set field.vocab = tokenizer.vocab' in caplog.text


def test_a_word_or_a_chart_that_takes_gigabytes_is_reported_at_build(caplog):
    sentences = [['a'] * 10] * 499 + [['b' * 10**5]]
    with_vocabs(Dataset(Columns({0: SubwordField('chars', fix_len=20)}), sentences)).build(5000)
    assert not caplog.text
    data = with_vocabs(Dataset(Columns({0: SubwordField('chars')}), sentences))
    for build in (data.build, Mixture({'a': data}).build):
        build(5000)
        assert '<sentences>:500:' in caplog.text and '4.0 GB' in caplog.text and 'fix_len' in caplog.text
        caplog.clear()
    field = data.transform[0]
    field.transform = field.transform
    with pytest.raises(FormatError, match='<sentences>:1: .* fix_len'):
        Dataset(data.transform, [['a'] * 2000 + ['b' * 10**5]]).build(5000)


def test_ops_do_not_break_the_budget_without_a_word(caplog):
    def double(sentence):
        sentence.chars = [word * 2 if sentence.index % 2 else word.upper() for word in sentence.chars]

    def stack(batch):
        batch.fields['chars'] = batch[0].repeat(9, 1, 1)

    data = with_vocabs(Dataset(Columns({0: SubwordField('chars', pad='<pad>', unk='<unk>')}), [['ab', 'cd']] * 8))

    def flat(op, **options):
        (batch,) = Pipeline(data, batch_size=32, size_by='chars', shuffle=False, ops=[op], **options).get_results()
        return batch.flatten('chars')[0] if isinstance(op, SentenceOp) else None

    assert flat(SentenceOp(double), strict=False).shape == (8, 8) and not caplog.text
    assert flat(SentenceOp(double)).tolist() == [[1] * 4, [2, 3, 4, 5]] * 4 and 'served unedited' in caplog.text
    for op in (stack, lambda batch: batch.fields.update(chars=batch[0].repeat(1, 1, 2))):
        caplog.clear()
        flat(BatchOp(op))
        assert 'A batch op took a batch over batch_size=32' in caplog.text


def chart_fields(wrap, **specials):
    return CoNLL(
        HEAD=ChartField('sibs', use_vocab=False, fn=wrap(CoNLL.get_sibs), **specials),
        DEPS=(
            ChartField('edges', use_vocab=False, fn=wrap(CoNLL.get_edges), **specials),
            ChartField('labels', fn=wrap(CoNLL.get_labels), **specials),
        ),
    )


def graph(length, draw):
    heads = (draw.randrange(length + 1) for _ in range(length))
    return ''.join(f'{n}\tw\t_\t_\t_\t_\t{h}\t_\t{h}:r{h % 3}|0:x\t_\n' for n, h in enumerate(heads, 1)) + '\n'


@pytest.mark.parametrize('specials', [{}, {'bos': '<bos>'}, {'pad': '<pad>', 'bos': '<bos>', 'eos': '<eos>'}])
def test_sparse_charts_are_the_dense_ones(tmp_path, mode, specials):
    draw = random.Random(0)
    path = write(tmp_path / 'x', ''.join(graph(draw.randint(1, 9), draw) for _ in range(40)))
    sparse, dense = (
        with_vocabs(Dataset(chart_fields(wrap, **specials), path, **mode)).build(60, 3, chunk_size=7)
        for wrap in (lambda fn: fn, lambda fn: lambda cells: fn(cells))
    )
    assert epoch(sparse.loader) == epoch(dense.loader)


@pytest.mark.parametrize('seed', range(10))
def test_charts_of_whole_columns_are_those_of_each_sentence(tmp_path, mode, seed, chunk_bytes):
    def sentence(length):
        heads = ['_', *map(str, range(length + 1))]
        edges = [f'{head}:{label}' for head in (*heads[1:], '1.1') for label in ('a', 'b:c', f'r{length}')]
        cells = ((draw.choice(heads), '|'.join(draw.choices(edges, k=draw.randrange(4))) or '_') for _ in range(length))
        return ''.join(f'{n}\tw\t_\t_\t_\t_\t{h}\t_\t{deps}\t_\n' for n, (h, deps) in enumerate(cells, 1)) + '\n'

    def served(wrap):
        data = Dataset(chart_fields(wrap, **specials), path, **mode)
        with_vocabs(data.select(range(seed + 20)))
        views = data, data.select(range(3, 20, 2))
        return data.transform.DEPS[1].vocab.itos, [epoch(view.build(60, 3).loader) for view in views]

    chunk_bytes(2000)
    draw, specials = random.Random(seed), {'bos': '<bos>'} if seed % 2 else {}
    path = write(tmp_path / 'x', ''.join(sentence(draw.randint(1, 12)) for _ in range(30)))
    assert served(lambda fn: fn) == served(lambda fn: lambda cells: fn(cells))


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_sentence_makes_no_dense_chart_before_max_len_leaves_it_out(tmp_path):
    data = Dataset(chart_fields(lambda fn: fn), write(tmp_path / 'x', graph(3000, random.Random(0))), max_len=99)
    assert peak_bytes(lambda: with_vocabs(data).build(99)) < 3000**2


@pytest.mark.parametrize(
    'options', [{}, {'shuffle': True}, {'shuffle': True, 'strict': False, 'world_size': 2, 'rank': 1}]
)
def test_one_huge_size_plans_as_a_large_one_does(options):
    def batches(huge):
        sizes = [*range(1, 40), huge]
        return list(Sampler(dict(zip(*kmeans(sizes, 3), strict=True)), 99, sizes=sizes, **options))

    assert batches(10**15) == batches(10**5)


def test_every_tag_of_a_wide_tree_is_written():
    data = Dataset(Tree(POS=RawField('tags')), [['a'] * 50_000])
    data[0].tags = [f'T{n}' for n in range(50_000)]
    assert str(data[0]).endswith('( (T49998 a)) ( (T49999 a)))')
