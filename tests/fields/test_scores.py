"""Numbers and several labels for a whole sentence."""

import json

import pytest
import torch

from bucketdata import CSV, Arrow, Batch, CoNLL, Dataset, Field, FormatError, JSONLines, LabelField, Mixture, Text
from tests.fields.encoder.test_encoder import letters
from tests.formats.test_csv import spelled
from tests.helpers import conll, saved_bytes, write

TEXTS = ['a', 'b c d e', 'f g']
SHAPES = [{}, {'pad_to_multiple_of': 8}, {'packed': True}, {'packed': True, 'pad_to_multiple_of': 8}]


def datasets(field, values, tmp_path, mode):
    """The same records as JSON, as CSV and as a table."""
    records = [{'text': text, 'x': value} for text, value in zip(TEXTS, values, strict=True)]
    columns = {'text': letters().encoder('p'), 'x': field}
    yield Dataset(JSONLines(columns), write(tmp_path / 'x.jsonl', '\n'.join(map(json.dumps, records))), **mode)
    yield Dataset(Arrow(columns), records)
    if not isinstance(field, LabelField):
        rows = [['text', 'x'], *(record.values() for record in records)]
        yield Dataset(CSV(columns), write(tmp_path / 'x.csv', spelled(rows)), **mode)


def served(dataset, **options):
    (batch,) = dataset.build(99, **options).loader
    return batch[1][batch.indices.argsort()]


@pytest.mark.parametrize('shape', SHAPES)
@pytest.mark.parametrize('values', [[0.0, 4.5, -1.25], [0, 4.5, 2], [3, 1, 2], [[0.5, 1.0], [2.0, 3.0], [0.0, 0.25]]])
def test_scores_are_numbers_in_every_format_and_shape(values, shape, tmp_path, mode, caplog):
    for dataset in datasets(Field('x', use_vocab=False), values, tmp_path, mode):
        torch.testing.assert_close(served(dataset, **shape), torch.tensor(values))
        assert [len(sentence) for sentence in dataset] == [1, 4, 2] and not caplog.text
        dataset[0].x = values[0]
        torch.testing.assert_close(served(dataset, **shape), torch.tensor(values))


def test_the_public_scores_are_floats_and_are_written_back(corpora, tmp_path):
    path = corpora / 'records/jsts/valid-v1.3.json'
    gold = [json.loads(line)['label'] for line in path.read_text(encoding='utf-8').splitlines()]
    dataset = Dataset(JSONLines({'label': Field('score', use_vocab=False)}), path)
    (batch,) = dataset.build(9999).loader
    assert torch.equal(batch[0], torch.tensor(gold))
    batch.score = gold
    assert saved_bytes(dataset, tmp_path) == path.read_bytes()


@pytest.mark.parametrize(
    ('cell', 'message'),
    [('', 'needs numbers'), ('3,5', 'decimal comma'), ('1_0', 'needs numbers'), ('NaN', 'fn=float')],
)
def test_a_cell_that_is_no_number_is_named_or_skipped(cell, message, tmp_path):
    path = write(tmp_path / 'x.csv', spelled([['text', 'x'], ['a', '1.5'], ['b', cell]]))
    transform = CSV({'text': letters().encoder('p'), 'x': Field('x', use_vocab=False)})
    with pytest.raises(FormatError, match=f'x.csv:3: .*{message}'):
        Dataset(transform, path).build(9)
    assert served(Dataset(transform, path, on_error='skip')).tolist() == [1.5]


def test_scores_do_not_become_classes_in_silence(caplog):
    records = [{'x': 1.5}, {'x': 2.0}]
    LabelField('x', [1.5, 2.0]).build(Dataset(JSONLines({'x': LabelField('x')}), records))
    assert not caplog.text
    for kind in (JSONLines, CSV):
        caplog.clear()
        LabelField('x').build(Dataset(kind({'x': LabelField('x')}), records))
        assert 'use_vocab=False' in caplog.text
    with pytest.raises(FormatError, match='use_vocab=False'):
        Field('x').build(Dataset(JSONLines({'x': Field('x')}), records))


def test_labels_of_whole_cells_by_type_and_by_sentence(tmp_path, mode, caplog):
    path = write(tmp_path / 'x.csv', 'text,x\na,1\nb,0\nc,7\n')
    numbered = Dataset(CSV({'text': letters().encoder('p'), 'x': LabelField('x', ['no', 'yes'], fn=int)}), path, **mode)
    assert served(numbered).tolist() == [1, 0, -100] and 'x.csv:4: ' in caplog.text
    numbered[2].x = 'no'
    assert served(numbered).tolist() == [1, 0, 0] and saved_bytes(numbered, tmp_path).endswith(b'c,0\n')
    served(Dataset(CSV({'text': letters().encoder('p'), 'x': LabelField('x', ['no', 'yes'])}), path, **mode))
    assert 'fn=int' in caplog.text


@pytest.mark.parametrize('shape', SHAPES)
def test_several_labels_are_floats_for_each_class(shape, tmp_path, mode, caplog):
    values = [['owl', 'barn'], [], ['rain']]
    field = LabelField('x', multiple=True)
    for dataset in datasets(field, values, tmp_path, mode):
        found = served(field.build(dataset) and dataset, **shape)
        assert field.labels == ['barn', 'owl', 'rain'] and not caplog.text
        torch.testing.assert_close(found, torch.tensor([[1.0, 1, 0], [0, 0, 0], [0, 0, 1]]))
        assert field.decode(found - 0.5 > 0) == list(map(sorted, values))
        (batch,) = Mixture({'a': dataset.select([2]), 'b': dataset.select([0])}).build(99, **shape).loader
        assert sorted(field.decode(batch[1])) == [['barn', 'owl'], ['rain']]
    with pytest.raises(ValueError, match='logits > 0'):
        field.decode(found - 0.5)


def test_several_labels_are_checked_and_written_back(tmp_path, caplog):
    field = LabelField('x', ['a', 'b', 'c'], multiple=True, ignore='none')
    transform = JSONLines({'text': letters().encoder('p'), 'x': field})
    assert Batch.of(transform, [{'text': 'a', 'x': ['c', 'none', 0]}])[1].tolist() == [[1, 0, 1]] and not caplog.text
    dataset = Dataset(transform, [{'text': 'a', 'x': [2]}, {'text': 'a', 'x': []}, {'text': 'a', 'x': [7, 1]}])
    assert served(dataset).tolist() == [[0, 0, 1], [0, 0, 0], [0, 1, 0]] and ':3: ' in caplog.text
    (batch,) = dataset.loader
    with pytest.raises(FormatError, match='field.decode'):
        batch.x = batch[1] > 0
    batch.x = [['a', 'b'], ['c'], []]
    assert [json.loads(line)['x'] for line in saved_bytes(dataset, tmp_path).splitlines()] == [[0, 1], [2], []]
    for cell, message in (('a|b', 'Make one with fn='), ([0, 1, 0], 'looks like a vector')):
        with pytest.raises(FormatError, match=message):
            Dataset(transform, [{'text': 'a', 'x': cell}]).build(9)


def test_a_score_in_a_comment_or_on_a_line(tmp_path):
    score = Field('x', use_vocab=False)
    path = write(tmp_path / 'x.conllu', '# score = 2.5\n' + conll('a b'))
    assert served(Dataset(CoNLL(FORM=letters().encoder('p'), extra={'# score': score}), path)).tolist() == [2.5]
    lines = Dataset(Text({'a': letters().encoder('p'), 'b': score}), [{'a': 'a b', 'b': '2.5'}], tokenizer=False)
    assert served(lines).tolist() == [2.5]


@pytest.mark.parametrize('shape', SHAPES)
def test_scores_keep_their_shape_in_a_view_and_their_type_in_a_mixture(shape):
    transform = JSONLines({'text': letters().encoder('p'), 'x': Field('x', use_vocab=False)})
    assert served(Dataset(transform, [{'text': 'a b c', 'x': [0.5] * 3}] * 2), **shape).shape == (2, 3)
    mixed = Mixture({str(x): Dataset(transform, [{'text': 'a', 'x': x}] * 2) for x in (1, 2.5)})
    assert {batch[1].dtype for batch in mixed.build(99, max_sentences=1, **shape).loader} == {torch.float32}
