"""Comments, attributes, ranges and empty nodes: read, cached, assigned and written."""

import copy
import pickle
import random

import conllu
import pytest

from bucketdata import ChartField, CoNLL, Dataset, Derived, Field, FormatError, LabelField, RawField
from tests.helpers import saved_bytes, with_vocabs, write
from tests.treebanks import TREEBANK, assert_valid, by_oracle, tabbed, treebank_in, words_of

EXTRA = {'# genre': 'genre', 'FEATS.Case': 'case', 'MISC.Entity': 'entity'}
RAW = {'ID': 'ids', 'FORM': 'words', 'FEATS': 'feats', 'HEAD': 'arcs', 'DEPREL': 'rels', 'DEPS': 'deps'}


def opened(path, extra=EXTRA, **options):
    fields = {column: RawField(name) for column, name in RAW.items()}
    return Dataset(CoNLL(**fields, extra={key: RawField(name) for key, name in extra.items()}), path, **options)


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / 'x.conllu', TREEBANK)


def saved(data, tmp_path):
    return saved_bytes(data, tmp_path, 'out.conllu').decode()


def test_comments_and_attributes_are_served_as_any_column(path, mode, chunk_bytes):
    chunk_bytes(100)
    extra = {'# genre': LabelField('genre', ignore='_'), 'FEATS.Case': LabelField('case'), '#sent_id': RawField('id')}
    data = with_vocabs(Dataset(CoNLL(FORM=Field('words'), extra=extra), path, **mode))
    (batch,) = data.build(100).loader
    assert batch.fields['genre'].tolist() == [0, -100, 1] and extra['# genre'].labels == ['news', 'weather']
    assert extra['FEATS.Case'].decode(batch.fields['case']) == [['_'] * 5, ['Nom', *'_____'], ['Nom', '_', '_']]
    data.transform.eval()
    assert next(iter(data.loader)).fields.keys() == {'words', 'id'} and list(data.id) == ['1', '2', '3']


def test_a_field_may_read_an_attribute_that_has_no_field(path, mode):
    marked = Derived(RawField('marked'), lambda words, cases: words[cases.index('Nom')], reads=['FEATS.Case'])
    data = Dataset(CoNLL(FORM=marked), path, **mode).select([1, 2])
    assert next(iter(data.build(100).loader))[0] == ['They', 'It']


@pytest.mark.parametrize('newline', ['\n', '\r\n'])
def test_assigning_changes_those_lines_alone_and_keeps_the_order_of_features(path, mode, tmp_path, newline):
    data = opened(write(path, TREEBANK.replace('\n', newline)), {**EXTRA, 'FEATS.NumType': 'kind'}, **mode)
    data[0].genre = None
    data[0].case = ['Nom', 'Acc', 'Gen', None, '_']
    data[0].kind = ['Card', 'Card', *'___']
    data[0].entity = ['_', '_', '_', 'event', '_']
    data[1].genre = 'a = b'
    data[1].case = ['Acc', *'_____']
    expected = TREEBANK
    for old, new in [
        ('# genre = news\n', ''),
        ('Number=Plur\t4\tnsubj\t4:nsubj\tEntity=animal', 'Case=Nom|Number=Plur|NumType=Card\t4\tnsubj\t4:nsubj\t_'),
        ('Mood=Ind|Tense', 'Case=Acc|Mood=Ind|NumType=Card|Tense'),
        ('RB\t_', 'RB\tCase=Gen'),
        ('Gloss=rest', 'Gloss=rest|Entity=event'),
        ('bats moths\n', 'bats moths\n# genre = a = b\n'),
        ('PRP\tCase=Nom|Number', 'PRP\tCase=Acc|Number'),
    ]:
        expected = expected.replace(old, new)
    assert saved(data, tmp_path) == expected.replace('\n', newline)
    assert_valid(write(path, expected))


def test_a_column_and_its_attribute_show_each_others_edits_to_readers_and_builds(path, mode):
    data = opened(path, **mode)
    data[2].case = ['Acc', '_', 'Gen']
    data[0].feats = ['Case=Voc', *'____']
    assert data[2].feats == data.feats[2] == ('Case=Acc', '_', 'Case=Gen|Degree=Pos')
    assert data[0].case == data.case[0] == ('Voc', *'____')
    (batch,) = data.build(100).loader
    assert batch.fields['feats'][2] == data[2].feats and batch.fields['case'][0] == data[0].case


@pytest.mark.parametrize('seed', range(3))
def test_random_attributes_and_ranges_read_back_and_stay_valid(path, tmp_path, seed):
    rng = random.Random(seed)
    names = ['Abbr', 'Number', 'Number[psor]', 'NumForm', 'Typo']
    data = opened(path, {f'FEATS.{name}': f'f{n}' for n, name in enumerate(names)})
    for sentence in data:
        for n in rng.sample(range(len(names)), 3):
            setattr(sentence, f'f{n}', rng.choices(['_', 'Yes', 'Sing'], k=len(sentence.words)))
        ends = sorted(rng.sample(range(1, len(sentence.words) + 1), rng.choice([0, 2])))
        sentence.ranges = [(*ends, 'xyz')] if ends else []
    data.save(tmp_path / 'out.conllu')
    assert_valid(tmp_path / 'out.conllu')
    again = Dataset(data.transform, tmp_path / 'out.conllu')
    assert [(s.ranges, s.feats, s.f1) for s in again] == [(s.ranges, tuple(s.feats), tuple(s.f1)) for s in data]


def test_ranges_take_over_the_spaces_of_their_words_and_give_them_back(path, mode, tmp_path):
    data = opened(path, **mode)
    assert [sentence.ranges for sentence in data] == [[(2, 3, "don't")], [], []]
    data[0].ranges = []
    data[2].ranges.append((1, 2, "It's"))
    expected = TREEBANK.replace(tabbed("2-3 don't _ _ _ _ _ _ _ _\n"), '').replace('4:aux\t_', '4:aux\tSpaceAfter=No')
    expected = expected.replace('1\tIt', tabbed("1-2 It's _ _ _ _ _ _ _ _\n1 It")).replace(
        '3:nsubj\tSpaceAfter=No', '3:nsubj\t_'
    )
    assert saved(data, tmp_path) == expected
    assert saved(Dataset(data.transform, data), tmp_path) == expected
    assert pickle.loads(pickle.dumps(data[2])).ranges == [(1, 2, "It's")] and "1-2\tIt's" in str(data[2])
    assert_valid(tmp_path / 'out.conllu')


def test_ranges_comments_and_attributes_are_predicted_on_two_ranks(path, mode, tmp_path):
    data = opened(path, **mode)
    for rank in (0, 1):
        with data.build(6, rank=rank, world_size=2, even=False).writer(tmp_path / 'out.conllu') as writer:
            for batch in data.loader:
                batch.ranges = [[(1, 2, 'ab')]] * len(batch)
                batch.genre = ['x'] * len(batch)
                batch.case = [['Gen'] * len(words) for words in batch.words]
                writer.write(batch)
    assert_valid(tmp_path / 'out.conllu')
    for sentence in by_oracle(tmp_path / 'out.conllu'):
        assert (sentence[0]['id'], sentence[0]['form'], sentence.metadata['genre']) == ('1-2', 'ab', 'x')
        assert all('Case=Gen' in word['feats'] for word in words_of(sentence))


def test_a_users_own_ranges_stay_theirs(path, tmp_path, caplog):
    data = opened(path)
    data[0].ranges = [(0, 2)]
    assert data[0].ranges == [(0, 2)] and saved(data, tmp_path) == TREEBANK and "(1, 2, 'du')" in caplog.text
    assert Dataset(CoNLL(FORM=RawField('ranges')), path)[2].ranges == ('It', "'s", 'wet')


def test_empty_nodes_are_tokens_whose_heads_are_positions(path, mode, tmp_path):
    arcs = Field('arcs', use_vocab=False, fn=CoNLL.get_arcs)
    graphs = ChartField('graphs', fn=CoNLL.get_labels)
    data = with_vocabs(Dataset(CoNLL(FORM=Field('words'), HEAD=arcs, DEPS=graphs), path, empty_nodes=True, **mode))
    sentence = data.build(100)[1]
    assert sentence.words[5] == 'eat' and sentence.fields['arcs'].tolist() == [2, 0, 2, 5, 2, -1, 5]
    assert sentence.graphs[3:] == ('6:punct', '6:nsubj', '2:conj', '6:obj')
    assert graphs.vocab[int(sentence.fields['graphs'][7, 6])] == 'obj'
    sentence.arcs = [7, 0, 2, 5, 2, -1, 2]
    sentence.graphs = ['6:nsubj|7:dep', *sentence.graphs[1:5], '7:conj', '2:obj']
    data.save(tmp_path / 'out.conllu')
    written = by_oracle(tmp_path / 'out.conllu')[1]
    assert [token['head'] for token in written] == list('60252_2')
    assert [written[n]['deps'] for n in (0, 4, 5)] == ['5.1:nsubj|6:dep', '5.1:nsubj', '6:conj']


@pytest.mark.parametrize(
    ('name', 'value', 'options', 'message'),
    [
        ('ranges', [(5, 7, 'x')], {}, ':12: .*5-7 must cover .* 1 to 6'),
        ('ranges', [(0, 1, 'x')], {}, ':12: .*0-1 must cover'),
        ('ranges', [(2, 2, 'x')], {}, ':12: .*2-2 must cover'),
        ('ranges', [(1, 3, 'x'), (3, 4, 'y')], {}, ':12: .*3-4 overlaps'),
        ('ranges', [(1, 2, 'a\tb')], {}, ':12: .*white space'),
        ('ranges', [('1', '2', 'x')], {}, ':12: .*a range is'),
        ('genre', 'a\nb', {}, ":12: .*'genre'.*one line"),
        ('genre', ['a'], {}, ':12: .*one value'),
        ('case', ['A|B', *'_____'], {}, ":12: .*'case'.*separator"),
        ('case', ['Case=Nom', *'_____'], {}, ':12: .*value alone'),
        ('case', ['Nom'], {}, ':12: .*1 values for 6 tokens'),
        ('deps', ['2:a', '0:b', '4.1:c', *'___'], {}, ':16: .*4.1 is an empty node that is not there'),
        ('deps', ['2:a', '0:b', '8:c', *'____'], {'empty_nodes': True}, ':16: .*head 8 is not among'),
        ('deps', ['2:a', '0:b', '5.1:c', *'____'], {'empty_nodes': True}, ':16: .*is a position'),
        ('arcs', [6, 0, 2, 5, 2, -1, 5], {'empty_nodes': True}, ':14: .*DEPS alone'),
        ('arcs', [2, 0, 2, 5, 2, 2, 5], {'empty_nodes': True}, ':19: .*DEPS alone'),
        ('rels', ['dep'] * 7, {'empty_nodes': True}, ':19: .*DEPS alone'),
    ],
)
def test_a_bad_value_names_its_line_and_nothing_is_written(path, mode, tmp_path, name, value, options, message):
    data = opened(path, **options, **mode).select([1]).build(100)
    with pytest.raises(FormatError, match=f'x.conllu{message}'), data.writer(tmp_path / 'out' / 'y.conllu') as writer:
        for batch in data.loader:
            setattr(batch, name, [value])
            writer.write(batch)
    assert not list((tmp_path / 'out').iterdir())


@pytest.mark.parametrize(
    ('old', 'new', 'message'),
    [
        ('5.1:obj', '5.2:obj', ':20: the head 5.2 is not among'),
        ('3:cop', '2.1:cop', ':27: the head 2.1 is not among'),
        ('5\torphan', '7\torphan', ':20: the head 7 is not among'),
        ('5.1\teat', '4.1\teat', ':19: expected id 5.1'),
    ],
)
def test_a_head_on_a_missing_node_is_a_fault_of_its_line(path, mode, old, new, message):
    write(path, TREEBANK.replace(old, new))
    with pytest.raises(FormatError, match=message):
        opened(path, empty_nodes=True, **mode)
    assert len(opened(path, empty_nodes=True, on_error='skip', **mode)) == 2


@pytest.mark.parametrize('span', ['2-9', '3-2', '3-4'])
def test_a_bad_range_in_a_file_is_an_error_once_it_is_read(path, span):
    data = opened(write(path, TREEBANK.replace('2-3', span)))
    with pytest.raises(FormatError, match=f'x.conllu:6: the range {span}'):
        _ = data[0].ranges


@pytest.mark.parametrize('key', ['FEATS.case', '# Genre', 'feats.Case', 'PARSEME:MWE'])
def test_a_key_that_no_sentence_has_is_reported(path, mode, key, caplog):
    opened(path, **mode)
    assert 'reads as _' not in caplog.text
    opened(path, {key: 'x'}, **mode)
    assert repr(key) in caplog.text and 'reads as _' in caplog.text


def test_a_field_on_id_is_reported_and_the_remedy_serves_it(path, caplog):
    Dataset(CoNLL(ID=RawField('ids')), path)
    assert 'bound to ID is in no batch' in caplog.text
    field = Derived(RawField('ids'), lambda words, ids: ids, reads=['ID'])
    assert next(iter(Dataset(CoNLL(FORM=field), path).build(99).loader))[0][2] == ('1', '2', '3')


def test_a_copy_refuses_slots_that_its_sentences_lack(path, caplog):
    data = opened(path)
    assert opened(data, empty_nodes=True)[1].case[0] == 'Nom' and 'empty_nodes= has no effect' in caplog.text
    for extra in ({'FEATS.Case': 'case'}, {**EXTRA, 'FEATS.Number': 'number'}):
        with pytest.raises(ValueError, match="read without 'FEATS"):
            opened(data, extra)


def test_the_text_follows_an_assigned_space(path, tmp_path):
    data = opened(path, {'MISC.SpaceAfter': 'spaces'})
    data[2].spaces = ['_', 'No', '_']
    assert "# text = It 'swet" in saved(data, tmp_path)
    assert_valid(tmp_path / 'out.conllu')


def test_what_cannot_be_a_comments_slot_is_refused():
    with pytest.raises(ValueError, match='one string for each sentence'):
        CoNLL(extra={'# genre': Field('genre')})
    with pytest.raises(ValueError, match='by its name alone'):
        CoNLL(extra={'# genre = news': RawField('genre')})


@pytest.mark.parametrize(
    ('name', 'n_ranges', 'n_tokens', 'n_entities'),
    [('Hebrew', 2604, 10_734, 1179), ('EWT', 359, 25_151, 0), ('Czech', 45, 18_622, 0)],
)
@pytest.mark.slow
def test_public_treebanks_agree_with_the_oracle_and_come_back(corpora, tmp_path, name, n_ranges, n_tokens, n_entities):
    path = treebank_in(corpora, name)
    extra = {'# text': 'text', '# newpar': 'newpar', 'FEATS.Number': 'number', 'MISC.Entity': 'entity'}
    data = opened(path, extra, empty_nodes=True, cache=True, bin=tmp_path / 'bin')
    with open(path, encoding='utf-8') as file:
        for ours, theirs in zip(data, conllu.parse_incr(file), strict=True):
            spans = [token for token in theirs if isinstance(token['id'], tuple) and token['id'][1] == '-']
            nodes = [token for token in theirs if not isinstance(token['id'], tuple) or token['id'][1] == '.']
            ids = [0, *(node['id'] for node in nodes)]
            assert ours.ranges == [(token['id'][0], token['id'][2], token['form']) for token in spans]
            assert ours.text == theirs.metadata['text']
            assert list(ours.number) == [(node['feats'] or {}).get('Number', '_') for node in nodes]
            assert list(ours.arcs) == ['_' if node['head'] is None else str(ids.index(node['head'])) for node in nodes]
            edges = ('|'.join(f'{ids.index(head)}:{rel}' for rel, head in node['deps'] or ()) for node in nodes)
            assert list(ours.deps) == [cell or '_' for cell in edges]
    assert (sum(len(each.ranges) for each in data), sum(map(len, data.words))) == (n_ranges, n_tokens)
    assert sum(entity != '_' for entities in data.entity for entity in entities) == n_entities
    for sentence in data:
        for field in [*RAW.values(), *extra.values(), 'ranges']:
            setattr(sentence, field, copy.copy(getattr(sentence, field)))
    assert saved_bytes(data, tmp_path) == path.read_bytes()
