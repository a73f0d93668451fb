"""Chunked, vectorised reading against simple line-by-line readers, on sound and on mutated files."""

import gzip
import itertools
import json
import random
import re

import pytest

from bucketdata import Columns, CoNLL, Dataset, Format, FormatError, JSONLines, RawField, Tree
from bucketdata.formats.jsonl.format import JSONLinesFormat
from bucketdata.formats.jsonl.regular import regular_chunk
from bucketdata.formats.tree.format import USUAL_TRACES, BracketsFormat
from bucketdata.formats.tree.regular import forest_of
from tests.helpers import conll, saved_bytes, write

TOKENS = ['a', 'bb', '#', '_', '"', 'é', '字\u2028', 'NA', '1', '-']


def blocks(data):
    lines = [line.rstrip(' \t\r') for line in data.decode().split('\n')]
    return [block.split('\n') for block in re.split(r'\n{2,}', '\n'.join(lines).strip('\n')) if block]


def conll_words(data):
    rows = [[line.split('\t') for line in block if line[0] != '#'] for block in blocks(data)]
    return [words for block in rows if (words := tuple(row[1] for row in block if row[0].isdigit()))]


def column_words(data):
    rows = [[line for line in block if '\t' in line or not line.startswith('# ')] for block in blocks(data)]
    return [tuple(line.split('\t')[0] for line in block) for block in rows if block]


def tree_words(data):
    trees, depth = [], 0
    for bracket in re.finditer(r'\(\s*[^\s()]+\s+([^\s()]+)\s*\)|[()]', data.decode(), re.ASCII):
        trees += [[]] * (depth == 0)
        depth += {'(': 1, ')': -1}.get(bracket[0], 0)
        trees[-1] += [bracket[1]] * bool(bracket[1])
    return list(map(tuple, trees))


def json_words(data):
    return [tuple(json.loads(line).get('w', ())) for line in data.split(b'\n') if line.strip()]


FORMATS = {
    'conll': (
        lambda f: CoNLL(FORM=f),
        lambda words: '# c\n1-2' + '\t_' * 9 + '\n' + conll(' '.join(words)),
        conll_words,
    ),
    'columns': (lambda f: Columns({0: f}), lambda words: ''.join(f'{w}\tO\n' for w in words) + '\n', column_words),
    'tree': (Tree, lambda words: '(S' + '\n '.join(f' (P (N {word}))' for word in words) + ')\n', tree_words),
    'jsonl': (
        lambda f: JSONLines({'w': f}),
        lambda words: json.dumps({'w': words}, ensure_ascii=False) + '\n',
        json_words,
    ),
}


def random_file(rng, spell):
    entries = [spell(rng.choices(TOKENS, k=rng.randint(1, 5))) + rng.choice(['', '', '\n', ' \t\n']) for _ in range(9)]
    text = ''.join(entries).replace('\n', rng.choice(['\n', '\r\n']))
    return (text.rstrip() if rng.random() < 0.5 else text).encode()


@pytest.mark.parametrize('name', FORMATS)
def test_any_chunk_size_reads_as_the_reference_does(name, tmp_path, chunk_bytes):
    make, spell, reference = FORMATS[name]
    for seed in range(40):
        rng = random.Random(seed)
        data = random_file(rng, spell)
        chunk_bytes(rng.choice([1, 2, 3, rng.randrange(1, len(data) + 2)]))
        path = write(tmp_path / 'x', gzip.compress(data) if seed % 2 else data)
        dataset = Dataset(make(RawField('words')), path, cache=seed % 10 < 2)
        assert [(s.index, s.words) for s in dataset] == list(enumerate(reference(data))), seed
        assert (list(dataset.words), saved_bytes(dataset, tmp_path)) == (reference(data), data), seed


@pytest.mark.parametrize('name', FORMATS)
def test_a_mutated_file_loads_whole_or_raises_a_format_error(name, tmp_path, chunk_bytes, caplog):
    make, spell, reference = FORMATS[name]
    outcomes = set()
    for seed in range(300):
        rng = random.Random(seed)
        data = bytearray(random_file(rng, spell))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 1, 9])] = rng.choice(
                [b'', b'', *(bytes([c]) for c in b'\n\t\r #()0.\0\xff')]
            )
        chunk_bytes(rng.choice([20, 10**6]))
        path = write(tmp_path / 'x', bytes(data))
        try:
            words = [sentence.words or () for sentence in Dataset(make(RawField('words')), path)]
        except FormatError as error:
            outcomes.add('refused')
            assert re.match(rf'{path}:\d+: ', str(error)), seed
            if 'NUL' not in str(error):
                caplog.clear()
                assert saved_bytes(Dataset(make(RawField('words')), path, on_error='skip'), tmp_path) == data, seed
                assert str(error) in caplog.text, seed
        else:
            outcomes.add('loaded')
            assert words == reference(bytes(data)), seed
    assert outcomes == {'loaded', 'refused'}


JSON_ODDITIES = [
    *('null', '[]', '[null]', '"a"', '1', '[1]', '[1.0]', '[-0]', '[1e3]', '[true]', '["1"]', '[["a"]]', '{}', 'NaN'),
    *('Inf', '-NaN', '-Infinity', '[99999999999999999999]', '[01]', '["a",]', '["a"]} {"w": ["b"]', '["a"], "w": []'),
    *(r'["\ud800"]', r'["\udc00"]', r'["\ud83d\ude00"]', r'["\u0000"]', '["\x00"]', '["\t"]', r'["\x"]', '["é"]'),
    *('[' * 101 + ']' * 101, '{"a": {}\n{}}', '["a"]\r', '"2020-01-01"', '["a"]} x {', '1e999', '["a"] /**/'),
]


@pytest.mark.parametrize('oddity', JSON_ODDITIES, ids=range(len(JSON_ODDITIES)))
def test_json_lines_give_the_same_through_arrow_as_one_by_one(oddity):
    def summary(chunk):
        cells = {n: (c.kind, [repr(c.cell(row)) for row in range(len(chunk))]) for n, c in chunk.columns.items()}
        return (
            cells,
            chunk.faults,
            [each.tolist() for each in (chunk.starts, chunk.stops, chunk.numbers, chunk.lengths)],
        )

    usual, wanted = {'w': '["a", "b"]', 'n': '[1, 2, 3]', 's': '"x"', 'i': '7', 'other': '0'}, ['i', 'n', 's', 'w']
    line = ('{{' + ', '.join(f'"{key}": {{{key}}}' for key in usual) + '}}\r\n\n').format
    assert regular_chunk(line(**usual).encode() * 2, wanted) is not None
    for key, order in itertools.product(usual, (1, -1)):
        text = ''.join([line(**usual), line(**{**usual, key: oddity})][::order]).encode()
        format = JSONLinesFormat()
        assert summary(format.parse_chunk(text, wanted)) == summary(Format.parse_chunk(format, text, wanted)), text


def random_brackets(rng, depth=0):
    gap = rng.choice([' ', ' ', '', '\n  ', '\t', '\r\n '])
    if depth and (depth > 5 or rng.random() < 0.4):
        tag, word = (
            rng.choice(['N', 'V', 'N-X', '-NONE-', 'ID']),
            rng.choice(['a', 'é', '-LRB-', '*T*-1', '0', 'long-word']),
        )
        return f'({tag} {word})'
    children = gap.join(random_brackets(rng, depth + 1) for _ in range(rng.choice([1, 1, 1, 2, 3, 5])))
    return f'({rng.choice(["", " "])}{rng.choice(["S", "NP-SBJ", "NP=2", "", "X|<>", "ID"])}{gap}{children}{gap})'


@pytest.mark.parametrize('seed', range(60))
def test_brackets_give_the_same_as_arrays_as_tree_by_tree(seed, monkeypatch):
    def summary(text):
        chunk = format.parse_chunk(text, None)
        cells = {
            name: (sorted(column.types.tolist()), [column.cell(row) for row in range(len(chunk))])
            for name, column in chunk.columns.items()
        }
        places = [each.tolist() for each in (chunk.starts, chunk.stops, chunk.numbers, chunk.lengths)]
        return cells, places, chunk.n_found, chunk.faults, chunk.left_out, chunk.attributes

    rng = random.Random(seed)
    options = {
        name: rng.random() < 0.4 for name in ('keep_empty', 'strip_function_tags', 'unescape', 'implicit', 'left')
    }
    format = BracketsFormat(traces=rng.choice([None, USUAL_TRACES]), mark=rng.choice(['|<>', '*']), **options)
    whole = ''.join(random_brackets(rng) + rng.choice(['\n', '\n\n', ' ', '']) for _ in range(5)).encode()
    assert forest_of(whole) is not None
    places = [rng.randrange(len(whole)) for _ in range(20)]
    junk = [b'', b'(', b')', b' x', b'\n', b'()', b'\xff', b')(']
    texts = [whole, *(whole[:at] + rng.choice(junk) + whole[at + rng.randint(0, 2) :] for at in places)]
    found = list(map(summary, texts))
    monkeypatch.setattr('bucketdata.formats.tree.format.forest_of', lambda text: None)
    assert found == list(map(summary, texts))
