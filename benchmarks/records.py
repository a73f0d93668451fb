"""A classifier's batches from CSV beside `datasets`, and one request beside the bare tokenizer."""

from __future__ import annotations

import csv
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.encoding import MODEL, Plan, collated, inputs_of, plan_of
from benchmarks.epochs import STAGES, Mapped, by_batch, read, timed_epochs
from benchmarks.harness import Run, Side, ewt, side_by_side
from benchmarks.tables import print_ratios
from benchmarks.workload import BUDGET, N_BUCKETS
from bucketdata import CSV, Batch, Dataset, LabelField, TransformerTokenizer

LABELS = ['negative', 'neutral', 'positive']
N_ROWS = 20_000
SENTENCES_PER_ROW = 3
# How many requests are timed, their texts, and the sentences of each text.
REQUESTS = {'one sentence': (1000, 1, 1), '32 rows': (100, 32, SENTENCES_PER_ROW)}


def texts(n_texts: int, n_sentences: int) -> list[str]:
    rng = random.Random(0)
    known = re.findall(r'^# text = (.*)$', Path(ewt()).read_text(encoding='utf-8'), re.MULTILINE)
    return [' '.join(rng.choices(known, k=n_sentences)) for _ in range(n_texts)]


def classifier(tokenizer: TransformerTokenizer) -> CSV:
    return CSV({'text': tokenizer.encoder('text', truncate=True), 'label': LabelField('label', LABELS)})


def built(tokenizer: TransformerTokenizer, path: str, folder: str) -> Dataset:
    return Dataset(classifier(tokenizer), path, cache=True, bin=folder).build(BUDGET, N_BUCKETS)


def ours(path: str) -> Run:
    def make_loader() -> Mapped:
        return Mapped(lambda batch: [*inputs_of(batch[0]), batch[1]], built(tokenizer, path, folder).loader)

    tokenizer = TransformerTokenizer(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        return timed_epochs(make_loader, by_batch)


def peer(path: str, plan: Plan) -> Run:
    import datasets
    from transformers import AutoTokenizer, DataCollatorWithPadding

    def encode(rows: dict[str, Any]) -> Any:
        return {**tokenizer(rows['text'], truncation=True), 'labels': list(map(LABELS.index, rows['label']))}

    def make_loader() -> Mapped:
        table = datasets.load_dataset('csv', data_files=path, cache_dir=folder, split='train', keep_default_na=False)
        table = table.map(encode, batched=True, remove_columns=table.column_names)
        return collated(table, DataCollatorWithPadding(tokenizer), plan)

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        return timed_epochs(make_loader, by_batch)


def timed_requests(serve: Callable[[list[str]], Any]) -> Run:
    """The very first request, and the median of each kind."""
    times: dict[str, list[float]] = {kind: [] for kind in REQUESTS}
    served = []
    for kind, (n_requests, n_texts, n_sentences) in REQUESTS.items():
        asked = texts(n_requests * n_texts, n_sentences)
        for start in range(0, len(asked), n_texts):
            started = time.perf_counter()
            tensors = inputs_of(serve(asked[start : start + n_texts]))
            read(tensors)
            times[kind].append(time.perf_counter() - started)
            served.append(tensors)
    medians = {kind: statistics.median(own) for kind, own in times.items()}
    return {'first request': times['one sentence'][0], **medians, 'check': by_batch(served)}


def our_requests() -> Run:
    transform = classifier(TransformerTokenizer(MODEL))
    transform.eval()
    return timed_requests(lambda asked: Batch.of(transform, asked)[0])


def bare_requests() -> Run:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return timed_requests(partial(tokenizer, truncation=True, padding=True, return_tensors='pt'))


def records(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f'{folder}/train.csv'
        with open(path, 'w', newline='', encoding='utf-8') as file:
            rows = ([text, LABELS[len(text) % 3]] for text in texts(N_ROWS, SENTENCES_PER_ROW))
            csv.writer(file).writerows([['text', 'label'], *rows])
        plan = plan_of(built(TransformerTokenizer(MODEL), path, folder))
        sides = {'bucketdata': Side(ours, path), 'datasets and the collator': Side(peer, path, plan)}
        print_ratios(f'{N_ROWS:,} rows of CSV', side_by_side(sides, repeats), STAGES)
    sides = {'`Batch.of`': Side(our_requests), 'the tokenizer': Side(bare_requests)}
    print_ratios('A request', side_by_side(sides, repeats), ['first request', *REQUESTS])
