"""The benchmarks refuse to compare sides that did different work, or that ran the wrong code."""

import json
import pydoc

import nltk
import pytest
import torch

from benchmarks.epochs import N_LATER_EPOCHS, by_batch, by_sentence, timed_epochs
from benchmarks.harness import Side, digest, require_agreement, side_by_side


def reporting(**run):
    return Side(json.loads, json.dumps(run))


def test_sides_that_agree_give_their_runs():
    results = side_by_side({'ours': reporting(time=1, check='a'), 'peer': reporting(time=2, check='a')}, 2)
    assert results == {'ours': [{'time': 1, 'check': 'a'}] * 2, 'peer': [{'time': 2, 'check': 'a'}] * 2}


@pytest.mark.parametrize('run', [{}, {'check': None}, {'check': ''}, {'check': []}, {'check': digest([b''])}])
def test_a_missing_or_empty_check_is_refused(run):
    with pytest.raises(SystemExit, match='peer reports no check value'):
        side_by_side({'ours': reporting(check='a'), 'peer': reporting(**run)}, 1)
    with pytest.raises(SystemExit, match='ours reports no check value'):
        require_agreement({'ours': [run], 'peer': [run]})


def test_unequal_checks_are_refused_in_any_run():
    with pytest.raises(SystemExit, match='ours reports a, and peer b'):
        side_by_side({'ours': reporting(check='a'), 'peer': reporting(check='b')}, 1)
    with pytest.raises(SystemExit, match='different work'):
        require_agreement({'ours': [{'check': 'a'}] * 3, 'peer': [{'check': each} for each in 'aba']})


def test_a_side_imports_its_own_checkout_and_no_other(tmp_path):
    for name in ('release', 'elsewhere'):
        (tmp_path / name / 'bucketdata').mkdir(parents=True)
    package = tmp_path / 'release/bucketdata/__init__.py'
    package.write_text(f"RUN = {{'check': 'old'}}\n__path__.append({str(tmp_path / 'elsewhere/bucketdata')!r})\n")
    (tmp_path / 'elsewhere/bucketdata/stray.py').write_text("RUN = {'check': 'stray'}\n")

    assert Side(pydoc.locate, 'bucketdata.RUN', checkout=tmp_path / 'release').run() == {'check': 'old'}
    with pytest.raises(SystemExit, match='but imported .*stray.py'):
        Side(pydoc.locate, 'bucketdata.stray.RUN', checkout=tmp_path / 'release').run()


def test_a_check_sees_ids_and_trees_but_not_batching():
    def check(*batches):
        return by_sentence([(torch.tensor(ids), list(map(nltk.Tree.fromstring, trees))) for ids, trees in batches])

    together = check(([[1, 2], [3, 0]], ['(S a b)', '(S c)']))
    assert together == check(([[3]], ['(S c)']), ([[1, 2]], ['(S a b)']))
    assert together != check(([[2, 1], [3, 0]], ['(S a b)', '(S c)']))
    assert together != check(([[1, 2], [3, 0]], ['(S c)', '(S a b)']))
    assert together != check(([[1, 2], [3, 0]], ['(S a b)', '(NP c)']))
    assert by_batch([[torch.tensor([1, 2])]]) != by_batch([[torch.tensor([[1], [2]])]])
    assert by_sentence([]) == by_batch([]) == ''


def test_every_timed_epoch_reads_all_tensors_and_trees():
    batch = (torch.tensor([[10, 20]]), [nltk.Tree.fromstring('(S (NP a) (VP b c))')])
    _, *totals = timed_epochs(lambda: [batch, batch])['check']
    assert totals == [66] * (1 + N_LATER_EPOCHS)
