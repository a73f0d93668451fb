"""`Segments`, and plain text that is saved as CoNLL-U."""

import pickle
import random
import re

import pytest

from bucketdata import CoNLL, Dataset, Field, FormatError, LabelField, RawField, Segments, StateError, Tree
from tests.helpers import saved_bytes, through_checkpoint, with_vocabs, write
from tests.treebanks import TREEBANK, assert_valid, by_oracle, scores, tabbed, treebank_in

SPLIT = re.compile(r'\w+|\S').findall


def segments(**options):
    return Segments(Field('chars', pad='<pad>', unk='<unk>'), LabelField('breaks', range(5)), **options)


def shown(data):
    return [(''.join(each.chars), ''.join(map(str, each.breaks))) for each in data]


def with_chain_trees(path, out):
    """The official tools need heads."""
    data = Dataset(
        CoNLL(FORM=RawField('words'), UPOS=RawField('tags'), HEAD=RawField('arcs'), DEPREL=RawField('rels')), path
    )
    for sentence in data:
        n = len(sentence.words)
        sentence.tags = ['X'] * n
        sentence.arcs = [0] + [1] * (n - 1)
        sentence.rels = ['root'] + ['dep'] * (n - 1)
    data.save(out)
    return out


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / 'x.conllu', TREEBANK)


def test_a_treebank_gives_paragraphs_with_a_label_for_each_character(path, mode):
    data = Dataset(segments(), path, **mode)
    assert shown(data) == [
        ("Owls don't sleep. They eat mice, bats moths", '0001000003000001200001000100001100001000002'),
        ("It's wet", '01010002'),
    ]
    assert [(each.line, each.document) for each in data] == [(1, 0), (22, 1)]
    cut = Dataset(data.transform, path, split_at=20, **mode)
    assert [text for text, _ in shown(cut)] == ["Owls don't sleep.", 'They eat mice, bats moths', "It's wet"]
    chars, breaks = next(iter(with_vocabs(data).build(100).loader))
    assert chars.shape == breaks.shape == (2, 43) and breaks[1, 6:9].tolist() == [0, 2, -100]


@pytest.mark.parametrize('world_size', [1, 2])
def test_raw_text_becomes_conllu_with_the_lexicon_of_a_loaded_state(path, mode, tmp_path, world_size):
    trained = with_vocabs(Dataset(segments(), path, **mode)).transform
    transform = segments()
    transform.load_state_dict(through_checkpoint(trained.state_dict()))
    transform.eval()
    raw = Dataset(transform, write(tmp_path / 'news.en', "\n I  don't.\r\nNo\n \t\n\ncafe\u0301\n"), **mode)
    labels = {"I don't. No": '10000032002', 'café': '0000'}
    for rank in range(world_size):
        with raw.build(11, rank=rank, world_size=world_size).writer(tmp_path / 'out.conllu') as writer:
            for batch in raw.loader:
                batch.breaks = [list(map(int, labels[each.meta['text']])) for each in batch.sentences]
                writer.write(batch)
    lines = ['# newpar', '# sent_id = 1', "# text = I don't.", '1 I', "2-3 don't", '2 do', "3 n't", '4 .', '']
    lines += ['# sent_id = 2', '# text = No', '1 No', '', '# newpar', '# sent_id = 3', '# text = café', '1 café', '']
    ends = {'2': ' _' * 8, '-': ' _' * 7 + ' SpaceAfter=No'}
    expected = (line + (ends['-' if '-' in line else '2'] if line[:1].isdigit() else '') + '\n' for line in lines)
    assert (tmp_path / 'out.conllu').read_text() == tabbed(''.join(expected))
    assert [each.line for each in raw] == [2, 6]


def test_the_lexicon_is_that_of_the_training_data_alone(path, tmp_path, mode):
    other = write(tmp_path / 'y.conllu', TREEBANK.replace("don't", "won't"))
    transform = segments()
    first, second = (Dataset(transform, each, **mode) for each in (other, path))
    assert transform.state_dict()['lexicon'] == {"won't": ['do', "n't"]}
    transform.CHAR.build([Dataset(transform, ['raw']), second, Dataset(transform, ['text'])])
    assert pickle.loads(pickle.dumps(transform)).state_dict()['lexicon'] == {"don't": ['do', "n't"]}
    held_out = segments()
    held_out.CHAR.build(Dataset(held_out, path).select([1]))
    assert held_out.state_dict()['lexicon'] == {}
    with pytest.raises(StateError, match='no lexicon'):
        transform.load_state_dict(CoNLL().state_dict())


def test_a_capital_does_not_hide_a_token_from_the_lexicon(path, tmp_path):
    data = Dataset(Dataset(segments(), path).transform, ["Don't"])
    data[0].breaks = [0, 0, 0, 0, 4]
    data.save(tmp_path / 'out')
    assert [token['form'] for token in by_oracle(tmp_path / 'out')[0]] == ["Don't", 'Do', "n't"]


def test_expand_replaces_the_lexicon_and_what_it_lacks_is_reported(tmp_path, caplog):
    data = Dataset(segments(expand={'du': ['de', 'le']}.get), ['du zum'])
    data[0].breaks = [0, 3, 0, 0, 0, 4]
    for each in (data, Dataset(data.transform, data)):
        each.save(tmp_path / 'out')
        assert [token['form'] for token in by_oracle(tmp_path / 'out')[0]] == ['du', 'de', 'le', 'zum']
    assert "1 multiword token(s), such as 'zum'" in caplog.text
    wrong = Dataset(segments(expand=lambda token: 'de le'), ['du'])
    wrong[0].breaks = [0, 4]
    with pytest.raises(FormatError, match='must give a list of words'):
        wrong.save(tmp_path / 'never')


def test_any_labels_give_a_valid_file_that_loses_no_character(tmp_path):
    rng = random.Random(0)
    texts = [''.join(rng.choices('ab#_ \n\t\xa0é。', k=rng.randint(1, 40))) for _ in range(200)]
    data = Dataset(segments(expand=list), texts, split_at=15)
    for paragraph in data:
        assert 0 < len(paragraph.chars) <= 15
        paragraph.breaks = rng.choices(range(5), [5, 1, 1, 1, 1], k=len(paragraph.chars))
    data.save(tmp_path / 'tokens.conllu')
    assert_valid(with_chain_trees(tmp_path / 'tokens.conllu', tmp_path / 'out.conllu'))
    written = ''.join(each.metadata['text'] for each in by_oracle(tmp_path / 'out.conllu'))
    assert ''.join(written.split()) == ''.join(''.join(texts).split())


@pytest.mark.parametrize(
    ('breaks', 'message'), [([0, 2], '2 values for 3'), ([0, 0, 5], '0 to 4'), ([0, None, 2], '0 to 4')]
)
def test_bad_breaks_name_their_line_and_nothing_is_written(tmp_path, mode, breaks, message):
    data = Dataset(segments(), write(tmp_path / 'raw.txt', 'one\n\ntwo\n'), **mode)
    data[1].breaks = breaks
    with pytest.raises(FormatError, match=f'raw.txt:3: .*{message}'):
        data.save(tmp_path / 'out.conllu')
    assert not (tmp_path / 'out.conllu').exists()


def test_bad_sources_name_their_line(path, tmp_path, mode):
    with pytest.raises(FormatError, match='x.conllu:6: the range 2-9'):
        Dataset(segments(), write(path, TREEBANK.replace('2-3', '2-9')), **mode)
    with pytest.raises(FormatError, match='x.conllu:27: expected 10'):
        Dataset(segments(), write(path, TREEBANK.replace('\tcop', '')), **mode)
    with pytest.raises(FormatError, match='raw.txt:3: .*split_at'):
        Dataset(segments(), write(tmp_path / 'raw.txt', 'a\n\n' + 'word\n' * 30_000), **mode)
    with pytest.raises(FormatError, match=r'raw.txt:1: raw text has no breaks.*eval\(\)'):
        with_vocabs(Dataset(segments(), tmp_path / 'raw.txt', split_at=1000, **mode)).build(1000)


def test_each_of_several_files_opens_a_document(path, tmp_path):
    Dataset(segments(), [write(tmp_path / 'a.txt', 'a\n\nb'), path]).save(tmp_path / 'out')
    assert [each.document for each in Dataset(CoNLL(), tmp_path / 'out')] == [0, 0, 1, 1, 2]


def test_blank_keeps_no_gold_breaks(path, tmp_path, caplog):
    Dataset(segments(), path).save(tmp_path / 'out', blank=True)
    assert [token['form'] for token in by_oracle(tmp_path / 'out')[1]] == ["It's", 'wet']
    assert '2 paragraph(s) have no breaks' in caplog.text


def test_gold_labels_give_ewt_back(corpora, ewt, tmp_path):
    transform = segments()
    assert max(len(each) for each in Dataset(transform, ewt, split_at=2000).chars) <= 2000
    gold = treebank_in(corpora, 'EWT')
    dev = Dataset(transform, gold)
    assert (len(dev), sum(map(len, dev.chars))) == (750, 124_606)
    dev.save(tmp_path / 'tokens.conllu')
    found = scores(gold, with_chain_trees(tmp_path / 'tokens.conllu', tmp_path / 'out.conllu'))
    assert (found['Tokens'], found['Sentences'], round(found['Words'], 1)) == (100, 100, 99.6)
    assert_valid(tmp_path / 'out.conllu')


@pytest.mark.parametrize('name', ['Chinese', 'Hebrew', 'Vietnamese', 'Turkish'])
def test_gold_labels_give_the_sentences_and_tokens_of_other_languages(corpora, tmp_path, name):
    gold = treebank_in(corpora, name)
    Dataset(segments(), gold, split_at=2000).save(tmp_path / 'out.conllu')
    texts = [[each.metadata['text'] for each in by_oracle(path)] for path in (gold, tmp_path / 'out.conllu')]
    assert texts[0] == texts[1]


@pytest.mark.parametrize('tokenizer', [None, SPLIT])
def test_plain_text_gains_what_conllu_needs_under_that_suffix_alone(tmp_path, mode, tokenizer, chunk_bytes):
    chunk_bytes(100)
    texts = ['Owls hunt, mostly.', '# "Rain"!', 'e \u0301' if tokenizer else 'é']
    transform = CoNLL(FORM=RawField('words'), extra={'# sent_id': RawField('id')})
    for _ in range(2):
        data = Dataset(
            transform,
            write(tmp_path / 'raw.txt', '\n\n'.join([*texts[:2], 'e\u0301'])),
            tokenizer=tokenizer,
            **mode,
        )
    data[2].id = 'mine'
    for each in (data, Dataset(transform, data), Dataset.concat([data.select([0]), data.select([1, 2])])):
        each.save(tmp_path / 'tokens.conllu.gz')
        assert_valid(with_chain_trees(tmp_path / 'tokens.conllu.gz', tmp_path / 'out.conllu'))
        found = [(s.metadata['sent_id'], s.metadata['text']) for s in by_oracle(tmp_path / 'out.conllu')]
        assert found == list(zip(['1', '2', 'mine'], texts, strict=True))
    assert b'SpaceAfter' not in (other := saved_bytes(data, tmp_path, 'out.conllx')) and b'# text' not in other


def test_strings_with_a_tokenizer_are_plain_text_even_if_it_respells(tmp_path):
    def tokenizer(line):
        return [{'"': '``'}.get(token, token) for token in SPLIT(line)]

    Dataset(CoNLL(), ['Say "hi", then go.'], tokenizer=tokenizer).save(tmp_path / 'out.conllu')
    assert by_oracle(tmp_path / 'out.conllu')[0].metadata['text'] == 'Say `` hi `` , then go.'


@pytest.mark.parametrize('kind', [CoNLL, Tree])
def test_text_under_another_suffix_is_told_how_to_be_read(tmp_path, kind):
    with pytest.raises(FormatError, match=r'ends in \.txt'):
        Dataset(kind(), write(tmp_path / 'news.en', 'Owls hunt at night .\n'), tokenizer=str.split)


def test_a_tokenizer_that_an_own_load_never_reads_is_reported(tmp_path):
    class Own(Tree):
        def load(self, data, lang=None, **kwargs):
            return []

    with pytest.warns(UserWarning, match='Own.load does not read tokenizer='):
        Dataset(Own(), write(tmp_path / 'x.txt', 'a\n'), tokenizer=str.split)
