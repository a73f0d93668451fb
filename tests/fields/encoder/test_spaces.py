"""`encoder(spaces=True)`."""

import re

import pytest
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from bucketdata import Columns, CoNLL, Dataset, FormatError, RawField, TransformerTokenizer
from bucketdata.fields.encoder import spaced
from tests.fields.encoder.test_encoder import LETTERS, letters, pretrained
from tests.helpers import conll, write
from tests.treebanks import TREEBANK, by_oracle, treebank_in

XLMR = 'FacebookAI/xlm-roberta-base'


def marked_letters():
    """A tokenizer that gives a piece for each letter, and one for the start of a word."""
    tokens = ['[PAD]', '[UNK]', '▁', *LETTERS]
    raw = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [], unk_token='[UNK]'))
    raw.pre_tokenizer = pre_tokenizers.Metaspace()
    return TransformerTokenizer(
        transformers.PreTrainedTokenizerFast(tokenizer_object=raw, pad_token='[PAD]', unk_token='[UNK]')
    )


def texts(data, tokenizer):
    rows = (sentence.fields['pieces'] for sentence in data.build(999))
    return [tokenizer.decode(ids[ids >= 0]).strip() for ids in rows]


@pytest.mark.parametrize(
    ('name', 'is_object'),
    [(XLMR, False), ('FacebookAI/roberta-base', False), ('openai-community/gpt2', True), ('google-t5/t5-small', False)],
)
def test_the_pieces_spell_the_text_by_type_and_by_sentence(name, is_object, tmp_path):
    tokenizer = (
        TransformerTokenizer(transformers.AutoTokenizer.from_pretrained(name)) if is_object else pretrained(name)
    )
    path = write(tmp_path / 'x.conllu', TREEBANK)
    data = Dataset(CoNLL(FORM=tokenizer.encoder('pieces', spaces=True)), path)
    assert texts(data, tokenizer) == [each.metadata['text'] for each in by_oracle(path)]
    by_type = [each.fields['pieces'].tolist() for each in data]
    assert by_type == [each.fields['pieces'].tolist() for each in data.transform(data.transform.load(path))]
    assert list(map(len, by_type)) == [5, 6, 3]


def test_edits_of_spaces_and_of_ranges_are_served(tmp_path, mode):
    tokenizer = pretrained('FacebookAI/roberta-base')
    transform = CoNLL(FORM=tokenizer.encoder('pieces', spaces=True), MISC=RawField('misc'))
    data = Dataset(transform, write(tmp_path / 'x.conllu', TREEBANK), empty_nodes=True, **mode)
    assert texts(data, tokenizer)[1] == 'They eat mice, bats eat moths'
    data[1].ranges = [(1, 2, 'Theyeat')]
    data[2].misc = ['_', 'SpaceAfter=No', '_']
    assert texts(data, tokenizer) == ["Owls don't sleep.", 'Theyeat mice, bats eat moths', "It 'swet"]


def test_tokenized_text_keeps_its_own_spaces(tmp_path, mode):
    tokenizer = pretrained('FacebookAI/roberta-base')
    path = write(tmp_path / 'x.txt', 'Owls (mostly) hunt.\n')
    data = Dataset(
        CoNLL(FORM=tokenizer.encoder('pieces', spaces=True)), path, tokenizer=re.compile(r'\w+|\S').findall, **mode
    )
    assert texts(data, tokenizer) == ['Owls (mostly) hunt.']


def test_a_sentences_first_word_keeps_its_mark(tmp_path, mode):
    tokenizer = marked_letters()
    text = conll('a b', 'c d').replace('_\n', 'SpaceAfter=No\n')
    data = Dataset(CoNLL(FORM=tokenizer.encoder('pieces', spaces=True)), write(tmp_path / 'x', text), **mode)
    pieces = next(iter(data.build(99).loader))[0]['input_ids']
    assert list(map(tokenizer.convert_ids_to_tokens, pieces)) == [list('▁ab'), list('▁cd')]


def test_each_distinct_word_is_split_once(tmp_path, monkeypatch):
    field = marked_letters().encoder('pieces', spaces=True)
    asked = []
    split = spaced.split_unmarked
    monkeypatch.setattr(spaced, 'split_unmarked', lambda own, words: asked.extend(words) or split(own, words))
    Dataset(CoNLL(FORM=field), write(tmp_path / 'x.conllu', TREEBANK * 20)).build(999)
    assert sorted(asked) == ["'s", ',', '.', "n't"]


def test_where_it_can_have_no_effect_it_is_refused(tmp_path):
    with pytest.raises(ValueError, match='no mark for the start of a word'):
        letters().encoder('pieces', spaces=True)
    field = marked_letters().encoder('pieces', spaces=True)
    with pytest.raises(ValueError, match='given to CoNLL'):
        Dataset(Columns({0: field}), [['a']])
    with pytest.raises(FormatError, match='x.conllu:6: the range 2-9'):
        Dataset(CoNLL(FORM=field), write(tmp_path / 'x.conllu', TREEBANK.replace('2-3', '2-9')))


@pytest.mark.parametrize(('name', 'counts'), [('Chinese', [25_189, 15_186]), ('EWT', [33_193, 31_361])])
def test_public_treebanks_get_fewer_pieces(corpora, name, counts):
    fields = [pretrained(XLMR).encoder(str(spaces), spaces=spaces) for spaces in (False, True)]
    batches = list(Dataset(CoNLL(FORM=fields), treebank_in(corpora, name)).build(5000).loader)
    assert [sum(int(batch[n]['attention_mask'].sum()) - 2 * len(batch) for batch in batches) for n in (0, 1)] == counts


def test_words_without_their_spaces_are_refused():
    with pytest.raises(TypeError, match='reads two columns'):
        marked_letters().encoder('x', spaces=True).transform([['a']])
