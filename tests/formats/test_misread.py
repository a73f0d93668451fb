"""Ordinary files that could be misread, or be refused for a wrong cause."""

import csv
import json
import pickle
import re
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bucketdata import Arrow, Columns, CoNLL, Dataset, Field, FormatError, JSONLines, RawField, Text, Tree
from bucketdata.formats import arrow
from bucketdata.formats.columns.format import ColumnsFormat
from tests.formats.test_csv import spelled
from tests.helpers import conll, saved_bytes, write


def tagged(*keys):
    first, second = keys or (0, 1)
    return Columns({first: RawField('words'), second: RawField('tags')})


def said(caplog, read):
    try:
        read()
    except FormatError as error:
        return str(error)
    return caplog.text


SENTENCES = [[f'the play on day {n} was long', 'good'] for n in range(9)]
WORDS = 'Owls\tB\nhunt\tO\n\n' * 200
NUMBERED = '1\tOwls\n2\thunt\n\n' * 200


@pytest.mark.parametrize(
    ('name', 'content', 'options', 'message'),
    [
        ('x.csv', spelled(SENTENCES), {}, 'example to a row.*CSV'),
        ('x.tsv', spelled(SENTENCES, delimiter='\t'), {'split_at': 1}, 'example to a row.*CSV'),
        ('x.csv', spelled([['猫頭鷹は夜に狩りをする', '1']] * 9), {}, 'example to a row.*CSV'),
        ('x.csv', spelled([['Dear all,\n\nit was "fine", I guess', 'good']] * 9), {}, 'CSV'),
        ('x.csv', spelled([[['Owls', 'hunt'], [1, 0]]] * 3), {}, 'a list in a cell.*literal_eval'),
        ('x.ann', 'T1\tPlace 0 4\tOslo\nT2\tAnimal 9 13;15 18\tgrey owls\n', {}, 'brat'),
        ('x.txt', '7|t|Owl fever\n7|a|It spreads.\n7\t0\t9\tOwl fever\tDisease\tD1\n', {}, 'PubTator'),
        ('x.pos', '# part one\nOwls/NNS hunt/VBP ./.\nIt/PRP rains/VBZ now/RB ./.\n', {}, 'word/TAG'),
        ('x.conllu', NUMBERED + '1-2\tdel\n1\tde\n2\tel\n', {}, ':601: .*multiword range'),
        ('x.conllu', conll('a b').replace('2\tb', '1.1\tb'), {}, ':2: .*empty node'),
        ('x.tsv', '#Text=Oslo-based\n1-1\t0-9\tOslo-based\n1-1.1\t0-4\tOslo\n', {'comments': True}, ':3: .*WebAnno'),
        ('x.tsv', WORDS + spelled([['a', 'O'], ['5"', 'O']], delimiter='\t'), {}, ':602: the quotes'),
        ('x.spacy', zlib.compress(b'\x83\xa7version'), {}, 'DocBin'),
        ('x.xls', bytes.fromhex('d0cf11e0a1b11ae1') + bytes(99), {}, 'Excel'),
        ('x.pkl', pickle.dumps([['a']]), {}, 'a pickle'),
    ],
)
def test_what_columns_cannot_read_is_called_by_its_name(name, content, options, message, tmp_path, mode, caplog):
    assert re.search(
        message, said(caplog, lambda: Dataset(tagged(), write(tmp_path / name, content), **options, **mode))
    )


@pytest.mark.parametrize(
    ('content', 'options'),
    [
        ('en_Oslo\tB_LOC\nen_sleeps\tO_none\n\n' * 200, {}),
        ('New York City Hall\tB\n\n' * 9, {}),
        ('1-1\tOslo\n1-2\tsleeps\n\n' * 9, {}),
        ('"\tO\n""\tO\n"\tO\n\n', {}),
        ('Owls\tB\nhunt\tO\n' * 9, {'split_at': 2}),
    ],
)
def test_files_of_tokens_that_only_resemble_those_stay_silent(content, options, tmp_path, caplog):
    assert len(Dataset(tagged(), write(tmp_path / 'x.tsv', content), **options)) and not caplog.text


@pytest.mark.parametrize('by_id', [False, True])
@pytest.mark.parametrize('quoting', [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_spreadsheet_of_tokens_may_have_line_breaks_in_cells(by_id, quoting, tmp_path, mode, chunk_bytes):
    chunk_bytes(90)
    gap = [] if by_id else [[''] * 4]

    def sheet(tag):
        sentences = ([[n, 'Owls', 'B', 'Sure?\n\nAsk "again".\r\nOr'], [n, 'a\nb', tag, 'x'], *gap] for n in range(9))
        return spelled([['id', 'word', 'tag', 'note'], *(row for rows in sentences for row in rows)], quoting=quoting)

    options = {**mode, 'sentence_by': 'id'} if by_id else mode
    dataset = Dataset(tagged('word', 'tag'), write(tmp_path / 'x.csv', sheet('O')), **options)
    assert list(dataset.words) == [('Owls', 'a\nb')] * 9 and dataset[1].line == 8 + len(gap)
    for sentence in dataset:
        sentence.tags = ['B', 'I']
    assert saved_bytes(dataset, tmp_path) == sheet('I').encode()
    with pytest.raises(FormatError, match=f'x.csv:{sheet("O").count(chr(10)) + 1}: expected 4'):
        Dataset(dataset.transform, write(tmp_path / 'x.csv', sheet('O') + '9,a,b,c,d'), **options)


def test_lines_of_a_quoted_cell_are_never_served_as_rows(tmp_path):
    path = write(
        tmp_path / 'x.csv', spelled([['Dull', 'bad'], ['Dear all,\nwarm,bright\nand short', 'good'], ['Fine', 'good']])
    )
    assert Dataset(tagged(), path, split_at=1, on_error='skip').tags == [('bad',), ('good',)]
    with pytest.raises(FormatError, match='x.csv:1: a quote is left open'):
        Dataset(tagged(), write(path, '",O\nHush,O\n",O\n'), sep=',')


@pytest.mark.parametrize('n_lines', [400, 60_000])
@pytest.mark.parametrize(
    ('transform', 'name', 'line', 'options'),
    [
        (tagged('word', 'tag'), 'x.csv', b'word,tag,id\r', {'sentence_by': 'id'}),
        (tagged(), 'x.tsv', b'Owls\tB\r', {}),
        (CoNLL(), 'x.txt', b'Owls hunt at night in the barn\r', {}),
        (Text({'a': None, 'b': None}, targets=[]), None, b'Owls hunt at night in the barn\r', {}),
        (JSONLines({'a': None}), 'x.jsonl', b'{"a": ["Owls", "hunt"]}\r', {}),
    ],
)
def test_carriage_returns_as_line_ends_are_named_briefly(transform, name, line, options, n_lines, tmp_path):
    path = write(tmp_path / (name or 'x'), line * n_lines)
    with pytest.raises(FormatError, match='line ends') as error:
        Dataset(transform, path if name else {'a': path, 'b': path}, **options)
    assert len(str(error.value)) < 500


def test_a_value_that_has_not_changed_keeps_its_spelling(tmp_path):
    record = {'tokens': ['Café'], 'tags': ['É', 1.0]}
    transform = JSONLines({'tokens': RawField('words'), 'tags': RawField('tags')})
    for text in (json.dumps(record), json.dumps([record], indent=2), json.dumps(record, separators=',:')):
        dataset = Dataset(transform, write(tmp_path / 'x.json', text))
        dataset[0].tags = ['É', 1.0]
        assert saved_bytes(dataset, tmp_path).decode() == text
    dataset[0].tags = ['É', True]
    assert saved_bytes(dataset, tmp_path).decode().endswith(',"tags":["É",true]}')


@pytest.mark.parametrize('value', ['nan', 'none', '[1, nan]', 'n/a'])
def test_invalid_json_under_an_unbound_key_is_found_when_it_is_read(value, tmp_path):
    path = write(tmp_path / 'x.jsonl', f'{{"a": ["x"], "b": 0.5}}\n{{"a": ["y"], "b": {value}}}\n')
    with pytest.raises(FormatError, match='x.jsonl:2: invalid JSON'):
        Dataset(JSONLines({'a': RawField('words')}), path)


@pytest.mark.parametrize('huge', ['a' * 9000, ['a'] * 3000])
def test_an_object_past_the_limit_is_not_called_invalid(huge, tmp_path, monkeypatch, chunk_bytes):
    chunk_bytes(100)
    for module in ('sources.cutting', 'formats.jsonl.format'):
        monkeypatch.setattr(f'bucketdata.{module}.MAX_SENTENCE_BYTES', 1000)
    path = write(tmp_path / 'x.json', json.dumps([{'a': ['x']}, {'a': ['y'], 'scan': huge}, {'a': ['z']}], indent=0))
    with pytest.raises(FormatError, match='x.json:7: the sentence exceeds'):
        Dataset(JSONLines({'a': RawField('words')}), path)


def test_only_an_empty_input_is_a_sentence_without_tokens(tmp_path, mode, caplog):
    path = write(tmp_path / 'x.jsonl', '{"text": "a", "spans": []}\n{"text": [], "spans": []}\n')
    Dataset(JSONLines({'text': RawField('text'), 'spans': RawField('spans')}), path, **mode)
    assert [record.getMessage().split(':')[1] for record in caplog.records] == ['2']


def test_a_label_to_a_line_is_no_file_of_columns(tmp_path, caplog):
    paths = {'a': write(tmp_path / 'a', 'long play\nfine\n' * 9), 'b': write(tmp_path / 'b', 'good\nbad\n' * 9)}
    assert len(Dataset(Text({'a': RawField('a'), 'b': RawField('b')}), paths)) == 18 and not caplog.text


def test_a_folder_with_brackets_and_a_skippable_frame(tmp_path):
    (tmp_path / 'data [v2]').mkdir()
    frame = pa.Codec('zstd').compress(conll('a b').encode(), asbytes=True)
    write(tmp_path / 'data [v2]/x1.conllu.zst', struct.pack('<III', 0x184D2A5F, 4, len(frame)) + frame)
    for data in (f'{tmp_path}/data [v2]/x[12].*', [f'{tmp_path}/data [v2]/*.zst']):
        assert Dataset(CoNLL(FORM=RawField('words')), data).words == [('a', 'b')]


def test_a_repeated_text_in_parquet_is_decoded_a_chunk_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(arrow, '_BYTES_PER_CHUNK', 100_000)
    passages = pa.DictionaryArray.from_arrays(np.zeros(500, np.int8), ['text ' * 999])
    pq.write_table(pa.table({'a': [['x']] * 500, 'b': passages}), tmp_path / 'x.parquet', store_schema=False)
    assert max(batch.nbytes for batch in arrow._parquet_batches(pq.ParquetFile(tmp_path / 'x.parquet'))) <= 100_000
    assert len(Dataset(Arrow({'a': RawField('words')}), tmp_path / 'x.parquet')) == 500


def test_one_id_throughout_is_refused_without_reading_on(tmp_path, monkeypatch, chunk_bytes):
    chunk_bytes(700_000)
    sizes = []
    parse = ColumnsFormat.parse_chunk
    monkeypatch.setattr(
        ColumnsFormat, 'parse_chunk', lambda self, text, wanted: sizes.append(len(text)) or parse(self, text, wanted)
    )
    with pytest.raises(FormatError, match='x.csv:1: the sentence exceeds'):
        Dataset(tagged(1, 2), write(tmp_path / 'x.csv', b'1,a,b\n' * 900_000), sentence_by=0)
    assert sum(sizes) < 1_000_000


@pytest.mark.parametrize('transform', [CoNLL(), Tree(), tagged(), JSONLines({'a': Field('a')}), Text({'a': None})])
def test_a_list_past_the_limit_is_refused_before_it_is_spelled(transform, monkeypatch):
    monkeypatch.setattr(transform, '_spell', None, raising=False)
    long = ['a'] * 100_001
    for data in (long, [['a'], long], iter([long])):
        with pytest.raises(FormatError, match='<sentences>:[12]: the sentence exceeds'):
            Dataset(transform, data)
