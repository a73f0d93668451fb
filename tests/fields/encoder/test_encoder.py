"""`tokenizer.encoder`, `Encoding` and `LabelField`."""

import copy
import json
import pickle
import random
from functools import cache

import datasets
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from bucketdata import (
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
    Pipeline,
    SentenceOp,
    TransformerTokenizer,
    collate_fn,
)
from tests.helpers import SAMPLE, write

MODELS = [
    'google-bert/bert-base-cased',
    'FacebookAI/roberta-base',
    'FacebookAI/xlm-roberta-base',
    'openai-community/gpt2',
    'google-t5/t5-small',
]
PAD, BEFORE, AFTER, LETTERS = 0, 2, 3, 'abcdefgh'
pretrained = cache(TransformerTokenizer)


@cache
def for_words(model):
    """The tokenizer as one loads it for text that is already split."""
    is_byte_level = model in ('FacebookAI/roberta-base', 'openai-community/gpt2')
    return transformers.AutoTokenizer.from_pretrained(model, **({'add_prefix_space': True} if is_byte_level else {}))


def letters(template='[CLS] $A [SEP]', **options):
    """A tokenizer that gives a piece for each letter. Only a word's first is below 12."""
    tokens = ['[PAD]', '[UNK]', '[CLS]', '[SEP]', *LETTERS, *(f'##{letter}' for letter in LETTERS)]
    raw = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token='[UNK]'))
    raw.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    raw.post_processor = processors.TemplateProcessing(
        template, f'{template} $B:1 [SEP]:1', [('[CLS]', BEFORE), ('[SEP]', AFTER)]
    )
    options = {'pad_token': '[PAD]', 'unk_token': '[UNK]', **options}
    return TransformerTokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=raw, **options))


def pieces_of(words):
    return [4 + LETTERS.index(letter) + 8 * (place > 0) for word in words for place, letter in enumerate(word)]


def rows_of(encoding):
    return [ids[mask > 0].tolist() for ids, mask in zip(encoding.input_ids, encoding.attention_mask, strict=True)]


@pytest.mark.parametrize('model', [MODELS[0], *(pytest.param(model, marks=pytest.mark.slow) for model in MODELS[1:])])
@pytest.mark.filterwarnings('ignore:max_pieces')
def test_the_ids_are_the_tokenizers_own_on_every_treebank(model, corpora):
    tokenizer = pretrained(model)
    paths = sorted(corpora.glob('conllu/*/*.conllu'))
    for batch in Dataset(CoNLL(FORM=tokenizer.encoder('p', max_pieces=10**4)), paths).build(50_000, 8).loader:
        theirs = for_words(model)([list(s.p) for s in batch.sentences], is_split_into_words=True, verbose=False)
        assert batch[0].keys() == theirs.keys()
        for row, (ours, length) in enumerate(zip(rows_of(batch[0]), batch.lens.tolist(), strict=True)):
            n_erased = length - len(set(theirs.word_ids(row)) - {None})
            assert ours == theirs['input_ids'][row] or len(ours) - len(theirs['input_ids'][row]) == n_erased > 0


@pytest.mark.parametrize('model', MODELS[:2])
def test_a_tokenizer_object_gives_the_same_and_is_left_as_it_was(model):
    own = transformers.AutoTokenizer.from_pretrained(model)
    before, words = own('Owls hunt'), [['Owls', '<pad>', '[PAD]', 'unbelievably']]
    (by_object,), (by_name,) = (
        Dataset(CoNLL(FORM=each.encoder('p')), words).build(99).loader
        for each in (TransformerTokenizer(own), pretrained(model))
    )
    assert rows_of(by_object[0]) == rows_of(by_name[0]) and own('Owls hunt') == before
    assert rows_of(by_name[0]) == for_words(model)(words, is_split_into_words=True)['input_ids']


def documents(rng):
    def sentence():
        return [''.join(rng.choices(LETTERS, k=rng.choice([1, 1, 2, 5]))) for _ in range(rng.choice([1, 2, 4, 25]))]

    return [[sentence() for _ in range(rng.randint(1, 5))] for _ in range(6)]


def as_file(path, corpus):
    def lines(words):
        return ''.join(f'{word} {word[0]}\n' for word in words) + '\n'

    return write(path, ''.join('-DOCSTART- O\n\n' + ''.join(map(lines, document)) for document in corpus))


@pytest.mark.parametrize('seed', range(30))
def test_windows_and_context_keep_their_promises(seed, mode, tmp_path, chunk_bytes):
    rng = random.Random(seed)
    chunk_bytes(200)
    corpus, most, context, root = documents(rng), rng.randint(8, 30), rng.choice([0, 3, 50]), seed % 3 == 0
    stride, budget, multiple = rng.randrange(most - 2), rng.randint(5, 150), rng.choice([None, 4])
    tokenizer = letters(padding_side=rng.choice(['left', 'right']))
    field, tags = (
        tokenizer.encoder('p', max_pieces=most, stride=stride, context=context, root=root),
        LabelField('t', list(LETTERS)),
    )
    dataset = Dataset(Columns({0: field, 1: tags}), as_file(tmp_path / 'x', corpus), **mode)
    places = [(document, number) for document in corpus for number in range(len(document))]
    view = dataset.select(rng.sample(range(len(places)), len(places) // 2)) if seed % 2 else dataset
    for batch in view.build(budget, 3, True, pad_to_multiple_of=multiple).loader:
        pieces, labels = batch
        ids, by_piece = pieces['input_ids'], pieces.to_pieces(labels)
        assert ids.shape[1] <= most and (ids.numel() <= budget or len(batch) == 1)
        assert by_piece.ne(-100).sum() == batch.lens.sum() - root * len(batch)
        assert torch.equal(pieces.to_words(by_piece)[:, root:], labels)
        assert torch.equal(by_piece[by_piece >= 0] + 4, ids[by_piece >= 0])
        first, last, mean = (pieces.to_words(ids.double(), pooling) for pooling in ('first', 'last', 'mean'))
        assert first.shape == batch.mask.shape and not mean[~batch.mask].any()
        for row, sentence in enumerate(batch.sentences):
            words = [[BEFORE]] * root + [pieces_of([word]) for word in sentence.p]
            for pooled, pool in ((first, lambda w: w[0]), (last, lambda w: w[-1]), (mean, lambda w: sum(w) / len(w))):
                assert pooled[row, : len(words)].tolist() == pytest.approx(list(map(pool, words)))
            (document, number), own = places[sentence.index], bytes(pieces_of(sentence.p))
            left, right = (
                bytes(pieces_of(w for s in part for w in s)) for part in (document[:number], document[number + 1 :])
            )
            allowed = left[max(len(left) - context, 0) :] + own + right[:context]
            windows = [window for window, owner in zip(rows_of(pieces), pieces.sentences, strict=True) if owner == row]
            assert (len(windows) == 1) == (len(own) <= most - 2)
            for window in windows:
                assert (window[0], window[-1]) == (BEFORE, AFTER) and window[1] < 12 and bytes(window[1:-1]) in allowed
            # With room to spare, each side loses less than one word.
            assert len(allowed) > most - 2 or len(windows[0]) - 2 > len(allowed) - 10


def test_each_word_comes_from_the_window_where_it_is_most_central():
    (batch,) = Dataset(CoNLL(FORM=letters().encoder('p', max_pieces=7, stride=2)), [list(LETTERS)]).build(99).loader
    assert rows_of(batch[0]) == [[2, 4, 5, 6, 7, 8, 3], [2, 7, 8, 9, 10, 11, 3]]
    assert batch[0].to_words(torch.arange(2)[:, None].expand(2, 7)).tolist() == [[0] * 4 + [1] * 4]


def test_context_is_shared_between_the_sides_and_ends_with_the_document(tmp_path):
    path = as_file(tmp_path / 'x', [[['a', 'b', 'c'], ['d'], ['e', 'f', 'g']], [['h']]])
    dataset = Dataset(Columns({0: letters().encoder('p', max_pieces=7, context=3)}), path, max_len=3).build(99)
    assert rows_of(next(iter(dataset.loader))[0]) == [[2, 5, 6, 7, 8, 9, 3], [2, 11, 3]]
    assert dataset.sizes == [7, 3]
    with pytest.raises(ValueError, match='context from a corpus'):
        Batch(map(copy.copy, dataset)).compose(dataset.transform)


def test_every_way_of_loading_gives_the_same_encoding(tmp_path, mode):
    def by_sentence(batches):
        found = {}
        for batch in batches:
            batch, rows = batch.pin_memory().to('cpu'), rows_of(batch[0])
            for row, sentence in enumerate(batch.sentences):
                windows = [window for window, owner in zip(rows, batch[0].sentences, strict=True) if owner == row]
                found[sentence.index] = windows, tags.decode(batch[0].to_words(batch[0].to_pieces(batch[1])))[row]
        return found

    def respell(sentence):
        sentence.p = list(sentence.p)

    path, tags = as_file(tmp_path / 'x', documents(random.Random(0))), LabelField('t')
    transform = Columns({0: letters().encoder('p', max_pieces=16, context=6), 1: tags})
    data, other = (Dataset(transform, path, **mode) for _ in range(2))
    tags.build(Mixture({'a': data}))
    expected = by_sentence(data.build(99).loader)
    stock = torch.utils.data.DataLoader(
        data, batch_sampler=data.loader.batch_sampler, collate_fn=collate_fn, num_workers=1
    )
    assert by_sentence(stock) == by_sentence([Batch(data[:]).compose(transform)]) == expected
    assert by_sentence(pickle.loads(pickle.dumps(data)).loader) == expected
    assert by_sentence(data.build(40, 3, True, n_workers=1).loader) == expected
    assert by_sentence(Mixture({'a': data, 'b': other}).build(200, shuffle=True).loader) == expected
    with Pipeline(data, batch_size=999, ops=[SentenceOp(respell)])('train') as loader:
        assert by_sentence(loader) == expected
    data[0].p = data[0].p
    assert by_sentence(data.build(99).loader) == expected


def test_nothing_waits_for_the_device():
    transform = Columns({0: letters().encoder('p', max_pieces=5), 1: LabelField('t', ['x'])})
    ((pieces, labels),) = Dataset(transform, [[('ab', 'x')] * 3]).build(99, device='meta').loader
    scores = pieces.to_pieces(labels)[..., None].float()
    assert [pieces.to_words(scores, pooling).shape for pooling in ('first', 'last', 'mean')] == [(1, 3, 1)] * 3


def test_pieces_are_found_once_for_each_type_and_windows_need_no_new_layer(sample, tmp_path, monkeypatch):
    tokenizer, asked = pretrained(MODELS[0]), []
    split = TransformerTokenizer.split_words
    monkeypatch.setattr(
        TransformerTokenizer, 'split_words', lambda self, words: asked.extend(words) or split(self, words)
    )
    for context in (0, 20):
        dataset = Dataset(CoNLL(FORM=tokenizer.encoder('p', context=context)), sample, cache=True).build(500)
    assert sorted(asked) == sorted({word for words in dataset.p for word in words})


def test_running_text_and_labels_of_sentences(tmp_path, mode, caplog):
    tokenizer, label = pretrained(MODELS[0]), LabelField('label')
    records = [{'text': "Owls don't hunt.", 'label': 'no'}, {'text': 'Rain ' * 9, 'label': 'yes'}]
    path = write(tmp_path / 'x', '\n'.join(map(json.dumps, records)))
    dataset = Dataset(
        JSONLines({'text': tokenizer.encoder('p', max_pieces=10, stride=0), 'label': label}), path, **mode
    )
    label.build(dataset)
    (batch,) = dataset.build(99).loader
    assert rows_of(batch[0])[0] == tokenizer.tokenizer(records[0]['text'])['input_ids']
    assert (batch[1].tolist(), batch[0].to_pieces(batch[1]).tolist(), batch.lens.tolist()) == (
        [0, 1],
        [0, 1, 1],
        [6, 9],
    )
    with dataset.writer(tmp_path / 'out') as writer:
        batch.label = label.decode(1 - batch[1], batch.lens)
        writer.write(batch)
    assert Dataset(dataset.transform, tmp_path / 'out').label == ['yes', 'no']
    (batch,) = Dataset(dataset.transform, write(path, '{"text": "", "label": "maybe"}')).build(9).loader
    assert batch[1].tolist() == [-100] and "x:1: field 'label' gives -100" in caplog.text
    with pytest.raises(FormatError, match='x:1: .*1 labels for 3 words'):
        Dataset(dataset.transform, write(path, '{"text": "don\'t", "label": ["no"]}')).build(9)


def test_classes_come_from_labels_a_class_label_or_the_data(tmp_path, caplog):
    names = datasets.List(datasets.ClassLabel(names=['O', 'B', 'I']))
    table = datasets.Dataset.from_dict({'w': [['a', 'b']], 't': [[1, 0]]}).cast_column('t', names)
    table.to_parquet(tmp_path / 'x')
    for tags, data in ((LabelField('t'), table), (LabelField('t'), tmp_path / 'x'), (LabelField('t', names), table)):
        dataset = Dataset(Arrow({'w': letters().encoder('p'), 't': tags}), data)
        assert tags.build(dataset).id2label == {0: 'O', 1: 'B', 2: 'I'} and tags.label2id['I'] == 2
        (batch,) = dataset.build(9).loader
        assert tags.decode(batch[1], batch.lens) == [['B', 'O']]
        batch.t = [['I', 'B']]
        assert dataset.t == [[2, 1]]
    with pytest.raises(FormatError, match='numbers them as'):
        Dataset(Arrow({'w': None, 't': LabelField('t', ['B', 'I', 'O'])}), table).build(9)

    tags = LabelField('t')
    transform = CoNLL(FORM=letters().encoder('p'), UPOS=tags, targets=['UPOS'])
    assert tags.build(Dataset(transform, [[('a', 'Y'), ('b', 'X')]])).labels == ['X', 'Y']
    (batch,) = Dataset(transform, [[('a', 'Y'), ('b', 'Z')], [('a', 'X')]]).build(99).loader
    assert batch[1].tolist() == [[1, -100], [0, -100]] and "such as 'Z'" in caplog.text
    restored = CoNLL(FORM=letters().encoder('p'), UPOS=LabelField('t'))
    restored.load_state_dict(transform.state_dict())
    assert restored.UPOS.decode([[1, -100]]) == [['Y']]
    transform.eval()
    assert [field.name for field in transform.flattened_fields] == ['p']


def test_bad_input_gets_the_natural_result_or_a_clear_error(caplog):
    for options in ({'max_pieces': 2}, {'max_pieces': 8, 'stride': 6}):
        with pytest.raises(ValueError, match='no room for a word'):
            letters().encoder('p', **options)
    with pytest.raises(ValueError, match='could be the root'):
        letters('$A').encoder('p', root=True)
    with pytest.raises(ValueError, match='targets must name'):
        CoNLL(targets=['UPOS'])
    with pytest.raises(ValueError, match='distinct'):
        LabelField('t', ['O', 'O'])
    field = letters('$A [SEP]:1', pad_token=None, model_input_names=['input_ids', 'token_type_ids']).encoder(
        'p', max_pieces=4, root=True
    )
    dummies = Field('t', bos='<bos>', eos='<eos>', use_vocab=False, fn=lambda tags: [0] * len(tags))
    short, long = Dataset(CoNLL(FORM=field, UPOS=dummies), [['abcde', 'a'], ['b']]).build(3, 2).loader
    assert 'fills a whole row' in caplog.text and 'get a batch each' in caplog.text
    assert {name: value.tolist() for name, value in long[0].items()} == {
        'input_ids': [[4, 13, 14, 3], [4, 3, 0, 0]],
        'token_type_ids': [[0, 0, 0, 1], [0, 1, 0, 0]],
    }
    assert short[0].to_words(short[0].input_ids).tolist() == [[AFTER, 5]]
    with pytest.raises(ValueError, match='Leave bos and eos out'):
        short[0].to_pieces(short[1])
    with pytest.raises(ValueError, match='to_words takes'):
        short[0].to_words(long[0].input_ids)


def test_the_older_field_warns_of_rows_over_the_models_limit(caplog):
    (batch,) = Dataset(CoNLL(FORM=letters(model_max_length=4).field('p')), [['abc', 'de']]).build(99).loader
    assert "<sentences>:1: in field 'p', 1 sentence(s) have more pieces than the model's limit of 4" in caplog.text
    with pytest.warns(UserWarning, match='limit of 4'):
        batch.flatten('p')
    assert pretrained(MODELS[1]).encoder('p').windows.max_pieces == 512
    caplog.clear()
    Dataset(CoNLL(FORM=pretrained(MODELS[0]).field('p')), SAMPLE).build(999)
    assert not caplog.text


def test_a_class_label_keeps_its_meaning_across_files_and_copies(tmp_path, mode):
    for name in ('OB', 'BO'):
        feature = datasets.ClassLabel(names=list(name))
        datasets.Dataset.from_dict({'w': [['a']], 't': [1]}).cast_column('t', feature).to_parquet(tmp_path / name)
    transform = Arrow({'w': None, 't': LabelField('t')})
    both = Dataset(transform, [tmp_path / 'OB', tmp_path / 'BO'], **mode)
    for use in (lambda: transform[1].build(both), lambda: both.save(tmp_path / 'out')):
        with pytest.raises(FormatError, match='in one table'):
            use()
    copied = Dataset(transform, Dataset(transform, tmp_path / 'OB', **mode))
    assert transform[1].build(copied).labels == ['O', 'B']
    with pytest.raises(ValueError, match='written as text'):
        copied.save(tmp_path / 'out.parquet')


def test_copies_are_neighbours_only_where_their_originals_were(tmp_path, caplog):
    transform = Columns({0: letters().encoder('p', context=3)})
    view = Dataset(transform, as_file(tmp_path / 'x', [[['a'], ['b'], ['c'], ['d']]])).select([0, 1, 3])
    (batch,) = Dataset(transform, view).build(99).loader
    assert rows_of(batch[0]) == [[2, 4, 5, 3], [2, 4, 5, 3], [2, 7, 3]] and 'use a view' in caplog.text


def test_an_ignored_label_keeps_its_place_and_is_no_class(caplog):
    tags = LabelField('t')
    dataset = Dataset(JSONLines({'w': None, 't': tags}), [{'t': [7, -100, 9]}, {'t': [9]}])
    tags.build(dataset)
    ((ids,),) = dataset.build(99).loader
    assert (tags.labels, tags.decode(ids), caplog.text) == ([7, 9], [[7, None, 9], [9]], '')


def test_running_text_without_spaces_loses_nothing(caplog):
    (batch,) = Dataset(JSONLines({'w': letters().encoder('p', max_pieces=6)}), [{'w': LETTERS}]).build(99).loader
    assert batch[0].to_words(batch[0].input_ids).tolist() == [pieces_of([LETTERS])] and not caplog.text


@pytest.mark.parametrize('shape', [(2, 3), (2, 4, 3)])
def test_decoding_scores_in_place_of_ids_is_refused(shape):
    with pytest.raises(ValueError, match='take argmax'):
        LabelField('tags', ['A', 'B', 'C']).decode(torch.full(shape, 0.5))
