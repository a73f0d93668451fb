"""`CSV`, against the csv module and pandas."""

import csv
import gzip
import io
import json
import random

import pandas as pd
import pytest

from bucketdata import CSV, Dataset, Derived, Field, FormatError, JSONLines, LabelField, RawField
from bucketdata.cli.main import main
from tests.helpers import Child, saved_bytes, write

PIECES = [
    'owl',
    ' ',
    ',',
    ';',
    '\t',
    '"',
    '""',
    '\n',
    '\r\n',
    '\r',
    '\n\n',
    'é',
    '猫',
    "'",
    '=',
    '\u2028',
    '\x0b',
    'NA',
]
ROWS = [['Owls hunt, mostly', 'good'], ['She said "no"\nand left', 'bad'], ['007', 'good']]


def reader(*keys):
    first, second = keys or ('text', 'label')
    return CSV({first: RawField('texts'), second: RawField('labels')})


def spelled(rows, **options):
    text = io.StringIO(newline='')
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def rows_in(dataset):
    return list(map(list, zip(dataset.texts, dataset.labels, strict=True)))


@pytest.mark.parametrize('seed', range(24))
def test_what_the_csv_module_writes_is_read_and_written_back(seed, mode, tmp_path, chunk_bytes):
    rng = random.Random(seed)
    chunk_bytes(rng.choice([60, 300, 1 << 20]))
    options = {'delimiter': rng.choice(',;\t|'), 'quoting': rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])}
    rows = [[str(n), *('x' + ''.join(rng.choices(PIECES, k=rng.randint(0, 5))) for _ in range(3))] for n in range(25)]
    header = ['', 'text', 'label', 'note']
    source = spelled([header, *rows], **options).encode()
    path = write(tmp_path / 'x.csv.gz', gzip.compress(source)) if seed % 3 else write(tmp_path / 'x.csv', source)
    dataset = Dataset(reader(), path, **mode)
    assert rows_in(dataset) == [row[1:3] for row in rows]
    assert dataset[3].meta == {'0': '3', 'note': rows[3][3]}
    assert dataset[-1].line == source.count(b'\n') - spelled(rows[-1:], **options).count('\n') + 1
    assert saved_bytes(dataset, tmp_path) == source
    for number in rng.sample(range(25), 9):
        dataset[number].labels = rows[number][2] = 'y' + ''.join(rng.choices(PIECES, k=2)) + rows[number][2]
    assert saved_bytes(dataset, tmp_path) == spelled([header, *rows], **options).encode()
    assert saved_bytes(dataset.select([9, 0]), tmp_path) == spelled([header, rows[9], rows[0]], **options).encode()


def test_the_public_file_with_line_breaks(corpora, tmp_path, mode, caplog):
    path = corpora / 'records/nusaparagraph/nusa_alinea-topic-mak-valid.csv'
    dataset = Dataset(reader(), path, **mode)
    assert (len(dataset), len(set(dataset.labels)), sum(map(len, dataset.texts))) == (376, 8, 271_367)
    assert saved_bytes(dataset, tmp_path) == path.read_bytes() and not caplog.text


CLEAN = spelled([['text', 'label'], *ROWS])
SAVED = {
    'pandas': pd.DataFrame(ROWS, columns=['text', 'label']).to_csv().encode(),
    'mark': b'\xef\xbb\xbf' + CLEAN.encode(),
    'utf-16 tabs': spelled([['text', 'label'], *ROWS], delimiter='\t').encode('utf-16'),
    'semicolons with a hint': b'sep=;\r\n' + spelled([['text', 'label'], *ROWS], delimiter=';').encode(),
    'title': ('Reviews, 2026\r\n\r\n' + CLEAN).encode(),
    'letter case': CLEAN.replace('text,label', ' Text,LABEL ').encode(),
    'empty rows': spelled([['text', 'label'], ['', ''], *ROWS, [], [' ', '']], quoting=csv.QUOTE_ALL).encode(),
    'empty columns': spelled([[*row, '', ''] for row in (['text', 'label'], *ROWS)]).encode(),
    'no last line end': CLEAN.rstrip().encode(),
    'old Mac': CLEAN.replace('\r\n', '\r').encode(),
    'typed': b'text, label\n"Owls hunt, mostly", good\n"She said ""no""\nand left", "bad"\n007, good\n',
    'joined': (spelled([['text', 'label'], ROWS[0]]) + spelled([['text', 'label'], *ROWS[1:]])).encode(),
}


@pytest.mark.parametrize('name', SAVED)
def test_a_file_as_it_is_really_saved_reads_as_the_clean_one(name, tmp_path, mode, caplog):
    dataset = Dataset(reader(), write(tmp_path / 'x.csv', SAVED[name]), **mode)
    assert rows_in(dataset) == ROWS and saved_bytes(dataset, tmp_path) == SAVED[name] and not caplog.text
    dataset[1].labels = 'so, so'
    for view in (dataset, dataset.select([1, 0])):
        view.save(tmp_path / 'out.csv')
        assert rows_in(Dataset(reader(), tmp_path / 'out.csv')) == rows_in(view)


def test_positions_separators_and_quoting(tmp_path, caplog):
    path = write(tmp_path / 'x.tsv', '"Hi," he said\t1\nA 3" nail, or so\t0\n')
    expected = [['"Hi," he said', '1'], ['A 3" nail, or so', '0']]
    dataset = Dataset(reader(0, 1), path, header=False, quoting=False)
    assert (
        rows_in(dataset) == expected
        and rows_in(Dataset(reader(0, 1), path, header=True, quoting=False)) == expected[1:]
    )
    for header in (False, True):
        built = Dataset(reader(0, 1), path, header=header, quoting=False, on_error='skip').build(9)
        assert list(next(iter(built.loader)))[1] == ['1', '0'][header:]
    dataset[0].labels = 'a\tb'
    with pytest.raises(FormatError, match='x.tsv:1: .*quoting=False'):
        dataset.save(tmp_path / 'out')
    with pytest.raises(FormatError, match='x.tsv:1: .*pass quoting=False'):
        Dataset(reader(0, 1), path, header=False)
    for text in ('"Hi"\t1\nA 3" nail\t0\n', '"Hi\t1\nbye"\t0\n'):
        caplog.clear()
        Dataset(reader(0, 1), write(path, text), header=False)
        assert 'x.tsv:1: ' in caplog.text and 'quoting=False' in caplog.text
    assert Dataset(CSV({'text': RawField('texts')}), write(path, 'text\nOne, two\nthree\n')).texts == [
        'One, two',
        'three',
    ]
    assert rows_in(Dataset(reader(0, 1), write(path, 'a;3,5\n'), header=False, sep=';')) == [['a', '3,5']]
    with pytest.raises(FormatError, match='Pass sep='):
        Dataset(reader(0, 1), path, header=False)
    for transform, options in ((reader(0, 1), {}), (reader(), {'header': False}), (reader(), {'sep': ', '})):
        with pytest.raises(ValueError, match='header=False|sep must'):
            Dataset(transform, path, **options)


@pytest.mark.parametrize(
    ('rows', 'message', 'is_skippable'),
    [
        (b'a,b,c\n', ':5: expected 2 cell.*in quotes', True),
        (b'a\n', ':5: expected 2 cell', True),
        (b'caf\xe9,b\n', ':5: .*encoding', True),
        (b'"a" b,c\n', ':5: text follows a closing quote', True),
        (b'"a "b" c\nwarm,bright\nd",e\n', ':5: text follows a closing quote', False),
        (b'"a,b\n', ':5: a quote is never closed', False),
    ],
)
@pytest.mark.parametrize('size', [20, 1 << 20])
def test_a_faulty_row_is_named_and_no_row_is_invented(rows, message, is_skippable, size, tmp_path, mode, chunk_bytes):
    chunk_bytes(size)
    path = write(tmp_path / 'x.csv', b'text,label\n"one\ntwo",a\nthree,b\n' + rows + b'four,c\n' * 9)
    with pytest.raises(FormatError, match=message):
        Dataset(reader(), path, **mode)
    if not is_skippable:
        with pytest.raises(FormatError, match=f'{message}.*cannot leave this out'):
            Dataset(reader(), path, on_error='skip', **mode)
        return
    dataset = Dataset(reader(), path, on_error='skip', **mode)
    assert ''.join(dataset.labels) == 'ab' + 'c' * 9 and saved_bytes(dataset, tmp_path) == path.read_bytes()


def test_a_header_that_lacks_a_key_and_odd_cells(tmp_path, caplog):
    path = write(tmp_path / 'x.csv', 'sentence,label\na,b\n')
    with pytest.raises(FormatError, match="x.csv:1: .*'text' once.*sentence, label"):
        Dataset(reader(), path)
    with pytest.raises(FormatError, match="'text' once.*sentence, kind"):
        Dataset(reader(), write(tmp_path / 'y.csv', 'sentence,kind\na,b\nc,text\nd,e\n'))
    with pytest.raises(FormatError, match='transform.eval'):
        Dataset(reader('sentence', 'tag'), path).build(9)
    Dataset(CSV({'text': None, 'label': LabelField('l', ignore='')}), write(path, 'text,label\n,a\nb,\n'))
    assert not caplog.text
    Dataset(reader(), write(path, 'text,label\na,b\nc,\n'))
    Dataset(reader(), write(path, 'text,label\na,b\nc,B \n'))
    assert 'x.csv:3: column label has an empty cell' in caplog.text and "both 'b' and 'B '" in caplog.text
    assert len(Dataset(reader(), write(path, ''))) == len(Dataset(reader(), write(path, 'text,label'))) == 0


@pytest.mark.filterwarnings('ignore:A value starts like')
@pytest.mark.parametrize(
    ('value', 'before', 'cell'),
    [
        ('=SUM(A1)', 'a', "'=SUM(A1)"),
        ('@owl', 'a', "'@owl"),
        ('-2+3', 'a', "'-2+3"),
        ('+cmd', 'a', "'+cmd"),
        ('\t=1', 'a', "'\t=1"),
        ('-LRB-', '-LRB-', '-LRB-'),
        ('-1.5', 'a', '-1.5'),
        ('++', 'a', '++'),
        (-2.5, 'a', '-2.5'),
        (3.5, '3.50', '3.50'),
        (None, 'a', ''),
        ([1, 'é'], '[]', '[1, "é"]'),
    ],
)
def test_an_assigned_cell_stays_text(value, before, cell, tmp_path):
    dataset = Dataset(CSV({'text': RawField('texts'), 'label': RawField('labels')}), [('a', before)])
    dataset[0].labels = '' if value is None else value
    assert saved_bytes(dataset, tmp_path).decode() == spelled([['text', 'label'], ['a', cell]], lineterminator='\n')


def test_a_formula_is_reported_and_a_list_needs_its_files_spelling(tmp_path):
    dataset = Dataset(reader(), [{'text': 'a', 'label': 'x|y'}])
    dataset[0].labels = '=1'
    with pytest.warns(UserWarning, match='formula'):
        dataset.save(tmp_path / 'out.csv')
    dataset[0].labels = ['x']
    with pytest.raises(FormatError, match='Join the items'):
        dataset.save(tmp_path / 'out.csv')


@pytest.mark.parametrize('quoting', [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_two_ranks_add_a_column_to_several_files(quoting, tmp_path, mode):
    texts = [[f'text {n},\nand more'] for n in range(9)]
    paths = [write(tmp_path / f'{n}.csv', spelled([['text'], *texts[n : n + 5]], quoting=quoting)) for n in (0, 5)]
    transform = CSV({'text': RawField('texts'), 'score': Field('score', use_vocab=False)})
    transform.eval()
    dataset = Dataset(transform, paths, **mode)

    def predict(rank):
        with dataset.build(2, rank=rank, world_size=2).writer(tmp_path / 'out.csv') as writer:
            for batch in dataset.loader:
                batch.score = batch.indices / 2
                writer.write(batch)

    assert [Child(predict, rank).result() for rank in (0, 1)] == [None, None]
    expected = [['text', 'score'], *([*text, str(n / 2)] for n, text in enumerate(texts))]
    assert (tmp_path / 'out.csv').read_bytes() == spelled(expected, quoting=quoting).encode()


def test_rows_that_are_given_in_python():
    assert rows_in(Dataset(reader(), [{'text': 'a,\nb', 'label': 1, 'id': 7}, ('c', 'd')])) == [
        ['a,\nb', '1'],
        ['c', 'd'],
    ]
    assert Dataset(CSV({'text': RawField('texts')}), ['Owls hunt', 'It rains']).texts == ['Owls hunt', 'It rains']
    for data in ([['a', 'b']], [''], [{'text': '\ud800'}]):
        with pytest.raises(FormatError, match='<sentences>:1: '):
            Dataset(reader(), data)


def test_the_command_line_reads_it(tmp_path, capsys):
    path = str(write(tmp_path / 'x.csv', CLEAN))
    assert main(['stats', path, '--format', 'csv', '--json']) == 0
    assert json.loads(capsys.readouterr().out)['words'] == 9
    assert main(['check', path, '--format', 'csv']) == 0
    assert main(['check', str(write(tmp_path / 'y.csv', CLEAN + 'a,b,c')), '--format', 'csv']) == 1
    assert 'y.csv:6: expected 2' in capsys.readouterr().out


def test_a_file_of_faulty_rows_alone_is_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr('bucketdata.formats.csv.format.MAX_FAULTS_PER_CHUNK', 5)
    with pytest.raises(FormatError, match='x.csv:2: expected 2 .*faulty rows follow'):
        Dataset(reader(), write(tmp_path / 'x.csv', 'text,label\n' + 'a\n' * 9), on_error='skip')
    assert len(Dataset(reader(), write(tmp_path / 'x.csv', 'text,label\na,b\n' + 'a\n' * 9), on_error='skip')) == 1


def test_copies_are_saved_with_their_header(tmp_path):
    transform = reader()
    transform.eval()
    copies = Dataset(transform, Dataset(transform, write(tmp_path / 'x.csv', 'Title\nid,text\n1,"a\r\nb"\n2,c\n')))
    assert saved_bytes(copies, tmp_path) == b'id,text\n1,"a\r\nb"\n2,c\n'
    copies[1].labels = 'x'
    assert saved_bytes(copies, tmp_path) == b'id,text,label\n1,"a\r\nb",\n2,c,x\n'


def test_a_file_of_one_column_keeps_its_rows_and_gains_the_usual_separator(tmp_path):
    transform = CSV({'text': RawField('texts'), 'a': RawField('a'), 'b': RawField('b')}, targets=['a', 'b'])
    transform.eval()
    for name, sep in (('x.csv', ','), ('x.tsv', '\t')):
        pd.DataFrame({'text': ['x, y', '', 'z']}).to_csv(tmp_path / name, sep=sep, index=False)
        dataset = Dataset(transform, tmp_path / name)
        dataset[2].b = 'P'
        dataset.save(tmp_path / name)
        written = pd.read_csv(tmp_path / name, sep=sep, keep_default_na=False).to_dict('list')
        assert written == {'text': ['x, y', '', 'z'], 'a': [''] * 3, 'b': ['', '', 'P']}
    with pytest.raises(FormatError, match='in quotes.*sep='):
        Dataset(transform, write(tmp_path / 'x.csv', 'text\nx, y\n'))
    for name in ('out.jsonl', 'out.xlsx', 'out.tsv'):
        with pytest.raises(ValueError, match='its own format'):
            Dataset(transform, ['x']).save(tmp_path / name)


def test_a_class_with_a_sign_is_written_as_its_column_has_it(tmp_path):
    dataset = Dataset(reader(), [('a', '+ve'), ('b', '-ve'), ('c', '=ve')])
    dataset[0].labels = '-ve'
    dataset[1].labels = '=ve'
    with pytest.warns(UserWarning, match='removeprefix'):
        assert saved_bytes(dataset, tmp_path) == b"text,label\na,-ve\nb,'=ve\nc,=ve\n"


def test_cells_that_spell_lists_are_not_taken_for_strings_in_silence(caplog):
    Dataset(CSV({'a': Field('a', use_vocab=False), 'b': LabelField('b', fn=json.loads)}), [([1, 2], ['x'])])
    assert not caplog.text
    Dataset(CSV({'a': None, 'b': LabelField('b')}), [([1, 2], ['x'])])
    assert "the cells of 'b' look like lists" in caplog.text


def test_an_unlabelled_file_need_not_have_what_only_a_target_reads(tmp_path):
    transform = CSV({'text': RawField('texts'), 'a': Derived(RawField('x'), max, reads=['b'])})
    path = write(tmp_path / 'x.csv', 'text\nOwls\n')
    with pytest.raises(FormatError, match='transform.eval'):
        Dataset(transform, path).build(9)
    transform.eval()
    assert list(next(iter(Dataset(transform, path).build(9).loader))) == [['Owls']]


@pytest.mark.parametrize('kind', [CSV, JSONLines])
@pytest.mark.parametrize('keys', [('text', 'topic'), ('label', 'text'), ('text', 'label', 'topic')])
def test_a_copy_never_takes_one_column_for_another(kind, keys):
    source = Dataset(kind(dict.fromkeys(('text', 'label'))), [{'text': 'Dull', 'label': 'bad', 'topic': 'film'}])
    with pytest.raises(ValueError, match='read their file with it'):
        Dataset(kind({key: RawField(key) for key in keys}), source)
    assert Dataset(kind({'text': RawField('a'), 'label': RawField('b')}), source).b == ['bad']
