"""`SpanField` and `AnswerField`."""

import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from bucketdata import CSV, AnswerField, Arrow, Batch, Dataset, FormatError, JSONLines, RawField, SpanField
from tests.fields.encoder.test_encoder import LETTERS, letters, pretrained
from tests.fields.encoder.test_running_text import ALL_MODELS, BERT, own
from tests.helpers import write

SHAPES = [{}, {'packed': True, 'pad_to_multiple_of': 8}]


def counted(caplog):
    """How many ranges the warnings count."""
    return sum(int(count) for count in re.findall(r', (\d+) of \d+ (?:spans|answers) ', caplog.text))


def decoded_spans(dataset, field, **options):
    found = [None] * len(dataset)
    for batch in dataset.build(4000, **options).loader:
        pieces, tags = batch
        assert tags.shape == pieces['input_ids'].shape
        for index, spans in zip(batch.indices.tolist(), field.decode(tags, pieces), strict=True):
            found[index] = spans
    return found


def decoded_answers(dataset, field, **options):
    found = [None] * len(dataset)
    for batch in dataset.build(4000, **options).loader:
        pieces, positions = batch
        logits = torch.zeros(2, *pieces['input_ids'].shape)
        rows = torch.arange(len(positions)) * (batch.packing is None)
        logits[0, rows, positions[:, 0]] = logits[1, rows, positions[:, 1]] = 1
        for index, answer in zip(batch.indices.tolist(), field.decode(*logits, pieces, allow_none=True), strict=True):
            found[index] = answer
    return found


def wiki_spans(labels):
    return [(*label['span'], label['type'][:2]) for label in labels]


@pytest.mark.parametrize('model', ALL_MODELS)
def test_the_spans_of_wiki_fair_decode_back_but_for_those_that_are_counted(model, corpora, caplog):
    path = corpora / 'records/wiki-fair/wiki-fair-no-coref.benchmark.jsonl'
    gold = [set(wiki_spans(json.loads(line)['labels'])) for line in path.read_text(encoding='utf-8').splitlines()]
    text = pretrained(model).encoder('text', max_pieces=128, stride=32)
    field = SpanField('labels', text, fn=wiki_spans)
    dataset = Dataset(JSONLines({'text': text, 'labels': field}), path)
    field.build(dataset)
    found = decoded_spans(dataset, field, **SHAPES[len(model) % 2])
    n_lost = sum(len(own - set(spans)) for own, spans in zip(gold, found, strict=True))
    assert n_lost == counted(caplog) < 0.3 * sum(map(len, gold)) and 'no tokens' not in caplog.text


@pytest.mark.parametrize('model', ALL_MODELS)
def test_the_answers_of_xquad_decode_back_but_for_those_that_are_counted(model, corpora, caplog):
    passage = pretrained(model).encoder('passage', after='question', max_pieces=80, stride=12)
    field = AnswerField('answers', passage)
    transform = JSONLines({'context': passage, 'answers': field})
    dataset = Dataset(transform, corpora / 'records/xquad/xquad.en.json', records='data.paragraphs.qas')
    gold = [(first['answer_start'], first['answer_start'] + len(first['text'])) for (first,) in dataset.answers]
    found = decoded_answers(dataset, field, **SHAPES[len(model) % 2])
    assert len(gold) == 1190 and sum(map(tuple.__ne__, gold, (each or () for each in found))) == counted(caplog) < 120


def test_a_pretrained_model_answers_with_no_glue(tmp_path):
    name = 'distilbert/distilbert-base-cased-distilled-squad'
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(name)
    passage = pretrained(name).encoder('passage', after='question', max_pieces=32, stride=8)
    field = AnswerField('answers', passage)
    transform = JSONLines({'context': passage, 'answers': field})
    transform.eval()
    context = 'It rained all day, and nobody went out. ' * 4 + 'The barn was built in 1874 by Ingrid Berg.'
    questions = ['When was the barn built?', 'Who built the barn?']
    dataset = Dataset(transform, [{'question': each, 'context': context} for each in questions]).build(999)
    with torch.no_grad():
        for batch in dataset.loader:
            output = model(**batch[0])
            batch.answers = field.decode(output.start_logits, output.end_logits, batch[0])
    dataset.save(tmp_path / 'out.jsonl')
    assert [json.loads(line)['answers'] for line in (tmp_path / 'out.jsonl').read_text().splitlines()] == [
        [{'text': answer, 'answer_start': context.index(answer)}] for answer in ('1874', 'Ingrid Berg')
    ]


@pytest.mark.parametrize('model', [*ALL_MODELS, 'google-bert/bert-base-uncased'])
def test_emoji_combining_marks_and_spaces(model, caplog):
    mentions = ['Oslo', '😀', 'cafe\u0301', '❤\ufe0f', 'New  York', '👩\u200d👩\u200d👧', 'e\u0301\u0323']
    text = '  ' + ' and\n '.join(mentions) + ' \n'
    spans = [(text.rindex(each), text.rindex(each) + len(each), 'X') for each in mentions]
    field = SpanField('spans', encoder := pretrained(model).encoder('text', max_pieces=24, stride=4), ['X'])
    dataset = Dataset(JSONLines({'text': encoder, 'spans': field}), [{'text': text, 'spans': spans}])
    assert decoded_spans(dataset, field) == [spans] and not caplog.text


@pytest.mark.parametrize('model', [BERT, *ALL_MODELS[2:4]])
def test_text_without_spaces_agrees_with_char_to_token(model, caplog):
    text = '東京都の猫頭鷹は夜に狩りをする。' * 12
    encoded = own(model)(text, add_special_tokens=False, return_offsets_mapping=True)
    spans = [(start, start + 3, 'X') for start in range(0, len(text), 16)]
    field = SpanField('spans', encoder := pretrained(model).encoder('text', max_pieces=20, stride=6), ['X'])
    dataset = Dataset(JSONLines({'text': encoder, 'spans': field}), [{'text': text, 'spans': spans}])
    offsets = encoded['offset_mapping']
    expected = [
        (offsets[encoded.char_to_token(a)][0], offsets[encoded.char_to_token(b - 1)][1], 'X') for a, b, _ in spans
    ]
    assert decoded_spans(dataset, field) == [expected]
    assert counted(caplog) == len(set(spans) - set(expected))


@pytest.mark.parametrize('seed', range(16))
def test_random_spans_and_answers_decode_back_in_any_layout(seed, mode, tmp_path, caplog):
    rng = random.Random(seed)
    options = rng.choice(
        [{}, {'after': 'question'}, {'context': 5}, {'root': True}, {'after': 'question', 'root': True}]
    )
    encoder = letters(padding_side=rng.choice(['left', 'right'])).encoder('text', max_pieces=20, stride=7, **options)
    records = []
    for _ in range(12):
        text = ' '.join(''.join(rng.choices(LETTERS, k=rng.randint(1, 3))) for _ in range(rng.choice([1, 4, 30])))
        places = [place for place, letter in enumerate(text) if letter != ' ']
        edges = sorted(rng.sample(places, len(places) // 6 * 2))
        spans = [(first, last + 1, rng.choice('XY')) for first, last in zip(edges[::2], edges[1::2], strict=True)]
        answers = [{'answer_start': at, 'text': text[at : at + 2].strip()} for at in edges[-1:]]
        records.append({'text': text, 'question': 'a b', 'spans': spans, 'answers': answers})
    path = write(tmp_path / 'x.jsonl', '\n'.join(map(json.dumps, records)))
    chosen = rng.sample(range(12), 9)
    build = {**rng.choice(SHAPES), 'n_workers': int(seed == 0)}

    spans = SpanField('spans', encoder, ['X', 'Y'])
    answers = AnswerField('answers', encoder)
    found = decoded_spans(
        Dataset(JSONLines({'text': encoder, 'spans': spans}), path, **mode).select(chosen), spans, **build
    )
    assert found == [records[n]['spans'] for n in chosen]
    dataset = Dataset(JSONLines({'text': encoder, 'answers': answers}), path, **mode).select(chosen)
    gold = [
        next(((each['answer_start'], each['answer_start'] + len(each['text'])) for each in cell), None)
        for cell in dataset.answers
    ]
    assert decoded_answers(dataset, answers, **build) == gold and not counted(caplog)


def tagged(text, spans, labels=('X', 'Y'), **options):
    field = SpanField('spans', encoder := letters().encoder('text', **options), list(labels))
    (batch,) = Dataset(JSONLines({'text': encoder, 'spans': field}), [{'text': text, 'spans': spans}]).build(99).loader
    return [field.id2label.get(tag, '') for tag in batch[1][0].tolist()], field, batch


def test_tags_lie_on_pieces_and_conflicts_are_settled_as_the_warning_says(caplog):
    assert tagged('ab c d', [(0, 4, 'X'), {'start': 5, 'end': 6, 'label': 'X'}])[0] == [
        '',
        'B-X',
        'I-X',
        'I-X',
        'B-X',
        '',
    ]
    assert tagged('a', [])[0] == ['', 'O', ''] and not caplog.text
    assert tagged('a b c d', [(0, 1, 'Y'), (0, 3, 'X'), (2, 5, 'Y'), (4, 5, 'X')])[0][1:-1] == [
        'B-X',
        'I-X',
        'B-X',
        'O',
    ]
    assert '2 of 4 spans overlap another' in caplog.text
    assert (
        tagged('a xyz', [(3, 4, 'Y')])[0] == ['', 'O', 'B-Y', ''] and '1 of 1 spans do not start and end' in caplog.text
    )
    assert tagged('a b c', [(4, 5, 'X')], max_pieces=4, truncate=True)[0] == ['', 'O', 'O', '']
    assert '1 of 1 spans are on no piece' in caplog.text
    assert tagged('ab c', [(0, 2, 'Z')])[0] == ['', '', '', 'O', ''] and "such as 'B-Z'" in caplog.text


def test_a_models_own_tags_keep_their_order_and_stray_tags_are_read_leniently():
    names = ['B-X', 'I-X', 'I-Y', 'B-Y', 'O']
    tags, field, batch = tagged('a b c d e f', [(2, 3, 'Y')], names)
    assert field.labels == names and tags[1:4] == ['O', 'B-Y', 'O']
    predicted = torch.tensor([[0, 1, 1, 2, 4, 0, 0, 1]])
    assert field.decode(predicted, batch[0]) == [[(0, 3, 'X'), (4, 5, 'Y'), (8, 9, 'X'), (10, 11, 'X')]]
    for wrong, message in ((predicted[0], 'rows, pieces'), (predicted + 1, 'below 5'), (predicted.float(), 'argmax')):
        with pytest.raises(ValueError, match=message):
            field.decode(wrong, batch[0])
    for labels in (['O', 'X'], ['O', 'B-X'], [1, 2]):
        with pytest.raises(ValueError, match='labels'):
            SpanField('spans', letters().encoder('text'), labels)


@pytest.mark.parametrize(
    ('kind', 'text', 'cell', 'options', 'message'),
    [
        (SpanField, 'ab', [{'span': [0, 1], 'type': 'X'}], {}, 'pass fn='),
        (SpanField, 'ab', [[0, 1, 7]], {}, 'a string as the label'),
        (SpanField, 'ab', '[]', {}, 'pass fn='),
        (SpanField, 'ab', [[1, 3, 'X']], {}, 'no range of a text of 2'),
        (SpanField, 'ab', [[1, 1, 'X']], {}, 'an end is exclusive'),
        (SpanField, ['ab'], [[0, 1, 'X']], {}, 'needs a string'),
        (SpanField, ' ab', [[1, 2, 'X']], {'fn': str.strip}, 'changes the length'),
        (AnswerField, 'ab', [{'text': 'b', 'answer_start': 0}], {}, "its answer is 'b', and at 0 the text has 'a'"),
        (AnswerField, 'ab', [[0, 1]], {}, 'pass fn='),
        (AnswerField, 'ab', {'text': ['a'], 'answer_start': []}, {}, 'pass fn='),
    ],
)
def test_other_spellings_and_offsets_are_errors(kind, text, cell, options, message):
    encoder = letters().encoder('text', **options)
    field = kind('x', encoder, ['X']) if kind is SpanField else kind('x', encoder)
    with pytest.raises(FormatError, match=f"<sentences>:1: field 'x' .*{message}"):
        Dataset(JSONLines({'text': encoder, 'x': field}), [{'text': text, 'x': cell}]).build(99)


def test_the_encoder_must_be_bound():
    with pytest.raises(TypeError, match='encoder'):
        SpanField('spans', 'text')
    field = SpanField('spans', letters().encoder('text'), ['X'])
    with pytest.raises(ValueError, match="'text' is not bound"):
        Dataset(JSONLines({'text': RawField('other'), 'spans': field}), [{'text': 'a', 'spans': []}]).build(99)


def predict(transform, path, out, values, **options):
    dataset = Dataset(transform, path, **options).build(99)
    with dataset.writer(out) as writer:
        for batch in dataset.loader:
            setattr(batch, transform[1].name, [values[index] for index in batch.indices])
            writer.write(batch)
    return out


def test_spans_are_written_as_their_column_spells_them(tmp_path, mode):
    encoder = letters().encoder('text')
    transform = JSONLines({'text': encoder, 'spans': SpanField('spans', encoder, ['X'])})
    known = {'start': 0, 'end': 1, 'label': 'X', 'note': 'sure'}
    new = {'start': 2, 'end': 3, 'label': 'X'}
    values = [[(0, 1, 'X')], [(0, 1, 'X'), (2, 3, 'X')], [(2, 3, 'X')]]
    for gold, expected in (
        ([[known], [known], []], [[known], [known, new], [new]]),
        ([[[0, 1, 'X']], [], []], [list(map(list, each)) for each in values]),
    ):
        path = write(tmp_path / 'x.jsonl', ''.join(json.dumps({'text': 'a b', 'spans': each}) + '\n' for each in gold))
        lines = predict(transform, path, tmp_path / 'out.jsonl', values, **mode).read_text().splitlines()
        assert [json.loads(line)['spans'] for line in lines] == expected
    with pytest.raises(FormatError, match='no range'):
        predict(transform, path, tmp_path / 'out.jsonl', [[(0, 9, 'X')]] * 3)

    table = Arrow({'text': encoder, 'spans': transform[1]})
    table.eval()
    pq.write_table(pa.table({'text': ['a b'] * 3}), tmp_path / 'x.parquet')
    out = predict(table, tmp_path / 'x.parquet', tmp_path / 'out.parquet', values, **mode)
    table.train()
    assert decoded_spans(Dataset(table, out), table[1]) == values

    sheet = CSV({'text': encoder, 'spans': SpanField('spans', encoder, ['X'], fn=json.loads)})
    path = write(tmp_path / 'x.csv', 'text,spans\n' + 'a b,[]\n' * 3)
    assert decoded_spans(Dataset(sheet, predict(sheet, path, tmp_path / 'out.csv', values, **mode)), sheet[1]) == values


@pytest.mark.parametrize('as_lists', [False, True])
def test_answers_are_written_as_their_column_spells_them(as_lists, tmp_path, mode):
    def spelled(*answers):
        if as_lists:
            return {'text': [text for text, _ in answers], 'answer_start': [start for _, start in answers]}
        return [{'text': text, 'answer_start': start} for text, start in answers]

    encoder = letters().encoder('text')
    transform = JSONLines({'text': encoder, 'answers': AnswerField('answers', encoder)})
    records = [{'text': 'a bc', 'answers': spelled(('a', 0))}, {'text': 'a bc', 'answers': spelled()}]
    path = write(tmp_path / 'x.jsonl', '\n'.join(map(json.dumps, records)))
    assert next(iter(Dataset(transform, path).build(99).loader))[1].tolist() == [[1, 1], [0, 0]]
    lines = predict(transform, path, tmp_path / 'out.jsonl', [None, (2, 4)], **mode).read_text().splitlines()
    assert [json.loads(line)['answers'] for line in lines] == [spelled(), spelled(('bc', 2))]
    with pytest.raises(FormatError, match=r'takes \(start, end\)'):
        predict(transform, path, tmp_path / 'out.jsonl', ['bc', 'a'])


def test_the_best_answer_is_the_best_of_all_pairs_in_all_windows():
    encoder = letters().encoder('text', after='q', max_pieces=12, stride=3)
    field = AnswerField('answers', encoder)
    transform = JSONLines({'text': encoder, 'answers': field})
    transform.eval()
    (pieces,) = Batch.of(transform, [{'q': 'ab', 'text': ' '.join(LETTERS * n)} for n in (2, 0, 1)])
    for seed in range(20):
        starts, ends = torch.randn(2, *pieces.input_ids.shape, generator=torch.Generator().manual_seed(seed))
        candidates = [[], [], []]
        for row, sentence in enumerate(pieces.sentences.tolist()):
            offsets = pieces.characters[row].tolist()
            places = [place for place in range(4, 12) if offsets[place][1]]
            candidates[sentence] += [
                (starts[row, a] + ends[row, b], (offsets[a][0], offsets[b][1]))
                for a in places
                for b in places
                if a <= b
            ]
        assert field.decode(starts, ends, pieces) == [max(each)[1] if each else None for each in candidates]


@pytest.mark.parametrize(
    ('answer', 'expected'),
    [('c d', [[3, 4], [0, 0]]), ('d e', [[0, 0], [1, 2]]), ('d', [[4, 4], [1, 1]]), ('c d e', [[0, 0], [0, 0]])],
)
def test_a_window_has_an_answer_only_if_it_has_all_of_it(answer, expected, caplog):
    encoder = letters().encoder('text', max_pieces=6, stride=1)
    record = {'text': 'a b c d e f', 'answers': [{'text': answer, 'answer_start': 'a b c d e f'.index(answer)}]}
    assert (
        Batch.of(JSONLines({'text': encoder, 'answers': AnswerField('answers', encoder)}), [record])[1].tolist()
        == expected
    )
    assert ('<sentences>:1: ' in caplog.text and '1 of 1 answers lie whole in no window' in caplog.text) == (
        len(answer) > 3
    )
