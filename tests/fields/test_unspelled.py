"""A vocabulary whose tokens are not Python strings yet behaves as one whose tokens are."""

import copy
import pickle
import random
from collections import Counter

import pytest

from bucketdata import CoNLL, Dataset, Field, Vocab
from bucketdata.arrays.strings import Strings
from bucketdata.cli.main import main
from bucketdata.fields import keys
from bucketdata.support.fingerprint import Fingerprinter, fingerprint
from tests.helpers import conll, epoch, reference, reference_transform, through_checkpoint, write

LETTERS = "aAbΣσİß'\\😀\x01"


def random_words(rng, count, letters=LETTERS):
    return [
        rng.choice(['', 'a' * 7, 'A' * 8]) + ''.join(rng.choices(letters, k=rng.randint(1, 3))) for _ in range(count)
    ]


@pytest.mark.parametrize('seed', range(10))
def test_tables_of_strings_agree_with_python(seed):
    rng = random.Random(seed)
    words = [*random_words(rng, rng.choice([0, 1, 300]), LETTERS + '\0'), *[''] * (seed % 2)]
    table = Strings.of(['before', *words, 'after']).between(1, len(words) + 1)
    distinct, places = table.distinct()
    assert list(distinct) == sorted(set(words)) and distinct.take(places) == words
    assert list(table.lower()) == [word.lower() for word in words]
    points, lengths = table.code_points()
    assert ''.join(map(chr, points)) == ''.join(words) and lengths.tolist() == list(map(len, words))
    known = sorted(set(words) - set(words[:3]))
    assert list(distinct.without([*words[:3], 7, 'absent'])) == known
    assert Strings.of(known).places_of(table).tolist() == [known.index(w) if w in known else -1 for w in words]


@pytest.mark.parametrize('specials', [{}, {'pad': 'a', 'unk': '<unk>'}, {'pad': 0, 'unk': 'b', 'bos': 'b'}])
def test_ids_warnings_digests_and_pickles_are_those_of_a_spelled_one(tmp_path, mode, specials, caplog, monkeypatch):
    monkeypatch.setattr('bucketdata.arrays.interned._TYPES_AT_ONCE', 50)
    rng = random.Random(0)
    sentences = [random_words(rng, 5) for _ in range(80)]
    path = write(tmp_path / 'a.conllu', conll(*map(' '.join, sentences)))
    ours = Field('words', lower=True, **specials)
    spelled = Field('words', lower=True, **specials)
    counts = Counter(word.lower() for sentence in sentences for word in sentence)
    spelled.vocab = Vocab(counts, 2, spelled.specials, spelled.unk_index)

    def fresh():
        vars(ours).pop('vocab', None)
        return ours.build(Dataset(CoNLL(FORM=ours), path, **mode), 2).vocab

    def served(field):
        caplog.clear()
        return epoch(Dataset(CoNLL(FORM=field), path).build(99).loader), caplog.messages

    assert len(fresh()) == ours.vocab.n_init == len(spelled.vocab)
    assert served(ours) == served(spelled) and ours.vocab._unspelled
    assert keys.table_digest(fresh(), Fingerprinter()) == fingerprint(keys.lookup_table(spelled.vocab))
    assert fingerprint(fresh()) == fingerprint(spelled.vocab)
    for copied in (pickle.loads(pickle.dumps(fresh())), copy.deepcopy(fresh()), copy.copy(fresh())):
        assert vars(copied) == vars(spelled.vocab)
    assert vars(fresh()) == vars(spelled.vocab)
    fresh().itos = ['mine']
    assert len(ours.vocab) == 1 and ours.vocab.stoi == spelled.vocab.stoi
    fresh().unk_index = 5
    assert ours.vocab['absent'] == 5
    assert fresh().update(['new']).itos == spelled.vocab.update(['new']).itos


def test_a_later_run_spells_out_no_vocabulary(sample, monkeypatch):
    monkeypatch.setattr(keys, '_TOKENS_WORTH_A_NOTE', 0)
    monkeypatch.setattr(keys, '_digests', {})
    expected = epoch(reference(sample, cache=True).build(300).loader)
    keys._digests.clear()
    warm = reference(sample, cache=True)
    assert epoch(warm.build(300).loader) == expected
    assert all(field.vocab._unspelled for field in warm.transform.FORM)
    main(['cache', 'prune', str(sample.parent), '--all', '--yes'])
    assert not list((sample.parent / '.bucketdata').iterdir())


def test_a_stoi_that_was_changed_by_hand_is_cached_and_restored(sample, mode):
    data = reference(sample, **mode)
    vocab = data.transform.FORM[0].vocab
    vocab.stoi['the'] = 4
    for _ in range(2):
        restored = Dataset(reference_transform(), sample)
        restored.transform.load_state_dict(through_checkpoint(data.transform.state_dict()))
        assert epoch(restored.build(300).loader) == epoch(data.build(300).loader)
        vocab.stoi = {token: number for token, number in vocab.items() if number < 9}


@pytest.mark.parametrize(
    'change',
    [
        "ids['a'] = 9",
        "del ids['a']",
        "ids |= {'c': 2}",
        'ids.clear()',
        "ids.pop('a')",
        'ids.popitem()',
        "ids.setdefault('c', 2)",
        'ids.update(a=9)',
        'ids.unk_index = 1',
    ],
)
def test_a_vocabulary_is_read_again_only_after_a_change(change, monkeypatch):
    vocab = Vocab({'a': 1, 'b': 1})
    untouched = fingerprint(vocab)
    before = keys.table_digest(vocab, Fingerprinter())
    with monkeypatch.context() as patch:
        patch.setattr(keys, '_entries_digest', None)
        assert keys.table_digest(vocab, Fingerprinter()) == before and fingerprint(vocab) == untouched
    exec(change, {'ids': vocab.stoi})
    assert keys.table_digest(vocab, Fingerprinter()) == fingerprint(keys.lookup_table(vocab)) != before
