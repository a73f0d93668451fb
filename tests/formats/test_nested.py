"""`records=` for nested JSON, and `Text(tokenizer=False)`."""

import json

import pytest

from bucketdata import Dataset, Field, FormatError, JSONLines, RawField, Text
from tests.helpers import saved_bytes, write

PARAGRAPHS = [
    {'context': 'Owls hunt', 'id': 'p', 'qas': [{'question': 'Who?', 'id': 1}, {'question': 'What? \ud83d', 'id': 2}]},
    {'context': 'Nothing', 'qas': []},
    {'context': 'It rains', 'qas': [{'question': 'Why?', 'context': 'Its own'}]},
]
NESTED = {'version': 1, 'other': [{'big': 1}], 'data': [{'title': 'T', 'paragraphs': PARAGRAPHS}]}
PATH = 'data.paragraphs.qas'


def questions():
    return JSONLines({'context': RawField('contexts'), 'question': RawField('questions')})


@pytest.mark.parametrize(
    'text',
    [
        json.dumps(NESTED),
        json.dumps(NESTED, indent=2),
        json.dumps([NESTED], indent='\t').replace('\n', '\r\n'),
        '\n'.join(json.dumps(NESTED | {'data': {'title': 'T', 'paragraphs': [each]}}) for each in PARAGRAPHS) + '\n\n',
    ],
)
def test_a_record_has_the_keys_around_it_and_is_saved_as_a_line(text, tmp_path, mode):
    dataset = Dataset(questions(), write(tmp_path / 'x.json', text), records=PATH, **mode)
    assert list(dataset.contexts) == ['Owls hunt', 'Owls hunt', 'Its own']
    assert dataset[1].meta == {'version': 1, 'title': 'T', 'id': 2} and dataset[2].line == 3
    dataset[2].questions = 'How?'
    lines = list(map(json.loads, saved_bytes(dataset, tmp_path).splitlines()))
    assert lines[1]['question'] == 'What? \ud83d'
    assert lines[2] == {'version': 1, 'title': 'T', 'context': 'Its own', 'question': 'How?'}
    paragraphs = Dataset(
        JSONLines({'context': RawField('c'), 'other': RawField('o')}), dataset.data, records='data.paragraphs', **mode
    )
    assert list(paragraphs.o) == [({'big': 1},)] * 3


def test_nested_data_in_python_and_the_public_file(corpora):
    assert len(Dataset(questions(), NESTED, records=PATH)) == 3
    dataset = Dataset(questions(), corpora / 'records/xquad/xquad.en.json', records=PATH)
    assert (len(dataset), len(set(dataset.contexts)), len({each.meta['title'] for each in dataset})) == (1190, 240, 48)


@pytest.mark.parametrize(
    ('text', 'records', 'message'),
    [
        (json.dumps(NESTED), 'data.qas', "no 'qas', but 'title, paragraphs'"),
        (json.dumps(NESTED), 'data.title', 'leads to'),
        (json.dumps(NESTED, indent=1)[:-20], PATH, r'x.json:\d\d: invalid JSON'),
        (json.dumps(NESTED, indent=1), None, 'over several lines.*records='),
        (json.dumps({'data': NESTED['data']}), None, "records='data.paragraphs'"),
        (json.dumps(NESTED), 'data.paragraphs', "records='qas', or add that"),
        (json.dumps([['a', {}]], indent=1), None, 'x.json:2: expected a JSON object'),
        (json.dumps([NESTED] * 999), PATH, 'one JSON value may have'),
    ],
)
def test_a_layout_that_does_not_fit_is_named(text, records, message, tmp_path, monkeypatch):
    monkeypatch.setattr('bucketdata.formats.jsonl.nested.MAX_NESTED_BYTES', 9999)
    with pytest.raises(FormatError, match=message):
        Dataset(questions(), write(tmp_path / 'x.json', text), records=records).build(9)


LINES = ['    return  x\t# done ', 'a\u00a0b\u2028c', '\t\té']


def test_a_line_stands_as_it_is(tmp_path, mode, chunk_bytes, caplog):
    chunk_bytes(10)
    source = '\r\n \r\n'.join(LINES).encode()
    dataset = Dataset(Text({'code': RawField('code')}), write(tmp_path / 'x.txt', source), tokenizer=False, **mode)
    assert list(dataset.code) == LINES == Dataset(dataset.transform, LINES, tokenizer=False).code
    assert saved_bytes(dataset, tmp_path) == source and dataset[2].line == 5 and not caplog.text
    dataset[1].code = ' x\t'
    assert saved_bytes(dataset, tmp_path) == source.replace(LINES[1].encode(), b' x\t')
    for value in ('a\nb', ['a'], ' '):
        dataset[1].code = value
        with pytest.raises(FormatError, match='x.txt:3: '):
            dataset.save(tmp_path / 'out')
    with pytest.raises(ValueError, match='takes a list of tokens'):
        Dataset(Text({'code': Field('words')}), LINES, tokenizer=False)


def test_aligned_lines_stand_as_they_are(tmp_path, mode):
    paths = {'de': write(tmp_path / 'de', '\n'.join(LINES)), 'en': write(tmp_path / 'en', '\n'.join(LINES[::-1]))}
    transform = Text({'de': RawField('source'), 'en': RawField('target')})
    dataset = Dataset(transform, paths, tokenizer=False, **mode)
    assert (list(dataset.source), list(dataset.target)) == (LINES, LINES[::-1])
    dataset.select([2]).save({'de': tmp_path / 'a', 'en': tmp_path / 'b'})
    assert [(tmp_path / name).read_text() for name in 'ab'] == [LINES[2] + '\n', LINES[0] + '\n']
    transform.eval()
    test = Dataset(transform, paths['de'], tokenizer=False, **mode)
    test[1].target = '\tx  y'
    assert saved_bytes(test, tmp_path) == b'\n\tx  y\n\n'


@pytest.mark.parametrize('tokenizer', [None, False, str.split])
def test_faulty_pairs_are_skipped_with_any_tokenizer(tokenizer, tmp_path, mode):
    paths = {'de': write(tmp_path / 'de', b'a\nb \r c\nd \xff\n\ne\n'), 'en': write(tmp_path / 'en', '1\n2\n3\n4\n5\n')}
    transform = Text({'de': RawField('source'), 'en': RawField('target')})
    with pytest.raises(FormatError, match='de:2: .*carriage return'):
        Dataset(transform, paths, tokenizer=tokenizer, **mode)
    assert [each[0] for each in Dataset(transform, paths, tokenizer=tokenizer, on_error='skip', **mode).target] == [
        '1',
        '5',
    ]
