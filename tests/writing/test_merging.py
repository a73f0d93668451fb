"""What a file of predictions holds: every cell that was assigned, and a word about the source's labels that stay."""

import enum
import os
import resource
import signal

import pyarrow as pa
import pytest

from bucketdata import Arrow, Columns, CoNLL, Dataset, JSONLines, RawField, Text, Tree
from tests.helpers import Child, Pairs, conll, saved_bytes, write

FILES = {
    'x.tsv': ('a\tO\tO\n\nb\tO\tO\n\n', lambda words, tags, chunks: Columns({0: words, 1: tags, 2: chunks})),
    'x.txt': ('a O\n\nb O\n\n', lambda words, tags, chunks: Columns({0: words, 1: tags, 2: chunks}, targets=[1, 2])),
    'x.jsonl': (
        '{"w": ["a"]}\n{"w": ["b"]}\n',
        lambda words, tags, chunks: JSONLines({'w': words, 't': tags, 'c': chunks}, targets=['t', 'c']),
    ),
}


def predict(data, writer, name, value, **options):
    for batch in data.build(1, even=False, **options).loader:
        setattr(batch, name, [[value]] * len(batch))
        writer.write(batch)


@pytest.mark.parametrize('name', FILES)
def test_a_second_write_keeps_the_other_cells_of_the_first(tmp_path, mode, name):
    text, make = FILES[name]
    transform = make(*map(RawField, ('words', 'tags', 'chunks')))
    transform.eval()
    data = Dataset(transform, write(tmp_path / name, text), **mode)
    with data.writer(tmp_path / f'out-{name}') as writer:
        for field, value in (('tags', 'first'), ('chunks', 'C'), ('tags', 'T')):
            predict(data, writer, field, value)
    written = Dataset(transform, tmp_path / f'out-{name}')
    assert [list(sentence.values) for sentence in written] == [[(word,), ('T',), ('C',)] for word in 'ab']


def test_ranks_that_write_other_cells_of_one_sentence_are_merged(tmp_path, mode):
    def run(rank):
        data = Dataset(Pairs(RawField('source'), RawField('target')), path, **mode)
        with data.build(1, rank=rank, world_size=2).writer(tmp_path / 'out') as writer:
            predict(data, writer, 'source', 'S', rank=rank, world_size=2)
            predict(data, writer, 'target', 'T', rank=1 - rank, world_size=2)

    path = write(tmp_path / 'x', 'a ||| b\nc ||| d\n')
    assert [Child(run, rank).result() for rank in (0, 1)] == [None, None]
    assert (tmp_path / 'out').read_text() == 'S ||| T\nS ||| T\n'


def test_a_written_prediction_stays_when_the_sentence_is_put_back(tmp_path):
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), write(tmp_path / 'x', 'a\tO\n\n'))
    with data.writer(tmp_path / 'out') as writer:
        predict(data, writer, 'tags', 'P')
        data[0].tags = ['O']
        data[0].words = ['b']
    assert (tmp_path / 'out').read_text() == 'b\tP\n\n'


def test_values_that_are_not_plain_data_are_written_and_reported_only_if_they_cannot_be_merged(tmp_path, caplog):
    tag = enum.Enum('Tag', 'A').A
    data = Dataset(FILES['x.tsv'][1](*map(RawField, 'wtc')), write(tmp_path / 'x', 'a\tO\tO\n\n'), cache=True)
    data[0].w = ['b']
    with data.writer(tmp_path / 'out') as writer:
        predict(data, writer, 'c', tag)
    assert (tmp_path / 'out').read_text() == 'b\tO\tTag.A\n\n' and not caplog.text
    with data.writer(tmp_path / 'out') as writer:
        predict(data, writer, 't', tag)
        predict(data, writer, 'c', tag)
    assert 'cannot be merged' in caplog.text


@pytest.mark.parametrize('batch_size', [1, 9])
def test_a_repeated_sentence_gathers_its_predictions_or_is_reported(tmp_path, mode, batch_size, caplog):
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), write(tmp_path / 'x', 'a\tO\n\n'), **mode)
    with data.writer(tmp_path / 'out') as writer:
        for batch in data.select([0, 0]).build(batch_size).loader:
            for index, sentence in zip(batch.indices.tolist(), batch.sentences, strict=True):
                sentence.tags = [f'{sentence.tags[0]}{index}']
            writer.write(batch)
    is_lost = bool(mode) and batch_size == 1
    assert (tmp_path / 'out').read_text() == ('a\tO1\n\n' if is_lost else 'a\tO01\n\n')
    assert ('gave one cell different values' in caplog.text) == is_lost


def predict_and_write(way, data, path, **values):
    batches = list(data.loader)
    for batch in batches:
        for name, value in values.items():
            setattr(batch, name, [[value] * len(sentence.words) for sentence in batch.sentences])
    if way == 'save':
        data.save(path)
        return
    with data.writer(path) as writer:
        for batch in batches:
            writer.write(batch)


@pytest.mark.parametrize('way', ['save', 'writer'])
@pytest.mark.parametrize('training', [False, True])
def test_the_sources_labels_among_predictions_are_reported(tmp_path, way, training, caplog):
    def said(max_len=None, **values):
        transform = CoNLL(FORM=RawField('words'), HEAD=RawField('arcs'), DEPREL=RawField('rels'), DEPS=RawField('deps'))
        transform.train(training)
        data = Dataset(transform, write(tmp_path / 'x', conll('a', 'b c d')), max_len=max_len).build(9)
        caplog.clear()
        predict_and_write(way, data, tmp_path / 'out', **values)
        return caplog.text

    assert said() == said(arcs=0, rels='root') == said(arcs=0, rels=None) == said(3) == ''
    assert "the target(s) 'rels', so they keep the source's labels" in said(arcs=0)
    assert "1 sentence(s) that max_len left out keep the source's labels" in said(3, arcs=0, rels='root')


def test_save_counts_the_sentences_without_a_prediction_and_takes_no_chart_for_a_label(tmp_path, caplog):
    data = Dataset(Tree(TREE=RawField('trees'), CHART=RawField('charts')), write(tmp_path / 'x', '(A (N a))\n' * 3))
    data.transform.eval()
    next(iter(data.build(1).loader)).trees = ['(B (N a))']
    data.save(tmp_path / 'out')
    assert [message.partition(': ')[2] for message in caplog.messages] == [
        "2 sentence(s) got no prediction, and keep the source's labels."
    ]


def test_the_parts_of_a_killed_job_are_named_and_those_of_other_outputs_are_not(tmp_path, caplog):
    def run(name, is_killed):
        with data.writer(tmp_path / name) as writer:
            predict(data, writer, 'tags', 'P')
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)

    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), write(tmp_path / 'x', 'a\tO\n\n'))
    Child(run, 'out.tsv', True).process.join()
    run('out', False)
    assert not caplog.text
    run('out.tsv', False)
    assert str(next(tmp_path.glob('.out.tsv.*.parts'))) in caplog.text


@pytest.mark.parametrize('long_key', ['de', 'en'])
@pytest.mark.parametrize('suffix', ['', '.gz'])
def test_aligned_files_are_replaced_together_or_not_at_all(tmp_path, long_key, suffix):
    def save():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
        data.save(paths)

    record = {'de': 'a', 'en': 'b', long_key: os.urandom(1000).hex()}
    data = Dataset(Text({'de': RawField('de'), 'en': RawField('en')}), [record])
    paths = {key: write(tmp_path / f'{key}{suffix}', 'old') for key in record}
    assert isinstance(Child(save).result(), OSError)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b'old', b'old']


def test_several_files_without_blank_lines_keep_what_lies_between_their_sentences(tmp_path, mode):
    texts = ['id,word\n1,a\n-DOCSTART-,x\n2,b\n', 'id,word\n3,c\n']
    paths = [write(tmp_path / f'{number}.csv', text) for number, text in enumerate(texts)]
    transform = Columns({'word': RawField('words')})
    data = Dataset(transform, paths, sentence_by='id', **mode)
    assert saved_bytes(data, tmp_path, 'out.csv').decode() == texts[0] + '3,c\n'
    with pytest.raises(ValueError, match='would read back as one'):
        Dataset(transform, [paths[1], paths[1]], sentence_by='id', **mode).save(tmp_path / 'out.csv')
    path = write(tmp_path / 'x.tsv', '-DOCSTART-\tO\n\na\tO\nb\tO\n\nfaulty\nc\tO\n\nd\tO\n')
    data = Dataset(Columns({0: RawField('words'), 1: None}), [path, path], split_at=9, on_error='skip', **mode)
    assert saved_bytes(data, tmp_path) == path.read_bytes() + b'\n' + path.read_bytes()


def test_skipped_items_of_several_arrays_are_reported_as_lost(tmp_path, caplog):
    path = write(tmp_path / 'x.json', '[{"w": ["a"]}, 7]')
    Dataset(JSONLines({'w': RawField('w')}), [path, path], on_error='skip').save(tmp_path / 'out.json')
    assert 'lacks the 2 sentence(s) that were skipped' in caplog.text


@pytest.mark.parametrize('name', ['x.csv', 'x.TXT', 'x.tsv.gz', 'x.xlsx'])
def test_a_table_is_not_written_under_the_suffix_of_another_kind_of_file(tmp_path, name):
    with pytest.raises(ValueError, match='own format'):
        Dataset(Arrow({'w': RawField('w')}), pa.table({'w': [['a']]})).save(tmp_path / name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize('name', ['out.arrow', 'out.parquet'])
def test_a_table_of_string_views_is_written_like_any_other(tmp_path, mode, name):
    view = pa.string_view()
    kinds = {'w': pa.large_list(view), 'v': pa.list_(view), 'id': view, 's': pa.struct([('b', pa.binary_view())])}
    records = [{'w': [word], 'v': [word], 'id': word, 's': {'b': b'x'}} for word in 'abc']
    table = pa.Table.from_pylist(records, pa.schema(kinds))
    with pa.ipc.new_file(tmp_path / 'x.arrow', table.schema) as file:
        file.write_table(table)
    data = Dataset(Arrow({'w': RawField('words')}), tmp_path / 'x.arrow', **mode)
    data[0].words = ['z']
    data.select([2, 0]).save(tmp_path / name)
    written = Dataset(data.transform, tmp_path / name)
    assert [(each.words, each.meta['id']) for each in written] == [(('c',), 'c'), (('z',), 'a')]


@pytest.mark.parametrize('way', ['save', 'writer'])
def test_a_column_that_one_sentence_adds_is_added_to_those_with_other_edits(tmp_path, mode, way):
    transform = Columns({0: RawField('words'), 1: RawField('tags')}, targets=[1])
    transform.eval()
    data = Dataset(transform, write(tmp_path / 'x', 'a\n\nb\n\nc\n\n'), **mode).build(9)
    data[0].words = ['z']
    data[1].tags = ['T']
    predict_and_write(way, data, tmp_path / 'out')
    assert (tmp_path / 'out').read_text() == 'z _\n\nb T\n\nc _\n\n'


def test_of_two_ranks_predictions_for_a_cell_the_later_counts(tmp_path, mode):
    datasets = [
        Dataset(Pairs(RawField('source'), RawField('target')), write(tmp_path / 'x', 'a ||| b\nc ||| d\n'), **mode)
    ]
    datasets.append(Dataset(datasets[0].transform, tmp_path / 'x', **mode))
    writers = [data.build(1, rank=rank, world_size=2).writer(tmp_path / 'out') for rank, data in enumerate(datasets)]
    with writers[0], writers[1]:
        for shift, value in enumerate(['first', 'second']):
            for rank in (0, 1):
                predict(datasets[rank], writers[rank], 'target', value, rank=(rank + shift) % 2, world_size=2)
    assert (tmp_path / 'out').read_text() == 'a ||| second\nc ||| second\n'


def test_an_edit_between_predicting_and_writing_is_written(tmp_path, mode):
    data = Dataset(Pairs(RawField('source'), RawField('target')), write(tmp_path / 'x', 'a ||| b\n'), **mode)
    with data.build(1).writer(tmp_path / 'out') as writer:
        for batch in data.loader:
            batch.target = [['P']]
            data[0].target = ['E']
            writer.write(batch)
    assert (tmp_path / 'out').read_text() == 'a ||| E\n'


def test_a_corrected_prediction_is_not_reported_as_the_sources_label(tmp_path, caplog):
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), write(tmp_path / 'x', 'a\tO\n\nb\tO\n\n'))
    next(iter(data.build(9).loader)).tags = [['P'], ['P']]
    data[0].tags = ['E']
    assert saved_bytes(data, tmp_path) == b'a\tE\n\nb\tP\n\n' and not caplog.text
