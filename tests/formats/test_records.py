import json

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from bucketdata import Arrow, Dataset, Field, FormatError, JSONLines, RawField
from tests.helpers import saved_bytes, with_vocabs, write

RECORDS = [
    {'id': 'a', 'tokens': ['NA', 'é\n"'], 'tags': [0, 300], 'meta': {'k': [1]}},
    {'id': 'b', 'tokens': [], 'tags': [], 'meta': None},
    {'id': 'c', 'tokens': ['NA'], 'tags': [-1], 'meta': {'k': []}},
]


def transform(kind, **options):
    return kind(
        {'tokens': Field('words', pad='<pad>'), 'id': RawField('ids'), 'tags': Field('tags', use_vocab=False)},
        **options,
    )


def store(records, path):
    if path.suffix == '.jsonl':
        return JSONLines, write(path, ''.join(json.dumps(record) + '\r\n' for record in records))
    (pq.write_table if path.suffix == '.parquet' else pyarrow.feather.write_feather)(
        pa.Table.from_pylist(records), path
    )
    return Arrow, path


def check(dataset):
    (batch,) = with_vocabs(dataset).build(99).loader
    assert (batch[0].tolist(), batch[1], batch[2].tolist()) == (
        [[1, 2], [0, 0], [1, 0]],
        list('abc'),
        [[0, 300], [0, 0], [-1, 0]],
    )
    assert list(dataset.tags) == [(0, 300), (), (-1,)]
    return batch


@pytest.mark.parametrize('suffix', ['.jsonl', '.parquet', '.arrow'])
def test_files_read_save_back_and_take_predictions(suffix, tmp_path, mode):
    kind, path = store(RECORDS, tmp_path / f'x{suffix}')
    dataset = Dataset(transform(kind), path, **mode)
    batch = check(dataset)
    assert saved_bytes(dataset, tmp_path, f'same{suffix}') == path.read_bytes()
    batch.tags = [batch[2][0] + 1, [], [5]]
    with dataset.writer(tmp_path / f'out{suffix}') as writer:
        writer.write(batch)
    expected = [{**record, 'tags': tags} for record, tags in zip(RECORDS, ([1, 301], [], [5]), strict=True)]
    if kind is JSONLines:
        assert (tmp_path / 'out.jsonl').read_bytes() == store(expected, path)[1].read_bytes()
    else:
        assert (pq if suffix == '.parquet' else pyarrow.feather).read_table(
            tmp_path / f'out{suffix}'
        ).to_pylist() == expected
    assert json.loads(str(batch.sentences[2])) == expected[2]


def test_data_in_memory():
    table = pa.Table.from_pylist([RECORDS[2], *RECORDS]).slice(1)
    for kind, data in ((JSONLines, RECORDS), (Arrow, RECORDS), (Arrow, table)):
        check(Dataset(transform(kind), data))


def test_a_hugging_face_dataset_keeps_its_selection():
    datasets = pytest.importorskip('datasets')
    check(Dataset(transform(Arrow), datasets.Dataset.from_list(RECORDS[::-1]).select([2, 1, 0])))


@pytest.mark.parametrize('suffix', ['.jsonl', '.parquet'])
def test_a_missing_target_is_added(suffix, tmp_path):
    kind, path = store([{'tokens': ['a']}], tmp_path / f'x{suffix}')
    tagger = kind({'tokens': RawField('words'), 'tags': RawField('tags')})
    tagger.eval()
    (batch,) = (dataset := Dataset(tagger, path).build(9)).loader
    batch.tags = [['O']]
    dataset.save(path)
    assert Dataset(tagger, path)[0].tags == ('O',)


@pytest.mark.parametrize('suffix', ['.jsonl', '.parquet'])
@pytest.mark.parametrize(
    ('tags', 'message'), [([1], 'aligned=False'), (None, 'missing or null'), ([1, None], 'without nulls')]
)
def test_records_that_fields_cannot_read_name_their_line(suffix, tags, message, tmp_path, mode):
    kind, path = store([*RECORDS, {**RECORDS[0], 'tags': tags}], tmp_path / f'x{suffix}')
    with pytest.raises(FormatError, match=f'x{suffix}:4: .*{message}'):
        with_vocabs(Dataset(transform(kind), path, **mode)).build(99)
    check(Dataset(transform(kind), path, on_error='skip', **mode))
    if tags == [1]:
        assert len(with_vocabs(Dataset(transform(kind, aligned=False), path, **mode)).build(99)) == 4


@pytest.mark.parametrize(
    'line',
    [b'{"tokens": [', b'[1]', b'{"a": "\xff"}', b'{"a":' + b'[' * 10**5, b'{"a":%s%s}' % (b'[' * 200, b']' * 200)],
    ids=range(5),
)
def test_bad_json_names_its_line(tmp_path, line):
    with pytest.raises(FormatError, match='x.jsonl:3:'):
        Dataset(transform(JSONLines), write(tmp_path / 'x.jsonl', b'{}\n\n' + line))


def test_a_truncated_table_is_an_error(tmp_path):
    _, path = store(RECORDS, tmp_path / 'x.parquet')
    with pytest.raises(FormatError, match='x.parquet'):
        Dataset(transform(Arrow), write(path, path.read_bytes()[:-9]))


@pytest.mark.parametrize('suffix', ['.jsonl', '.parquet'])
def test_predictions_that_would_not_read_back_are_refused(suffix, tmp_path):
    kind, path = store(RECORDS, tmp_path / f'x{suffix}')
    dataset = Dataset(transform(kind), path)
    with pytest.raises(ValueError, match='its own format'):
        dataset.save(tmp_path / ('y.parquet' if kind is JSONLines else 'y.jsonl'))
    for tags in ([1, 0], 'P', *[[0.7]] * (kind is Arrow)):
        dataset[2].tags = tags
        with pytest.raises(FormatError):
            dataset.save(path)


def test_values_beyond_json_keep_their_type(tmp_path, mode):
    _, path = store([{'tokens': ['a'], 'image': b'\x89PNG'}], tmp_path / 'x.parquet')
    dataset = Dataset(Arrow({'tokens': RawField('words'), 'image': RawField('images')}), path, **mode)
    assert next(iter(dataset.build(9).loader))[1] == [b'\x89PNG']


def test_lengths_come_from_an_input_though_a_label_is_bound_first():
    labelled = JSONLines({'label': Field('label', fn=lambda x: [x]), 'tokens': Field('words')}, targets=['label'])
    assert with_vocabs(Dataset(labelled, [{'label': 'x', 'tokens': ['a', 'b']}])).build(9).sizes == [2]
    with pytest.raises(FormatError, match='several types'):
        with_vocabs(Dataset(JSONLines({'tokens': Field('words')}), [{'tokens': ['a', 1990]}]))


def test_an_array_that_is_cut_after_an_item_is_refused(tmp_path, mode):
    with pytest.raises(FormatError, match=r'a\.json:3: the array ends after a comma'):
        Dataset(
            JSONLines({'w': RawField('w')}), write(tmp_path / 'a.json', '[\n{"w": ["a"]},\n{"w": ["b"]},\n'), **mode
        )
