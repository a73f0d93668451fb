"""A classifier's batches from CSV beside `datasets`, one request beside the bare tokenizer, and answers on XQuAD."""

from __future__ import annotations

import csv
import hashlib
import json
import random
import re
import statistics
import string
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import corpus, ewt, in_fresh_process, print_ratios, print_table, seconds, side_by_side, spread
from bucketdata import CSV, AnswerField, Batch, Dataset, JSONLines, LabelField, TransformerTokenizer

MODEL = 'google-bert/bert-base-cased'
READER = 'distilbert/distilbert-base-cased-distilled-squad'
LABELS = ['negative', 'neutral', 'positive']
INPUTS = ('input_ids', 'token_type_ids', 'attention_mask')
N_ROWS = 100_000
Batches = Callable[[], Iterable[Any]]


def sentences() -> list[str]:
    return re.findall(r'^# text = (.*)$', Path(ewt()).read_text(encoding='utf-8'), re.MULTILINE)


def texts(n_texts: int, n_sentences: int) -> list[str]:
    rng = random.Random(0)
    known = sentences()
    return [' '.join(rng.choices(known, k=n_sentences)) for _ in range(n_texts)]


def classifier(tokenizer: TransformerTokenizer) -> CSV:
    return CSV({'text': tokenizer.encoder('text', truncate=True), 'label': LabelField('label', LABELS)})


def built(tokenizer: TransformerTokenizer, path: str, folder: str) -> Dataset:
    return Dataset(classifier(tokenizer), path, cache=True, bin=folder).build(5000, 32)


def measured(prepare: Callable[[str], Batches]) -> dict[str, Any]:
    def epoch() -> None:
        digest = hashlib.sha256()
        for batch in batches():
            for name in (*INPUTS, 'labels'):
                digest.update(batch[name].numpy().astype('int32').tobytes())
        digests.add(digest.hexdigest())

    digests: set[str] = set()
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        batches = prepare(folder)
        next(iter(batches()))
        first = time.perf_counter() - started
        result = {'first batch': first, 'epoch': seconds(epoch, 3)}
    (result['ids'],) = digests
    return result


def ours(path: str) -> dict[str, Any]:
    def prepare(folder: str) -> Batches:
        loader = built(tokenizer, path, folder).loader
        return lambda: ({**pieces, 'labels': labels} for pieces, labels in loader)

    tokenizer = TransformerTokenizer(MODEL)
    return measured(prepare)


def peer(path: str, plan_path: str) -> dict[str, Any]:
    """It is given our batches' rows for nothing."""
    import datasets
    from transformers import AutoTokenizer, DataCollatorWithPadding

    def encode(rows: dict[str, Any]) -> Any:
        return {**tokenizer(rows['text'], truncation=True), 'labels': list(map(LABELS.index, rows['label']))}

    def prepare(folder: str) -> Batches:
        table = datasets.load_dataset('csv', data_files=path, cache_dir=folder, split='train', keep_default_na=False)
        table = table.map(encode, batched=True, remove_columns=table.column_names)
        return lambda: (collate(table.__getitems__(rows)) for rows in plan)

    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    collate = DataCollatorWithPadding(tokenizer)
    plan = json.loads(Path(plan_path).read_text())
    return measured(prepare)


def requests(n_texts: int, n_sentences: int) -> dict[str, Any]:
    """The two take turns on the same requests."""
    from transformers import AutoTokenizer

    bare = AutoTokenizer.from_pretrained(MODEL)
    transform = classifier(TransformerTokenizer(MODEL))
    transform.eval()
    known = texts(3200, n_sentences)
    asked = [known[start : start + n_texts] for start in range(0, len(known), n_texts)]
    serve = {
        'bare': lambda each: bare(each, truncation=True, padding=True, return_tensors='pt'),
        'ours': lambda each: Batch.of(transform, each)[0],
    }
    times: dict[str, list[float]] = {name: [] for name in serve}
    size = len(asked) // 10
    for start in range(0, len(asked), size):
        results = {}
        for name, function in serve.items():
            started = time.perf_counter()
            results[name] = list(map(function, asked[start : start + size]))
            times[name].append((time.perf_counter() - started) / size)
        for first, second in zip(*results.values(), strict=True):
            if not all(torch.equal(first[name], second[name]) for name in INPUTS):
                raise SystemExit('Batch.of and the tokenizer give different tensors.')
    ratio = statistics.median(own / theirs for own, theirs in zip(times['ours'], times['bare'], strict=True))
    return {name: statistics.median(own) for name, own in times.items()} | {'ratio': ratio}


def records(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f'{folder}/train.csv'
        with open(path, 'w', newline='', encoding='utf-8') as file:
            rows = ([text, LABELS[len(text) % 3]] for text in texts(N_ROWS, 3))
            csv.writer(file).writerows([['text', 'label'], *rows])
        plan = built(TransformerTokenizer(MODEL), path, folder).loader.batch_sampler
        Path(folder, 'plan.json').write_text(json.dumps(list(map(list, plan))))
        cases = {'bucketdata': (ours, path), 'datasets and the collator': (peer, path, f'{folder}/plan.json')}
        print_ratios(f'{N_ROWS:,} rows of CSV', side_by_side(cases, repeats), ['first batch', 'epoch'])
    table = []
    for name, size in {'one sentence': (1, 1), 'one row': (1, 3), '32 rows': (32, 3)}.items():
        runs = [in_fresh_process(requests, *size) for _ in range(repeats)]
        table.append([name, spread(runs, 'bare', 1e6), spread(runs, 'ours', 1e6), spread(runs, 'ratio')])
    print_table('A request', ['', 'the tokenizer, µs', 'Batch.of, µs', 'ratio'], table)


def normalized(answer: str) -> list[str]:
    """As SQuAD's scorer compares answers."""
    words = ''.join(each for each in answer.lower() if each not in string.punctuation).split()
    return [word for word in words if word not in ('a', 'an', 'the')]


def best_in_own_windows(model: Any, tokenizer: Any, question: str, context: str, **windows: int) -> tuple[int, int]:
    options = {'truncation': 'only_second', 'return_overflowing_tokens': True, 'return_offsets_mapping': True}
    encoded = tokenizer(question, context, padding=True, return_tensors='pt', **options, **windows)
    output = model(encoded['input_ids'], encoded['attention_mask'])
    is_context = torch.tensor([[each == 1 for each in row.sequence_ids] for row in encoded.encodings])
    sums = output.start_logits[:, :, None] + output.end_logits[:, None, :]
    sums = sums.masked_fill(~(is_context[:, :, None] & is_context[:, None, :]).triu(), -torch.inf)
    row, first, last = torch.unravel_index(sums.argmax(), sums.shape)
    return int(encoded['offset_mapping'][row, first, 0]), int(encoded['offset_mapping'][row, last, 1])


@torch.no_grad()
def answers(repeats: int) -> None:
    """One run, since nothing in it is random."""
    from transformers import AutoModelForQuestionAnswering

    model = AutoModelForQuestionAnswering.from_pretrained(READER)
    tokenizer = TransformerTokenizer(READER)
    table = []
    for max_pieces, stride in ((384, 128), (96, 32)):
        passage = tokenizer.encoder('passage', after='question', max_pieces=max_pieces, stride=stride)
        field = AnswerField('answers', passage)
        transform = JSONLines({'context': passage, 'answers': field})
        data = Dataset(transform, corpus('records/xquad/xquad.en.json'), records='data.paragraphs.qas')
        n_right = [0, 0]
        for batch in data.build(4000, 8, device='cpu').loader:
            output = model(**batch[0])
            found = field.decode(output.start_logits, output.end_logits, batch[0])
            for sentence, own in zip(batch.sentences, found, strict=True):
                context, question = sentence.values[0], sentence.values[2]
                theirs = best_in_own_windows(
                    model, tokenizer.tokenizer, question, context, max_length=max_pieces, stride=stride
                )
                for number, span in enumerate((own, theirs)):
                    n_right[number] += normalized(context[slice(*span)]) == normalized(sentence.answers[0]['text'])
        table.append([max_pieces, stride, *(f'{100 * each / len(data):.2f}' for each in n_right)])
    print_table('Exact match on XQuAD', ['max_pieces', 'stride', 'bucketdata', "the tokenizer's windows"], table)
