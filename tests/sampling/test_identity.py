"""A state, or a writer's parts, cannot be taken for those of other data with the same sizes."""

import datetime
import decimal
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bucketdata import Arrow, Dataset, Field, Mixture, RawField, StateError
from tests.helpers import Pairs, PairSentence, write

N_ROWS = 40
# Each gives a row's cell in a column, for a number. Different numbers give different cells.
CELLS = {
    'int': (pa.int16(), lambda n: n),
    'float': (pa.float32(), lambda n: n / 2),
    'string': (pa.string(), lambda n: 'é' * (n % 3) + str(n)),
    'binary': (pa.large_binary(), lambda n: bytes([n])),
    'nullable': (pa.int64(), lambda n: None if n % 2 else n),
    'dictionary': (pa.dictionary(pa.int32(), pa.string()), lambda n: str(n % 7)),
    'bool lists': (pa.list_(pa.bool_()), lambda n: [bit == '1' for bit in f'{n:b}']),
    'lengths alone': (pa.list_(pa.list_(pa.int8())), lambda n: [[0] * (n % 7), [0] * (7 - n % 7)]),
    'fixed lists': (pa.list_(pa.float64(), 2), lambda n: [n, 0]),
    'struct': (
        pa.struct({'a': pa.string(), 'b': pa.list_(pa.int32())}),
        lambda n: {'a': None, 'b': [n]} if n % 3 else None,
    ),
    'map': (pa.map_(pa.string(), pa.int32()), lambda n: [('k', n)]),
    'date': (pa.date32(), lambda n: datetime.date(2000 + n, 1, 1)),
    'decimal': (pa.decimal128(5, 1), decimal.Decimal),
}


def table_of(kind, numbers):
    arrow_type, cell = CELLS[kind]
    return pa.table({'ids': [[1, 2]] * len(numbers), 'other': pa.array(list(map(cell, numbers)), arrow_type)})


def dataset(data, **options):
    return Dataset(Arrow({'ids': Field('ids', use_vocab=False)}), data, **options)


def content(data, **options):
    return dataset(data, **options).build(8).loader.state_dict()['data']['content']


@pytest.mark.parametrize('kind', CELLS)
def test_a_tables_checksum_follows_its_values_and_not_how_they_are_stored(kind, tmp_path, monkeypatch):
    numbers = list(range(N_ROWS))
    table = table_of(kind, numbers)
    pq.write_table(table, tmp_path / 'whole.parquet')
    pq.write_table(table.select([1, 0]), tmp_path / 'groups.parquet', row_group_size=7, compression='zstd')
    expected = content(table)
    assert (
        content(table_of(kind, [99, *numbers]).slice(1)) == content(tmp_path / 'whole.parquet', cache=True) == expected
    )
    monkeypatch.setattr('bucketdata.formats.arrow._ROWS_PER_CHUNK', 9)
    assert content(tmp_path / 'groups.parquet') == content(tmp_path / 'groups.parquet', cache=True) == expected

    changed = [*numbers[:-1], N_ROWS]
    swapped = [numbers[0], numbers[2], numbers[1], *numbers[3:]]
    assert len({expected, content(table_of(kind, changed)), content(table_of(kind, swapped))}) == 3


@pytest.fixture
def shards(tmp_path):
    for number in (1, 2):
        pq.write_table(pa.table({'ids': [[number, row] for row in range(N_ROWS)]}), tmp_path / f'{number}.parquet')
    return [tmp_path / '1.parquet', tmp_path / '2.parquet']


@pytest.mark.parametrize(
    'shape', [lambda data: data, lambda data: data.select([3, 1]), lambda data: Mixture({'a': data})]
)
def test_a_state_loads_into_its_own_table_only(shards, mode, shape):
    state = json.loads(json.dumps(shape(dataset(shards[0])).build(8).loader.state_dict()))
    shape(dataset(shards[0], **mode)).build(8).loader.load_state_dict(state)
    with pytest.raises(StateError, match='other data'):
        shape(dataset(shards[1], **mode)).build(8).loader.load_state_dict(state)
    assert state['format'] == 3


def test_a_warm_state_reads_no_text(shards, monkeypatch):
    expected = content(shards[0], cache=True)
    monkeypatch.setattr('bucketdata.corpus.chunks.table_sums', None)
    assert content(shards[0], cache=True) == expected


def test_parts_make_their_own_table_only(shards, mode, tmp_path):
    with pytest.raises(StateError, match='other data') as caught:
        for rank, shard in enumerate(shards):
            with dataset(shard, **mode).build(8, rank=rank, world_size=2).writer(tmp_path / 'out.parquet'):
                pass
    with pytest.raises(StateError, match='Rank 0 wrote other data'):
        dataset(shards[1]).save(tmp_path / 'out.parquet', parts=re.search("parts='(.*)'", str(caught.value))[1])


class Numbers(Pairs):
    def load(self, data, **kwargs):
        for index, line in enumerate(data.read_text().splitlines()):
            sentence = PairSentence(self, line, index)
            sentence.values = [list(map(int, side)) for side in sentence.values]
            yield sentence


def test_a_custom_loads_numbers_tell_its_corpora_apart(tmp_path, mode):
    def loader(text, **options):
        transform = Numbers(Field('source', use_vocab=False), RawField('target'))
        return Dataset(transform, write(tmp_path / 'x', text), **options).build(8).loader

    state = loader('1 2 ||| 3\n').state_dict()
    loader('1 2 ||| 3\n', **mode).load_state_dict(state)
    with pytest.raises(StateError, match='other data'):
        loader('1 2 ||| 4\n', **mode).load_state_dict(state)


def test_so_do_the_numbers_of_copied_sentences():
    def loader(label):
        table = Dataset(Arrow({'words': RawField('words'), 'ids': RawField('ids')}), [{'words': ['a'], 'ids': [label]}])
        return Dataset(table.transform, table).build(8).loader

    loader(1).load_state_dict(loader(1).state_dict())
    with pytest.raises(StateError, match='other data'):
        loader(2).load_state_dict(loader(1).state_dict())
