import pytest

from bucketdata import Columns, CoNLL, Dataset, FormatError, RawField
from tests.helpers import saved_bytes, write


def tagger():
    return Columns({0: RawField('words'), -1: RawField('tags')})


def read(tmp_path, text, **options):
    return [(s.words, s.tags) for s in Dataset(tagger(), write(tmp_path / 'x.conll', text), **options)]


@pytest.mark.parametrize('sep', ['\t', ' ', '   '])
def test_docstart_is_a_boundary_and_a_hash_starts_a_token(tmp_path, mode, sep):
    text = '-DOCSTART- -X- O\n#tag N O\n# N B\n-DOCSTART-\n\n# sent_id = 2\nb N I \r\n'.replace(' N ', f'{sep}N{sep}')
    assert read(tmp_path, text, **mode) == [(('#tag', '#'), ('O', 'B')), (('b',), ('I',))]


def test_spaces_stay_in_tab_separated_tokens(tmp_path):
    assert read(tmp_path, '# a comment\nNew York\tLOC\n\u00a0\tO\n') == [(('New York', '\u00a0'), ('LOC', 'O'))]


def test_an_ambiguous_comment_needs_the_option(tmp_path):
    text = '#doc1\na\tO\n#b\tO\n'
    with pytest.raises(FormatError, match='x.conll:1:.*comments=True'):
        read(tmp_path, text)
    assert read(tmp_path, text, comments=True) == [(('a',), ('O',))]


def test_the_odd_line_is_the_one_named(tmp_path):
    with pytest.raises(FormatError, match='x.conll:1: expected 2 space-separated columns, found 3'):
        read(tmp_path, 'New York LOC\nis O\nbig O')


def test_predictions_change_one_cell_or_add_the_missing_column(tmp_path):
    dataset = Dataset(tagger(), write(tmp_path / 'x', 'a  N   O\r\n# N O\r\n'))
    dataset[0].tags = ['B-X', 'O']
    assert saved_bytes(dataset, tmp_path) == b'a  N   B-X\r\n# N O\r\n'
    dataset[0].tags = ['B X', 'O']
    with pytest.raises(FormatError, match='separator'):
        dataset.save(tmp_path / 'out')

    with pytest.raises(FormatError, match=r'transform.eval\(\)'):
        Dataset(tagger(), write(tmp_path / 'y', 'a\n')).build(9)
    for data, expected in ((write(tmp_path / 'y', 'a\nb\n'), b'a B\nb I\n'), ([['a', 'b']], b'a\tB\nb\tI\n\n')):
        dataset = Dataset(tagger(), data)
        dataset.transform.eval()
        (batch,) = dataset.build(9).loader
        batch.tags = [['B', 'I']]
        assert (batch.names, saved_bytes(dataset, tmp_path)) == (['words'], expected)


def test_cells_given_in_python_go_to_the_keys_in_order():
    sentence = Dataset(Columns({1: RawField('words'), 3: RawField('tags')}), [[('a', 'X'), 'b']])[0]
    assert (sentence.words, str(sentence)) == (('a', 'b'), '_\ta\t_\tX\n_\tb\t_\t_\n')


def test_files_with_other_columns_are_not_written_as_one(tmp_path):
    dataset = Dataset(tagger(), [write(tmp_path / 'a', 'a O\n'), write(tmp_path / 'b', 'b\tN\tO\n')])
    assert dataset.tags == [('O',), ('O',)]
    with pytest.raises(FormatError, match='different columns'):
        dataset.save(tmp_path / 'out')


def test_negative_keys_stay_apart_in_a_file_that_lacks_the_targets(tmp_path):
    fields = {key: RawField(name) for key, name in zip((0, 1, -2, -1), ('w', 'pos', 'chunk', 'ner'), strict=True)}
    transform = Columns(fields, targets=[-2, -1])
    transform.eval()
    data = Dataset(transform, write(tmp_path / 'a.conll', 'Oslo NNP\n'))
    data[0].chunk, data[0].ner = ['B-NP'], ['B-LOC']
    assert saved_bytes(data, tmp_path) == b'Oslo NNP B-NP B-LOC\n'


def test_a_header_of_numbers_does_not_move_the_columns(tmp_path):
    path = write(tmp_path / 'a.csv', ',0,1\n0,Owls,N\n1,hunt,V\n')
    data = Dataset(Columns({1: RawField('words'), 2: RawField('tags')}), path, header=True)
    assert (data.words, data.tags) == ([('Owls', 'hunt')], [('N', 'V')])


@pytest.mark.parametrize(
    ('name', 'keys', 'text', 'words', 'tagged'),
    [
        ('a.csv', ['Word', 'Tag'], 'Word\nHi\n","\n#\n', ('Hi', ',', '#'), 'Word,Tag\nHi,O\n",",O\n#,O\n'),
        ('a.conll', [0, -1], 'I\n#\nx\n', ('I', '#', 'x'), 'I O\n# O\nx O\n'),
    ],
)
def test_a_file_of_words_alone_gains_its_tags(name, keys, text, words, tagged, tmp_path):
    transform = Columns(dict(zip(keys, [RawField('words'), RawField('tags')], strict=True)))
    transform.eval()
    data = Dataset(transform, write(tmp_path / name, text))
    data[0].tags = ['O'] * 3
    assert saved_bytes(data, tmp_path, f'out-{name}').decode() == tagged
    assert data.words == Dataset(transform, tmp_path / f'out-{name}').words == [words]


def test_a_token_with_a_space_among_lone_words_names_a_remedy_that_works(tmp_path):
    path, transform = write(tmp_path / 'a.conll', 'Hà Nội\nđẹp\nquá\n'), Columns({0: RawField('words')})
    with pytest.raises(FormatError, match=r"pass sep='\\t'"):
        Dataset(transform, path)
    assert Dataset(transform, path, sep='\t').words == [('Hà Nội', 'đẹp', 'quá')]


def test_whole_sentences_in_place_of_tokens_are_reported(caplog):
    Dataset(Columns({0: RawField('words')}), ['Hà Nội', 'đẹp'])
    assert not caplog.text
    Dataset(CoNLL(FORM=RawField('words')), ['I love Paris', 'Dogs bark'])
    assert 'one sentence whose tokens hold spaces' in caplog.text
