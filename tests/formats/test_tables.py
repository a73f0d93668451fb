"""Damage, size and unbound columns in Parquet, Arrow and JSON Lines."""

import datetime
import json
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bucketdata import Arrow, Dataset, Field, FormatError, JSONLines, RawField
from bucketdata.cli.main import main
from bucketdata.sources.chunk import CompressedText
from tests.helpers import Child, with_vocabs, write

TABLE = pa.table(
    {
        'w': [['ab', 'cd', 'é']] * 20 + [['x']],
        't': [[1, 2, 3]] * 20 + [[4]],
        'lang': pa.array(['en'] * 21).dictionary_encode(),
        'when': [datetime.date(2020, 1, 1)] * 21,
    }
)
WRITERS = {'parquet': pq.ParquetWriter, 'arrow': pa.ipc.new_file, 'stream': pa.ipc.new_stream}


def stored(table, kind='parquet'):
    with WRITERS[kind](sink := pa.BufferOutputStream(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize('kind', WRITERS)
def test_a_changed_byte_gives_sentences_or_a_format_error(tmp_path, kind):
    def read_all():
        draw, n_refused = random.Random(kind), 0
        for _ in range(300):
            data = bytearray(stored(TABLE, kind))
            data[draw.randrange(len(data))] = draw.choice([0, 1, 0x7F, 0xFF, draw.randrange(256)])
            transform = Arrow({'w': Field('words'), 't': Field('tags'), 'lang': RawField('lang')}, targets=[])
            try:
                dataset = with_vocabs(Dataset(transform, write(tmp_path / 'x', bytes(data)))).build(99)
                list(dataset.loader), list(map(str, dataset))
            except FormatError:
                n_refused += 1
        return n_refused

    n_refused = Child(read_all).result()
    assert isinstance(n_refused, int) and n_refused > 50, repr(n_refused)


@pytest.mark.parametrize(
    'large', [['a' * 2**20] * 17, [0.0] * 100_001, 'a' * (2**24 + 1), {'k': b'a' * (2**24 + 1)}], ids=type
)
def test_limits_count_the_bound_columns_of_a_table(tmp_path, mode, large):
    path = write(
        tmp_path / 'x',
        stored(pa.table({'w': [['a'], ['b']], 'large': [{'k': b''} if isinstance(large, dict) else large[:1], large]})),
    )
    assert list(Dataset(Arrow({'w': RawField('words')}), path, **mode).words) == [('a',), ('b',)]
    both = Arrow({'w': RawField('words'), 'large': RawField('large')})
    with pytest.raises(FormatError, match='x:2: the sentence exceeds'):
        Dataset(both, path, **mode)
    assert list(Dataset(both, path, on_error='skip', **mode).words) == [('a',)]


def test_unbound_json_keys_are_neither_limited_nor_cached(tmp_path):
    lines = [json.dumps({'w': ['a'], f'key{n}': n}) for n in range(2100)] + [
        json.dumps({'w': ['b'], 'v': [0] * 100_001})
    ]
    path = write(tmp_path / 'x.jsonl', '\n'.join(lines))
    assert Dataset(JSONLines({'w': RawField('words')}), path, cache=True)[-1].words == ('b',)
    (manifest,) = tmp_path.rglob('manifest.json')
    assert json.loads(manifest.read_text())['shards'][0]['meta']['columns'] == [['w', 'text']]
    assert Dataset(JSONLines({'key5': RawField('five')}), write(path, '\n'.join(lines[:-1])), cache=True)[5].five == 5
    assert main(['binarize', str(path), '--bin', str(tmp_path / 'bin')]) == 1


def test_a_layer_from_the_command_line_serves_any_columns(tmp_path):
    path = write(tmp_path / 'x.parquet', stored(TABLE))
    assert main(['binarize', str(path), '--bin', str(tmp_path)]) == 0
    assert Dataset(Arrow({'t': RawField('tags')}), path, cache=True, bin=tmp_path)[-1].tags == (4,)
    assert len(list(tmp_path.glob('text-*'))) == 1


def test_a_cached_row_reads_only_its_own_batch(tmp_path, monkeypatch):
    days = [datetime.date(2020, 1, 1) + datetime.timedelta(n) for n in range(3000)]
    table = pa.table(
        {'when': days, 'text': ['x' * 500] * 3000, 'kind': pa.array(list('abc') * 1000).dictionary_encode()}
    )
    data = Dataset(Arrow({'when': RawField('when')}), write(tmp_path / 'x', stored(table)), cache=True)
    assert data[0].when == days[0]
    sizes, read = [], CompressedText.__getitem__
    monkeypatch.setattr(
        CompressedText, '__getitem__', lambda *arguments: sizes.append(len(text := read(*arguments))) or text
    )
    assert [(data[n].when, json.loads(str(data[n]))['kind']) for n in range(0, 3000, 7)] == [
        (days[n], 'abc'[n % 3]) for n in range(0, 3000, 7)
    ]
    assert max(sizes) < 2**16


def test_with_transform_is_applied():
    upper = datasets.Dataset.from_dict({'w': [['a'], ['b']]}).select([1, 0])
    upper = upper.with_transform(lambda rows: {'w': [[word.upper() for word in words] for words in rows['w']]})
    assert Dataset(Arrow({'w': RawField('words')}), upper).words == [('B',), ('A',)]


@pytest.mark.parametrize('name', ['out.arrow', 'out.parquet'])
def test_dictionary_columns_are_saved(tmp_path, mode, name, monkeypatch):
    monkeypatch.setattr('bucketdata.formats.arrow._ROWS_PER_CHUNK', 2)
    kind = pa.list_(pa.dictionary(pa.int32(), pa.string()))
    tables = [pa.table({'w': pa.array([[word]], kind), 'lang': pa.array([word]).dictionary_encode()}) for word in 'xyz']
    source = write(tmp_path / 'x', stored(pa.concat_tables(tables), 'stream'))
    data = Dataset(Arrow({'w': RawField('words'), 'lang': RawField('lang')}), source, **mode)
    data[1].words, data[2].lang = ['new'], 'other'
    data.save(tmp_path / name)
    saved = Dataset(data.transform, tmp_path / name)
    assert (saved.words, saved.lang) == ([('x',), ('new',), ('z',)], ['x', 'y', 'other'])


def test_a_page_that_arrow_passes_over_is_an_error(tmp_path):
    pq.write_table(TABLE.select(['w']), tmp_path / 'x', row_group_size=7, use_dictionary=False, compression='none')
    data = bytearray((tmp_path / 'x').read_bytes())
    data[5] ^= 2  # The first page's type.
    with pytest.raises(FormatError, match='a group of 7 rows gave 0'):
        Dataset(Arrow({'w': RawField('words')}), write(tmp_path / 'x', bytes(data)))


def test_a_wrong_type_is_refused_at_the_first_batch(tmp_path, mode):
    transform = Arrow({'w': RawField('words'), 't': RawField('tags')})
    dataset = Dataset(transform, write(tmp_path / 'x', stored(TABLE)), **mode).build(3)
    with dataset.writer(tmp_path / 'out') as writer:
        batch = next(iter(dataset.loader))
        batch.tags = [['B'] * len(words) for words in batch.words]
        with pytest.raises(FormatError, match='Assign that type'):
            writer.write(batch)
        batch.tags = [[7] * len(words) for words in batch.words]
        writer.write(batch)


def test_a_table_of_whole_texts_gives_no_warning_and_one_target_may_be_named_bare(caplog):
    transform = Arrow({'label': RawField('label'), 'text': RawField('text')}, targets='label')
    assert Dataset(transform, pa.table({'text': ['Owls hunt'], 'label': ['good']})).label == ['good']
    assert [field.name for field in transform.tgt] == ['label'] and not caplog.text
