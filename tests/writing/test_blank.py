"""No gold in a file of predictions: `blank=True`, or else a warning."""

from operator import itemgetter

import pytest

from bucketdata import Columns, CoNLL, Dataset, FormatError, JSONLines, RawField
from tests.helpers import saved_bytes, write
from tests.treebanks import TREEBANK, by_oracle, scores, tabbed, treebank_in, words_of

PARSED = tabbed("""\
# newdoc id = owls
# sent_id = 1
# genre = news
# text = Owls don't sleep.
1 Owls _ NOUN _ _ 0 dep _ _
2-3 don't _ _ _ _ _ _ _ _
2 do _ AUX _ _ 1 dep _ _
3 n't _ PART _ _ 2 dep _ _
4 sleep _ VERB _ _ 3 dep _ SpaceAfter=No
5 . _ PUNCT _ _ 4 dep _ _

# sent_id = 2
# text = They eat mice, bats moths
1 They _ PRON _ _ _ _ _ _
2 eat _ VERB _ _ _ _ _ _
3 mice _ NOUN _ _ _ _ _ SpaceAfter=No
4 , _ PUNCT _ _ _ _ _ _
5 bats _ NOUN _ _ _ _ _ _
6 moths _ NOUN _ _ _ _ _ _

# newdoc id = rain
# sent_id = 3
# genre = weather
# text = It's wet
1 It _ PRON _ _ 0 dep _ SpaceAfter=No
2 's _ AUX _ _ 1 dep _ _
3 wet _ ADJ _ _ 2 dep _ _

""")


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / 'x.conllu', TREEBANK)


def parser(**slots):
    return CoNLL(FORM=RawField('words'), HEAD=RawField('arcs'), DEPREL=RawField('rels'), **slots)


def parse(batch):
    batch.arcs = [list(range(len(words))) for words in batch.words]
    batch.rels = [['dep'] * len(words) for words in batch.words]


def written(data, out, predict, world_size=1, **options):
    for rank in range(world_size):
        with data.build(6, rank=rank, world_size=world_size, even=False).writer(out, **options) as writer:
            for batch in data.loader:
                predict(batch)
                writer.write(batch)
    return out.read_text()


@pytest.mark.parametrize('world_size', [1, 2])
def test_only_the_words_the_inputs_and_the_predictions_stay(path, mode, tmp_path, world_size, caplog):
    data = Dataset(parser(UPOS=RawField('tags')), path, max_len=6, **mode)
    assert written(data, tmp_path / 'out', parse, world_size, blank=True) == PARSED
    assert "source's labels" not in caplog.text


def test_save_a_view_and_a_copy_blank_alike(path, tmp_path):
    whole = Dataset(parser(UPOS=RawField('tags')), path, max_len=6)
    for data in (Dataset(whole.transform, whole, max_len=6), whole.select(range(3)), whole):
        for batch in data.build(6).loader:
            parse(batch)
        data.save(tmp_path / 'out', blank=True)
        assert (tmp_path / 'out').read_text() == PARSED
        assert written(data, tmp_path / 'out', parse, blank=True) == PARSED


def test_parts_that_were_left_remember_to_blank(path, mode, tmp_path):
    data = Dataset(parser(UPOS=RawField('tags')), path, max_len=6, **mode).build(6)
    with pytest.raises(OSError, match='parts='), data.writer(tmp_path / 'out', blank=True) as writer:
        for batch in data.loader:
            parse(batch)
            writer.write(batch)
        (tmp_path / 'out').mkdir()
    (parts,) = (each for each in tmp_path.glob('*out*') if each.name != 'out')
    data.save(tmp_path / 'again', parts=parts)
    assert (tmp_path / 'again').read_text() == PARSED


def test_an_input_that_is_predicted_is_blank_where_it_was_not(path, mode, tmp_path):
    def tag(batch):
        batch.tags = [['X'] * len(words) for words in batch.words]

    written(Dataset(parser(UPOS=RawField('tags')), path, max_len=6, **mode), tmp_path / 'out', tag, blank=True)
    assert [{word['upos'] for word in words_of(each)} for each in by_oracle(tmp_path / 'out')] == [{'X'}, {'_'}, {'X'}]


def test_edited_gold_is_blanked_beside_predictions_and_kept_without_any(path, mode, tmp_path, caplog):
    data = Dataset(parser(UPOS=RawField('tags')), path, max_len=6, **mode)
    data[1].rels = ['converted'] * 6
    data.save(tmp_path / 'out', blank=True)
    assert (tmp_path / 'out').read_text().count('converted') == 6 and not caplog.text
    assert written(data, tmp_path / 'out', parse, blank=True) == PARSED and 'blanked some edits' in caplog.text
    if not mode:
        data.save(tmp_path / 'out', blank=True)
        assert (tmp_path / 'out').read_text() == PARSED


def test_predictions_that_a_copy_has_made_edits_are_not_blanked_silently(path, tmp_path, caplog):
    tagged = Dataset(CoNLL(FORM=RawField('words'), UPOS=RawField('tags')), path)
    for batch in tagged.build(99).loader:
        batch.tags = [['X'] * len(words) for words in batch.words]
    assert '\tX\t' in written(Dataset(parser(UPOS=RawField('tags')), tagged), tmp_path / 'out', parse, blank=True)
    assert 'blanked some edits' not in caplog.text
    assert '\tX\t' not in written(Dataset(parser(), tagged), tmp_path / 'out', parse, blank=True)
    assert 'blanked some edits' in caplog.text


def test_gold_ranges_beside_predicted_ones_are_reported(path, mode, tmp_path, caplog):
    data = Dataset(CoNLL(FORM=RawField('words')), path, max_len=4, **mode)
    text = written(data, tmp_path / 'out', lambda batch: setattr(batch, 'ranges', [[(1, 2, "It's")]]), blank=True)
    assert "1-2\tIt's" in text and "2 sentence(s) got no prediction, and keep the source's ranges" in caplog.text


class OwnLoad(CoNLL):
    def load(self, data, **kwargs):
        yield from super().load(data, **kwargs)


@pytest.mark.parametrize('kind', [CoNLL, OwnLoad])
def test_attributes_and_comments_are_blanked_one_by_one(path, mode, tmp_path, kind):
    extra = {key: RawField(key[-4:]) for key in ('FEATS.Case', 'FEATS.Number', 'MISC.Entity', '# genre', '# text')}
    transform = kind(
        FORM=RawField('words'), MISC=RawField('misc'), extra=extra, targets=extra.keys() - {'FEATS.Number'}
    )

    def inflect(batch):
        batch.Case = [['Gen', *'_' * (len(words) - 1)] for words in batch.words]

    written(Dataset(transform, path, **mode), tmp_path / 'out', inflect, blank=True)
    first = by_oracle(tmp_path / 'out')[0]
    assert [word['feats'] for word in words_of(first)] == ['Case=Gen|Number=Plur', *'____']
    assert [word['misc'] for word in words_of(first)] == [*'___', 'SpaceAfter=No|Gloss=rest', '_']
    assert words_of(by_oracle(tmp_path / 'out')[2])[2]['feats'] == '_'
    assert first.metadata.keys() == {'newdoc id', 'sent_id', 'text'}


def test_empty_nodes_stay_only_where_a_model_had_them(path, mode, tmp_path, caplog):
    def link(batch):
        batch.deps = [[f'{head}:dep' for head in range(len(words))] for words in batch.words]

    transform = CoNLL(FORM=RawField('words'), DEPS=RawField('deps'))
    assert '5.1' not in written(Dataset(transform, path, **mode), tmp_path / 'out', link, blank=True)
    text = written(Dataset(transform, path, empty_nodes=True, **mode), tmp_path / 'out', link, blank=True)
    assert tabbed('5.1 eat _ _ _ _ _ _ 5:dep _\n6 moths _ _ _ _ _ _ 5.1:dep _') in text and 'keep' not in caplog.text
    assert '2:conj' in written(Dataset(transform, path, **mode), tmp_path / 'out', link)
    assert "1 sentence(s) keep the source's empty nodes" in caplog.text
    with pytest.raises(FormatError, match='x.conllu:12: the head 5.1 .*empty_nodes=True'):
        written(Dataset(transform, path, **mode), tmp_path / 'new', lambda b: setattr(b, 'deps', b.deps), blank=True)
    assert not (tmp_path / 'new').exists()


def test_the_empty_nodes_of_an_input_graph_keep_no_gold_tag(path, mode, tmp_path):
    def tag(batch):
        batch.tags = [['X'] * len(words) for words in batch.words]

    transform = CoNLL(FORM=RawField('words'), UPOS=RawField('tags'), DEPS=RawField('deps'), targets=['UPOS'])
    text = written(Dataset(transform, path, **mode), tmp_path / 'out', tag, blank=True)
    assert tabbed('5.1 eat _ _ _ _ _ _ 2:conj _\n6 moths _ X _ _ _ _ 5.1:obj _') in text


@pytest.mark.parametrize('is_copy', [False, True])
def test_without_blank_what_keeps_gold_is_reported(path, tmp_path, caplog, is_copy):
    data = Dataset(parser(DEPS=RawField('deps')), path, max_len=6)
    written(Dataset(data.transform, data, max_len=6) if is_copy else data, tmp_path / 'out', parse)
    assert "1 sentence(s) that max_len left out keep the source's labels. Before you score" in caplog.text
    assert "target(s) 'deps', so they keep" in caplog.text and 'blank=True' in caplog.text


def test_a_blank_file_without_any_batch_is_reported(path, tmp_path, caplog):
    with Dataset(parser(), path).writer(tmp_path / 'out', blank=True):
        pass
    assert 'all 3 sentence(s) were in no batch' in caplog.text


def test_skipped_sentences_are_reported_or_refused(path, tmp_path, caplog):
    data = Dataset(parser(), write(path, TREEBANK.replace('3\twet', '4\twet')), on_error='skip')
    written(data, tmp_path / 'out', parse)
    assert '1 sentence(s) that on_error or proj left out keep' in caplog.text
    with pytest.raises(ValueError, match=r'select\(slice\(None\)\)'):
        written(data, tmp_path / 'out', parse, blank=True)
    assert 'wet' not in written(data.select(slice(None)), tmp_path / 'out', parse, blank=True)


def test_columns_are_blanked_and_other_formats_refuse(mode, tmp_path):
    path = write(tmp_path / 'x.tsv', 'Oslo NNP B-LOC x\nrains VBZ O y\n\n')
    data = Dataset(Columns({0: RawField('words'), 1: RawField('tags'), 2: RawField('names')}), path, **mode)
    data.save(tmp_path / 'out', blank=True)
    assert (tmp_path / 'out').read_text() == 'Oslo NNP _ _\nrains VBZ _ _\n\n' != saved_bytes(data, tmp_path).decode()
    records = Dataset(JSONLines({'words': RawField('words')}), [['a']])
    with pytest.raises(ValueError, match='blank=True is for'), records.writer(tmp_path / 'out', blank=True):
        pytest.fail('It must be refused before the pass.')


def test_a_nonsense_parser_scores_nothing_of_what_it_did_not_predict(corpora, tmp_path):
    gold = treebank_in(corpora, 'EWT')
    data = Dataset(parser(), gold)
    for batch in data.build(5000).loader:
        parse(batch)
        batch.rels = [['root'] + ['dep'] * (len(words) - 1) for words in batch.words]
    found = []
    for blank in (False, True):
        data.save(tmp_path / 'out.conllu', blank=blank)
        found.append(itemgetter('LAS', 'UPOS', 'ELAS')(scores(gold, tmp_path / 'out.conllu')))
    assert found == [(1.92, 100, 100), (1.92, 0, 0)]
