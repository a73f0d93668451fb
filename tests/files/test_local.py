"""Paths, compression, encodings and open files."""

import bz2
import gzip
import io
import lzma
import os
import tempfile
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bucketdata import Arrow, Columns, CoNLL, Dataset, Embedding, FormatError, RawField
from tests.helpers import conll, reference, saved_bytes, write

TEXT = conll('é b', 'c')
WORDS = [('é', 'b'), ('c',)]


def words_of(data, **options):
    return list(Dataset(CoNLL(FORM=RawField('words')), data, **options).words)


@pytest.mark.parametrize('name', ['x', 'x.gz', 'x.BZ2', 'x.zst'])
@pytest.mark.parametrize('compress', [bytes, gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_told_from_the_content_and_not_the_name(tmp_path, name, compress):
    assert words_of(write(tmp_path / name, compress(TEXT.encode()))) == WORDS


def test_zstandard_is_written_and_read_and_truncation_is_an_error(tmp_path, mode):
    data = saved_bytes(reference(write(tmp_path / 'x', TEXT)), tmp_path, 'x.conllu.zst')
    assert pa.decompress(data, len(TEXT.encode()), 'zstd', asbytes=True) == TEXT.encode()
    assert words_of(tmp_path / 'x.conllu.zst', **mode) == WORDS
    with pytest.raises(FormatError, match='archive is truncated'):
        words_of(write(tmp_path / 'cut.zst', data[:-5]), **mode)


def test_a_word_that_starts_like_bzip2_is_a_word(tmp_path):
    assert Dataset(Columns({0: RawField('words')}), write(tmp_path / 'x', 'BZh9 O\nis O\n')).words == [('BZh9', 'is')]


@pytest.mark.parametrize('encoding', ['utf-8', 'utf-16-le', 'utf-16-be', 'utf-32-le', 'utf-32-be'])
def test_a_byte_order_mark_decides_the_encoding_and_is_written_back(tmp_path, mode, encoding):
    path = write(tmp_path / 'x', f'\ufeff{TEXT}'.encode(encoding))
    assert words_of(path, encoding='latin-1', **mode) == WORDS
    assert saved_bytes(reference(path, **mode), tmp_path) == path.read_bytes()


def test_a_glob_goes_through_linked_folders_and_a_pipe_is_read(tmp_path):
    (tmp_path / 'real').mkdir(), (tmp_path / 'all').mkdir()
    write(tmp_path / 'real/x[1].conllu', TEXT)
    (tmp_path / 'all/linked').symlink_to(tmp_path / 'real')
    assert words_of(f'{tmp_path}/all/*/*.conllu') == words_of(f'file://{tmp_path}/real/x[1].conllu') == WORDS
    os.mkfifo(tmp_path / 'pipe')
    threading.Thread(target=write, args=(tmp_path / 'pipe', TEXT), daemon=True).start()
    assert words_of(tmp_path / 'pipe') == WORDS


def test_names_of_files_that_do_not_exist_are_noticed(caplog):
    assert words_of(['She', 'left', '.']) == [('She', 'left', '.')] and not caplog.text
    assert len(words_of(['data/train.conlu', 'data/dev.conlu'])) == 1
    assert 'no such files exist' in caplog.text
    assert words_of(['http://example.invalid/a']) == [('http://example.invalid/a',)]


def test_open_files_are_read_from_where_they_stand_and_left_open(tmp_path, mode):
    packed = write(tmp_path / 'x.conllu.gz', gzip.compress(TEXT.encode()))
    skipped = io.BytesIO(b'junk' + TEXT.encode())
    skipped.read(4)
    with open(packed, 'rb') as raw, gzip.open(packed, 'rt', encoding='utf-8') as text:
        for file in (raw, text, skipped, io.StringIO(TEXT)):
            assert (words_of(file, **mode), file.closed) == (WORDS, False)
    assert words_of([io.StringIO(TEXT), packed], **mode) == WORDS * 2
    assert words_of(io.StringIO('a-b\nc\n'), tokenizer=lambda line: line.split('-'), **mode) == [('a', 'b'), ('c',)]
    with pytest.raises(ValueError, match="mode 'rb'"):
        words_of(io.StringIO(TEXT), encoding='latin-1', **mode)
    with pytest.raises(FormatError, match='<file>:1:'):
        words_of(io.StringIO('nonsense'), **mode)
    assert Embedding(io.BytesIO(gzip.compress(b'a 1 2\n'))).vectors.tolist() == [[1, 2]]


def test_open_files_are_written_only_once_all_is_well(tmp_path, mode):
    data = reference(write(tmp_path / 'x', f'\ufeff{TEXT}'.encode('utf-16-le')), **mode).build(9)
    binary, text = io.BytesIO(), io.StringIO()
    data.save(binary), data.save(text)
    assert (binary.getvalue(), text.getvalue()) == ((tmp_path / 'x').read_bytes(), TEXT)
    with tempfile.NamedTemporaryFile('w+', encoding='utf-8') as file, data.writer(file) as writer:
        for batch in data.loader:
            batch.tags = [['Z'] * len(sentence.words) for sentence in batch.sentences]
            writer.write(batch)
    with gzip.open(tmp_path / 'out.gz', 'wt', encoding='utf-8') as file:
        reference(io.StringIO(TEXT)).save(file)
    assert gzip.decompress((tmp_path / 'out.gz').read_bytes()) == TEXT.encode()

    data, failed = reference(tmp_path / 'x', **mode), io.BytesIO()
    data[1].tags = ['a\tb']
    with pytest.raises(FormatError):
        data.save(failed)
    assert failed.getvalue() == b''
    with pytest.raises(ValueError, match='2 ranks cannot'), data.build(9, rank=0, world_size=2).writer(failed):
        pass


def test_a_table_is_read_from_and_written_to_an_open_file(mode):
    source, out = io.BytesIO(), io.BytesIO()
    pq.write_table(pa.table({'tokens': [['a']]}), source)
    source.seek(0)
    data = Dataset(Arrow({'tokens': RawField('words')}), source, **mode)
    data[0].words = ['b']
    data.save(out)
    assert Dataset(data.transform, io.BytesIO(out.getvalue())).words == [('b',)]
    with pytest.raises(ValueError, match="mode 'wb'"):
        data.save(io.StringIO())


def test_a_file_url_is_decoded_and_an_empty_source_is_reported(tmp_path, caplog):
    path = tmp_path / 'a é.conllu'
    reference(io.StringIO(TEXT)).save(path.as_uri())
    assert words_of(path) == words_of(path.as_uri()) == WORDS and not caplog.text
    assert words_of(io.BytesIO()) == [] and 'holds no sentences' in caplog.text


def test_an_open_output_is_tried_before_any_work(tmp_path):
    data = reference(path := write(tmp_path / 'x', TEXT)).build(99)
    with open(path) as reading, pytest.raises(ValueError, match="mode 'wb'"):
        data.writer(reading)
    with tempfile.SpooledTemporaryFile(mode='w+') as text:
        data.save(text)
        text.seek(0)
        assert text.read() == TEXT


def test_a_list_of_folders_is_read_and_their_links_are_followed_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ('train', 'dev', 'elsewhere'):
        (tmp_path / name).mkdir()
        write(tmp_path / name / 'a.conllu', conll(name))
    (tmp_path / 'train/link').symlink_to(tmp_path / 'elsewhere')
    (tmp_path / 'elsewhere/back').symlink_to(tmp_path / 'train')
    assert Dataset(CoNLL(FORM=RawField('words')), ['./train', 'dev/']).words == [('train',), ('elsewhere',), ('dev',)]


def test_a_glob_at_a_url_matches_a_name_that_ends_where_its_star_stands():
    for name in ('train', 'train2', '.train'):
        Dataset(CoNLL(FORM=RawField('words')), [[name]]).save(f'memory://star/{name}.conllu')
    for pattern in ('train*', '*'):
        assert Dataset(CoNLL(FORM=RawField('words')), f'memory://star/{pattern}').words == [('train',), ('train2',)]
