"""What a view or a batch costs does not depend on the rest of its source. Work is counted, and not timed."""

import cProfile
import gc
import pstats
import random
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bucketdata import Arrow, ChartField, CoNLL, Dataset, Field, FormatError, LabelField, RawField, SubwordField
from bucketdata.arrays.ids import Sequences
from tests.helpers import conll, epoch, pairs, reference_transform, with_vocabs, write


def n_calls(work):
    """On this thread, once all that is made on first use is there."""
    work()
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


def concatenated(n_corpora, folder):
    transform = reference_transform()
    path = write(folder / 'part.conllu', conll('a b', 'c d', 'e f', 'g h'))
    parts = [Dataset(transform, path) for _ in range(n_corpora)]
    with_vocabs(parts[0])
    return Dataset.concat(parts)


def table_dataset(n_rows, folder, **options):
    columns = {
        'words': [[f'w{row}', 'x'] for row in range(n_rows)],
        'kind': pa.array([f'k{row % 3}' for row in range(n_rows)]).dictionary_encode(),
        'score': pa.array([None if row % 2 else row for row in range(n_rows)], pa.int16()),
    }
    pq.write_table(pa.table(columns), folder / 'in.parquet')
    transform = Arrow({'words': Field('words'), 'score': RawField('score')})
    return Dataset(transform, folder / 'in.parquet', **options)


@pytest.mark.parametrize(
    ('shaping', 'has_edits'), [({}, False), ({'pad_to_multiple_of': 4}, True), ({'packed': True}, False)]
)
def test_concatenated_corpora_give_the_batches_of_one(shaping, has_edits, tmp_path, mode):
    rng = random.Random(0)
    words = ['a', 'bb', 'Ccc', 'é', 'long' * 30, *map(str, range(300))]
    sentences = [' '.join(rng.choices(words[: rng.choice([3, 5, 305])], k=rng.randint(1, 9))) for _ in range(150)]
    transform = CoNLL(
        FORM=(Field('words', pad='<pad>'), SubwordField('chars', pad='<pad>')),
        LEMMA=Field('outer', use_vocab=False, fn=lambda cells: [[1, len(cells)]] * len(cells), cache_key='v1'),
        CPOS=LabelField('first', fn=lambda tags: len(tags) % 3),
        HEAD=None if 'packed' in shaping else ChartField('siblings', use_vocab=False, fn=CoNLL.get_sibs),
    )
    texts = [conll(*sentences[start:stop]) for start, stop in [(0, 1), (1, 20), (20, 23), (23, 150)]]
    whole = with_vocabs(Dataset(transform, write(tmp_path / 'all', ''.join(texts))))
    joined = Dataset.concat(Dataset(transform, write(tmp_path / str(n), text), **mode) for n, text in enumerate(texts))
    for data in (whole, joined) if has_edits else ():
        # That corpus's pieces are then stored in another way than the others'.
        data[5].words = ['bb'] * len(data[5].words)
    expected, found = (epoch(data.build(60, shuffle=True, **shaping).loader) for data in (whole, joined))
    assert found == expected


def test_a_group_of_batches_takes_from_each_corpus_once(tmp_path, monkeypatch):
    loader = concatenated(20, tmp_path).build(12, shuffle=True).loader
    gathers = []
    original = Sequences.gather
    monkeypatch.setattr(Sequences, 'gather', lambda *arguments: gathers.append(1) or original(*arguments))
    assert len(list(loader)) == 20
    # Five fields, in the first batch and in the group of the others.
    assert len(gathers) == 5 * 2


def test_a_selection_does_not_go_through_the_other_corpora(tmp_path):
    def cost(n_corpora):
        rows = concatenated(n_corpora, tmp_path)._rows
        return n_calls(lambda: rows.select(np.arange(3)).picks())

    assert cost(20) == cost(2)


def test_building_a_view_leaves_the_other_sentences_alone(tmp_path, monkeypatch):
    monkeypatch.setattr('bucketdata.corpus.corpus._HELD_AT_ONCE', 10)

    def cost(n_rows):
        data = with_vocabs(Dataset(pairs(), write(tmp_path / 'pairs', 'a b ||| c\n' * n_rows)))
        held = list(data)
        for sentence in held:
            sentence.target = ['c', 'c']
        return n_calls(lambda: data.select(range(5)).build(99))

    assert cost(500) < 1.2 * cost(50)


def test_sentences_that_were_held_let_go_of_their_build_in_turns(tmp_path, monkeypatch):
    monkeypatch.setattr('bucketdata.corpus.corpus._HELD_AT_ONCE', 4)
    data = with_vocabs(Dataset(pairs(), write(tmp_path / 'pairs', 'a b ||| c\n' * 20)))
    view = data.select(range(10)).build(99)
    build = weakref.ref(view._built[0])
    kept = list(data.select(range(10, 20)))
    dropped = list(view)
    del view, dropped
    for _ in range(5):
        data.select([])
    gc.collect()
    assert build() is None
    assert len(kept) == 10


@pytest.mark.parametrize('seed', [0, 3])
def test_a_saved_view_of_a_table_has_its_rows_and_types(seed, tmp_path, mode, monkeypatch):
    monkeypatch.setattr('bucketdata.formats.arrow._ROWS_PER_CHUNK', 100)
    monkeypatch.setattr('bucketdata.formats.arrow._BYTES_PER_BATCH', 200)
    data = table_dataset(250, tmp_path, **mode)
    source = pq.read_table(tmp_path / 'in.parquet')
    expected = source.to_pylist()
    rng = random.Random(seed)
    # Odd rows have no score, so these alone do not show that column's type.
    positions = rng.choices(range(1, 250, 2), k=seed * 9)
    for position in [0, *positions[::2]]:
        data[position].score = expected[position]['score'] = 7
    data.select(positions).save(tmp_path / 'out.parquet')
    saved = pq.read_table(tmp_path / 'out.parquet')
    assert saved.to_pylist() == [expected[position] for position in positions]
    assert saved.schema == source.schema


def test_a_view_of_a_table_refuses_a_value_that_only_other_rows_show_to_be_wrong(tmp_path):
    view = table_dataset(4, tmp_path).select([1])
    view[0].score = 'high'
    with pytest.raises(FormatError, match='do not fit'):
        view.save(tmp_path / 'out.parquet')


def test_saving_a_view_of_a_table_reads_only_the_batches_of_its_rows(tmp_path, mode, monkeypatch):
    monkeypatch.setattr('bucketdata.formats.arrow._BYTES_PER_BATCH', 200)
    view = table_dataset(2000, tmp_path, **mode).select([1500, 3])
    view[0].score = 7
    view.save(tmp_path / 'out.parquet')
    sizes = []
    original = pa.ipc.open_stream
    monkeypatch.setattr(pa.ipc, 'open_stream', lambda text: sizes.append(len(text)) or original(text))
    view.save(tmp_path / 'out.parquet')
    assert 0 < sum(sizes) < 10_000


def test_a_view_of_many_corpora_builds_and_serves_only_its_own(tmp_path):
    def costs(n_corpora):
        view = concatenated(n_corpora, tmp_path).select([-1, -2]).build(99, prefetch=0)
        serving = n_calls(lambda: list(view.loader))
        return sum(bool(member.columns) for member in view._current_rows().members), serving

    assert costs(20) == costs(3)


def test_a_view_of_a_later_corpus_gets_its_targets_and_may_keep_nothing(tmp_path):
    data = concatenated(3, tmp_path)
    expected = epoch(data.select([1, 2]).build(99, packed=True).loader)
    data.transform.eval()
    view = data.select([9, 10]).build(99, packed=True)
    data.transform.train()
    assert epoch(view.loader) == expected
    view.max_len = 1
    assert epoch(view.build(99).loader) == []


def test_saving_a_view_of_a_table_does_not_go_through_the_other_rows(tmp_path):
    def cost(n_rows):
        view = table_dataset(n_rows, tmp_path).select([3, 1])
        return n_calls(lambda: view.save(tmp_path / 'out.parquet'))

    assert cost(500) < 1.1 * cost(5)
