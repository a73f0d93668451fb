"""In every format, an assigned value reads back as it was, or is refused."""

import json
import random

import nltk
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bucketdata import Arrow, Columns, CoNLL, Dataset, Field, FormatError, FormatTransform, JSONLines, RawField, Tree
from bucketdata.formats.columns.format import ColumnsFormat
from bucketdata.formats.conll.format import CoNLLFormat
from tests.helpers import conll, write
from tests.sources.test_own_format import WordTag

PIECES = [*'a#=( )/_"\\\t\n\r\0\f\v\x1c\x85\xa0\u2028\ufeff\ud800é', '', '# ', ' = ', '0', '*T*-1', '1-2']
PIECES += ['ID', 'CODE', '-NONE-', '-DOCSTART-', '%', 'b', 'c', 'd', 'global.columns']
PLUS = '# global.columns = {}\na\tX\nb\tX\n\nc\tX\nd\tX\n\n'
RECORD = {'w': ['a', 'b'], 't': ['X', 'X']}


def parquet(table):
    pq.write_table(table, sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def tagged(words, tags):
    return CoNLL(FORM=words, UPOS=tags)


def columns(words, tags):
    return Columns({0: words, 1: tags})


# A file of two sentences of two words, its transform for two fields, and its reader options.
CASES = {
    'conll': (conll('a b', 'c d'), tagged, {}),
    'last column': (conll('a b', 'c d'), lambda words, tags: CoNLL(FORM=words, MISC=tags), {}),
    'plus': (PLUS.format('FORM UPOS'), tagged, {}),
    'plus, reversed': (PLUS.format('UPOS FORM'), tagged, {}),
    'tabs': ('a\tX\nb\tX\n\nc\tX\nd\tX\n', columns, {}),
    'spaces': ('a X\r\nb X\r\n\r\nc X\r\nd X\r\n', columns, {}),
    'comments': ('a X\nb X\n\nc X\nd X\n', columns, {'comments': True}),
    'untagged': ('a\nb\n\nc\nd\n', columns, {}),
    'tree': ('(T (X a) (X b))\n(T (X c) (X d))\n', Tree, {}),
    'traces': ('(T (X a) (X b))\n(T (X c) (X d))\n', Tree, {'traces': True}),
    'jsonl': (f'{json.dumps(RECORD)}\n' * 2, lambda words, tags: JSONLines({'w': words, 't': tags}), {}),
    'parquet': (parquet(pa.Table.from_pylist([RECORD] * 2)), lambda words, tags: Arrow({'w': words, 't': tags}), {}),
    'own': ('a/X b/X\nc/X d/X\n', lambda words, tags: FormatTransform(WordTag(), {'word': words, 'tag': tags}), {}),
}


@pytest.mark.parametrize('case', CASES)
def test_text_reads_back_or_is_refused(case, tmp_path):
    content, make_transform, options = CASES[case]
    source, out, draw = write(tmp_path / 'x', content), tmp_path / 'out', random.Random(case)
    transform, n_refused = make_transform(RawField('words'), RawField('tags')), 0
    tokens = [*PIECES, *(''.join(draw.choices(PIECES, k=draw.randint(2, 3))) for _ in range(120))]
    for token in tokens:
        for name in ('words', 'tags'):
            data = Dataset(transform, source, **options)
            value = [token, draw.choice([token, 'z'])]
            expected = list(getattr(data, name))
            for row in draw.choice([[0], [1], [0, 1]]):
                setattr(data[row], name, value)
                expected[row] = tuple(map(Tree.escape, value) if make_transform is Tree else value)
            try:
                data.save(out)
            except FormatError:
                n_refused += 1
            else:
                assert getattr(Dataset(transform, out, **options), name) == expected, ascii(value)
    assert 0 < n_refused < 2 * len(tokens) - 20


def test_a_tree_reads_back_or_is_refused(tmp_path):
    source, draw, n_refused = write(tmp_path / 'x', '(T (X a) (X b))\n'), random.Random(0), 0
    for _ in range(300):
        root, phrase, tag, word = (draw.choice(PIECES) if draw.random() < 0.3 else 'S' for _ in range(4))
        data = Dataset(Tree(TREE=RawField('trees')), source)

        def tree(spell, names=(root, phrase, tag, word)):
            root, phrase, tag, word = map(spell, names)
            return nltk.Tree(root, [nltk.Tree(phrase, [nltk.Tree(tag, [word]), nltk.Tree('X', ['b'])])])

        data[0].trees = tree(str)
        try:
            data.save(tmp_path / 'out')
        except FormatError:
            n_refused += 1
        else:
            assert Dataset(data.transform, tmp_path / 'out').trees == [tree(Tree.escape)]
    assert 0 < n_refused < 250


VALUES = [
    None,
    True,
    1,
    2**70,
    1.5,
    2.0,
    '1',
    b'x',
    [],
    ['1'],
    [1],
    [1.5],
    [None],
    [True],
    [[1]],
    {'a': 1},
    {1: 2},
    {1},
]


@pytest.mark.parametrize('old', [None, 1, 0.5, 'a', True, [1], ['a'], [0.5], {'a': 0}])
@pytest.mark.parametrize('kind', [JSONLines, Arrow])
def test_any_value_of_a_record_reads_back_or_is_refused(tmp_path, kind, old):
    written = []
    for value in VALUES:
        data = Dataset(kind({'w': RawField('words'), 'v': RawField('value')}), [{'w': ['a'], 'v': old}] * 2)
        data[0].value = value
        try:
            data.save(tmp_path / 'out')
        except FormatError:
            continue
        written.append(value)
        found = Dataset(data.transform, tmp_path / 'out').value
        assert [list(each) if isinstance(each, tuple) else each for each in found] == [value, old]
    assert written and len(written) < len(VALUES)


def test_what_is_over_a_limit_or_unreadable_for_its_field_is_refused(tmp_path):
    for transform, value in (
        (Columns({0: RawField('words')}), ['a' * 2**20 + 'a']),
        (JSONLines({'w': RawField('words')}), ['a'] * 100_001),
        (JSONLines({'w': RawField('words')}), json.loads('[' * 101 + ']' * 101)),
        (JSONLines({'w': Field('words')}), [None]),
    ):
        data = Dataset(transform, [['a']])
        data[0].words = value
        with pytest.raises(FormatError, match='cannot be written'):
            data.save(tmp_path / 'out')


def test_sentences_without_predictions_get_an_added_column_too(tmp_path, mode):
    transform = Columns({0: RawField('words'), 1: RawField('tags')})
    transform.eval()
    data = Dataset(transform, write(tmp_path / 'x', 'a\n\nb\nc\n'), max_len=2, **mode).build(9)
    with data.writer(tmp_path / 'out') as writer:
        (batch,) = data.loader
        batch.tags = [['X']]
        writer.write(batch)
    assert (tmp_path / 'out').read_text() == 'a X\n\nb _\nc _\n'


@pytest.mark.parametrize('seed', range(30))
def test_plain_edits_give_what_edits_line_by_line_do(seed, monkeypatch):
    def rendered(format, text, edits):
        try:
            return format.render(text, edits)
        except ValueError as error:
            return str(error)

    rng, cases = random.Random(seed), []
    for _ in range(60):
        n_words, sep, end = rng.randint(1, 3), rng.choice('\t\t '), rng.choice(['\n', '\n', '\r\n'])
        rows = [[str(number), *rng.choices(['a', '_', '#', 'é'], k=9)] for number in range(1, n_words + 1)]
        if sep == '\t':
            rows.insert(rng.randint(0, n_words), rng.choice([['1-2', *'_' * 9], ['# 1'], ['1.1', *'_' * 9], []]))
        text = end.join(sep.join(row) + rng.choice([''] * 9 + [' ', '\t', '\r']) for row in rows if row).rstrip()
        is_conll = sep == '\t' and any(len(row) != 0 and not row[0].isdigit() for row in rows)
        format = CoNLLFormat() if is_conll else ColumnsFormat(sep=sep, width=10)
        values = ['x', 'x', 'y', 1, 0, *rng.sample(['', ' ', 'a b', '\xa0', '\n', '#', None, 1.5, True, -1, 9], 1)]
        names = rng.sample(list(format.column_names()), rng.randint(1, 2))
        cases.append((format, text, {name: rng.choices(values, k=n_words) for name in names}))
    found = [rendered(*case) for case in cases]
    for module in ('conll.format', 'columns.format'):
        monkeypatch.setattr(f'bucketdata.formats.{module}.with_plain_cells', lambda *arguments: None)
    assert found == [rendered(*case) for case in cases]
    for format, text, _ in cases:
        starts = [line.split()[0] for line in text.split('\n')]
        assert list(format.token_lines(text)) == [number for number, start in enumerate(starts) if start.isdigit()]
