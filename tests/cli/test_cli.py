import gzip
import io
import json
import os
import sys

import fsspec
import pytest

from bucketdata.cli.main import main
from tests.helpers import SAMPLE, conll, reference, run_python, write


@pytest.fixture
def cli(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return json.loads(out) if '--json' in arguments else out + err

    return run


def test_stats(cli, sample, tmp_path):
    report = cli('stats', sample, '--json', '--batch-size', 300, '--plot', tmp_path / 'plot.png')
    assert (report['sentences'], report['words']) == (300, sum(map(len, reference(sample).words)))
    assert sum(bar['sentences'] for bar in report['histogram']) == 300
    assert report['buckets'][0]['padding'] > report['buckets'][-1]['padding']
    assert report['packed']['batches'] == -(-report['words'] // 300) < report['buckets'][-1]['batches']
    assert report['packed']['fill'] == report['words'] / (300 * report['packed']['batches'])
    assert (tmp_path / 'plot.png').read_bytes().startswith(b'\x89PNG')
    assert f'n_buckets={report["recommended_buckets"]}' in cli('stats', sample, '--batch-size', 300)


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('a.mrg', '(S (N a) (N b))'),
        ('a.conll', 'a O\nb O'),
        ('a.conll', conll('a b')),
        ('a', '{"tokens": ["a", "b"]}'),
        ('a.txt', 'a b'),
    ],
)
def test_the_format_is_told_from_the_file(cli, tmp_path, name, text):
    report = cli('stats', write(tmp_path / name, text), '--json')
    assert (report['sentences'], report['words']) == (1, 2)


def test_check_lists_every_error(cli, sample, tmp_path):
    bad = write(
        tmp_path / 'bad.conllu',
        conll('a b c', 'd e').replace('a\t', '').replace('c\t', '').replace('e\t_\tX\t_\t_\t1', 'e\t_\tX\t_\t_\t7'),
    )
    good, faulty, missing = cli('check', sample, bad, tmp_path / 'none', '--json', status=1)
    assert [error.split(': ')[0] for error in faulty['errors']] == [f'{bad}:{line}' for line in (1, 3, 6)]
    assert (good['errors'], len(missing['errors'])) == ([], 1)
    assert '0 error' in cli('check', sample)


def test_a_later_job_hits_what_binarize_built(cli, sample, tmp_path):
    folder = tmp_path / 'bin'
    assert len(cli('binarize', sample, '--bin', folder, '--jobs', 2, '--json')[0]['layers']) == 1
    cli('binarize', sample, '--bin', folder, '--transform', 'tests.helpers:reference_transform')
    before = sorted(os.listdir(folder))
    reference(sample, cache=True, bin=folder).build(99)
    assert sorted(os.listdir(folder)) == before
    assert len(cli('cache', 'list', folder, '--json')) == 10
    assert cli('profile', sample, '--bin', folder, '--json')['tokens_per_sec'] > 0


def test_verify_and_prune_touch_only_our_own(cli, sample, tmp_path):
    folder = tmp_path / 'bin'
    for _ in range(2):
        cli('binarize', sample, '--bin', folder, '--force')
    foreign = [write(folder / 'notes.pt', 'mine'), folder / f'text-conll-{"0" * 32}-1']
    foreign[1].mkdir()
    foreign.append(write(foreign[1] / 'thesis.tex', 'mine'))
    assert '0 with a problem' in cli('cache', 'verify', folder)
    shard = next(folder.glob('text-*-2/*.pt'))
    write(shard, shard.read_bytes()[::-1])
    assert 'does not match its digest' in cli('cache', 'verify', folder, status=1)

    write(next(folder.glob('text-*-1/*.pt')), shard.read_bytes())
    assert 'has been rebuilt' in cli('cache', 'verify', folder, status=1)

    assert '1 outdated layer(s) stay' in cli('cache', 'prune', folder, '--yes')
    assert [entry['waste'] for entry in cli('cache', 'prune', folder, '--outdated', '--json')] == ['it was rebuilt']
    assert len(cli('cache', 'list', folder, '--json')) == 2
    cli('cache', 'prune', folder, '--outdated', '--yes')
    assert len(cli('cache', 'list', folder, '--json')) == 1
    write(sample, conll('changed'))
    assert 'its source changed' in cli('cache', 'prune', folder, '--outdated', '--yes')
    cli('cache', 'prune', folder, '--all', '--yes')
    assert sorted(folder.rglob('*')) == sorted(foreign)


def test_errors_come_without_a_traceback(cli, sample, tmp_path, monkeypatch):
    result = run_python('-m', 'bucketdata', 'stats', tmp_path / 'none.conllu', check=False)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert 'proj' in cli('stats', sample, '--option', 'porj=True', status=1)
    monkeypatch.setitem(sys.modules, 'matplotlib.figure', None)
    assert 'pip install matplotlib' in cli('stats', sample, '--plot', tmp_path / 'x.png', status=1)


@pytest.mark.parametrize('data', [conll('a b').encode(), gzip.compress(b'(S (N a) (N b))', mtime=0), b'a\tO\nb\tO\n'])
def test_a_dash_is_standard_input(cli, monkeypatch, tmp_path, data):
    def piped(*arguments):
        monkeypatch.setattr(sys, 'stdin', io.TextIOWrapper(io.BytesIO(data)))
        return cli(arguments[0], '-', *arguments[1:], '--json')

    assert piped('stats')['words'] == 2
    assert piped('check') == [{'file': '-', 'sentences': 1, 'errors': []}]
    assert piped('binarize', '--bin', tmp_path)[0]['sentences'] == piped('profile')['num_batches'] == 1


def test_a_plot_goes_to_a_url_or_to_standard_output(sample, capsysbinary):
    assert main(['stats', str(sample), '--plot', 'memory://plot.svg']) == 0
    assert b'<svg' in fsspec.filesystem('memory').cat('plot.svg') and b'300 sentences' in capsysbinary.readouterr().out
    assert main(['stats', str(sample), '--plot', '-']) == 0
    out, err = capsysbinary.readouterr()
    assert out.startswith(b'\x89PNG') and b'300 sentences' in err and b'300 sentences' not in out


def test_a_column_that_cannot_take_effect_is_refused(capsys):
    assert main(['stats', str(SAMPLE), '--column', 'LEMMA']) == 1
    assert '--column is for' in capsys.readouterr().err
