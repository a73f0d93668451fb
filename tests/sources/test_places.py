"""A sentence's meta, line and document, and what uses them."""

import copy
import json
import pickle
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bucketdata import Arrow, ChartField, Columns, CoNLL, Dataset, Field, JSONLines, RawField, SubwordField, Tree, Vocab
from tests.helpers import conll, pairs, with_vocabs, write

TREEBANK = f'# newdoc id = a\n# text = x = y \n{conll("a b")}# note\n{conll("c")}#newdoc\n{conll("d")}'


def places(sentences):
    return [(sentence.line, sentence.document, sentence.meta) for sentence in sentences]


class Passing(CoNLL):
    def load(self, data, **kwargs):
        yield from super().load(data, **kwargs)


@pytest.mark.parametrize(
    ('transform', 'name', 'text', 'expected'),
    [
        *(
            (kind(), 'x', TREEBANK, [(1, 0, {'newdoc id': 'a', 'text': 'x = y'}), (6, 0, {}), (9, 1, {})])
            for kind in (CoNLL, Passing)
        ),
        (CoNLL(), 'x.txt', '\na b\n\n\nc\n', [(2, 0, {}), (5, 0, {})]),
        (Columns({0: None}), 'x', '-DOCSTART- O\n\n# id = 1\na O\n\n-DOCSTART- O\n# =\n\n-DOCSTART- O\n', None),
        (Tree(), 'x', '(S (N a)\n  (N b))\n\n(S (N c))', [(1, 0, {}), (4, 0, {})]),
        (JSONLines({'w': None}), 'x', '{"w": ["a"], "id": [7]}\n\n{"w": ["b"]}', [(1, 0, {'id': [7]}), (3, 0, {})]),
        (Arrow({'w': None}), 'x', None, [(1, 0, {'id': 7}), (2, 0, {'id': 8})]),
    ],
)
def test_every_format_knows_its_places(transform, name, text, expected, tmp_path, mode, chunk_bytes):
    chunk_bytes(10)
    path, options = tmp_path / name, {}
    if text is None:
        pq.write_table(pa.table({'w': [['a'], ['b']], 'id': [7, 8]}), path)
    else:
        write(path, text.replace('\n', '\r\n'))
    if expected is None:
        expected, options = [(3, 0, {'id': '1'}), (7, 1, {})], {'comments': '# id'}
    twice = expected + [(line, document + expected[-1][1] + 1, meta) for line, document, meta in expected]
    for _ in range(2):
        dataset = Dataset(transform, [path, path], **options, **mode)
        assert places(dataset[::-1]) == twice[::-1]
    assert places(map(copy.deepcopy, dataset)) == places(pickle.loads(pickle.dumps(dataset))) == twice


def test_a_mark_counts_though_its_sentence_is_left_out(tmp_path, mode):
    path = write(tmp_path / 'x', f'{conll("a")}# newdoc\nfaulty\n\n{conll("b")}')
    assert [sentence.document for sentence in Dataset(CoNLL(), path, on_error='skip', **mode)] == [0, 1]


def test_a_users_own_names_win_and_batches_list_ours(tmp_path):
    dataset = Dataset(CoNLL(FORM=RawField('line')), write(tmp_path / 'x', TREEBANK)).build(99)
    dataset[0].meta = 'mine'
    (batch,) = dataset.select([0, 2]).build(99).loader
    assert (batch.line, batch.meta, batch.document) == ([('a', 'b'), ('d',)], ['mine', {}], [0, 1])
    assert [sentence.line for sentence in Dataset(CoNLL(), [['a', 'b'], ['c']])] == [1, 2]


@pytest.mark.parametrize('seed', range(10))
def test_a_split_by_document_keeps_documents_whole(seed, tmp_path, mode, chunk_bytes):
    chunk_bytes(300)
    sizes = random.Random(seed).choices(range(1, 9), k=3 + 4 * seed)
    text = ''.join('# newdoc\n' + conll(*[f'd{number}'] * size) for number, size in enumerate(sizes))
    dataset = Dataset(CoNLL(FORM=RawField('words')), write(tmp_path / 'x', text), **mode)
    parts = dataset.split([0.8, 0, 0.1, 0.1], seed=seed, by_document=True)
    assert sorted(sentence.index for part in parts for sentence in part) == list(range(sum(sizes)))
    assert sum(len(set(part.words)) for part in parts) == len(sizes)
    assert [bool(len(part)) for part in parts] == [True, False, True, True]
    assert len(sizes) < 20 or abs(len(parts[0]) - 0.8 * sum(sizes)) <= 4


def test_documents_of_other_corpora_and_of_ones_own(tmp_path):
    transform, path = CoNLL(), write(tmp_path / 'x', conll('a', 'b'))
    one, other = Dataset(transform, path), Dataset(transform, write(tmp_path / 'y', conll('a', 'b')))
    assert list(map(len, Dataset.concat([one, other]).split([0.5, 0.5], by_document=True))) == [2, 2]
    with pytest.raises(ValueError, match='1 document.*sentence.document'):
        one.split([0.5, 0.5], by_document=True)
    own = Dataset(pairs(), write(path, 'a ||| b\nc ||| d\n'))
    with pytest.raises(ValueError, match='Set sentence.document'):
        own.split([0.5, 0.5], by_document=True)
    for dataset in (one, own):
        dataset[0].document, dataset[1].document = 'ab'
        assert list(map(len, dataset.split([0.5, 0.5], by_document=True))) == [1, 1]
    path = write(path, ''.join(json.dumps({'w': ['a'], 'doc': doc}) + '\n' for doc in 'aba'))
    parts = Dataset(JSONLines({'w': None, 'doc': RawField('document')}), path).split([0.5, 0.5], by_document=True)
    assert sorted(part.document for part in parts) == [['a', 'a'], ['b']]


@pytest.mark.parametrize(
    'make',
    [
        lambda: Columns({0: None, 1: Field('tags')}),
        lambda: Columns({0: None, 1: Field('tags', fn=list)}),
        lambda: Columns({0: None, 1: SubwordField('tags')}),
        lambda: Columns({0: None}, rest=ChartField('tags')),
    ],
)
def test_an_unseen_label_is_reported_with_its_line(make, tmp_path, mode, caplog):
    transform = make()
    transform.flattened_fields[0].vocab = Vocab({'O': 1})
    # A copy under another name hits the same layers.
    for name in ('x', 'y'):
        dataset = Dataset(transform, write(tmp_path / name, 'a O\n\nb O\n\n# id = 3\nc O\nd X\ne Y\n'), **mode)
        for data in (dataset.select([2, 1]), dataset):
            caplog.clear()
            data.build(9, chunk_size=2)
            assert data is dataset or f"{name}:7: field 'tags' has no unk" in caplog.text


def test_a_special_token_among_predictions_is_reported_with_its_line(tmp_path, caplog):
    dataset = with_vocabs(Dataset(CoNLL(UPOS=Field('tags', pad='<pad>')), write(tmp_path / 'x', TREEBANK)))
    dataset[0].tags = ['X', '<pad>']
    dataset.save(tmp_path / 'out')
    assert 'x:4.' in caplog.text
