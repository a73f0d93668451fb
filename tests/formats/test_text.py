"""A sentence to a line: `Text`, and plain text for `CoNLL` and `Tree`."""

import gzip

import pytest

from bucketdata import CoNLL, Dataset, Field, FormatError, RawField, Text, Tree
from tests.helpers import epoch, saved_bytes, with_vocabs, write

GERMAN, ENGLISH = 'Eulen jagen\n\nes  regnet\tnun\n', 'owls hunt mice\n\nrain\n'


def translator():
    return Text({'de': Field('source', pad='<pad>'), 'en': Field('target', pad='<pad>')})


@pytest.fixture
def paths(tmp_path):
    return {'de': write(tmp_path / 'x.de', GERMAN), 'en': write(tmp_path / 'x.en', ENGLISH)}


def test_one_file_comes_back_as_it_was(tmp_path, mode):
    text = '\ufeff a\u00a0b  c\t#\r\n\r\n \r\nd\r\n'
    dataset = Dataset(Text({'text': RawField('words')}), write(tmp_path / 'x', text), **mode)
    assert [(s.line, s.words) for s in dataset] == [(1, ('a\u00a0b', 'c', '#')), (4, ('d',))]
    dataset[0].words, dataset[1].words = dataset[0].words, ['e', 'f']
    assert saved_bytes(dataset, tmp_path).decode() == text.replace('d', 'e f')
    for bad in ([], ['a b'], ['a\n'], [['a']], 7):
        dataset[1].words = bad
        with pytest.raises(FormatError, match='x:4: the assigned value'):
            dataset.save(tmp_path / 'out')


def test_aligned_files_take_the_columnar_path(paths, tmp_path, mode, monkeypatch, chunk_bytes):
    monkeypatch.setattr('bucketdata.building.numericalizer.SentenceJob', None)
    chunk_bytes(10)
    paths['en'] = write(tmp_path / 'x.en.gz', gzip.compress(f'\ufeff{ENGLISH}\n\n'.replace('\n', '\r\n').encode()))
    dataset = with_vocabs(Dataset(translator(), paths, **mode)).build(99)
    assert [(s.line, s.source, s.target) for s in dataset][1] == (3, ('es', 'regnet', 'nun'), ('rain',))
    assert epoch(dataset.loader) == [[[0, 1], 5, [[1, 3, 0], [2, 5, 4]], [[3, 1, 2], [4, 0, 0]]]]
    write(paths['en'], 'other\n\nwords\n')
    assert list(Dataset(translator(), paths, **mode).target) == [('other',), ('words',)]
    assert len(Dataset(translator(), {key: [path, path] for key, path in paths.items()}, **mode)) == 4


def test_files_out_of_step_are_errors(paths, mode):
    write(paths['en'], ENGLISH + 'more\nand more')
    with pytest.raises(FormatError, match=r'x.de has 3 and .*x.en has 5\.'):
        Dataset(translator(), paths, on_error='skip', **mode)
    write(paths['en'], 'owls\nstray\nrain\n')
    with pytest.raises(FormatError, match=":2: this line is empty in the file of 'de'.*on_error='skip'"):
        Dataset(translator(), paths, **mode)
    assert len(Dataset(translator(), paths, on_error='skip', **mode)) == 2
    for data in (paths['de'], {'en': paths['en']}, {**paths, 'fr': paths['en']}, {**paths, 'en': [paths['en']] * 2}):
        with pytest.raises(ValueError, match='key'):
            Dataset(translator(), data)


def test_translations_are_written_line_for_line(paths, tmp_path, mode):
    transform = translator()
    with_vocabs(Dataset(transform, paths))
    transform.eval()
    for data in (paths, {'de': paths['de']}, paths['de']):
        for rank in range(2):
            dataset = Dataset(transform, data, **mode).build(3, rank=rank, world_size=2)
            with dataset.writer(tmp_path / 'out') as writer:
                for batch in dataset.loader:
                    batch.target = [[] if s.line == 1 else ['it', 'rains'] for s in batch.sentences]
                    writer.write(batch)
        assert (tmp_path / 'out').read_text() == '\n\nit rains\n'


def test_a_view_is_saved_to_a_file_for_each_key(paths, tmp_path, mode):
    view, outputs = Dataset(translator(), paths, **mode).select([1, 0]), {key: tmp_path / key for key in paths}
    with pytest.raises(ValueError, match='a path for each'):
        view.save(tmp_path / 'out')
    view.save(outputs)
    assert [path.read_text() for path in outputs.values()] == [
        'es  regnet nun\nEulen jagen\n',
        'rain\nowls hunt mice\n',
    ]
    view[0].source = ['x']
    for bad in ({'en': tmp_path / 'out'}, {'fr': tmp_path / 'out'}, dict.fromkeys(paths, tmp_path / 'out')):
        with pytest.raises(ValueError, match='key'):
            view.save(bad)


def test_a_tokenizer_splits_lines_of_files_and_of_lists(paths, mode):
    def halves(line):
        return [line[:1], line.split()[-1]]

    assert Dataset(translator(), paths, tokenizer=halves, **mode)[0].target == ('o', 'mice')
    assert Dataset(translator(), ['a b', 'c d'], tokenizer=halves).source == [('a', 'b'), ('c', 'd')]
    assert Dataset(translator(), [{'de': 'a b', 'en': ['c']}]).target == [('c',)]
    with pytest.raises(FormatError, match='tokenizer=str.split'):
        Dataset(translator(), ['a b', 'c d'])
    with pytest.raises(FormatError, match='x.de:1: the tokenizer must give tokens without spaces'):
        Dataset(translator(), paths, tokenizer=lambda line: [line])


def test_trees_are_predicted_from_plain_text(tmp_path, mode):
    path, transform = write(tmp_path / 'x.txt', '(See 0)\u00a0\n\nHi!\n'), Tree(RawField('words'))
    for transform.root in ('TOP', 'ROOT'):
        dataset = Dataset(transform, path, traces=True, **mode)
        assert (dataset[1].line, str(dataset[1])) == (3, f'({transform.root} ( (_ Hi!)))')
    assert Dataset(transform, path, tokenizer=lambda line: line[-2:], **mode)[1].words == ('i', '!')
    assert Dataset(transform, ['a b', 'c'], tokenizer=str.split).words == [('a', 'b'), ('c',)]
    with pytest.raises(ValueError, match='tokenizer='):
        Dataset(transform, path, lang='en')
    assert list(Dataset(transform, write(path, '(S (N a))\n'), **mode).words) == [('a',)]


@pytest.mark.parametrize('make', [lambda words: CoNLL(FORM=words), lambda words: Text({'text': words}), Tree])
@pytest.mark.parametrize('text', ['a\tB\nb\tO\n', 'a B\nb O\n\nc O\n', '1 a _ X\n2 b _ X\n'])
def test_columns_that_are_read_as_plain_text_are_reported(make, text, tmp_path, mode, caplog):
    path = write(tmp_path / 'x.txt', text)
    Dataset(make(RawField('words')), path, tokenizer=str.split, **mode)
    assert not caplog.text
    Dataset(make(RawField('words')), path, **mode)
    assert 'x.txt:1: ' in caplog.text and 'Read it with Columns' in caplog.text


def test_a_fault_names_its_own_file_and_kept_references_are_reported(paths, tmp_path, caplog):
    dataset = with_vocabs(Dataset(translator(), paths, max_len=3)).build(9)
    with dataset.writer(tmp_path / 'out') as writer:
        for batch in dataset.loader:
            batch.target = [['x']]
            writer.write(batch)
    assert "1 sentence(s) that max_len left out keep the source's labels" in caplog.text
    for bad in (b'a\rb', b'\xf6'):
        write(paths['en'], b'a\n\n' + bad)
        with pytest.raises(FormatError, match='x.en:3: '):
            Dataset(translator(), paths)
        assert len(Dataset(translator(), paths, on_error='skip')) == 1
