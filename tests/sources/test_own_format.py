"""A third party's `Format` gets all that the built-in ones have."""

import gzip
import inspect
import json
import os
import pickle
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest

import bucketdata
from bucketdata import (
    Chunk,
    Dataset,
    Field,
    Format,
    FormatError,
    FormatTransform,
    Pipeline,
    RawField,
    TableFormat,
    TextColumn,
)
from bucketdata.sources.format import known_formats
from tests.helpers import epoch, saved_bytes, with_vocabs, write

TEXT = '% tagged\r\nShe/PRON  left/VERB\r\n\r\n1/2/NUM\r\nRain/NOUN fell/VERB'


class WordTag(Format):
    suffixes = ('.pos',)

    def __init__(self, sep='/'):
        self.sep = sep

    def parse(self, text):
        if text.startswith('%'):
            return None
        words, separators, tags = zip(*(token.rpartition(self.sep) for token in text.split()), strict=True)
        if not all(separators):
            raise ValueError('a token has no tag.')
        return {'word': words, 'tag': tags, 'pid': os.getpid()} if self.sep == '@' else {'word': words, 'tag': tags}

    def spell(self, cells):
        return ' '.join(f'{word}{self.sep}{tag}' for word, tag in zip(cells['word'], cells['tag'], strict=True))


def tagger(format=None):
    return FormatTransform(format or WordTag(), {'word': Field('words', pad='<pad>'), 'tag': Field('tags')})


@pytest.mark.parametrize('compress', [bytes, gzip.compress])
def test_it_is_chunked_served_and_written_back(tmp_path, mode, chunk_bytes, compress):
    chunk_bytes(5)
    data = with_vocabs(Dataset(tagger(), write(tmp_path / 'x.pos', compress(TEXT.encode())), **mode)).build(9)
    assert [(s.index, s.words) for s in data] == [(0, ('She', 'left')), (1, ('1/2',)), (2, ('Rain', 'fell'))]
    assert saved_bytes(data, tmp_path) == TEXT.encode()
    assert saved_bytes(data.select([2, 1]), tmp_path) == b'Rain/NOUN fell/VERB\r\n1/2/NUM\r\n'
    with data.writer(tmp_path / 'out') as writer:
        (batch,) = data.loader
        batch.sentences[1].tags = ['X']
        writer.write(batch)
    assert (tmp_path / 'out').read_bytes() == TEXT.replace('NUM', 'X').encode()
    assert str(pickle.loads(pickle.dumps(batch.sentences[1]))) == '1/2/X'


def test_faults_name_their_line_or_are_skipped(tmp_path, mode, chunk_bytes, caplog):
    chunk_bytes(5)
    path = write(tmp_path / 'x.pos', TEXT.replace('1/2/NUM', 'half').encode() + b'\n\xff/X')
    with pytest.raises(FormatError, match='x.pos:4: a token has no tag'):
        Dataset(tagger(), path, **mode)
    assert [s.index for s in Dataset(tagger(), path, on_error='skip', **mode)] == [0, 2]
    assert 'x.pos:6: found bytes that are not UTF-8' in caplog.text
    with pytest.raises(FormatError, match="x.pos:2: 'wrod' is missing"):
        Dataset(FormatTransform(WordTag(), {'wrod': RawField('w')}), write(path, TEXT), **mode).build(9)


@pytest.mark.parametrize('tags', [['A/B'], ['A B'], ['A\nb/B'], ['A', 'B'], 'A'])
def test_a_value_that_would_not_read_back_is_refused(tmp_path, tags):
    data = Dataset(tagger(), write(tmp_path / 'x.pos', TEXT))
    data[1].tags = tags
    with pytest.raises(FormatError, match='x.pos:4: the assigned value cannot be written'):
        data.save(tmp_path / 'out')


def test_the_cache_is_built_by_the_pool_and_follows_options_and_code(tmp_path, chunk_bytes):
    class Shouting(WordTag):
        name = 'WordTag'

        def parse(self, text):
            return super().parse(text.upper())

    def words(format):
        found = Dataset(tagger(format), path, cache=True, n_jobs=2)[0].words
        return found, len(list(tmp_path.glob('.bucketdata/text-*')))

    chunk_bytes(5)
    path = write(tmp_path / 'x.pos', 'a/b@c\n' * 20)
    assert [words(WordTag()), words(WordTag()), words(WordTag('@'))] == [(('a',), 1), (('a',), 1), (('a/b',), 2)]
    assert words(Shouting()) == (('A',), 3)
    assert (
        os.getpid() not in Dataset(FormatTransform(WordTag('@'), {'pid': RawField('p')}), path, cache=True, n_jobs=2).p
    )


def test_sentences_given_in_python_are_spelled():
    data = with_vocabs(Dataset(tagger(), [[('a', 'X')], {'word': ['b'], 'tag': ['Y']}]))
    assert list(map(str, data)) == ['a/X', 'b/Y']
    assert Pipeline(data, batch_size=9).transform([('b', '_')])[0].tolist() == [[2]]
    with pytest.raises(FormatError, match='<sentences>:1:'):
        Dataset(tagger(), [[('New York', 'X')]])


@dataclass(frozen=True)
class Paragraphs(Format):
    """A header names the one column, and a sentence is a paragraph with a token to a line."""

    boundary, gap, header = re.compile(rb'\n\r?\n'), 2, re.compile(rb'@.*\n\s*')
    column: str = ''

    def for_file(self, head):
        return replace(self, column=head.split()[0][1:].decode())

    def parse(self, text):
        return None if text.startswith('@') else {self.column: text.split('\n')}

    def spell(self, cells):
        return '\n'.join(cells[self.column])


def test_a_files_head_settles_options_for_all_its_chunks(tmp_path, mode, chunk_bytes):
    chunk_bytes(1)
    path = write(tmp_path / 'x', '@form\r\n\r\na\r\n\r\nb\r\nc\r\n')
    for _ in range(2):
        data = Dataset(FormatTransform(Paragraphs(), {'form': RawField('words')}), path, **mode)
        data[1].words = ['x', 'y']
        assert saved_bytes(data.select([1]), tmp_path) == b'@form\r\n\r\nx\r\ny\r\n\r\n'


class Letters(Format):
    """Parses a whole block with NumPy, and has a check of its own."""

    vectorised = True

    def parse_chunk(self, text, wanted):
        is_letter = np.frombuffer(text, np.uint8) != ord('\n')
        stops, letters = np.flatnonzero(~is_letter), np.flatnonzero(is_letter)
        lengths = np.diff(stops, prepend=-1) - 1
        columns = {'letter': TextColumn.of_slices(text, letters, letters + 1, lengths)}
        return Chunk(text, stops - lengths, stops, np.arange(len(stops)), lengths, columns, len(stops))

    def check(self, chunk, check):
        return ((row, 0, 'not a letter') for row in range(len(chunk)) if not chunk.sentence_text(row).isalpha())


def test_a_whole_block_can_be_parsed_and_checked_at_once(tmp_path, mode):
    path, transform = write(tmp_path / 'x', 'ab\n1\nb\n'), FormatTransform(Letters(), {'letter': Field('letters')})
    with pytest.raises(FormatError, match='x:2: not a letter'):
        with_vocabs(Dataset(transform, path, **mode))
    data = with_vocabs(Dataset(transform, path, on_error='skip', **mode))
    assert epoch(data.build(9).loader) == [[[0, 1], 3, [[0, 1], [1, 0]]]]


class OneArray(TableFormat):
    def cut(self, file):
        return (json.dumps(record).encode() for record in json.load(file))

    def parse_chunk(self, text, wanted):
        record, zero = json.loads(text), np.zeros(1, int)
        columns = {name: TextColumn.of_cells([cell]) for name, cell in record.items()}
        return Chunk(text, zero, zero, zero, np.array([len(record['w'])]), columns, 1)

    def write(self, file, suffix, chunks, order):
        records = [{**self.record(chunk, 0), **edits.get(0, {})} for chunk, edits in chunks]
        file.write(json.dumps(records if order is None else [records[row] for row in order]).encode())


def test_a_format_that_is_not_text_cuts_and_writes_its_own_files(tmp_path, mode):
    transform = FormatTransform(OneArray(), {'w': RawField('words')})
    data = Dataset(transform, write(tmp_path / 'x', '[{"w": ["a"]}, {"w": ["b"]}, {"w": ["c"]}]'), **mode)
    data[2].words = ['z']
    assert saved_bytes(data.select([2, 0]), tmp_path) == b'[{"w": ["z"]}, {"w": ["a"]}]'
    with pytest.raises(FormatError, match='bad:1:'):
        Dataset(transform, write(tmp_path / 'bad', '[{'), **mode)


def test_the_library_asks_of_built_in_formats_only_what_is_public():
    """Their other members are underscored."""
    public = {name for name in dir(bucketdata.TableFormat) if not name.startswith('_')}
    built_in = [
        kind for kind in known_formats() if kind.__module__.startswith('bucketdata') and kind is not TableFormat
    ]
    assert len(built_in) == 9
    for kind in built_in:
        methods = {name for name, _ in inspect.getmembers(kind, inspect.isfunction) if not name.startswith('_')}
        assert methods <= public, kind


class Blocks(Format):
    boundary = re.compile(rb'\n\n')

    def parse(self, text):
        return {'word': [line for line in text.split('\n') if not line.startswith('#')]}

    def spell(self, cells):
        return '\n'.join(cells['word'])


def test_a_format_that_would_merge_sentences_or_lose_text_is_refused(tmp_path):
    transform, path = FormatTransform(Blocks(), {'word': RawField('words')}), write(tmp_path / 'x', '#1\na\n\nb\n')
    data = Dataset(transform, path)
    for merging in (data.select([0, 1]), Dataset(transform, [path, path])):
        with pytest.raises(ValueError, match='Set gap'):
            merging.save(tmp_path / 'out')
    with pytest.raises(FormatError, match='Set gap'):
        Dataset(transform, [['a'], ['b']])
    data[0].words = ['c']
    with pytest.raises(FormatError, match='x:1: .* would be lost'):
        data.save(tmp_path / 'out')
    with pytest.raises(FormatError, match='x:1: .* misses the CRLF'):
        Dataset(transform, write(path, 'a\r\n\r\nb\r\n'))
    with pytest.raises(FormatError, match='x:1: found a carriage return'):
        Dataset(tagger(), write(path, 'a/X\rb/Y\r'))
    with pytest.raises(TypeError, match='re.compile'):
        type('Careless', (Format,), {'boundary': '\n\n'})


def test_files_become_one_under_one_header(tmp_path, mode):
    paths = [write(tmp_path / name, f'@form\n\n{name}\n') for name in 'ab']
    data = Dataset(FormatTransform(Paragraphs(), {'form': RawField('words')}), paths, **mode)
    assert saved_bytes(data, tmp_path) == b'@form\n\na\n\nb\n'
