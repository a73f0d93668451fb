import pytest
import torch

from bucketdata import CoNLL, Dataset, TransformerTokenizer
from tests.helpers import SAMPLE, conll, epoch, ids_of, through_checkpoint, write

WORDS = ['Unbelievably', ',', "don't", 'naïve', 'New York', '12.50', '字典', 'http://x.org/a_b', '😀', '(']


@pytest.fixture(
    scope='module', params=['google-bert/bert-base-cased', 'FacebookAI/roberta-base', 'FacebookAI/xlm-roberta-base']
)
def tokenizer(request):
    return TransformerTokenizer(request.param)


def test_flat_ids_are_the_tokenizers_own(tokenizer):
    from transformers import AutoTokenizer

    own = AutoTokenizer.from_pretrained(
        tokenizer.name,
        **({'add_prefix_space': True} if 'roberta-b' in tokenizer.name and 'xlm' not in tokenizer.name else {}),
    )
    sentences = [WORDS, WORDS[::-1], *(list(s.values[1]) for s in Dataset(CoNLL(), SAMPLE)[:40])]
    dataset = Dataset(CoNLL(FORM=tokenizer.field('words')), sentences).build(400, size_by='words')
    for batch in dataset.loader:
        expected = own(
            [sentences[i] for i in batch.indices], is_split_into_words=True, padding=True, return_tensors='pt'
        )
        input_ids, attention_mask, firsts = batch.flatten('words')
        assert torch.equal(input_ids, expected.input_ids)
        assert torch.equal(attention_mask, expected.attention_mask)
        assert input_ids.numel() <= 400
        for row, length in enumerate(batch.lens.tolist()):
            assert firsts[row, 1 : length - 1].tolist() == [expected.word_ids(row).index(w) for w in range(length - 2)]


def test_every_word_gets_a_piece_and_the_cache_knows_the_tokenizer(tokenizer, tmp_path):
    path = write(tmp_path / 'x.conllu', conll(f'\u200b \u00ad {tokenizer.pad} a'))
    transform = CoNLL(FORM=tokenizer.field('words', fix_len=20))
    transform.load_state_dict(through_checkpoint(transform.state_dict()))
    datasets = [Dataset(transform, path, cache=cache).build(50) for cache in (False, True, True)]
    assert len(list((tmp_path / '.bucketdata').glob('ids-*'))) == 1
    assert epoch(datasets[0].loader) == epoch(datasets[2].loader)
    assert ids_of(datasets[0])[0]['words'] == next(transform.FORM.transform(datasets[0].words)).tolist()
    firsts = next(iter(datasets[0].loader)).flatten('words')[2]
    assert firsts.diff().min() >= 1


def test_a_digest_is_kept_between_views_and_follows_every_change(sample, monkeypatch):
    from tokenizers import Tokenizer, models, normalizers
    from transformers import PreTrainedTokenizerFast

    def model(prefix):
        return models.WordPiece({'?': 0, 'the': 1, **{f'{prefix}{n}': n + 2 for n in range(999)}}, unk_token='?')

    def key():
        return next(layer for layer in data.select([0]).build(99)._layers()[::-1]).path.name

    wrapped = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model('a')), unk_token='?', pad_token='?')
    backend = wrapped.backend_tokenizer
    field = TransformerTokenizer(wrapped).field('words')
    data = Dataset(CoNLL(FORM=field), sample, cache=True)
    keys = [key()]
    with monkeypatch.context() as patch:
        patch.setattr('bucketdata.fields.encoder.rules.digest_of', None)
        patch.setattr('bucketdata.fields.keys.lookup_table', None)
        assert key() == keys[0]
    for change in (
        lambda: wrapped.add_tokens(['river']),
        lambda: setattr(backend, 'normalizer', normalizers.Strip()),
        lambda: setattr(backend.normalizer, 'left', False),
        lambda: setattr(backend.model, 'max_input_chars_per_word', 2),
        lambda: setattr(backend, 'model', model('b')),
        lambda: field.vocab.update(the=2),
    ):
        change()
        keys.append(key())
    assert len(set(keys)) == len(keys)
