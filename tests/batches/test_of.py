"""`Batch.of` gives what a loader gives."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bucketdata import (
    CSV,
    Arrow,
    Batch,
    Columns,
    CoNLL,
    Dataset,
    Encoding,
    Field,
    FormatError,
    JSONLines,
    LabelField,
    RawField,
    Segments,
    SpanField,
    SubwordField,
    Text,
    Tree,
)
from tests.fields.encoder.test_encoder import letters, rows_of
from tests.helpers import with_vocabs

WORDS = [['ab', 'c', 'd'], ['e']]
TAGGED = [[('ab', 'X'), ('c', 'Y')], [('e', 'X')]]


def words():
    return Field('words', pad='<pad>', bos='<bos>'), SubwordField('chars', pad='<pad>', bos='<bos>')


def with_spans(kind):
    text = letters().encoder('p', after='q', max_pieces=9, stride=1)
    return kind({'text': text, 'spans': SpanField('spans', text)})


CASES = {
    'conll': (lambda: CoNLL(FORM=words(), UPOS=LabelField('tags')), TAGGED),
    'columns': (lambda: Columns({0: letters().encoder('p', root=True), 1: LabelField('tags')}), TAGGED),
    'whole lines': (
        lambda: Columns({0: words(), -1: LabelField('tags')}),
        [[('a', 'N', 1), ('b', 'V', 2)], [('c', 'N', 1)]],
    ),
    'tree': (lambda: Tree(words()), WORDS),
    'text': (lambda: Text({'de': words()}), WORDS),
    'segments': (lambda: Segments(Field('chars', pad='<pad>'), None), ['It rains.', 'a.txt b']),
    'csv': (
        lambda: CSV({'text': letters().encoder('p'), 'label': LabelField('l')}),
        [('a b', 1), {'text': 'c', 'label': 2}],
    ),
    'scores': (
        lambda: Arrow({'text': (letters().encoder('p'), RawField('raw')), 's': Field('s', use_vocab=False)}),
        [{'text': 'a b', 's': 1.5}, {'text': '', 's': 2.0}],
    ),
    'spans': (
        lambda: with_spans(JSONLines),
        [{'q': 'a', 'text': 'b c d e f g h', 'spans': [(2, 5, 'X')]}, {'q': 'a b', 'text': 'c', 'spans': []}],
    ),
}


def plain(value):
    if isinstance(value, Encoding):
        return [each.tolist() for each in (*value.values(), value.sentences, value.to_words(value.input_ids))]
    return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value


@pytest.mark.parametrize('name', CASES)
def test_it_equals_the_batch_of_a_dataset(name):
    make, sentences = CASES[name]
    dataset = with_vocabs(Dataset(make(), sentences))
    n_threads = threading.active_count()
    for training in (True, False):
        dataset.transform.train(training)
        found = Batch.of(dataset.transform, iter(sentences))
        assert threading.active_count() == n_threads
        (expected,) = dataset.build(999, prefetch=0).loader
        assert found.names == expected.names and list(map(plain, found)) == list(map(plain, expected))
        assert torch.equal(found.mask, expected.mask) and found.indices.tolist() == [0, 1]
        assert list(map(plain, Batch.of(dataset.transform, dataset[:]))) == list(map(plain, expected))


def test_a_string_is_a_text_and_predictions_stay_on_the_sentences(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'a.csv').write_text('text\nb\n')
    transform = CSV({'text': letters().encoder('p'), 'label': LabelField('label', ['no', 'yes'])})
    with pytest.raises(FormatError, match=r"<sentences>:1: 'label' is missing.*transform.eval\(\)"):
        Batch.of(transform, ['a'])
    transform.eval()
    batch = Batch.of(transform, ['a.csv', {'text': 'ab c', 'id': 7}], device='meta')
    assert batch.device.type == batch[0].input_ids.device.type == batch[0].characters.device.type == 'meta'
    batch.label = ['no', 'yes']
    assert [(each.p, each.label, each.meta) for each in batch.sentences] == [
        ('a.csv', 'no', {}),
        ('ab c', 'yes', {'id': '7'}),
    ]
    assert rows_of(Batch.of(transform, ['a', 'ab c']).shrink(2).compose(transform)[0]) in (
        [[2, 4, 3], [2, 4, 13, 6, 3]],
        [[2, 4, 13, 6, 3], [2, 4, 3]],
    )


@pytest.mark.parametrize(
    ('make', 'sentences', 'message'),
    [
        (lambda: JSONLines({'a': letters().encoder('p')}), 'a b', 'pass \\[sentence\\]'),
        (lambda: JSONLines({'a': letters().encoder('p')}), [], 'one or more'),
        (lambda: JSONLines({'a': letters().encoder('p')}), ['a', {'b': 'a'}], ":2: 'a' is missing"),
        (lambda: JSONLines({'a': letters().encoder('p')}), ['a', {'a': {'b': 1}}], ":2: field 'p' .*an object"),
        (lambda: JSONLines({'a': letters().encoder('p')}), [['a'] * 100_001], 'exceeds'),
        (
            lambda: JSONLines({'a': Field('w', use_vocab=False), 'b': Field('t', use_vocab=False)}),
            [{'a': [1], 'b': [1, 2]}],
            '2 values for 1',
        ),
        (lambda: JSONLines({'a': Field('w')}), ['a b'], 'must be a list'),
        (lambda: CSV({'a': letters().encoder('p')}), [{'a': None}], "'a' is missing"),
        (
            lambda: JSONLines({'a': letters().encoder('p'), 'b': LabelField('t', ['x'])}),
            [{'a': 'a b', 'b': ['x']}],
            '1 labels for 2',
        ),
        (lambda: Columns({0: letters().encoder('p')}), ['a b'], 'Split'),
        (lambda: CoNLL(FORM=letters().encoder('p')), ['a', 'b'], 'Split'),
        (lambda: CoNLL(FORM=Field('w')), [['a']], 'no vocabulary'),
    ],
)
def test_bad_requests_are_refused(make, sentences, message):
    with pytest.raises(ValueError, match=message):
        Batch.of(make(), sentences)


def test_threads_may_share_a_transform():
    transform = JSONLines({'a': letters().encoder('p', truncate=True, max_pieces=6)})
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda n: rows_of(Batch.of(transform, ['a ' * n])[0]), range(99)))
    assert found == [[[2, *[4] * min(n, 4), 3]] for n in range(99)]
