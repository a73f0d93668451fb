import os
import random

import pytest

from bucketdata import FormatError, StateError
from tests.helpers import conll, reference, saved_bytes, write


def predict(batch):
    batch.rels = [[rel.upper() for rel in sentence.rels] for sentence in batch.sentences]
    return batch


def predicted(path, max_len):
    blocks = [[line.split('\t') for line in block.split('\n')] for block in path.read_text().split('\n\n')]
    for block in blocks:
        words = [row for row in block if len(row) == 10]
        for row in words if len(words) + 1 < max_len else ():
            row[7] = row[7].upper()
    return '\n\n'.join('\n'.join(map('\t'.join, block)) for block in blocks)


def test_save_changes_only_assigned_cells_and_keeps_what_max_len_left_out(sample, tmp_path):
    dataset = reference(sample, max_len=15).build(200, 4, True)
    for batch in dataset.loader:
        predict(batch)
    assert saved_bytes(dataset, tmp_path).decode() == predicted(sample, 15) != predicted(sample, 99)


def test_ranks_without_a_group_write_one_file_in_any_order(sample, tmp_path, mode, chunk_bytes):
    chunk_bytes(20_000)
    out = tmp_path / 'new' / 'out.conllu'
    for rank in (2, 0, 1):
        assert not out.exists()
        dataset = reference(sample, max_len=15, **mode).build(200, 4, rank=rank, world_size=3)
        with dataset.writer(out) as writer:
            for batch in random.Random(0).sample(list(dataset.loader), len(dataset.loader)):
                writer.write(predict(batch))
    assert (out.read_text(), os.listdir(out.parent)) == (predicted(sample, 15), ['out.conllu'])


def test_a_cached_dataset_refuses_to_save_after_assignments(sample, tmp_path):
    dataset = reference(sample, cache=True).build(200)
    batch = predict(next(iter(dataset.loader)))
    assert batch.sentences[0].rels[0].isupper() and dataset[0].rels[0].islower()
    with pytest.raises(StateError, match='writer'):
        dataset.save(tmp_path / 'out')


@pytest.mark.parametrize(
    ('name', 'value'),
    [
        *(('rels', ['x', bad]) for bad in ('a\tb', 'a\n', '\r', '', ['x'])),
        ('rels', ['x']),
        ('rels', 'xy'),
        ('arcs', [0, 3]),
    ],
)
def test_a_value_that_breaks_the_format_is_refused_and_the_old_file_stays(tmp_path, name, value):
    path = write(tmp_path / 'x.conllu', conll('a', 'b c'))
    dataset = reference(path).build(99)
    setattr(dataset[1], name, value)
    with pytest.raises(FormatError, match='x.conllu:3:'):
        dataset.save(path)
    with pytest.raises(FormatError, match='x.conllu:3:'), dataset.writer(path) as writer:
        writer.write(next(iter(dataset.loader)))
    assert (path.read_text(), os.listdir(tmp_path)) == (conll('a', 'b c'), ['x.conllu'])


def test_the_writer_reports_missing_batches_and_refuses_foreign_ones(sample, tmp_path, caplog):
    dataset = reference(sample).build(200)
    with dataset.writer(tmp_path / 'out') as writer, pytest.raises(ValueError, match='another dataset'):
        writer.write(next(iter(reference(sample).build(200).loader)))
    assert '300 sentence(s) were in no batch' in caplog.text


def test_cached_predictions_are_never_replaced_by_the_source(sample, tmp_path):
    dataset = reference(sample, cache=True).build(200)
    (out := write(tmp_path / 'out', '')).chmod(0o600)
    with dataset.writer(out) as writer:
        for batch in dataset.loader:
            predict(batch.to('cpu'))
            writer.write(batch)
    with pytest.raises(StateError, match='very batch'), dataset.writer(out) as writer:
        writer.write(next(iter(dataset.loader)))
    assert (out.read_text(), out.stat().st_mode & 0o777) == (predicted(sample, 999), 0o600)
