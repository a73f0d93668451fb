import copy
import pickle
import threading
import warnings

import dill
import pytest
import torch

from bucketdata import Batch, Columns, CoNLL, Dataset, Field, FormatError, RawField, StateError, Tree, per_token
from tests.helpers import (
    Pairs,
    PairSentence,
    conll,
    epoch,
    ids_of,
    pairs,
    reference,
    reference_transform,
    run_python,
    saved_bytes,
    with_vocabs,
    write,
)


@pytest.fixture
def small(tmp_path):
    return write(tmp_path / 'small.conllu', conll('A b c', 'd', 'e f'))


def test_max_len_counts_bos_acts_at_build_and_keeps_source_numbers(small, mode, caplog):
    dataset = reference(small, max_len=4, **mode)
    assert (len(dataset), 'c' in dataset.transform.FORM[0].vocab) == (3, True)
    dataset.build(10)
    assert (list(dataset.words), dataset.sizes) == ([('d',), ('e', 'f')], [2, 3])
    assert [sentence.index for sentence in dataset] == [1, 2]
    assert next(iter(dataset.loader)).indices.tolist() == Batch(dataset[:]).indices.tolist() == [0, 1]
    assert 'left out 1 of 3' in caplog.text
    assert [len(reference(small, max_len=n, **mode).build(10)) for n in (None, 0, 1)] == [3, 3, 0]


def test_raw_values_are_exposed_for_active_fields_only(small, mode):
    dataset = reference(small, **mode)
    assert isinstance(dataset.words, list) != bool(mode)
    assert list(dataset.words) == list(dataset.chars) == [('A', 'b', 'c'), ('d',), ('e', 'f')]
    assert (dataset.arcs[0], dataset[-1].words, [len(s) for s in dataset[1:]]) == (('0', '1', '2'), ('e', 'f'), [2, 3])
    dataset.transform.eval()
    assert not any(hasattr(dataset, name) for name in ('arcs', 'lemmas', 'loader', 'sizes'))
    with pytest.raises(IndexError):
        dataset[3]


def test_unknown_keywords_pass_but_near_misses_warn(small):
    config = dict.fromkeys(['train', 'dev', 'path', 'seed', 'buckets', 'workers', 'even', 'encoder', 'fix_len', 'lang'])
    with warnings.catch_warnings():
        warnings.simplefilter('error')
        assert len(Dataset(CoNLL(), data=small, batch_size=5, **config)) == 3
    with pytest.warns(UserWarning, match='max_len='):
        Dataset(CoNLL(), small, max_length=3)


def test_each_build_makes_a_fresh_loader_and_earlier_ones_keep_working(sample, mode):
    dataset = reference(sample, **mode)
    assert dataset.build(200, 4, True) is dataset
    first = dataset.loader
    expected = epoch(first)
    assert epoch(dataset.build(200, 4, True).loader) == expected
    dataset.transform.CPOS.vocab = dataset.transform.FORM[0].vocab
    dataset.max_len = 9
    dataset.build(50)
    first.set_epoch(1)
    assert epoch(first) == expected
    assert sorted(i for members in dataset.buckets.values() for i in members) == list(range(len(dataset)))


def test_edits_survive_a_rebuild_and_are_numericalised(small):
    dataset = reference(small).build(10)
    dataset[1].words = ['e']
    assert ids_of(dataset.build(10))[1]['words'] == ids_of(dataset)[2]['words'][:2]


def test_natural_results_for_the_smallest_inputs(tmp_path, mode):
    empty = reference(write(tmp_path / 'empty.conllu', ''), **mode).build(10, 8, shuffle=True, rank=0, world_size=2)
    assert (len(empty), len(empty.loader), epoch(empty.loader), empty.buckets) == (0, 0, [], {})
    assert empty.loader.state_dict()['epoch'] == 2
    one = reference(write(tmp_path / 'one.conllu', conll('a')), **mode).build(10, 8, shuffle=True)
    assert (one.buckets, len(epoch(one.loader))) == ({2.0: [0]}, 1)
    assert len(reference([]).build(10).loader) == 0


def test_clear_errors_for_bad_arguments(small, tmp_path, mode):
    with pytest.raises(FileNotFoundError, match='nowhere.conllu'):
        Dataset(CoNLL(), str(tmp_path / 'nowhere.conllu'), **mode)
    with pytest.raises(FileNotFoundError, match='cache=True needs a file'):
        Dataset(CoNLL(), [['a']], cache=True)
    with pytest.raises(ValueError, match='More than one field'):
        Dataset(CoNLL(FORM=Field('a'), LEMMA=Field('a')), small)
    with pytest.raises(ValueError, match="cannot be called 'index'"):
        Dataset(CoNLL(FORM=Field('index')), small)
    dataset = reference(small, **mode)
    for name, value in {'batch_size': 0, 'n_buckets': 0, 'prefetch_factor': 2, 'size_by': 'x', 'seed': -1}.items():
        with pytest.raises(ValueError, match=name):
            dataset.build(**{'batch_size': 9, name: value})
    with pytest.raises(StateError, match='no cache'):
        reference(small).verify()


def test_a_raw_or_inactive_first_field_leaves_the_length_to_the_next(small):
    transform = CoNLL(ID=Field('ids'), FORM=(RawField('texts'), None, Field('words', bos='<s>')))
    batch = next(iter(with_vocabs(Dataset(transform, small)).build(99).loader))
    assert (batch.names, batch.lens.tolist(), batch[0][1]) == (['texts', 'words'], [4, 2, 3], ('d',))
    assert Dataset(CoNLL(FORM=RawField('texts')), small).build(99).sizes == [3, 1, 2]


def test_an_appended_slot_belongs_to_one_transform_and_holds_predictions(small):
    dataset = reference(small).build(99)
    for _ in range(2):
        dataset.transform.append(Field('probs'))
    dataset.transform.load_state_dict(dataset.transform.state_dict())
    assert (len(dataset.transform), len(CoNLL())) == (11, 10)
    (batch,) = dataset.loader
    batch.probs = torch.eye(3)
    assert len(batch.names) == 5
    assert torch.equal(torch.stack(dataset.probs), torch.eye(3))


@pytest.mark.parametrize(
    'copier', [lambda x: pickle.loads(pickle.dumps(x)), lambda x: dill.loads(dill.dumps(x)), copy.deepcopy]
)
@pytest.mark.parametrize('fn', [None, lambda tags: tags[::-1]])
def test_a_dataset_pickles_with_lambdas_and_predictions(sample, mode, copier, fn):
    transform = reference_transform()
    transform.CPOS.fn = fn
    dataset = with_vocabs(Dataset(transform, sample, max_len=20, **mode)).build(200, 4, True)
    dataset[0].rels = ['x'] * len(dataset[0].words)
    twin = copier(dataset)
    assert (epoch(twin.loader), list(twin.rels)) == (epoch(dataset.loader), list(dataset.rels))
    assert twin[0].transform is twin.transform
    # Paths and sizes take about 6 kB, by the length of tmp_path. One field's ids would add over 4 kB.
    assert not mode or len(pickle.dumps(dataset)) - len(dill.dumps(transform)) < 8000


def test_a_sentence_pickles_without_its_corpus(sample):
    sentence = reference(sample).build(99)[5]
    sentence.tags = ['T'] * len(sentence.words)
    twin = pickle.loads(pickle.dumps(sentence))
    assert len(pickle.dumps(sentence)) < sample.stat().st_size / 10
    assert (str(twin), twin.index, len(twin)) == (str(sentence), 5, len(sentence))
    assert torch.equal(twin.fields['chars'], sentence.fields['chars'])
    assert ('words' in sentence, 'x' in sentence, sentence.maps['rels']) == (True, False, 7)


def test_a_slice_of_sentences_makes_a_dataset(sample):
    dataset = reference(sample).build(99)
    for part in (dataset[10:20], iter(dataset[10:20]), torch.utils.data.Subset(dataset, range(10, 20))):
        assert ids_of(Dataset(dataset.transform, part).build(99)) == ids_of(dataset)[10:20]


def test_errors_in_a_fn_name_the_sentence(small, mode):
    def refuse(word):
        if word == 'f':
            raise ValueError('no f')
        return 1

    for fn, line in ((per_token(refuse), 8), (lambda words: list(map(refuse, words)), 7)):
        with pytest.raises(FormatError, match=rf"small.conllu:{line}: field 'w'.*no f"):
            Dataset(CoNLL(FORM=Field('w', use_vocab=False, fn=fn)), small, n_jobs=2, **mode).build(9, chunk_size=1)
    for fn in (per_token(lambda word: next(iter(()))), lambda words: next(iter(()))):
        with pytest.raises(RuntimeError, match='StopIteration'):
            Dataset(CoNLL(FORM=Field('w', use_vocab=False, fn=fn)), small, **mode).build(9)
    with pytest.raises(ZeroDivisionError):
        Dataset(CoNLL(FORM=Field('w', use_vocab=False, fn=lambda words: 1 / 0)), small, **mode).build(9)


class Weighted(PairSentence):
    @property
    def size(self):
        return len(self.fields['source']) + len(self.fields['target'])

    def numericalize(self, fields):
        super().numericalize(fields)
        self.fields.update({field.name: self.fields[field.name] + 100 for field in fields})
        return self


class WeightedPairs(Pairs):
    sentence_class = Weighted


@pytest.fixture
def parallel(tmp_path):
    return write(tmp_path / 'pairs.txt', 'a b ||| x\nc ||| \nb a c ||| y x z\n')


def test_a_users_own_format_works_and_survives_the_cache(parallel, mode, tmp_path):
    for _ in range(2):
        dataset = with_vocabs(Dataset(pairs(), parallel, **mode)).build(99)
        (batch,) = dataset.loader
        assert [field.tolist() for field in batch] == [
            [[2, 3, 0], [4, 0, 0], [3, 2, 4]],
            [[2, 1, 0, 0], [1, 0, 0, 0], [3, 2, 4, 1]],
        ]
        assert (type(dataset[2]), dataset[2].note, dataset.transform.n_lines) == (PairSentence, {'line': 3}, 3)
        assert saved_bytes(dataset, tmp_path) == parallel.read_bytes()
        batch.target = [['p'], ['q'], ['r']]
        with dataset.writer(tmp_path / 'out') as writer:
            writer.write(batch)
        assert (tmp_path / 'out').read_text() == 'a b ||| p\nc ||| q\nb a c ||| r\n'


def test_a_sentences_own_size_and_numericalize_are_used(parallel, mode):
    dataset = with_vocabs(Dataset(pairs(WeightedPairs), parallel, **mode)).build(99)
    (batch,) = dataset.loader
    assert (dataset.sizes, batch.lens.tolist(), batch.source[1].tolist()) == ([4, 2, 7], [2, 1, 3], [104])


def test_a_built_in_formats_load_can_be_overridden(sample, mode):
    class EveryOther(CoNLL):
        def load(self, data, **kwargs):
            return list(super().load(data, **kwargs))[::2]

    whole, transform = reference(sample).build(99), reference_transform(EveryOther)
    transform.load_state_dict(whole.transform.state_dict())
    dataset = Dataset(transform, sample, **mode).build(99)
    assert ids_of(dataset) == ids_of(whole)[::2]
    assert (str(dataset[1]), dataset[1].index) == (str(whole[2]), 2)


def test_a_pool_works_from_any_thread(sample, chunk_bytes):
    chunk_bytes(20_000)
    results = []
    thread = threading.Thread(target=lambda: results.append(ids_of(reference(sample, cache=True, n_jobs=2).build(99))))
    thread.start()
    thread.join()
    assert results == [ids_of(reference(sample).build(99))]


def test_a_script_needs_no_main_guard_and_exits_in_the_middle_of_a_pass(sample, tmp_path):
    script = f"""
import multiprocessing, sys
from bucketdata import CoNLL, Dataset, Field
assert not {{'pandas', 'pathos', 'nltk', 'transformers'}} & set(sys.modules)
field = Field('words', fn=lambda words: words[::-1])
dataset = Dataset(CoNLL(FORM=field), {str(sample)!r}, cache=True, n_jobs=2)
field.build(dataset)
multiprocessing.set_start_method('fork')  # For the loader's workers, which Python 3.14 would not fork.
batches = iter(dataset.build(100, n_workers=1, chunk_size=50).loader)
print(len(next(batches)) > 0)
"""
    result = run_python(write(tmp_path / 'script.py', script))
    assert (result.stdout, result.stderr) == ('True\n', '')


def test_a_subclasss_getitem_is_used(small):
    class Muted(Dataset):
        def __getitem__(self, index):
            sentence = super().__getitem__(index)
            sentence.fields['arcs'] = sentence.fields['arcs'] * 0
            return sentence

    (batch,) = with_vocabs(Muted(reference_transform(), small)).build(99).loader
    assert (batch.fields['arcs'].any(), batch.step_tokens, batch.indices.tolist()) == (False, 9, [0, 1, 2])


@pytest.mark.parametrize('sentence', [{'FORM': ['a', 'b', 'c']}, {'a', 'b'}, b'ab'], ids=['dict', 'set', 'bytes'])
def test_a_sentence_that_only_iterates_like_tokens_is_refused(sentence):
    words = RawField('words')
    for transform in (CoNLL(FORM=words), Columns({0: words}), Tree(WORD=words)):
        for read in (Dataset, Batch.of):
            with pytest.raises((FormatError, TypeError), match='expected a list of tokens'):
                read(transform, [['fine'], sentence])
