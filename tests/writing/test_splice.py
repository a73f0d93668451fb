"""Columns that are spliced into many sentences give what rendering each sentence gives, faults included."""

import enum
import logging
import random
import re
import shutil

import numpy as np
import pytest

from bucketdata import Columns, CoNLL, CustomField, Dataset, Field, FormatError, JSONLines, Part, RawField, StateError
from bucketdata.formats.columns.format import ColumnsFormat
from bucketdata.formats.conll.format import CoNLLFormat
from tests.helpers import conll, saved_bytes, write

WORDS = ['a', 'é', '_', '1-2', 'longer', '#']
ODD = ['', ' ', 'a b', 'a\tb', 'a\n', '\xa0', '#', '=', '<pad>', '1.1:x', '-1', None, 1.0, True, -1, 9, ['x'], 'x']


def treebank(rng):
    """The text, the transform, the reader's options and the fields to assign to."""
    is_ragged = rng.random() < 0.2
    sentences = []
    for _ in range(rng.randint(1, 7)):
        rest = ['r'] * rng.randint(0, 2 * is_ragged)
        lines = rng.sample(['# sent_id = 1', '#\tx'], rng.randint(0, 2))
        n_words = rng.choice([1, 2, 3, 3, 101])
        for n in range(1, n_words + 1):
            if n < n_words and rng.random() < 0.1:
                lines.append('\t'.join([f'{n}-{n + 1}', *'_' * 9]))
            lines.append('\t'.join([str(n), *rng.choices(WORDS, k=5), '0', 'dep', '_', '_', *rest]))
            if rng.random() < 0.1:
                lines.append('\t'.join([f'{n}.1', *'_' * 9, *rest]))
        sentences.append(lines)
    names = {'FORM': 'words', 'UPOS': 'tags', 'HEAD': 'arcs', 'DEPREL': 'rels', 'DEPS': 'deps', 'MISC': 'misc'}
    fields = {slot: RawField(name) for slot, name in names.items()}
    fields['UPOS'] = Field('tags', pad='<pad>')
    options = {'ragged': is_ragged, 'empty_nodes': rng.random() < 0.2}
    return sentences, CoNLL(**fields), options, list(names.values())


def column_file(rng):
    gaps = rng.choice([['\t'], ['\t'], [' '], [' ', '  ', ' \t'], ['|']])
    width = rng.choice([2, 3, 3, 3])
    sentences = []
    for _ in range(rng.randint(1, 7)):
        lines = ['# id = a b c'] * (rng.random() < 0.2)
        for _ in range(rng.randint(1, 3)):
            lines.append(rng.choice(WORDS) + ''.join(rng.choice(gaps) + rng.choice(WORDS) for _ in range(1, width)))
        sentences += [['-DOCSTART-']] * (rng.random() < 0.1) + [lines]
    keys = [0, 1, 2]
    if rng.random() < 0.3:
        keys = ['w', 't', 'c']
        sentences[0].insert(0, gaps[0].join(keys[:width]))
    fields = [RawField('words'), Field('tags', pad='<pad>'), RawField('chunks')]
    transform = Columns(dict(zip(keys, fields, strict=True)), targets=keys[2:])
    transform.eval()
    return sentences, transform, {'sep': gaps[0]}, [each.name for each in fields]


def new_cell(rng, name, length):
    usual = [0, 1, length, '1', '_'] if name == 'arcs' else ['X', 'yy', 'ü', '7']
    cell = rng.choices(usual, k=length)
    if rng.random() < 0.06:
        cell[-1] = rng.choice(ODD)
    if rng.random() < 0.01:
        cell.append('X')
    if name == 'arcs' and rng.random() < 0.2:
        return np.zeros(length, np.int64)
    return rng.choice([list, list, tuple])(cell)


def random_job(seed, folder, records):
    """The file that some edits and predictions give and the warnings about it, or else the error and its step."""
    rng = random.Random(seed)
    sentences, transform, options, names = rng.choice([treebank, column_file])(rng)
    if rng.random() < 0.2:
        sentences.append(['faulty\tline\t\t1\t2'])
    newline = rng.choice(['\n', '\n', '\r\n'])
    paragraphs = (''.join(line + rng.choice([''] * 19 + [' ']) + newline for line in lines) for lines in sentences)
    text = newline.join(paragraphs)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    path = write(folder / 'x', text.rstrip() if rng.random() < 0.2 else text)
    is_cached = rng.random() < 0.4
    options |= {'cache': True, 'bin': folder / 'bin'} if is_cached else {}
    data = Dataset(transform, [path] * rng.choice([1, 1, 2]), on_error='skip', **options)
    transform[transform.fields.index('CPOS') if isinstance(transform, CoNLL) else 1].build(data)
    if rng.random() < 0.3:
        data = data.select(rng.choices(range(len(data)), k=len(data)))
    data.build(rng.choice([1, 8, 999]))
    lengths = [len(sentence.words) for sentence in data]
    blank = rng.random() < 0.15
    steps = []

    def run(write_batch):
        for _ in range(rng.randint(1, 2)):
            chosen = rng.sample(names, rng.randint(1, 2))
            for batch in data.loader:
                steps.append(batch.indices.tolist())
                for name in chosen:
                    setattr(batch, name, [new_cell(rng, name, lengths[index]) for index in steps[-1]])
                if rng.random() < 0.2:
                    index = rng.randrange(len(data))
                    name = rng.choice(names)
                    setattr(data[index], name, new_cell(rng, name, lengths[index]))
                if rng.random() < 0.9:
                    write_batch(batch)
        steps.append('end')

    records.clear()
    try:
        if is_cached or rng.random() < 0.5:
            with data.writer(folder / 'out', blank=blank) as writer:
                run(writer.write)
        else:
            run(lambda batch: None)
            data.save(folder / 'out', blank=blank)
    except (ValueError, StateError) as error:
        return type(error).__name__, re.sub(r'\.out\.[^/]*', '', str(error)), steps
    return (folder / 'out').read_bytes(), [each.getMessage() for each in records if each.levelno >= logging.WARNING]


@pytest.mark.parametrize('first', [0, 20])
def test_spliced_columns_give_what_rendered_sentences_do(first, tmp_path, monkeypatch, caplog, chunk_bytes):
    def outcomes():
        return [random_job(seed, tmp_path / 'job', caplog.records) for seed in range(first, first + 20)]

    chunk_bytes(300)
    monkeypatch.setattr('os.fsync', lambda file: None)
    monkeypatch.setattr('bucketdata.writing.splicing._RUN', 2)
    monkeypatch.setattr('bucketdata.writing.splicing._SPLICED_AT_ONCE', 3)
    spliced = outcomes()
    for format in (CoNLLFormat, ColumnsFormat):
        monkeypatch.setattr(format, '_cell_rule', lambda self, column: None)
    assert spliced == outcomes()
    assert sum(isinstance(outcome[0], bytes) for outcome in spliced) >= 10


@pytest.mark.parametrize('is_view', [False, True])
def test_a_parsers_predictions_are_written_without_making_or_rendering_a_sentence(tmp_path, mode, monkeypatch, is_view):
    transform = CoNLL(HEAD=Field('arcs', use_vocab=False, fn=CoNLL.get_arcs), DEPREL=RawField('rels'))
    data = Dataset(transform, write(tmp_path / 'x', conll('a b', 'c d')), **mode)
    data = (data.select([0, 1]) if is_view else data).build(99)
    (batch,) = data.loader
    monkeypatch.delattr('bucketdata.transforms.cells.ChunkSentence._at')
    monkeypatch.setattr(CoNLLFormat, 'render', None)
    with data.writer(tmp_path / 'out') as writer:
        batch.arcs = [[2, 0]] * 2
        batch.rels = [['nsubj', 'root']] * 2
        writer.write(batch)
    rows = [line.split('\t')[6:8] for line in (tmp_path / 'out').read_text().splitlines() if line]
    assert rows == [['2', 'nsubj'], ['0', 'root']] * 2


def test_a_shrunk_batch_shares_its_predictions_with_the_whole(tmp_path, mode):
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), write(tmp_path / 'x', 'a\tO\n\n' * 2), **mode)
    (batch,) = data.build(9).loader
    batch.tags = [['P']] * 2
    half = batch.shrink()
    assert half.sentences[0].tags == ['P']
    half.tags = [['Q']]
    assert sorted(sentence.tags for sentence in batch.sentences) == [['P'], ['Q']]


def test_a_cell_that_a_field_changes_in_place_is_still_a_prediction(tmp_path):
    class Noting(CustomField):
        parts = {'size': Part(())}

        def encode(self, cell):
            return {'size': len(cell)}

        def to_cell(self, value, cell):
            cell['note'] = value
            return cell

    path = write(tmp_path / 'x.jsonl', '{"w": ["a"], "n": {"id": 1}}\n')
    data = Dataset(JSONLines({'w': RawField('w'), 'n': Noting('n')}, aligned=False), path)
    next(iter(data.build(9).loader)).n = ['P']
    assert saved_bytes(data, tmp_path, 'out.jsonl') == b'{"w": ["a"], "n": {"id": 1, "note": "P"}}\n'
    assert not data[0].fields.overlay.edits


def test_a_line_that_would_be_too_long_is_refused_when_its_batch_is_written(tmp_path):
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), write(tmp_path / 'x', 'a\tO\n\n')).build(9)
    (batch,) = data.loader
    with data.writer(tmp_path / 'out') as writer:
        batch.tags = [['x' * (1 << 20)]]
        with pytest.raises(FormatError, match='exceeds 1 MiB'):
            writer.write(batch)
        batch.tags = [['x']]


def test_parts_are_refused_by_a_dataset_whose_sentences_have_other_tokens(tmp_path):
    path = write(tmp_path / 'x', conll('a').rstrip() + '\n1.1\tb' + '\t_' * 8 + '\n\n')
    transform = CoNLL(UPOS=RawField('tags'))
    data = Dataset(transform, path, encoding='latin-1').build(9)
    with pytest.raises(FormatError) as caught, data.writer(tmp_path / 'out') as writer:
        (batch,) = data.loader
        batch.tags = [['Ω']]
        writer.write(batch)
    parts = re.search("parts='(.*)'", str(caught.value))[1]
    with pytest.raises(StateError, match='options that it had then'):
        Dataset(transform, path, empty_nodes=True).save(tmp_path / 'out', parts=parts)
    Dataset(transform, path).save(tmp_path / 'out', parts=parts)
    assert (tmp_path / 'out').read_text() == path.read_text().replace('X', 'Ω')


def test_a_later_column_is_written_beside_objects_that_cannot_be_merged(tmp_path, caplog):
    transform = Columns(dict(enumerate(map(RawField, 'wtc'))))
    data = Dataset(transform, write(tmp_path / 'x', 'a\tO\tO\n\n'), cache=True).build(9)
    with data.writer(tmp_path / 'out') as writer:
        for name, value in (('t', enum.Enum('Tag', 'A').A), ('c', 'C')):
            (batch,) = data.loader
            setattr(batch, name, [[value]])
            writer.write(batch)
    assert (tmp_path / 'out').read_text() == 'a\tTag.A\tC\n\n' and not caplog.text
