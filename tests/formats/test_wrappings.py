"""Arrays, archives and markup around sentences, and the kinds of file that are refused."""

import ast
import gzip
import io
import json
import random
import re
import tarfile
import zipfile

import pytest

from bucketdata import Columns, CoNLL, Dataset, Field, FormatError, JSONLines, RawField, Tree, per_token
from bucketdata.cli.main import main
from tests.helpers import saved_bytes, with_vocabs, write


def records():
    return JSONLines({'w': RawField('words'), 't': RawField('tags')})


@pytest.mark.parametrize('seed', range(10))
def test_an_array_reads_as_its_items_and_changes_only_where_assigned(seed, mode, tmp_path, chunk_bytes):
    def dump():
        return json.dumps(items, **style).replace('\n', newline).encode()

    rng = random.Random(seed)
    items = [{'w': rng.choices(['é', '"}, {', ']', '\\'], k=2), 'n': {'id': n}, 't': n} for n in range(20)]
    style, newline = {'indent': rng.choice([None, 0, 2]), 'ensure_ascii': seed % 2}, rng.choice(['\n', '\r\n'])
    chunk_bytes(rng.choice([30, 200, 9999]))
    path = write(tmp_path / 'x.json', dump())
    dataset = Dataset(records(), path, **mode)
    assert [{'w': list(s.words), **s.meta, 't': s.tags} for s in dataset] == items
    assert dataset[7].line == dump()[: dump().index(b'"id": 7')].rpartition(b'"w"')[0].rstrip().count(b'\n') + 1
    dataset[7].tags = items[7]['t'] = 'new'
    assert saved_bytes(dataset, tmp_path) == dump()
    assert json.loads(saved_bytes(dataset.select([7, 0]), tmp_path)) == [items[7], items[0]]
    assert len(json.loads(saved_bytes(Dataset(records(), [path, path], **mode), tmp_path))) == 40


@pytest.mark.parametrize('end', ['{"w": ["b"]}', '{"w": ["b"', '{"w": ["b"]} {"w": ["c"]}]', '{"w": ["b"]}] []', '7]'])
def test_a_broken_array_names_its_line(end, tmp_path):
    with pytest.raises(FormatError, match='x:2: '):
        Dataset(records(), write(tmp_path / 'x', '[{"w": ["a"]},\n' + end))


def test_records_that_are_not_lists_of_tokens_are_named(tmp_path, mode, caplog):
    path = write(tmp_path / 'x', '{"w": [{"text": "A"}]}\n{"w": []}\n')
    for lower in (False, True):
        with pytest.raises(FormatError, match="x:1: .*'w'.*fn="):
            with_vocabs(Dataset(JSONLines({'w': Field('words', lower=lower)}), path, **mode))
    assert 'x:2: a sentence has no tokens' in caplog.text
    dataset = Dataset(JSONLines({'w': Field('words', fn=per_token(lambda token: token['text']))}), path, **mode)
    assert with_vocabs(dataset).filter(lambda s: s.words).build(9).sizes == [1]


def archive(path, members):
    if path.suffix == '.zip':
        with zipfile.ZipFile(path, 'w', zipfile.ZIP_DEFLATED) as file:
            for name, data in members.items():
                file.writestr(name, data)
    else:
        with tarfile.open(path, 'w:' + {'.tar': '', '.tgz': 'gz'}.get(path.suffix, path.suffix[1:])) as file:
            for name, data in members.items():
                info = tarfile.TarInfo(name)
                info.size = len(data)
                file.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize('name', ['x.zip', 'x.tar', 'x.tgz', 'x.tar.gz', 'x.tar.xz'])
def test_an_archive_gives_its_one_file_or_the_url_that_picks_one(name, tmp_path, mode):
    transform, path = Columns({0: RawField('words'), 1: None}), tmp_path / name
    for members in ({'__MACOSX/._a': b'\0', 'd/a.csv': b'a,O\n'}, {'a.tsv.gz': gzip.compress(b'a\tO\n')}):
        assert list(Dataset(transform, archive(path, members), **mode).words) == [('a',)]
    with pytest.raises(ValueError, match='would not be an archive'):
        Dataset(transform, path).save(path)
    with pytest.raises(FormatError, match='several files') as refusal:
        Dataset(transform, archive(path, {'a.tsv': b'a\tO\n', 'b.tsv': b'b\tO\n'}), **mode)
    url, options = re.search("'(.*?)'(?: with storage_options=(.*}))?", str(refusal.value)).groups('None')
    assert list(Dataset(transform, url, storage_options=ast.literal_eval(options), **mode).words) == [('a',)]
    data = archive(path, {'a.tsv': ''.join(f'{n}\tO\n\n' for n in range(9000)).encode()}).read_bytes()
    with pytest.raises(FormatError, match='truncated or damaged'):
        Dataset(transform, write(path, data[: len(data) // 2]), **mode)


def test_a_workbook_is_named(tmp_path):
    with pytest.raises(FormatError, match='Save it as CSV'):
        Dataset(CoNLL(), archive(tmp_path / 'x.zip', {'[Content_Types].xml': b'', 'xl/workbook.xml': b''}))


@pytest.mark.parametrize(
    'text',
    [
        '<DOC>\n<DATE>9 (May)</DATE>\n<S ID=1>\n( (IP (NN a)\n  (PU <)))\n</S>\n<S ID=2>( (NP (NN b)))</S>\n</DOC>\n',
        '*x*x*x*\n*x*   Copyright (C) 1995   *x*\n\n( (IP (NN a) (PU <)))\n( (NP (NN b)))\n',
    ],
)
@pytest.mark.parametrize('name', ['x.fid', 'x.txt'])
def test_markup_and_a_copyright_header_stay_around_the_trees(text, name, tmp_path, mode):
    text = text.replace('\n', '\r\n')
    dataset = Dataset(Tree(RawField('words'), TREE=RawField('trees')), write(tmp_path / name, text), **mode)
    assert list(dataset.words) == [('a', '<'), ('b',)]
    dataset[1].trees = '( (VP (VV b)))'
    assert saved_bytes(dataset, tmp_path).decode() == text.replace('(NP (NN b))', '(VP (VV b))')
    assert main(['check', str(tmp_path / name)]) == 0


@pytest.mark.parametrize(
    ('kind', 'text'),
    [
        ('Negra', '#BOS 1 0 0 0\nOwls\tNN\t--\tSB\t500\n#500\tS\t--\t--\t0\n#EOS 1\n'),
        ('CCGbank', 'ID=a.1 PARSER=GOLD NUMPARSE=1\n(<T NP 0 1> (<L N NN NN Owls N>) )\n'),
        ('discontinuous', '(S (VP (VB 0=Wake) (RP 2=up)) (NP (PRP 1=her)))\n'),
        ('word/TAG', 'Owls/NNS hunt/VBP 1/2/CD\nRain/NN\n'),
        ('word_TAG', 'Owls_NNS hunt_VBP ._.\n'),
    ],
)
@pytest.mark.parametrize('name', ['x', 'x.txt'])
def test_kinds_that_are_not_read_point_to_format(kind, text, name, tmp_path, capsys, caplog, mode):
    path = write(tmp_path / name, text)
    for transform in (CoNLL(), Tree(), Columns({0: None})):
        for on_error in ('raise', 'skip'):
            caplog.clear()
            try:
                Dataset(transform, path, on_error=on_error, **mode)
                said = caplog.text
            except FormatError as error:
                said = str(error)
            assert re.search(rf'{name}:\d: .*{kind}.*write a Format', said), (transform, on_error)
    assert main(['check', str(path)]) == 1 and 'write a Format' in capsys.readouterr().out


def test_a_file_that_parses_is_read_whatever_it_looks_like(tmp_path, caplog):
    trees = Dataset(Tree(RawField('words')), write(tmp_path / 'x', '(S (VB 0=Wake) (RP 1=up))\n'))
    assert trees.words == [('0=Wake', '1=up')] and 'discontinuous' in caplog.text
    caplog.clear()
    path = write(tmp_path / 'x.tsv', 'en_Oslo\tpos_PROPN\tB_LOC\nen_sleeps\tpos_VERB\tO_none\n\n' * 20)
    assert Dataset(Columns({0: None, -1: RawField('tags')}), path).tags == [('B_LOC', 'O_none')] * 20
    assert not caplog.text


@pytest.mark.timeout(60)
@pytest.mark.parametrize('name', ['x', 'x.txt'])
@pytest.mark.parametrize(
    'text',
    ['(ROOT' + ' (NP (NN 0=word))' * 200 + ')\tsentence 1\n', '(' + ' ' * 60_000 + 'a b)\n', '_/' * 30_000 + ' a b\n'],
    ids=['numbered words', 'spaces', 'separators'],
)
def test_no_guess_at_a_format_hangs(text, name, tmp_path):
    for transform in (CoNLL(), Tree(), Columns({0: None})):
        assert len(Dataset(transform, write(tmp_path / name, text), on_error='skip')) <= 1


@pytest.mark.parametrize('inner', ['\nIP (NP (NN b))\n  (VP (VV x)))\n', 'IP (NP (NN b)))', '\n2 ( (NP (NN b)))\n'])
def test_a_damaged_tree_is_not_taken_for_an_elements_text(inner, tmp_path):
    with pytest.raises(FormatError, match='outside any brackets'):
        Dataset(Tree(), write(tmp_path / 'x', f'<S ID=1>\n( (IP (NN a)))\n</S>\n<S ID=2>{inner}</S>\n'))
