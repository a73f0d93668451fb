"""`by_document`, and what a document is through concatenations, copies, columns, splits and saving."""

import json

import pytest

from bucketdata import ChartField, Columns, CoNLL, Dataset, Field, FormatError, JSONLines, LabelField, RawField, Tree
from tests.fields.encoder.test_encoder import letters
from tests.helpers import Child, conll, saved_bytes, with_vocabs, write
from tests.treebanks import TREEBANK, by_oracle, treebank_in, words_of


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / 'x.conllu', TREEBANK)


def tagger(**extra):
    words = Field('words', pad='<pad>', bos='<bos>')
    return CoNLL(FORM=words, UPOS=LabelField('tags'), extra=extra, targets=['UPOS', *extra])


def words_by_document(data):
    return [' '.join(each.words) for each in data.by_document()]


@pytest.mark.parametrize('n_workers', [0, 1])
def test_tokens_lie_end_to_end_and_a_comment_labels_its_document(path, mode, n_workers, chunk_bytes):
    chunk_bytes(100)
    data = Dataset(tagger(**{'# genre': LabelField('genre')}), path, **mode)
    (batch,) = with_vocabs(data.by_document()).build(100, n_workers=n_workers).loader
    assert batch.sentence_lens.tolist() == [[5, 6], [3, 0]] and batch.lens.tolist() == [12, 4]
    assert data.transform.FORM.vocab[batch.fields['words'][0, 4:8]] == ['sleep', '.', 'They', 'eat']
    assert batch.fields['tags'].shape == (2, 11) and batch.fields['genre'].tolist() == [0, 1]


def test_an_encoder_cuts_a_document_into_windows(tmp_path, mode):
    transform = CoNLL(FORM=letters().encoder('pieces', max_pieces=6, stride=1), UPOS=LabelField('tags'))
    documents = Dataset(transform, write(tmp_path / 'x', conll('ab c', 'd ef g')), **mode).by_document()
    ((pieces, tags),) = with_vocabs(documents).build(100).loader
    assert len(pieces['input_ids']) > 1 and pieces.to_words(pieces['input_ids']).tolist() == [[4, 6, 7, 8, 10]]


def test_two_ranks_write_through_the_parent(path, mode, tmp_path):
    data = Dataset(tagger(**{'# genre': LabelField('genre')}), path, **mode)
    documents = with_vocabs(data.by_document())

    def predict(rank):
        documents.build(100, rank=rank, world_size=2)
        with data.writer(tmp_path / 'out', blank=True) as writer:
            for batch in documents.loader:
                batch.tags = [list(map(str, range(n))) for n in batch.sentence_lens.sum(1).tolist()]
                batch.genre = ['x'] * len(batch)
                writer.write(batch)

    assert [Child(predict, rank).result() for rank in (0, 1)] == [None, None]
    written = by_oracle(tmp_path / 'out')
    assert [int(word['upos']) for each in written for word in words_of(each)] == [*range(11), *range(3)]
    assert [each.metadata.get('genre') for each in written] == ['x', None, 'x']


def test_records_that_lack_their_target_get_it(tmp_path, mode):
    records = [{'w': ['a', 'b'], 'd': 'x'}, {'w': ['c'], 'd': 'y'}, {'w': ['d'], 'd': 'x'}]
    transform = JSONLines({'w': RawField('words'), 'd': RawField('document'), 't': RawField('tags')})
    transform.eval()
    data = Dataset(transform, write(tmp_path / 'x.jsonl', '\n'.join(map(json.dumps, records))), **mode)
    for document in data.by_document():
        document.tags = [word.upper() for word in document.words]
    assert [json.loads(line)['t'] for line in saved_bytes(data, tmp_path).splitlines()] == [['A', 'B'], ['C'], ['D']]


def test_what_a_document_cannot_hold_is_refused(path, mode, tmp_path):
    for slots in (
        {'HEAD': Field('x', use_vocab=False, fn=CoNLL.get_arcs)},
        {'DEPS': ChartField('x', fn=CoNLL.get_labels)},
    ):
        with pytest.raises(ValueError, match='heads and charts'):
            Dataset(CoNLL(**slots), path, **mode).by_document()
    documents = Dataset(tagger(**{'# sent_id': LabelField('id')}), path, **mode).by_document()
    with pytest.raises(FormatError, match="x.conllu:1: field 'id' needs one value"):
        with_vocabs(documents)
    with pytest.raises(FormatError, match='x.conllu:22: .*2 values for 3 tokens'):
        documents[1].tags = ['X', 'Y']


@pytest.mark.parametrize(('name', 'count'), [('EWT', 318), ('Czech', 397), ('Hebrew', 7)])
def test_public_treebanks_have_the_oracles_documents(corpora, name, count):
    path = treebank_in(corpora, name)
    expected = []
    for sentence in by_oracle(path):
        expected += [[]] * (not expected or any(key.startswith('newdoc') for key in sentence.metadata))
        expected[-1] = expected[-1] + [word['form'] for word in words_of(sentence)]
    documents = Dataset(CoNLL(FORM=RawField('words')), path).by_document()
    assert list(map(list, documents.words)) == expected and len(expected) == count


def test_a_document_stays_one_through_views_copies_and_concatenations(path, tmp_path, mode):
    transform = CoNLL(FORM=RawField('words'))
    data, other = (Dataset(transform, each, **mode) for each in (path, write(tmp_path / 'y', conll('a', 'b'))))
    expected = [*words_by_document(data), 'a b']
    copies = [Dataset(transform, data.select(chosen)) for chosen in ([0], [1, 2])]
    reopened = Dataset(transform, path).select([1, 2])
    for parts in ([data, other], [*copies, other], [copies[0], reopened, Dataset(transform, other)]):
        joined = Dataset.concat(parts)
        assert words_by_document(joined) == words_by_document(Dataset(transform, joined)) == expected


@pytest.mark.parametrize('ids', [['{0}', '{0}'], ['{0}', '_']], ids=['repeated', 'once'])
def test_a_column_names_the_same_document_in_every_file(tmp_path, mode, ids):
    lines = [f'{ids[0]} a\n', f'{ids[0]} b\n{ids[1]} c\n', f'{ids[1]} d\n']
    text = ''.join(f'{block}\n'.format(name) for name in 'xy' for block in lines)
    transform = Columns({0: RawField('document'), 1: RawField('words')})
    joined = Dataset.concat([Dataset(transform, write(tmp_path / name, text), **mode) for name in 'pq'])
    assert words_by_document(joined) == ['a b c d a b c d'] * 2
    assert sorted(part[0].document for part in joined.split([0.5, 0.5], by_document=True)) == [('x',), ('y',)]


LAYOUTS = {
    'newdoc': '# newdoc id = {0}\n{0}a O\n\n{0}b O\n\n',
    'before': '-DOCSTART- -X-\n\n{0}a O\n\n{0}b O\n\n',
    'after': '{0}a O\n\n{0}b O\n\n-DOCSTART- O\n\n',
    'around': '#begin document ({0}); part 000\n{0}a O\n\n{0}b O\n\n#end document\n',
}


@pytest.mark.parametrize('layout', LAYOUTS)
@pytest.mark.parametrize('chosen', [[2, 3, 6, 7], [5, 0, 1], [1, 3, 4], [1, 0], [3, 2, 1, 0]], ids=str)
def test_a_saved_view_reads_back_with_its_documents(tmp_path, mode, layout, chosen, chunk_bytes):
    chunk_bytes(20)
    text = ''.join(map(LAYOUTS[layout].format, 'pqrs')).replace('\n', '\r\n')
    view = Dataset(Columns({0: RawField('words')}), write(tmp_path / 'x', text), **mode).select(chosen)
    for data in (view, Dataset(view.transform, view)):
        written = saved_bytes(data, tmp_path)
        assert words_by_document(Dataset(view.transform, tmp_path / 'saved')) == words_by_document(view)
        assert written.count(b'#begin') == written.count(b'#end')
        assert data is not view or written.count(b'\n') == written.count(b'\r\n')


def test_a_sentence_without_its_own_id_is_never_silently_put_in_another_document(tmp_path, mode, caplog):
    text = ''.join(f'# newdoc id = {name}\n' + conll(f'{name}1', f'{name}2') for name in 'ab')
    transform = CoNLL(FORM=RawField('words'), extra={'# newdoc id': RawField('document')})
    view = Dataset(transform, write(tmp_path / 'x', text), **mode).select([1, 3])
    view.save(tmp_path / 'out')
    assert list(Dataset(transform, tmp_path / 'out').document) == ['a', 'b'] and not caplog.text
    with pytest.raises(ValueError, match='Use a view'):
        Dataset(transform, view).by_document()
    columns = Columns({0: RawField('document'), 1: RawField('words')})
    Dataset(columns, write(tmp_path / 'y', 'a x\n\nb y\n\n_ z\n'), **mode).select([0, 2]).save(tmp_path / 'out')
    assert '1 document(s) start with a sentence that has no id' in caplog.text


def test_files_become_marked_documents_only_when_they_were_split_as_such(tmp_path, caplog):
    data = Dataset(CoNLL(FORM=RawField('words')), [write(tmp_path / name, conll(name, 'x')) for name in 'abc'])
    assert b'newdoc' not in saved_bytes(data.select(range(6)), tmp_path)
    part = data.split([2 / 3, 1 / 3], by_document=True)[0]
    part.save(tmp_path / 'out')
    assert words_by_document(Dataset(data.transform, tmp_path / 'out')) == words_by_document(part) and not caplog.text
    trees = Dataset(Tree(), [write(tmp_path / name, '(S (X a))\n') for name in 'abc'])
    trees.split([2 / 3, 1 / 3], by_document=True)[0].save(tmp_path / 'out')
    assert 'cannot show where documents start, so the 2' in caplog.text


def test_numbers_that_two_datasets_share_are_one_document_and_are_reported(caplog):
    transform = JSONLines({'w': RawField('words'), 'd': RawField('document')})
    parts = [Dataset(transform, [{'w': [word], 'd': 0}]) for word in 'ab']
    assert words_by_document(Dataset.concat(parts)) == ['a b'] and 'both have a document 0' in caplog.text
