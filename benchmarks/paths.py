"""The ways to a batch other than the reference workload's, each beside the fastest peer that does the same job."""

from __future__ import annotations

import hashlib
import importlib
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import bucketdata
from benchmarks.harness import ewt, median, print_table, seconds, side_by_side, spread
from benchmarks.peers import SortedBatches, read_columns
from benchmarks.speed import OURS, SUPAR, gum_trees
from benchmarks.workload import SPECIALS, cold_and_epoch, drain, reference_dataset

CHARTS = {
    'get_labels': ('PHEAD', {}),
    'get_edges': ('PHEAD', {'use_vocab': False}),
    'get_sibs': ('HEAD', {'use_vocab': False, 'bos': '<bos>'}),
}


def built(dataset: Any) -> Any:
    for field in dataset.transform.flattened_fields:
        if getattr(field, 'use_vocab', False):
            field.build(dataset)
    return dataset.build(5000, 32, True).loader


def words_of(library_name: str, as_file: bool) -> dict[str, Any]:
    """From a file with a sentence to a line, or from lists of tokens."""

    def source() -> Any:
        if not as_file:
            return sentences
        # SuPar 1.1.4 reads no plain text, so its users split the lines themselves.
        return str(path) if library_name == OURS else list(map(str.split, path.read_text('utf-8').splitlines()))

    library, sentences = importlib.import_module(library_name), read_columns(ewt())['form']
    # SuPar would split these words, or take them for a comment.
    sentences = [[''.join(word.split()) for word in words] for words in sentences]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, 'ewt.txt')
        path.write_text(''.join(' '.join(words) + '\n' for words in sentences), encoding='utf-8')
        transform = library.CoNLL(FORM=library.Field('words', **SPECIALS, lower=True))
        return cold_and_epoch(lambda: built(library.Dataset(transform, source())), 1)


def json_lines(is_ours: bool) -> dict[str, Any]:
    def ours() -> Any:
        fields = {name: bucketdata.Field(name, pad='<pad>') for name in ('form', 'upos')}
        return built(bucketdata.Dataset(bucketdata.JSONLines(fields), path))

    def peer() -> Any:
        def collate(rows: list[dict[str, Any]]) -> list[torch.Tensor]:
            return [torch.nn.utils.rnn.pad_sequence([torch.tensor(row[n]) for row in rows], True) for n in columns]

        table = datasets.Dataset.from_json(str(path), cache_dir=folder)
        tokens = {name: sorted(table.data[name].combine_chunks().flatten().unique().to_pylist()) for name in columns}
        ids = {name: {token: number for number, token in enumerate(tokens[name], 1)} for name in columns}
        table = table.map(lambda rows: {n: [[ids[n][t] for t in row] for row in rows[n]] for n in ids}, batched=True)
        lengths = table.data['form'].combine_chunks().value_lengths().to_pylist()
        return torch.utils.data.DataLoader(table, batch_sampler=SortedBatches(lengths, 5000), collate_fn=collate)

    if not is_ours:
        datasets = importlib.import_module('datasets')
        datasets.disable_progress_bars()
    columns = {name: cells for name, cells in read_columns(ewt()).items() if name in ('form', 'upos')}
    with tempfile.TemporaryDirectory() as folder:
        path, records = Path(folder, 'ewt.jsonl'), zip(*columns.values(), strict=True)
        path.write_text(''.join(json.dumps(dict(zip(columns, each, strict=True))) + '\n' for each in records))
        return cold_and_epoch(ours if is_ours else peer, 1)


def writing(is_ours: bool) -> dict[str, Any]:
    """Every word gets another tag. Both sides have read the file and made the new tags before they are timed."""
    with tempfile.TemporaryDirectory() as folder:
        tags, out = [[tag.lower() for tag in tags] for tags in read_columns(ewt())['upos']], Path(folder, 'out.conllu')
        if is_ours:
            dataset = reference_dataset(bucketdata, ewt(), cache=True, bin=folder).build(5000, 32)
            batches, started = list(dataset.loader), time.perf_counter()
            with dataset.writer(out) as writer:
                for batch in batches:
                    batch.tags = [tags[index] for index in batch.indices.tolist()]
                    writer.write(batch)
        else:
            sentences = importlib.import_module('conllu').parse(Path(ewt()).read_text(encoding='utf-8'))
            started = time.perf_counter()
            for sentence, own in zip(sentences, tags, strict=True):
                for token, tag in zip((each for each in sentence if type(each['id']) is int), own, strict=True):
                    token['upos'] = tag
            out.write_text(''.join(sentence.serialize() for sentence in sentences), encoding='utf-8')
        took = time.perf_counter() - started
        return {'cold': took, 'ids': hashlib.sha256(json.dumps(read_columns(str(out))).encode()).hexdigest()}


def charts(library_name: str, function: str) -> dict[str, Any]:
    library, (slot, options) = importlib.import_module(library_name), CHARTS[function]
    lines = Path(ewt()).read_text(encoding='utf-8').split('\n')
    with tempfile.TemporaryDirectory() as folder:
        # SuPar cannot read an edge from an empty node.
        rows = [line.split('\t') for line in lines]
        for row in (row for row in rows if len(row) == 10):
            row[8] = '|'.join(edge for edge in row[8].split('|') if '.' not in edge.partition(':')[0]) or '_'
        (path := Path(folder, 'ewt.conllu')).write_text('\n'.join(map('\t'.join, rows)), encoding='utf-8')
        chart = library.ChartField('chart', fn=getattr(library.CoNLL, function), **options)
        transform = library.CoNLL(FORM=library.Field('words', **SPECIALS), **{slot: chart})
        return {'cold': seconds(lambda: next(iter(built(library.Dataset(transform, str(path))))))}


def bound_trees(cache: bool) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        fields = bucketdata.Field('words', **SPECIALS), None, bucketdata.RawField('trees'), bucketdata.ChartField('c')
        options = {'cache': True, 'bin': folder} if cache else {}
        loader = built(bucketdata.Dataset(bucketdata.Tree(*fields), gum_trees(folder), **options))
        return {'cold': seconds(lambda: drain(loader), 5)}


class Pair(bucketdata.Sentence):
    def __init__(self, transform: Pairs, line: str, index: int) -> None:
        super().__init__(transform, index)
        self.values = [side.split() for side in line.split('\t')]


class Pairs(bucketdata.Transform):
    """A user's own reader, of words and their tags with a tab between them."""

    fields = ['WORDS', 'TAGS']

    def __init__(self) -> None:
        super().__init__()
        self.WORDS, self.TAGS = bucketdata.Field('words', **SPECIALS), bucketdata.Field('tags', **SPECIALS)

    @property
    def src(self) -> tuple[Any, ...]:
        return (self.WORDS,)

    @property
    def tgt(self) -> tuple[Any, ...]:
        return (self.TAGS,)

    def load(self, data: str, **kwargs: Any) -> Iterator[Pair]:
        with open(data, encoding='utf-8') as file:
            yield from (Pair(self, line, index) for index, line in enumerate(file))


def own_transform(cache: bool) -> dict[str, Any]:
    columns = read_columns(ewt())
    with tempfile.TemporaryDirectory() as folder:
        pairs, path = zip(columns['form'], columns['upos'], strict=True), Path(folder, 'ewt.tsv')
        path.write_text(''.join(f'{" ".join(words)}\t{" ".join(tags)}\n' for words, tags in pairs), encoding='utf-8')
        return cold_and_epoch(lambda: built(bucketdata.Dataset(Pairs(), str(path), cache=cache)), 1)


# Ours, the peer's name, and the peer.
PATHS = {
    'Plain text, cold': ((words_of, OURS, True), 'SuPar 1.1.4', (words_of, SUPAR, True)),
    'Token lists, cold': ((words_of, OURS, False), 'SuPar 1.1.4', (words_of, SUPAR, False)),
    'JSON Lines, cold': ((json_lines, True), 'datasets', (json_lines, False)),
    'Assigning a column and writing it, cached': ((writing, True), 'conllu', (writing, False)),
    **{f'{name} charts, cold': ((charts, OURS, name), 'SuPar 1.1.4', (charts, SUPAR, name)) for name in CHARTS},
    "An epoch of GUM's trees with TREE bound, cached": ((bound_trees, True), 'in memory', (bound_trees, False)),
    'A custom Transform, cold, writing its cache': ((own_transform, True), 'in memory', (own_transform, False)),
}


def paths(repeats: int) -> None:
    rows = []
    for name, (ours, peer_name, peer) in PATHS.items():
        own, theirs = side_by_side({'bucketdata': ours, peer_name: peer}, repeats).values()
        ratio = median(theirs, 'cold') / median(own, 'cold')
        rows.append([name, spread(own, 'cold', 1e3), peer_name, spread(theirs, 'cold', 1e3), f'{ratio:.3g}'])
    print_table('Other paths', ['', 'ours, ms', 'peer', 'peer, ms', '× ours'], rows)
