"""`by_predicate`."""

import pickle

import pytest
import torch

from bucketdata import (
    ChartField,
    Columns,
    CoNLL,
    Dataset,
    Field,
    FormatError,
    LabelField,
    Pipeline,
    RawField,
    SentenceOp,
    StateError,
)
from tests.fields.encoder.test_encoder import letters
from tests.helpers import Child, check_resuming, saved_bytes, with_vocabs, write

SRL = 'abe _ A0 A0\nbad bad.01 V _\ncab cab.01 _ V\n\ndad _\n\ned ed.01 V\nfed _ A1\n\n'
GUESSED = 'abe _ P1 P2\nbad bad.01 P1 P2\ncab cab.01 P1 P2\n\ndad _\n\ned ed.01 P0\nfed _ P0\n\n'
ROLES = {'chart': lambda: ChartField('roles', pad='<pad>'), 'labels': lambda: LabelField('roles')}


def opened(tmp_path, text=SRL, roles=ROLES['labels'], words=None, **options):
    transform = Columns({0: words or Field('words', pad='<pad>'), 1: RawField('frames')}, rest=roles())
    return Dataset(transform, write(tmp_path / 'x.conll', text), **options)


def guess(batch):
    batch.roles = [[f'P{word}'] * n for word, n in zip(batch.predicates.tolist(), batch.lens.tolist(), strict=True)]


@pytest.mark.parametrize('roles', ROLES)
@pytest.mark.parametrize('options', [{}, {'n_workers': 1}, {'packed': True}], ids=str)
def test_a_row_has_its_own_predicates_roles(tmp_path, mode, roles, options):
    rows = with_vocabs(opened(tmp_path, roles=ROLES[roles], **mode).by_predicate('frames'))
    for data in (rows, pickle.loads(pickle.dumps(rows))):
        (batch,) = data.build(100, **options).loader
        ids = batch.packing.unpack(batch.fields['roles']) if batch.packing else batch.fields['roles']
        vocab = data.transform.flattened_fields[-1].vocab
        found = {
            int(i): (vocab[row[:n].tolist()], int(p))
            for i, row, n, p in zip(batch.indices, ids, batch.lens, batch.predicates, strict=True)
        }
        assert found == {0: (['A0', 'V', '_'], 1), 1: (['A0', '_', 'V'], 2), 2: (['V', 'A1'], 0)}
    assert (rows[2].line, rows[1].words, rows[1].roles) == (7, ('abe', 'bad', 'cab'), ('A0', '_', 'V'))


def test_a_warm_cache_has_the_views_ids_and_tells_views_apart(tmp_path):
    options = {'cache': True, 'bin': tmp_path / 'bin'}
    with_vocabs(opened(tmp_path, **options).by_predicate('frames')).build(9)
    layers = sorted(tmp_path.glob('bin/*/manifest.json'))
    srl = opened(tmp_path, **options)
    rows = with_vocabs(srl.by_predicate('frames')).build(9)
    assert sorted(tmp_path.glob('bin/*/manifest.json')) == layers and len(layers) == 5
    assert (
        srl.select([2]).by_predicate('frames').build(9)[0].fields['roles'].tolist() == rows[2].fields['roles'].tolist()
    )


@pytest.mark.parametrize(
    'text', [SRL, 'abe _\nbad bad.01\ncab cab.01\n\ndad _\n\ned ed.01\nfed _\n\n'], ids=['gold', 'bare']
)
@pytest.mark.parametrize('world_size', [1, 3])
def test_the_predicates_of_one_sentence_meet_in_the_parents_file(tmp_path, mode, text, world_size, caplog):
    srl = opened(tmp_path, text, **mode)
    srl.transform.eval()
    rows = with_vocabs(srl.by_predicate('frames'))

    def predict(rank):
        rows.build(3, rank=rank, world_size=world_size)
        with srl.writer(tmp_path / 'out') as writer:
            for batch in rows.loader:
                guess(batch)
                writer.write(batch)
        return caplog.text

    assert [Child(predict, rank).result() for rank in range(world_size)] == [''] * world_size
    assert (tmp_path / 'out').read_text() == GUESSED


def test_in_memory_the_parent_shows_and_saves_the_predictions_and_serves_its_gold(tmp_path, caplog):
    srl = opened(tmp_path)
    rows = with_vocabs(srl.by_predicate('frames')).build(3)
    gold = [batch.fields['roles'].tolist() for batch in rows.loader]
    for batch in rows.loader:
        guess(batch)
    assert srl[0].roles == [['P1', 'P2']] * 3 and rows[1].roles == ('P2',) * 3
    assert saved_bytes(srl, tmp_path) == saved_bytes(rows, tmp_path) == GUESSED.encode() and not caplog.text
    with Pipeline(rows, batch_size=3)('train') as loader:
        assert sorted(batch.fields['roles'].tolist() for batch in loader) == sorted(gold)


@pytest.mark.parametrize('blank', [False, True])
def test_a_predicate_that_was_not_served_is_blanked_or_reported(tmp_path, mode, blank, caplog):
    srl = opened(tmp_path, **mode)
    rows = with_vocabs(srl.by_predicate('frames')).select([1]).build(9)
    with srl.writer(tmp_path / 'out', blank=blank) as writer:
        for batch in rows.loader:
            guess(batch)
            writer.write(batch)
    first, _, last = (tmp_path / 'out').read_text().strip().split('\n\n')
    assert first.split()[2::4] == (['_'] * 3 if blank else ['A0', 'V', '_']) and first.split()[3::4] == ['P2'] * 3
    assert ('A1' in last) == ('predicates that got no prediction' in caplog.text) == (not blank)
    assert ('1 sentence(s) were in no batch' in caplog.text) == (not blank)


def test_each_row_predicts_its_own_frame(tmp_path, mode):
    rows = with_vocabs(opened(tmp_path, **mode).by_predicate('frames')).build(3)
    with rows.writer(tmp_path / 'out') as writer:
        for batch in rows.loader:
            batch.frames = [f'sense.{index}' for index in batch.indices.tolist()]
            writer.write(batch)
    expected = SRL.replace('bad.01', 'sense.0').replace('cab.01', 'sense.1').replace('ed.01', 'sense.2')
    assert (tmp_path / 'out').read_text() == expected


@pytest.mark.parametrize('roles', ROLES)
def test_edits_and_ops_reach_the_ids(tmp_path, mode, roles):
    srl = opened(tmp_path, roles=ROLES[roles], **mode)
    rows = with_vocabs(srl.by_predicate('frames')).build(9)
    vocab = srl.transform.flattened_fields[-1].vocab
    rows[0].roles = ['A1', 'V', 'A0']
    srl[2].roles = [['V'], ['A0']]
    assert srl[0].roles == [['A1', 'A0'], ['V', '_'], ['A0', 'V']]
    assert [vocab[row.fields['roles']] for row in rows.build(9)] == [['A1', 'V', 'A0'], ['A0', '_', 'V'], ['V', 'A0']]
    ops = [SentenceOp(lambda row: setattr(row, 'roles', ['V'] * len(row.words)))]
    with Pipeline(rows, batch_size=9, ops=ops)('train') as loader:
        assert {int(each) for batch in loader for each in batch.fields['roles'][batch.mask]} == {vocab['V']}


def test_context_is_that_of_the_sentence_and_a_pass_resumes(tmp_path, mode):
    srl = opened(tmp_path, words=letters().encoder('words', context=20), **mode)
    rows = with_vocabs(srl.by_predicate('frames'))
    srl.transform.eval()
    found, expected = (next(iter(each.build(999).loader))[0]['input_ids'] for each in (rows, srl.select([0, 0, 2])))
    assert torch.equal(found, expected)
    plain = with_vocabs(opened(tmp_path, **mode).by_predicate('frames'))
    check_resuming(lambda: plain.build(3, shuffle=True).loader)


def test_predicted_frames_make_the_rows_and_get_no_gold_roles(tmp_path, mode):
    srl = with_vocabs(opened(tmp_path, roles=ROLES['chart'], **mode))
    srl.transform.eval()
    for batch in srl.select([0]).build(9).loader:
        batch.frames = [['abe.01', 'bad.01', '_']]
    if mode:
        with pytest.raises(StateError, match='Write them first'):
            srl.by_predicate('frames')
        return
    rows = srl.by_predicate('frames')
    assert [(row.predicate, row.roles) for row in rows][:2] == [(0, ('_',) * 3), (1, ('_',) * 3)]
    srl.transform.train()
    with pytest.raises(FormatError, match='x.conll:1: the frames were changed'):
        rows.build(9)
    rows[1].roles = ['A0', 'V', '_']
    assert srl[0].roles == [['_', 'A0'], ['_', 'V'], ['_', '_']]


def test_what_does_not_fit_is_refused(tmp_path, mode):
    srl = opened(tmp_path, SRL.replace('fed _', 'fed fed.01'), **mode)
    with pytest.raises(ValueError, match=r"one of \['words', 'frames'\]"):
        srl.by_predicate('roles')
    rows = srl.by_predicate('frames')
    with pytest.raises(FormatError, match=r'x.conll:7: .*2 frame\(s\) and 1 column'):
        with_vocabs(rows)
    with pytest.raises(FormatError, match='x.conll:1: .*1 values for 3 tokens'):
        rows[0].roles = ['V']
    with pytest.raises(ValueError, match='cannot be copied'):
        Dataset(srl.transform, rows)
    with pytest.raises(ValueError, match='original dataset'):
        rows.by_document()


@pytest.mark.slow
def test_universal_propositions(corpora, tmp_path):
    mode = {'cache': True, 'bin': tmp_path / 'bin'}
    path = corpora / 'propositions/en_ewt-up-dev.conllu'
    roles = LabelField('roles')
    srl = Dataset(CoNLL(FORM=Field('words'), extra={'FRAME': RawField('frames')}, rest=roles), path, **mode)
    rows = with_vocabs(srl.by_predicate('frames')).build(2000, n_buckets=8, shuffle=True)
    n_arguments = 0
    with srl.writer(tmp_path / 'out') as writer:
        for batch in rows.loader:
            batch.roles = labels = roles.decode(batch.fields['roles'], batch.lens)
            n_arguments += sum(label not in ('_', 'V') for row in labels for label in row)
            writer.write(batch)
    assert (len(rows), n_arguments) == (4977, 9682) and (tmp_path / 'out').read_bytes() == path.read_bytes()
