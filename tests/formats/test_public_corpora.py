import copy

import conllu
import pytest

from bucketdata import Columns, CoNLL, Dataset, FormatError, RawField, Tree
from bucketdata.files.paths import find_files
from tests.formats.test_properties import conll_words
from tests.helpers import reference, saved_bytes

COUNTS = {
    'conllu/UD_English-EWT/*train.conllu': (12_544, 204_577),
    'conllu/UD_English-EWT/*dev.conllu': (2_001, 25_147),
    'conllu/UD_English-EWT/*test.conllu': (2_077, 25_094),
    'conllu/UD_Vietnamese-VTB': (1_123, 26_162),
    'conllu/UD_Hebrew-IAHLTwiki': (393, 10_734),
    'conllu/UD_Czech-PUD': (1_000, 18_609),
    'conllu/UD_Chinese-GSD': (500, 12_010),
    'conllu/UD_Old_East_Slavic-RNC': (906, 28_203),
    'conllu/UD_Turkish-BOUN': (979, 12_210),
    'conllup': (1_832, 39_220),
    'brackets/gum': (3_038, 63_666),
    'brackets/icepahc': (507, 14_683),
    'columns/wnut17/*train.conll': (3_394, 62_730),
    'columns/wnut17/*dev.conll': (1_009, 15_733),
    'columns/uner-english-pud': (1_000, 21_176),
    'columns/wikigold': (1_696, 39_007),
}


@pytest.mark.parametrize('name', COUNTS)
def test_every_corpus_gives_its_counts_and_saves_back(name, corpora, mode, tmp_path, caplog):
    words = RawField('words')
    transform = {'brackets': Tree(words), 'columns': Columns({int('uner' in name): words})}.get(
        name.split('/')[0], CoNLL(FORM=words)
    )
    options = {**mode, 'traces': 'icepahc' in name}
    dataset = Dataset(transform, corpora / name, **options)
    assert (len(dataset), sum(map(len, dataset.words))) == COUNTS[name]
    assert 'is read as' not in caplog.text and 'looks like' not in caplog.text
    for path in [file.path for file in find_files(corpora / name, transform._format.suffixes)]:
        with open(path, 'rb') as file:
            assert saved_bytes(Dataset(transform, path, **options), tmp_path) == file.read()


@pytest.mark.parametrize('name', [name for name in COUNTS if name.startswith('conllu') and 'train' not in name])
def test_values_agree_with_the_conllu_package(name, corpora):
    keys = [*conllu.parser.DEFAULT_FIELDS, *['parseme:mwe'] * (name == 'conllup')]
    fields = list(map(RawField, keys))
    dataset = Dataset(CoNLL(*fields[:10], extra=dict(zip(['PARSEME:MWE'], fields[10:], strict=False))), corpora / name)
    with open(find_files(corpora / name, dataset.transform._format.suffixes)[0].path, encoding='utf-8') as file:
        theirs = conllu.parse_incr(file, field_parsers=dict.fromkeys(keys, lambda line, i: line[i]))
        for ours, sentence in zip(dataset, theirs, strict=True):
            assert ours.values == [tuple(token[key] for token in sentence if token['id'].isdigit()) for key in keys]


def test_non_projective_trees_are_counted_right(corpora):
    assert len(Dataset(CoNLL(), corpora / 'conllu/UD_Old_East_Slavic-RNC', proj=True)) == 906 - 296


def test_the_validators_cases_load_rightly_or_are_refused(corpora):
    paths = sorted((corpora / 'ud-validator').glob('*/*.conllu'))
    assert len(paths) > 80
    for path in paths:
        try:
            words = reference(path).build(99).words
        except FormatError:
            assert path.parent.name != 'valid', path
        else:
            assert words == conll_words(path.read_bytes()), path


@pytest.mark.parametrize(
    ('name', 'counts'), [('propositions', (2_002, 25_148)), ('columns/klue-ner', (5_000, 285_929))]
)
def test_propositions_and_characters_come_back_after_every_label_is_reassigned(
    name, counts, corpora, mode, tmp_path, caplog
):
    words, labels = RawField('words'), RawField('labels')
    if name == 'propositions':
        transform, options, remedy = CoNLL(FORM=words, extra={'FRAME': None}, rest=labels), {}, 'ragged=True'
    else:
        transform, options, remedy = Columns({0: words, 1: labels}), {'comments': '## '}, "comments='## '"
    (file,) = find_files(corpora / name, transform._format.suffixes)
    with pytest.raises(FormatError, match=remedy):
        Dataset(transform if options else CoNLL(), file.path)
    dataset = Dataset(transform, file.path, **options, **mode).build(5000)
    assert (len(dataset), sum(map(len, dataset.words))) == counts and 'looks like' not in caplog.text
    with dataset.writer(tmp_path / 'out') as writer:
        for batch in dataset.loader:
            batch.labels = copy.deepcopy(batch.labels)
            writer.write(batch)
    assert (tmp_path / 'out').read_bytes() == file.path.read_bytes()
