"""Random sequences of what users do, against a plain model of edits and predictions. docs/edits.md has its rules."""

import random
from dataclasses import dataclass, field

import pytest

from bucketdata import (
    Columns,
    Dataset,
    Field,
    Filter,
    Mixture,
    Pipeline,
    RawField,
    Sentence,
    SentenceOp,
    StateError,
    Transform,
    Vocab,
)
from tests.helpers import write

NAMES = ('words', 'tags', 'notes')
TOKENS = 'abcdef'
N_ROWS = 8
N_STEPS = 60


class Triple(Sentence):
    def __init__(self, transform, block, index):
        super().__init__(transform, index)
        self.values = [list(column) for column in zip(*map(str.split, block.split('\n')), strict=True)]

    def __repr__(self):
        return ''.join('\t'.join(cells) + '\n' for cells in zip(*self.values, strict=True))


class Triples(Transform):
    """A user's own reader of the files that `Columns` reads."""

    fields = ['WORDS', 'TAGS', 'NOTES']
    src = property(lambda self: (self.WORDS, self.NOTES))
    tgt = property(lambda self: (self.TAGS,))

    def __init__(self, columns):
        super().__init__()
        self.WORDS, self.TAGS, self.NOTES = columns.values()

    def load(self, data, **kwargs):
        with open(data, encoding='utf-8') as file:
            blocks = file.read().strip().split('\n\n')
        return (Triple(self, block, index) for index, block in enumerate(blocks))


@dataclass
class Model:
    """A cell is a file's number, a row and a field's name."""

    source: dict
    is_cached: bool
    edits: dict = field(default_factory=dict)
    predictions: dict = field(default_factory=dict)
    # The cells whose predictions a cached dataset left to their batches.
    on_batches: set = field(default_factory=set)

    def edit(self, cell, value):
        self.edits[cell] = tuple(value)
        self.predictions.pop(cell, None)
        self.on_batches.discard(cell)

    def predict(self, cell, value):
        if self.is_cached:
            self.on_batches.add(cell)
        else:
            self.predictions[cell] = tuple(value)

    def promote(self, rows, names):
        """Returns whether there was any prediction to turn into an edit."""
        cells = [cell for cell in self.predictions if cell[:2] in rows and cell[2] in names]
        for cell in cells:
            self.edit(cell, self.predictions[cell])
        return bool(cells)

    def served(self, rows):
        return {(*row, name): self.edits.get((*row, name), self.source[(*row, name)]) for row in rows for name in NAMES}

    def shown(self, rows):
        return {cell: self.predictions.get(cell, value) for cell, value in self.served(rows).items()}


@dataclass
class View:
    data: Dataset
    rows: list
    is_built: bool = False
    pipeline: Pipeline | None = None


def text_of(rows, cells):
    blocks = (zip(*(cells[(*row, name)] for name in NAMES), strict=True) for row in rows)
    return ''.join(''.join('\t'.join(line) + '\n' for line in block) + '\n' for block in blocks)


class Player:
    def __init__(self, seed, kind, mode, folder, caplog):
        self.rng = random.Random(seed)
        self.folder = folder
        self.caplog = caplog
        self.fields = {'words': Field('words'), 'tags': Field('tags'), 'notes': RawField('notes')}
        self.vocab = self.fields['words'].vocab = self.fields['tags'].vocab = Vocab(dict.fromkeys(TOKENS, 1))
        self.transform = kind(dict(enumerate(self.fields.values())))
        lengths = {(file, row): self.rng.randint(1, 3) for file in range(2) for row in range(N_ROWS)}
        source = {(*row, name): tuple(self.rng.choices(TOKENS, k=n)) for row, n in lengths.items() for name in NAMES}
        self.model = Model(source, bool(mode.get('cache')))
        self.views = []
        for file in range(2):
            rows = [(file, row) for row in range(N_ROWS)]
            self.views.append(
                View(Dataset(self.transform, write(folder / f'{file}', text_of(rows, source)), **mode), rows)
            )
        # Earlier loaders, each with its rows and what it was built from. Sentences that a dataset gave out.
        self.loaders = []
        self.held = []

    def play(self):
        moves = [name for name in vars(Player) if name.startswith('do_')]
        for _ in range(N_STEPS):
            move = self.rng.choice(moves)
            print(move)
            self.caplog.clear()
            getattr(self, move)(self.rng.choice(self.views))
            view = self.rng.choice(self.views)
            shown = self.model.shown(view.rows)
            for name in NAMES:
                assert list(map(tuple, getattr(view.data, name))) == [shown[(*row, name)] for row in view.rows]

    def value_for(self, row):
        return self.rng.choices(TOKENS, k=len(self.model.source[(*row, 'words')]))

    def check_batch(self, batch, rows, cells):
        for number, (index, length) in enumerate(zip(batch.indices.tolist(), batch.lens.tolist(), strict=True)):
            for name in NAMES:
                value = batch.fields[name][number]
                found = value if name == 'notes' else self.vocab[value[:length]]
                assert tuple(found) == cells[(*rows[index], name)]

    def check_promotion(self, rows, names):
        assert self.model.promote(rows, names) == ('turns them into edits' in self.caplog.text)

    def predict(self, view, batch):
        """Assigns to a batch in one of the ways that there are, and returns the cells."""
        name = self.rng.choice(NAMES)
        rows = [view.rows[index] for index in batch.indices.tolist()]
        values = {row: self.value_for(row) for row in rows}
        if self.rng.random() < 0.5:
            assert len(batch.sentences) == len(rows)
            if self.rng.random() < 0.5:
                assert view.data[int(batch.indices[0])].index == rows[0][1]
            setattr(batch, name, [list(values[row]) for row in rows])
        else:
            for sentence, row in zip(batch.sentences, rows, strict=True):
                setattr(sentence, name, list(values[row]))
        assert [getattr(sentence, name) for sentence in batch.to('cpu').sentences] == [values[row] for row in rows]
        for row in rows:
            self.model.predict((*row, name), values[row])
        return {(*row, name): tuple(values[row]) for row in rows}

    def do_edit(self, view):
        position = self.rng.randrange(len(view.rows))
        sentence = view.data[position]
        self.held.append((sentence, view.rows[position]))
        self.do_edit_a_held_sentence(view, -1)

    def do_edit_a_held_sentence(self, view, choice=None):
        if self.held:
            sentence, row = self.held[self.rng.randrange(len(self.held)) if choice is None else choice]
            name = self.rng.choice(NAMES)
            value = self.value_for(row)
            setattr(sentence, name, list(value))
            self.model.edit((*row, name), value)

    def do_edit_in_place(self, view):
        position = self.rng.randrange(len(view.rows))
        cell = *view.rows[position], self.rng.choice(['words', 'tags'])
        value = getattr(view.data[position], cell[2])
        if isinstance(value, list):
            value[0] = self.rng.choice([token for token in TOKENS if token != value[0]])
            (self.model.predict if cell in self.model.predictions else self.model.edit)(cell, value)

    def do_build(self, view):
        view.data.build(self.rng.choice([4, 99]), shuffle=True, seed=self.rng.randrange(9), even=False)
        view.is_built = True
        self.check_promotion(view.rows, NAMES)
        self.loaders.append((view.data.loader, view.rows, self.model.served(view.rows)))

    def do_build_a_mixture(self, view):
        other = self.rng.choice(self.views)
        rows = view.rows + other.rows
        loader = Mixture({'a': view.data, 'b': other.data}).build(9).loader
        self.check_promotion(rows, NAMES)
        self.loaders.append((loader, rows, self.model.served(rows)))

    def do_build_a_vocabulary(self, view):
        counted = Field('tags').build(view.data, min_freq=3)
        self.check_promotion(view.rows, ['tags'])
        served = self.model.served(view.rows)
        tokens = [token for row in view.rows for token in served[(*row, 'tags')]]
        assert list(counted.vocab) == [token for token in TOKENS if tokens.count(token) >= 3]

    def do_copy(self, view):
        copy = Dataset(self.transform, view.data)
        has_predictions = any(cell[:2] in view.rows for cell in self.model.predictions)
        assert has_predictions == ('turns into edits' in self.caplog.text)
        for batch in copy.build(9).loader:
            self.check_batch(batch, view.rows, self.model.shown(view.rows))
        copy[0].tags = self.value_for(view.rows[0])

    def do_split(self, view):
        if len(view.rows) > 3:
            seed = self.rng.randrange(9)
            numbers = Dataset(Columns({0: RawField('n')}), [[str(n)] for n in range(len(view.rows))])
            for part, own in zip(
                view.data.split([0.5, 0.5], seed=seed), numbers.split([0.5, 0.5], seed=seed), strict=True
            ):
                self.views.append(View(part, [view.rows[sentence.index] for sentence in own]))

    def do_concat(self, view):
        other = self.rng.choice(self.views)
        if len(view.rows + other.rows) < 3 * N_ROWS:
            self.views.append(View(Dataset.concat([view.data, other.data]), view.rows + other.rows))

    def do_an_earlier_loaders_epoch(self, view):
        for loader, rows, cells in self.rng.sample(self.loaders, min(len(self.loaders), 2)):
            for batch in loader:
                self.check_batch(batch, rows, cells)

    def do_a_pipelines_epoch(self, view):
        if view.pipeline is None or self.rng.random() < 0.3:
            ops = [SentenceOp(lambda sentence: setattr(sentence, 'tags', sentence.tags)), Filter(self.check_filtered)]
            view.pipeline = Pipeline(view.data, batch_size=6, ops=self.rng.choice([[], ops]))
        served = self.model.served(view.rows)
        self.filterable = {tuple(served[(*row, name)] for name in NAMES) for row in view.rows}
        with view.pipeline('train', epoch=self.rng.randint(1, 5)) as loader:
            for batch in loader:
                self.check_batch(batch, view.rows, served)
                if self.rng.random() < 0.3:
                    self.predict(view, batch)

    def check_filtered(self, sentence):
        assert tuple(tuple(getattr(sentence, name)) for name in NAMES) in self.filterable
        return True

    def do_predict(self, view):
        if view.is_built:
            for batch in view.data.loader:
                self.predict(view, batch)
                if self.rng.random() < 0.3:
                    self.do_edit(view)
                    self.held.pop()  # A later batch may borrow it again.
                if self.rng.random() < 0.3:
                    break

    def do_save(self, view):
        if any(cell[:2] in view.rows for cell in self.model.on_batches):
            with pytest.raises(StateError, match='writer'):
                view.data.save(self.folder / 'out')
        else:
            view.data.save(self.folder / 'out')
            assert (self.folder / 'out').read_text() == text_of(view.rows, self.model.shown(view.rows))

    def do_write(self, view):
        """Several passes, each with some batches left out, and edits in between."""
        if not view.is_built:
            return
        written = {}
        with view.data.writer(self.folder / 'out') as writer:
            for _ in range(self.rng.randint(1, 2)):
                for number, batch in enumerate(view.data.loader):
                    cells = self.predict(view, batch)
                    if not number or self.rng.random() < 0.7:
                        writer.write(batch)
                        rows = [view.rows[index] for index in batch.indices.tolist()]
                        written |= {cell: v for cell, v in self.model.predictions.items() if cell[:2] in rows} | cells
                self.do_edit(view)
        assert (self.folder / 'out').read_text() == text_of(view.rows, self.model.shown(view.rows) | written)


@pytest.mark.parametrize('seed', range(12))
@pytest.mark.parametrize('kind', [Columns, Triples])
@pytest.mark.parametrize('options', [{}, {'cache': True}, {'binarize': True}], ids=['memory', 'cached', 'binarized'])
def test_any_sequence_of_calls_keeps_to_the_rules(seed, kind, options, tmp_path, caplog):
    Player(seed, kind, options, tmp_path, caplog).play()
