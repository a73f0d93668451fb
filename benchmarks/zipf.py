"""Generates treebanks of any size whose vocabulary keeps growing, as that of real text does."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# Word r has a frequency proportional to (r + SHIFT) ** -EXPONENT, with no last word.
EXPONENT, SHIFT = 1.4, 10
TAGS = pa.array(
    [
        'NOUN',
        'PUNCT',
        'VERB',
        'PRON',
        'ADP',
        'DET',
        'ADJ',
        'AUX',
        'PROPN',
        'ADV',
        'CCONJ',
        'PART',
        'NUM',
        'SCONJ',
        'X',
        'INTJ',
        'SYM',
    ]
)
FEATURES = pa.array(['_', 'Number=Sing', 'Number=Plur', 'Mood=Ind|Tense=Past|VerbForm=Fin', 'Case=Nom|Person=3'])
RELATIONS = pa.array([f'rel{number}' for number in range(50)])
SYLLABLES = pa.array(['', *(consonant + vowel for consonant in 'bdfgklmnprstvz' for vowel in 'aeiou')])


def spell(ranks: np.ndarray) -> pa.Array:
    """Rarer words are longer."""
    digits = []
    while ranks.any():
        digits.append(SYLLABLES.take((ranks > 0) * ((ranks - 1) % (len(SYLLABLES) - 1) + 1)))
        ranks = np.maximum(ranks - 1, 0) // (len(SYLLABLES) - 1)
    return pc.binary_join_element_wise(*digits, '')


def write_treebank(path: Path, n_words: int) -> None:
    random = np.random.default_rng(0)
    with open(path, 'wb') as file:
        while n_words > 0:
            lengths = np.ceil(random.gamma(1.7, 9.5, 10_000)).astype(np.int64)
            lengths = lengths[: np.searchsorted(lengths.cumsum(), n_words) + 1]
            count, ends = int(lengths.sum()), lengths.cumsum()
            ids, totals = np.arange(count) - np.repeat(ends - lengths, lengths) + 1, np.repeat(lengths, lengths)
            ranks = (1 + SHIFT * random.pareto(EXPONENT - 1, count).clip(max=1e15)).astype(np.int64)
            lemmas = spell(ranks)
            forms = pc.if_else(ids == 1, pc.utf8_capitalize(lemmas), lemmas)
            heads = pa.array((ids + random.integers(-4, 5, count)).clip(0, totals)).cast(pa.string())
            tags, relations = TAGS.take(ranks % len(TAGS)), RELATIONS.take(random.zipf(1.5, count) % len(RELATIONS))
            cells = [pa.array(ids).cast(pa.string()), forms, lemmas, tags, tags, FEATURES.take(ranks % len(FEATURES))]
            cells += [heads, relations, pc.binary_join_element_wise(heads, relations, ':')]
            lines = pc.binary_join_element_wise(*cells, pc.if_else(ids == totals, '_\n\n', '_\n'), '\t')
            file.write(lines.buffers()[2][: np.frombuffer(lines.buffers()[1], np.int32)[count]])
            n_words -= count
