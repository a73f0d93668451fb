import gzip
import struct
import zipfile

import pytest
import torch

from bucketdata import Embedding, FormatError
from tests.helpers import write

TOKENS, VECTORS = ['the', 'été'], [[0.5, -1.0], [struct.unpack('<f', b' \n \x3f')[0], 0.0]]
TEXT = ''.join(f'{token} {a!r} {b!r}\n' for token, (a, b) in zip(TOKENS, VECTORS, strict=True))


def binary(end=b'', tokens=TOKENS, count=2):
    pairs = zip(tokens, VECTORS, strict=True)
    return b'%d 2\n' % count + b''.join(
        t.encode(errors='surrogateescape') + b' ' + struct.pack('<2f', *v) + end for t, v in pairs
    )


@pytest.mark.parametrize(
    ('data', 'options'),
    [
        (binary(), {}),
        (binary(b'\n'), {}),
        (gzip.compress(binary(), mtime=0), {}),
        (binary(count=9), {'limit': 2}),
        (f'\ufeff2 2\n\n{TEXT}'.replace('\n', ' \r\n'), {}),
        (f'2 2\n{TEXT}'.encode('utf-16'), {}),
        (f'9 2\n{TEXT}cut 1', {'limit': 2}),
        (f'My vectors\n{TEXT}', {'skip_first': True}),
        (f'9 2\n{TEXT}', {'skip_first': True, 'sep': ' '}),
        (TEXT.replace(' ', ','), {'sep': ','}),
    ],
)
def test_every_form_gives_the_same_vectors(data, options, tmp_path, caplog):
    with zipfile.ZipFile(tmp_path / 'x.zip', 'w') as archive:
        archive.writestr('x', data)
    for path in (write(tmp_path / 'x', data), tmp_path / 'x.zip'):
        embedding = Embedding.load(path, **options)
        assert (embedding.tokens, embedding.vectors.tolist(), caplog.text) == (TOKENS, VECTORS, '')


def test_tokens_may_hold_spaces(tmp_path, caplog):
    assert Embedding(write(tmp_path / 'x', 'New York 1 2\n. . . 3 4\n')).tokens == ['New York', '. . .']
    assert Embedding(write(tmp_path / 'x', '2 2\na 1 2\nweb 2.0 3 4\n')).tokens == ['a', 'web 2.0']
    assert "end in a number, such as 'web 2.0'" in caplog.text
    with pytest.raises(FormatError, match='every line has more'):
        Embedding(write(tmp_path / 'x', '2 1\na 1.0 2.0\nb 3.0 4.0\n'))


@pytest.mark.parametrize(
    ('data', 'place'),
    [
        (b'2 2\n\xe9\x9b 1 2\nthe 0.5 -1\n', 'x:2'),
        (b'the 0.5 -1\nbad 1 x\n', 'x:2'),
        (b'the 0.5 -1\na 1 2\rb 3 4\r', 'x:2'),
        (binary(tokens=['the', '\udce9']), 'x:3'),
        (binary()[:-1], 'x:3'),
    ],
)
def test_a_faulty_vector_can_be_skipped(data, place, tmp_path, caplog):
    with pytest.raises(FormatError, match=f"{place}: .*on_error='skip'"):
        Embedding(write(tmp_path / 'x', data))
    embedding = Embedding(tmp_path / 'x', on_error='skip')
    assert (embedding.tokens, embedding.vectors.tolist()) == (['the'], VECTORS[:1]) and 'skipped 1' in caplog.text


def test_other_refusals_name_their_remedy(tmp_path):
    for data, remedy in ((f'9 2\n{TEXT}', 'limit=2'), (f'Title\n{TEXT}', 'skip_first'), (b'\xba\x16O/\x0c', '.vec')):
        with pytest.raises(FormatError, match=f'x:1: .*{remedy}'):
            Embedding(write(tmp_path / 'x', data))
    with pytest.raises(FileNotFoundError, match='Download'):
        Embedding.load('glove-6b-100')


def test_vectors_are_found_by_token_and_by_ids(tmp_path):
    embedding = Embedding.load(write(tmp_path / 'x', TEXT), 'été')
    assert (len(embedding), 'the' in embedding, embedding.unk_index) == (2, True, 1)
    assert embedding['the'].tolist() == embedding[0].tolist() == VECTORS[0]
    assert embedding[[1, 0]].tolist() == embedding[torch.tensor([[1, 0]])][0].tolist() == VECTORS[::-1]


def test_numbers_are_not_swallowed_or_made_up(tmp_path):
    assert Embedding(write(tmp_path / 'x', 'route 66 1 2\n' + TEXT), limit=1).tokens == ['route 66']
    with pytest.raises(FormatError, match='x:3: '):
        Embedding(write(tmp_path / 'x', TEXT + 'b 0.3 0.4 c 0.5 0.6\n'))
    with pytest.raises(FormatError, match='out of step'):
        Embedding(write(tmp_path / 'x', binary(b'\n', ['New York', 'a'])), on_error='skip', encoding='latin-1')
