"""What a view or a dataset held is freed with it."""

import gc
import weakref
from pathlib import Path

import pytest

from bucketdata import CoNLL, Dataset, Field, Pipeline, SentenceOp
from bucketdata.building.build import Build
from bucketdata.cache.stage import Stage
from bucketdata.sources import chunk
from tests.helpers import pairs, plain, reference, with_vocabs, write


def alive(kind):
    gc.collect()
    return sum(issubclass(type(each), kind) for each in gc.get_objects())


def mapped(folder):
    gc.collect()
    return Path('/proc/self/maps').read_text().count(str(folder.resolve()))


def by_batches(view):
    return [len(batch.sentences) for batch in view.build(99).loader]


def by_position(view):
    return [len(sentence.fields) for sentence in view.build(99)]


def through_ops(view):
    with Pipeline(view, batch_size=99, ops=[SentenceOp(lambda sentence: None)])('train') as loader:
        return len(list(loader))


@pytest.mark.parametrize('use', [by_batches, by_position, through_ops, with_vocabs])
@pytest.mark.parametrize('is_custom', [False, True])
def test_dropped_views_leave_no_ids_alive_or_mapped(sample, mode, use, is_custom, tmp_path):
    text = write(tmp_path / 'pairs', 'a b ||| c\n' * 40)
    data = with_vocabs(Dataset(pairs(), text, **mode)) if is_custom else reference(sample, **mode)
    list(data)
    before = alive(Build | Stage), mapped(tmp_path)
    for start in range(0, 20, 5):
        assert use(data.select(range(start, start + 5)))
    assert (alive(Build | Stage), mapped(tmp_path)) == before
    assert not data._rows.members[0].numericalizer._merged


def test_a_sentence_or_its_fields_keep_their_ids_when_their_view_is_gone(sample, mode):
    data = reference(sample, **mode)
    sentence = data.select([3]).build(99)[0]
    fields = data.select([4]).build(99)[0].fields
    data.select([5]).build(99)
    gc.collect()
    expected = reference(sample).build(99)
    assert plain(sentence.fields['words']) == plain(expected[3].fields['words'])
    assert plain(fields['words']) == plain(expected[4].fields['words'])


def test_a_dropped_dataset_leaves_no_text_and_no_mapping(sample, tmp_path):
    gc.collect()
    n_frames = len(chunk._decompressed)
    data = reference(sample, cache=True).build(99)
    assert str(data[0]) and mapped(tmp_path) and len(chunk._decompressed) > n_frames
    del data
    assert (mapped(tmp_path), len(chunk._decompressed)) == (0, n_frames)


class Analysis:
    def __init__(self, word, field):
        self.stem = word.lower()
        self.field = field.name


@pytest.mark.parametrize('refers_back', [False, True])
def test_a_memo_is_freed_with_its_field(sample, refers_back):
    def entry():
        memo = {}
        field = Field(
            'stems', fn=lambda words: [memo.setdefault(word, Analysis(word, Field('x'))).stem for word in words]
        )
        with_vocabs(Dataset(CoNLL(FORM=field), sample, cache=True)).build(99)
        first = next(iter(memo.values()))
        first.field = field if refers_back else None
        return weakref.ref(first)

    reference_to_entry = entry()
    gc.collect()
    assert reference_to_entry() is None


def test_a_pipeline_drops_the_build_that_an_edit_has_outdated():
    data = reference()
    pipeline = Pipeline(data, batch_size=99)
    counts = []
    for _ in range(3):
        data[0].words = data[0].words[::-1]
        pipeline.get_results()
        counts.append(alive(Build))
    assert counts[1] == counts[2]
