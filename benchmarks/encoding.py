"""Model-ready tensors with aligned labels, beside `datasets.map` with transformers' collator, on the same batches."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.harness import ewt, print_ratios, seconds, side_by_side
from benchmarks.peers import read_columns
from bucketdata import CoNLL, Dataset, LabelField, TransformerTokenizer

MODEL = 'google-bert/bert-base-cased'
Batches = Callable[[], Iterable[Any]]


def built(tokenizer: TransformerTokenizer) -> Dataset:
    tags = LabelField('tags')
    dataset = Dataset(CoNLL(FORM=tokenizer.encoder('pieces'), UPOS=tags, targets=['UPOS']), ewt())
    tags.build(dataset)
    return dataset.build(5000, 32)


def measured(prepare: Callable[[], Batches]) -> dict[str, Any]:
    started = time.perf_counter()
    batches = prepare()
    next(iter(batches()))
    cold, digest = time.perf_counter() - started, hashlib.sha256()
    for batch in batches():
        for name in ('input_ids', 'token_type_ids', 'attention_mask', 'labels'):
            digest.update(batch[name].numpy().tobytes())
    return {'cold': cold, 'epoch': seconds(lambda: sum(1 for _ in batches()), 5), 'ids': digest.hexdigest()}


def ours() -> dict[str, Any]:
    def prepare() -> Batches:
        loader = built(tokenizer).loader
        return lambda: ({**pieces, 'labels': pieces.to_pieces(tags)} for pieces, tags in loader)

    tokenizer = TransformerTokenizer(MODEL)
    return measured(prepare)


def peer() -> dict[str, Any]:
    """It reads the file as the other peers do, and is given its batches for nothing."""
    import datasets
    from transformers import AutoTokenizer, DataCollatorForTokenClassification

    def encode(rows: dict[str, Any]) -> Any:
        encoded, labels = tokenizer(rows['words'], is_split_into_words=True), []
        for row, tags in enumerate(rows['tags']):
            words = encoded.word_ids(row)
            pairs = zip(words, [None, *words], strict=False)
            labels.append([-100 if word in (None, before) else tags[word] for word, before in pairs])
        return {**encoded, 'labels': labels}

    def prepare() -> Batches:
        read = read_columns(ewt())
        ids = {tag: index for index, tag in enumerate(sorted({tag for tags in read['upos'] for tag in tags}))}
        columns = {'words': read['form'], 'tags': [[ids[tag] for tag in tags] for tags in read['upos']]}
        table = datasets.Dataset.from_dict(columns).map(encode, batched=True, remove_columns=list(columns))

        def batches() -> Iterator[Any]:
            return (collate(table.__getitems__(indices)) for indices in plan)

        return batches

    datasets.disable_progress_bars()
    tokenizer, own = AutoTokenizer.from_pretrained(MODEL), built(TransformerTokenizer(MODEL))
    collate, plan = DataCollatorForTokenClassification(tokenizer), [list(step) for step in own.loader.batch_sampler]
    return measured(prepare)


def encoding(repeats: int) -> None:
    results = side_by_side({'bucketdata': (ours,), 'datasets.map and the collator': (peer,)}, repeats)
    print_ratios('Model-ready batches', results, ['cold', 'epoch'])
