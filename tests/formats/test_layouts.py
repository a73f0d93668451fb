"""Headers, separators, comments and sentence breaks of token-a-line files."""

import csv
import io
import random
import re

import pytest

from bucketdata import Columns, CoNLL, Dataset, Field, FormatError, RawField, per_token
from bucketdata.cli.main import main
from tests.helpers import saved_bytes, write

CLEAN = [(('Owls', ',', 'hunt'), ('B', 'O', 'O')), (('Rain',), ('O',))]
SHEET = 'Sentence #,Word,Tag\n1,Owls,B\n,",",O\n,hunt,O\n2,Rain,O\n'


def tagger(word=0, tag=-1):
    return Columns({word: RawField('words'), tag: RawField('tags')})


def pairs_of(dataset):
    return [(sentence.words, sentence.tags) for sentence in dataset]


@pytest.mark.parametrize(
    ('name', 'text', 'options'),
    [
        ('x.tsv', 'TOKEN\tTAG\nOwls\tB\n,\tO\nhunt\tO\n\nRain\tO\n', {'header': True}),
        ('x.tsv', 'A title\n\nTOKEN\tTAG\n\nOwls\tB\n,\tO\nhunt\tO\nTOKEN\tTAG\nRain\tO', {'header': True}),
        ('x.csv', 'Owls,B\n",",O\nhunt,O\n,\nRain,O\n', {}),
        ('x.CSV', 'Owls;B;;\n,;O;;\nhunt;O;;\n;;;\n;;;\nRain;O;;\n', {}),
        ('x.csv', 'A title,\n"Word","Tag"\n"Owls","B"\n",","O"\n"hunt","O"\n\n"Rain","O"\n', {'header': True}),
        ('x.csv', 'Owls\tB\n,\tO\nhunt\tO\n\nRain\tO\n', {}),
        ('x', 'Owls¦B\n,¦O\nhunt¦O\n\nRain¦O\n', {'sep': '¦'}),
        ('x', '% one\tX\nOwls\tB\n,\tO\n%\nhunt\tO\n\nRain\tO\n', {'comments': '% '}),
        ('x', 'DOC 1\nOwls B\n, O\nhunt O\n\ndoc 2 of 2\nRain O\n', {'comments': re.compile(r'doc \d', re.I)}),
        ('x', '#begin document (a)\nOwls B\n, O\nhunt O\n\n#end document\n#begin document (b)\nRain O\n', {}),
        ('x', 'Owls B\n, O\nhunt O\nRain O\n', {'split_at': 3}),
    ],
)
@pytest.mark.parametrize('saved_on_windows', [False, True])
def test_a_layout_gives_the_clean_result_and_comes_back(name, text, options, saved_on_windows, mode, tmp_path, caplog):
    data = ('\ufeff' + text.replace('\n', '\r\n') if saved_on_windows else text).encode()
    for _ in range(2):
        dataset = Dataset(tagger(), write(tmp_path / name, data), **options, **mode)
        assert pairs_of(dataset) == CLEAN and not caplog.text
    for sentence in dataset:
        sentence.words, sentence.tags = list(sentence.words), list(sentence.tags)
    assert saved_bytes(dataset, tmp_path) == data
    dataset[1].tags = ['I']
    dataset.select([1, 0]).save(tmp_path / f'view-{name}')
    assert pairs_of(Dataset(tagger(), tmp_path / f'view-{name}', **options)) == [(('Rain',), ('I',)), CLEAN[0]]


@pytest.mark.parametrize(
    ('text', 'remedy', 'options'),
    [
        ('# id a\tlang=en\nOwls _ _ B\n# _ _ O\n', "comments='# id '", {'comments': '# id '}),
        ('## a\tOwls #\nOwls\tB\n#\tO\n', "comments='## '", {'comments': '## '}),
        ('## About\n## a\tOwls #\nOwls\tB\n#\tO\n', "comments='## '", {'comments': '## '}),
        ('TOKEN\tNE-COARSE\nOwls\tB\n#\tO\n', 'header=True', {'header': True}),
        ('A title\nTOKEN\tTAG\nOwls\tB\n#\tO\n', 'header=True', {'header': True}),
        ('Owls|B\n#|O\nend|O\n', "sep='|'", {'sep': '|', 'split_at': 2}),
    ],
)
def test_without_its_option_a_file_is_named_and_the_remedy_works(text, remedy, options, mode, tmp_path, caplog, capsys):
    path = write(tmp_path / 'x.conll', text)
    for _ in range(2):
        caplog.clear()
        try:
            message = Dataset(tagger(), path, **mode) and caplog.text
        except FormatError as error:
            message = str(error)
        assert 'x.conll:1: ' in message and remedy in message
    assert main(['check', str(path)]) == 1 and remedy in capsys.readouterr().out
    caplog.clear()
    assert pairs_of(Dataset(tagger(), path, **options, **mode))[0] == (('Owls', '#'), ('B', 'O')) and not caplog.text
    assert main(['check', str(path), *(f'--option={name}={value!r}' for name, value in options.items())]) == 0


def test_a_header_in_any_language_is_noticed_and_the_warning_can_be_declined(tmp_path, caplog):
    path = write(tmp_path / 'x', 'Wort\tEtikett\n' + 'Eulen\tB\njagen\tO\n\n' * 60)
    assert Dataset(tagger(), path, header=False)[0].words[0] == 'Wort' and not caplog.text
    Dataset(tagger(), path)
    assert 'header=True' in caplog.text
    Dataset(tagger(), write(path, 'Eulen\tO\njagen\tO\n'), header=True)
    assert 'looks like a token' in caplog.text


@pytest.mark.parametrize(
    'text',
    [
        SHEET,
        SHEET.replace(',', ';').replace('";"', ','),
        SHEET.replace('\n,', '\n1,'),
        SHEET.replace('\n', '\n,,\n'),
        'Owls, 2024\nSource: a survey\n\n' + SHEET.replace('Word,Tag', ' WORD,tag'),
    ],
)
def test_an_id_column_tells_sentences_and_keys_may_be_names(text, mode, tmp_path, caplog):
    path = write(tmp_path / 'x.csv', text)
    dataset = Dataset(tagger('Word', 'Tag'), path, sentence_by='Sentence #', **mode)
    assert pairs_of(dataset) == CLEAN and not caplog.text and saved_bytes(dataset, tmp_path) == text.encode()
    both = Dataset(dataset.transform, [path, path], sentence_by=0, **mode)
    both.save(tmp_path / 'both.csv')
    assert pairs_of(Dataset(dataset.transform, tmp_path / 'both.csv', sentence_by=0)) == CLEAN * 2
    with pytest.raises(ValueError, match="have the id '2'"):
        both.select([1, 3]).save(tmp_path / 'out')
    Dataset(dataset.transform, path)
    assert 'sentence_by=' in caplog.text


def test_a_wrong_name_or_header_is_an_error(tmp_path):
    path = write(tmp_path / 'x.csv', SHEET)
    with pytest.raises(FormatError, match="x.csv:1: .*'Token'.*'Word'"):
        Dataset(tagger('Token', 'Tag'), path)
    with pytest.raises(FormatError, match="sep=','"):
        Dataset(tagger('Word', 'Tag'), write(tmp_path / 'x', 'Word,Tag\na,O\n'))
    with pytest.raises(FormatError, match='has 2 column.*most lines have 3'):
        Dataset(tagger(), write(path, 'Word,Tag\na,N,O\nb,N,O\n'), header=True)
    with pytest.raises(FormatError, match='x.csv:2: a quote is left open'):
        Dataset(tagger(), write(path, 'a,O\n",O\nb,O\n'))
    for bad in ({'header': False}, {'sep': '::'}, {'split_at': 0}, {'comments': ['#']}, {'sentence_by': 7}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            Dataset(tagger('Word', 'Tag'), write(path, SHEET), **bad)
    with pytest.warns(UserWarning, match='CoNLL has no option header='):
        Dataset(CoNLL(), [['a']], header=True)


def test_a_predicted_column_joins_the_header(tmp_path, mode):
    transform = tagger('Word', 'Tag')
    transform.eval()
    path = write(tmp_path / 'x.csv', 'Id,Word\r\n1,a\r\n2,b\r\n')
    dataset = Dataset(transform, path, sentence_by='id', **mode)
    dataset[0].tags = ['"B,']
    assert saved_bytes(dataset, tmp_path) == b'Id,Word,Tag\r\n1,a,"""B,"\r\n2,b,_\r\n'
    assert saved_bytes(Dataset(transform, [['a', ' ']]), tmp_path) == b'Word\tTag\na\t_\n \t_\n\n'


@pytest.mark.parametrize('seed', range(12))
def test_spreadsheets_agree_with_the_csv_module_at_any_chunk_size(seed, mode, tmp_path, chunk_bytes):
    def cells(length):
        return tuple(''.join(rng.choices('aé,;"=', k=rng.randint(1, 3))) for _ in range(length))

    def read(path):
        return [tuple(row[1:]) for row in csv.reader(io.StringIO(path.read_text()), delimiter=sep)][1:]

    rng, text = random.Random(seed), io.StringIO()
    sentences = [(cells(length), cells(length)) for length in rng.choices(range(1, 8), k=40)]
    sep, repeats, limit = rng.choice(',;'), rng.random() < 0.5, rng.choice([3, 99])
    writer = csv.writer(text, delimiter=sep, quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    writer.writerow(['id', 'word', 'tag'])
    for number, sentence in enumerate(sentences):
        writer.writerows(
            [number if repeats or not n else '', *row] for n, row in enumerate(zip(*sentence, strict=True))
        )
    chunk_bytes(rng.choice([40, 300, 9999]))
    path = write(tmp_path / 'x.csv', text.getvalue())
    dataset = Dataset(tagger('word', 'tag'), path, sentence_by='id', split_at=limit, **mode)
    cut = [(w[n : n + limit], t[n : n + limit]) for w, t in sentences for n in range(0, len(w), limit)]
    assert pairs_of(dataset) == cut
    for sentence in dataset:
        sentence.tags = cells(len(sentence.words))
    dataset.save(tmp_path / 'out')
    assert read(tmp_path / 'out') == [row for pair in pairs_of(dataset) for row in zip(*pair, strict=True)]


def test_a_space_is_a_token_unless_the_lines_are_indented(tmp_path, mode):
    dataset = Dataset(tagger(), write(tmp_path / 'x', '東 B\n  O\n京 O\n'), **mode)
    dataset[0].words, dataset[0].tags = dataset[0].words, ['B', 'I', 'I']
    assert (dataset[0].words, saved_bytes(dataset, tmp_path).decode()) == (('東', ' ', '京'), '東 B\n  I\n京 I\n')
    with pytest.raises(FormatError, match='x:2: expected 2'):
        Dataset(tagger(), write(tmp_path / 'x', '  a B\n  b\n  c O\n'))


@pytest.mark.parametrize('limit', [None, 1000])
def test_a_file_without_breaks_is_refused_with_the_option_that_reads_it(limit, tmp_path, chunk_bytes, monkeypatch):
    if limit:
        chunk_bytes(500_000)
        monkeypatch.setattr('bucketdata.sources.cutting.MAX_SENTENCE_BYTES', limit * 50)
    path = write(tmp_path / 'x', 'a O\n' * 200_001)
    with pytest.raises(FormatError, match='x:1: .*split_at='):
        Dataset(tagger(), path)
    assert list(map(len, Dataset(tagger(), path, split_at=500).words)) == [500] * 400 + [1]


def test_empty_and_padded_cells_are_reported_where_a_field_takes_them(tmp_path, mode, caplog):
    path = write(tmp_path / 'x.tsv', 'a\t\tO\n\tN\tO\n\nc\tN\t O\n')
    Dataset(tagger(), path, **mode)
    assert re.findall(r'x.tsv:(\d): column (\d)', caplog.text) == [('2', '0'), ('4', '2')]
    caplog.clear()
    Dataset(Columns({2: Field('tags', fn=per_token(str.strip))}), path, **mode)
    assert not caplog.text
    Dataset(CoNLL(FORM=RawField('words')), write(path, '#\n1\t' + '\t_' * 8), **mode)
    assert 'x.tsv:2: column FORM has an empty cell' in caplog.text


def test_quotes_that_are_not_removed_are_reported(tmp_path, caplog):
    for text in ('"a"\t"O"\n"b"\t"O"\n', 'a\tO\n""""\tO\n'):
        caplog.clear()
        Dataset(tagger(), write(tmp_path / 'x.tsv', text))
        assert 'the quotes in' in caplog.text


def test_an_empty_sheet_is_an_empty_dataset(tmp_path, mode):
    assert len(Dataset(tagger('Word', 'Tag'), write(tmp_path / 'x.csv', ''), sentence_by='Id', **mode)) == 0


@pytest.mark.parametrize('first', ['Paris\tB-LOC', 'Oh\tINTJ'])
def test_a_rare_first_label_is_no_header(first, tmp_path, caplog):
    Dataset(tagger(), write(tmp_path / 'x', f'{first}\n' + 'a\tO\n\n' * 400))
    assert not caplog.text
    Dataset(tagger(), write(tmp_path / 'x', f'{first}\n' + 'a\tO\n\n' * 400 + f'Re{first}\n'), header=True)
    assert 'looks like a token' in caplog.text


def test_a_sheet_that_spaces_would_split_too_is_reported(tmp_path, caplog):
    path = write(tmp_path / 'x.csv', 'Hund N;SG\nlief V;SG\n')
    assert Dataset(tagger(), path, sep=' ').words == [('Hund', 'lief')] and not caplog.text
    Dataset(tagger(), path)
    assert "sep=' '" in caplog.text


def test_ids_that_would_merge_are_refused_before_the_pass(tmp_path):
    path = write(tmp_path / 'x.csv', '1,a,O\nNA,b,O\n')
    dataset = Dataset(tagger(1), [path, path], sentence_by=0).build(9)
    assert dataset.words == [('a', 'b')] * 2
    with pytest.raises(ValueError, match='Write each file alone'):
        dataset.writer(tmp_path / 'out').__enter__()
