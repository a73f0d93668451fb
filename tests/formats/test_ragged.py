"""Files with a column for each predicate."""

import random

import pytest

from bucketdata import ChartField, Columns, CoNLL, Dataset, Field, FormatError, RawField
from tests.helpers import conll, epoch, saved_bytes, with_vocabs, write

SDP = '#SDP 2015\n#1\n1\tOwls\t-\tARG1\t_\n2\thunt\t+\t_\tloc\n3\there\t+\t_\t_\n\n#2\n1\tHi\t-\n\n'
ONTONOTES = """\
#begin document (a); part 000
a  0  Owls   -        (ARG0*)   (1)
a  0  hunt   hunt.01     (V*)     -

a  0  Hi     -   -

#end document
"""
PROPOSITIONS = (
    '1-2\tGoes' + '\t_' * 8 + '\n1\tGo\t_\tX\t_\t_\t0\troot\t_\t_\tgo.01\tV\n2\tes\t_\tX\t_\t_\t1\tdep\t_\t_\t_\tA0\n\n'
    '1\tHi\t_\tX\t_\t_\t0\troot\t_\t_\t_\t\n\n'
)


def labeller():
    return CoNLL(FORM=RawField('words'), extra={'FRAME': RawField('frames')}, rest=ChartField('roles'))


def test_the_refusal_names_the_option(tmp_path, mode):
    for transform, text in ((Columns({1: RawField('words')}), SDP), (CoNLL(FORM=RawField('words')), PROPOSITIONS)):
        options = {'comments': True} if text == SDP else {}
        with pytest.raises(FormatError, match='ragged=True'):
            Dataset(transform, write(tmp_path / 'x', text), **options)
        assert Dataset(transform, tmp_path / 'x', ragged=True, **options, **mode)[1].words == ('Hi',)


def test_the_varying_columns_are_a_chart_and_can_change_in_number(tmp_path, mode):
    dataset = Dataset(labeller(), write(tmp_path / 'x', PROPOSITIONS), **mode)
    assert (list(dataset.frames), list(dataset.roles)) == ([('go.01', '_'), ('_',)], [[['V'], ['A0']], [[]]])
    (batch,) = with_vocabs(dataset).build(9).loader
    assert batch.fields['roles'][batch.indices.argsort()].tolist() == [[[1], [0]], [[0], [0]]]
    with dataset.writer(tmp_path / 'out') as writer:
        batch.roles = [[[], []] if len(words) == 2 else [['V', None]] for words in batch.words]
        writer.write(batch)
    expected = PROPOSITIONS.replace('\tV', '').replace('\tA0', '').replace('\t\n', '\tV\t_\t\n')
    assert (tmp_path / 'out').read_text() == expected


def test_negative_keys_follow_the_varying_columns(tmp_path, mode):
    transform = Columns({2: RawField('words'), 3: None, -1: RawField('chains')}, rest=RawField('roles'))
    dataset = Dataset(transform, write(tmp_path / 'x', ONTONOTES), **mode)
    assert [(s.chains, s.roles) for s in dataset] == [(('(1)', '-'), [['(ARG0*)'], ['(V*)']]), (('-',), [[]])]
    dataset[0].roles, dataset[1].roles, dataset[1].chains = [[], []], [['(V*)', '*']], ['(2)']
    expected = ONTONOTES.replace('        (ARG0*)', '').replace('     (V*)', '').replace('-   -', '- (V*) *   (2)')
    assert saved_bytes(dataset, tmp_path).decode() == expected
    transform.eval()
    assert [field.name for field in transform.flattened_fields] == ['words', 'chains']


def test_a_file_that_is_yet_to_be_labelled_gains_the_columns(tmp_path, mode):
    graphs = Columns({1: RawField('words'), 2: RawField('frames')}, targets=[2], rest=ChartField('roles'))
    for transform, text in ((labeller(), conll('a', 'b')), (graphs, '1\ta\n\n1\tb\n\n')):
        dataset = Dataset(transform, write(tmp_path / 'x', text), **mode)
        with pytest.raises(FormatError, match=r'eval\(\)'):
            with_vocabs(dataset)
        dataset[0].frames, dataset[0].roles = ['+'], [['V']]
        dataset.save(tmp_path / 'out')
        again = Dataset(transform, tmp_path / 'out')
        assert (again.frames, again.roles) == ([('+',), ('_',)], [[['V']], [[]]])


def test_a_sentence_is_as_wide_throughout(tmp_path):
    path = write(tmp_path / 'x', PROPOSITIONS.replace('\tA0', ''))
    with pytest.raises(FormatError, match='x:3: found 11 columns'):
        Dataset(labeller(), path)
    assert Dataset(labeller(), path, on_error='skip').words == [('Hi',)]
    dataset = Dataset(labeller(), write(path, PROPOSITIONS))
    for bad in ([['V'], []], [['V']], ['V', 'V'], [['a\tb'], ['_']], [[''], ['_']]):
        dataset[0].roles = bad
        with pytest.raises(FormatError, match='x:1: the assigned value'):
            dataset.save(tmp_path / 'out')
    with pytest.raises(FormatError, match='use a ChartField'):
        with_vocabs(Dataset(CoNLL(rest=Field('roles')), path))


@pytest.mark.parametrize('seed', range(8))
def test_random_charts_read_back_and_both_paths_give_the_same_batches(seed, mode, tmp_path, chunk_bytes):
    def chart(length):
        width = rng.randrange(4)
        return [rng.choices(['_', 'V', 'A0'], k=width) for _ in range(length)]

    def opened(path, field):
        return Dataset(Columns({0: Field('words'), -1: None}, rest=field), path, sep=sep, **mode)

    rng = random.Random(seed)
    sep, charts = rng.choice('\t ,'), [chart(rng.randint(1, 5)) for _ in range(30)]
    chunk_bytes(200)
    text = '\n'.join(''.join(sep.join(['w', *row, '-']) + '\n' for row in each) for each in charts)
    path, slow = write(tmp_path / 'x', text), ChartField('roles', fn=list)
    dataset = opened(path, ChartField('roles'))
    assert list(dataset.roles) == charts
    fast, slow = (
        epoch(with_vocabs(each.select(range(5, 30))).build(20).loader) for each in (dataset, opened(path, slow))
    )
    assert fast == slow
    for sentence in dataset:
        sentence.roles = chart(len(sentence.words))
    dataset.save(tmp_path / 'out')
    assert list(opened(tmp_path / 'out', RawField('roles')).roles) == list(dataset.roles)


@pytest.mark.parametrize('newline', ['\n', '\r\n'])
def test_a_fixed_column_may_be_written_but_empty(newline, tmp_path, mode, caplog):
    text = conll('a b').replace('_\n', '_\t\t\n').replace('\n', newline) + PROPOSITIONS
    for transform in (labeller(), Columns({10: RawField('frames')}, rest=RawField('roles'))):
        text = text if isinstance(transform, CoNLL) else text.replace('1-2\tGoes' + '\t_' * 8 + '\n', '')
        dataset = Dataset(transform, write(tmp_path / 'x', text), **mode)
        assert (dataset[0].frames, dataset[0].roles) == (('', ''), [[], []]) and 'empty cell' in caplog.text
        dataset[0].frames = ['', '']
        assert saved_bytes(dataset, tmp_path).decode() == text
        dataset[0].frames, dataset[0].roles = ['', 'b.01'], [['A0'], ['V']]
        dataset.save(tmp_path / 'out')
        assert Dataset(transform, tmp_path / 'out')[0].values[-2:] == [('', 'b.01'), [['A0'], ['V']]]


def test_conll_2009_is_sent_to_columns(tmp_path, caplog):
    path = write(tmp_path / 'x', '1\tGo\tgo\tgo\tVB\tVB\t_\t_\t0\t0\tROOT\tROOT\tY\tgo.01\t_\n')
    Dataset(CoNLL(), path, ragged=True)
    assert 'CoNLL-2009, whose columns are others. Read it with Columns' in caplog.text
    assert Dataset(Columns({13: RawField('frames')}, rest=RawField('roles')), path)[0].values == [('go.01',), [['_']]]
