"""An encoder on running text, pairs and ready ids, against the tokenizer's own results."""

import csv
import json
import pickle
import random
import re
import threading
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers

from bucketdata import (
    CSV,
    Arrow,
    Batch,
    Columns,
    CoNLL,
    Dataset,
    Field,
    FormatError,
    JSONLines,
    LabelField,
    Mixture,
    RawField,
    Text,
    TransformerTokenizer,
)
from bucketdata.building.numericalizer import _FieldWork
from bucketdata.fields.encoder import field as encoder_module
from bucketdata.fields.subword import SubwordKind
from tests.fields.encoder.test_encoder import AFTER, BEFORE, LETTERS, MODELS, letters, pretrained, rows_of
from tests.helpers import through_checkpoint, write

ALL_MODELS = [*MODELS, 'answerdotai/ModernBERT-base']
BERT, ROBERTA = MODELS[:2]
ODD_TEXTS = ['', ' ', '  two  spaces\t', 'line\nbreak\r\n', '👩‍👩‍👧 e\u0301', '\u200b', '猫頭鷹は夜に狩りをする' * 9]


@cache
def own(model):
    return transformers.AutoTokenizer.from_pretrained(model)


def by_sentence(dataset, **options):
    """Each sentence's rows without padding: the model's inputs, and the characters."""
    found = [[] for _ in range(len(dataset))]
    for batch in dataset.build(4000, 4, **options).loader:
        pieces = batch[0]
        tensors = {**pieces, 'offset_mapping': pieces.characters}
        for row, sentence in enumerate(batch.indices[pieces.sentences].tolist()):
            is_real = pieces['attention_mask'][row] > 0
            found[sentence].append({name: tensor[row][is_real].tolist() for name, tensor in tensors.items()})
    return found


def theirs(tokenizer, *texts, **options):
    encoded = tokenizer(*texts, return_offsets_mapping=True, verbose=False, **options)
    rows = [dict(zip(encoded, values, strict=True)) for values in zip(*encoded.values(), strict=True)]
    return [row | {'offset_mapping': list(map(list, row['offset_mapping']))} for row in rows]


@pytest.mark.parametrize('model', ALL_MODELS)
@pytest.mark.filterwarnings('ignore:max_pieces')
def test_texts_pairs_and_truncation_of_the_public_records(model, corpora):
    encoder = pretrained(model).encoder
    topics = corpora / 'records/nusaparagraph/nusa_alinea-topic-mak-valid.csv'
    with open(topics, newline='', encoding='utf-8') as file:
        texts = [row['text'] for row in csv.DictReader(file)]
    found = by_sentence(Dataset(CSV({'text': encoder('p', max_pieces=3000)}), topics))
    assert found == [[row] for row in theirs(own(model), texts)]
    found = by_sentence(Dataset(CSV({'text': encoder('p', max_pieces=64, truncate=True)}), topics).select(range(99)))
    assert found == [[row] for row in theirs(own(model), texts[:99], truncation=True, max_length=64)]

    french = corpora / 'records/ntrex/newstest2019-ref.fra.txt'
    found = by_sentence(Dataset(Text({'fr': encoder('p')}), french, tokenizer=False).select(range(400)))
    assert found == [[row] for row in theirs(own(model), french.read_bytes().decode().split('\r\n')[:400])]

    pairs = corpora / 'records/jsts/valid-v1.3.json'
    records = list(map(json.loads, pairs.read_text(encoding='utf-8').splitlines()))[:400]
    sides = ([record[key] for record in records] for key in ('sentence1', 'sentence2'))
    field = encoder('p', after='sentence1', max_pieces=41, truncate=True)
    found = by_sentence(Dataset(JSONLines({'sentence2': field}), pairs).select(range(400)))
    assert found == [[row] for row in theirs(own(model), *sides, truncation='longest_first', max_length=41)]


@pytest.mark.parametrize('model', [ROBERTA, ALL_MODELS[-1]])
def test_a_name_a_folder_and_an_object_give_the_same_pieces(model, tmp_path):
    pretrained(model).save_pretrained(tmp_path)
    words = ['Owls', 'hunt', 'unbelievably']
    for tokenizer in (pretrained(model), TransformerTokenizer(tmp_path), TransformerTokenizer(own(model))):
        transform = JSONLines({'text': tokenizer.encoder('p')})
        expected = own(model)([*ODD_TEXTS, 'Owls hunt', ' ' + ' '.join(words)])['input_ids']
        assert rows_of(Batch.of(transform, [*ODD_TEXTS, 'Owls hunt', words])[0]) == expected


def test_the_option_that_loading_used_to_add_still_applies():
    for add, text, words in ((True, ' Owls hunt', ' Owls hunt'), (False, 'Owls hunt', 'Owlshunt')):
        tokenizer = TransformerTokenizer(ROBERTA, add_prefix_space=add)
        rows = rows_of(Batch.of(JSONLines({'text': tokenizer.encoder('p')}), ['Owls hunt', ['Owls', 'hunt']])[0])
        assert list(map(tokenizer.decode, rows)) == [text, words]


@pytest.mark.parametrize('side', ['left', 'right'])
@pytest.mark.parametrize('most', [8, 9])
def test_every_pair_of_lengths_is_truncated_as_the_tokenizer_does(side, most, mode, tmp_path):
    pieces = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', '[MASK]', *LETTERS, *(f'##{letter}' for letter in LETTERS)]
    raw = transformers.BertTokenizer(
        {piece: n for n, piece in enumerate(pieces)}, truncation_side=side, padding_side=side
    )
    texts = ['abc de f gh'[:size] for size in range(12)]
    records = [{'a': first, 'b': second} for first in texts for second in texts]
    path = write(tmp_path / 'x', '\n'.join(map(json.dumps, records)))
    field = TransformerTokenizer(raw).encoder('p', max_pieces=most, truncate=True, after='a')
    dataset = Dataset(JSONLines({'b': field}), path, **mode)
    expected = theirs(raw, *([each[key] for each in records] for key in 'ab'), truncation=True, max_length=most)
    assert by_sentence(dataset) == [[row] for row in expected]
    assert dataset.sizes == [len(row['input_ids']) for row in expected]
    assert by_sentence(dataset.select([140, 0, 7]), n_workers=1) == [[expected[n]] for n in (140, 0, 7)]


@pytest.mark.parametrize('model', [BERT, ROBERTA, MODELS[-1]])
def test_a_question_is_in_every_window_as_with_only_second(model):
    rng = random.Random(0)
    words = ['the', 'and', 'water', 'house', 'river', 'day']
    pairs = [[' '.join(rng.choices(words, k=rng.randint(1, most))) for most in (8, 60)] for _ in range(30)]
    field = pretrained(model).encoder('p', after='q', max_pieces=24, stride=5)
    dataset = Dataset(JSONLines({'c': field}), [{'q': question, 'c': passage} for question, passage in pairs])
    for (question, passage), windows in zip(pairs, by_sentence(dataset), strict=True):
        options = {'truncation': 'only_second', 'max_length': 24, 'stride': 5, 'return_overflowing_tokens': True}
        expected = theirs(own(model), [question], [passage], **options)
        assert [row | {'overflow_to_sample_mapping': 0} for row in windows] == expected


def test_a_first_text_that_leaves_no_room_is_cut_with_a_warning(caplog):
    field = letters().encoder('p', after='q', max_pieces=10, stride=2)
    ((pieces,),) = Dataset(JSONLines({'c': field}), [{'q': 'a ' * 9, 'c': 'b c d e f g h'}]).build(99).loader
    assert '1 sentence(s) have a first text that leaves' in caplog.text
    assert pieces.to_words(pieces.input_ids).tolist() == [[5, 6, 7, 8, 9, 10, 11]]
    assert all(row.count(4) == field.windows.room // 2 for row in rows_of(pieces))


def test_text_goes_to_the_tokenizer_in_large_calls_once(tmp_path, monkeypatch):
    calls = []

    class Counting(transformers.PreTrainedTokenizerFast):
        def __call__(self, text, *args, **options):
            calls.append(text)
            return super().__call__(text, *args, **options)

    raw = Counting(tokenizer_object=letters().backend_tokenizer, pad_token='[PAD]', unk_token='[UNK]')
    transform = CSV({'text': TransformerTokenizer(raw).encoder('p')})
    path = write(tmp_path / 'x.csv', 'text\n' + ''.join(f'ab {LETTERS[n % 8]}\n' for n in range(2500)))
    calls.clear()
    for _ in range(2):
        dataset = Dataset(transform, path, cache=True, n_jobs=1).build(999)
        assert next(iter(dataset.select([3]).build(99).loader))[0].characters.tolist() == [
            [[0, 0], [0, 1], [1, 2], [3, 4], [0, 0]]
        ]
    assert list(map(len, calls)) == [1000, 1000, 500]


def test_a_tokenizer_that_was_left_truncating_gives_whole_texts():
    raw = letters().tokenizer
    transform = JSONLines({'text': TransformerTokenizer(raw).encoder('p')})
    raw(['a b c d', 'a'], truncation=True, max_length=3, padding=True)
    assert rows_of(Batch.of(transform, ['a b c d', 'a'])[0]) == [[2, 4, 5, 6, 7, 3], [2, 4, 3]]


def test_a_tokenizer_in_python_gives_its_ids_and_no_characters():
    raw = transformers.ByT5Tokenizer()
    transform = JSONLines({'b': TransformerTokenizer(raw).encoder('p', after='a', max_pieces=12, truncate=True)})
    (pieces,) = Batch.of(transform, [{'a': 'Who?', 'b': 'Grey owls hunt'}])
    assert rows_of(pieces) == [raw('Who?', 'Grey owls hunt', truncation=True, max_length=12)['input_ids']]
    with pytest.raises(ValueError, match='no characters'):
        pieces.characters  # noqa: B018


def test_a_saved_state_and_a_pickle_give_the_same_ids():
    transform = JSONLines({'b': letters().encoder('p', after='a', max_pieces=7, truncate=True)})
    records = [{'a': 'ab c', 'b': 'd efgh'}]
    expected = rows_of(Batch.of(transform, records)[0])
    assert rows_of(Batch.of(pickle.loads(pickle.dumps(transform)), records)[0]) == expected
    transform.load_state_dict(transform.state_dict())
    assert rows_of(Batch.of(transform, records)[0]) == expected
    transform[0].vocab['a'] = 1
    assert rows_of(Batch.of(transform, records)[0]) == [[1 if piece == 4 else piece for piece in expected[0]]]


def test_options_that_change_the_ids_change_the_key(tmp_path):
    path = write(tmp_path / 'x', json.dumps({'a': 'a ' * 6, 'b': 'b ' * 9, 'c': 'c'}))
    options = [{}, {'truncate': True}, {'after': 'a'}, {'after': 'a', 'stride': 6}, {'after': 'c'}, {'fn': str.upper}]
    for each in options * 2:
        transform = JSONLines({'b': letters().encoder('p', max_pieces=10, **each), 'a': None, 'c': None})
        assert by_sentence(Dataset(transform, path, cache=True)) == by_sentence(Dataset(transform, path))


def test_words_that_are_truncated_keep_their_places(caplog):
    transform = Columns({0: letters().encoder('p', max_pieces=5, truncate=True), 1: LabelField('t', ['x', 'y'])})
    (batch,) = Dataset(transform, [[('ab', 'x'), ('cd', 'y'), ('e', 'x')], [('a', 'y')]]).build(99).loader
    pieces, tags = batch
    assert rows_of(pieces) == [[2, 4, 13, 6, 3], [2, 4, 3]] and batch.lens.tolist() == [3, 1]
    assert pieces.to_words(pieces.to_pieces(tags)).tolist() == [[0, 1, -100], [1, -100, -100]]
    assert "1 sentence(s) have words that truncate=True cuts off, so the model does not see those of 't'" in caplog.text


@pytest.mark.parametrize('packed', [False, True])
def test_ready_ids_are_served_as_they_are(packed, tmp_path, mode, caplog):
    ids = [[BEFORE, 4, 5, AFTER], [6], [BEFORE, 7, 7, 7, 7, AFTER]]
    labels = [[-100, 4, 5, 3], [6], [-100, -100, 7, 7, 7, 3]]
    pq.write_table(pa.table({'input_ids': ids, 'labels': labels}), tmp_path / 'x.parquet')
    transform = Arrow(
        {'input_ids': letters().encoder('p', max_pieces=6), 'labels': Field('l', use_vocab=False, pad=-100)}
    )
    dataset = Dataset(transform, tmp_path / 'x.parquet', **mode)
    (batch,) = dataset.build(99, packed=packed).loader
    order = batch.indices.tolist()
    if packed:
        assert batch[0].input_ids.tolist() == [[each for n in order for each in ids[n]]]
        assert batch[1].tolist() == [each for n in order for each in labels[n]]
    else:
        assert rows_of(batch[0]) == ids and batch[0].input_ids.shape == batch[1].shape
    assert dataset.sizes == [4, 1, 6] and not caplog.text
    text = Dataset(transform, [{'input_ids': 'a', 'labels': [1]}])
    (batch,) = Mixture({'text': text, 'ids': dataset}).build(99).loader
    assert sorted(rows_of(batch[0])) == sorted([*ids, [BEFORE, 4, AFTER]])


@pytest.mark.parametrize(
    ('cell', 'options', 'message'),
    [
        ({'de': 'a', 'en': 'b'}, {}, 'an object.*fn='),
        ([['a', 'b'], ['c']], {}, 'a list of lists.*fn='),
        (['a', 1], {}, 'another kind of list'),
        ([1.0, 2.0], {}, 'another kind of list'),
        ([True], {}, 'another kind of list'),
        (7, {}, 'a number'),
        ('a', {'fn': len}, 'Have its fn return'),
        ([4, 20], {}, '20 is not among the 20 ids'),
        ([4, -100], {}, '-100 is not among'),
        ([4] * 9, {'max_pieces': 8}, 'truncate=True'),
        ([4], {'root': True}, 'ready ids'),
        ('a', {'after': 'other'}, "after='other' needs a string"),
        ('a\ud83d', {}, 'surrogate'),
    ],
)
def test_any_other_cell_is_an_error_with_its_place(cell, options, message, tmp_path, mode):
    first = {'text': 'a', 'other': 'b'}
    path = write(tmp_path / 'x.jsonl', f'{json.dumps(first)}\n{json.dumps({"text": cell, "other": [1]})}\n')
    transform = JSONLines({'text': letters().encoder('p', **options)})
    with pytest.raises(FormatError, match=f"x.jsonl:[12]: field 'p' .*{message}"):
        Dataset(transform, path, **mode).build(99)


def test_fn_takes_a_whole_cell():
    field = letters().encoder('p', fn=lambda cell: cell['de'])
    (batch,) = Dataset(JSONLines({'pair': field}), [{'pair': {'de': 'ab', 'en': 'c'}}]).build(99).loader
    assert rows_of(batch[0]) == [[2, 4, 13, 3]]


@pytest.mark.parametrize(
    'options',
    [
        {'truncate': True, 'stride': 2},
        {'truncate': True, 'context': 2},
        {'after': 'a', 'context': 2},
        {'truncate': 128},
        {'after': RawField('a')},
        {'fn': 'de'},
    ],
)
def test_options_that_cannot_take_effect_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options)).replace('after', 'after|pair')):
        letters().encoder('p', **options)


@pytest.mark.parametrize('cell', [{'a': 1, 'b': 2}, [['a', 'b'], ['c']], '', 'ab c'])
def test_a_layer_of_the_second_release_misses_only_where_it_was_wrong(cell, tmp_path, monkeypatch):
    path = write(tmp_path / 'x', json.dumps({'text': cell}))
    transform = JSONLines({'text': letters().encoder('p')})
    with monkeypatch.context() as patch:
        patch.setattr(encoder_module.EncoderKind, 'encode_all', lambda self, cells, first: [torch.tensor([[1]])])
        patch.setattr(encoder_module.EncoderKind, 'to_shard', SubwordKind.to_shard)
        patch.setattr('bucketdata.building.numericalizer._FieldWork._store_ids', without_revision())
        patch.setattr(encoder_module.EncoderKind, 'is_outdated', lambda *_: False)
        Dataset(transform, path, cache=True).build(99)
    if not isinstance(cell, str):
        with pytest.raises(FormatError, match='an encoder takes'):
            Dataset(transform, path, cache=True).build(99)
        return
    ((pieces,),) = Dataset(transform, path, cache=True).build(99).loader
    assert rows_of(pieces) == [[2, 1, 3] if cell else [2, 3]]
    if cell:
        with pytest.raises(ValueError, match='binarize=True'):
            pieces.characters  # noqa: B018
        assert by_sentence(Dataset(transform, path, cache=True, binarize=True))[0][0]['input_ids'] == [2, 4, 13, 6, 3]


def without_revision():
    store = _FieldWork._store_ids
    return lambda *arguments: {name: value for name, value in store(*arguments).items() if name != 'revision'}


@pytest.mark.parametrize('text', [['a', '[SEP]'], 'a [PAD] b'])
def test_text_that_is_spelled_like_a_special_is_reported(text, caplog):
    records = [{'text': text[:1]}, {'text': text}]
    dataset = Dataset(JSONLines({'text': letters(sep_token='[SEP]').encoder('p')}), records).build(99)
    assert '<sentences>:2: in field' in caplog.text and 'split_special_tokens=True' in caplog.text
    caplog.clear()
    dataset.select([0]).build(99)
    split = TransformerTokenizer(BERT, split_special_tokens=True)
    Dataset(JSONLines({'text': split.encoder('p')}), records).build(99)
    assert not caplog.text


@pytest.mark.parametrize(
    ('make', 'records', 'message'),
    [
        (lambda: {'a': letters().encoder('p')}, [{'a': 'a ' * 600}], 'Pass it as max_pieces'),
        (lambda: {'a': letters('$A').encoder('p')}, [{'a': 'a'}, {'a': ''}], ':2: .*no pieces'),
        (lambda: {'a': letters().encoder('p')}, [{'a': [2, 4, 3, 0]}], 'with the padding 0'),
        (
            lambda: {'a': letters(padding_side='left').encoder('p'), 'b': Field('b', use_vocab=False)},
            [{'a': [4, 5], 'b': [4, 5]}],
            'pads on the left',
        ),
        (
            lambda: {key: letters().encoder(key, max_pieces=5) for key in 'ab'},
            [{'a': 'a', 'b': 'a b c d'}],
            "in field 'b'.*do not match those of 'a'. Pass truncate=True",
        ),
        (lambda: {'a': letters().encoder('p', context=3)}, [{'a': 'a'}, {'a': 'b'}], "RawField\\('document'\\)"),
    ],
)
def test_what_a_model_would_silently_trip_over_is_reported(make, records, message, caplog):
    Dataset(JSONLines(make()), records).build(9999)
    assert len(caplog.records) == 1 and re.search(message, caplog.text)


def test_context_keeps_to_the_documents_that_records_name(caplog):
    transform = JSONLines({'text': letters().encoder('p', context=3), 'id': RawField('document')}, targets=[])
    records = [{'text': 'a', 'id': 'x'}, {'text': 'bc', 'id': 'x'}, {'text': 'd', 'id': 'y'}]
    (batch,) = Dataset(transform, records).build(99).loader
    assert rows_of(batch[0]) == [[2, 4, 5, 14, 3]] * 2 + [[2, 7, 3]] and not caplog.text
    assert batch[0].characters[0].tolist() == [[0, 0], [0, 1], [0, 1], [1, 2], [0, 0]]


def test_a_view_with_context_takes_the_ids_that_its_corpus_has(monkeypatch):
    dataset = Dataset(CoNLL(FORM=letters().encoder('p', context=2)), [['a'], ['b'], ['c']]).build(99)
    monkeypatch.setattr(TransformerTokenizer, 'split_words', None)
    assert rows_of(next(iter(dataset.select([1]).build(99).loader))[0]) == [[2, 4, 5, 6, 3]]


def test_spaces_that_a_model_would_see_are_not_lost_in_silence(tmp_path, caplog):
    code = write(tmp_path / 'code.txt', 'if x:\n    return  x\t# done\n')
    Dataset(Text({'code': pretrained(BERT).encoder('p')}), code)
    assert not caplog.text
    Dataset(Text({'code': pretrained(ROBERTA).encoder('p')}), code)
    assert 'code.txt:2: ' in caplog.text and 'tokenizer=False' in caplog.text
    caplog.clear()
    lines = ''.join(f'{n}\t猫\t_\t_\t_\t_\t_\t_\t_\tSpaceAfter=No\n' for n in (1, 2, 3))
    for model, options in ((BERT, {}), (ROBERTA, {'spaces': True}), (ROBERTA, {})):
        assert not caplog.text
        Dataset(CoNLL(FORM=pretrained(model).encoder('p', **options)), write(tmp_path / 'zh.conllu', lines))
    assert 'SpaceAfter=No' in caplog.text and 'spaces=True' in caplog.text


@pytest.mark.parametrize('is_faulty', [False, True])
def test_overlapping_threads_give_the_same_ids_and_errors(is_faulty, tmp_path, mode, monkeypatch):
    records = [{'text': 'a' * (n % 7) + ' b'} for n in range(99)] + [{'text': {}}] * is_faulty
    path = write(tmp_path / 'x.jsonl', '\n'.join(map(json.dumps, records)))
    transform = JSONLines({'text': letters().encoder('p')})
    monkeypatch.setenv('TOKENIZERS_PARALLELISM', 'true')
    monkeypatch.setattr('bucketdata.support.parallel.usable_cpus', lambda: 2)
    threads = set()
    encode = encoder_module.EncoderKind.encode_all
    monkeypatch.setattr(
        encoder_module.EncoderKind,
        'encode_all',
        lambda *given: threads.add(threading.current_thread()) or encode(*given),
    )
    if is_faulty:
        with pytest.raises(FormatError, match='x.jsonl:100: '):
            Dataset(transform, path, **mode).build(99, chunk_size=3)
    else:
        found = by_sentence(Dataset(transform, path, **mode), chunk_size=3)
        assert found == [[row] for row in theirs(transform[0].tokenize.tokenizer, [each['text'] for each in records])]
    assert threads and threading.main_thread() not in threads and not any(each.is_alive() for each in threads)


def test_a_sentences_ids_are_a_tensor_that_loads_safely():
    dataset = Dataset(JSONLines({'b': letters().encoder('p', after='a')}), [{'a': 'a', 'b': 'bc d'}]).build(99)
    ids = through_checkpoint(dataset[0].fields['p'])
    assert ids.tolist() == [[5, 14], [7, -1]] and rows_of(dataset.transform[0].compose([ids])) == [
        [2, 4, 3, 5, 14, 7, 3]
    ]
