"""Writing predictions for EWT train, with bucketdata and with `conllu`."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from typing import Any

import bucketdata
from benchmarks.harness import Run, digest, ewt
from benchmarks.peers import read_columns
from benchmarks.workload import BUDGET, N_BUCKETS, cache_in, reference_dataset

FIELD_NAMES = {'upos': 'tags', 'head': 'arcs', 'deprel': 'rels'}
# For each column, each sentence's values.
Predictions = dict[str, list[list[Any]]]


def predicted(columns: list[str]) -> Predictions:
    """Each label becomes the next of its vocabulary, and each word's head is the word before it."""
    gold = read_columns(ewt())
    predictions = {}
    for column in columns:
        if column == 'head':
            predictions[column] = [list(range(len(cell))) for cell in gold[column]]
        else:
            labels = sorted({label for cell in gold[column] for label in cell})
            following = dict(zip(labels, labels[1:] + labels[:1], strict=True))
            predictions[column] = [[following[label] for label in cell] for cell in gold[column]]
    return predictions


def checked(path: Path, predictions: Predictions) -> str:
    written = read_columns(str(path))
    for column, cells in predictions.items():
        if written[column] != [list(map(str, cell)) for cell in cells]:
            raise SystemExit(f'The written {column} column is not what was predicted.')
    return digest([path.read_bytes()])


def with_writer(columns: list[str], is_cached: bool) -> Run:
    """From a built dataset to the finished file: the pass over the loader, assigning, and writing."""
    predictions = predicted(columns)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, 'predicted.conllu')
        dataset = reference_dataset(bucketdata, ewt(), **cache_in(folder if is_cached else None))
        dataset.build(BUDGET, N_BUCKETS)
        started = time.perf_counter()
        with dataset.writer(path) as writer:
            for batch in dataset.loader:
                indices = batch.indices.tolist()
                for column, cells in predictions.items():
                    setattr(batch, FIELD_NAMES[column], [cells[index] for index in indices])
                writer.write(batch)
        return {'writing': time.perf_counter() - started, 'check': checked(path, predictions)}


def with_conllu(columns: list[str]) -> Run:
    """From parsed sentences to the finished file."""
    import conllu

    predictions = predicted(columns)
    # MISC stays text, since `conllu` would cut a value that holds `=`.
    as_text = {'misc': lambda cells, position: cells[position]}
    sentences = conllu.parse(Path(ewt()).read_text(encoding='utf-8'), field_parsers=as_text)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, 'predicted.conllu')
        started = time.perf_counter()
        for column, cells in predictions.items():
            for sentence, cell in zip(sentences, cells, strict=True):
                words = (token for token in sentence if type(token['id']) is int)
                for word, value in zip(words, cell, strict=True):
                    word[column] = value
        path.write_text(''.join(sentence.serialize() for sentence in sentences), encoding='utf-8')
        return {'writing': time.perf_counter() - started, 'check': checked(path, predictions)}
