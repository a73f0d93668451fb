"""`encoder(predict=)`, against the collators of transformers and TRL."""

import json
import pickle
import random
from functools import cache

import pytest
import torch
import transformers

from bucketdata import Batch, Dataset, FormatError, JSONLines, Mixture, Pipeline, SentenceOp, Text, TransformerTokenizer
from tests.fields.encoder.test_encoder import LETTERS, letters, pretrained
from tests.helpers import write

SMOL = 'HuggingFaceTB/SmolLM2-135M-Instruct'
GPT2 = 'openai-community/gpt2'
T5 = 'google-t5/t5-small'
TEMPLATE = (
    "{% for turn in messages %}{{ 'a' if turn['role'] == 'user' else 'b' }} {{ turn['content'] }} [SEP] {% endfor %}"
    '{% if add_generation_prompt %}b {% endif %}'
)


def writer(template='[CLS] $A [SEP]', **options):
    return letters(template, **{'eos_token': '[SEP]', 'mask_token': '[UNK]', 'chat_template': TEMPLATE, **options})


def texts(n, seed=0, longest=12):
    rng = random.Random(seed)
    words = (
        [''.join(rng.choices(LETTERS, k=rng.randint(1, 3))) for _ in range(rng.randint(1, longest))] for _ in range(n)
    )
    return list(map(' '.join, words))


def turns(*contents):
    return [{'role': ['user', 'assistant'][n % 2], 'content': content} for n, content in enumerate(contents)]


def jsonl(path, records):
    return write(path, '\n'.join(map(json.dumps, records)))


def rows(pieces):
    """Each row's ids and labels, without padding."""
    if pieces.packing is None:
        lengths, is_real = pieces.attention_mask.sum(1).tolist(), pieces.attention_mask > 0
    else:
        lengths, is_real = pieces.packing.offsets.diff().tolist(), pieces.packing.segments[None] < len(pieces.sentences)
    assert (pieces.labels[~is_real] == -100).all()
    ids, labels = (each[is_real].split(lengths) for each in (pieces.input_ids, pieces.labels))
    return [(own.tolist(), own_labels.tolist()) for own, own_labels in zip(ids, labels, strict=True)]


def by_sentence(loader, position=0):
    found = {}
    for batch in loader:
        for sentence, row in zip(batch[position].sentences.tolist(), rows(batch[position]), strict=True):
            found.setdefault(int(batch.indices[sentence]), []).append(row)
    return [found[index] for index in sorted(found)]


def served(encoder, cells, budget=999, **options):
    records = [cell if isinstance(cell, dict) else {'text': cell} for cell in cells]
    return by_sentence(Dataset(JSONLines({'text': encoder}), records).build(budget, **options).loader)


@cache
def ntrex(corpora):
    names = ('newstest2019-src.eng.txt', 'newstest2019-ref.fra.txt')
    return [(corpora / 'records/ntrex' / name).read_text(encoding='utf-8').splitlines()[:300] for name in names]


def require_as_trl(data, tokenizer, records, folder, **options):
    import datasets
    import trl

    sizes = {'hidden_size': 2, 'intermediate_size': 2, 'num_hidden_layers': 1, 'num_attention_heads': 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    args = trl.SFTConfig(str(folder), use_cpu=True, bf16=False, **options)
    dataset = datasets.Dataset.from_list(records)
    examples = trl.SFTTrainer(model, args, train_dataset=dataset, processing_class=tokenizer).train_dataset
    assert len(examples) == len(data)
    for packed in (False, True):
        pad = tokenizer.pad_token_id or tokenizer.eos_token_id
        collate = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(pad, padding_free=packed)
        for batch in data.build(4096, shuffle=True, packed=packed).loader:
            expected = collate([examples[index] for index in batch.indices.tolist()])
            assert batch[0].input_ids.equal(expected['input_ids']) and batch[0].labels.equal(expected['labels'])


@pytest.mark.parametrize(('has_start', 'has_prompt', 'limit'), [(0, 0, 40), (1, 0, 999), (0, 1, 999), (1, 1, 100)])
def test_causal_text_is_as_in_trl(corpora, tmp_path, has_start, has_prompt, limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2, add_bos_token=bool(has_start))
    english, french = ntrex(corpora)
    records = [{'text': text} for text in [*english, 'It has its end.<|endoftext|>']]
    if has_prompt:
        # Some pieces lie across the seam.
        seams = [(': ', ''), (':', ' '), ('', '')] * 100
        records = [
            {'prompt': en[:90] + a, 'completion': b + fr} for en, fr, (a, b) in zip(english, french, seams, strict=True)
        ]
    options = {'after': 'prompt'} if has_prompt else {}
    encoder = TransformerTokenizer(tokenizer).encoder('x', predict='next', truncate=True, max_pieces=limit, **options)
    path = jsonl(tmp_path / 'x.jsonl', records)
    data = Dataset(JSONLines({list(records[0])[-1]: encoder}), path, cache=limit > 100)
    require_as_trl(data, tokenizer, records, tmp_path, max_length=limit)


@pytest.mark.parametrize('is_marked', [False, True])
def test_chats_are_as_in_trl(corpora, tmp_path, is_marked, caplog):
    from trl.chat_template_utils import get_training_chat_template

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = get_training_chat_template(tokenizer) if is_marked else tokenizer.chat_template
    lines = (corpora / 'records/gsm8k-chat/chat_train.jsonl').read_text(encoding='utf-8').splitlines()
    records = [*map(json.loads, lines), {'messages': turns('Hi', '  Hello 🙂', 'And?', '\n\nNo.', 'Bye')}]
    transform = JSONLines({'messages': TransformerTokenizer(tokenizer).encoder('x', predict='assistant')})
    data = Dataset(transform, jsonl(tmp_path / 'chats.jsonl', records), cache=True)
    require_as_trl(data, tokenizer, records, tmp_path, assistant_only_loss=True)
    assert not [record for record in caplog.records if record.name.startswith('bucketdata')]


MARKED = TEMPLATE.replace("{{ turn['content'] }} [SEP] ", (
    "{% if turn['role'] == 'user' %}{{ turn['content'] }} [SEP] "
    "{% else %}{% generation %}{{ turn['content'] }} [SEP]{% endgeneration %} {% endif %}"
))  # fmt: skip


@pytest.mark.parametrize('template', [TEMPLATE, MARKED])
def test_a_chats_prompt_gets_no_labels(template):
    chat = turns('c', 'd', 'e', 'f')
    encoder = writer(chat_template=template).encoder('x', predict='assistant', after='prompt')
    (((ids, labels),),) = served(encoder, [{'prompt': chat[:3], 'text': chat[3:]}])
    assert ids == [4, 6, 3, 5, 7, 3, 4, 8, 3, 5, 9, 3] and labels == [-100] * 10 + [9, 3]


def test_another_template_or_end_token_is_not_served_from_the_cache(tmp_path):
    def first(predict, cell, **options):
        path = write(tmp_path / f'{predict}.jsonl', json.dumps({'text': cell}))
        data = Dataset(JSONLines({'text': writer(**options).encoder('x', predict=predict)}), path, cache=True)
        return by_sentence(data.build(99).loader)[0][0][0]

    assert first('assistant', turns('c', 'd')) == [4, 6, 3, 5, 7, 3]
    assert first('assistant', turns('c', 'd'), chat_template=TEMPLATE.replace("'a'", "'h'")) == [11, 6, 3, 5, 7, 3]
    assert [first('next', 'a', eos_token=end, sep_token='[SEP]') for end in ('[SEP]', '[PAD]')] == [
        [2, 4, 3],
        [2, 4, 0],
    ]


@pytest.mark.parametrize('packed', [False, True])
@pytest.mark.parametrize('template', ['[CLS] $A [SEP]', '$A'])
def test_in_windows_each_piece_is_predicted_once(template, packed):
    records = [{'prompt': prompt, 'text': f' {text}'} for prompt, text in zip(texts(30), texts(30, 1), strict=True)]
    tokenizer = writer(template, padding_side='left')
    options = {'packed': packed, 'pad_to_multiple_of': 8, 'shuffle': True}
    found = served(tokenizer.encoder('x', predict='next', after='prompt', max_pieces=12, stride=4), records, **options)
    assert max(map(len, found)) > 3
    for windows, record in zip(found, records, strict=True):
        expected = tokenizer.tokenizer(record['text'], add_special_tokens=False)['input_ids']
        assert [label for _, labels in windows for label in labels[1:] if label >= 0] == [*expected, 3]


def test_words_are_joined_and_ready_ids_stay_as_they_are(tmp_path):
    encoder = pretrained(GPT2).encoder('x', predict='next')
    expected = pretrained(GPT2).tokenizer('Owls hunt .<|endoftext|>')['input_ids']
    data = Dataset(Text({'text': encoder}), write(tmp_path / 'a.txt', 'Owls hunt .\n'))
    assert by_sentence(data.build(99).loader) == served(encoder, [expected]) == [[(expected, expected)]]
    assert rows(Batch.of(data.transform, [['Owls', 'hunt', '.']])[0]) == [(expected, expected)]
    assert rows(encoder.compose(encoder.transform(['Owls hunt .']))) == [(expected, expected)]


@pytest.mark.parametrize('kind', [T5, 'mbart'])
def test_a_decoders_labels_are_those_of_the_seq2seq_collator(corpora, kind):
    if kind == T5:
        tokenizer = pretrained(T5).tokenizer
    else:
        # Its targets end in another special than its sources.
        vocab = [(piece, 0.0) for piece in ['<s>', '<pad>', '</s>', '<unk>', '▁', *LETTERS]]
        tokenizer = transformers.MBartTokenizer(vocab=vocab, src_lang='en_XX', tgt_lang='fr_XX')
    sizes = {'d_model': 4, 'd_kv': 2, 'd_ff': 2, 'num_layers': 1, 'num_heads': 1, 'decoder_start_token_id': 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=4, **sizes))
    english, french = ntrex(corpora)
    make = TransformerTokenizer(tokenizer).encoder
    options = {'truncate': True, 'max_pieces': 48}
    transform = JSONLines({'en': make('en', **options), 'fr': make('fr', predict='decoder', **options)})
    data = Dataset(transform, [{'en': en, 'fr': fr} for en, fr in zip(english, french, strict=True)])
    for batch in data.build(1000, 4, True).loader:
        examples = [tokenizer(english[n], text_target=french[n], truncation=True, max_length=48) for n in batch.indices]
        expected = transformers.DataCollatorForSeq2Seq(tokenizer, model)(examples)
        torch.testing.assert_close({**batch[0].for_model(model), **batch[1].for_model(model)}, dict(expected))


@pytest.mark.parametrize('model', ['google-bert/bert-base-cased', 'FacebookAI/roberta-base'])
def test_at_a_rate_of_one_the_labels_are_those_of_the_masking_collator(corpora, model):
    tokenizer = pretrained(model).tokenizer
    english, french = ntrex(corpora)
    records = [{'first': en, 'text': f'{fr} ☃'} for en, fr in zip(english, french, strict=True)]
    encoder = pretrained(model).encoder('x', predict='masked', mask_rate=1, after='first')
    collate = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=1.0)
    for batch in Dataset(JSONLines({'text': encoder}), records).build(4000, 2, True).loader:
        expected = collate([tokenizer(*records[index].values()) for index in batch.indices])
        assert batch[0].labels.equal(expected['labels'])
        assert batch[0].input_ids[batch[0].labels < 0].equal(expected['input_ids'][batch[0].labels < 0])


def test_the_rates_of_masking():
    tokenizer = pretrained('google-bert/bert-base-cased')
    data = Dataset(JSONLines({'text': tokenizer.encoder('x', predict='masked')}), [{'text': 'the ' * 200}] * 500)
    loader = data.build(10**6).loader
    (first,), (second,) = (batch for _ in range(2) for batch in loader)
    ids, is_chosen = first.input_ids[:, 1:-1], first.labels[:, 1:-1] >= 0
    the = tokenizer.vocab['the']
    assert (ids[~is_chosen] == the).all() and is_chosen.float().mean() == pytest.approx(0.15, abs=0.004)
    assert (ids[is_chosen] == tokenizer.mask_token_id).float().mean() == pytest.approx(0.8, abs=0.012)
    assert (ids[is_chosen] == the).float().mean() == pytest.approx(0.1, abs=0.01) and len(ids.unique()) > 1300
    # Neighbouring pieces, sentences and epochs are independent.
    for other in (
        is_chosen.roll(1, 0),
        is_chosen.roll(1, 1),
        is_chosen.roll((1, -1), (0, 1)),
        second.labels[:, 1:-1] >= 0,
    ):
        assert (is_chosen & other).float().mean() == pytest.approx(0.15**2, abs=0.002)


def test_masks_depend_on_the_seed_the_epoch_and_the_sentence_alone(mode, tmp_path):
    encoder = writer().encoder('x', predict='masked', mask_rate=0.4, max_pieces=12, stride=4)
    data = Dataset(
        JSONLines({'text': encoder}), jsonl(tmp_path / 'x.jsonl', [{'text': text} for text in texts(40)]), **mode
    )
    loader = data.build(64, 3, True).loader
    first, second = by_sentence(loader), by_sentence(loader)
    assert first != second and first != by_sentence(data.build(64, seed=2).loader)
    for options in ({'packed': True, 'pad_to_multiple_of': 16}, {'n_workers': 1}, {'prefetch': 0}):
        assert by_sentence(pickle.loads(pickle.dumps(data)).build(128, **options).loader) == first
    with Pipeline(data, batch_size=99, ops=[SentenceOp(lambda each: setattr(each, 'x', each.x))])('train') as batches:
        assert by_sentence(batches) == first
    assert by_sentence(Mixture({'a': data.select(range(9)), 'b': data.select(range(9, 40))}).build(99).loader) == first
    loader.set_epoch(2)
    batches = iter(loader)
    before = [next(batches) for _ in range(3)]
    for rank in (0, 1):
        resumed = data.build(100, 3, True, rank=rank, world_size=2).loader
        resumed.load_state_dict(loader.state_dict())
        before += resumed
    assert by_sentence(before) == second


def test_a_mixture_has_one_rate_of_masking():
    transforms = (JSONLines({'text': writer().encoder('x', predict='masked', mask_rate=rate)}) for rate in (0.1, 0.2))
    with pytest.raises(ValueError, match="'x'"):
        Mixture({name: Dataset(each, [{'text': 'a'}]) for name, each in zip('ab', transforms, strict=True)}).build(9)


def test_a_piece_in_two_windows_is_hidden_in_both_and_labelled_once():
    def labels(**options):
        found = served(writer().encoder('x', predict='masked', mask_rate=0.5, **options), texts(30))
        return [[label for _, own in windows for label in own if label >= 0] for windows in found], found

    (once, whole), (in_windows, found) = labels(), labels(max_pieces=12, stride=5)
    assert once == in_windows and max(map(len, found)) > 2
    for ((ids, _),), windows in zip(whole, found, strict=True):
        assert all(bytes(window[1:-1]) in bytes(ids) for window, _ in windows)


@pytest.mark.parametrize(
    ('tokenizer', 'options', 'message'),
    [
        (writer, {'predict': True}, "predict is one of 'next'"),
        (writer, {'mask_rate': 0.1}, "mask_rate is for predict='masked'"),
        (writer, {'predict': 'masked', 'mask_rate': 15}, 'a share above 0'),
        (writer, {'predict': 'next', 'context': 5}, 'Leave context out'),
        (writer, {'predict': 'masked', 'root': True}, 'Leave root out'),
        (writer, {'predict': 'decoder', 'after': 'source'}, 'takes no after='),
        (letters, {'predict': 'next'}, 'eos_token'),
        (letters, {'predict': 'masked'}, 'mask_token'),
        (letters, {'predict': 'assistant'}, 'needs a chat template'),
        (lambda: writer(split_special_tokens=True), {'predict': 'assistant'}, 'split_special_tokens'),
    ],
)
def test_options_that_cannot_take_effect_are_refused(tokenizer, options, message):
    with pytest.raises(ValueError, match=message):
        tokenizer().encoder('x', **options)


@pytest.mark.parametrize(
    ('cell', 'message'),
    [
        ('hello', "'role' and 'content'"),
        ([], "'role' and 'content'"),
        ([{'from': 'gpt', 'value': 'a'}], 'pass fn='),
        (turns('a', None), "'role' and 'content'"),
        ([*turns('a'), {'role': 'Assistant', 'content': 'b'}], "Respell it as 'assistant'"),
        ([{'role': ' system', 'content': 'b'}, *turns('a', 'b')], "Respell it as 'system'"),
        (turns('a', 'b')[1:], 'nothing prompts'),
        (turns('a', 'b', 'c', 'd'), r'in turn 2.*get_training_chat_template'),
        ([{'role': 'user', 'content': [1]}], 'cannot render it'),
    ],
)
def test_a_bad_chat_is_named(cell, message):
    forgetful = TEMPLATE.replace("{{ turn['content'] }}", "{{ turn['content'] + '' if loop.revindex < 3 else '' }}")
    with pytest.raises(FormatError, match=f':2.*{message}'):
        served(writer(chat_template=forgetful).encoder('x', predict='assistant'), [turns('a', 'b'), cell])


def test_a_template_that_never_ends_a_reply_is_warned_of(recwarn):
    writer().encoder('x', predict='assistant')
    assert not recwarn
    with pytest.warns(UserWarning, match='will not learn to stop'):
        writer(chat_template=TEMPLATE.replace('[SEP]', '')).encoder('x', predict='assistant')


def test_sentences_with_nothing_to_predict_are_reported(caplog):
    served(writer().encoder('x', predict='assistant'), [turns('a', 'b'), turns('a')])
    encoder = writer().encoder('x', predict='next', after='prompt', truncate=True, max_pieces=4)
    served(encoder, [{'prompt': 'a', 'text': ' b'}, {'prompt': 'a b c', 'text': ' d'}])
    first, second = caplog.messages
    assert ":2: in field 'x', 1 sentence(s) have no turn" in first and ':2:' in second and 'only the prompt' in second


@pytest.mark.parametrize(
    ('record', 'message'), [({'a': 'a ' * 9, 'b': 'b'}, "'a' truncate"), ({'a': 'a', 'b': 'b ' * 9}, 'no windows')]
)
def test_neither_side_of_a_translation_has_windows(record, message):
    make = writer().encoder
    transform = JSONLines({'a': make('a', max_pieces=8), 'b': make('b', predict='decoder', max_pieces=8)})
    with pytest.raises(FormatError, match=f':1.*{message}'):
        Dataset(transform, [record]).build(99)
