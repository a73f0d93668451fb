"""Counts and ids that workers make are those that the caller makes."""

import json
import random
from concurrent.futures import ProcessPoolExecutor

import pytest

from bucketdata import ChartField, CoNLL, Dataset, Field, FormatError, JSONLines, SubwordField, Tree
from tests.helpers import FORK, SAMPLE, conll, epoch, reference, with_vocabs, write


class CountingPool(ProcessPoolExecutor):
    n_tasks = 0

    def submit(self, *arguments):
        self.n_tasks += 1
        return super().submit(*arguments)


@pytest.fixture
def pool(monkeypatch, chunk_bytes):
    chunk_bytes(9000)
    monkeypatch.setattr('bucketdata.building.column_tasks._SENTENCES_PER_TASK', 60)
    with CountingPool(2, FORK) as executor:
        yield executor


def stored(folder):
    return {path.parent.name: path.read_bytes() for path in folder.glob('*/*.pt') if path.stem in ('counts', 'ids')}


@pytest.mark.slow
def test_workers_store_the_same_bytes_and_the_caller_maps_no_text(sample, pool, tmp_path, monkeypatch):
    alone = reference(sample, cache=True, bin=tmp_path / 'alone', n_jobs=1).build(300, 4)
    monkeypatch.setattr('bucketdata.corpus.caching._reader_of', lambda *_: pytest.fail('the caller opened a chunk'))
    for name, workers in {'executor': {'executor': pool}, 'pool': {'n_jobs': 8}}.items():
        shared = reference(sample, cache=True, bin=tmp_path / name, **workers).build(300, 4)
        assert epoch(shared.loader) == epoch(alone.loader)
        assert stored(tmp_path / name) == stored(tmp_path / 'alone') and len(stored(tmp_path / name)) == 9


def test_a_view_of_many_small_files(pool, tmp_path, chunk_bytes):
    chunk_bytes(1 << 17)
    sentences = SAMPLE.read_text().strip().split('\n\n')
    files = [write(tmp_path / f'{n:03}.conllu', '\n\n'.join(sentences[n : n + 9]) + '\n\n') for n in range(0, 270, 9)]
    rows = random.Random(0).sample(range(270), 200)

    def served(**options):
        view = Dataset(reference().transform, files, **options).select(rows)
        for field in view.transform.flattened_fields:
            vars(field).pop('vocab', None)
        return epoch(with_vocabs(view).build(200, 3).loader)

    assert served(cache=True, executor=pool) == served()
    assert pool.n_tasks > 20


def test_trees_dependency_charts_and_numbers(pool, tmp_path):
    rng = random.Random(1)
    trees = ''.join(f'(TOP (S (N w{n % 97}) (P{rng.randrange(9)} (V a) (N b{n}))))\n' for n in range(700))
    records = ''.join(json.dumps({'x': [rng.randrange(n + 1) for _ in range(9)]}) + '\n' for n in range(700))
    cases = [
        (lambda: Tree(SubwordField('w', pad='_', eos='$'), CHART=ChartField('c')), write(tmp_path / 'a.ptb', trees)),
        (lambda: JSONLines({'x': Field('x', use_vocab=False)}), write(tmp_path / 'a.jsonl', records)),
        (lambda: CoNLL(FORM=Field('w'), HEAD=ChartField('s', use_vocab=False, fn=CoNLL.get_sibs)), SAMPLE),
    ]
    for transform, path in cases:
        shared = with_vocabs(Dataset(transform(), path, cache=True, bin=tmp_path / 'bin', executor=pool))
        assert epoch(shared.build(99).loader) == epoch(with_vocabs(Dataset(transform(), path)).build(99).loader)


def test_errors_and_unseen_labels_name_their_line(pool, tmp_path, caplog):
    lines = conll(*['a b'] * 900).split('\n')
    lines[2101] = lines[2101].replace('\tX\t', '\tY\t')
    lines[2401] = lines[2401].replace('\t1\tdep', '\t7\tdep')
    path, tags = write(tmp_path / 'a.conllu', '\n'.join(lines)), Field('tags')
    tags.build(Dataset(CoNLL(CPOS=tags), write(tmp_path / 'b.conllu', conll('a'))))
    Dataset(CoNLL(CPOS=tags), path, cache=True, executor=pool).build(99)
    assert "a.conllu:2102: field 'tags' has no unk" in caplog.text
    heads = Dataset(CoNLL(HEAD=Field('arcs', use_vocab=False, fn=CoNLL.get_arcs)), path, cache=True, executor=pool)
    with pytest.raises(FormatError, match=r'a\.conllu:2402: expected'):
        heads.build(99)
    assert len(heads.select(range(800)).build(99)) == 800
