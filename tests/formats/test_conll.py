import bz2
import codecs
import gzip
import lzma
import random

import pytest

from bucketdata import ChartField, CoNLL, Dataset, Field, FormatError, RawField
from tests.helpers import conll, ids_of, reference, saved_bytes, with_vocabs, write

CLEAN = """\
# newdoc
# text = du  "NA" #
1-2\tdu\t_\t_\t_\t_\t_\t_\t_\t_
1\tde\tde\tADP\t_\t_\t3\tcase\t3:case\t_
2\t"NA\t_\tDET\t_\t_\t3\tdet\t2.1:det|3:obl:in\t_
2.1\tgone\t_\t_\t_\t_\t_\t_\t0:root\t_
3\t#\t_\tX\t_\t_\t0\troot\t0:root\tA=b c

1\t10 000\u00a0\u2028\x0c\x85\t_\tNUM\t_\t_\t_\t_\t_\t_
2\t_\t_\tX\t_\t_\t1\tdep\t_\t_

"""
WORDS = [('de', '"NA', '#'), ('10 000\u00a0\u2028\x0c\x85', '_')]
VARIANTS = {
    'clean': CLEAN.encode(),
    'crlf': CLEAN.replace('\n', '\r\n').encode(),
    'doubled cr': CLEAN.replace('\n', '\r\r\n').encode(),
    'mark': codecs.BOM_UTF8 + CLEAN.encode(),
    'utf-16-le': codecs.BOM_UTF16_LE + CLEAN.replace('\n', '\r\n').encode('utf-16-le'),
    'utf-16-be': codecs.BOM_UTF16_BE + CLEAN.encode('utf-16-be'),
    'no final blank': CLEAN[:-1].encode(),
    'no final newline': CLEAN[:-2].encode(),
    'extra blanks': ('\n\n' + CLEAN.replace('\n\n', '\n\n\n\n')).encode(),
    'spaced blanks': CLEAN.replace('\n\n', '\n \t \n').encode(),
    'trailing tabs': CLEAN.replace('\n', '\t\t\r\n').encode(),
}


@pytest.mark.parametrize('variant', VARIANTS)
def test_ordinary_variants_read_as_the_clean_file_and_save_back(variant, tmp_path, mode, chunk_bytes):
    chunk_bytes(40)
    path = write(tmp_path / 'X.CONLLU', VARIANTS[variant])
    dataset = reference(path, **mode).build(99)
    assert list(dataset.words) == WORDS
    assert [sentence['arcs'] for sentence in ids_of(dataset)] == [[0, 3, 3, 0], [0, -1, 1]]
    assert dataset[0].values[9] == ('_', '_', 'A=b c')
    assert saved_bytes(dataset, tmp_path) == VARIANTS[variant]
    with dataset.writer(tmp_path / 'out') as writer:
        for batch in dataset.loader:
            batch.tags = [[tag.replace('DET', 'PRO') for tag in sentence.tags] for sentence in batch.sentences]
            writer.write(batch)
    codec = variant if variant.startswith('utf') else 'utf-8'
    assert (tmp_path / 'out').read_bytes() == VARIANTS[variant].replace('DET'.encode(codec), 'PRO'.encode(codec))


@pytest.mark.parametrize(('suffix', 'module'), [('.gz', gzip), ('.BZ2', bz2), ('.xz', lzma)])
def test_archives_are_read_and_written_and_truncation_is_an_error(suffix, module, sample, tmp_path, mode, chunk_bytes):
    chunk_bytes(30_000)
    packed = module.compress(sample.read_bytes())
    dataset = reference(write(tmp_path / f'x.conllu{suffix}', packed), n_jobs=2, **mode)
    assert saved_bytes(dataset, tmp_path) == sample.read_bytes()
    assert module.decompress(saved_bytes(dataset, tmp_path, f'out{suffix}')) == sample.read_bytes()
    for size in (0, 3, len(packed) // 2, len(packed) - 2):
        with pytest.raises(FormatError, match=r'cut.conllu.\w+:\d+: the archive'):
            reference(write(tmp_path / f'cut.conllu{suffix}', packed[:size]), on_error='skip', **mode)


GOOD = conll('a b', 'c d e').encode()
FAULTS = {
    'short': (GOOD.replace(b'd\t_', b'd'), 5, 'expected 10 tab-separated columns, found 9.*tab missing'),
    'long': (GOOD.replace(b'd\t_', b'd\tx\t_'), 5, 'found 11'),
    'spaces': (conll('a b').encode() + conll('c').replace('\t', ' ').encode(), 4, 'spaces replaced'),
    'lost blank': (
        conll('a b').encode() + conll('c').encode()[:-1] + conll('d').encode(),
        5,
        'id 2, found 1.*blank line',
    ),
    'gap': (GOOD.replace(b'3\te', b'4\te'), 6, 'expected id 3, found 4'),
    'bad id': (GOOD.replace(b'2\td', '²\td'.encode()), 5, 'expected an id'),
    'far head': (GOOD.replace(b'2\tdep', b'4\tdep'), 6, "from 0 to 3 in HEAD, found '4'"),
    'odd head': (GOOD.replace(b'2\tdep', b'1_0\tdep'), 6, "found '1_0'"),
    'negative head': (GOOD.replace(b'2\tdep', b'-1\tdep'), 6, "found '-1'"),
    'latin-1': (GOOD.replace(b'\td\t', b'\t\xe9\t'), 5, 'not UTF-8.*encoding='),
    'lone cr': (GOOD.replace(b'\td\t', b'\td\rx\t'), 5, 'carriage return'),
    'long line': (GOOD.replace(b'\td\t', b'\t' + b'd' * 2**20 + b'\t'), 5, 'exceeds 1 MiB'),
}


@pytest.mark.parametrize('fault', FAULTS)
def test_faults_name_their_line_or_are_skipped_and_reported(fault, tmp_path, mode, chunk_bytes, caplog):
    chunk_bytes(10)
    text, line, message = FAULTS[fault]
    path = write(tmp_path / 'bad.conllu', text + conll('z').encode())
    with pytest.raises(FormatError, match=f'bad.conllu:{line}: .*{message}'):
        reference(path, n_jobs=2, **mode).build(99)
    for _ in range(2):
        caplog.clear()
        dataset = reference(path, on_error='skip', **mode).build(99)
        assert [(sentence.index, sentence.words) for sentence in dataset] == [(0, ('a', 'b')), (2, ('z',))]
        assert dataset.transform.FORM[0].vocab.itos[3:] == ['a', 'b', 'z']
        assert 'skipped 1 faulty' in caplog.text and f'bad.conllu:{line}:' in caplog.text
    assert saved_bytes(dataset, tmp_path) == path.read_bytes()


def test_another_encoding_works_when_named(tmp_path, mode):
    path = write(tmp_path / 'x.conllu', conll('café', 'b').encode('latin-1'))
    dataset = reference(path, encoding='latin-1', **mode)
    assert (dataset[0].words, saved_bytes(dataset, tmp_path)) == (('café',), path.read_bytes())
    with pytest.raises(FormatError, match='x.conllu:1:.*ascii'):
        reference(path, encoding='ascii', **mode)


@pytest.mark.parametrize('pack', [bytes, gzip.compress])
def test_a_sentence_without_end_is_refused_unread(tmp_path, monkeypatch, chunk_bytes, pack):
    chunk_bytes(100)
    monkeypatch.setattr('bucketdata.sources.cutting.MAX_SENTENCE_BYTES', 1000)
    with pytest.raises(FormatError, match='x:61: the sentence exceeds'):
        Dataset(CoNLL(), write(tmp_path / 'x', pack(conll(*'a' * 30).encode() + b'x\n' * 10**6)), on_error='skip')


def test_several_files_a_folder_and_a_glob(tmp_path, mode):
    folder = tmp_path / 'corpus'
    folder.mkdir()
    paths = [
        write(folder / 'a.conllu', conll('a')[:-2]),
        write(folder / 'b.conllu.gz', gzip.compress(codecs.BOM_UTF8 + conll('b').encode())),
    ]
    write(folder / 'LICENSE.txt', 'free')
    for data in (paths, list(map(str, paths)), folder, f'{folder}/*.conllu*'):
        dataset = reference(data, **mode)
        assert [(s.index, s.words) for s in dataset] == [(0, ('a',)), (1, ('b',))]
        assert saved_bytes(dataset, tmp_path) == conll('a', 'b').encode()
    with pytest.raises(FileNotFoundError):
        reference([str(paths[0]), str(folder / 'typo.conllu')])
    write(folder / 'c.conllu', '\nnonsense')
    with pytest.raises(FormatError, match='c.conllu:2:'):
        reference(folder, **mode)


def test_sentences_given_in_python():
    transform = CoNLL(FORM=RawField('words'), LEMMA=RawField('lemmas'), UPOS=RawField('tags'))
    assert Dataset(transform, ['She', 'left', '.']).words == [('She', 'left', '.')]
    dataset = Dataset(transform, (tokens for tokens in [[('a', 'A')], [('b', 'bee', 'B'), '#']]))
    assert (dataset.lemmas, dataset.tags) == ([('_',), ('bee', '_')], [('A',), ('B', '_')])
    assert Dataset(transform, ['a-b', 'c'], tokenizer=lambda text: text.split('-')).words == [('a', 'b'), ('c',)]
    for bad in ([['a'], []], [['a'], ['b\tc']], [['a'], [1]], [['a'], 'b c'], [['a'], ['\ud800']]):
        with pytest.raises(FormatError, match='<sentences>:2:'):
            Dataset(transform, bad)


def test_plain_text_is_one_sentence_a_line(tmp_path, mode):
    transform, path = CoNLL(FORM=RawField('words')), write(tmp_path / 'x.TXT', '\ufeff# a  b\u00a0c\r\n\nd-e')
    dataset = Dataset(transform, path, **mode)
    assert list(dataset.words) == [('#', 'a', 'b\u00a0c'), ('d-e',)]
    assert saved_bytes(dataset, tmp_path).endswith(CoNLL.toconll(['d-e']).encode() + b'\n')
    assert Dataset(transform, path, tokenizer=lambda line: line.split('-'), **mode)[1].words == ('d', 'e')
    assert list(Dataset(transform, write(tmp_path / 'conll.txt', CLEAN), **mode).words) == WORDS
    with pytest.raises(ValueError, match='tokenizer='):
        Dataset(transform, path, lang='en')


def test_proj_acts_in_training_mode_only(tmp_path, mode, caplog):
    crossing = ''.join(f'{n}\tx\t_\t_\t_\t_\t{head}\t_\t_\t_\n' for n, head in enumerate([3, 4, 0, 3], 1)) + '\n'
    path = write(tmp_path / 'x.conllu', crossing + conll('a b'))
    dataset = reference(path, proj=True, **mode)
    assert ([s.index for s in dataset], 'x' in dataset.transform.FORM[0].vocab) == ([1], False)
    assert '1 non-projective' in caplog.text
    dataset.transform.eval()
    assert len(Dataset(dataset.transform, path, proj=True, **mode)) == 2


def test_enhanced_graphs_leave_out_empty_nodes_and_say_so(tmp_path, mode, caplog):
    labels, edges = ChartField('labels', fn=CoNLL.get_labels), ChartField('edges', use_vocab=False, fn=CoNLL.get_edges)
    dataset = with_vocabs(Dataset(CoNLL(DEPS=(labels, edges)), write(tmp_path / 'x', CLEAN), **mode)).build(99)
    assert labels.vocab.itos == ['case', 'obl:in', 'root']
    assert ids_of(dataset)[0]['edges'] == [[0, 0, 0, 0], [0, 0, 0, 1], [0, 0, 0, 1], [1, 0, 0, 0]]
    assert CoNLL.build_relations(CoNLL.get_labels(dataset[0].labels)[1:]) == ['3:case', '3:obl:in', '0:root']
    assert 'left out 1 edge' in caplog.text
    with pytest.raises(FormatError, match='y:4:'):
        Dataset(dataset.transform, write(tmp_path / 'y', CLEAN.replace('3:case', '9:case')), **mode).build(99)


def test_conllu_plus_takes_its_columns_from_the_header(tmp_path, mode, chunk_bytes):
    chunk_bytes(5)
    path = write(
        tmp_path / 'x.conllup', '# global.columns = FORM MY:NER UPOS\n# text = a\n#\tO\tSYM\n\nOslo\tLOC\tPROPN\n'
    )
    transform = CoNLL(FORM=RawField('words'), UPOS=RawField('tags'), extra={'MY:NER': RawField('names')})
    dataset = Dataset(transform, path, **mode)
    assert [(s.words, s.tags, s.names) for s in dataset] == [
        (('#',), ('SYM',), ('O',)),
        (('Oslo',), ('PROPN',), ('LOC',)),
    ]
    assert transform.UPOS is transform.CPOS
    transform.DEPREL = Field('rels')
    with pytest.raises(FormatError, match='DEPREL is not among FORM MY:NER'):
        with_vocabs(Dataset(transform, path, **mode))


def test_a_block_of_comments_alone_is_kept_and_reported(tmp_path, caplog):
    dataset = reference(write(tmp_path / 'x.conllu', '# text = lost\n\n' + CLEAN))
    assert (dataset.words, '1 block(s) of comments' in caplog.text) == (WORDS, True)


def test_a_folder_gives_the_formats_files_and_reports_the_rest(tmp_path, caplog):
    for name in ('notices.conllu', 'train.conllu', 'train.conllu.bak', 'README.md'):
        write(tmp_path / name, conll(name))
    assert reference(tmp_path).words == [('notices.conllu',), ('train.conllu',)]
    assert '1 file(s) with other suffixes, such as train.conllu.bak' in caplog.text
    with pytest.raises(FileNotFoundError):
        reference([str(tmp_path / 'train.conllu.bak'), str(tmp_path / 'typo.bak')])


def test_extra_columns_can_be_predicted_for_token_lists(tmp_path):
    transform = CoNLL(FORM=RawField('words'), extra={'MY:NER': RawField('names')})
    dataset = Dataset(transform, [['Oslo']])
    dataset[0].names = ['LOC']
    dataset.save(tmp_path / 'out')
    assert Dataset(transform, tmp_path / 'out').names == [('LOC',)]


@pytest.mark.parametrize('seed', range(20))
def test_a_list_of_tokens_is_spelled_as_any_other_sequence_of_them(seed):
    def spelled(tokens):
        try:
            return CoNLL.toconll(tokens)
        except (ValueError, TypeError) as error:
            return str(error)

    rng = random.Random(seed)
    for _ in range(100):
        cells = ['a', '%s', 'é', *rng.sample(['', ' ', '\xa0', 'a\tb', '\n', '\r', None, 3, ['x']], rng.randint(0, 1))]
        widths = rng.sample(range(5), rng.choice([1, 1, 2]))
        tokens = [rng.choices(cells, k=n) if n else rng.choice(cells) for n in rng.choices(widths, k=rng.randint(0, 3))]
        assert spelled(tokens) == spelled(iter(tokens))
