"""A prediction is written alike, whatever holds it."""

from enum import Enum, IntEnum

import numpy as np
import pytest
import torch

from bucketdata import CoNLL, Dataset, Field, FormatError
from tests.helpers import conll, with_vocabs, write


class Tag(str, Enum):
    X = 'X'
    Y = 'Y'


class Head(IntEnum):
    ROOT = 0
    SECOND = 2


@pytest.fixture
def data(tmp_path, mode):
    heads = Field('heads', use_vocab=False, fn=CoNLL.get_arcs)
    transform = CoNLL(FORM=Field('words'), UPOS=Field('tags', pad='<pad>'), HEAD=heads)
    return with_vocabs(Dataset(transform, write(tmp_path / 'a.conllu', conll('a b', 'c d')), **mode)).build(2)


def written(data, path, *passes):
    with data.writer(path) as writer:
        for assign in passes:
            for batch in data.loader:
                assign(batch)
                writer.write(batch)
    rows = [line.split('\t') for line in path.read_text().splitlines() if line]
    return ''.join(row[3] + row[6] for row in rows)


@pytest.mark.parametrize('buffer', [torch.zeros(1, 2, dtype=torch.long), np.zeros((1, 2), int)], ids=['torch', 'numpy'])
def test_a_buffer_may_be_filled_anew(data, tmp_path, buffer):
    def heads(batch):
        buffer[0, 0], buffer[0, 1] = (0, 1) if batch.indices.item() else (2, 0)
        batch.heads = buffer

    assert written(data, tmp_path / 'out', heads, lambda batch: setattr(batch, 'tags', [['Y', 'Y']])) == 'Y2Y0Y0Y1'


def test_members_of_an_enum_are_written_as_their_values(data, tmp_path):
    def assign(batch):
        batch.tags = [[Tag.X, Tag.Y]]
        batch.heads = [[Head.SECOND, Head.ROOT]]

    assert written(data, tmp_path / 'out', assign) == 'X2Y0X2Y0'


def test_ids_and_specials_are_noticed_in_any_container(data, tmp_path, caplog):
    for ids in (range(2), np.array([1, 1], object)):
        with pytest.raises(FormatError, match='was assigned numbers'):
            next(iter(data.loader)).tags = [ids]
    written(data, tmp_path / 'out', lambda batch: setattr(batch, 'tags', [np.array(['X', '<pad>'])]))
    assert "starting with '<pad>' at" in caplog.text and 'a.conllu:2' in caplog.text
