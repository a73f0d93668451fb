import os
import random
import re
import resource

import pytest

from bucketdata import Columns, Dataset, FormatError, RawField, StateError
from tests.helpers import Child, conll, reference, saved_bytes, write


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


def write_pass(path, out, rank, tag, world_size=2, dies=False, **options):
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags')}), path, **options)
    with data.build(1, rank=rank, world_size=world_size, even=False).writer(out) as writer:
        for batch in data.loader:
            batch.tags = [[tag]] * len(batch)
            writer.write(batch)
        if dies:
            os._exit(0)


def tags_in(path):
    return set(path.read_text().split()[1::2]) if path.exists() else None


def test_a_fast_ranks_next_pass_stays_apart(tmp_path, mode):
    path, out, seen = write(tmp_path / 'x', 'a\tO\n\nb\tO\n'), tmp_path / 'out', []
    for rank, tag in ((0, 'first'), (0, 'second'), (1, 'first'), (1, 'second')):
        write_pass(path, out, rank, tag, **mode)
        seen.append(tags_in(out))
    assert seen == [None, None, {'first'}, {'second'}]


@pytest.mark.parametrize('order', [(0, 1), (1, 0)])
def test_a_killed_launch_never_enters_the_next_ones_file(tmp_path, order):
    path, out = write(tmp_path / 'x', 'a\tO\n\nb\tO\n'), tmp_path / 'out'
    Child(write_pass, path, out, 0, 'old', 2, True).process.join()
    Child(write_pass, path, out, 1, 'old').result()
    seen = [Child(write_pass, path, out, rank, 'new').result() or tags_in(out) for rank in order]
    assert seen == [None, {'new'}] and sorted(os.listdir(tmp_path)) == ['out', 'x']


def test_a_rank_that_is_run_again_alone_is_told_how_to_finish(tmp_path, caplog):
    path, out = write(tmp_path / 'x', 'a\tO\n\nb\tO\n'), tmp_path / 'out'
    Child(write_pass, path, out, 0, 'P', 2, True).process.join()
    Child(write_pass, path, out, 1, 'P').result()
    write_pass(path, out, 0, 'P')
    assert 'rank(s) [1] are from an earlier launch' in caplog.text and not out.exists()
    Dataset(Columns({0: None}), path).save(out, parts=re.search("parts='(.*)'", caplog.text)[1])
    assert tags_in(out) == {'P'}


@pytest.mark.parametrize('world_size', [1, 3])
def test_a_failed_merge_keeps_its_parts_and_says_how_to_finish(tmp_path, mode, world_size):
    path, out = write(tmp_path / 'x', 'a\tO\n\nb\tO\n\nc\tO\n'), tmp_path / 'out'
    with pytest.raises(FormatError, match='latin-1|iso8859') as caught:
        for rank in range(world_size):
            write_pass(path, out, rank, 'Ω', world_size, encoding='latin-1', **mode)
    parts, transform = re.search("parts='(.*)'", str(caught.value))[1], Columns({0: RawField('words')})
    with pytest.raises(StateError, match='other data'):
        Dataset(transform, path).select([1, 0, 2]).save(out, parts=parts)
    Dataset(transform, path, **mode).save(out, parts=parts)
    assert tags_in(out) == {'Ω'} and not os.path.exists(parts)
    with pytest.raises(FileNotFoundError, match='holds no parts'):
        Dataset(transform, path).save(out, parts=parts)


def test_ranks_with_other_views_are_refused(sample, tmp_path):
    with pytest.raises(StateError, match='same dataset or view'):
        for rank in range(2):
            view = reference(sample).split([0.5, 0.5], seed=rank)[0].build(999, rank=rank, world_size=2)
            with view.writer(tmp_path / 'out'):
                pass


def test_a_wrong_suffix_is_refused_before_any_prediction(sample, tmp_path):
    with pytest.raises(ValueError, match='own format'):
        reference(sample).writer(tmp_path / 'out.parquet').__enter__()


def test_more_ranks_than_open_files_merge(tmp_path):
    def run():
        limit = len(os.listdir('/proc/self/fd')) + 20
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        for rank in range(limit):
            write_pass(write(tmp_path / 'x', 'a\tO\n\n' * limit), tmp_path / 'out', rank, 'P', limit)

    assert Child(run).result() is None and tags_in(tmp_path / 'out') == {'P'}


def outcomes(path, out, rank, *tags):
    """The error of each pass, if it has one."""
    errors = []
    for tag in tags:
        try:
            errors.append(write_pass(path, out, rank, tag) and None)
        except (FormatError, StateError) as error:
            errors.append(type(error))
    return errors


def test_a_pass_that_fails_on_one_rank_fails_on_those_that_end_it_later(tmp_path):
    path, out = write(tmp_path / 'x', 'a\tO\n\nb\tO\n'), tmp_path / 'out'
    assert Child(outcomes, path, out, 0, 'bad\t', 'second').result() == [FormatError, None]
    assert Child(outcomes, path, out, 1, 'first', 'second').result() == [StateError, None]
    assert tags_in(out) == {'second'}


def test_a_lone_retry_is_not_mixed_with_the_next_pass_of_a_rank_that_went_on(tmp_path):
    path, out = write(tmp_path / 'x', 'a\tO\n\nb\tO\n'), tmp_path / 'out'
    assert Child(outcomes, path, out, 1, 'first', 'second').result() == [None, None]
    assert Child(outcomes, path, out, 0, 'bad\t', 'first').result() == [FormatError, StateError]
    assert not out.exists()


def test_a_process_that_plays_all_ranks_starts_them_anew_after_a_failure(tmp_path, caplog):
    path, out = write(tmp_path / 'x', 'a\tO\n\nb\tO\n'), tmp_path / 'out'
    assert outcomes(path, out, 0, 'first') + outcomes(path, out, 1, 'bad\t') == [None, FormatError]
    assert 'All ranks must make the pass again' in caplog.text
    assert outcomes(path, out, 0, 'again') + outcomes(path, out, 1, 'again') == [None, None]
    assert tags_in(out) == {'again'}


def test_predictions_under_a_name_that_no_field_has_are_reported(sample, mode, tmp_path, caplog):
    data = reference(sample, **mode).build(999)
    with data.writer(tmp_path / 'out') as writer:
        for batch in data.loader:
            batch.upos = [['X']] * len(batch)
            writer.write(batch)
    assert "assigned to 'upos', which no field is called" in caplog.text
