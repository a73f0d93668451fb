"""Programs on treebanks that a release ran, and what they gave."""

from bucketdata import ChartField, CoNLL, Dataset, RawField, Tree
from tests.helpers import conll, saved_bytes, write


def test_the_first_release_gave_a_starred_label_back(tmp_path):
    path = write(tmp_path / 'x.mrg', '(TOP (S (NP* (DT The) (JJ old) (NN owl)) (VP (VBD left))))\n')
    (sentence,) = Dataset(Tree(TREE=RawField('trees'), CHART=ChartField('charts')), path)
    spans = [(i, j, label) for i, row in enumerate(sentence.charts) for j, label in enumerate(row) if label]
    assert Tree.build(sentence.trees, spans) == sentence.trees


def test_the_second_release_removed_supars_added_nodes():
    tree = Tree.build(['a', 'b', 'c'], [(0, 3, 'S'), (0, 2, 'S*')])
    assert [child.label() for child in tree[0]] == ['_'] * 3


def test_a_subclass_sets_its_own_slots_after_those_of_conll(tmp_path):
    class WithNotes(CoNLL):
        fields = [*CoNLL.fields, 'NOTE']

        def __init__(self):
            super().__init__(FORM=RawField('words'))
            self.NOTE = None

    assert Dataset(WithNotes(), write(tmp_path / 'x', conll('a b'))).words == [('a', 'b')]


def test_tokenized_text_is_ten_bare_columns_in_any_file_but_conllu(tmp_path):
    data = Dataset(CoNLL(), write(tmp_path / 'x.txt', 'a,b\n'), tokenizer=list)
    assert saved_bytes(data, tmp_path, 'out.conllx').decode() == CoNLL.toconll(['a', ',', 'b']) + '\n' == f'{data[0]}\n'
    assert len(data[0].values) == 10
